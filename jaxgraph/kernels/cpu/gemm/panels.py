"""Right operands, packed as panels: [panel][step][column], each NR columns wide."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from jaxgraph.graph import DType, Op, Tensor
from jaxgraph.kernels.cpu.expr.nodes import Expr
from jaxgraph.kernels.cpu.gemm.pack import Words
from jaxgraph.kernels.cpu.gemm.tile import choose_tile
from jaxgraph.kernels.cpu.kernel import KernelBuilder
from jaxgraph.kernels.cpu.loops import extent
from jaxgraph.kernels.cpu.scope import CpuScope
from jaxgraph.kernels.cpu.target.costs import Costs
from jaxgraph.kernels.cpu.target.microkernel import MicroKernel, TileShape
from jaxgraph.kernels.cpu.vector.indices import ceil_div
from jaxgraph.kernels.cpu.vector.ir import Index, Variable
from jaxgraph.kernels.cpu.vector.pointer import Pointer
from jaxgraph.kernels.step import Step


@dataclass(frozen=True)
class Panels:
    """Each of `operands` is [batch, taps, columns, depth], and has an equal part of each panel.

    An int8 panel ends with a row of its columns' sums.
    """

    operands: Sequence[Expr]
    microkernel: MicroKernel
    tile: TileShape
    lanes: int
    is_widened: bool = field(default=False, kw_only=True)  # to f32, if its operands are narrower

    @classmethod
    def for_rows(
        cls, operands: Sequence[Expr], microkernel: MicroKernel, lanes: int, rows: int
    ) -> Self:
        """With the tile that is fastest against so many rows."""
        tile = choose_tile(microkernel, lanes, rows, operands[0].shape[2], len(operands))
        return cls(operands, microkernel, tile, lanes)

    @property
    def batch(self) -> int:
        return self.operands[0].shape[0]

    @property
    def columns(self) -> int:
        return self.operands[0].shape[2]

    @property
    def tap_steps(self) -> int:
        return self.microkernel.steps(self.operands[0].shape[3])

    @property
    def steps(self) -> int:
        return self.operands[0].shape[1] * self.tap_steps

    @property
    def nr(self) -> int:
        return self.tile.vectors * self.lanes

    @property
    def operand_nr(self) -> int:
        """The columns of one operand in a panel."""
        return self.nr // len(self.operands)

    @property
    def count(self) -> int:
        return ceil_div(self.columns, self.operand_nr)

    @property
    def tail(self) -> int:
        """The rows that `finish` adds to a panel."""
        return int(self.microkernel.is_integer)

    @property
    def size(self) -> int:
        return (self.steps + self.tail) * self.nr

    @property
    def dtype(self) -> DType:
        """Weights that are multiplied in f32 stay narrow until they are loaded."""
        exact = {operand.exact_type for operand in self.operands}
        narrow = self.microkernel.is_f32 and exact in ({DType.f16}, {DType.bf16})
        return exact.pop() if narrow and not self.is_widened else self.microkernel.word

    @property
    def lies_along_depth(self) -> bool:
        strides = (self.operands[0].stride(axis, self.lanes) for axis in (-2, -1))
        return [stride == 1 for stride in strides] == [False, True]

    @property
    def nbytes(self) -> int:
        """For each batch."""
        return self.count * self.size * self.dtype.bits // 8

    def cycles(self, costs: Costs, rows: int) -> float:
        """For their product with `rows` rows in each batch."""
        tiles = self.batch * ceil_div(rows, self.tile.mr) * self.count
        return tiles * (self.steps + costs.tile_start_steps) * self.microkernel.cycles(self.tile)

    def fill(
        self,
        k: KernelBuilder,
        memory: Pointer,
        panel_stride: int,
        prefix: Sequence[Index],
        panels: tuple[Index, int],
        steps: tuple[Index, Index],
    ) -> None:
        """Pack one tap, for `panels` and `steps` given as a first one and a count."""
        first = panels[0] * self.operand_nr
        lines = extent(k, first, panels[1] * self.operand_nr, self.columns)
        for n, operand in enumerate(self.operands):

            def place(step: Index, line: Index, n: int = n) -> Pointer:
                column = line
                if panels[1] > 1:
                    column = line // self.operand_nr * panel_stride + line % self.operand_nr
                return memory + (column + step * self.nr + n * self.operand_nr)

            Words(k, operand, self.microkernel, prefix).to_panels(place, first, lines, *steps)

    def pack(self, scope: CpuScope, anchor: Op) -> tuple[Step, Tensor]:
        """A step that packs all of it. It is folded when the operands are constant."""
        packed = scope.temporary(self.dtype, self.batch, self.count, self.size)
        k = scope.kernel(packed)
        batch, panel = k.tasks(self.batch, self.count, cycles=math.prod(packed.shape) / 2)
        memory = k.buffer(packed) + (batch * self.count + panel) * self.size
        if self.columns % self.operand_nr:  # a NaN in a dead column would read as an overflow
            for offset in k.range(0, self.size, k.lanes):
                (memory + offset).store(k.lift(0, k.floats if self.dtype.is_float else k.integers))
        self._fill_all_taps(k, memory, batch, panel)
        self.finish(k, memory)
        return k.finish([anchor], "pack"), packed

    def _fill_all_taps(self, k: KernelBuilder, memory: Pointer, batch: Index, panel: Index) -> None:
        first, taps = panel * self.operand_nr, self.operands[0].shape[1]
        lines = self.operands[0].transpose(0, 2, 3, 1).reshape(self.batch, self.columns, -1)
        if taps > 1 and self.microkernel.is_f32 and lines.stride(-1) == 1:
            # The taps are innermost in memory, so whole squares transpose only if they are read so.
            def place(step: Index, line: Index) -> Pointer:
                return memory + ((step % taps * self.tap_steps + step // taps) * self.nr + line)

            count = extent(k, first, self.operand_nr, self.columns)
            Words(k, lines, self.microkernel, [batch]).to_panels(place, first, count, 0, self.steps)
            return
        for tap in k.range(taps):
            start = memory + tap * (self.tap_steps * self.nr)
            self.fill(k, start, 0, [batch, tap], (panel, 1), (0, self.tap_steps))

    def finish(self, k: KernelBuilder, panel: Pointer) -> None:
        if self.microkernel.is_integer:
            for column in k.range(0, self.nr, k.lanes):
                total = Variable(self.microkernel.zero(k))
                for step in k.range(self.steps):
                    words = (panel + (step * self.nr + column)).load()
                    total.value = self.microkernel.multiply_add(
                        total.value, self.microkernel.words_of(k, 1), words
                    )
                (panel + (self.steps * self.nr + column)).store(total.value)
