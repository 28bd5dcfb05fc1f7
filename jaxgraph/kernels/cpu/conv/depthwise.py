"""Depthwise convolution, with the pointwise convolutions before and after it.

The kernel walks down the image. A ring holds the few input rows under the window, so the wide
tensors in the middle of an inverted residual block never leave the cache.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from jaxgraph.graph import DType, Op, Tensor
from jaxgraph.kernels.cpu.conv.band import stage_row
from jaxgraph.kernels.cpu.conv.phases import Phase
from jaxgraph.kernels.cpu.elementwise.chain import write_without_sums
from jaxgraph.kernels.cpu.expr.nodes import Expr
from jaxgraph.kernels.cpu.gemm.epilogue import Epilogue, finished_vectors
from jaxgraph.kernels.cpu.gemm.lhs import Matrix
from jaxgraph.kernels.cpu.gemm.nest import tile_rows
from jaxgraph.kernels.cpu.gemm.panels import Panels
from jaxgraph.kernels.cpu.gemm.product import MIN_PRODUCTS
from jaxgraph.kernels.cpu.gemm.rhs import Packed
from jaxgraph.kernels.cpu.gemm.tile import Dot, Tile, TileShape
from jaxgraph.kernels.cpu.image import Image
from jaxgraph.kernels.cpu.kernel import KernelBuilder, Lanes
from jaxgraph.kernels.cpu.loops import live
from jaxgraph.kernels.cpu.scope import Scope
from jaxgraph.kernels.cpu.vector import math as fn
from jaxgraph.kernels.cpu.vector.ir import (
    Count,
    Index,
    IrValue,
    Variable,
    ceil_div,
    round_up,
    unravel,
)
from jaxgraph.kernels.cpu.vector.pointer import Pointer
from jaxgraph.kernels.declined import Declined
from jaxgraph.kernels.step import Step

_UNROLLED_TAPS = 9
_TASKS_PER_THREAD = 8


@dataclass(frozen=True)
class Pointwise:
    weights: Packed
    result: Expr  # [1, pixels, channels], from its sums


@dataclass(frozen=True)
class Chain:
    """A pixel of `image` may hold several inputs for each channel of `result`: [input][channel]."""

    image: Image  # what the window slides over; with `expand`, only its shape counts
    result: Expr  # [1, pixels, channels], from the window's value
    weights: Tensor | None = None  # [vectors of channels][taps][inputs][lanes]
    source: Expr | None = None  # [1, pixels, channels], which `expand` reads
    expand: Pointwise | None = None
    project: Pointwise | None = None


def large_enough(image: Image) -> Image:
    if image.rows * image.channels * math.prod(image.window.kernel) < MIN_PRODUCTS:
        raise Declined("it is too small to repay a kernel")
    return image


def write_phases(
    k: KernelBuilder, scope: Scope, op: Op, chain: Chain, weights: Expr, parts: Sequence[Phase]
) -> list[Step]:
    """`weights` is [groups, taps, outputs, inputs]. Gives the steps that pack them."""
    steps = []
    for phase in parts:
        part = replace(chain, image=phase.image, result=phase.of_output(chain.result))
        if phase.is_empty:
            write_without_sums(k, part.result)
            continue
        taps = (
            phase.of_weights(weights).transpose(0, 2, 1, 3).reshape(1, 1, part.result.shape[-1], -1)
        )
        pack, packed = Panels([taps], Dot.F32, TileShape(1, 1), k.lanes).pack(scope, op)
        _write(k, replace(part, weights=packed))
        steps.append(pack)
    return steps


def _write(k: KernelBuilder, chain: Chain) -> None:
    image, window = chain.image, chain.image.window
    planes, height, width = image.positions
    images, span, down = image.pixels.shape[1] * planes, window.spans[1], window.strides[1]
    # Each band repeats the rows that it shares with the one above, so bands stay tall.
    bands = min(
        ceil_div(k.target.threads * _TASKS_PER_THREAD, images), ceil_div(height * down, 8 * span)
    )
    band_height = ceil_div(height, max(bands, min(height, ceil_div(k.target.threads, images))))
    parts = (part.weights.panels for part in (chain.expand, chain.project) if part)
    products = image.channels * (math.prod(window.kernel) + 8)
    products += sum(panels.steps * panels.columns for panels in parts)
    cycles = image.rows * products / k.lanes / 2
    plane, band = k.tasks(images, ceil_div(height, band_height), cycles=cycles)
    ring, top = _Ring(k, chain, plane), band * band_height

    filled = Variable(k.lift(top * down))
    for line in k.range(top, k.min(top + band_height, height)):
        for row in k.range(k.max(filled.value, line * down), line * down + span):
            ring.fill(row)
        filled.value = k.lift(line * down + span)
        _finish_line(k, chain, ring, line, (plane * height + line) * width)


class _Ring:
    """The padded input rows under the window: [tap in depth][row modulo span][column][channel]."""

    def __init__(self, k: KernelBuilder, chain: Chain, plane: Index) -> None:
        self.k, self.chain, image, window = k, chain, chain.image, chain.image.window
        self.image_number, self.depth = unravel(plane, (0, image.positions[0]))
        self.columns = (image.positions[2] - 1) * window.strides[2] + window.spans[2]
        self.pixel_words = image.channels
        if chain.expand:
            self.columns = max(self.columns, window.pads_begin[2] + image.pixels.shape[4])
            self.pixel_words = chain.expand.weights.panels.count * chain.expand.weights.panels.width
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
                stage_row(k, image, Dot.F32, self.row(tap, number), place, self.columns)
            return
        (height, width), (_, above, left) = image.pixels.shape[3:5], window.pads_begin
        destination, inside = self.row(0, number), k.lift(number - above).compare("ult", "", height)
        before = 0, k.select(inside, left, self.columns)
        for start, stop in (before, (left + width, self.columns)):
            for word in k.range(start * self.pixel_words, stop * self.pixel_words, k.lanes):
                (destination + word).store(Dot.F32.zero(k))
        with k.when(inside):
            source = Matrix(self.chain.source, self.chain.expand.weights.panels, width)
            first, _ = source.stage(k, 0, self.image_number * height + number - above)
            for pixel, channel, value in _pointwise(k, self.chain.expand, source.row, first, width):
                (destination + ((left + pixel) * self.pixel_words + channel)).store(value)


def _pointwise(
    k: KernelBuilder, part: Pointwise, row: Callable[[Index], Pointer], first: Index, count: int
) -> Iterator[tuple[Index, Index, IrValue]]:
    """Each finished vector of one line, with its pixel in the line and its first channel."""
    panels = part.weights.panels
    for start in k.range(0, count, panels.tile.rows):
        numbers = tile_rows(k, start, count, panels.tile.rows)
        for panel in k.range(panels.count):
            tile = Tile(k, panels.dot, panels.tile)
            rows = [row(n) for n in numbers]
            tile.accumulate(panels.steps, rows, part.weights.panel(k, 0, panel))
            indices = [first + n for n in numbers]
            finished = finished_vectors(k, tile, part.result, panels, 0, panel, indices)
            for i, channel, value in finished:
                yield numbers[i], channel, value


def _finish_line(k: KernelBuilder, chain: Chain, ring: _Ring, line: Index, first: Index) -> None:
    width, channels = chain.image.positions[2], chain.result.shape[-1]
    turned = not chain.project and Epilogue(chain.result).turned
    dot = chain.project.weights.panels.dot if chain.project else Dot.F32
    stride = round_up(channels, k.lanes)
    kept = k.scratch(dot.value, width * stride * bool(chain.project or turned))
    for pixel, channel, count, value in _slide(k, chain, ring, line):
        if not turned:
            index = [0, first + pixel, channel]
            value = k.evaluate(chain.result, index, Lanes(-1, count), {0: value})
        if chain.project or turned:  # the unused half of a last word must be zero
            destination = kept + (pixel * stride + channel)
            destination.store(k.select(k.mask(count if channels % dot.pack else None), value, 0.0))
    if turned:
        Epilogue(chain.result).from_scratch(k, kept, stride, 0, (first, width), (0, channels))
    if chain.project:
        for _ in _pointwise(
            k, chain.project, lambda pixel: (kept + pixel * stride).view(dot.word), first, width
        ):
            pass


def _slide(
    k: KernelBuilder, chain: Chain, ring: _Ring, line: Index
) -> Iterator[tuple[Index, Index, Count, IrValue]]:
    """The window's value at each pixel of a line, for each vector of channels.

    Several pixels go together, so that LLVM loads each input that they share only once.
    """
    window, width, channels = chain.image.window, chain.image.positions[2], chain.result.shape[-1]
    (deep, tall, wide), inputs = window.kernel, chain.image.channels // channels
    assert chain.weights
    group = ceil_div(width, ceil_div(width, k.target.registers // 4))
    pixel_step, tap_step = (n[2] * ring.pixel_words for n in (window.strides, window.dilations))
    for start in k.range(0, width, group):
        start = k.min(start, width - group)  # the last group overlaps the one before
        for channel in k.range(0, channels, k.lanes):
            sums = [Variable(Dot.F32.zero(k)) for _ in range(group)]
            for run in _taps(k, deep * tall, deep * tall * wide):
                down = line * window.strides[1] + run % tall * window.dilations[1]
                row = ring.row(run // tall, down) + (start * pixel_step + channel)
                for part in k.range(inputs):
                    for tap in _taps(k, wide, wide):
                        at = channel * (deep * tall * wide) + (run * wide + tap) * k.lanes
                        weight = (k.buffer(chain.weights) + (at * inputs + part * k.lanes)).load()
                        for n, total in enumerate(sums):
                            pixel = row + part * channels + (n * pixel_step + tap * tap_step)
                            total.value = fn.fma(pixel.load(), weight, total.value)
            for n, total in enumerate(sums):
                yield start + n, channel, live(k, channel, channels), total.value


def _taps(k: KernelBuilder, count: int, unrolled_size: int) -> Iterable[Index]:
    return range(count) if unrolled_size <= _UNROLLED_TAPS else k.range(count)
