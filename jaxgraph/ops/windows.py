"""The geometry that convolutions and pooling share."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from jax import Array, lax

from jaxgraph.graph import GraphError, Op, Shape
from jaxgraph.graph.limits import MAX_DIM
from jaxgraph.ops.attributes import Attribute, DataFormat, Ints, spatial_axes
from jaxgraph.ops.registry import inputs_with_role, traits_of

WINDOW_ATTRS = {
    "strides": Attribute(Ints, required=True),
    "pads_begin": Attribute(Ints, required=True),
    "pads_end": Attribute(Ints, required=True),
    "auto_pad": Attribute(Literal["None", "VALID", "SAME_UPPER", "SAME_LOWER"], "None"),
    "data_format": Attribute(DataFormat, "NXC"),
}


@dataclass(frozen=True)
class Window:
    """One entry per spatial axis, with `auto_pad` and `ceil` resolved into the pads.

    A window slides over the large side of an op and gives the small side. The large side is the
    input of a Convolution or pooling op, and the output of a ConvTranspose, whose
    `output_padding` is taken off `pads_end`. A negative pad crops.
    """

    kernel: Ints
    strides: Ints
    dilations: Ints
    pads_begin: Ints
    pads_end: Ints

    @classmethod
    def of(cls, op: Op) -> Window:
        """The window of any convolution or pooling op, forward or backward."""
        rank = len(spatial_shape(op, op.inputs[0].shape))
        zeros, traits = (0,) * rank, traits_of(op)
        spreads = traits.family == "convtranspose" and not traits.gradient_of
        window = cls(
            _per_axis("kernel", _kernel(op), rank, minimum=1),
            _per_axis("strides", op.attrs["strides"], rank, minimum=1),
            _per_axis("dilations", op.attrs.get("dilations") or (1,) * rank, rank, minimum=1),
            zeros,
            zeros,
        )
        if op.attrs["auto_pad"] == "None":
            begin, end = (
                _per_axis(name, op.attrs[name] or zeros, rank, minimum=-MAX_DIM)
                for name in ("pads_begin", "pads_end")
            )
            window = replace(window, pads_begin=begin, pads_end=end)
        elif op.attrs["auto_pad"] != "VALID":
            sizes = zeros if spreads else _large_side(op)
            window = window.padded_to_same(sizes, upper=op.attrs["auto_pad"] == "SAME_UPPER")

        if spreads:
            extra = _per_axis("output_padding", op.attrs["output_padding"] or zeros, rank, 0)
            ends = tuple(pad - more for pad, more in zip(window.pads_end, extra, strict=True))
            return replace(window, pads_end=ends)
        if op.attrs.get("rounding_type") == "ceil":
            return window._rounded_up(_large_side(op))
        if traits.family == "pooling" and traits.gradient_of:
            # These have no rounding_type: only dy shows that the forward op rounded up.
            (dy,) = inputs_with_role(op, "gradient")
            rounded_up = window._rounded_up(_large_side(op))
            if window.slide(_large_side(op)) != spatial_shape(op, dy.shape):
                return rounded_up
        return window

    @property
    def spans(self) -> Ints:
        """How far the dilated kernel reaches."""
        return tuple((k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True))

    @property
    def pads(self) -> list[tuple[int, int]]:
        return list(zip(self.pads_begin, self.pads_end, strict=True))

    def slide(self, large: Shape) -> Shape:
        """The spatial size of the small side."""
        slack = self._slack(large)
        if any(room < 0 < size for room, size in zip(slack, large, strict=True)):
            raise GraphError(
                f"the window spans {list(self.spans)}, more than the padded size of {list(large)}",
                hint="check data_format, weights_format and the pads",
            )
        return tuple(max(room // s + 1, 0) for room, s in zip(slack, self.strides, strict=True))

    def spread(self, small: Shape) -> Shape:
        """The least spatial size of the large side."""
        axes = zip(small, self.strides, self.spans, self.pads, strict=True)
        large = tuple(stride * (n - 1) + span - sum(pads) for n, stride, span, pads in axes)
        if min(large) < 0:
            raise GraphError(f"the pads leave an output of negative size {list(large)}")
        return large

    def padded(self, x: Array, axes: range, value: float) -> Array:
        pads = dict(zip(axes, self.pads, strict=True))
        return lax.pad(x, np.float32(value), [(*pads.get(a, (0, 0)), 0) for a in range(x.ndim)])

    def taps(self, padded: Array, axes: range, n: int) -> list[Array]:
        """What each tap of the kernel sees as the window slides along the nth spatial axis."""
        length = padded.shape[axes[n]] - self.spans[n] + 1
        return [
            lax.slice_in_dim(padded, start, start + length, self.strides[n], axes[n])
            for start in range(0, self.spans[n], self.dilations[n])
        ]

    def _slack(self, large: Shape) -> Ints:
        axes = zip(large, self.pads, self.spans, strict=True)
        return tuple(size + sum(pads) - span for size, pads, span in axes)

    def padded_to_same(self, large: Shape, *, upper: bool) -> Window:
        axes = zip(large, self.strides, self.spans, strict=True)
        totals = [max(span - (size % stride or stride), 0) for size, stride, span in axes]
        less, more = tuple(t // 2 for t in totals), tuple(t - t // 2 for t in totals)
        begin, end = (less, more) if upper else (more, less)
        return replace(self, pads_begin=begin, pads_end=end)

    def _rounded_up(self, large: Shape) -> Window:
        axes = zip(self.pads_end, self._slack(large), self.strides, strict=True)
        return replace(self, pads_end=tuple(pad + -room % stride for pad, room, stride in axes))


def spatial_shape(op: Op, shape: Shape) -> Shape:
    return tuple(shape[axis] for axis in spatial_axes(len(shape), op.attrs["data_format"]))


def gradient_shape(op: Op) -> Shape:
    """The full shape of a backward op's result, from its attribute."""
    name, rank = traits_of(op).shape_attribute, op.inputs[0].rank
    if not op.attrs[name]:
        raise GraphError("the output's shape is unknown", hint=f"declare it, or set {name}")
    return _per_axis(name, op.attrs[name], rank, minimum=0)


def taps_inside(op: Op, large: Shape, small: Shape) -> int:
    """How many pairs of window position and kernel tap miss the padding of one image."""
    window, total = Window.of(op), 1
    sides = spatial_shape(op, large), spatial_shape(op, small)
    geometry = window.kernel, window.strides, window.dilations, window.pads_begin
    for size, positions, kernel, stride, dilation, pad in zip(*sides, *geometry, strict=True):
        inside = 0
        for tap in range(kernel):
            offset = tap * dilation - pad
            first = max(0, -(offset // stride))
            last = min(positions - 1, (size - 1 - offset) // stride)
            inside += max(0, last - first + 1)
        total *= inside
    return total


def _large_side(op: Op) -> Shape:
    traits = traits_of(op)
    if traits.shape_attribute and not traits.makes_weights:
        return spatial_shape(op, gradient_shape(op))
    if traits.family == "convtranspose" and traits.gradient_of:
        return spatial_shape(op, inputs_with_role(op, "gradient")[0].shape)
    return spatial_shape(op, op.inputs[0].shape)


def _kernel(op: Op) -> Ints:
    if "kernel" in op.attrs:
        return tuple(op.attrs["kernel"])
    if op.inputs[1].rank != op.inputs[0].rank:
        raise GraphError("the first two inputs must have the same rank")
    weights = gradient_shape(op) if traits_of(op).makes_weights else op.inputs[1].shape
    return weights[:-2] if op.attrs["weights_format"].startswith("X") else weights[2:]


def _per_axis(name: str, values: Ints, rank: int, minimum: int) -> Ints:
    if len(values) != rank:
        raise GraphError(f"{name} has {len(values)} entries, expected {rank}")
    if min(values) < minimum or max(values) > MAX_DIM:
        raise GraphError(f"{name} is {list(values)}, but must lie from {minimum} to {MAX_DIM}")
    return values
