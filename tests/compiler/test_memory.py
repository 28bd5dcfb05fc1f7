"""Who owns which buffer: nothing that a caller holds may change, or change a result."""

import mmap
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jax
import ml_dtypes
import numpy as np
import pytest
from kernel_harness import needs_kernels
from layer import WEIGHTS, assert_close, assert_dense, dense, noise

import jaxgraph
from jaxgraph import Builder
from jaxgraph.compiler import aligned_empty, buffers, hlo
from jaxgraph.compiler.partitions import workspace
from jaxgraph.driver.timing import Budget, measure
from jaxgraph.driver.timing.rounds import page_fault_notes
from jaxgraph.graph.dtypes import FILE_TYPES
from jaxgraph.kernels.cpu.kernel import KernelBuilder
from jaxgraph.kernels.cpu.target.host import host

SIZE = 1 << 16


def one_op(kind, shape=(SIZE,), dtype="f32", **options):
    b = Builder(dtype)
    b.op(kind, b.input("x", shape))
    return jaxgraph.compile(b.build(), **options)


def misaligned(values):
    array = aligned_empty((values.size + 1,), values.dtype)[1:].reshape(values.shape)
    array[...] = values
    return array


@pytest.fixture
def recycling(monkeypatch):
    monkeypatch.setattr(buffers, "RECYCLED_BYTES", SIZE)


@pytest.mark.parametrize("kernels", ["auto", "xla"])
@pytest.mark.parametrize("kind", ["Tanh", "Reorder"])
def test_a_caller_may_overwrite_an_input_as_soon_as_the_call_returns(kind, kernels):
    program, values = one_op(kind, (1 << 20,), kernels=kernels), noise(1 << 20)
    expected = np.tanh(values) if kind == "Tanh" else values
    for x in (aligned_empty(values.shape, values.dtype), misaligned(values)):
        results = []
        for _ in range(3):
            x[...] = values
            results.append(program({0: x})[1])
            x[::-1] = np.nan
        for y in results:
            assert_close(y, expected)


def test_inputs_in_any_order_or_alignment_give_the_same():
    program, x = one_op("Abs", (256, 256)), noise(256, 256)
    for view in (np.asfortranarray(x), misaligned(x), x[::-1], np.broadcast_to(x[0], x.shape)):
        assert_close(program({0: view})[1], np.abs(view))


@pytest.mark.parametrize("policy", ["fusion", "debug"])
def test_an_input_that_only_generated_kernels_read_is_not_copied(policy, monkeypatch):
    b = Builder()
    x, other = b.input("x", [SIZE]), b.input("other", [SIZE])
    y = b.op("Pow", other, beta=1.5) + b.op("Tanh", x) * x
    program, values = jaxgraph.compile(b.build(y), policy=policy), misaligned(noise(SIZE))
    staged, take = [], buffers.Staging.take
    monkeypatch.setattr(
        buffers.Staging, "take", lambda self, i, *rest: staged.append(i) or take(self, i, *rest)
    )
    for given in (values, jax.numpy.array(values)):
        result = program({x.id: given, other.id: misaligned(abs(values))})[y.id]
        assert_close(result, abs(values) ** 1.5 + np.tanh(values) * values)
    assert other.id in staged
    assert (x.id in staged) == (host() is None)


def test_bind_copies_its_inputs_and_hands_out_copies():
    x = aligned_empty((4, 8), np.float32)
    x[...] = noise(4, 8)
    bound = jaxgraph.compile(dense(), WEIGHTS).bind({"x": x})
    x[...] = np.nan
    first = bound.outputs()["y"]
    bound(), bound()
    assert_dense(first, noise(4, 8))
    assert_dense(bound.outputs()["y"], noise(4, 8))


def test_bind_keeps_the_declared_memory_order_and_its_buffers():
    b = Builder()
    x = b.input("x", [2, 3, 4], order=[2, 0, 1])
    y = b.reorder(abs(x), [1, 2, 0])
    values = noise(2, 3, 4)
    bound = jaxgraph.compile(b.build()).bind({x: values})
    places = set()
    for _ in range(4):
        bound()
        places.add(bound._values[y.id].unsafe_buffer_pointer())
    assert len(places) == 1
    assert_close(bound._values[x.id], values.transpose(2, 0, 1))
    assert_close(bound._values[y.id], np.abs(values).transpose(1, 2, 0))
    assert_close(bound.outputs()[y.id], np.abs(values))


@pytest.mark.parametrize("dtype", FILE_TYPES)
def test_the_next_bound_call_writes_over_poison(dtype):
    b = Builder(dtype)
    x = b.input("x", [4, 6], order=[1, 0])
    y = b.reorder(x, [0, 1])
    zeros = np.zeros((4, 6), dtype.numpy)
    bound = jaxgraph.compile(b.build(y)).bind({x: zeros})
    bound()
    bound.poison()
    place, spoilt = bound._values[y.id].unsafe_buffer_pointer(), bound._values[y.id].copy()
    assert (np.isnan(spoilt) if dtype.is_float else np.asarray(spoilt) != 0).all()
    assert np.array_equal(bound.outputs()[y.id], zeros)
    assert bound._values[y.id].unsafe_buffer_pointer() == place


@pytest.mark.parametrize("policy", ["fusion", "debug"])
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_four_bit_tensors_pass_through_every_door(policy, order):
    b = Builder()
    q = b.reorder(b.input("q", [4, 6], "s4", order=order), order)
    y = b.op("Dequantize", q, scales=[0.5])
    graph, values = b.build(q), np.arange(-8, 16).clip(max=7).reshape(4, 6).astype(ml_dtypes.int4)
    program = jaxgraph.compile(graph, policy=policy)
    bound = program.bind({"q": jax.device_put(values, program.device)})
    bound(), bound()
    fixed = jaxgraph.compile(graph, {"q": values}, policy=policy)
    for outputs in (program({"q": values}), bound.outputs(), fixed({})):
        assert_close(outputs[y.id], values.astype(np.float32) / 2)
        assert np.array_equal(outputs[q.id], values)


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_the_memory_of_a_dropped_result_is_used_again(recycling, dtype):
    program = one_op("Abs", dtype=dtype)
    x, places, fillers = noise(SIZE).astype(program.inputs[0].dtype.numpy), set(), []
    for _ in range(5):
        y = program({0: x})[1]
        assert np.array_equal(y, np.abs(x))
        places.add(y.unsafe_buffer_pointer())
        del y
        fillers.append(jax.numpy.ones(SIZE, x.dtype))  # takes the place, if the program let it go
    assert len(places) == 1


def test_partitions_share_the_memory_that_passes_between_them(recycling, monkeypatch):
    b = Builder()
    x = b.input("x", [SIZE])
    y = b.op("Tanh", b.op("Tanh", b.op("Tanh", b.op("Tanh", x))))
    program, places, lend = jaxgraph.compile(b.build(y), policy="debug"), [], buffers.Recycler.lend

    def note_place(recycler, results):
        places.append(results[0].unsafe_buffer_pointer())
        return lend(recycler, results)

    monkeypatch.setattr(buffers.Recycler, "lend", note_place)
    for seed in range(3):
        values = noise(SIZE, seed=seed)
        assert_close(program({x: values})[y.id], np.tanh(np.tanh(np.tanh(np.tanh(values)))))
    assert (len(places), len(set(places))) == (12, 2)


@pytest.mark.parametrize(
    "alias",
    [
        lambda y: y,
        np.asarray,
        lambda y: np.asarray(y)[::1].reshape(-1),
        jax.device_put,
        jax.jit(lambda y: y),
        lambda y: y.addressable_data(0),
        jax.dlpack.from_dlpack,
        np.from_dlpack,
        memoryview,
    ],
)
def test_a_result_never_changes_while_any_alias_of_it_lives(recycling, alias):
    program = one_op("Abs")
    inputs = [noise(SIZE, seed=seed) for seed in range(6)]
    kept = [alias(program({0: x})[1]) for x in inputs]
    for x, y in zip(inputs, kept, strict=True):
        assert_close(np.asarray(y), np.abs(x))


def test_results_can_be_fed_back_donated_and_shared_between_threads(recycling):
    program = one_op("Tanh")
    halve = jax.jit(lambda y: y / 2, donate_argnums=0)

    def work(seed):
        y = expected = misaligned(noise(SIZE, seed=seed))
        for _ in range(10):
            y, expected = program({0: y})[1], np.tanh(expected)
            y, expected = halve(program({0: y})[1]), np.tanh(expected) / 2
        np.testing.assert_allclose(y, expected, rtol=1e-4)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(8)))


@needs_kernels
def test_poison_shows_an_intermediate_that_a_kernel_does_not_store(monkeypatch):
    write = KernelBuilder._write

    def write_only_results(self, place, *rest):
        if place.payload.id != inner.id:
            write(self, place, *rest)

    monkeypatch.setattr(KernelBuilder, "_write", write_only_results)
    monkeypatch.setattr(workspace, "FRESH_BYTES", 1)  # malloc's memory might hold NaN by chance
    b = Builder()
    x, w = b.input("x", [64, 1024]), b.input("w", [1024, 16])
    inner = b.op("SoftMax", x, axis=-1)
    y = b.op("Pow", inner, beta=1.5) @ w
    program = jaxgraph.compile(b.build(y), winograd=False)  # whose overflow would give NaN too
    bound = program.bind({x: noise(64, 1024), w: noise(1024, 16)})
    (partition,) = bound.executable.partitions
    assert next(step.outputs for step in partition.steps if step.code) == (inner.tensor,)
    assert not bound.outputs()[y.id].any()
    bound.poison()
    assert np.isnan(bound.outputs()[y.id]).all()


def chain_of_products(rows, width):
    b = Builder()
    x, up, down = b.input("x", [rows, 8]), b.input("up", [8, width]), b.input("down", [width, 8])
    y = (b.op("Pow", abs(x @ up), beta=1.5) @ down) @ up @ down
    inputs = {"x": noise(rows, 8), "up": noise(8, width) / 4, "down": noise(width, 8) / width**0.5}
    x, up, down = inputs.values()
    return b.build(y.named("y")), inputs, (abs(x @ up) ** 1.5 @ down) @ (up @ down)


@needs_kernels
@pytest.mark.parametrize("kernels", ["auto", "xla"])
def test_a_bound_call_takes_no_page_faults_for_large_intermediates(kernels):
    graph, inputs, expected = chain_of_products(4096, 2560)
    bound = jaxgraph.compile(graph, kernels=kernels).bind(inputs)
    pages = 4096 * 2560 * 4 // mmap.PAGESIZE
    assert measure({"run": bound}, Budget(ms=0, runs=5))["run"].page_faults < pages / 20
    assert_close(bound.outputs()["y"], expected, 1e-3)


@needs_kernels
@pytest.mark.parametrize("options", [{}, {"kernels": "xla"}, {"cuts": [7]}])
def test_a_workspace_changes_no_kernel_and_no_value(options, monkeypatch):
    monkeypatch.setattr(workspace, "FRESH_BYTES", 1)
    graph, inputs, expected = chain_of_products(256, 512)
    bound = jaxgraph.compile(graph, **options).bind(inputs)
    partitions = [p for p in bound.executable.partitions if p.workspace_sizes]
    assert partitions
    for partition in partitions:
        assert partition.bound.memory_analysis().temp_size_in_bytes < SIZE
        *kernels, last = hlo.read_kernels(partition.bound.as_text())
        assert {k.name for k in kernels} == {k.name for k in partition.kernels()}
        assert last.bytes_written == sum(partition.workspace_sizes)
    bound(), bound.poison()
    assert_close(bound.outputs()["y"], expected, 1e-3)


@needs_kernels
def test_a_plain_call_keeps_tensors_between_kernels_in_an_arena():
    b = Builder()
    y = x = b.input("x", [3000, 1024])
    for axis in (1, 0, 1):
        y = b.op("SoftMax", y, axis=axis)
    program = jaxgraph.compile(b.build(y))
    inputs = {x.id: np.random.default_rng(0).standard_normal(x.shape, "f4")}
    np.testing.assert_array_equal(program(inputs)[y.id], program.bind(inputs).outputs()[y.id])
    (partition,) = program.executable().partitions
    assert partition.plain().memory_analysis().temp_size_in_bytes < 1 << 20 < partition.arena_bytes


def test_page_faults_that_one_contender_alone_pays_are_remarked_on():
    def touch_fresh_pages():
        with mmap.mmap(-1, 400 * mmap.PAGESIZE) as memory:
            memory[:: mmap.PAGESIZE] = bytes(400)

    timings = measure({"fresh": touch_fresh_pages, "idle": lambda: None}, Budget(ms=0, runs=9))
    (note,) = page_fault_notes({name: replace(t, median_ms=1) for name, t in timings.items()})
    assert note.startswith("fresh takes 40")
