"""What all products share on the way to the micro-kernel: operands, and their arithmetic."""

import math
from dataclasses import dataclass

import numpy as np

from jaxgraph.graph import DType, Op
from jaxgraph.kernels.cpu.expr import Expr, hole, literal
from jaxgraph.kernels.cpu.gemm import COLUMN_SUM, ROW_SUM
from jaxgraph.kernels.cpu.isa import Isa
from jaxgraph.kernels.cpu.quantized import Affine
from jaxgraph.kernels.cpu.region import Region, Scope
from jaxgraph.kernels.cpu.tile import Dot
from jaxgraph.kernels.cpu.tracing import converted, without_rounding

MIN_PRODUCTS = 2048  # fewer multiplications take less time than a launch


@dataclass(frozen=True)
class Product:
    """`left` is [batch, rows, depth] and `right` is [batch, columns, depth]."""

    left: Expr
    right: Expr

    @staticmethod
    def of(op: Op, a: Expr, b: Expr) -> "Product":
        """From a MatMul's operands. Batch axes over which `b` repeats join the rows."""
        a = a.reshape(1, -1) if len(a.shape) == 1 else a.swapped if op.attrs["transpose_a"] else a
        b = b.reshape(1, -1) if len(b.shape) == 1 else b if op.attrs["transpose_b"] else b.swapped
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        own = list(((1,) * len(batch) + b.shape[:-2])[len(b.shape) - 2 :])
        while own and own[-1] == 1:
            own.pop()
        outer = batch[: len(own)]
        left = a.broadcast((*batch, *a.shape[-2:])).reshape(math.prod(outer), -1, a.shape[-1])
        right = b.reshape(*own, *b.shape[-2:]).broadcast((*outer, *b.shape[-2:]))
        return Product(left, right.reshape(-1, *b.shape[-2:]))

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.left.shape[0], self.left.shape[1], self.right.shape[1]

    def with_rows(self, rows: int) -> "Product":
        """The same product, with its rows cut into batches of `rows`."""
        batch, old_rows, depth = self.left.shape
        _, columns, _ = self.right.shape
        right = self.right.broadcast((batch, old_rows // rows, columns, depth), (0, 2, 3))
        return Product(self.left.reshape(-1, rows, depth), right.reshape(-1, columns, depth))

    def in_shares(self, count: int) -> "Product":
        """A batch for each share of the depth. Their results add up to this one's."""

        def cut(x: Expr) -> Expr:
            shares = x.reshape(*x.shape[:2], count, -1).transpose(2, 0, 1, 3)
            return shares.reshape(-1, *shares.shape[2:])

        return Product(cut(self.left), cut(self.right))


def float_dot(scope: Scope, op: Op) -> Dot:
    types = {tensor.dtype for tensor in op.inputs[:2]}
    allowed = types == {DType.bf16} or (
        types == {DType.f32} and scope.graph.fpmath.mode in ("bf16", "any")
    )
    return Dot.BF16 if allowed and scope.isa.has_bf16_dot else Dot.F32


def with_bias(region: Region, op: Op, total: Expr) -> Expr:
    """A MatMul's result, from its sums in any shape."""
    total = total.reshape(*op.outputs[0].shape)
    if len(op.inputs) < 3:
        return total
    bias = region.read(op.inputs[2], size=op.outputs[0].size)
    bias = bias if op.inputs[2].size > 1 else bias.reshape()  # of any rank
    return total.apply("add", bias.broadcast(total.shape))


def int8_operands(isa: Isa, a: Expr, b: Expr, depth: int) -> tuple[Affine, Affine] | None:
    """Unsigned and signed codes, if both are dequantised bytes and the host multiplies those."""
    # As in oneDNN, a TypeCast to bf16 on the way to the product only names the graph's precision.
    left, right = (Affine.of(without_rounding(x, DType.bf16)) for x in (a, b))
    if not (left and right and isa.has_int8_dot):
        return None
    fits_s32 = depth * left.reach * right.reach < 2**31
    if not (fits_s32 and left.dtype.bits == right.dtype.bits == 8):
        return None
    return left.recoded(signed=False), right.recoded(signed=True)


def int8_sum(scale: Expr) -> Expr:
    """The sum, once `int8_correction` has made a float of it, as the value that it stands for."""
    return hole(0, scale.shape).apply("mul", scale)


def int8_correction(left_zero: Expr, right_zero: Expr, depth: int) -> Expr:
    """Σ(a - za)(b - zb) as a float, from Σab, Σa and Σb. Zero points have the result's shape."""
    shape = left_zero.shape
    total, rows, columns = (hole(name, shape, "int") for name in (0, ROW_SUM, COLUMN_SUM))
    (left, left_rest), (right, right_rest) = (
        _near_and_far(left_zero, 0),
        _near_and_far(right_zero, -128),
    )
    centred, zero = rows.apply("sub", left.apply("mul", depth)), literal(0, "int", shape)
    if left is not zero:
        total = total.apply("sub", left.apply("mul", columns))
    if right is not zero:
        total = total.apply("sub", right.apply("mul", centred))
    total = _float(total)
    if left_rest:
        weights = _float(columns).apply("sub", _float(right_zero).apply("mul", depth))
        total = total.apply("sub", left_rest.apply("mul", weights))
    if right_rest:
        total = total.apply("sub", right_rest.apply("mul", _float(centred)))
    return total


def _near_and_far(zero: Expr, lowest: int) -> tuple[Expr, Expr | None]:
    """An s32 that comes at run time may overflow the sums, so its excess is taken as a float."""
    loads = (x for x in zero.nodes() if x.op == "load" and x.numbers is None)
    if not any(x.exact_type is DType.s32 for x in loads):
        return zero, None
    near = zero.apply("max", lowest).apply("min", lowest + 255)
    return near, _float(zero).apply("sub", _float(near))


def _float(x: Expr) -> Expr:
    return converted(x, DType.f32)
