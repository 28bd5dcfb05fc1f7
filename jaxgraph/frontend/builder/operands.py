"""Python's numbers and NumPy's arrays, in the types that they take in a graph."""

from collections.abc import Collection, Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from jaxgraph.graph import DType, GraphError
from jaxgraph.graph.dtypes import BY_NUMPY


def as_numbers(value: Any) -> NDArray[Any]:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise GraphError(f"it is no array of numbers: {error}") from None
    if array.dtype not in BY_NUMPY or array.dtype.kind == "c":
        raise GraphError(
            f"expected a tensor, a real number or an array, not {type(value).__name__}"
        )
    return array


def own_type(array: NDArray[Any], floats: DType) -> DType:
    """NumPy's defaults of 64 bits stand for the builder's `floats`, and for s32 where that fits."""
    dtype = BY_NUMPY[array.dtype]
    if dtype.is_float:
        return dtype if not dtype.is_foreign else floats if floats.is_float else DType.f32
    if dtype.is_foreign or dtype is DType.s64:
        return DType.s32 if _holds(DType.s32, array) else DType.s64
    return dtype


def operand_type(
    array: NDArray[Any], others: Sequence[DType], allowed: Collection[DType], floats: DType
) -> DType:
    """That of the op's other operands, if it can take the values. Floats may be rounded."""
    own = own_type(array, floats)
    wanted = [*(t for t in others if t.is_float or not own.is_float), own, floats]
    return next((t for t in wanted if t in allowed and (t.is_float or _holds(t, array))), own)


def converted(array: NDArray[Any], dtype: DType) -> NDArray[Any]:
    """A copy that nobody can change."""
    if not dtype.is_float and not _holds(dtype, array):
        raise GraphError(f"{dtype} cannot hold these {array.dtype} values")
    with np.errstate(over="ignore"):
        copy = array.astype(dtype.numpy, order="C")
    copy.flags.writeable = False
    return copy


def _holds(dtype: DType, array: NDArray[Any]) -> bool:
    if array.dtype == dtype.numpy or not array.size:
        return True
    limits = ml_dtypes.iinfo(dtype.numpy) if dtype.is_integer else None
    low, high = (limits.min, limits.max) if limits else (0, 1)
    is_whole = not BY_NUMPY[array.dtype].is_float or bool((array == np.rint(array)).all())
    return is_whole and low <= array.min().item() and array.max().item() <= high
