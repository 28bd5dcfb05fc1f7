"""SoftMax and LogSoftmax, forward and backward."""

from typing import Literal

import numpy as np
from jax import Array, lax

from jaxgraph.graph import Op
from jaxgraph.ops.attributes import Attribute, expect_shape, resolve_axis
from jaxgraph.ops.numerics import rounded_operand, select
from jaxgraph.ops.reduction import fast_max_over, sum_over
from jaxgraph.ops.registry import op

Mode = Literal["none", "inf_as_zero"]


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


@op("SoftMax")
def softmax(x: Array, *, axis: int = 1, mode: Mode = "none", node: Op) -> list[Array]:
    maximum, _, weights, total = _shifted(x, resolve_axis(axis, x.ndim), mode)
    y = weights * (1 / total)
    return [y, maximum + lax.log(total)] if len(node.outputs) > 1 else [y]


@op("LogSoftmax", attrs={"mode": Attribute(Mode)})
def log_softmax(x: Array, *, axis: int = -1, node: Op) -> Array:
    """oneDNN has no `mode` here, so it has no default that `save` would write."""
    _, shifted, _, total = _shifted(x, resolve_axis(axis, x.ndim), node.attrs.get("mode", "none"))
    return shifted - lax.log(total)


@op("SoftMaxBackward")
def softmax_backward(dy: Array, y: Array, *, axis: int = 1) -> Array:
    expect_shape("y", y.shape, dy.shape)
    return y * (dy - sum_over(dy * y, [resolve_axis(axis, y.ndim)]))


@op("LogSoftmaxBackward")
def log_softmax_backward(dy: Array, y: Array, *, axis: int = -1) -> Array:
    expect_shape("y", y.shape, dy.shape)
    return dy - lax.exp(y) * sum_over(dy, [resolve_axis(axis, y.ndim)])
