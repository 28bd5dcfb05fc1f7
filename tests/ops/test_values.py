"""Exact values that random inputs would not reach: kinks, ties, overflow and known vectors."""

import jax
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxgraph
from jaxgraph import compiler
from jaxgraph.frontend import Builder
from jaxgraph.graph import DType
from jaxgraph.ops import storage
from jaxgraph.ops.numerics import round_to

TYPE_NAMES = {dtype.numpy: dtype for dtype in DType}
f32 = np.float32


def apply(kind, *arrays, **attrs):
    b = Builder()
    y = b.op(kind, *(b.input("", x.shape, TYPE_NAMES[x.dtype]) for x in arrays), **attrs)
    return np.asarray(compiler.compile(b.build())(dict(enumerate(arrays)))[y.id])


@pytest.mark.parametrize(
    ("kind", "attrs", "x", "slope"),
    [
        ("Abs", {}, [-1, 0, 1], [-1, 0, 1]),
        ("ReLU", {}, [-1, 0, 1], [0, 0, 1]),
        ("Clamp", {"min": 0, "max": 6}, [0, 3, 6], [0, 1, 0]),
        ("HardSigmoid", {"alpha": 0.5, "beta": 0.5}, [-1, 0, 1], [0, 0.5, 0]),
        ("HardSwish", {}, [-3, 0, 3], [0, 0.5, 1]),
        ("GELU", {"mode": "gelu_tanh"}, [-1e30, 0, 1e30], [0, 0.5, 1]),
        ("Mish", {}, [-1e30, 1e30], [0, 1]),
    ],
)
def test_gradients_at_kinks_and_extremes(kind, attrs, x, slope):
    assert_array_equal(apply(f"{kind}Backward", f32(x), np.ones(len(x), f32), **attrs), slope)


def test_activations_do_not_overflow():
    assert_array_equal(apply("SoftPlus", f32([-200, 200])), [0, 200])
    assert_array_equal(apply("Mish", f32([-200, 200])), [0, 200])
    assert_allclose(apply("Elu", f32([-1e-10, 200]), alpha=1), [-1e-10, 200], rtol=1e-6)


def test_softmax_gradient_is_right_where_maxima_tie():
    b = Builder()
    y = b.op("SoftMax", b.input("x", [3]), axis=0)
    function, x = compiler.to_jax(b.build()), f32([1, 1, 0])
    jacobian = jax.jacobian(lambda x: function({0: x})[y.id])(x)
    assert_allclose(jacobian, jax.jacobian(jax.nn.softmax)(x), rtol=1e-5)


def test_round_ties_to_even():
    assert_array_equal(apply("Round", f32([-0.5, 0.5, 1.5, 2.5])), [0, 0, 2, 2])


@pytest.mark.parametrize(("kind", "exact"), [("Add", np.add), ("Subtract", np.subtract)])
def test_s32_arithmetic_is_exact_and_saturates(kind, exact):
    edges = np.int32([-(2**31), -(2**31) + 1, -1, 0, 1, 2**24 + 1, 2**31 - 1])
    expected = exact(edges[:, None], edges, dtype=np.int64).clip(-(2**31), 2**31 - 1)
    assert_array_equal(apply(kind, edges[:, None], edges), expected)


def test_quantize_saturates():
    assert_array_equal(apply("Quantize", f32([-np.inf, 300]), dtype="s8", scales=[1]), [-128, 127])


@pytest.mark.parametrize(
    ("dtype", "x", "expected"),
    [
        ("f8_e4m3", [464.1, 465, -465], [448, np.nan, np.nan]),
        ("f8_e5m2", [61423, 61424, -61424], [57344, np.inf, -np.inf]),
    ],
)
def test_f8_rounds_through_f16_and_overflows(dtype, x, expected):
    assert_array_equal(apply("Quantize", f32(x), dtype=dtype, scales=[1]).astype(f32), expected)


@pytest.mark.parametrize("dtype", [DType.bf16, DType.f16, DType.f8_e4m3, DType.f8_e5m2])
def test_explicit_rounding_equals_a_cast(dtype):
    """Every leading half of an f32, followed by the bits just below, on and above a tie."""
    tails = np.uint32([0, 1, 0x0FFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    x = (np.arange(1 << 16, dtype=np.uint32)[:, None] << 16 | tails).view(f32)
    with np.errstate(over="ignore", invalid="ignore"):
        expected = x.astype(dtype.numpy).astype(f32)
    assert_array_equal(jax.jit(lambda x: round_to(x, dtype))(x), expected)


@pytest.mark.parametrize(("kernel", "dilation"), [(2, 1), (2, 2), (6, 1)])
def test_max_pool_gradient_goes_to_the_first_maximum(kernel, dilation):
    span = (kernel - 1) * dilation + 1
    x = np.ones((1, span, span, 1), f32)
    x[0, 0, :-1] = 0
    attrs = {"kernel": [kernel] * 2, "dilations": [dilation] * 2}
    dx = apply("MaxPoolBackward", x, np.ones((1, 1, 1, 1), f32), **attrs)
    assert np.argwhere(dx).tolist() == [[0, 0, span - 1, 0]]


def test_max_pool_starts_from_the_lowest_finite_value():
    x = np.full((1, 2, 1), -np.inf, ml_dtypes.bfloat16)
    assert apply("MaxPool", x, kernel=[2]).item() == ml_dtypes.finfo(x.dtype).min


def dropout(x, seed, offset, p):
    return apply("Dropout", f32(x), np.int64(seed), np.int64(offset), f32(p))


def test_dropout_matches_the_published_stream():
    assert_array_equal(dropout([np.nan, np.inf, 1, 1], 123456, 1, 0.5), [0, 0, 2, 2])
    words = np.array([0x7A912BBE, 0x0C123E77, 0x805F2AD1, 0xED0E542C])
    for p in f32(words[1] / 2**32) + f32([-4e-9, 4e-9]):  # one f32 step to either side
        assert_array_equal(dropout([1] * 4, 123456, 1, p) != 0, words > (2**32 - 1) * float(p))


def test_dropout_clips_its_probability():
    assert_array_equal(dropout([1] * 8, 1, 1, 1.5), 0)
    assert_array_equal(dropout([1] * 8, 1, 1, -1), 1)


def test_s64_survives_storage_without_x64():
    values = np.int64([[-1, 2**32], [2**62 + 3, -(2**40)]]).T
    words = jax.numpy.asarray(storage.to_storage(values, DType.s64))
    assert_array_equal(storage.from_storage(words, DType.s64), values)
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize(
    ("kind", "attrs"),
    [("HardSwishBackward", {}), ("HardSigmoidBackward", {"alpha": 0.2, "beta": 0.5})],
)
def test_a_flat_part_gives_a_plain_zero_for_any_gradient(kind, attrs):
    dx = apply(kind, f32([-4, -4]), f32([-1, np.inf]), **attrs)
    assert_array_equal(dx.view(np.uint32), [0, 0])


def test_a_transposed_window_of_two_with_a_stride_of_two_compiles():
    b = Builder()
    x, w = b.input("x", [1, 1, 4, 2]), b.input("w", [3, 2, 3, 2])
    y = b.op("ConvTranspose", x, w, strides=[3, 2], pads_begin=[0, 1], pads_end=[2, 1])
    ones = {each.id: np.ones(each.shape, f32) for each in (x, w)}
    assert_array_equal(compiler.compile(b.build(), kernels="xla")(ones)[y.id], np.full(y.shape, 2))


def test_a_window_with_nan_gets_no_gradient_and_one_of_minus_inf_gets_it_first():
    x = f32([1, np.nan, -np.inf, -np.inf, 2, 3]).reshape(1, 6, 1)
    dx = apply("MaxPoolBackward", x, f32([[[5], [6], [7]]]), kernel=[2], strides=[2])
    assert_array_equal(dx.ravel(), [0, 0, 6, 0, 0, 7])


@pytest.mark.parametrize("index", [97, 2**31, 2**32, -(2**32) + 1, -(2**31) - 1])
def test_a_stray_index_into_a_dynamic_slice_is_clipped_to_that(index):
    b = jaxgraph.Builder()
    x, start, i = b.input("x", [4, 17]), b.input("start", [], "s32"), b.input("i", [], "s64")
    graph = b.build(b.op("DynamicSlice", x, start, axes=[1], sizes=[3])[:, i])
    data = np.arange(68, dtype="f4").reshape(4, 17)
    (y,) = jaxgraph.compile(graph)({x: data, start: 9, i: index}).values()
    np.testing.assert_array_equal(y, data[:, 11 if index > 0 else 9])
