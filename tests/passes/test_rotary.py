"""Rotary embedding and its gradient become one op each, in any spelling. Nothing else does."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgraph
from jaxgraph import Builder, reference
from jaxgraph.passes.context import Context
from jaxgraph.passes.pipeline import optimize


def rotate_half(x, cos, sin):
    half = x.shape[-1] // 2
    return x * cos + jnp.concatenate([-x[..., half:], x[..., :half]], -1) * sin


def rotate_neighbours(x, cos, sin):
    return x * cos + jnp.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape) * sin


def halves(x, cos, sin, turn=lambda a, b, c, s: (a * c - b * s, b * c + a * s)):
    return jnp.concatenate(turn(*jnp.split(x, 2, -1), cos, sin), -1)


def pairs(x, cos, sin):
    a, b = jnp.unstack(x.reshape(*x.shape[:-1], -1, 2), axis=-1)
    return jnp.stack([a * cos - b * sin, a * sin + b * cos], -1).reshape(x.shape)


def joined(a, b):
    return jnp.concatenate([a, b], -1)


SPELLINGS = {
    "llama": lambda x, c, s: rotate_half(x, joined(c, c), joined(s, s)),
    "an angle for each element": lambda x, c, s: rotate_half(x, joined(c, s), joined(s, c * c)),
    "gpt-j": lambda x, c, s: rotate_neighbours(x, jnp.repeat(c, 2, -1), jnp.repeat(s, 2, -1)),
    "neighbours with own angles": lambda x, c, s: rotate_neighbours(x, joined(c, s), joined(s, c)),
    "gemma": halves,
    "pairs": pairs,
    "a part of the head": lambda x, c, s: joined(halves(x[..., :4], c[..., :2], s[..., 2:]), x),
    "equinox": lambda x, c, s: jax.vmap(jax.vmap(eqx.nn.RotaryPositionalEmbedding(8), 1, 1))(x),
}
NO_ROTATIONS = {
    "one sign": lambda a, b, c, s: (a * c + b * s, b * c + a * s),
    "mixed tables": lambda a, b, c, s: (a * c - b * s, b * s + a * c),
    "one half twice": lambda a, b, c, s: (a * c - b * s, a * c + a * s),
    "other rows": lambda a, b, c, s: (a * c - b[::-1] * s, b * c + a * s),
    "shifted rows": lambda a, b, c, s: (a * c - jnp.roll(b, 1, 1) * s, b * c + a * s),
    "a third term": lambda a, b, c, s: (a * c - b * s + a, b * c + a * s),
}


def kinds_after_passes(function):
    """It also checks that the passes keep the values, with NaN and infinities among them."""
    rng = np.random.default_rng(0)
    x, cos, sin = (rng.standard_normal(s, np.float32) for s in [(2, 5, 3, 8), (5, 1, 4), (5, 1, 4)])
    dy = rng.standard_normal(jax.eval_shape(function, x, cos, sin).shape, np.float32)
    x.flat[[3, 20]], dy.flat[[9, 38]], sin.flat[0] = (np.inf, np.nan), (np.nan, -np.inf), 0

    def both(x, cos, sin, dy):
        y, backward = jax.vjp(lambda x: function(x, cos, sin), x)
        return y, backward(dy)

    graph = jaxgraph.from_jax(both, x, cos, sin, dy)
    raised = optimize(graph, Context())
    for got, want in zip(
        *(reference.run(g, g.values).values() for g in (raised, graph)), strict=True
    ):
        np.testing.assert_allclose(got, want, atol=1e-6)
    return [op.kind for op in raised.ops]


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_is_raised(name):
    kinds = kinds_after_passes(SPELLINGS[name])
    assert (kinds.count("Rotary"), kinds.count("RotaryBackward")) == (1, 1)


@pytest.mark.parametrize("name", NO_ROTATIONS)
def test_a_near_miss_is_not(name):
    kinds = kinds_after_passes(lambda x, c, s: halves(x, c, s, NO_ROTATIONS[name]))
    assert "Rotary" not in kinds


def test_a_split_from_the_builder_and_a_cut():
    b = Builder()
    x, cos, sin = b.input("x", [3, 8]), b.input("cos", [4]), b.input("sin", [4])
    first, second = b.multi_op("Split", x, axis=-1, sizes=[4, 4])
    turned = first * cos - second * sin
    graph = b.build(b.op("Concat", turned, second * cos + first * sin, axis=-1))
    assert "Rotary" in [op.kind for op in optimize(graph, Context()).ops]
    assert "Rotary" not in [op.kind for op in optimize(graph, Context(cuts=[turned.id])).ops]
    assert jaxgraph.check(graph).status == "PASSED"
