"""Normalizations, with ONNX Runtime's Skip and Simplified ones."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgraph.frontend.jax_import.graph_ops import graph_op, multi_op
from jaxgraph.frontend.onnx_import.ops.convolution import per_channel
from jaxgraph.frontend.onnx_import.ops.indexing import picked
from jaxgraph.frontend.onnx_import.ops.registry import RUNTIME, Node, has_kinds, op
from jaxgraph.frontend.onnx_import.values import Value, dtype_of, numpy_type
from jaxgraph.graph import DType
from jaxgraph.ops.attributes import resolve_axis


def _layer_norm(
    x: Array, scale: Array, bias: Array | None, axis: int, epsilon: float, with_stats: bool = False
) -> list[Array]:
    """With the mean and the reciprocal of the deviation, in f32."""
    axis = resolve_axis(axis, x.ndim)
    fits = all(each is None or each.shape == x.shape[axis:] for each in (scale, bias))
    affine = [scale, jnp.zeros_like(scale) if bias is None else bias] if fits else []
    y, *stats = multi_op(
        "LayerNorm",
        x,
        *affine,
        dtypes=[dtype_of(x), *[DType.f32] * 2 * with_stats],
        begin_norm_axis=axis - x.ndim,
        use_affine=fits,
        keep_stats=with_stats,
        epsilon=epsilon,
    )
    if not fits:
        y = y * scale if bias is None else y * scale + bias
    if not with_stats:
        return [y]
    mean, variance = (jnp.expand_dims(each, range(axis, x.ndim)) for each in stats)
    return [y, mean, lax.rsqrt(variance + epsilon)]


@op("LayerNormalization", floats_alone=True)
def layer_normalization(
    x: Array,
    scale: Array,
    bias: Array | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    node: Node,
) -> list[Array]:
    y, *stats = _layer_norm(x, scale, bias, axis, epsilon, node.wants(1) or node.wants(2))
    return [y, *(each.astype(numpy_type(stash_type)) for each in stats)]


@op("RMSNormalization", floats_alone=True)
def rms_normalization(
    x: Array, scale: Array, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Array:
    axis = resolve_axis(axis, x.ndim)
    attrs = {"dtype": dtype_of(scale), "begin_norm_axis": axis - x.ndim, "epsilon": epsilon}
    if scale.shape == x.shape[axis:]:
        return graph_op("RMSNorm", x, scale, **attrs)  # type: ignore[arg-type]
    return graph_op("RMSNorm", x, **attrs) * scale  # type: ignore[arg-type]


def _reciprocal_rms(x: Array, axis: int, epsilon: float) -> Array:
    axes = tuple(range(resolve_axis(axis, x.ndim), x.ndim))
    return lax.rsqrt(jnp.square(x.astype(np.float32)).mean(axes, keepdims=True) + epsilon)


@op("SimplifiedLayerNormalization")
@op("SimplifiedLayerNormalization", domain=RUNTIME)
def simplified_layer_normalization(
    x: Array,
    scale: Array,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    node: Node,
) -> list[Array | None]:
    y = rms_normalization(x, scale, axis=axis, epsilon=epsilon)
    return [y, _reciprocal_rms(x, axis, epsilon) if node.wants(1) else None]


@op("SkipLayerNormalization", domain=RUNTIME)
def skip_layer_normalization(
    x: Array,
    skip: Array,
    gamma: Array,
    beta: Array | None = None,
    bias: Array | None = None,
    *,
    epsilon: float = 1e-12,
    node: Node,
) -> list[Array | None]:
    total = x + skip if bias is None else x + bias + skip
    y, *stats = _layer_norm(total, gamma, beta, -1, epsilon, node.wants(1) or node.wants(2))
    return [y, *stats, total] if stats else [y, None, None, total]


@op("SkipSimplifiedLayerNormalization", domain=RUNTIME)
def skip_simplified_layer_normalization(
    x: Array,
    skip: Array,
    gamma: Array,
    bias: Array | None = None,
    *,
    epsilon: float = 1e-12,
    node: Node,
) -> list[Array | None]:
    total = x + skip if bias is None else x + bias + skip
    mean = jnp.zeros((*total.shape[:-1], 1), np.float32) if node.wants(1) else None
    reciprocal = _reciprocal_rms(total, -1, epsilon) if node.wants(2) else None
    return [rms_normalization(total, gamma, epsilon=epsilon), mean, reciprocal, total]


@op("EmbedLayerNormalization", domain=RUNTIME)
def embed_layer_normalization(
    ids: Value,
    segment_ids: Value | None,
    words: Array,
    places: Array,
    segments: Array | None,
    gamma: Array,
    beta: Array,
    mask: Array | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
    node: Node,
) -> list[Array]:
    def rows(table: Array, index: object) -> Array:
        found: Array = picked(table, [node.checked(index, 0, len(table) - 1)])
        return found

    total = rows(words, ids) + rows(places, position_ids or np.arange(ids.shape[1]))
    if segments is not None and segment_ids:
        total += rows(segments, segment_ids)
    lengths = jnp.zeros(ids.shape[0], np.int32) if mask is None else lax.cumsum(mask, 1)[:, -1]
    return [_layer_norm(total, gamma, beta, -1, epsilon)[0], lengths, total]


@op("BatchNormalization")
def batch_normalization(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> list[Array]:
    if not training_mode:
        return [_standardized(x, scale, bias, mean, variance, epsilon)]
    axes, wide = (0, *range(2, x.ndim)), x.astype(jnp.promote_types(x.dtype, np.float32))
    own = wide.mean(axes), wide.var(axes)
    pairs = zip((mean, variance), own, strict=True)
    running = ((old * momentum + new * (1 - momentum)).astype(old.dtype) for old, new in pairs)
    return [_standardized(x, scale, bias, *own, epsilon), *running]


def _standardized(
    x: Array, scale: Array, bias: Array, mean: Array, variance: Array, epsilon: float
) -> Array:
    operands = scale, bias, mean, variance
    if x.ndim > 1 and all(map(has_kinds, (x, *operands))):
        return graph_op("BatchNormInference", x, *operands, epsilon=epsilon, data_format="NCX")
    scale, bias, mean, variance = (per_channel(each, x.ndim) for each in operands)
    return ((x - mean) * lax.rsqrt(variance + epsilon) * scale + bias).astype(x.dtype)


@op("GroupNormalization", floats_alone=True)
def group_normalization(
    x: Array,
    scale: Array,
    bias: Array,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Array:
    if scale.size == num_groups < x.shape[1]:  # opset 18 has one for each group
        scale, bias = (jnp.repeat(each, x.shape[1] // num_groups) for each in (scale, bias))
    attrs = {"groups": num_groups, "epsilon": epsilon, "keep_stats": False, "data_format": "NCX"}
    return multi_op("GroupNorm", x, scale, bias, dtypes=[dtype_of(x)], **attrs)[0]


@op("InstanceNormalization")
def instance_normalization(x: Array, scale: Array, bias: Array, *, epsilon: float = 1e-5) -> Array:
    return group_normalization(x, scale, bias, num_groups=x.shape[1], epsilon=epsilon)


@op("LRN")
def local_response_normalization(
    x: Array, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Array:
    others = x.ndim - 2
    pads = [(0, 0), ((size - 1) // 2, size // 2), *[(0, 0)] * others]
    wide = x.astype(jnp.promote_types(x.dtype, np.float32))
    sums = lax.reduce_window(
        wide * wide, 0.0, lax.add, (1, size, *[1] * others), [1] * x.ndim, pads
    )
    y: Array = wide / (bias + alpha / size * sums) ** beta
    return y.astype(x.dtype)
