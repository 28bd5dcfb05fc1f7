"""What NumPy's `x[...]` asks for: a slice, a reshape, and a gather."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxgraph.graph import GraphError, Shape

_END = 2**63 - 1  # beyond any axis, so that an open slice stays open at other shapes


@dataclass(frozen=True)
class Subscript:
    slices: dict[int, tuple[int, int, int]]  # by axis: start, end and step
    shape: Shape  # after those, without the axes of integers and with those of None
    arrays: dict[int, Any]  # by the axis of that shape
    arrays_go_first: bool  # as they do in NumPy if a slice stands between them

    @staticmethod
    def of(shape: Shape, key: Any) -> "Subscript":
        entries = [_entry(each) for each in (key if isinstance(key, tuple) else [key])]
        picking = [n for n, each in enumerate(entries) if _is_array(each) or type(each) is int]
        slices, sizes, arrays, axis = {}, list[int](), {}, 0
        for entry in _spelt_out(entries, len(shape)):
            if entry is None:
                sizes.append(1)
                continue
            if isinstance(entry, slice):
                start, end, step = _bounds(entry)
                if (start, end, step) != (0, _END, 1):
                    slices[axis] = start, end, step
                sizes.append(len(range(shape[axis])[start:end:step]))
            else:
                _require_in_range(entry, axis, shape[axis])
                if isinstance(entry, int):
                    slices[axis] = entry, entry + 1 or _END, 1
                else:
                    arrays[len(sizes)] = entry
                    sizes.append(shape[axis])
            axis += 1
        are_apart = bool(picking) and picking[-1] - picking[0] >= len(picking)
        return Subscript(slices, tuple(sizes), arrays, are_apart)


def _is_array(entry: Any) -> bool:
    return hasattr(entry, "shape")


def _entry(entry: Any) -> Any:
    """An int, a slice, None, Ellipsis, or integers in an array or a builder's tensor."""
    if entry is None or entry is Ellipsis or isinstance(entry, slice):
        return entry
    is_tensor = hasattr(entry, "tensor")
    array = entry if is_tensor else np.asarray(entry)
    dtype = entry.dtype.numpy if is_tensor else array.dtype
    if dtype.kind == "b":
        raise GraphError(
            "a boolean index would make the result's shape depend on the data",
            hint='keep the shape with b.op("Select", mask, x, 0)',
        )
    if dtype.kind not in "iu":
        raise GraphError(f"an index must be made of integers, not of {dtype}")
    return array if is_tensor or array.ndim else int(array)


def _spelt_out(entries: Sequence[Any], rank: int) -> list[Any]:
    """With a slice for each axis that they leave out."""
    gaps = [n for n, entry in enumerate(entries) if entry is Ellipsis]
    used = sum(entry is not None for entry in entries) - len(gaps)
    if len(gaps) > 1:
        raise GraphError("an index may hold only one ellipsis")
    if used > rank:
        raise GraphError(f"{used} indices are too many for rank {rank}")
    gap = gaps[0] if gaps else len(entries)
    return [*entries[:gap], *[slice(None)] * (rank - used), *entries[gap + 1 :]]


def _bounds(entry: slice) -> tuple[int, int, int]:
    def whole(bound: Any, default: int) -> int:
        try:
            return default if bound is None else min(max(operator.index(bound), -_END), _END)
        except TypeError:
            raise GraphError(
                f"a slice's bounds must be integers, not {type(bound).__name__}",
                hint="DynamicSlice takes its start from a tensor",
            ) from None

    if not (step := whole(entry.step, 1)):
        raise GraphError("a slice's step must not be 0")
    start, end = (0, _END) if step > 0 else (-1, -_END)
    return whole(entry.start, start), whole(entry.stop, end), step


def _require_in_range(entry: Any, axis: int, size: int) -> None:
    """A tensor's values are not known yet. They are clipped."""
    if isinstance(entry, int | np.ndarray):
        for index in np.ravel(entry)[np.ravel((entry < -size) | (entry >= size))][:1]:
            raise GraphError(f"index {index} is out of range for axis {axis}, of size {size}")
