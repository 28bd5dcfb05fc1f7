"""Convolution, and the five kinds that are its transposes.

A ConvTranspose is the adjoint of the Convolution whose weights have I and O exchanged, so its
`IOX` and `XOI` weights are that Convolution's `OIX` and `XIO` weights as they stand.
"""

import math
from functools import partial, reduce
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgraph.graph import FpMath, GraphError, Op, Shape, Tensor
from jaxgraph.ops.adjoint import adjoint
from jaxgraph.ops.attributes import (
    Attribute,
    Ints,
    along_axis,
    channel_axis,
    channels,
    spatial_axes,
)
from jaxgraph.ops.matmul import matrix_product
from jaxgraph.ops.numerics import product_precision
from jaxgraph.ops.registry import INDICES, op
from jaxgraph.ops.traits import Traits, channels_last
from jaxgraph.ops.windows import WINDOW_ATTRS, Window, gradient_shape, spatial_shape, taps_inside

_SHARED = WINDOW_ATTRS | {"dilations": Attribute(Ints, required=True), "groups": Attribute(int, 1)}
_DIRECT = _SHARED | {"weights_format": Attribute(Literal["XIO", "OIX"], "XIO")}
_TRANSPOSED = _SHARED | {"weights_format": Attribute(Literal["XOI", "IOX"], "XOI")}
_MAX_UNROLLED_TAPS = 49
_LONG_WINDOW = 4096  # terms
_UNSET = Attribute(Ints, ())
_SHAPE_INPUT = {"shape": INDICES}  # run-time data; the attribute or declared shape stands for it


def _weight_axes(node: Op) -> tuple[int, ...]:
    """Where the weights keep the small side's channels, the large side's, and space."""
    rank = node.inputs[0].rank
    if node.attrs["weights_format"].startswith("X"):
        return (rank - 1, rank - 2, *range(rank - 2))
    return tuple(range(rank))


def dimension_numbers(node: Op) -> lax.ConvDimensionNumbers:
    rank, data_format = node.inputs[0].rank, node.attrs["data_format"]
    data_axes = (0, channel_axis(rank, data_format), *spatial_axes(rank, data_format))
    return lax.ConvDimensionNumbers(data_axes, _weight_axes(node), data_axes)


def _with_sizes(node: Op, batch: int, depth: int, spatial: Shape) -> Shape:
    if node.attrs["data_format"] == "NCX":
        return (batch, depth, *spatial)
    return (batch, *spatial, depth)


def _formats(node: Op) -> str:
    names = ("data_format", "weights_format", "groups")
    return "the op has " + ", ".join(f"{name} {node.attrs[name]}" for name in names)


def _is_matrix_product(node: Op) -> bool:
    is_pointwise = math.prod(Window.of(node).kernel) == 1 and node.attrs["groups"] == 1
    return is_pointwise and node.attrs["data_format"] == "NXC"


def _convolve(x: Array, weights: Array, node: Op, fpmath: FpMath) -> Array:
    window, groups, data_format = Window.of(node), node.attrs["groups"], node.attrs["data_format"]
    data_axes, weight_axes, _ = dimension_numbers(node)
    filters, depth = (weights.shape[axis] for axis in weight_axes[:2])
    if groups < 1 or filters % groups:
        raise GraphError(f"{filters} channels do not divide into {groups} groups")
    if x.shape[data_axes[1]] != depth * groups:
        raise GraphError(
            f"the data has {x.shape[data_axes[1]]} channels, but the weights expect "
            f"{depth * groups}",
            hint=_formats(node),
        )
    sizes = window.slide(spatial_shape(node, x.shape))
    if not x.size or not weights.size:
        return jnp.zeros(_with_sizes(node, x.shape[0], filters, sizes), x.dtype)
    precision = product_precision(fpmath, node.inputs[0].dtype, node.inputs[1].dtype)
    taps, axes = math.prod(window.kernel), spatial_axes(x.ndim, data_format)
    if depth == 1 and filters == groups and taps <= _MAX_UNROLLED_TAPS:
        per_tap = weights.transpose(weight_axes).reshape(filters, taps)
        return _depthwise(x, per_tap, window, axes, channel=data_axes[1])
    if _is_matrix_product(node):
        matrix = weights.transpose(weight_axes).reshape(filters, depth)
        (pixels,) = _all_taps(x, window, axes)
        return jnp.matmul(pixels, matrix.T, precision=precision)
    is_one_window = {groups, *sizes, *window.dilations} == {1} and taps * depth > _LONG_WINDOW
    if node.kind == "Convolution" and is_one_window:
        # XLA's convolution would let so few and such long sums drift.
        covered = window.padded(x, axes, 0).transpose(data_axes)
        rows = covered[:, :, *map(slice, window.kernel)].reshape(x.shape[0], -1)
        y = matrix_product(rows, weights.transpose(weight_axes).reshape(filters, -1).T, precision)
        return y.reshape(_with_sizes(node, x.shape[0], filters, sizes))
    pads = window.pads
    if not all(map(_xla_can_pad, pads, window.spans, window.strides)):
        x, pads = window.padded(x, axes, 0), [(0, 0)] * len(axes)
    return lax.conv_general_dilated(
        x,
        weights,
        window.strides,
        pads,
        rhs_dilation=window.dilations,
        dimension_numbers=dimension_numbers(node),
        feature_group_count=groups,
        precision=precision,
    )


def _xla_can_pad(pads: tuple[int, int], span: int, stride: int) -> bool:
    """Whether XLA's convolution, and its transposes, may be given these pads along an axis."""
    # It miscomputes a negative pad on the CPU, and a large one transposes into that.
    in_range = all(0 <= pad < span for pad in pads)
    # It takes the transpose of this window for a group axis, and then aborts while simplifying.
    return in_range and (span, stride, pads[0]) != (2, 2, 1)


def _all_taps(x: Array, window: Window, axes: range) -> list[Array]:
    """What each tap of the kernel sees, in row-major order."""
    views = [window.padded(x, axes, 0)]
    for n in range(len(axes)):
        views = [tap for view in views for tap in window.taps(view, axes, n)]
    return views


def _depthwise(x: Array, weights: Array, window: Window, axes: range, channel: int) -> Array:
    """A sum of shifted products, which XLA fuses. Its own grouped convolution is far slower."""
    products = (
        view * along_axis("weights", weights[:, n], x.shape, channel)
        for n, view in enumerate(_all_taps(x, window, axes))
    )
    return reduce(lax.add, products)


def _add_bias(y: Array, bias: Array | None, node: Op) -> Array:
    if bias is None:
        return y
    return y + along_axis("bias", bias, y.shape, channel_axis(y.ndim, node.attrs["data_format"]))


def _flops(node: Op, large: Tensor, small: Tensor) -> int:
    """As benchdnn counts: taps that land in the padding are free, and so is the bias."""
    channel_pairs: int = channels(large, node) * channels(small, node) // node.attrs["groups"]
    return 2 * large.shape[0] * channel_pairs * taps_inside(node, large.shape, small.shape)


def _gathering_flops(node: Op) -> int:
    return _flops(node, large=node.inputs[0], small=node.outputs[0])


def _spreading_flops(node: Op) -> int:
    return _flops(node, large=node.outputs[0], small=node.inputs[0])


def _weights_per_channel(node: Op) -> int:
    return node.inputs[1].size // channels(node.outputs[0], node)


def _pixels(node: Op) -> int:
    return min(image.size // channels(image, node) for image in node.inputs[:2])


def _no_input(node: Op, position: int) -> bool:
    return False


_on_images = partial(Traits, "product", terms=_weights_per_channel)
_weights_gradient = partial(
    Traits,
    "product",
    roles=["data", "gradient", "shape"],
    batched=_no_input,
    shape_attribute="weights_shape",
    terms=_pixels,
)


@op(
    "Convolution",
    _on_images(
        "convolution",
        roles=["data", "weights", "bias"],
        order=channels_last,
        flops=_gathering_flops,
    ),
    attrs=_DIRECT,
)
def convolution(
    x: Array, weights: Array, bias: Array | None = None, *, node: Op, fpmath: FpMath
) -> Array:
    return _add_bias(_convolve(x, weights, node, fpmath), bias, node)


@op(
    "ConvolutionBackwardData",
    _on_images(
        "convolution",
        gradient_of="Convolution",
        roles=["gradient", "weights", "shape"],
        batched=_no_input,
        shape_attribute="dst_shape",
        flops=_spreading_flops,
    ),
    types=_SHAPE_INPUT,
    attrs=_DIRECT | {"dst_shape": _UNSET, "output_padding": _UNSET},
)
def convolution_backward_data(
    dy: Array, weights: Array, shape: Array | None = None, *, node: Op, fpmath: FpMath
) -> Array:
    return adjoint(lambda x: _convolve(x, weights, node, fpmath), gradient_shape(node), dy)


@op(
    "ConvolutionBackwardWeights",
    _weights_gradient(
        "convolution",
        gradient_of="Convolution",
        flops=lambda node: _flops(node, large=node.inputs[0], small=node.inputs[1]),
    ),
    types=_SHAPE_INPUT,
    attrs=_DIRECT | {"weights_shape": _UNSET},
)
def convolution_backward_weights(
    x: Array, dy: Array, shape: Array | None = None, *, node: Op, fpmath: FpMath
) -> Array:
    transposed = partial(
        adjoint, lambda weights: _convolve(x, weights, node, fpmath), gradient_shape(node)
    )
    if not (_is_matrix_product(node) and x.size and dy.size):
        return transposed(dy)
    # JAX's transpose would be a plain product, whose sums over all pixels drift.
    weights = jax.eval_shape(transposed, dy)
    (pixels,) = _all_taps(x, Window.of(node), spatial_axes(x.ndim, "NXC"))
    rows, gradients = (each.reshape(-1, each.shape[-1]) for each in (pixels, dy))
    precision = product_precision(fpmath, node.inputs[0].dtype, node.inputs[1].dtype)
    matrix = matrix_product(rows.T, gradients, precision)
    is_taps_first = node.attrs["weights_format"].startswith("X")
    return (matrix if is_taps_first else matrix.T).reshape(weights.shape)


@op(
    "ConvTranspose",
    _on_images(
        "convtranspose",
        roles=["data", "weights", "bias"],
        order=channels_last,
        flops=_spreading_flops,
    ),
    attrs=_TRANSPOSED | {"output_padding": _UNSET},
)
def conv_transpose(
    x: Array, weights: Array, bias: Array | None = None, *, node: Op, fpmath: FpMath
) -> Array:
    sizes = Window.of(node).spread(spatial_shape(node, x.shape))
    depth, filters = (weights.shape[axis] for axis in _weight_axes(node)[:2])
    given = channels(node.inputs[0], node)
    if given != depth or node.attrs["groups"] < 1:
        raise GraphError(
            f"the data has {given} channels, and the weights expect {depth}", hint=_formats(node)
        )
    shape = _with_sizes(node, x.shape[0], filters * node.attrs["groups"], sizes)
    return _add_bias(adjoint(lambda y: _convolve(y, weights, node, fpmath), shape, x), bias, node)


@op(
    "ConvTransposeBackwardData",
    _on_images(
        "convtranspose",
        gradient_of="ConvTranspose",
        roles=["gradient", "weights"],
        flops=_gathering_flops,
    ),
    attrs=_TRANSPOSED,
)
def conv_transpose_backward_data(dy: Array, weights: Array, *, node: Op, fpmath: FpMath) -> Array:
    return _convolve(dy, weights, node, fpmath)


@op(
    "ConvTransposeBackwardWeights",
    _weights_gradient(
        "convtranspose",
        gradient_of="ConvTranspose",
        flops=lambda node: _flops(node, large=node.inputs[1], small=node.inputs[0]),
    ),
    types=_SHAPE_INPUT,
    attrs=_TRANSPOSED | {"weights_shape": _UNSET},
)
def conv_transpose_backward_weights(
    x: Array, dy: Array, shape: Array | None = None, *, node: Op, fpmath: FpMath
) -> Array:
    return convolution_backward_weights(dy, x, node=node, fpmath=fpmath)
