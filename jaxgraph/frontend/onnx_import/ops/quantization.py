"""Quantization, and the products of quantised operands.

A product is written as floats between Dequantize ops, which is the form that our kernels take.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import onnx_ir as ir
from jax import Array

from jaxgraph.frontend.jax_import.graph_ops import graph_op, named_constant
from jaxgraph.frontend.onnx_import.ops.convolution import conv
from jaxgraph.frontend.onnx_import.ops.elementwise import converted
from jaxgraph.frontend.onnx_import.ops.indexing import within
from jaxgraph.frontend.onnx_import.ops.products import product
from jaxgraph.frontend.onnx_import.ops.registry import RUNTIME, Either, Node, ints, op, xp
from jaxgraph.frontend.onnx_import.values import Value, dtype_of, lifted, numpy_type
from jaxgraph.graph import DType, GraphError, Shape
from jaxgraph.graph.dtypes import BY_NUMPY
from jaxgraph.graph.mapped_files import release_pages
from jaxgraph.ops.attributes import resolve_axis

_ONE = Value(np.ones((), np.float32))
_CODES = (DType.u8, DType.s8, DType.u4, DType.s4)


def _spread(x: Array, shape: Shape, axis: int, block_size: int = 0) -> Array:
    """Scales or zero points, to broadcast against `shape`."""
    if x.size == 1:
        return x.reshape(())
    axis = resolve_axis(axis, len(shape))
    if block_size:
        if x.ndim != len(shape) or x.shape[axis] != -(-shape[axis] // block_size):
            raise GraphError(f"{list(x.shape)} is not one entry for each block of {list(shape)}")
        return jnp.repeat(x, block_size, axis)[(*[slice(None)] * axis, slice(shape[axis]))]
    if x.ndim > 1:  # for each row or column of a batch of matrices
        return x
    return x.reshape([size if n == axis else 1 for n, size in enumerate(shape)])


def _granularity(shape: Shape, axis: int, count: int) -> dict[str, Any]:
    return {"qtype": "per_channel", "axis": resolve_axis(axis, len(shape))} if count > 1 else {}


def dequantized(
    q: Array,
    scale: Value,
    zero: Value | None,
    axis: int,
    block_size: int = 0,
    dtype: DType = DType.f32,
) -> Array:
    codes = dtype_of(q)
    zero = None if zero and zero.numbers is not None and not zero.numbers.any() else zero
    counts = math.prod(scale.shape), math.prod(zero.shape) if zero else 1
    if codes in _CODES and block_size and not q.shape[axis] % block_size:
        groups = [block_size if n == axis % q.ndim else 1 for n in range(q.ndim)]
        operands = [x.traced for x in (scale, zero) if x]
        attrs: dict[str, Any] = {"qtype": "per_group", "group_shape": groups}
        return graph_op("DynamicDequantize", q, *operands, dtype=dtype, **attrs)
    if not block_size and all(len(x.shape) <= 1 for x in (scale, zero) if x):
        attrs = {"dtype": dtype, **_granularity(q.shape, axis, max(counts))}
        is_static = all(x.numbers is not None for x in (scale, zero) if x)
        if is_static and (codes in _CODES or (codes is DType.s32 and not zero)):
            scales = np.broadcast_to(scale.array.astype(np.float32).ravel(), max(counts)).tolist()
            zps = ints(np.broadcast_to(zero.array.ravel(), max(counts))) if zero else ()
            return graph_op("Dequantize", q, scales=scales, zps=zps, **attrs)
        if codes in _CODES:
            scales = jnp.broadcast_to(scale.traced.ravel(), (max(counts),))
            zeros = [zero.traced.ravel()] if zero else []
            return graph_op("DynamicDequantize", q, scales, *zeros, **attrs)
    wide = np.dtype(np.float32 if codes.is_float else np.int32)
    y = converted(q, wide)
    if zero:
        y = y - _spread(converted(zero.traced, wide), q.shape, axis, block_size)
    factor = _spread(scale.traced.astype(np.float32), q.shape, axis, block_size)
    return jnp.multiply(y.astype(np.float32), factor).astype(dtype.numpy)


@op("DequantizeLinear")
@op("DequantizeLinear", domain=RUNTIME)
def dequantize_linear(
    q: Array,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Array:
    dtype = BY_NUMPY[numpy_type(output_dtype) if output_dtype else scale.dtype]
    return dequantized(q, scale, zero, axis, block_size, dtype)


@op("QuantizeLinear")
@op("QuantizeLinear", domain=RUNTIME)
def quantize_linear(
    x: Array,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Array:
    """ONNX rounds before it adds the zero point, and oneDNN after, so they differ on ties."""
    dtype = BY_NUMPY[zero.dtype if zero else numpy_type(output_dtype or 2)]
    zero = None if zero and zero.numbers is not None and not zero.numbers.any() else zero
    exact = numpy_type(precision) if precision else scale.dtype
    has_kind = dtype in _CODES and not block_size
    if has_kind and not zero and scale.numbers is not None and x.dtype == exact == np.float32:
        attrs = _granularity(x.shape, axis, scale.numbers.size)
        if scale.numbers.all():
            return graph_op("Quantize", x, dtype=dtype, scales=scale.numbers.ravel(), **attrs)
    divisor = _spread(scale.traced.astype(exact), x.shape, axis, block_size)
    # The cast rounds a quotient of 16 bits, which a fused program could otherwise leave in f32.
    y = (x.astype(exact).astype(np.float32) / divisor.astype(np.float32)).astype(exact)
    y = y.astype(np.float32) if dtype.is_float else jnp.rint(y.astype(np.float32))
    if has_kind and zero and zero.numbers is not None:
        count = zero.numbers.size
        attrs = {"scales": [1.0] * count, "zps": ints(zero.numbers)}
        return graph_op("Quantize", y, dtype=dtype, **attrs, **_granularity(x.shape, axis, count))
    if zero:
        y += _spread(converted(zero.traced, y.dtype), x.shape, axis, block_size)
    if dtype in _CODES:
        return graph_op("Quantize", y, dtype=dtype, scales=[1.0])
    if dtype.is_integer:
        y = jnp.clip(y, ml_dtypes.iinfo(dtype.numpy).min, ml_dtypes.iinfo(dtype.numpy).max)
    result: Array = converted(y, dtype.numpy, saturate)
    return result


@op("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: Array) -> list[Array]:
    low, high = jnp.minimum(x.min(), 0), jnp.maximum(x.max(), 0)
    scale = jnp.where(high == low, np.float32(1), (high - low) / 255)
    zero = graph_op("Quantize", -low / scale, dtype=DType.u8, scales=[1.0])
    return [quantize_linear(x, Value.of(scale), Value.of(zero)), scale, zero]


def _integer_product(
    node: Node,
    multiply: Callable[[Array, Array], Array],
    *operands: tuple[Array, Value | None, int],
) -> Array:
    """Of codes less their zero points. Sums of floats are exact only up to 2²⁴.

    So they are floats, which get our kernels, only where the result is cast to f32 anyway.
    """
    a, b = (dequantized(q, _ONE, zero, axis) for q, zero, axis in operands)
    result = node.proto.outputs[0]
    if _is_only_cast(result):
        return multiply(a, b)
    sums = [use.node for use in result.uses()]  # with a bias, as ONNX Runtime's quantizer has it
    are_cast = all(x.op_type == "Add" and _is_only_cast(x.outputs[0]) for x in sums)
    if are_cast and not result.is_graph_output():
        return multiply(a, b).astype(np.int32)
    return multiply(a.astype(np.int32), b.astype(np.int32))


def _is_only_cast(value: ir.Value) -> bool:
    readers = [use.node for use in value.uses()]
    casts = [x.op_type == "Cast" and x.attributes["to"].value == 1 for x in readers]
    return all(casts) and not value.is_graph_output()


@op("MatMulInteger")
def matmul_integer(
    a: Array, b: Array, a_zero: Value | None = None, b_zero: Value | None = None, *, node: Node
) -> Array:
    return _integer_product(node, product, (a, a_zero, -2), (b, b_zero, -1))


@op("ConvInteger")
def conv_integer(
    x: Array,
    weights: Array,
    x_zero: Value | None = None,
    weights_zero: Value | None = None,
    *,
    node: Node,
    **attrs: Any,
) -> Array:
    return _integer_product(
        node, partial(conv, **attrs), (x, x_zero, 1), (weights, weights_zero, 0)
    )


@op("MatMulIntegerToFloat", domain=RUNTIME)
def matmul_integer_to_float(
    a: Array,
    b: Array,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Array | None = None,
) -> Array:
    y = product(dequantized(a, a_scale, a_zero, -2), dequantized(b, b_scale, b_zero, -1), bias)
    return y.astype(a_scale.dtype)


@op("DynamicQuantizeMatMul", domain=RUNTIME)
def dynamic_quantize_matmul(
    a: Array, b: Array, b_scale: Value, b_zero: Value | None = None, bias: Array | None = None
) -> Array:
    q, scale, zero = dynamic_quantize_linear(a)
    return matmul_integer_to_float(q, b, Value.of(scale), b_scale, Value.of(zero), b_zero, bias)


@op("QLinearMatMul")
def qlinear_matmul(
    a: Array,
    a_scale: Value,
    a_zero: Value,
    b: Array,
    b_scale: Value,
    b_zero: Value,
    scale: Value,
    zero: Value,
) -> Array:
    y = product(dequantized(a, a_scale, a_zero, -2), dequantized(b, b_scale, b_zero, -1))
    return quantize_linear(y, scale, zero, axis=-2, precision=1)


def dequantized_bias(bias: Array, x_scale: Value, weights_scale: Value) -> Array:
    """Its int32 codes count in the steps of the sums, with the channels along its last axis."""
    scale = Value.of(x_scale.array.ravel() * weights_scale.array.ravel())
    bias = jnp.broadcast_to(bias, jnp.broadcast_shapes(bias.shape, scale.shape))
    return dequantized(bias, scale, None, -1)


@op("QLinearConv")
def qlinear_conv(
    x: Array,
    x_scale: Value,
    x_zero: Value,
    weights: Array,
    weights_scale: Value,
    weights_zero: Value,
    scale: Value,
    zero: Value,
    bias: Array | None = None,
    **attrs: Any,
) -> Array:
    if bias is not None:
        bias = dequantized_bias(bias, x_scale, weights_scale)
    filters = dequantized(weights, weights_scale, weights_zero, 0)
    y = conv(dequantized(x, x_scale, x_zero, 1), filters, bias, **attrs)
    return quantize_linear(y, scale, zero)


def _unpacked(packed: Value, bits: int, shape: Shape) -> Array:
    """Codes that share bytes, low bits first, in rows that may end in a spare part of a byte."""
    if bits not in (2, 4, 8):
        raise GraphError(f"bits is {bits}, but must be 2, 4 or 8")

    def unpack(x: Either) -> Either:
        rows = x.reshape(math.prod(shape[:-1]), -1)
        if xp(x) is np and bits == 4:  # three times as fast as stacking
            pairs = rows.astype(np.uint16, order="C")
            pairs |= pairs << 4
            pairs &= 0x0F0F
            codes = pairs.view(np.uint8)
        else:
            parts = [rows >> shift & np.uint8(2**bits - 1) for shift in range(0, 8, bits)]
            codes = xp(x).stack(parts, -1).reshape(len(rows), -1)
        codes = codes[:, : shape[-1]].reshape(shape)
        return codes.view(DType.u4.numpy) if xp(x) is np else codes.astype("uint4")

    if packed.numbers is None or bits == 8:
        codes: Array = packed.traced.reshape(shape) if bits == 8 else unpack(packed.traced)
        return codes
    if (key := f"jaxgraph.unpacked{bits}{shape}") not in packed.derived:
        packed.derived[key] = np.ascontiguousarray(unpack(packed.numbers))
        release_pages(packed.numbers)
    name = f"{packed.key}:unpacked" if packed.is_named else ""
    return named_constant(name, packed.derived[key])


def _block_zeros(zeros: Value | None, bits: int, shape: Shape) -> Value:
    """By default the middle of the codes."""
    if zeros is None:
        return Value(np.array([2 ** (bits - 1)], np.uint8))
    is_packed = zeros.dtype == np.uint8
    return Value.of(_unpacked(zeros, bits, shape) if is_packed else zeros.traced.reshape(shape))


@op("MatMulNBits", domain=RUNTIME)
def matmul_n_bits(
    a: Array,
    b: Value,
    scales: Array,
    zeros: Value | None = None,
    group_indices: Value | None = None,
    bias: Array | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    node: Node,
) -> Array:
    """`accuracy_level` only permits narrower activations, so they keep their type."""
    blocks = -(-K // block_size)
    codes, scales = _unpacked(b, bits, (N, blocks * block_size)), scales.reshape(N, blocks)
    zeros, dtype = _block_zeros(zeros, bits, (N, blocks)), dtype_of(a)
    if group_indices:
        index = lifted(node.checked(group_indices, 0, blocks - 1))[:K]
        centres = jnp.broadcast_to(converted(zeros.traced, a.dtype), (N, blocks))
        weights = (converted(codes[:, :K], a.dtype) - centres[:, index]) * scales[:, index]
    else:
        weights = dequantized(codes, Value.of(scales), zeros, 1, block_size, dtype)[:, :K]
    return product(a, weights, bias, transpose_b=True)


@op("GatherBlockQuantized", domain=RUNTIME)
def gather_block_quantized(
    data: Value,
    indices: Value,
    scales: Array,
    zeros: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    node: Node,
) -> Array:
    """Only the rows that it picks are dequantised."""
    codes, rank = data.traced, len(data.shape)
    picks, blocks = resolve_axis(gather_axis, rank), resolve_axis(quantize_axis, rank)
    if data.dtype == np.uint8:
        codes = _unpacked(data, bits, (*data.shape[:-1], data.shape[-1] * 8 // bits))
        zeros = _block_zeros(zeros, bits, scales.shape)
    index = lifted(within(node, indices, codes.shape[picks]))

    def rows(x: Array) -> Array:
        return graph_op("Gather", x, index, axis=picks)

    if picks == blocks:
        return rows(
            dequantized(codes, Value.of(scales), zeros, blocks, block_size, dtype_of(scales))
        )
    if zeros and zeros.shape == scales.shape:
        zeros = Value.of(rows(zeros.traced))
    axis = blocks if blocks < picks else blocks - rank
    return dequantized(
        rows(codes), Value.of(rows(scales)), zeros, axis, block_size, dtype_of(scales)
    )
