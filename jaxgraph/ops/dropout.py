"""Dropout, with oneDNN's Philox4x32-10 stream bit for bit."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgraph.graph import DType, GraphError, Op
from jaxgraph.ops.numerics import select
from jaxgraph.ops.registry import FLOATS, op
from jaxgraph.ops.sizes import wants_the_same
from jaxgraph.ops.traits import Traits

_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (np.uint32(0x9E3779B9), np.uint32(0xBB67AE85))
_ROUNDS = 10


def _multiply_wide(x: Array, factor: int) -> tuple[Array, Array]:
    """The high and low words of a 64-bit product, from 16-bit halves."""
    factor_high, factor_low = np.uint32(factor >> 16), np.uint32(factor & 0xFFFF)
    x_high, x_low = x >> 16, x & 0xFFFF
    middle = x_high * factor_low + (x_low * factor_low >> 16)
    carry = (x_low * factor_high + (middle & 0xFFFF)) >> 16
    return x_high * factor_high + (middle >> 16) + carry, x * np.uint32(factor)


def _philox(counter: list[Array], key: list[Array]) -> list[Array]:
    for _ in range(_ROUNDS):
        a_high, a_low = _multiply_wide(counter[0], _MULTIPLIERS[0])
        b_high, b_low = _multiply_wide(counter[2], _MULTIPLIERS[1])
        counter = [b_high ^ counter[1] ^ key[0], b_low, a_high ^ counter[3] ^ key[1], a_low]
        key = [word + step for word, step in zip(key, _KEY_STEPS, strict=True)]
    return counter


def _random_words(count: int, seed: Array, offset: Array) -> Array:
    """One word per element. Offset 0 selects an older stream, in which four share a word."""
    block = lax.iota(np.uint32, (count + 3) // 4)
    first = block << 2
    old = (offset[0] | offset[1]) == 0
    counter = [
        select(old, first, offset[0]),
        select(old, first + 1, offset[1]),
        first,
        select(old, first + 3, block >> 30),
    ]
    words = _philox(counter, [seed[0], select(old, seed[0], seed[1])])
    return jnp.stack([select(old, words[2], word) for word in words], axis=-1).ravel()[:count]


@op(
    "Dropout",
    Traits(
        "local",
        roles=["data", "seed", "seed", "probability"],
        f32_parameters=True,
        cancels=False,
        wants=wants_the_same,
        sign="kept",
    ),
    types={"seed": [DType.s64], "offset": [DType.s64]},
    results=[FLOATS, (DType.u8, DType.boolean)],
)
def dropout(x: Array, seed: Array, offset: Array, p: Array, *, node: Op) -> tuple[Array, Array]:
    if any(tensor.size != 1 for tensor in node.inputs[1:]):
        raise GraphError("seed, offset and p must have one element each")
    # The stream follows the elements as they lie in memory.
    order = node.outputs[0].with_shape(x.shape).order
    words = _random_words(x.size, seed.ravel(), offset.ravel())
    words = words.reshape([x.shape[axis] for axis in order]).transpose(np.argsort(order).tolist())
    p = p.reshape(()).clip(0, 1)
    # For an f32 p, word > floor((2**32 - 1) * p) comes to this, which needs no f64.
    least_kept = lax.ceil(p * 2.0**32).clip(min=1).astype(np.uint32)
    kept = (words >= least_kept) & (p < 1)
    return select(kept, x * (1 / select(p < 1, 1 - p, 1.0)), 0.0), kept
