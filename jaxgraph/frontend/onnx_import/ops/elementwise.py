"""Arithmetic, comparisons, logic and casts."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import Array, lax

from jaxgraph.frontend.jax_import.graph_ops import graph_op
from jaxgraph.frontend.onnx_import.ops.registry import (
    Either,
    chosen,
    has_kinds,
    is_float,
    one_type,
    op,
    scalar,
    xp,
)
from jaxgraph.frontend.onnx_import.values import Value, dtype_of, numpy_type
from jaxgraph.graph import GraphError


def _as_in_numpy(**functions: str) -> None:
    """Each op is the function of this name. With more than two operands it is applied in turn."""

    def register(name: str, function: str) -> None:
        @op(name, folds=True)
        def apply(*operands: Either) -> Either:
            one_type(*operands)
            compute = getattr(xp(*operands), function)
            is_unary = getattr(np, function).nin == 1
            return compute(*operands) if is_unary else functools.reduce(compute, operands)

    for name, function in functions.items():
        register(name, function)


_as_in_numpy(Abs="abs", Neg="negative", Sign="sign", Ceil="ceil", Floor="floor", Round="rint")
_as_in_numpy(Sqrt="sqrt", Exp="exp", Expm1="expm1", Log="log", Log1p="log1p")
_as_in_numpy(Sin="sin", Cos="cos", Tan="tan", Asin="arcsin", Acos="arccos", Atan="arctan")
_as_in_numpy(Sinh="sinh", Cosh="cosh", Tanh="tanh")
_as_in_numpy(Asinh="arcsinh", Acosh="arccosh", Atanh="arctanh")
_as_in_numpy(Add="add", Sum="add", Sub="subtract", Mul="multiply", Max="maximum", Min="minimum")
_as_in_numpy(Equal="equal", Less="less", LessOrEqual="less_equal", IsNaN="isnan")
_as_in_numpy(Greater="greater", GreaterOrEqual="greater_equal")
_as_in_numpy(And="logical_and", Or="logical_or", Xor="logical_xor", Not="logical_not")
_as_in_numpy(BitwiseAnd="bitwise_and", BitwiseOr="bitwise_or", BitwiseXor="bitwise_xor")
_as_in_numpy(BitwiseNot="invert")


@op("Erf")
def erf(x: Array) -> Array:
    return lax.erf(x if is_float(x) else x.astype(np.float64)).astype(x.dtype)


@op("Reciprocal", folds=True)
def reciprocal(x: Either) -> Either:
    return graph_op("Reciprocal", x) if xp(x) is jnp and has_kinds(x) else scalar(1, x) / x


@op("Div", folds=True)
def divide(a: Either, b: Either) -> Either:
    """Integers are cut towards zero."""
    one_type(a, b)
    if is_float(a):
        return a / b
    return (a - np.fmod(a, b)) // b if xp(a, b) is np else lax.div(*jnp.broadcast_arrays(a, b))


@op("Mod", folds=True)
def modulo(a: Either, b: Either, *, fmod: int = 0) -> Either:
    one_type(a, b)
    if xp(a, b) is np:
        return np.fmod(a, b) if fmod else np.mod(a, b)
    if fmod:
        return lax.rem(*jnp.broadcast_arrays(a, b))
    y = jnp.mod(a, b)
    return jnp.where(y == 0, jnp.copysign(y, b), y) if is_float(a) else y


@op("Mean")
def mean(*operands: Array) -> Array:
    one_type(*operands)
    return functools.reduce(jnp.add, operands) / len(operands)


@op("Pow", folds=True)
def power(x: Either, exponent: Value) -> Either:
    if xp(x, exponent.array) is np and (is_float(x) or exponent.array.min(initial=0) >= 0):
        return np.power(x, exponent.array).astype(x.dtype)
    x, y = Value.of(x).traced, exponent.traced
    if exponent.number in (1, 2, 3) and y.ndim <= x.ndim:
        return lax.integer_pow(x, int(exponent.number))
    if is_float(x):
        wide = jnp.promote_types(x.dtype, y.dtype if is_float(y) else np.float32)
        return jnp.power(x.astype(wide), y.astype(wide)).astype(x.dtype)
    if is_float(y):
        return jnp.power(x.astype(np.float64), y.astype(np.float64)).astype(x.dtype)
    return _integer_power(x, y)


def _integer_power(x: Array, y: Array) -> Array:
    """`jnp.power` reads only the low six bits of an exponent, as its loop is unrolled."""
    x, y = jnp.broadcast_arrays(x, y)

    def step(_: Any, state: tuple[Array, ...]) -> tuple[Array, ...]:
        total, base, rest = state
        return jnp.where(rest & 1 == 1, total * base, total), base * base, rest >> 1

    with jax.disable_jit(False):  # or the loop would be unrolled
        total: Array = lax.fori_loop(0, 8 * y.dtype.itemsize, step, (jnp.ones_like(x), x, y))[0]
    return jnp.where((y < 0) & (abs(x) != 1), jnp.zeros_like(x), total)


@op("BitShift")
def bit_shift(a: Array, b: Array, *, direction: str) -> Array:
    one_type(a, b)
    shift = chosen("direction", direction, {"LEFT": jnp.left_shift, "RIGHT": jnp.right_shift})
    shifted: Array = shift(a, b)
    return shifted


@op("IsInf", folds=True)
def is_inf(x: Either, *, detect_negative: int = 1, detect_positive: int = 1) -> Either:
    x = x.astype(np.float32) if x.dtype.itemsize == 1 else x
    signs = [sign for sign, wanted in ((-1, detect_negative), (1, detect_positive)) if wanted]
    found = [x == scalar(sign * np.inf, x) for sign in signs]
    return functools.reduce(xp(x).logical_or, found) if found else np.zeros(x.shape, bool)


@op("Where", folds=True)
def where(condition: Either, a: Either, b: Either) -> Either:
    one_type(a, b)
    return xp(condition, a, b).where(condition, a, b)


@op("Clip", folds=True)
def clip(x: Either, min: Value | None = None, max: Value | None = None) -> Either:
    low, high = -np.inf if min is None else min.number, np.inf if max is None else max.number
    if xp(x) is jnp and has_kinds(x) and None not in (low, high) and low <= high:
        return graph_op("Clamp", x, min=low, max=high)
    for bound, function in ((min, "maximum"), (max, "minimum")):
        if bound is not None:
            limit = bound.array.astype(x.dtype).reshape(())
            x = getattr(xp(x, limit), function)(x, limit)
    return x


def converted(x: Either, dtype: np.dtype[Any], saturate: int = 1) -> Either:
    """Floats are cut towards zero and integers wrap. Only 8-bit floats saturate."""
    if x.dtype == dtype:
        return x
    if dtype_of(x).bits < 8 or (is_float(x) and x.dtype.itemsize == 1):
        x = x.astype(np.float32 if is_float(x) else np.int32)
    target = dtype_of(np.empty(0, dtype))
    if target.is_float and target.bits == 8:
        x, largest = x.astype(np.float32), np.float32(ml_dtypes.finfo(dtype).max)
        x = xp(x).minimum(xp(x).maximum(x, -largest), largest) if saturate else x
    elif target.bits == 4:
        if is_float(x):  # what is out of range is left open, and references differ
            raise GraphError(f"a float cannot be cast to {dtype}", hint="use QuantizeLinear")
        x = x.astype(np.int32)
    return x.astype(dtype)


@op("Cast", folds=True, invertible=True)
def cast(x: Either, *, to: int, saturate: int = 1, round_mode: str = "up") -> Either:
    """`round_mode` is for FLOAT8E8M0 alone."""
    return converted(x, numpy_type(to), saturate)


@op("CastLike", folds=True)
def cast_like(x: Either, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Either:
    return converted(x, like.dtype, saturate)


@op("BitCast")
def bit_cast(x: Array, *, to: int) -> Array:
    dtype = numpy_type(to)
    x = x.astype(np.uint8) if x.dtype == bool else x
    y = lax.bitcast_convert_type(x, np.uint8 if dtype == np.bool_ else dtype)
    return y.reshape(x.shape).astype(dtype)
