"""The operands of convolutions and pooling in one form: three spatial axes, and channels last."""

import math
from dataclasses import astuple, dataclass, replace

from jaxgraph.graph import Op
from jaxgraph.kernels.cpu.expr.nodes import Expr
from jaxgraph.ops.windows import Window, spatial_shape

TRANSPOSED_KINDS = ("ConvTranspose", "ConvolutionBackwardData")

Slice = tuple[int, int, int]  # a start, a size and a step


@dataclass(frozen=True)
class Image:
    """`pixels` is [groups, batch, depth, height, width, channels], under a sliding window."""

    pixels: Expr
    window: Window
    positions: tuple[int, ...]  # of the window, along each spatial axis
    padding: Expr | None = None  # the byte that stands for zero, in a shape of one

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
        return sliced(self.pixels, 2, *slices).reshape(-1, self.rows, self.channels)

    def upright(self) -> "Image":
        """A 2-D image with its height as its depth, so that only rows under taps are packed."""
        if (self.pixels.shape[2], self.window.kernel[0], self.positions[0]) != (1, 1, 1):
            return self
        positions, *fields = ((x[1], x[0], x[2]) for x in (self.positions, *astuple(self.window)))
        return Image(
            self.pixels.transpose(0, 1, 3, 2, 4, 5), Window(*fields), positions, self.padding
        )

    def flattened(self) -> "Image":
        """Under a pointwise window an image is one long line, which packs with less waste."""
        if not self.is_pointwise or (max(self.window.strides) > 1 and self.pixels.stride(-1) != 1):
            return self
        pixels = self.as_matrix().reshape(*self.pixels.shape[:2], 1, 1, -1, self.channels)
        return Image(pixels, replace(self.window, strides=(1, 1, 1)), pixels.shape[2:5])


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


def sliced(expr: Expr, first_axis: int, *slices: Slice) -> Expr:
    for axis, part in enumerate(slices, first_axis):
        expr = expr.slice(axis, *part)
    return expr
