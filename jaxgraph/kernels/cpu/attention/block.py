"""A block of rows in attention's gradient. Its scores lie in panels: [panel][row][key]."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jaxgraph.graph import DType
from jaxgraph.kernels.cpu.expr.nodes import Expr
from jaxgraph.kernels.cpu.gemm.pack import Words
from jaxgraph.kernels.cpu.kernel import KernelBuilder, Lanes
from jaxgraph.kernels.cpu.loops import extent, live, odd_lines
from jaxgraph.kernels.cpu.target.microkernel import MicroKernel, TileShape
from jaxgraph.kernels.cpu.vector.indices import ceil_div
from jaxgraph.kernels.cpu.vector.ir import Index
from jaxgraph.kernels.cpu.vector.pointer import Pointer


@dataclass(frozen=True)
class GradientPlan:
    tile: TileShape  # of rows and keys
    block_rows: int
    splits: int  # tasks among which a batch's blocks are dealt
    cycles: float


class Span(NamedTuple):
    """The rows of a block that count in one panel. They start with a strip."""

    panel: Index
    first: Index
    stop: Index


class Cell(NamedTuple):
    """One vector of scores."""

    row: Index  # in the block
    offset: Index  # in each array of scores
    at: Sequence[Index]  # in the expressions
    lanes: Lanes


class Block:
    """Stands for each block of a task in turn."""

    first_row: Index
    count: Index

    def __init__(self, k: KernelBuilder, shape: tuple[int, int, int], plan: GradientPlan) -> None:
        self.k, self.plan, (self.batches, self._rows, self.keys) = k, plan, shape
        self.batch, self.split = k.tasks(self.batches, plan.splits, cycles=plan.cycles)
        self.mr, self.nr = plan.tile.mr, plan.tile.vectors * k.lanes
        self.panels, self.blocks = (
            ceil_div(self.keys, self.nr),
            ceil_div(self._rows, plan.block_rows),
        )
        self._spans: Pointer | None = None  # until any rows are left out
        self._operands: dict[tuple[Expr, str], tuple[MicroKernel, Pointer, int]] = {}

    def array(self, per_word: int = 1) -> Pointer:
        """Room for the scores, as floats or as words."""
        size = self.panels * self.plan.block_rows * self.nr // per_word
        return self.k.scratch(DType.f32 if per_word == 1 else DType.s32, size)

    def offset(self, panel: Index, row: Index) -> Index:
        return (panel * self.plan.block_rows + row) * self.nr

    def operand(self, matrix: Expr, microkernel: MicroKernel) -> tuple[Pointer, int]:
        """Where each block will have its rows of `matrix` as words, and their stride."""
        if (key := (matrix, microkernel.name)) not in self._operands:
            stride = odd_lines(microkernel.steps(matrix.shape[-1]))
            # A tile's last columns may lie past the end of the last row.
            memory = self.k.scratch(microkernel.word, (self.plan.block_rows + 1) * stride)
            self._operands[key] = microkernel, memory, stride
        return self._operands[key][1:]

    def turns(self) -> Iterator[Index]:
        """The loop over this task's blocks. Tasks take turns, as a mask may spare early rows."""
        k, plan = self.k, self.plan
        for turn in k.range((self.blocks - 1 - self.split) // plan.splits + 1):
            self.first_row = (turn * plan.splits + self.split) * plan.block_rows
            self.count = extent(k, self.first_row, plan.block_rows, self._rows)
            for (matrix, _), (microkernel, memory, stride) in self._operands.items():
                words = Words(k, matrix, microkernel, [self.batch])
                words.to_rows(memory, stride, self.first_row, self.count)
            yield turn

    def narrow(self, rows_of: Callable[[Index], tuple[Index, Index]]) -> None:
        """Give each panel the first row and the end of its span."""
        self._spans = self.k.scratch(DType.s32, 2 * self.panels)
        for panel in self.k.range(self.panels):
            for n, row in enumerate(rows_of(panel)):
                (self._spans + (2 * panel + n)).store_scalar(self.k.min(row, self.count))

    def span(self, panel: Index) -> Span:
        if not self._spans:
            return Span(panel, 0, self.count)
        return Span(panel, *((self._spans + (2 * panel + n)).load_scalar() for n in range(2)))

    def spans(self) -> Iterator[Span]:
        for panel in self.k.range(self.panels):
            span = self.span(panel)
            with self.k.when(span.first < span.stop):
                yield span

    def skipped(self) -> Iterator[Span]:
        for panel in self.k.range(self.panels if self._spans else 0):
            span = self.span(panel)
            yield from (Span(panel, 0, span.first), Span(panel, span.stop, self.count))

    def rows(self, span: Span) -> Iterator[tuple[Index, list[Cell]]]:
        def cell(row: Index, lane: int) -> Cell:
            key = span.panel * self.nr + lane
            at = [self.batch, self.first_row + row, key]
            lanes = Lanes(-1, live(self.k, key, self.keys, self.nr))
            return Cell(row, self.offset(span.panel, row) + lane, at, lanes)

        for row in self.k.range(span.first, span.stop):
            yield row, [cell(row, lane) for lane in range(0, self.nr, self.k.lanes)]

    def cells(self, span: Span) -> Iterator[Cell]:
        return (cell for _, cells in self.rows(span) for cell in cells)
