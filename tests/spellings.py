"""Softmax, norms and activations, as libraries and people write them in JAX."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax

ROWS, IMAGES = (3, 5, 12), (3, 4, 5, 12)


@dataclass(frozen=True)
class Spelling:
    kind: str | None  # to which it is raised
    function: Callable  # of x and the parameters
    shape: tuple[int, ...] = ROWS
    parameters: tuple[tuple[int, ...], ...] = ()
    has_gradient_op: bool = True


def linen(kind, module, shape=ROWS, names=("scale", "bias"), **options):
    def function(x, *parameters):
        return module.apply({"params": dict(zip(names, parameters, strict=True))}, x)

    return Spelling(kind, function, shape, ((shape[-1],),) * len(names), **options)


def linen_batch_norm(x, scale, bias, axis=-1):
    old = {"mean": jnp.zeros(x.shape[axis]), "var": jnp.ones(x.shape[axis])}
    variables = {"params": {"scale": scale, "bias": bias}, "batch_stats": old}
    y, new = nn.BatchNorm(False, axis).apply(variables, x, mutable=["batch_stats"])
    return y, lax.stop_gradient(new)


def with_nnx(kind, build, shape=ROWS, names=("scale", "bias")):
    def function(x, *parameters):
        nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # it lags behind the newest JAX
        module = build(nnx)(rngs=nnx.Rngs(0))
        for name, parameter in zip(names, parameters, strict=True):
            setattr(module, name, nnx.Param(parameter))
        return module(x)

    return Spelling(kind, function, shape, ((shape[-1],),) * len(names))


def equinox(kind, build, shape, parameter, batch_axes):
    def function(x, weight, bias):
        module = eqx.tree_at(lambda m: (m.weight, m.bias), build(), (weight, bias))
        for _ in range(batch_axes):
            module = jax.vmap(module)
        return module(x)

    return Spelling(kind, function, shape, (parameter, parameter))


def equinox_batch_norm(x, weight, bias):
    module, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(12, "batch", mode="batch")
    module = eqx.tree_at(lambda m: (m.weight, m.bias), module, (weight, bias))
    return jax.vmap(lambda image: module(image, state)[0], axis_name="batch")(x)


def plain_softmax(x, axis=-1):
    """The gradient also flows through the maximum."""
    e = jnp.exp(x - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def softmax_by_reciprocal(x):
    e = jnp.exp(x - lax.stop_gradient(x.max(-1))[..., None])
    return (1 / e.sum(-1))[..., None] * e


def softmax_by_its_own_rule(x):
    with jax.softmax_custom_jvp(True):
        return jax.nn.softmax(x)


def plain_log_softmax(x):
    x = x - x.max(-1, keepdims=True)
    return x - jnp.log(jnp.exp(x).sum(-1, keepdims=True))


def mean_cross_entropy(x):
    return optax.softmax_cross_entropy_with_integer_labels(x, jnp.ones(x.shape[:-1], int)).mean()


def by_deviation(x, gamma, beta, axis=-1, **options):
    mean, variance = x.mean(axis, keepdims=True), x.var(axis, keepdims=True, **options)
    return gamma * (x - mean) / jnp.sqrt(variance + 1e-5) + beta


def like_haiku(x, gamma, beta):
    mean, variance = jnp.mean(x, -1, keepdims=True), jnp.var(x, -1, keepdims=True)
    gamma, beta, mean = (jnp.broadcast_to(each, x.shape) for each in (gamma, beta, mean))
    return gamma * lax.rsqrt(variance + 1e-5) * (x - mean) + beta


def by_power(x):
    centred = x - x.sum(-1, keepdims=True) * (1 / x.shape[-1])
    return centred * ((centred * centred).mean(-1, keepdims=True) + 1e-12) ** -0.5


def like_llama(x, weight):
    wide = x.astype(jnp.float32)
    return weight * (wide / jnp.sqrt(jnp.power(wide, 2).mean(-1, keepdims=True) + 1e-6)).astype(
        x.dtype
    )


def like_gemma(x, scale):
    return x * lax.rsqrt(jnp.mean(jnp.square(x), -1, keepdims=True) + 1e-6) * (1 + scale)


def groups_like_torch(x, gamma, beta):
    y = jax.nn.standardize(x.reshape(len(x), 3, -1), -1).reshape(x.shape)
    return y * gamma[:, None, None] + beta[:, None, None]


def with_fixed_variance(x):
    variance = lax.stop_gradient(x.var(-1, keepdims=True))
    return (x - x.mean(-1, keepdims=True)) * lax.rsqrt(variance + 1e-5)


def gelu_like_gpt2(x, cubic=0.044715):
    return 0.5 * x * (1 + jnp.tanh(math.sqrt(2 / math.pi) * (x + cubic * jnp.power(x, 3.0))))


def unshifted(x):
    return jnp.exp(x) / jnp.exp(x).sum(-1, keepdims=True)


def softmax_plus(x, above, below):
    e = jnp.exp(x - x.max(-1, keepdims=True))
    return (e + above) / (e.sum(-1, keepdims=True) + below)


def less_absolute_mean(x):
    mean = x.mean((0, 1, 2))
    return (x - jnp.abs(mean)) * lax.rsqrt((x * x).mean((0, 1, 2)) - mean**2 + 1e-5)


def divided(x, by):
    return (x - x.mean(-1, keepdims=True)) / by(x.var(-1, keepdims=True))


_PAIR, _PLANES = ((12,), (12,)), (3, 12, 4, 5)
_BATCH_NORM = "BatchNormForwardTraining"

SPELLINGS = {
    "softmax": Spelling("SoftMax", jax.nn.softmax),
    "softmax-first-axis": Spelling("SoftMax", lambda x: jax.nn.softmax(x, 0)),
    "softmax-two-axes": Spelling("SoftMax", lambda x: jax.nn.softmax(x, (1, 2)), IMAGES),
    "softmax-one-row": Spelling("SoftMax", jax.nn.softmax, (12,)),
    "softmax-plain": Spelling("SoftMax", plain_softmax),
    "softmax-reciprocal": Spelling("SoftMax", softmax_by_reciprocal),
    "softmax-own-rule": Spelling("SoftMax", softmax_by_its_own_rule),
    "softmax-residual": Spelling("SoftMax", lambda x: x + jax.nn.softmax(x)),
    "softmax-where": Spelling(
        "SoftMax", lambda x, w: jax.nn.softmax(x, where=w > 0), ROWS, ((5, 12),)
    ),
    "log-softmax-where": Spelling(
        "LogSoftmax", lambda x, w: jax.nn.log_softmax(x, where=w > 0), ROWS, (ROWS,)
    ),
    "logsumexp": Spelling("LogSumExp", lambda x: jax.nn.logsumexp(x, -1)),
    "logsumexp-subtracted": Spelling(
        "LogSumExp", lambda x: x - jax.nn.logsumexp(x, 1, keepdims=True)
    ),
    # This is no softmax: a row of the lowest f32 gives ones.
    "logsumexp-exp": Spelling(
        "LogSumExp", lambda x: jnp.exp(x - jax.nn.logsumexp(x, -1, keepdims=True))
    ),
    "cross-entropy-mean": Spelling("LogSumExp", mean_cross_entropy),
    "softmax-log": Spelling("SoftMax", lambda x: jnp.log(jax.nn.softmax(x))),
    "log-softmax": Spelling("LogSoftmax", jax.nn.log_softmax),
    "log-softmax-plain": Spelling("LogSoftmax", plain_log_softmax),
    "cross-entropy": Spelling("LogSoftmax", optax.softmax_cross_entropy, ROWS, (ROWS,)),
    "layer-linen": linen("LayerNorm", nn.LayerNorm()),
    "layer-linen-two-passes": linen("LayerNorm", nn.LayerNorm(use_fast_variance=False)),
    "layer-linen-scale": linen("LayerNorm", nn.LayerNorm(use_bias=False), names=["scale"]),
    "layer-linen-bias": linen("LayerNorm", nn.LayerNorm(use_scale=False), names=["bias"]),
    "layer-linen-one-row": linen("LayerNorm", nn.LayerNorm(), (1, 12)),
    "layer-nnx": with_nnx("LayerNorm", lambda nnx: partial(nnx.LayerNorm, 12)),
    "layer-equinox": equinox("LayerNorm", lambda: eqx.nn.LayerNorm(12), ROWS, (12,), 2),
    "layer-equinox-planes": equinox(
        "LayerNorm", lambda: eqx.nn.LayerNorm((5, 12)), ROWS, (5, 12), 1
    ),
    "layer-standardize": Spelling("LayerNorm", jax.nn.standardize),
    "layer-haiku": Spelling("LayerNorm", like_haiku, ROWS, _PAIR),
    "layer-deviation": Spelling("LayerNorm", by_deviation, ROWS, _PAIR),
    "layer-power": Spelling("LayerNorm", by_power),
    "layer-residual": Spelling("LayerNorm", lambda x, *p: x + by_deviation(x, *p), ROWS, _PAIR),
    "layer-other-uses": Spelling(
        "LayerNorm", lambda x, w: by_power(x) + jnp.sin(x) * w, ROWS, (ROWS,)
    ),
    "layer-pooled": Spelling("LayerNorm", lambda x, *p: like_haiku(x, *p).mean(1), ROWS, _PAIR),
    "layer-modulated": Spelling(
        "LayerNorm", lambda x, a, b: by_power(x) * (1 + a) + b, ROWS, ((3, 1, 12),) * 2
    ),
    "layer-fixed-variance": Spelling("LayerNorm", with_fixed_variance, has_gradient_op=False),
    "rms-linen": linen("RMSNorm", nn.RMSNorm(), names=["scale"]),
    "rms-nnx": with_nnx("RMSNorm", lambda nnx: partial(nnx.RMSNorm, 12), names=["scale"]),
    "rms-equinox": equinox("RMSNorm", lambda: eqx.nn.RMSNorm(12), ROWS, (12,), 2),
    "rms-llama": Spelling("RMSNorm", like_llama, ROWS, ((12,),)),
    "rms-gemma": Spelling("RMSNorm", like_gemma, ROWS, ((12,),)),
    "group-linen": linen("GroupNorm", nn.GroupNorm(3), IMAGES),
    "group-linen-one-image": linen("GroupNorm", nn.GroupNorm(3), (1, 4, 4, 12)),
    "group-linen-one-group": linen("GroupNorm", nn.GroupNorm(1), IMAGES),
    "group-linen-equal-sizes": linen("GroupNorm", nn.GroupNorm(4), (4, 4, 4, 16)),
    "group-linen-bare": linen(
        "GroupNorm", nn.GroupNorm(3, use_scale=False, use_bias=False), IMAGES, []
    ),
    "group-instance": linen("GroupNorm", nn.InstanceNorm(), IMAGES),
    "group-nnx": with_nnx("GroupNorm", lambda nnx: partial(nnx.GroupNorm, 12, 3), IMAGES),
    "group-equinox": equinox("GroupNorm", lambda: eqx.nn.GroupNorm(3, 12), _PLANES, (12,), 1),
    "group-torch": Spelling("GroupNorm", groups_like_torch, _PLANES, _PAIR),
    "batch-linen": Spelling(_BATCH_NORM, linen_batch_norm, IMAGES, _PAIR),
    "batch-linen-planes": Spelling(_BATCH_NORM, lambda *a: linen_batch_norm(*a, 1), _PLANES, _PAIR),
    "batch-equinox": Spelling(_BATCH_NORM, equinox_batch_norm, _PLANES, _PAIR),
    "batch-plain": Spelling(_BATCH_NORM, lambda *a: by_deviation(*a, 0), (7, 12), _PAIR),
    "gelu-tanh": Spelling("GELU", jax.nn.gelu),
    "gelu-erfc": Spelling("GELU", lambda x: jax.nn.gelu(x, approximate=False)),
    "gelu-erf": Spelling("GELU", lambda x: x * (lax.erf(x / math.sqrt(2)) + 1) / 2),
    "gelu-sigmoid": Spelling(
        "GELU", lambda x: x * jax.nn.sigmoid(1.5957691 * (x + 0.044715 * x**3))
    ),
    "gelu-gpt2": Spelling("GELU", gelu_like_gpt2),
    "gelu-gated": Spelling("GELU", lambda x, w: jax.nn.gelu(x) * w, ROWS, (ROWS,)),
    "gelu-residual": Spelling("GELU", lambda x: x + jax.nn.gelu(x)),
    # These only look alike.
    "unshifted-softmax": Spelling(None, unshifted),
    "softmax-plus-a-little": Spelling(None, lambda x: softmax_plus(x, 0, 1e-4)),
    "softmax-never-zero": Spelling(None, lambda x: softmax_plus(x, 1e-12, 0)),
    "absolute-mean": Spelling(None, less_absolute_mean, IMAGES),
    "unbiased-variance": Spelling(
        None, lambda *a: by_deviation(*a, ddof=1), (2, 4096), ((4096,),) * 2
    ),
    "epsilon-outside": Spelling(None, lambda x: divided(x, lambda v: jnp.sqrt(v) + 1e-12)),
    "variance-floor": Spelling(
        None, lambda x: divided(x, lambda v: jnp.sqrt(jnp.maximum(v, 1e-12)))
    ),
    "variance-ceiling": Spelling(
        None, lambda x: divided(x, lambda v: jnp.sqrt(v - jnp.maximum(v - 1e9, 0)))
    ),
    "variance-zero-guard": Spelling(
        None, lambda x: divided(x, lambda v: jnp.sqrt(jnp.where(v == 1, 2, v)))
    ),
    "unit-length": Spelling(None, lambda x: x / jnp.linalg.norm(x, axis=-1, keepdims=True)),
    "other-cubic": Spelling(None, lambda x: gelu_like_gpt2(x, 0.045)),
    "quick-gelu": Spelling(None, lambda x: x * jax.nn.sigmoid(1.702 * x)),
}
