"""The gradient of the weights where a group has few filters, as in a depthwise convolution.

Lanes run along the input channels of all groups, and each filter's gradient is repeated to match.
"""

import math

from jaxgraph.graph import DType
from jaxgraph.kernels.cpu.conv.band import Band
from jaxgraph.kernels.cpu.expr.nodes import Expr
from jaxgraph.kernels.cpu.gemm.epilogue import Epilogue
from jaxgraph.kernels.cpu.gemm.pack import Words
from jaxgraph.kernels.cpu.gemm.tile import Dot
from jaxgraph.kernels.cpu.image import Image, side_by_side
from jaxgraph.kernels.cpu.kernel import KernelBuilder
from jaxgraph.kernels.cpu.loops import my_share
from jaxgraph.kernels.cpu.summation import BlockSums, run_length
from jaxgraph.kernels.cpu.target.host import Target
from jaxgraph.kernels.cpu.vector.ir import Index, Variable, ceil_div, round_up
from jaxgraph.kernels.cpu.vector.pointer import Pointer

_MIN_PIXELS = 32  # in a block
_TAPS = 12  # summed together, in registers


class NarrowGradient:
    tasks = 1  # for each share of the pixels

    def __init__(self, target: Target, image: Image, small: Expr, dot: Dot) -> None:
        self.dot, self.filters = dot, small.shape[-1]
        groups, *grid, channels = image.pixels.shape
        pixels = image.pixels.transpose(1, 2, 3, 4, 0, 5).reshape(1, *grid, groups * channels)
        self.pitch = round_up(groups * channels, target.lanes)
        wanted = max(_MIN_PIXELS, target.l2 // 16 // (self.pitch * (1 + self.filters)))
        self.band = Band(Image(pixels, image.window, image.positions), Dot.F32, wanted, 1)
        # [filter, line, column, channel]
        self.lines = (
            side_by_side(small, channels)
            .reshape(-1, image.positions[2], self.filters, groups * channels)
            .transpose(2, 0, 1, 3)
        )

    def write(self, k: KernelBuilder, result: Expr) -> None:
        """`result` is [shares, groups, taps, filters, channels]."""
        band, (splits, _, taps, filters, _) = self.band, result.shape
        cycles = band.image.rows * self.pitch / k.lanes * filters * (taps / 2 + 4)
        (split,) = k.tasks(splits, cycles=cycles)
        sums = BlockSums(
            k, filters * taps * self.pitch, ceil_div(band.blocks, splits), band.block_rows
        )
        gradients = k.scratch(DType.f32, band.block_rows * self.pitch)
        run = max(1, run_length(band.image.rows) // band.width)  # of lines
        for block in my_share(k, split, splits, band.blocks):
            band.stage(k, 0, block, stale=True)
            first_line, lines, first_column, columns = band.locate(k, block)
            for number in k.range(filters):
                for line in k.range(lines):
                    words = Words(k, self.lines, Dot.F32, [number, first_line + line])
                    destination = gradients + line * (band.width * self.pitch)
                    words.to_rows(destination, self.pitch, first_column, columns)
                own_sums = sums.sums + number * (taps * self.pitch)
                for line in k.range(0, lines, run):
                    some = line, k.min(line + run, lines)
                    self._add_lines(k, own_sums, gradients, some, columns)
            sums.end_block(block)
        result = result.transpose(0, 3, 2, 1, 4).reshape(splits, filters * taps, -1)
        spans = (0, filters * taps), (0, result.shape[-1])
        Epilogue(result).from_scratch(k, sums.finished(), self.pitch, split, *spans)

    def _add_lines(
        self,
        k: KernelBuilder,
        sums: Pointer,
        gradients: Pointer,
        lines: tuple[Index, Index],
        columns: Index,
    ) -> None:
        """`sums` is [tap][channel]."""
        band, taps = self.band, math.prod(self.band.image.window.kernel)
        stride = band.image.window.strides[2] * band.image.channels
        together = ceil_div(taps, ceil_div(taps, _TAPS))
        for channel in k.range(0, self.pitch, k.lanes):
            for first in range(0, taps, together):
                totals = {tap: Variable(Dot.F32.zero(k)) for tap in range(taps)[first:][:together]}
                for line in k.range(*lines):
                    pixels = band.row(line * band.width) + channel
                    for column in k.range(columns):
                        at = (line * band.width + column) * self.pitch + channel
                        gradient = (gradients + at).load()
                        for tap, total in totals.items():
                            pixel = (pixels + column * stride + band.tap_offset(tap)).load()
                            total.value = self.dot.add_product(total.value, pixel, gradient)
                for tap, total in totals.items():
                    destination = sums + (tap * self.pitch + channel)
                    destination.store(destination.load() + total.value)
