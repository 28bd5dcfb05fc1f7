"""The gradient of the weights with lanes along the filters, and input channels as a tile's rows."""

import math
from collections.abc import Sequence

from jaxgraph.kernels.cpu.conv.band import Band, PixelBlock
from jaxgraph.kernels.cpu.expr.nodes import Expr
from jaxgraph.kernels.cpu.gemm.panels import Panels
from jaxgraph.kernels.cpu.gemm.tile import tile_loop
from jaxgraph.kernels.cpu.image import Image
from jaxgraph.kernels.cpu.kernel import KernelBuilder
from jaxgraph.kernels.cpu.target.description import Target
from jaxgraph.kernels.cpu.target.microkernel import MicroKernel
from jaxgraph.kernels.cpu.vector.indices import round_up
from jaxgraph.kernels.cpu.vector.ir import Index
from jaxgraph.kernels.cpu.vector.pointer import Pointer

_FEW_CHANNELS = 24  # with those of the taps across, which then join them in a tile
_LEAST_SLICE = 8  # channels


class WideGradient:
    name = "conv_weights"

    def __init__(self, target: Target, image: Image, small: Expr, microkernel: MicroKernel) -> None:
        window, filters, costs = image.window, small.shape[-1], target.costs
        groups, *grid, channels = image.pixels.shape
        # Each slice of the channels is a group of its own, whose sums stay in L2.
        channel_bytes = math.prod(window.kernel) * 16 * target.lanes
        most = min(
            max(target.budgets.kept_between_lines // channel_bytes, 2 * _LEAST_SLICE),
            costs.gradient_channels,
        )
        size = max(n for n in range(1, min(channels, most) + 1) if channels % n == 0)
        size = channels if size < _LEAST_SLICE else size
        slices = channels // size
        pixels = image.pixels.reshape(groups, *grid, slices, size).transpose(0, 5, 1, 2, 3, 4, 6)
        image = Image(pixels.reshape(-1, *grid, size), window, image.positions).flattened()
        lines = small.reshape(groups, 1, -1, image.positions[2], filters).swapped
        lines = lines.broadcast((groups, slices, *lines.shape[2:])).reshape(-1, *lines.shape[2:])
        joins_taps = window.spans[2] * size <= _FEW_CHANNELS and window.dilations[2] == 1
        self._across = window.kernel[2] if joins_taps else 1
        self._channels, self._runs = self._across * size, math.prod(window.kernel) // self._across
        self._microkernel = microkernel
        self._panels = panels = Panels.for_rows([lines], target.f32, target.lanes, self._channels)
        self.band = Band(image, target.f32, costs.gradient_block_pixels, target.lanes)
        self.grid, self.pitch = (panels.batch, panels.count), panels.nr
        self.rows = round_up(self._channels, panels.tile.mr) * self._runs
        tiles = math.prod(self.grid) * self.rows // panels.tile.mr
        self.cycles = tiles * image.rows * microkernel.cycles(panels.tile)

    def add_block(
        self,
        k: KernelBuilder,
        sums: Pointer,
        gradients: Pointer,
        block: PixelBlock,
        task: Sequence[Index],
    ) -> None:
        """`sums` is [channel][run][filter]."""
        band, shape, nr, (group, panel) = self.band, self._panels.tile, self.pitch, task
        for line in k.range(block.lines):
            memory, prefix = gradients + line * (band.width * nr), [group, block.first_line + line]
            self._panels.fill(k, memory, 0, prefix, (panel, 1), (block.first_column, block.columns))
        stride = band.image.window.strides[2] * band.image.channels
        for run in k.range(self._runs):
            offset = band.tap_offset(run * self._across)
            for strip, _, tile in tile_loop(
                k, self._microkernel, shape, self._channels, padded=True
            ):
                own_sums = sums + (strip.first * self._runs + run) * nr
                tile.load(own_sums, self._runs * nr)
                for line in k.range(block.lines):
                    pixel = block.windows.row(line * band.width) + (offset + strip.first)
                    rows = [pixel + i for i in range(shape.mr)]
                    tile.accumulate(
                        block.columns, rows, gradients + line * (band.width * nr), stride=stride
                    )
                tile.store(own_sums, self._runs * nr)

    def arranged(self, result: Expr) -> Expr:
        (splits, groups, _, filters, _), size = result.shape, self.band.image.channels
        result = result.reshape(splits, groups, self._runs, self._across, filters, -1, size)
        return result.transpose(0, 1, 5, 3, 6, 2, 4).reshape(
            -1, self._channels * self._runs, filters
        )
