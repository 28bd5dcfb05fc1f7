"""Kernels with several results: the norms' gradients, spelt-out norms, an optimiser's updates."""

import math
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from kernel_harness import (
    assert_kernel,
    implementations,
    needs_kernels,
    planning_for,
    ragged,
    seeded,
    target,
)

import jaxgraph
from jaxgraph.compiler import compile
from jaxgraph.driver.check import check
from jaxgraph.frontend import Builder
from jaxgraph.kernels.cpu.runtime.code import poisoning
from jaxgraph.passes.context import Context
from jaxgraph.passes.ordering import update_early

FLOATS = ["f32", "f32", "bf16"]


def assert_launches(graph, *families):
    """These kernels do all the work, in this order, and their values are right."""
    assert implementations(graph) == [f"jit_{target().name}_{family}" for family in families]
    assert_kernel(graph, *families)


def matrix_shape(rng):
    columns = ragged(rng, 8, 700)
    return [
        rng.randint(1, 3),
        max(ragged(rng, 2, 300), target().threads, 1024 // columns + 1),
        columns,
    ]


def image_shape(rng, layout, batch):
    groups = rng.randint(2, 8)
    channels, sizes = groups * rng.randint(4, 12), [rng.randint(8, 12), rng.randint(8, 20)]
    return (
        groups,
        channels,
        [batch, *sizes, channels] if layout == "NXC" else [batch, channels, *sizes],
    )


@seeded(8)
def test_a_row_norms_gradient_with_its_residual_and_bias(rng):
    b, shape = Builder(rng.choice(FLOATS)), matrix_shape(rng)
    x, dy, gamma = b.input("x", shape), b.input("dy", shape), b.input("gamma", shape[2:], "f32")
    if rng.random() < 0.5:
        statistics = [b.input("statistic", shape[:2], "f32") for _ in range(2)]
        dx, *parameters = b.multi_op("LayerNormBackward", x, dy, *statistics, gamma)
    else:
        dx, *parameters = b.multi_op("RMSNormBackward", x, dy, gamma)
    total = dx + b.input("residual", shape)
    bias = b.op("ReduceSum", total, axes=[0, 1])
    assert_launches(b.build(total, bias, *parameters), "rows", "rows")


@seeded(8)
def test_group_norms_gradient_with_its_activation_and_bias(rng):
    b, layout, batch = Builder(rng.choice(FLOATS)), rng.choice(["NXC", "NCX"]), rng.randint(2, 7)
    groups, channels, shape = image_shape(rng, layout, batch)
    x, y, dy = (b.input(name, shape) for name in ("x", "y", "dy"))
    operands = [b.input("each", s, "f32") for s in ([batch, groups], [batch, groups], [channels])]
    dy = b.op("ReLUBackward", y, dy)
    dx, *others = b.multi_op(
        "GroupNormBackward", x, dy, *operands, groups=groups, data_format=layout
    )
    bias = b.op("ReduceSum", dx, axes=[0, 1, 2] if layout == "NXC" else [0, 2, 3])
    assert_launches(b.build(dx, bias, *others), "slabs", "slabs")


@needs_kernels
@pytest.mark.parametrize("layout", ["NXC", "NCX"])
@pytest.mark.parametrize("name", ["zen3", "zen5"])
def test_group_norm_takes_one_kernel_where_a_sample_fits_the_cache(name, layout):
    b = Builder()
    x = b.input("x", [4, 9, 11, 30] if layout == "NXC" else [4, 30, 9, 11])
    affine = b.input("gamma", [30]), b.input("beta", [30])
    y, *statistics = b.multi_op("GroupNorm", x, *affine, groups=5, data_format=layout)
    with planning_for(name, threads=2):
        assert_launches(b.build(b.op("ReLU", y), *statistics), "slabs")


@seeded(4)
def test_a_spelt_out_norm_that_keeps_its_intermediates(rng):
    b, shape = Builder(), matrix_shape(rng)
    x = b.input("x", shape) + b.input("residual", shape)
    mean, squares = (b.op("ReduceMean", y, axes=[2], keep_dims=True) for y in (x, x * x))
    centred, factor = x - mean, b.op("Sigmoid", squares - mean * mean)
    y = centred * factor * b.input("gamma", [1, 1, shape[2]])
    assert_launches(b.build(x, y, centred, factor), "rows")


@seeded(4)
def test_a_spelt_out_group_norm(rng):
    b, batch = Builder(), rng.randint(1, 5)
    groups, _, shape = image_shape(rng, "NXC", batch)
    x = b.input("x", shape).reshape(*shape[:3], groups, -1)
    centred = x - b.op("ReduceMean", x, axes=[1, 2, 4], keep_dims=True)
    variance = b.op("ReduceMean", centred * centred, axes=[1, 2, 4], keep_dims=True)
    y = (centred / b.op("Sqrt", variance)).reshape(*shape)
    assert_launches(b.build(y, variance), "slabs")


@needs_kernels
def test_slabs_are_declined_where_the_samples_are_not_outermost_in_memory():
    b, shape = Builder(), [6, 4, 288]
    mean = b.op("ReduceMean", b.input("x", shape), axes=[2], keep_dims=True)
    peak = b.op("ReduceMax", mean, axes=[0, 1])
    y = b.op("Tanh", b.input("y", shape, order=(2, 1, 0)) - mean)
    with planning_for("zen3", threads=1):
        assert_kernel(b.build(peak, b.op("ReduceMean", y, axes=[0, 1])), "rows")


@seeded(2)
def test_group_norm_without_pixels(rng):
    b, groups = Builder(), rng.randint(2, 8)
    shape = [ragged(rng, 200, 400), groups * rng.randint(4, 40)]
    x, gamma = b.input("x", shape), b.input("gamma", shape[1:])
    y, *statistics = b.multi_op("GroupNorm", x, gamma, gamma, groups=groups)
    dy = b.input("dy", shape)
    gradients = b.multi_op("GroupNormBackward", x, dy, *statistics, gamma, groups=groups)
    assert_kernel(b.build(y, *gradients), "rows")


@seeded(4)
def test_column_sums_come_with_the_tensor_that_they_sum(rng):
    b, shape = Builder(rng.choice(FLOATS)), matrix_shape(rng)
    dx = b.op("GELUBackward", b.input("x", shape), b.input("dy", shape))
    assert_launches(b.build(dx, b.op("ReduceSum", dx, axes=[0, 1])), "rows", "rows")


@needs_kernels
@pytest.mark.parametrize(("shape", "axes"), [([1 << 18, 8], [0]), ([2, 1 << 17, 8], [0, 1])])
def test_long_column_sums_do_not_drift(shape, axes):
    b = Builder()
    y = b.op("Abs", b.input("x", shape))
    mean = b.op("ReduceMean", y, axes=[1], keep_dims=True)  # makes slabs of the second shape
    graph = b.build(y - mean, b.op("ReduceSum", y, axes=axes))
    results = compile(graph)({graph.inputs[0].id: np.full(shape, 0.1, np.float32)})
    np.testing.assert_allclose(results[graph.outputs[1].id], 0.1 * (1 << 18), rtol=2e-6)


def adam(b, shapes):
    """Its ops go stage by stage over all parameters, as Optax has them."""
    decay, rate = b.input("decay", []), b.input("rate", [])
    weights, gradients, first, second = ([b.input(name, s) for s in shapes] for name in "wgmv")
    first = [m * decay + g for m, g in zip(first, gradients, strict=True)]
    second = [b.op("Exp", v) + g * g for v, g in zip(second, gradients, strict=True)]
    steps = [m / b.op("Sqrt", v) for m, v in zip(first, second, strict=True)]
    return b.build(*(w - rate * x for w, x in zip(weights, steps, strict=True)), *first, *second)


@seeded(3)
def test_a_large_update_takes_one_pass(rng):
    rows = ragged(rng, 8, 500)
    graph = adam(Builder(rng.choice(FLOATS)), [[rows, math.ceil(5000 / rows)]])
    assert_launches(graph, "eltwise")


@seeded(6)
def test_small_updates_share_a_launch(rng):
    shapes = [
        [ragged(rng, 2, 130) for _ in range(rng.randint(1, 2))] for _ in range(rng.randint(4, 9))
    ]
    assert_launches(adam(Builder(rng.choice(FLOATS)), shapes), "eltwise_batch")


@needs_kernels
def test_a_batch_leaves_out_a_chain_whose_result_is_needed_sooner():
    b = Builder()
    early = b.op("Exp", b.input("x", [6, 6]))
    product = early @ b.input("w", [6, 6])
    late = [b.op("Tanh", product + b.input("y", [6, 6])) for _ in range(5)]
    graph = b.build(early, *late)
    assert implementations(graph).count(f"jit_{target().name}_eltwise_batch") == 1
    assert check(graph).status == "PASSED"


@needs_kernels
def test_no_kernel_spans_partitions():
    graph = adam(Builder(), [[5000]] * 4)
    plan = compile(graph, policy="debug").executable().plan
    assert [len(step.ops) for step in plan.steps] == [1] * len(graph.ops)


def momentum(parameters, state, x):
    def loss(parameters):
        y = x
        for weights, bias in parameters:
            y = jnp.tanh(y @ weights + bias)
        return (y * y).sum()

    state = jax.tree.map(lambda m, g: 0.9 * m + g, state, jax.grad(loss)(parameters))
    return jax.tree.map(lambda p, m: p - 0.1 * m, parameters, state), state


def layers(width, count):
    rng = np.random.default_rng(0)

    def draw(*shape):
        return jnp.asarray(rng.normal(0, width**-0.5, shape), jnp.float32)

    parameters, state = ([(draw(width, width), draw(width)) for _ in range(count)] for _ in "ps")
    return parameters, state, draw(8, width)


@needs_kernels
@pytest.mark.parametrize("width", [40, 400])
@pytest.mark.parametrize("swapped", [False, True])
def test_donated_parameters_are_updated_in_place(width, swapped):
    def step(parameters, state, x):  # when swapped, JAX gives each result the other's buffer
        return momentum(parameters, state, x)[:: -1 if swapped else 1]

    arguments = layers(width, 4)
    expected = jax.tree.map(np.array, jax.jit(step)(*arguments))
    fast = jaxgraph.jit(step, donate_argnames=["parameters", "state"]).lower(*arguments).compile()
    assert not re.search(rf"f32\[{width},{width}\]\S* copy\(", fast.as_text())
    with poisoning():  # as when another thread checks a graph
        results = jax.block_until_ready(fast(*arguments))
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5), results, expected)


@needs_kernels
def test_a_donated_operand_that_is_read_elsewhere_keeps_its_values():
    def mixed(*xs):
        return [x + before[::-1] + before for x, before in zip(xs, (xs[-1], *xs), strict=False)]

    def shared(*xs):
        return [x + xs[0] for x in xs]

    for function in (mixed, shared):
        arrays = [np.arange(20_000, dtype=np.float32) * n for n in range(1, 6)]
        results = jaxgraph.jit(function, donate_argnums=range(5))(*map(jnp.array, arrays))
        np.testing.assert_array_equal(results, function(*arrays))


def test_large_gradients_are_not_all_held_until_the_end():
    graph = jaxgraph.from_jax(momentum, *layers(400, 6))
    kinds = [
        "update" if op.outputs[0] in graph.outputs and op.outputs[0].rank == 2 else op.kind
        for op in update_early(graph, Context()).ops
    ]
    assert kinds[kinds.index("update") :].count("MatMul") >= 8
    assert check(graph).status == "PASSED"


def test_an_update_whose_input_is_read_after_it_stays_in_its_place():
    b = Builder()
    x = b.input("x", [400, 400])
    graph = b.build(x + x, b.op("ReLU", x) @ x, x @ x)
    assert update_early(graph, Context()) is graph
