"""Constants, shapes, and ops that move elements by a fixed rule."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgraph.frontend.onnx_import.ops.registry import (
    Either,
    Ints,
    Node,
    chosen,
    ints,
    is_float,
    one_type,
    op,
    traced_if_large,
    xp,
)
from jaxgraph.frontend.onnx_import.values import MOST_FOLDED, Known, Value, lifted, numpy_type
from jaxgraph.graph import GraphError
from jaxgraph.graph.limits import MAX_DIM
from jaxgraph.ops.attributes import resolve_axis
from jaxgraph.ops.indexing.indices import distinct_axes


@op("Constant")
def constant(
    *,
    value: Known | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
    node: Node,
) -> Any:
    if value is None:
        if (floats := value_floats if value_float is None else value_float) is not None:
            return np.array(floats, np.float32)
        return np.array(value_ints if value_int is None else value_int, np.int64)
    output = node.proto.outputs[0]
    is_named = node.is_outermost and not output.is_graph_output()
    return Value.constant(output.name or "", value, output.meta) if is_named else value


@op("Identity")
def identity(x: Value | None = None) -> Value | None:
    return x


@op("Shape")
def shape_of(x: Value, *, start: int = 0, end: int | None = None) -> Known:
    return np.array(x.shape[start:end], np.int64)


@op("Size")
def size_of(x: Value) -> Known:
    return np.array(math.prod(x.shape), np.int64)


@op("ConstantOfShape")
def constant_of_shape(shape: Known, *, value: Known | None = None) -> Known:
    return np.broadcast_to(np.float32(0) if value is None else value.reshape(()), ints(shape))


@op("EyeLike")
def eye_like(x: Value, *, dtype: int = 0, k: int = 0) -> Either:
    rows, columns = positions(x.shape, 0), positions(x.shape, 1)
    return (columns - rows == _diagonal(k)).astype(numpy_type(dtype) if dtype else x.dtype)


@op("Range")
def arange(start: Known, limit: Known, delta: Known, *, stash_type: int = 1) -> Either:
    first, end, step = (x.item() for x in (start, limit, delta))
    if not step:
        raise GraphError("delta is 0")
    count = max(math.ceil((end - first) / step) if is_float(start) else -((first - end) // step), 0)
    if count > MAX_DIM:
        raise GraphError(f"it has {count} elements; the limit is {MAX_DIM}")
    wide = jnp.promote_types(start.dtype, np.float32) if is_float(start) else start.dtype
    index = (np if count <= MOST_FOLDED else jnp).arange(count, dtype=wide)
    return (index * np.array(step, wide) + np.array(first, wide)).astype(start.dtype)


@op("Reshape", folds=True, invertible=True)
def reshape(x: Either, shape: Known, *, allowzero: int = 0) -> Either:
    sizes = [size if size or allowzero else x.shape[n] for n, size in enumerate(ints(shape))]
    if sizes.count(-1) == 1 and 0 not in sizes:
        sizes[sizes.index(-1)] = x.size // -math.prod(sizes)
    if min(sizes, default=0) < 0 or math.prod(sizes) != x.size:
        raise GraphError(f"cannot reshape {list(x.shape)} to {ints(shape)}")
    return x.reshape(sizes)


@op("Flatten", folds=True)
def flatten(x: Either, *, axis: int = 1) -> Either:
    axis = axis if axis == x.ndim else resolve_axis(axis, x.ndim)
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@op("Squeeze", folds=True, invertible=True)
def squeeze(x: Either, axes: Known | None = None) -> Either:
    return xp(x).squeeze(x, None if axes is None else tuple(ints(axes)))


@op("Unsqueeze", folds=True, invertible=True)
def unsqueeze(x: Either, axes: Known) -> Either:
    shape, rank = list(x.shape), x.ndim + axes.size
    places = {resolve_axis(axis, rank) for axis in ints(axes)}
    if len(places) < axes.size:
        raise GraphError(f"the axes {ints(axes)} repeat")
    for axis in sorted(places):
        shape.insert(axis, 1)
    return x.reshape(shape)


@op("Transpose", folds=True)
def transpose(x: Either, *, perm: Ints | None = None) -> Either:
    return xp(x).transpose(x, perm)


@op("Expand", folds=True)
def expand(x: Either, shape: Known) -> Either:
    return xp(x).broadcast_to(x, np.broadcast_shapes(x.shape, ints(shape)))


@op("Tile", folds=True)
def tile(x: Either, repeats: Known) -> Either:
    pairs = list(zip(ints(repeats), x.shape, strict=True))
    x = traced_if_large(x, [size for pair in pairs for size in pair])
    # Without the axes of size 1, so that the rank stays low.
    once = [n for count, size in pairs for n, full in ((1, count), (size, size)) if full != 1]
    repeated = xp(x).broadcast_to(x.reshape(once), [n for pair in pairs for n in pair if n != 1])
    return repeated.reshape([count * size for count, size in pairs])


@op("Concat", folds=True, invertible=True)
def concat(*parts: Either, axis: int) -> Either:
    one_type(*parts)
    axis = resolve_axis(axis, parts[0].ndim)
    if any(x.size for x in parts):  # as with a cache that is still empty
        parts = tuple(x for x in parts if x.size or (x.ndim > axis and x.shape[axis]))
    return np.concatenate(parts, axis) if xp(*parts) is np else lax.concatenate(parts, axis)


def sliced(x: Either, axis: int, positions: range) -> Either:
    if xp(x) is np:
        return x.take(np.array(positions, np.intp), axis)
    if not positions:
        return np.zeros((*x.shape[:axis], 0, *x.shape[axis + 1 :]), x.dtype)
    if positions.step < 0:
        return lax.rev(sliced(x, axis, positions[::-1]), [axis])
    step = positions.step if len(positions) > 1 else 1
    return lax.slice_in_dim(x, positions[0], positions[-1] + 1, step, axis)


@op("Slice", folds=True)
def slice_op(
    x: Either,
    starts: Value,
    ends: Value,
    axes: Known | None = None,
    steps: Known | None = None,
    *,
    node: Node,
) -> Either:
    count = math.prod(starts.shape)
    places = distinct_axes(range(count) if axes is None else ints(axes), x.ndim)
    strides = [1] * count if steps is None else ints(steps)
    if starts.numbers is None and ends.numbers is None and min(strides, default=0) > 0:
        return _window(lifted(x), starts.traced, ends.traced, places, strides, node)
    bounds = (ints(node.known(each)) for each in (starts, ends))
    for axis, start, end, step in zip(places, *bounds, strides, strict=True):
        start = max(start, -x.shape[axis])  # going backwards, Python would give nothing
        x = sliced(x, axis, range(x.shape[axis])[start:end:step])
    return x


def _window(x: Array, starts: Array, ends: Array, axes: Ints, steps: Ints, node: Node) -> Either:
    """Both bounds come at run time. Only their distance joins the signature, so it may move."""
    sizes = np.array([x.shape[axis] for axis in axes], starts.dtype)
    first, end = (
        jnp.clip(jnp.where(at < 0, at + sizes, at), 0, sizes).astype(np.int32)
        for at in (starts.reshape(sizes.shape), ends.reshape(sizes.shape))
    )
    lengths = ints(node.known(jnp.maximum(end - first, 0), "lengths"))
    for n, (axis, length, step) in enumerate(zip(axes, lengths, steps, strict=True)):
        if length and x.size:
            x = lax.dynamic_slice_in_dim(x, first[n], length, axis, allow_negative_indices=False)
        x = sliced(x, axis, range(0, length, step))
    return x


def parts_of(x: Either, axis: int, sizes: Ints) -> list[Either]:
    if min(sizes, default=0) < 0 or sum(sizes) != x.shape[axis]:
        raise GraphError(f"the sizes {list(sizes)} do not add up to {x.shape[axis]}")
    ends = np.cumsum(sizes).tolist()
    return [sliced(x, axis, range(end - size, end)) for size, end in zip(sizes, ends, strict=True)]


@op("Split", folds=True)
def split_op(
    x: Either, split: Known | None = None, *, axis: int = 0, num_outputs: int = 0, node: Node
) -> list[Either]:
    axis, count = resolve_axis(axis, x.ndim), len(node.proto.outputs)
    if split is not None and split.size:
        return parts_of(x, axis, ints(split))
    if num_outputs not in (0, count):
        raise GraphError(f"num_outputs is {num_outputs}, but it has {count} outputs")
    whole, size = x.shape[axis], -(-x.shape[axis] // count)
    return parts_of(x, axis, [min(size, max(whole - n * size, 0)) for n in range(count)])


@op("Pad", folds=True)
def pad(
    x: Either,
    pads: Known,
    value: Value | None = None,
    axes: Known | None = None,
    *,
    mode: str = "constant",
) -> Either:
    chosen("mode", mode, dict.fromkeys(["constant", "reflect", "edge", "wrap"]))
    places = distinct_axes(range(x.ndim) if axes is None else ints(axes), x.ndim)
    given = dict(zip(places, pads.reshape(2, -1).T.tolist(), strict=True))
    widths = [given.get(axis, [0, 0]) for axis in range(x.ndim)]
    x = traced_if_large(x, [size + sum(pair) for size, pair in zip(x.shape, widths, strict=True)])
    filler = value.array if value and value.array.size else np.zeros((), x.dtype)
    filler = filler.astype(x.dtype).reshape(())
    if mode == "constant" and (xp(x, filler) is jnp or pads.min(initial=0) < 0):
        return lax.pad(lifted(x), lifted(filler), [(low, high, 0) for low, high in widths])
    if mode == "constant":
        return np.pad(x, widths, constant_values=filler) if x.ndim else x
    for axis, (before, after) in enumerate(widths):
        x = sliced(x, axis, range(max(-before, 0), x.shape[axis] - max(-after, 0)))
    return xp(x).pad(x, np.maximum(widths, 0).tolist(), mode)


def positions(shape: Ints, axis: int) -> Array:
    """Each element's position along an axis, with size 1 along the others."""
    line = [size if n == axis % len(shape) else 1 for n, size in enumerate(shape)]
    return lax.broadcasted_iota(np.int32, line, axis % len(shape))


def _diagonal(k: Any) -> Any:
    """As int32, which reaches beyond every matrix."""
    return (
        xp(k := np.asarray(k) if isinstance(k, int) else k).clip(k, -MAX_DIM, MAX_DIM).astype("i4")
    )


@op("Trilu")
def trilu(x: Array, k: Value | None = None, *, upper: int = 1) -> Array:
    offset = positions(x.shape, -1) - positions(x.shape, -2)
    diagonal = _diagonal(k.array.reshape(()) if k else 0)
    return jnp.where(offset >= diagonal if upper else offset <= diagonal, x, np.zeros((), x.dtype))


@op("DepthToSpace")
def depth_to_space(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    batch, channels, height, width = x.shape
    block, depth = (blocksize, blocksize), channels // blocksize**2
    if chosen("mode", mode, {"DCR": True, "CRD": False}):
        x = x.reshape(batch, *block, depth, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        x = x.reshape(batch, depth, *block, height, width).transpose(0, 1, 4, 2, 5, 3)
    return x.reshape(batch, depth, height * blocksize, width * blocksize)


@op("SpaceToDepth")
def space_to_depth(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    batch, channels, height, width = *x.shape[:2], *(size // blocksize for size in x.shape[2:])
    order = chosen("mode", mode, {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)})
    x = x.reshape(batch, channels, height, blocksize, width, blocksize).transpose(order)
    return x.reshape(batch, channels * blocksize**2, height, width)
