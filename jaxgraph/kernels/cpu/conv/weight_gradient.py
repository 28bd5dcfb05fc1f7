"""The gradient of a convolution's weights: a product that sums over the pixels."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Protocol

from jaxgraph.graph import DType, Op
from jaxgraph.kernels.candidate import Candidate
from jaxgraph.kernels.cpu.conv.band import Band, PixelBlock
from jaxgraph.kernels.cpu.conv.narrow_gradient import NarrowGradient
from jaxgraph.kernels.cpu.conv.wide_gradient import WideGradient
from jaxgraph.kernels.cpu.elementwise.second_pass import sum_of_splits
from jaxgraph.kernels.cpu.expr.from_jaxpr import converted
from jaxgraph.kernels.cpu.expr.nodes import Expr, placeholder
from jaxgraph.kernels.cpu.gemm.epilogue import Epilogue
from jaxgraph.kernels.cpu.gemm.product import float_microkernel
from jaxgraph.kernels.cpu.image import Image, as_pixels, as_taps, window_of
from jaxgraph.kernels.cpu.kernel import KernelBuilder
from jaxgraph.kernels.cpu.loops import extent, split_range
from jaxgraph.kernels.cpu.region import Region
from jaxgraph.kernels.cpu.scope import CpuScope
from jaxgraph.kernels.cpu.summation import BlockSums
from jaxgraph.kernels.cpu.target.description import Target
from jaxgraph.kernels.cpu.target.microkernel import MicroKernel
from jaxgraph.kernels.cpu.vector.indices import ceil_div
from jaxgraph.kernels.cpu.vector.ir import Index
from jaxgraph.kernels.cpu.vector.pointer import Pointer
from jaxgraph.kernels.step import Step


class GradientMethod(Protocol):
    """How a task adds up blocks of pixels, as rows of `pitch` sums in its scratch."""

    name: str
    band: Band
    grid: tuple[int, int]  # of tasks for each split of the pixels: by the band's batch, and panel
    rows: int
    pitch: int
    cycles: float

    def add_block(
        self,
        k: KernelBuilder,
        sums: Pointer,
        gradients: Pointer,
        block: PixelBlock,
        task: Sequence[Index],
    ) -> None:
        """`gradients` is scratch for `pitch` values of each of the block's pixels."""

    def arranged(self, result: Expr) -> Expr:
        """From [splits, groups, taps, filters, channels] to [splits and batches, rows, columns]."""


_MethodType = Callable[[Target, Image, Expr, MicroKernel], GradientMethod]


def weight_gradient(scope: CpuScope, op: Op) -> Iterator[Candidate]:
    region, target = Region(scope, op), scope.target
    operands = [as_pixels(op, region.read(t), op.attrs["groups"]) for t in op.inputs[:2]]
    large, small = operands if op.kind == "ConvolutionBackwardWeights" else operands[::-1]
    (groups, batch, *_, channels), filters = large.shape, small.shape[-1]
    microkernel = float_microkernel(scope, op) if batch % 2 == 0 else target.f32
    if not microkernel.is_f32:
        large, small = _two_images_to_a_word(large), _two_images_to_a_word(small)
    image = Image(large, window_of(op), small.shape[2:5])
    # Lanes run along whichever side fills them better.
    wide_vectors = groups * channels * ceil_div(filters, target.lanes)
    is_narrow = 3 * filters * ceil_div(groups * channels, target.lanes) <= wide_vectors
    preferred: _MethodType = NarrowGradient if is_narrow else WideGradient
    other: _MethodType = WideGradient if is_narrow else NarrowGradient
    for make, drawback in ((preferred, ""), (other, "it would fill fewer lanes")):
        method = make(target, image, small, microkernel)
        name = method.name + microkernel.suffix
        yield region.candidate(
            name, partial(_emit, region, op, method, name), method.cycles, drawback
        )


def _emit(region: Region, op: Op, method: GradientMethod, name: str) -> list[Step]:
    """With too few tasks for the threads, each takes some pixels, and their sums are added."""
    scope, (output,) = region.scope, op.outputs
    wanted = scope.target.threads * scope.costs.gradient_tasks_per_thread
    splits = min(method.band.blocks, ceil_div(wanted, math.prod(method.grid)))
    shape, order = (splits, *output.shape), (0, *(axis + 1 for axis in scope.order(output)))
    written = output if splits == 1 else scope.temporary(DType.f32, *shape, order=order)
    k = scope.kernel(written)
    _write(k, method, as_taps(op, scope.store(placeholder(shape), written)))
    steps = [k.finish(region.ops, name)]
    if splits > 1:
        result = scope.store(placeholder(output.shape), output)
        steps.append(sum_of_splits(scope, written, result).step(scope, [op]))
    return steps


def _write(k: KernelBuilder, method: GradientMethod, result: Expr) -> None:
    band, pitch, splits = method.band, method.pitch, result.shape[0]
    split, batch, panel = k.tasks(splits, *method.grid, cycles=method.cycles)
    sums = BlockSums(k, method.rows * pitch, ceil_div(band.blocks, splits), band.mc)
    gradients = k.scratch(DType.f32, band.mc * pitch)
    for number in split_range(k, split, splits, band.blocks):
        block = PixelBlock(band.pack(k, batch, number, stale=True), *band.locate(k, number))
        method.add_block(k, sums.sums, gradients, block, (batch, panel))
        sums.end_block(number)
    result = method.arranged(result)
    rows, columns = (
        (0, result.shape[1]),
        (panel * pitch, extent(k, panel * pitch, pitch, result.shape[2])),
    )
    Epilogue(result).from_scratch(
        k, sums.finished(), pitch, split * method.grid[0] + batch, rows, columns
    )


def _two_images_to_a_word(pixels: Expr) -> Expr:
    """Half as many images, each of whose words holds the bf16 values of two. Taps move both."""
    half = pixels.shape[1] // 2
    low, high = (
        converted(pixels.slice(1, first, half), DType.bf16).apply("bitcast", kind="int")
        for first in (0, half)
    )
    return low.apply("shift_right_logical", 16).apply("or", high).apply("bitcast", kind="float")
