import itertools
import math
from unittest import mock

import numpy as np
import pytest
from kernel_harness import (
    assert_kernel,
    compiled,
    in_type,
    needs_kernels,
    planning_for,
    ragged,
    seeded,
)
from layers import attention

from jaxgraph.driver.check import check
from jaxgraph.driver.fill import sample_inputs
from jaxgraph.frontend import Builder
from jaxgraph.kernels.cpu.attention import match
from jaxgraph.kernels.cpu.attention.live import live_part


def changed_scores(b, rng, scores):
    rank, keys = len(scores.shape), scores.shape[-1]

    def scalar(name, dtype="f32"):
        return b.input(name, [1], dtype)

    def causal(scores):
        row, column = (b.op("GenIndex", scores, axis=axis) for axis in (rank - 2, rank - 1))
        return b.op(
            "Select",
            (row >= column if rng.random() < 0.7 else column >= row),
            scores,
            scalar("masked"),
        )

    def boolean(scores):
        return b.op(
            "Select", b.input("keep", scores.shape[-2:], "boolean"), scores, scalar("masked")
        )

    changes = [
        lambda scores: scores + b.input("mask", rng.choice([[keys], scores.shape]), "f32"),
        lambda scores: b.op("Tanh", scores) * scalar("cap"),
        causal,
        boolean,
    ]
    scores /= scalar("scale")
    for change in sorted(rng.sample(changes, rng.randrange(3)), key=changes.index):
        scores = change(scores)
    return scores


@seeded(24)
def test_any_shape_and_spelling(rng):
    dtype = rng.choice(["f32", "f32", "bf16", "f16"])
    b, heads, group = Builder(dtype), rng.randint(1, 3), rng.choice([1, 1, 3])
    queries, keys, columns = ragged(rng, 1, 260), ragged(rng, 20, 1400), ragged(rng, 3, 130)
    depth = max(ragged(rng, 3, 130), math.ceil(2048 / queries / keys))
    orders = [None, None, (2, 0, 1, 3), (0, 1, 3, 2)]
    q = b.input("q", [heads, group, queries, depth], order=rng.choice(orders))
    k = b.input("k", [heads, 1, keys, depth], order=rng.choice(orders))
    v = b.input("v", [heads, 1, keys, columns], order=rng.choice(orders))
    scores = changed_scores(b, rng, b.op("MatMul", q, k, dtype="f32", transpose_b=True))
    if rng.random() < 0.3:
        scores = scores.reshape(heads, group * queries, keys)
        v = v.reshape(heads, keys, columns)
    dtypes = [dtype, "f32"][: rng.choice([1, 1, 2])]
    weights, *statistics = b.multi_op("SoftMax", scores, dtypes=dtypes, axis=-1, mode="inf_as_zero")
    if rng.random() < 0.25:
        weights = b.op("Sqrt", weights)
    y = weights @ v
    if rng.random() < 0.3:
        y = b.reorder(y.transpose(1, 0, *range(2, len(y.shape))), range(len(y.shape)))
    assert_kernel(b.build(y, *statistics), in_type("attention", dtype))


@seeded(6)
def test_decoding(rng):
    sizes = rng.randint(1, 3), rng.randint(1, 2), ragged(rng, 100, 3000), ragged(rng, 24, 130)
    dtype, causal = rng.choice(["f32", "bf16", "f16"]), rng.random() < 0.3
    assert_kernel(
        attention(2, *sizes, dtype, causal, rng.randint(0, 4)), in_type("attention", dtype)
    )


@seeded(7)
def test_nothing_beyond_the_live_length_counts(rng):
    b, batch, heads = (
        Builder(rng.choice(["f32", "f32", "f16"])),
        rng.randint(1, 2),
        rng.randint(1, 3),
    )
    rows, keys, depth = rng.choice([1, 2, 3, 7, 30]), ragged(rng, 300, 3000), ragged(rng, 8, 80)
    q = b.input("q", [batch, heads, rows, depth])
    k, v = (b.input(name, [batch, heads, keys, depth]) for name in "kv")
    length = b.input("length", [batch, 1, 1, 1], "s32")
    scores = b.op("MatMul", q, k, dtype="f32", transpose_b=True)
    scores = b.op("Select", b.op("GenIndex", scores, axis=3) < length, scores, -np.inf)
    p = b.op("SoftMax", scores, dtype=v.dtype, axis=-1, mode=rng.choice(["none", "inf_as_zero"]))
    graph = b.build(p @ b.op("Select", b.op("GenIndex", v, axis=2) < length, v, 0.0))
    lengths = [rng.randint(1, keys), rng.choice([0, 1, keys + 9])][:batch]
    given = {x.id: np.array(sample_inputs(graph)[x.id]) for x in (k, v)}
    for cache, (n, live) in itertools.product(given.values(), enumerate(lengths)):
        cache[n, :, live:] = np.nan
    given[length.id] = np.array(lengths, np.int32).reshape(length.shape)
    with mock.patch.object(match, "is_decoding", wraps=match.is_decoding) as is_decoding:
        assert_kernel(graph, "attention", given=given)
    assert live_part(is_decoding.call_args.args[1])


@needs_kernels
def test_threads_share_the_keys_of_one_head():
    with planning_for("zen3", threads=4):
        assert_kernel(attention(1, 1, 1, 2001, 64), "attention_join")


@needs_kernels
def test_dropout_between_the_products():
    b = Builder()
    q, k, v = (b.input(name, [2, 36, 20]) for name in "qkv")
    weights = b.op("SoftMax", b.op("MatMul", q, k, transpose_b=True), axis=-1)
    state = [b.input(name, [], "s64") for name in ("seed", "offset")]
    assert_kernel(b.build(b.op("Dropout", weights, *state, b.input("p", [])) @ v), "attention")


@needs_kernels
@pytest.mark.parametrize("masked", [-np.inf, -2.0, np.finfo(np.float32).min])
def test_blocks_are_skipped_only_under_a_mask_that_hides_them(masked):
    graph = attention(1, 2, 200, 700, 16, causal=True)
    (tensor,) = (t for t in graph.inputs if t.name == "masked")
    result = check(graph, inputs={tensor.id: np.array([masked], np.float32)})
    assert result.status == "PASSED", result.message


@seeded(6)
def test_probabilities_that_are_nan_count_as_zero(rng):
    b, keys, depth = Builder(), ragged(rng, 40, 900), ragged(rng, 8, 40)
    rows = rng.choice([8, 20])
    q, k, v = (b.input(name, [2, rows if name == "q" else keys, depth]) for name in "qkv")
    mask = b.input("mask", [rows, keys])
    p = b.op("SoftMax", b.op("MatMul", q, k, transpose_b=True) + mask, axis=-1)
    graph = b.build(b.op("Select", b.op("NotEqual", p, p), 0.0, p) @ v)
    given = {x.id: np.array(sample_inputs(graph)[x.id]) for x in (q, v)}
    given[mask.id] = np.triu(np.full(mask.shape, -np.inf, np.float32), 1)
    given[mask.id][3], given[mask.id][7, -1] = -np.inf, np.inf
    given[q.id][:, 5, 0], given[v.id][1, -1, 2] = np.nan, np.inf
    assert_kernel(graph, "attention", given=given)


@needs_kernels
@pytest.mark.parametrize("vector", ["q", "k"])
def test_a_vector_in_the_first_product(vector):
    b = Builder()
    q, k = (b.input(name, [64] if name == vector else [3, 64, 64]) for name in "qk")
    result = check(b.build(b.op("SoftMax", q @ k, axis=-1) @ b.input("v", [64, 16])))
    assert result.status == "PASSED", result.message


@needs_kernels
def test_memory_is_linear_in_the_sequence():
    def bytes_needed(tokens):
        graph = attention(1, 1, tokens, tokens, 64, causal=True)
        executable = compiled(graph, sample_inputs(graph)).executable()
        (step,) = executable.plan.steps
        return (
            step.code.entry[1]
            + executable.partitions[0].compiled.memory_analysis().temp_size_in_bytes
        )

    assert bytes_needed(32768) < 4.1 * bytes_needed(8192) < 32 << 20
