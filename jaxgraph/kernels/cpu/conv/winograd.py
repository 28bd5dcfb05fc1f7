"""Convolution by Winograd's method, a block of tiles at a time so that it stays in the cache.

An inf, a NaN or the rounding error of an outlier would spread over its whole tile. So such a
tile is computed again directly, and they reach just the outputs that they reach in the direct form.
A whole block is computed directly where many of its tiles look like that, and for filters that
need the direct form.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from jaxgraph.graph import DType
from jaxgraph.kernels.cpu.conv.layer import Layer
from jaxgraph.kernels.cpu.conv.winograd_direct import DirectForm, Filters
from jaxgraph.kernels.cpu.conv.winograd_plan import WinogradPlan, plan_winograd
from jaxgraph.kernels.cpu.expr.nodes import VALUE
from jaxgraph.kernels.cpu.gemm.epilogue import Epilogue
from jaxgraph.kernels.cpu.gemm.method import Method
from jaxgraph.kernels.cpu.gemm.nest import split_count
from jaxgraph.kernels.cpu.gemm.panels import Panels
from jaxgraph.kernels.cpu.gemm.tile import Prefetch, Tile, tile_loop
from jaxgraph.kernels.cpu.image import Image
from jaxgraph.kernels.cpu.kernel import KernelBuilder, Lanes
from jaxgraph.kernels.cpu.loops import extent, live, odd_lines, split_range
from jaxgraph.kernels.cpu.scope import CpuScope
from jaxgraph.kernels.cpu.target.microkernel import TileShape
from jaxgraph.kernels.cpu.vector import math as fn
from jaxgraph.kernels.cpu.vector.indices import ceil_div, round_up, unravel
from jaxgraph.kernels.cpu.vector.ir import Index, IrValue, Variable
from jaxgraph.kernels.cpu.vector.pointer import Pointer
from jaxgraph.kernels.step import Step

_NEGLIGIBLE = 1 / 64  # a pixel's largest channel, against the mean size of the tile's values
_SAMPLES = 8  # tiles of a block, at most, that tell whether it is worth transforming

Linear = Callable[[Sequence[IrValue]], list[IrValue]]


def winograd_method(scope: CpuScope, image: Image, layer: Layer) -> Method | None:
    if not (plan := plan_winograd(scope, image, layer)):
        return None
    cycles = plan.cycles / scope.costs.winograd_margin
    return Method("winograd", cycles, partial(_write, scope, plan, layer))


def _write(
    scope: CpuScope, plan: WinogradPlan, layer: Layer, k: KernelBuilder, epilogue: Epilogue
) -> list[Step]:
    """Write the kernel, and give the steps that pack its weights."""
    groups, taps, _, channels = layer.weights.shape
    filters = Filters([layer.weights], k.target.f32, TileShape(1, 1), k.lanes)
    pack_direct, direct = filters.pack(scope, layer.op)
    contiguous = scope.load(direct).slice(-1, 0, filters.steps * k.lanes)
    contiguous = contiguous.reshape(groups, -1, taps, channels, k.lanes)
    contiguous = contiguous.transpose(0, 2, 1, 4, 3)
    transformed = plan.transformed(contiguous.reshape(groups, taps, -1, channels))
    panels = Panels([transformed], k.target.f32, plan.tile, k.lanes)
    pack, weights = panels.pack(scope, layer.op)
    _WinogradWriter(k, plan, epilogue, panels, filters, k.buffer(direct)).write(k.buffer(weights))
    return [pack_direct, pack]


def _in_both_directions(
    down: Linear, across: Linear, columns: Iterator[list[IrValue]]
) -> Iterator[IrValue]:
    """The transformed tile, row by row."""
    for row in zip(*map(down, columns), strict=True):
        yield from across(row)


def _is_sound(pixels: Sequence[IrValue], inside: Sequence[IrValue]) -> IrValue:
    """Whether the tile is finite, and no pixel in the image is negligible beside the others."""
    k, sizes = pixels[0].k, [fn.absolute(pixel) for pixel in pixels]
    partial = list(sizes)
    while len(partial) > 1:
        partial = [*partial[2:], partial[0] + partial[1]]
    total = fn.across(partial[0], IrValue.__add__)
    floor, sound = total * (_NEGLIGIBLE / len(pixels) / k.lanes), k.first(total) < math.inf
    for size, counts in zip(sizes, inside, strict=True):
        sound &= k.any(size >= floor) | ~counts
    return sound


def _is_flat(sizes: Sequence[IrValue], inside: Sequence[IrValue]) -> IrValue:
    """Whether all pixels in the image have one size, which is not 0."""
    k, first = sizes[0].k, sizes[0]
    flat = k.any(first > 0.0)
    for size, counts in zip(sizes[1:], inside[1:], strict=True):
        flat &= ~k.any(size.differs(first)) | ~counts
    return flat


class _WinogradWriter:
    def __init__(
        self,
        k: KernelBuilder,
        plan: WinogradPlan,
        epilogue: Epilogue,
        panels: Panels,
        filters: Filters,
        packed_filters: Pointer,
    ) -> None:
        self.k, self.plan, self.epilogue = k, plan, epilogue
        self.panels = panels
        self.band, self.depth, self.columns = plan.band, panels.tap_steps, epilogue.result.shape[-1]
        self.elements = plan.down.inputs * plan.across.inputs
        self.splits = split_count(
            k.target, plan.cycles, panels.batch * self.band.blocks, panels.count
        )
        self.group, self.block, self.split = k.tasks(
            panels.batch, self.band.blocks, self.splits, cycles=plan.cycles
        )

        self.is_stale = k.is_stale(self.group * self.band.blocks + self.block)
        self.tiles = self.band.pack(k, self.group, self.block, self.is_stale)
        self.direct = DirectForm(k, plan, filters, packed_filters, self.tiles)

        # Both are [element][tile][channel].
        tiles = round_up(self.band.mc, plan.tile.mr)
        self.input_stride = round_up(self.depth, k.lanes)
        self.input_plane = odd_lines(tiles * self.input_stride)
        self.product_plane = odd_lines(tiles * panels.nr)
        self.inputs = k.scratch(DType.f32, self.elements * self.input_plane)
        self.products = k.scratch(DType.f32, self.elements * self.product_plane)

    def write(self, weights: Pointer) -> None:
        k, panels, count = self.k, self.panels, self.tiles.count
        is_defeated, is_transformed = (k.scratch(DType.s32, 1) for _ in range(2))
        with k.when(self.is_stale):
            is_defeated.store_scalar(self._looks_unsound(count))
            is_transformed.store_scalar(0)
        for panel in split_range(k, self.split, self.splits, panels.count):
            vectors = [panel * panels.tile.vectors + j for j in range(panels.tile.vectors)]
            is_direct = is_defeated.load_scalar().differs(0)
            is_direct |= self.direct.is_needed(self.group, vectors)
            with k.when(is_direct):
                self._convolve(count, vectors[0])
            with k.when(~is_direct):
                with k.when(is_transformed.load_scalar().equals(0)):
                    for tile in k.range(count):
                        self._transform_input(tile)
                    is_transformed.store_scalar(1)
                self._multiply(count, weights + (self.group * panels.count + panel) * panels.size)
            self._finish(panel, is_direct)

    def _inside(self, line: Index, column: Index) -> list[IrValue]:
        """Whether each pixel of the block's tile at this place lies in the image."""
        k, (rows, columns) = self.k, self._size_inside(line, column)
        return [k.lift(rows > i, "i1") & k.lift(columns > j, "i1") for i, j in self.direct.places]

    def _size_inside(self, line: Index, column: Index) -> tuple[Index, Index]:
        k, (_, height, width) = self.k, self.plan.image.positions
        tall, wide = self.plan.down.outputs, self.plan.across.outputs
        first_line, _, first_column, _ = self.band.locate(k, self.block)
        rows = extent(k, (first_line + line) % ceil_div(height, tall) * tall, tall, height)
        return rows, extent(k, (first_column + column) * wide, wide, width)

    def _looks_unsound(self, count: Index) -> IrValue:
        """Whether the inputs of over a third of the tiles do. Two sound ones at first settle it.

        Only the block's first image has a say, so that a batch's padding changes no result.
        """
        k, lead, sample = self.k, Variable(self.k.lift(0)), Variable(self.k.lift(0))
        lines = math.prod(self.band.image.positions[:2])
        first_line = self.band.locate(k, self.block)[0]
        count = k.min(count, (lines - first_line % lines) * self.band.width)
        for loop in k.forever():
            loop.unless((sample.value < _SAMPLES) & (lead.value > -2))
            eighth = (sample.value * 5 + 2) % _SAMPLES  # far from the one before
            tile = (eighth * 2 + 1) * count // (2 * _SAMPLES)
            inside = self._inside(tile // self.band.width, tile % self.band.width)
            sizes = self.direct.input_sizes(tile)
            suits = _is_sound(sizes, inside)
            if not self.plan.image.is_padded:  # then a flat image must give a flat result
                suits &= ~_is_flat(sizes, inside)
            lead.value += k.select(suits, -1, 2)
            sample.value += 1
        return lead.value > 0

    def _convolve(self, count: Index, first_vector: Index) -> None:
        """Leave direct sums in the place of the products: [pixel of a tile][tile][channel]."""
        k, direct, shape = self.k, self.direct, self.plan.tile
        most = self.band.mc * len(direct.places) + 1
        sources, targets = (k.scratch(DType.s32, most) for _ in range(2))
        origin, pixels = replace(self.tiles.row(0), offset=0), Variable(k.lift(0))
        for tile in k.range(count):  # list the pixels inside the image
            rows, columns = self._size_inside(tile // self.band.width, tile % self.band.width)
            for n in k.range(len(direct.places)):
                down, across = n // self.plan.across.outputs, n % self.plan.across.outputs
                (sources + pixels.value).store_scalar(direct.window(tile, down, across).offset)
                result = tile * self.panels.nr + n * self.product_plane
                (targets + pixels.value).store_scalar(result)
                is_inside = k.lift(down < rows, "i1") & k.lift(across < columns, "i1")
                pixels.value += is_inside.cast("zext", "i64")
        for run in k.range(direct.runs):
            for strip, _, sums in tile_loop(k, k.target.f32, shape, pixels.value):
                windows = [origin + (sources + n).load_scalar() for n in strip.numbers]
                direct.add_run(sums, windows, run, self.group, first_vector)
                results = [self.products + (targets + n).load_scalar() for n in strip.numbers]
                with k.when(run > 0):
                    for i, j, total in sums:
                        total.value += (results[i] + j * k.lanes).load()
                for i, j, total in sums:
                    (results[i] + j * k.lanes).store(total.value)

    def _transform_input(self, tile: Index) -> None:
        k, down, across = self.k, self.plan.down, self.plan.across
        length = across.phases * self.plan.image.channels  # phases across lie side by side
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
        k, shape, width = self.k, self.plan.tile, self.panels.nr
        size, tiles = self.depth * width, ceil_div(self.band.mc, shape.mr)
        streams = self.panels.nbytes > k.target.budgets.resident
        for element in k.range(self.elements):
            matrix = weights + element * size
            for strip, _, tile in tile_loop(k, k.target.f32, shape, count, padded=True):
                row = strip.first
                first = self.inputs + (element * self.input_plane + row * self.input_stride)
                ahead = Prefetch.shared(
                    matrix + size, self.depth, 4 * width, row // shape.mr, tiles
                )
                rows = [first + i * self.input_stride for i in range(shape.mr)]
                tile.accumulate(self.depth, rows, matrix, ahead if streams else None)
                tile.store(self.products + (element * self.product_plane + row * width), width)

    def _finish(self, panel: Index, is_direct: IrValue) -> None:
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
        places = self.direct.places

        def finish_tile(line: Index, column: Index, origin: Index) -> None:
            inside = self._inside(line, column)
            for lane in k.range(0, channels, k.lanes):
                channel = panel * stride + lane
                sums = self._sums(line * band.width + column, lane, channel, inside, is_direct)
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

    def _sums(
        self,
        tile: Index,
        lane: Index,
        channel: Index,
        inside: Sequence[IrValue],
        is_direct: IrValue,
    ) -> list[IrValue]:
        """One vector of channels, for each pixel of a tile."""
        k, down, across = self.k, self.plan.down, self.plan.across
        first = self.products + (tile * self.panels.nr + lane)
        sums = Tile(k, k.target.f32, TileShape(len(inside), 1))

        def assign(values: Sequence[IrValue]) -> None:
            for (_, _, total), value in zip(sums, values, strict=True):
                total.value = value

        with k.when(is_direct):
            sums.load(first, self.product_plane)
        with k.when(~is_direct):
            columns = (
                [
                    (first + (i * across.inputs + j) * self.product_plane).load()
                    for i in range(down.inputs)
                ]
                for j in range(across.inputs)
            )
            assign(values := list(_in_both_directions(down.backward, across.backward, columns)))
            with k.when(~_is_sound(values, inside)):
                assign(self.direct.of_tile(tile, self.group, channel // k.lanes))
        return [total.value for _, _, total in sums]
