import ctypes
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import layers
import numpy as np
import pytest
from kernel_harness import (
    bare_kernel,
    compiled,
    implementations,
    needs_kernels,
    planning_for,
    run_tasks,
)

from jaxgraph.compiler import compile
from jaxgraph.driver.fill import sample_inputs
from jaxgraph.frontend import Builder
from jaxgraph.graph import DType
from jaxgraph.kernels.candidate import Declined
from jaxgraph.kernels.cpu import backend
from jaxgraph.kernels.cpu.reduce import match
from jaxgraph.kernels.cpu.runtime.memory import KEPT_SCRATCH

pytestmark = needs_kernels
LIBC = ctypes.CDLL(None)
needs_glibc = pytest.mark.skipif(not hasattr(LIBC, "mallinfo2"), reason="the heap cannot be read")


class MallocInfo(ctypes.Structure):
    _fields_ = [("words", ctypes.c_size_t * 10)]


def heap_bytes():
    """What malloc has handed out. The resident size moves by whole huge pages, leak or no leak."""
    gc.collect()
    LIBC.mallinfo2.restype = MallocInfo
    words = LIBC.mallinfo2().words
    mapped, in_arenas = words[4], words[7]
    return mapped + in_arenas


def prepared(graph, seed=0):
    inputs = sample_inputs(graph, seed)
    return compiled(graph, inputs), {
        t.id: inputs[t.id] for t in graph.inputs if t.role != "constant"
    }


def result(program, inputs):
    return np.asarray(next(iter(program(inputs).values())))


def test_many_threads_call_at_once():
    cases = [
        prepared(graph)
        for graph in (
            layers.ffn(60, 96),
            layers.attention(1, 4, 200, 200, 32),
            layers.bottleneck(2, 14, 32),
        )
    ]
    expected = [result(*case) for case in cases]

    def work(turn):
        return np.array_equal(result(*cases[turn % 3]), expected[turn % 3])

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(900)))


@needs_glibc
def test_memory_is_flat_over_thousands_of_calls():
    program, inputs = prepared(layers.ffn(32, 128))

    def heap_after(calls):
        for _ in range(calls):
            program(inputs)
        return heap_bytes()

    before = heap_after(500)
    assert heap_after(5000) - before < 500_000


@needs_glibc
def test_memory_is_flat_over_evicted_compiles():
    b = Builder()
    x, w = b.input("x", [8, 64]), b.constant("w", [64, 16])
    program = compile(b.build(x @ w), {w.id: np.ones(w.shape, "f4")}, cache_bytes=0)

    def heap_after(sizes):
        for rows in sizes:
            program({x.id: np.ones((rows, 64), "f4")})
        jax.clear_caches()  # those are bounded, but take thousands of compiles to fill
        return heap_bytes()

    before = heap_after(range(8, 12))
    assert heap_after(range(12, 42)) - before < 600_000
    assert program.cache_info().misses == 34


@needs_glibc
def test_large_scratch_is_freed_after_the_call(monkeypatch):
    monkeypatch.setattr(match, "needs_split", lambda *_: False)
    b = Builder()
    x = b.input("x", [1, 18 << 20])  # a softmax keeps a row of exponentials
    program, inputs = compile(b.build(b.op("SoftMax", x))), {x.id: np.ones(x.shape, "f4")}
    bound = program.bind(inputs)
    assert bound.executable.plan.steps[0].code.entry[1] > KEPT_SCRATCH
    before = heap_bytes()
    bound()
    assert heap_bytes() - before < KEPT_SCRATCH // 2
    np.testing.assert_allclose(
        np.asarray(*bound.outputs().values())[0, ::1000], 1 / x.shape[1], 1e-6
    )


@pytest.mark.parametrize(("scratch_mb", "threads"), [(1, 128), (10, 25), (60, 4)])
def test_scratch_is_budgeted_over_all_threads(scratch_mb, threads):
    with planning_for("zen3", threads=128):
        k, _ = bare_kernel(3)
    k.tasks(1000, cycles=1e12)
    k.scratch(DType.u8, scratch_mb << 20)
    assert k.finish([], "test").code.entry[2] == threads


def test_scratch_out_of_proportion_is_declined():
    k, _ = bare_kernel(3)
    k.tasks(1, cycles=1)
    k.scratch(DType.u8, 2 * KEPT_SCRATCH)
    with pytest.raises(Declined, match="scratch"):
        k.finish([], "test")


def test_a_part_does_not_trust_scratch_that_another_part_has_used():
    k, result = bare_kernel(3)
    (task,) = k.tasks(2, cycles=1)
    kept = k.scratch(DType.f32, k.lanes)
    with k.when(k.is_stale(0)):
        kept.store(k.lift(1.0, k.floats))
    (k.buffer(result) + task).store(kept.load(), 1)
    k.tasks(1, cycles=1)
    k.scratch(DType.f32, k.lanes).store(k.lift(2.0, k.floats))
    values = np.zeros(3, np.float32)
    run_tasks(k.finish([], "test").code, [values], np.full(1024, 0xFF, np.uint8), [0, 2, 1])
    assert list(values[:2]) == [1, 1]


def test_code_goes_with_its_program_and_can_come_back():
    graph = layers.ffn(33, 40)
    program, inputs = prepared(graph)
    expected = result(program, inputs)
    codes = [weakref.ref(step.code) for step in program.executable().plan.steps if step.code]
    del program
    gc.collect()
    assert codes
    assert not any(code() for code in codes)
    np.testing.assert_array_equal(result(*prepared(graph)), expected)


def test_an_unknown_ffi_leaves_everything_to_xla(monkeypatch):
    monkeypatch.setattr(backend, "ffi_is_known", lambda: False)
    assert set(implementations(layers.ffn(33, 40))) == {"xla"}


def test_consecutive_launches_are_one_call_that_takes_no_constants():
    b = Builder()
    x = y = b.input("x", [4, 96])
    for n in range(12):
        y = b.op("Tanh", y @ b.constant(f"w{n}", [96, 96]))
    program, inputs = prepared(b.build(y))
    bound = program.bind(inputs)
    np.testing.assert_array_equal(result(program, inputs), *bound.outputs().values())
    (partition,) = bound.executable.partitions
    assert partition.plain().as_text().count(" custom-call(") == 1
    assert [t.id for t in partition.plain_inputs[1:]] == [x.id]
