"""One index space for a tensor and all that is reduced, broadcast or reshaped from it."""

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from jaxgraph.graph import Shape

# The dimensions of a frame over which a tensor's elements run, in row-major order. A reshape keeps
# them, whatever axes it makes of them.
Dims = tuple[int, ...]


@dataclass(frozen=True)
class Frame:
    sizes: Shape  # none is 1
    row: Dims = ()  # those that the op reduces

    @staticmethod
    def of(shape: Shape, axes: Iterable[int] = (), reshaped: Iterable[Shape] = ()) -> "Frame":
        """For a reduction of `shape` over `axes`, split further to fit the `reshaped` forms."""
        ends = _ends(shape)
        for other in reshaped:
            both = sorted({*ends, *_ends(other)})
            if all(larger % smaller == 0 for smaller, larger in itertools.pairwise(both)):
                ends = both
        whole = Frame(tuple(larger // smaller for smaller, larger in itertools.pairwise(ends)))
        kept = whole.project(whole.dims, shape, without(shape, axes)) or ()
        return Frame(whole.sizes, tuple(dim for dim in whole.dims if dim not in kept))

    @property
    def dims(self) -> Dims:
        return tuple(range(len(self.sizes)))

    @property
    def kept(self) -> Dims:
        """Those of a row's statistics."""
        return self.others(self.row)

    def others(self, dims: Dims) -> Dims:
        return tuple(dim for dim in self.dims if dim not in dims)

    def shape(self, dims: Iterable[int]) -> Shape:
        return tuple(self.sizes[dim] for dim in dims)

    def size(self, dims: Iterable[int]) -> int:
        return math.prod(self.shape(dims))

    @functools.lru_cache(maxsize=4096)  # noqa: B019  (a frame is a few numbers)
    def project(self, dims: Dims, shape: Shape, smaller: Shape) -> Dims | None:
        """The dims of a tensor that broadcasts to `shape`, which has `dims`.

        None if it would repeat along only a part of a dimension.
        """
        smaller = (1,) * (len(shape) - len(smaller)) + smaller
        axes = [(size, size == own) for size, own in zip(shape, smaller, strict=True) if size != 1]
        waiting, found = list(dims), []
        for present, run in itertools.groupby(axes, key=lambda axis: axis[1]):
            left = math.prod(size for size, _ in run)
            while left > 1:
                dim = waiting.pop(0)
                left, remainder = divmod(left, self.sizes[dim])
                if remainder:
                    return None
                if present:
                    found.append(dim)
        return tuple(found)

    @functools.lru_cache(maxsize=4096)  # noqa: B019
    def broadcast(self, shape: Shape, operands: Sequence[tuple[Shape, Dims]]) -> Dims | None:
        """The dims of a result of `shape` to which these operands broadcast, if any fit."""
        for count in range(len(self.sizes), -1, -1):
            for dims in itertools.combinations(self.dims, count):
                if self.size(dims) == math.prod(shape) and all(
                    self.project(dims, shape, smaller) == own for smaller, own in operands
                ):
                    return dims
        return None


def without(shape: Shape, axes: Iterable[int]) -> Shape:
    """The shape of a reduction that keeps its rank."""
    reduced = {axis % len(shape) for axis in axes}
    return tuple(1 if axis in reduced else size for axis, size in enumerate(shape))


def _ends(shape: Shape) -> list[int]:
    return sorted(set(itertools.accumulate(shape, operator.mul, initial=1)))
