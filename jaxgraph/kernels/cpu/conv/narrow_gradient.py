"""The gradient of the weights where a group has few filters, as in a depthwise convolution.

Lanes run along the input channels of all groups, and each filter's gradient is repeated to match.
"""

import math
from collections.abc import Sequence

from jaxgraph.kernels.cpu.conv.band import Band, PixelBlock
from jaxgraph.kernels.cpu.expr.nodes import Expr
from jaxgraph.kernels.cpu.gemm.pack import Words
from jaxgraph.kernels.cpu.image import Image, side_by_side
from jaxgraph.kernels.cpu.kernel import KernelBuilder
from jaxgraph.kernels.cpu.summation import run_length
from jaxgraph.kernels.cpu.target.description import Target
from jaxgraph.kernels.cpu.target.microkernel import MicroKernel
from jaxgraph.kernels.cpu.vector.indices import ceil_div, round_up
from jaxgraph.kernels.cpu.vector.ir import Index, Variable
from jaxgraph.kernels.cpu.vector.pointer import Pointer

_TAPS = 12  # summed together, in registers


class NarrowGradient:
    name, grid = "dw_weights", (1, 1)

    def __init__(self, target: Target, image: Image, small: Expr, microkernel: MicroKernel) -> None:
        self._microkernel, self._filters = microkernel, small.shape[-1]
        (groups, *grid, channels), self._taps = image.pixels.shape, math.prod(image.window.kernel)
        pixels = image.pixels.transpose(1, 2, 3, 4, 0, 5).reshape(1, *grid, groups * channels)
        self.rows, self.pitch = (
            self._filters * self._taps,
            round_up(groups * channels, target.lanes),
        )
        fitting = target.budgets.gradient_block // (self.pitch * (1 + self._filters))
        wanted = max(target.costs.gradient_block_pixels // 2, fitting)
        self.band = Band(Image(pixels, image.window, image.positions), target.f32, wanted, 1)
        lines = side_by_side(small, channels).reshape(
            -1, image.positions[2], self._filters, groups * channels
        )
        self._lines = lines.transpose(2, 0, 1, 3)  # [filter, line, column, channel]
        vectors = image.rows * self.pitch / target.lanes * self._filters
        self.cycles = vectors * (self._taps / target.costs.multiplies + 4)

    def add_block(
        self,
        k: KernelBuilder,
        sums: Pointer,
        gradients: Pointer,
        block: PixelBlock,
        task: Sequence[Index],
    ) -> None:
        """`sums` is [filter][tap][channel]."""
        band = self.band
        run = max(1, run_length(band.image.rows) // band.width)  # of lines
        for number in k.range(self._filters):
            for line in k.range(block.lines):
                words = Words(k, self._lines, k.target.f32, [number, block.first_line + line])
                memory = gradients + line * (band.width * self.pitch)
                words.to_rows(memory, self.pitch, block.first_column, block.columns)
            own_sums = sums + number * (self._taps * self.pitch)
            for line in k.range(0, block.lines, run):
                self._add_lines(
                    k, own_sums, gradients, block, (line, k.min(line + run, block.lines))
                )

    def arranged(self, result: Expr) -> Expr:
        return result.transpose(0, 3, 2, 1, 4).reshape(result.shape[0], self.rows, -1)

    def _add_lines(
        self,
        k: KernelBuilder,
        sums: Pointer,
        gradients: Pointer,
        block: PixelBlock,
        lines: tuple[Index, Index],
    ) -> None:
        band, taps = self.band, self._taps
        stride = band.image.window.strides[2] * band.image.channels
        together = ceil_div(taps, ceil_div(taps, _TAPS))
        for channel in k.range(0, self.pitch, k.lanes):
            for first in range(0, taps, together):
                totals = {
                    tap: Variable(k.zeros) for tap in range(first, min(first + together, taps))
                }
                for line in k.range(*lines):
                    pixels = block.windows.row(line * band.width) + channel
                    for column in k.range(block.columns):
                        at = (line * band.width + column) * self.pitch + channel
                        gradient = (gradients + at).load()
                        for tap, total in totals.items():
                            pixel = (pixels + column * stride + band.tap_offset(tap)).load()
                            total.value = self._microkernel.multiply_add(
                                total.value, pixel, gradient
                            )
                for tap, total in totals.items():
                    place = sums + (tap * self.pitch + channel)
                    place.store(place.load() + total.value)
