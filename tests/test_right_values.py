"""Values that fast forms, long sums and XLA's rewrites get wrong, on every way to run a graph."""

from contextlib import nullcontext

import jax
import ml_dtypes
import numpy as np
import pytest
from kernel_harness import TARGETS, planning_for
from numpy.testing import assert_allclose, assert_array_equal

import jaxgraph
from jaxgraph import reference
from jaxgraph.graph import DType
from jaxgraph.kernels.cpu.target.host import host

TYPE_NAMES = {dtype.numpy: dtype for dtype in DType}
PADDED = {"pads_begin": [1, 1], "pads_end": [1, 1]}
PLANAR = {"data_format": "NCX", "weights_format": "OIX"}
OPTIONS = {
    "zen5": {},
    "zen3": {},
    "fast forms": {"winograd": "always"},
    "xla": {"kernels": "xla"},
    "unfused": {"policy": "debug"},
}


def on(*paths):
    return pytest.mark.parametrize("run", paths, indirect=True)


@pytest.fixture(params=["zen5", "zen3", "xla", "to_jax", "reference"])
def run(request):
    """`run(define, *arrays)` gives the outputs of the graph that `define(b, *inputs)` builds."""
    if request.param in TARGETS and host() is None:
        pytest.skip("no kernels are generated for this CPU")

    def run(define, *arrays, constant=()):
        b, arrays = jaxgraph.Builder(), dict(enumerate(map(np.asarray, arrays)))
        declare = {n: b.constant if n in constant else b.input for n in arrays}
        ends = define(b, *(declare[n]("", x.shape, TYPE_NAMES[x.dtype]) for n, x in arrays.items()))
        ends = ends if isinstance(ends, tuple | list) else [ends]
        graph = b.build(*ends)
        fixed = {n: arrays.pop(n) for n in constant}
        if request.param == "reference":
            outputs = reference.run(graph, arrays | fixed)
        elif request.param == "to_jax":
            outputs = jax.jit(lambda given: jaxgraph.to_jax(graph)(given | fixed))(arrays)
        else:
            outputs = jaxgraph.compile(graph, fixed, **OPTIONS[request.param])(arrays)
        results = [np.asarray(outputs[t.id]) for t in ends]
        return results[0] if len(results) == 1 else results

    with planning_for(request.param) if request.param in TARGETS else nullcontext():
        yield run


@pytest.fixture(params=[(2, 4), (256, 512)], ids=["small", "large"])
def shape(request):
    return request.param


@pytest.fixture(params=[[1], []], ids=["constant", "changing"])
def weights(request):
    return request.param


def full(shape, value):
    return np.full(shape, value, np.float32)


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


def pruned(x, share):
    return x * (np.random.default_rng(1).random(x.shape) > share)


def convolved(x, w):
    """Channels last, padded, in float64."""
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(x.astype("f8"), [(0, 0), (1, 1), (1, 1), (0, 0)]), (3, 3), (1, 2)
    )
    return np.einsum("nhwcij,ijco->nhwo", windows, w, optimize=True)


def convolution(b, x, w):
    return b.op("Convolution", x, w, **PADDED)


FAST = on("zen5", "zen3", "fast forms")


@FAST
@pytest.mark.parametrize("filters", ["blur", "pruned", "negative"])
def test_a_convolution_of_one_sign_keeps_it(run, weights, filters):
    x = pruned(np.abs(normal(1, 8, 16, 16)), 0.9)
    w = {
        "blur": np.eye(8, dtype="f4")[:, :, None, None] * full((3, 3), 1 / 9),
        "pruned": pruned(np.abs(normal(8, 8, 3, 3)), 0.9),
        "negative": -(np.abs(normal(8, 8, 3, 3)) ** 8),
    }[filters]
    y = run(lambda b, x, w: b.op("Convolution", x, w, **PADDED, **PLANAR), x, w, constant=weights)
    expected = convolved(x.transpose(0, 2, 3, 1), w.transpose(2, 3, 1, 0))
    assert_allclose(y.transpose(0, 2, 3, 1), expected, rtol=1e-5, atol=1e-30)


@FAST
@pytest.mark.parametrize("filters", ["ones", "whole", "sixteenths"])
def test_a_convolution_of_whole_numbers_is_exact(run, weights, filters):
    x, w = np.rint(normal(2, 14, 19, 16) * 9), np.rint(normal(3, 3, 16, 80) * 300)
    w = {"ones": np.ones_like(w), "whole": w, "sixteenths": np.rint(w / 30) / 16}[filters]
    assert_array_equal(run(convolution, x, w, constant=weights), convolved(x, w))


@FAST
def test_one_whole_filter_among_trained_ones_is_exact(run):
    x, w = np.rint(normal(1, 16, 16, 24) * 9), normal(3, 3, 24, 150)
    w[..., 141] = np.rint(w[..., 141] * 5)
    y, expected = run(convolution, x, w, constant=[1]), convolved(x, w)
    assert_array_equal(y[..., 141], expected[..., 141])
    assert_allclose(y, expected, atol=3e-3)


@FAST
@pytest.mark.parametrize("share", [0.5, 0.95])
def test_windows_without_data_give_zero(run, share):
    x, w = normal(2, 27, 30, 32) * pruned(full((2, 27, 30, 1), 1), share), normal(3, 3, 32, 70)
    y, expected = run(convolution, x, w, constant=[1]), convolved(x, w)
    assert_array_equal(y == 0, expected == 0)
    assert_allclose(y, expected, atol=3e-4)


@FAST
def test_a_mel_filter_bank_keeps_quiet_bands(run, weights):
    power = normal(997, 257) ** 2 * np.logspace(0, -9, 257, dtype="f4")
    centres = np.geomspace(2, 250, 80)
    bank = np.maximum(0, 1 - np.abs(np.arange(257)[:, None] - centres) / (centres / 8 + 1))
    y = run(lambda b, x, w: b.op("Log", x @ w), power, bank.astype("f4"), constant=weights)
    assert_allclose(y, np.log(power @ bank), atol=1e-5)


@FAST
@pytest.mark.parametrize("depth", [300, 5000])
def test_a_product_of_whole_numbers_is_exact(run, weights, depth):
    x, w = np.rint(normal(200, depth) * 1000), np.rint(normal(depth, 130))
    assert_array_equal(run(lambda _, x, w: x @ w, x, w, constant=weights), x.astype("f8") @ w)


@FAST
@pytest.mark.parametrize("constant", [[0], []], ids=["constant", "changing"])
def test_whole_weights_on_the_left_are_exact(run, constant):
    w, x = np.sign(normal(256, 512)), np.rint(normal(512, 500) * 20_000) / 32_768
    assert_array_equal(run(lambda _, w, x: w @ x, w, x, constant=constant), w.astype("f8") @ x)


@FAST
def test_a_batch_norm_does_not_hide_a_filter_of_whole_numbers(run):
    def define(b, x, w, gamma, zeros, ones):
        y = convolution(b, x, w)
        return b.op("BatchNormInference", y, gamma, zeros, zeros, ones, epsilon=1e-30)

    x, w = np.rint(normal(1, 28, 28, 64)), np.rint(normal(3, 3, 64, 64))
    y = run(define, x, w, full(64, 0.1), full(64, 0), full(64, 1), constant=[1, 2, 3, 4])
    assert_allclose(y, convolved(x, w) * 0.1, rtol=3e-7)


@FAST
def test_a_flat_image_gives_a_flat_result(run):
    x, w = full((1, 31, 30, 32), 100.1), normal(3, 3, 32, 32)
    y = run(lambda b, x, w: b.op("Convolution", x, w), x, w, constant=[1])
    assert_array_equal(y, np.broadcast_to(y[0, 0, 0], y.shape))


@pytest.mark.parametrize(
    ("size", "groups", "filters"), [((512, 512, 8), 8, 8), ((64, 64, 64), 1, 4)]
)
def test_large_windows_of_a_convolution_do_not_drift(run, size, groups, filters):
    w = full((*size[:2], size[2] // groups, filters), 0.7)
    y = run(lambda b, x, w: b.op("Convolution", x, w, groups=groups), full((1, *size), 1), w)
    assert_allclose(y, 0.7 * w[..., 0].size, rtol=1e-5)


@pytest.mark.parametrize("value", [0.7, 100.1, -3e9, 1e30, np.finfo("f4").min])
@pytest.mark.parametrize("size", [(2, 7), (8, 768), (3, 50_001)], ids=str)
def test_layer_norm_of_a_constant(run, value, size):
    def define(b, x, y):
        plain = {"use_affine": False, "keep_stats": False, "epsilon": 1e-12}
        return b.op("LayerNorm", x, **plain), b.op("LayerNorm", x * y, **plain)

    assert_array_equal(run(define, full(size, value), full(size, 0.3)), 0)


@pytest.mark.parametrize("size", [(100, 7), (600, 100)], ids=str)
def test_rows_of_random_constants_normalise_to_zero(run, size):
    rng = np.random.default_rng(0)
    values = rng.standard_normal(size[0]) * 10.0 ** rng.integers(-6, 12, size[0])
    x = np.repeat(values.astype("f4")[:, None], size[1], axis=1)
    plain = {"use_affine": False, "keep_stats": False, "epsilon": 1e-12}
    assert_array_equal(run(lambda b, x: b.op("LayerNorm", x, **plain), x), 0)


def test_statistics_of_a_row_with_an_infinity(run, shape):
    x = normal(*shape)
    x[1, 2] = np.inf
    y, mean, variance = run(lambda b, x: b.multi_op("LayerNorm", x, use_affine=False), x)
    assert np.isnan(y[1]).all() and np.isfinite(y[0]).all()
    assert_array_equal([mean[1], variance[1]], [np.inf, np.nan])


@pytest.mark.parametrize("layout", ["NCX", "NXC"])
@pytest.mark.parametrize("size", [(2, 6, 3, 6), (1, 32, 128, 128), (1, 96, 131, 96)], ids=str)
@pytest.mark.parametrize("value", [100.1, -1e30])
def test_group_and_batch_norm_of_a_constant(run, layout, size, value):
    channels = size[1] if layout == "NCX" else size[-1]

    def define(b, x, mean):
        attrs = {"data_format": layout, "epsilon": 1e-12}
        plain = {"use_affine": False, "keep_stats": False}
        return [
            *(b.op("GroupNorm", x, groups=n, **plain, **attrs) for n in (2, channels)),
            b.multi_op("BatchNormForwardTraining", x, mean, mean, **attrs)[0],
        ]

    assert_array_equal(run(define, full(size, value), full(channels, 0)), 0)


@pytest.mark.parametrize(
    ("layout", "size", "kernel", "strides"),
    [
        ("NXC", (1, 2048, 2048, 3), [2048, 2048], [1, 1]),
        ("NCX", (1, 2, 700, 900), [700, 900], [1, 1]),
        ("NXC", (1, 100_000, 16), [90_001], [3000]),
        ("NXC", (1, 9100, 1), [9000], [1]),
    ],
    ids=str,
)
def test_long_averages_do_not_drift(run, layout, size, kernel, strides):
    attrs = {"kernel": kernel, "strides": strides, "exclude_pad": False, "data_format": layout}
    assert_allclose(run(lambda b, x: b.op("AvgPool", x, **attrs), full(size, 0.7)), 0.7, rtol=4e-6)


@on("zen5", "xla")
@pytest.mark.parametrize(("kernel", "stride"), [(70, 1), (200, 3), (65, 80), (4200, 1), (130, 65)])
def test_large_windows_and_their_gradients(run, kernel, stride):
    x, pad = normal(2, kernel + 150, 3), 5
    attrs = {"kernel": [kernel], "strides": [stride], "pads_begin": [pad], "exclude_pad": True}
    starts = np.arange(-pad, x.shape[1] - kernel + 1, stride)[:, None]
    covers = (np.arange(x.shape[1]) >= starts) & (np.arange(x.shape[1]) < starts + kernel)
    matrix = covers / covers.sum(1, keepdims=True)

    def define(b, x):
        y = b.op("AvgPool", x, **attrs)
        return y, b.op("AvgPoolBackward", y, src_shape=x.shape, **attrs)

    y, dx = run(define, x)
    assert_allclose(y, matrix @ x, atol=1e-6)
    assert_allclose(dx, matrix.T @ (matrix @ x), atol=1e-6)


@pytest.mark.parametrize("flipped", [False, True])
@pytest.mark.parametrize("size", [(1, 1_000_003, 3), (3, 1 << 19, 1), (40, 70_000, 33)], ids=str)
def test_long_products_do_not_drift(run, weights, size, flipped):
    rows, depth, columns = size
    w = full((columns, depth) if flipped else (depth, columns), 0.7)
    y = run(
        lambda b, x, w: b.op("MatMul", x, w, transpose_b=flipped),
        full((rows, depth), 1),
        w,
        constant=weights,
    )
    assert_allclose(y, 0.7 * depth, rtol=1e-5)


@pytest.mark.parametrize(("groups", "channels"), [(1, 16), (16, 16), (1, 3)])
def test_gradients_of_weights_do_not_drift(run, groups, channels):
    attrs = {"weights_shape": [1, 1, channels // groups, channels], "groups": groups}
    x = full((4, 256, 256, channels), 1)
    y = run(lambda b, x, dy: b.op("ConvolutionBackwardWeights", x, dy, **attrs), x, x * 0.7)
    assert_allclose(y, 0.7 * 4 * 256 * 256, rtol=1e-5)


def test_attention_over_many_keys_does_not_drift(run):
    def define(b, q, k, v):
        return b.op("SoftMax", b.op("MatMul", q, k, transpose_b=True), axis=-1) @ v

    y = run(define, full((2, 16), 0), full((100_000, 16), 1), full((100_000, 16), 0.7))
    assert_allclose(y, 0.7, rtol=2e-5)


@pytest.mark.parametrize("kind", ["ReduceSum", "ReduceMax"])
@pytest.mark.parametrize("rows", [32_769, 40_000])
def test_reduction_of_a_product(run, kind, rows):
    def define(b, identity, x):
        return b.op(kind, b.op("Square", b.op("MatMul", identity, x, transpose_b=True)), axes=[0])

    x = np.pad(np.arange(rows, dtype="f4")[:, None], [(0, 0), (0, 2)])
    assert_array_equal(run(define, np.eye(3, dtype="f4"), x), x[:, 0] ** 2)


@pytest.mark.parametrize("divisor", [(), (1,), "row"], ids=str)
def test_division_is_exact(run, shape, weights, divisor):
    def define(b, x, d, identity):
        return x / d, (x @ identity) / d, x / d / d, x / b.op("Sqrt", d * d)

    x, d = np.rint(normal(*shape) * 500), full(shape[1:] if divisor == "row" else divisor, 41)
    x[0] = 41
    results = run(define, x, d, np.eye(shape[1], dtype="f4"), constant=weights)
    assert_array_equal(results, [x / d, x / d, x / d / d, x / d])


def test_ops_that_divide_do_so_exactly(run, shape):
    def define(b, x, ones):
        pooling = {"kernel": [41], "strides": [41]}
        return (
            b.op("Quantize", x, scales=[82]),
            b.op("ReduceMean", ones, axes=[1]),
            b.op("AvgPool", ones, **pooling, exclude_pad=False),
            b.op("AvgPool", ones, kernel=[47], pads_begin=[6], exclude_pad=True),
        )

    halves = np.resize(np.arange(1, 400, 2, dtype="f4"), shape)
    codes, *means = run(define, halves * 41, full((shape[0], 41, 16), 1))
    assert_array_equal(codes, np.rint(halves / 2))
    for mean in means:
        assert_array_equal(mean, 1)


@pytest.mark.parametrize("run", [*OPTIONS, "to_jax", "reference"], indirect=True)
@pytest.mark.parametrize("gap", [90, 1000])
def test_logarithms_of_values_too_small_for_f32(run, shape, gap):
    def define(b, x):
        y = b.op("SoftMax", x, axis=-1, mode="inf_as_zero")
        moved = b.op("StaticTranspose", y, order=[1, 0])
        return [y, *(b.op("Log", z) for z in (y, moved, b.op("Sigmoid", x), b.op("Exp", x)))]

    x = full(shape, -gap)
    x[0, 0], x[1:] = 0, -np.inf
    y, log_softmax, moved, log_sigmoid, log_exp = run(define, x)
    assert y[0, 0] == 1
    assert_array_equal([log_softmax, moved.T, log_exp], [x, x, x])
    assert_allclose(log_sigmoid, np.where(x == 0, np.log(0.5), x), rtol=1e-6)


@pytest.mark.parametrize("mode", ["half_pixel", "align_corners"])
def test_interpolation_finds_its_sources_in_integers(run, mode):
    def define(b, x):
        attrs = {"sizes": [44_100], "coordinate_transformation_mode": mode}
        return [b.op("Interpolate", x, mode=kind, **attrs) for kind in ("nearest", "linear")]

    index = np.arange(44_100)
    place = (
        (index + 0.5) * 48_000 / 44_100 - 0.5 if mode == "half_pixel" else index * 47_999 / 44_099
    )
    sawtooth = np.arange(48_000, dtype="f4") % 64
    nearest, linear = run(define, sawtooth.reshape(1, -1, 1))
    assert_array_equal(nearest.ravel(), np.floor(place + 0.5) % 64)
    assert_allclose(linear.ravel(), np.interp(place, np.arange(48_000), sawtooth), atol=2e-5)


@pytest.mark.parametrize("kind", ["Add", "Subtract", "Multiply", "Divide", "SquaredDifference"])
def test_arithmetic_on_indices_is_exact(run, kind):
    rng, edges = (
        np.random.default_rng(0),
        [0, 1, -1, 2, -2, 3, 46_341, 2**24 + 1, 2**31 - 1, -(2**31)],
    )
    numbers = np.array(
        [*edges, *rng.integers(-(2**31), 2**31, 70) >> rng.integers(0, 31, 70)], "i4"
    )
    a, b = numbers[:, None].astype("f8"), numbers.astype("f8")
    with np.errstate(all="ignore"):
        exact = {
            "Add": a + b,
            "Subtract": a - b,
            "Multiply": a * b,
            "Divide": np.nan_to_num(np.rint(a / b)),
            "SquaredDifference": (a - b) ** 2,
        }[kind]
    y = run(lambda builder, x, y: builder.op(kind, x, y), numbers[:, None], numbers)
    assert_array_equal(y, exact.clip(-(2**31), 2**31 - 1))


def test_the_square_of_an_index_saturates(run):
    y = run(lambda _, x: x * x, np.int32([46_340, 46_341, -50_000, 65_536]))
    assert_array_equal(y, [46_340**2, *[2**31 - 1] * 3])


@pytest.mark.parametrize("queries", [1, 150])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_masked_value_that_is_not_finite_gives_nan(run, queries, value):
    def define(b, q, k, v, seen, hidden):
        scores = b.op("Select", seen, b.op("MatMul", q, k, transpose_b=True), hidden)
        return b.op("SoftMax", scores, axis=-1) @ v

    q, k, v = normal(2, queries, 32), normal(2, 700, 32), normal(2, 700, 40)
    v[1, 650, 37] = value
    y = run(define, q, k, v, np.arange(700) < 100, full((), -np.inf))
    assert np.isnan(y[1, :, 37]).all() and np.isnan(y).sum() == queries


def test_an_infinity_against_int4_weights(run):
    def define(b, x, codes, scales):
        attrs = {"qtype": "per_group", "group_shape": [32, 1]}
        return x @ b.op("DynamicDequantize", codes, scales, **attrs)

    x, codes = normal(2, 128), np.rint(normal(128, 70) * 3).clip(-8, 7)
    x[0, 77] = np.inf
    x, scales = x.astype(ml_dtypes.bfloat16), full((4, 70), 0.5).astype(ml_dtypes.bfloat16)
    y = run(define, x, codes.astype(ml_dtypes.int4), scales, constant=[1, 2])
    with np.errstate(invalid="ignore"):
        assert_allclose(y.astype("f8"), x.astype("f8") @ codes / 2, rtol=1e-2, atol=1e-2)
