"""For each op kind, how to add a random valid one after a float tensor `x`.

A recipe takes the grower `g`, the kind and `x`, and returns the value to continue from.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxgraph.frontend import Builder


class Recipe(NamedTuple):
    grow: Callable
    ranks: Sequence[int]


RECIPES: dict[str, Recipe] = {}
MOTIFS: dict[str, Recipe] = {}  # the patterns that the compiler fuses
ANY_RANK, SOME_AXIS, CHANNELS, SPATIAL = (
    (0, 1, 2, 2, 3, 3, 4, 5),
    (1, 2, 3, 4),
    (2, 3, 4, 5),
    (3, 4, 4, 5),
)


def recipe(kinds, ranks=ANY_RANK, table=RECIPES):
    def add(grow):
        table.update(dict.fromkeys(kinds.split(), Recipe(grow, ranks)))
        return grow

    return add


def result_shape(kind, shapes, **attrs):
    scratch = Builder()
    return scratch.op(kind, *(scratch.input("", shape) for shape in shapes), **attrs).shape


def any_axis(g, x):
    return g.randrange(-len(x.shape), len(x.shape))


def any_format(g, x):
    """A data format, and the channels that `x` has under it."""
    data_format = g.choice(["NCX", "NXC"])
    return data_format, x.shape[1 if data_format == "NCX" else -1]


def divisor(g, n):
    return g.choice([d for d in range(1, n + 1) if n % d == 0])


def broadcastable(g, shape):
    if g.chance():
        return list(shape)
    return [n if g.chance() else 1 for n in shape][g.randint(0, len(shape)) :]


UNARY_ATTRS = {
    "Clamp": lambda g: {"min": g.choice([-1.0, -0.5, 0.0]), "max": g.choice([0.75, 6.0])},
    "Elu": lambda g: {"alpha": g.choice([0.5, 1.0, 2.0])},
    "GELU": lambda g: {"mode": g.choice(["gelu_erf", "gelu_tanh"])},
    "HardSigmoid": lambda g: {"alpha": g.choice([0.2, 0.5]), "beta": g.choice([0.25, 0.5])},
    "LeakyReLU": lambda g: {"alpha": g.choice([0.1, -0.5, 2.0])},
    "Pow": lambda g: {"beta": g.choice([2.0, 3.0, 0.5, -1.0, 1.5])},
    "SoftPlus": lambda g: {"beta": g.choice([1.0, 2.0, -1.0])},
}
TAKES_RESULT = {"Clamp", "Elu", "ReLU", "Sigmoid", "Sqrt", "Tanh"}


def in_domain(g, kind, x):
    """Keeps most graphs finite, and leaves a few to meet NaN."""
    needs_positive = kind.startswith(("Log", "Sqrt", "Pow")) and "Softmax" not in kind
    return g.op("Sigmoid", x) if needs_positive and len(g.values) > 1 and g.chance(0.9) else x


@recipe("Abs Clamp Elu Exp GELU HardSigmoid HardSwish LeakyReLU Log Mish Pow Reciprocal ReLU")
@recipe("Round Sigmoid SoftPlus Sqrt Square Tanh Sin Cos Erf Erfc Log1p Expm1 Floor Ceil Sign")
def unary(g, kind, x):
    return g.op(kind, in_domain(g, kind, x), **UNARY_ATTRS.get(kind, lambda g: {})(g))


@recipe("AbsBackward ClampBackward EluBackward GELUBackward HardSigmoidBackward MishBackward")
@recipe("HardSwishBackward ReLUBackward SigmoidBackward SoftPlusBackward SqrtBackward TanhBackward")
def unary_backward(g, kind, x):
    forward = kind.removesuffix("Backward")
    attrs = UNARY_ATTRS.get(forward, lambda g: {})(g)
    attrs |= {"use_dst": g.chance()} if forward in TAKES_RESULT else {}
    return g.op(kind, in_domain(g, kind, x), g.operand(x.shape), **attrs)


@recipe("Add Subtract Multiply Divide Maximum Minimum SquaredDifference")
def binary(g, kind, x):
    mixed = kind in ("Add", "Subtract", "Multiply", "Divide") and g.chance(0.2)
    other = g.operand(broadcastable(g, x.shape), "f32" if mixed else None)
    return g.op(kind, *((x, other) if g.chance(0.7) else (other, x)), dtype=g.dtype)


def picked_by(g, condition, x):
    return x if g.small else g.op("Select", condition, x, g.operand(broadcastable(g, x.shape)))


@recipe("GreaterEqual Greater Less LessEqual Equal NotEqual")
def comparison(g, kind, x):
    return picked_by(g, g.op(kind, x, g.operand(broadcastable(g, x.shape))), x)


@recipe("IsFinite Not And Or Xor")
def logical(g, kind, x):
    if kind == "IsFinite":
        return picked_by(g, g.op(kind, x), x)
    other = [] if kind == "Not" else [g.new(broadcastable(g, x.shape), "boolean")]
    return picked_by(g, g.op(kind, g.new(x.shape, "boolean"), *other), x)


@recipe("WrappingAdd WrappingSubtract WrappingMultiply Quotient Remainder")
def on_indices(g, kind, x):
    dtype = g.choice(["s32", "s32", "s8"])
    y = g.op(kind, g.new(x.shape, dtype), g.new(broadcastable(g, x.shape), dtype))
    return g.op("Add", x, y, dtype=g.dtype)


@recipe("Convert")
def convert(g, kind, x):
    return g.op(kind, g.op(kind, x, dtype=g.choice(["s32", "s8", "boolean"])), dtype=g.dtype)


@recipe("CheckRange")
def check_range(g, kind, x):
    return g.op("Add", x, g.op(kind, g.new(x.shape, "s8"), min=-128, max=127), dtype=g.dtype)


@recipe("Select")
def select(g, kind, x):
    branches = g.sample([x, g.operand(broadcastable(g, x.shape))], 2)
    return g.op(kind, g.new(broadcastable(g, x.shape), "boolean"), *branches)


@recipe("BiasAdd BiasAddBackward", CHANNELS)
def bias_add(g, kind, x):
    data_format, channels = any_format(g, x)
    bias = [g.new([channels])] if kind == "BiasAdd" else []
    return g.op(kind, x, *bias, data_format=data_format)


@recipe("PReLU PReLUBackward", CHANNELS)
def prelu(g, kind, x):
    data_format, channels = any_format(g, x)
    slope = [channels] if g.chance() else [n if g.chance() else 1 for n in x.shape]
    if kind == "PReLUBackward":
        return g.op(kind, x, g.new(slope), g.operand(x.shape), data_format=data_format)
    per_channel = g.chance(0.7)
    slope = slope if per_channel or len(slope) > 1 else [x.shape[-1]]
    return g.op(kind, x, g.new(slope), data_format=data_format, per_channel_broadcast=per_channel)


@recipe("MatMul", SOME_AXIS)
def matmul(g, kind, x):
    rank = len(x.shape)
    transpose_a, transpose_b = rank > 1 and g.chance(0.2), g.chance(0.4)
    depth = x.shape[-2 if transpose_a else -1]
    columns = g.size(math.prod(x.shape) // depth)
    batch = broadcastable(g, x.shape[:-2]) if g.chance() else []
    shape = [*batch, columns, depth] if transpose_b else [*batch, depth, columns]
    shape = [depth] if g.chance(0.08) else shape
    attrs = {"transpose_a": transpose_a, "transpose_b": transpose_b}
    result = result_shape(kind, [x.shape, shape], **attrs)
    bias = [g.new(result[-1:])] if result and g.chance() else []
    dtype = "f32" if g.chance(0.2) else g.dtype
    return g.op(kind, x, g.new(shape, constant=0.6), *bias, dtype=dtype, **attrs)


def window(g, x, *, dilated=True, transposed=False):
    """Attributes and kernel of windows that fit `x`, each of which holds some real element."""
    data_format, channels = any_format(g, x)
    sizes = x.shape[2:] if data_format == "NCX" else x.shape[1:-1]
    axes, plain = [], g.chance(0.3) and min(sizes) >= 3
    for n in sizes:
        dilation = g.choice([1, 1, 2]) if dilated and n > 2 else 1
        kernel = g.randint(1, 3 if transposed else min(4, (n - 1) // dilation + 1))
        before, after = g.randrange(kernel), g.randrange(kernel)
        if transposed and before + after >= n - 1 + kernel:
            before = 0
        axes.append(
            (3, 1, 1, 1, 1) if plain else (kernel, g.choice([1, 1, 2, 3]), dilation, before, after)
        )
    kernel, strides, dilations, before, after = zip(*axes, strict=True)
    attrs = {"strides": strides, "pads_begin": before, "pads_end": after}
    attrs |= {"dilations": dilations} if dilated else {}
    attrs["auto_pad"] = g.choice(["None"] * 5 + ["VALID", "SAME_UPPER", "SAME_LOWER"])
    return attrs | {"data_format": data_format}, kernel, channels


def filters(g, x, family):
    """Attributes, weights shape and output channels of a forward convolution of `x`."""
    transposed = family == "ConvTranspose"
    attrs, kernel, channels = window(g, x, transposed=transposed)
    groups = g.choice([1, 1, channels, divisor(g, channels)])
    per_group = (
        g.choice([1, 1, 2]) if groups > 4 else g.size(math.prod(x.shape) // channels * groups)
    )
    pair = [channels, per_group] if transposed else [per_group * groups, channels // groups]
    layout = g.choice(["XOI", "IOX"] if transposed else ["XIO", "OIX"])
    shape = [*kernel, *pair[::-1]] if layout[0] == "X" else [*pair, *kernel]
    return attrs | {"groups": groups, "weights_format": layout}, shape, per_group * groups


@recipe("Convolution ConvTranspose", SPATIAL)
def convolution(g, kind, x, weights=None):
    attrs, shape, channels = filters(g, x, kind)
    if kind == "ConvTranspose" and g.chance(0.3):
        attrs["output_padding"] = [g.randrange(stride) for stride in attrs["strides"]]
    w = weights(shape) if weights else g.new(shape, constant=0.7)
    return g.op(kind, x, w, *([g.new([channels], x.dtype)] if g.chance() else []), **attrs)


@recipe("ConvolutionBackwardData ConvolutionBackwardWeights", SPATIAL)
@recipe("ConvTransposeBackwardData ConvTransposeBackwardWeights", SPATIAL)
def convolution_backward(g, kind, x):
    family, wanted = kind.split("Backward")
    attrs, shape, _ = filters(g, x, family)
    dy = g.operand(result_shape(family, [x.shape, shape], **attrs))
    if wanted == "Weights":
        return g.op(kind, x, dy, weights_shape=shape, **attrs)
    attrs |= {"dst_shape": x.shape} if family == "Convolution" else {}
    return g.op(kind, dy, g.new(shape), **attrs)


@recipe("MaxPool AvgPool MaxPoolBackward AvgPoolBackward", SPATIAL)
def pooling(g, kind, x):
    attrs, kernel, _ = window(g, x, dilated=kind.startswith("Max"))
    attrs |= {"kernel": kernel} | ({"exclude_pad": g.chance()} if kind.startswith("Avg") else {})
    if not kind.endswith("Backward"):
        return g.op(kind, x, rounding_type=g.choice(["floor", "floor", "ceil"]), **attrs)
    dy = g.operand(result_shape(kind.removesuffix("Backward"), [x.shape], **attrs))
    if kind == "MaxPoolBackward":
        return g.op(kind, x, dy, **attrs)
    return g.op(kind, dy, src_shape=x.shape, **attrs)


@recipe("Interpolate InterpolateBackward", SPATIAL)
def interpolate(g, kind, x):
    data_format, _ = any_format(g, x)
    sizes = x.shape[2:] if data_format == "NCX" else x.shape[1:-1]
    linear = ["linear", "bilinear", "trilinear"][len(sizes) - 1]
    attrs = {"mode": g.choice(["nearest", linear]), "data_format": data_format}
    attrs["coordinate_transformation_mode"] = g.choice(["half_pixel"] * 3 + ["align_corners"])
    if g.chance():
        attrs["sizes"] = [g.randint(1, n + 3) for n in sizes]
    else:
        attrs["scales"] = [g.choice([1.0, 1.5, 2.0, 0.5 if n > 1 else 3.0]) for n in sizes]
    if kind == "Interpolate":
        return g.op(kind, x, **attrs)
    return g.op(kind, x, g.operand(result_shape("Interpolate", [x.shape], **attrs)), **attrs)


@recipe("SoftMax LogSoftmax LogSumExp SoftMaxBackward LogSoftmaxBackward", SOME_AXIS)
def softmax(g, kind, x):
    axis = -1 if g.chance() else any_axis(g, x)
    if kind.endswith("Backward"):
        return g.op(kind, x, g.new(x.shape), axis=axis)
    if kind == "SoftMax" and g.chance(0.3):
        return g.multi_op(kind, x, dtypes=[g.dtype, "f32"], axis=axis, mode="inf_as_zero")[0]
    return g.op(kind, x, axis=axis)


def vectors(g, count, shape):
    return [g.new(shape, "f32", constant=0.6) for _ in range(count)]


def any_epsilon(g):
    return g.choice([1e-5, 1e-3, 0.1])


@recipe("BatchNormInference BatchNormForwardTraining BatchNormTrainingBackward", CHANNELS)
def batch_norm(g, kind, x):
    data_format, channels = any_format(g, x)
    attrs = {"epsilon": any_epsilon(g), "data_format": data_format}
    if kind == "BatchNormInference":
        return g.op(kind, x, *vectors(g, 4, [channels]), **attrs)
    if kind == "BatchNormForwardTraining":
        attrs["momentum"] = g.choice([0.1, 0.9])
        return g.op(kind, x, *vectors(g, g.choice([2, 4, 4]), [channels]), **attrs)
    return g.op(kind, x, g.operand(x.shape), *vectors(g, g.choice([2, 3, 3]), [channels]), **attrs)


@recipe("LayerNorm LayerNormBackward RMSNorm RMSNormBackward", (2, 3, 4))
def layer_norm(g, kind, x):
    axis, affine = -1 if g.chance(0.7) else any_axis(g, x), g.chance(0.7)
    attrs, row = {"begin_norm_axis": axis, "epsilon": any_epsilon(g)}, x.shape[axis:]
    if kind == "RMSNorm":
        return g.op(kind, x, *vectors(g, affine, row), **attrs)
    if kind == "RMSNormBackward":
        return g.op(kind, x, g.operand(x.shape), *vectors(g, affine, row), **attrs)
    attrs["use_affine"] = affine
    if kind == "LayerNorm":
        return g.op(kind, x, *vectors(g, 2 * affine, row), keep_stats=g.chance(), **attrs)
    statistics = vectors(g, 2, x.shape[:axis])
    return g.op(kind, x, g.operand(x.shape), *statistics, *vectors(g, 2 * affine, row), **attrs)


@recipe("GroupNorm GroupNormBackward", (3, 4, 5))
def group_norm(g, kind, x):
    (data_format, channels), affine = any_format(g, x), g.chance(0.7)
    attrs = {"groups": divisor(g, channels), "epsilon": any_epsilon(g), "keep_stats": g.chance()}
    operands = vectors(g, 2 * affine, [channels])
    if kind == "GroupNormBackward":
        del attrs["keep_stats"]
        operands = [g.operand(x.shape), *vectors(g, 2, [x.shape[0], attrs["groups"]]), *operands]
    return g.op(kind, x, *operands, use_affine=affine, data_format=data_format, **attrs)


@recipe("ReduceSum ReduceMean ReduceProd ReduceMax ReduceMin ReduceL1 ReduceL2", SOME_AXIS)
def reduction(g, kind, x):
    rank = len(x.shape)
    axes = [axis - rank * g.chance(0.3) for axis in g.sample(range(rank), g.randint(1, rank))]
    return g.op(kind, x, axes=axes[:1] if g.chance() else axes, keep_dims=g.chance())


def static_scales(g, shape, dtype, unit=0.03, per_channel=0.3):
    axis = g.randrange(len(shape)) if shape and g.chance(per_channel) else None
    count = 1 if axis is None else shape[axis]
    attrs = {"scales": [unit * g.choice([0.5, 1.0, g.uniform(0.5, 1.5)]) for _ in range(count)]}
    attrs |= {} if axis is None else {"qtype": "per_channel", "axis": axis}
    if dtype.startswith("f8"):
        return attrs
    middle = g.choice([0, 120]) if dtype == "u8" else 0
    return attrs | {"zps": [middle + g.choice([0, 0, 3]) * (axis is None)] * count}


def requantized(g, x, dtype):
    attrs = static_scales(g, x.shape, dtype, per_channel=0.1)
    return g.op("Dequantize", g.op("Quantize", g.cast(x, "f32"), dtype=dtype, **attrs), **attrs)


@recipe("Quantize Dequantize")
def static_quantization(g, kind, x):
    dtype = g.choice(["s8", "u8", "s8", "u8", "f8_e4m3", "f8_e5m2"])
    attrs = static_scales(g, x.shape, dtype)
    if kind == "Dequantize":
        y = g.op(kind, g.new(x.shape, dtype), **attrs)
        return y if g.small else g.op("Add", x, y)
    if g.small or g.chance(0.3):
        g.op(kind, g.cast(x, "f32"), dtype=dtype, **attrs)
        return x
    return requantized(g, x, dtype)


def compressed(g, shape, dtype):
    """A DynamicDequantize of new inputs."""
    stored = g.choice(["s8", "u8", "s4", "u4"])
    attrs, scales = {"qtype": "per_tensor"}, [1]
    if len(shape) > 1 and g.chance(0.6):
        groups, axis = [1] * len(shape), g.choice([-1, -2])
        groups[axis] = divisor(g, shape[axis])
        attrs = {"qtype": "per_group", "group_shape": groups}
        scales = [n // size for n, size in zip(shape, groups, strict=True)]
    elif shape and g.chance():
        attrs = {"qtype": "per_channel", "axis": g.randrange(len(shape))}
        scales = [shape[attrs["axis"]]]
    operands = [(shape, stored), (scales, dtype), (scales, g.choice([stored, "s32"]))]
    constant = g.choice([0, 1])
    inputs = [g.new(*operand, constant=constant) for operand in operands[: g.choice([2, 3])]]
    return g.op("DynamicDequantize", *inputs, **attrs)


@recipe("DynamicDequantize")
def dynamic_dequantize(g, kind, x):
    y = compressed(g, x.shape, g.dtype)
    return y if g.small else x * y


@recipe("DynamicQuantize")
def dynamic_quantize(g, kind, x):
    axis = g.randrange(len(x.shape)) if x.shape and g.chance() else None
    attrs = {} if axis is None else {"qtype": "per_channel", "axis": axis}
    shape = [1 if axis is None else x.shape[axis]]
    operands = [g.new(shape, "f32"), g.new(shape, "s32")][: g.choice([1, 2])]
    q = g.op(kind, g.cast(x, "f32"), *operands, dtype=g.choice(["s8", "u8"]), **attrs)
    return x if g.small else g.op("DynamicDequantize", q, *operands, **attrs)


@recipe("TypeCast")
def type_cast(g, kind, x):
    return x.astype(g.choice(["bf16", "f16"]) if g.dtype == "f32" else "f32")


@recipe("Dropout", SOME_AXIS)
def dropout(g, kind, x):
    x = g.op("ReLU", x) if g.small else x  # oneDNN runs Dropout only behind another op
    operands = [g.new([], dtype, constant=0) for dtype in ("s64", "s64", "f32")]
    dtypes = [g.dtype, "u8"][: 1 if g.small else g.choice([1, 2])]
    return g.multi_op(kind, x, *operands, dtypes=dtypes)[0]


@recipe("Concat", SOME_AXIS)
def concat(g, kind, x):
    axis, parts = any_axis(g, x), [x]
    for _ in range(g.randint(1, 2)):
        shape = list(x.shape)
        shape[axis] = g.randint(1, shape[axis])
        parts.append(g.operand(shape))
    return g.op(kind, *g.sample(parts, len(parts)), axis=axis)


@recipe("StaticReshape")
def reshape(g, kind, x):
    shape, rest = [], math.prod(x.shape)
    for _ in range(g.randint(0, 3)):
        shape.append(divisor(g, rest))
        rest //= shape[-1]
    kept = [0 if x.shape[i : i + 1] == (n,) else n for i, n in enumerate(shape)]
    return g.op(kind, x, shape=[*kept, g.choice([rest, -1])], special_zero=True)


@recipe("StaticTranspose Reorder", SOME_AXIS)
def permute(g, kind, x):
    order = g.order(len(x.shape))
    return g.builder.reorder(x, order) if kind == "Reorder" else x.transpose(*order)


@recipe("Broadcast")
def broadcast(g, kind, x):
    return g.op(kind, x, shape=[g.randint(1, 3), *x.shape])


@recipe("Constant")
def constant(g, kind, x):
    number = g.op(kind, dtype=x.dtype, value=g.choice(["0.5", "-3"]), shape=x.shape[-1:])
    return g.op("Multiply", x, number)


@recipe("GenIndex", SOME_AXIS)
def gen_index(g, kind, x):
    index = g.op(kind, x, axis=any_axis(g, x))
    return x if g.small else g.op("Add", x, index, dtype=g.dtype)


@recipe("Slice Split", SOME_AXIS)
def slices(g, kind, x):
    axis = any_axis(g, x)
    size = x.shape[axis]
    first, last = sorted(g.randrange(size) for _ in range(2))
    if kind == "Split":
        return g.choice(g.multi_op(kind, x, axis=axis, sizes=[first, size - first][not first :]))
    step = g.choice([1, 1, 1, 2, 3, -1, -2])
    start, end = (first, last + 1) if step > 0 else (last, first - 1 - size)
    return g.op(kind, x, axes=[axis], starts=[start], ends=[end], steps=[step])


@recipe("Pad", SOME_AXIS)
def pad(g, kind, x):
    def amounts(*choices):
        return [g.choice(choices) if n > 2 and g.chance(0.4) else 0 for n in x.shape]

    attrs = {"pads_begin": amounts(-1, 1, 2, 8), "pads_end": amounts(-1, 1, 3)}
    attrs |= {"pads_between": amounts(1, 2)} if g.chance(0.3) else {}
    return g.op(kind, x, *[g.new([])][: g.chance()], **attrs)


@recipe("DynamicSlice DynamicUpdateSlice", SOME_AXIS)
def dynamic_slices(g, kind, x):
    axes = g.sample(range(len(x.shape)), g.randint(1, min(2, len(x.shape))))
    shape = [g.randint(1, n) if axis in axes else n for axis, n in enumerate(x.shape)]
    starts = [g.new([], "s32") for _ in axes]
    if kind == "DynamicSlice":
        return g.op(kind, x, *starts, axes=axes, sizes=[shape[axis] for axis in axes])
    return g.op(kind, x, g.operand(shape), *starts, axes=axes)


@recipe("Gather Scatter", SOME_AXIS)
def gather(g, kind, x):
    axis = g.randrange(len(x.shape))
    shared, count = g.randint(0, axis), g.randint(1, min(2, len(x.shape) - axis))
    picks = [g.randint(1, 2 * x.shape[axis] ** g.chance()) for _ in range(g.randint(0, 1))]
    dtype = g.choice(["s32", "s32", "s64"])
    indices = [g.new([*x.shape[:shared], *picks], dtype) for _ in range(count)]
    attrs = {"axis": axis, "batch_dims": shared, "from_end": g.chance()}
    if kind == "Gather":
        return g.op(kind, x, *indices, mode=g.choice(["clip", "zero", "fill"]), **attrs)
    updates = g.operand([*x.shape[:axis], *picks, *x.shape[axis + count :]])
    attrs |= {"reduction": "add" if picks else "set", "mode": g.choice(["drop", "clip"])}
    return g.op(kind, x, updates, *indices, **attrs)


@recipe("TopK ArgMax CumSum Sort", SOME_AXIS)
def along_an_axis(g, kind, x):
    axis = any_axis(g, x)
    if kind == "CumSum":
        return g.op(kind, x, axis=axis, reverse=g.chance())
    if kind == "Sort":
        return g.multi_op(kind, x, dtypes=[x.dtype], axis=axis)[0]
    if kind == "TopK":
        return g.multi_op(kind, x, dtypes=[g.dtype], axis=axis, k=g.randint(1, x.shape[axis]))[0]
    return g.op(kind, g.new(x.shape), axis=axis, smallest=g.chance()).astype(g.dtype)


@recipe("Rotary RotaryBackward", SOME_AXIS)
def rotary(g, kind, x):
    x = g.op("Concat", x, g.operand(x.shape), axis=-1) if x.shape[-1] % 2 else x
    shape = [*broadcastable(g, x.shape[:-1]), x.shape[-1] // g.choice([1, 2])]
    return g.op(kind, x, g.new(shape), g.new(shape), interleaved=g.chance())


@recipe("attention", (3, 4), MOTIFS)
def attention(g, _, q):
    *batch, queries, depth = q.shape
    keys = g.size(math.prod(batch) * max(queries, depth) // 4)
    shared, flipped = [n if g.chance(0.8) else 1 for n in batch], g.chance()
    k = g.new([*shared, keys, depth] if flipped else [*shared, depth, keys], constant=0)
    dtype = g.choice([g.dtype, "f32"])
    scores = g.op("MatMul", q, k, transpose_b=flipped, dtype=dtype)
    if g.chance(0.8):
        scores = g.op(g.choice(["Multiply", "Divide"]), scores, g.new([1]), dtype=dtype)
    mask_shape = [n if g.chance() else 1 for n in scores.shape[:-1]] + [keys]
    match g.choice(["none", "added", "selected", "causal"]):
        case "added":
            scores = g.op("Add", scores, g.new(mask_shape), dtype=dtype)
        case "selected":
            scores = g.op("Select", g.new(mask_shape, "boolean"), g.new([1], dtype), scores)
        case "causal":
            row, column = (g.op("GenIndex", scores, axis=axis) for axis in (-2, -1))
            if g.chance():
                row = row + g.new([1], "s32") - g.new([1], "s32")
            scores = g.op("Select", row >= column, scores, g.new([1], dtype))
    mode = g.choice(["none", "inf_as_zero"])
    weights = g.op("SoftMax", scores, axis=-1, mode=mode, dtype=g.dtype)
    return weights @ g.new([*shared, keys, depth if g.chance(0.7) else g.size(keys)], constant=0)


@recipe("gated MLP", (2, 3), MOTIFS)
def gated_mlp(g, _, x):
    depth = x.shape[-1]
    width, narrow = g.size(math.prod(x.shape[:-1])), g.chance(0.4)

    def weights(*shape):
        return compressed(g, shape, g.dtype) if narrow else g.new(shape, constant=0.8)

    gate = x @ weights(depth, width)
    gate = gate * g.op("Sigmoid", gate) if g.chance() else g.op("GELU", gate)
    return (gate * (x @ weights(depth, width))) @ weights(width, depth)


@recipe("residual norm", (2, 3), MOTIFS)
def residual_norm(g, _, x):
    return layer_norm(g, g.choice(["LayerNorm", "RMSNorm"]), x + g.operand(x.shape))


@recipe("convolution block", (4,), MOTIFS)
def convolution_block(g, _, x):
    y = convolution(g, "Convolution", x)
    y = batch_norm(g, "BatchNormInference", y) if g.chance() else y
    y = y + g.operand(y.shape) if g.chance() else y
    return unary(g, g.choice(["ReLU", "Clamp", "HardSwish"]), y)


@recipe("int8 layer", (2, 3, 4), MOTIFS)
def int8_layer(g, _, x):
    def weights(shape):
        attrs = static_scales(g, shape, "s8", unit=0.002)
        return g.op("Dequantize", g.new(shape, "s8", constant=0.8), **attrs)

    x = requantized(g, x, g.choice(["u8", "s8"]))
    if len(x.shape) == 4:
        y = convolution(g, "Convolution", x, weights)
    else:
        y = x @ weights([x.shape[-1], g.size(math.prod(x.shape[:-1]))])
    return requantized(g, g.op("ReLU", y) if g.chance() else y, g.choice(["u8", "s8"]))
