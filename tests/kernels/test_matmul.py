import math

import numpy as np
import pytest
from kernel_harness import (
    assert_kernel,
    compiled,
    implementations,
    in_type,
    needs_kernels,
    ragged,
    seeded,
)

from jaxgraph.driver.check import check
from jaxgraph.frontend import Builder

FLOATS = ["f32", "f32", "bf16", "f16"]


def sizes(rng, most_rows=150):
    rows, columns = ragged(rng, 1, most_rows), ragged(rng, 5, 300)
    return rows, max(ragged(rng, 1, 700), math.ceil(4096 / rows / columns)), columns


def operand(b, rng, shape, constant=False, dtype=None):
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.3 else None
    return (b.constant if constant else b.input)("x", shape, dtype, order=order)


def epilogue(b, rng, y):
    for _ in range(rng.randrange(3)):
        shape = [size if rng.random() < 0.7 else 1 for size in y.shape]
        y = rng.choice(
            [
                lambda y: b.op(rng.choice(["ReLU", "GELU", "Tanh", "HardSwish"]), y),
                lambda y: y * b.op("Sigmoid", y),
                lambda y, shape=shape: y + operand(b, rng, shape, dtype=y.dtype),
                lambda y: y.transpose(*rng.sample(range(len(y.shape)), len(y.shape))),
                lambda y: b.reorder(y, rng.sample(range(len(y.shape)), len(y.shape))),
            ]
        )(y)
    return y


def assert_direct(graph, family):
    dtype = next(op for op in graph.ops if op.kind == "MatMul").inputs[0].dtype
    assert_kernel(graph, in_type(family, dtype), winograd=False)


@seeded(24)
def test_any_shape_layout_and_epilogue(rng):
    b, (m, k, n) = Builder(rng.choice(FLOATS)), sizes(rng)
    batch = [rng.randint(1, 3) for _ in range(rng.randrange(3))]
    flips = {name: rng.random() < 0.4 for name in ("transpose_a", "transpose_b")}
    batches = [[rng.choice([size, size, 1]) for size in batch] for _ in range(2)]
    x = operand(b, rng, batches[0] + ([k, m] if flips["transpose_a"] else [m, k]))
    w = operand(
        b, rng, batches[1] + ([n, k] if flips["transpose_b"] else [k, n]), rng.random() < 0.5
    )
    bias = [b.constant("bias", [n])] * rng.randrange(2)
    assert_direct(b.build(epilogue(b, rng, b.op("MatMul", x, w, *bias, **flips))), "matmul")


@seeded(10)
def test_few_columns_or_few_sums(rng):
    b, flipped = Builder(rng.choice(FLOATS)), rng.random() < 0.4
    m, k, n = ragged(rng, 16, 300), ragged(rng, 130, 700), rng.randint(1, 4)
    if rng.random() < 0.5:
        m, k, n = rng.randint(1, 20), rng.randint(8192, 20_000), rng.randint(1, 20)
    x, w = b.input("x", [k, m] if flipped else [m, k]), operand(b, rng, [k, n], rng.random() < 0.5)
    assert_direct(b.build(epilogue(b, rng, b.op("MatMul", x, w, transpose_a=flipped))), "matmul")


@seeded(6)
def test_few_rows_on_changing_weights(rng):
    b, (m, k, n), flipped = Builder(rng.choice(FLOATS)), sizes(rng, 6), rng.random() < 0.6
    y = b.op(
        "MatMul",
        b.input("x", [m, k]),
        b.input("w", [n, k] if flipped else [k, n]),
        transpose_b=flipped,
    )
    assert_direct(b.build(epilogue(b, rng, y)), "matmul")


@seeded(4)
def test_depth_past_the_cache(rng):
    b, (m, _, n) = Builder(rng.choice(FLOATS)), sizes(rng, 40)
    k = rng.randint(5000, 9000)
    y = operand(b, rng, [m, k]) @ operand(b, rng, [k, n], rng.random() < 0.7)
    assert_direct(b.build(epilogue(b, rng, y)), "matmul")


@seeded(3, "zen3")
def test_bf16_weights_are_widened_a_block_at_a_time(rng):
    b, (m, n) = Builder("bf16"), (rng.randint(32, 50), ragged(rng, 150, 200))
    if rng.random() < 0.5:
        k = rng.randint(2000, 5000)
        assert_direct(b.build(b.input("x", [m, k]) @ b.constant("w", [k, n])), "matmul")
        return
    channels = rng.randint(250, 400)
    x, w = b.input("x", [1, 8, 9, channels]), b.constant("w", [3, 3, channels, n])
    assert_kernel(b.build(b.op("Convolution", x, w)), "conv", winograd=False)


@seeded(10)
def test_int8_with_zero_points(rng):
    b, (m, k, n) = Builder(), sizes(rng)
    is_constant = rng.random() < 0.6 or m <= 4  # so few rows do not repay packing on each call

    def dequantized(shape, constant, axis):
        dtype, count = rng.choice(["u8", "s8"]), rng.choice([1, shape[axis]])
        middle = 128 if dtype == "u8" else 0
        zeros = [middle + rng.randint(-9, 9) for _ in range(count)] if rng.random() < 0.7 else []
        return b.op(
            "Dequantize",
            operand(b, rng, shape, constant, dtype),
            qtype="per_channel" if count > 1 else "per_tensor",
            axis=axis,
            scales=[rng.uniform(0.002, 0.004) for _ in range(count)],
            zps=zeros,
        )

    y = epilogue(b, rng, dequantized([m, k], False, 0) @ dequantized([k, n], is_constant, 1))
    if rng.random() < 0.5:
        y = b.op("Quantize", y, dtype="s8", scales=[0.03], zps=[3])
    assert_kernel(b.build(y), "matmul_int8")


@seeded(6)
def test_int8_with_zero_points_that_come_at_run_time(rng):
    b, (m, k, n) = Builder(), (ragged(rng, 8, 40), ragged(rng, 600, 900), ragged(rng, 20, 70))
    zeros = [b.input("zero", [1], "s32") for _ in range(2)]
    x, w = (
        b.op(
            "DynamicDequantize",
            b.input("q", shape, rng.choice(["u8", "s8"])),
            b.input("s", [1]),
            zero,
        )
        for shape, zero in zip([[m, k], [k, n]], zeros, strict=True)
    )
    graph = b.build(x @ w)
    given = {zero.id: np.int32([rng.choice([5, -300, 70_000, -4_000_000])]) for zero in zeros}
    assert implementations(graph, winograd=False)[-1].endswith("_int8")
    assert check(graph, inputs=given).passed


@seeded(4)
def test_int8_through_a_cast_to_bf16(rng):
    b, (m, k, n) = Builder(), sizes(rng)
    x, w = (
        b.op("Dequantize", codes, scales=[0.003]).astype("bf16")
        for codes in (b.input("x", [m, k], "u8"), b.constant("w", [k, n], "s8"))
    )
    assert_kernel(b.build(x @ w), "matmul_int8")


@needs_kernels
def test_a_scalar_divisor_of_any_size():
    b = Builder()
    graph = b.build(y := b.input("x", [16, 16]) @ b.input("w", [16, 32]) / b.input("d", [1]))
    x, w = np.full((16, 16), 2.0**60, "f4"), np.full((16, 32), 2.0**60, "f4")
    inputs = {0: x, 1: w, graph.inputs[2].id: np.float32([2.0**127])}
    assert (np.asarray(compiled(graph, inputs)(inputs)[y.id]) == 1 / 8).all()


@seeded(12)
def test_compressed_weights(rng):
    b, constant = Builder(rng.choice(FLOATS)), rng.random() < 0.7
    group, codes = rng.choice([8, 24, 32, 128, 256]), rng.choice(["u4", "s4", "u8", "s8"])
    m, k, n = rng.randint(1, 8), group * rng.randint(2, 5), ragged(rng, 130, 300)
    zeros = [b.constant("zeros", [k // group, n], codes)] * rng.randrange(2)
    w = b.op(
        "DynamicDequantize",
        operand(b, rng, [k, n], constant, codes),
        b.constant("scales", [k // group, n]),
        *zeros,
        qtype="per_group",
        group_shape=[group, 1],
    )
    family = f"matmul_int{codes[1]}_weights" if constant else in_type("matmul", w.dtype)
    assert_kernel(b.build(epilogue(b, rng, b.input("x", [m, k]) @ w)), family, winograd=False)


@seeded(8)
def test_gate_and_up_run_as_one(rng):
    b, (m, k, n), constant = Builder(rng.choice(FLOATS)), sizes(rng), rng.random() < 0.5
    x = operand(b, rng, [m, k])
    gate, up = (x @ operand(b, rng, [k, n], constant) for _ in range(2))
    assert_direct(b.build(gate * b.op("Sigmoid", gate) * up), "gated_matmul")


@needs_kernels
@pytest.mark.parametrize("dtype", ["u8", "bf16", "f16"])
def test_a_last_vector_of_one_narrow_lane(dtype):
    b = Builder()
    y = b.input("x", [8, 40]) @ b.constant("w", [40, 17])
    y = b.op("Quantize", y, scales=[0.03], zps=[128]) if dtype == "u8" else y.astype(dtype)
    assert_kernel(b.build(y), "matmul")


@needs_kernels
def test_a_result_that_others_need_ends_the_epilogue():
    b = Builder()
    y = b.op("ReLU", b.input("x", [20, 30]) @ b.constant("w", [30, 40]))
    graph = b.build(y, b.op("Tanh", y))
    assert [name.endswith("matmul") for name in implementations(graph)] == [True, False]
    assert_kernel(graph, "matmul")


@needs_kernels
def test_the_unfused_policy_gives_each_op_its_own_step():
    b = Builder()
    graph = b.build(b.op("ReLU", b.input("x", [20, 30]) @ b.constant("w", [30, 40])))
    assert len(implementations(graph)) == 1
    assert len(implementations(graph, policy="debug")) == 2
    assert implementations(graph, kernels="xla") == ["xla", "xla"]


def test_a_cpu_without_vectors_is_left_to_xla(monkeypatch):
    monkeypatch.setenv("JAXGRAPH_MAX_CPU_ISA", "none")
    b = Builder()
    assert implementations(b.build(b.input("x", [20, 30]) @ b.input("w", [30, 40]))) == ["xla"]


@seeded(8)
def test_few_rows_against_weights_that_stream_from_memory(rng):
    b, depth = Builder(rng.choice(["f32", "f32", "bf16"])), 8 * ragged(rng, 20, 700)
    x, columns = b.input("x", [rng.randint(1, 4), depth]), 300_000 // depth + rng.randrange(70)
    is_transposed = rng.random() < 0.5
    shape = [columns, depth] if is_transposed else [depth, columns]
    products = [
        b.op("MatMul", x, b.constant(name, shape), transpose_b=is_transposed) for name in "uv"
    ]
    y = products[0] * products[1] if rng.random() < 0.4 else products[0]
    assert_kernel(b.build(y), *(in_type(name, x.dtype) for name in ("matmul", "gated_matmul")))
