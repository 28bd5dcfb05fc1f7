"""What a block draws from. Tracing a program again repeats each choice, and finds each argument."""

import math
import random
from dataclasses import dataclass, field

import jax.numpy as jnp
import numpy as np

MOST_ELEMENTS = 60_000
SPECIALS = (np.nan, np.inf, -np.inf, 0.0)


@dataclass
class Trace:
    """One run of a program's Python. The first makes the arguments, and later ones get them."""

    dtype: np.dtype
    floats: dict
    others: dict
    reverse: bool  # it will be differentiated in reverse
    specials: bool  # some arguments hold NaN or infinities
    extras: list = field(default_factory=list)
    blocks: list = field(default_factory=list)


class Scope:
    def __init__(self, trace, path, nested=False):
        self.trace, self.path, self.nested = trace, path, nested
        self.random, self.count = random.Random(path), 0

    def pick(self, *choices):
        return self.random.choice(choices)

    def between(self, low, high):
        return self.random.randint(low, high)

    def chance(self, probability=0.5):
        return self.random.random() < probability

    def shuffled(self, items):
        return self.random.sample(list(items), len(items))

    def width(self):
        """A number of channels: round as in models, or ragged."""
        return self.pick(8, 16, 24, 32, 64) if self.chance(0.6) else self.between(2, 70)

    def body(self):
        """Makes the same scope at each call, for a function that JAX may trace twice."""
        path = self._next_path()
        return lambda: Scope(self.trace, path, nested=True)

    def normal(self, *shape, scale=1.0, centre=0.0, specials=False):
        """A float argument."""
        path, trace = self._next_path(), self.trace
        if path not in trace.floats:
            rng = _generator(path)
            values = np.asarray(centre + scale * rng.standard_normal(shape))
            if specials and trace.specials:
                values.flat[rng.integers(values.size, size=3)] = rng.choice(SPECIALS, 3)
            trace.floats[path] = values.astype(trace.dtype)
        return jnp.asarray(trace.floats[path])

    def weights(self, *shape, terms):
        return self.normal(*shape, scale=terms**-0.5, specials=self.chance(0.1))

    def fixed(self, draw):
        """An argument that is neither differentiated nor perturbed, from a NumPy generator."""
        path = self._next_path()
        if path not in self.trace.others:
            self.trace.others[path] = np.asarray(draw(_generator(path)))
        return jnp.asarray(self.trace.others[path])

    def integers(self, low, high, *shape, dtype=np.int32):
        return self.fixed(lambda rng: rng.integers(low, high, shape, dtype))

    def mask(self, *shape, share=0.7):
        return self.fixed(lambda rng: rng.random(shape) < share)

    def constant(self, *shape, dtype):
        """An array that the program closes over. Every float type holds its values."""
        return jnp.asarray(_generator(self._next_path()).integers(-8, 9, shape) / 8, dtype)

    def also_return(self, *values):
        if not self.nested:
            self.trace.extras += values

    def _next_path(self):
        self.count += 1
        return f"{self.path}.{self.count}"


def _generator(path):
    return np.random.default_rng(list(path.encode()))


def ranked(x, rank):
    """`x` with leading axes merged, or its longest one split, until it has `rank` axes."""
    shape = list(x.shape)
    while len(shape) > rank:
        shape[:2] = [shape[0] * shape[1]]
    while len(shape) < rank:
        size = max(shape[:-1] or shape or [1])
        at = shape.index(size) if shape else 0
        outer = max(n for n in range(1, math.isqrt(size) + 1) if size % n == 0)
        shape[at : at + 1] = [outer, size // outer] if shape else [1]
    return x.reshape(shape)


def bounded(x):
    """`x` with at least two axes, and cut down if it has grown too large."""
    x = ranked(x, min(max(x.ndim, 2), 5))
    while x.size > MOST_ELEMENTS or x.shape[-1] > 512:
        axis = int(np.argmax(x.shape))
        x = x[(slice(None),) * axis + (slice(x.shape[axis] // 3),)]
    return x
