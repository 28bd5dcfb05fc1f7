"""Comparisons, logical ops, and arithmetic on indices."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxgraph.graph import DType, Op
from jaxgraph.reference.registry import Array, register


def low_bits(x: Array, dtype: DType) -> Any:
    """Of 64-bit integers: what a type of fewer bits keeps."""
    if dtype is DType.boolean:
        return x & 1
    if dtype is DType.s64:
        return x
    lowest = -(2 ** (dtype.bits - 1)) if dtype.startswith("s") else 0
    return (x - lowest) % 2**dtype.bits + lowest


def _on_integers(function: Callable[..., Array]) -> Callable[..., Array]:
    def wrapping(*operands: Array, op: Op) -> Any:
        return low_bits(function(*(x.astype(np.int64) for x in operands)), op.outputs[0].dtype)

    return wrapping


def _remainder(a: Array, b: Array) -> Array:
    return np.where(b == 0, a, np.fmod(a, b))


def _convert(x: Array, *, op: Op) -> Any:
    source, target = op.inputs[0].dtype, op.outputs[0].dtype
    if not target.is_integer:
        return x != 0 if target is DType.boolean else x
    if source.is_float:
        return np.trunc(x.astype(np.float64))
    return low_bits(x.astype(np.int64), target)


_FORMULAS: dict[str, Callable[..., Any]] = {
    "Equal": lambda a, b: a == b,
    "NotEqual": lambda a, b: a != b,
    "Less": lambda a, b: a < b,
    "LessEqual": lambda a, b: a <= b,
    "Greater": lambda a, b: a > b,
    "GreaterEqual": lambda a, b: a >= b,
    "IsFinite": lambda x: np.isfinite(x),
    "And": _on_integers(np.bitwise_and),
    "Or": _on_integers(np.bitwise_or),
    "Xor": _on_integers(np.bitwise_xor),
    "Not": _on_integers(np.invert),
    "WrappingAdd": _on_integers(np.add),
    "WrappingSubtract": _on_integers(np.subtract),
    "WrappingMultiply": _on_integers(np.multiply),
    "Quotient": _on_integers(lambda a, b: np.where(b == 0, -1, (a - _remainder(a, b)) // b)),
    "Remainder": _on_integers(_remainder),
    "Convert": _convert,
}
for _kind, _formula in _FORMULAS.items():
    register(_kind, exact=True, elementwise=True)(_formula)
