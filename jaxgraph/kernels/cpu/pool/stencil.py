"""Each output folds a few inputs, which tables name axis by axis: pooling and interpolation.

Vectors run along the channels where those are many and innermost. Else they run along a line of
pixels, and each lane picks its input from the few vectors that hold those of all lanes.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from jaxgraph.graph import DType
from jaxgraph.kernels.candidate import Declined
from jaxgraph.kernels.cpu.expr.nodes import VALUE, Expr, Table
from jaxgraph.kernels.cpu.kernel import KernelBuilder, Lanes
from jaxgraph.kernels.cpu.loops import extent
from jaxgraph.kernels.cpu.pool.folds import Fold
from jaxgraph.kernels.cpu.pool.taps import Groups, Taps
from jaxgraph.kernels.cpu.scope import CpuScope
from jaxgraph.kernels.cpu.target.description import Target
from jaxgraph.kernels.cpu.vector.indices import ceil_div, round_up, unravel
from jaxgraph.kernels.cpu.vector.ir import Index, IrValue, Variable
from jaxgraph.kernels.cpu.vector.pointer import Pointer
from jaxgraph.kernels.cpu.vector.shuffles import picked

_UNROLLED_WINDOW = 16
_CHANNEL_VECTORS = 4  # that go through the taps together
_MAX_SPAN = 16  # vectors that one tap may pick from
_MAX_TABLE = 1 << 16  # picks, which should stay in the cache

Place = tuple[list[Index], Lanes]


@dataclass(frozen=True)
class Stencil:
    sources: Sequence[Expr]  # [images, depth, height, width, channels]
    axes: Sequence[Taps]  # for the three in the middle
    fold: Fold
    result: Expr  # the same axes, from the fold's value

    @property
    def is_planar(self) -> bool:
        """Whether each channel is an image of its own in memory. One pixel lies either way."""
        source = self.sources[0]
        return _is_planar(self.result.place if source.shape[1:4] == (1, 1, 1) else source)

    @property
    def transposes(self) -> bool:
        """Whether the result lies the other way round."""
        place = self.result.place
        return place.shape[1:4] != (1, 1, 1) and _is_planar(place) != self.is_planar

    def changed(self, change: Callable[[Expr], Expr], *axes: Taps) -> "Stencil":
        sources = [change(x) for x in self.sources]
        return Stencil(sources, axes or self.axes, self.fold, change(self.result))


def _is_planar(pixels: Expr) -> bool:
    return pixels.stride(-1) != 1


@dataclass(frozen=True)
class StencilLayout:
    """A stencil whose last axis is the one that vectors run along: its channels, or its lines."""

    stencil: Stencil
    target: Target

    @staticmethod
    def best(stencil: Stencil, target: Target) -> "StencilLayout":
        layout = min(_layouts(stencil, target), key=lambda layout: layout.cycles)
        if layout.cycles == math.inf:
            raise Declined("neighbouring outputs read inputs that lie too far apart")
        return layout

    def written(self, scope: CpuScope) -> KernelBuilder:
        k = scope.kernel(self.stencil.result.destination)
        _StencilWriter(k, self).write()
        return k

    @property
    def lanes(self) -> int:
        return self.target.lanes

    @property
    def across_channels(self) -> bool:
        return len(self.stencil.result.shape) == 5

    @functools.cached_property
    def groups(self) -> list[Groups]:
        widths = 1, 1, 1 if self.across_channels else self.lanes
        return list(map(Groups.of, self.stencil.axes, widths))

    @functools.cached_property
    def cycles(self) -> float:
        (images, *shape), wide, lanes = self.stencil.result.shape, self.groups[-1], self.lanes
        steps = {x.stride(-1, lanes * self.across_channels) for x in self.stencil.sources}
        gathers, costs = not steps <= {0, 1}, self.target.costs
        if self.across_channels:
            vectors, tap = ceil_div(shape[-1], lanes), costs.gather_lane * lanes if gathers else 1
        elif gathers or wide.span > _MAX_SPAN * lanes or wide.picks.size > _MAX_TABLE:
            return math.inf
        else:
            vectors, tap = 1, costs.permute + wide.span / lanes
        taps, outputs = (
            math.prod(x.total for x in self.groups),
            math.prod(len(x.bases) for x in self.groups),
        )
        scatters = self.stencil.result.place.stride(-1, lanes) != 1
        stores = outputs * (costs.scatter_lane * lanes if scatters else costs.stencil_store)
        return images * (
            vectors * (taps * tap + stores) + math.prod(shape[:2]) * costs.stencil_line
        )


def _layouts(stencil: Stencil, target: Target) -> Iterator[StencilLayout]:
    lanes = target.lanes
    yield StencilLayout(stencil, target)
    if stencil.is_planar:
        stencil = stencil.changed(
            lambda x: x.transpose(0, 4, 1, 2, 3).reshape(-1, *x.shape[1:4], 1)
        )
    (deep, tall, wide), fold, channels = stencil.axes, stencil.fold, stencil.result.shape[-1]
    if 2 * channels >= lanes:
        return
    wide = wide.joined(Taps.identity(channels, fold.neutral), fold.join)
    lines = stencil.changed(lambda x: x.reshape(*x.shape[:3], -1), deep, tall, wide)
    yield StencilLayout(lines, target)
    # Short lines leave fewer lanes idle when they are joined into whole planes.
    if wide.outputs < 4 * lanes and tall.inputs.size * wide.inputs.size <= _MAX_TABLE:
        axes = deep, Taps.identity(1, fold.neutral), tall.joined(wide, fold.join)
        planes = lines.changed(lambda x: x.reshape(*x.shape[:2], 1, -1), *axes)
        if all(view.stride(-1) in (0, 1) for view in planes.result.views()):
            yield StencilLayout(planes, target)


@dataclass(frozen=True)
class _Tap:
    start: Index
    weight: IrValue
    picks: IrValue | None  # if the lanes differ


class _Axis:
    """An axis's tables, as the kernel reads them."""

    def __init__(self, k: KernelBuilder, groups: Groups) -> None:
        self.k, self.groups = k, groups
        _, self.most, self.width = groups.picks.shape

    def taps(self, group: Index, unrolled: bool) -> Iterator[_Tap]:
        k, groups = self.k, self.groups
        base, pattern = self._number(groups.bases, group), self._number(groups.patterns, group)
        count = self._number(groups.counts, pattern)
        fewest = int(groups.counts.min())
        for tap in range(groups.counts.max()) if unrolled else k.range(count):
            entry = pattern * self.most + tap
            with k.when(tap < count) if unrolled and tap >= fewest else nullcontext():
                start, at = base + self._number(groups.shifts, entry), entry * self.width
                weights = self._table(groups.weights, DType.f32) + at
                if self.width == 1:
                    yield _Tap(start, weights.splat(), None)
                else:
                    yield _Tap(start, weights.load(), (self._table(groups.picks) + at).load())

    def _table(self, numbers: NDArray[Any], dtype: DType = DType.s32) -> Pointer:
        return self.k.buffer(Table(dtype, numbers.astype(dtype.numpy).tobytes()))

    def _number(self, numbers: NDArray[Any], at: Index) -> Index:
        if isinstance(at, int) or numbers.min() == numbers.max():
            return int(numbers.flat[at if isinstance(at, int) else 0])
        return (self._table(numbers) + at).load_scalar()


class _StencilWriter:
    def __init__(self, k: KernelBuilder, layout: StencilLayout) -> None:
        self.k, self.layout, self.stencil = k, layout, layout.stencil
        self.axes = [_Axis(k, groups) for groups in layout.groups]

    def write(self) -> None:
        k, result, wide = self.k, self.stencil.result, self.axes[-1]
        lines, length = math.prod(result.shape[:3]), result.shape[3]
        tasks = self.layout.cycles / k.target.costs.stencil_task
        part = round_up(ceil_div(length, math.ceil(tasks / lines)), wide.width)
        height = min(lines, math.ceil(lines / tasks))
        grid = ceil_div(lines, height), ceil_div(length, part)
        block, across = k.tasks(*grid, cycles=self.layout.cycles)
        k.stream_if_large([*self.stencil.sources, result])
        for line in k.range(block * height, k.min((block + 1) * height, lines)):
            prefix, size = unravel(line, result.shape[:3]), extent(k, across * part, part, length)
            if self.layout.across_channels:
                for column in k.range(across * part, across * part + size):
                    self._write_pixel([*prefix, column])
            else:
                for column, count in k.vectors(size):
                    self._write_vectors([([*prefix, across * part + column], Lanes(-1, count))])

    def _write_pixel(self, pixel: Sequence[Index]) -> None:
        k, width = self.k, _CHANNEL_VECTORS * self.k.lanes
        for first, left in k.vectors(self.stencil.result.shape[-1], width):
            vectors = k.unrolled_vectors(left or width)
            self._write_vectors([([*pixel, first + at], Lanes(-1, n)) for at, n in vectors])

    def _write_vectors(self, places: Sequence[Place]) -> None:
        """All of `places` have the same taps."""
        k, (image, *position) = self.k, places[0][0][:4]
        fold = self.stencil.fold.for_taps(math.prod(axis.most for axis in self.axes))
        vector = f"<{k.lanes} x {fold.element}>"
        states = [[Variable(k.lift(x, vector)) for x in fold.initial] for _ in places]
        for taps in self._taps(position, 0):
            weight = functools.reduce(fold.join, (tap.weight for tap in taps))
            start, picks = [image, *(tap.start for tap in taps)], taps[-1].picks
            for (index, lanes), state in zip(places, states, strict=True):
                values = [
                    k.evaluate(x, [*start, index[-1]], lanes)
                    if picks is None
                    else picked(self._span(x, start), picks)
                    for x in self.stencil.sources
                ]
                before = [variable.value for variable in state]
                after = fold.step(before, *values, weight)
                for variable, old, new in zip(state, before, after, strict=True):
                    variable.value = new if picks is None else k.select(picks >= 0, new, old)
        for (index, lanes), state in zip(places, states, strict=True):
            k.evaluate(
                self.stencil.result, index, lanes, {VALUE: fold.finish(*(x.value for x in state))}
            )

    def _taps(self, position: Sequence[Index], n: int) -> Iterator[tuple[_Tap, ...]]:
        """A loop nest over the taps of the axes from the nth on."""
        if n == len(self.axes):
            yield ()
            return
        axis, unrolled = self.axes[n], math.prod(x.most for x in self.axes[n:]) <= _UNROLLED_WINDOW
        for tap in axis.taps(position[n] // axis.width, unrolled):
            yield from ((tap, *inner) for inner in self._taps(position, n + 1))

    def _span(self, source: Expr, start: Sequence[Index]) -> list[IrValue]:
        return [
            self.k.evaluate(source, [*start[:-1], start[-1] + at], Lanes(-1, count, aligned=False))
            for at, count in self.k.unrolled_vectors(self.axes[-1].groups.span)
        ]
