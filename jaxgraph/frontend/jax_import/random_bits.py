"""JAX's random bits in plain arithmetic, which fuses. For the CPU, JAX lowers them as a slow loop.

The generator is Threefry-2x32 with 20 rounds, from Salmon et al., "Parallel random numbers".
"""

import functools
import math
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxgraph.ops.opaque import Equation

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)
_LEAST_BITS = 1 << 14  # fewer do not repay the longer code


def unrolled(equation: Any, plain: Equation) -> Equation:
    """`plain`, with another function if it draws many words from one key of the default kind."""
    if plain.primitive != "random_bits":
        return plain
    (key,), (result,) = ([atom.aval for atom in x] for x in (equation.invars, equation.outvars))
    is_default = key.dtype.name == "key<fry>" and equation.params.get("num_streams", 1) == 1
    is_large = _LEAST_BITS <= result.size < 2**31 and result.dtype == np.uint32
    with equation.ctx.manager:
        counts_elements = jax.config.jax_threefry_partitionable  # type: ignore[attr-defined]
    if key.shape or not (is_default and is_large and counts_elements and _is_what_jax_draws()):
        return plain

    def function(words: jax.Array) -> list[jax.Array]:
        counts = lax.iota(np.uint32, math.prod(result.shape))
        return [_threefry(words[:1], words[1:], counts).reshape(result.shape)]

    return replace(plain, function=function, key=f"threefry{result.shape}")


def _threefry(first: Any, second: Any, counts: Any) -> Any:
    keys = first, second, first ^ second ^ _PARITY
    x, y = keys[0], counts + keys[1]
    for group in range(5):
        for bits in _ROTATIONS[group % 2]:
            x = x + y
            y = (y << np.uint32(bits) | y >> np.uint32(32 - bits)) ^ x
        x, y = x + keys[(group + 1) % 3], y + (keys[(group + 2) % 3] + np.uint32(group + 1))
    return x ^ y


@functools.cache
def _is_what_jax_draws() -> bool:
    """JAX does not promise to keep its streams from one version to the next."""
    words = np.array([[1], [2]], np.uint32)
    with jax.core.eval_context(), jax.threefry_partitionable(True), jax.transfer_guard("allow"):
        key = jax.random.wrap_key_data(jax.device_put(words.ravel()), impl="threefry2x32")
        drawn = jax.random.bits(key, (2, 3), np.uint32)
        ours = _threefry(words[0], words[1], np.arange(6, dtype=np.uint32))
        return np.array_equal(np.ravel(drawn), ours)
