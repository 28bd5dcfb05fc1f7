"""The ways in which a product gets its left operand to the micro-kernel."""

from typing import Protocol

from jaxgraph.kernels.cpu.expr.nodes import Expr
from jaxgraph.kernels.cpu.gemm.pack import Words
from jaxgraph.kernels.cpu.gemm.panels import Panels
from jaxgraph.kernels.cpu.gemm.rhs import Runs
from jaxgraph.kernels.cpu.kernel import KernelBuilder
from jaxgraph.kernels.cpu.loops import extent, odd_lines
from jaxgraph.kernels.cpu.vector.ir import Index, ceil_div
from jaxgraph.kernels.cpu.vector.pointer import Pointer


class Rows(Protocol):
    """A left operand, cut into blocks of consecutive rows."""

    runs: Runs
    blocks: int
    block_rows: int  # at most

    def stage(self, k: KernelBuilder, batch: Index, block: Index) -> tuple[Index, Index]:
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
        self, k: KernelBuilder, batch: Index, block: Index, keep: bool = True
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

    def _fill(self, k: KernelBuilder, count: Index) -> None:
        words = Words(k, self._expr, self._dot, [self._batch])
        words.to_rows(self._staged, self._stride, self._first, count)

    def _where_it_lies(self, number: Index) -> Pointer:
        assert self._expr.view
        offset = self._expr.view.offset([self._batch, self._first + number, 0])
        return (self._k.buffer(self._expr.payload) + offset).view(self._dot.word)
