"""Where each element of a broadcast, transposed or reshaped array lies in its buffer."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import cast

from jaxgraph.graph import Order, Shape
from jaxgraph.kernels.candidate import Declined
from jaxgraph.kernels.cpu.vector.indices import unravel
from jaxgraph.kernels.cpu.vector.ir import Index

_NEAR = 4  # vectors, which are faster to load whole than to gather from

Run = tuple[int, int]  # a size and its stride
Axis = tuple[Run, ...]  # outermost first; a reshape can join runs that memory keeps apart


@dataclass(frozen=True)
class View:
    axes: tuple[Axis, ...]
    start: int = 0
    overhangs: bool = False  # whether it may reach outside its buffer, for values that go unused

    @staticmethod
    def dense(shape: Shape, order: Order | None = None) -> View:
        strides, stride = {}, 1
        for axis in reversed(order or range(len(shape))):
            strides[axis], stride = stride, stride * shape[axis]
        return View(tuple(_joined([(size, strides[n])]) for n, size in enumerate(shape)))

    @property
    def runs(self) -> list[Run]:
        return [run for axis in self.axes for run in axis]

    @property
    def elements(self) -> int:
        """How many distinct elements it reads."""
        return math.prod(size for size, stride in self.runs if stride)

    def varies(self, axis: int) -> bool:
        return any(stride for _, stride in self.axes[axis])

    def stride(self, axis: int, lanes: int = 0) -> int | None:
        """The step between neighbours, if it is even all along or within each aligned vector."""
        *outer, (size, stride) = self.axes[axis] or [(1, 0)]
        return stride if not outer or (lanes and size % lanes == 0) else None

    def near_offsets(self, axis: int, lanes: int, aligned: bool) -> list[int] | None:
        """Each lane's offset from the first, if they are small and alike in all vectors."""
        edges = itertools.accumulate((size for size, _ in self.axes[axis][:0:-1]), operator.mul)
        if not all(aligned and max(edge, lanes) % min(edge, lanes) == 0 for edge in edges):
            return None
        offsets = [cast(int, offset_along(self.axes[axis], lane)) for lane in range(lanes)]
        is_ordered = offsets == sorted(offsets) or self.inner_stride(axis) < 0
        return offsets if is_ordered and max(offsets) - min(offsets) < _NEAR * lanes else None

    def inner_stride(self, axis: int) -> int:
        """The step between neighbours within the innermost run."""
        return self.axes[axis][-1][1] if self.axes[axis] else 0

    def offset(self, index: Sequence[Index]) -> Index:
        return self.start + sum(map(offset_along, self.axes, index))

    def transposed(self, order: Sequence[int]) -> View:
        return self._with(self.axes[axis] for axis in order)

    def broadcast(self, shape: Shape, kept: Sequence[int]) -> View:
        """Axis n becomes axis kept[n]. Other axes, and those of size 1, repeat."""
        axes = dict(zip(kept, self.axes, strict=True))
        repeated = (axes.get(n) or _joined([(size, 0)]) for n, size in enumerate(shape))
        return self._with(repeated)

    def reshaped(self, shape: Shape) -> View:
        runs, axes = list(_joined(self.runs)), []
        for size in reversed(shape):
            axis: list[Run] = []
            while size > 1:
                length, stride = runs.pop()
                taken = min(size, length)
                if max(size, length) % taken:
                    raise Declined("a reshape splits an axis unevenly across its memory layout")
                if taken < length:
                    runs.append((length // taken, stride * taken))
                axis.insert(0, (taken, stride))
                size //= taken
            axes.append(tuple(axis))
        return self._with(reversed(axes))

    def sliced(self, axis: int, start: int, size: int, step: int) -> View:
        if (stride := self.stride(axis)) is None:
            raise Declined("a slice crosses a reshaped axis")
        axes = (*self.axes[:axis], _joined([(size, stride * step)]), *self.axes[axis + 1 :])
        return View(axes, self.start + start * stride, self.overhangs)

    def continued(self, axis: int, start: int, size: int) -> View:
        """A slice that may begin before the axis, and end after it."""
        view = self.sliced(axis, start, size, 1)
        return replace(view, overhangs=True) if self.varies(axis) else view

    def _with(self, axes: Iterable[Axis]) -> View:
        return View(tuple(axes), self.start, self.overhangs)


def offset_along(axis: Axis, index: Index) -> Index:
    coordinates = unravel(index, [size for size, _ in axis])
    return sum(at * stride for at, (_, stride) in zip(coordinates, axis, strict=True) if stride)


def _joined(runs: Iterable[Run]) -> Axis:
    joined: list[Run] = []
    for size, stride in runs:
        if joined and joined[-1][1] == size * stride:
            joined[-1] = (joined[-1][0] * size, stride)
        elif size > 1:
            joined.append((size, stride))
    return tuple(joined)
