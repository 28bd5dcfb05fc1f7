"""Right implementations that round differently from the reference must pass."""

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from jaxgraph.driver.check import check, expect
from jaxgraph.driver.check.tolerance import relative_tolerances
from jaxgraph.frontend import Builder

BF16, F32 = ml_dtypes.bfloat16, np.float32


def through_bf16(x):
    return x.astype(BF16).astype(F32)


def status(builder, formula, **options):
    """Of `formula`, which takes the inputs in f32 and gives the one output."""
    graph = builder.build()
    (y,) = graph.outputs

    def program(inputs):
        result = formula(*(inputs[t.id].astype(F32) for t in graph.inputs))
        return {y.id: result.astype(y.dtype.numpy)}

    return check(graph, program=program, **options).status


@pytest.mark.parametrize("rounding", [through_bf16, np.asarray], ids=["rounded", "kept in f32"])
@pytest.mark.parametrize("flash", [False, True])
def test_bf16_attention(rounding, flash):
    b = Builder("bf16")
    q, k, v = (b.input(name, [4, 200, 64]) for name in "qkv")
    scores = b.op("MatMul", q, k, transpose_b=True) / b.input("scale", [1])
    b.op("SoftMax", scores, axis=-1) @ v

    def attention(q, k, v, scale):
        scores = rounding(rounding(q @ k.mT) / scale)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        total = weights.sum(-1, keepdims=True)
        return through_bf16(weights) @ v / total if flash else rounding(weights / total) @ v

    assert status(b, attention) == "PASSED"


def test_f16_values_that_underflow_unless_they_are_kept_in_f32():
    b = Builder("f16")
    b.op("Log", b.op("Sigmoid", x := b.input("x", [40, 50]))) @ b.input("w", [50, 30])
    given = {x.id: np.random.default_rng(0).normal(0, 7, x.shape)}
    assert status(b, lambda x, w: -np.logaddexp(0, -x) @ w, inputs=given) == "PASSED"
    assert status(b, lambda x, w: np.full((40, 30), np.nan), inputs=given) == "FAILED"


def test_f32_sums_that_overflow_on_the_way():
    b = Builder()
    b.op("ReduceMean", x := b.input("x", [20, 8]), axes=[1])
    given = {x.id: np.random.default_rng(0).normal(size=x.shape)}
    given[x.id][3, :2] = np.finfo(F32).min
    with np.errstate(over="ignore"):
        assert status(b, lambda x: x.mean(1), inputs=given) == "PASSED"
    assert status(b, lambda x: np.full(20, -np.inf), inputs=given) == "FAILED"


def test_f32_winograd():
    b = Builder()
    b.op("Convolution", b.input("x", [2, 26, 26, 64]), b.input("w", [3, 3, 64, 32]))
    data = F32(
        [[4, 0, -5, 0, 1, 0], [0, -4, -4, 1, 1, 0], [0, 4, -4, -1, 1, 0],
         [0, -2, -1, 2, 1, 0], [0, 2, -1, -2, 1, 0], [0, 4, 0, -5, 0, 1]]
    )  # fmt: skip
    taps = F32([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
    back = F32([[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]])

    def winograd(x, w):
        tiles = data @ sliding_window_view(x, (6, 6), (1, 2))[:, ::4, ::4] @ data.T
        products = np.einsum("nhwcij,coij->nhwoij", tiles, taps @ w.transpose(2, 3, 0, 1) @ taps.T)
        return (back @ products @ back.T).transpose(0, 1, 4, 2, 5, 3).reshape(2, 24, 24, 32)

    assert status(b, winograd) == "PASSED"


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_batch_norm_folded_into_weights(dtype):
    b = Builder(dtype)
    y = b.op("Convolution", b.input("x", [2, 20, 20, 64]), b.input("w", [1, 1, 64, 32]))
    b.op("BatchNormInference", y, *(b.input(name, [32], "f32") for name in "gbmv"), epsilon=1e-5)

    def folded(x, w, gamma, beta, mean, variance):
        scale = gamma / np.sqrt(variance + F32(1e-5))
        return x @ (w[0, 0] * scale).astype(y.dtype.numpy).astype(F32) + (beta - mean * scale)

    assert status(b, folded) == "PASSED"


@pytest.mark.parametrize("layers", [1, 2, 6])
@pytest.mark.parametrize("last", ["Quantize", "Dequantize"])
def test_an_int8_chain_with_exact_sums_and_ties_that_fall_the_other_way(layers, last):
    b = Builder()
    q = b.input("x", [256, 64], "s8")
    for _ in range(layers):
        w = b.op("Dequantize", b.input("w", [64, 64], "s8"), scales=[2.0**-8])
        q = b.op("Quantize", b.op("Dequantize", q, scales=[0.1]) @ w, scales=[0.1], dtype="s8")
    if last == "Dequantize":
        b.op("Dequantize", q, scales=[0.1])

    def chain(q, *weights):
        for w in weights:
            q = np.floor(q @ w / 256 + 0.5).clip(-128, 127)  # one sum in 256 is a tie
        return q * F32(0.1) if last == "Dequantize" else q

    assert status(b, chain) == "PASSED"
    assert status(b, lambda *inputs: chain(*inputs) * 0.85) == "FAILED"


def test_int4_weights_scaled_after_the_product():
    b = Builder("bf16")
    x, q, scales = b.input("x", [8, 512]), b.input("q", [512, 96], "s4"), b.input("s", [96])
    x @ b.op("DynamicDequantize", q, scales, qtype="per_channel", axis=1)
    assert status(b, lambda x, q, scales: x @ q * scales) == "PASSED"


def test_flushed_subnormals():
    b = Builder()
    x = b.input("x", [200])
    b.op("Exp", x)
    inputs = {x.id: np.linspace(-110, -80, 200, dtype=F32)}
    assert status(b, lambda x: np.where(x < -87.3366, 0, np.exp(x)), inputs=inputs) == "PASSED"


@pytest.mark.parametrize(
    ("fpmath", "verdict"), [("strict", "FAILED"), ("f16", "FAILED"), ("bf16", "PASSED")]
)
def test_operands_may_narrow_only_as_far_as_fpmath_allows(fpmath, verdict):
    b = Builder(fpmath=fpmath)
    b.input("a", [128, 256]) @ b.input("w", [256, 128])
    assert status(b, lambda a, w: through_bf16(a) @ through_bf16(w)) == verdict


def test_a_sum_that_cancels_is_judged_by_its_terms():
    b = Builder()
    x = b.input("x", [4096])
    b.op("ReduceSum", x, axes=[0])
    terms = np.random.default_rng(0).standard_normal(4096)
    inputs = {x.id: (terms - terms.mean()).astype(F32)}
    assert status(b, lambda x: np.cumsum(x)[-1], inputs=inputs) != "FAILED"
    assert status(b, lambda x: np.cumsum(x)[-2], inputs=inputs) == "FAILED"


def test_ops_that_only_move_values_get_no_tolerance():
    b = Builder()
    b.op("ReLU", b.input("x", [8, 8]).transpose(1, 0))
    assert status(b, lambda x: np.maximum(x.T, 0)) == "PASSED"
    assert status(b, lambda x: np.maximum(np.nextafter(x.T, 9), 0)) == "FAILED"


def test_tolerance_follows_type_and_reduction_length_alone():
    def tolerance(dtype, rows, depth):
        b = Builder(dtype)
        y = b.op("Tanh", b.input("a", [rows, depth]) @ b.input("w", [depth, 8]))
        return relative_tolerances(b.build())[y.id]

    assert tolerance("f32", 2, 64) == tolerance("f32", 500, 64)
    assert tolerance("f32", 2, 64) < tolerance("f32", 2, 4096) < 1e-4
    assert tolerance("f32", 2, 4096) < tolerance("f16", 2, 64) < tolerance("bf16", 2, 64) < 0.03


@pytest.mark.parametrize(
    ("weights", "attrs", "options", "verdict"),
    [
        ([3, 3, 8, 8], {}, {}, "PASSED"),
        ([3, 3, 8, 8], {}, {"winograd": False}, "FAILED"),
        ([3, 3, 8, 8], {}, {"kernels": "xla"}, "FAILED"),
        ([3, 3, 8, 8], {"strides": [3, 3]}, {}, "FAILED"),
        ([1, 1, 8, 8], {}, {}, "FAILED"),
        ([3, 3, 1, 8], {"groups": 8}, {}, "FAILED"),
    ],
)
def test_winograds_error_is_allowed_only_where_it_can_run(weights, attrs, options, verdict):
    b = Builder()
    y = b.op("Convolution", b.input("x", [1, 12, 12, 8]), b.input("w", weights), **attrs)
    expected = expect(graph := b.build())
    off = expected.outputs[y.id].copy()
    off.flat[np.abs(off).argmax()] *= 1 + 2.5e-5
    for asked, wanted in [({"winograd": False}, "FAILED"), (options, verdict)]:
        assert (
            check(graph, expected=expected, program=lambda _: {y.id: off}, **asked).status == wanted
        )
