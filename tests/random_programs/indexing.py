"""Moving data, with indices out of range too, and arithmetic on integers."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from random_programs.scope import ranked

INTEGER_TYPES = (np.int32, np.int32, np.int32, np.uint32, np.int16, np.int8, np.uint8)


def _along(axis, index):
    return (slice(None),) * axis + (index,)


def _indices(s, size, *shape):
    beyond = s.pick(0, 0, 3)
    if s.chance(0.15):
        return s.integers(0, min(size + beyond, 256), *shape, dtype=np.uint8)
    return s.integers(s.pick(0, -size - beyond), size + beyond, *shape)


def rearrange(s, x):
    axis = s.between(0, x.ndim - 1)
    return s.pick(
        lambda: x.transpose(s.shuffled(range(x.ndim))),
        lambda: x.reshape(s.shuffled(x.shape)),
        lambda: lax.reshape(x, x.shape, s.shuffled(range(x.ndim))),
        lambda: jnp.flip(x, axis),
        lambda: jnp.roll(x, s.between(-5, 5), axis),
        lambda: jnp.repeat(x, 2, axis),
        lambda: jnp.tile(x, (2, 1)),
        lambda: jnp.broadcast_to(x[_along(axis, slice(1))], x.shape),
        lambda: jnp.tril(x, s.between(-2, 2)),
        lambda: jnp.stack([x, jnp.tanh(x)], s.between(0, x.ndim)),
    )()


def slices(s, x):
    def part(n):
        start, step = s.between(0, n // 3), s.pick(1, 1, 1, 2, 3)
        return s.pick(
            slice(None), slice(start, n - n // 4, step), slice(-1 - start, None, -step), n // 2
        )

    return x[tuple(part(n) if s.chance(0.6) else slice(None) for n in x.shape)]


def concatenate(s, x):
    axis = s.between(0, x.ndim - 1)
    parts = jnp.split(x, sorted(s.between(0, x.shape[axis]) for _ in range(2)), axis)  # some empty
    parts = [s.pick(jnp.tanh, jnp.negative, jnp.asarray, jnp.ones_like)(part) for part in parts]
    return jnp.concatenate(s.shuffled([*parts, x][: s.between(3, 4)]), axis)


def pad(s, x):
    def sides(n):
        least = -1 if n > 2 else 0
        return s.between(least, 3), s.between(least, 3), s.pick(0, 0, 0, 1)

    value = s.normal() if s.chance(0.3) else jnp.asarray(s.pick(0, 0, -1.5), x.dtype)
    return lax.pad(x, value, [sides(n) if s.chance() else (0, 0, 0) for n in x.shape])


def gather(s, x):
    axis = s.between(0, x.ndim - 1)
    size, count = x.shape[axis], s.between(1, x.shape[axis] + 3)
    mode = s.pick({}, {"mode": "clip"}, {"mode": "fill", "fill_value": 2})
    across = (*x.shape[:axis], count, *x.shape[axis + 1 :])
    return s.pick(
        lambda: x[_along(axis, _indices(s, size, count))],
        lambda: jnp.take(x, _indices(s, size, *s.pick((count,), (2, count), ())), axis, **mode),
        lambda: jnp.take(x, _indices(s, size, count), axis, mode="wrap"),
        lambda: jnp.take_along_axis(x, _indices(s, size, *across), axis, **mode),
        lambda: x.at[_indices(s, len(x), 9, 1), _indices(s, x.shape[1], 7)].get(**mode),
        lambda: x[_along(axis, np.array(s.shuffled(range(size))))],
    )()


def embedding(s, x):
    rows, depth = s.between(2, 50), x.shape[-1]
    if s.chance():
        return x + s.normal(rows, depth, specials=True)[_indices(s, rows, *x.shape[:-1])]
    experts = s.weights(4, depth, s.width(), terms=depth)
    x = ranked(x, 3)[:6]
    return x @ experts[_indices(s, 4, *s.pick((), (len(x),)))]


def scatter(s, x):
    axis = s.between(0, x.ndim - 1)
    size, how = x.shape[axis], s.pick("add", "add", "set", "max", "min")
    if how == "set":  # which of two writes to one place wins is not defined
        count, mode = s.between(1, size), "drop"
        indices = s.fixed(lambda rng: rng.permutation(size + 2)[:count].astype(np.int32))
    else:
        indices, mode = _indices(s, size, s.between(1, size + 3)), s.pick(None, "clip", "drop")
    if s.chance(0.25):
        return jax.ops.segment_sum(x, _indices(s, 5, len(x)), 5)
    updates = s.normal(*x.shape[:axis], len(indices), *x.shape[axis + 1 :], specials=True)
    return getattr(x.at[_along(axis, indices)], how)(updates, mode=mode)


def window(s, x):
    """A start out of range is moved until the window fits."""
    starts = [s.integers(-n - 2, n + 2) if s.chance() else np.int32(0) for n in x.shape]
    sizes = [s.pick(n, s.between((n + 1) // 2, n)) for n in x.shape]
    if s.chance():
        return lax.dynamic_slice(x, starts, sizes)
    return lax.dynamic_update_slice(x, s.normal(*sizes), starts)


def ranking(s, x):
    """Indices come from an argument, whose ties and NaNs are the same for everyone."""
    choices = np.array([*range(-9, 9), *[np.nan, np.inf, -0.0] * s.trace.specials], np.float32)
    keys, k = s.fixed(lambda rng: rng.choice(choices, x.shape)), s.between(1, min(x.shape[-1], 5))
    indices = s.pick(
        lambda: lax.top_k(keys, k)[1],
        lambda: jnp.argsort(keys, -1)[..., :k],
        lambda: jnp.argmax(keys, -1, keepdims=True),
        lambda: jnp.argmin(keys, -1, keepdims=True),
    )()
    s.also_return(indices)
    return jnp.take_along_axis(x, indices, -1) + lax.top_k(x, k)[0]


INTEGER_BINARY = (
    *(jnp.add, jnp.subtract, jnp.multiply, jnp.floor_divide, jnp.remainder, jnp.fmod),
    *(jnp.maximum, jnp.minimum, jnp.bitwise_and, jnp.bitwise_or, jnp.bitwise_xor),
    *(jnp.left_shift, jnp.right_shift),
    lambda a, b: lax.div(*jnp.broadcast_arrays(a, b)),
    lambda a, b: jnp.where(a < b, a, ~b),
    lambda a, b: (a >= b).astype(a.dtype) - (a == b),
)
INTEGER_UNARY = (
    *(jnp.negative, jnp.abs, jnp.sign, jnp.invert, lax.population_count),
    lambda a: a**3,
    lambda a: a * 3 + 1,
    lambda a: a // 7,
    lambda a: a % 5,
    lambda a: jnp.clip(a, 2, 100),
    lambda a: a + jnp.arange(a.shape[-1], dtype=a.dtype),
    lambda a: a - a.max(-1, keepdims=True),
    lambda a: a + a.sum(0, dtype=a.dtype),
    lambda a: jnp.cumsum(a, -1, dtype=a.dtype),
    lambda a: a @ (a.reshape(-1, a.shape[-1]).T @ a.reshape(-1, a.shape[-1])),
)


def _whole_numbers(s, dtype, *shape):
    """Small ones, which divide by zero and shift by too much, or any, which overflow."""
    info = np.iinfo(dtype)
    edges = np.array([info.min, info.max, 0, 1, info.max - 1, max(info.min, -1)], dtype)
    return s.pick(
        lambda: s.integers(max(info.min, -40), 40, *shape, dtype=dtype),
        lambda: s.integers(info.min, info.max, *shape, dtype=dtype),
        lambda: s.fixed(lambda rng: rng.choice(edges, shape)),
    )()


def integers(s, x):
    a = _whole_numbers(s, s.pick(*INTEGER_TYPES), *x.shape)
    for _ in range(s.between(1, 5)):
        if s.chance(0.2):
            a = a.astype(s.pick(*INTEGER_TYPES))
        elif s.chance():
            a = s.pick(*INTEGER_UNARY)(a)
        else:
            b = _whole_numbers(s, a.dtype, *x.shape[s.between(0, x.ndim) :])
            a = s.pick(*INTEGER_BINARY)(*s.shuffled([a, b]))
    s.also_return(a)
    return x + (a % 8).astype(x.dtype) if s.chance() else jnp.where(a > 3, x, -x)


def casts(s, x):
    """Halves, and values that no integer type holds."""
    edges = [np.nan, np.inf, -np.inf, 3e9, -3e9, 2.0**31, 255.5, 256, -129, 70000, -0.0]
    values = np.array([*edges, *np.arange(-4, 4, 0.25)], np.float32)
    a = s.fixed(lambda rng: rng.choice(values, x.shape))
    a = s.pick(jnp.asarray, jnp.round, lax.round, jnp.floor, jnp.ceil, jnp.sign, jnp.isfinite)(a)
    a = a.astype(s.pick(*INTEGER_TYPES, bool))
    s.also_return(a, s.pick(jnp.any, jnp.all, jnp.count_nonzero)(a, -1))
    return x * (a.astype(np.int32) % 4).astype(x.dtype)


def quantized_product(s, x):
    x = ranked(x, 2)
    a = _whole_numbers(s, s.pick(np.int8, np.uint8), *x.shape)
    w = _whole_numbers(s, np.int8, x.shape[-1], s.width())
    sums = jnp.matmul(a, w, preferred_element_type=np.int32)
    s.also_return(sums)
    return x @ (w.astype(x.dtype) * s.normal(w.shape[-1], scale=0.002))


def scalars(s, x):
    """Weak types, which decide the types of what a caller computes next."""
    weak = s.pick(jnp.asarray(2.0) * 3, jnp.full(x.shape[-1:], 0.5), jnp.asarray(3) + 1)
    s.also_return(weak, jnp.where(s.mask(*x.shape), 1.0, 0.0), x[:0], x)
    return x * weak


BLOCKS = {
    rearrange: 3,
    slices: 2,
    concatenate: 2,
    pad: 1.5,
    gather: 3,
    embedding: 1.5,
    scatter: 2,
    window: 1.5,
    ranking: 1,
    integers: 3,
    casts: 1.5,
    quantized_product: 0.5,
    scalars: 0.5,
}
