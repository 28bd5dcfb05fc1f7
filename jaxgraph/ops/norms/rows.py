"""Layer and RMS normalization."""

import math
from functools import partial

from jax import Array, lax

from jaxgraph.graph import Op
from jaxgraph.ops.attributes import (
    expect_broadcast,
    expect_shape,
    resolve_axis,
)
from jaxgraph.ops.norms.statistics import (
    WITH_AFFINE_GRADIENTS,
    WITH_STATISTICS,
    averaging,
    batched_with_statistics,
    check_affine,
    input_gradient,
    moments,
    standardize,
    with_f32_results,
)
from jaxgraph.ops.numerics import rounded_operand
from jaxgraph.ops.reduction import sum_to_shape
from jaxgraph.ops.registry import op
from jaxgraph.ops.traits import Traits, first_two_inputs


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


_row_norm = partial(Traits, "reduces", normalizes="rows", terms=_row_length)


@op(
    "LayerNorm",
    _row_norm(roles=["data", "gain", "shift"], f32_parameters=True),
    default_results=WITH_STATISTICS,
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
    check_affine(use_affine, gamma, beta)
    axes = _trailing_axes(x, begin_norm_axis)
    centre, mean, variance = moments(x, averaging(axes))
    y = standardize(rounded_operand(x), centre, variance, epsilon)
    if gamma is not None and beta is not None:
        y = y * _over_trailing("gamma", gamma, x, axes) + _over_trailing("beta", beta, x, axes)
    return [y, lax.squeeze(mean, axes), lax.squeeze(variance, axes)] if keep_stats else [y]


@op(
    "LayerNormBackward",
    _row_norm(
        gradient_of="LayerNorm",
        roles=["data", "gradient", "mean", "variance", "gain", "shift"],
        batched=batched_with_statistics,
        f32_parameters=True,
        terms=_row_or_column_length,
    ),
    default_results=WITH_AFFINE_GRADIENTS,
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
    check_affine(use_affine, gamma)
    axes = _trailing_axes(x, begin_norm_axis)
    expect_shape("dy", dy.shape, x.shape)
    expect_shape("mean", mean.shape, x.shape[: axes.start])
    expect_shape("variance", variance.shape, mean.shape)
    mean, variance = lax.expand_dims(mean, axes), lax.expand_dims(variance, axes)
    standardized, factor = standardize(x, mean, variance, epsilon), lax.rsqrt(variance + epsilon)
    if gamma is None:
        return [input_gradient(dy, None, standardized, factor, averaging(axes))]
    scale = _over_trailing("gamma", gamma, x, axes)
    return [
        input_gradient(dy * scale, None, standardized, factor, averaging(axes)),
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
    default_results=with_f32_results(lambda node: len(node.inputs) - 2),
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
