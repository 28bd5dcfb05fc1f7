"""Running sums and sorting."""

import jax
import jax.numpy as jnp
import numpy as np
from kernel_harness import assert_kernel, needs_kernels, ragged, seeded

import jaxgraph


def lines(rng, b, dtype):
    """An input with a long axis, in any memory order, and that axis."""
    shape = [ragged(rng, 3, 20), ragged(rng, 2, 9), ragged(rng, 180, 600)]
    rng.shuffle(shape)
    return b.input("x", shape, dtype, order=rng.sample(range(3), 3)), shape.index(max(shape))


@seeded(12)
def test_running_sums(rng):
    b = jaxgraph.Builder()
    x, axis = lines(rng, b, rng.choice(["f32", "f32", "bf16"]))
    sums = b.op("CumSum", abs(x), axis=rng.choice([axis, axis, -1]), reverse=rng.random() < 0.5)
    assert_kernel(b.build(b.op("Sqrt", sums)), "cumsum")


@seeded(12)
def test_sorting(rng):
    b = jaxgraph.Builder()
    x, axis = lines(rng, b, dtype := rng.choice(["f32", "bf16", "s32"]))
    dtypes = [dtype, "s32"][: rng.randint(1, 2)]
    b.multi_op("Sort", x, axis=rng.choice([axis, axis, 0]), dtypes=dtypes)
    assert_kernel(b.build(), "sort")


@needs_kernels
def test_zeros_nans_and_ties_sort_as_in_jax():
    special = np.array([0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, 1, -1], np.float32)
    x = np.random.default_rng(0).choice(special, (11, 300))

    def ranks(x):
        return jnp.sort(x), jnp.argsort(x, 0), jnp.argsort(x, descending=True)

    assert jaxgraph.jit(ranks).lower(x).as_text(debug_info=True).count("_sort") >= 3
    for got, wanted in zip(jaxgraph.jit(ranks)(x), jax.jit(ranks)(x), strict=True):
        assert np.asarray(got).tobytes() == np.asarray(wanted).tobytes()


@needs_kernels
def test_a_long_running_sum_does_not_drift_and_keeps_an_infinity():
    x = np.full((3, 1 << 20), 0.1, np.float32)
    x[2, 1000] = np.inf
    sums = jaxgraph.jit(lambda x: jnp.cumsum(x, -1))(x)
    np.testing.assert_allclose(sums, np.cumsum(x, -1, np.float64), rtol=1e-6)
