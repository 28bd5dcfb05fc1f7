"""`jaxgraph.jit` is called as `jax.jit` is."""

import gc
import inspect
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jit_harness import W, X, assert_same, layer, normal, watching_kernels
from kernel_harness import needs_kernels

import jaxgraph


class Pair(NamedTuple):
    w: jax.Array
    extra: object


@partial(jax.tree_util.register_dataclass, data_fields=["w"], meta_fields=["power"])
@dataclass
class Powered:
    w: jax.Array
    power: int


def test_arguments_and_results_are_any_pytrees():
    def function(params, batch):
        y = layer(params["pair"].w, batch[0]) ** params["powered"].power
        return {"y": y, "again": [y, None, ()], "given": params, "number": 3}

    arguments = {"pair": Pair(W, None), "powered": Powered(np.float32(2), 3)}, [X, (1, 2.5, True)]
    assert_same(jaxgraph.jit(function)(*arguments), jax.jit(function)(*arguments))


@pytest.mark.parametrize("function", [lambda: None, lambda: 1.5, lambda: jnp.arange(3), dict])
def test_a_function_needs_no_arguments_or_results(function):
    assert_same(jaxgraph.jit(function)(), jax.jit(function)())


def test_keywords_and_defaults():
    def function(w, x=X, *more, shift=0.0, **rest):
        return layer(w, x) + shift + sum(more) - sum(rest.values())

    ours, theirs = jaxgraph.jit(function), jax.jit(function)
    for args, kwargs in [((W,), {}), ((), {"x": -X, "w": W}), ((W, X, 1, 2), {"shift": X, "z": 4})]:
        assert_same(ours(*args, **kwargs), theirs(*args, **kwargs))


@pytest.mark.parametrize(
    "static", [{"static_argnums": 1}, {"static_argnums": (-1,)}, {"static_argnames": "how"}]
)
def test_a_static_argument_is_part_of_the_signature(static):
    traces = []

    def function(x, how):
        traces.append(how)
        return getattr(jnp, how)(layer(W, x))

    fast = jaxgraph.jit(function, **static)
    for how in ["sin", "cos", "sin"]:
        assert_same(fast(X, how), getattr(jnp, how)(layer(W, X)))
    assert traces == ["sin", "cos"]


def test_static_by_position_holds_by_keyword_too():
    fast = jaxgraph.jit(lambda x, n: x[:n], static_argnums=1)
    assert fast(X, n=3).shape == (3, 64)
    with pytest.raises(ValueError, match="hash"):
        fast(X, [3])


def test_decorators_and_methods():
    class Model:
        @jaxgraph.jit(static_argnums=0)
        def apply(self, x):
            return layer(W, x)

    @jaxgraph.jit
    def bare(x):
        """Its own words."""
        return layer(W, x)

    @partial(jaxgraph.jit, static_argnames=["n"])
    def by_partial(x, *, n):
        return layer(W, x)[:n]

    for got in (Model().apply(X), bare(X), by_partial(X, n=96), jaxgraph.jit(partial(layer, W))(X)):
        assert_same(got, layer(W, X))
    assert (bare.__name__, bare.__doc__) == ("bare", "Its own words.")
    assert list(inspect.signature(by_partial).parameters) == ["x", "n"]


@pytest.mark.parametrize("donated", [{"donate_argnums": 0}, {"donate_argnames": "w"}])
def test_a_donated_argument_is_used_up(donated):
    def step(w, x):
        return w - 0.01 * x.T @ layer(w, x)

    fast, w, x, want = jaxgraph.jit(step, **donated), jnp.array(W), jnp.array(X), W
    for _ in range(3):
        old, w, want = w, fast(w, x), step(want, X)
        assert old.is_deleted() and not x.is_deleted()
    assert_same(w, want)


def test_arguments_are_never_written():
    w, x = jnp.array(W), X.copy()
    jaxgraph.jit(lambda w, x: (layer(w, x) + x, w.at[0].set(1)))(w, x)
    assert np.array_equal(w, W) and np.array_equal(x, X)


@needs_kernels
def test_each_signature_is_traced_and_compiled_once():
    traces = []
    fast = jaxgraph.jit(lambda w, x: traces.append(x.shape) or layer(w, x))
    signatures = [(W, X), (W, X[:80]), (W.astype(jnp.bfloat16), X.astype(jnp.bfloat16))]
    for arguments in signatures:
        with watching_kernels() as kernels:
            fast(*arguments)
        assert kernels
    with watching_kernels() as kernels:
        for w, x in signatures:
            fast(-w, x)
    assert not kernels and len(traces) == len(signatures)


@needs_kernels
def test_jitting_a_function_again_compiles_nothing():
    def function(w, x):
        return layer(w, x)

    jaxgraph.jit(function)(W, X)
    with watching_kernels() as kernels:
        jaxgraph.jit(function)(W, X)
    assert not kernels


def test_weights_may_change_on_every_call_even_in_place():
    def network(w, filters, x):
        y = jax.lax.conv(x.reshape(1, 24, 16, 16), filters, (1, 1), "SAME")
        return layer(w, y.reshape(x.shape))

    fast, w, filters = jaxgraph.jit(network), W.copy(), normal(24, 24, 3, 3) / 16
    for seed in range(3):
        assert_same(fast(w, filters, X), network(w, filters, X))
        w[:], filters[:] = normal(64, 64, seed=seed) / 8, filters[::-1]


def test_functions_that_differ_only_in_what_they_close_over():
    for w, shift in [(W, 1.0), (-W, 1.0), (W, 2.0), (jnp.asarray(W.T), 2.0)]:
        got = jaxgraph.jit(lambda x, w=w, shift=shift: layer(w, x) + shift)(X)
        assert_same(got, layer(w, X) + shift)


def test_threads_may_compile_and_call_at_once():
    fast = jaxgraph.jit(layer)
    inputs = [normal(80 + n % 3, 64, seed=n) for n in range(12)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(partial(fast, W), inputs))
    assert_same(results, [layer(W, x) for x in inputs])


def test_a_function_may_be_dropped_while_it_runs():
    def repeated(w, x):
        return jax.lax.fori_loop(0, 300, lambda _, y: layer(w, y) / 3 + x, x)

    x = normal(500, 64)
    result = jaxgraph.jit(lambda w, x: repeated(w, x))(W, x)
    jax.clear_caches()
    gc.collect()
    assert_same(result, jax.jit(repeated)(W, x))


def test_a_compiled_program_outlives_its_function():
    compiled = jaxgraph.jit(lambda w, x: layer(w, x) * 7).lower(W, X).compile()
    jax.clear_caches()
    gc.collect()
    assert_same(compiled(W, X), layer(W, X) * 7)


def test_a_dropped_function_is_freed_with_what_it_holds():
    def function(x):
        return layer(W, x)

    jaxgraph.jit(function)(X).block_until_ready()
    watcher = weakref.ref(function)
    del function
    gc.collect()
    assert watcher() is None


def test_the_stages_are_there():
    fast, spec = jaxgraph.jit(layer), jax.ShapeDtypeStruct(X.shape, X.dtype)
    assert fast.eval_shape(W, spec).shape == jax.eval_shape(fast, W, spec).shape == X.shape
    assert_same(fast.trace(W, spec).lower().compile()(W, X), layer(W, X))


def test_disable_jit_runs_the_python():
    with jax.disable_jit():
        assert jaxgraph.jit(lambda x: x if x > 0 else -x)(-2.0) == 2


def test_mistakes_raise_what_jax_raises():
    with pytest.raises(jax.errors.TracerBoolConversionError):
        jaxgraph.jit(lambda x: x if x > 0 else -x)(1.0)
    with pytest.raises(TypeError, match="abstract array"):
        jaxgraph.jit(lambda x: x)("text")
    with pytest.raises(TypeError, match="contracting"):
        jaxgraph.jit(layer)(X, X)
    with pytest.raises(TypeError, match="callable"):
        jaxgraph.jit(3)
