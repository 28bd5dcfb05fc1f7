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
from jaxgraph.kernels.cpu.expr import Expr, Table
from jaxgraph.kernels.cpu.folds import Fold
from jaxgraph.kernels.cpu.ir import Index, Value, Variable, ceil_div, round_up, unravel
from jaxgraph.kernels.cpu.kernel import TASK_ELEMENTS, Kernel, Lanes
from jaxgraph.kernels.cpu.memory import Pointer, picked
from jaxgraph.kernels.cpu.staging import extent
from jaxgraph.kernels.cpu.taps import Groups, Taps
from jaxgraph.kernels.declined import Declined

_UNROLLED_TAPS = 16
_CHANNEL_VECTORS = 4  # that go through the taps together
_MAX_SPAN = 16  # vectors that one tap may pick from
_MAX_TABLE = 1 << 16  # picks, which should stay in the cache
_LINE_CYCLES = 10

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
        return _is_planar(self.result.args[1] if source.shape[1:4] == (1, 1, 1) else source)

    @property
    def turns(self) -> bool:
        """Whether the result lies the other way round."""
        place = self.result.args[1]
        return place.shape[1:4] != (1, 1, 1) and _is_planar(place) != self.is_planar

    def changed(self, change: Callable[[Expr], Expr], *axes: Taps) -> "Stencil":
        sources = [change(x) for x in self.sources]
        return Stencil(sources, axes or self.axes, self.fold, change(self.result))


def _is_planar(pixels: Expr) -> bool:
    return pixels.stride(-1) != 1


def write_stencil(k: Kernel, stencil: Stencil) -> None:
    *_, channels = shape = stencil.result.shape
    # A few outputs to a plane would leave most lanes idle, which is slower than gathering channels.
    gathers = stencil.is_planar and 4 * math.prod(shape[1:4]) <= k.lanes <= 2 * channels
    if stencil.is_planar and not gathers:
        stencil = stencil.changed(
            lambda x: x.transpose(0, 4, 1, 2, 3).reshape(-1, *x.shape[1:4], 1)
        )
    across_channels = 2 * stencil.result.shape[-1] >= k.lanes
    if not across_channels:
        stencil = _as_lines(stencil, k.lanes)
    steps = {x.stride(-1, k.lanes * across_channels) for x in stencil.sources}
    if steps - {0, 1} and not gathers:
        raise Declined("neither its channels nor its lines are contiguous in memory")
    _Writer(k, stencil, across_channels).write()


def _as_lines(stencil: Stencil, lanes: int) -> Stencil:
    """Without an axis of channels. Short lines are joined into whole planes, if that is faster."""
    (deep, tall, wide), fold = stencil.axes, stencil.fold
    wide = wide.joined(Taps.identity(stencil.result.shape[-1], fold.neutral), fold.join)
    lines = stencil.changed(lambda x: x.reshape(*x.shape[:3], -1), deep, tall, wide)
    options = [lines]
    if wide.outputs < 4 * lanes and tall.inputs.size * wide.inputs.size <= _MAX_TABLE:
        axes = deep, Taps.identity(1, fold.neutral), tall.joined(wide, fold.join)
        planes = lines.changed(lambda x: x.reshape(*x.shape[:2], 1, -1), *axes)
        if all(
            view.stride(-1) in (0, 1)
            for x in (*planes.sources, planes.result)
            for view in x.views()
        ):
            options.append(planes)

    def cycles(option: Stencil) -> float:
        tall, groups = option.axes[1], Groups.of(option.axes[2], lanes)
        if groups.span > _MAX_SPAN * lanes or groups.picks.size > _MAX_TABLE:
            return math.inf
        line = groups.total * (1.5 + groups.span / lanes)
        return float(tall.live.sum() * line + tall.outputs * (_LINE_CYCLES + 3 * len(groups.bases)))

    best = min(options, key=cycles)
    if cycles(best) == math.inf:
        raise Declined("neighbouring outputs read inputs that lie too far apart")
    return best


@dataclass(frozen=True)
class _Tap:
    start: Index
    weight: Value
    picks: Value | None  # if the lanes differ


class _Axis:
    """An axis's tables, as the kernel reads them."""

    def __init__(self, k: Kernel, taps: Taps, width: int) -> None:
        self.k, self.width, self.groups = k, width, Groups.of(taps, width)
        self.most = self.groups.shifts.shape[1]

    def taps(self, group: Index, unrolled: bool) -> Iterator[_Tap]:
        k, groups = self.k, self.groups
        base, pattern = self._number(groups.bases, group), self._number(groups.patterns, group)
        count = self._number(groups.counts, pattern)
        for tap in range(groups.counts.max()) if unrolled else k.range(count):
            entry, is_sure = (
                pattern * self.most + tap,
                not unrolled or tap < int(groups.counts.min()),
            )
            with nullcontext() if is_sure else k.when(tap < count):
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
        return self.k.first((self._table(numbers) + at).splat()).cast("sext", "i64")


class _Writer:
    def __init__(self, k: Kernel, stencil: Stencil, across_channels: bool) -> None:
        self.k, self.stencil, self.across_channels = k, stencil, across_channels
        widths = 1, 1, 1 if across_channels else k.lanes
        self.axes = [_Axis(k, taps, n) for taps, n in zip(stencil.axes, widths, strict=True)]

    def write(self) -> None:
        k, result, wide = self.k, self.stencil.result, self.axes[-1]
        lines, length = math.prod(result.shape[:3]), result.shape[3]
        taps = math.prod(max(1, axis.groups.total / len(axis.groups.bases)) for axis in self.axes)
        work = math.prod(result.shape[3:]) * (taps + 2) / 3  # for a line, in elements copied
        part = round_up(ceil_div(length, math.ceil(work / TASK_ELEMENTS)), wide.width)
        height = min(lines, math.ceil(TASK_ELEMENTS / work))
        grid = ceil_div(lines, height), ceil_div(length, part)
        block, across = k.tasks(*grid, cycles=lines * (work / k.lanes * 5 + _LINE_CYCLES))
        k.stream_if_large([*self.stencil.sources, result])
        for line in k.range(block * height, k.min((block + 1) * height, lines)):
            prefix, size = unravel(line, result.shape[:3]), extent(k, across * part, part, length)
            if self.across_channels:
                for column in k.range(across * part, across * part + size):
                    self._write_pixel([*prefix, column])
            else:
                for column, count in k.vectors(size):
                    self._write_vectors([([*prefix, across * part + column], Lanes(-1, count))])

    def _write_pixel(self, pixel: Sequence[Index]) -> None:
        k, width = self.k, _CHANNEL_VECTORS * self.k.lanes
        for first, left in k.vectors(self.stencil.result.shape[-1], width):
            assert not isinstance(left, Value)
            vectors = k.unrolled_vectors(left or width)
            self._write_vectors([([*pixel, first + at], Lanes(-1, n)) for at, n in vectors])

    def _write_vectors(self, places: Sequence[Place]) -> None:
        """All of `places` have the same taps."""
        k, fold, (image, *position) = self.k, self.stencil.fold, places[0][0][:4]
        states = [[Variable(k.lift(x, k.floats)) for x in fold.initial] for _ in places]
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
                self.stencil.result, index, lanes, {0: fold.finish(*(x.value for x in state))}
            )

    def _taps(self, position: Sequence[Index], n: int) -> Iterator[tuple[_Tap, ...]]:
        """A loop nest over the taps of the axes from the nth on."""
        if n == len(self.axes):
            yield ()
            return
        axis, unrolled = self.axes[n], math.prod(x.most for x in self.axes[n:]) <= _UNROLLED_TAPS
        for tap in axis.taps(position[n] // axis.width, unrolled):
            yield from ((tap, *inner) for inner in self._taps(position, n + 1))

    def _span(self, source: Expr, start: Sequence[Index]) -> list[Value]:
        return [
            self.k.evaluate(source, [*start[:-1], start[-1] + at], Lanes(-1, count, aligned=False))
            for at, count in self.k.unrolled_vectors(self.axes[-1].groups.span)
        ]
