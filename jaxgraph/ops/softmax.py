"""SoftMax, LogSoftmax and LogSumExp, forward and backward."""

import math
from functools import partial
from typing import Literal

import numpy as np
from jax import Array, lax

from jaxgraph.graph import Op
from jaxgraph.ops.attributes import Attribute, expect_shape, resolve_axis
from jaxgraph.ops.numerics import minimum, rounded_operand, select
from jaxgraph.ops.reduction import fast_max_over, sum_over
from jaxgraph.ops.registry import op, reduction_length
from jaxgraph.ops.sizes import Goal, wants_size
from jaxgraph.ops.traits import Traits, first_two_inputs

Mode = Literal["none", "inf_as_zero"]

_LOGITS, _PEAKED_LOGITS = 1.5, 6.0  # root mean squares


def _shifted(x: Array, axis: int, mode: Mode) -> tuple[Array, Array, Array, Array]:
    """Each row's maximum, x less that, the exponentials of that, and each row's sum of those."""
    maximum = fast_max_over(lax.stop_gradient(x), [axis])
    if mode == "inf_as_zero":
        masked = maximum == -np.inf
        maximum = select(masked, 0.0, maximum)
    # At 1e10 an unrounded product lies hundreds from the maximum, and its exponential overflows.
    shifted = rounded_operand(x) - maximum
    weights = lax.exp(shifted)
    total = sum_over(weights, [axis])
    # Only a NaN that `rounded_operand` has lost can make this sum overflow.
    total = select(total == np.inf, np.nan, total)
    if mode == "inf_as_zero":
        total = select(masked & (total == 0), 1.0, total)
    return maximum, shifted, weights, total


def _row_length(node: Op) -> int:
    axis: int = node.attrs["axis"]
    return node.inputs[0].shape[axis]


def _wants_logits(node: Op, result: Goal) -> Goal:
    """Flat probabilities would all round to zero under a coarse Quantize."""
    coarse = result.rms is not None and result.rms * _row_length(node) > 200
    return Goal(_PEAKED_LOGITS if coarse else _LOGITS)


def _probability_size(node: Op, size: float) -> float:
    count, peaked = reduction_length(node), size > _PEAKED_LOGITS / 2
    return min(0.7 / math.sqrt(count), 1.0 if peaked else 3 / count)


_softmax = partial(Traits, "reduces", "softmax", terms=_row_length)
_gradient = partial(_softmax, roles=["gradient", "result"], batched=first_two_inputs)


@op(
    "SoftMax",
    _softmax(cancels=False, wants=_wants_logits, gives=_probability_size, sign="non_negative"),
)
def softmax(x: Array, *, axis: int = 1, mode: Mode = "none", node: Op) -> list[Array]:
    maximum, _, weights, total = _shifted(x, resolve_axis(axis, x.ndim), mode)
    y = weights * (1 / total)
    return [y, maximum + lax.log(total)] if len(node.outputs) > 1 else [y]


@op("LogSoftmax", _softmax(wants=wants_size(_LOGITS)), attrs={"mode": Attribute(Mode)})
def log_softmax(x: Array, *, axis: int = -1, node: Op) -> Array:
    """oneDNN has no `mode` here, so it has no default that `save` would write."""
    _, shifted, _, total = _shifted(x, resolve_axis(axis, x.ndim), node.attrs.get("mode", "none"))
    return shifted - lax.log(total)


@op("SoftMaxBackward", _gradient(gradient_of="SoftMax"))
def softmax_backward(dy: Array, y: Array, *, axis: int = 1) -> Array:
    expect_shape("y", y.shape, dy.shape)
    return y * (dy - sum_over(dy * y, [resolve_axis(axis, y.ndim)]))


@op("LogSoftmaxBackward", _gradient(gradient_of="LogSoftmax", wants=wants_size(_LOGITS)))
def log_softmax_backward(dy: Array, y: Array, *, axis: int = -1) -> Array:
    expect_shape("y", y.shape, dy.shape)
    return dy - lax.exp(y) * sum_over(dy, [resolve_axis(axis, y.ndim)])


@op("LogSumExp", _softmax(wants=wants_size(_LOGITS)))
def log_sum_exp(x: Array, *, axis: int = -1) -> list[Array]:
    """Its gradient is exp(x - shift) / total. With y for a shift, large rows would lose digits."""
    axis = resolve_axis(axis, x.ndim)
    maximum = fast_max_over(lax.stop_gradient(x), [axis])
    shift = select(lax.is_finite(maximum), maximum, 0.0)
    # As `rounded_operand`, but a NaN stays, since an infinite sum is a result here.
    rounded = minimum(x, lax.full_like(x, np.finfo(np.float32).max))
    total = sum_over(lax.exp(rounded - shift), [axis])
    return [lax.log(total) + shift, shift, total]
