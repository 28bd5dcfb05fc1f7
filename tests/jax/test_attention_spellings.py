"""However attention is spelt, neither it nor its gradient stores a [queries, keys] tensor."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jit_harness import assert_same, normal
from kernel_harness import needs_kernels

import jaxgraph
from jaxgraph.compiler import Options
from jaxgraph.compiler.planning.plan import make_plan
from jaxgraph.passes.context import Context
from jaxgraph.passes.pipeline import optimize

eqx, nn = pytest.importorskip("equinox"), pytest.importorskip("flax.linen")
pytestmark = needs_kernels

BATCH, TOKENS, HEADS, DEPTH = 2, 67, 4, 8
LENGTHS = np.array([40, TOKENS], np.int32)
attention = jax.nn.dot_product_attention


def operands(key_heads=HEADS, tokens=TOKENS):
    heads = HEADS, key_heads, key_heads
    return tuple(normal(BATCH, tokens, n, DEPTH, seed=seed) for seed, n in enumerate(heads))


def causal():
    return jnp.tril(jnp.ones((TOKENS, TOKENS), bool))


def padded_flax(q, k, v):
    """The rows of the padding are fully masked, and get uniform weights."""
    is_token = jnp.arange(TOKENS) < LENGTHS[:, None]
    padding = nn.make_attention_mask(is_token, is_token)
    return nn.dot_product_attention(
        q, k, v, mask=nn.combine_masks(padding, nn.make_causal_mask(is_token))
    )


def grouped_with_lengths(q, k, v):
    lengths = {"query_seq_lengths": LENGTHS, "key_value_seq_lengths": LENGTHS}
    return attention(q, k, v, local_window_size=(20, 3), **lengths)


def grouped_without_a_mask(q, k, v):
    return attention(q, k, v)


def in_bf16(*qkv):
    return attention(*(x.astype(jnp.bfloat16) for x in qkv), is_causal=True)


def equinox_heads(q, k, v):
    layer = eqx.nn.MultiheadAttention(HEADS, HEADS * DEPTH, key=jax.random.key(0))
    return jax.vmap(partial(layer, mask=causal()))(
        *(x.reshape(BATCH, TOKENS, -1) for x in (q, k, v))
    )


def added_mask(*qkv):
    q, k, v = (x.swapaxes(1, 2) for x in qkv)
    return jax.nn.softmax(q @ k.mT / math.sqrt(DEPTH) - 1e9 * (1 - jnp.tri(TOKENS))) @ v


def repeated_heads(q, k, v):
    k, v = (jnp.repeat(x, 2, axis=2) for x in (k, v))
    scores = jnp.where(causal(), jnp.einsum("bqhd,bkhd->bhqk", q, k), -jnp.inf)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v)


def capped(q, k, v):
    scores = jnp.einsum("btkgd,bskd->btkgs", q.reshape(BATCH, TOKENS, 2, 2, DEPTH), k)
    scores = jnp.where(causal()[:, None, None], 5 * jnp.tanh(scores / 5), -2e38)
    return jnp.einsum("btkgs,bskd->btkgd", jax.nn.softmax(scores), v)


def keys_first(q, k, v):
    distance = jnp.abs(jnp.arange(TOKENS)[:, None] - jnp.arange(TOKENS))
    scores = jnp.einsum("bkhd,bqhd->bkqh", k, q) - distance[..., None] * jnp.arange(HEADS)
    return jnp.einsum("bkqh,bkhd->bqhd", jax.nn.softmax(scores, axis=1), v)


def own_keys(q, k, v):
    """The three gradients are added up."""
    x = q.swapaxes(1, 2)
    return jax.nn.softmax(x @ x.mT / 8) @ x


KEY_HEADS = {
    padded_flax: 4,
    grouped_with_lengths: 2,
    grouped_without_a_mask: 2,
    in_bf16: 1,
    equinox_heads: 4,
    added_mask: 4,
    repeated_heads: 2,
    capped: 2,
    keys_first: 4,
    own_keys: 4,
}


def training(function):
    return jax.value_and_grad(lambda qkv: jnp.square(function(*qkv).astype(jnp.float32)).sum())


@pytest.mark.parametrize("function", KEY_HEADS)
def test_no_scores_and_no_mask_reach_memory(function):
    graph = jaxgraph.from_jax(training(function), operands(KEY_HEADS[function]))
    plan = make_plan(optimize(graph, Context()), (), Options(), declared=False)
    written = [t for step in (*plan.folded, *plan.steps) for t in step.outputs]
    assert [t.type for t in written if t.size % TOKENS**2 == 0] == []


@pytest.mark.parametrize("function", [padded_flax, grouped_without_a_mask, keys_first])
def test_values_and_gradients(function):
    step, qkv = training(function), operands(KEY_HEADS[function])
    assert_same(jaxgraph.jit(step)(qkv), jax.jit(step)(qkv))


def test_a_maximum_that_is_transposed_otherwise_stays():
    def shifted(x):
        return jnp.exp(x.transpose(1, 0, 2) - x.max(-1, keepdims=True).reshape(8, 8, 1))

    def mapped(x):
        return jax.vmap(jax.nn.softmax, 1)(x), shifted(x + 1)

    assert_same(jaxgraph.jit(mapped)(normal(8, 8, 8)), mapped(normal(8, 8, 8)))


def test_memory_is_linear_under_an_outer_gradient():
    tokens = 2048
    step = training(jaxgraph.jit(partial(attention, is_causal=True)))
    memory = jax.jit(step).lower(operands(tokens=tokens)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < tokens**2 * 2
