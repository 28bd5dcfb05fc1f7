"""Activations and softmax. One that is missing here comes from the function in its schema."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgraph.frontend.jax_import.graph_ops import graph_op
from jaxgraph.frontend.onnx_import.ops.reductions import position_of_extreme
from jaxgraph.frontend.onnx_import.ops.registry import (
    RUNTIME,
    Node,
    chosen,
    has_kinds,
    op,
)
from jaxgraph.frontend.onnx_import.values import Value
from jaxgraph.graph import DType, GraphError
from jaxgraph.ops.attributes import resolve_axis

_SHORT_ROW = 16  # elements, which fill the widest vector


@op("Relu")
def relu(x: Array) -> Array:
    return jnp.maximum(x, 0)


@op("Sigmoid")
def sigmoid(x: Array) -> Array:
    return jax.lax.logistic(x)


@op("LeakyRelu", floats_alone=True)
def leaky_relu(x: Array, *, alpha: float = 0.01) -> Array:
    return graph_op("LeakyReLU", x, alpha=alpha)


@op("PRelu", floats_alone=True)
def prelu(x: Array, slope: Array) -> Array:
    return graph_op("PReLU", x, slope, per_channel_broadcast=False)


@op("Elu", floats_alone=True)
def elu(x: Array, *, alpha: float = 1.0) -> Array:
    return graph_op("Elu", x, alpha=alpha)


@op("Selu", floats_alone=True)
def selu(x: Array, *, alpha: float = 1.6732632, gamma: float = 1.050701) -> Array:
    return elu(x, alpha=alpha) * gamma


@op("HardSigmoid", floats_alone=True)
def hard_sigmoid(x: Array, *, alpha: float = 0.2, beta: float = 0.5) -> Array:
    return graph_op("HardSigmoid", x, alpha=alpha, beta=beta)


@op("HardSwish", floats_alone=True)
def hard_swish(x: Array) -> Array:
    return graph_op("HardSwish", x)


@op("Softplus")
def softplus(x: Array) -> Array:
    return graph_op("SoftPlus", x) if has_kinds(x) else jax.nn.softplus(x)


@op("Mish", floats_alone=True)
def mish(x: Array) -> Array:
    return graph_op("Mish", x)


@op("Gelu", floats_alone=True)
@op("Gelu", domain=RUNTIME)
def gelu(x: Array, *, approximate: str = "none") -> Array:
    mode = chosen("approximate", approximate, {"none": "gelu_erf", "tanh": "gelu_tanh"})
    return graph_op("GELU", x, mode=mode)


@op("BiasGelu", domain=RUNTIME)
def bias_gelu(x: Array, bias: Array) -> Array:
    return gelu(x + bias)


@op("FastGelu", domain=RUNTIME)
def fast_gelu(x: Array, bias: Array | None = None) -> Array:
    return gelu(x if bias is None else x + bias, approximate="tanh")


@op("QuickGelu", domain=RUNTIME)
def quick_gelu(x: Array, *, alpha: float = 1.702) -> Array:
    return x * sigmoid(x * alpha)


def _rows(x: Array, axis: int | None, node: Node) -> tuple[Array, int]:
    """Before opset 13, all axes from `axis` on count as one."""
    axis = resolve_axis((1 if node.version < 13 else -1) if axis is None else axis, x.ndim)
    if node.version < 13:
        x = x.reshape(*x.shape[:axis], math.prod(x.shape[axis:]))
    return x, axis


def rounds_each_step(x: Array, length: int) -> bool:
    """ONNX's function for Softmax does, which shows in float16, and its reference follows that.

    Rows that are long enough to gain by a kernel round only their result.
    """
    return bool(x.dtype == np.float16 and x.size and length < _SHORT_ROW)


def _stepwise_softmax(x: Array, axis: int) -> Array:
    def rounded(y: Array) -> Array:
        return graph_op("TypeCast", y, dtype=DType.f16)

    x = rounded(x)
    terms = rounded(jnp.exp(rounded(x - x.max(axis, keepdims=True))))
    return rounded(terms / rounded(terms.sum(axis, keepdims=True)))


@op("Softmax")
def softmax(x: Array, *, axis: int | None = None, node: Node) -> Array:
    rows, axis = _rows(x, axis, node)
    if rounds_each_step(x, rows.shape[axis]):
        return _stepwise_softmax(rows, axis).reshape(x.shape)
    y = graph_op("SoftMax", rows, axis=axis) if has_kinds(x) else jax.nn.softmax(rows, axis)
    return y.reshape(x.shape)


@op("LogSoftmax")
def log_softmax(x: Array, *, axis: int | None = None, node: Node) -> Array:
    rows, axis = _rows(x, axis, node)
    y = graph_op("LogSoftmax", rows, axis=axis) if has_kinds(x) else jax.nn.log_softmax(rows, axis)
    return y.reshape(x.shape)


@op("Hardmax")
def hardmax(x: Array, *, axis: int | None = None, node: Node) -> Array:
    rows, axis = _rows(x, axis, node)
    first = jnp.expand_dims(position_of_extreme(rows, axis), axis)
    is_first = jax.lax.broadcasted_iota(np.int32, rows.shape, axis) == first
    return is_first.astype(x.dtype).reshape(x.shape)


@op("Dropout")
def dropout(
    x: Value,
    ratio: Value | None = None,
    training_mode: Value | None = None,
    *,
    seed: int = 0,
    node: Node,
) -> list[object]:
    if training_mode and node.known(training_mode) and (not ratio or node.known(ratio)):
        raise GraphError("training_mode is not supported", hint="export the model for inference")
    return [x, np.broadcast_to(np.ones((), bool if node.version >= 10 else x.dtype), x.shape)]
