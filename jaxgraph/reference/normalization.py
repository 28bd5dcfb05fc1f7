"""Softmax and the normalizations, forward and backward."""

from typing import Any

import numpy as np

from jaxgraph.graph import Op
from jaxgraph.reference.axes import all_but, along, channel_axis, sum_to
from jaxgraph.reference.linear import mean
from jaxgraph.reference.registry import Array, register

Axes = tuple[int, ...]


def _before_axis(op: Op) -> int:
    return int(op.attrs["axis"] % op.inputs[0].rank)


def _peak(x: Array, axis: int, mode: str) -> tuple[Array, Array]:
    """Each row's maximum, and whether the row is masked out."""
    peak = x.max(axis, keepdims=True, initial=-np.inf)
    masked = np.isneginf(peak) & (mode == "inf_as_zero")
    peak[masked] = 0
    return peak, masked


@register("SoftMax", batch_axes=_before_axis)
def softmax(x: Array, *, axis: int, mode: str = "none") -> tuple[Array, Array]:
    peak, masked = _peak(x, axis, mode)
    y = x - peak
    total = np.exp(y, out=y).sum(axis, keepdims=True)
    total[masked] = 1
    y /= total
    return y, peak + np.log(total)


@register("LogSoftmax", batch_axes=_before_axis)
def log_softmax(x: Array, *, axis: int, mode: str = "none") -> Any:
    peak, masked = _peak(x, axis, mode)
    shifted = x - peak
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True) + masked)


@register("SoftMaxBackward", batch_axes=_before_axis)
def softmax_backward(dy: Array, y: Array, *, axis: int) -> Any:
    return y * (dy - (dy * y).sum(axis, keepdims=True))


@register("LogSoftmaxBackward", batch_axes=_before_axis)
def log_softmax_backward(dy: Array, y: Array, *, axis: int) -> Any:
    return dy - np.exp(y) * dy.sum(axis, keepdims=True)


@register("LogSumExp")
def log_sum_exp(x: Array, *, axis: int) -> Any:
    shift = np.nan_to_num(x.max(axis, keepdims=True, initial=-np.inf), posinf=0, neginf=0)
    total = np.exp(x - shift).sum(axis, keepdims=True)
    return shift + np.log(total), shift, total


def _standardize(x: Array, axes: Axes, epsilon: float) -> tuple[Array, Array, Array]:
    """(x - mean) / deviation, the mean and the biased variance."""
    centre = mean(x, axes)
    y = x - centre
    variance = mean(y * y, axes)
    y /= np.sqrt(variance + epsilon)
    return y, centre, variance


def _standardize_backward(g: Array, normal: Array, deviation: Array, axes: Axes) -> Any:
    return (g - mean(g, axes) - normal * mean(g * normal, axes)) / deviation


def _trailing(x: Array, begin_norm_axis: int) -> Axes:
    return tuple(range(begin_norm_axis % x.ndim, x.ndim))


def _spread(parameter: Array, x: Array, axes: Axes) -> Array:
    """Scale or shift over the normalized axes, whether it comes flat or in their shape."""
    shape = x.shape[axes[0] :]
    return parameter.reshape(shape) if parameter.size == np.prod(shape) else parameter


@register("BatchNormInference")
def batch_norm(x: Array, *vectors: Array, epsilon: float, data_format: str) -> Any:
    axis = channel_axis(x, data_format)
    gamma, beta, centre, variance = (along(v, axis, x.ndim) for v in vectors)
    return (x - centre) * (gamma / np.sqrt(variance + epsilon)) + beta


@register("BatchNormForwardTraining")
def batch_norm_training(
    x: Array,
    old_mean: Array,
    old_variance: Array,
    *affine: Array,
    epsilon: float,
    data_format: str,
    momentum: float = 0.5,
) -> Any:
    axis = channel_axis(x, data_format)
    y, centre, variance = _standardize(x, all_but(axis, x.ndim), epsilon)
    for apply, vector in zip((np.multiply, np.add), affine, strict=False):
        apply(y, along(vector, axis, x.ndim), out=y)
    centre, variance = centre.ravel(), variance.ravel()
    running_mean = momentum * old_mean + (1 - momentum) * centre
    running_variance = momentum * old_variance + (1 - momentum) * variance
    return y, running_mean, running_variance, centre, variance


@register("BatchNormTrainingBackward")
def batch_norm_backward(
    x: Array, dy: Array, *vectors: Array, op: Op, epsilon: float, data_format: str
) -> Any:
    axis = channel_axis(x, data_format)
    centre, variance, *gamma = (along(v, axis, x.ndim) for v in vectors)
    deviation, axes = np.sqrt(variance + epsilon), all_but(axis, x.ndim)
    if len(op.outputs) == 1:  # the statistics count as constants, and gamma is ignored
        return dy / deviation
    normal = (x - centre) / deviation
    dx = _standardize_backward(gamma[0] * dy if gamma else dy, normal, deviation, axes)
    return dx, (dy * normal).sum(axes), dy.sum(axes)


@register("LayerNorm")
def layer_norm(
    x: Array, *affine: Array, begin_norm_axis: int, use_affine: bool, epsilon: float
) -> Any:
    axes = _trailing(x, begin_norm_axis)
    y, centre, variance = _standardize(x, axes, epsilon)
    if use_affine and affine:
        y = y * _spread(affine[0], x, axes) + _spread(affine[1], x, axes)
    return y, centre.squeeze(axes), variance.squeeze(axes)


@register("LayerNormBackward")
def layer_norm_backward(
    x: Array,
    dy: Array,
    centre: Array,
    variance: Array,
    *affine: Array,
    op: Op,
    begin_norm_axis: int,
    use_affine: bool,
    epsilon: float,
) -> Any:
    axes = _trailing(x, begin_norm_axis)
    rows = x.shape[: axes[0]] + (1,) * len(axes)
    deviation = np.sqrt(variance.reshape(rows) + epsilon)
    normal = (x - centre.reshape(rows)) / deviation
    gamma = _spread(affine[0], x, axes) if use_affine and affine else np.ones(x.shape[axes[0] :])
    dx = _standardize_backward(gamma * dy, normal, deviation, axes)
    sums = zip((dy * normal, dy), op.outputs[1:], strict=False)
    return dx, *(sum_to(terms, gamma.shape).reshape(out.shape) for terms, out in sums)


def _in_groups(x: Array, axis: int, groups: int) -> tuple[Array, Axes]:
    """`x` with its channels split into groups, and the axes that one group spans."""
    split = x.reshape(*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :])
    return split, all_but(axis, split.ndim)[1:]


@register("GroupNorm")
def group_norm(
    x: Array, *affine: Array, groups: int, use_affine: bool, epsilon: float, data_format: str
) -> Any:
    axis = channel_axis(x, data_format)
    split, axes = _in_groups(x, axis, groups)
    y, centre, variance = _standardize(split, axes, epsilon)
    y = y.reshape(x.shape)
    if use_affine and affine:
        y = y * along(affine[0], axis, x.ndim) + along(affine[1], axis, x.ndim)
    return y, centre.squeeze(axes), variance.squeeze(axes)


@register("GroupNormBackward")
def group_norm_backward(
    x: Array,
    dy: Array,
    centre: Array,
    variance: Array,
    *affine: Array,
    groups: int,
    epsilon: float,
    data_format: str,
) -> Any:
    axis = channel_axis(x, data_format)
    split, axes = _in_groups(x, axis, groups)
    deviation = np.sqrt(np.expand_dims(variance, axes) + epsilon)
    normal = (split - np.expand_dims(centre, axes)) / deviation
    scaled = dy * along(affine[0], axis, x.ndim) if affine else dy
    dx = _standardize_backward(scaled.reshape(split.shape), normal, deviation, axes)
    others = all_but(axis, x.ndim)
    return dx.reshape(x.shape), (dy * normal.reshape(x.shape)).sum(others), dy.sum(others)


@register("RMSNorm")
def rms_norm(x: Array, gamma: Array | None = None, *, begin_norm_axis: int, epsilon: float) -> Any:
    axes = _trailing(x, begin_norm_axis)
    y = x / np.sqrt(mean(x * x, axes) + epsilon)
    return y if gamma is None else y * _spread(gamma, x, axes)


@register("RMSNormBackward")
def rms_norm_backward(
    x: Array, dy: Array, gamma: Array | None = None, *, begin_norm_axis: int, epsilon: float
) -> Any:
    axes = _trailing(x, begin_norm_axis)
    root = np.sqrt(mean(x * x, axes) + epsilon)
    scale = np.ones(()) if gamma is None else _spread(gamma, x, axes)
    dx = (dy * scale - x * mean(dy * scale * x, axes) / root**2) / root
    return dx if gamma is None else (dx, sum_to(dy * x / root, scale.shape).reshape(gamma.shape))
