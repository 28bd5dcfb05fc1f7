"""The tile loop of every product: MR rows by NR columns of sums, which a micro-kernel fills."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from operator import itemgetter

from jaxgraph.graph import DType
from jaxgraph.kernels.cpu.target.microkernel import MicroKernel, TileShape
from jaxgraph.kernels.cpu.vector import math as fn
from jaxgraph.kernels.cpu.vector.indices import ceil_div, round_up
from jaxgraph.kernels.cpu.vector.ir import Index, IrFunction, IrValue, Variable
from jaxgraph.kernels.cpu.vector.pointer import LINE, Pointer

_STEADY_LOSS = 1.04
_UNROLLED_VECTORS = 12  # a loop over fewer would spend too much on its start


def cover_cycles(
    microkernel: MicroKernel,
    lanes: int,
    shape: TileShape,
    rows: int,
    columns: int,
    operands: int = 1,
) -> float:
    """One step over a block. Several right operands divide the vectors among them."""
    nr = shape.vectors // operands * lanes
    return ceil_div(rows, shape.mr) * ceil_div(columns, nr) * microkernel.cycles(shape)


def choose_tile(
    microkernel: MicroKernel, lanes: int, rows: int, columns: int, operands: int = 1
) -> TileShape:
    shapes = (shape for shape in microkernel.shapes if shape.vectors % operands == 0)
    return min(shapes, key=lambda x: cover_cycles(microkernel, lanes, x, rows, columns, operands))


def steady_tile(
    microkernel: MicroKernel, lanes: int, rows: int, columns: int, operands: int = 1
) -> TileShape:
    """The same one for nearly any number of rows, so that all share code and packed weights."""
    shapes = [shape for shape in microkernel.shapes if shape.vectors % operands == 0]
    many = math.lcm(*(shape.mr for shape in shapes))  # which leaves no strip ragged

    def cycles(shape: TileShape, count: int) -> float:
        return cover_cycles(microkernel, lanes, shape, count, columns, operands)

    best = choose_tile(microkernel, lanes, rows, columns, operands)
    usual = min(shapes, key=lambda shape: (cycles(shape, many), shape.mr))
    return usual if cycles(usual, rows) <= _STEADY_LOSS * cycles(best, rows) else best


@dataclass(frozen=True)
class Prefetch:
    """Memory to draw towards L2 while a tile works: `rate` bytes with each step."""

    start: Pointer
    rate: int
    also: "Prefetch | None" = None
    open_rate: "Index | None" = None  # the same, as a size of the run

    @staticmethod
    def shared(
        block: Pointer,
        steps: int,
        step_bytes: int,
        tile: Index,
        tiles: int,
        size: Callable[[int], Index] = int,
    ) -> "Prefetch":
        """One tile's part of the next block, which all tiles of this block draw in between them."""
        rate = round_up(ceil_div(step_bytes, tiles), 4)
        open_rate = size(rate)
        return Prefetch(block.view(DType.u8) + tile * (steps * open_rate), rate, None, open_rate)

    def after(self, steps: Index) -> "Prefetch":
        start = self.start + steps * (self.rate if self.open_rate is None else self.open_rate)
        return replace(self, start=start, also=self.also and self.also.after(steps))

    def draw(self, steps: int) -> None:
        for line in range(0, self.rate * steps, LINE):
            (self.start + line).prefetch()
        if self.also:
            self.also.draw(steps)


class Tile:
    """Sums in registers, which start at zero."""

    def __init__(self, k: IrFunction, microkernel: MicroKernel, shape: TileShape) -> None:
        self.k, self.microkernel, self.shape, self.nr = (
            k,
            microkernel,
            shape,
            shape.vectors * k.lanes,
        )
        self.sums = [
            [Variable(microkernel.zero(k)) for _ in range(shape.vectors)] for _ in range(shape.mr)
        ]
        self.copy: Pointer | None = None  # of the sums, if they were added up in memory

    def __iter__(self) -> Iterator[tuple[int, int, Variable]]:
        return ((i, j, total) for i, row in enumerate(self.sums) for j, total in enumerate(row))

    def step(self, rows: Sequence[Pointer], at: Index, right: Callable[[int], IrValue]) -> None:
        """Add the products of word `at` of each row, and each of the vectors that `right` gives."""
        lefts, rights = cache(lambda i: (rows[i] + at).splat()), cache(right)
        # The shorter side stays in registers while the longer one passes through.
        outer_axis = 1 if self.shape.mr < self.shape.vectors else 0
        for i, j, total in sorted(self, key=itemgetter(outer_axis)):
            total.value = self.microkernel.multiply_add(total.value, lefts(i), rights(j))

    def accumulate(
        self,
        steps: Index,
        rows: Sequence[Pointer],
        panel: Pointer,
        ahead: Prefetch | None = None,
        stride: int = 1,
        even: bool = False,
    ) -> None:
        """Add the products of `rows`, with words `stride` apart, and a [step][column] panel."""
        unroll = 1 + even  # which promises that `steps` is
        if isinstance(steps, int) and steps:
            unroll = steps if steps * self.shape.vectors <= _UNROLLED_VECTORS else 2 - steps % 2
        for first in self.k.range(0, steps, unroll):
            if ahead:
                ahead.after(first).draw(unroll)
            for step in (first + n for n in range(unroll)):
                self.step(rows, step * stride, partial(vector_of, panel + step * self.nr))

    def accumulate_pairs(
        self, steps: Index, rows: Sequence[Pointer], panel: Pointer, ahead: Prefetch | None = None
    ) -> None:
        """The same, but two of each three steps go into one product, with their corrections."""
        add_pair, whole = self.microkernel.add_pair, steps - steps % 3
        assert add_pair
        for first in self.k.range(0, whole, 3):
            if ahead:
                ahead.after(first).draw(3)
            rights = [partial(vector_of, panel + (first + n) * self.nr) for n in range(3)]
            columns = [(rights[0](j), rights[1](j)) for j in range(self.shape.vectors)]
            for row, sums in zip(rows, self.sums, strict=True):
                left_pair = (row + first).splat(), (row + first + 1).splat()
                for right_pair, total in zip(columns, sums, strict=True):
                    total.value = add_pair(total.value, *left_pair, *right_pair)
            self.step(rows, first + 2, rights[2])
        self.accumulate(steps % 3, [row + whole for row in rows], panel + whole * self.nr)

    def clear(self) -> None:
        for _, _, total in self:
            total.value = self.microkernel.zero(self.k)

    def load(self, block: Pointer, stride: int) -> None:
        for i, j, total in self:
            total.value = (block + (i * stride + j * self.k.lanes)).load()

    def store(self, block: Pointer, stride: int) -> None:
        for i, j, total in self:
            (block + (i * stride + j * self.k.lanes)).store(total.value)


@dataclass(frozen=True)
class Strip:
    """MR rows of a block, which meet one panel after another."""

    k: IrFunction
    first: Index
    numbers: Sequence[Index]  # of its rows. Past the block's end, the last row repeats

    def tiles(
        self, microkernel: MicroKernel, shape: TileShape, panels: Iterable[Index]
    ) -> Iterator[tuple[Index, Tile]]:
        for panel in panels:
            yield panel, Tile(self.k, microkernel, shape)


def strips(k: IrFunction, rows: Index, mr: int, padded: bool = False) -> Iterator[Strip]:
    """Down a block. If its memory is `padded` to whole strips, the last one may run over."""
    fits = padded or (isinstance(rows, int) and rows % mr == 0)
    for first in k.range(0, rows, mr):
        numbers = [first + i if fits else k.min(first + i, rows - 1) for i in range(mr)]
        yield Strip(k, first, numbers)


def tile_loop(
    k: IrFunction,
    microkernel: MicroKernel,
    shape: TileShape,
    rows: Index,
    panels: Callable[[], Iterable[Index]] = lambda: [0],
    padded: bool = False,
) -> Iterator[tuple[Strip, Index, Tile]]:
    """An empty tile for each strip of a block and each of its `panels`."""
    for strip in strips(k, rows, shape.mr, padded):
        for panel, tile in strip.tiles(microkernel, shape, panels()):
            yield strip, panel, tile


def vector_of(line: Pointer, number: int) -> IrValue:
    return (line + number * line.base.k.lanes).load()


def row_sum(microkernel: MicroKernel, row: Pointer, steps: int) -> IrValue:
    """The sum of a row's elements, in every lane."""
    k = row.base.k
    total, ones = Variable(microkernel.zero(k)), microkernel.words_of(k, 1)
    for step, count in k.vectors(steps):
        total.value = microkernel.multiply_add(total.value, (row + step).load(count), ones)
    return fn.across(total.value, IrValue.__add__)
