"""Other libraries and spellings, small programs, and work that is not deep learning."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import lax

from jax_programs.flax_models import KEY, forward, ids, normal, training


def adam_step(loss, params, *batch):
    optimiser = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3, eps=1e-3))

    def step(params, state, *batch):
        value, gradients = jax.value_and_grad(loss)(params, *batch)
        updates, state = optimiser.update(gradients, state, params)
        return value, optax.apply_updates(params, updates), state

    return step, (params, optimiser.init(params), *batch)


def equinox_step(model, x):
    params, static = eqx.partition(model, eqx.is_array)
    return adam_step(lambda p, x: (jax.vmap(eqx.combine(p, static))(x) ** 2).mean(), params, x)


def equinox_cnn():
    keys, layers = jax.random.split(KEY, 3), []
    for key, (before, after) in zip(keys, [(3, 32), (32, 64), (64, 96)], strict=True):
        layers += [
            eqx.nn.Conv2d(before, after, 3, padding=1, key=key),
            eqx.nn.GroupNorm(4, after),
            eqx.nn.Lambda(jax.nn.silu),
            eqx.nn.MaxPool2d(2, 2),
        ]
    return eqx.nn.Sequential(layers)


class EquinoxBlock(eqx.Module):
    norm: eqx.nn.LayerNorm
    attention: eqx.nn.MultiheadAttention
    mlp: eqx.nn.MLP

    def __init__(self, width):
        self.norm = eqx.nn.LayerNorm(width)
        self.attention = eqx.nn.MultiheadAttention(6, width, key=KEY)
        self.mlp = eqx.nn.MLP(width, width, 4 * width, 1, jax.nn.gelu, key=KEY)

    def __call__(self, x):
        y = jax.vmap(self.norm)(x)
        x += self.attention(y, y, y)
        return x + jax.vmap(self.mlp)(x)


def llama_weights(layers, width=256, dtype="float32"):
    shapes = {"q": width, "k": width // 4, "v": width // 4, "o": width}
    shapes |= {"gate": 3 * width, "up": 3 * width}
    keys = iter(jax.random.split(KEY, 7))
    weights = {
        name: jax.random.normal(next(keys), (layers, width, n)) for name, n in shapes.items()
    }
    weights["down"] = jax.random.normal(next(keys), (layers, 3 * width, width))
    return {name: (w / 32).astype(dtype) for name, w in weights.items()}


def llama(weights, x):
    """Hand-written, with its layers in a scan: RMSNorm, rotary embedding, GQA and SwiGLU."""
    angles = jnp.arange(x.shape[1])[:, None, None] * 1e4 ** -(jnp.arange(16) / 16)
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)

    def norm(x):
        return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)

    def rotate(x):
        first, second = jnp.split(x, 2, -1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)

    def layer(x, w):
        q, k, v = ((norm(x) @ w[name]).reshape(*x.shape[:2], -1, 32) for name in "qkv")
        mixed = jax.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
        x += mixed.reshape(x.shape) @ w["o"]
        return x + (jax.nn.silu(norm(x) @ w["gate"]) * (norm(x) @ w["up"])) @ w["down"], None

    return lax.scan(layer, x, weights)[0]


class UNet(nnx.Module):
    def __init__(self, rngs):
        self.first, self.down = (
            nnx.Conv(3, 32, (3, 3), rngs=rngs),
            nnx.Conv(32, 64, (3, 3), rngs=rngs),
        )
        self.norm, self.dropout = nnx.BatchNorm(64, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)
        self.up = nnx.ConvTranspose(64, 32, (4, 4), 2, rngs=rngs)
        self.last = nnx.Conv(64, 3, (1, 1), rngs=rngs)

    def __call__(self, x):
        skip = nnx.leaky_relu(self.first(x))
        y = self.dropout(nnx.relu(self.norm(self.down(nnx.avg_pool(skip, (2, 2), (2, 2))))))
        return self.last(jnp.concatenate([skip, self.up(y)], -1))


def unet_step():
    structure, params, rest = nnx.split(UNet(nnx.Rngs(0)), nnx.Param, ...)

    def loss(params, rest, x):
        return ((nnx.merge(structure, params, rest, copy=True)(x) - x) ** 2).mean()

    return adam_step(loss, params, rest, normal(8, 64, 64, 3))


def decode(w, keys, values, x, position):
    """One token against a cache, and then nucleus sampling's cut."""
    q, k, v = jnp.split((x @ w["qkv"]).reshape(1, 1, -1, 64), 3, 2)
    keys = lax.dynamic_update_slice_in_dim(keys, k, position, 1)
    values = lax.dynamic_update_slice_in_dim(values, v, position, 1)
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, keys) / 8
    weights = jax.nn.softmax(jnp.where(jnp.arange(keys.shape[1]) <= position, scores, -1e30))
    logits = jnp.einsum("bhqk,bkhd->bqhd", weights, values).reshape(1, -1) @ w["head"]
    return keys, values, (jnp.cumsum(jnp.sort(jax.nn.softmax(logits)), -1) > 0.1).sum()


def decoding():
    w = {"qkv": normal(512, 1536) / 32, "head": normal(512, 8000) / 32}
    return decode, (w, normal(1, 1024, 8, 64), normal(1, 1024, 8, 64), normal(1, 512), 700)


def k_means(points, centres):
    def step(_, centres):
        distances = (centres**2).sum(-1) - 2 * points @ centres.T
        members = jax.nn.one_hot(distances.argmin(-1), len(centres))
        return members.T @ points / (members.sum(0)[:, None] + 1)

    return lax.fori_loop(0, 3, step, centres)


def heat(u):
    def step(_, u):
        around = sum(jnp.roll(u, shift, axis) for shift in (1, -1) for axis in (0, 1))
        return u + 0.1 * (around - 4 * u)

    return lax.fori_loop(0, 50, step, u)


def gravity(x):
    offsets = x[:, None] - x[None]
    return (offsets * ((offsets**2).sum(-1, keepdims=True) + 0.01) ** -1.5).sum(1)


def gaussian_process(x, y):
    kernel = jnp.exp(-0.5 * ((x[:, None] - x[None]) ** 2).sum(-1)) + jnp.eye(len(x))
    factor = jnp.linalg.cholesky(kernel)
    return y @ jax.scipy.linalg.cho_solve((factor, True), y) + jnp.log(jnp.diag(factor)).sum()


SUITE = {
    "equinox-mlp-train": lambda: equinox_step(
        eqx.nn.MLP(784, 10, 512, 2, key=KEY), normal(128, 784)
    ),
    "equinox-cnn-train": lambda: equinox_step(equinox_cnn(), normal(16, 3, 48, 48)),
    "equinox-block-train": lambda: equinox_step(EquinoxBlock(192), normal(8, 197, 192)),
    "llama-scan": lambda: (llama, (llama_weights(3), normal(1, 1024, 256))),
    "llama-scan-bf16": lambda: (
        llama,
        (llama_weights(3, dtype="bfloat16"), normal(1, 1024, 256).astype("bfloat16")),
    ),
    "llama-scan-train": lambda: adam_step(
        lambda w, x: (llama(w, x) ** 2).mean(), llama_weights(3), normal(2, 256, 256)
    ),
    "nnx-unet-train": unet_step,
    "gru-train": lambda: training(nn.RNN(nn.GRUCell(128)), normal(32, 50, 64)),
    "embedding-bag": lambda: forward(nn.Sequential([nn.Embed(1000, 64), jnp.tanh]), ids(64, 100)),
    "tiny-mlp": lambda: forward(nn.Sequential([nn.Dense(32), nn.relu, nn.Dense(4)]), normal(8, 16)),
    "decode-step": decoding,
    "k-means": lambda: (k_means, (normal(20000, 32), normal(64, 32))),
    "heat": lambda: (heat, (normal(512, 512),)),
    "gravity": lambda: (gravity, (normal(1024, 3),)),
    "gaussian-process": lambda: (jax.grad(gaussian_process), (normal(512, 8), normal(512))),
}
