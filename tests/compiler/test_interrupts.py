"""What an interrupt leaves behind."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor, wait

import jax
import numpy as np
import pytest
from kernel_harness import needs_kernels
from layer import WEIGHTS, assert_dense, dense, noise

import jaxgraph
from jaxgraph import Builder


def interrupt_after_dispatch(patch, results=None):
    call = jax.stages.Compiled.__call__

    def interrupted(compiled, *operands):
        returned = call(compiled, *operands)
        if not operands:
            return returned
        if results is not None:
            results.append(returned[0])
        raise KeyboardInterrupt

    patch.setattr(jax.stages.Compiled, "__call__", interrupted)


@needs_kernels
def test_an_interrupted_call_keeps_its_input_just_as_long_as_kernels_may_read_it(monkeypatch):
    b = Builder()
    x, w = b.input("x", [512, 512]), b.input("w", [512, 64])
    program = jaxgraph.compile(b.build(x @ b.op("Pow", w, beta=1.5)))
    array, results, identity = noise(512, 512), [], np.eye(512, 64, dtype="f4")
    program({x.id: array, w.id: identity})
    slow = jax.jit(lambda w: jax.lax.fori_loop(0, 5000, lambda _, w: w @ (w.T @ w), w))
    alive, pending = weakref.ref(array), slow(identity)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_after_dispatch(patch, results)
        program({x.id: array, w.id: pending})
    del array
    gc.collect()
    assert alive() is not None or results[0].is_ready()
    np.testing.assert_allclose(results.pop(), noise(512, 512)[:, :64], atol=1e-5)
    for _ in range(20):  # XLA lets go a moment after the result is ready
        program({x.id: noise(512, 512), w.id: identity})
    assert alive() is None


def test_a_bound_program_survives_an_interrupt(monkeypatch):
    bound = jaxgraph.compile(dense(), WEIGHTS, policy="debug").bind({0: noise(4, 8)})
    bound()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_after_dispatch(patch)
        bound()
    bound()
    assert_dense(bound.outputs()[5], noise(4, 8))


@pytest.mark.parametrize("interrupt", [KeyboardInterrupt, SystemExit, TimeoutError])
def test_an_interrupted_compile_is_taken_over_by_a_thread_that_waits(interrupt, monkeypatch):
    program, x = jaxgraph.compile(dense(), WEIGHTS), noise(4, 8)
    graph_at, key, arrived, waiters = program._graph_at, program._key, threading.Event(), []

    def interrupted(shapes):
        monkeypatch.setattr(program, "_graph_at", graph_at)
        monkeypatch.setattr(program, "_key", lambda *a, **k: arrived.set() or key(*a, **k))
        waiters.append(pool.submit(program, {0: x}))
        arrived.wait(60)
        assert not wait(waiters, timeout=0.05).done
        raise interrupt

    monkeypatch.setattr(program, "_graph_at", interrupted)
    with ThreadPoolExecutor(1) as pool, pytest.raises(interrupt):
        program({0: x})
    assert waiters[0].exception() is None
    assert_dense(waiters[0].result()[5], x)
