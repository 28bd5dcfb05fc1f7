import numpy as np
import pytest
from kernel_harness import (
    assert_kernel,
    compiled,
    implementations,
    needs_kernels,
    planning_for,
    ragged,
    seeded,
)

from jaxgraph.frontend import Builder

ROWS, DEPTH, COLUMNS = 40, 200, 70


@seeded(16)
def test_any_shape(rng):
    b, flipped = Builder(rng.choice(["f32", "f32", "f16"])), rng.random() < 0.3
    m, k, n = ragged(rng, 16, 150), ragged(rng, 20, rng.choice([300, 7000])), ragged(rng, 20, 200)
    batch = [rng.randint(1, 3)] * rng.randrange(2)
    x = b.input("x", [*batch, k, m] if flipped else [*batch, m, k])
    x = b.op("ReLU", x) if rng.random() < 0.5 else x
    declare, shape = rng.choice([b.constant, b.input]), [*batch * rng.randrange(2), k, n]
    y, gate = (b.op("MatMul", x, declare("w", shape), transpose_a=flipped) for _ in range(2))
    assert_kernel(b.build(y * b.op("Tanh", gate)), "gated_matmul_paired", winograd="always")


@seeded(4)
def test_pointwise_convolution(rng):
    b, inputs, outputs = Builder(), ragged(rng, 10, 200), ragged(rng, 24, 200)
    x, w = b.input("x", [2, 9, 11, inputs]), b.constant("w", [1, 1, inputs, outputs])
    y = b.op("Convolution", x, w, b.constant("bias", [outputs]), strides=[rng.randint(1, 2), 1])
    assert_kernel(b.build(y), "1x1_paired", winograd="always")


def product(x, w, winograd="always"):
    b = Builder()
    graph = b.build(y := b.input("x", x.shape) @ b.constant("w", w.shape))
    program = compiled(graph, {0: x, 1: w}, winograd=winograd)
    assert ("paired" in program.executable().plan.steps[0].impl) == bool(winograd)
    return np.asarray(program({0: x})[y.id])


def operands():
    rng = np.random.default_rng(0)
    return (rng.standard_normal(shape, "f4") for shape in [(ROWS, DEPTH), (DEPTH, COLUMNS)])


def assert_as_precise_as_the_direct_form(x, w):
    with np.errstate(all="ignore"):
        terms = np.abs(x).astype("f8") @ np.abs(w)
    got, finite = product(x, w), np.isfinite(direct := product(x, w, winograd=False))
    np.testing.assert_array_equal(got[~finite], direct[~finite])
    assert (np.abs(got[finite] - direct[finite]) <= 1e-6 * terms[finite]).all()


@needs_kernels
@pytest.mark.parametrize("side", range(2))
@pytest.mark.parametrize("value", [np.inf, np.nan, -3e38, 1e6])
def test_one_extreme_value_reaches_only_its_own_line(side, value):
    x, w = operands()
    x, w = x / 64, w / 64
    w[7, ::2] = x[::2, 7] = 0
    (x, w.T)[side][5, 7] = value
    assert_as_precise_as_the_direct_form(x, w)


@needs_kernels
def test_lines_of_any_size():
    x, w = operands()
    x *= np.logspace(-25, 25, ROWS, dtype="f4")[:, None]
    w *= np.logspace(-9, 9, COLUMNS, dtype="f4")
    x[20], w[:, 30] = 0, 0
    assert_as_precise_as_the_direct_form(x, w)


@needs_kernels
@pytest.mark.parametrize("side", range(2))
def test_large_values_that_meet_only_zeros(side):
    x, w = operands()
    large, zeros = (x, w.T) if side else (w.T, x)
    large[3, :50] *= 1e5
    zeros[:, :50] = 0
    assert_as_precise_as_the_direct_form(x, w)


@needs_kernels
def test_selections_and_small_integers_are_exact():
    x, w = operands()
    np.testing.assert_array_equal(product(x, np.eye(*w.shape, dtype="f4")), x[:, :COLUMNS])
    np.testing.assert_array_equal(product(np.eye(*x.shape, dtype="f4"), w), w[:ROWS])
    x, w = np.rint(x * 20), np.rint(w * 3)
    np.testing.assert_array_equal(product(x, w), x @ w)


@needs_kernels
@pytest.mark.parametrize(("cpu", "pays"), [("zen5", True), ("zen3", False)])
def test_it_is_chosen_where_it_pays_and_can_be_turned_off(cpu, pays):
    b = Builder()
    graph = b.build(b.input("x", [256, 768]) @ b.constant("w", [768, 768]))
    with planning_for(cpu):
        assert "paired" not in implementations(graph, winograd=False)[0]
        assert ("paired" in implementations(graph)[0]) == pays
