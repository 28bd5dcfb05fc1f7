"""The ways in which a product gets its left operand to the micro-kernel."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from jaxgraph.kernels.cpu.expr.nodes import Expr
from jaxgraph.kernels.cpu.expr.view import offset_along
from jaxgraph.kernels.cpu.gemm.pack import Words
from jaxgraph.kernels.cpu.gemm.panels import Panels
from jaxgraph.kernels.cpu.gemm.tile import Strip
from jaxgraph.kernels.cpu.kernel import KernelBuilder
from jaxgraph.kernels.cpu.loops import extent, odd_lines
from jaxgraph.kernels.cpu.sharing import block_rows, cut_evenly
from jaxgraph.kernels.cpu.target.description import Target
from jaxgraph.kernels.cpu.vector.indices import ceil_div, round_up
from jaxgraph.kernels.cpu.vector.ir import Index, IrValue
from jaxgraph.kernels.cpu.vector.pointer import Pointer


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
class RowBlock:
    """Some consecutive rows, ready for the micro-kernel."""

    first: Index
    count: Index
    row: Callable[[Index], Pointer]  # the words of one, counted from the block's start

    def of(self, strip: Strip) -> list[Pointer]:
        return [self.row(number) for number in strip.numbers]

    def indices(self, strip: Strip) -> list[Index]:
        """Of the strip's rows in the whole operand."""
        return [self.first + number for number in strip.numbers]


class Lhs(Protocol):
    """A left operand, cut into blocks of up to MC rows."""

    runs: Runs
    blocks: int
    mc: int

    def pack(
        self, k: KernelBuilder, batch: Index, block: Index, stale: IrValue | bool | None = None
    ) -> RowBlock:
        """Only if `stale`, which by default says that the scratch holds another block."""


class Matrix:
    """[batch, rows, depth], read where it lies if it is made of words, and else packed."""

    def __init__(self, expr: Expr, panels: Panels, mc: int) -> None:
        self.expr, self.microkernel = expr, panels.microkernel
        _, rows, depth = expr.shape
        self.runs, self.mc = Runs(panels.steps), min(rows, mc)
        self.blocks = ceil_div(rows, self.mc)
        self.lies_as_words = (
            expr.op == "load"
            and expr.exact_type == self.microkernel.lhs
            and expr.exact_type.bits == self.microkernel.element_bits
            and expr.stride(-1) == 1
            and depth % self.microkernel.per_word == 0
        )

    def pack(
        self, k: KernelBuilder, batch: Index, block: Index, stale: IrValue | bool | None = None
    ) -> RowBlock:
        if self.lies_as_words:
            return self.in_place(k, batch, block)
        rows, stride = self.in_scratch(k, block, self.runs.steps)
        with k.when(k.is_stale(batch * self.blocks + block) if stale is None else stale):
            self.fill(k, batch, rows, stride)
        return rows

    def in_place(self, k: KernelBuilder, batch: Index, block: Index) -> RowBlock:
        first, count = self._span(k, block)

        def row(number: Index) -> Pointer:
            offset = self.expr.leaf_view.offset([batch, first + number, 0])
            return (k.buffer(self.expr.source) + offset).view(self.microkernel.word)

        return RowBlock(first, count, row)

    def in_scratch(self, k: KernelBuilder, block: Index, words: int) -> tuple[RowBlock, int]:
        """Room for a block whose rows have so many words, and the stride of those rows."""
        span, stride = self._span(k, block), odd_lines(words)
        memory = k.scratch(self.microkernel.word, self.mc * stride)
        return RowBlock(*span, lambda number: memory + number * stride), stride

    def fill(self, k: KernelBuilder, batch: Index, rows: RowBlock, stride: int) -> None:
        words = Words(k, self.expr, self.microkernel, [batch])
        words.to_rows(rows.row(0), stride, rows.first, rows.count)

    def _span(self, k: KernelBuilder, block: Index) -> tuple[Index, Index]:
        mc = k.size(self.mc)
        first = block * mc
        return first, extent(k, first, mc, k.size(self.expr.shape[1]))


def matrix_lhs(target: Target, left: Expr, panels: Panels) -> Matrix:
    return Matrix(left, panels, choose_mc(target, panels, left.shape[1], 4 * panels.steps))


def choose_mc(target: Target, panels: Panels, rows: int, row_bytes: float) -> int:
    """Each block of rows reads all of the weights again, so large weights call for large blocks."""
    costs, budgets, mr = target.costs, target.budgets, panels.tile.mr
    if panels.nbytes <= budgets.resident:
        row_cycles = panels.cycles(costs, mr) / panels.batch / mr
        per_task = rows * panels.batch / (target.threads * costs.product_tasks_per_thread)
        wanted = max(per_task, costs.product_task / row_cycles)
        size = max(min(wanted, budgets.small_lhs_block / row_bytes, costs.cached_mc), 2 * mr)
    else:
        fewest, most = costs.streamed_mc
        size = min(max(budgets.lhs_block / row_bytes, fewest), most)
    usual = round_up(ceil_div(rows, math.ceil(rows / size)), mr)
    return block_rows(target, usual, mr, panels.batch * panels.count, cut_evenly(rows))
