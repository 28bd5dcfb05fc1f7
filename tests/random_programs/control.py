"""Control flow and transformations, around any other block."""

import jax
import jax.numpy as jnp
from jax import lax

from random_programs import indexing, layers, spellings
from random_programs.scope import bounded, ranked

PLAIN_BLOCKS = layers.BLOCKS | spellings.BLOCKS | indexing.BLOCKS


def apply_one(s, x, blocks):
    (block,) = s.random.choices(list(blocks), list(blocks.values()))
    s.trace.blocks.append(block.__name__)
    return bounded(block(s, x))


def _inner(s):
    """A random block, as a function that keeps its operand's shape and roughly its size."""
    scope = s.body()

    def function(x):
        inner = scope()
        y = apply_one(inner, x, BLOCKS if inner.chance(0.1) else PLAIN_BLOCKS)
        if y.size < x.size:
            y = jnp.pad(y.ravel(), (0, x.size - y.size))
        return x / 2 + jnp.tanh(y.ravel()[: x.size].reshape(x.shape))

    return function


def scan(s, x):
    inner, steps = _inner(s), s.between(1, 3)

    def step(carry, row):
        x, count = carry
        y = inner(x + row)
        return (y, count + 1), y.mean(0)

    rows = s.normal(steps, x.shape[-1])
    (x, count), means = lax.scan(step, (x, 0), rows, reverse=s.chance(), unroll=s.pick(1, 1, 2))
    s.also_return(*[count, means][: s.between(0, 2)])
    return x


def recurrence(s, x):
    x = ranked(x, 3)[:6]
    depth, width = x.shape[-1], s.width()
    w, u = s.weights(depth, 2 * width, terms=depth), s.weights(width, 2 * width, terms=width)

    def cell(h, x):
        gate, new = jnp.split(x @ w + h @ u, 2, -1)
        h = h + jax.nn.sigmoid(gate) * (jnp.tanh(new) - h)
        return h, h

    return lax.scan(cell, jnp.zeros((x.shape[1], width), x.dtype), x, reverse=s.chance(0.3))[1]


def loop(s, x):
    """JAX cannot differentiate in reverse through a count that is an argument."""
    inner = _inner(s)
    count = s.between(0, 3) if s.trace.reverse else s.integers(0, 4)
    if s.trace.reverse or s.chance():
        return lax.fori_loop(0, count, lambda i, x: inner(x) + i.astype(x.dtype), x)
    return lax.while_loop(lambda c: c[0] < count, lambda c: (c[0] + 1, inner(c[1])), (0, x))[1]


def branch(s, x):
    if s.chance():
        return lax.cond(s.mask(), _inner(s), s.pick(_inner(s), lambda x: x), x)
    return lax.switch(s.integers(-1, 4), [_inner(s), jnp.zeros_like, _inner(s)], x)


def wrapped(s, x):
    return s.pick(jax.checkpoint, jax.checkpoint, jax.jit, jax.named_call)(_inner(s))(x)


def mapped(s, x):
    x, axis = ranked(x, max(x.ndim, 3)), s.between(0, 1)
    return jax.vmap(_inner(s), axis, axis)(x) if s.chance(0.7) else lax.map(_inner(s), x[:4])


def custom_derivative(s, x):
    """Its derivative is not the true one, so inlining it before differentiating would show."""
    if s.chance():
        function = jax.custom_jvp(lambda x: jax.nn.softmax(x))
        function.defjvp(lambda x, dx: (function(*x), 3 * dx[0]))
    elif s.trace.reverse:
        function = jax.custom_vjp(lambda x: jax.nn.gelu(x))
        function.defvjp(lambda x: (function(x), x), lambda x, dy: (dy * jnp.tanh(x),))
    else:
        return x
    return function(x)


BLOCKS = {
    scan: 2,
    recurrence: 1,
    loop: 1.5,
    branch: 1.5,
    wrapped: 1.5,
    mapped: 2,
    custom_derivative: 0.5,
}
