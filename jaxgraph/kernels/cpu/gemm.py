"""The loop nest of every product: blocks of rows against panels, with an epilogue on each tile."""

import itertools
import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from jaxgraph.graph import DType
from jaxgraph.kernels.cpu.expr import Expr
from jaxgraph.kernels.cpu.ir import Count, Index, Value, ceil_div, round_up
from jaxgraph.kernels.cpu.isa import Isa
from jaxgraph.kernels.cpu.kernel import Kernel, Lanes
from jaxgraph.kernels.cpu.memory import LINE, Pointer
from jaxgraph.kernels.cpu.panels import Panels
from jaxgraph.kernels.cpu.staging import Words, extent, live, sweep
from jaxgraph.kernels.cpu.summation import run_length, two_sum
from jaxgraph.kernels.cpu.tile import Dot, Tile, row_sum
from jaxgraph.kernels.cpu.weights import Packed, Position, Runs, Weights

Span = tuple[Index, Index]  # a start and a length
COLUMN_SUM, ROW_SUM = "column sum", "row sum"  # holes of an int8 correction; sums are 0, 1, ...
_TASKS_PER_THREAD = 32
_SHALLOW = 128  # steps, after so few of which waiting for the epilogue's operands would show
_TASK_CYCLES = 20_000  # a shorter task spends too much on its start


class Rows(Protocol):
    """A left operand, cut into blocks of consecutive rows."""

    runs: Runs
    blocks: int
    block_rows: int  # at most

    def stage(self, k: Kernel, batch: Index, block: Index) -> tuple[Index, Index]:
        """Make a block ready for `row`, and give its first row and how many it has."""

    def row(self, number: Index) -> Pointer:
        """The words of a row, counted from the start of the block."""


class Matrix:
    """[batch, rows, depth], read where it lies if it is made of words, and else staged."""

    def __init__(self, expr: Expr, panels: Panels, block_rows: int) -> None:
        self._expr, self._dot = expr, panels.dot
        _, rows, depth = expr.shape
        self.runs = Runs(panels.steps)
        self._lies_as_words = (
            expr.op == "load"
            and expr.exact_type == self._dot.value
            and expr.stride(-1) == 1
            and depth % self._dot.pack == 0
        )
        self._is_staged, self._stride = not self._lies_as_words, odd_lines(panels.steps)
        self.block_rows = min(rows, block_rows)
        self.blocks = ceil_div(rows, self.block_rows)

    def stage(
        self, k: Kernel, batch: Index, block: Index, keep: bool = True
    ) -> tuple[Index, Index]:
        self._k, self._batch, self._first = k, batch, block * self.block_rows
        count = extent(k, self._first, self.block_rows, self._expr.shape[1])
        if self._is_staged:
            self._staged = k.scratch(self._dot.word, self.block_rows * self._stride)
            with k.when(k.is_stale(batch * self.blocks + block) if keep else True):
                self._fill(k, count)
        return self._first, count

    def row(self, number: Index) -> Pointer:
        return (
            self._staged + number * self._stride if self._is_staged else self._where_it_lies(number)
        )

    def _fill(self, k: Kernel, count: Index) -> None:
        words = Words(k, self._expr, self._dot, [self._batch])
        words.to_rows(self._staged, self._stride, self._first, count)

    def _where_it_lies(self, number: Index) -> Pointer:
        assert self._expr.view
        offset = self._expr.view.offset([self._batch, self._first + number, 0])
        return (self._k.buffer(self._expr.payload) + offset).view(self._dot.word)


def odd_lines(words: int) -> int:
    """A row stride of an odd number of cache lines, so that rows fall in different sets."""
    return (ceil_div(words * 4, LINE) | 1) * LINE // 4


def tile_rows(k: Kernel, start: Index, count: Index, height: int) -> list[Index]:
    """The rows of the tile at `start`. Past the end, it repeats the last row."""
    whole = isinstance(count, int) and count % height == 0
    return [start + i if whole else k.min(start + i, count - 1) for i in range(height)]


def rows_per_block(isa: Isa, panels: Panels, rows: int, row_bytes: float) -> int:
    """Each block of rows reads all of the weights again, so large weights call for large blocks."""
    cached = panels.nbytes <= isa.l2 // 2
    if cached:
        row_cycles = cycles(isa, panels, panels.tile.rows) / panels.batch / panels.tile.rows
        share = rows * panels.batch / (isa.threads * _TASKS_PER_THREAD)
        size = min(max(share, _TASK_CYCLES / row_cycles), isa.l2 / 8 / row_bytes, 96)
        size = max(size, 2 * panels.tile.rows)
    else:
        size = min(max(isa.l2 * 0.4 / row_bytes, 128), 200)
    return round_up(ceil_div(rows, math.ceil(rows / size)), panels.tile.rows)


def cycles(isa: Isa, panels: Panels, rows: int) -> float:
    tiles = panels.batch * ceil_div(rows, panels.tile.rows) * panels.count
    return tiles * (panels.steps + 8) * panels.tile.cycles(isa)


@dataclass(frozen=True)
class Epilogue:
    """`result` stores [batch, rows, columns]. `correction` first makes a float of an int8 sum."""

    result: Expr
    correction: Expr | None = None

    @property
    def turned(self) -> bool:
        """Whether the output lies along its rows."""
        place = self.result.args[1].view
        assert place
        lies_along_rows = place.inner_stride(-2) == 1 and place.inner_stride(-1) != 1
        return lies_along_rows and self._image is not None

    @property
    def _image(self) -> int | None:
        """A number of rows over which every operand advances evenly."""
        sizes = [size for view in self.result.views() for size, _ in view.axes[-2][-1:]] or [1]
        return min(sizes) if all(size % min(sizes) == 0 for size in sizes) else None

    def from_scratch(
        self, k: Kernel, sums: Pointer, stride: int, batch: Index, rows: Span, columns: Span
    ) -> None:
        """Finish a block of [row][column] sums."""
        if self.turned:
            self._turn_from_scratch(k, sums, stride, batch, rows, columns)
            return
        for i in k.range(rows[1]):
            for j, count in k.vectors(columns[1]):
                value = (sums + (i * stride + j)).load()
                index = [batch, rows[0] + i, columns[0] + j]
                k.evaluate(self.result, index, Lanes(-1, count), {0: value})

    def _turn_from_scratch(
        self, k: Kernel, sums: Pointer, stride: int, batch: Index, rows: Span, columns: Span
    ) -> None:
        (first, count), image = rows, self._image
        assert image
        result = self.result.reshape(self.result.shape[0], -1, image, self.result.shape[2])

        def finish_image(number: Index) -> None:
            start = k.max(first, number * image)
            skipped = start - first

            def read(j: Index, i: Index, _: Count) -> Value:
                return (sums + ((skipped + i) * stride + j)).load()

            def write(j: Index, i: Index, live_rows: Count, value: Value) -> None:
                index = [batch, number, start - number * image + i, columns[0] + j]
                k.evaluate(result, index, Lanes(-2, live_rows, aligned=False), {0: value})

            stop = k.min(first + count, (number + 1) * image)
            sweep(k, columns[1], stop - start, read, write, turn=True)

        for number in k.range(first // image, (first + count - 1) // image + 1):
            finish_image(number)


def share_count(isa: Isa, work: float, blocks: int, parts: int) -> int:
    """Among how many tasks to divide each block's `parts`, so that all threads end together."""
    tasks = min(isa.threads * _TASKS_PER_THREAD, int(work / _TASK_CYCLES) + 1)
    return min(parts, ceil_div(tasks, blocks))


def my_share(k: Kernel, share: Index, shares: int, parts: int) -> Iterable[Index]:
    if shares == parts:
        return [share]
    return k.range(share * parts // shares, (share + 1) * parts // shares)


def multiply(k: Kernel, left: Rows, weights: Weights, epilogue: Epilogue) -> None:
    panels, height = weights.panels, weights.panels.tile.rows
    work = cycles(k.isa, panels, epilogue.result.shape[1])
    turned = epilogue.turned and len(panels.operands) == 1
    groups = ceil_div(panels.count, weights.group)
    shares = share_count(k.isa, work, panels.batch * left.blocks, groups)
    batch, block, share = k.tasks(panels.batch, left.blocks, shares, cycles=work)
    first, count = left.stage(k, batch, block)
    panel_sums = round_up(left.block_rows, height) * panels.width
    partial = k.scratch(panels.dot.sum, weights.group * panel_sums * (turned or weights.blocks > 1))
    # A float sum joins its total after each run of blocks.
    run = max(1, run_length(weights.blocks * weights.block_terms) // weights.block_terms)
    has_totals = weights.blocks > run and panels.dot is not Dot.INT8
    totals = k.scratch(DType.f32, weights.group * panel_sums) if has_totals else None

    def work_on_tile(at: Position, start: Index, sums: Pointer) -> None:
        numbers, is_last = tile_rows(k, start, count, height), at.block >= weights.blocks - 1
        rows, indices = [left.row(n) for n in numbers], [first + n for n in numbers]
        tile, own_sums = Tile(k, panels.dot, panels.tile), sums + start * panels.width
        if weights.blocks > 1:
            with k.when(at.block > 0):
                tile.load(own_sums, panels.width)
        if panels.steps <= _SHALLOW and not turned:
            for index, column in itertools.product(indices, range(0, panels.share, k.lanes)):
                k.prefetch(epilogue.result, [batch, index, at.panel * panels.share + column])
        weights.accumulate(k, tile, rows, at)
        if totals:
            with k.when(k.lift((at.block + 1) % run).equals(0) | k.lift(is_last, "i1")):
                _end_run(tile, totals + own_sums.offset, at.block < run, is_last)
        with k.when(is_last):
            done = tile
            if epilogue.correction:
                assert isinstance(weights, Packed)
                done = _corrected(
                    k, tile, epilogue.correction, weights, left.runs, rows, at, indices
                )
            if turned:
                done.store(own_sums.view(DType.f32), panels.width)
            else:
                finished_vectors(k, done, epilogue.result, panels, batch, at.panel, indices)
        if weights.blocks > 1:
            with k.when(at.block < weights.blocks - 1):
                tile.store(own_sums, panels.width)

    # Small weights are cheap to read again for each tile, and whole rows are cheaper to write.
    is_small = isinstance(weights, Packed) and panels.nbytes <= 3 * k.isa.l1 // 2
    if is_small and weights.blocks == 1 and not turned:
        weights.prepare(k, batch, 0, 0)
        for start in k.range(0, count, height):
            for panel in my_share(k, share, shares, groups):
                work_on_tile(Position(batch, panel, 0, 0, 1), start, partial)
        return
    tiles = ceil_div(left.block_rows, height)
    for group in my_share(k, share, shares, groups):
        first_panel = group * weights.group
        for depth in k.range(weights.blocks):
            weights.prepare(k, batch, first_panel, depth)
            for member in k.range(extent(k, first_panel, weights.group, panels.count)):
                panel, sums = first_panel + member, partial + member * panel_sums
                for start in k.range(0, count, height):
                    work_on_tile(Position(batch, panel, depth, start // height, tiles), start, sums)
                if turned:
                    with k.when(depth >= weights.blocks - 1):
                        column = panel * panels.width
                        columns = column, extent(k, column, panels.width, panels.columns)
                        done = sums.view(DType.f32)
                        epilogue.from_scratch(k, done, panels.width, batch, (first, count), columns)


def _end_run(tile: Tile, totals: Pointer, is_first: Value | bool, is_last: Value | bool) -> None:
    """Add the tile to its totals. It keeps the rounding error, or at the end takes the total."""
    k = tile.k
    for i, j, part in tile:
        place = totals + (i * tile.shape.vectors + j) * k.lanes
        total, lost = two_sum(k.select(k.lift(is_first, "i1"), 0.0, place.load()), part.value)
        place.store(total)
        part.value = k.select(k.lift(is_last, "i1"), total, lost)


def finished_vectors(
    k: Kernel,
    tile: Tile,
    result: Expr,
    panels: Panels,
    batch: Index,
    panel: Index,
    rows: Sequence[Index],
) -> list[tuple[int, Index, Value]]:
    """Run `result` on a tile's sums. Gives each vector with its row in the tile, and its column."""
    vectors, finished = panels.share // k.lanes, []
    for i, j in itertools.product(range(len(rows)), range(vectors)):
        column = panel * panels.share + j * k.lanes
        given: dict[Hashable, Value] = {n: x.value for n, x in enumerate(tile.sums[i][j::vectors])}
        lanes = Lanes(-1, live(k, column, panels.columns, panels.share))
        finished.append((i, column, k.evaluate(result, [batch, rows[i], column], lanes, given)))
    return finished


def _corrected(
    k: Kernel,
    tile: Tile,
    correction: Expr,
    weights: Packed,
    runs: Runs,
    rows: Sequence[Pointer],
    at: Position,
    indices: Sequence[Index],
) -> Tile:
    """Int8 sums as floats, with the zero points taken out."""
    floats = Tile(k, Dot.F32, tile.shape)
    panels, holes = weights.panels, {x.payload for x in correction.holes()}
    column_sums = weights.panel(k, at.batch, at.panel) + panels.steps * panels.width
    row_sums = [row_sum(Dot.INT8, row, runs.steps) for row in rows] if ROW_SUM in holes else None
    for i, j, total in tile:
        column = at.panel * panels.share + j * k.lanes
        given: dict[Hashable, Value] = {
            0: total.value,
            COLUMN_SUM: (column_sums + j * k.lanes).load(),
        }
        if row_sums:
            given[ROW_SUM] = row_sums[i]
        lanes = Lanes(-1, live(k, column, panels.columns, panels.share))
        index = [at.batch, indices[i], column]
        floats.sums[i][j].value = k.evaluate(correction, index, lanes, given)
    return floats
