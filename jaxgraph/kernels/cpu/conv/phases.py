"""Cut a convolution into dense ones, so that no product is spent on zeros."""

import itertools
import math
from dataclasses import astuple, dataclass, replace
from typing import NamedTuple

import numpy as np

from jaxgraph.kernels.candidate import Declined
from jaxgraph.kernels.cpu.expr.nodes import Expr
from jaxgraph.kernels.cpu.image import Image, Slice, sliced
from jaxgraph.kernels.cpu.vector.indices import ceil_div
from jaxgraph.ops.windows import Window

MANY_PHASES = 16  # each has its own code and its own weights
_MAX_PHASES = 32
_MOSTLY_INSIDE = 0.85


@dataclass(frozen=True)
class Phase:
    """Some of an op's output pixels, which all see the same taps."""

    whole: Image  # as `Image.of` gives it
    window: Window
    pixels: tuple[Slice, ...]
    taps: tuple[Slice, ...]

    @property
    def image(self) -> Image:
        positions = tuple(size for _, size, _ in self.pixels)
        return replace(self.whole, window=self.window, positions=positions)

    @property
    def is_empty(self) -> bool:
        return 0 in self.window.kernel

    def of_weights(self, weights: Expr) -> Expr:
        """Its part of [groups, taps, outputs, inputs]."""
        groups, _, *channels = weights.shape
        grid = weights.reshape(groups, *self.whole.window.kernel, *channels)
        return sliced(grid, 1, *self.taps).reshape(groups, -1, *channels)

    def of_output(self, result: Expr) -> Expr:
        """Its part of [groups, rows, channels]."""
        if self.image.positions == self.whole.positions:
            return result
        groups, _, channels = result.shape
        grid = result.reshape(groups, -1, *self.whole.positions, channels)
        return sliced(grid, 2, *self.pixels).reshape(groups, -1, channels)


class _Along(NamedTuple):
    """A phase along one axis."""

    geometry: tuple[int, ...]  # the window's fields
    pixels: Slice
    taps: Slice


def phases(image: Image, transposed: bool, edge_rows: int = 0) -> list[Phase]:
    """A transposed op has one for each remainder of the stride.

    With `edge_rows`, the edges get their own too if many of their taps fall in the padding, as long
    as the phases have that many rows on average.
    """
    if transposed and math.prod(image.window.strides) > _MAX_PHASES:
        raise Declined("its stride is too large")
    axes = [(_remainders if transposed else _whole)(image, axis) for axis in range(3)]
    for axis, size in enumerate(image.pixels.shape[2:5] if edge_rows else ()):
        finer = [
            *axes[:axis],
            [y for x in axes[axis] for y in _unpadded(x, size)],
            *axes[axis + 1 :],
        ]
        if math.prod(map(len, finer)) <= min(MANY_PHASES, image.rows // edge_rows):
            axes = finer
    found = []
    for along_each_axis in itertools.product(*axes):
        geometries, pixels, taps = zip(*along_each_axis, strict=True)
        found.append(Phase(image, Window(*zip(*geometries, strict=True)), pixels, taps))
    return found


def _whole(image: Image, axis: int) -> list[_Along]:
    geometry = tuple(field[axis] for field in astuple(image.window))
    return [_Along(geometry, (0, image.positions[axis], 1), (0, geometry[0], 1))]


def _remainders(image: Image, axis: int) -> list[_Along]:
    """Input i and tap j meet at output i · stride + j · dilation - pad."""
    kernel, stride, dilation, pad, _ = (field[axis] for field in astuple(image.window))
    inputs, outputs = image.pixels.shape[2 + axis], image.positions[axis]
    common = math.gcd(stride, dilation)
    gap, found = dilation // common, []
    for start in range(min(stride, outputs)):
        taps = [j for j in range(kernel) if (start + pad - j * dilation) % stride == 0]
        last, size = max(taps, default=0), ceil_div(outputs - start, stride)
        before = (last * dilation - start - pad) // stride
        after = size + (len(taps) - 1) * gap - inputs - before
        geometry = len(taps), 1, gap, before, after
        found.append(_Along(geometry, (start, size, stride), (last, len(taps), -stride // common)))
    return found


def _unpadded(phase: _Along, inputs: int) -> list[_Along]:
    """Its runs of outputs that see the same taps inside the image, if that saves enough."""
    (kernel, stride, gap, before, _), (start, size, step), (tap, _, tap_step) = phase
    origins = np.arange(size) * stride - before
    lows = np.clip(-(origins // gap), 0, kernel)
    counts = np.clip((inputs - 1 - origins) // gap + 1, lows, kernel) - lows
    if counts.sum() >= _MOSTLY_INSIDE * kernel * size or not kernel:
        return [phase]
    changes = np.flatnonzero((np.diff(lows) != 0) | (np.diff(counts) != 0)) + 1
    runs = []
    for first, stop in itertools.pairwise([0, *changes.tolist(), size]):
        low, count = int(lows[first]), int(counts[first])
        geometry = count, stride, gap, before - first * stride - low * gap, 0
        pixels = start + first * step, stop - first, step
        runs.append(_Along(geometry, pixels, (tap + low * tap_step, count, tap_step)))
    return runs


@dataclass(frozen=True)
class Patches:
    """A transposed op whose kernel is a multiple of its stride, with all its phases as channels.

    Each position of the window gives a patch of pixels. `whole` is not yet cropped by the pads.
    """

    whole: Image
    is_planar: bool  # whether the output's channels are outermost
    is_empty = False

    @staticmethod
    def of(image: Image, is_planar: bool) -> "Patches | None":
        window = image.window
        is_ragged = any(np.remainder(window.kernel, window.strides))
        if is_ragged or window.spans != window.kernel or min(window.pads_begin) < 0:
            return None
        ends = zip(image.positions, window.pads_begin, window.strides, strict=True)
        whole = replace(image, positions=tuple(ceil_div(n + pad, s) * s for n, pad, s in ends))
        return Patches(whole, is_planar and whole == image and not any(window.pads_begin))

    @property
    def image(self) -> Image:
        strides, ones = self.whole.window.strides, (1, 1, 1)
        kernel, positions = (
            tuple(n // stride for n, stride in zip(sizes, strides, strict=True))
            for sizes in (self.whole.window.kernel, self.whole.positions)
        )
        after = (n - size for n, size in zip(positions, self.whole.pixels.shape[2:5], strict=True))
        window = Window(kernel, ones, ones, tuple(n - 1 for n in kernel), tuple(after))
        return replace(self.whole, window=window, positions=positions)

    def of_weights(self, weights: Expr) -> Expr:
        (groups, _, outputs, inputs), kernel = weights.shape, self.image.window.kernel
        grid = self._by_patch(weights.reshape(groups, 1, -1, outputs, inputs), kernel)
        backwards = sliced(grid, 2, *((n - 1, n, -1) for n in kernel))
        return backwards.reshape(groups, math.prod(kernel), -1, inputs)

    def of_output(self, result: Expr) -> Expr:
        (groups, _, channels), image = result.shape, self.image
        pixels = result.reshape(groups, image.pixels.shape[1], -1, channels, 1)
        return self._by_patch(pixels, image.positions).reshape(groups, image.rows, -1)

    def _by_patch(self, pixels: Expr, counts: tuple[int, ...]) -> Expr:
        """[groups, batch, pixels, channels, rest], with a patch's pixels beside the channels."""
        sizes = itertools.chain(*zip(counts, self.whole.window.strides, strict=True))
        grid = pixels.reshape(*pixels.shape[:2], *sizes, *pixels.shape[3:])
        patches, within, channels, rest = (2, 4, 6), (3, 5, 7), 8, 9
        columns = (channels, *within) if self.is_planar else (*within, channels)
        return grid.transpose(0, 1, *patches, *columns, rest)
