"""The arena for intermediates, and how long kernels stay loaded."""

import gc
import random
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jit_harness import W, X, assert_same, layer, normal
from kernel_harness import needs_kernels

import jaxgraph
from jaxgraph.compiler.jit import lifetimes
from jaxgraph.graph import DType, Tensor
from jaxgraph.kernels.cpu.runtime import arena, code
from jaxgraph.kernels.step import Step

pytestmark = needs_kernels


@pytest.fixture
def small_arenas(monkeypatch):
    monkeypatch.setattr(arena, "LEAST_ARENA_BYTES", 1)


def residual(w, x):
    y = layer(w, x)
    return layer(w, layer(w, y) @ w) * y


@pytest.mark.parametrize("seed", range(20))
def test_tensors_that_live_together_never_overlap(seed):
    rng, steps, tensors = random.Random(seed), [], []
    for number in range(60):
        inputs = rng.sample(tensors[-9:], min(len(tensors), 2))
        tensors.append(Tensor(number, DType.f32, (rng.randint(1, 5000),)))
        steps.append(Step((), tuple(inputs), (tensors[-1],), None, ""))
    offsets, size = arena._assign(steps, {t.id: t for t in tensors})
    last = {t.id: n for n, step in enumerate(steps) for t in (*step.inputs, *step.outputs)}
    for now in range(60):
        spans = sorted((offsets[t.id], t.nbytes) for t in tensors if t.id <= now <= last[t.id])
        ends = [start + length for start, length in spans]
        assert all(
            end <= start for end, (start, _) in zip(ends, [*spans[1:], (size, 0)], strict=True)
        )
    assert size < sum(t.nbytes for t in tensors) / 2


def test_large_intermediates_are_not_xlas():
    x = jax.ShapeDtypeStruct((1 << 16, 64), jnp.float32)
    memory = jaxgraph.jit(residual).lower(W, x).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 1 << 20


@pytest.mark.parametrize(
    "outer",
    [
        lambda f: f,
        lambda f: lambda w, x: (f(w, x), f(w, x), f(w.T, x)),
        lambda f: lambda w, x: lax.fori_loop(0, 4, lambda _, y: y + f(w, x), x),
        lambda f: jax.grad(lambda w, x: f(w, x).sum()),
    ],
)
def test_each_run_has_an_arena_of_its_own(small_arenas, outer):
    fast = jax.jit(outer(jaxgraph.jit(lambda w, x: residual(w, x))))
    assert "places" in fast.lower(W, X).as_text()
    inputs = [normal(*X.shape, seed=seed) for seed in range(4)]
    wanted = [jax.jit(outer(residual))(W, x) for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: fast(W, inputs[n % 4]), range(80)))
    assert_same(results, wanted * 20)


def test_a_function_that_calls_python_takes_no_arena(small_arenas):
    def noisy(w, x):
        jax.debug.print("{}", x[0, 0])
        return residual(w, x)

    assert "places" not in jaxgraph.jit(noisy).lower(W, X).as_text()


def test_a_kernel_goes_once_no_executable_names_it(monkeypatch):
    def compiled(rows):
        lowered = jaxgraph.jit(lambda w, x: layer(w, x)).lower(W, normal(rows, 64))
        (key,) = lifetimes.named_keys([lowered.compile().as_text()])
        return key, lowered.compile().runtime_executable()

    (held, _executable), dropped = compiled(173), compiled(179)[0]
    jax.clear_caches()
    gc.collect()
    assert {held, dropped} <= {each.key for each in lifetimes._retired}
    monkeypatch.setattr(lifetimes, "_MOST_RETIRED", 0)
    lifetimes._retired.extend([Mock(key=0)] * len(lifetimes._retired))  # the newer half stays
    jax.block_until_ready(jax.live_arrays())
    lifetimes.lease([])
    gc.collect()
    assert held in code._live and dropped not in code._live
