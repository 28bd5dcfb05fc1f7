"""Attention and rotary embedding, as ONNX and as ONNX Runtime define them.

Heads are [batch, heads, positions, size]. All forms end in `attend`, whose ops our kernel takes.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgraph.frontend.jax_import.graph_ops import graph_op
from jaxgraph.frontend.onnx_import.ops.activations import rounds_each_step
from jaxgraph.frontend.onnx_import.ops.indexing import picked, written
from jaxgraph.frontend.onnx_import.ops.norms import rms_normalization
from jaxgraph.frontend.onnx_import.ops.products import product
from jaxgraph.frontend.onnx_import.ops.registry import (
    RUNTIME,
    Declines,
    Ints,
    Node,
    op,
    xp,
)
from jaxgraph.frontend.onnx_import.ops.shapes import concat, parts_of, positions
from jaxgraph.frontend.onnx_import.values import Value, lifted
from jaxgraph.graph import GraphError


def split_heads(x: Array, heads: int) -> Array:
    if x.ndim == 4:
        return x
    if heads < 1 or x.shape[-1] % heads:
        raise GraphError(f"{heads} heads do not divide a hidden size of {x.shape[-1]}")
    return x.reshape(*x.shape[:2], heads, x.shape[-1] // heads).swapaxes(1, 2)


def _join_heads(x: Array) -> Array:
    return x.swapaxes(1, 2).reshape(x.shape[0], x.shape[2], x.shape[1] * x.shape[3])


def attend(
    q: Array,
    k: Array,
    v: Array,
    scale: float | None,
    biases: Sequence[Array] = (),
    allowed: Sequence[Array] = (),
    softcap: float = 0.0,
    sink: Array | None = None,
    counts: Any = None,
) -> list[Array]:
    """The result, and the scores when scaled, capped, masked and normalized.

    A query that may see no key gives zeros. `sink` is one more score, whose value is 0.
    `counts` has each sample's number of keys. Nothing beyond those reaches the result.
    """
    batch, heads, queries, size = q.shape
    if heads % k.shape[1]:
        raise GraphError(f"{k.shape[1]} heads of keys do not divide {heads} of queries")

    def grouped(x: Array) -> Array:
        """Queries that share keys get an axis of their own, so that the keys are not repeated."""
        x = lax.broadcast_to_rank(x, 4)
        groups = k.shape[1] if x.shape[1] > 1 else 1
        return (
            x
            if heads == k.shape[1]
            else x.reshape(len(x), groups, x.shape[1] // groups, *x.shape[2:])
        )

    scaled = product(grouped(q), grouped(k), transpose_b=True) * (scale or size**-0.5)
    masked = capped = jnp.tanh(scaled / softcap) * softcap if softcap > 0 else scaled
    for bias in biases:
        masked = masked + grouped(bias.astype(q.dtype))
    if allowed:
        visible = functools.reduce(jnp.logical_and, map(grouped, allowed))
        masked = jnp.where(visible, masked, np.array(-np.inf, q.dtype))
    v = grouped(v)
    if counts is not None:
        masked, v = within(masked, -1, counts, -np.inf), within(v, -2, counts, 0)
    if sink is None:
        mode = "inf_as_zero" if biases or allowed or counts is not None else "none"
        weights = graph_op("SoftMax", masked, axis=masked.ndim - 1, mode=mode)
    else:
        column = jnp.broadcast_to(grouped(sink.reshape(-1, 1, 1)), (*masked.shape[:-1], 1))
        weights = graph_op("SoftMax", jnp.concatenate([masked, column], -1), axis=-1)[..., :-1]
    results = product(weights, v), scaled, capped, masked, weights
    return [x.reshape(batch, heads, queries, x.shape[-1]) for x in results]


def within(x: Array, axis: int, counts: Any, filler: float) -> Array:
    """The form in which kernels know the live length of a cache. `counts` are by sample."""
    is_live = positions(x.shape, axis) < lifted(counts).reshape(-1, *[1] * (x.ndim - 1))
    return jnp.where(is_live, x, np.array(filler, x.dtype))


def _per_sample(x: Any) -> Array:
    return lifted(x).reshape(-1, 1, 1, 1)


def _band(queries: int, keys: int, start: Any, before: int = -1, after: int = -1) -> list[Array]:
    """The keys that lie at most so far from a query. The first query has position `start`."""
    shape = 1, 1, queries, keys
    own, key = positions(shape, 2), positions(shape, 3)
    own = own + start if isinstance(start, int) else own + _per_sample(start)
    sees_all = isinstance(start, int) and start + after >= keys - 1
    bounds = [key <= own + after] if after >= 0 and not sees_all else []
    return [*bounds, key >= own - before] if before >= 0 else bounds


def _first_keys(keys: int, counts: Any) -> Array:
    return positions((1, 1, 1, keys), 3) < _per_sample(counts)


@op("Attention", floats_alone=True)
def attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    key_counts: Value | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,
    node: Node,
) -> list[Array]:
    queries, start = split_heads(q, q_num_heads), 0
    k, v = split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    if past_key is not None:
        k, v, start = concat(past_key, k, axis=2), concat(past_value, v, axis=2), past_key.shape[2]
    length, keys, allowed, biases = queries.shape[2], k.shape[2], [], []
    if rounds_each_step(q, keys):
        raise Declines
    counts = node.checked(key_counts, 0, keys, "number of keys") if key_counts else None
    if counts is not None:
        start = counts - length
    allowed += _band(length, keys, start, left_window_size, 0 if is_causal else right_window_size)
    if mask is not None:
        pads = [*[(0, 0)] * (mask.ndim - 1), (0, keys - mask.shape[-1])]
        if mask.dtype == bool:
            allowed.append(jnp.pad(mask, pads))
        else:
            biases.append(jnp.pad(mask, pads, constant_values=np.array(-np.inf, mask.dtype)))
    y, *scores = attend(
        queries, k, v.astype(q.dtype), scale, biases, allowed, softcap, counts=counts
    )
    return [_join_heads(y) if q.ndim == 3 else y, k, v, scores[qk_matmul_output_mode]]


def _rotated(x: Array, cos: Array, sin: Array, interleaved: int, width: int = 0) -> Array:
    """`cos` and `sin` are [batch, positions, pairs]. Elements beyond those pairs stay."""
    pairs = width // 2 or cos.shape[-1]
    turned, kept = parts_of(x, 3, [2 * pairs, x.shape[-1] - 2 * pairs])
    cos, sin = (table[:, None, :, :pairs] for table in (cos, sin))
    y: Array = concat(graph_op("Rotary", turned, cos, sin, interleaved=interleaved), kept, axis=3)
    return y


def _rows(node: Node, index: Any, *tables: Array) -> list[Array]:
    checked = node.checked(index, 0, len(tables[0]) - 1, "position")
    return [picked(table, [checked]) for table in tables]


@op("RotaryEmbedding", floats_alone=True)
def rotary_embedding(
    x: Array,
    cos: Array,
    sin: Array,
    position_ids: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    node: Node,
) -> Array:
    heads = split_heads(x, num_heads)
    cos, sin = _rows(node, position_ids, cos, sin) if position_ids else (cos, sin)
    y = _rotated(heads, cos, sin, interleaved, rotary_embedding_dim or heads.shape[-1])
    return _join_heads(y) if x.ndim == 3 else y


@op("RotaryEmbedding", domain=RUNTIME)
def runtime_rotary_embedding(
    x: Array,
    position_ids: Value,
    cos: Array,
    sin: Array,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    node: Node,
) -> Array:
    """ONNX Runtime reads `scale`, and applies it nowhere."""
    index = position_ids.array
    if index.ndim < 2:  # the first position
        index = index.reshape(1, 1) + np.arange(x.shape[-2], dtype=index.dtype)
    num_heads = num_heads or x.shape[-1] // (2 * cos.shape[-1])
    heads = split_heads(x, num_heads)
    cos, sin = _rows(node, index, cos, sin)
    y = _rotated(heads, cos, sin, interleaved, rotary_embedding_dim)
    return _join_heads(y) if x.ndim == 3 else y


@op("GroupQueryAttention", domain=RUNTIME)
def group_query_attention(
    q: Array,
    k: Array | None,
    v: Array | None,
    past_key: Array | None,
    past_value: Array | None,
    last_positions: Value,
    total_length: Value,
    cos: Array | None = None,
    sin: Array | None = None,
    position_ids: Value | None = None,
    bias: Array | None = None,
    sink: Array | None = None,
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    q_gain: Array | None = None,
    k_gain: Array | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    local_window_size: int = -1,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float | None = None,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
    node: Node,
) -> list[Array]:
    """The cache grows to `total_length`, or keeps its size if it is a buffer with room to spare."""
    if k_scale or v_scale:
        raise GraphError("a quantised cache is not supported")
    if k is None or v is None:
        counts = [num_heads, kv_num_heads, kv_num_heads]
        q, k, v = parts_of(split_heads(q, sum(counts)), 1, counts)
    q, k, v = (
        split_heads(q, num_heads),
        split_heads(k, kv_num_heads),
        split_heads(v, kv_num_heads),
    )
    if q_gain is not None and k_gain is not None:
        q, k = (
            rms_normalization(*each, epsilon=qk_norm_epsilon) for each in ((q, q_gain), (k, k_gain))
        )
    length, held = q.shape[2], 0 if past_key is None else past_key.shape[2]
    total = total_length.array.reshape(())
    keys = int(node.known(xp(total).maximum(total, max(held, length)), "cache"))
    counts = node.checked(last_positions.array.ravel(), 0, keys - 1, "seqlens_k") + 1
    start = xp(counts).maximum(counts - length, 0)  # a first prompt may end in padding
    if do_rotary and cos is not None and sin is not None:
        index = position_ids or start[:, None] + np.arange(length, dtype=np.int32)
        cos, sin = _rows(node, index, cos, sin)
        q, k = (_rotated(x, cos, sin, rotary_interleaved) for x in (q, k))
    k, v = _extended(past_key, k, start, keys), _extended(past_value, v, start, keys)
    before = local_window_size - 1 if local_window_size > 0 else -1
    allowed = _band(length, keys, start, before, 0 if causal else -1)
    biases = [] if bias is None else [jnp.pad(bias, [*[(0, 0)] * 3, (0, keys - bias.shape[-1])])]
    if sink is None and smooth_softmax == 1:
        sink = jnp.zeros(num_heads, q.dtype)
    y, *_ = attend(q, k, v, scale, biases, allowed, softcap, sink, counts)
    return [_join_heads(y), k, v]


def _extended(past: Array | None, new: Array, start: Any, size: int) -> Array:
    if size == new.shape[2]:
        return new
    if past is None or not past.size:
        cache = jnp.zeros((*new.shape[:2], size, new.shape[3]), new.dtype)
    else:
        cache = jnp.pad(past, [(0, 0), (0, 0), (0, size - past.shape[2]), (0, 0)])
    return written(cache, new, start, 2)


def _padding_bias(mask: Array, batch: int, keys: int, filler: float) -> Array:
    """From the length of each sample, from its end and its start, or from a mask of ones."""
    if mask.ndim == 1 and mask.size in (batch, 2 * batch):
        visible = _first_keys(keys, mask[:batch])
        if mask.size > batch:
            visible &= ~_first_keys(keys, mask[batch:])
    elif mask.ndim in (2, 3):
        visible = (mask > 0).reshape(len(mask), 1, -1, mask.shape[-1])
    else:
        raise GraphError(f"a mask of shape {list(mask.shape)} is not supported")
    return jnp.where(visible, np.float32(0), np.float32(filler))


def _multi_head(
    heads: Sequence[Array],
    past: Sequence[Array | None],
    mask: Array | None,
    bias: Array | None,
    *,
    mask_filter_value: float = -10000.0,
    scale: float | None = None,
    unidirectional: int = 0,
) -> list[Array]:
    q, k, v = heads
    if past[0] is not None:
        k, v = concat(past[0], k, axis=2), concat(past[1], v, axis=2)
    length, keys = q.shape[2], k.shape[2]
    biases = [] if bias is None else [bias]
    if mask is not None:
        biases.append(_padding_bias(mask, len(q), keys, mask_filter_value))
    start = 0 if past[0] is None else past[0].shape[2]
    allowed = _band(length, keys, start, after=0) if unidirectional else []
    return [_join_heads(attend(q, k, v, scale, biases, allowed)[0]), k, v]


@op("MultiHeadAttention", domain=RUNTIME)
def multi_head_attention(
    q: Array,
    k: Array | None = None,
    v: Array | None = None,
    bias: Array | None = None,
    mask: Array | None = None,
    attention_bias: Array | None = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    *,
    num_heads: int,
    **attrs: Any,
) -> list[Array]:
    """Packed operands are [batch, positions, heads, 3 or 2, size]. Split ones take no bias."""
    given = [x for x in (q, k, v) if x is not None]
    if given[-1].ndim == 5:
        packed = given.pop()
        given += [packed[:, :, :, n].reshape(*packed.shape[:2], -1) for n in range(packed.shape[3])]
    if bias is not None:
        shifts = parts_of(bias, 0, [x.shape[-1] * (num_heads if x.ndim == 4 else 1) for x in given])
        given = [x + shift if x.ndim == 3 else x for x, shift in zip(given, shifts, strict=True)]
    heads = [split_heads(x, num_heads) for x in given]
    return _multi_head(heads, [past_key, past_value], mask, attention_bias, **attrs)


@op("Attention", domain=RUNTIME)
def runtime_attention(
    x: Array,
    weights: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    past: Array | None = None,
    attention_bias: Array | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Ints = (),
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    node: Node,
    **attrs: Any,
) -> list[Array | None]:
    if do_rotary or past_present_share_buffer:
        raise GraphError("do_rotary and past_present_share_buffer are not supported")
    parts = parts_of(product(x, weights, bias), 2, qkv_hidden_sizes or [weights.shape[1] // 3] * 3)
    heads = [split_heads(part, num_heads) for part in parts]
    held = [None, None] if past is None else [past[0], past[1]]
    y, k, v = _multi_head(heads, held, mask, attention_bias, **attrs)
    return [y, jnp.stack([k, v]) if node.wants(1) else None]
