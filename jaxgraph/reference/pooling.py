"""Maximum and average pooling, and their gradients."""

import math

import ml_dtypes
import numpy as np

from jaxgraph.graph import Op, Shape
from jaxgraph.reference.axes import from_channels_last, to_channels_last
from jaxgraph.reference.registry import Array, register
from jaxgraph.reference.windows import Windows


def _windows(op: Op, large: Shape, small: Shape) -> Windows:
    spatial = slice(2, None) if op.attrs["data_format"] == "NCX" else slice(1, -1)
    return Windows.of(op, large[spatial], small[spatial], op.attrs["kernel"])


def _pool(windows: Windows, padded: Array, combine: np.ufunc, start: float) -> Array:
    """Combine each window's taps. Sums and maxima can go one axis at a time."""
    for position, axis in enumerate(windows.axes, 1):
        leading = (slice(None),) * position
        total = np.full(padded[*leading, axis.tap(0)].shape, start)
        for j in range(axis.kernel):
            combine(total, padded[*leading, axis.tap(j)], out=total)
        padded = total
    return padded


def _divisor(windows: Windows, exclude_pad: bool) -> Array | int:
    if not exclude_pad:
        return math.prod(axis.kernel for axis in windows.axes)
    ones = np.ones((1, *(axis.large for axis in windows.axes), 1))
    return np.maximum(_pool(windows, windows.pad(ones), np.add, 0.0), 1)


@register("MaxPool", exact=True)
def max_pool(x: Array, *, op: Op, data_format: str) -> Array:
    windows = _windows(op, x.shape, op.outputs[0].shape)
    lowest = float(ml_dtypes.finfo(op.outputs[0].dtype.numpy).min)
    lowest = -np.inf if op.attrs.get("keep_minus_inf") else lowest
    padded = windows.pad(to_channels_last(x, data_format), lowest)
    return from_channels_last(_pool(windows, padded, np.maximum, lowest), data_format)


@register("AvgPool")
def avg_pool(x: Array, *, op: Op, data_format: str, exclude_pad: bool) -> Array:
    windows = _windows(op, x.shape, op.outputs[0].shape)
    total = _pool(windows, windows.pad(to_channels_last(x, data_format)), np.add, 0.0)
    return from_channels_last(total / _divisor(windows, exclude_pad), data_format)


@register("MaxPoolBackward")
def max_pool_backward(x: Array, dy: Array, *, op: Op, data_format: str) -> Array:
    windows = _windows(op, x.shape, dy.shape)
    padded = windows.pad(to_channels_last(x, data_format), -np.inf)
    peak = _pool(windows, padded, np.maximum, -np.inf)
    unclaimed = to_channels_last(dy, data_format).copy()
    dx = np.zeros_like(padded)
    for values, target in zip(windows.taps(padded), windows.taps(dx), strict=True):
        at_peak = values == peak
        np.add(target, unclaimed, out=target, where=at_peak)
        unclaimed[at_peak] = 0
    return from_channels_last(windows.unpad(dx), data_format)


@register("AvgPoolBackward")
def avg_pool_backward(dy: Array, *_: Array, op: Op, data_format: str, exclude_pad: bool) -> Array:
    windows = _windows(op, op.outputs[0].shape, dy.shape)
    share = np.ascontiguousarray(to_channels_last(dy, data_format)) / _divisor(windows, exclude_pad)
    dx = windows.blank(len(share), share.shape[-1])
    for target in windows.taps(dx):
        target += share
    return from_channels_last(windows.unpad(dx), data_format)
