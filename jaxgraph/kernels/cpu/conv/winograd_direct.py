"""The direct form inside a Winograd convolution, for what the fast one would get wrong."""

from collections.abc import Sequence

from jaxgraph.kernels.cpu.conv.winograd_plan import WinogradPlan
from jaxgraph.kernels.cpu.gemm.filters import columns_need_direct_form
from jaxgraph.kernels.cpu.gemm.lhs import RowBlock
from jaxgraph.kernels.cpu.gemm.panels import Panels
from jaxgraph.kernels.cpu.gemm.tile import Tile
from jaxgraph.kernels.cpu.kernel import KernelBuilder
from jaxgraph.kernels.cpu.loops import live
from jaxgraph.kernels.cpu.target.microkernel import TileShape
from jaxgraph.kernels.cpu.vector import math as fn
from jaxgraph.kernels.cpu.vector.ir import Index, IrValue, Variable
from jaxgraph.kernels.cpu.vector.pointer import Pointer


class Filters(Panels):
    """The weights as they are. After each vector of filters, 1 marks those that need them so."""

    @property
    def tail(self) -> int:
        return 1

    def finish(self, k: KernelBuilder, panel: Pointer) -> None:
        marks = columns_need_direct_form(panel, self.steps, self.nr).cast("uitofp", "float")
        (panel + self.steps * self.nr).store(marks)


class DirectForm:
    """The direct sums of a tile's pixels, from the same band."""

    def __init__(
        self,
        k: KernelBuilder,
        plan: WinogradPlan,
        filters: Filters,
        packed: Pointer,
        tiles: RowBlock,
    ) -> None:
        self.tiles = tiles
        self.k, self.plan, self.filters, self.packed = k, plan, filters, packed
        self.runs = plan.image.window.kernel[0] * plan.down.kernel
        self.steps = plan.across.kernel * plan.image.channels  # of a run, which is a row of taps

    def is_needed(self, group: Index, vectors: Sequence[Index]) -> IrValue:
        marks = [self._weights(group, vector, self.runs).load() for vector in vectors]
        return self.k.any(sum(marks[1:], marks[0]).differs(0.0))

    def window(self, tile: Index, row: Index, column: Index) -> Pointer:
        """The first input of one of the tile's pixels."""
        return self.tiles.row(tile) + self._pixel_offset(row, column)

    def windows(self, tile: Index) -> list[Pointer]:
        corner = self.tiles.row(tile)
        return [corner + self._pixel_offset(*place) for place in self.plan.places]

    def add_run(
        self, sums: Tile, windows: Sequence[Pointer], run: Index, group: Index, first: Index
    ) -> None:
        """For a tile of sums whose filters start at vector `first`."""
        k, offset = self.k, self._offset(run)
        rows = [window + offset for window in windows]
        weights = [self._weights(group, first + j, run) for j in range(sums.shape.vectors)]
        for step in k.range(self.steps):
            sums.step(rows, step, [(each + step * k.lanes).load() for each in weights].__getitem__)

    def of_tile(self, tile: Index, group: Index, vector: Index) -> list[IrValue]:
        """One vector of filters, for each pixel."""
        k, windows, values = self.k, self.windows(tile), []
        together = k.unit.registers // 2
        for first in range(0, len(windows), together):
            some = windows[first : first + together]
            sums = Tile(k, k.target.f32, TileShape(len(some), 1))
            for run in k.range(self.runs):
                self.add_run(sums, some, run, group, vector)
            values += [total.value for _, _, total in sums]
        return values

    def input_sizes(self, tile: Index) -> list[IrValue]:
        """For each pixel, the sizes of its inputs, summed in each lane."""
        k, windows = self.k, self.windows(tile)
        sizes = [Variable(k.zeros) for _ in windows]
        for run in k.range(self.runs):
            for step in k.range(0, self.steps, k.lanes):
                at, count = self._offset(run) + step, live(k, step, self.steps)
                for size, window in zip(sizes, windows, strict=True):
                    size.value += fn.absolute((window + at).load(count))
        return [size.value for size in sizes]

    def _pixel_offset(self, row: Index, column: Index) -> Index:
        plan = self.plan
        return plan.band.offset(0, row * plan.down.stride, column * plan.across.stride)

    def _offset(self, run: Index) -> Index:
        return self.plan.band.offset(run // self.plan.down.kernel, run % self.plan.down.kernel, 0)

    def _weights(self, group: Index, vector: Index, run: Index) -> Pointer:
        """Past the last vector of filters, it repeats that one."""
        filters = self.filters
        panel = group * filters.count + self.k.min(vector, filters.count - 1)
        return self.packed + (panel * filters.size + run * (self.steps * self.k.lanes))
