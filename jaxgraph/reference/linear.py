"""Matrix products, reductions and interpolation."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxgraph.graph import DType, Op
from jaxgraph.reference.axes import along
from jaxgraph.reference.logic import low_bits
from jaxgraph.reference.registry import Array, register


def _matrix_batch_axes(op: Op) -> int:
    return op.outputs[0].rank - 2 if min(t.rank for t in op.inputs[:2]) > 1 else 0


@register("MatMul", batch_axes=_matrix_batch_axes)
def matmul(
    a: Array, b: Array, bias: Array | None = None, *, transpose_a: bool, transpose_b: bool
) -> Any:
    a = a.mT if transpose_a and a.ndim > 1 else a
    b = b.mT if transpose_b and b.ndim > 1 else b
    y = np.matmul(a, b)
    if bias is not None:
        y += bias
    return y


def _register_reduction(kind: str, reduce: Callable[..., Any]) -> None:
    @register(kind)
    def reduction(x: Array, *_: Array, axes: tuple[int, ...], keep_dims: bool, op: Op) -> Any:
        if kind == "ReduceSum" and op.inputs[0].dtype is DType.s32:  # which wraps
            return low_bits(x.astype(np.int64).sum(axes, keepdims=keep_dims), DType.s32)
        return reduce(x, axis=tuple(axes), keepdims=keep_dims) if axes else x


def mean(x: Array, axis: tuple[int, ...], keepdims: bool = True) -> Any:
    """As `np.mean`, which warns of empty axes."""
    return x.sum(axis, keepdims=keepdims) / np.float64(math.prod(x.shape[n] for n in axis))


_register_reduction("ReduceSum", np.sum)
_register_reduction("ReduceMean", mean)
_register_reduction("ReduceProd", np.prod)
_register_reduction("ReduceMax", lambda x, **over: x.max(initial=-np.inf, **over))
_register_reduction("ReduceMin", lambda x, **over: x.min(initial=np.inf, **over))
_register_reduction("ReduceL1", lambda x, **over: np.abs(x).sum(**over))
_register_reduction("ReduceL2", lambda x, **over: np.sqrt(np.square(x).sum(**over)))


def _taps(n: int, m: int, mode: str, coordinates: str) -> list[tuple[Array, Array]]:
    """(source index, weight) pairs whose sum resizes an axis from `n` to `m`."""
    o = np.arange(m)
    if coordinates == "align_corners":
        scale, u = max(m - 1, 1), o * (n - 1)
    else:
        scale, u = 2 * m, 2 * o * n + n - m
    u = np.clip(u, 0, (n - 1) * scale)  # the position, times `scale`
    if mode == "nearest":
        return [((2 * u + scale) // (2 * scale), np.ones(m))]
    share = u % scale / scale
    return [(u // scale, 1 - share), (-(-u // scale), share)]


def _spatial_axes(x: Array, data_format: str) -> range:
    return range(2, x.ndim) if data_format == "NCX" else range(1, x.ndim - 1)


@register("Interpolate")
def interpolate(
    x: Array, *_: Array, op: Op, mode: str, coordinate_transformation_mode: str, data_format: str
) -> Array:
    for axis in _spatial_axes(x, data_format):
        taps = _taps(x.shape[axis], op.outputs[0].shape[axis], mode, coordinate_transformation_mode)
        x = np.asarray(sum(x.take(i, axis) * along(w, axis, x.ndim) for i, w in taps))
    return x


@register("InterpolateBackward")
def interpolate_backward(
    x: Array, dy: Array, *_: Array, mode: str, coordinate_transformation_mode: str, data_format: str
) -> Array:
    for axis in _spatial_axes(x, data_format):
        n, rows = x.shape[axis], np.moveaxis(dy, axis, 0)
        total = np.zeros((n, *rows.shape[1:]))
        for index, weight in _taps(n, len(rows), mode, coordinate_transformation_mode):
            # Indices never decrease, so each source's contributions lie side by side.
            sources, starts = np.unique(index, return_index=True)
            total[sources] += np.add.reduceat(rows * along(weight, 0, x.ndim), starts)
        dy = np.moveaxis(total, 0, axis)
    return dy
