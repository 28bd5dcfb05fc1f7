"""Seeded random arrays of a given magnitude, in any element type."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from jaxgraph.graph import DType, Tensor
from jaxgraph.ops.sizes import Sign
from jaxgraph.reference import Array, store

# "nonzero" and "positive" values lie within a factor of 1.65 of the magnitude.

TABLE = 1 << 16  # larger tensors pick from a table of this many draws, which is far cheaper


@dataclass(frozen=True)
class Fill:
    """Values that lie `rms` from `centre`, as a root mean square."""

    rms: float = 1.0
    sign: Sign = "any"
    centre: float = 0.0


def draw(tensor: Tensor, fill: Fill, rng: np.random.Generator) -> Array:
    table = _values(min(tensor.size, TABLE), tensor.dtype, fill, rng)
    if tensor.size <= TABLE:
        return table.reshape(tensor.shape)
    array = np.empty(tensor.size, table.dtype)
    for start in range(0, array.size, TABLE):
        piece = array[start : start + TABLE]
        picks = rng.bit_generator.random_raw(TABLE // 4).view(np.uint16)
        table.take(picks[: piece.size], out=piece, mode="wrap")
    return array.reshape(tensor.shape)


def _values(count: int, dtype: DType, fill: Fill, rng: np.random.Generator) -> Array:
    if dtype is DType.boolean:
        return rng.random(count) < 0.5
    if fill.sign == "any" and count > 1:
        offsets = rng.standard_normal(count)
    else:  # a lone value is mostly a scale, which a draw near zero would spoil
        offsets = np.exp(rng.uniform(-0.5, 0.5, count))
        if fill.sign == "nonzero" and count > 1:
            offsets *= rng.choice([-1, 1], count)
    offsets *= fill.rms
    if dtype.is_integer:
        offsets = _steps(offsets, dtype, fill, rng)
    else:
        largest = float(ml_dtypes.finfo(dtype.numpy).max) / 2
        offsets = offsets.clip(-largest, largest)
    return store(fill.centre + offsets, dtype)


def _steps(offsets: Array, dtype: DType, fill: Fill, rng: np.random.Generator) -> Array:
    """Whole steps from the centre, on the side of it that the type has room for."""
    if fill.sign != "any":
        offsets = np.sign(offsets) * np.maximum(np.abs(offsets), 1)
    elif fill.rms < 1:  # finer than one step: thin the values out instead
        offsets = np.sign(offsets) * (rng.random(offsets.size) < fill.rms**2)
    limits = ml_dtypes.iinfo(dtype.numpy)
    outside = (fill.centre + offsets < limits.min - 0.5) | (
        fill.centre + offsets > limits.max + 0.5
    )
    return np.where(outside, -offsets, offsets)
