"""Reductions, running sums and rankings."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgraph.frontend.jax_import.graph_ops import graph_op
from jaxgraph.frontend.onnx_import.ops.elementwise import divide
from jaxgraph.frontend.onnx_import.ops.registry import (
    Either,
    has_kinds,
    ints,
    is_float,
    op,
    scalar,
    xp,
)
from jaxgraph.frontend.onnx_import.ops.shapes import sliced
from jaxgraph.frontend.onnx_import.values import Known
from jaxgraph.graph import GraphError
from jaxgraph.ops.attributes import resolve_axis
from jaxgraph.ops.indexing.indices import distinct_axes

Axes = tuple[int, ...]
Reduce = Callable[[Either, Axes], Either]  # it keeps the axes, with size 1


def _is_traced_index(x: Either) -> bool:
    """Our reductions take only floats, but CumSum and TopK take these too."""
    return xp(x) is jnp and x.dtype in (np.int32, np.int64) and x.size > 0


def _by_rows(x: Array, axes: Axes, reduce: Callable[[Array], Array]) -> Array:
    """`reduce` takes a matrix, and gives one column."""
    rows = jnp.moveaxis(x, axes, range(-len(axes), 0))
    y = reduce(rows.reshape(-1, math.prod(x.shape[axis] for axis in axes)))
    return y.reshape([1 if axis in axes else size for axis, size in enumerate(x.shape)])


def _sum(x: Either, axes: Axes) -> Either:
    if _is_traced_index(x):
        return _by_rows(x, axes, lambda rows: lax.cumsum(rows, 1)[:, -1:])
    return xp(x).sum(x, axes, None if is_float(x) else x.dtype, keepdims=True)


def _limits(x: Either) -> tuple[Any, Any]:
    if is_float(x) or x.dtype == bool:
        return (-np.inf, np.inf) if is_float(x) else (False, True)
    return np.iinfo(x.dtype).min, np.iinfo(x.dtype).max


def _max(x: Either, axes: Axes) -> Either:
    if _is_traced_index(x):
        return _by_rows(x, axes, lambda rows: lax.top_k(rows, 1)[0])
    return xp(x).max(x, axes, keepdims=True, initial=None if x.size else _limits(x)[0])


def _min(x: Either, axes: Axes) -> Either:
    if _is_traced_index(x):
        return ~_max(~x, axes)
    return xp(x).min(x, axes, keepdims=True, initial=None if x.size else _limits(x)[1])


def _product(x: Either, axes: Axes) -> Either:
    return xp(x).prod(x, axes, None if is_float(x) else x.dtype, keepdims=True)


def _mean(x: Either, axes: Axes) -> Either:
    return divide(_sum(x, axes), scalar(math.prod(x.shape[axis] for axis in axes), x))


def _in_floats(reduce: Reduce) -> Reduce:
    def wide(x: Either, axes: Axes) -> Either:
        dtype = jnp.promote_types(x.dtype, np.float32 if is_float(x) else np.float64)
        return reduce(x.astype(dtype), axes).astype(x.dtype)

    return wide


def _log_sum_exp(x: Array, axes: Axes) -> Array:
    if has_kinds(x) and x.size:
        return _by_rows(x, axes, lambda rows: graph_op("LogSumExp", rows, axis=1))
    return jax.nn.logsumexp(x, axes, keepdims=True)


def _reduction(name: str, reduce: Reduce, has_kind: bool = False, folds: bool = True) -> None:
    @op(name, folds=folds)
    def reduction(
        x: Either, axes: Known | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Either:
        given = [] if axes is None else ints(axes)
        if not given and not noop_with_empty_axes:
            given = list(range(x.ndim))
        places = tuple(sorted(distinct_axes(given, x.ndim)))
        if has_kind and places and xp(x) is jnp and has_kinds(x) and x.size:
            y = graph_op(name, x, axes=places, keep_dims=True)
        else:
            y = reduce(x, places)
        return y if keepdims else y.reshape([n for a, n in enumerate(y.shape) if a not in places])


_reduction("ReduceSum", _sum)
_reduction("ReduceMax", _max)
_reduction("ReduceMin", _min)
_reduction("ReduceProd", _product)
_reduction("ReduceMean", _mean, has_kind=True)
_reduction("ReduceL1", lambda x, axes: _sum(abs(x), axes), has_kind=True)
_reduction("ReduceL2", _in_floats(lambda x, axes: xp(x).sqrt(_sum(x * x, axes))), has_kind=True)
_reduction("ReduceSumSquare", lambda x, axes: _sum(x * x, axes))
_reduction("ReduceLogSum", _in_floats(lambda x, axes: xp(x).log(_sum(x, axes))))
_reduction("ReduceLogSumExp", _in_floats(_log_sum_exp), folds=False)


def position_of_extreme(x: Array, axis: int, smallest: bool = False) -> Array:
    """The first one, as int32."""
    if x.dtype == np.int64:
        return lax.top_k(jnp.moveaxis(~x if smallest else x, axis, -1), 1)[1][..., 0]
    return (lax.argmin if smallest else lax.argmax)(x, axis, np.int32)


def _extreme(name: str, smallest: bool) -> None:
    @op(name)
    def extreme(x: Array, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Array:
        axis = resolve_axis(axis, x.ndim)
        if select_last_index:
            y = x.shape[axis] - 1 - position_of_extreme(lax.rev(x, [axis]), axis, smallest)
        else:
            y = position_of_extreme(x, axis, smallest)
        return (jnp.expand_dims(y, axis) if keepdims else y).astype(np.int64)


_extreme("ArgMax", smallest=False)
_extreme("ArgMin", smallest=True)


@op("TopK")
def top_k(x: Array, k: Known, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Array]:
    axis, count = resolve_axis(axis, x.ndim), int(k.item())
    if not 0 <= count <= x.shape[axis]:
        raise GraphError(f"k is {count}, but must lie from 0 to {x.shape[axis]}")

    def flipped(y: Array) -> Array:
        return y if largest else -y if is_float(y) else ~y

    values, indices = lax.top_k(jnp.moveaxis(flipped(x), axis, -1), count)
    return [jnp.moveaxis(y, -1, axis) for y in (flipped(values), indices.astype(np.int64))]


def _running(name: str, function: str, neutral: int) -> None:
    @op(name, folds=True)
    def running(x: Either, axis: Known, *, exclusive: int = 0, reverse: int = 0) -> Either:
        along = resolve_axis(int(axis.item()), x.ndim)
        x = xp(x).flip(x, along) if reverse else x
        if exclusive and x.size:
            first = np.full(
                [1 if n == along else s for n, s in enumerate(x.shape)], neutral, x.dtype
            )
            x = xp(x).concatenate([first, sliced(x, along, range(x.shape[along] - 1))], along)
        y = getattr(xp(x), function)(x, along, x.dtype)
        return xp(y).flip(y, along) if reverse else y


_running("CumSum", "cumsum", 0)
_running("CumProd", "cumprod", 1)


@op("LogCumSumExp")
def log_cum_sum_exp(x: Array, *, axis: int = 0) -> Array:
    wide = x.astype(jnp.promote_types(x.dtype, np.float32))
    return lax.cumlogsumexp(wide, resolve_axis(axis, x.ndim)).astype(x.dtype)
