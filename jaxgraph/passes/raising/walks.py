"""Follow a regular set of elements back through slices, pads, joins and changes of shape."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxgraph.graph import Op, Shape, Tensor, dense_strides


class Irregular(Exception):
    """The elements do not come from one tensor in a regular way."""


@dataclass(frozen=True)
class Walk:
    """Some elements of a tensor: those that loops of these sizes and row-major strides visit."""

    tensor: Tensor
    start: int
    sizes: Shape
    strides: tuple[int, ...]

    def in_operand(self, operand: Tensor) -> "Walk":
        """What an elementwise op, whose result this walks, reads from an operand."""
        if operand.size == self.tensor.size:
            return replace(self, tensor=operand)
        own = self._coordinates()[:, self.tensor.rank - operand.rank :]
        return self._at(operand, own * np.greater(operand.shape, 1))

    def source(self, op: Op) -> "Walk | None":
        """Where `op`, whose result this walks, takes them from. None if they are a Pad's zeros."""
        if op.kind in ("StaticReshape", "Reorder", "TypeCast", "Broadcast"):
            return self.in_operand(op.inputs[0])
        if op.kind not in ("StaticTranspose", "Slice", "Concat", "Pad"):
            raise Irregular
        x, at, attrs = op.inputs[0], self._coordinates(), op.attrs
        if op.kind == "StaticTranspose":
            order = np.mod(attrs["order"] or range(x.rank)[::-1], x.rank)
            return self._at(x, at[:, np.argsort(order)])
        if op.kind == "Slice":
            steps = attrs["steps"] or [1] * len(attrs["axes"])
            for axis, *bounds in zip(
                attrs["axes"], attrs["starts"], attrs["ends"], steps, strict=True
            ):
                taken = range(x.shape[axis])[slice(*bounds)]
                at[:, axis] *= taken.step if len(taken) > 1 else 1
                at[0, axis] += taken.start
            return self._at(x, at)
        return self._in_part(op, at) if op.kind == "Concat" else self._in_padded(op, at)

    def _in_part(self, concat: Op, at: Any) -> "Walk":
        axis = concat.attrs["axis"]
        for part in concat.inputs:
            if at[0, axis] >= 0 and self._last(at)[axis] < part.shape[axis]:
                return self._at(part, at)
            at[0, axis] -= part.shape[axis]
        raise Irregular

    def _in_padded(self, pad: Op, at: Any) -> "Walk | None":
        if len(pad.inputs) > 1:
            raise Irregular
        x, period = pad.inputs[0], np.add(pad.attrs["pads_between"] or 0, 1)
        at[0] -= pad.attrs["pads_begin"]
        first, last, end = at[0], self._last(at), (np.array(x.shape) - 1) * period
        if (at[1:] % period).any():
            raise Irregular
        if ((last < 0) | (first > end) | (first % period != 0)).any():
            return None
        if ((first < 0) | (last > end)).any():
            raise Irregular
        return self._at(x, at // period)

    def _coordinates(self) -> Any:
        """A row for the start and one for each loop's step, with a column for each axis."""
        shape, flat = self.tensor.shape, (self.start, *self.strides)
        if not shape or min(flat) < 0 or max(flat) >= self.tensor.size:
            raise Irregular
        at = np.stack(np.unravel_index(flat, shape), axis=1)
        if (self._last(at) >= shape).any():  # a loop runs over the end of an axis
            raise Irregular
        return at

    def _last(self, at: Any) -> Any:
        return at[0] + (np.array(self.sizes) - 1) @ at[1:]

    def _at(self, tensor: Tensor, at: Any) -> "Walk":
        start, *strides = map(int, at @ np.array(dense_strides(tensor.shape), np.int64))
        return Walk(tensor, start, self.sizes, tuple(strides))


def covering_order(sizes: Sequence[int], strides: Sequence[int], count: int) -> list[int] | None:
    """The loops that move, outermost first, if from 0 they visit `count` elements once each."""
    order = sorted((n for n, stride in enumerate(strides) if stride), key=lambda n: -strides[n])
    shape = tuple(sizes[n] for n in order)
    is_dense = dense_strides(shape) == tuple(strides[n] for n in order)
    return order if is_dense and np.prod(shape) == count else None
