"""What the passes raise, as libraries spell it, and near misses that mean something else."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from random_programs.scope import ranked

MISS = 0.12  # the chance of each departure from the usual form


def _or_miss(s, usual, *others):
    return s.pick(*others) if s.chance(MISS) else usual


def _axis(s, x):
    return s.pick(-1, -1, s.between(0, x.ndim - 1))


def _softmax(s, x, axis):
    if s.chance(0.4):
        return jax.nn.softmax(x, axis)
    peak = jnp.max(x, _or_miss(s, axis, 0, None), keepdims=True)
    shifted = x - (lax.stop_gradient(peak) if s.chance() else peak)
    powers = jnp.exp(shifted) if s.chance(0.8) else jnp.exp(jnp.minimum(x, 8))
    summed = _or_miss(s, powers, powers * powers)
    total = jnp.sum(summed, _or_miss(s, axis, 0, None), keepdims=True)
    total = total + 1 if s.chance(MISS) else total
    if s.chance(MISS):
        s.also_return(s.pick(peak, powers, total))
    return powers / total if s.chance(0.7) else powers * (1 / total)


def softmax(s, x):
    axis = _axis(s, x)
    if s.chance(0.15):
        return jax.nn.softmax(x, axis, where=s.mask(*x.shape, share=s.pick(0.7, 0.05)))
    if s.chance(0.15):
        return jax.nn.softmax(x, (-2, -1))
    return _softmax(s, x, axis)


def log_softmax(s, x):
    axis = _axis(s, x)

    def spelt_out():
        shifted = x - jnp.max(x, axis, keepdims=True)
        total = jnp.sum(jnp.exp(shifted), _or_miss(s, axis, 0), keepdims=True)
        return _or_miss(s, shifted, x) - jnp.log(total)

    return s.pick(
        spelt_out,
        lambda: jax.nn.log_softmax(x, axis),
        lambda: x - jax.nn.logsumexp(x, _or_miss(s, axis, 0), keepdims=True),
    )()


def cross_entropy(s, x):
    labels = s.integers(0, x.shape[-1], *x.shape[:-1])
    if s.chance():
        return -jnp.sum(
            jax.nn.log_softmax(x) * jax.nn.one_hot(labels, x.shape[-1], dtype=x.dtype), -1
        )
    return jax.nn.logsumexp(x, -1) - jnp.take_along_axis(x, labels[..., None], -1)[..., 0]


def _standardized(s, x, axes):
    def mean(x):
        over = _or_miss(s, axes, (0,), (-1,))
        if s.chance(MISS):
            count = math.prod(x.shape[axis] for axis in over)
            return jnp.sum(x, over, keepdims=True) / (count + s.pick(0, 1))
        return jnp.mean(x, over, keepdims=True)

    centre = mean(x)
    variance = s.pick(
        lambda: jnp.maximum(_or_miss(s, 0.0, 0.9), mean(lax.square(x)) - lax.square(centre)),
        lambda: jnp.var(x, axes, keepdims=True, ddof=_or_miss(s, 0, 0.5)),
        lambda: mean((x - centre) ** 2),
        lambda: mean(jnp.square(x - centre)),
    )()
    if s.chance(MISS):
        s.also_return(centre, variance)
    return _divided(s, _or_miss(s, x - centre, x, centre - x, x + centre), variance)


def _divided(s, x, variance):
    epsilon = s.pick(1e-5, 1e-3, 0.1)
    if s.chance(MISS):
        return x / (jnp.sqrt(variance + 1e-3) + epsilon)
    return s.pick(
        lambda: x * lax.rsqrt(variance + epsilon),
        lambda: lax.rsqrt(epsilon + variance) * x,
        lambda: x / jnp.sqrt(variance + epsilon),
        lambda: x * (variance + epsilon) ** _or_miss(s, -0.5, -0.25),
    )()


def _affine(s, x):
    shape = _or_miss(s, x.shape[-1:], x.shape[-2:], (x.shape[-2], 1), ())
    if s.chance(0.8):
        x = x * (s.normal(*shape, scale=0.3, centre=1) if s.chance(0.8) else 1 + s.normal(*shape))
    return x + s.normal(*shape) if s.chance(0.6) else x


def layer_norm(s, x):
    if s.chance(0.15):
        return jax.nn.standardize(x, _axis(s, x))
    axes = s.pick((-1,), (-1,), (-1,), (-2, -1), (1,), tuple(range(x.ndim - 1)))
    return _affine(s, _standardized(s, x, axes))


def flax_norm(s, x):
    """The gain joins the reciprocal before it meets the data."""
    axes = s.pick((-1,), (-1,), tuple(range(x.ndim - 1)))
    wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    mean = wide.mean(axes)
    variance = jnp.maximum(0.0, lax.square(wide).mean(axes) - lax.square(mean))
    factor = lax.rsqrt(jnp.expand_dims(variance, axes) + 1e-3) * s.normal(x.shape[-1], centre=1)
    return ((x - jnp.expand_dims(mean, axes)) * factor + s.normal(x.shape[-1])).astype(x.dtype)


def rms_norm(s, x):
    squares = s.pick(lambda: x * x, lambda: x**2, lambda: jnp.square(x), lambda: jnp.abs(x))()
    reduce = _or_miss(s, jnp.mean, jnp.sum, jnp.max)
    return _affine(s, _divided(s, x, reduce(squares, _axis(s, x), keepdims=True)))


def group_norm(s, x):
    x = ranked(x, 4)
    groups = math.gcd(x.shape[-1], s.pick(2, 4, 8, x.shape[-1]))
    split = (groups, -1) if s.chance(1 - MISS) else (-1, groups)
    grouped = x.reshape(*x.shape[:-1], *split)
    axes = _or_miss(s, (1, 2, 4), (1, 2, 3), (0, 1, 2, 4), (2, 4))
    return _affine(s, _standardized(s, grouped, axes).reshape(x.shape))


def gelu(s, x):
    half, one = _or_miss(s, 0.5, 0.501), _or_miss(s, 1.0, 1.001)
    inner = _or_miss(s, x, -x, x + 0.01)
    root, cubic = _or_miss(s, math.sqrt(2 / math.pi), 0.8), _or_miss(s, 0.044715, 0.045)
    return s.pick(
        lambda: jax.nn.gelu(x, approximate=s.chance()),
        lambda: half * x * (one + jnp.tanh(root * (inner + cubic * inner ** _or_miss(s, 3, 2)))),
        lambda: x * (half * (one + jnp.tanh(inner * root * (1 + cubic * inner * inner)))),
        lambda: x * half * (one + lax.erf(inner / _or_miss(s, math.sqrt(2), 1.41))),
        lambda: x * jax.nn.sigmoid(s.pick(1.702, 1.0) * inner),
    )()


def activation(s, x):
    names = "relu relu relu6 silu sigmoid softplus elu selu celu leaky_relu mish hard_swish"
    names += " hard_sigmoid hard_tanh log_sigmoid soft_sign squareplus"
    return getattr(jax.nn, s.pick(*names.split()))(x)


def _rotated(s, x):
    """Rotary embedding of [batch, position, head, feature], by halves or by pairs."""
    half = x.shape[-1] // 2
    if s.chance():
        angles = s.normal(x.shape[1], 1, half)
        cos, sin = jnp.cos(angles), jnp.sin(angles)
    else:
        angles = np.arange(x.shape[1])[:, None, None] * 100 ** -np.linspace(0, 1, half)
        cos, sin = (jnp.asarray(f(angles), x.dtype) for f in (np.cos, np.sin))
    if s.chance(0.3):
        even, odd = x[..., 0::2], x[..., 1::2]
        return jnp.stack([even * cos - odd * sin, odd * cos + even * sin], -1).reshape(x.shape)
    first, second = jnp.split(x, 2, -1)
    if s.chance():
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)
    turned = jnp.concatenate(_or_miss(s, [-second, first], [second, first], [-first, second]), -1)
    return x * jnp.concatenate([cos, cos], -1) + turned * jnp.concatenate([sin, sin], -1)


def _masked(s, scores):
    """Some masks leave a row with no key at all."""
    batch, _, queries, keys = scores.shape
    mask = s.pick(
        lambda: jnp.tril(jnp.ones((queries, keys), bool), s.pick(0, 0, -1, 3)),
        lambda: jnp.arange(queries)[:, None] >= jnp.arange(keys),
        lambda: jnp.abs(jnp.arange(queries)[:, None] - jnp.arange(keys)) < 9,
        lambda: s.mask(batch, 1, 1, keys),
        lambda: s.mask(queries, keys, share=s.pick(0.7, 0.05)),
    )()
    low = s.pick(-jnp.inf, float(jnp.finfo(s.trace.dtype).min), -1e4, -3.0)
    if s.chance(0.25) and low in (-jnp.inf, -3.0):  # a finite bias would round the scores away
        return scores + jnp.where(mask, 0, low).astype(scores.dtype)
    return jnp.where(mask, scores, low) if s.chance(0.8) else jnp.where(~mask, low, scores)


def attention(s, x):
    x = ranked(x, 3)[:3, :96]
    (batch, length, depth), size = x.shape, s.pick(8, 16, 32, 2 * s.between(2, 12))
    key_heads, repeats = s.between(1, 2), s.pick(1, 1, 2)
    heads, keys = key_heads * repeats, s.pick(length, length, s.between(1, 90))
    q = (x @ s.weights(depth, heads * size, terms=depth)).reshape(batch, length, heads, size)
    k, v = (s.normal(batch, keys, key_heads, size, specials=s.chance()) for _ in range(2))
    if s.chance(0.2):
        q, k = _rotated(s, q), _rotated(s, k)
    if s.chance(0.2) and s.trace.dtype == np.float32:
        return _library_attention(s, q, k, v)
    if repeats > 1:
        repeat = s.pick(lambda x: jnp.repeat(x, 2, 2), lambda x: jnp.tile(x, (1, 1, 2, 1)))
        k, v = repeat(k), repeat(v)
    by_einsum, scales_first = s.chance(), s.chance()
    q = q / math.sqrt(size) if scales_first else q
    if by_einsum:
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k)
    else:
        scores = q.transpose(0, 2, 1, 3) @ k.transpose(0, 2, 3, 1)
    scores = scores if scales_first else scores * size**-0.5
    if s.chance(0.15):
        scores = 2 * jnp.tanh(scores / 2)
    if s.chance(0.2):
        scores += s.normal(*s.pick((heads, length, keys), (length, keys), (keys,)), specials=True)
    weights = _softmax(s, _masked(s, scores) if s.chance(0.6) else scores, _or_miss(s, -1, -2))
    if s.chance(0.15):
        weights = jnp.where(s.mask(*weights.shape), weights / 0.7, 0)
    if s.chance(MISS):
        s.also_return(s.pick(scores, weights))
    if by_einsum:
        return jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(batch, length, -1)
    return weights @ v.transpose(0, 2, 1, 3)


def _library_attention(s, q, k, v):
    """Its softmax is in f32 whatever the operands are."""
    return jax.nn.dot_product_attention(
        q,
        k,
        v,
        mask=s.mask(1, 1, q.shape[1], k.shape[1], share=s.pick(0.7, 0.05)) if s.chance() else None,
        is_causal=s.chance(),
        key_value_seq_lengths=s.integers(0, k.shape[1] + 1, len(k)) if s.chance(0.2) else None,
    )


def rotary(s, x):
    x = ranked(x, 4)
    return _rotated(s, jnp.pad(x, [(0, 0)] * 3 + [(0, 1)]) if x.shape[-1] % 2 else x)


BLOCKS = {
    softmax: 3,
    log_softmax: 1.5,
    cross_entropy: 1,
    layer_norm: 3,
    flax_norm: 1.5,
    rms_norm: 2,
    group_norm: 1.5,
    gelu: 3,
    activation: 3,
    attention: 5,
    rotary: 1,
}
