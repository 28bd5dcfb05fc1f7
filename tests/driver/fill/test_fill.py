import numpy as np
import pytest
from random_graphs import one_op
from random_ops import RECIPES

from jaxgraph import reference
from jaxgraph.driver.fill import sample_inputs
from jaxgraph.driver.fill.draw import TABLE, Fill, draw
from jaxgraph.frontend import Builder
from jaxgraph.graph import DType, Tensor
from jaxgraph.graph.dtypes import FILE_TYPES


def run(builder, *outputs):
    graph = builder.build(*outputs)
    inputs = sample_inputs(graph)
    return inputs | reference.run(graph, inputs)


def rms(x):
    return np.sqrt(np.mean(np.square(x.astype(np.float64))))


def test_the_seed_alone_decides():
    graph = one_op("MatMul", 0)
    np.testing.assert_equal(sample_inputs(graph, 3), sample_inputs(graph, 3))
    assert (sample_inputs(graph, 3)[0] != sample_inputs(graph, 4)[0]).all()


@pytest.mark.parametrize("dtype", FILE_TYPES)
@pytest.mark.parametrize("shape", [(), (0, 3), (5, 7), (3, TABLE + 1)])
def test_every_type_and_size_can_be_drawn(dtype, shape):
    value = draw(Tensor(0, dtype, shape), Fill(2.0), np.random.default_rng(0))
    assert (value.shape, value.dtype) == (shape, dtype.numpy)
    if value.size > TABLE and dtype is not DType.boolean:
        assert rms(value) == pytest.approx(2, rel=0.05)
        assert (value.ravel()[:100] != value.ravel()[TABLE : TABLE + 100]).mean() > 0.5


@pytest.mark.parametrize("kind", RECIPES)
def test_every_op_stays_finite(kind):
    for seed, dtype in enumerate(["f32", "bf16", "f16"]):
        graph = one_op(kind, seed, dtype)
        for value in reference.run(graph, sample_inputs(graph, seed)).values():
            assert np.isfinite(value.astype(np.float32)).all()


def test_a_deep_f16_graph_neither_overflows_nor_dies():
    b = Builder("f16")
    x = b.input("x", [16, 64])
    for _ in range(60):
        x = b.op("ReLU", b.op("MatMul", x, b.constant("w", [64, 64]), b.constant("b", [64]))) + x
    assert 0.1 < rms(run(b)[x.id]) < 1000


@pytest.mark.parametrize("scales", [(0.5, 0.5, 0.5), (0.01, 0.001, 0.02), (1.0, 0.1, 40.0)])
@pytest.mark.parametrize(("dtype", "zero_point"), [("s8", 0), ("u8", 0), ("u8", 130)])
def test_quantized_results_use_their_range_without_saturating(scales, dtype, zero_point):
    b = Builder()
    x = b.op("Dequantize", b.input("x", [32, 256], dtype), scales=[scales[0]], zps=[zero_point])
    w = b.op("Dequantize", b.input("w", [256, 32], "s8"), scales=[scales[1]])
    q = b.op("Quantize", b.op("MatMul", x, w, b.input("b", [32])), scales=[scales[2]], dtype="s8")
    values = run(b)[q.id]
    assert np.isin(values, [-128, 127]).mean() < 0.05
    assert rms(values) > 10


def test_masks_hide_some_keys_but_no_whole_row_unless_that_is_defined():
    for mode, hidden_rows in [("none", []), ("inf_as_zero", [19])]:
        b = Builder()
        scores, mask = b.input("q", [3, 20, 8]) @ b.input("k", [3, 8, 30]), b.input("m", [20, 30])
        y = b.op("SoftMax", scores + mask, axis=-1, mode=mode)
        values = run(b)
        assert 0.1 < np.isneginf(values[mask.id]).mean() < 0.4
        assert list(np.flatnonzero(np.isneginf(values[mask.id]).all(-1))) == hidden_rows
        assert np.isfinite(values[y.id]).all()


def test_a_bottom_right_causal_mask_gets_the_real_lengths():
    b = Builder()
    scores = b.input("q", [3, 8]) @ b.input("k", [8, 5])
    row, column = (b.op("GenIndex", scores, axis=axis) for axis in (0, 1))
    seen = row + b.input("keys", [1], "s32") - b.input("queries", [1], "s32") >= column
    y = b.op("SoftMax", b.op("Select", seen, scores, b.input("filler", [1])), axis=-1)
    np.testing.assert_array_equal(run(b)[y.id] > 0, np.tri(3, 5, 2))


def test_attention_backward_gets_true_statistics():
    b = Builder()
    scores = b.input("q", [20, 8]) @ b.input("k", [8, 30]) + b.input("mask", [20, 30])
    weights = b.op("Exp", scores - b.input("statistics", [20, 1]))
    np.testing.assert_allclose(run(b)[weights.id].sum(-1), 1, rtol=1e-5)


def test_a_gradient_gets_a_result_that_its_forward_op_could_give():
    b = Builder()
    y, p = b.input("y", [9, 9]), b.input("p", [9, 9])
    b.op("SoftMaxBackward", b.op("SigmoidBackward", y, b.input("dy", [9, 9])), p, axis=0)
    values = run(b)
    assert 0 < values[y.id].min() < values[y.id].max() < 1
    np.testing.assert_allclose(values[p.id].sum(0), 1, rtol=1e-5)
