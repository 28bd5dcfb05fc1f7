"""Convolutions and pools."""

import math
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgraph.frontend.jax_import.graph_ops import graph_op
from jaxgraph.frontend.onnx_import.ops.reductions import position_of_extreme
from jaxgraph.frontend.onnx_import.ops.registry import Ints, Node, chosen, has_kinds, ints, op
from jaxgraph.frontend.onnx_import.values import Known, Value, dtype_of, lifted
from jaxgraph.graph import GraphError, Shape
from jaxgraph.ops.windows import Window

_MOST_TAPS = 4096  # of a window whose taps are traced one by one


def window_of(
    sizes: Shape,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Window:
    """From the attributes that these ops share, for an image of these spatial sizes."""
    rank = len(sizes)
    ones, pads = (1,) * rank, tuple(pads or (0,) * 2 * rank)
    lists = tuple(kernel_shape), tuple(strides or ones), tuple(dilations or ones)
    if any(len(each) != rank or min(each) < 1 for each in lists) or len(pads) != 2 * rank:
        raise GraphError(f"its kernel, strides, dilations and pads do not fit {rank} spatial axes")
    window = Window(*lists, pads[:rank], pads[rank:])
    modes = {"NOTSET": None, "": None, "VALID": None, "SAME_UPPER": True, "SAME_LOWER": False}
    if (upper := chosen("auto_pad", auto_pad, modes)) is not None:
        return window.padded_to_same(sizes, upper=upper)
    return Window(*lists, (0,) * rank, (0,) * rank) if auto_pad == "VALID" else window


def _attrs(window: Window) -> dict[str, Any]:
    pads = {"pads_begin": window.pads_begin, "pads_end": window.pads_end}
    return {"strides": window.strides, "data_format": "NCX", **pads}


@op("Conv")
def conv(
    x: Array, weights: Array, bias: Array | None = None, *, group: int = 1, **attrs: Any
) -> Array:
    window = window_of(x.shape[2:], **{**attrs, "kernel_shape": weights.shape[2:]})
    if has_kinds(x) and x.ndim <= 5:
        operands = [x, weights] if bias is None else [x, weights, bias]
        options: dict[str, Any] = {
            "dilations": window.dilations,
            "groups": group,
            "weights_format": "OIX",
        }
        return graph_op("Convolution", *operands, **options, **_attrs(window))
    y = lax.conv_general_dilated(
        x, weights, window.strides, window.pads, None, window.dilations, None, group
    )
    return y if bias is None else y + per_channel(bias, y.ndim)


def per_channel(x: Array, rank: int) -> Array:
    return x.reshape(-1, *[1] * (rank - 2))


@op("ConvTranspose")
def conv_transpose(
    x: Array,
    weights: Array,
    bias: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    group: int = 1,
    output_padding: Ints = (),
    output_shape: Ints = (),
    **attrs: Any,
) -> Array:
    sizes = x.shape[2:]
    window = window_of(sizes, auto_pad=auto_pad, **{**attrs, "kernel_shape": weights.shape[2:]})
    extra = np.array(output_padding or [0] * len(sizes))
    if output_shape or auto_pad.startswith("SAME"):
        wanted = output_shape[-len(sizes) :] or np.multiply(sizes, window.strides)
        total = np.multiply(window.strides, np.subtract(sizes, 1)) + extra + window.spans - wanted
        begin = np.maximum(total // 2 if auto_pad == "SAME_UPPER" else total - total // 2, 0)
        end = total - begin
        extra = extra + np.maximum(-end, 0)
        window = replace(window, pads_begin=(*ints(begin),), pads_end=(*ints(end.clip(0)),))
    return graph_op(
        "ConvTranspose",
        *([x, weights] if bias is None else [x, weights, bias]),
        dilations=window.dilations,
        groups=group,
        output_padding=ints(extra),
        weights_format="IOX",
        **_attrs(window),
    )


def _rounded_up(window: Window, sizes: Shape, ceil_mode: int) -> Window:
    """With the padding that one more window needs, unless that would start beyond the image."""
    if not ceil_mode:
        return window
    ends = []
    for size, span, stride, (begin, end) in zip(
        sizes, window.spans, window.strides, window.pads, strict=True
    ):
        last = -((span - size - begin - end) // stride)
        last -= last * stride >= size + begin
        needed = last * stride + span - size - begin
        ends.append(end if needed <= end < needed + stride else needed)
    return replace(window, pads_end=tuple(ends))


def _taps(x: Array, window: Window, filler: Any) -> Array:
    """What each window holds, along a new last axis in row-major order."""
    if math.prod(window.kernel) > _MOST_TAPS:
        raise GraphError(f"in this form, a kernel is limited to {_MOST_TAPS} taps")
    window.slide(x.shape[2:])
    pads = [(0, 0, 0), (0, 0, 0), *((*pair, 0) for pair in window.pads)]
    parts = [lax.pad(x, np.asarray(filler, x.dtype), pads)]
    for n in range(x.ndim - 2):
        parts = [tap for part in parts for tap in window.taps(part, range(2, x.ndim), n)]
    return jnp.stack(parts, -1)


def _flat_positions(shape: Shape, columns_first: int = 0) -> Array:
    order = [0, 1, *(range(len(shape) - 1, 1, -1) if columns_first else range(2, len(shape)))]
    flat = lax.iota(np.int32, math.prod(shape)).reshape([shape[axis] for axis in order])
    return flat.transpose(order)


@op("MaxPool")
def max_pool(
    x: Array, *, ceil_mode: int = 0, storage_order: int = 0, node: Node, **attrs: Any
) -> list[Array]:
    window = _rounded_up(window_of(x.shape[2:], **attrs), x.shape[2:], ceil_mode)
    wide = x.astype(np.float32) if x.dtype.itemsize == 1 else x
    if is_codes := x.dtype in (np.uint8, np.int8):  # in this form, kernels pass on the bytes
        wide = graph_op("Dequantize", x, scales=[1.0])
    if has_kinds(wide) and x.ndim <= 5:
        options = {"kernel": window.kernel, "dilations": window.dilations, **_attrs(window)}
        y = graph_op("MaxPool", wide, keep_minus_inf=True, **options)
    else:
        y = _taps(wide, window, -np.inf).max(-1)
    y = graph_op("Quantize", y, dtype=dtype_of(x), scales=[1.0]) if is_codes else y.astype(x.dtype)
    if not node.wants(1):
        return [y]
    first = position_of_extreme(_taps(wide, window, -np.inf), x.ndim)
    places = _taps(_flat_positions(x.shape, storage_order), window, -1)
    index = jnp.take_along_axis(places, first[..., None], -1, mode="clip")[..., 0]
    return [y, index.astype(np.int64)]


@op("MaxUnpool")
def max_unpool(
    x: Array, indices: Value, output_shape: Known | None = None, *, node: Node, **attrs: Any
) -> Array:
    spread = (*x.shape[:2], *window_of(x.shape[2:], **attrs).spread(x.shape[2:]))
    shape = spread if output_shape is None else ints(output_shape)
    index = lifted(node.checked(indices, 0, math.prod(shape) - 1)).ravel()
    return jnp.zeros(math.prod(shape), x.dtype).at[index].set(x.ravel(), mode="clip").reshape(shape)


@op("AveragePool")
def average_pool(
    x: Array, *, ceil_mode: int = 0, count_include_pad: int = 0, **attrs: Any
) -> Array:
    """PyTorch and ONNX Runtime never count what `ceil_mode` adds to the padding.

    ONNX's reference does, and is followed for dilated pools, which PyTorch cannot export.
    """
    given = window_of(x.shape[2:], **attrs)
    window, excludes = _rounded_up(given, x.shape[2:], ceil_mode), not count_include_pad
    if count_include_pad and max(window.dilations) > 1:
        return _taps(x, window, 0).mean(-1)
    has_kind = has_kinds(x) and x.ndim <= 5 and max(window.dilations) == 1
    if count_include_pad and (window != given or not has_kind):
        x, excludes = jnp.pad(x, [(0, 0), (0, 0), *given.pads]), True
        ends = ints(np.subtract(window.pads_end, given.pads_end))
        window = replace(window, pads_begin=(0,) * len(ends), pads_end=tuple(ends))
    if has_kind:
        return graph_op("AvgPool", x, kernel=window.kernel, exclude_pad=excludes, **_attrs(window))
    counts = _taps(jnp.ones((1, 1, *x.shape[2:]), x.dtype), window, 0).sum(-1)
    return _taps(x, window, 0).sum(-1) / counts


@op("LpPool")
def lp_pool(x: Array, *, ceil_mode: int = 0, p: int = 2, **attrs: Any) -> Array:
    window = _rounded_up(window_of(x.shape[2:], **attrs), x.shape[2:], ceil_mode)
    return _norm(_taps(x, window, 0), p, (x.ndim,))[..., 0]


def _norm(x: Array, p: int, axes: Ints) -> Array:
    """Scaled by the largest element, so that the powers do not overflow."""
    sizes = abs(x.astype(jnp.promote_types(x.dtype, np.float32)))
    largest = sizes.max(axes, keepdims=True)
    scale = jnp.where((largest == 0) | ~jnp.isfinite(largest), 1, largest)
    return (((sizes / scale) ** p).sum(axes, keepdims=True) ** (1 / p) * scale).astype(x.dtype)


@op("GlobalLpPool")
def global_lp_pool(x: Array, *, p: int = 2) -> Array:
    return _norm(x, p, tuple(range(2, x.ndim)))


@op("LpNormalization")
def lp_normalization(x: Array, *, axis: int = -1, p: int = 2) -> Array:
    wide = x.astype(jnp.promote_types(x.dtype, np.float32))
    norm = _norm(wide, p, (axis,))
    return jnp.where(norm == 0, 0, wide / norm).astype(x.dtype)


@op("GlobalAveragePool")
def global_average_pool(x: Array) -> Array:
    axes = tuple(range(2, x.ndim))
    if has_kinds(x):
        return graph_op("ReduceMean", x, axes=axes, keep_dims=True)
    return x.mean(axes, keepdims=True)


@op("GlobalMaxPool")
def global_max_pool(x: Array) -> Array:
    return x.max(tuple(range(2, x.ndim)), keepdims=True)


@op("Col2Im")
def col2im(x: Array, image_shape: Known, block_shape: Known, **attrs: Any) -> Array:
    sizes = tuple(ints(image_shape))
    window = window_of(sizes, kernel_shape=ints(block_shape), **attrs)
    size, taps = math.prod(sizes), math.prod(window.kernel)
    places = _taps(_flat_positions((1, 1, *sizes)), window, size).reshape(-1, taps).T
    blocks = x.reshape(x.shape[0], -1, *places.shape)
    image = jnp.zeros((*blocks.shape[:2], size), x.dtype).at[:, :, places].add(blocks, mode="drop")
    return image.reshape(*blocks.shape[:2], *sizes)
