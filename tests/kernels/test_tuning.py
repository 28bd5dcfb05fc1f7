from collections import OrderedDict

import jax
import layers
import numpy as np
import pytest
from kernel_harness import compiled, implementations, needs_kernels, planning_for

import jaxgraph
from jaxgraph.compiler import Options
from jaxgraph.compiler.planning.plan import make_plan
from jaxgraph.compiler.planning.trials import Trials
from jaxgraph.kernels import tuning
from jaxgraph.kernels.cpu.target import x86

pytestmark = needs_kernels


@pytest.fixture(autouse=True)
def forgetful(monkeypatch):
    monkeypatch.setattr(tuning, "_measured", OrderedDict())


@pytest.fixture
def xla_takes(monkeypatch):
    """Sets XLA's time as a share of each kernel's, and gives the list of trials."""

    def set_share(share):
        trials = []

        def timer(self, scope, ops, entrants):
            trials.append([op.kind for op in ops])
            return [1.0 if entrant.steps else share for entrant in entrants]

        monkeypatch.setattr(Trials, "__call__", timer)
        return trials

    return set_share


def layer():
    b = jaxgraph.Builder()
    return b.build(layers.relu(layers.linear(b.input("x", [160, 256]), 256)))


@pytest.mark.parametrize(("share", "is_left_to_xla"), [(0.5, True), (0.97, False)])
def test_xla_must_win_by_a_margin(share, is_left_to_xla, xla_takes):
    trials, graph = xla_takes(share), layer()
    plan = compiled(graph, jaxgraph.sample_inputs(graph), tune=True).executable().plan
    assert trials == [["MatMul", "ReLU"]]
    assert ("it took 2.00 times as long as xla" in plan.declined.get(0, "")) == is_left_to_xla
    assert any("matmul" in step.impl for step in plan.steps) != is_left_to_xla
    assert jaxgraph.check(graph, tune=True).status == "PASSED"
    assert len(trials) == 1


@pytest.mark.parametrize(
    ("is_fitted", "options", "count"),
    [
        (False, {}, 1),
        (True, {}, 0),
        (False, {"tune": False}, 0),
        (False, {"deterministic": True}, 0),
    ],
)
def test_an_unfamiliar_cpu_is_measured(is_fitted, options, count, xla_takes):
    trials = xla_takes(2)
    with planning_for("zen3", is_fitted=is_fitted):
        implementations(layer(), **options)
        implementations(layers.ffn(4, 16), **options)  # too light
    assert len(trials) == count


def test_scores_that_would_fill_the_memory_are_not_tried(xla_takes):
    trials = xla_takes(0.5)
    plan = make_plan(layers.attention(1, 1, 16384, 16384, 16), (), Options(tune=True), True)
    assert not trials and "attention" in plan.steps[0].impl


def test_intel_is_unfamiliar_and_takes_no_bf16_instruction_beside_amx():
    zen5 = x86.described("zen5")
    features = {name[1:]: True for name in zen5.features.split(",")}
    xeon = x86.describe("sapphirerapids", features | {"amx-bf16": True}, zen5.caches, 2)
    assert (zen5.is_fitted, xeon.is_fitted) == (True, False)
    assert zen5.bf16 and not xeon.bf16


@pytest.mark.parametrize(
    "build",
    [
        lambda: layers.conv_relu(1, 20, 64, 64, 3, nchw=True, residual=True),
        lambda: layers.attention(1, 4, 160, 160, 64, "bf16", causal=True),
        lambda: layers.linear_int8(160, 256, 256),
        lambda: layers.gated_mlp(2, 1024, 512, "bf16", int4=True),
    ],
)
def test_real_trials_leave_right_values(build):
    result = jaxgraph.check(build(), tune=True)
    assert result.status == "PASSED", result.message
    assert all(min(seconds) > 0 and len(seconds) > 1 for seconds in tuning._measured.values())
    assert tuning._measured


def test_trials_run_while_jit_lowers():
    x = np.random.default_rng(0).standard_normal((256, 256), "f4")
    y = jaxgraph.jit(lambda x: jax.nn.relu(x @ x), tune=True)(x)
    np.testing.assert_allclose(y, np.maximum(x.astype("f8") @ x, 0), atol=1e-4)
    assert tuning._measured
