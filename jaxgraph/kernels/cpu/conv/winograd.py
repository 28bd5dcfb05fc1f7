"""Convolution by Winograd's method in f32.

An inf, a NaN or the rounding error of an outlier would spread over its whole tile. So such a
tile is computed again directly, and they reach just the outputs that they reach in the direct form.
A whole block is computed directly where many of its tiles look like that, and for filters that
need the direct form.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from jaxgraph.graph import DType
from jaxgraph.kernels.cpu.conv.cook_toom import Transform
from jaxgraph.kernels.cpu.conv.layer import Layer
from jaxgraph.kernels.cpu.conv.winograd_direct import DirectForm, Filters
from jaxgraph.kernels.cpu.conv.winograd_plan import WinogradPlan, plan_winograd
from jaxgraph.kernels.cpu.conv.winograd_tiles import TileWriter, by_vectors
from jaxgraph.kernels.cpu.gemm.epilogue import Epilogue
from jaxgraph.kernels.cpu.gemm.method import Method
from jaxgraph.kernels.cpu.gemm.panels import Panels
from jaxgraph.kernels.cpu.gemm.tile import Tile, tile_loop
from jaxgraph.kernels.cpu.image import Image
from jaxgraph.kernels.cpu.kernel import KernelBuilder
from jaxgraph.kernels.cpu.loops import split_range
from jaxgraph.kernels.cpu.scope import CpuScope
from jaxgraph.kernels.cpu.target.microkernel import TileShape
from jaxgraph.kernels.cpu.vector import math as fn
from jaxgraph.kernels.cpu.vector.ir import Index, IrValue, Variable
from jaxgraph.kernels.cpu.vector.pointer import Pointer
from jaxgraph.kernels.step import Step

_NEGLIGIBLE = 1 / 64  # a pixel's largest channel, against the mean size of the tile's values
_SAMPLES = 8  # tiles of a block, at most, that tell whether it is worth transforming


def winograd_method(scope: CpuScope, image: Image, layer: Layer) -> Method | None:
    if not (plan := plan_winograd(scope, image, layer, scope.target.f32, Transform.options)):
        return None
    cycles = plan.cycles / scope.costs.winograd_margin
    return Method("winograd", cycles, partial(_write, scope, plan, layer))


def _write(
    scope: CpuScope, plan: WinogradPlan, layer: Layer, k: KernelBuilder, epilogue: Epilogue
) -> list[Step]:
    """Write the kernel, and give the steps that pack its weights."""
    filters = Filters([layer.weights], k.target.f32, TileShape(1, 1), k.lanes)
    pack_direct, direct = filters.pack(scope, layer.op)
    transformed = plan.transformed(by_vectors(scope.load(direct), filters))
    panels = Panels([transformed], k.target.f32, plan.tile, k.lanes)
    pack, weights = panels.pack(scope, layer.op)
    _WinogradWriter(k, plan, epilogue, panels, filters, k.buffer(direct)).write(k.buffer(weights))
    return [pack_direct, pack]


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


class _WinogradWriter(TileWriter):
    def __init__(
        self,
        k: KernelBuilder,
        plan: WinogradPlan,
        epilogue: Epilogue,
        panels: Panels,
        filters: Filters,
        packed_filters: Pointer,
    ) -> None:
        super().__init__(k, plan, epilogue, panels)
        self.direct = DirectForm(k, plan, filters, packed_filters, self.tiles)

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
            self._finish(panel, partial(self._sums, is_direct))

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
        most = self.band.mc * len(self.plan.places) + 1
        sources, targets = (k.scratch(DType.s32, most) for _ in range(2))
        origin, pixels = replace(self.tiles.row(0), offset=0), Variable(k.lift(0))
        for tile in k.range(count):  # list the pixels inside the image
            rows, columns = self._size_inside(tile // self.band.width, tile % self.band.width)
            for n in k.range(len(self.plan.places)):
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

    def _sums(
        self,
        is_direct: IrValue,
        tile: Index,
        lane: Index,
        channel: Index,
        inside: Sequence[IrValue],
    ) -> list[IrValue]:
        k, first = self.k, self.products + (tile * self.panels.nr + lane)
        sums = Tile(k, k.target.f32, TileShape(len(inside), 1))

        def assign(values: Sequence[IrValue]) -> None:
            for (_, _, total), value in zip(sums, values, strict=True):
                total.value = value

        with k.when(is_direct):
            sums.load(first, self.product_plane)
        with k.when(~is_direct):
            assign(values := self._transformed_back(tile, lane))
            with k.when(~_is_sound(values, inside)):
                assign(self.direct.of_tile(tile, self.group, channel // k.lanes))
        return [total.value for _, _, total in sums]
