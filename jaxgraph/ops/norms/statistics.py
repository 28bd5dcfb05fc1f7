"""What all normalizations share: moments, and the gradient through them."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jax import Array, lax

from jaxgraph.graph import DType, GraphError, Op
from jaxgraph.ops.numerics import rounded_operand, select
from jaxgraph.ops.reduction import sum_over

Average = Callable[[Array], Array]  # its result broadcasts against its operand


def with_f32_results(count: Callable[[Op], int]) -> Callable[[Op], Sequence[DType]]:
    return lambda node: [node.inputs[0].dtype, *[DType.f32] * count(node)]


WITH_STATISTICS = with_f32_results(lambda node: 2 * node.attrs["keep_stats"])
WITH_AFFINE_GRADIENTS = with_f32_results(lambda node: 2 * node.attrs["use_affine"])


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


def standardize(x: Array, mean: Array, variance: Array, epsilon: float) -> Array:
    return (x - mean) * lax.rsqrt(variance + epsilon)


def input_gradient(
    dy: Array, gamma: Array | None, standardized: Array, factor: Array, scaled_mean: Average
) -> Array:
    """`factor` is the reciprocal deviation. `scaled_mean` averages its operand times gamma."""
    through_variance = standardized * scaled_mean(dy * standardized)
    return (scaled(dy, gamma) - scaled_mean(dy) - through_variance) * factor


def scaled(x: Array, gamma: Array | None) -> Array:
    return x if gamma is None else x * gamma


def check_affine(use_affine: bool, *parameters: Array | None) -> None:
    if any((parameter is not None) != use_affine for parameter in parameters):
        raise GraphError(
            f"use_affine is {int(use_affine)}, so gamma and beta must "
            + ("both be given" if use_affine else "not be given"),
            hint=f"change the inputs, or set use_affine to {int(not use_affine)}",
        )


def batched_with_statistics(node: Op, position: int) -> bool:
    return position <= 3 and node.inputs[position].shape[0] == node.inputs[0].shape[0]
