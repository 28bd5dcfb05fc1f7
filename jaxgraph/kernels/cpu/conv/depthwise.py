"""Depthwise convolution, with the pointwise convolutions before and after it.

The kernel walks down the image. A ring holds the few input rows under the window, so the wide
tensors in the middle of an inverted residual block never leave the cache.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from jaxgraph.graph import DType, Op, Tensor
from jaxgraph.kernels.cpu.conv.band import pack_row
from jaxgraph.kernels.cpu.conv.phases import Phase
from jaxgraph.kernels.cpu.elementwise.chain import write_without_sums
from jaxgraph.kernels.cpu.expr.nodes import VALUE, Expr
from jaxgraph.kernels.cpu.gemm.epilogue import Epilogue, finished_vectors
from jaxgraph.kernels.cpu.gemm.lhs import Matrix, RowBlock, Runs
from jaxgraph.kernels.cpu.gemm.panels import Panels
from jaxgraph.kernels.cpu.gemm.rhs import Packed
from jaxgraph.kernels.cpu.gemm.tile import tile_loop
from jaxgraph.kernels.cpu.image import Image
from jaxgraph.kernels.cpu.kernel import KernelBuilder, Lanes
from jaxgraph.kernels.cpu.loops import live, odd_lines
from jaxgraph.kernels.cpu.scope import CpuScope
from jaxgraph.kernels.cpu.summation import run_length
from jaxgraph.kernels.cpu.target.description import Target
from jaxgraph.kernels.cpu.target.microkernel import TileShape
from jaxgraph.kernels.cpu.vector import math as fn
from jaxgraph.kernels.cpu.vector.indices import ceil_div, round_up, unravel
from jaxgraph.kernels.cpu.vector.ir import Count, Index, IrValue, Variable
from jaxgraph.kernels.cpu.vector.pointer import LINE, Pointer
from jaxgraph.kernels.step import Step

_UNROLLED_TAPS = 9
_PIXELS = 8  # whose sums are under way together, which hides the latency of each


@dataclass(frozen=True)
class Pointwise:
    op: Op
    panels: Panels
    result: Expr  # [1, pixels, channels], from its sums


@dataclass(frozen=True)
class DepthwiseChain:
    """A pixel of `image` may hold several inputs for each channel of `result`: [input][channel]."""

    op: Op  # the depthwise one
    image: Image  # what the window slides over; with `expand`, only its shape counts
    weights: Expr  # [groups, taps, outputs, inputs]
    result: Expr  # [1, pixels, channels], from the window's value
    source: Expr | None = None  # [1, pixels, channels], which `expand` reads
    expand: Pointwise | None = None
    project: Pointwise | None = None

    @property
    def pointwise(self) -> list[Pointwise]:
        return [part for part in (self.expand, self.project) if part]

    def in_phase(self, phase: Phase) -> "DepthwiseChain":
        weights, result = phase.of_weights(self.weights), phase.of_output(self.result)
        return replace(self, image=phase.image, weights=weights, result=result)

    def cycles(self, target: Target) -> float:
        image, costs = self.image, target.costs
        products = image.channels * (math.prod(image.window.kernel) + costs.tile_start_steps)
        products += sum(part.panels.steps * part.panels.columns for part in self.pointwise)
        return image.rows * products / target.lanes / costs.multiplies


@dataclass(frozen=True)
class _Packing:
    taps: Tensor  # [vectors of channels][taps][inputs][lanes]
    pointwise: Mapping[int, Packed]  # by op id


def write_depthwise(
    k: KernelBuilder, scope: CpuScope, chain: DepthwiseChain, parts: Sequence[Phase]
) -> list[Step]:
    """Gives the steps that pack the weights."""
    pointwise = {
        x.op.id: Packed(scope, x.op, x.panels, Runs(x.panels.steps)) for x in chain.pointwise
    }
    steps = [step for packed in pointwise.values() for step in packed.packing]
    for phase in parts:
        if phase.is_empty:
            write_without_sums(k, phase.of_output(chain.result))
            continue
        part = chain.in_phase(phase)
        taps = part.weights.transpose(0, 2, 1, 3).reshape(1, 1, part.result.shape[-1], -1)
        step, packed = Panels([taps], k.target.f32, TileShape(1, 1), k.lanes).pack(scope, chain.op)
        _write(k, part, _Packing(packed, pointwise))
        steps.append(step)
    return steps


def _write(k: KernelBuilder, chain: DepthwiseChain, packing: _Packing) -> None:
    image, window = chain.image, chain.image.window
    planes, height, width = image.positions
    images, span, down = image.pixels.shape[1] * planes, window.spans[1], window.strides[1]
    # Each band repeats the rows that it shares with the one above, so bands stay tall.
    bands = min(
        ceil_div(k.target.threads * k.target.costs.depthwise_tasks_per_thread, images),
        ceil_div(height * down, 8 * span),
    )
    even = k.target.threads // math.gcd(k.target.threads, images)  # bands that all share equally
    fewest = ceil_div(k.target.threads, images)
    band_height = ceil_div(height, min(height, max(bands // even * even or bands, fewest)))
    plane, band = k.tasks(images, ceil_div(height, band_height), cycles=chain.cycles(k.target))
    ring, top = _Ring(k, chain, packing, plane), band * band_height

    filled = Variable(k.lift(top * down))
    for line in k.range(top, k.min(top + band_height, height)):
        for row in k.range(k.max(filled.value, line * down), line * down + span):
            ring.fill(row)
        filled.value = k.lift(line * down + span)
        _finish_line(k, chain, packing, ring, line, (plane * height + line) * width)


class _Ring:
    """The padded input rows under the window: [tap in depth][row modulo span][column][channel]."""

    def __init__(
        self, k: KernelBuilder, chain: DepthwiseChain, packing: _Packing, plane: Index
    ) -> None:
        self.k, self.chain, self.packing = k, chain, packing
        image, window = chain.image, chain.image.window
        self.image_number, self.depth = unravel(plane, (0, image.positions[0]))
        self.columns = (image.positions[2] - 1) * window.strides[2] + window.spans[2]
        self.pixel_words = image.channels
        if chain.expand:
            self.columns = max(self.columns, window.pads_begin[2] + image.pixels.shape[4])
            self.pixel_words = chain.expand.panels.count * chain.expand.panels.nr
        if 4 * self.pixel_words % (8 * LINE) == 0:  # or a window would lie in a few sets of L1
            self.pixel_words = odd_lines(self.pixel_words)
        self.row_words = round_up(self.columns * self.pixel_words, k.lanes)
        self.memory = k.scratch(DType.f32, window.kernel[0] * window.spans[1] * self.row_words)

    def row(self, tap: Index, number: Index) -> Pointer:
        span = self.chain.image.window.spans[1]
        return self.memory + (tap * span + number % span) * self.row_words

    def fill(self, number: Index) -> None:
        k, image, window = self.k, self.chain.image, self.chain.image.window
        if not (self.chain.expand and self.chain.source):
            for tap in k.range(window.kernel[0]):
                depth = self.depth * window.strides[0] + tap * window.dilations[0]
                place = 0, self.image_number, depth, number, 0
                pack_row(
                    k,
                    image,
                    k.target.f32,
                    self.row(tap, number),
                    place,
                    self.columns,
                    self.pixel_words,
                )
            return
        (height, width), (_, above, left) = image.pixels.shape[3:5], window.pads_begin
        memory, inside = self.row(0, number), k.lift(number - above).compare("ult", "", height)
        before = 0, k.select(inside, left, self.columns)
        for start, stop in (before, (left + width, self.columns)):
            for word in k.range(start * self.pixel_words, stop * self.pixel_words, k.lanes):
                (memory + word).store(k.zeros)

        def keep(pixel: Index, channel: Index, value: IrValue) -> None:
            (memory + ((left + pixel) * self.pixel_words + channel)).store(value)

        with k.when(inside):
            source = Matrix(self.chain.source, self.chain.expand.panels, width)
            line = source.pack(k, 0, self.image_number * height + number - above)
            _multiply_line(k, self.chain.expand, self.packing, line, keep)


def _multiply_line(
    k: KernelBuilder,
    part: Pointwise,
    packing: _Packing,
    line: RowBlock,
    keep: Callable[[Index, Index, IrValue], None] = lambda *_: None,
) -> None:
    """`keep` gets each finished vector, after its pixel in the line and its first channel."""
    panels, rhs = part.panels, packing.pointwise[part.op.id]
    all_panels = partial(k.range, panels.count)
    for strip, panel, tile in tile_loop(k, panels.microkernel, panels.tile, line.count, all_panels):
        tile.accumulate(panels.steps, line.of(strip), rhs.panel(k, 0, panel))
        finished = finished_vectors(k, tile, part.result, panels, 0, panel, line.indices(strip))
        for i, channel, value in finished:
            keep(strip.numbers[i], channel, value)


def _finish_line(
    k: KernelBuilder,
    chain: DepthwiseChain,
    packing: _Packing,
    ring: _Ring,
    line: Index,
    first: Index,
) -> None:
    width, channels = chain.image.positions[2], chain.result.shape[-1]
    is_transposed = not chain.project and Epilogue(chain.result).is_transposed
    microkernel = chain.project.panels.microkernel if chain.project else k.target.f32
    stride = round_up(channels, k.lanes)
    kept = k.scratch(microkernel.lhs, width * stride if chain.project or is_transposed else 0)
    for pixel, channel, count, value in _slide(k, chain, packing, ring, line):
        if not is_transposed:
            index = [0, first + pixel, channel]
            value = k.evaluate(chain.result, index, Lanes(-1, count), {VALUE: value})
        if chain.project or is_transposed:  # the unused half of a last word must be zero
            memory = kept + (pixel * stride + channel)
            memory.store(
                k.select(k.mask(count if channels % microkernel.per_word else None), value, 0.0)
            )
    if is_transposed:
        Epilogue(chain.result).from_scratch(k, kept, stride, 0, (first, width), (0, channels))
    if chain.project:
        pixels = RowBlock(
            first, width, lambda pixel: (kept + pixel * stride).view(microkernel.word)
        )
        _multiply_line(k, chain.project, packing, pixels)


def _slide(
    k: KernelBuilder, chain: DepthwiseChain, packing: _Packing, ring: _Ring, line: Index
) -> Iterator[tuple[Index, Index, Count, IrValue]]:
    """The window's value at each pixel of a line, for each vector of channels.

    Several pixels go together, so that LLVM loads each input that they share only once.
    """
    window, width, channels = chain.image.window, chain.image.positions[2], chain.result.shape[-1]
    (deep, tall, wide), inputs = window.kernel, chain.image.channels // channels
    terms = deep * tall * wide * inputs
    element = "double" if terms > run_length(terms) else "float"  # a long sum would drift in f32
    group = ceil_div(width, ceil_div(width, _PIXELS))
    pixel_step, tap_step = (n[2] * ring.pixel_words for n in (window.strides, window.dilations))
    for start in k.range(0, width, group):
        start = k.min(start, width - group)  # the last group overlaps the one before
        for channel in k.range(0, channels, k.lanes):
            sums = [Variable(k.zeros.cast("fpext", element)) for _ in range(group)]
            for run in _taps(k, deep * tall, deep * tall * wide):
                down = line * window.strides[1] + run % tall * window.dilations[1]
                row = ring.row(run // tall, down) + (start * pixel_step + channel)
                for part in k.range(inputs):
                    for tap in _taps(k, wide, wide):
                        at = channel * (deep * tall * wide) + (run * wide + tap) * k.lanes
                        weight = (k.buffer(packing.taps) + (at * inputs + part * k.lanes)).load()
                        for n, total in enumerate(sums):
                            pixel = row + part * channels + (n * pixel_step + tap * tap_step)
                            x, w = (v.cast("fpext", element) for v in (pixel.load(), weight))
                            total.value = fn.fma(x, w, total.value)
            for n, total in enumerate(sums):
                yield (
                    start + n,
                    channel,
                    live(k, channel, channels),
                    total.value.cast("fptrunc", "float"),
                )


def _taps(k: KernelBuilder, count: int, unrolled_size: int) -> Iterable[Index]:
    return range(count) if unrolled_size <= _UNROLLED_TAPS else k.range(count)
