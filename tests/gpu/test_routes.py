"""The values of the GPU routes: on the CPU always, and on a GPU where there is one."""

import functools
import os
import random

import gpu_graphs
import jax
import layers
import ml_dtypes
import numpy as np
import pytest
from gpu_graphs import ROUTED_CASES, SQUARE, attention, convolution, product
from gpu_harness import replace_cudnn, require_gpu, route_on_cpu
from numpy.testing import assert_allclose

import jaxgraph
from jaxgraph import compiler, reference
from jaxgraph.compiler.execution import bound
from jaxgraph.compiler.planning.plan import make_plan
from jaxgraph.driver.check import check
from jaxgraph.driver.explain import explanation
from jaxgraph.driver.fill import sample_inputs
from jaxgraph.driver.timing import Budget
from jaxgraph.frontend import Builder

BF16 = ml_dtypes.bfloat16
LOWEST = float(ml_dtypes.finfo(BF16).min)


@pytest.fixture(params=["cpu", "gpu"])
def engine(request, monkeypatch):
    if request.param == "gpu":
        require_gpu()
    else:
        route_on_cpu(monkeypatch)
        replace_cudnn(monkeypatch)
    return request.param


def plan_of(graph, **options):
    return make_plan(graph, (), compiler.Options(**options), True)


@functools.cache
def compiled(graph, engine):
    return compiler.compile(graph, engine=engine)


@pytest.mark.parametrize(("impl", "build"), ROUTED_CASES.values(), ids=ROUTED_CASES)
def test_route_matches_reference(impl, build, engine):
    graph = build()
    inputs = sample_inputs(graph)
    constants = {t.id: inputs[t.id] for t in graph.inputs if t.role == "constant"}
    program = compiler.compile(graph, constants, engine=engine)
    plan = program.executable().plan
    assert impl in [step.impl for step in plan.steps], plan.declined
    assert not any(step.impl.endswith("_weights") for step in plan.steps)
    result = check(graph, inputs=inputs, program=program, diagnose=False)
    assert result.status == "PASSED", result.message


@pytest.fixture
def marked_flash(monkeypatch):
    """On the CPU, with a flash kernel that gives 7 everywhere, to tell which branch ran."""
    route_on_cpu(monkeypatch)
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda q, *_, **__: q * 0 + 7)


@pytest.mark.parametrize("name", ["padding mask", "f16, shared mask", "select", "causal"])
def test_ordinary_attention_takes_the_flash_branch(name, marked_flash):
    graph = gpu_graphs.ROUTED["cudnn_attention"][name]()
    (y,) = compiler.compile(graph)(sample_inputs(graph)).values()
    assert set(np.unique(np.asarray(y, np.float32))) - {0} == {7}  # 0: a row with no key


def test_a_subnormal_f16_mask_and_a_fill_of_zero_take_the_flash_branch(marked_flash):
    graph = attention("f16", mode="none", nan_fill=True)
    inputs = sample_inputs(graph)
    inputs[4][:], inputs[5][:] = 3e-6, 0
    (y,) = compiler.compile(graph)(inputs).values()
    assert (np.asarray(y) == 7).all()


@pytest.mark.parametrize(("scale", "suffix"), [(0.25, ""), (1e10, "_fallback")])
def test_reports_name_the_branch_that_ran(scale, suffix, engine):
    options = {"inputs": {3: np.float32([scale])}, "engine": engine}
    result = jaxgraph.bench(attention(), runs=5, **options)
    assert result.fused.impl == f"cudnn_attention{suffix}", result
    assert ("run one by one" in str(jaxgraph.explain(attention(), **options))) == bool(suffix)


def test_a_profile_has_each_kernels_time(engine, monkeypatch):
    monkeypatch.setattr(bound, "is_gpu", lambda device: True)
    monkeypatch.setattr(explanation, "measure_rooflines", lambda *_: {})
    graph = layers.bottleneck(1, 8, 8)
    program = compiler.compile(graph, engine=engine).bind(sample_inputs(graph))
    assert program.for_profiler() is not program
    times = explanation.explain_bound(program, "", Budget(ms=50)).profile.kernels_ms
    assert len(times) > 2 and all(times)


def set_row(value):
    def change(inputs):
        inputs[4][0, 0, 3] = value

    return change


def set_all(tensor_id, value):
    return lambda inputs: inputs[tensor_id].fill(value)


def set_first(tensor_id, value):
    return lambda inputs: inputs[tensor_id].put(0, value)


def hide_with_lowest(inputs):
    inputs[4][np.isinf(inputs[4].astype(np.float32))] = LOWEST
    inputs[4][..., 0] = 0


def select_finite(inputs):
    inputs[4][0, 0, 3], inputs[5][:] = True, -1e9


def fill_nan_with(fill, change):
    return lambda inputs: (inputs[5].fill(fill), change(inputs))


ROWS = {"mask": (2, 1, 16, 24)}
EXPORTED = ROWS | {"mode": "none", "nan_fill": True}
EDGES = {
    "an empty row's NaN is replaced": (EXPORTED, fill_nan_with(0, set_row(-np.inf))),
    "by any number": (EXPORTED, fill_nan_with(0.25, set_row(-np.inf))),
    "and so is a query's": (EXPORTED, fill_nan_with(0, set_first(0, np.nan))),
    "a row of -inf gives zeros": (ROWS, set_row(-np.inf)),
    "or NaN": (ROWS | {"mode": "none"}, set_row(-np.inf)),
    "a row of the lowest float is uniform": (ROWS, set_row(LOWEST)),
    "a row of -10000 is as if unmasked": (ROWS, set_row(-1e4)),
    "the lowest float hides": (ROWS, hide_with_lowest),
    "a mask finer than bf16": (ROWS | {"mask_dtype": "f32"}, set_first(4, 2.007)),
    "NaN in the mask": (ROWS, set_first(4, np.nan)),
    "NaN in a query": (ROWS, set_first(0, np.nan)),
    "huge scores": (ROWS, set_all(3, 1e10)),
    "a scale that overflows f16": (ROWS | {"dtype": "f16"}, set_all(3, 1e6)),
    "a negative scale": ({"masking": "none"}, set_all(3, -0.25)),
    "a causal fill of 0 hides nothing": (SQUARE | {"masking": "causal"}, set_all(4, 0)),
    "a row selected away with a finite fill": (ROWS | {"masking": "select"}, select_finite),
}


@pytest.mark.parametrize(("options", "change"), EDGES.values(), ids=EDGES)
def test_attention_keeps_its_edge_cases(options, change, engine):
    graph = attention(**options)
    inputs = sample_inputs(graph) | {3: np.float32([0.25])}
    change(inputs)
    program = compiled(graph, engine)
    (y,), (expected,) = program(inputs).values(), reference.run(graph, inputs).values()
    assert [step.impl for step in plan_of(graph, engine=engine).steps] == ["cudnn_attention"]
    y, expected = np.asarray(y, np.float32), expected.astype(np.float32)
    assert_allclose(y, expected, rtol=0, atol=2**-6 * np.nanmax(abs(expected)))


def exposed_probabilities():
    b = Builder("bf16")
    x = b.input("x", [32, 32])
    probabilities = b.op("SoftMax", x @ x, axis=-1)
    return b.build(probabilities @ x, probabilities)


REFUSALS = {
    "all in bf16 or all in f16": lambda: attention("f32"),
    "a multiple of 8 up to": lambda: attention(q=(2, 3, 16, 12), kv=(2, 3, 24, 12)),
    "too few queries": lambda: attention(q=(2, 3, 1, 16)),
    "a mask's rows": lambda: attention(kv=(2, 3, 21, 16), mask=(21,)),
    "needed outside the attention": exposed_probabilities,
    "differ between the terms": lambda: product(x="u8:5x12", w="s8:12x12", axis=0),
    "outside its type": lambda: product(zero_point=-3),
    "no library takes": lambda: convolution(w="s8:3x3x4x12", groups=2),
}


@pytest.mark.parametrize(("reason", "build"), REFUSALS.items(), ids=REFUSALS)
def test_what_no_library_takes_is_left_to_xla(reason, build, engine):
    plan = plan_of(build(), engine=engine)
    assert {step.impl for step in plan.steps} == {"xla"}
    assert any(reason in text for text in plan.declined.values()), plan.declined


def test_a_route_that_does_not_compile_is_declined(monkeypatch):
    route_on_cpu(monkeypatch, try_out=True)  # which has no cuDNN
    graph = attention()
    assert "cudnn_attention does not compile here" in plan_of(graph).declined[0]
    assert check(graph).status == "PASSED"


@pytest.mark.parametrize("options", [{"kernels": "xla"}, {"policy": "debug"}], ids=str)
def test_baselines_take_no_route_across_ops(options, engine):
    for graph in (attention(), product()):
        assert {step.impl for step in plan_of(graph, engine=engine, **options).steps} == {"xla"}


def test_weights_read_both_ways_are_prepared_twice(engine):
    b = Builder()
    x = b.op("Dequantize", b.input("x", [4, 16], "u8"), scales=[0.1], zps=[3])
    w = b.op("Dequantize", b.constant("w", [16, 16], "s8"), scales=[0.01])
    result = check(b.build(x @ w, b.op("MatMul", x, w, transpose_b=True)), engine=engine)
    assert result.status == "PASSED", result.message


def random_attention(rng):
    leading = [rng.choice([1, 2, 3]) for _ in range(rng.randrange(4))]
    rows, keys, depth = rng.choice([16, 17, 24]), rng.choice([8, 24]), rng.choice([8, 24])

    def broadcast(sizes):
        return [size if rng.random() < 0.6 else 1 for size in sizes]

    return attention(
        rng.choice(["bf16", "f16"]),
        q=(*leading, rows, depth),
        kv=(*broadcast(leading), keys, depth),
        mask=(*broadcast([*leading, rows]), keys)[rng.randrange(len(leading) + 1) :],
        masking=rng.choice(["add", "select", "causal", "none"]),
        transposed=rng.random() < 0.5,
    )


def random_convolution(rng):
    channels, filters, height, width = (rng.randint(1, most) for most in (9, 9, 3, 4))
    return convolution(
        f"{rng.choice(['u8', 's8'])}:2x7x9x{channels}",
        f"s8:{height}x{width}x{channels}x{filters}",
        zero_point=rng.choice([0, 3, 100]),
        strides=[rng.randint(1, 2), rng.randint(1, 3)],
        pads_begin=[rng.randint(-1, height - 1), rng.randint(0, width - 1)],
        pads_end=[rng.randint(0, height - 1), rng.randint(-1, width - 1)],
    )


@pytest.mark.parametrize("seed", range(2 * int(os.environ.get("JAXGRAPH_TEST_SCALE", "1"))))
@pytest.mark.parametrize("draw", [random_attention, random_convolution])
def test_random_geometry(draw, seed, engine):
    graph = draw(random.Random(seed))
    program = compiler.compile(graph, engine=engine)
    plan = program.executable().plan
    assert plan.steps[-1].impl in ("cudnn_attention", "int8_convolution"), plan.declined
    result = check(graph, program=program, diagnose=False)
    assert result.passed, result.message
