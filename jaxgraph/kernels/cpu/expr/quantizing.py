"""Shorter ways to the same codes. An int8 product's epilogue can take as long as its sums."""

from dataclasses import dataclass, replace

import numpy as np

from jaxgraph.graph import DType
from jaxgraph.kernels.cpu.expr.nodes import Expr, literal, node

_SPAN = 255  # from the lowest code to the highest


@dataclass(frozen=True)
class _Quantizer:
    """A byte that is a rounded quotient plus a zero point, saturated. A NaN gives the code 0."""

    quotient: Expr
    zero: Expr  # an integer
    lowest: int

    @staticmethod
    def of(codes: Expr) -> "_Quantizer | None":
        if codes.op != "to_int" or codes.exact_type not in (DType.u8, DType.s8):
            return None
        (x,), dtype = codes.args, codes.exact_type
        rounded, zero = x.args if x.op == "add" else (x, literal(0, "float", x.shape))
        if rounded.op != "round_even" or not (code := _as_code(zero, dtype)):
            return None
        return _Quantizer(rounded.args[0], code, int(np.iinfo(dtype.numpy).min))

    @staticmethod
    def of_round_trip(x: Expr) -> "_Quantizer | None":
        """If `x` is its code as a float, less its zero point again."""
        floats, zero = x.args if x.op == "sub" else (x, literal(0, "float", x.shape))
        if floats.op != "to_float" or not (found := _Quantizer.of(floats.args[0])):
            return None
        return found if found.zero is _as_code(zero, floats.args[0].exact_type) else None

    def codes(self) -> Expr:
        """The conversion rounds too. It makes the lowest integer of a NaN, which suits a u8."""
        x = self.quotient.apply("at_most", _SPAN)
        x = x.apply("at_least", -_SPAN) if self.lowest else x
        total = x.apply("nearest_int", kind="int").apply("add", self.zero)
        if self.lowest:
            total = _select(x.apply("eq", x, kind="bool"), total, literal(0, "int", x.shape))
        return total.apply("max", self.lowest).apply("min", self.lowest + _SPAN)

    def round_trip(self) -> Expr:
        x, zero = self.quotient, self.zero.apply("to_float", kind="float")
        low, of_nan = (literal(n, "float", x.shape).apply("sub", zero) for n in (self.lowest, 0))
        if self.lowest:
            x = _select(x.apply("eq", x, kind="bool"), x, of_nan)
        clipped = _select(x.apply("gt", low, kind="bool"), x, low)
        rounded = clipped.apply("at_most", low.apply("add", _SPAN)).apply("round_even")
        return rounded.apply("add", 0)  # a small negative quotient has become -0


def with_short_quantizers(root: Expr) -> Expr:
    """It hides dequantised codes from `Affine`, so it comes after matching."""
    if not any(x.op == "to_int" for x in root.nodes()):
        return root
    new: dict[Expr, Expr] = {}
    for x in root.nodes():
        if found := _Quantizer.of(x):
            new[x] = replace(found, quotient=new[found.quotient]).codes()
        elif found := _Quantizer.of_round_trip(x):
            new[x] = replace(found, quotient=new[found.quotient]).round_trip()
        else:
            args = tuple(new[arg] for arg in x.args)
            new[x] = node(x.op, x.kind, x.shape, args, x.payload, x.view)
    return new[root]


def _as_code(zero: Expr, dtype: DType) -> Expr | None:
    """A float as an integer, if it is sure to be a value of `dtype`."""
    if zero.op == "to_float" and zero.args[0].exact_type is dtype:
        return zero.args[0]
    limits = np.iinfo(dtype.numpy)
    is_code = zero.op == "literal" and zero.number in range(limits.min, limits.max + 1)
    return literal(zero.number, "int", zero.shape) if is_code else None


def _select(condition: Expr, yes: Expr, no: Expr) -> Expr:
    return condition.apply("select_n", no, yes, kind=yes.kind)
