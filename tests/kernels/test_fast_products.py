"""Paired products and Strassen's method."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
from kernel_harness import (
    X86,
    assert_kernel,
    compiled,
    implementations,
    needs_kernels,
    planning_for,
    ragged,
    seeded,
)

from jaxgraph.frontend import Builder
from jaxgraph.kernels.cpu.target.costs import ZEN3

ROWS, DEPTH, COLUMNS = 40, 200, 70
EAGER = replace(ZEN3, strassen_margin=1e6, strassen_mc=60)  # takes Strassen's method if it can


@seeded(16, *X86)
def test_any_shape(rng):
    b, flipped = Builder(rng.choice(["f32", "f32", "f16"])), rng.random() < 0.3
    m, k, n = ragged(rng, 16, 150), ragged(rng, 20, rng.choice([300, 7000])), ragged(rng, 20, 200)
    batch = [rng.randint(1, 3)] * rng.randrange(2)
    x = b.input("x", [*batch, k, m] if flipped else [*batch, m, k])
    x = b.op("ReLU", x) if rng.random() < 0.5 else x
    declare, shape = rng.choice([b.constant, b.input]), [*batch * rng.randrange(2), k, n]
    y, gate = (b.op("MatMul", x, declare("w", shape), transpose_a=flipped) for _ in range(2))
    assert_kernel(b.build(y * b.op("Tanh", gate)), "gated_matmul_paired", winograd="always")


@seeded(4, *X86)
def test_pointwise_convolution(rng):
    b, inputs, outputs = Builder(), ragged(rng, 10, 200), ragged(rng, 24, 200)
    x, w = b.input("x", [2, 9, 11, inputs]), b.constant("w", [1, 1, inputs, outputs])
    y = b.op("Convolution", x, w, b.constant("bias", [outputs]), strides=[rng.randint(1, 2), 1])
    assert_kernel(b.build(y), "1x1_paired", winograd="always")


@seeded(8)
def test_strassen_on_any_shape(rng):
    b, flipped = Builder(rng.choice(["f32", "f32", "bf16", "f16"])), rng.random() < 0.3
    m, k, n = ragged(rng, 16, 150), 2 * ragged(rng, 10, 1500), ragged(rng, 70, 400)
    batch, is_gated = [rng.randint(1, 2)] * rng.randrange(2), rng.random() < 0.4
    x = b.input("x", [*batch, k, m] if flipped else [*batch, m, k])
    x = b.op("ReLU", x) if rng.random() < 0.5 else x
    shape = [*batch * rng.randrange(2), k, n]
    y = b.op("MatMul", x, b.constant("w", shape), transpose_a=flipped)
    if is_gated:
        y *= b.op("Tanh", b.op("MatMul", x, b.constant("w", shape), transpose_a=flipped))
    y = y + b.input("rest", y.shape)
    y = y.transpose(*range(len(batch)), -1, -2) if rng.random() < 0.3 else y
    name = "gated_matmul_strassen" if is_gated else "matmul_strassen"
    with planning_for(rng.choice(["zen3", "avx512"]), costs=EAGER, threads=rng.choice([1, 2, 8])):
        assert_kernel(b.build(y), name)


@needs_kernels
def test_strassen_in_a_pointwise_convolution():
    b = Builder()
    x, w = b.input("x", [2, 9, 11, 40]), b.constant("w", [1, 1, 40, 130])
    with planning_for("zen3", costs=EAGER):
        assert_kernel(b.build(b.op("Convolution", x, w, strides=[2, 1])), "1x1_strassen")


@pytest.fixture(params=["paired", "strassen"])
def form(request):
    return request.param


def product(form, x, w):
    b = Builder()
    graph = b.build(y := b.input("x", x.shape) @ b.constant("w", w.shape))
    winograd = {"paired": "always", "strassen": True, "matmul": False}[form]
    with planning_for("zen3", costs=EAGER) if form == "strassen" else nullcontext():
        program = compiled(graph, {0: x, 1: w}, winograd=winograd)
        assert program.executable().plan.steps[0].impl.endswith(form)
        return np.asarray(program({0: x})[y.id])


def operands():
    rng = np.random.default_rng(0)
    return (rng.standard_normal(shape, "f4") for shape in [(ROWS, DEPTH), (DEPTH, COLUMNS)])


def assert_as_precise_as_the_direct_form(form, x, w):
    with np.errstate(all="ignore"):
        terms = np.abs(x).astype("f8") @ np.abs(w)
    got, finite = product(form, x, w), np.isfinite(direct := product("matmul", x, w))
    np.testing.assert_array_equal(got[~finite], direct[~finite])
    assert (np.abs(got[finite] - direct[finite]) <= 1e-6 * terms[finite]).all()


@needs_kernels
@pytest.mark.parametrize("side", range(2))
@pytest.mark.parametrize("value", [np.inf, np.nan, -3e38, 1e6])
def test_one_extreme_value_reaches_only_its_own_line(form, side, value):
    x, w = operands()
    x, w = x / 64, w / 64
    w[7, ::2] = x[::2, 7] = 0
    (x, w.T)[side][5, 7] = value
    assert_as_precise_as_the_direct_form(form, x, w)


@needs_kernels
def test_lines_of_any_size(form):
    x, w = operands()
    x *= np.logspace(-25, 25, ROWS, dtype="f4")[:, None]
    w *= np.logspace(-9, 9, COLUMNS, dtype="f4")
    x[20], w[:, 30] = 0, 0
    assert_as_precise_as_the_direct_form(form, x, w)


@needs_kernels
@pytest.mark.parametrize("side", range(2))
def test_large_values_that_meet_only_zeros(form, side):
    x, w = operands()
    large, zeros = (x, w.T) if side else (w.T, x)
    large[3, :50] *= 1e5
    zeros[:, :50] = 0
    assert_as_precise_as_the_direct_form(form, x, w)


@needs_kernels
def test_selections_and_small_integers_are_exact(form):
    x, w = operands()
    np.testing.assert_array_equal(product(form, x, np.eye(*w.shape, dtype="f4")), x[:, :COLUMNS])
    np.testing.assert_array_equal(product(form, np.eye(*x.shape, dtype="f4"), w), w[:ROWS])
    x, w = np.rint(x * 20), np.rint(w * 3)
    np.testing.assert_array_equal(product(form, x, w), x @ w)


@needs_kernels
def test_neighbouring_lines_of_unlike_sizes_take_the_fast_form(form):
    x, w = operands()
    x[::2] *= 1e4
    w *= np.logspace(-4, 4, COLUMNS, dtype="f4")
    assert_as_precise_as_the_direct_form(form, x, w)
    assert (product(form, x, w) != product("matmul", x, w)).mean() > 0.5


@needs_kernels
@pytest.mark.parametrize(("cpu", "chosen"), [("zen5", "paired"), ("zen3", "strassen")])
def test_each_is_chosen_where_it_pays_and_can_be_turned_off(cpu, chosen):
    def name(rows, **options):
        b = Builder()
        graph = b.build(b.input("x", [rows, 768]) @ b.constant("w", [768, 1536]))
        return implementations(graph, **options)[0].split("_")[-1]

    with planning_for(cpu):
        assert (name(256), name(256, winograd=False)) == (chosen, "matmul")
        assert name(24) != "strassen"
