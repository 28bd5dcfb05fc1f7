"""Right operands, packed as panels: [panel][step][column], each as wide as a tile."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from jaxgraph.graph import DType, Op, Tensor
from jaxgraph.kernels.cpu.expr.nodes import Expr
from jaxgraph.kernels.cpu.gemm.pack import Words
from jaxgraph.kernels.cpu.gemm.tile import Dot, TileShape
from jaxgraph.kernels.cpu.kernel import KernelBuilder
from jaxgraph.kernels.cpu.loops import extent
from jaxgraph.kernels.cpu.scope import Scope
from jaxgraph.kernels.cpu.vector.ir import Index, Variable, ceil_div
from jaxgraph.kernels.cpu.vector.pointer import Pointer
from jaxgraph.kernels.step import Step


@dataclass(frozen=True)
class Panels:
    """Each of `operands` is [batch, taps, columns, depth], and has an equal share of each panel.

    An int8 panel ends with a row of its columns' sums.
    """

    operands: Sequence[Expr]
    dot: Dot
    tile: TileShape
    lanes: int

    @property
    def batch(self) -> int:
        return self.operands[0].shape[0]

    @property
    def columns(self) -> int:
        return self.operands[0].shape[2]

    @property
    def tap_steps(self) -> int:
        return self.dot.steps(self.operands[0].shape[3])

    @property
    def steps(self) -> int:
        return self.operands[0].shape[1] * self.tap_steps

    @property
    def width(self) -> int:
        return self.tile.vectors * self.lanes

    @property
    def share(self) -> int:
        """The columns of one operand in a panel."""
        return self.width // len(self.operands)

    @property
    def count(self) -> int:
        return ceil_div(self.columns, self.share)

    @property
    def tail(self) -> int:
        """The rows that `finish` adds to a panel."""
        return int(self.dot is Dot.INT8)

    @property
    def size(self) -> int:
        return (self.steps + self.tail) * self.width

    @property
    def dtype(self) -> DType:
        """Weights that are multiplied in f32 stay narrow until they are loaded."""
        exact = {operand.exact_type for operand in self.operands}
        narrow = self.dot is Dot.F32 and exact in ({DType.f16}, {DType.bf16})
        return exact.pop() if narrow else self.dot.word

    @property
    def lies_along_depth(self) -> bool:
        strides = (self.operands[0].stride(axis, self.lanes) for axis in (-2, -1))
        return [stride == 1 for stride in strides] == [False, True]

    @property
    def nbytes(self) -> int:
        """For each batch."""
        return self.count * self.size * self.dtype.bits // 8

    def fill(
        self,
        k: KernelBuilder,
        destination: Pointer,
        panel_stride: int,
        prefix: Sequence[Index],
        panels: tuple[Index, int],
        steps: tuple[Index, Index],
    ) -> None:
        """Pack one tap, for `panels` and `steps` given as a first one and a count."""
        first = panels[0] * self.share
        lines = extent(k, first, panels[1] * self.share, self.columns)
        for n, operand in enumerate(self.operands):

            def place(step: Index, line: Index, n: int = n) -> Pointer:
                column = line
                if panels[1] > 1:
                    column = line // self.share * panel_stride + line % self.share
                return destination + (column + step * self.width + n * self.share)

            Words(k, operand, self.dot, prefix).to_panels(place, first, lines, *steps)

    def pack(self, scope: Scope, anchor: Op) -> tuple[Step, Tensor]:
        """A step that packs all of it. It is folded when the operands are constant."""
        packed = scope.fresh(self.dtype, self.batch, self.count, self.size)
        k = scope.kernel(packed)
        batch, panel = k.tasks(self.batch, self.count, cycles=math.prod(packed.shape) / 2)
        destination = k.buffer(packed) + (batch * self.count + panel) * self.size
        if self.columns % self.share:  # a NaN in a dead column would read as an overflow
            for offset in k.range(0, self.size, k.lanes):
                (destination + offset).store(
                    k.lift(0, k.floats if self.dtype.is_float else k.integers)
                )
        self._fill_all_taps(k, destination, batch, panel)
        self.finish(k, destination)
        return k.finish([anchor], "pack"), packed

    def _fill_all_taps(
        self, k: KernelBuilder, destination: Pointer, batch: Index, panel: Index
    ) -> None:
        first, taps = panel * self.share, self.operands[0].shape[1]
        lines = self.operands[0].transpose(0, 2, 3, 1).reshape(self.batch, self.columns, -1)
        if taps > 1 and self.dot is Dot.F32 and lines.stride(-1) == 1:
            # The taps are innermost in memory, so whole squares turn only if they are read so.
            def place(step: Index, line: Index) -> Pointer:
                return destination + (
                    (step % taps * self.tap_steps + step // taps) * self.width + line
                )

            count = extent(k, first, self.share, self.columns)
            Words(k, lines, self.dot, [batch]).to_panels(place, first, count, 0, self.steps)
            return
        for tap in k.range(taps):
            start = destination + tap * (self.tap_steps * self.width)
            self.fill(k, start, 0, [batch, tap], (panel, 1), (0, self.tap_steps))

    def finish(self, k: KernelBuilder, panel: Pointer) -> None:
        if self.dot is Dot.INT8:
            for column in k.range(0, self.width, k.lanes):
                total = Variable(self.dot.zero(k))
                for step in k.range(self.steps):
                    words = (panel + (step * self.width + column)).load()
                    total.value = self.dot.add_product(total.value, self.dot.ones(k), words)
                (panel + (self.steps * self.width + column)).store(total.value)
