"""Typed attributes, and the checks that many ops make of them."""

from __future__ import annotations

import numbers
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, cast, get_args, get_origin

import jax
import numpy as np

from jaxgraph.graph import Attr, GraphError, Op, Shape, Tensor

Ints = tuple[int, ...]
Floats = tuple[float, ...]
DataFormat = Literal["NXC", "NCX"]

_DESCRIPTIONS: dict[Any, str] = {
    bool: "0 or 1",
    int: "a 64-bit integer",
    float: "a number",
    str: "a string",
    Ints: "a list of integers",
    Floats: "a list of numbers",
    object: "anything",  # code, which no file holds
}


@dataclass(frozen=True)
class Attribute:
    """`type` is bool, int, float, str, `Ints`, `Floats` or a `Literal` of strings."""

    type: Any
    default: Attr | None = None
    required: bool = False

    def __post_init__(self) -> None:
        if not self.choices and self.type not in _DESCRIPTIONS:
            raise TypeError(f"{self.type} is no attribute type. {self.__doc__}")

    @cached_property
    def choices(self) -> tuple[str, ...]:
        return get_args(self.type) if get_origin(self.type) is Literal else ()

    def convert(self, name: str, value: Any) -> Attr:
        """`value` in its canonical form: lists as tuples, floats rounded to f32."""
        try:
            if self.choices:
                return self.choices[self.choices.index(value)]
            if self.type is object:
                return cast(Attr, value)
            if self.type not in (Ints, Floats):
                return _scalar(self.type, value)
            if not isinstance(value, list | tuple | range | np.ndarray):
                raise TypeError
            if self.type == Floats and all(type(item) is float for item in value):
                with np.errstate(over="ignore"):  # at once, since scales come in thousands
                    return tuple(np.array(value, np.float32).tolist())
            if self.type == Ints and all(type(n) is int and abs(n) < 2**63 for n in value):
                return tuple(value)
            kind = int if self.type == Ints else float
            items: list[Any] = [_scalar(kind, item) for item in value]
            return tuple(items)
        except (TypeError, ValueError, OverflowError):
            wanted = " or ".join(self.choices) or _DESCRIPTIONS[self.type]
            raise GraphError(f"{name} must be {wanted}, not {reprlib.repr(value)}") from None


def _scalar(kind: type, value: Any) -> Attr:
    if kind is bool and value in (0, 1):
        return bool(value)
    if kind is int and isinstance(value, (int, numbers.Integral)) and abs(int(value)) < 2**63:
        return int(value)
    if kind is float and isinstance(value, numbers.Real):
        with np.errstate(over="ignore"):
            return float(np.float32(float(value)))
    if kind is str and isinstance(value, str):
        return value
    raise TypeError


def resolve_axis(axis: int, rank: int, name: str = "axis") -> int:
    if not -rank <= axis < rank:
        raise GraphError(f"{name} {axis} is out of range for rank {rank}")
    return axis % rank


def channel_axis(rank: int, data_format: str) -> int:
    if rank < 2:
        raise GraphError(f"the input needs a batch and a channel axis, but has rank {rank}")
    return 1 if data_format == "NCX" else rank - 1


def channels(tensor: Tensor, node: Op) -> int:
    """How many an image of `node` has."""
    return tensor.shape[channel_axis(tensor.rank, node.attrs["data_format"])]


def spatial_axes(rank: int, data_format: str) -> range:
    if not 3 <= rank <= 5:
        raise GraphError(f"expected rank 3 to 5 (batch, channels, 1 to 3 spatial axes), not {rank}")
    return range(2, rank) if data_format == "NCX" else range(1, rank - 1)


def expect_shape(name: str, actual: Sequence[int], expected: Sequence[int], hint: str = "") -> None:
    if tuple(actual) != tuple(expected):
        raise GraphError(f"{name} has shape {list(actual)}, expected {list(expected)}", hint=hint)


def expect_broadcast(name: str, actual: Shape, target: Shape) -> None:
    """Refuse an operand that does not broadcast to `target`, or that would enlarge it."""
    pairs = zip(reversed(actual), reversed(target), strict=False)
    if len(actual) > len(target) or any(size not in (1, wanted) for size, wanted in pairs):
        raise GraphError(f"{name} of shape {list(actual)} does not broadcast to {list(target)}")


def along_axis(name: str, vector: jax.Array, shape: Shape, axis: int) -> jax.Array:
    """A vector with one entry per index of `axis`, shaped to broadcast against `shape`."""
    expect_shape(name, vector.shape, [shape[axis]])
    return jax.lax.expand_dims(vector, [other for other in range(len(shape)) if other != axis])
