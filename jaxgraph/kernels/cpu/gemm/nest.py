"""The loop nest of every product: blocks of rows against panels, with an epilogue on each tile."""

import itertools
import math
from collections.abc import Hashable, Sequence

from jaxgraph.graph import DType
from jaxgraph.kernels.cpu.expr.nodes import Expr
from jaxgraph.kernels.cpu.gemm.epilogue import Epilogue, finished_vectors
from jaxgraph.kernels.cpu.gemm.int8 import COLUMN_SUM, ROW_SUM
from jaxgraph.kernels.cpu.gemm.lhs import Rows
from jaxgraph.kernels.cpu.gemm.panels import Panels
from jaxgraph.kernels.cpu.gemm.rhs import Packed, Position, Runs, Weights
from jaxgraph.kernels.cpu.gemm.tile import Dot, Tile, row_sum
from jaxgraph.kernels.cpu.kernel import KernelBuilder, Lanes
from jaxgraph.kernels.cpu.loops import extent, live, my_share
from jaxgraph.kernels.cpu.summation import run_length, two_sum
from jaxgraph.kernels.cpu.target.host import Target
from jaxgraph.kernels.cpu.vector.ir import Index, IrValue, ceil_div, round_up
from jaxgraph.kernels.cpu.vector.pointer import Pointer

_TASKS_PER_THREAD = 32
_SHALLOW = 128  # steps, after so few of which waiting for the epilogue's operands would show
_TASK_CYCLES = 20_000  # a shorter task spends too much on its start


def tile_rows(k: KernelBuilder, start: Index, count: Index, height: int) -> list[Index]:
    """The rows of the tile at `start`. Past the end, it repeats the last row."""
    whole = isinstance(count, int) and count % height == 0
    return [start + i if whole else k.min(start + i, count - 1) for i in range(height)]


def rows_per_block(target: Target, panels: Panels, rows: int, row_bytes: float) -> int:
    """Each block of rows reads all of the weights again, so large weights call for large blocks."""
    cached = panels.nbytes <= target.l2 // 2
    if cached:
        row_cycles = cycles(target, panels, panels.tile.rows) / panels.batch / panels.tile.rows
        share = rows * panels.batch / (target.threads * _TASKS_PER_THREAD)
        size = min(max(share, _TASK_CYCLES / row_cycles), target.l2 / 8 / row_bytes, 96)
        size = max(size, 2 * panels.tile.rows)
    else:
        size = min(max(target.l2 * 0.4 / row_bytes, 128), 200)
    return round_up(ceil_div(rows, math.ceil(rows / size)), panels.tile.rows)


def cycles(target: Target, panels: Panels, rows: int) -> float:
    tiles = panels.batch * ceil_div(rows, panels.tile.rows) * panels.count
    return tiles * (panels.steps + 8) * panels.tile.cycles(target)


def share_count(target: Target, work: float, blocks: int, parts: int) -> int:
    """Among how many tasks to divide each block's `parts`, so that all threads end together."""
    tasks = min(target.threads * _TASKS_PER_THREAD, int(work / _TASK_CYCLES) + 1)
    return min(parts, ceil_div(tasks, blocks))


def multiply(k: KernelBuilder, left: Rows, weights: Weights, epilogue: Epilogue) -> None:
    panels, height = weights.panels, weights.panels.tile.rows
    work = cycles(k.target, panels, epilogue.result.shape[1])
    turned = epilogue.turned and len(panels.operands) == 1
    groups = ceil_div(panels.count, weights.group)
    shares = share_count(k.target, work, panels.batch * left.blocks, groups)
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
    is_small = isinstance(weights, Packed) and panels.nbytes <= 3 * k.target.l1 // 2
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


def _end_run(
    tile: Tile, totals: Pointer, is_first: IrValue | bool, is_last: IrValue | bool
) -> None:
    """Add the tile to its totals. It keeps the rounding error, or at the end takes the total."""
    k = tile.k
    for i, j, part in tile:
        place = totals + (i * tile.shape.vectors + j) * k.lanes
        total, lost = two_sum(k.select(k.lift(is_first, "i1"), 0.0, place.load()), part.value)
        place.store(total)
        part.value = k.select(k.lift(is_last, "i1"), total, lost)


def _corrected(
    k: KernelBuilder,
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
    panels, placeholders = weights.panels, {x.payload for x in correction.placeholders()}
    column_sums = weights.panel(k, at.batch, at.panel) + panels.steps * panels.width
    row_sums = (
        [row_sum(Dot.INT8, row, runs.steps) for row in rows] if ROW_SUM in placeholders else None
    )
    for i, j, total in tile:
        column = at.panel * panels.share + j * k.lanes
        given: dict[Hashable, IrValue] = {
            0: total.value,
            COLUMN_SUM: (column_sums + j * k.lanes).load(),
        }
        if row_sums:
            given[ROW_SUM] = row_sums[i]
        lanes = Lanes(-1, live(k, column, panels.columns, panels.share))
        index = [at.batch, indices[i], column]
        floats.sums[i][j].value = k.evaluate(correction, index, lanes, given)
    return floats
