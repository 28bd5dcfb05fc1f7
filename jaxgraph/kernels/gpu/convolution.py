"""Convolutions in the forms that XLA's cuDNN rewriter takes."""

from collections.abc import Iterator

from jax import Array, lax
from jax.typing import DTypeLike

from jaxgraph.graph import DType, Op, Order
from jaxgraph.kernels.candidate import Candidate, Declined
from jaxgraph.kernels.gpu.scope import GpuScope, Values, make_step
from jaxgraph.ops.attributes import along_axis
from jaxgraph.ops.convolution import dimension_numbers
from jaxgraph.ops.windows import Window


def convolve(op: Op, x: Array, weights: Array, result: DTypeLike, padding: int = 0) -> Array:
    """`op` without its bias, in the operands' own type, and with `padding` around `x`."""
    window, axes = Window.of(op), dimension_numbers(op)
    pads = window.pads
    if padding or any(pad < 0 for pair in pads for pad in pair):
        by_axis = dict(zip(axes.lhs_spec[2:], pads, strict=True))
        widths = [(*by_axis.get(axis, (0, 0)), 0) for axis in range(x.ndim)]
        x, pads = lax.pad(x, x.dtype.type(padding), widths), [(0, 0)] * len(pads)
    return lax.conv_general_dilated(
        x,
        weights,
        window.strides,
        pads,
        rhs_dilation=window.dilations,
        dimension_numbers=axes,
        feature_group_count=op.attrs["groups"],
        preferred_element_type=result,
    )


def cudnn_weights_order(op: Op) -> Order:
    """Where cuDNN's tensor-core kernels want them: output channels, taps, input channels."""
    outputs, inputs, *taps = dimension_numbers(op).rhs_spec
    return (outputs, *taps, inputs)


def half_convolution(scope: GpuScope, op: Op) -> Iterator[Candidate]:
    """Without a route, both operands would be widened and the product would run in TF32.

    XLA fuses the bias into cuDNN's call. An activation stays outside, with whatever else follows:
    cuDNN's fused ReLU need not propagate NaN.
    """
    x, weights, *bias = op.inputs
    result, axes = op.outputs[0], dimension_numbers(op)
    if x.dtype not in (DType.bf16, DType.f16) or any(
        t.dtype != x.dtype for t in (weights, *bias, result)
    ):
        raise Declined("its tensors are not all bf16 or all f16; XLA calls cuDNN in f32")
    if weights.shape[axes.rhs_spec[1]] == 1:
        raise Declined("XLA fuses a depthwise convolution with its neighbours, and cuDNN does not")

    def compute(values: Values) -> list[Array]:
        y = convolve(op, values[x.id], values[weights.id], result.dtype.numpy)
        for tensor in bias:
            y += along_axis("bias", values[tensor.id], y.shape, axes.out_spec[1])
        return [y]

    step = make_step("cudnn_convolution", [op], op.inputs, [result], compute)
    yield Candidate(step.impl, (op,), x.dtype.bits / 8, lambda: [step])
