"""Inputs that other implementations got wrong, through `compile` with its default options.

XLA changes its code at 4,096 elements, and generated kernels take only larger shapes, so each
trap is set at a small and at a large size.
"""

import jax
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxgraph import compiler
from jaxgraph.driver.check import check
from jaxgraph.frontend import Builder
from jaxgraph.graph import DType

LOWEST = np.finfo(np.float32).min
TYPE_NAMES = {dtype.numpy: dtype for dtype in DType}


def f32(values):
    return np.asarray(values, np.float32)


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


@pytest.fixture(params=["cpu", "gpu"])
def run(request):
    """`run(define, *arrays)` gives the outputs of the graph that `define(b, *inputs)` builds."""
    if request.param == "gpu" and jax.default_backend() != "gpu":
        pytest.skip("no GPU")

    def run(define, *arrays, constant=()):
        b = Builder()
        declare = [b.constant if n in constant else b.input for n in range(len(arrays))]
        define(
            b, *(d("", x.shape, TYPE_NAMES[x.dtype]) for d, x in zip(declare, arrays, strict=True))
        )
        graph = b.build()
        program = compiler.compile(graph, {n: arrays[n] for n in constant}, engine=request.param)
        outputs = program({n: x for n, x in enumerate(arrays) if n not in constant})
        results = [np.asarray(outputs[t.id]) for t in graph.outputs]
        return results[0] if len(results) == 1 else results

    return run


@pytest.fixture(params=[(2, 4), (256, 512)], ids=["small", "large"])
def shape(request):
    return request.param


@pytest.fixture(params=[(1, 4, 8), (4, 256, 64)], ids=["small", "large"])
def qkv(request):
    heads, tokens, depth = request.param
    return normal(3, 1, heads, tokens, depth)


def attention(mode):
    def define(b, q, k, v, scale, mask):
        scores = b.op("MatMul", q, k, transpose_b=True) * scale + mask
        return b.op("SoftMax", scores, axis=-1, mode=mode) @ v

    return define


def test_fully_masked_softmax_row(run, shape):
    x = normal(*shape)
    x[1] = -np.inf
    attrs = {"axis": -1, "mode": "inf_as_zero"}
    y, stats = run(lambda b, x: b.multi_op("SoftMax", x, dtypes=["f32", "f32"], **attrs), x)
    assert stats[1] == 0
    for result in (y, run(lambda b, x: b.op("SoftMax", x, **attrs), x)):
        assert_array_equal(result[1], 0)
        assert_allclose(result[0].sum(), 1, rtol=1e-5)
    assert np.isnan(run(lambda b, x: b.op("SoftMax", x, axis=-1), x)[1]).all()


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_softmax_spreads_nan_over_its_row_only(run, shape, value):
    x = normal(*shape)
    x[1, 2] = value
    for kind, attrs in [("SoftMax", {}), ("SoftMax", {"mode": "inf_as_zero"}), ("LogSoftmax", {})]:
        y = run(lambda b, x, kind=kind, attrs=attrs: b.op(kind, x, **attrs), x)
        assert np.isnan(y[1]).all() and np.isfinite(y[0]).all()


def test_fully_masked_attention_row(run, qkv):
    mask = np.zeros((qkv.shape[-2],) * 2, np.float32)
    mask[2] = -np.inf
    y = run(attention("inf_as_zero"), *qkv, f32([0.125]), mask)
    assert_array_equal(y[..., 2, :], 0)
    assert np.isfinite(y).all()


@pytest.mark.parametrize("mode", ["none", "inf_as_zero"])
def test_lowest_finite_mask_gives_uniform_weights(run, qkv, mode):
    mask = np.zeros((qkv.shape[-2],) * 2, np.float32)
    mask[2] = LOWEST
    y = run(attention(mode), *qkv, f32([0.125]), mask)
    assert_allclose(y[..., 2, :], qkv[2].mean(-2), atol=1e-6)


def test_product_is_rounded_before_softmax(run, shape):
    x = np.full(shape, 1e10, np.float32)
    x[:, 0] = 3e10
    y = run(lambda b, x, scale: b.op("SoftMax", x * scale, axis=-1), x, f32([0.3]))
    assert_array_equal(y, x == x.max())
    y = run(lambda b, x, scale: b.op("LogSoftmax", x * scale), x, f32([0.3]))
    assert_array_equal(y[:, 0], 0)


def test_product_is_rounded_inside_attention(run, qkv):
    q, k, v = np.zeros_like(qkv[0]), np.zeros_like(qkv[1]), qkv[2]
    q[..., 0], k[..., 0], k[..., 0, 0] = 1, 1e10, 3e10
    y = run(attention("none"), q, k, v, f32([0.3]), np.zeros(k.shape[-2], np.float32))
    assert_allclose(y, np.broadcast_to(v[..., :1, :], y.shape), rtol=1e-6)


NAN_PATHS = {
    "ReduceMax": lambda b, x: b.op("ReduceMax", x, axes=[1]),
    "ReduceMin": lambda b, x: b.op("ReduceMin", x, axes=[1]),
    "SoftMax": lambda b, x: b.op("SoftMax", x, axis=1, mode="inf_as_zero"),
    "ReLU": lambda b, x: b.op("ReduceSum", b.op("ReLU", x), axes=[1]),
    "Clamp": lambda b, x: b.op("Clamp", x, min=0, max=6),
    "Maximum": lambda b, x: b.op("ReduceSum", b.op("Maximum", x, x * x), axes=[1]),
    "MaxPool": lambda b, x: b.op("MaxPool", x, kernel=[2], strides=[2]),
    "global MaxPool": lambda b, x: b.op("MaxPool", x, kernel=[x.shape[1]]),
}


@pytest.mark.parametrize("size", [(4, 8, 1), (64, 4096, 1)], ids=["small", "large"])
@pytest.mark.parametrize("path", NAN_PATHS)
def test_nan_survives_min_and_max(run, path, size):
    x = np.ones(size, np.float32)
    x[3, 5] = np.nan
    has_nan = np.isnan(run(NAN_PATHS[path], x)).reshape(len(x), -1).any(1)
    assert np.flatnonzero(has_nan).tolist() == [3]


def test_variance_survives_a_large_mean(run, shape):
    x = np.resize(f32([40000, 40001, 40002, 40003]), shape)
    expected = np.resize([-1.342, -0.447, 0.447, 1.342], shape)
    plain = {"use_affine": False, "keep_stats": False}
    assert_allclose(run(lambda b, x: b.op("LayerNorm", x, **plain), x), expected, atol=5e-3)
    y = run(lambda b, x: b.op("GroupNorm", x, groups=1, **plain), x.reshape(2, -1, 4))
    assert_allclose(y.reshape(shape), expected, atol=5e-3)
    y, *_ = run(
        lambda b, *inputs: b.op("BatchNormForwardTraining", *inputs, epsilon=1e-5),
        x.reshape(-1, 1),
        f32([0]),
        f32([1]),
    )
    assert_allclose(y.reshape(shape), expected, atol=5e-3)


@pytest.mark.parametrize("size", [(3, 1, 2, 2, 2, 2, 2), (3, 1, 2, 2, 8, 8, 8)], ids=str)
def test_reduction_at_high_rank(run, size):
    ones = np.ones(size, np.float32)
    assert_array_equal(run(lambda b, x, y: b.op("ReduceSum", x * y, axes=[3]), ones, ones), 2)
    y = run(lambda b, x, y: b.op("ReduceSum", (x * y).reshape(6, 2, -1), axes=[1]), ones, ones)
    assert_array_equal(y, 2)
    assert_allclose(run(lambda b, x: b.op("ReduceL2", x, axes=[3]), ones), 2**0.5, rtol=1e-6)


def test_zero_point_is_added_before_rounding(run, shape):
    x, expected = np.resize(f32([0.5, 1.5, 2.5]), shape), np.resize([2, 2, 4], shape)
    assert_array_equal(run(lambda b, x: b.op("Quantize", x, scales=[1], zps=[1]), x), expected)
    identity = np.eye(shape[1], dtype=np.float32)
    y = run(lambda b, x, w: b.op("Quantize", x @ w, scales=[1], zps=[1]), x, identity, constant=[1])
    assert_array_equal(y, expected)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_cast_there_and_back_rounds(run, shape, dtype):
    x = np.full(shape, np.pi, np.float32)
    name = TYPE_NAMES[np.dtype(dtype)]
    assert_array_equal(run(lambda b, x: x.astype(name).astype("f32"), x), 3.140625)
    identity = np.eye(shape[1], dtype=np.float32)
    y = run(lambda b, x, w: (x @ w).astype(name).astype("f32"), x, identity, constant=[1])
    assert_array_equal(y, 3.140625)


def test_seed_keeps_all_64_bits(run, shape):
    x = np.ones((16, shape[1]), np.float32)
    low, high = (
        run(lambda b, *inputs: b.op("Dropout", *inputs), x, np.int64(seed), np.int64(1), f32(0.5))
        for seed in (0, 2**32)
    )
    assert (low != high).mean() > 0.25


def test_strict_products_keep_f32_precision(run, shape):
    a, b = normal(*shape), normal(shape[1], 96)
    exact = a.astype(np.float64) @ b
    y = run(lambda _, a, b: a @ b, a, b, constant=[1])
    assert np.linalg.norm(y - exact) < 1e-6 * np.linalg.norm(exact)


@pytest.mark.parametrize("size", [(1, 8, 8, 2), (2, 56, 56, 64)], ids=["small", "large"])
def test_infinity_stays_inside_its_windows(run, size):
    x, weights = normal(*size), normal(3, 3, size[-1], size[-1])
    x[0, 4, 5, 1] = np.inf
    pads = {"pads_begin": [1, 1], "pads_end": [1, 1]}
    y = run(lambda b, x, w: b.op("Convolution", x, w, **pads), x, weights, constant=[1])
    covered = np.zeros(size, bool)
    covered[0, 3:6, 4:7] = True
    assert_array_equal(~np.isfinite(y), covered)


def test_a_bf16_product_of_a_convolution_that_xla_transposes():
    b = Builder("bf16")
    x, w = b.input("x", [2, 48, 70]), b.input("w", [48, 48, 3])
    y = b.op("Convolution", x, w, data_format="NCX", weights_format="OIX")
    graph = b.build(y @ b.input("m", [2, 68, 40]))
    assert check(graph, kernels="xla").status == "PASSED"
