"""Projections of one tensor become one product."""

import numpy as np
import pytest
from kernel_harness import implementations, needs_kernels

from jaxgraph import Builder, reference
from jaxgraph.driver.check import check
from jaxgraph.driver.fill import sample_inputs
from jaxgraph.passes.context import Context
from jaxgraph.passes.siblings import join_siblings

TOKENS, WIDTH, DEPTH = 40, 72, 16


def attention(bias, transposed=False, declare="constant"):
    """Its graph, and the queries before they are split into heads."""
    b = Builder()
    x = b.input("x", [1, TOKENS, WIDTH])

    def project(heads):
        shape = [WIDTH, heads * DEPTH][:: -1 if transposed else 1]
        operands = [getattr(b, declare)("w", shape), b.constant("bias", [heads * DEPTH])]
        y = b.op("MatMul", x, *operands[: 1 + (bias == "operand")], transpose_b=transposed)
        return y + operands[1] if bias == "added" else y

    projections = [project(heads) for heads in (4, 1, 1)]
    q, k, v = (y.reshape(1, TOKENS, -1, DEPTH).transpose(0, 2, 1, 3) for y in projections)
    p = b.op("SoftMax", b.op("MatMul", q, k, transpose_b=True), axis=-1)
    return b.build(p @ v), projections[0]


def joined(graph, **fields):
    constants = [t.id for t in graph.inputs if t.role == "constant"]
    return join_siblings(graph, Context(constants, **fields))


def products(graph):
    return sum(op.kind == "MatMul" for op in graph.ops)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("bias", ["none", "operand", "added"])
def test_values_stay(bias, transposed):
    graph, _ = attention(bias, transposed)
    inputs, (y,) = sample_inputs(graph), graph.outputs
    assert products(joined(graph)) == 3
    got, wanted = (reference.run(each, inputs)[y.id] for each in (joined(graph), graph))
    np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-6)


def test_changing_weights_and_cuts_stay_apart():
    graph, _ = attention("added", declare="input")
    assert joined(graph) is graph
    graph, queries = attention("added")
    assert products(joined(graph, cuts=[queries.id])) == 4


@needs_kernels
def test_nothing_is_copied():
    graph, _ = attention("added", transposed=True)
    assert [name.split("_")[2] for name in implementations(graph)] == ["matmul", "attention"]
    result = check(graph)
    assert result.status == "PASSED", result.message
