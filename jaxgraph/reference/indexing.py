"""Ops that pick elements by their position, or find positions."""

import itertools
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from jaxgraph.graph import Op
from jaxgraph.reference.axes import along
from jaxgraph.reference.interpreter import store
from jaxgraph.reference.logic import low_bits
from jaxgraph.reference.registry import Array, register

Ints = tuple[int, ...]


@register("Slice", exact=True)
def slice_op(x: Array, *, axes: Ints, starts: Ints, ends: Ints, steps: Ints) -> Any:
    index = [slice(None)] * x.ndim
    for axis, *bounds in itertools.zip_longest(axes, starts, ends, steps):
        index[axis] = slice(*bounds)
    return x[tuple(index)]


@register("Split", exact=True)
def split(x: Array, *, axis: int, sizes: Ints) -> list[Array]:
    return np.split(x, np.cumsum(sizes)[:-1], axis)


@register("Pad", exact=True)
def pad(x: Array, value: Any = None, *, pads_between: Ints, op: Op) -> Array:
    shape = op.outputs[0].shape
    filler = 0 if value is None else store(value, op.inputs[0].dtype).reshape(())
    result, sources, targets = np.full(shape, filler, x.dtype), [], []
    for axis, begin in enumerate(op.attrs["pads_begin"]):
        places = begin + np.arange(x.shape[axis]) * (
            1 + (pads_between[axis] if pads_between else 0)
        )
        sources.append(np.flatnonzero((places >= 0) & (places < shape[axis])))
        targets.append(places[sources[-1]])
    result[np.ix_(*targets)] = x[np.ix_(*sources)]
    return result


def _box(x: Array, starts: Sequence[Array], axes: Ints, shape: Ints) -> tuple[slice, ...]:
    box = [slice(size) for size in shape]
    for axis, start in zip(axes, starts, strict=True):
        first = min(max(int(start.item()), 0), x.shape[axis] - shape[axis])
        box[axis] = slice(first, first + shape[axis])
    return tuple(box)


@register("DynamicSlice", exact=True)
def dynamic_slice(x: Array, *starts: Array, axes: Ints, op: Op) -> Any:
    return x[_box(x, starts, axes, op.outputs[0].shape)]


@register("DynamicUpdateSlice", exact=True)
def dynamic_update_slice(x: Array, update: Array, *starts: Array, axes: Ints, op: Op) -> Array:
    result = x.copy()
    result[_box(x, starts, axes, update.shape)] = store(update, op.inputs[0].dtype)
    return result


@register("CheckRange", exact=True)
def check_range(x: Array, *, min: int, max: int) -> Any:
    return x.astype(np.int64).clip(min, max).astype(np.int32)


def _places(x: Array, indices: Sequence[Array], op: Op) -> tuple[list[Array], Array]:
    """For each gathered element: its clipped position along every axis, and if it is in range."""
    axis, shared = op.attrs["axis"] % x.ndim, op.attrs["batch_dims"]
    indices = np.broadcast_arrays(*(index.astype(np.int64) for index in indices))
    end, picks = axis + len(indices), indices[0].ndim - shared
    rank = x.ndim - len(indices) + picks
    places = [along(np.arange(x.shape[n]), n, rank) for n in range(axis)]
    in_range = np.asarray(True)
    for index, size in zip(indices, x.shape[axis:end], strict=True):
        index = np.expand_dims(index, (*range(shared, axis), *range(axis + picks, rank)))
        if op.attrs["from_end"]:
            index = np.where(index < 0, index + size, index)
        in_range = in_range & (index >= 0) & (index < size)
        places.append(index.clip(0, size - 1))
    places += [along(np.arange(x.shape[n]), n - x.ndim, rank) for n in range(end, x.ndim)]
    return places, in_range


@register("Gather", exact=True)
def gather(x: Array, *indices: Array, mode: str, op: Op) -> Any:
    (places, in_range), dtype = _places(x, indices, op), op.inputs[0].dtype
    if mode == "clip":
        return x[tuple(places)]
    filler: float = 0 if mode == "zero" else np.nan if dtype.is_float else 1
    if mode == "fill" and dtype.is_integer:
        limits = ml_dtypes.iinfo(dtype.numpy)
        filler = limits.min or limits.max
    return np.where(in_range, x[tuple(places)], np.asarray(filler, x.dtype))


@register("Scatter")
def scatter(x: Array, updates: Array, *indices: Array, reduction: str, mode: str, op: Op) -> Array:
    (places, in_range), dtype = _places(x, indices, op), op.inputs[0].dtype
    if reduction == "set" or not dtype.is_float:
        updates = store(updates, dtype).astype(x.dtype)
    *places, updates, kept = np.broadcast_arrays(*places, updates, in_range | (mode == "clip"))
    result, where = x.copy(), tuple(place[kept] for place in places)
    if reduction == "set":
        result[where] = updates[kept]
    else:
        np.add.at(result, where, updates[kept])
    return low_bits(result.astype(np.int64), dtype) if dtype.is_integer else result


@register("TopK", exact=True)
def top_k(x: Array, *, k: int, axis: int) -> tuple[Array, Array]:
    """In the total order of floats, where -0 is less than 0, and a NaN lies beyond infinity."""
    wide = x.astype(np.float64)
    sizes = np.abs(wide).view(np.int64)
    ranks = x if x.dtype == np.int64 else np.where(np.signbit(wide), -1 - sizes, sizes)
    positions = np.argsort(~ranks, axis, kind="stable").take(range(k), axis)
    return np.take_along_axis(x, positions, axis), positions.astype(np.int32)


@register("Sort", exact=True)
def sort(x: Array, *, axis: int) -> tuple[Array, Array]:
    positions = np.argsort(x.astype(np.float64), axis, kind="stable")
    return np.take_along_axis(x, positions, axis), positions.astype(np.int32)


@register("ArgMax", exact=True)
def arg_max(x: Array, *, axis: int, smallest: bool) -> Any:
    return (np.argmin if smallest else np.argmax)(x.astype(np.float64), axis).astype(np.int32)


@register("CumSum")
def cumulative_sum(x: Array, *, axis: int, reverse: bool, op: Op) -> Any:
    dtype = op.inputs[0].dtype
    x = x.astype(np.int64) if dtype.is_integer else x
    sums = np.flip(np.flip(x, axis).cumsum(axis), axis) if reverse else x.cumsum(axis)
    return low_bits(sums, dtype) if dtype.is_integer else sums


def _halves(width: int, interleaved: bool) -> tuple[slice, slice]:
    if interleaved:
        return slice(0, None, 2), slice(1, None, 2)
    return slice(width // 2), slice(width // 2, None)


def _for_half(table: Array, half: slice, width: int) -> Array:
    return table[..., half] if table.shape[-1:] == (width,) else table


@register("Rotary")
def rotary(x: Array, cos: Array, sin: Array, *, interleaved: bool) -> Array:
    width, y = x.shape[-1], np.empty_like(x)
    a, b = _halves(width, interleaved)
    y[..., a] = x[..., a] * _for_half(cos, a, width) - x[..., b] * _for_half(sin, a, width)
    y[..., b] = x[..., b] * _for_half(cos, b, width) + x[..., a] * _for_half(sin, b, width)
    return y


@register("RotaryBackward")
def rotary_backward(dy: Array, cos: Array, sin: Array, *, interleaved: bool) -> Array:
    width, dx = dy.shape[-1], np.empty_like(dy)
    a, b = _halves(width, interleaved)
    dx[..., a] = dy[..., a] * _for_half(cos, a, width) + dy[..., b] * _for_half(sin, b, width)
    dx[..., b] = dy[..., b] * _for_half(cos, b, width) - dy[..., a] * _for_half(sin, a, width)
    return dx
