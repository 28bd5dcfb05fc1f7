"""Nothing traceable is refused, and values and effects keep JAX's meaning."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback, sparse
from jit_harness import W, X, assert_same, kernels_in, layer
from kernel_harness import needs_kernels

import jaxgraph

EDGES = np.resize(np.float32([np.nan, np.inf, -np.inf, 3e9, -3e9, 2.5, -2.5, -0.0, 300]), X.shape)
WHOLE = np.resize(np.int32([-(2**31), 2**31 - 1, -7, 7, 0, -1, 33]), X.shape)


def with_integers(y):
    a = WHOLE + (y / 2).astype(np.int32)  # XLA's constant folder dies of these divisions
    return [f(a, a.T.reshape(a.shape)) for f in (lax.div, lax.rem, lax.mul, lax.shift_left)]


def with_a_ref(y):
    ref = jax.new_ref(y)
    before = ref[...]
    ref[0] += 1
    return layer(W, before), layer(W, ref[...])


# Each takes the result of a layer.
TAILS = {
    "keys": lambda y: (
        y * jax.random.bernoulli(jax.random.key(1), 0.5, y.shape),
        jax.random.key(2),
    ),
    "equal draws": lambda y: [y + jax.random.normal(jax.random.key(1), y.shape) for _ in range(2)],
    "complex": lambda y: jnp.fft.ifft(jnp.fft.fft(y) * 1j) @ W,
    "linear algebra": lambda y: jnp.linalg.solve(y.T @ y + 100 * jnp.eye(64), y.T),
    "sort": lambda y: jnp.sort(y) @ W,
    "empty": lambda y: (y[:0] @ W, y[:, :0] @ W[:0], y[:0].sum(0), jax.nn.softmax(y[:0])),
    "scalars": lambda y: (y.max(), y[3, 4] * 2, jnp.asarray(2.0) * 3, 1),
    "narrow types": lambda y: [(WHOLE % 9).astype(t) for t in ("int4", "float8_e4m3fn", "uint16")],
    "bits": lambda y: lax.bitcast_convert_type(jnp.asarray(EDGES) * 1, jnp.uint32) >> 23,
    "casts": lambda y: [(EDGES + 0 * y).astype(t) for t in (jnp.int32, jnp.uint8, jnp.int8, bool)],
    "integers": with_integers,
    "out of range": lambda y: (y[WHOLE[0]], jnp.take(y, WHOLE[0], 0), y.at[WHOLE[0]].add(1)),
    "NaN": lambda y: (jax.nn.relu(y + EDGES), jax.nn.softmax(y + EDGES, 0)),
    "masks": lambda y: ((y + EDGES) * (y > 0), (y + EDGES) * (y[:1] > 0)),
    "one-hot": lambda y: (jax.nn.one_hot(y.argmax(1), 64) * jnp.log(jax.nn.relu(y))).sum(1),
    "gradient of a maximum": jax.grad(lambda y: jnp.square((y @ W).max(1)).sum()),
    "barrier": lambda y: lax.optimization_barrier((y, y @ W)),
    "callback": lambda y: jax.pure_callback(np.sin, jax.ShapeDtypeStruct(y.shape, y.dtype), y) @ W,
    "sparse": lambda y: sparse.BCOO.fromdense(jnp.eye(96), nse=96) @ y,
    "ref": with_a_ref,
    "by platform": lambda y: lax.platform_dependent(y, cpu=lambda y: y @ W, default=jnp.sin),
    "device_put": lambda y: jax.device_put(y, jax.devices("cpu")[0]) @ W,
}


@pytest.mark.parametrize("name", TAILS)
def test_values_are_those_of_jax_jit(name):
    def function(w, x):
        return TAILS[name](layer(w, x))

    assert_same(jaxgraph.jit(function)(W, X), jax.jit(function)(W, X))


@needs_kernels
def test_what_has_no_op_shares_an_executable_with_kernels():
    fast = jaxgraph.jit(lambda w, x: layer(w, jnp.sort(jnp.fft.fft(layer(w, x)).real)))
    assert kernels_in(fast, W, X)[0] >= 2


@pytest.mark.parametrize("key", [jax.random.key, jax.random.PRNGKey])
def test_keys_go_in_and_come_out(key):
    def function(key, x):
        key, own = jax.random.split(key)
        return key, layer(W, x + jax.random.normal(own, x.shape))

    assert_same(jaxgraph.jit(function)(key(5), X), jax.jit(function)(key(5), X))


def test_x64_is_part_of_the_signature():
    def function(w, x, n):
        return layer(w, x), layer(w.astype(np.float32), x.astype(np.float32)).argmax(0), n * 2**20

    fast, arguments = jaxgraph.jit(function), (W.astype(float), X.astype(float) / 3, 2**20)
    for x64, tolerance in [(False, 2e-5), (True, 1e-13), (False, 2e-5)]:
        with jax.enable_x64(x64):
            assert_same(fast(*arguments), jax.jit(function)(*arguments), tolerance)


def test_strict_settings_are_for_the_users_code_alone():
    def function(w, x):
        return jax.nn.softmax(layer(w, x) + x[:1]).astype(jnp.bfloat16) * 2

    w, x = jnp.asarray(W), jnp.asarray(X)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        with jax.checking_leaks(), jax.transfer_guard("disallow"):
            got = jaxgraph.jit(function)(w, x)
        assert_same(got, jax.jit(function)(w, x), 2**-7)


def test_debug_nans_finds_a_nan():
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        jaxgraph.jit(lambda w, x: jnp.log(layer(w, x)))(W, X)


def test_ordered_effects_run_once_each_and_in_order():
    log = []

    def note(word, value):
        io_callback(lambda value: log.append((word, int(value))), None, value, ordered=True)

    def function(w, x):
        note("late", (layer(w, layer(w, x)) * 0).sum())
        note("twice", 1)
        note("twice", 1)
        x = lax.fori_loop(0, 2, lambda i, x: note("loop", i) or layer(w, x), x)
        lax.cond(x[0, 0] < 2, lambda: note("taken", 0), lambda: note("not taken", 0))

    fast = jaxgraph.jit(function)
    for _ in range(2):
        fast(W, X)
        jax.effects_barrier()
    once = [("late", 0), ("twice", 1), ("twice", 1), ("loop", 0), ("loop", 1), ("taken", 0)]
    assert log == 2 * once


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit, jax.grad])
def test_a_print_runs_once_though_nothing_reads_it(transform, capsys):
    def function(w):
        jax.debug.print("rows {}", (layer(w, X) < 2).sum(0)[0])
        return layer(w, X).sum()

    transform(jaxgraph.jit(function))(W)
    jax.effects_barrier()
    assert capsys.readouterr().out == "rows 96\n"


@pytest.mark.parametrize("closed_over", [False, True])
def test_a_ref_is_read_and_written_in_order(closed_over):
    def outcome(jit):
        ref = jax.new_ref(jnp.array(X))

        def function(given):
            state = ref if closed_over else given
            before = state[...]
            state[...] = layer(W, before)
            return before + state[...]

        fast = jit(function)
        return [fast(None if closed_over else ref) for _ in range(2)], ref[...]

    assert_same(outcome(jaxgraph.jit), outcome(jax.jit))
