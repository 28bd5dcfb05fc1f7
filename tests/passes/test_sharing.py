"""Which repeats are shared, and that values and origins survive it."""

import random
from dataclasses import replace

import jax
import numpy as np
import pytest
from layer import noise
from random_graphs import random_graph

import jaxgraph
from jaxgraph import Builder, Pat, implementation, reference
from jaxgraph.driver.fill import sample_inputs
from jaxgraph.graph import dense_strides
from jaxgraph.graph.editing import fresh_ids
from jaxgraph.graph.topology import connect
from jaxgraph.ops import OPS
from jaxgraph.passes.context import Context
from jaxgraph.passes.payoff import Payoff
from jaxgraph.passes.sharing import share_repeats
from jaxgraph.reference import REFERENCES


def context_of(graph, **fields):
    return Context([t.id for t in graph.inputs if t.role == "constant"], **fields)


def shared(graph, **fields):
    return share_repeats(graph, context_of(graph, **fields))


def count(graph, kind):
    return sum(op.kind == kind for op in graph.ops)


def with_repeats(seed):
    """Ops of a random graph are copied, and each reader takes either twin's result."""
    graph, dice = random_graph(seed), random.Random(seed)
    op_ids, tensor_ids = fresh_ids(graph)
    twins, ops = {t.id: [t] for t in graph.tensors.values()}, []

    def rewired(op, bias):
        picks = (twins[t.id][bias if dice.random() < 0.9 else ~bias] for t in op.inputs)
        return replace(op, inputs=tuple(picks))

    for op in graph.ops:
        ops.append(rewired(op, 0))
        if dice.random() < 0.9:
            outputs = tuple(replace(t, id=next(tensor_ids), name="") for t in op.outputs)
            ops.append(replace(rewired(op, -1), id=next(op_ids), outputs=outputs))
            for tensor, twin in zip(op.outputs, outputs, strict=True):
                twins[tensor.id].append(twin)
    return replace(connect(ops, keep=[t.id for t in graph.outputs]), fpmath=graph.fpmath)


@pytest.mark.parametrize(("first_seed", "always"), [(0, False), (80, True)])
def test_planted_repeats_keep_their_values_and_origins(monkeypatch, first_seed, always):
    if always:  # these graphs are so small that few of their repeats are worth sharing
        monkeypatch.setattr(Payoff, "allows", lambda self, op: True)
    changed = 0
    for seed in range(first_seed, first_seed + 80):
        graph = with_repeats(seed)
        after = shared(graph)
        assert shared(after) is after, seed
        if after is graph:
            continue
        changed += 1
        assert (after.inputs, after.outputs) == (graph.inputs, graph.outputs)
        origins = {(x.id, x.kind, x.name) for op in after.ops for x in op.stands_for}
        assert origins == {(op.id, op.kind, op.name) for op in graph.ops}, seed
        inputs = sample_inputs(graph, seed)
        wanted, got = reference.run(graph, inputs), reference.run(after, inputs)
        assert all(got[i].tobytes() == wanted[i].tobytes() for i in wanted), seed
    assert changed >= (60 if always else 10)


def projections(make, shape=(64, 64), second=None):
    """`make` is applied twice, and each result feeds a product of its own."""
    b = Builder()
    x, y = b.input("x", shape), b.input("y", shape)
    values = make(b, x, y), (second or make)(b, x, y)
    return b.build(*(v @ b.constant("", [v.shape[-1], 32]) for v in values))


def norm(b, x, y=None, **attrs):
    return b.op("LayerNorm", x, use_affine=False, keep_stats=False, **attrs)


def test_a_result_that_is_stored_anyway_is_shared_with_all_that_leads_to_it():
    graph = projections(
        lambda b, x, y: abs(norm(b, x + y)), second=lambda b, x, y: abs(norm(b, y + x))
    )
    assert [op.kind for op in shared(graph).ops] == ["Add", "LayerNorm", "Abs", "MatMul", "MatMul"]
    assert jaxgraph.check(graph).status == "PASSED"
    inputs = sample_inputs(graph, 0)
    assert str(jax.make_jaxpr(jaxgraph.to_jax(graph))(inputs)).count(" rsqrt ") == 1


@pytest.mark.parametrize(
    "second",
    [lambda b, x, y: norm(b, y - x), lambda b, x, y: norm(b, x - y, epsilon=0.5)],
    ids=["operands swapped", "another attribute"],
)
def test_ops_that_differ_stay(second):
    graph = projections(lambda b, x, y: norm(b, x - y), second=second)
    assert shared(graph) is graph


def test_the_sign_of_a_zero_tells_two_ops_apart():
    def clamped(low):
        return lambda b, x, y: norm(b, y / b.op("Clamp", x, min=low, max=1.0))

    graph = projections(clamped(0.0), second=clamped(-0.0))
    assert shared(graph) is graph


def test_cheap_ops_stay_in_their_readers_kernels():
    graph = projections(lambda b, x, y: b.op("Tanh", x) * y)
    assert shared(graph) is graph


def test_codes_are_shared_and_each_reader_unpacks_them():
    def requantized(b, x, y):
        codes = b.op("Quantize", norm(b, x), scales=[0.1], zps=[0], dtype="s8")
        return b.op("Dequantize", codes, scales=[0.1], zps=[0])

    after = shared(projections(requantized))
    assert (count(after, "Quantize"), count(after, "Dequantize")) == (1, 2)


def test_constants_are_shared_unless_they_are_packed_or_outputs():
    b = Builder()
    x, c, codes = b.input("x", [4, 8]), b.constant("c", [8, 8]), b.constant("", [8, 8], "s8")
    result = abs(c)
    for _ in range(2):
        x = x @ abs(c) @ (b.op("Dequantize", codes, scales=[0.1], zps=[0]) * c)
    graph = b.build(x, result)
    after = shared(graph)
    assert (count(after, "Abs"), count(after, "Multiply")) == (2, 2)
    assert after.consumers[result.id] == ()
    assert share_repeats(graph, Context()) is graph  # the values are not given, so none is folded


def epilogues(depth):
    b = Builder()
    x, w = b.input("x", [128, depth]), b.constant("w", [depth, 256])
    return b.build(b.op("ReLU", x @ w), b.op("Tanh", x @ w))


def test_a_product_leaves_its_epilogues_only_if_it_is_deep():
    assert [count(shared(epilogues(depth)), "MatMul") for depth in (32, 1024)] == [2, 1]


def test_attention_keeps_its_scores_and_its_mask():
    b = Builder()
    q, k = b.input("q", [2, 128, 1024]), b.input("k", [2, 1024, 128])
    low = b.input("low", [1])
    for _ in range(2):
        scores = q @ k
        seen = b.op("GreaterEqual", *(b.op("GenIndex", scores, axis=axis) for axis in (1, 2)))
        masked = b.op("Select", seen, scores, low)
        b.op("SoftMax", masked, axis=-1) @ b.input("", [2, 128, 64])
    graph = b.build()
    assert shared(graph) is graph


def test_equal_outputs_stay_two_tensors_in_their_own_layouts():
    b = Builder()
    x, w = b.input("x", [128, 1024]), b.constant("w", [1024, 64])
    graph = b.build(x @ w, b.reorder(x @ w, (1, 0)))
    assert count(shared(graph), "MatMul") == 1
    assert jaxgraph.check(graph).status == "PASSED"

    graph, inputs = b.build(x @ w, x @ w), {x.id: noise(128, 1024), w.id: noise(1024, 64)}
    assert count(shared(graph), "MatMul") == 1
    outputs = jaxgraph.compile(graph)(inputs)
    assert list(outputs) == [t.id for t in graph.outputs]
    np.testing.assert_array_equal(*outputs.values())


def test_dropouts_in_two_memory_orders_differ():
    b = Builder()
    x, seed, p = b.input("x", [16, 16]), b.input("seed", [1], "s64"), b.input("p", [1])
    for _ in range(2):
        norm(b, b.op("Dropout", x, seed, seed, p)) @ b.input("", [16, 4])
    graph = b.build()
    assert count(shared(graph), "Dropout") == 1

    first, *rest = graph.ops
    turned = replace(first.outputs[0], strides=dense_strides((16, 16), (1, 0)))
    graph = connect([replace(first, outputs=(turned, *first.outputs[1:])), *rest])
    assert shared(graph) is graph


def test_cuts_placements_and_implementations_are_respected():
    graph = projections(norm)
    assert count(shared(graph), "LayerNorm") == 1
    projected = implementation(Pat("MatMul", Pat("LayerNorm", "x"), "w"))(lambda x, w: x @ w)
    for fields in (
        {"cuts": [graph.ops[1].outputs[0].id]},
        {"place": {1: "cpu:1"}},
        {"rules": [projected]},
    ):
        assert shared(graph, **fields) is graph


def test_a_users_own_op_runs_as_often_as_it_is_written():
    jaxgraph.op("Halved")(lambda x: x / 2)
    try:
        graph = projections(lambda b, x, y: norm(b, b.op("Halved", x)))
        assert shared(graph) is graph
    finally:
        del OPS["Halved"], REFERENCES["Halved"]


def test_a_shared_edge_is_not_ablated():
    found = jaxgraph.explain(projections(lambda b, x, y: abs(norm(b, x))), ablate=True, max_ms=1)
    assert found.fusion.fused_edges() and found.ablations == ()
