"""Which ops a kernel takes, and what the rest of the plan may still expect of them."""

from dataclasses import replace

import layers
import numpy as np
import pytest
from kernel_harness import assert_kernel, compiled, implementations, needs_kernels

from jaxgraph import reference
from jaxgraph.compiler import Options, compile
from jaxgraph.compiler.planning.plan import make_plan
from jaxgraph.driver.fill import sample_inputs
from jaxgraph.frontend import Builder
from jaxgraph.graph.topology import connect

pytestmark = needs_kernels


def planned(graph):
    """Without data, so the tensors may be of any size."""
    constants = [t.id for t in graph.inputs if t.role == "constant"]
    return make_plan(graph, constants, Options(), declared=True)


@pytest.mark.parametrize("keep_stats", [True, False])
def test_a_result_that_another_kernel_reads_is_written(keep_stats):
    b = Builder()
    x = b.input("x", [64, 96])
    y, *statistics = b.multi_op("LayerNorm", x, use_affine=False, keep_stats=keep_stats)
    y = y.astype("bf16")
    products = (y @ b.constant("w", [96, columns], "bf16") for columns in (32, 48))
    graph = b.build(*products, *statistics)
    assert_kernel(graph, "rows")
    assert "xla" not in implementations(graph)


def test_a_product_that_feeds_its_twin_is_computed_once():
    b = Builder()
    x = b.input("x", [32, 32])
    first = x @ b.constant("w", [32, 32])
    graph = b.build(x @ first + first)
    assert [len(step.ops) for step in planned(graph).steps] == [1, 2]
    assert_kernel(graph, "matmul")


def test_a_long_chain_of_ops_that_read_one_tensor_twice():
    b = Builder()
    y = b.input("x", [256, 256])
    for _ in range(60):
        y = b.op("Maximum", y, y)
    assert_kernel(b.build(y), "eltwise")


def test_dropouts_that_differ_only_in_their_layout():
    b = Builder()
    state = [b.input("seed", [], "s64"), b.input("offset", [], "s64"), b.input("p", [])]
    products = (b.input("x", [32, 16]) @ b.input("w", [16, 32]) for _ in range(2))
    graph = b.build(*(b.op("Dropout", y, *state) for y in products))
    *ops, last = graph.ops
    turned = replace(last.outputs[0], strides=(1, 32))
    assert_kernel(connect([*ops, replace(last, outputs=(turned,))]), "matmul")


def test_a_folded_kernel_is_not_shared_between_shapes():
    b = Builder()
    x = b.input("x", [2, 128, 256])
    index = b.op("GenIndex", x, axis=2)
    program = compile(b.build(x + index), cuts=[index.id])
    for shape in [(2, 128, 256), (128, 2, 256)]:
        (result,) = program({x.id: np.zeros(shape, np.float32)}).values()
        np.testing.assert_array_equal(result, np.broadcast_to(np.arange(256), shape))


@pytest.mark.parametrize("causal", [True, False])
def test_scores_that_never_reach_memory_may_be_of_any_size(causal):
    (step,) = planned(layers.attention(1, 8, 32768, 32768, 64, causal=causal)).steps
    assert "attention" in step.impl


def test_a_tensor_past_32_bit_offsets_is_left_to_xla():
    b = Builder()
    x = b.input("x", [1 << 16, 1 << 15], order=(1, 0))
    assert [step.impl for step in planned(b.build(b.op("Tanh", x))).steps] == ["xla"]


def test_concatenated_s64():
    b = Builder()
    joined = b.op("Concat", *(b.input("x", [200, 256], "s64") for _ in range(2)), axis=0)
    assert set(implementations(b.build(joined.reshape(256, 400)))) == {"xla"}


def _f8_attention(b, dtype):
    q, k, v = (b.input(name, [2, 36, 20]) for name in "qkv")
    return b.op("SoftMax", b.op("MatMul", q, k, transpose_b=True), axis=-1, dtype=dtype) @ v


def _f8_convolution(b, dtype):
    x, w = b.input("x", [1, 9, 9, 16]), b.constant("w", [1, 1, 16, 16])
    y = b.op("Convolution", x, w, dtype=dtype)
    parameters = (b.constant("parameter", [16]) for _ in range(4))
    return b.op("BatchNormInference", y, *parameters, epsilon=1e-3, dtype="f32")


def _f8_product(b, dtype):
    return b.op("MatMul", b.input("x", [20, 30]), b.constant("w", [30, 40]), dtype=dtype)


@pytest.mark.parametrize("dtype", ["f8_e4m3", "f8_e5m2"])
@pytest.mark.parametrize("build", [_f8_attention, _f8_convolution, _f8_product])
def test_results_of_8_bits_are_rounded(build, dtype):
    b = Builder()
    build(b, dtype)
    graph = b.build()
    inputs = sample_inputs(graph)
    program = compiled(graph, inputs)
    (result,) = program({t.id: inputs[t.id] for t in program.inputs}).values()
    (expected,) = reference.run(graph, inputs).values()
    assert "xla" not in implementations(graph)
    close = np.isclose(np.asarray(result, "f4"), np.asarray(expected, "f4"), rtol=1e-3, atol=1e-5)
    assert close.mean() > 0.95  # a sum beside a tie may round either way


@pytest.mark.parametrize("zero", [-40_000, 300_000])
def test_a_far_zero_point_does_not_overflow_an_int8_sum(zero):
    b = Builder()
    x, w = b.input("x", [16, 512], "u8"), b.input("w", [512, 32], "s8")
    y = b.op("Dequantize", x, scales=[1.0], zps=[zero]) @ b.op("Dequantize", w, scales=[1.0])
    inputs = {x.id: np.zeros(x.shape, np.uint8), w.id: np.full(w.shape, 127, np.int8)}
    np.testing.assert_allclose(compile(b.build())(inputs)[y.id], -zero * 127.0 * 512, rtol=1e-5)


def test_a_divisor_whose_reciprocal_is_subnormal():
    b = Builder()
    x, w = b.input("x", [16, 16]), b.input("w", [16, 16])
    y = b.op("Quantize", x @ w, scales=[1e38])
    inputs = {x.id: np.eye(16, dtype="f4"), w.id: np.full((16, 16), 3e38, "f4")}
    np.testing.assert_array_equal(compile(b.build())(inputs)[y.id], 3)


def test_a_long_sum_does_not_drift():
    b = Builder()
    x = b.input("x", [2, 1 << 22])
    y = b.op("ReduceSum", b.op("Abs", x), axes=[1])
    result = compile(b.build())({x.id: np.full(x.shape, 0.1, "f4")})[y.id]
    np.testing.assert_allclose(result, 0.1 * x.shape[1], rtol=1e-5)


def test_a_phase_of_one_element():
    b = Builder()
    x, w = b.input("x", [1, 1, 4096]), b.constant("w", [1, 1, 4096])
    y = b.op("ConvTranspose", x, w, b.constant("bias", [1]), strides=[2], output_padding=[1])
    assert_kernel(b.build(y), "1x1")
