"""Shorter ways to the same codes. An int8 product's epilogue can take as long as its sums."""

from jaxgraph.graph import DType
from jaxgraph.kernels.cpu.expr.nodes import Expr, literal, node

_LARGEST = 255


def with_short_quantizers(root: Expr) -> Expr:
    """It hides dequantised codes from `Affine`, so it comes after matching."""
    new: dict[Expr, Expr] = {}
    for x in root.nodes():
        if x.op == "to_int" and (parts := _parts(x)):
            quotient, zero = parts
            # A NaN, like all that is too low, becomes the lowest integer, and so the code 0.
            whole = new[quotient].apply("at_most", _LARGEST).apply("nearest_int", kind="int")
            new[x] = whole.apply("add", zero).apply("max", 0).apply("min", _LARGEST)
        elif parts := _parts_of_round_trip(x):
            quotient, zero = new[parts[0]], parts[1].apply("to_float", kind="float")
            lowest = literal(0, "float", x.shape).apply("sub", zero)
            is_above = quotient.apply("gt", lowest, kind="bool")
            clipped = is_above.apply("select_n", lowest, quotient, kind="float")
            # Adding 0 makes +0 of the -0 to which a small negative quotient rounds.
            new[x] = clipped.apply("at_most", lowest.apply("add", _LARGEST)).apply("round_even")
            new[x] = new[x].apply("add", 0)
        else:
            new[x] = node(
                x.op, x.kind, x.shape, tuple(map(new.__getitem__, x.args)), x.payload, x.view
            )
    return new[root]


def _parts(codes: Expr) -> tuple[Expr, Expr] | None:
    """Of a u8 that is a rounded quotient plus a zero point: those two, the latter as an integer."""
    if codes.op != "to_int" or codes.payload is not DType.u8:
        return None
    (x,) = codes.args
    rounded, zero = x.args if x.op == "add" else (x, literal(0, "float", x.shape))
    if rounded.op != "round_even" or not (code := _as_code(zero)):
        return None
    return rounded.args[0], code


def _parts_of_round_trip(x: Expr) -> tuple[Expr, Expr] | None:
    """The same, of such a code as a float, less that zero point again."""
    codes, zero = x.args if x.op == "sub" else (x, literal(0, "float", x.shape))
    parts = _parts(codes.args[0]) if codes.op == "to_float" else None
    return parts if parts and parts[1] is _as_code(zero) else None


def _as_code(zero: Expr) -> Expr | None:
    if zero.op == "to_float" and zero.args[0].exact_type is DType.u8:
        return zero.args[0]
    is_code = zero.op == "literal" and zero.number in range(_LARGEST + 1)
    return literal(zero.number, "int", zero.shape) if is_code else None
