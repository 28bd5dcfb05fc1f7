"""Integer products must be exact, on the data that brings their narrow sums nearest to the edge."""

import numpy as np
from kernel_harness import assert_kernel, compiled, implementations, ragged, seeded, target
from numpy.lib.stride_tricks import sliding_window_view

from jaxgraph import Builder
from jaxgraph.driver.fill import sample_inputs
from jaxgraph.graph import DType


def dequantized(b, codes, zero=0):
    return b.op("Dequantize", codes, scales=[1.0], zps=[zero])


def draw_zero_point(rng, dtype):
    return rng.choice([0, 0, 3, 128, 201]) - 128 * (dtype == "s8")


def aligned_codes(rng, rows, depth, columns, dtype, zero):
    """Each row lies along a column or against it, where the bound by their norms is reached."""
    numbers, limits = np.random.default_rng(rng.getrandbits(32)), np.iinfo(DType(dtype).numpy)
    signs = np.where(numbers.random((depth, columns)) < rng.choice([0, 0.5, 0.5, 1]), 1, -1)
    weights = (signs * rng.choice([5, 20, 64, 65, 100, 128])).clip(-128, 127)
    sizes = np.geomspace(2, 255, rows) * numbers.choice([1, 1, -1], rows)
    codes = zero + np.rint(sizes[:, None] * signs.T[np.arange(rows) % columns])
    return codes.clip(limits.min, limits.max).astype(limits.dtype), weights.astype(np.int8)


def assert_exact(graph, given, wanted, *families, **options):
    program = compiled(graph, given, **options)
    (got,) = program({t.id: given[t.id] for t in graph.inputs if t.role != "constant"}).values()
    np.testing.assert_array_equal(np.asarray(got), wanted.astype(np.float32))
    assert program.executable().plan.steps[-1].impl.endswith(families)


@seeded(6, "zen3", "zen3", "avx512")
def test_no_sum_of_a_product_saturates(rng):
    b, dtype = Builder(), rng.choice(["u8", "u8", "s8"])
    (m, k, n), zero = (rng.randint(300, 400), ragged(rng, 9, 600), 19), draw_zero_point(rng, dtype)
    if rng.random() < 0.25:
        m, k = 60, rng.randint(20_000, 30_000)  # past a block of the depth
    x, w = b.input("x", [m, k], dtype), b.constant("w", [k, n], "s8")
    graph = b.build(dequantized(b, x, zero) @ dequantized(b, w))
    codes, weights = aligned_codes(rng, m, k, n, dtype, zero)
    wanted = (codes.astype("f8") - zero) @ weights
    assert_exact(graph, {x.id: codes, w.id: weights}, wanted, "matmul_int8")


def convolution(b, size, channels, filters, dtype, zero, kernel=3, stride=1, filter_zero=0):
    x = b.input("x", [1, *size, channels], dtype)
    w = b.constant("w", [kernel, kernel, channels, filters], "s8")
    pads = [kernel // 2] * 2
    attrs = {"strides": [stride] * 2, "dilations": [1, 1], "pads_begin": pads, "pads_end": pads}
    y = b.op("Convolution", dequantized(b, x, zero), dequantized(b, w, filter_zero), **attrs)
    return b.build(y), x, w


def convolved(codes, zero, weights, stride=1):
    pad = len(weights) // 2
    padded = np.pad(codes.astype("f8") - zero, [(0, 0), (pad, pad), (pad, pad), (0, 0)])
    windows = sliding_window_view(padded, weights.shape[:2], (1, 2))[:, ::stride, ::stride]
    return np.tensordot(windows, weights, [(4, 5, 3), (0, 1, 2)])


@seeded(5, "zen3", "zen3", "avx512")
def test_no_sum_of_a_convolution_saturates(rng):
    b, dtype, size = Builder(), rng.choice(["u8", "s8"]), (30, rng.randint(7, 13))
    kernel, stride, zero = rng.choice([1, 3, 3]), rng.choice([1, 2]), draw_zero_point(rng, dtype)
    channels = ragged(rng, 3, 150)
    filter_zero = 0 if channels % 4 else -9
    graph, x, w = convolution(b, size, channels, 17, dtype, zero, kernel, stride, filter_zero)
    codes, weights = aligned_codes(rng, size[0] * size[1], channels, 1, dtype, zero)
    given = {x.id: codes.reshape(x.shape), w.id: np.broadcast_to(weights, w.shape).copy()}
    wanted = convolved(given[x.id], zero, given[w.id].astype("f8") - filter_zero, stride)
    assert_exact(graph, given, wanted, "conv_int8", "1x1_int8", winograd=False)


@seeded(5, "zen3", "zen3", "zen3", "avx512")
def test_winograd_in_integers_is_exact(rng):
    """Extreme codes in patterns that the transforms magnify most, and in sums of one sign."""
    b, dtype, size = Builder(), rng.choice(["u8", "s8"]), (rng.randint(5, 20), rng.randint(5, 20))
    kernel, stride = rng.choice([(3, 1), (3, 1), (4, 1), (7, 2), (8, 2), (3, 2)])
    channels = 3 if stride > 1 and rng.random() < 0.7 else rng.randint(130, 300)
    zero = rng.choice([0, 255, 9])
    numbers, shift = np.random.default_rng(rng.getrandbits(32)), 128 * (dtype == "s8")
    graph, x, w = convolution(b, size, channels, 19, dtype, zero - shift, kernel, stride)
    codes = np.broadcast_to(numbers.choice([0, 255], (*x.shape[:3], 1)), x.shape).copy()
    codes[:, : size[0] // 2] = 255 * (zero < 128)
    codes[..., -1] = numbers.integers(0, 256, x.shape[:3])
    weights = numbers.choice(np.int8([-128, 127]), w.shape)
    weights[..., :2] = -128, 127
    weights[..., 2:9] = numbers.integers(-128, 128, (kernel, kernel, channels, 7))
    given = {x.id: (codes - shift).astype(x.dtype.numpy), w.id: weights}
    wanted = convolved(codes, zero, weights, stride)
    assert_exact(graph, given, wanted, "winograd_int8", winograd="always")
    if channels < 64 and target().lanes == 8:
        assert_kernel(graph, "winograd_int8", winograd="always")


@seeded(2, "zen3", "zen5")
def test_codes_pass_through_residuals_and_pools(rng):
    b = Builder()

    def requantized(x, zero):
        attrs = {"scales": [0.05], "zps": [zero]}
        return b.op("Dequantize", b.op("Quantize", x, dtype="u8", **attrs), **attrs)

    def pointwise(x):
        w = b.op("Dequantize", b.constant("w", [1, 1, 32, 32], "s8"), scales=[0.004])
        window = {"strides": [1, 1], "dilations": [1, 1], "pads_begin": [0, 0], "pads_end": [0, 0]}
        return requantized(b.op("Convolution", x, w, **window), 120)

    x = requantized(b.input("x", [1, 24, 24, 32]), 128)
    x = requantized(pointwise(x) + pointwise(x), 100)
    x = requantized(pointwise(x) + x, 90)
    window = {"kernel": [2, 2], "strides": [2, 2], "pads_begin": [0, 0], "pads_end": [0, 0]}
    graph = b.build(pointwise(requantized(b.op("MaxPool", x, **window), 90)))
    given = {t.id: np.zeros(t.shape, t.dtype.numpy) for t in graph.inputs}
    *inner, _ = steps = compiled(graph, given).executable().plan.steps
    assert [step.impl.split("_", 2)[2] for step in steps].count("1x1_int8") == 4
    assert {t.dtype for step in inner for t in step.outputs} == {"u8"}
    assert_kernel(graph, "1x1_int8")


@seeded(2, "zen3", "zen5")
def test_equal_layers_with_other_scales_share_their_kernel(rng):
    b = Builder()
    x, attrs = b.input("x", [1, 12, 12, 24], "u8"), {"scales": [0.03], "zps": [100]}
    window = {"strides": [1, 1], "dilations": [1, 1], "pads_begin": [1, 1], "pads_end": [1, 1]}
    for zero in rng.sample(range(101, 120), 4):
        scales = [rng.uniform(0.001, 0.002) for _ in range(24)]
        w = b.constant("w", [3, 3, 24, 24], "s8")
        w = b.op("Dequantize", w, qtype="per_channel", axis=3, scales=scales)
        y = b.op("Convolution", b.op("Dequantize", x, **attrs), w, **window)
        attrs = {"scales": [rng.uniform(0.02, 0.04)], "zps": [zero]}
        x = b.op("Quantize", y, dtype="u8", **attrs)
    graph = b.build(x)
    steps = compiled(graph, sample_inputs(graph)).executable().plan.steps
    assert len(steps) == 4 and len({step.code.key for step in steps}) == 1
    assert {op for step in steps for op in step.ops} == set(graph.ops)
    assert_kernel(graph, "conv_int8", "winograd_int8")


@seeded(6, "zen3", "zen5", "neon")
def test_short_quantizers_give_the_same_codes(rng):
    """In ONNX's form, which rounds before it adds the zero point, and there and back again."""
    b, dtype, size = Builder(), rng.choice(["u8", "s8"]), 5003
    zero = rng.choice([0, 1, 77, 128, 255]) - 128 * (dtype == "s8")
    x = b.input("x", [size])
    attrs = {"dtype": dtype, "scales": [1.0], "zps": [zero]}
    codes, again = (b.op("Quantize", b.op("Round", x / scale), **attrs) for scale in (3.0, 5.0))
    graph = b.build(codes, b.op("Dequantize", again, scales=[5.0], zps=[zero]))
    edges = [np.nan, np.inf, -np.inf, 3e38, -3e38, -0.0, -0.1, 1e10, -1e10]
    values = np.float32([*edges, *np.arange(size - len(edges)) / 2 - 1200])
    got = compiled(graph, {})({x.id: values}).values()
    wanted = compiled(graph, {}, kernels="xla")({x.id: values}).values()
    assert [np.asarray(y).tobytes() for y in got] == [np.asarray(y).tobytes() for y in wanted]
    assert all(name.endswith("eltwise") for name in implementations(graph))


@seeded(1)
def test_equal_layers_may_load_a_usual_zero_point(rng):
    b = Builder()
    x = b.input("x", [ragged(rng, 40, 70), 64], "u8")
    for _ in range(2):
        joined = dequantized(b, b.op("Concat", x, x, axis=1), 128)
        w = b.op("Dequantize", b.constant("w", [128, 64], "s8"), scales=[1e-4])
        x = b.op("Quantize", joined @ w, dtype="u8", scales=[0.5], zps=[128])
    assert_kernel(b.build(x), "matmul_int8")
