"""The JAX primitives that fuse into generated kernels, each as vector IR."""

import math
import operator
from collections.abc import Callable, Mapping
from functools import partial

import ml_dtypes

from jaxgraph.graph import DType
from jaxgraph.kernels.cpu.expr.nodes import Kind
from jaxgraph.kernels.cpu.vector import math as fn
from jaxgraph.kernels.cpu.vector.ir import IrValue

_Lowering = Callable[..., IrValue]


def _intrinsic(name: str) -> _Lowering:
    return lambda x, *others: x.k.intrinsic(name, x, *others)


def _unsigned(relation: str) -> _Lowering:
    return lambda x, y: x.compare(relation, "", y)


def _shift(name: str) -> _Lowering:
    return lambda x, y: x.k.select(y.compare("ult", "", 32), x.binary(name, y), 0)


def _sign(x: IrValue) -> IrValue:
    return x.k.select(x > 0, 1, x.k.select(x < 0, -1, x))


def _saturated(x: IrValue, dtype: DType) -> IrValue:
    """A float as an integer, as XLA converts it: towards zero, clipped, and NaN as 0."""
    k, info = x.k, ml_dtypes.iinfo(dtype.numpy)
    top = min(info.max, 2**31 - 128)  # the largest s32 that is an f32
    if info.min:
        clipped = fn.at_most(fn.at_least(k.select(x.equals(x), x, 0.0), info.min), top)
    else:
        clipped = fn.at_most(k.select(x > 0.0, x, 0.0), top)
    whole = clipped.cast("fptosi", "i32")
    return whole if top == info.max else k.select(x > top, info.max, whole)


def _truncated_quotient(x: IrValue, y: IrValue) -> IrValue:
    """Exact in f64. As in XLA, a division by 0 gives -1, and the one that overflows wraps."""
    k, is_special = x.k, y.equals(0) | y.equals(-1)
    dividend, divisor = (z.cast("sitofp", "double") for z in (x, k.select(is_special, 1, y)))
    quotient = (dividend / divisor).cast("fptosi", "i32")
    return k.select(y.equals(0), -1, k.select(y.equals(-1), -x, quotient))


def _wrapped(x: IrValue, dtype: DType) -> IrValue:
    spare = 32 - dtype.bits
    return (x << spare).binary("ashr" if dtype.startswith("s") else "lshr", spare)


_ANY: dict[str, _Lowering] = {
    "first": lambda x, *stores: x,
    "select_n": lambda which, no, yes: which.k.select(which, yes, no),
    "eq": IrValue.equals,
    "ne": IrValue.differs,
}
_NUMBERS: dict[str, _Lowering] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "square": lambda x: x * x,
}
_SIGNED: dict[str, _Lowering] = {
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "sign": _sign,
}
_LOGIC: dict[str, _Lowering] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
}
_BITS: dict[str, _Lowering] = {
    "shift_left": _shift("shl"),
    "shift_right_logical": _shift("lshr"),
    "to_bool": lambda x: x.differs(0),
    "to_int": _wrapped,
    "bitcast": lambda x: x.bitcast(x.k.floats),
    "retype": lambda x: x,
}
_FLOATS: dict[str, _Lowering] = {
    "div": operator.truediv,
    "unfused": _intrinsic("arithmetic.fence"),
    "max": fn.maximum,
    "min": fn.minimum,
    "at_least": fn.at_least,
    "at_most": fn.at_most,
    "abs": fn.absolute,
    "floor": _intrinsic("floor"),
    "ceil": _intrinsic("ceil"),
    "round_even": _intrinsic("roundeven"),
    "round_away": _intrinsic("round"),
    "sqrt": _intrinsic("sqrt"),
    "rsqrt": lambda x: 1.0 / x.k.intrinsic("sqrt", x),
    "is_finite": lambda x: fn.absolute(x) < math.inf,
    "exp": fn.exp,
    "exp2": fn.exp2,
    "expm1": fn.expm1,
    "log": fn.log,
    "log1p": fn.log1p,
    "logistic": fn.logistic,
    "tanh": fn.tanh,
    "sin": fn.sin,
    "cos": fn.cos,
    "erf": fn.erf,
    "erfc": fn.erfc,
    "normal_distribution": fn.normal_distribution,
    "round_to": fn.rounded_to,
    "shorten": fn.shortened,
    "to_int": _saturated,
    "nearest_int": lambda x: x.k.unit.nearest_int(x),
    "to_uint": lambda x: x.k.call(x.k.integers, f"llvm.fptoui.sat.v{x.lanes}i32.v{x.lanes}f32", x),
    "to_bool": lambda x: x.differs(0.0),
    "bitcast": lambda x: x.bitcast(x.k.integers),
}

# By the kind of the last operand. A node's payload, if it has one, follows its operands.
RULES: Mapping[Kind, Mapping[str, _Lowering]] = {
    "float": _ANY | _NUMBERS | _SIGNED | _FLOATS,
    "int": {
        **(_ANY | _NUMBERS | _SIGNED | _LOGIC | _BITS),
        "div": _truncated_quotient,
        "rem": lambda x, y: x - _truncated_quotient(x, y) * y,
        "abs": lambda x: x.k.select(x < 0, -x, x),
        "max": _intrinsic("smax"),
        "min": _intrinsic("smin"),
        "to_float": partial(IrValue.cast, instruction="sitofp", element="float"),
    },
    "uint": {
        **(_ANY | _NUMBERS | _LOGIC | _BITS),
        **{relation: _unsigned("u" + relation) for relation in ("lt", "le", "gt", "ge")},
        "max": _intrinsic("umax"),
        "min": _intrinsic("umin"),
        "to_float": partial(IrValue.cast, instruction="uitofp", element="float"),
    },
    "bool": {
        **(_ANY | _LOGIC),
        "to_float": partial(IrValue.cast, instruction="uitofp", element="float"),
        "retype": partial(IrValue.cast, instruction="zext", element="i32"),
    },
}
