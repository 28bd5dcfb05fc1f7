"""Recognise dequantised integers, and multiply them before they are scaled."""

from dataclasses import dataclass

import ml_dtypes

from jaxgraph.graph import DType
from jaxgraph.kernels.cpu.expr.from_jaxpr import converted
from jaxgraph.kernels.cpu.expr.nodes import Expr, literal

_CODES = (DType.u8, DType.s8, DType.u4, DType.s4)
_MAX_ZERO = 1 << 23  # a code can be added to it in f32


@dataclass(frozen=True)
class Affine:
    """(codes - zero) * scale, all of one shape. `zero` is an integer."""

    codes: Expr
    zero: Expr
    scale: Expr
    dtype: DType

    @staticmethod
    def of(x: Expr) -> "Affine | None":
        centred, scale = x.args if x.op == "mul" else (x, literal(1, "float", x.shape))
        if centred.op == "to_float":
            centred = centred.args[0]
        codes, zero = centred.args if centred.op == "sub" else (centred, literal(0, "int", x.shape))
        codes, zero = (y.args[0] if y.op == "to_float" else y for y in (codes, zero))
        if (
            codes.op not in ("load", "to_int")
            or codes.exact_type not in _CODES
            or scale.kind != "float"
        ):
            return None
        if (known := zero.numbers) is None:
            if zero.kind == "float":
                return None
        elif not (abs(known) < _MAX_ZERO).all() or (known % 1).any():
            return None
        if zero.op == "literal":
            zero = literal(zero.number, "int", x.shape)
        return Affine(codes, converted(zero, DType.s32), scale, codes.exact_type)

    @property
    def reach(self) -> int:
        """The most that a code differs from its zero point.

        Of an s32 zero point that comes at run time, integer sums take what lies among the codes.
        """
        codes = ml_dtypes.iinfo(self.dtype.numpy)
        source = self.zero.args[0] if self.zero.op == "to_int" else self.zero
        if (known := source.numbers) is not None:
            low, high = known.min(), known.max()
        else:
            own = source.exact_type
            limits = ml_dtypes.iinfo(own.numpy) if own in _CODES else codes
            low, high = limits.min, limits.max
        return max(int(codes.max) - int(low), int(high) - int(codes.min))

    @property
    def zero_is_a_code(self) -> bool:
        """Whether it is sure to lie among the values of the codes' type."""
        limits = ml_dtypes.iinfo(self.dtype.numpy)
        if self.zero.op == "literal":
            return bool(limits.min <= self.zero.number <= limits.max)
        if self.codes.op == "add":  # `recoded` has moved both
            return self.zero.args[0].exact_type is self.codes.args[0].exact_type
        return self.zero.exact_type is self.dtype

    def uniform_along(self, *axes: int) -> bool:
        return not any(x.varies(axis) for x in (self.zero, self.scale) for axis in axes)

    def recoded(self, signed: bool) -> "Affine":
        """The same values with codes of the given signedness."""
        if signed == self.dtype.startswith("s"):
            return self
        shift = (-1 if signed else 1) << self.dtype.bits - 1
        zero = self.zero.apply("add", shift)
        if self.zero.op == "literal":
            zero = literal(self.zero.number + shift, "int", zero.shape)
        dtype = DType(f"{'s' if signed else 'u'}{self.dtype.bits}")
        return Affine(self.codes.apply("add", shift), zero, self.scale, dtype)

    @property
    def is_centred(self) -> bool:
        return self.zero.op == "literal" and self.zero.number == 0
