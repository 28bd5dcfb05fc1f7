"""A few blocks in a row, their arguments, and what is done to them inside or outside the `jit`."""

import random
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from random_programs import control
from random_programs.scope import Scope, Trace

BLOCKS = control.PLAIN_BLOCKS | control.BLOCKS
TYPES = {"float32": 80, "bfloat16": 10, "float16": 5, "float64": 5}
TRANSFORMS = {"plain": 55, "vjp": 30, "jvp": 5, "vmap": 10}


@dataclass
class Program:
    seed: int
    dtype: np.dtype
    x64: bool = False
    specials: bool = False
    transform: str = "plain"
    outside: bool = False  # the transformation is applied to the jitted function
    menu: dict | None = None  # the blocks to choose from, with their weights

    def __post_init__(self):
        first = self._trace({}, {})
        with jax.enable_x64(self.x64):
            result = jax.eval_shape(lambda: self._compute(first)[0])
        self.blocks = first.blocks
        self.arguments = first.floats, first.others
        rng = np.random.default_rng(self.seed)

        def like(x):
            return rng.standard_normal(x.shape).astype(x.dtype)

        if self.transform == "vjp":
            self.arguments += (like(result),)
        elif self.transform == "jvp":
            self.arguments += (jax.tree.map(like, first.floats),)
        elif self.transform == "vmap":
            self._axes = jax.tree.map(lambda _: 0 if rng.random() < 0.3 else None, self.arguments)
            self._axes[0][min(first.floats)] = 0
            self.arguments = jax.tree.map(_doubled, self.arguments, self._axes)

    def __str__(self):
        traits = [self.dtype.name, "x64" * self.x64, "NaN" * self.specials]
        if self.transform != "plain":
            traits.append(f"{self.transform} {'outside' if self.outside else 'inside'}")
        return f"{' '.join(self.blocks)} ({', '.join(filter(None, traits))})"

    @property
    def differentiated(self):
        return self.transform in ("vjp", "jvp")

    def under(self, jit):
        """A function of `arguments`. Given float64 ones, it is the program's twin."""

        def function(floats, others):
            return self._compute(self._trace(floats, others))

        if self.outside:
            return self._transformed(jit(function))
        return jit(self._transformed(function))

    def _trace(self, floats, others):
        return Trace(self.dtype, floats, others, self.transform == "vjp", self.specials)

    def _compute(self, trace):
        s = Scope(trace, str(self.seed))
        plane = s.pick(
            [s.between(70, 300)],
            [s.between(1, 3), s.between(40, 130)],
            [s.between(1, 3), s.between(8, 20), s.between(8, 20)],
        )
        x = s.normal(*plane, s.pick(s.width(), 32, 48), specials=True)
        for _ in range(s.pick(1, 1, 2) if self.differentiated else s.pick(1, 1, 2, 2, 3)):
            x = control.apply_one(s, x, self.menu or BLOCKS)
        return x, trace.extras

    def _transformed(self, function):
        def backward(floats, others, cotangent):
            y, pull, extras = jax.vjp(partial(function, others=others), floats, has_aux=True)
            return y, extras, pull(cotangent)

        def forward(floats, others, tangents):
            return jax.jvp(partial(function, others=others), (floats,), (tangents,), has_aux=True)

        if self.transform == "vmap":
            return jax.vmap(function, self._axes)
        return {"plain": function, "vjp": backward, "jvp": forward}[self.transform]


def _doubled(x, axis):
    return x if axis is None else np.stack([x, np.flip(x)])


def random_program(seed):
    rng = random.Random(seed)
    dtype, transform = (rng.choices(list(t), list(t.values()))[0] for t in (TYPES, TRANSFORMS))
    return Program(
        seed,
        jnp.dtype(dtype),
        x64=dtype == "float64" or rng.random() < 0.05,
        specials=rng.random() < 0.15,
        transform=transform,
        outside=transform != "plain" and rng.random() < 0.4,
    )
