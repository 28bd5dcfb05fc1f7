"""Products of dequantised bytes, taken as integers and corrected for their zero points."""

import numpy as np

from jaxgraph.graph import DType
from jaxgraph.kernels.cpu.expr.affine import Affine
from jaxgraph.kernels.cpu.expr.from_jaxpr import converted, without_rounding
from jaxgraph.kernels.cpu.expr.nodes import VALUE, Expr, Supplied, literal, placeholder
from jaxgraph.kernels.cpu.target.microkernel import MicroKernel

COLUMN_SUM, ROW_SUM = Supplied("column sum"), Supplied("row sum")

# Why a float form is a last resort beside one in integers.
IN_FLOATS = "it would multiply the codes as floats"


def int8_operands(
    microkernel: MicroKernel, a: Expr, b: Expr, depth: int
) -> tuple[Affine, Affine] | None:
    """Codes of the micro-kernel's types, if both are dequantised bytes."""
    # As in oneDNN, a TypeCast to bf16 on the way to the product only names the graph's precision.
    left, right = (Affine.of(without_rounding(x, DType.bf16)) for x in (a, b))
    if not (left and right):
        return None
    fits_s32 = depth * left.reach * right.reach < 2**31
    if not (fits_s32 and left.dtype.bits == right.dtype.bits == 8):
        return None
    return left.recoded(microkernel.lhs is DType.s8), right.recoded(microkernel.rhs is DType.s8)


def int8_sum(scale: Expr) -> Expr:
    """The sum, once `int8_correction` has made a float of it, as the value that it stands for."""
    return placeholder(scale.shape).apply("mul", scale)


def int8_correction(
    microkernel: MicroKernel, left_zero: Expr, right_zero: Expr, depth: int
) -> Expr:
    """Σ(a - za)(b - zb) as a float, from Σab, Σa and Σb. Zero points have the result's shape."""
    shape = left_zero.shape
    total, rows, columns = (
        placeholder(shape, name, "int") for name in (VALUE, ROW_SUM, COLUMN_SUM)
    )
    left, left_rest = _near_and_far(left_zero, microkernel.lhs)
    right, right_rest = _near_and_far(right_zero, microkernel.rhs)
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


def _near_and_far(zero: Expr, codes: DType) -> tuple[Expr, Expr | None]:
    """An s32 that comes at run time may overflow the sums, so its excess is taken as a float."""
    loads = (x for x in zero.nodes() if x.op == "load" and x.numbers is None)
    if not any(x.exact_type is DType.s32 for x in loads):
        return zero, None
    limits = np.iinfo(codes.numpy)
    near = zero.apply("max", limits.min).apply("min", limits.max)
    return near, _float(zero).apply("sub", _float(near))


def _float(x: Expr) -> Expr:
    return converted(x, DType.f32)
