"""Models of other libraries, with their state."""

import jax
import jax.numpy as jnp
import pytest
from jit_harness import X, assert_same, normal, watching_kernels
from kernel_harness import needs_kernels

import jaxgraph

pytestmark = needs_kernels
KEY = jax.random.key(0)


def assert_agrees_with_kernels(function, *arguments):
    with watching_kernels() as kernels:
        got = jaxgraph.jit(function)(*arguments)
    assert kernels
    assert_same(got, jax.jit(function)(*arguments), 1e-4)


def test_an_nnx_model_trains_with_batch_statistics_and_dropout():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # it may lag behind JAX
    rngs, filters = nnx.Rngs(0), lambda key, shape, dtype: jnp.asarray(normal(*shape) / 8)
    model = nnx.Sequential(
        nnx.Conv(8, 16, (3, 3), use_bias=False, kernel_init=filters, rngs=rngs),
        nnx.BatchNorm(16, rngs=rngs),
        nnx.gelu,
        nnx.Dropout(0.25, rngs=rngs),
    )
    structure, state = nnx.split(model)

    def step(state, x):
        model = nnx.merge(structure, state, copy=True)
        loss, gradients = nnx.value_and_grad(lambda model: jnp.mean(model(x) ** 2))(model)
        return loss, gradients, nnx.state(model)

    assert_agrees_with_kernels(step, state, normal(2, 16, 16, 8))


def test_an_equinox_model_is_an_argument():
    eqx = pytest.importorskip("equinox")
    model = eqx.nn.RMSNorm(64), eqx.nn.MultiheadAttention(2, 64, key=KEY)
    arrays, rest = eqx.partition(model, eqx.is_array)

    def loss(arrays, x):
        norm, attention = eqx.combine(arrays, rest)
        x = eqx.nn.RotaryPositionalEmbedding(64)(jax.vmap(norm)(x))
        return jnp.mean(attention(x, x, x, mask=jnp.tri(len(x), dtype=bool)) ** 2)

    assert_agrees_with_kernels(jax.value_and_grad(loss), arrays, X)


def test_a_flax_model_takes_a_step_of_adam():
    nn, optax = pytest.importorskip("flax.linen"), pytest.importorskip("optax")
    model = nn.Sequential([nn.Dense(96), nn.LayerNorm(), nn.silu, nn.Dense(64)])
    optimiser = optax.chain(optax.clip_by_global_norm(1), optax.adamw(1e-3, eps=1e-3))
    params = jax.tree.map(lambda x: normal(*x.shape) / 8, jax.eval_shape(model.init, KEY, X))

    def step(params, state, x):
        gradients = jax.grad(lambda params: jnp.mean((model.apply(params, x) - x) ** 2))(params)
        updates, state = optimiser.update(gradients, state, params)
        return optax.apply_updates(params, updates), state

    assert_agrees_with_kernels(step, params, jax.jit(optimiser.init)(params), X)
