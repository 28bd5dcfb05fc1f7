"""Flax models, forward and in a training step, and one program that is no model."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

Program = tuple[Callable[..., Any], tuple[Any, ...]]  # a function and its arguments
KEY = jax.random.key(0)


class Transformer(nn.Module):
    width: int = 256
    layers: int = 4
    heads: int = 4

    @nn.compact
    def __call__(self, ids: jax.Array) -> jax.Array:
        x, mask = nn.Embed(1000, self.width)(ids), nn.make_causal_mask(ids)
        for _ in range(self.layers):
            x += nn.MultiHeadDotProductAttention(self.heads)(nn.LayerNorm()(x), mask=mask)
            x += nn.Dense(self.width)(nn.gelu(nn.Dense(4 * self.width)(nn.LayerNorm()(x))))
        return nn.Dense(1000)(nn.LayerNorm()(x))


class ResNet(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for width in (32, 64, 128):
            x = nn.relu(nn.GroupNorm(8)(nn.Conv(width, (3, 3))(x)))
            y = nn.relu(nn.GroupNorm(8)(nn.Conv(width, (3, 3))(x)))
            x = nn.max_pool(nn.relu(x + nn.Conv(width, (3, 3))(y)), (2, 2), (2, 2))
        return nn.Dense(10)(x.mean((1, 2)))


class Separable(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.Conv(64, (4, 4), 4)(x)
        for _ in range(4):
            y = nn.LayerNorm()(nn.Conv(64, (7, 7), feature_group_count=64)(x))
            x += nn.Dense(64)(nn.gelu(nn.Dense(256)(y)))
        return nn.Dense(10)(x.mean((1, 2)))


def forward(model: nn.Module, x: jax.Array) -> Program:
    return model.apply, (model.init(KEY, x), x)


def training(model: nn.Module, x: jax.Array) -> Program:
    """One step of SGD with momentum, whose state after the first step is the gradient."""
    params, optimiser = model.init(KEY, x), optax.sgd(1e-2, momentum=0.9)
    labels = jax.random.randint(KEY, jax.eval_shape(model.apply, params, x).shape[:-1], 0, 10)

    def loss(params: Any, x: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(
            model.apply(params, x), labels
        ).mean()

    def step(params: Any, state: Any, x: jax.Array) -> Any:
        value, gradients = jax.value_and_grad(loss)(params, x)
        updates, state = optimiser.update(gradients, state)
        return value, optax.apply_updates(params, updates), state

    return step, (params, optimiser.init(params), x)


def spectrum(x: jax.Array) -> Any:
    """No product or convolution at all."""
    power = jnp.abs(jnp.fft.rfft(x)) ** 2
    return jnp.sort(power, -1), jax.lax.fori_loop(0, 20, lambda _, y: jnp.cumsum(y, -1) / 256, x)


def ids(*shape: int) -> jax.Array:
    return jax.random.randint(KEY, shape, 0, 1000)


def normal(*shape: int) -> jax.Array:
    return jax.random.normal(KEY, shape)


SUITE: dict[str, Callable[[], Program]] = {
    "transformer": lambda: forward(Transformer(), ids(2, 512)),
    "transformer-train": lambda: training(Transformer(), ids(2, 512)),
    "resnet": lambda: forward(ResNet(), normal(32, 32, 32, 3)),
    "resnet-train": lambda: training(ResNet(), normal(32, 32, 32, 3)),
    "separable": lambda: forward(Separable(), normal(4, 128, 128, 3)),
    "separable-train": lambda: training(Separable(), normal(4, 128, 128, 3)),
    "lstm-scan": lambda: forward(nn.RNN(nn.OptimizedLSTMCell(256)), normal(16, 100, 128)),
    "spectrum": lambda: (spectrum, (normal(256, 512),)),
}
