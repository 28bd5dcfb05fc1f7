"""The loop nest of a whole product: blocks of rows against panels, and each tile's epilogue."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from jaxgraph.graph import DType
from jaxgraph.kernels.cpu.expr.nodes import VALUE, Expr, Name
from jaxgraph.kernels.cpu.gemm.epilogue import Epilogue, finished_vectors
from jaxgraph.kernels.cpu.gemm.int8 import COLUMN_SUM, ROW_SUM
from jaxgraph.kernels.cpu.gemm.lhs import Lhs, Matrix
from jaxgraph.kernels.cpu.gemm.rhs import Accumulate, Packed, Position, Rhs
from jaxgraph.kernels.cpu.gemm.tile import Strip, Tile, row_sum, tile_loop, vector_of
from jaxgraph.kernels.cpu.kernel import KernelBuilder, Lanes
from jaxgraph.kernels.cpu.loops import extent, live, split_range
from jaxgraph.kernels.cpu.summation import run_length, two_sum
from jaxgraph.kernels.cpu.target.description import Target
from jaxgraph.kernels.cpu.vector.indices import ceil_div, round_up
from jaxgraph.kernels.cpu.vector.ir import Index, IrValue, Variable
from jaxgraph.kernels.cpu.vector.pointer import Pointer

_FINISHED_TOGETHER = 6  # vectors, which hide the latency of a quantiser's division


def split_count(target: Target, work: float, blocks: int, parts: int) -> int:
    """Among how many tasks to divide each block's `parts`, so that all threads end together."""
    most = target.threads * target.costs.product_tasks_per_thread
    tasks = min(most, int(work / target.costs.product_task) + 1)
    wanted = min(parts, ceil_div(tasks, blocks))

    def longest_share(splits: int) -> int:
        """Of the parts, for a thread that takes its own run of tasks and no others."""
        own_tasks = ceil_div(blocks * splits, target.threads)
        return own_tasks // splits * parts + ceil_div(own_tasks % splits * parts, splits)

    near = range(wanted, min(parts, wanted + target.threads - 1) + 1)
    return wanted if tasks == 1 else min(near, key=longest_share)


def multiply(k: KernelBuilder, lhs: Lhs, rhs: Rhs, epilogue: Epilogue) -> None:
    _Nest(k, lhs, rhs, epilogue).write()


class _Nest:
    """A task takes one block of rows, and some of the groups of panels."""

    def __init__(self, k: KernelBuilder, lhs: Lhs, rhs: Rhs, epilogue: Epilogue) -> None:
        self.k, self.lhs, self.rhs, self.epilogue = k, lhs, rhs, epilogue
        self.panels = panels = rhs.panels
        self.is_transposed = epilogue.is_transposed and len(panels.operands) == 1
        work = panels.cycles(k.target.costs, epilogue.result.shape[1])
        if panels.nbytes > k.target.budgets.resident:  # few rows wait for their weights
            work = max(work, panels.batch * panels.nbytes / k.target.costs.memory_bytes)
        groups = ceil_div(panels.count, rhs.group)
        if isinstance(lhs, Matrix) and isinstance(rhs, Packed) and panels.batch == 1:
            k.open_sizes()
        splits = k.size(split_count(k.target, work, panels.batch * lhs.blocks, groups))
        self.batch, block, split = k.tasks(panels.batch, k.size(lhs.blocks), splits, cycles=work)
        self.own_groups = partial(split_range, k, split, splits, groups)
        terms = epilogue.correction.placeholders() if epilogue.correction else []
        needs_rows = any(x.name == ROW_SUM for x in terms)
        stale = k.is_stale(self.batch * lhs.blocks + block) if needs_rows else None
        self.rows = lhs.pack(k, self.batch, block, stale)
        self.row_sums = None if stale is None else self._sum_rows(stale)

        # Sums wait in scratch between blocks of the depth, and to be transposed.
        self.panel_sums = round_up(lhs.mc, panels.tile.mr) * panels.nr
        size, sums_wait = rhs.group * self.panel_sums, self.is_transposed or rhs.blocks > 1
        self.sums = k.scratch(panels.microkernel.accumulator, size if sums_wait else 0)
        # A float sum joins its total after each run of blocks.
        self.run = max(1, run_length(rhs.blocks * rhs.block_terms) // rhs.block_terms)
        has_totals = rhs.blocks > self.run and not panels.microkernel.is_integer
        self.totals = k.scratch(DType.f32, size) if has_totals else None

    def write(self) -> None:
        k, rhs, panels = self.k, self.rhs, self.panels
        # Small weights are cheap to read again for each strip, and whole rows are cheaper to write.
        is_small = isinstance(rhs, Packed) and panels.nbytes <= k.target.budgets.small_rhs
        if is_small and rhs.blocks == 1 and not self.is_transposed:
            accumulate = rhs.prepare(k, self.batch, 0, 0)
            for strip, panel, tile in self._tiles(self.own_groups):
                at = Position(self.batch, panel, 0, strip.first // panels.tile.mr, 1)
                self._work_on(tile, strip, at, accumulate, 0)
            return
        for group in self.own_groups():
            first_panel = group * rhs.group
            for block in k.range(rhs.blocks):
                accumulate = rhs.prepare(k, self.batch, first_panel, block)
                for member in k.range(extent(k, first_panel, rhs.group, panels.count)):
                    self._write_panel(
                        first_panel + member, block, accumulate, member * self.panel_sums
                    )

    def _tiles(self, panels: Callable[[], Iterable[Index]]) -> Iterator[tuple[Strip, Index, Tile]]:
        return tile_loop(self.k, self.panels.microkernel, self.panels.tile, self.rows.count, panels)

    def _write_panel(
        self, panel: Index, block: Index, accumulate: Accumulate, offset: Index
    ) -> None:
        """Against all rows, for one block of the depth. Its sums wait at `offset`."""
        k, mr, nr = self.k, self.panels.tile.mr, self.panels.nr
        for strip, _, tile in self._tiles(lambda: [panel]):
            at = Position(self.batch, panel, block, strip.first // mr, ceil_div(self.lhs.mc, mr))
            self._work_on(tile, strip, at, accumulate, offset + strip.first * nr)
        if self.is_transposed:
            with k.when(block >= self.rhs.blocks - 1):
                rows = self.rows.first, self.rows.count
                columns = panel * nr, extent(k, panel * nr, nr, self.panels.columns)
                sums = (self.sums + offset).view(DType.f32)
                self.epilogue.from_scratch(k, sums, nr, self.batch, rows, columns)

    def _work_on(
        self, tile: Tile, strip: Strip, at: Position, accumulate: Accumulate, offset: Index
    ) -> None:
        k, panels, blocks, result = self.k, self.panels, self.rhs.blocks, self.epilogue.result
        rows, indices, sums = self.rows.of(strip), self.rows.indices(strip), self.sums + offset
        is_last = at.block >= blocks - 1
        if blocks > 1:
            with k.when(at.block > 0):
                tile.load(sums, panels.nr)
        if panels.steps <= k.target.costs.shallow_steps and not self.is_transposed:
            for index, column in itertools.product(indices, range(0, panels.operand_nr, k.lanes)):
                k.prefetch(result, [at.batch, index, at.panel * panels.operand_nr + column])
        accumulate(tile, rows, at)
        if self.totals:
            with k.when(k.lift((at.block + 1) % self.run).equals(0) | k.lift(is_last, "i1")):
                _end_run(tile, self.totals + offset, at.block < self.run, is_last)
        with k.when(is_last):
            if self.epilogue.correction:
                self._finish_integers(tile, strip, at, sums)
            elif self.is_transposed:
                tile.store(sums, panels.nr)
            else:
                finished_vectors(k, tile, result, panels, at.batch, at.panel, indices)
        if blocks > 1:
            with k.when(at.block < blocks - 1):
                tile.store(sums, panels.nr)

    def _finish_integers(self, tile: Tile, strip: Strip, at: Position, waiting: Pointer) -> None:
        """Take out the zero points, and finish the sums or leave them `waiting` as floats."""
        k, nr, mr, vectors = self.k, tile.nr, tile.shape.mr, range(tile.shape.vectors)
        if not tile.copy:
            for i, (number, sums) in enumerate(zip(strip.numbers, tile.sums, strict=True)):
                row = number, [total.value for total in sums], waiting + i * nr
                self._finish_rows([row], at)
            return
        # From memory, a loop has all registers for the constants of its few rows.
        counts = (n for n in range(2, mr + 1) if mr % n == 0)
        together = max((n for n in counts if n * len(vectors) <= _FINISHED_TOGETHER), default=1)
        for first in k.range(0, mr, together):
            rows = [
                (
                    k.min(strip.first + i, self.rows.count - 1),
                    [vector_of(tile.copy + i * nr, j) for j in vectors],
                    waiting + i * nr,
                )
                for i in (first + n for n in range(together))
            ]
            self._finish_rows(rows, at)

    def _finish_rows(
        self, rows: Sequence[tuple[Index, Sequence[IrValue], Pointer]], at: Position
    ) -> None:
        """Each has its number in the block, its sums, and their place if they must wait."""
        k, panels, correction = self.k, self.panels, self.epilogue.correction
        assert correction and isinstance(self.rhs, Packed)
        column_sums = self.rhs.panel(k, at.batch, at.panel) + panels.steps * panels.nr
        vectors, places = [], []
        for number, sums, waiting in rows:
            for j, total in enumerate(sums):
                given: dict[Expr | Name, IrValue] = {
                    VALUE: total,
                    COLUMN_SUM: vector_of(column_sums, j),
                }
                if self.row_sums:
                    given[ROW_SUM] = (self.row_sums + number).splat()
                column = at.panel * panels.nr + j * k.lanes
                lanes = Lanes(-1, live(k, column, panels.columns, panels.nr))
                vectors.append(([at.batch, self.rows.first + number, column], lanes, given))
                places.append((waiting + j * k.lanes).view(DType.f32))
        if not self.is_transposed:
            k.evaluate_together(self.epilogue.result.filled(correction), vectors)
            return
        for place, value in zip(places, k.evaluate_together(correction, vectors), strict=True):
            place.store(value)

    def _sum_rows(self, stale: IrValue) -> Pointer:
        """Once for the block, for weights that have a zero point."""
        k, runs, microkernel = self.k, self.lhs.runs, self.panels.microkernel
        sums = k.scratch(DType.s32, self.lhs.mc)
        with k.when(stale):
            for number in k.range(self.rows.count):
                total, row = Variable(microkernel.zero(k)), self.rows.row(number)
                for run in k.range(runs.count):
                    total.value += row_sum(microkernel, row + runs.offset(run), runs.steps)
                (sums + number).store_first(total.value)
        return sums


def _end_run(
    tile: Tile, totals: Pointer, is_first: IrValue | bool, is_last: IrValue | bool
) -> None:
    """Add the tile to its totals. It keeps the rounding error, or at the end takes the total."""
    k = tile.k
    for i, j, part in tile:
        place = totals + (i * tile.nr + j * k.lanes)
        total, lost = two_sum(k.select(k.lift(is_first, "i1"), 0.0, place.load()), part.value)
        place.store(total)
        part.value = k.select(k.lift(is_last, "i1"), total, lost)
