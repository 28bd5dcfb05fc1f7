"""Conversions between element types, in plain elementwise primitives."""

from collections.abc import Callable
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxgraph.graph import DType, FpMath

MAX_FUSED_RANK = 6

_Function = TypeVar("_Function", bound=Callable[..., Array])


def _as_a_call(function: _Function) -> _Function:
    """Keep `function` whole in a jaxpr, where generated kernels find it by its name."""
    return cast(_Function, jax.jit(function))


def widen(x: Array) -> Array:
    """Floats as f32; integers and booleans as they are."""
    return as_f32(x) if jnp.issubdtype(x.dtype, jnp.floating) else x


def as_f32(x: Array) -> Array:
    return lax.convert_element_type(x, np.float32)


def narrow(x: Array, dtype: DType) -> Array:
    """`x` in an op's output type: rounded to nearest even, and saturated if that is an integer."""
    if dtype is DType.s64 or x.dtype == dtype.numpy:  # s64 may be in word pairs
        return x
    if dtype.is_integer:
        limits = ml_dtypes.iinfo(dtype.numpy)
        x = lax.min(lax.max(round_even(as_f32(x)), np.float32(limits.min)), np.float32(limits.max))
    elif dtype.is_float and dtype.bits == 8:
        x = round_to(round_to(as_f32(x), DType.f16), dtype)  # oneDNN rounds twice
    return lax.convert_element_type(x, dtype.numpy)


def round_even(x: Array) -> Array:
    return lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)


def round_to(x: Array, dtype: DType) -> Array:
    """The f32 `x` rounded to the values of a float type, in a way that XLA may not skip."""
    if dtype is DType.f32:
        return x
    limits = ml_dtypes.finfo(dtype.numpy)
    rounded: Array = lax.reduce_precision(x, exponent_bits=8, mantissa_bits=limits.nmant)
    if dtype is DType.bf16:
        return rounded
    # With fewer exponent bits, reduce_precision would flush the subnormals.
    step = float(limits.smallest_subnormal)
    subnormal = lax.abs(x) < float(limits.smallest_normal)
    rounded = select(subnormal, round_even(x * (1 / step)) * step, rounded)
    overflow = np.nan if dtype is DType.f8_e4m3 else np.inf
    rounded = select(rounded > float(limits.max), overflow, rounded)
    return select(rounded < -float(limits.max), -overflow, rounded)


def select(condition: Array, a: ArrayLike, b: ArrayLike) -> Array:
    """`jnp.where` without the nested call, which would hide it from a reader of the jaxpr."""
    dtype = next((v.dtype for v in (a, b) if isinstance(v, jax.Array)), np.dtype(np.float32))
    operands = [condition, jnp.asarray(a, dtype), jnp.asarray(b, dtype)]
    shape = jnp.broadcast_shapes(*(operand.shape for operand in operands))
    return lax.select(*(jnp.broadcast_to(operand, shape) for operand in operands))


def maximum(a: Array, b: Array) -> Array:
    """`lax.max` loses a NaN once XLA has fused it into a call of its CPU library."""
    return select((a > b) | lax.ne(a, a), a, b)


def minimum(a: Array, b: Array) -> Array:
    return select((a < b) | lax.ne(a, a), a, b)


@_as_a_call
def exact_quotient(a: Array | np.float32, b: Array | np.float32) -> Array:
    """a / b, rounded once.

    XLA would multiply by the reciprocal of a constant or broadcast divisor, and regroup chains of
    divisions. The selects hide both operands from it. Generated kernels read a plain division.
    """
    is_nan = lax.ne(a, a) | lax.ne(b, b)
    return select(is_nan, np.nan, a) / select(is_nan, 1.0, b)


@_as_a_call
def normal_distribution(x: Array) -> Array:
    """The cumulative one. Generated kernels fold both factors into their coefficients."""
    return 0.5 * lax.erfc(x * -(0.5**0.5))


@_as_a_call
def rounded_operand(x: Array) -> Array:
    """The finite `x`, for a sum or difference that must see the same value as its other uses.

    When x is a product, it would be recomputed there inside a fused multiply-add, unrounded. The
    minimum forces the rounding, and unlike a select keeps XLA's fast path. It may change an
    infinity or a NaN, which the statistic must carry instead.
    """
    return lax.min(x, np.finfo(np.float32).max)


def isolated(x: Array) -> Array:
    """`x`, but kept out of XLA's library fusions. A select ends those; a barrier does not."""
    if x.dtype not in (np.float32, ml_dtypes.bfloat16, np.float16):
        return x
    return select(lax.ne(x, x), np.nan, x)


def isolate_high_rank(x: Array) -> Array:
    """Up to jaxlib 0.11, the CPU library crashes the process on a product of rank 7 or more that
    is fused into a reduction, even through a reshape.
    """
    return isolated(x) if x.ndim > MAX_FUSED_RANK else x


def isolate_product(x: Array) -> Array:
    """For a matrix product on its way to a reduction.

    Before jaxlib 0.12, the CPU library gives wrong values for some shapes if it fuses the two.
    """
    return isolated(x) if jax.__version_info__ < (0, 12) else x


def product_precision(fpmath: FpMath, *operands: DType) -> lax.Precision:
    """XLA's default is f32 on a CPU and TF32 on a GPU.

    TF32 holds every bf16 and f16 value, and is at least as fine as any relaxed mode allows.
    """
    exact = fpmath.mode == "strict" and DType.f32 in operands
    return lax.Precision.HIGHEST if exact else lax.Precision.DEFAULT
