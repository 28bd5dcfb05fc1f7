"""Layer, RMS, group and batch normalization."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from jax import Array, lax

from jaxgraph.graph import DType, GraphError, Op, Shape
from jaxgraph.ops.attributes import (
    DataFormat,
    along_axis,
    channel_axis,
    channels,
    expect_broadcast,
    expect_shape,
    resolve_axis,
)
from jaxgraph.ops.numerics import rounded_operand, select
from jaxgraph.ops.reduction import sum_over, sum_to_shape
from jaxgraph.ops.registry import op
from jaxgraph.ops.traits import Traits, first_two_inputs

Average = Callable[[Array], Array]  # its result broadcasts against its operand


def _with_f32_results(count: Callable[[Op], int]) -> Callable[[Op], Sequence[DType]]:
    return lambda node: [node.inputs[0].dtype, *[DType.f32] * count(node)]


_WITH_STATISTICS = _with_f32_results(lambda node: 2 * node.attrs["keep_stats"])
_WITH_AFFINE_GRADIENTS = _with_f32_results(lambda node: 2 * node.attrs["use_affine"])


# The first pass sums scaled terms and falls a little short, so that it never overflows.
_SHRINK, _GROW = 2.0**-32, 2.0**32 * (1 - 2.0**-20)
_LARGEST = np.finfo(np.float32).max


class Moments(NamedTuple):
    centre: Array  # the mean, but NaN where that is infinite
    mean: Array
    variance: Array  # biased


def moments(x: Array, average: Average) -> Moments:
    """In two passes: E[x²] - E[x]² cancels when the mean is large.

    The second pass also measures the first one's error. So the mean of a constant is that
    constant, where an error in the last place would be divided by the root of epsilon.
    Normalizing takes no select, which would split XLA's fusion.
    """
    estimate = average(x * _SHRINK) * _GROW
    rough = rounded_operand(estimate)  # both of its uses must see one value
    centered = x - rough
    drift = average(centered)
    variance = lax.abs(average(centered * centered) - lax.min(drift * drift, _LARGEST))
    centre = rough + drift
    mean = select(lax.is_finite(estimate), centre, estimate)
    return Moments(centre, mean, variance + estimate * 0.0)  # NaN if the mean is not finite


def averaging(axes: Sequence[int]) -> Average:
    """Unlike `mean_over`, it lets XLA multiply by the reciprocal, and so stay in one fusion."""
    return lambda x: sum_over(x, axes) / np.float32(math.prod(x.shape[axis] for axis in axes))


def _standardize(x: Array, mean: Array, variance: Array, epsilon: float) -> Array:
    return (x - mean) * lax.rsqrt(variance + epsilon)


def _input_gradient(
    dy: Array, gamma: Array | None, standardized: Array, factor: Array, scaled_mean: Average
) -> Array:
    """`factor` is the reciprocal deviation. `scaled_mean` averages its operand times gamma."""
    through_variance = standardized * scaled_mean(dy * standardized)
    return (_scaled(dy, gamma) - scaled_mean(dy) - through_variance) * factor


def _scaled(x: Array, gamma: Array | None) -> Array:
    return x if gamma is None else x * gamma


def _check_affine(use_affine: bool, *parameters: Array | None) -> None:
    if any((parameter is not None) != use_affine for parameter in parameters):
        raise GraphError(
            f"use_affine is {int(use_affine)}, so gamma and beta must "
            + ("both be given" if use_affine else "not be given"),
            hint=f"change the inputs, or set use_affine to {int(not use_affine)}",
        )


def _trailing_axes(x: Array, begin_norm_axis: int) -> range:
    return range(resolve_axis(begin_norm_axis, x.ndim, "begin_norm_axis"), x.ndim)


def _over_trailing(name: str, parameter: Array, x: Array, axes: range) -> Array:
    """A gamma or beta, given in the normalized shape or flat, at the rank of x."""
    shape = x.shape[axes.start :]
    if parameter.shape == (math.prod(shape),):
        parameter = parameter.reshape(shape)
    expect_broadcast(name, parameter.shape, (1,) * axes.start + shape)
    return lax.broadcast_to_rank(parameter, x.ndim)


def _row_length(node: Op) -> int:
    return math.prod(node.inputs[0].shape[node.attrs["begin_norm_axis"] :])


def _row_or_column_length(node: Op) -> int:
    return max(_row_length(node), node.inputs[0].size // _row_length(node))


def _batched_with_statistics(node: Op, position: int) -> bool:
    return position <= 3 and node.inputs[position].shape[0] == node.inputs[0].shape[0]


_row_norm = partial(Traits, "reduces", normalizes="rows", terms=_row_length)
_channel_norm = partial(Traits, normalizes="channels", f32_parameters=True)


@op(
    "LayerNorm",
    _row_norm(roles=["data", "gain", "shift"], f32_parameters=True),
    default_results=_WITH_STATISTICS,
)
def layer_norm(
    x: Array,
    gamma: Array | None = None,
    beta: Array | None = None,
    *,
    begin_norm_axis: int = -1,
    use_affine: bool = True,
    keep_stats: bool = True,
    epsilon: float = 1e-5,
) -> list[Array]:
    _check_affine(use_affine, gamma, beta)
    axes = _trailing_axes(x, begin_norm_axis)
    centre, mean, variance = moments(x, averaging(axes))
    y = _standardize(rounded_operand(x), centre, variance, epsilon)
    if gamma is not None and beta is not None:
        y = y * _over_trailing("gamma", gamma, x, axes) + _over_trailing("beta", beta, x, axes)
    return [y, lax.squeeze(mean, axes), lax.squeeze(variance, axes)] if keep_stats else [y]


@op(
    "LayerNormBackward",
    _row_norm(
        gradient_of="LayerNorm",
        roles=["data", "gradient", "mean", "variance", "gain", "shift"],
        batched=_batched_with_statistics,
        f32_parameters=True,
        terms=_row_or_column_length,
    ),
    default_results=_WITH_AFFINE_GRADIENTS,
)
def layer_norm_backward(
    x: Array,
    dy: Array,
    mean: Array,
    variance: Array,
    gamma: Array | None = None,
    beta: Array | None = None,
    *,
    begin_norm_axis: int = -1,
    use_affine: bool = True,
    epsilon: float = 1e-5,
) -> list[Array]:
    _check_affine(use_affine, gamma)
    axes = _trailing_axes(x, begin_norm_axis)
    expect_shape("dy", dy.shape, x.shape)
    expect_shape("mean", mean.shape, x.shape[: axes.start])
    expect_shape("variance", variance.shape, mean.shape)
    mean, variance = lax.expand_dims(mean, axes), lax.expand_dims(variance, axes)
    standardized, factor = _standardize(x, mean, variance, epsilon), lax.rsqrt(variance + epsilon)
    if gamma is None:
        return [_input_gradient(dy, None, standardized, factor, averaging(axes))]
    scale = _over_trailing("gamma", gamma, x, axes)
    return [
        _input_gradient(dy * scale, None, standardized, factor, averaging(axes)),
        sum_to_shape(dy * standardized, scale.shape).reshape(gamma.shape),
        sum_to_shape(dy, scale.shape).reshape(gamma.shape),
    ]


@op("RMSNorm", _row_norm(roles=["data", "gain"]))
def rms_norm(
    x: Array, gamma: Array | None = None, *, begin_norm_axis: int = -1, epsilon: float = 1e-5
) -> Array:
    axes = _trailing_axes(x, begin_norm_axis)
    y = x * lax.rsqrt(averaging(axes)(x * x) + epsilon)
    return y if gamma is None else y * _over_trailing("gamma", gamma, x, axes)


@op(
    "RMSNormBackward",
    _row_norm(
        gradient_of="RMSNorm",
        roles=["data", "gradient", "gain"],
        batched=first_two_inputs,
        terms=_row_or_column_length,
    ),
    default_results=_with_f32_results(lambda node: len(node.inputs) - 2),
)
def rms_norm_backward(
    x: Array,
    dy: Array,
    gamma: Array | None = None,
    *,
    begin_norm_axis: int = -1,
    epsilon: float = 1e-5,
) -> list[Array]:
    axes = _trailing_axes(x, begin_norm_axis)
    expect_shape("dy", dy.shape, x.shape)
    average = averaging(axes)
    factor = lax.rsqrt(average(x * x) + epsilon)
    normalized = x * factor

    def input_gradient(scaled_dy: Array) -> Array:
        return (scaled_dy - normalized * average(scaled_dy * normalized)) * factor

    if gamma is None:
        return [input_gradient(dy)]
    scale = _over_trailing("gamma", gamma, x, axes)
    dgamma = sum_to_shape(dy * normalized, scale.shape).reshape(gamma.shape)
    return [input_gradient(dy * scale), dgamma]


def _group_length(node: Op) -> int:
    groups: int = node.attrs["groups"]
    return math.prod(node.inputs[0].shape[1:]) // groups


def _group_averaging(
    shape: Shape, groups: int, channel: int, gamma: Array | None = None
) -> Average:
    batch, depth = shape[0], shape[channel]
    if not 1 <= groups <= depth or depth % groups:
        raise GraphError(f"{depth} channels do not divide into {groups} groups")
    spatial = [axis for axis in range(1, len(shape)) if axis != channel]

    def group_mean(values: Array) -> Array:
        # Summing over space first keeps the channels contiguous in either format.
        per_channel = _scaled(averaging(spatial)(values) if spatial else values, gamma)
        per_group = per_channel.reshape(batch, groups, depth // groups).mean(-1)
        return _spread_groups(per_group, shape, channel)

    return group_mean


@op(
    "GroupNorm",
    _channel_norm("reduces", roles=["data", "gain", "shift"], terms=_group_length),
    default_results=_WITH_STATISTICS,
)
def group_norm(
    x: Array,
    gamma: Array | None = None,
    beta: Array | None = None,
    *,
    groups: int,
    use_affine: bool = True,
    keep_stats: bool = True,
    epsilon: float = 1e-5,
    data_format: DataFormat = "NXC",
) -> list[Array]:
    _check_affine(use_affine, gamma, beta)
    channel = channel_axis(x.ndim, data_format)
    per_channel = moments(x, _group_averaging(x.shape, groups, channel))
    grouped = (x.shape[0], groups, x.shape[channel] // groups)
    _, mean, variance = (m.reshape(grouped)[..., 0] for m in per_channel)
    x = rounded_operand(x)
    y = apply_group_norm(x, mean, variance, gamma, beta, epsilon=epsilon, data_format=data_format)
    return [y, mean, variance] if keep_stats else [y]


@op(
    "GroupNormBackward",
    _channel_norm(
        "reduces",
        gradient_of="GroupNorm",
        roles=["data", "gradient", "mean", "variance", "gain", "shift"],
        batched=_batched_with_statistics,
        terms=lambda node: max(_group_length(node), _channel_length(node)),
    ),
    default_results=_WITH_AFFINE_GRADIENTS,
)
def group_norm_backward(
    x: Array,
    dy: Array,
    mean: Array,
    variance: Array,
    gamma: Array | None = None,
    beta: Array | None = None,
    *,
    groups: int,
    use_affine: bool = True,
    epsilon: float = 1e-5,
    data_format: DataFormat = "NXC",
) -> list[Array]:
    _check_affine(use_affine, gamma)
    channel, axes = _batch_axes(x, data_format)
    scale = None if gamma is None else along_axis("gamma", gamma, x.shape, channel)
    scaled_mean = _group_averaging(x.shape, groups, channel, scale)
    expect_shape("dy", dy.shape, x.shape)
    expect_shape("mean", mean.shape, (x.shape[0], groups))
    expect_shape("variance", variance.shape, mean.shape)
    mean, variance = (_spread_groups(m, x.shape, channel) for m in (mean, variance))
    standardized = _standardize(x, mean, variance, epsilon)
    dx = _input_gradient(dy, scale, standardized, lax.rsqrt(variance + epsilon), scaled_mean)
    return [dx, *_channel_gradients(dy, standardized, axes)] if use_affine else [dx]


def _channel_gradients(dy: Array, standardized: Array, axes: Sequence[int]) -> list[Array]:
    """Those of gamma and beta."""
    return [sum_over(dy * standardized, axes).ravel(), sum_over(dy, axes).ravel()]


def apply_group_norm(
    x: Array,
    mean: Array,
    variance: Array,
    gamma: Array | None = None,
    beta: Array | None = None,
    *,
    epsilon: float,
    data_format: DataFormat,
) -> Array:
    """GroupNorm's y from given statistics of shape [N, groups]. Every array is f32."""
    channel = channel_axis(x.ndim, data_format)
    scale = _spread_groups(lax.rsqrt(variance + epsilon), x.shape, channel)
    if gamma is not None:
        scale = scale * along_axis("gamma", gamma, x.shape, channel)
    y = (x - _spread_groups(mean, x.shape, channel)) * scale
    return y if beta is None else y + along_axis("beta", beta, x.shape, channel)


def _spread_groups(statistic: Array, shape: Shape, channel: int) -> Array:
    """[N, groups] as one value per sample and channel, to broadcast against `shape`."""
    batch, groups = statistic.shape
    repeated = lax.broadcast_in_dim(statistic, (batch, groups, shape[channel] // groups), (0, 1))
    per_channel = repeated.reshape(batch, shape[channel])
    return lax.expand_dims(per_channel, [a for a in range(1, len(shape)) if a != channel])


def _batch_axes(x: Array, data_format: DataFormat) -> tuple[int, list[int]]:
    channel = channel_axis(x.ndim, data_format)
    return channel, [axis for axis in range(x.ndim) if axis != channel]


@op(
    "BatchNormInference",
    _channel_norm("local", "batch_norm", roles=["data", "gain", "shift", "mean", "variance"]),
)
def batch_norm(
    x: Array,
    gamma: Array | None,
    beta: Array | None,
    mean: Array,
    variance: Array,
    *,
    epsilon: float,
    data_format: DataFormat = "NXC",
) -> Array:
    channel = channel_axis(x.ndim, data_format)
    scale = along_axis("variance", lax.rsqrt(variance + epsilon), x.shape, channel)
    if gamma is not None:
        scale = scale * along_axis("gamma", gamma, x.shape, channel)
    y = (x - along_axis("mean", mean, x.shape, channel)) * scale
    return y if beta is None else y + along_axis("beta", beta, x.shape, channel)


def _channel_length(node: Op) -> int:
    return node.inputs[0].size // channels(node.inputs[0], node)


@op(
    "BatchNormForwardTraining",
    _channel_norm(
        "reduces",
        "batch_norm",
        roles=["data", "mean", "variance", "gain", "shift"],
        terms=_channel_length,
    ),
    default_results=_with_f32_results(lambda node: 4),
)
def batch_norm_training(
    x: Array,
    mean: Array,
    variance: Array,
    gamma: Array | None = None,
    beta: Array | None = None,
    *,
    epsilon: float,
    momentum: float = 0.5,
    data_format: DataFormat = "NXC",
) -> list[Array]:
    _, axes = _batch_axes(x, data_format)
    _, batch_mean, batch_variance = (m.ravel() for m in moments(x, averaging(axes)))
    x = rounded_operand(x)
    expect_shape("mean", mean.shape, batch_mean.shape)
    expect_shape("variance", variance.shape, batch_mean.shape)
    return [
        batch_norm(
            x, gamma, beta, batch_mean, batch_variance, epsilon=epsilon, data_format=data_format
        ),
        momentum * mean + (1 - momentum) * batch_mean,
        momentum * variance + (1 - momentum) * batch_variance,
        batch_mean,
        batch_variance,
    ]


@op(
    "BatchNormTrainingBackward",
    _channel_norm(
        "reduces",
        "batch_norm",
        gradient_of="BatchNormForwardTraining",
        roles=["data", "gradient", "mean", "variance", "gain"],
        batched=first_two_inputs,
        terms=_channel_length,
    ),
    default_results=_with_f32_results(lambda node: 2 * (len(node.inputs) > 4)),
)
def batch_norm_backward(
    x: Array,
    dy: Array,
    mean: Array,
    variance: Array,
    gamma: Array | None = None,
    *,
    epsilon: float,
    data_format: DataFormat = "NXC",
    node: Op,
) -> list[Array]:
    channel, axes = _batch_axes(x, data_format)
    expect_shape("dy", dy.shape, x.shape)
    mean = along_axis("mean", mean, x.shape, channel)
    variance = along_axis("variance", variance, x.shape, channel)
    if len(node.outputs) == 1:  # oneDNN then takes the statistics as constants, and drops gamma
        return [dy * lax.rsqrt(variance + epsilon)]
    standardized = _standardize(x, mean, variance, epsilon)
    scale = None if gamma is None else along_axis("gamma", gamma, x.shape, channel)

    def scaled_mean(values: Array) -> Array:  # so that the parameters' gradients share its sums
        return _scaled(averaging(axes)(values), scale)

    dx = _input_gradient(dy, scale, standardized, lax.rsqrt(variance + epsilon), scaled_mean)
    return [dx, *_channel_gradients(dy, standardized, axes)]
