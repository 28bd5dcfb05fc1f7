"""Rotary position embedding, and its gradient."""

import numpy as np
from jax import Array, lax

from jaxgraph.graph import GraphError
from jaxgraph.ops.attributes import expect_broadcast
from jaxgraph.ops.numerics import select
from jaxgraph.ops.registry import op
from jaxgraph.ops.sizes import wants_the_same
from jaxgraph.ops.traits import Traits, one_per_element


def _traits(gradient_of: str = "") -> Traits:
    return Traits(
        "local",
        gradient_of=gradient_of,
        roles=["gradient" if gradient_of else "data", "data"],
        flops=lambda node: 3 * one_per_element(node),
        wants=wants_the_same,
    )


def _in_pairs(x: Array, cos: Array, sin: Array, interleaved: bool) -> tuple[int, list[Array]]:
    """An axis of two that holds each pair, and the operands with it. The first sine is negated."""
    if not x.ndim or x.shape[-1] % 2:
        raise GraphError(f"the last axis of {list(x.shape)} must have an even size")
    *rows, width = x.shape
    axis = x.ndim if interleaved else x.ndim - 1

    def split(name: str, y: Array) -> Array:
        y = lax.broadcast_to_rank(y, x.ndim)
        members = 2 if y.shape[-1] == width else 1
        expect_broadcast(name, y.shape, (*rows, members * width // 2))
        pairs = y.shape[-1] // members
        return y.reshape(*y.shape[:-1], *((pairs, members) if interleaved else (members, pairs)))

    x, cos, sin = split("x", x), split("cos", cos), split("sin", sin)
    shape = [2 if n == axis else 1 for n in range(x.ndim)]
    is_first = lax.broadcasted_iota(np.int32, shape, axis) == 0
    return axis, [x, cos, select(is_first, -sin, sin)]


@op("Rotary", _traits())
def rotary(x: Array, cos: Array, sin: Array, *, interleaved: bool = False) -> Array:
    """Turn each pair (a, b) into (a cos - b sin, b cos + a sin).

    A pair lies half of the last axis apart, or side by side. `cos` and `sin` have an entry for
    each pair or for each element.
    """
    axis, (pairs, cos, sin) = _in_pairs(x, cos, sin, interleaved)
    return (pairs * cos + lax.rev(pairs, [axis]) * sin).reshape(x.shape)


@op("RotaryBackward", _traits(gradient_of="Rotary"))
def rotary_backward(dy: Array, cos: Array, sin: Array, *, interleaved: bool = False) -> Array:
    axis, (pairs, cos, sin) = _in_pairs(dy, cos, sin, interleaved)
    return (pairs * cos + lax.rev(pairs * sin, [axis])).reshape(dy.shape)
