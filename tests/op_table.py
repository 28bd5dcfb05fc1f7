"""One row for each way to use an op. A new kind or attribute without a row fails the suite."""

import re

from jaxgraph.frontend import Builder


class Case:
    """`Case("Add", "2x3 bf16:3", out="f16")`: operands are [TYPE:]SHAPE, with `-` for a scalar."""

    def __init__(self, kind, operands, /, out="", **attrs):
        self.kind, self.operands, self.out, self.attrs = kind, operands, out, attrs

    def __str__(self):
        settings = [f"{name}={value}" for name, value in self.attrs.items()]
        return re.sub(
            r"\s+", " ", " ".join([self.kind, self.operands, self.out, *settings])
        ).strip()

    def build(self):
        b = Builder()
        inputs = []
        for operand in self.operands.split():
            dtype, _, shape = operand.rpartition(":")
            sizes = [] if shape == "-" else [int(size) for size in shape.split("x")]
            inputs.append(b.input("x", sizes, dtype or "f32"))
        b.multi_op(self.kind, *inputs, dtypes=self.out.split(), **self.attrs)
        return b.build()


NCX = {"data_format": "NCX"}
OIX = NCX | {"weights_format": "OIX"}
IOX = NCX | {"weights_format": "IOX"}


def pads(begin, end):
    return {"pads_begin": begin, "pads_end": end}


# fmt: off
ACTIVATIONS = [
    ("Abs", {}), ("Clamp", {"min": -0.5, "max": 0.75}), ("Elu", {"alpha": 0.7}), ("GELU", {}),
    ("GELU", {"mode": "gelu_tanh"}), ("HardSigmoid", {"alpha": 0.4, "beta": 0.3}),
    ("HardSwish", {}), ("Mish", {}), ("ReLU", {}), ("Sigmoid", {}), ("SoftPlus", {}),
    ("SoftPlus", {"beta": -2}), ("Sqrt", {}), ("Tanh", {}),
]
WITH_USE_DST = ("Clamp", "Elu", "ReLU", "Sigmoid", "Sqrt", "Tanh")

UNARY = [
    *(Case(kind, "5x19", **attrs) for kind, attrs in ACTIVATIONS),
    *(Case(f"{kind}Backward", "5x19 5x19", **attrs) for kind, attrs in ACTIVATIONS),
    *(Case(f"{kind}Backward", "5x19 5x19", use_dst=False, **attrs)
      for kind, attrs in ACTIVATIONS if kind in WITH_USE_DST),
    *(Case(kind, "5x19") for kind in ("Exp", "Log", "Reciprocal", "Round", "Square")),
    *(Case("Pow", "5x19", beta=beta) for beta in (2, -1.5)),
    Case("Pow", "5x19 19"),
    Case("LeakyReLU", "5x19", alpha=-0.2),
    Case("Tanh", "-"), Case("Exp", "bf16:33"), Case("GELU", "f16:33"), Case("ReLU", "3x0"),
    Case("MishBackward", "bf16:33 bf16:33"),
]

BINARY = [
    *(Case(kind, operands, auto_broadcast=mode)
      for kind in ("Add", "Subtract", "Multiply", "Divide", "Maximum", "Minimum",
                   "SquaredDifference", "GreaterEqual")
      for operands, mode in (("3x1x5 4x1", "numpy"), ("bf16:3x7 bf16:3x7", "none"))),
    Case("Add", "- -"), Case("Add", "0x4 4"), Case("Add", "s32:9 s32:-"),
    Case("Subtract", "s32:9 s32:9"), Case("Add", "s32:9 f16:9", out="f32"),
    Case("Subtract", "9 9", out="s32"), Case("Multiply", "bf16:4x9 bf16:9", out="f32"),
    Case("GreaterEqual", "s32:6x1 s32:7"),
    Case("Select", "boolean:4x1 3x4x5 -"), Case("Select", "boolean:19 boolean:19 boolean:19"),
    Case("Select", "boolean:20 f16:20 f16:20", auto_broadcast="none"),
    Case("BiasAdd", "2x3x5 5"), Case("BiasAdd", "2x3x4x5 3", **NCX),
    Case("BiasAddBackward", "2x3x4x5"), Case("BiasAddBackward", "bf16:2x3x4x5", **NCX),
    Case("PReLU", "2x3x4 4"), Case("PReLU", "2x3x4 3", **NCX), Case("PReLU", "2x3x4 1", **NCX),
    Case("PReLU", "2x3x4 4", per_channel_broadcast=False, **NCX),
    Case("PReLU", "2x3x4x5 4x1", **NCX),
    Case("PReLUBackward", "2x3x4 3 2x3x4", **NCX), Case("PReLUBackward", "2x3x4 1 2x3x4"),
    Case("PReLUBackward", "2x3x4 3x1 2x3x4"),
]

COMPARISONS = ("Equal", "NotEqual", "Less", "LessEqual", "Greater")
ON_INDICES = ("WrappingAdd", "WrappingSubtract", "WrappingMultiply", "Quotient", "Remainder")
BEYOND_ONEDNN = [
    Case("Broadcast", "3x1", shape=[2, 3, 4]), Case("Broadcast", "s64:1", shape=[5]),
    Case("Constant", "", value="0.1", shape=[2, 3]), Case("Constant", "", out="s32", value="-7"),
    Case("Constant", "", out="boolean", value="1"), Case("Constant", "", out="s64", value="-9"),
    *(Case(kind, "5x19")
      for kind in ("Sin", "Cos", "Erf", "Erfc", "Log1p", "Expm1", "Floor", "Ceil", "Sign",
                   "IsFinite")),
    Case("Sign", "s32:19"), Case("Sin", "bf16:33"),
    *(Case(kind, operands, auto_broadcast=mode) for kind in COMPARISONS
      for operands, mode in (("s32:9x1x5 s32:8x1", "numpy"), ("boolean:3x7 boolean:3x7", "none"))),
    Case("Less", "5x19 bf16:19"),
    Case("LogSumExp", "3x19"), Case("LogSumExp", "bf16:5x3", axis=0),
    Case("LogSumExp", "f16:2x3x9", out="f16 f32 f32", axis=1),
    *(Case(kind, operands) for kind in ("And", "Or", "Xor")
      for operands in ("boolean:5x19 boolean:19", "s32:19 s32:19")),
    Case("Not", "boolean:19"), Case("Not", "u8:19"),
    *(Case(kind, operands) for kind in ON_INDICES
      for operands in ("s32:5x19 s32:19", "s8:19 s8:19")),
    *(Case("Convert", f"{a}:5x19", out=b)
      for a, b in (("f32", "s32"), ("bf16", "u8"), ("s32", "s8"), ("boolean", "bf16"),
                   ("s32", "boolean"), ("boolean", "s32"), ("s32", "f32"))),
    Case("Slice", "5x9", axes=[1], starts=[2], ends=[-1]),
    Case("Slice", "bf16:5x9x4", axes=[-2, 0], starts=[-2, 1], ends=[-99, 99], steps=[-3, 2]),
    Case("Slice", "s64:5x9", axes=[-1], starts=[1], ends=[4]),
    Case("Split", "5x9", axis=-1, sizes=[2, 3, 4]), Case("Split", "s8:6x3", axis=0, sizes=[6]),
    Case("Pad", "5x9", **pads([1, -2], [0, 3])),
    Case("Pad", "bf16:4x3 -", pads_between=[1, 2], **pads([-1, 2], [2, -1])),
    Case("DynamicSlice", "9x8x3 s32:- s64:1", axes=[1, 0], sizes=[3, 4]),
    Case("DynamicUpdateSlice", "9x8x3 9x2x3 s32:-", axes=[1]),
    Case("Gather", "11x7 s32:3x4"), Case("Gather", "bf16:3x11x7 s64:5", axis=1, mode="zero"),
    Case("Gather", "2x3x5x6x2 s32:2x4x1 u8:2x1x3", axis=2, batch_dims=1, mode="fill",
         from_end=False),
    Case("Gather", "s32:11x7 s32:-"), Case("Gather", "s64:11x7 s64:5"),
    Case("CheckRange", "s32:19", what="row", min=-999, max=999),
    Case("CheckRange", "u8:3x5", min=0, max=255),
    Case("Scatter", "11x7 2x4x7 s32:2x4"),
    Case("Scatter", "bf16:5x7 bf16:9x7 s64:9", reduction="add"),
    Case("Scatter", "2x3x5x6 2x3x4 s32:2x4 s32:2x4", axis=2, batch_dims=1, reduction="add",
         mode="clip", from_end=False),
    *(Case("Scatter", "6x9 6x1 s32:6x1", axis=1, batch_dims=1, reduction=how)
      for how in ("set", "add")),
    Case("TopK", "5x19", k=3), Case("TopK", "s32:19x5", k=19, axis=0),
    Case("ArgMax", "15x19"), Case("ArgMax", "s8:19x15", axis=0, smallest=True),
    Case("Sort", "5x19"), Case("Sort", "s32:19x5", out="s32", axis=0),
    Case("CumSum", "5x19"), Case("CumSum", "s32:19x5", axis=0, reverse=True),
    *(Case(kind, operands, interleaved=interleaved) for kind in ("Rotary", "RotaryBackward")
      for operands in ("2x5x3x8 5x1x4 5x1x4", "bf16:5x6 5x6 6") for interleaved in (False, True)),
]

MATMUL = [
    Case("MatMul", "5x7 7x3"), Case("MatMul", "2x1x7x5 3x7x4 5x1", transpose_a=True),
    Case("MatMul", "bf16:2x5x8 bf16:3x8 bf16:3", transpose_b=True),
    Case("MatMul", "bf16:1x16 bf16:2x16x5", out="f32"), Case("MatMul", "bf16:16 bf16:16x5"),
    Case("MatMul", "f16:5x8 f16:2x8x3", accumulation_mode="relaxed"),
    Case("MatMul", "7 2x7x3 3", transpose_a=True), Case("MatMul", "2x3x7 7 3", transpose_b=True),
    Case("MatMul", "7 7"), Case("MatMul", "3x0 0x4 4"), Case("MatMul", "0x3 3x4"),
]

WINDOW = {"strides": [2, 1], "dilations": [1, 2], "groups": 2, **pads([1, 0], [2, 1])}
CONVOLUTION = [
    Case("Convolution", "2x9x3 3x3x4 4"), Case("Convolution", "2x4x7x8 6x2x3x2 6", **WINDOW, **OIX),
    Case("Convolution", "1x4x5x6x2 3x2x2x3x2", weights_format="OIX", strides=[1, 2, 1]),
    Case("Convolution", "bf16:2x3x8 bf16:3x3x5", **NCX, **pads([-1], [1])),
    *(Case("Convolution", "1x7x8x2 2x3x2x3", auto_pad=mode, strides=[2, 2], **pads([5, 5], [5, 5]))
      for mode in ("VALID", "SAME_UPPER", "SAME_LOWER")),
    Case("Convolution", "2x7x8x2 3x2x1x2 2", **WINDOW),  # depthwise
    Case("Convolution", "f16:2x2x7x8 f16:2x1x3x2", **WINDOW, **OIX),
    Case("Convolution", "2x7x8x2 3x2x1x6", **WINDOW),  # three filters to a channel
    Case("Convolution", "2x5x6x3 1x1x3x4", strides=[2, 2], **pads([1, 0], [0, 1])),
    Case("Convolution", "0x5x3 3x3x4 4"), Case("Convolution", "2x5x0 3x0x4 4"),
    Case("ConvolutionBackwardData", "2x6x4x7 6x2x3x2", dst_shape=[2, 4, 7, 8], **WINDOW, **OIX),
    Case("ConvolutionBackwardData", "2x4x3 3x2x3 s32:3", dst_shape=[2, 8, 2], strides=[2],
         auto_pad="SAME_LOWER", output_padding=[1]),
    Case("ConvolutionBackwardData", "2x4x7x2 3x2x1x2", dst_shape=[2, 7, 8, 2], **WINDOW),
    Case("ConvolutionBackwardData", "0x3x4 3x2x4", dst_shape=[0, 5, 2]),
    Case("ConvolutionBackwardWeights", "2x4x7x8 2x6x4x7", weights_shape=[6, 2, 3, 2],
         **WINDOW, **OIX),
    Case("ConvolutionBackwardWeights", "2x7x8x2 2x4x7x2", weights_shape=[3, 2, 1, 2], **WINDOW),
    Case("ConvolutionBackwardWeights", "bf16:1x4x4x4x2 bf16:1x4x4x4x3",
         weights_shape=[2, 2, 2, 2, 3], auto_pad="SAME_UPPER"),
    Case("ConvTranspose", "2x4x3x5 4x3x3x2 6", output_padding=[1, 0], **WINDOW, **IOX),
    Case("ConvTranspose", "2x5x3 3x4x3", strides=[2], auto_pad="SAME_UPPER"),
    Case("ConvTranspose", "1x2x3x2x3 1x1x1x2x3 2", strides=[2, 2, 3], output_padding=[1, 1, 2]),
    Case("ConvTranspose", "2x8x3 3x4x3", **pads([3], [0])),
    Case("ConvTranspose", "0x5x3 3x4x3"),
    Case("ConvTransposeBackwardData", "2x6x5x6 4x3x3x2", **WINDOW, **IOX),
    Case("ConvTransposeBackwardData", "2x9x4 3x4x3", strides=[2], auto_pad="SAME_LOWER"),
    Case("ConvTransposeBackwardWeights", "2x4x3x5 2x6x5x6", weights_shape=[4, 3, 3, 2],
         **WINDOW, **IOX),
    Case("ConvTransposeBackwardWeights", "2x5x3 2x10x4", weights_shape=[3, 4, 3], strides=[2],
         auto_pad="SAME_UPPER"),
]

POOL = {"kernel": [3, 2], "strides": [2, 2], **pads([1, 0], [1, 1]), **NCX}
POOLING = [
    Case("MaxPool", "2x3x7x8", **POOL), Case("MaxPool", "2x3x8x8", rounding_type="ceil", **POOL),
    Case("MaxPool", "bf16:2x9x3", kernel=[3], dilations=[2], auto_pad="SAME_LOWER"),
    Case("MaxPool", "1x7x4x3x2", kernel=[6, 2, 3], **pads([1, 0, 0], [0, 1, 0])),
    Case("MaxPool", "0x5x2", kernel=[2]), Case("MaxPool", "2x5x2", kernel=[2], keep_minus_inf=True),
    Case("MaxPoolBackward", "2x3x7x8 2x3x4x4", **POOL),
    Case("MaxPoolBackward", "2x3x8x8 2x3x5x5", **POOL),  # the forward op rounded up
    Case("MaxPoolBackward", "2x9x3 2x9x3", kernel=[3], dilations=[2], auto_pad="SAME_UPPER"),
    Case("MaxPoolBackward", "2x9x3 2x3x3", kernel=[7]),
    *(Case("AvgPool", "2x3x7x8", exclude_pad=exclude, **POOL) for exclude in (False, True)),
    Case("AvgPool", "2x3x8x7", exclude_pad=True, rounding_type="ceil", **POOL),
    Case("AvgPool", "f16:2x9x3", exclude_pad=True, kernel=[4], auto_pad="SAME_UPPER"),
    Case("AvgPool", "1x5x4x3x2", exclude_pad=False, kernel=[2, 2, 2],
         **pads([1, 0, 0], [-1, 1, 0])),
    Case("AvgPool", "0x5x2", exclude_pad=True, kernel=[2]),
    Case("AvgPoolBackward", "2x3x4x4", exclude_pad=True, src_shape=[2, 3, 7, 8], **POOL),
    Case("AvgPoolBackward", "2x5x3", exclude_pad=False, src_shape=[2, 9, 3], kernel=[4],
         strides=[2], auto_pad="SAME_LOWER"),
]

CORNERS = {"coordinate_transformation_mode": "align_corners"}
INTERPOLATE = [
    Case("Interpolate", "2x5x3", mode="nearest", sizes=[12]),
    Case("Interpolate", "2x3x6x5", mode="nearest", scales=[0.5, 1.7], **NCX),
    Case("Interpolate", "2x3x3x5", mode="nearest", sizes=[5, 1], **CORNERS, **NCX),
    Case("Interpolate", "bf16:2x7x3", mode="linear", scales=[0.6]),
    Case("Interpolate", "2x4x5x3", mode="bilinear", sizes=[7, 3], **CORNERS),
    Case("Interpolate", "1x2x1x3x4", mode="trilinear", sizes=[3, 3, 9], **NCX),
    Case("Interpolate", "0x4x2", mode="linear", sizes=[6]),
    Case("InterpolateBackward", "2x5x3 2x12x3", mode="nearest", sizes=[12]),
    Case("InterpolateBackward", "2x3x4x5 2x3x8x3", mode="bilinear", scales=[2, 0.6],
         **CORNERS, **NCX),
]

SOFTMAX = [
    Case("SoftMax", "3x5x4"), Case("SoftMax", "3x9", out="bf16 f32", axis=-1, mode="inf_as_zero"),
    Case("SoftMax", "f16:4x1", axis=-1), Case("SoftMax", "3x0"), Case("SoftMax", "0x3"),
    Case("LogSoftmax", "3x9", mode="inf_as_zero"), Case("LogSoftmax", "bf16:5x3", axis=0),
    Case("SoftMaxBackward", "3x5x4 3x5x4"),
    Case("SoftMaxBackward", "bf16:9 bf16:9", out="f32", axis=0),
    Case("LogSoftmaxBackward", "3x9 3x9"), Case("LogSoftmaxBackward", "5x3 5x3", axis=0),
]

PLAIN = {"use_affine": False, "keep_stats": False, "epsilon": 0.25}
NORM = [
    Case("LayerNorm", "2x3x8 8 8"), Case("LayerNorm", "bf16:3x8", **PLAIN),
    Case("LayerNorm", "2x3x4 3x4 3x4", begin_norm_axis=1), Case("LayerNorm", "0x8 8 8"),
    Case("LayerNorm", "2x3x4 12 12", begin_norm_axis=-2), Case("LayerNorm", "8 8 8"),
    Case("LayerNormBackward", "2x3x8 2x3x8 2x3 2x3 8 8"),
    Case("LayerNormBackward", "2x3x4 2x3x4 2 2", begin_norm_axis=1, use_affine=False, epsilon=0.25),
    Case("RMSNorm", "f16:3x8 f16:8"), Case("RMSNorm", "2x3x4", begin_norm_axis=1, epsilon=0.25),
    Case("RMSNormBackward", "2x3x8 2x3x8 8"),
    Case("RMSNormBackward", "2x3x4 2x3x4", begin_norm_axis=1, epsilon=0.25),
    Case("GroupNormBackward", "2x3x4x6 2x3x4x6 2x3 2x3 6 6", groups=3),
    Case("GroupNormBackward", "2x6x5 2x6x5 2x2 2x2", groups=2, use_affine=False, epsilon=0.25,
         **NCX),
    Case("GroupNorm", "2x3x4x6 6 6", groups=3),
    Case("GroupNorm", "bf16:2x6x5", groups=2, **PLAIN, **NCX),
    Case("GroupNorm", "0x5x4 4 4", groups=2),
    Case("BatchNormInference", "2x4x3 3 3 3 3", epsilon=0.25),
    Case("BatchNormInference", "bf16:2x3x4x5 3 3 3 3", epsilon=1e-5, **NCX),
    Case("BatchNormForwardTraining", "4x5x3 3 3", epsilon=0.25),
    Case("BatchNormForwardTraining", "4x3x5 3 3 3 3", epsilon=1e-5, momentum=0.9, **NCX),
    Case("BatchNormTrainingBackward", "4x3x5 4x3x5 3 3 3", epsilon=0.25, **NCX),
    Case("BatchNormTrainingBackward", "4x3 4x3 3 3 3", out="f32", epsilon=0.25),
]

REDUCTION = [
    *(Case(f"Reduce{name}", operand, **attrs)
      for name in ("Sum", "Mean", "Prod", "Max", "Min", "L1", "L2")
      for operand, attrs in (("3x4x2", {"axes": [-1, 0]}),
                             ("bf16:5x3", {"axes": [1], "keep_dims": True}))),
    *(Case(f"Reduce{name}", "s32:19x4", axes=[1]) for name in ("Sum", "Max", "Min")),
    Case("ReduceL1", "3x4"),
    Case("ReduceSum", "3x4", axes=[0, 1]),
    Case("ReduceMax", "0x4", axes=[1]),
    Case("ReduceProd", "0x4", axes=[0]), Case("ReduceL2", "2x1x2x2x3x2x2x2", axes=[2, 7]),
]

PER_CHANNEL = {"qtype": "per_channel", "axis": -2}
QUANTIZATION = [
    Case("Quantize", "4x9", scales=[0.03], zps=[101], axis=7),
    Case("Quantize", "2x3x9", out="s8", scales=[0.02, 0.03, 0.05], zps=[1, -2, 0], **PER_CHANNEL),
    Case("Dequantize", "u8:4x9", scales=[0.03], zps=[101]),
    Case("Dequantize", "s8:2x3x9", scales=[0.02, 0.03, 0.05], zps=[1, -2, 0], **PER_CHANNEL),
    *(Case("Quantize", "4x9", out=f8, scales=[0.5]) for f8 in ("f8_e4m3", "f8_e5m2")),
    *(Case("Dequantize", f"{f8}:4x9", scales=[0.5]) for f8 in ("f8_e4m3", "f8_e5m2")),
    Case("DynamicQuantize", "4x9 1", out="s8"),
    Case("DynamicQuantize", "3x9 3 s32:3", **PER_CHANNEL),
    Case("DynamicDequantize", "s8:4x9 1 u8:1"),
    Case("DynamicDequantize", "s4:3x10 f16:3 s8:1", **PER_CHANNEL),
    Case("DynamicDequantize", "u4:2x8x6 bf16:2x2x3 u4:2x2x3", qtype="per_group",
         group_shape=[1, 4, 2]),
    Case("Quantize", "0x3", scales=[1]),
    *(Case("TypeCast", f"{a}:4x9", out=b)
      for a, b in (("f32", "bf16"), ("f32", "f16"), ("bf16", "f32"), ("f16", "f32"))),
    Case("Dropout", "5x7 s64:- s64:- -", out="f32 u8"), Case("Dropout", "bf16:33 s64:1 s64:1 1"),
    Case("Dropout", "0 s64:- s64:- -"),
]

MOVEMENT = [
    Case("Concat", "2x3 2x0 2x4", axis=-1), Case("Concat", "s8:2x3", axis=0),
    Case("Concat", "s64:2x3 s64:2x1", axis=-1),
    Case("StaticReshape", "2x3x4", shape=[0, -1, 2], special_zero=True),
    Case("StaticReshape", "2x0", shape=[0, 5], special_zero=False),
    Case("StaticReshape", "1x1", shape=[], special_zero=False),
    Case("StaticReshape", "s64:2x3", shape=[6], special_zero=False),
    Case("StaticTranspose", "bf16:2x3x4", order=[1, -1, 0]),
    Case("StaticTranspose", "s64:2x3", order=[]),
    Case("StaticTranspose", "u4:2x4", order=[1, 0]), Case("Reorder", "boolean:4x5"),
    Case("GenIndex", "2x3x4", axis=-2),
]

CASES = [
    *UNARY, *BINARY, *MATMUL, *CONVOLUTION, *POOLING, *INTERPOLATE, *SOFTMAX, *NORM, *REDUCTION,
    *QUANTIZATION, *MOVEMENT, *BEYOND_ONEDNN,
]
# fmt: on
OUR_OWN_KINDS = {case.kind for case in BEYOND_ONEDNN} | {"GroupNormBackward", "RMSNormBackward"}
