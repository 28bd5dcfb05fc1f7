"""Slices, pads, concatenations, gathers and rotary embedding inside other kernels."""

import math

import numpy as np
import pytest
from kernel_harness import (
    assert_kernel,
    implementations,
    needs_kernels,
    planning_for,
    ragged,
    seeded,
)

from jaxgraph.frontend import Builder

EXTREMES = [-(2**31), -(2**30), 2**30, 2**31 - 1]


class Operands:
    """Makes tensors of a wanted shape by indexing others, and keeps indices that stray."""

    def __init__(self, rng, dtype="f32"):
        self.rng, self.b, self.indices = rng, Builder(dtype), {}

    def plain(self, shape):
        x = self.b.input("", shape)
        return self.b.op("Tanh", x) if self.rng.random() < 0.3 else x

    def index(self, shape, size):
        index = self.b.input("", shape, self.rng.choice(["s32", "s32", "s64"]))
        pool = [*range(size)] * 6 + [-1, -size, -size - 1, size, self.rng.choice(EXTREMES)]
        values = self.rng.choices(pool, k=math.prod(shape))
        self.indices[index.id] = np.reshape(values, shape).astype(index.dtype.numpy)
        return index

    def any(self, shape, axis=None, depth=2):
        """Along the last axis it has no steps, which the kernels would leave to XLA."""
        if not depth:
            return self.plain(shape)
        rng, op = self.rng, self.b.op
        axis = rng.choice([n for n, size in enumerate(shape) if size > 1]) if axis is None else axis
        size, is_last = shape[axis], axis == len(shape) - 1

        def source(length, depth=depth - 1):
            return self.any(
                [*shape[:axis], length, *shape[axis + 1 :]], depth=rng.randint(0, depth)
            )

        match rng.choice(["slice", "pad", "concat", "dynamic"] + ["gather"] * 2 * (not is_last)):
            case "slice":
                start, step = rng.randint(0, 9), 1 if is_last else rng.choice([1, 2, -1])
                x = source(start + size * abs(step))
                bounds = {"starts": [start if step > 0 else -1], "steps": [step]}
                return op(
                    "Slice", x, axes=[axis], ends=[2**40 if step > 0 else -1 - size], **bounds
                )
            case "pad":
                begin, end = (rng.randint(-2, (size - 1) // 2) for _ in range(2))
                pads = np.outer([begin, end], np.arange(len(shape)) == axis)
                operands = [source(size - begin - end), self.b.input("", [])][: rng.randint(1, 2)]
                return op("Pad", *operands, pads_begin=pads[0], pads_end=pads[1])
            case "concat":
                cuts = sorted(rng.sample(range(1, size), min(size - 1, rng.randint(1, 2))))
                return op("Concat", *map(source, map(int, np.diff([0, *cuts, size]))), axis=axis)
            case "dynamic":
                return op(
                    "DynamicSlice", source(size + 7), self.index([], 8), axes=[axis], sizes=[size]
                )
        rows, shared = rng.randint(2, 20), rng.randint(0, axis)
        index, mode = self.index([*shape[:shared], size], rows), rng.choice(["clip", "zero"])
        attrs = {"batch_dims": shared, "mode": mode, "from_end": rng.random() < 0.5}
        return op("Gather", source(rows), index, axis=axis, **attrs)

    def check(self, y, *families):
        graph = self.b.build(y)
        assert_kernel(graph, *families, given=self.indices)
        return implementations(graph)


def any_type(rng):
    return rng.choice(["f32", "f32", "bf16"])


@seeded(6)
def test_in_a_chain(rng):
    make, shape = (
        Operands(rng, any_type(rng)),
        [ragged(rng, 8, 20), ragged(rng, 16, 30), ragged(rng, 32, 90)],
    )
    make.check(make.any(shape) * make.plain(shape), "eltwise", "concat")


@seeded(6)
def test_in_a_product(rng):
    make, depth = Operands(rng), ragged(rng, 64, 130)
    left = make.any([3, rng.choice([1, 2, 17, 40]), depth], depth=1)
    right = make.any([3, depth, ragged(rng, 64, 100)], depth=1)
    steps = make.check(left @ right, "matmul")
    assert all(step.endswith(("_matmul", "_pack")) for step in steps)


@seeded(3)
def test_in_a_norm(rng):
    make, shape = Operands(rng), [4, ragged(rng, 50, 70), ragged(rng, 64, 130)]
    x = make.any(shape, depth=1) + make.plain(shape)
    steps = make.check(make.b.op("LayerNorm", x, use_affine=False, keep_stats=False), "rows")
    assert "xla" not in steps


@seeded(3)
def test_in_a_convolution(rng):
    make, shape = Operands(rng), [2, ragged(rng, 9, 20), ragged(rng, 9, 20), ragged(rng, 16, 40)]
    w = make.b.constant("w", [3, 3, shape[-1], 32])
    y = make.b.op("Convolution", make.any(shape, depth=1), w, pads_begin=[1, 1], pads_end=[1, 0])
    assert len(make.check(y, "conv", "winograd")) == 1


@seeded(3)
def test_spread_by_a_pad(rng):
    make, between = Operands(rng), rng.choice([1, 2])
    begin = rng.randint(0, between)
    pads = {
        "pads_begin": [begin, 0],
        "pads_end": [between - begin, 3],
        "pads_between": [between, 0],
    }
    y = make.b.op("Pad", make.plain([ragged(rng, 50, 70), ragged(rng, 64, 90)]), **pads)
    assert len(make.check(y * y, "eltwise")) == 1


@seeded(6)
def test_rotary_alone(rng):
    make, width = Operands(rng, any_type(rng)), rng.choice([32, 40, 64, 96])
    tables = [make.b.input("", [37, 1, width // rng.choice([1, 2])]) for _ in range(2)]
    kind, interleaved = rng.choice(["Rotary", "RotaryBackward"]), rng.random() < 0.5
    y = make.b.op(kind, make.plain([2, 37, 3, width]), *tables, interleaved=interleaved)
    assert len(make.check(y, "eltwise")) == 1


@seeded(3)
def test_rotary_in_attention(rng):
    make, shape = Operands(rng), [2, ragged(rng, 40, 90), rng.choice([24, 32, 64])]
    b, interleaved = make.b, rng.random() < 0.5
    tables = [b.input("", [shape[1], shape[2] // 2]) for _ in range(2)]
    q, k = (b.op("Rotary", b.input("", shape), *tables, interleaved=interleaved) for _ in "qk")
    weights = b.op("SoftMax", b.op("MatMul", q, k, transpose_b=True), axis=-1)
    assert len(make.check(weights @ b.input("", shape), "attention")) == 1


@seeded(3)
def test_gathered_weights_feed_a_product_in_place(rng):
    make, depth, transposed = Operands(rng), ragged(rng, 64, 130), rng.random() < 0.5
    shape = [depth, ragged(rng, 64, 130)][:: -1 if transposed else 1]
    experts = rng.choice([make.b.constant, make.b.input])("w", [6, *shape])
    w = make.b.op("Gather", experts, make.index([4, 2], 6))
    y = make.b.op("MatMul", make.plain([4, 1, 1, depth]), w, transpose_b=transposed)
    assert len(make.check(y, "matmul")) == 1


@seeded(3)
def test_rows_are_added_up(rng):
    make, batch = Operands(rng), [3][: rng.randint(0, 1)]
    rows, count, width = ragged(rng, 1, 90), ragged(rng, 200, 300), ragged(rng, 24, 70)
    operands = make.plain([*batch, rows, width]), make.plain([*batch, count, width])
    attrs = {"axis": len(batch), "batch_dims": len(batch), "mode": rng.choice(["drop", "clip"])}
    y = make.b.op("Scatter", *operands, make.index([*batch, count], rows), reduction="add", **attrs)
    assert len(make.check(y, "scatter")) == 1


@needs_kernels
def test_joined_codes_still_multiply_as_integers():
    b = Builder()
    codes = b.op("Concat", b.input("x", [256, 128], "u8"), b.input("y", [256, 64], "u8"), axis=1)
    x, w = (b.op("Dequantize", q, scales=[0.1]) for q in (codes, b.constant("w", [192, 64], "s8")))
    with planning_for("zen5"):
        assert_kernel(b.build(x @ w), "matmul_int8")


@needs_kernels
@pytest.mark.parametrize("kind", ["MatMul", "SoftMax"])
@pytest.mark.parametrize("move", ["reverse", "shift", "permute"])
@pytest.mark.parametrize("axis", [0, 1])
def test_results_that_move_are_not_taken_for_a_kernels_own(kind, move, axis):
    b = Builder()
    x = b.input("x", [128, 128])
    y = b.op(kind, *[x, x][: 1 + (kind == "MatMul")])
    if move == "reverse":
        y = b.op("Slice", y, axes=[axis], starts=[-1], ends=[-999], steps=[-1])
    elif move == "shift":
        y = b.op("Pad", y, pads_begin=[1 - axis, axis], pads_end=[axis - 1, -axis])
    else:
        y = b.op("Gather", y, b.input("order", [128], "s32"), axis=axis)
    assert_kernel(b.build(y), "matmul", "rows")
