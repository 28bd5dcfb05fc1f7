"""ONNX Runtime's ops from codes to codes, which its quantiser writes in the QOperator format.

Each is its float op between Dequantize and Quantize, so it gets the kernels of a QDQ model.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgraph.frontend.jax_import.graph_ops import graph_op
from jaxgraph.frontend.onnx_import.ops.activations import leaky_relu
from jaxgraph.frontend.onnx_import.ops.convolution import average_pool, global_average_pool
from jaxgraph.frontend.onnx_import.ops.products import product
from jaxgraph.frontend.onnx_import.ops.quantization import (
    dequantized,
    dequantized_bias,
    quantize_linear,
)
from jaxgraph.frontend.onnx_import.ops.registry import RUNTIME, op
from jaxgraph.frontend.onnx_import.values import Value
from jaxgraph.graph import GraphError
from jaxgraph.ops.attributes import resolve_axis


def _real(codes: Array, scale: Value, zero: Value | None) -> Array:
    return dequantized(codes, scale, zero, 0)


def _like(codes: Array, y: Array, scale: Value, zero: Value | None) -> Array:
    """`y` as codes of the same type, even if no zero point says so."""
    return quantize_linear(y, scale, zero or Value(np.zeros((), codes.dtype)))


@op("QLinearAdd", domain=RUNTIME)
def qlinear_add(
    a: Array,
    a_scale: Value,
    a_zero: Value | None,
    b: Array,
    b_scale: Value,
    b_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
) -> Array:
    return _like(a, _real(a, a_scale, a_zero) + _real(b, b_scale, b_zero), scale, zero)


@op("QLinearMul", domain=RUNTIME)
def qlinear_mul(
    a: Array,
    a_scale: Value,
    a_zero: Value | None,
    b: Array,
    b_scale: Value,
    b_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
) -> Array:
    return _like(a, _real(a, a_scale, a_zero) * _real(b, b_scale, b_zero), scale, zero)


@op("QLinearWhere", domain=RUNTIME)
def qlinear_where(
    condition: Array,
    a: Array,
    a_scale: Value,
    a_zero: Value,
    b: Array,
    b_scale: Value,
    b_zero: Value,
    scale: Value,
    zero: Value,
) -> Array:
    y = jnp.where(condition, _real(a, a_scale, a_zero), _real(b, b_scale, b_zero))
    return quantize_linear(y, scale, zero)


@op("QLinearSigmoid", domain=RUNTIME)
def qlinear_sigmoid(
    x: Array, x_scale: Value, x_zero: Value | None, scale: Value, zero: Value | None = None
) -> Array:
    return _like(x, jax.lax.logistic(_real(x, x_scale, x_zero)), scale, zero)


@op("QLinearLeakyRelu", domain=RUNTIME)
def qlinear_leaky_relu(
    x: Array,
    x_scale: Value,
    x_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
    *,
    alpha: float = 0.01,
) -> Array:
    return _like(x, leaky_relu(_real(x, x_scale, x_zero), alpha=alpha), scale, zero)


@op("QLinearSoftmax", domain=RUNTIME)
def qlinear_softmax(
    x: Array,
    x_scale: Value,
    x_zero: Value | None,
    scale: Value,
    zero: Value,
    *,
    opset: int,
    axis: int = -1,
) -> Array:
    """Before opset 13, all axes from `axis` on count as one."""
    axis, rows = resolve_axis(axis, x.ndim), _real(x, x_scale, x_zero)
    if opset < 13:
        rows = rows.reshape(*x.shape[:axis], math.prod(x.shape[axis:]))
    return quantize_linear(graph_op("SoftMax", rows, axis=axis).reshape(x.shape), scale, zero)


@op("QLinearAveragePool", domain=RUNTIME)
def qlinear_average_pool(
    x: Array,
    x_scale: Value,
    x_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
    *,
    channels_last: int = 0,
    **attrs: Any,
) -> Array:
    axis = -1 if channels_last else 1
    y = average_pool(jnp.moveaxis(_real(x, x_scale, x_zero), axis, 1), **attrs)
    return _like(x, jnp.moveaxis(y, 1, axis), scale, zero)


@op("QLinearGlobalAveragePool", domain=RUNTIME)
def qlinear_global_average_pool(
    x: Array, x_scale: Value, x_zero: Value, scale: Value, zero: Value, *, channels_last: int = 0
) -> Array:
    axis = -1 if channels_last else 1
    y = global_average_pool(jnp.moveaxis(_real(x, x_scale, x_zero), axis, 1))
    return quantize_linear(jnp.moveaxis(y, 1, axis), scale, zero)


@op("QLinearConcat", domain=RUNTIME)
def qlinear_concat(scale: Value, zero: Value, *inputs: Value, axis: int) -> Array:
    """Each part is quantised before they are joined, so that its producer can do that."""
    if not inputs or len(inputs) % 3:
        raise GraphError("each part must come with a scale and a zero point")
    triples = (inputs[n : n + 3] for n in range(0, len(inputs), 3))
    parts = [quantize_linear(_real(x.traced, *rest), scale, zero) for x, *rest in triples]
    return jnp.concatenate(parts, axis)


@op("QGemm", domain=RUNTIME)
def quantized_gemm(
    a: Array,
    a_scale: Value,
    a_zero: Value,
    b: Array,
    b_scale: Value,
    b_zero: Value,
    bias: Array | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    """Its result is f32 unless it has a scale."""
    weights = dequantized(b, b_scale, b_zero, 0 if transB else 1)
    bias = None if bias is None else dequantized_bias(bias, a_scale, b_scale)
    y = product(_real(a, a_scale, a_zero), weights, bias, bool(transA), bool(transB))
    y = y if alpha == 1 else y * alpha
    return _like(a, y, scale, zero) if scale else y
