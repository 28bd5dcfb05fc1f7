"""Whether a JAX function holds generated kernels, and whether it agrees with `jax.jit`."""

from contextlib import contextmanager
from unittest.mock import patch

import jax
import numpy as np

from jaxgraph.compiler import hlo
from jaxgraph.kernels.cpu.runtime.code import FFI_TARGET, Code


@contextmanager
def watching_kernels():
    """Gives a list of the kernels that go into any program traced meanwhile."""
    kernels, call = [], Code.call

    def recording(code, *arguments, **keywords):
        kernels.append(code.key)
        return call(code, *arguments, **keywords)

    with patch.object(Code, "call", recording):
        yield kernels


def kernels_in(function, *arguments):
    """How many launches XLA's final program has at its top level, and in loops and branches."""
    entry, computations = hlo.parse(jax.jit(function).lower(*arguments).compile().as_text())
    counts = {
        name: sum(f'custom_call_target="{FFI_TARGET}"' in each.attributes for each in body)
        for name, body in computations.items()
    }
    return counts.pop(entry), sum(counts.values())


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def layer(w, x):
    """Large enough for a kernel at the shapes of `W` and `X`."""
    return jax.numpy.tanh(x @ w)


W, X = normal(64, 64) / 8, normal(96, 64)


def assert_same(got, want, tolerance=2e-5):
    """Equal trees and types, and values within a share of each array's largest."""
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert isinstance(x, jax.Array) == isinstance(y, jax.Array)
        assert str(jax.typeof(x)) == str(jax.typeof(y))
        assert jax.typeof(x).weak_type == jax.typeof(y).weak_type
        if jax.dtypes.issubdtype(jax.typeof(y).dtype, jax.dtypes.prng_key):
            x, y = jax.random.key_data(x), jax.random.key_data(y)
        if jax.dtypes.issubdtype(jax.typeof(y).dtype, np.inexact):
            x, y = (np.asarray(each).astype(np.complex128) for each in (x, y))
            largest = np.abs(y[np.isfinite(y)]).max(initial=0)
            np.testing.assert_allclose(x, y, rtol=0, atol=tolerance * largest)
        else:
            np.testing.assert_array_equal(x, y)
