"""The ways in which a product gets its right operand to the micro-kernel."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

from jaxgraph.graph import DType, Op
from jaxgraph.kernels.candidate import Declined
from jaxgraph.kernels.cpu.gemm.in_place import add_across, add_along
from jaxgraph.kernels.cpu.gemm.lhs import Runs
from jaxgraph.kernels.cpu.gemm.panels import Panels
from jaxgraph.kernels.cpu.gemm.tile import Prefetch, Tile, vector_of
from jaxgraph.kernels.cpu.kernel import KernelBuilder
from jaxgraph.kernels.cpu.loops import extent
from jaxgraph.kernels.cpu.scope import CpuScope
from jaxgraph.kernels.cpu.summation import run_length
from jaxgraph.kernels.cpu.target.description import Target
from jaxgraph.kernels.cpu.vector.indices import ceil_div, round_up
from jaxgraph.kernels.cpu.vector.ir import Index
from jaxgraph.kernels.cpu.vector.pointer import LINE, Pointer
from jaxgraph.kernels.step import Step

_KC_MULTIPLE = 24  # of each loop's unrolling


@dataclass(frozen=True)
class Position:
    """Where a tile is: which panel, which block of the depth, and which of how many strips."""

    batch: Index
    panel: Index
    block: Index
    strip: Index
    strips: int


# Adds to a tile the product of its rows and one block of the depth.
Accumulate = Callable[[Tile, Sequence[Pointer], Position], None]


class Rhs(Protocol):
    panels: Panels
    packing: Sequence[Step]  # what must run first
    blocks: int  # into which the depth is cut
    block_terms: int  # that a block adds to a sum, one after another
    group: int  # panels that go through the depth together

    def prepare(self, k: KernelBuilder, batch: Index, panel: Index, block: Index) -> Accumulate:
        """Get one block ready, for the group that starts at `panel`."""


def choose_kc(
    target: Target, panels: Panels, runs: Runs, multiple: int = _KC_MULTIPLE
) -> tuple[int, int]:
    """A block's runs and the steps of each: some whole runs, or else a part of the only one."""
    panel_bytes = panels.steps * panels.nr * panels.dtype.bits // 8
    blocks = ceil_div(panel_bytes, target.budgets.rhs_block)
    if not panels.microkernel.is_integer:
        blocks = max(blocks, ceil_div(panels.steps, run_length(panels.steps)))
    if runs.count > 1:
        return ceil_div(runs.count, blocks), runs.steps
    return 1, round_up(ceil_div(runs.steps, blocks), multiple)


class Packed:
    """Packed ahead, and read as one stream."""

    group = 1

    def __init__(
        self,
        scope: CpuScope,
        anchor: Op,
        panels: Panels,
        runs: Runs,
        kc_multiple: int = _KC_MULTIPLE,
    ) -> None:
        self.panels, self._runs = panels, runs
        step, self._tensor = panels.pack(scope, anchor)
        self.packing: Sequence[Step] = [step]
        self._cut(scope.target, panels, kc_multiple)

    def _cut(self, target: Target, panels: Panels, kc_multiple: int) -> None:
        runs = self._runs
        self._block_runs, self._kc = choose_kc(target, panels, runs, kc_multiple)
        self.block_terms = self._block_runs * self._kc
        self.blocks = ceil_div(runs.count, self._block_runs) * ceil_div(runs.steps, self._kc)

    def prepare(self, k: KernelBuilder, batch: Index, panel: Index, block: Index) -> Accumulate:
        return lambda tile, rows, at: self.each_run(k, tile.accumulate, rows, at)

    def panel(self, k: KernelBuilder, batch: Index, panel: Index) -> Pointer:
        return k.buffer(self._tensor) + (batch * self.panels.count + panel) * self.panels.size

    def each_run(
        self,
        k: KernelBuilder,
        add: Callable[[Index, Sequence[Pointer], Pointer, Prefetch | None], None],
        rows: Sequence[Pointer],
        at: Position,
    ) -> None:
        """Call `add` as `Tile.accumulate` for the runs of one block."""
        runs, nr = self._runs, self.panels.nr
        first_run = at.block * self._block_runs if runs.count > 1 else 0
        first_step = 0 if runs.count > 1 else at.block * self._kc
        steps = extent(k, first_step, self._kc, runs.steps)
        block_steps = self._block_runs * min(self._kc, runs.steps)
        block = self.panel(k, at.batch, at.panel) + (first_run * runs.steps + first_step) * nr
        following, step_bytes = block + block_steps * nr, nr * self.panels.dtype.bits // 8
        if self.blocks == 1 and self.panels.microkernel.chains:  # their tails are long
            following = block + self.panels.size
            step_bytes = ceil_div(4 * self.panels.size, block_steps)
        shared = Prefetch.shared(following, block_steps, step_bytes, at.strip, at.strips, k.size)
        streams = self._tensor.nbytes > k.target.budgets.resident and at.strips > 1
        for run in k.range(extent(k, first_run, self._block_runs, runs.count)):
            start = runs.offset(first_run + run) + first_step
            ahead = shared.after(run * runs.steps) if streams else None
            add(steps, [row + start for row in rows], block + run * (runs.steps * nr), ahead)


class Widened(Packed):
    """bf16 weights that many rows multiply in f32. A block is widened once for all of them."""

    def __init__(self, scope: CpuScope, anchor: Op, panels: Panels, runs: Runs) -> None:
        super().__init__(scope, anchor, panels, runs)
        self._cut(scope.target, replace(panels, is_widened=True), _KC_MULTIPLE)

    def prepare(self, k: KernelBuilder, batch: Index, panel: Index, block: Index) -> Accumulate:
        nr, steps = self.panels.nr, self._block_runs * min(self._kc, self._runs.steps)
        wide, narrow = (
            k.scratch(DType.f32, steps * nr),
            self.panel(k, batch, panel) + block * steps * nr,
        )
        for step in k.range(extent(k, block * steps, steps, self.panels.steps)):
            for j in range(0, nr, k.lanes):
                (wide + (step * nr + j)).store((narrow + (step * nr + j)).load())

        def accumulate(tile: Tile, rows: Sequence[Pointer], at: Position) -> None:
            def add(
                count: Index, starts: Sequence[Pointer], weights: Pointer, ahead: Prefetch | None
            ) -> None:
                tile.accumulate(count, starts, wide + (weights.offset - narrow.offset), ahead)

            self.each_run(k, add, rows, at)

        return accumulate


def packed_rhs(scope: CpuScope, anchor: Op, panels: Panels, runs: Runs, rows: int) -> Packed:
    if panels.dtype is not DType.bf16 or rows < scope.costs.widening_rows:
        return Packed(scope, anchor, panels, runs)
    wide = replace(panels, is_widened=True)
    if wide.nbytes <= scope.target.budgets.resident:
        return Packed(scope, anchor, wide, runs)
    return Widened(scope, anchor, panels, runs)


class Streamed:
    """For one strip of rows, which waits for memory. That is fastest in several long streams.

    So each of some equal parts of the depth is packed as a batch of its own.
    """

    group = 1

    def __init__(self, scope: CpuScope, anchor: Op, panels: Panels) -> None:
        self.panels, self._streams = panels, scope.costs.memory_streams
        batch, _, columns, depth = panels.operands[0].shape
        if panels.microkernel.is_integer or depth % (self._streams * panels.microkernel.per_word):
            raise Declined("its depth does not divide into streams")
        parts = (x.reshape(batch, columns, self._streams, -1) for x in panels.operands)
        stacked = [x.transpose(0, 2, 1, 3).reshape(-1, 1, columns, x.shape[-1]) for x in parts]
        self._parts = replace(panels, operands=stacked)
        step, self._tensor = self._parts.pack(scope, anchor)
        self.packing: Sequence[Step] = [step]
        self.blocks = ceil_div(panels.steps, run_length(panels.steps))
        self._kc = ceil_div(self._parts.steps, self.blocks)
        self.block_terms = self._kc * self._streams

    def prepare(self, k: KernelBuilder, batch: Index, panel: Index, block: Index) -> Accumulate:
        parts = self._parts

        def accumulate(tile: Tile, rows: Sequence[Pointer], at: Position) -> None:
            first = at.block * self._kc
            for step in k.range(first, first + extent(k, first, self._kc, parts.steps)):
                for stream in range(self._streams):
                    number = (at.batch * self._streams + stream) * parts.count + at.panel
                    line = k.buffer(self._tensor) + (number * parts.size + step * parts.nr)
                    tile.step(rows, stream * parts.steps + step, partial(vector_of, line))

        return accumulate


class PackedInPassing:
    """For operands that change with each call: a block at a time, packed into scratch."""

    packing: Sequence[Step] = ()

    def __init__(self, target: Target, panels: Panels, rows: int) -> None:
        self.panels, budget = panels, target.budgets.scratch_block // (4 * panels.nr)
        # A block follows the operand's own long runs, the more so the less work it is used for.
        fewest, most = target.costs.variable_kc
        wanted = budget if panels.lies_along_depth else min(max(2 * rows, fewest), most)
        blocks = ceil_div(panels.steps, min(wanted, run_length(panels.steps)))
        self._kc = self.block_terms = round_up(ceil_div(panels.steps, blocks), target.lanes)
        self.blocks = ceil_div(panels.steps, self._kc)
        self.group = max(1, min(budget // self._kc, panels.count // (2 * target.threads)))

    def prepare(self, k: KernelBuilder, batch: Index, panel: Index, block: Index) -> Accumulate:
        stride, first = self._kc * self.panels.nr, block * self._kc
        memory = k.scratch(self.panels.microkernel.word, self.group * stride)
        steps = extent(k, first, self._kc, self.panels.steps)
        self.panels.fill(k, memory, stride, [batch, 0], (panel, self.group), (first, steps))

        def accumulate(tile: Tile, rows: Sequence[Pointer], at: Position) -> None:
            own_panel = memory + (at.panel - panel) * stride
            self._prefetch_share(k, panel, at)
            tile.accumulate(steps, [row + first for row in rows], own_panel)

        return accumulate

    def _prefetch_share(self, k: KernelBuilder, first_panel: Index, at: Position) -> None:
        """The tiles of one block draw in the next, so that packing does not wait for memory."""
        panels, operand = self.panels, self.panels.operands[0]
        per_line = 8 * LINE // operand.exact_type.bits
        depth, width = self._kc * panels.microkernel.per_word, self.group * panels.operand_nr
        along, across = (depth, width) if panels.lies_along_depth else (width, depth)
        is_last = k.lift(at.block).equals(self.blocks - 1)
        column = k.select(is_last, first_panel + self.group, first_panel) * panels.operand_nr
        start = k.select(is_last, 0, at.block + 1) * depth
        lines_along = ceil_div(along, per_line)
        share = ceil_div(lines_along * across, self.group * at.strips)
        number = (at.panel - first_panel) * at.strips + at.strip
        for line in k.range(number * share, (number + 1) * share):
            major, minor = line // lines_along, line % lines_along * per_line
            down, deep = (major, minor) if panels.lies_along_depth else (minor, major)
            for each in panels.operands:
                k.prefetch(each, [at.batch, 0, column + down, start + deep])


class InPlace:
    """For one strip of rows. An operand that lies along its columns goes a few steps at a time."""

    packing: Sequence[Step] = ()

    def __init__(self, target: Target, panels: Panels) -> None:
        self.panels, self.group = panels, 1
        if panels.lies_along_depth:  # each lane has a sum of its own
            self.block_terms = run_length(panels.steps)
            self._kc = self.block_terms * target.lanes
        else:
            streams_per_step = panels.microkernel.per_word * len(panels.operands)
            self._kc = self.block_terms = max(1, target.costs.prefetch_streams // streams_per_step)
            most = max(1, target.budgets.scratch_block // (4 * panels.nr * panels.tile.mr))
            groups = max(ceil_div(panels.count, most), ceil_div(target.threads, panels.batch))
            self.group = ceil_div(panels.count, groups)
        self.blocks = ceil_div(panels.steps, self._kc)

    def prepare(self, k: KernelBuilder, batch: Index, panel: Index, block: Index) -> Accumulate:
        add = add_along if self.panels.lies_along_depth else add_across

        def accumulate(tile: Tile, rows: Sequence[Pointer], at: Position) -> None:
            first = at.block * self._kc
            steps = first, extent(k, first, self._kc, self.panels.steps)
            add(k, tile, [row + first for row in rows], self.panels, at.batch, at.panel, steps)

        return accumulate


def matrix_rhs(scope: CpuScope, anchor: Op, panels: Panels, rows: int) -> Rhs:
    """The way that suits a product with so many rows."""
    target, is_constant = scope.target, all(map(scope.is_constant, panels.operands))
    if is_constant and rows <= panels.tile.mr and panels.nbytes > target.budgets.resident:
        with suppress(Declined):
            return Streamed(scope, anchor, panels)
    if is_constant or panels.microkernel.is_integer or rows > scope.costs.many_rows:
        return packed_rhs(scope, anchor, panels, Runs(panels.steps), rows)
    # A narrower tile that holds all rows is worth it where the operand comes from memory.
    shapes, operands = panels.microkernel.shapes, len(panels.operands)
    tall = [shape for shape in shapes if shape.mr == rows and shape.vectors % operands == 0]
    if rows > panels.tile.mr and tall and panels.nbytes > target.budgets.read_from_memory:
        panels = replace(panels, tile=tall[-1])
    return (
        InPlace(target, panels) if rows <= panels.tile.mr else PackedInPassing(target, panels, rows)
    )
