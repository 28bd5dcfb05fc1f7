"""MaxPool and AvgPool, and their transposes."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import ml_dtypes
import numpy as np
from jax import Array, lax

from jaxgraph.graph import GraphError, Op, Shape
from jaxgraph.ops.adjoint import adjoint
from jaxgraph.ops.attributes import Attribute, Ints, expect_shape, spatial_axes
from jaxgraph.ops.numerics import exact_quotient, maximum, select
from jaxgraph.ops.reduction import sum_over
from jaxgraph.ops.registry import INDICES, op
from jaxgraph.ops.sizes import wants_the_same
from jaxgraph.ops.traits import Traits, channels_last, first_two_inputs
from jaxgraph.ops.windows import WINDOW_ATTRS, Window, gradient_shape, spatial_shape

MAX_DILATED_TAPS = 256  # per axis; each is traced on its own
_MAX_UNROLLED_TAPS = 5
_SHORT_SUM = 64  # XLA adds a window's taps one after another, which drifts over more than this

_POOL = WINDOW_ATTRS | {"kernel": Attribute(Ints, required=True)}
_MAX = _POOL | {"dilations": Attribute(Ints, ())}
_AVERAGE = _POOL | {"exclude_pad": Attribute(bool, required=True)}
_ROUNDING = {"rounding_type": Attribute(Literal["floor", "ceil"], "floor")}
_MINUS_INF = {"keep_minus_inf": Attribute(bool)}  # oneDNN lacks it, so it has no default to save


def _reduce_windows(
    x: Array, identity: Any, combine: Callable[[Array, Array], Array], window: Window, axes: range
) -> Array:
    def on_all_axes(spatial: Sequence[Any], other: Any) -> list[Any]:
        return [*[other] * axes.start, *spatial, *[other] * (x.ndim - axes.stop)]

    result: Array = lax.reduce_window(
        x,
        identity,
        combine,
        on_all_axes(window.kernel, 1),
        on_all_axes(window.strides, 1),
        [(0, 0)] * x.ndim,
    )
    return result


def _window_maximum(x: Array, window: Window, axes: range) -> Array:
    x = window.padded(x, axes, -np.inf)
    if max(window.dilations) == 1 and max(window.kernel) > _MAX_UNROLLED_TAPS:
        # XLA's CPU library overlooks a NaN in a maximum.
        has_nan = _reduce_windows(lax.ne(x, x), False, lax.bitwise_or, window, axes)
        return select(has_nan, np.nan, _reduce_windows(x, -np.inf, lax.max, window, axes))
    # Comparing tap by tap is faster, and JAX cannot transpose a dilated reduce_window.
    if max(window.kernel) > MAX_DILATED_TAPS:
        raise GraphError(f"a dilated kernel is limited to {MAX_DILATED_TAPS} taps per axis")
    for n in reversed(range(len(axes))):  # so that ties go to the first tap in row-major order
        x = functools.reduce(lambda best, tap: maximum(tap, best), window.taps(x, axes, n))
    return x


def _geometry(x: Array, node: Op) -> tuple[Window, range, Shape]:
    """The window, the axes that it slides along, and the shape of the result."""
    window, axes = Window.of(node), spatial_axes(x.ndim, node.attrs["data_format"])
    sizes = window.slide(spatial_shape(node, x.shape))
    return window, axes, (*x.shape[: axes.start], *sizes, *x.shape[axes.stop :])


def _maximum_or_minus_inf(x: Array, node: Op) -> Array:
    window, axes, shape = _geometry(x, node)
    return _window_maximum(x, window, axes) if x.size else lax.full(shape, -np.inf, np.float32)


def _taps(node: Op) -> int:
    taps: int = math.prod(node.attrs["kernel"])
    return taps


_pooling = functools.partial(
    Traits, "reduces", "pooling", order=channels_last, wants=wants_the_same, sign="kept"
)
_gradient = functools.partial(Traits, "reduces", "pooling", batched=first_two_inputs, terms=_taps)


def least_maximum(node: Op) -> float:
    """Where a MaxPool starts from: oneDNN from the lowest finite value, and JAX from -inf."""
    lowest = float(ml_dtypes.finfo(node.outputs[0].dtype.numpy).min)
    return -math.inf if node.attrs.get("keep_minus_inf") else lowest


@op("MaxPool", _pooling(terms=lambda node: 1), attrs=_MAX | _ROUNDING | _MINUS_INF)
def max_pool(x: Array, *, node: Op) -> Array:
    y = _maximum_or_minus_inf(x, node)
    return select(y == -np.inf, least_maximum(node), y)


@op("MaxPoolBackward", _gradient(gradient_of="MaxPool", roles=["data", "gradient"]), attrs=_MAX)
def max_pool_backward(x: Array, dy: Array, *, node: Op) -> Array:
    y, pull_back = jax.vjp(lambda x: _maximum_or_minus_inf(x, node), x)
    expect_shape("dy", dy.shape, y.shape)
    dx: Array = pull_back(select(lax.ne(y, y), 0.0, dy))[0]  # no tap equals a NaN
    return dx


def _window_sums(x: Array, window: Window, axes: range) -> Array:
    x = window.padded(x, axes, 0)
    if math.prod(window.kernel) <= _SHORT_SUM or not x.size:
        return _reduce_windows(x, 0.0, lax.add, window, axes)
    for axis, taps, stride in zip(axes, window.kernel, window.strides, strict=True):
        x = _strided_sums(x, axis, taps, stride)
    return x


def _strided_sums(x: Array, axis: int, taps: int, stride: int) -> Array:
    """Along one axis. A window is some whole strides, and the start of the next one."""
    count = (x.shape[axis] - taps) // stride + 1
    stride = stride if count > 1 else taps
    whole, rest = divmod(taps, stride)
    length = (count - 1 + whole + bool(rest)) * stride
    pads = [(0, length - x.shape[axis] if n == axis else 0, 0) for n in range(x.ndim)]
    blocks = lax.pad(x, np.float32(0), pads)
    blocks = blocks.reshape(*x.shape[:axis], -1, stride, *x.shape[axis + 1 :])

    def block_sums(first: int, number: int, size: int) -> Array:
        part = lax.slice_in_dim(blocks, first, first + number, axis=axis)
        part = lax.slice_in_dim(part, 0, size, axis=axis + 1)
        return lax.squeeze(sum_over(part, [axis + 1]), [axis + 1])

    parts = [block_sums(whole, count, rest)] if rest else []
    if whole:
        parts.append(_sliding_sums(block_sums(0, count - 1 + whole, stride), axis, whole))
    return functools.reduce(lax.add, parts)


def _sliding_sums(x: Array, axis: int, taps: int, gap: int = 1) -> Array:
    """Of `taps` elements that lie `gap` apart, at every position. A long one is a sum of sums."""

    def along_axis(size: int) -> list[int]:
        return [size if n == axis else 1 for n in range(x.ndim)]

    if taps <= _SHORT_SUM:
        sums: Array = lax.reduce_window(
            x, 0.0, lax.add, along_axis(taps), window_dilation=along_axis(gap)
        )
        return sums
    runs, rest = divmod(taps, _SHORT_SUM)
    end = x.shape[axis] - rest * gap
    short_sums = _sliding_sums(lax.slice_in_dim(x, 0, end, axis=axis), axis, _SHORT_SUM, gap)
    sums = _sliding_sums(short_sums, axis, runs, gap * _SHORT_SUM)
    if not rest:
        return sums
    tail = lax.slice_in_dim(x, (taps - rest) * gap, None, axis=axis)
    return sums + _sliding_sums(tail, axis, rest, gap)


def _divisors(node: Op, x_shape: Shape, y_shape: Shape) -> Array:
    """How many taps each window of an AvgPool counts, to broadcast against its result."""
    window = Window.of(node)
    if not node.attrs["exclude_pad"]:
        return lax.full((), math.prod(window.kernel), np.float32)
    taps_inside = lax.full((1,) * len(x_shape), 1, np.float32)
    for n, axis in enumerate(spatial_axes(len(x_shape), node.attrs["data_format"])):
        shape = [size if other == axis else 1 for other, size in enumerate(y_shape)]
        start = (
            lax.broadcasted_iota(np.int32, shape, axis) * window.strides[n] - window.pads_begin[n]
        )
        inside = (start + window.kernel[n]).clip(max=x_shape[axis]) - start.clip(min=0)
        taps_inside *= inside.clip(min=1).astype(np.float32)  # a window wholly outside gives 0
    return taps_inside


def _pooled_sums(x: Array, node: Op) -> Array:
    window, axes, _ = _geometry(x, node)
    return _window_sums(x, window, axes)


def _averaged(sums: Array, node: Op, x_shape: Shape) -> Array:
    """The sums over the windows on an image of `x_shape`, as their averages."""
    return exact_quotient(sums, _divisors(node, x_shape, sums.shape))


@op("AvgPool", _pooling(terms=_taps), attrs=_AVERAGE | _ROUNDING)
def avg_pool(x: Array, *, node: Op) -> Array:
    return _averaged(_pooled_sums(x, node), node, x.shape)


@op(
    "AvgPoolBackward",
    _gradient(gradient_of="AvgPool", roles=["gradient", "shape"], shape_attribute="src_shape"),
    types={"shape": INDICES},
    attrs=_AVERAGE | {"src_shape": Attribute(Ints, ())},
)
def avg_pool_backward(dy: Array, shape: Array | None = None, *, node: Op) -> Array:
    x_shape = gradient_shape(node)
    return adjoint(lambda x: _pooled_sums(x, node), x_shape, _averaged(dy, node, x_shape))
