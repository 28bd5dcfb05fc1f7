"""Group and batch normalization."""

import math
from collections.abc import Sequence
from functools import partial

from jax import Array, lax

from jaxgraph.graph import GraphError, Op, Shape
from jaxgraph.ops.attributes import (
    DataFormat,
    along_axis,
    channel_axis,
    channels,
    expect_shape,
)
from jaxgraph.ops.norms.statistics import (
    WITH_AFFINE_GRADIENTS,
    WITH_STATISTICS,
    Average,
    averaging,
    batched_with_statistics,
    check_affine,
    input_gradient,
    moments,
    scaled,
    standardize,
    with_f32_results,
)
from jaxgraph.ops.numerics import rounded_operand
from jaxgraph.ops.reduction import sum_over
from jaxgraph.ops.registry import op
from jaxgraph.ops.traits import Traits, first_two_inputs

_channel_norm = partial(Traits, normalizes="channels", f32_parameters=True)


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
        per_channel = scaled(averaging(spatial)(values) if spatial else values, gamma)
        per_group = per_channel.reshape(batch, groups, depth // groups).mean(-1)
        return _spread_groups(per_group, shape, channel)

    return group_mean


@op(
    "GroupNorm",
    _channel_norm("reduces", roles=["data", "gain", "shift"], terms=_group_length),
    default_results=WITH_STATISTICS,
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
    check_affine(use_affine, gamma, beta)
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
        batched=batched_with_statistics,
        terms=lambda node: max(_group_length(node), _channel_length(node)),
    ),
    default_results=WITH_AFFINE_GRADIENTS,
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
    check_affine(use_affine, gamma)
    channel, axes = _batch_axes(x, data_format)
    scale = None if gamma is None else along_axis("gamma", gamma, x.shape, channel)
    scaled_mean = _group_averaging(x.shape, groups, channel, scale)
    expect_shape("dy", dy.shape, x.shape)
    expect_shape("mean", mean.shape, (x.shape[0], groups))
    expect_shape("variance", variance.shape, mean.shape)
    mean, variance = (_spread_groups(m, x.shape, channel) for m in (mean, variance))
    standardized = standardize(x, mean, variance, epsilon)
    dx = input_gradient(dy, scale, standardized, lax.rsqrt(variance + epsilon), scaled_mean)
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
    default_results=with_f32_results(lambda node: 4),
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
    default_results=with_f32_results(lambda node: 2 * (len(node.inputs) > 4)),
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
    standardized = standardize(x, mean, variance, epsilon)
    scale = None if gamma is None else along_axis("gamma", gamma, x.shape, channel)

    def scaled_mean(values: Array) -> Array:  # so that the parameters' gradients share its sums
        return scaled(averaging(axes)(values), scale)

    dx = input_gradient(dy, scale, standardized, lax.rsqrt(variance + epsilon), scaled_mean)
    return [dx, *_channel_gradients(dy, standardized, axes)]
