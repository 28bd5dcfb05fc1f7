"""Small graphs that take each GPU route in each of its forms."""

import layers

from jaxgraph.frontend import Builder


def attention(
    dtype="bf16",
    q=(2, 3, 16, 16),
    kv=(2, 3, 24, 16),
    mask=(2, 1, 1, 24),
    masking="add",
    mode="inf_as_zero",
    transposed=True,
    mask_dtype=None,
    nan_fill=False,
):
    """Inputs: 0 queries, 1 keys, 2 values, 3 scale, those of the mask, and the fill for NaN."""
    b = Builder(dtype)
    queries = b.input("q", q)
    keys = b.input("k", kv if transposed else (*kv[:-2], kv[-1], kv[-2]))
    values, scale = b.input("v", kv), b.input("scale", [1], "f32")
    masks = {
        "add": lambda: [b.input("mask", mask, mask_dtype)],
        "select": lambda: [b.input("hide", mask, "boolean"), b.input("fill", [1], "f32")],
        "causal": lambda: [b.input("fill", [1], "f32")],
        "none": list,
    }[masking]()
    fill = b.input("nan_fill", [1]) if nan_fill else None
    scores = b.op("MatMul", queries, keys, dtype="f32", transpose_b=transposed) * scale
    if masking == "add":
        scores += masks[0]
    elif masking == "select":
        scores = b.op("Select", *masks, scores)
    elif masking == "causal":
        row, column = (b.op("GenIndex", scores, axis=axis) for axis in (-2, -1))
        scores = b.op("Select", row >= column, scores, masks[0])
    weights = b.op("SoftMax", scores, dtype=dtype, axis=-1, mode=mode)
    if nan_fill:
        weights = b.op("Select", b.op("NotEqual", weights, weights), fill, weights)
    return b.build(weights @ values)


def product(
    kind="MatMul",
    x="u8:2x5x48",
    w="s8:48x12",
    zero_point=0,
    weight_zero_point=0,
    axis=-1,
    fpmath="strict",
    run_time=False,
    **attrs,
):
    """Both operands dequantized, the weights per channel of `axis`, and a bias."""
    b = Builder(fpmath=fpmath)

    def declare(how, text):
        dtype, shape = text.split(":")
        return how("", [int(size) for size in shape.split("x")], dtype)

    data, weights = declare(b.input, x), declare(b.constant, w)
    channels = weights.shape[axis]
    if run_time:
        data = b.op("DynamicDequantize", data, b.input("scale", [1]))
    else:
        data = b.op("Dequantize", data, scales=[0.05], zps=[zero_point])
    weights = b.op(
        "Dequantize",
        weights,
        qtype="per_channel",
        axis=axis,
        scales=[0.002 + 0.0003 * n for n in range(channels)],
        zps=[weight_zero_point] * channels,
    )
    return b.build(b.op(kind, data, weights, b.constant("bias", [channels]), **attrs))


def convolution(x="u8:2x9x8x8", w="s8:3x3x8x12", **options):
    geometry = {"strides": [2, 1], "pads_begin": [1, 2], "pads_end": [1, 0]}
    return product("Convolution", x, w, **(geometry | options))


def half_convolution(dtype, x, w, **attrs):
    b = Builder(dtype)
    return b.build(b.op("Convolution", b.input("x", x), b.constant("w", w), **attrs))


SQUARE = {"q": (2, 3, 24, 16)}
E4M3 = {"x": "f8_e4m3:32x48", "w": "f8_e4m3:48x16"}
E4M3_IMAGE = {"x": "f8_e4m3:2x9x8x16", "w": "f8_e4m3:3x3x16x16"}
NCX = {"data_format": "NCX", "weights_format": "OIX"}

# By the implementation that must run.
ROUTED = {
    "cudnn_attention": {
        "padding mask": attention,
        "f16, shared mask": lambda: attention("f16", mask=(16, 24)),
        "mask for each head": lambda: attention(mask=(1, 3, 16, 24), transposed=False),
        "select": lambda: attention(masking="select", mask=(2, 1, 16, 24)),
        "causal": lambda: attention(masking="causal", **SQUARE),
        "causal, not square": lambda: attention(masking="causal"),
        "no mask, odd length": lambda: attention(masking="none", kv=(2, 3, 21, 16)),
        "groups": lambda: attention(
            q=(2, 2, 3, 8, 16), kv=(2, 2, 1, 24, 16), mask=(2, 1, 3, 1, 24)
        ),
        "one key head": lambda: attention(kv=(1, 1, 24, 16)),
        "keys shared by the batch": lambda: attention(kv=(3, 24, 16)),
        "matrices": lambda: attention(q=(16, 8), kv=(24, 8), mask=(24,)),
    },
    "cudnn_convolution": {
        "bias": lambda: layers.conv_relu(2, 9, 8, 16, 3, dtype="bf16"),
        "f16, channels first": lambda: layers.conv_relu(1, 9, 8, 8, 3, 2, "f16", nchw=True),
        "1-D groups": lambda: half_convolution("bf16", (2, 8, 13), (6, 4, 3), groups=2, **NCX),
        "3-D, cropped": lambda: half_convolution(
            "bf16", (1, 6, 5, 7, 4), (2, 2, 3, 4, 8), pads_begin=[-1, 0, 1], dilations=[1, 2, 1]
        ),
    },
    "int8_matmul": {
        "u8": product,
        "s8, zero point": lambda: product(x="s8:7x48", zero_point=-5),
        "u8 weights about 128": lambda: product(w="u8:48x12", weight_zero_point=128, zero_point=9),
        "transposed": lambda: product(
            x="u8:48x7", w="s8:12x48", axis=0, transpose_a=True, transpose_b=True
        ),
        "batched weights": lambda: product(x="u8:2x1x5x48", w="s8:3x48x12", zero_point=100),
        "run-time scale": lambda: product(x="s8:7x48", run_time=True),
    },
    "int8_convolution": {
        "u8, padded with its zero point": lambda: convolution(zero_point=17),
        "s8, channels first": lambda: convolution("s8:2x3x9x8", "s8:5x3x3x3", axis=0, **NCX),
    },
    "exact_bf16_matmul": {
        "weights with a zero point": lambda: product(weight_zero_point=3, zero_point=250),
        "strict fp8": lambda: product(**E4M3),
        "int8 by fp8": lambda: product(w="f8_e5m2:48x12"),
    },
    "fp8_matmul": {
        "e4m3": lambda: product(**E4M3, fpmath="any"),
        "e5m2 by e4m3": lambda: product(x="f8_e5m2:32x48", w=E4M3["w"], fpmath="tf32"),
    },
    "fp8_convolution": {"e4m3": lambda: convolution(**E4M3_IMAGE, fpmath="any")},
}
ROUTED_CASES = {
    f"{impl}: {name}": (impl, build) for impl in ROUTED for name, build in ROUTED[impl].items()
}
