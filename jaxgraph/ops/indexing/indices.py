"""What all ops that take indices share."""

from collections.abc import Sequence

import numpy as np
from jax import Array, lax

from jaxgraph.graph import DType, GraphError
from jaxgraph.ops.attributes import resolve_axis
from jaxgraph.ops.numerics import select
from jaxgraph.ops.registry import INTEGERS, DTypes, op
from jaxgraph.ops.traits import Traits, no_arithmetic

INDEX_TYPES: DTypes = (*INTEGERS, DType.s64)


def as_s32(index: Array) -> Array:
    """An s64 index that s32 cannot hold stays out of range, on its own side."""
    if index.dtype != np.uint32:  # the words of an s64
        return lax.convert_element_type(index, np.int32)
    words = lax.bitcast_convert_type(index, np.int32)
    low, high = (lax.index_in_dim(words, n, -1, keepdims=False) for n in (0, 1))
    limits, sign = np.iinfo(np.int32), -lax.convert_element_type(low < 0, np.int32)
    return select(high > sign, limits.max, select(high < sign, limits.min, low))


def clipped(index: Array, largest: int) -> Array:
    """XLA would clip it too, but forgets to when it merges a slice into a slice."""
    return lax.clamp(np.int32(0), index, np.int32(largest))


@op(
    "CheckRange",
    Traits("local", cheap=True, roles=["index"], flops=no_arithmetic, checks_range=True),
    types={"x": INDEX_TYPES},
    results=[[DType.s32]],
    default_results=lambda node: [DType.s32],
)
def check_range(x: Array, *, min: int, max: int, what: str = "index") -> Array:
    """`x` as s32. A program's call fails if it leaves the range, and the result is clipped."""
    limits = np.iinfo(np.int32)
    if not limits.min <= min <= max <= limits.max:
        raise GraphError(f"min and max must be s32 and in order, but are {min} and {max}")
    return lax.clamp(np.int32(min), as_s32(x), np.int32(max))


def distinct_axes(axes: Sequence[int], rank: int) -> list[int]:
    resolved = [resolve_axis(axis, rank) for axis in axes]
    if len(set(resolved)) < len(resolved):
        raise GraphError(f"axes {list(axes)} names an axis twice")
    return resolved


def expect_entries(count: int, **lists: Sequence[object]) -> None:
    for name, entries in lists.items():
        if len(entries) != count:
            raise GraphError(f"{name} needs one entry for each of {count} axes, not {len(entries)}")
