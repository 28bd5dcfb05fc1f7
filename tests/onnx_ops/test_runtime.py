"""ONNX Runtime's own ops, and forms that onnx's node tests leave out, against ONNX Runtime."""

import re

import numpy as np
import pytest

pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
from onnx_nodes import kinds, model_of, normal, results  # noqa: E402


def codes(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


def i32(*numbers):
    return np.array(numbers, np.int32)


def assert_as_runtime(text, feed, weights=None, outputs="y", opset=21):
    model = model_of(text.replace("ms.", "com.microsoft."), feed, weights, outputs, opset)
    wanted = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)
    for x, y in zip(results(model, feed), wanted, strict=True):
        assert (x.dtype, x.shape) == (y.dtype, y.shape)
        np.testing.assert_allclose(x, y, 1e-4, 2e-5 * abs(y).max(initial=1))
    return model


@pytest.mark.parametrize(
    ("bits", "depth", "zeros"), [(4, 64, ""), (4, 80, "z"), (8, 96, "z"), (2, 64, "")]
)
def test_matmul_n_bits(bits, depth, zeros):
    blocks = -(-depth // 32)
    weights = {"b": codes(24, blocks, 4 * bits), "s": normal(24 * blocks), "c": normal(24)}
    weights["z"] = codes(24 * -(-blocks * bits // 8))
    attrs = f"K = {depth}, N = 24, bits = {bits}, block_size = 32"
    text = f"y = ms.MatMulNBits<{attrs}>(a, b, s, {zeros}, , c)"
    model = assert_as_runtime(text, {"a": normal(1, 3, depth)}, weights)
    assert {"DynamicDequantize", "MatMul"} <= kinds(model)


def test_gather_block_quantized():
    weights = {"b": codes(7, 32), "s": normal(7, 2)}
    text = "y = ms.GatherBlockQuantized<block_size = 32>(b, i, s)"
    assert_as_runtime(text, {"i": np.array([[6, 0, 2]])}, weights)


ANGLES = np.outer(np.arange(16), np.geomspace(1, 0.01, 8)).astype(np.float32)
ROTARY = {"cos": np.cos(ANGLES), "sin": np.sin(ANGLES)}


@pytest.mark.parametrize(
    ("length", "held", "last", "attrs"),
    [
        (5, 0, [4, 4], "do_rotary = 1"),
        (1, 6, [6], "do_rotary = 1, rotary_interleaved = 1, softcap = 2.0"),
        (3, 6, [8], "local_window_size = 4, scale = 0.3"),
        (1, 12, [3, 7], "do_rotary = 1, smooth_softmax = 1"),  # a buffer with room to spare
    ],
)
def test_group_query_attention(length, held, last, attrs):
    batch, total = len(last), max(last) + 1
    live = np.arange(held)[:, None] <= np.reshape(last, (-1, 1, 1, 1)) - length
    feed = {"q": normal(batch, length, 64), "k": normal(batch, length, 32)}
    feed |= {"v": feed["k"][..., ::-1].copy(), "pk": normal(batch, 2, held, 16) * live}
    feed |= {"pv": feed["pk"] * -2, "last": i32(*last), "total": np.array(total, np.int32)}
    tables = ", cos, sin" * ("do_rotary" in attrs)
    text = f"""y, nk, nv = ms.GroupQueryAttention<num_heads = 4, kv_num_heads = 2, {attrs}>
        (q, k, v, pk, pv, last, total{tables})"""
    assert_as_runtime(text, feed, ROTARY, "y nk nv")


QKV = {"q": normal(2, 3, 32), "k": normal(2, 5, 32), "v": normal(2, 5, 32)[..., ::-1].copy()}
X, VECTORS = {"x": normal(2, 3, 32)}, {"g": normal(32), "b": normal(32)[::-1].copy()}
MASK = i32([1, 1, 1, 1, 1], [1, 1, 0, 1, 0])
IMAGE = {"x": normal(2, 4, 7, 6)}
CASES = [
    (
        "y = ms.MultiHeadAttention<num_heads = 2>(q, k, v, b, mask, bias)",
        {**QKV, "mask": MASK},
        {"b": normal(96), "bias": normal(1, 2, 3, 5)},
        "y",
    ),
    (
        "y = ms.MultiHeadAttention<num_heads = 2>(q, k, v, , mask)",
        {**QKV, "mask": i32(5, 2)},
        {},
        "y",
    ),
    (
        "y, nk, nv = ms.MultiHeadAttention<num_heads = 2, unidirectional = 1>(x, x, x, , , , p, p)",
        {**X, "p": normal(2, 2, 4, 16)},
        {},
        "y nk nv",
    ),
    (
        "y = ms.Attention<num_heads = 2>(k, w, b, mask)",
        {"k": QKV["k"], "mask": MASK},
        {"w": normal(32, 96) / 6, "b": normal(96)},
        "y",
    ),
    ("y = ms.RotaryEmbedding(x, i, cos, sin)", {**X, "i": np.array([4])}, ROTARY, "y"),
    (
        """y = ms.RotaryEmbedding<interleaved = 1, num_heads = 1, rotary_embedding_dim = 16>
        (x, i, cos, sin)""",
        {**X, "i": np.array([[4, 0, 15], [1, 2, 3]])},
        ROTARY,
        "y",
    ),
    ("y, m, r, s = ms.SkipLayerNormalization<epsilon = 0.1>(x, x, g, b, g)", X, VECTORS, "y s"),
    ("y, m, r, s = ms.SkipSimplifiedLayerNormalization(x, x, g, b)", X, VECTORS, "y s"),
    ("y = SimplifiedLayerNormalization<epsilon = 0.1>(x, g)", X, VECTORS, "y"),
    (
        "y, n = ms.EmbedLayerNormalization(i, i, w, w, w, g, b, m)",
        {"i": MASK * 3, "m": np.sort(MASK)[:, ::-1].copy()},
        {"w": normal(6, 32), **VECTORS},
        "y n",
    ),
    ("y = ms.FastGelu(x, b) z = ms.BiasGelu(x, b) w = ms.QuickGelu(x)", X, VECTORS, "y z w"),
    ("y = ms.FusedMatMul<alpha = 0.5, transB = 1>(q, k)", QKV, {}, "y"),
    (
        "y = ms.DynamicQuantizeMatMul(x, w, s, z)",
        X,
        {"w": codes(32, 8) // 2, "s": normal(8), "z": codes(8) // 2},
        "y",
    ),
    (
        'y = ConvTranspose<strides = [2, 3], group = 2, auto_pad = "SAME_UPPER">(x, w)',
        IMAGE,
        {"w": normal(4, 3, 3, 4)},
        "y",
    ),
    (
        """y = AveragePool<kernel_shape = [3, 3], strides = [3, 2], pads = [1, 0, 0, 1],
        ceil_mode = 1, count_include_pad = 1>(x)""",
        IMAGE,
        {},
        "y",
    ),
    (
        """y = Resize<mode = "linear">(x, , s)
        z = Resize<nearest_mode = "floor",
            coordinate_transformation_mode = "asymmetric">(x, , s)""",
        IMAGE,
        {"s": np.array([1, 1, 2, 3], np.float32)},
        "y z",
    ),
    (
        'y, h, c = LSTM<hidden_size = 3, direction = "bidirectional", clip = 2.0>(x, w, r, b, n)',
        {"x": normal(5, 2, 4), "n": i32(5, 2)},
        {"w": normal(2, 12, 4), "r": normal(2, 12, 3), "b": normal(2, 24)},
        "y h c",
    ),
    (
        'y, h = GRU<hidden_size = 3, direction = "reverse", linear_before_reset = 1>(x, w, r, b)',
        {"x": normal(5, 2, 4)},
        {"w": normal(1, 9, 4), "r": normal(1, 9, 3), "b": normal(1, 18)},
        "y h",
    ),
    (
        'y, h, c = ms.DynamicQuantizeLSTM<hidden_size = 3, direction = "bidirectional">'
        "(x, w, r, b, , , , , s, z, each, zeros)",
        {"x": normal(4, 1, 5)},
        {"w": codes(2, 5, 12), "r": codes(2, 3, 12), "b": normal(2, 24), "z": codes(2)}
        | {"s": abs(normal(2)) / 200, "each": abs(normal(2, 12)) / 200}
        | {"zeros": np.full((2, 12), 128, np.uint8)},
        "y h c",
    ),
    (
        "sums = ConvInteger(x, w, z, z) biased = Add(sums, b) y = Cast<to = 1>(biased)",
        {"x": codes(1, 8, 9)},
        {"w": codes(4, 8, 3), "z": np.uint8(99), "b": i32(1, -70000, 5, 0).reshape(4, 1)},
        "y",
    ),
    (
        "y = NonMaxSuppression(b, s, most, iou, least)",
        {"b": normal(2, 40, 4), "s": normal(2, 3, 40)},
        {"most": [9], "iou": np.float32([0.1]), "least": np.float32([0.5])},
        "y",
    ),
    (
        "y = NonMaxSuppression(b, s, most, iou, least)",
        {"b": normal(2, 90, 4), "s": normal(2, 2, 90).round(1) + np.float32(0)},
        {"most": [36], "iou": np.float32([0.3]), "least": np.float32([-0.5])},
        "y",
    ),
    (
        "y = RoiAlign<output_height = 2, output_width = 3>(x, r, i)",
        {**IMAGE, "r": np.float32([[0, 1, 5, 7], [-3, 2, 2.5, 3]]), "i": np.array([1, 0])},
        {},
        "y",
    ),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0].split("= ")[1].split("<")[0][:32])
def test_op(case):
    assert_as_runtime(*case)


def test_old_opsets_keep_their_meaning():
    text = """y = Softmax(x) z = Upsample<mode = "linear">(x, s) c = Clip<min = 0.0>(x)
        p = Pad<pads = [0, 0, 1, 0, 0, 0, 0, 2], value = 3.0>(x) u = Unsqueeze<axes = [1]>(x)
        w = Slice<starts = [1], ends = [-1], axes = [2]>(x) t, i = TopK<k = 2>(x)"""
    weights = {"s": np.array([1, 1, 2, 1.5], np.float32)}
    assert_as_runtime(text, IMAGE, weights, "y z c p u w t i", opset=9)


OPERATORS = [
    "QLinearAdd(x, s, z, row, t, lowest, u, z)",
    "QLinearMul(x, s, z, row, s, z, u, z)",
    "QLinearWhere(picks, x, s, z, row, t, z, u, z)",
    "QLinearSigmoid(x, s, z, fine, lowest)",
    "QLinearLeakyRelu<alpha = 0.3>(x, s, z, t, z)",
    "QLinearSoftmax<axis = 2, opset = 11>(x, s, z, fine, lowest)",
    "QLinearSoftmax<axis = 1, opset = 13>(x, s, z, fine, lowest)",
    "QLinearAveragePool<kernel_shape = [2, 3], channels_last = 1>(x, s, z, t, z)",
    "QLinearGlobalAveragePool(x, s, z, fine, z)",
    "QLinearConcat<axis = 1>(t, z, x, s, z, x, u, z)",
    "QGemm<alpha = 0.5, transB = 1>(a, s, z, w, scales, zeros, bias, u, z)",
    "QGemm<transA = 1>(a, s, z, w, fine, none, bias)",
]


@pytest.mark.parametrize("node", OPERATORS)
def test_ops_from_codes_to_codes(node):
    dtype, middle = (np.uint8, 128) if OPERATORS.index(node) % 2 else (np.int8, 0)
    feed = {"x": codes(2, 4, 5, 6).view(dtype), "a": codes(8, 8).view(dtype)}
    scales = {"s": 0.021, "t": 0.033, "u": 0.057, "fine": 1 / 256}
    weights = {name: np.float32(x) for name, x in scales.items()}
    weights |= {"z": dtype(middle + 5), "lowest": dtype(middle - 128), "row": codes(6).view(dtype)}
    weights |= {"w": codes(8, 8).view(np.int8) // 2, "none": np.int8(0), "picks": normal(5, 6) > 0}
    weights |= {"scales": abs(normal(8)) / 99, "zeros": np.zeros(8, np.int8)}
    weights |= {"bias": np.int32(normal(8) * 3000)}
    feed = {name: x for name, x in feed.items() if f"{name}, s" in node}
    weights = {name: x for name, x in weights.items() if name in re.findall(r"\w+", node)}
    model = model_of(f"y = com.microsoft.{node}", feed, weights, opset=21)
    (wanted,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)
    (got,) = results(model, feed)
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
    errors = abs(got.astype("f8") - wanted)
    assert errors.max() <= 1 and errors.mean() < 0.02
