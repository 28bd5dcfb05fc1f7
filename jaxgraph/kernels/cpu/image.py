"""The operands of convolutions and pooling in one form: three spatial axes, and channels last."""

import itertools
import math
import operator
from dataclasses import astuple, dataclass, replace

from jaxgraph.graph import Op
from jaxgraph.kernels.cpu.expr import Expr
from jaxgraph.kernels.cpu.ir import ceil_div
from jaxgraph.kernels.declined import Declined
from jaxgraph.ops.windows import Window, spatial_shape

TRANSPOSED_KINDS = ("ConvTranspose", "ConvolutionBackwardData")
_MAX_PHASES = 64  # each has its own code

Slice = tuple[int, int, int]  # a start, a size and a step
_AxisPhase = tuple[tuple[int, ...], Slice, Slice]  # the window's fields, the pixels and the taps


@dataclass(frozen=True)
class Image:
    """`pixels` is [groups, batch, depth, height, width, channels], under a sliding window."""

    pixels: Expr
    window: Window
    positions: tuple[int, ...]  # of the window, along each spatial axis
    padding: float = 0

    @staticmethod
    def of(op: Op, source: Expr, groups: int = 1) -> "Image":
        return Image(
            as_pixels(op, source, groups), window_of(op), sizes_of(op, op.outputs[0].shape)
        )

    @property
    def channels(self) -> int:
        return self.pixels.shape[-1]

    @property
    def rows(self) -> int:
        """Of the product that it stands for: one for each position in each image."""
        return self.pixels.shape[1] * math.prod(self.positions)

    @property
    def is_padded(self) -> bool:
        return any(self.window.pads_begin + self.window.pads_end)

    @property
    def is_pointwise(self) -> bool:
        return self.window.kernel == (1, 1, 1) and not self.is_padded

    def as_matrix(self) -> Expr:
        """[groups, rows, channels], of a pointwise window."""
        slices = zip((0, 0, 0), self.positions, self.window.strides, strict=True)
        return _sliced(self.pixels, 2, *slices).reshape(-1, self.rows, self.channels)

    def flattened(self) -> "Image":
        """Under a pointwise window an image is one long line, which stages with less waste."""
        if not self.is_pointwise or (max(self.window.strides) > 1 and self.pixels.stride(-1) != 1):
            return self
        pixels = self.as_matrix().reshape(*self.pixels.shape[:2], 1, 1, -1, self.channels)
        return Image(pixels, replace(self.window, strides=(1, 1, 1)), pixels.shape[2:5])


@dataclass(frozen=True)
class Phase:
    """Some of an op's output pixels, and the window that gives them from some of its taps.

    A forward op has one phase. A transposed op has one for each remainder of the stride: those
    pixels all see the same taps, so they are a dense convolution, with no product spent on zeros.
    """

    whole: Image  # as `Image.of` gives it
    window: Window
    pixels: tuple[Slice, ...]
    taps: tuple[Slice, ...]

    @property
    def image(self) -> Image:
        positions = tuple(size for _, size, _ in self.pixels)
        return Image(self.whole.pixels, self.window, positions, self.whole.padding)

    @property
    def is_empty(self) -> bool:
        return 0 in self.window.kernel

    def of_weights(self, weights: Expr) -> Expr:
        """Its part of [groups, taps, outputs, inputs]."""
        groups, _, *channels = weights.shape
        grid = weights.reshape(groups, *self.whole.window.kernel, *channels)
        return _sliced(grid, 1, *self.taps).reshape(groups, -1, *channels)

    def of_output(self, result: Expr) -> Expr:
        """Its part of [groups, rows, channels]."""
        if self.image.positions == self.whole.positions:
            return result
        groups, _, channels = result.shape
        grid = result.reshape(groups, -1, *self.whole.positions, channels)
        return _sliced(grid, 2, *self.pixels).reshape(groups, -1, channels)


@dataclass(frozen=True)
class Patches:
    """A transposed op whose windows tile its output: one product gives all pixels of a window."""

    whole: Image
    is_planar: bool  # whether the output's channels are outermost
    is_empty = False

    @staticmethod
    def fit(image: Image) -> bool:
        window = image.window
        covered = tuple(map(operator.mul, image.pixels.shape[2:5], window.kernel))
        tiles = window.kernel == window.spans == window.strides and not any(window.pads_begin)
        return tiles and covered == image.positions

    @property
    def image(self) -> Image:
        window = Window(*[(1, 1, 1)] * 3, *[(0, 0, 0)] * 2)
        return replace(self.whole, window=window, positions=self.whole.pixels.shape[2:5])

    def of_weights(self, weights: Expr) -> Expr:
        weights = weights.transpose(0, 2, 1, 3) if self.is_planar else weights
        return weights.reshape(weights.shape[0], 1, -1, weights.shape[3])

    def of_output(self, result: Expr) -> Expr:
        groups, _, channels = result.shape
        sizes = zip(self.image.positions, self.whole.window.kernel, strict=True)
        grid = result.reshape(groups, -1, *itertools.chain(*sizes), channels)
        columns = (8, 3, 5, 7) if self.is_planar else (3, 5, 7, 8)
        return grid.transpose(0, 1, 2, 4, 6, *columns).reshape(groups, self.image.rows, -1)


def phases(image: Image, transposed: bool) -> list[Phase]:
    window = image.window
    if not transposed:
        pixels, taps = (tuple((0, n, 1) for n in x) for x in (image.positions, window.kernel))
        return [Phase(image, window, pixels, taps)]
    if math.prod(window.strides) > _MAX_PHASES:
        raise Declined("its stride is too large")
    found = []
    for parts in itertools.product(*(_phases_along(image, axis) for axis in range(3))):
        geometry, pixels, taps = zip(*parts, strict=True)
        found.append(Phase(image, Window(*zip(*geometry, strict=True)), pixels, taps))
    return found


def _phases_along(image: Image, axis: int) -> list[_AxisPhase]:
    """Input i and tap j meet at output i · stride + j · dilation - pad."""
    kernel, stride, dilation, pad, _ = (field[axis] for field in astuple(image.window))
    inputs, outputs = image.pixels.shape[2 + axis], image.positions[axis]
    common = math.gcd(stride, dilation)
    gap = dilation // common
    found: list[_AxisPhase] = []
    for start in range(min(stride, outputs)):
        taps = [j for j in range(kernel) if (start + pad - j * dilation) % stride == 0]
        last, size = max(taps, default=0), ceil_div(outputs - start, stride)
        before = (last * dilation - start - pad) // stride
        after = size + (len(taps) - 1) * gap - inputs - before
        geometry = len(taps), 1, gap, before, after
        found.append((geometry, (start, size, stride), (last, len(taps), -stride // common)))
    return found


def window_of(op: Op) -> Window:
    fields = astuple(Window.of(op))
    missing = 3 - len(fields[0])
    return Window(*((n,) * missing + x for n, x in zip((1, 1, 1, 0, 0), fields, strict=True)))


def as_pixels(op: Op, data: Expr, groups: int) -> Expr:
    sizes = sizes_of(op, data.shape)
    if op.attrs["data_format"] == "NCX":
        data = data.transpose(0, *range(2, len(data.shape)), 1)
    return data.reshape(data.shape[0], *sizes, groups, -1).transpose(4, 0, 1, 2, 3, 5)


def side_by_side(pixels: Expr, repeats: int) -> Expr:
    """As one group, with the channels [channel of a group][group][repeat]."""
    groups, *grid, channels = pixels.shape
    spread = pixels.broadcast((*grid, channels, groups, repeats), (5, 0, 1, 2, 3, 4))
    return spread.reshape(1, *grid, -1)


def as_output(op: Op, sums: Expr) -> Expr:
    """[groups, rows, channels] in the shape of the op's result."""
    shape = op.outputs[0].shape
    pixels = sums.transpose(1, 0, 2).reshape(shape[0], *spatial_shape(op, shape), -1)
    if op.attrs["data_format"] == "NCX":
        return pixels.transpose(0, len(shape) - 1, *range(1, len(shape) - 1))
    return pixels


def as_taps(op: Op, weights: Expr) -> Expr:
    """[groups, taps, channels of the small side, of the large side], after any leading axes."""
    lead = len(weights.shape) - op.inputs[0].rank
    if not op.attrs["weights_format"].startswith("X"):
        weights = weights.transpose(
            *range(lead), *range(lead + 2, len(weights.shape)), lead + 1, lead
        )
    (*_, large, small), groups = weights.shape, op.attrs["groups"]
    weights = weights.reshape(*weights.shape[:lead], -1, large, groups, small // groups)
    return weights.transpose(*range(lead), *(lead + axis for axis in (2, 0, 3, 1)))


def sizes_of(op: Op, shape: tuple[int, ...]) -> tuple[int, ...]:
    return (1, 1, *spatial_shape(op, shape))[-3:]


def _sliced(expr: Expr, first_axis: int, *slices: Slice) -> Expr:
    for axis, part in enumerate(slices, first_axis):
        expr = expr.slice(axis, *part)
    return expr
