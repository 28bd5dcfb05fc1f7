"""The gradient of a convolution's weights: a product that sums over the pixels."""

import math

from jaxgraph.graph import DType, Op
from jaxgraph.kernels.cpu.conv.band import Band
from jaxgraph.kernels.cpu.conv.narrow_gradient import NarrowGradient
from jaxgraph.kernels.cpu.elementwise.second_pass import adding_shares
from jaxgraph.kernels.cpu.expr.from_jaxpr import converted
from jaxgraph.kernels.cpu.expr.nodes import Expr, placeholder
from jaxgraph.kernels.cpu.gemm.epilogue import Epilogue
from jaxgraph.kernels.cpu.gemm.panels import Panels
from jaxgraph.kernels.cpu.gemm.product import float_dot
from jaxgraph.kernels.cpu.gemm.tile import Dot, Tile, choose_tile
from jaxgraph.kernels.cpu.image import Image, as_pixels, as_taps, window_of
from jaxgraph.kernels.cpu.kernel import KernelBuilder
from jaxgraph.kernels.cpu.loops import extent, my_share
from jaxgraph.kernels.cpu.region import Region
from jaxgraph.kernels.cpu.scope import Scope
from jaxgraph.kernels.cpu.summation import BlockSums
from jaxgraph.kernels.cpu.target.host import Target
from jaxgraph.kernels.cpu.vector.ir import Index, ceil_div, round_up
from jaxgraph.kernels.cpu.vector.pointer import Pointer
from jaxgraph.kernels.step import Step

_PIXELS_PER_BLOCK = 64
_MAX_CHANNELS = 128
_TASKS_PER_THREAD = 4


def weight_gradient(scope: Scope, op: Op) -> list[Step]:
    region, target, (output,) = Region(scope, op), scope.target, op.outputs
    operands = [as_pixels(op, region.read(t), op.attrs["groups"]) for t in op.inputs[:2]]
    large, small = operands if op.kind == "ConvolutionBackwardWeights" else operands[::-1]
    (groups, batch, *_, channels), filters = large.shape, small.shape[-1]
    dot = float_dot(scope, op) if batch % 2 == 0 else Dot.F32
    if dot is Dot.BF16:
        large, small = _paired(large), _paired(small)
    # Lanes run along whichever side fills them better.
    dense = groups * channels * ceil_div(filters, target.lanes)
    is_narrow = 3 * filters * ceil_div(groups * channels, target.lanes) <= dense
    image = Image(large, window_of(op), small.shape[2:5])
    method = (NarrowGradient if is_narrow else _Method)(target, image, small, dot)

    # Too few tasks for the threads: each takes a share of the pixels, and the shares are added.
    splits = min(method.band.blocks, ceil_div(target.threads * _TASKS_PER_THREAD, method.tasks))
    order = 0, *(axis + 1 for axis in scope.orders[output.id])
    shares = output if splits == 1 else scope.fresh(DType.f32, splits, *output.shape, order=order)
    k = scope.kernel(shares)
    method.write(k, as_taps(op, scope.store(placeholder(0, (splits, *output.shape)), shares)))
    steps = [k.finish(region.ops, ("dw" if is_narrow else "conv") + "_weights" + dot.suffix)]
    if splits > 1:
        total = scope.store(placeholder(0, output.shape), output)
        steps.append(adding_shares(scope, shares, total).finish([op], "eltwise"))
    return region.claim(*steps)


def _paired(pixels: Expr) -> Expr:
    """Half as many images, each of whose words holds the bf16 values of two. Taps move both."""
    half = pixels.shape[1] // 2
    low, high = (
        converted(pixels.slice(1, first, half), DType.bf16).apply("bitcast", kind="int")
        for first in (0, half)
    )
    return low.apply("shift_right_logical", 16).apply("or", high).apply("bitcast", kind="float")


class _Method:
    """Lanes run along the filters, and a tile's rows are input channels."""

    def __init__(self, target: Target, image: Image, small: Expr, dot: Dot) -> None:
        window, (groups, *grid, channels), filters = (
            image.window,
            image.pixels.shape,
            small.shape[-1],
        )
        # Each slice of the channels is a group of its own, whose sums stay in L2.
        most = min(
            max(target.l2 // 3 // (math.prod(window.kernel) * 16 * target.lanes), 16), _MAX_CHANNELS
        )
        chunk = max(n for n in range(1, min(channels, most) + 1) if channels % n == 0)
        chunk = channels if chunk < 8 else chunk
        slices = channels // chunk
        pixels = image.pixels.reshape(groups, *grid, slices, chunk).transpose(0, 5, 1, 2, 3, 4, 6)
        image = Image(pixels.reshape(-1, *grid, chunk), window, image.positions).flattened()
        lines = small.reshape(groups, 1, -1, image.positions[2], filters).swapped
        lines = lines.broadcast((groups, slices, *lines.shape[2:])).reshape(-1, *lines.shape[2:])
        # Few channels would make a short tile, so those of the taps across join them.
        self.across = (
            window.kernel[2] if window.spans[2] * chunk <= 24 and window.dilations[2] == 1 else 1
        )
        self.rows, self.runs = self.across * chunk, math.prod(window.kernel) // self.across
        self.panels = Panels(
            [lines], Dot.F32, choose_tile(target, self.rows, filters), target.lanes
        )
        self.band = Band(image, Dot.F32, _PIXELS_PER_BLOCK, target.lanes)
        self.dot, self.tasks = dot, self.panels.batch * self.panels.count

    def write(self, k: KernelBuilder, result: Expr) -> None:
        """`result` is [shares, groups, taps, filters, channels]."""
        band, panels, (splits, groups, _, filters, _) = self.band, self.panels, result.shape
        image, width = band.image, panels.width
        tiles = self.tasks * self.runs * ceil_div(self.rows, panels.tile.rows)
        cycles = tiles * image.rows * panels.tile.cycles(k.target)
        split, group, panel = k.tasks(splits, panels.batch, panels.count, cycles=cycles)
        size = round_up(self.rows, panels.tile.rows) * self.runs * width
        sums = BlockSums(k, size, ceil_div(band.blocks, splits), band.block_rows)
        gradients = k.scratch(DType.f32, band.block_rows * width)

        for block in my_share(k, split, splits, band.blocks):
            band.stage(k, group, block, stale=True)
            first_line, lines, first_column, columns = band.locate(k, block)
            for line in k.range(lines):
                destination, prefix = (
                    gradients + line * (band.width * width),
                    [group, first_line + line],
                )
                panels.fill(k, destination, 0, prefix, (panel, 1), (first_column, columns))
            self._add_block(k, sums.sums, gradients, lines, columns)
            sums.end_block(block)

        result = result.reshape(splits, groups, self.runs, self.across, filters, -1, image.channels)
        result = result.transpose(0, 1, 5, 3, 6, 2, 4).reshape(-1, self.rows * self.runs, filters)
        spans = (0, result.shape[1]), (panel * width, extent(k, panel * width, width, filters))
        Epilogue(result).from_scratch(
            k, sums.finished(), width, split * panels.batch + group, *spans
        )

    def _add_block(
        self, k: KernelBuilder, sums: Pointer, gradients: Pointer, lines: Index, columns: Index
    ) -> None:
        """`sums` is [row][run][filter]."""
        band, shape, width = self.band, self.panels.tile, self.panels.width
        stride = band.image.window.strides[2] * band.image.channels
        for run in k.range(self.runs):
            offset = band.tap_offset(run * self.across)
            for row in k.range(0, self.rows, shape.rows):
                tile, own_sums = Tile(k, self.dot, shape), sums + (row * self.runs + run) * width
                tile.load(own_sums, self.runs * width)
                for line in k.range(lines):
                    pixel = band.row(line * band.width) + (offset + row)
                    rows = [pixel + i for i in range(shape.rows)]
                    panel_line = gradients + line * (band.width * width)
                    tile.accumulate(columns, rows, panel_line, stride=stride)
                tile.store(own_sums, self.runs * width)
