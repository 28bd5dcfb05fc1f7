import pickle
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from kernel_harness import needs_kernels, seeded

import jaxgraph
from jaxgraph.compiler.execution import schedule
from jaxgraph.graph import GraphError
from jaxgraph.kernels.cpu.attention import match
from jaxgraph.kernels.cpu.attention.live import live_part

ROOM = 300


def accumulator(size=5000, **options):
    b = jaxgraph.Builder()
    x, total, peak = (b.input(name, [size]) for name in ("x", "total", "peak"))
    graph = b.build(
        (total * 2.0).named("y"),
        (total + x).named("new_total"),
        b.op("Maximum", peak, x).named("new_peak"),
    )
    return jaxgraph.compile(graph, state={"peak": "new_peak", "total": "new_total"}, **options)


def ones(scale=1.0, size=5000):
    return {"x": np.full(size, scale, np.float32)}


def addresses(program):
    return {i: x.unsafe_buffer_pointer() for i, x in program._state.arrays.items()}


@pytest.mark.parametrize("options", [{}, {"kernels": "xla"}, {"policy": "debug"}], ids=str)
def test_state_starts_at_zero_and_carries_over(options):
    program = accumulator(**options)
    assert not program.read_state()["total"].any()
    results = [program(ones(scale)) for scale in (3, 1, 2)]
    assert [list(each) for each in results] == [["y"]] * 3
    assert [float(each["y"][7]) for each in results] == [0, 6, 8]
    assert {key: x[7] for key, x in program.read_state().items()} == {"peak": 3, "total": 6}


def test_each_tensor_stays_in_its_own_buffer():
    program = accumulator()
    program(ones())
    before, copies = addresses(program), program.read_state()
    program.fork()
    program(ones())
    assert addresses(program) == before
    assert copies["total"][0] == 1


def test_reset_fork_and_pickle():
    program, start = accumulator(), np.full(5000, 10, np.float32)
    program.reset_state({"total": start})
    program(ones())
    twin, sent = program.fork(), pickle.loads(pickle.dumps(program))
    program(ones(5))
    twin(ones(-1) | {"peak": start})
    sent(ones())
    assert [each.read_state()["total"][0] for each in (program, twin, sent)] == [16, 10, 12]
    assert twin.read_state()["peak"][0] == start[0] == 10
    assert twin.cache_info().misses == 1
    program.reset_state()
    assert not program(ones())["y"].any()


def test_threads_take_turns():
    program = accumulator()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(program, [ones()] * 200))
    assert (program.read_state()["total"] == 200).all()


def test_a_refused_call_changes_nothing():
    program = accumulator()
    program(ones())
    for inputs in ({}, ones(size=7), {"x": np.ones(5000)}, ones() | {"total": np.ones(3, "f4")}):
        with pytest.raises(GraphError):
            program(inputs)
    assert (program.read_state()["total"] == 1).all()


def test_an_interrupted_call_says_that_the_state_is_lost():
    program = accumulator()
    program(ones())

    def interrupted(results):
        jax.block_until_ready(results)
        raise KeyboardInterrupt

    with (
        mock.patch.object(schedule, "finish", interrupted),
        pytest.raises(KeyboardInterrupt, match="half written"),
    ):
        program(ones())
    for use in (lambda: program(ones()), program.read_state, program.fork):
        with pytest.raises(GraphError, match="half written"):
            use()
    program.reset_state()
    program(ones())
    assert (program.read_state()["total"] == 1).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"state": {"totl": "sum"}}, "did you mean"),
        ({"state": {"total": "x"}}, "not an output"),
        ({"state": {"total": "sum", "x": "sum"}}, "two inputs"),
        ({"state": {"total": "narrow"}}, "cannot replace"),
        ({"state": ["total"]}, "must be a dict"),
        ({"state": {"total": "sum"}, "max_batch": 4}, "max_batch"),
        ({"state": {"total": "sum"}, "max_length": 0}, "positive"),
        ({"max_length": 8}, "without state"),
    ],
)
def test_refusals(options, message):
    b = jaxgraph.Builder()
    x, total = b.input("x", [4]), b.input("total", [4])
    with pytest.raises(GraphError, match=message):
        jaxgraph.compile(
            b.build((total + x).named("sum"), x.astype("bf16").named("narrow")), **options
        )


def cached_attention(spelling):
    """One step of two samples, whose caches are filled to different lengths."""

    def step(q, k, v, keys, values, position, lengths):
        keys, values = (
            jax.lax.dynamic_update_slice_in_dim(cache, new, position, 1)
            for cache, new in ((keys, k), (values, v))
        )
        if spelling == "library":
            y = jax.nn.dot_product_attention(q, keys, values, key_value_seq_lengths=lengths)
            return y, keys, values
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, keys) / 4
        is_live = jnp.arange(ROOM) < lengths[:, None, None, None]
        if spelling == "added":
            scores += jnp.where(is_live, 0, -1e9)
        else:
            scores = jnp.where(~is_live, -jnp.inf, scores)
        return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), values), keys, values

    return step


@needs_kernels
@pytest.mark.parametrize(
    ("way", "spelling", "queries"),
    [
        ("state", "selected", 1),
        ("state", "library", 12),
        ("donation", "added", 1),
        ("donation", "library", 1),
    ],
)
def test_nothing_beyond_the_live_length_of_a_cache_counts(way, spelling, queries):
    rng, step = np.random.default_rng(0), cached_attention(spelling)
    new = list(rng.normal(size=(3, 2, queries, 2, 16)).astype("f4"))
    caches = rng.normal(size=(2, 2, ROOM, 2, 16)).astype("f4")
    rest = [np.int32(40), np.array([141, 70], np.int32)]
    wanted = np.asarray(jax.jit(step)(*new, *caches, *rest)[0])
    caches[:, 0, 141:] = caches[:, 1, 70:] = np.nan
    with mock.patch.object(match, "is_decoding", wraps=match.is_decoding) as is_decoding:
        if way == "donation":
            held = [jnp.array(x) for x in caches]
            before = [x.unsafe_buffer_pointer() for x in held]
            y, *held = jaxgraph.jit(step, donate_argnums=(3, 4))(*new, *held, *rest)
            assert [x.unsafe_buffer_pointer() for x in held] == before
        else:
            graph = jaxgraph.from_jax(step, *new, *caches, *rest)
            program = jaxgraph.compile(
                graph, state=dict(zip(graph.inputs[3:5], graph.outputs[1:], strict=True))
            )
            (y,) = program(dict(zip(graph.inputs, [*new, *caches, *rest], strict=True))).values()
    np.testing.assert_allclose(y, wanted, atol=2e-6)
    assert live_part(is_decoding.call_args.args[1])


def test_a_query_that_a_finite_mask_leaves_no_key_weighs_them_all():
    rng, step = np.random.default_rng(0), cached_attention("library")
    arguments = [
        *rng.normal(size=(3, 2, 1, 2, 16)).astype("f4"),
        *rng.normal(size=(2, 2, ROOM, 2, 16)).astype("f4"),
        np.int32(0),
        np.array([0, 9], np.int32),
    ]
    y = jaxgraph.jit(step, donate_argnums=(3, 4))(*map(jnp.array, arguments))[0]
    np.testing.assert_allclose(y, jax.jit(step)(*arguments)[0], atol=2e-6)


@seeded(4)
def test_joined_launches_read_the_state_before_it_is_overwritten(rng):
    b, values = jaxgraph.Builder(), np.random.default_rng(0)
    held = [b.input(f"old{n}", [64, 80]) for n in range(3)]
    x, at = b.input("x", [64, 80]), b.input("at", [], "s32")
    weights = b.constant("w", [80, 80])
    pool, successors = [x, *held], []
    for n, old in enumerate(held):
        for _ in range(3):
            source = rng.choice(pool)
            pool.append(b.op("Tanh", source @ weights) + rng.choice([source, *held]))
        if rng.random() < 0.5:
            new = b.op("DynamicUpdateSlice", old, pool[-1][:3] * 2.0, at, axes=[0])
        else:
            new = old * 0.5 + pool[-1]
        successors.append(new.named(f"new{n}"))
        pool.append(new)
    graph = b.build((pool[-1] @ weights + held[0]).named("y"), *successors)
    constants = {"w": values.normal(0, 0.1, weights.shape).astype("f4")}
    pairs = dict(zip(held, successors, strict=True))
    program = jaxgraph.compile(graph, constants, state=pairs)
    plain = jaxgraph.compile(graph, constants, kernels="xla")
    state = {old.id: np.zeros(old.shape, "f4") for old in held}
    for position in (5, 63, -2):
        inputs = {x.id: values.normal(size=x.shape).astype("f4"), at.id: np.int32(position)}
        inputs = {t.id: inputs[t.id] for t in program.inputs}
        wanted = plain(inputs | state)
        state = {old.id: np.asarray(wanted.pop(new.id)) for old, new in pairs.items()}
        for got, expected in ((program(inputs), wanted), (program.read_state(), state)):
            assert got.keys() == expected.keys()
            for i in got:
                np.testing.assert_allclose(got[i], expected[i], atol=2e-4)


@pytest.mark.parametrize("mode", [None, "clip"])
def test_a_write_into_stacked_caches_moves_nothing_else(mode):
    def write(cache, new, position):
        return cache.at[1, :, position].set(new, mode=mode)

    cache, new = np.arange(240, dtype="f4").reshape(2, 3, 5, 8), -np.ones((3, 8), "f4")
    graph = jaxgraph.from_jax(write, cache, new, np.int32(0))
    assert "StaticTranspose" not in {op.kind for op in graph.ops}
    program = jaxgraph.compile(graph)
    for position in map(np.int32, (0, 4, -1, 5, -6)):
        (got,) = program(dict(zip(graph.inputs, (cache, new, position), strict=True))).values()
        np.testing.assert_array_equal(got, jax.jit(write)(cache, new, position))
