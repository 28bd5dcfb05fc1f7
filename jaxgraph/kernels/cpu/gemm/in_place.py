"""Products with one strip of rows. Each weight is used once, so it is read where it lies."""

from collections.abc import Sequence
from functools import partial

from jaxgraph.kernels.cpu.gemm.pack import Words
from jaxgraph.kernels.cpu.gemm.panels import Panels
from jaxgraph.kernels.cpu.gemm.tile import Tile
from jaxgraph.kernels.cpu.kernel import KernelBuilder, Lanes
from jaxgraph.kernels.cpu.loops import live
from jaxgraph.kernels.cpu.target.microkernel import TileShape
from jaxgraph.kernels.cpu.vector.ir import Index, IrValue
from jaxgraph.kernels.cpu.vector.pointer import Pointer
from jaxgraph.kernels.cpu.vector.shuffles import lane_totals

_LINES = 4  # read side by side, to hide the latency of a sum


def add_across(
    k: KernelBuilder,
    tile: Tile,
    rows: Sequence[Pointer],
    panels: Panels,
    batch: Index,
    panel: Index,
    steps: tuple[Index, Index],
) -> None:
    """For operands that lie along their columns. `rows` start at the first of `steps`."""

    def vector(step: Index, number: int) -> IrValue:
        operand, offset = divmod(number * k.lanes, panels.operand_nr)
        column = panel * panels.operand_nr + offset
        words = Words(k, panels.operands[operand], panels.microkernel, [batch, 0])
        return words.across(
            column, step, Lanes(-2, live(k, column, panels.columns, panels.operand_nr))
        )

    for step in k.range(steps[1]):
        tile.step(rows, step, partial(vector, steps[0] + step))


def add_along(
    k: KernelBuilder,
    tile: Tile,
    rows: Sequence[Pointer],
    panels: Panels,
    batch: Index,
    panel: Index,
    steps: tuple[Index, Index],
) -> None:
    """For operands that lie along their depth: lanes run along it, and are added up at the end."""
    microkernel, lanes = panels.microkernel, k.lanes
    together = _LINES if len(rows) * _LINES <= k.unit.registers * 3 // 4 else 1
    partials = k.scratch(microkernel.accumulator, len(rows) * lanes * lanes)
    sums = k.scratch(microkernel.accumulator, len(rows) * panels.nr)
    for n, operand in enumerate(panels.operands):
        words = Words(k, operand, microkernel, [batch, 0])
        for offset in k.range(0, panels.operand_nr, lanes):
            for line in k.range(0, lanes, together):
                first = panel * panels.operand_nr + offset + line
                part = Tile(k, microkernel, TileShape(len(rows), together))
                lines = [k.min(first + j, panels.columns - 1) for j in range(together)]
                for step, count in k.vectors(steps[1]):
                    lefts = [(row + step).load(count) for row in rows]
                    rights = [words.along(each, steps[0] + step, count) for each in lines]
                    rights = [k.select(k.mask(count), right, 0) for right in rights]
                    for i, j, total in part:
                        total.value = microkernel.multiply_add(total.value, lefts[i], rights[j])
                part.store(partials + line * lanes, lanes * lanes)
            for row in k.range(len(rows)):
                square = [(partials + (row * lanes + j) * lanes).load() for j in range(lanes)]
                destination = sums + (row * panels.nr + n * panels.operand_nr + offset)
                destination.store(lane_totals(k, square))
    for i, j, total in tile:
        total.value += (sums + (i * panels.nr + j * lanes)).load()
