"""Candidates: how they are chosen, and what happens when one fails."""

import layers
import pytest
from kernel_harness import assert_kernel, needs_kernels, planning_for

import jaxgraph
from jaxgraph.compiler import Options
from jaxgraph.compiler.planning.layout import memory_orders
from jaxgraph.compiler.planning.plan import make_plan
from jaxgraph.frontend import Builder
from jaxgraph.kernels.candidate import Declined
from jaxgraph.kernels.cpu.kernel import KernelBuilder

pytestmark = needs_kernels


def plan_of(graph, **options):
    constants = {t.id for t in graph.inputs if t.role == "constant"}
    return make_plan(graph, constants, Options(**options), declared=False)


def first_choice(graph, **options):
    choice = next(iter(plan_of(graph, **options).choices.values()))
    return choice.winner, {loser.name: loser.reason for loser in choice.losers}


def test_every_loser_keeps_its_reason():
    with planning_for("zen5"):
        winner, losers = first_choice(layers.conv_relu(1, 28, 64, 64, 3))
        assert winner == "winograd"
        assert "times as long as winograd" in losers["conv"]
        assert losers["depthwise"] == "it is no part of a depthwise chain"
        winner, losers = first_choice(layers.attention(1, 2, 64, 64, 32))
        assert (winner, losers["matmul"]) == ("attention", "attention fuses more products")
        assert "XLA is as fast" in losers["xla"]


@pytest.mark.parametrize(
    "graph",
    [
        layers.inverted_residual(1, 14, 16),
        layers.conv_int8(1, 14, 32, 32, 3),
        layers.gated_mlp(1, 256, 512, "bf16", int4=True),
        layers.group_norm_swish(2, 32, 64),
        layers.attention(1, 2, 64, 64, 32),
    ],
)
def test_only_the_chosen_write_code(graph, monkeypatch):
    started, start = [], KernelBuilder.__init__
    monkeypatch.setattr(KernelBuilder, "__init__", lambda *args: started.append(start(*args)))
    plan = plan_of(graph)
    assert len(started) == sum(step.code is not None for step in (*plan.folded, *plan.steps)) > 0


@pytest.mark.parametrize(
    ("graph", "failing", "following"),
    [
        (layers.conv_relu(1, 28, 64, 64, 3), "winograd", "conv"),
        (layers.attention(1, 2, 64, 64, 32), "attention", "matmul"),
        (layers.inverted_residual(1, 14, 16), "1x1_dw_1x1", "1x1_dw"),
        (layers.linear_int8(32, 64, 64), "matmul_int8", "matmul"),
        (layers.conv_int8(1, 6, 16, 32, 1), "1x1_int8", "1x1"),
    ],
)
def test_one_that_fails_gives_way_to_the_next(graph, failing, following, monkeypatch):
    finish = KernelBuilder.finish

    def refusing(k, ops, family):
        if family == failing:
            raise Declined("it broke")
        return finish(k, ops, family)

    monkeypatch.setattr(KernelBuilder, "finish", refusing)
    with planning_for("zen5"):
        winner, losers = first_choice(graph)
        assert (winner, losers[failing]) == (following, "it broke")
        assert_kernel(graph, following)


def test_a_long_window_takes_the_direct_form():
    b = Builder()
    x, w = b.input("x", [1, 1, 16768]), b.constant("w", [257, 1, 512])
    y = b.op("Convolution", x, w, strides=[128], data_format="NCX", weights_format="OIX")
    with planning_for("zen3"):
        assert_kernel(b.build(y), "conv")


@pytest.mark.parametrize("threads", [2, 10, 16, 64, 192])
def test_int4_weights_stay_compressed_on_any_number_of_threads(threads):
    b = Builder("bf16")
    graph = b.build(layers.linear_int4(b.input("x", [1, 11008]), 512))
    with planning_for("zen3", threads=threads):
        assert_kernel(graph, "matmul_int4_weights")


def test_explain_says_why_attention_did_not_fuse():
    b = Builder()
    q, k, v = (b.input(name, [64, 64]) for name in "qkv")
    explanation = jaxgraph.explain(b.build(b.op("SoftMax", q @ k, axis=0) @ v))
    assert "attention, as the SoftMax is not over the keys" in str(explanation)


@needs_kernels
def test_an_image_stays_channels_last_through_a_reshape_and_a_concat():
    b = Builder()
    x, w = b.input("x", [1, 3, 64, 64]), b.constant("w", [512, 3, 4, 4])
    image = b.op("Convolution", x, w, strides=[4, 4], data_format="NCX", weights_format="OIX")
    patches = image.reshape(1, 512, 256).transpose(0, 2, 1)
    tokens = b.op("Concat", b.input("first", [1, 1, 512]), patches, axis=1)
    doubled = b.op("Concat", image, image, axis=1)
    graph = b.build(b.op("ReLU", tokens), b.op("ReLU", doubled))
    orders = memory_orders(graph, [w.id], declared=False)
    assert (orders[patches.id], orders[doubled.id]) == ((0, 1, 2), (0, 2, 3, 1))
    assert_kernel(b.build(b.op("ReLU", tokens)), "concat")
