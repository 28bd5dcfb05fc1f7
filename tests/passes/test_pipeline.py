"""The order of passes, their failures, and what becomes of the user's ops."""

import json
import sys
from dataclasses import replace

import pytest

import jaxgraph
from jaxgraph import Builder, GraphError, Pat, rewrite
from jaxgraph.compiler import Options, events
from jaxgraph.compiler.planning.extensions import optimized
from jaxgraph.driver.explain.info import describe
from jaxgraph.graph import Origin, serialize
from jaxgraph.passes.context import Context
from jaxgraph.passes.pipeline import optimize, run_passes


@rewrite(Pat("Divide", Pat("Exp", "x"), Pat("ReduceSum", Pat("Exp", "x"))))
def as_softmax(b, x):
    return b.op("SoftMax", x, axis=-1)


@rewrite(Pat("Multiply", "x", "unread"))
def first_factor(b, x, unread):
    return abs(x)


def spelt_out_twice():
    """Ops 0 to 3 and 4 to 7 are the same log-softmax."""
    b = Builder()
    x, halves = b.input("x", [8, 16]), []
    for _ in range(2):
        powers = b.op("Exp", x)
        halves.append(b.op("Log", powers / b.op("ReduceSum", powers, axes=[1], keep_dims=True)))
    return b.build(halves[0] @ b.input("u", [16, 4]), halves[1] @ b.input("v", [16, 4]))


def test_a_graph_that_nothing_changes_is_the_same_object():
    graph = jaxgraph.load("layers/ffn")
    assert optimize(graph, Context(rules=[as_softmax])) is graph


def test_origins_last_through_the_users_rewrite_and_each_built_in_pass():
    graph = spelt_out_twice()
    after = optimize(graph, Context(rules=[as_softmax]))
    assert [op.kind for op in after.ops] == ["LogSoftmax", "MatMul", "MatMul"]
    origins = {origin.id: origin for origin in after.ops[0].origins}
    assert sorted(origins) == list(range(8))
    assert origins[3] == Origin(3, "Log", graph.ops[3].name, ("direct_logarithms",))
    assert origins[4].passes == ("as_softmax", "direct_logarithms", "share_repeats")
    assert after.as_written is graph and not after.ops[1].origins


def test_origins_are_not_saved():
    after = optimize(spelt_out_twice(), Context(rules=[as_softmax]))
    bare = replace(after, ops=tuple(replace(op, origins=()) for op in after.ops), original=None)
    assert serialize.to_json(after) == serialize.to_json(bare)


@pytest.mark.parametrize("options", [{}, {"policy": "debug"}, {"kernels": "xla"}])
def test_every_program_gets_the_passes_and_is_checked_against_the_graph_before_them(options):
    graph = spelt_out_twice()
    program = jaxgraph.compile(graph, extensions=[as_softmax], **options)
    assert len(program.executable().graph.ops) == 3
    assert jaxgraph.check(graph, extensions=[as_softmax], **options).status == "PASSED"


def test_new_ops_are_placed_with_the_op_that_they_replace():
    twice = rewrite(Pat("ReLU", "x"))(lambda b, x: abs(abs(x)))
    b = Builder()
    b.op("ReLU", b.op("Tanh", b.input("x", [4])))
    graph, options = optimized(b.build(), (), Options(place={1: "cpu:1"}, extensions=[twice]))
    assert [options.place.get(op.id) for op in graph.ops] == [None, "cpu:1", "cpu:1"]


def test_the_id_of_a_dropped_op_is_not_used_again():
    b = Builder()
    x = b.input("x", [4])
    graph = b.build(x * b.op("Tanh", x))
    graph = replace(graph, ops=(replace(graph.ops[0], id=2), graph.ops[1]))
    twice = rewrite(Pat("Abs", "x"))(lambda b, x: abs(abs(x)))
    assert [op.id for op in optimize(graph, Context(rules=[first_factor, twice])).ops] == [3, 1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda g: g.ops[99], "IndexError"),
        (lambda g: replace(g, ops=g.ops[::-1]), "no earlier op"),
        (lambda g: replace(g, ops=g.ops[:-1]), "no op that writes output"),
        (lambda g: replace(g, ops=g.ops * 2), "an id twice"),
        (lambda g: replace(g, inputs=g.inputs[1:]), "ports"),
    ],
)
def test_a_failure_names_the_pass(change, message):
    def faulty(graph, context):
        return change(graph)

    with pytest.raises(GraphError, match=f"ffn: .*pass faulty: .*{message}"):
        run_passes(jaxgraph.load("layers/ffn"), [faulty], Context())


def test_every_view_accounts_for_every_op_that_the_user_wrote():
    b = Builder()
    x, w = b.input("x", [8, 16]), b.input("w", [16, 16])
    first, second = (b.op("Log", b.op("SoftMax", x, axis=-1)) @ w for _ in range(2))
    graph = b.build((first + second) * b.op("Tanh", x))
    found = jaxgraph.explain(graph, extensions=[first_factor])
    for view in (repr(found), found.to_dot(), found.to_html()):
        assert all(op.name in view for op in graph.ops)
    assert "9 ops" in repr(found)

    record = json.loads(json.dumps(found.to_dict()))
    rewritten = {each["id"]: (each["passes"], each["op_ids"]) for each in record["rewritten"]}
    assert rewritten[3] == (["direct_logarithms", "share_repeats"], [1])
    assert rewritten[7] == ([], [])
    assert rewritten.keys() | {op["id"] for op in record["ops"]} == set(range(9))


def test_verbose_lines_name_the_users_ops():
    graph, heard = spelt_out_twice(), []
    with events.listening(heard.append):
        jaxgraph.compile(graph, extensions=[as_softmax]).executable()
    names = [op.name for op in describe(heard[0]).ops]
    assert sorted(names) == sorted(op.name for op in graph.ops)


def calls_made(function):
    count = 0

    def tally(*_):
        nonlocal count
        count += 1

    sys.setprofile(tally)
    try:
        function()
    finally:
        sys.setprofile(None)
    return count


def test_the_work_grows_in_proportion_to_the_graph():
    def work(length):
        b = Builder()
        x, w = b.input("x", [4, 4]), b.input("w", [4, 4])
        left = right = total = x
        for _ in range(length):
            left, right = (b.op("Log", b.op("Sigmoid", abs(y))) for y in (left, right))
            total = total + b.op("SoftMax", left, axis=1) * b.op("LogSoftmax", x, axis=1) @ w
        graph = b.build(total, right)
        drop_abs = rewrite(Pat("Abs", "x"))(lambda b, x: b.op("ReLU", x))
        return calls_made(lambda: optimize(graph, Context(rules=[drop_abs])))

    work(1)  # fills the caches of shape inference
    assert work(200) < 4.2 * work(50)
