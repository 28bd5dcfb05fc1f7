"""Slices move up through products, and the values stay."""

import random

import numpy as np
import pytest

from jaxgraph import Builder, reference
from jaxgraph.driver.fill import sample_inputs
from jaxgraph.passes.context import Context
from jaxgraph.passes.narrowing import narrow_to_slices

BATCH, TOKENS, HEADS, WIDTH = 4, 8, 2, 12


def layer(b, rng):
    """Its result, and a tensor from its middle."""
    x = b.input("x", [BATCH, TOKENS, WIDTH])

    def dense(x):
        weights, bias = b.constant("w", [WIDTH, WIDTH]), b.constant("bias", [WIDTH])
        return b.op("MatMul", x, weights, bias, transpose_b=rng.random() < 0.5)

    q, k, v = (dense(x).reshape(BATCH, TOKENS, HEADS, -1).transpose(0, 2, 1, 3) for _ in "qkv")
    q = b.op("Rotary", q, *(b.input(name, [TOKENS, WIDTH // HEADS]) for name in ("cos", "sin")))
    mask = b.input("mask", rng.choice([[TOKENS, TOKENS], [BATCH, 1, 1, TOKENS]]))
    p = b.op("SoftMax", b.op("MatMul", q, k, transpose_b=True) + mask, axis=-1)
    middle = x + dense((p @ v).transpose(0, 2, 1, 3).reshape(BATCH, TOKENS, WIDTH))
    normal = b.op("RMSNorm", middle, b.constant("gamma", [WIDTH]))
    return middle + dense(b.op("GELU", dense(normal))), middle


def product_sizes(graph):
    return [op.outputs[0].size for op in graph.ops if op.kind == "MatMul"]


@pytest.mark.parametrize("seed", range(12))
def test_values_stay(seed):
    b, rng, axis = Builder(), random.Random(seed), seed % 3
    y, middle = layer(b, rng)
    start = rng.choice([0, 1, -3])
    part = b.op("Slice", y, axes=[axis], starts=[start], ends=[start + rng.randint(1, 2)])
    graph = b.build(part, *rng.choice([[], [], [middle]]))
    narrowed, inputs = narrow_to_slices(graph, Context()), sample_inputs(graph)
    assert sum(product_sizes(narrowed)) < sum(product_sizes(graph))
    got, wanted = (reference.run(each, inputs) for each in (narrowed, graph))
    for tensor in graph.outputs:
        np.testing.assert_allclose(got[tensor.id], wanted[tensor.id], rtol=1e-5, atol=1e-6)


def test_only_keys_and_values_are_computed_for_every_token():
    b = Builder()
    y, middle = layer(b, random.Random(0))
    graph, whole = b.build(y[:, :1]), BATCH * TOKENS * WIDTH
    assert sum(size >= whole for size in product_sizes(narrow_to_slices(graph, Context()))) == 2
    assert product_sizes(narrow_to_slices(graph, Context(cuts=[middle.id]))).count(whole) == 5


def test_parts_that_are_all_needed_share_one_product():
    b = Builder()
    y = b.input("x", [8, 8]) @ b.constant("w", [8, 8])
    graph = b.build(y[:, :4] * y[:, 4:])
    assert narrow_to_slices(graph, Context()) is graph
