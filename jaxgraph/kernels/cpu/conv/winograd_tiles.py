"""The loops of Winograd's convolution, a block of tiles at a time so that it stays in the cache."""

from collections.abc import Callable, Iterator, Sequence

from jaxgraph.graph import DType
from jaxgraph.kernels.cpu.conv.winograd_plan import WinogradPlan
from jaxgraph.kernels.cpu.expr.nodes import VALUE, Expr
from jaxgraph.kernels.cpu.gemm.epilogue import Epilogue
from jaxgraph.kernels.cpu.gemm.nest import split_count
from jaxgraph.kernels.cpu.gemm.panels import Panels
from jaxgraph.kernels.cpu.gemm.tile import Prefetch, Tile, strips
from jaxgraph.kernels.cpu.kernel import KernelBuilder, Known, Lanes
from jaxgraph.kernels.cpu.loops import extent, live, odd_lines
from jaxgraph.kernels.cpu.vector.indices import ceil_div, round_up, unravel
from jaxgraph.kernels.cpu.vector.ir import Index, IrValue
from jaxgraph.kernels.cpu.vector.pointer import Pointer

_SHORT = 30  # nodes of an epilogue that is written out for each pixel of a tile

Linear = Callable[[Sequence[IrValue]], list[IrValue]]
# For a tile, a vector's place in the panel, its channel, and which pixels are in the image.
Sums = Callable[[Index, Index, Index, Sequence[IrValue]], list[IrValue]]


def by_vectors(packed: Expr, filters: Panels) -> Expr:
    """Weights of [groups, taps, outputs, inputs], read from panels that are one vector wide."""
    groups, taps, _, channels = filters.operands[0].shape
    panels = packed.slice(-1, 0, filters.steps * filters.lanes)
    panels = panels.reshape(groups, -1, taps, channels, filters.lanes)
    return panels.transpose(0, 2, 1, 4, 3).reshape(groups, taps, -1, channels)


def _in_both_directions(
    down: Linear, across: Linear, columns: Iterator[list[IrValue]]
) -> Iterator[IrValue]:
    """The transformed tile, row by row."""
    for row in zip(*map(down, columns), strict=True):
        yield from across(row)


class TileWriter:
    """A task takes one block of tiles, and some of the panels."""

    def __init__(
        self, k: KernelBuilder, plan: WinogradPlan, epilogue: Epilogue, panels: Panels
    ) -> None:
        self.k, self.plan, self.epilogue, self.panels = k, plan, epilogue, panels
        self.band, self.depth, self.columns = plan.band, plan.depth, epilogue.result.shape[-1]
        self.elements = plan.down.inputs * plan.across.inputs
        self.splits = split_count(
            k.target, plan.cycles, panels.batch * self.band.blocks, panels.count
        )
        self.group, self.block, self.split = k.tasks(
            panels.batch, self.band.blocks, self.splits, cycles=plan.cycles
        )

        self.is_stale = k.is_stale(self.group * self.band.blocks + self.block)
        self.tiles = self.band.pack(k, self.group, self.block, self.is_stale)

        # Both are [element][tile][channel], and the products have that for each part of the depth.
        tiles, planes = round_up(self.band.mc, plan.tile.mr), plan.parts * self.elements
        self.input_stride = round_up(self.depth, k.lanes)
        self.input_plane = odd_lines(tiles * self.input_stride)
        self.product_plane = odd_lines(tiles * panels.nr)
        self.inputs = k.scratch(plan.microkernel.word, self.elements * self.input_plane)
        self.products = k.scratch(plan.microkernel.accumulator, planes * self.product_plane)

    def _inside(self, line: Index, column: Index) -> list[IrValue]:
        """Whether each pixel of the block's tile at this place lies in the image."""
        k, (rows, columns) = self.k, self._size_inside(line, column)
        return [k.lift(rows > i, "i1") & k.lift(columns > j, "i1") for i, j in self.plan.places]

    def _size_inside(self, line: Index, column: Index) -> tuple[Index, Index]:
        k, (_, height, width) = self.k, self.plan.image.positions
        tall, wide = self.plan.down.outputs, self.plan.across.outputs
        first_line, _, first_column, _ = self.band.locate(k, self.block)
        rows = extent(k, (first_line + line) % ceil_div(height, tall) * tall, tall, height)
        return rows, extent(k, (first_column + column) * wide, wide, width)

    def _transform_input(self, tile: Index) -> None:
        k, down, across = self.k, self.plan.down, self.plan.across
        length = across.phases * self.plan.pixel_words  # phases across lie side by side
        for piece in k.range(self.depth // length):
            for channel in k.range(0, length, k.lanes):
                corner = self.tiles.row(tile) + (
                    self.band.offset(piece // down.phases, piece % down.phases, 0) + channel
                )
                columns = (
                    [
                        (corner + self.band.offset(0, i * down.stride, j * across.stride)).load()
                        for i in range(down.inputs)
                    ]
                    for j in range(across.inputs)
                )
                place = self.inputs + (tile * self.input_stride + piece * length + channel)
                count = live(k, channel, length) if self.depth > length else None
                values = _in_both_directions(down.forward, across.forward, columns)
                for n, value in enumerate(values):
                    (place + n * self.input_plane).store(value, count)

    def _multiply(self, count: Index, weights: Pointer) -> None:
        k, shape, width, plan = self.k, self.plan.tile, self.panels.nr, self.plan
        size, tiles = self.depth * width, ceil_div(self.band.mc, shape.mr)
        streams, is_even = self.panels.nbytes > k.target.budgets.resident, self.depth % 2 == 0
        for element in k.range(self.elements):
            matrix = weights + element * size
            for strip in strips(k, count, shape.mr, padded=True):
                row = strip.first
                first = self.inputs + (element * self.input_plane + row * self.input_stride)
                ahead = Prefetch.shared(
                    matrix + size, self.depth, 4 * width, row // shape.mr, tiles
                )
                for part in k.range(plan.parts):
                    start, tile = part * plan.part_steps, Tile(k, plan.microkernel, shape)
                    steps = extent(k, start, plan.part_steps, self.depth)
                    rows = [first + (start + i * self.input_stride) for i in range(shape.mr)]
                    drawn = ahead.after(start) if streams else None
                    tile.accumulate(steps, rows, matrix + start * width, drawn, even=is_even)
                    plane = part * self.elements + element
                    tile.store(self.products + (plane * self.product_plane + row * width), width)

    def _transformed_back(self, tile: Index, lane: Index, part: Index = 0) -> list[IrValue]:
        """One vector of channels, for each pixel of a tile."""
        down, across, plane = self.plan.down, self.plan.across, self.product_plane
        first = self.products + (part * (self.elements * plane) + tile * self.panels.nr + lane)
        columns = (
            [(first + (i * across.inputs + j) * plane).load() for i in range(down.inputs)]
            for j in range(across.inputs)
        )
        return list(_in_both_directions(down.backward, across.backward, columns))

    def _finish(self, panel: Index, sums_of: Sums) -> None:
        """Transform the products back, one line of tiles after another, and run the epilogue."""
        k, band, stride, is_transposed = (
            self.k,
            self.band,
            self.panels.nr,
            self.epilogue.is_transposed,
        )
        tall, wide = self.plan.down.outputs, self.plan.across.outputs
        _, height, width = self.plan.image.positions
        first_line, lines, first_column, columns = band.locate(k, self.block)
        pitch = min(band.width * wide, width)
        channels = extent(k, panel * stride, stride, self.columns)
        kept = k.scratch(DType.f32, tall * pitch * stride if is_transposed else 0)
        places, has_long_epilogue = self.plan.places, len(self.epilogue.result.nodes()) > _SHORT

        def finish_tile(line: Index, column: Index, origin: Index) -> None:
            inside = self._inside(line, column)
            for lane in k.range(0, channels, k.lanes):
                channel = panel * stride + lane
                sums = sums_of(line * band.width + column, lane, channel, inside)
                if has_long_epilogue and not is_transposed:
                    size = self._size_inside(line, column)
                    self._finish_by_rows(sums, size, origin + column * wide, channel)
                    continue
                for (i, j), counts, value in zip(places, inside, sums, strict=True):
                    with k.when(counts):
                        if is_transposed:
                            (kept + ((i * pitch + column * wide + j) * stride + lane)).store(value)
                        else:
                            index = [self.group, origin + i * width + column * wide + j, channel]
                            lanes = Lanes(-1, live(k, channel, self.columns))
                            k.evaluate(self.epilogue.result, index, lanes, {VALUE: value})

        for line in k.range(lines):
            plane, top = unravel(first_line + line, (0, ceil_div(height, tall)))
            rows = extent(k, top * tall, tall, height)
            origin = (plane * height + top * tall) * width + first_column * wide
            for column in k.range(columns):
                finish_tile(line, column, origin)
            if is_transposed:
                is_whole = pitch == width  # whole rows of pixels follow one another in memory
                length = rows * width if is_whole else k.min(pitch, width - first_column * wide)
                for run in k.range(1 if is_whole else rows):
                    spans = (origin + run * width, length), (panel * stride, channels)
                    source = kept + run * (pitch * stride)
                    self.epilogue.from_scratch(k, source, stride, self.group, *spans)

    def _finish_by_rows(
        self, sums: Sequence[IrValue], size: tuple[Index, Index], corner: Index, channel: Index
    ) -> None:
        """A row's pixels go together, which hides latency. Past the edge, the last one repeats."""
        k, wide, width = self.k, self.plan.across.outputs, self.plan.image.positions[2]
        kept, lanes = (
            k.scratch(DType.f32, len(sums) * k.lanes),
            Lanes(-1, live(k, channel, self.columns)),
        )
        for n, value in enumerate(sums):
            (kept + n * k.lanes).store(value)
        for i in k.range(size[0]):
            vectors: list[tuple[Sequence[Index], Lanes, Known]] = []
            for j in (k.min(n, size[1] - 1) for n in range(wide)):
                given: Known = {VALUE: (kept + (i * wide + j) * k.lanes).load()}
                vectors.append(([self.group, corner + i * width + j, channel], lanes, given))
            k.evaluate_together(self.epilogue.result, vectors)
