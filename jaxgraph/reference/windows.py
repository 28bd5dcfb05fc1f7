"""Sliding windows over channels-last arrays, for convolution and pooling."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Self

import numpy as np

from jaxgraph.graph import Op
from jaxgraph.reference.registry import Array


@dataclass(frozen=True)
class WindowAxis:
    """Tap j of window o reads position o * stride + j * dilation - before of the large side."""

    large: int
    small: int
    kernel: int
    stride: int
    dilation: int
    before: int

    @property
    def reach(self) -> int:
        """How many padded positions the windows span."""
        return max((self.small - 1) * self.stride + (self.kernel - 1) * self.dilation + 1, 0)

    @property
    def overlap(self) -> tuple[slice, slice]:
        """The part of the large side that windows span, and where it lies once padded."""
        start = max(-self.before, 0)
        stop = max(min(self.large, self.reach - self.before), start)
        return slice(start, stop), slice(start + self.before, stop + self.before)

    def tap(self, j: int) -> slice:
        """The padded positions that tap `j` reads, one for each window."""
        start = j * self.dilation
        return slice(start, start + self.small * self.stride, self.stride)


@dataclass(frozen=True)
class Windows:
    axes: tuple[WindowAxis, ...]

    @classmethod
    def of(cls, op: Op, large: Sequence[int], small: Sequence[int], kernel: Sequence[int]) -> Self:
        """The windows of `op`, given its spatial sizes. Those imply the padding at the end."""
        auto_pad, axes = op.attrs["auto_pad"], []
        for i, (n, m, k) in enumerate(zip(large, small, kernel, strict=True)):
            stride = op.attrs["strides"][i]
            dilation = op.attrs["dilations"][i] if op.attrs.get("dilations") else 1
            if auto_pad.startswith("SAME"):
                rest = stride if op.kind == "ConvTranspose" else n % stride or stride
                total = max((k - 1) * dilation + 1 - rest, 0)
                before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            elif auto_pad == "VALID" or not op.attrs["pads_begin"]:
                before = 0
            else:
                before = op.attrs["pads_begin"][i]
            axes.append(WindowAxis(n, m, k, stride, dilation, before))
        return cls(tuple(axes))

    @property
    def small(self) -> tuple[int, ...]:
        return tuple(axis.small for axis in self.axes)

    def blank(self, batch: int, channels: int, fill: float = 0.0) -> Array:
        """A padded large side that holds only `fill`."""
        return np.full((batch, *(axis.reach for axis in self.axes), channels), fill)

    def pad(self, x: Array, fill: float = 0.0) -> Array:
        padded = self.blank(len(x), x.shape[-1], fill)
        inside, placed = zip(*(axis.overlap for axis in self.axes), strict=True)
        padded[:, *placed] = x[:, *inside]
        return padded

    def unpad(self, padded: Array) -> Array:
        """The adjoint of `pad`."""
        x = np.zeros((len(padded), *(axis.large for axis in self.axes), padded.shape[-1]))
        inside, placed = zip(*(axis.overlap for axis in self.axes), strict=True)
        x[:, *inside] = padded[:, *placed]
        return x

    def taps(self, padded: Array) -> Iterator[Array]:
        """For each tap in row-major order, a view of what it reads in every window."""
        for slices in product(*(map(axis.tap, range(axis.kernel)) for axis in self.axes)):
            yield padded[:, *slices]

    def patches(self, padded: Array) -> Array:
        """A view shaped [batch, window..., tap..., channels]."""
        batch, *steps, channel = padded.strides
        pairs = list(zip(self.axes, steps, strict=True))
        return np.lib.stride_tricks.as_strided(
            padded,
            (len(padded), *self.small, *(axis.kernel for axis in self.axes), padded.shape[-1]),
            (
                batch,
                *(axis.stride * step for axis, step in pairs),
                *(axis.dilation * step for axis, step in pairs),
                channel,
            ),
            writeable=False,
        )
