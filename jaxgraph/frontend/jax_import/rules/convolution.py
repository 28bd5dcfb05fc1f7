"""`conv_general_dilated`, which also stands for both of its own gradients.

Every way of reading it is exact. The point of telling them apart is that each has its own kernels.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jax import lax

from jaxgraph.frontend.jax_import.emitter import Emitter
from jaxgraph.frontend.jax_import.rules.registry import Site, float_rule
from jaxgraph.graph import Shape, Tensor

Axes = Sequence[int]  # where the batch or the filters are, where the channels, and then space


@dataclass(frozen=True)
class _Layout:
    """One of oneDNN's, chosen so that the usual arrays need no transpose."""

    channels_first: bool

    @property
    def attrs(self) -> dict[str, str]:
        formats = ("NCX", "OIX") if self.channels_first else ("NXC", "XIO")
        return dict(zip(("data_format", "weights_format"), formats, strict=True))

    def image(self, axes: Axes) -> list[int]:
        return list(axes) if self.channels_first else [axes[0], *axes[2:], axes[1]]

    def weights(self, axes: Axes) -> list[int]:
        return list(axes) if self.channels_first else [*axes[2:], axes[1], axes[0]]


def _layout(image: Axes) -> _Layout:
    return _Layout(image[1] < image[2])


def _swapped(axes: Axes) -> Axes:
    return (axes[1], axes[0], *axes[2:])


def _inverse(order: Axes) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


def _sizes(shape: Shape, axes: Axes) -> Shape:
    return tuple(shape[axis] for axis in axes)


def _result(site: Site, kind: str, operands: Sequence[Tensor], order: Axes, **attrs: Any) -> Tensor:
    """The op gives the axes of the equation's result in `order`."""
    y = site.emit.op(kind, *operands, to=(site.dtype, _sizes(site.shape, order)), **attrs)
    return site.emit.transpose(y, _inverse(order))


def _window(
    large: Shape, small: Shape, kernel: Shape, strides: Shape, dilations: Shape, begin: Shape
) -> dict[str, Shape]:
    """The attributes of the window that gives `small` from `large`, with no needless cropping."""
    ends = []
    for n, stride in enumerate(strides):
        reach = (small[n] - 1) * stride + (kernel[n] - 1) * dilations[n] + 1
        least = reach - large[n] - begin[n]
        ends.append(0 if -stride < least < 0 else least)
    return {"strides": strides, "dilations": dilations, "pads_begin": begin, "pads_end": (*ends,)}


def _reversed_pads(kernel: Shape, dilations: Shape, padding: Sequence[tuple[int, int]]) -> Shape:
    """The leading pads of the window whose transpose has this `padding`."""
    axes = zip(kernel, dilations, padding, strict=True)
    return tuple((size - 1) * dilation - low for size, dilation, (low, _) in axes)


@float_rule("conv_general_dilated")
def convolution(site: Site, lhs: Tensor, rhs: Tensor) -> Tensor | None:
    params = site.params
    if not 3 <= lhs.rank <= 5:
        return None
    left, right, out = params["dimension_numbers"]
    is_spread, is_strided = (max(params[name]) > 1 for name in ("lhs_dilation", "window_strides"))
    # A gradient of weights has its batch where channels are, and a window larger than its result.
    window, result = math.prod(_sizes(rhs.shape, right[2:])), math.prod(_sizes(site.shape, out[2:]))
    gives_weights = left[0] > left[1] and window >= result and params["feature_group_count"] == 1
    if gives_weights or params["batch_group_count"] > 1:
        return (_transposed_weights_gradient if is_spread else _weights_gradient)(site, lhs, rhs)
    source = site.sources[1]
    flips = source and source[0].primitive.name == "rev" and source[0].params["dimensions"]
    if source and flips and sorted(flips) == sorted(right[2:]) and not is_strided:
        return _data_gradient(site, lhs, source[1][0])
    if is_spread:
        return None if is_strided else _data_gradient(site, lhs, _reversed(site, rhs, right[2:]))
    return _forward(site, lhs, rhs)


def _reversed(site: Site, x: Tensor, axes: Axes) -> Tensor:
    return site.trace(lambda array: lax.rev(array, axes), x)[0]


def _forward(site: Site, x: Tensor, weights: Tensor) -> Tensor:
    emit, params = site.emit, site.params
    left, right, out = params["dimension_numbers"]
    layout, (begin, end) = _layout(left), zip(*params["padding"], strict=True)
    return _result(
        site,
        "Convolution",
        [emit.transpose(x, layout.image(left)), emit.transpose(weights, layout.weights(right))],
        layout.image(out),
        strides=params["window_strides"],
        dilations=params["rhs_dilation"],
        pads_begin=begin,
        pads_end=end,
        groups=params["feature_group_count"],
        **layout.attrs,
    )


def _weights_gradient(site: Site, x: Tensor, dy: Tensor) -> Tensor:
    emit, params = site.emit, site.params
    left, right, out = map(_swapped, params["dimension_numbers"])
    layout = _layout(left)
    window = _window(
        _sizes(x.shape, left[2:]),
        _sizes(dy.shape, right[2:]),
        _sizes(site.shape, out[2:]),
        strides=params["rhs_dilation"],
        dilations=params["window_strides"],
        begin=tuple(low for low, _ in params["padding"]),
    )
    return _result(
        site,
        "ConvolutionBackwardWeights",
        [emit.transpose(x, layout.image(left)), emit.transpose(dy, layout.image(right))],
        layout.weights(out),
        weights_shape=_sizes(site.shape, layout.weights(out)),
        groups=params["batch_group_count"],
        **window,
        **layout.attrs,
    )


def _transposed_weights_gradient(site: Site, x: Tensor, dy: Tensor) -> Tensor | None:
    """That of a transposed convolution: the window slides over `dy`, with its taps reversed."""
    emit, params = site.emit, site.params
    if max(params["rhs_dilation"]) > 1:
        return None
    left, right, out = map(_swapped, params["dimension_numbers"])
    layout, groups, kernel = _layout(left), params["batch_group_count"], _sizes(site.shape, out[2:])
    window = _window(
        _sizes(dy.shape, right[2:]),
        _sizes(x.shape, left[2:]),
        kernel,
        strides=params["lhs_dilation"],
        dilations=params["window_strides"],
        begin=_reversed_pads(kernel, params["window_strides"], params["padding"]),
    )
    order = layout.weights(range(x.rank))
    shape = _sizes((x.shape[left[1]], dy.shape[right[1]] // groups, *kernel), order)
    weights = emit.op(
        "ConvolutionBackwardWeights",
        emit.transpose(dy, layout.image(right)),
        emit.transpose(x, layout.image(left)),
        to=(site.dtype, shape),
        weights_shape=shape,
        groups=groups,
        **window,
        **layout.attrs,
    )
    weights = _with_channels_exchanged(emit, emit.transpose(weights, _inverse(order)), groups)
    return _reversed(site, emit.transpose(weights, _inverse(out)), out[2:])


def _data_gradient(site: Site, dy: Tensor, weights: Tensor) -> Tensor:
    """`weights` are the equation's, but reversed in space."""
    emit, params = site.emit, site.params
    left, right, out = params["dimension_numbers"]
    layout, groups, kernel = (
        _layout(left),
        params["feature_group_count"],
        _sizes(weights.shape, right[2:]),
    )
    window = _window(
        _sizes(site.shape, out[2:]),
        _sizes(dy.shape, left[2:]),
        kernel,
        strides=params["lhs_dilation"],
        dilations=params["rhs_dilation"],
        begin=_reversed_pads(kernel, params["rhs_dilation"], params["padding"]),
    )
    filters = _with_channels_exchanged(emit, emit.transpose(weights, right), groups)
    return _result(
        site,
        "ConvolutionBackwardData",
        [
            emit.transpose(dy, layout.image(left)),
            emit.transpose(filters, layout.weights(range(dy.rank))),
        ],
        layout.image(out),
        dst_shape=_sizes(site.shape, layout.image(out)),
        groups=groups,
        **window,
        **layout.attrs,
    )


def _with_channels_exchanged(emit: Emitter, weights: Tensor, groups: int) -> Tensor:
    """Weights as filters, channels and space, with the first two exchanged within each group."""
    if groups == 1:
        return emit.transpose(weights, _swapped(range(weights.rank)))
    filters, depth, *kernel = weights.shape
    grouped = emit.reshape(weights, (groups, filters // groups, depth, *kernel))
    exchanged = emit.transpose(grouped, (0, 2, 1, *range(3, grouped.rank)))
    return emit.reshape(exchanged, (groups * depth, filters // groups, *kernel))
