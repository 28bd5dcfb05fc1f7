"""Signatures, the cache in memory, policies and constants."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from layer import BIAS, WEIGHTS, W, assert_close, assert_dense, dense, noise, xla_compiles

import jaxgraph
from jaxgraph import Builder, GraphError
from jaxgraph.compiler import events
from jaxgraph.compiler.partitions import grouping
from jaxgraph.graph import UNKNOWN, serialize


def test_each_signature_is_compiled_once():
    program = jaxgraph.compile(dense(), WEIGHTS)
    for rows in (4, 3):
        assert_dense(program({0: noise(rows, 8)})[5], noise(rows, 8))
    on_device = jax.device_put(noise(4, 8))
    with xla_compiles() as compiles:
        for x in (noise(3, 8), noise(4, 8, seed=1), on_device, on_device, noise(3, 8)):
            assert_dense(program({0: x})[5], x)
    assert not compiles
    assert program.cache_info()[:3] == (5, 2, 2)


def test_the_cache_drops_what_was_used_longest_ago_and_frees_it():
    one = jaxgraph.compile(dense(), WEIGHTS, kernels="xla").executable().own_bytes
    program = jaxgraph.compile(dense(), WEIGHTS, kernels="xla", cache_bytes=one * 3 // 2)
    first, second, third = ({0: noise(rows, 8)} for rows in (1, 2, 3))
    program(first), program(second)
    dropped = weakref.ref(program.executable(second))
    program(first), program(third)
    gc.collect()
    assert dropped() is None
    program(first)
    assert program.cache_info()[1:3] == (3, 2)
    assert_dense(program(second)[5], second[0])
    assert program.cache_info().misses == 4


def test_threads_share_one_compile_of_each_signature():
    program, barrier = jaxgraph.compile(dense(), WEIGHTS), threading.Barrier(8)

    def work(number):
        barrier.wait()
        for turn in range(20):
            x = noise(2 + number % 2, 8, seed=number * 100 + turn)
            assert_dense(program({0: x})[5], x)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert program.cache_info()[:2] == (158, 2)


def test_a_refused_shape_is_named_and_not_cached():
    program = jaxgraph.compile(dense(), WEIGHTS)
    for _ in range(2):
        with pytest.raises(
            GraphError, match=r"MatMul.*input 0 'x' has shape \[4, 7\].*f32\[4, 8\]"
        ):
            program({"x": noise(4, 7)})
    assert program.cache_info().size == 0


def test_an_unknown_shape_comes_from_the_call():
    document = serialize.to_dict(dense())
    document["graph"][0]["inputs"][0] |= {"shape": list(UNKNOWN), "stride": list(UNKNOWN)}
    program = jaxgraph.compile(jaxgraph.load(document), WEIGHTS)
    assert_dense(program({0: noise(5, 8)})[5], noise(5, 8))
    with pytest.raises(GraphError, match="unknown"):
        program.executable()


@pytest.mark.parametrize(
    ("options", "partitions"),
    [
        ({}, [[0, 1, 2]]),
        ({"kernels": "xla"}, [[0, 1, 2]]),
        ({"policy": "debug"}, [[0], [1], [2]]),
        ({"cuts": [3]}, [[0], [1, 2]]),
    ],
)
def test_policies_and_cuts(options, partitions):
    program, x = jaxgraph.compile(dense(), WEIGHTS, **options), noise(4, 8)
    assert [[op.id for op in p.ops] for p in program.executable().partitions] == partitions
    assert_dense(program({0: x})[5], x)
    assert_dense(program.bind({0: x}).outputs()[5], x)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"engine": "gpu:99"}, "gpu:99 is not available"),
        ({"engine": "tpu"}, "unknown engine"),
        ({"policy": "fast"}, "unknown policy"),
        ({"cuts": [5]}, "cannot cut at tensor 5"),
        ({"extensions": [print]}, "list of rules"),
        ({"batched": ["x"]}, "without max_batch"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(GraphError, match=message):
        jaxgraph.compile(dense(), **options)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="there is a GPU")
def test_an_absent_gpu_is_an_error():
    with pytest.raises(GraphError, match="JAX finds no GPU"):
        jaxgraph.compile(dense(), engine="gpu")


@pytest.mark.parametrize("kernels", ["auto", "xla"])
def test_only_a_relaxed_fpmath_may_round_operands(kernels):
    x, w = noise(64, 256), noise(256, 64)
    exact, errors = x.astype(np.float64) @ w, {}
    for mode in ("strict", "bf16"):
        b = Builder(fpmath=mode)
        y = b.input("x", x.shape) @ b.constant("w", w.shape)
        program = jaxgraph.compile(b.build(), {"w": w}, kernels=kernels)
        errors[mode] = np.linalg.norm(program({"x": x})[y.id] - exact) / np.linalg.norm(exact)
        if kernels == "xla":  # a GPU would use TF32 unless told otherwise
            (partition,) = program.executable().partitions
            assert ("HIGHEST" in partition.traced().lower().as_text()) == (mode == "strict")
    assert errors["strict"] < 1e-6 and errors["bf16"] < 1e-2


def test_constants_are_copied():
    w, bias = jaxgraph.compiler.aligned_empty(W.shape, W.dtype), jnp.array(BIAS)
    w[...] = W
    program = jaxgraph.compile(dense(), {"w": w, "bias": bias})
    w[...] = np.nan
    bias.delete()
    assert_dense(program({0: noise(4, 8)})[5], noise(4, 8))
    assert_close(program.constants[1], W)


def test_what_is_derived_from_constants_is_folded_once_and_shared():
    b = Builder()
    x, w = b.input("x", [4, 1000]), b.constant("w", [1000])
    scale = b.op("Exp", w)
    y = x * scale
    program = jaxgraph.compile(b.build(), {"w": noise(1000)})
    one, other = (program.executable({"x": noise(rows, 1000)}) for rows in (4, 2))
    assert one.constants[scale.id] is other.constants[scale.id]
    assert [op.kind for op in one.partitions[0].ops] == ["Multiply"]
    assert len(one.partitions[0].traced().lower().as_text()) < 4000  # no data in the program
    assert_close(program({"x": noise(2, 1000)})[y.id], noise(2, 1000) * np.exp(noise(1000)))


def test_a_graph_of_constants_alone_runs():
    program = jaxgraph.compile(dense(), {"x": noise(4, 8), **WEIGHTS})
    assert_dense(program({})[5], noise(4, 8))
    assert_dense(program.bind({}).outputs()[5], noise(4, 8))


def test_listeners_hear_of_misses_hits_and_runs():
    program, heard = jaxgraph.compile(dense(), WEIGHTS), []
    with events.listening(lambda event: heard.append((event.kind, event.cache_hit))):
        program({0: noise(4, 8)}), program({0: noise(4, 8)})
    assert heard == [("compile", False), ("exec", False), ("compile", True), ("exec", False)]


def test_x64_in_the_callers_process_changes_nothing():
    with jax.enable_x64(True):
        y = jaxgraph.compile(dense(5), WEIGHTS)({0: noise(5, 8)})[5]
    assert y.dtype == np.float32
    assert_dense(y, noise(5, 8))


def test_reprs_are_short_and_name_things():
    graph = replace(dense(), source="dense")
    assert repr(graph).splitlines()[:2] == [
        "Graph dense(x: f32[4, 8], w: f32[8, 16], bias: f32[16]) -> (y: f32[4, 16])",
        "  product: f32[4, 16] = MatMul(x, w)  # op 0",
    ]
    program = jaxgraph.compile(graph, WEIGHTS)
    assert repr(program) == "<Program (x: f32[4, 8]) -> (y: f32[4, 16]) on cpu, 0 compiled>"
    assert repr(jaxgraph.check(graph)).startswith("PASSED: tensor 5")


def test_a_long_chain_is_split_by_its_kernels_and_not_by_its_ops(monkeypatch):
    monkeypatch.setattr(grouping, "MAX_LAUNCHES", 4)
    b = Builder()
    y = x = b.input("x", [4, 8])
    for _ in range(10):
        y = b.op("Tanh", b.op("SoftMax", y + x))
    program = jaxgraph.compile(b.build(y))
    assert len(program.executable().partitions) == 3
    assert jaxgraph.check(program.graph, program=program).status == "PASSED"
