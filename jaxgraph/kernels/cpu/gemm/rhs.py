"""The ways in which a product gets its right operand to the micro-kernel."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from jaxgraph.graph import Op
from jaxgraph.kernels.cpu.expr.view import offset_along
from jaxgraph.kernels.cpu.gemm.in_place import add_across, add_along
from jaxgraph.kernels.cpu.gemm.panels import Panels
from jaxgraph.kernels.cpu.gemm.tile import Dot, Prefetch, Tile, tile_shapes
from jaxgraph.kernels.cpu.kernel import KernelBuilder
from jaxgraph.kernels.cpu.loops import extent
from jaxgraph.kernels.cpu.scope import Scope
from jaxgraph.kernels.cpu.summation import run_length
from jaxgraph.kernels.cpu.target.host import Target
from jaxgraph.kernels.cpu.vector.ir import Index, ceil_div, round_up
from jaxgraph.kernels.cpu.vector.pointer import Pointer
from jaxgraph.kernels.step import Step

_STEPS = 24  # a block is a multiple of each loop's unrolling
_STREAMS = 8  # that the hardware prefetches well


@dataclass(frozen=True)
class Runs:
    """Where a row's words lie: `count` runs of `steps`, on a grid with these sizes and strides."""

    steps: int
    grid: Sequence[tuple[int, int]] = ()

    @property
    def count(self) -> int:
        return math.prod(size for size, _ in self.grid)

    def offset(self, run: Index) -> Index:
        return offset_along(tuple(self.grid), run)


@dataclass(frozen=True)
class Position:
    """One tile's turn: which panel, which block of the depth, and which of how many row tiles."""

    batch: Index
    panel: Index
    block: Index
    tile: Index
    tiles: int


class Weights(Protocol):
    panels: Panels
    steps: Sequence[Step]  # what must run first
    blocks: int  # into which the depth is cut
    block_terms: int  # that a block adds to a sum, one after another
    group: int  # panels that go through the depth together

    def prepare(self, k: KernelBuilder, batch: Index, panel: Index, block: Index) -> None:
        """Get one block ready, for the group that starts at `panel`."""

    def accumulate(
        self, k: KernelBuilder, tile: Tile, rows: Sequence[Pointer], at: Position
    ) -> None: ...


def depth_block(target: Target, panels: Panels, runs: Runs) -> tuple[int, int]:
    """Its runs and the steps of each: some whole runs, or else a part of the only one."""
    panel_bytes = panels.steps * panels.width * panels.dtype.bits // 8
    blocks = ceil_div(panel_bytes, target.l2 * 2 // 5)
    if panels.dot is not Dot.INT8:
        blocks = max(blocks, ceil_div(panels.steps, run_length(panels.steps)))
    if runs.count > 1:
        return ceil_div(runs.count, blocks), runs.steps
    return 1, round_up(ceil_div(runs.steps, blocks), _STEPS)


class Packed:
    """Packed ahead, and read as one stream."""

    group = 1

    def __init__(self, scope: Scope, anchor: Op, panels: Panels, runs: Runs) -> None:
        self.panels, self._runs = panels, runs
        step, self._tensor = panels.pack(scope, anchor)
        self.steps: Sequence[Step] = [step]
        self._step_bytes = panels.width * panels.dtype.bits // 8
        self._block_runs, self._block_steps = depth_block(scope.target, panels, runs)
        self.block_terms = self._block_runs * self._block_steps
        parts = ceil_div(runs.steps, self._block_steps)
        self.blocks = ceil_div(runs.count, self._block_runs) * parts

    def prepare(self, k: KernelBuilder, batch: Index, panel: Index, block: Index) -> None:
        pass

    def panel(self, k: KernelBuilder, batch: Index, panel: Index) -> Pointer:
        return k.buffer(self._tensor) + (batch * self.panels.count + panel) * self.panels.size

    def accumulate(
        self, k: KernelBuilder, tile: Tile, rows: Sequence[Pointer], at: Position
    ) -> None:
        runs, width = self._runs, self.panels.width
        first_run = at.block * self._block_runs if runs.count > 1 else 0
        first_step = 0 if runs.count > 1 else at.block * self._block_steps
        steps = extent(k, first_step, self._block_steps, runs.steps)
        block_steps = self._block_runs * min(self._block_steps, runs.steps)
        block = self.panel(k, at.batch, at.panel) + (first_run * runs.steps + first_step) * width
        following = block + block_steps * width
        shared = Prefetch.shared(following, block_steps, self._step_bytes, at.tile, at.tiles)
        streams = self._tensor.nbytes > k.target.l2 // 2 and at.tiles > 1
        for run in k.range(extent(k, first_run, self._block_runs, runs.count)):
            start = runs.offset(first_run + run) + first_step
            ahead = shared.after(run * runs.steps) if streams else None
            words = [row + start for row in rows]
            tile.accumulate(steps, words, block + run * (runs.steps * width), ahead)


class PackedInPassing:
    """For operands that change with each call: a block at a time, packed into scratch."""

    steps: Sequence[Step] = ()

    def __init__(self, target: Target, panels: Panels, rows: int) -> None:
        self.panels, budget = panels, target.l2 // 4 // (4 * panels.width)
        # A block follows the operand's own long runs, the more so the less work it is used for.
        wanted = budget if panels.lies_along_depth else min(max(2 * rows, 32), 256)
        wanted = min(wanted, run_length(panels.steps))
        self._steps = round_up(ceil_div(panels.steps, ceil_div(panels.steps, wanted)), target.lanes)
        self._stride, self.block_terms = self._steps * panels.width, self._steps
        self.blocks = ceil_div(panels.steps, self._steps)
        self.group = max(1, min(budget // self._steps, panels.count // (2 * target.threads)))

    def prepare(self, k: KernelBuilder, batch: Index, panel: Index, block: Index) -> None:
        self._scratch = k.scratch(self.panels.dot.word, self.group * self._stride)
        self._first_panel, self._first_step = panel, block * self._steps
        self._extent = extent(k, self._first_step, self._steps, self.panels.steps)
        steps = self._first_step, self._extent
        self.panels.fill(k, self._scratch, self._stride, [batch, 0], (panel, self.group), steps)

    def accumulate(
        self, k: KernelBuilder, tile: Tile, rows: Sequence[Pointer], at: Position
    ) -> None:
        panel = self._scratch + (at.panel - self._first_panel) * self._stride
        tile.accumulate(self._extent, [row + self._first_step for row in rows], panel)


class InPlace:
    """For one tile of rows. An operand that lies along its columns goes a few rows at a time."""

    steps: Sequence[Step] = ()

    def __init__(self, target: Target, panels: Panels) -> None:
        self.panels, self.group = panels, 1
        if panels.lies_along_depth:  # each lane has a sum of its own
            self.block_terms = run_length(panels.steps)
            self._steps = self.block_terms * target.lanes
        else:
            self._steps = max(1, _STREAMS // panels.dot.pack // len(panels.operands))
            self.block_terms = self._steps
            most = max(1, target.l2 // 4 // (4 * panels.width * panels.tile.rows))
            wanted = max(ceil_div(panels.count, most), ceil_div(target.threads, panels.batch))
            self.group = ceil_div(panels.count, wanted)
        self.blocks = ceil_div(panels.steps, self._steps)

    def prepare(self, k: KernelBuilder, batch: Index, panel: Index, block: Index) -> None:
        pass

    def accumulate(
        self, k: KernelBuilder, tile: Tile, rows: Sequence[Pointer], at: Position
    ) -> None:
        first = at.block * self._steps
        steps = first, extent(k, first, self._steps, self.panels.steps)
        add = add_along if self.panels.lies_along_depth else add_across
        add(k, tile, [row + first for row in rows], self.panels, at.batch, at.panel, steps)


def changing(target: Target, panels: Panels, rows: int) -> Weights:
    """A narrower tile that holds all rows is worth it where the operand comes from memory."""
    sides = len(panels.operands)
    whole = [x for x in tile_shapes(target) if x.rows == rows and x.vectors % sides == 0]
    if rows > panels.tile.rows and whole and panels.nbytes > target.l3 // 4:
        panels = replace(panels, tile=whole[-1])
    return (
        InPlace(target, panels)
        if rows <= panels.tile.rows
        else PackedInPassing(target, panels, rows)
    )
