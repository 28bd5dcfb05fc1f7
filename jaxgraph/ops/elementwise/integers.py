"""Exact arithmetic on s32. A result is rounded to nearest even and saturates, as any op's is."""

import numpy as np
from jax import Array, lax

from jaxgraph.ops.numerics import as_f32, select

_LOWEST, _HIGHEST = np.int32(-(2**31)), np.int32(2**31 - 1)
_ZERO, _MINUS_ONE = np.int32(0), np.int32(-1)


def add(a: Array, b: Array) -> Array:
    return a + lax.min(lax.max(b, _LOWEST - lax.min(a, _ZERO)), _HIGHEST - lax.max(a, _ZERO))


def subtract(a: Array, b: Array) -> Array:
    least, most = lax.max(a, _MINUS_ONE) - _HIGHEST, lax.min(a, _MINUS_ONE) - _LOWEST
    return a - lax.min(lax.max(b, least), most)


def multiply(a: Array, b: Array) -> Array:
    """A product that has wrapped lies 2³² or more from the one in f32."""
    wrapped, estimate = a * b, as_f32(a) * as_f32(b)
    return select(lax.abs(estimate - as_f32(wrapped)) > 2.0**31, _limit(estimate < 0), wrapped)


def squared_difference(a: Array, b: Array) -> Array:
    difference = subtract(a, b)
    return multiply(difference, difference)


def divide(a: Array, b: Array) -> Array:
    """Division by 0 saturates, and 0 / 0 is 0, as the f32 quotient would convert."""
    divisor = select((b == 0) | (b == -1), 1, b)
    quotient = lax.div(a, divisor)
    # Sizes are negated, since the lowest s32 has no positive counterpart.
    remainder = _negated_size(a - quotient * divisor)
    to_next = _negated_size(divisor) - remainder
    rounds_away = (remainder < to_next) | ((remainder == to_next) & (quotient & 1 == 1))
    step = select((a < 0) ^ (b < 0), -1, lax.full_like(quotient, 1))
    quotient = select(rounds_away, quotient + step, quotient)
    quotient = select(b == -1, subtract(lax.full_like(a, 0), a), quotient)
    return select((b == 0) & (a != 0), _limit(a < 0), quotient)


def _negated_size(x: Array) -> Array:
    return lax.min(x, -x)


def _limit(is_negative: Array) -> Array:
    return select(is_negative, lax.full(is_negative.shape, _LOWEST), int(_HIGHEST))
