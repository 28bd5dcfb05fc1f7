"""`check` must catch each of these faults in each kind of graph."""

from dataclasses import replace
from functools import cache, partial
from itertools import pairwise

import numpy as np
import pytest

from jaxgraph.compiler import compile
from jaxgraph.driver.check import check, expect
from jaxgraph.frontend import Builder, load

TYPES = ["f32", "bf16", "int8"]
SEEDS = range(3)


class Layers:
    """Builds one graph in f32 or bf16, or with int8 around every product."""

    def __init__(self, name):
        self.int8, self.b = name == "int8", Builder("bf16" if name == "bf16" else "f32")

    def source(self, name, shape, stored, scale):
        if not self.int8:
            return self.b.input(name, shape)
        zps = [128 if stored == "u8" else 0]
        return self.b.op("Dequantize", self.b.input(name, shape, stored), scales=[scale], zps=zps)

    def quantized(self, x, scale):
        return self.b.op("Quantize", x, scales=[scale], dtype="s8") if self.int8 else x

    def requantized(self, x, scale):
        return self.b.op("Dequantize", self.quantized(x, scale), scales=[scale]) if self.int8 else x


def convolutions(name):
    """Two convolutions with a batch norm between them."""
    layers = Layers(name)
    b, pads = layers.b, {"pads_begin": [1, 1], "pads_end": [1, 1]}
    x = layers.source("x", [2, 9, 11, 16], "u8", 0.02)
    x = b.op("Convolution", x, layers.source("w1", [3, 3, 16, 24], "s8", 0.003), **pads)
    vectors = [b.input(part, [24], "f32") for part in ("gamma", "beta", "mean", "variance")]
    x = b.op("ReLU", b.op("BatchNormInference", x, *vectors, epsilon=1e-5))
    w2 = layers.source("w2", [3, 3, 24, 19], "s8", 0.002)
    x = b.op("Convolution", layers.requantized(x, 0.03), w2, b.input("bias", [19]), **pads)
    layers.quantized(x, 0.05)
    return b.build()


def encoder(name):
    """A layer norm, then attention to given keys and values, then a projection."""
    layers = Layers(name)
    b = layers.b
    affine = [b.input(part, [32], "f32") for part in ("gamma", "beta")]
    q = b.op("LayerNorm", b.input("x", [2, 40, 32]), *affine, keep_stats=False)
    k, v = (layers.source(part, [2, 48, 32], "s8", 0.02) for part in "kv")
    scores = b.op("MatMul", layers.requantized(q, 0.03), k, transpose_b=True)
    weights = b.op("SoftMax", scores * b.input("scale", [1]) + b.input("mask", [40, 48]), axis=-1)
    x = layers.requantized(layers.requantized(weights, 1 / 127) @ v, 0.01)
    x = b.op("MatMul", x, layers.source("w", [32, 21], "s8", 0.004), b.input("bias", [21]))
    layers.quantized(x, 0.02)
    return b.build()


@cache
def compiled(make, name):
    graph = make(name)
    return graph, compile(graph)


@cache
def expected(make, name, seed):
    return expect(compiled(make, name)[0], seed=seed)


def assert_caught(make, name, faulty):
    for seed in SEEDS:
        right = expected(make, name, seed)
        result = check(right.graph, expected=right, program=faulty, diagnose=False)
        assert result.status == "FAILED", f"seed {seed}: {result.message}"


def named(graph, name):
    return next(t.id for t in graph.inputs if t.name == name)


def with_attrs(graph, *changes):
    """A program for `graph` with (op, attributes) changes."""
    attrs = {op.id: {**op.attrs, **new} for op, new in changes}
    ops = tuple(replace(op, attrs=attrs.get(op.id, op.attrs)) for op in graph.ops)
    return compile(replace(graph, ops=ops), kernels="xla")


def ops_of(graph, *kinds):
    return [op for op in graph.ops if op.kind in kinds]


every_type = pytest.mark.parametrize("name", TYPES)
both_graphs = pytest.mark.parametrize("make", [convolutions, encoder])


@every_type
@both_graphs
def test_the_graph_passes_without_a_fault(make, name):
    graph, program = compiled(make, name)
    for seed in SEEDS:
        result = check(graph, expected=expected(make, name, seed), program=program)
        assert result.status == "PASSED", result.message


@every_type
@both_graphs
def test_a_dropped_bias(make, name):
    graph, program = compiled(make, name)
    bias = named(graph, "bias")
    assert_caught(make, name, lambda x: program({**x, bias: np.zeros_like(x[bias])}))


@every_type
@pytest.mark.parametrize("which", [0, 1])
def test_a_pad_off_by_one(name, which):
    graph, _ = compiled(convolutions, name)
    change = (ops_of(graph, "Convolution")[which], {"pads_begin": (1, 0), "pads_end": (1, 2)})
    assert_caught(convolutions, name, with_attrs(graph, change))


@every_type
@both_graphs
@pytest.mark.parametrize("epsilon", [1e-6, 1e-3])
def test_a_wrong_epsilon(make, name, epsilon):
    graph, _ = compiled(make, name)
    (norm,) = ops_of(graph, "BatchNormInference", "LayerNorm")
    assert_caught(make, name, with_attrs(graph, (norm, {"epsilon": epsilon})))


@both_graphs
def test_swapped_quantization_scales(make):
    graph, _ = compiled(make, "int8")
    first, *_, last = ops_of(graph, "Quantize")
    swap = [(first, {"scales": last.attrs["scales"]}), (last, {"scales": first.attrs["scales"]})]
    assert_caught(make, "int8", with_attrs(graph, *swap))


@every_type
@both_graphs
def test_swapped_channel_scales(make, name):
    graph, program = compiled(make, name)
    gamma = named(graph, "gamma")

    def faulty(inputs):
        order, ends = (
            np.arange(len(inputs[gamma])),
            [inputs[gamma].argmin(), inputs[gamma].argmax()],
        )
        order[ends] = ends[::-1]
        return program({**inputs, gamma: inputs[gamma][order]})

    assert_caught(make, name, faulty)


@every_type
@both_graphs
@pytest.mark.parametrize("fault", ["shifted", "not a number"])
def test_one_corrupted_tail_element(make, name, fault):
    graph, program = compiled(make, name)
    (output,) = graph.outputs

    def faulty(inputs):
        y = np.asarray(program(inputs)[output.id]).astype(np.float32)
        shift = y.std() * (0.001 if name == "f32" else 0.5)
        if fault == "not a number":
            shift = 100 if name == "int8" else np.nan
        y.flat[-1] -= np.copysign(shift, y.flat[-1])
        return {output.id: y.astype(output.dtype.numpy)}

    assert_caught(make, name, faulty)
    result = check(graph, expected=expected(make, name, 0), program=faulty)
    assert (result.errors, result.outputs[0].worst.index) == (1, tuple(n - 1 for n in output.shape))


@pytest.mark.parametrize("dtype", ["bf16", "s8"])
def test_truncation_in_place_of_rounding(dtype):
    b = Builder()
    x = b.input("x", [40, 40])
    y = x.astype(dtype) if dtype == "bf16" else b.op("Quantize", x, scales=[1.0], dtype=dtype)

    def truncate(inputs):
        cut = (inputs[x.id].view(np.int32) & -65536).view(np.float32)
        return {y.id: (cut if dtype == "bf16" else inputs[x.id]).astype(y.dtype.numpy)}

    assert check(b.build(), program=truncate).status == "FAILED"


def test_f32_products_taken_in_f16():
    b = Builder()
    y = b.input("a", [16, 4096]) @ b.input("w", [4096, 16])

    def narrowed(inputs):
        a, w = (x.astype(np.float16).astype(np.float32) for x in inputs.values())
        return {y.id: a @ w}

    assert check(b.build(), program=narrowed).status == "FAILED"


def mlp(dtype, rows, *widths):
    b = Builder(dtype)
    x = b.input("x", [rows, widths[0]])
    for n, shape in enumerate(pairwise(widths)):
        x = b.op("GELU", x) if n else x
        x = b.op("MatMul", x, b.constant("w", shape), b.constant("bias", shape[1:]))
    return b.build()


def attention(dtype, heads, queries, keys):
    b = Builder(dtype)
    q, k, v = (b.input("", [heads, n, 64]) for n in (queries, keys, keys))
    scores = b.op("MatMul", q, k, transpose_b=True) / b.input("scale", [1])
    b.op("SoftMax", scores + b.input("mask", [queries, keys]), axis=-1) @ v
    return b.build()


NARROW_GRAPHS = {
    "MLP": lambda dtype: mlp(dtype, 64, 128, 256, 128),
    "MLP of one row": lambda dtype: mlp(dtype, 1, 64, 128, 100),
    "MLP of eight layers": lambda dtype: mlp(dtype, 32, *[96] * 9),
    "attention": lambda dtype: attention(dtype, 4, 100, 128),
    "attention of one query": lambda dtype: attention(dtype, 32, 1, 256),
}


def verdicts_when_scaled(graph, *factors):
    right, (output,) = expect(graph), graph.outputs
    y = np.asarray(compile(graph)(right.inputs)[output.id]).astype(np.float32)
    programs = [lambda _, by=by: {output.id: (y * by).astype(output.dtype.numpy)} for by in factors]
    return [check(graph, expected=right, program=program) for program in programs]


@pytest.mark.parametrize("dtype", ["bf16", "f16"])
@pytest.mark.parametrize("name", NARROW_GRAPHS)
def test_a_gain_that_is_off_by_one_percent(name, dtype):
    results = verdicts_when_scaled(NARROW_GRAPHS[name](dtype), 1, 1.01, 0.99)
    assert [result.status for result in results] == ["PASSED", "FAILED", "FAILED"]


def test_a_gain_that_is_off_in_the_shipped_gated_mlp():
    graph = load("layers/gated_mlp")
    results = verdicts_when_scaled(graph, 1, 1.01)
    assert [result.status for result in results] == ["PASSED", "FAILED"]
    assert "too large, where rounding explains" in results[1].message


def test_noise_of_a_few_times_the_honest_error():
    noise = np.random.default_rng(0).normal(1, 0.012, (64, 128))
    (result,) = verdicts_when_scaled(NARROW_GRAPHS["MLP"]("bf16"), noise)
    assert result.status == "FAILED"
    assert "the typical error is" in result.message


@pytest.mark.parametrize("wrong", [np.floor, np.trunc, np.ceil])
@pytest.mark.parametrize(("layers", "at"), [(2, 0), (3, 0), (3, 1), (4, 2), (3, 2)])
@pytest.mark.parametrize("last", ["Quantize", "Dequantize"])
def test_wrong_rounding_inside_an_int8_chain(last, layers, at, wrong):
    b = Builder()
    q = b.input("x", [128, 64], "s8")
    for _ in range(layers):
        w = b.op("Dequantize", b.input("w", [64, 64], "s8"), scales=[0.0037])
        q = b.op("Quantize", b.op("Dequantize", q, scales=[0.1]) @ w, scales=[0.1], dtype="s8")
    y = b.op("Dequantize", q, scales=[0.1]) if last == "Dequantize" else q
    graph = b.build()

    def chain(inputs, rounding):
        q, *weights = (inputs[t.id].astype(np.float32) for t in graph.inputs)
        for n, w in enumerate(weights):
            q = (rounding if n == at else np.rint)(q @ w * np.float32(0.0037)).clip(-128, 127)
        return {y.id: (q * np.float32(0.1) if last == "Dequantize" else q).astype(y.dtype.numpy)}

    assert check(graph, program=partial(chain, rounding=np.rint)).status == "PASSED"
    assert check(graph, program=partial(chain, rounding=wrong)).status == "FAILED"
