"""Products of dequantised bytes, taken as integers and corrected for their zero points."""

from jaxgraph.graph import DType
from jaxgraph.kernels.cpu.expr.affine import Affine
from jaxgraph.kernels.cpu.expr.from_jaxpr import converted, without_rounding
from jaxgraph.kernels.cpu.expr.nodes import Expr, literal, placeholder
from jaxgraph.kernels.cpu.target.host import Target

COLUMN_SUM, ROW_SUM = "column sum", "row sum"


def int8_operands(target: Target, a: Expr, b: Expr, depth: int) -> tuple[Affine, Affine] | None:
    """Unsigned and signed codes, if both are dequantised bytes and the host multiplies those."""
    # As in oneDNN, a TypeCast to bf16 on the way to the product only names the graph's precision.
    left, right = (Affine.of(without_rounding(x, DType.bf16)) for x in (a, b))
    if not (left and right and target.has_int8_dot):
        return None
    fits_s32 = depth * left.reach * right.reach < 2**31
    if not (fits_s32 and left.dtype.bits == right.dtype.bits == 8):
        return None
    return left.recoded(signed=False), right.recoded(signed=True)


def int8_sum(scale: Expr) -> Expr:
    """The sum, once `int8_correction` has made a float of it, as the value that it stands for."""
    return placeholder(0, scale.shape).apply("mul", scale)


def int8_correction(left_zero: Expr, right_zero: Expr, depth: int) -> Expr:
    """Σ(a - za)(b - zb) as a float, from Σab, Σa and Σb. Zero points have the result's shape."""
    shape = left_zero.shape
    total, rows, columns = (placeholder(name, shape, "int") for name in (0, ROW_SUM, COLUMN_SUM))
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
