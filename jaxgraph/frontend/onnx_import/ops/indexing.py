"""Ops that take indices. Each checks them: NumPy's while tracing, and the others in every call."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgraph.frontend.onnx_import.ops.registry import (
    Either,
    Node,
    chosen,
    is_float,
    one_type,
    op,
    xp,
)
from jaxgraph.frontend.onnx_import.ops.shapes import positions, sliced
from jaxgraph.frontend.onnx_import.values import Known, Value, lifted
from jaxgraph.graph import GraphError
from jaxgraph.ops.attributes import resolve_axis

_REDUCTIONS = {"none": "set", "add": "add", "mul": "multiply", "max": "max", "min": "min"}


def within(node: Node, index: Any, size: int) -> Either:
    """As int32. A negative one counts from the end."""
    index = node.checked(index, -size, size - 1)
    return np.where(index < 0, index + size, index) if xp(index) is np else index


def picked(x: Either, indices: Sequence[Either], axis: int = 0) -> Either:
    """`x[:, i, j]`, for indices that are in range."""
    if xp(x, *indices) is np:
        return x[(*[slice(None)] * axis, *indices)]
    return lifted(x).at[(*[slice(None)] * axis, *map(lifted, indices))].get(mode="clip")


@op("Gather", folds=True)
def gather(x: Either, indices: Value, *, axis: int = 0, node: Node) -> Either:
    axis = resolve_axis(axis, x.ndim)
    index = within(node, indices, x.shape[axis])
    if xp(index) is np and index.size and (np.diff(index.ravel()) == 1).all():
        run = sliced(x, axis, range(index.flat[0], index.flat[-1] + 1))
        return run.reshape((*x.shape[:axis], *index.shape, *x.shape[axis + 1 :]))
    return picked(x, [index], axis)


def _check_fit(x: Array, indices: Value, axis: int) -> None:
    pairs = enumerate(zip(indices.shape, x.shape, strict=False))
    if len(indices.shape) != x.ndim or any(own > size for n, (own, size) in pairs if n != axis):
        raise GraphError(f"indices of shape {list(indices.shape)} do not fit {list(x.shape)}")


@op("GatherElements")
def gather_elements(x: Array, indices: Value, *, axis: int = 0, node: Node) -> Array:
    _check_fit(x, indices, axis := resolve_axis(axis, x.ndim))
    index = lifted(within(node, indices, x.shape[axis]))
    box = [x.shape[n] if n == axis else size for n, size in enumerate(index.shape)]
    return jnp.take_along_axis(lax.slice(x, [0] * x.ndim, box), index, axis, mode="clip")


def _columns(node: Node, indices: Value, sizes: Sequence[int]) -> list[Either]:
    if not 1 <= (count := indices.shape[-1]) <= len(sizes):
        raise GraphError(f"an index has {count} entries, for {len(sizes)} axes")
    return [within(node, indices.array[..., n], sizes[n]) for n in range(count)]


@op("GatherND", folds=True)
def gather_nd(x: Either, indices: Value, *, batch_dims: int = 0, node: Node) -> Either:
    if indices.shape[:batch_dims] != x.shape[:batch_dims]:
        raise GraphError(f"the first {batch_dims} axes of the data and the indices differ")
    batch = [positions(indices.shape[:-1], n) for n in range(batch_dims)]
    return picked(x, [*batch, *_columns(node, indices, x.shape[batch_dims:])])


def _scattered(x: Array, indices: Sequence[Either], updates: Array, reduction: str) -> Array:
    one_type(x, updates)
    if reduction == "mean":
        return _averaged(x, indices, updates)
    places = x.at[tuple(map(lifted, indices))]
    y: Array = getattr(places, chosen("reduction", reduction, _REDUCTIONS))(updates, mode="clip")
    return y


def _averaged(x: Array, indices: Sequence[Either], updates: Array) -> Array:
    """Each element with its updates. Terms are divided first, so that their sum cannot overflow."""
    wide = jnp.promote_types(x.dtype, np.float32 if is_float(x) else np.int32)
    own, others = x.astype(wide), updates.astype(wide)
    counts = _scattered(jnp.ones_like(own), indices, jnp.ones_like(others), "add")
    shares = picked(counts, indices)
    if is_float(x):
        return _scattered(own / counts, indices, others / shares, "add").astype(x.dtype)
    whole = _scattered(own // counts, indices, others // shares, "add")
    rest = _scattered(own % counts, indices, others % shares, "add")
    return (whole + rest // counts).astype(x.dtype)


@op("ScatterElements", "Scatter")
def scatter_elements(
    x: Array, indices: Value, updates: Array, *, axis: int = 0, reduction: str = "none", node: Node
) -> Array:
    _check_fit(x, indices, axis := resolve_axis(axis, x.ndim))
    places = [positions(indices.shape, n) for n in range(x.ndim)]
    places[axis] = within(node, indices, x.shape[axis])
    return _scattered(x, places, updates, reduction)


@op("ScatterND")
def scatter_nd(
    x: Array, indices: Value, updates: Array, *, reduction: str = "none", node: Node
) -> Array:
    return _scattered(x, _columns(node, indices, x.shape), updates, reduction)


@op("TensorScatter")
def tensor_scatter(
    cache: Array,
    update: Array,
    starts: Value | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
    node: Node,
) -> Array:
    axis = resolve_axis(axis, cache.ndim)
    size, length = cache.shape[axis], update.shape[axis]
    first = starts.array if starts else np.zeros(cache.shape[0], np.int64)
    if chosen("mode", mode, {"linear": False, "circular": True}):
        return written(cache, update, (first % size).astype(np.int32), axis, wraps=True)
    return written(cache, update, node.checked(first, 0, size - length, "write index"), axis)


def written(cache: Array, update: Array, starts: Either, axis: int, wraps: bool = False) -> Array:
    """`cache` with `update` along an axis, from one start for each entry of the batch."""
    one_type(cache, update)
    if cache.shape[0] == 1 and not wraps:
        start = lifted(starts).reshape(())
        return lax.dynamic_update_slice_in_dim(cache, update, start, axis)
    # The axes before it become one, as a transpose would keep the cache from staying in place.
    lines, by_line = math.prod(cache.shape[:axis]), (len(cache), math.prod(cache.shape[1:axis]))
    firsts = jnp.broadcast_to(lifted(starts)[:, None], by_line).reshape(lines, 1)
    places = firsts + positions((1, update.shape[axis]), 1)
    indices = [positions(places.shape, 0), places % cache.shape[axis] if wraps else places]
    flat, new = (x.reshape(lines, *x.shape[axis:]) for x in (cache, update))
    return _scattered(flat, indices, new, "none").reshape(cache.shape)


@op("OneHot")
def one_hot(indices: Array, depth: Known, values: Array, *, axis: int = -1) -> Array:
    """ONNX defines an index out of range as a row of off values."""
    size, axis = int(depth.item()), resolve_axis(axis, indices.ndim + 1)
    index = jnp.expand_dims(indices.astype(np.int64) if is_float(indices) else indices, axis)
    index = jnp.clip(index.astype(np.int64), -size - 1, size).astype(np.int32)
    places = positions([size] * index.ndim, axis)
    return jnp.where((index == places) | (index == places - size), values[1], values[0])


@op("ReverseSequence")
def reverse_sequence(
    x: Array, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0, node: Node
) -> Array:
    counts = lifted(node.checked(lengths, 0, x.shape[time_axis], "length"))
    return reversed_within(x, counts, batch_axis, time_axis)


def reversed_within(x: Array, lengths: Array, batch_axis: int, time_axis: int) -> Array:
    time = positions(x.shape, time_axis)
    lengths = lengths.reshape([size if n == batch_axis else 1 for n, size in enumerate(x.shape)])
    index = jnp.where(time < lengths, lengths - 1 - time, time)
    return jnp.take_along_axis(x, index, time_axis, mode="clip")


def true_positions(mask: Either, node: Node) -> Either:
    """Of a flat mask, as int32. Only their number joins the signature."""
    if xp(mask) is np:
        return np.flatnonzero(mask).astype(np.int32)
    if not mask.size:
        return np.zeros(0, np.int32)
    ranks = lax.cumsum(mask.astype(np.int32))
    if not (count := int(node.known(ranks[-1], "count"))):
        return np.zeros(0, np.int32)
    places = jnp.where(mask, ranks - 1, np.int32(count))
    return jnp.zeros(count, np.int32).at[places].set(positions(mask.shape, 0), mode="drop")


@op("NonZero", folds=True)
def non_zero(x: Either, *, node: Node) -> Either:
    flat = true_positions(x.ravel() != np.zeros((), x.dtype), node)
    if not x.ndim or not flat.size:
        return np.zeros((x.ndim, flat.size), np.int64)
    strides = [np.int32(np.prod(x.shape[axis + 1 :])) for axis in range(x.ndim)]
    rows = [flat // stride % np.int32(size) for stride, size in zip(strides, x.shape, strict=True)]
    return xp(flat).stack(rows).astype(np.int64)


@op("Compress", folds=True)
def compress(x: Either, condition: Value, *, axis: int | None = None, node: Node) -> Either:
    x, axis = (x.ravel(), 0) if axis is None else (x, resolve_axis(axis, x.ndim))
    index = true_positions(condition.array.ravel(), node)
    if condition.array.size > x.shape[axis]:
        index = within(node, index, x.shape[axis])
    return picked(x, [index], axis)


@op("Unique")
def unique(x: Known, *, axis: int | None = None, sorted: int = 1) -> list[Known]:
    y, first, inverse, counts = np.unique(x, True, True, True, axis)
    order = np.arange(first.size) if sorted else np.argsort(first)
    numbers = first[order], np.argsort(order)[inverse.ravel()], counts[order]
    return [y.take(order, axis or 0), *(each.astype(np.int64) for each in numbers)]
