import inspect
import json

import numpy as np
import pytest

import jaxgraph
from jaxgraph import compiler, reference
from jaxgraph.frontend import Builder, load
from jaxgraph.graph import GraphError
from jaxgraph.ops import OPS


def test_attention_in_a_few_lines(tmp_path):
    b = Builder()
    q, k, v = (b.input(name, [2, 8, 4]) for name in "qkv")
    scale = b.constant("scale", [1])
    y = b.op("SoftMax", q @ k.transpose(0, 2, 1) * scale, axis=-1) @ v
    b.save(tmp_path / "attention.json")

    graph = load(tmp_path / "attention.json")
    assert graph == b.build()
    assert [t.role for t in graph.inputs] == ["variable"] * 3 + ["constant"]
    data = np.random.default_rng(0).random((3, 2, 8, 4), np.float32)
    inputs = {q.id: data[0], k.id: data[1], v.id: data[2], scale.id: np.float32([0.5])}
    weights = np.exp(data[0] @ data[1].mT * 0.5)
    expected = weights / weights.sum(-1, keepdims=True) @ data[2]
    np.testing.assert_allclose(compiler.compile(graph)(inputs)[y.id], expected, rtol=1e-5)


def test_operators_name_their_ops():
    b = Builder()
    x = b.input("x", [2, 2])
    b.build((abs((x + x - x) / x) ** 2).reshape(4).astype("f16") >= b.input("y", [], "f16"))
    kinds = "Add Subtract Divide Abs Pow StaticReshape TypeCast GreaterEqual"
    assert [op.kind for op in b.build().ops] == kinds.split()


def test_memory_orders_and_extra_outputs(tmp_path):
    b = Builder("bf16", fpmath="bf16")
    hidden = b.op("ReLU", b.input("x", [2, 3, 4], order=[0, 2, 1]))
    b.reorder(hidden, [2, 1, 0])
    b.save(tmp_path / "graph.json", hidden)
    graph = load(tmp_path / "graph.json")
    assert [t.strides for t in (*graph.inputs, *graph.outputs)] == [
        (12, 1, 3),
        (12, 4, 1),
        (1, 2, 6),
    ]
    assert graph.fpmath.mode == "bf16"
    assert json.loads((tmp_path / "graph.json").read_text())["graph"][-1]["kind"] == "End"


def test_an_error_names_its_line_and_leaves_the_builder_usable():
    b = Builder()
    x, w = b.input("x", [8, 64]), b.constant("w", [128, 64])
    with pytest.raises(GraphError) as caught:
        x @ w
    line = inspect.currentframe().f_lineno - 1
    with pytest.raises(GraphError, match=__file__):
        x * np.ones(63)
    assert str(caught.value).startswith(f"{__file__}:{line}: op 0 (MatMul): inner dimensions")
    assert b.op("MatMul", x, w, transpose_b=True).id == 2


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda b, x: x * "2", "not str"),
        (lambda b, x: np.ones(3) + x, "do not broadcast"),
        (lambda b, x: x[4], "index 4 is out of range for axis 0"),
        (lambda b, x: x[[0, -5]], "index -5 is out of range"),
        (lambda b, x: x[0, 0], "too many"),
        (lambda b, x: x[::0], "must not be 0"),
        (lambda b, x: x[x], "made of integers"),
        (lambda b, x: x[x > 0], "depend on the data"),
        (lambda b, x: 0 < x < 1, "is not known"),
        (lambda b, x: x & x, "input a is f32"),
        (lambda b, x: b.constant("c"), "a shape or a value"),
        (lambda b, x: b.constant("c", [3], value=np.ones(4)), "has shape"),
        (lambda b, x: b.constant("c", np.array([300]), "u8"), "cannot hold"),
        (lambda b, x: x + Builder().input("y", [4]), "another builder"),
        (lambda b, x: b.op("Relu", x), "did you mean ReLU"),
        (lambda b, x: b.op("ReLU"), "got 0 inputs"),
        (lambda b, x: b.input("y", [4], "float32"), "unknown data type"),
        (lambda b, x: b.input("y", 4), "sequence of integers"),
        (lambda b, x: b.input("y", [2, 2], order=[0, 0]), "each of the 2 axes once"),
        (lambda b, x: b.build(), "no ops"),
        (lambda b, x: b.build(x, x + x), "is an input"),
        (lambda b, x: Builder(fpmath="fast"), "fpmath must be one of"),
    ],
)
def test_mistakes(mistake, message):
    b = Builder()
    with pytest.raises(GraphError, match=message):
        mistake(b, b.input("x", [4]))


X = np.random.default_rng(0).standard_normal((4, 5, 6), np.float32)
IDS = np.array([[3, -1, 0], [-4, 2, 2]], np.int32)
AS_IN_NUMPY = [
    *(lambda x, i: x[1], lambda x, i: x[-1, ::-2, None, 1:-1], lambda x, i: x[..., None, 3]),
    *(lambda x, i: x[3:1], lambda x, i: x[-9:9:3, :, 4::-1], lambda x, i: x[i]),
    *(lambda x, i: x[:, i, 1:], lambda x, i: x[i, :, i[0]], lambda x, i: x[1, :, i]),
    *(lambda x, i: x[:, 1, i], lambda x, i: x[:, i, ..., 0], lambda x, i: x[None, i[0, 0], [1, 2]]),
    *(lambda x, i: 1 - -x * 0.5, lambda x, i: 2 / x + np.arange(6), lambda x, i: X[0] * x**2),
    *(lambda x, i: 2**x, lambda x, i: X[0].T @ x, lambda x, i: x.T, lambda x, i: x @ x.mT),
    *(lambda x, i: (x < 0.5) & ~(x <= 0) | (x == X), lambda x, i: (x > 0) * x, lambda x, i: i != 2),
    *(lambda x, i: i * 0.5, lambda x, i: i / 2, lambda x, i: abs(-i + 1) ^ 5, lambda x, i: i < 0.5),
    *(lambda x, i: i // -3, lambda x, i: i % 3, lambda x, i: x // 0.5, lambda x, i: x % 0.5),
    *(lambda x, i: x.sum(), lambda x, i: x.mean((0, -1), keepdims=True), lambda x, i: x.max(1)),
    *(lambda x, i: i.min(0), lambda x, i: i.mean(), lambda x, i: (x > 0).sum(-1)),
    *(lambda x, i: sum(x), lambda x, i: x.reshape((2, -1)).transpose((1, 0))),
]


@pytest.mark.parametrize("expression", AS_IN_NUMPY)
def test_it_reads_like_numpy(expression):
    b = Builder()
    y = expression(b.constant("x", X), b.constant("i", IDS))
    graph, wanted = b.build(y), expression(X, IDS)
    (got,) = reference.run(graph, graph.values).values()
    assert (got.shape, got.dtype.kind) == (wanted.shape, wanted.dtype.kind)
    np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-6)


def test_numbers_and_arrays_take_the_type_of_their_partner():
    b = Builder()
    x, ids = b.input("x", [2], "bf16"), b.input("ids", [2], "u8")
    results = [0.5 * x, np.ones(2) + x, ids + 1, ids * 0.5, b.op("Select", x > 0, -np.inf, x)]
    assert [y.dtype for y in results] == ["bf16", "bf16", "u8", "f32", "bf16"]
    assert [b.constant("c", each).dtype for each in (1, [0.5], np.ones(2, int), True)] == [
        *("s32", "f32", "s32", "boolean")
    ]


def test_an_index_follows_the_batch_size():
    b = Builder()
    x = b.input("x", X.shape)
    (y,) = compiler.compile(b.build(x[:, -1, 2:]))({x: X[:3]}).values()
    np.testing.assert_array_equal(y, X[:3, -1, 2:])


@pytest.mark.parametrize("dtype", ["s32", "s64"])
def test_a_custom_op_takes_and_gives_integers(dtype, monkeypatch):
    for table in (OPS, reference.REFERENCES):
        for kind in ("Lookup", "Doubled"):
            monkeypatch.setitem(table, kind, None)
            del table[kind]
    jaxgraph.op("Lookup")(lambda ids, table: table[ids])
    jaxgraph.op("Doubled")(lambda ids: 2 * ids)
    b = Builder("bf16")
    ids = b.input("ids", [9], dtype)
    results = b.op("Lookup", ids, b.input("table", [20, 8])), b.op("Doubled", ids)
    assert [y.tensor.type for y in results] == ["bf16[9, 8]", "s32[9]"]
    assert jaxgraph.check(b.build()).status == "PASSED"
