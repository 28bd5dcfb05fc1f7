"""Plain PyTorch for the few ATen ops that Dynamo's graphs hold, and the exporter does not expect.

Each takes the arguments of the op that it stands in for.
"""

import math
from functools import partial
from typing import Any

import torch
from torch.nn import functional

_aten = torch.ops.aten
_KEY_PADDING = 1  # the `mask_type` of a mask of shape [batch, keys]


def _attention(
    query: Any,
    key: Any,
    value: Any,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Any = None,
    scale: float | None = None,
) -> tuple[Any]:
    """The exporter's own form lacks shared key heads, and gives NaN for a row without keys."""
    if attn_mask is not None and attn_mask.shape[-1] != key.shape[2]:
        attn_mask = attn_mask.expand(*attn_mask.shape[:-1], key.shape[2])
    result = functional.scaled_dot_product_attention(
        *(query, key, value, attn_mask, dropout_p, is_causal),
        scale=scale,
        enable_gqa=query.shape[1] != key.shape[1],
    )
    return (result,)


def _multi_head_attention(
    query: Any,
    key: Any,
    value: Any,
    width: int,
    heads: int,
    qkv_weight: Any,
    qkv_bias: Any,
    out_weight: Any,
    out_bias: Any,
    mask: Any = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Any, Any]:
    """The fast path of `nn.MultiheadAttention`. Whatever is not 0 in a mask hides a key."""
    projections = zip((query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3), strict=True)
    q, k, v = (
        functional.linear(*each).unflatten(-1, (heads, -1)).transpose(1, 2) for each in projections
    )
    scores = q @ k.mT * (width // heads) ** -0.5
    if mask is not None:
        mask = mask[:, None, None] if mask_type == _KEY_PADDING and mask.dim() == 2 else mask
        scores = scores.masked_fill(mask.bool(), -math.inf)
    weights = scores.softmax(-1)
    result = functional.linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    return result, weights.mean(1) if need_weights and average_weights else weights


def _encoder_layer(
    x: Any,
    width: int,
    heads: int,
    qkv_weight: Any,
    qkv_bias: Any,
    out_weight: Any,
    out_bias: Any,
    use_gelu: bool,
    norm_first: bool,
    epsilon: float,
    gamma1: Any,
    beta1: Any,
    gamma2: Any,
    beta2: Any,
    weight1: Any,
    bias1: Any,
    weight2: Any,
    bias2: Any,
    mask: Any = None,
    mask_type: int | None = None,
) -> Any:
    """The fast path of `nn.TransformerEncoderLayer`."""

    def attend(x: Any) -> Any:
        weights = qkv_weight, qkv_bias, out_weight, out_bias
        return _multi_head_attention(
            x, x, x, width, heads, *weights, mask, False, False, mask_type
        )[0]

    def feed_forward(x: Any) -> Any:
        activation = functional.gelu if use_gelu else functional.relu
        return functional.linear(activation(functional.linear(x, weight1, bias1)), weight2, bias2)

    for block, gamma, beta in ((attend, gamma1, beta1), (feed_forward, gamma2, beta2)):
        norm = partial(
            functional.layer_norm, normalized_shape=[width], weight=gamma, bias=beta, eps=epsilon
        )
        x = x + block(norm(x)) if norm_first else norm(x + block(x))
    return x


# ONNX's batch norm keeps the biased variance as its running one, and PyTorch's the unbiased.
_BATCH_NORM = _aten._native_batch_norm_legit_functional.default

STAND_INS = {
    _aten.view.default: _aten.reshape.default,
    _aten._unsafe_view.default: _aten.reshape.default,
    _aten._scaled_dot_product_flash_attention_for_cpu.default: _attention,
    _aten._native_multi_head_attention.default: _multi_head_attention,
    _aten._transformer_encoder_layer_fwd.default: _encoder_layer,
    _BATCH_NORM: torch._decomp.decomposition_table[_BATCH_NORM],
}
