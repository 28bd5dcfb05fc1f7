"""Indexing, logic and integer arithmetic from JAX: no opaque op, and JAX's values at the edges."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgraph
from jaxgraph import reference

RNG = np.random.default_rng(0)
X = RNG.standard_normal((6, 7, 8), np.float32)
I = np.array([[0, 5, -1, 5], [-6, 2, 9, -(2**31)]], np.int32)  # noqa: E741
EDGES = np.array([0, 1, -1, 7, -7, 2**31 - 1, -(2**31), 46341], np.int32)
ODD = np.array([0.0, -0.0, 2.5, -2.5, 3e9, -3e9, np.inf, np.nan], np.float32)
ALONG = RNG.integers(-7, 9, (6, 3, 8)).astype(np.int32)
LABELS = RNG.integers(-2, 10, (6, 7, 1)).astype(np.int32)

# Each is also differentiated by its first argument.
INDEXING = {
    "rows": (lambda x, i: x[i], I),
    "middle": (lambda x, i: x[:, i], I),
    "two axes": (lambda x, i: x[i, i[0]], I),
    "axes apart": (lambda x, i: x[i[0], :, i[1]], I),
    "take": (lambda x, i: jnp.take(x, i, axis=2), I),
    "take clipped": (lambda x, i: jnp.take(x, i, axis=1, mode="clip"), I),
    "take wrapped": (lambda x, i: jnp.take(x, i, axis=1, mode="wrap"), I),
    "zeros": (lambda x, i: x.at[i].get(mode="fill", fill_value=0), I),
    "along": (lambda x, i: jnp.take_along_axis(x, i, 1), ALONG),
    "labels": (lambda x, i: jnp.take_along_axis(x, i, -1), LABELS),
    "mapped": (jax.vmap(lambda x, i: x[i], (2, 2), 1), ALONG),
    "mapped rows": (lambda x, i: jax.vmap(lambda n: x[n])(i[1]), I),
    "add": (lambda x, i: x.at[:, i].add(x[:, i] * 2), I),
    "add clipped": (lambda x, i: x.at[i].add(1.0, mode="clip"), I),
    "box": (lambda x, _: x.at[1:3, 2].add(x[:2, 0]), I),
    "slices": (lambda x, _: x[1:5:2, ::-1, -3::-2] * x[0, :, :3], I),
    "split": (lambda x, _: jnp.split(x, [2, 3], 1)[2] * sum(jnp.unstack(x, axis=1))[:, None], I),
    "pad": (lambda x, _: lax.pad(x, 1.5, [(1, -2, 0), (0, 0, 1), (-1, 2, 2)]), I),
    "roll": (lambda x, _: jnp.roll(jnp.pad(x, 1, mode="reflect"), 3, 1), I),
    "window": (lambda x, i: lax.dynamic_slice(x, (i[0, 2], 0, i[1, 2]), (2, 7, 3)), I),
    "one row": (lambda x, i: x[i[0, 1]], I),
    "cache": (lambda x, i: lax.dynamic_update_slice_in_dim(x, x[:, :2] * 2, i[1, 2], 1), I),
    "top": (lambda x, _: lax.top_k(x, 3)[0], I),
    "running": (lambda x, _: lax.cumsum(x, 1, reverse=True), I),
    "waves": (lambda x, _: jnp.sin(x) * jnp.cos(x) + jnp.expm1(x) * lax.erf(x), I),
}
OTHERS = {
    "set": (lambda x, i: x.at[i[1]].set(x[:4]), X, I),
    "set a box": (lambda x: x.at[2:5, 1].set(0.5), X),
    "missing integers": (lambda x, i: jnp.take(x, i), EDGES, I),
    "missing booleans": (lambda x, i: jnp.take(x > 99, i), EDGES, I),
    "integers": (lambda a, b: (a + b, a - b, a * b, -a, abs(a), a & b, ~a), EDGES[:, None], EDGES),
    "division": (lambda a, b: (a // b, a % b, lax.div(a, a * 0)), EDGES[:, None], EDGES),
    "bytes": (lambda a: (a + a, a * a, a // 3, jnp.maximum(a, 2)), EDGES.astype(np.int8) * 31),
    "order": (lambda a, b: (a < b, a >= b, a == b, a != b, (a > b) ^ (a <= b)), ODD[:, None], ODD),
    "casts": (lambda x: [x.astype(t) for t in ("int32", "uint8", "bool")], ODD),
    "integer casts": (lambda x: (x.astype("int8"), (x > 0).astype("bfloat16")), EDGES),
    "rounding": (lambda x: (jnp.floor(x), jnp.ceil(x), jnp.sign(x), jnp.isfinite(x)), ODD),
    "counts": (lambda x: (x.sum(), x[2:].sum(), x.max(), x.min(), (x > 0).sum()), EDGES),
    "any": (lambda x: ((x > 1).any(1), (x > -2).all((0, 2))), X),
    "extremes": (lambda x: (x.argmax(), x[:7].argmin(), *lax.top_k(x, 8)), ODD),
    "one hot": (lambda i: jax.nn.one_hot(i, 6), I),
}


def assert_imported(function, *arguments):
    graph = jaxgraph.from_jax(function, *arguments)
    assert not [op.name for op in graph.ops if op.kind.startswith("Opaque")]
    wanted = jax.tree.leaves(jax.jit(function)(*arguments))
    by_reference = reference.run(graph, graph.values).values()
    for results in (by_reference, jax.tree.leaves(jaxgraph.jit(function)(*arguments))):
        for got, want in zip(results, wanted, strict=True):
            assert (got.dtype, got.shape) == (want.dtype, want.shape)
            tolerance = 2e-6 * (want.dtype == np.float32)
            got, want = (np.asarray(x).astype("f8") for x in (got, want))
            np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", INDEXING)
def test_indexing_and_its_gradient(name):
    function, indices = INDEXING[name]
    dy = np.random.default_rng(1).random(jax.eval_shape(function, X, indices).shape, np.float32)

    def both(x, indices, dy):
        y, backward = jax.vjp(lambda x: function(x, indices), x)
        return y, backward(dy)

    assert_imported(both, X, indices, dy)


@pytest.mark.parametrize("name", OTHERS)
def test_values_at_the_edges(name):
    assert_imported(*OTHERS[name])
