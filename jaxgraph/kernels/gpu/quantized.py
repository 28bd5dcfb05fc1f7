"""Products of int8 and fp8 operands, taken before their scales are applied."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import Array, lax

from jaxgraph.graph import DType, Op, Order, Tensor
from jaxgraph.kernels.candidate import Candidate, Declined
from jaxgraph.kernels.gpu.convolution import convolve, cudnn_weights_order
from jaxgraph.kernels.gpu.scope import GpuScope, Values, make_step
from jaxgraph.kernels.step import Step
from jaxgraph.ops import traits_of
from jaxgraph.ops.attributes import along_axis
from jaxgraph.ops.convolution import dimension_numbers
from jaxgraph.ops.numerics import as_f32, narrow
from jaxgraph.ops.windows import Window

MAX_INT8_TERMS = 2**15  # so that sums of products of 9 and 8 bits fit in s32
_FP8 = (DType.f8_e4m3, DType.f8_e5m2)
_S8_OFFSETS = {DType.s8: 0, DType.u8: 128}  # subtracted, because the libraries have no u8
_FORMS = {DType.s8: "int8", DType.bf16: "exact_bf16"}
# XLA finds an fp8 operand through these, and through ops that only move or convert data.
_SCALING = {"Multiply", "Divide", "Select"}


@dataclass(frozen=True)
class Dequantized:
    """(source - zero_point) * scales, where scales are one number or one for each channel."""

    source: Tensor
    dequantize: Op | None = None
    zero_point: int = 0

    @classmethod
    def behind(cls, scope: GpuScope, tensor: Tensor, channel_axis: int | None) -> "Dequantized":
        if tensor.dtype in _FP8:
            return cls(tensor)
        op = scope.producer(tensor)
        if not op or not op.kind.endswith("Dequantize") or op.inputs[0].dtype.bits != 8:
            raise Declined("its operands are not both dequantized from 8 bits")
        source, zero_points = op.inputs[0], set(op.attrs.get("zps") or [0])
        if tensor.dtype is not DType.f32 or len(op.inputs) > 2 or len(zero_points) > 1:
            raise Declined("an operand is rounded, or has run-time or per-channel zero points")
        qtype = op.attrs["qtype"]
        per_channel = qtype == "per_channel" and op.attrs["axis"] % tensor.rank == channel_axis
        if qtype != "per_tensor" and not per_channel:
            raise Declined("scales differ between the terms of a sum")
        limits = ml_dtypes.iinfo(source.dtype.numpy) if source.dtype.is_integer else None
        zero_point = zero_points.pop()
        if zero_point and not (limits and limits.min <= zero_point <= limits.max):
            raise Declined("a zero point lies outside its type")
        return cls(source, op, zero_point)

    @property
    def ops(self) -> list[Op]:
        return [self.dequantize] if self.dequantize else []

    @property
    def run_time_scales(self) -> tuple[Tensor, ...]:
        return self.dequantize.inputs[1:] if self.dequantize else ()

    @property
    def s8_zero_point(self) -> int:
        return self.zero_point - _S8_OFFSETS[self.source.dtype]

    def scales(self, values: Values) -> Array:
        for tensor in self.run_time_scales:
            return as_f32(values[tensor.id]).ravel()
        static = self.dequantize.attrs["scales"] if self.dequantize else [1]
        return jnp.asarray(np.array(static, np.float32))

    def convert(self, values: Values, dtype: DType) -> Array:
        """The source in the type of the product. Only s8 keeps a zero point."""
        x = values[self.source.id]
        if dtype is DType.s8:
            return (x.astype(np.int32) - _S8_OFFSETS[self.source.dtype]).astype(np.int8)
        if dtype is not DType.bf16:
            return x
        # XLA would undo a widening that it can see through.
        widened: Array = lax.optimization_barrier((as_f32(x) - self.zero_point).astype(dtype.numpy))
        return widened


@dataclass(frozen=True)
class LibraryProduct:
    """A MatMul of matrices, or a Convolution."""

    op: Op
    summed_axes: tuple[int, ...]  # of the weights
    channel_axis: int  # of the weights
    result_axis: int  # where the result has those channels
    weights_order: Order  # that the libraries want

    @classmethod
    def of(cls, op: Op) -> "LibraryProduct":
        if op.kind == "Convolution":
            axes = dimension_numbers(op)
            channel, *summed = axes.rhs_spec
            return cls(op, tuple(summed), channel, axes.out_spec[1], cudnn_weights_order(op))
        rank = op.inputs[1].rank
        if min(rank, op.inputs[0].rank) < 2:
            raise Declined("an operand is a vector")
        summed_axis, channel = (
            (rank - 1, rank - 2) if op.attrs["transpose_b"] else (rank - 2, rank - 1)
        )
        order = (*range(rank - 2), channel, summed_axis)
        return cls(op, (summed_axis,), channel, op.outputs[0].rank - 1, order)

    @property
    def terms(self) -> int:
        return math.prod(self.op.inputs[1].shape[axis] for axis in self.summed_axes)

    def sums(self, x: Array, weights: Array, padding: int) -> Array:
        accumulator = np.int32 if x.dtype == np.int8 else np.float32
        if self.op.kind == "Convolution":
            # cuDNN gives no s32: XLA fails unless this conversion follows at once.
            return as_f32(convolve(self.op, x, weights, accumulator, padding))
        x = x.mT if self.op.attrs["transpose_a"] else x
        weights = weights.mT if self.op.attrs["transpose_b"] else weights
        # For fp8, HIGHEST makes cuBLASLt move its partial sums into f32 as it goes.
        precision = lax.Precision.HIGHEST if x.dtype.itemsize == 1 else None
        return lax.dot_general(
            *_batched(x, weights), precision=precision, preferred_element_type=accumulator
        )

    def spread(self, per_channel: Array) -> Array:
        """One number, or one for each channel, to broadcast against the result."""
        if per_channel.size == 1:
            return per_channel.reshape(())
        return along_axis("scales", per_channel, self.op.outputs[0].shape, self.result_axis)


def _batched(x: Array, weights: Array) -> tuple[Array, Array, lax.DotDimensionNumbers]:
    """Operands for `dot_general`, which unlike `matmul` promotes no types."""
    if weights.ndim == 2:
        return x, weights, (((x.ndim - 1,), (0,)), ((), ()))
    batch = jnp.broadcast_shapes(x.shape[:-2], weights.shape[:-2])
    x, weights = (jnp.broadcast_to(each, batch + each.shape[-2:]) for each in (x, weights))
    axes = tuple(range(len(batch)))
    return x, weights, (((x.ndim - 1,), (x.ndim - 2,)), (axes, axes))


def quantized_product(scope: GpuScope, op: Op) -> Iterator[Candidate]:
    product = LibraryProduct.of(op)
    data = Dequantized.behind(scope, op.inputs[0], None)
    weights = Dequantized.behind(scope, op.inputs[1], product.channel_axis)
    if not (dtypes := list(_operand_types(scope, product, data, weights))):
        raise Declined("no library takes this convolution in 8 bits")

    def emit(dtype: DType) -> list[Step]:
        steps = _steps(scope, product, data, weights, dtype)
        if op.kind == "Convolution":  # XLA has its own kernels for any matrix product
            scope.try_out(steps[-1])
        return steps

    dequantizing = {each.id: each for each in (*data.ops, *weights.ops)}
    ops = (*sorted(dequantizing.values(), key=lambda each: scope.positions[each.id]), op)
    for dtype in dtypes:
        name, cost = _name(op, dtype), dtype.bits / 8
        yield Candidate(name, ops, cost, partial(emit, dtype), frozenset(dequantizing))


def _name(op: Op, dtype: DType) -> str:
    return f"{_FORMS.get(dtype, 'fp8')}_{op.kind.lower()}"


def _operand_types(
    scope: GpuScope, product: LibraryProduct, data: Dequantized, weights: Dequantized
) -> Iterator[DType]:
    """The types in which the product may be taken, the fastest first."""
    op, types = product.op, {data.source.dtype, weights.source.dtype}
    if op.kind == "Convolution":
        window = Window.of(op)
        if len(window.kernel) != 2 or op.attrs["groups"] > 1 or max(window.dilations) > 1:
            return
    symmetric = types <= _S8_OFFSETS.keys() and not weights.s8_zero_point
    if symmetric and product.terms <= MAX_INT8_TERMS:
        yield DType.s8
    if types <= set(_FP8) and not needs_f32_sums(scope, op):
        if op.kind == "MatMul" or len(types) == 1:
            yield weights.source.dtype
    elif op.kind == "MatMul":
        yield DType.bf16  # which holds every 8-bit value


def _steps(
    scope: GpuScope, product: LibraryProduct, data: Dequantized, weights: Dequantized, dtype: DType
) -> list[Step]:
    """One step prepares the weights, and is folded if they are constant. The other multiplies."""
    op, result = product.op, product.op.outputs[0]
    impl = _name(op, dtype)
    zero_point = data.s8_zero_point if dtype is DType.s8 else 0
    prepared = [scope.temporary(dtype, *weights.source.shape, order=product.weights_order)]
    if zero_point:
        shape = [n for a, n in enumerate(weights.source.shape) if a not in product.summed_axes]
        prepared.append(scope.temporary(DType.s32, *shape))

    def prepare(values: Values) -> list[Array]:
        w = weights.convert(values, dtype)
        return [w, w.sum(product.summed_axes, dtype=np.int32)] if zero_point else [w]

    def multiply(values: Values) -> list[Array]:
        y = product.sums(data.convert(values, dtype), values[prepared[0].id], zero_point)
        if zero_point:
            totals = values[prepared[1].id]
            totals = product.spread(totals) if totals.ndim == 1 else totals[..., None, :]
            y -= (zero_point * totals).astype(y.dtype)
        y = as_f32(y) * product.spread(data.scales(values) * weights.scales(values))
        for tensor in op.inputs[2:]:
            bias = as_f32(values[tensor.id])
            y += product.spread(bias) if op.kind == "Convolution" or bias.size == 1 else bias
        return [narrow(y, result.dtype)]

    scales = (*data.run_time_scales, *weights.run_time_scales)
    operands = [data.source, *prepared, *scales, *op.inputs[2:]]
    return [
        make_step(
            f"{impl}_weights",
            weights.ops or [op],
            [weights.source],
            prepared,
            prepare,
            product.summed_axes,
        ),
        make_step(impl, [*data.ops, *weights.ops, op], operands, [result], multiply),
    ]


def needs_f32_sums(scope: GpuScope, op: Op) -> bool:
    """The fp8 tensor cores keep far fewer digits of a sum than f32 has."""
    return scope.graph.fpmath.mode == "strict" and op.outputs[0].dtype is DType.f32


def shielded_product(scope: GpuScope, op: Op) -> list[Step]:
    """XLA moves a product of widened fp8 operands to the fp8 cores, whatever its precision."""
    if not needs_f32_sums(scope, op) or not all(_is_fp8(scope, t) for t in op.inputs[:2]):
        return []

    def compute(values: Values) -> list[Array]:
        for tensor in op.inputs[:2]:
            values[tensor.id] = lax.optimization_barrier(as_f32(values[tensor.id]))
        scope.run([op], values)
        return [values[t.id] for t in op.outputs]

    return [make_step("xla", [op], op.inputs, op.outputs, compute)]


def _is_fp8(scope: GpuScope, tensor: Tensor) -> bool:
    pending, seen = [tensor], {tensor}
    while pending:
        if (tensor := pending.pop()).dtype in _FP8:
            return True
        op = scope.graph.producers.get(tensor.id)
        if op and (op.kind in _SCALING or traits_of(op).cheap):
            pending += set(op.inputs) - seen
            seen.update(op.inputs)
    return False
