"""The graph that a JAX function gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jit_harness import W, X, assert_same, kernels_in, layer, normal
from kernel_harness import needs_kernels

import jaxgraph
from jaxgraph.frontend.jax_import import random_bits


def pool(x, start, combine, window, strides, padding="VALID"):
    return lax.reduce_window(x, start, combine, (1, *window, 1), (1, *strides, 1), padding)


def kinds(function, *arguments):
    ops = jaxgraph.from_jax(function, *arguments).ops
    return [op.kind for op in ops if op.kind not in ("Constant", "StaticReshape")]


def test_ports_are_named_by_their_places_and_carry_the_examples():
    def model(params, x, scale=2.0, *, bias):
        return {"y": layer(params["dense"][0], x) * scale + bias, "same": x}

    graph = jaxgraph.from_jax(model, {"dense": [W]}, X, 3.0, bias=X[0])
    assert [t.name for t in graph.inputs] == ["params.dense.0", "x", "bias"]
    assert [t.name for t in graph.outputs] == ["output.same", "output.y"]
    outputs = jaxgraph.compile(graph)({t.name: graph.values[t.id] for t in graph.inputs})
    wanted = jax.jit(model)({"dense": [W]}, X, 3.0, bias=X[0])
    assert_same(list(outputs.values()), jax.tree.leaves(wanted))


def test_what_is_closed_over_is_a_constant_and_a_struct_has_no_example():
    graph = jaxgraph.from_jax(lambda x: layer(W, x), jax.ShapeDtypeStruct(X.shape, X.dtype))
    assert [(t.role, t.id in graph.values) for t in graph.inputs] == [
        ("variable", False),
        ("constant", True),
    ]


def test_an_op_has_its_scope_and_the_line_of_this_call():
    def model(x):
        first = jax.nn.softplus(x)
        with jax.named_scope("second"):
            return jax.nn.softplus(first)

    first_line = model.__code__.co_firstlineno
    ops = [op for op in jaxgraph.from_jax(model, X).ops if op.kind == "Exp"]
    assert [(op.name, op.location) for op in ops] == [
        ("exp", f"{__file__}:{first_line + 1}"),
        ("second/exp", f"{__file__}:{first_line + 3}"),
    ]


@pytest.mark.parametrize(
    ("function", "wanted"),
    [
        (lambda x: jnp.tanh(x) + jnp.tanh(x), ["Tanh", "Add"]),
        (lambda x: (jnp.exp(x), jnp.tanh(x))[1], ["Tanh"]),
        (lambda x: x * (jnp.sqrt(4.0) + 1), ["Multiply"]),
        (lambda x: jnp.tanh(x.T).T.T.T, ["StaticTranspose", "Tanh", "StaticTranspose"]),
        (lambda x: x + jnp.exp(jnp.broadcast_to(x.sum(0), x.shape)), ["ReduceSum", "Exp", "Add"]),
        (lambda x: (x @ W).T, ["StaticTranspose", "StaticTranspose", "MatMul"]),
    ],
)
def test_the_form_is_canonical(function, wanted):
    assert kinds(function, X) == wanted


IMAGE, FILTERS = normal(2, 12, 13, 16), normal(3, 4, 16, 16) / 8


@pytest.mark.parametrize(
    ("forward", "wanted"),
    [
        (
            lambda x, w: lax.conv_general_dilated(
                x, w[:, :, :8], (2, 1), "SAME", None, (1, 2), ("NHWC", "HWIO", "NHWC"), 2
            ),
            {"Convolution", "ConvolutionBackwardData", "ConvolutionBackwardWeights"},
        ),
        (
            lambda x, w: lax.conv_transpose(x, w, (2, 3), "SAME"),
            {"Convolution", "ConvolutionBackwardData", "ConvolutionBackwardWeights"},
        ),
        (
            lambda x, w: pool(x, -np.inf, lax.max, (3, 2), (2, 2), "SAME"),
            {"MaxPool", "MaxPoolBackward"},
        ),
        (lambda x, w: pool(x, 0.0, lax.add, (3, 3), (2, 3)) / 9, {"AvgPool", "AvgPoolBackward"}),
    ],
)
def test_a_window_and_its_gradients_get_their_own_kinds(forward, wanted):
    function = jax.value_and_grad(lambda x, w: jnp.sin(forward(x, w)).sum(), (0, 1))
    found = set(kinds(function, IMAGE, FILTERS))
    assert wanted <= found and "Opaque" not in found
    assert_same(jaxgraph.jit(function)(IMAGE, FILTERS)[1], jax.jit(function)(IMAGE, FILTERS)[1])


def test_a_window_of_minus_infinity_stays_so():
    x = np.where(IMAGE > -1, -np.inf, np.finfo(np.float32).min).astype(np.float32).repeat(8, 0)

    def maxima(x):
        return pool(x, -np.inf, lax.max, (2, 2), (2, 2))

    np.testing.assert_array_equal(jaxgraph.jit(maxima)(x), jax.jit(maxima)(x))


def test_the_logarithm_of_a_sigmoid_underflows_as_in_jax():
    def function(x):
        return jnp.log(jax.nn.sigmoid(x).T)

    x = np.tile(np.float32([-300, -20, 0, 300]), (200, 50))
    assert_same(jaxgraph.jit(function)(x), jax.jit(function)(x))


def test_powers_and_indices_in_bytes_wrap():
    def function(x):
        index = lax.broadcasted_iota(jnp.int8, x.shape, 1)
        return (x**3).astype("int32") * 3, (x ^ index).astype("float32") * 3

    x = (normal(200, 300) * 30).astype(np.int8)
    assert_same(jaxgraph.jit(function)(x), jax.jit(function)(x))


def test_an_opaque_op_refuses_other_shapes():
    program = jaxgraph.compile(jaxgraph.from_jax(lambda x: jnp.linalg.qr(x)[0], X))
    with pytest.raises(jaxgraph.GraphError, match="traced for other shapes"):
        program({"x": X[:80]})


@needs_kernels
@pytest.mark.parametrize("partitionable", [True, False])
def test_random_numbers_are_those_of_jax(partitionable):
    def draws(key):
        first, second = jax.random.split(key)
        return jax.random.bits(first, (129, 131)), jax.random.bernoulli(second, 0.3, (3, 9001))

    key = jax.random.key(7)
    with jax.threefry_partitionable(partitionable):
        assert_same(jaxgraph.jit(draws)(key), jax.jit(draws)(key))
        text = jaxgraph.jit(draws).lower(key).compile().as_text()
    assert random_bits._is_what_jax_draws()
    loops = [line for line in text.splitlines() if " while(" in line]
    assert any("[129,131]" in line or "[8450]" in line for line in loops) != partitionable


@needs_kernels
def test_weights_are_packed_before_a_loop_and_closed_over_ones_before_the_call():
    def loop(w, x):
        return lax.scan(lambda y, _: (layer(w, y), None), x, length=5)[0]

    assert kernels_in(jaxgraph.jit(loop), W, X) == (1, 1)
    weights, rows = normal(256, 256), normal(500, 256)
    closed = jaxgraph.jit(lambda x: x @ weights)
    assert kernels_in(closed, rows) == (1, 0)
    assert_same(closed(rows), jnp.dot(rows, weights))
