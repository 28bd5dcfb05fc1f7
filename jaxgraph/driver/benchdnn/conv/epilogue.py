"""A convolution's attributes as ops: scales, zero points, post-ops and the last rounding."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxgraph.driver import values
from jaxgraph.driver.benchdnn.conv import buffers
from jaxgraph.driver.benchdnn.conv.descriptor import Descriptor
from jaxgraph.driver.benchdnn.conv.quantities import Quantity, parse_mask
from jaxgraph.driver.benchdnn.conv.refusal import unimplemented
from jaxgraph.driver.benchdnn.conv.setup import ConvSetup, PostOp, parse_type
from jaxgraph.frontend import Builder, Value
from jaxgraph.graph import DType, Order
from jaxgraph.reference import Array

_PLAIN = {
    "abs": "Abs",
    "exp": "Exp",
    "log": "Log",
    "logistic": "Sigmoid",
    "mish": "Mish",
    "round": "Round",
    "sqrt": "Sqrt",
    "square": "Square",
    "tanh": "Tanh",
}
_BINARY = {
    "add": "Add",
    "sub": "Subtract",
    "mul": "Multiply",
    "div": "Divide",
    "max": "Maximum",
    "min": "Minimum",
}
_COMPARISONS = ("ge", "le", "gt", "lt", "eq", "ne")
_EXACT = {"sum", "relu", "abs", "round", "clip", "clip_v2", "add", "sub", "max", "min", "select"}
_ARGUMENTS = {"prelu": buffers.WEIGHTS, "condition": buffers.SRC_2}
_CHANNEL_FACTORS = (1.0, 0.5, 2.0, 1.0, 0.25)


class EpilogueBuilder:
    def __init__(self, builder: Builder, descriptor: Descriptor, setup: ConvSetup) -> None:
        self.builder, self.descriptor, self.setup = builder, descriptor, setup
        self.fixed: dict[int, Array] = {}  # the inputs whose values the knobs decide
        self.arguments: dict[int, Value] = {}  # the post-ops' inputs, by oneDNN's argument id
        self.exact = True  # whether f32 holds every step exactly, given small integers
        self.gain = 1.0  # by how much the scales multiply a sum
        self.late_scales: list[str] = []  # the operands whose scales multiply the sums instead
        self._position = 0  # of the post-op in hand

    @property
    def has_work(self) -> bool:
        setup = self.setup
        scaled = "dst" in setup.scales or "dst" in setup.zero_points or setup.old.output_scale
        return bool(setup.all_post_ops or scaled or self.late_scales)

    def dequantize(self, x: Value, name: str) -> Value:
        scale, zero_point = self._scale(name), self.setup.zero_points.get(name)
        is_weights, deconv = name == "wei", self.descriptor.deconv
        # No one axis of a grouped deconvolution's weights runs over the result's channels.
        lacks_axis = is_weights and deconv and self.descriptor.groups > 1
        if zero_point and (x.dtype.bits > 8 or (lacks_axis and zero_point.varies)):
            raise unimplemented(f"this zero point on {name} of type {x.dtype}")
        self.gain *= scale.value
        if name in self.setup.scales and (x.dtype.bits > 8 or (lacks_axis and scale.varies)):
            if scale.varies and not is_weights:
                raise unimplemented(f"a scale for each channel of {x.dtype} data")
            self.late_scales.append(name)
            scale = Quantity(1.0)
        if x.dtype.bits > 8:
            return x
        axis = 0 if is_weights and not deconv else 1
        return self.builder.op("Dequantize", x, **self._quantization(x, name, axis, scale))

    def scale_sums(self, y: Value, bias: Value | None) -> Value:
        """Apply the `late_scales`, and then the bias, which they must not multiply."""
        for name in self.late_scales:
            y = y * self._constant(y, self._scales(self._scale(name), name, y.shape[1]))
        if bias is None:
            return y
        return self.builder.op("BiasAdd", y, self._widened(bias), data_format="NCX")

    def finish(self, y: Value, dtype: DType, order: Order | None) -> Value:
        """Apply the output scale and the post-ops to a forward result, and store it as `dtype`."""
        if scale := self.setup.old.output_scale:
            self.gain *= scale.value
            y = y * self._constant(y, self._scales(scale, "dst", y.shape[1]))
        for position, post_op in enumerate(self.setup.all_post_ops):
            self._position = position
            y = self._post_op(y, post_op, dtype, order)
        scale = self._scale("dst")
        self.gain /= scale.value or 1.0
        rounds_down = self.setup.old.round_down and dtype.is_integer
        if dtype.bits <= 8 and not rounds_down:
            quantization = self._quantization(y, "dst", 1, scale)
            return self.builder.op("Quantize", y, dtype=dtype, **quantization)
        if "dst" in self.setup.scales:
            y = y / self._constant(y, self._scales(scale, "dst", y.shape[1]))
        if zero_point := self.setup.zero_points.get("dst"):
            y = y + self._constant(y, self._zero_points(zero_point, "dst", y.shape[1]))
        return self.convert(self._floor(y) if rounds_down else y, dtype)

    def convert(self, y: Value, dtype: DType) -> Value:
        if dtype.bits <= 8:
            return self.builder.op("Quantize", y, dtype=dtype, scales=[1.0])
        return y if y.dtype == dtype else y.astype(dtype)

    def _post_op(self, y: Value, post_op: PostOp, dtype: DType, order: Order | None) -> Value:
        name = post_op.name.removeprefix("eltwise_").removeprefix("binary_").removesuffix("_dst")
        self.exact &= name in _EXACT
        if name == "sum":
            return self._sum(y, post_op.arguments, dtype, order)
        if name in _BINARY or name in _COMPARISONS:
            type_name, policy = (*post_op.arguments, *("f32", "common")[len(post_op.arguments) :])[
                :2
            ]
            other = self._operand(y, name, parse_type(type_name), policy, order)
            if name in _BINARY:
                return self.builder.op(_BINARY[name], y, other)
            return self._comparison(name, y, other)
        if name == "prelu":
            slope = self._operand(y, name, DType.f32, (*post_op.arguments, "common")[0], order)
            return self.builder.op("PReLU", y, slope, data_format="NCX")
        if name == "select":
            return self._select(y, post_op.arguments, order)
        if name == "dw" or name.startswith("dw_"):
            raise unimplemented("the fused depthwise post-op")
        numbers = [values.number(text) for text in post_op.arguments]
        alpha, beta, scale = (*numbers, *(0.0, 0.0, 1.0)[len(numbers) :])[:3]
        self.exact &= name != "relu" or _is_power_of_two(alpha or 1.0)
        return self._times(self._eltwise(y, name, alpha, beta), scale)

    def _eltwise(self, y: Value, name: str, alpha: float, beta: float) -> Value:
        op = self.builder.op
        match name:
            case "relu":
                return op("LeakyReLU", y, alpha=alpha) if alpha else op("ReLU", y)
            case "elu":
                return op("Elu", y, alpha=alpha)
            case "gelu" | "gelu_tanh" | "gelu_erf":
                return op("GELU", y, mode="gelu_erf" if name == "gelu_erf" else "gelu_tanh")
            case "clip" | "clip_v2":
                return op("Clamp", y, min=alpha, max=beta)
            case "brelu" | "bounded_relu":
                return op("Clamp", y, min=0.0, max=alpha)
            case "srelu" | "soft_relu":
                return op("SoftPlus", y, beta=alpha or 1.0)
            case "linear":
                return self._times(y, alpha) + self._constant(y, [beta])
            case "pow":
                return self._times(y**beta, alpha)
            case "swish":
                return y * op("Sigmoid", self._times(y, alpha))
            case "hardsigmoid":
                return op("HardSigmoid", y, alpha=alpha, beta=beta)
            case "hardswish":
                return y * op("HardSigmoid", y, alpha=alpha, beta=beta)
        if name not in _PLAIN:
            raise unimplemented(f"the post-op {name!r}")
        return op(_PLAIN[name], y)

    def _sum(self, y: Value, arguments: Sequence[str], dtype: DType, order: Order | None) -> Value:
        scale, zero_point, type_name = (*arguments, *("1", "0", dtype)[len(arguments) :])[:3]
        stored = self.builder.input("sum", y.shape, parse_type(type_name), order=order)
        self.arguments[buffers.DST] = stored
        earlier = self._widened(stored)
        if shift := values.number(zero_point):
            earlier = earlier - self._constant(y, [shift])
        return y + self._times(earlier, values.number(scale))

    def _operand(
        self, y: Value, name: str, dtype: DType, policy: str, order: Order | None
    ) -> Value:
        mask = parse_mask(policy)
        shape = [size if mask >> axis & 1 else 1 for axis, size in enumerate(y.shape)]
        operand = self.builder.input(name, shape, dtype, order=order)
        argument = _ARGUMENTS.get(name, buffers.SRC_1)
        self.arguments[buffers.post_op_argument(self._position, argument)] = operand
        return self._widened(operand)

    def _select(self, y: Value, arguments: Sequence[str], order: Order | None) -> Value:
        """`DT[.POLICY]` describes what replaces `y` where a tensor of s8 is 0."""
        type_name, policy, *_ = (*(*arguments, "f32")[0].split("."), "common")
        other = self._operand(y, "select", parse_type(type_name), policy, order)
        condition = self._operand(y, "condition", DType.s8, "per_tensor", order)
        return self.builder.op("Select", abs(condition) >= self._constant(y, [1.0]), y, other)

    def _comparison(self, name: str, y: Value, other: Value) -> Value:
        yes, no = self._constant(y, [1.0]), self._constant(y, [0.0])
        if name in ("gt", "lt", "ne"):
            yes, no = no, yes
        if name in ("eq", "ne"):
            yes = self.builder.op("Select", other >= y, yes, self._spread(no, y))
        holds = y >= other if name in ("ge", "lt", "eq", "ne") else other >= y
        return self.builder.op("Select", holds, yes, self._spread(no, y))

    def _spread(self, constant: Value, y: Value) -> Value:
        """`constant` at the shape of `y`: Select takes its shape from the choices alone."""
        return self.builder.op("Clamp", y, min=0.0, max=0.0) + constant

    def _floor(self, y: Value) -> Value:
        nearest = self.builder.op("Round", y)
        return self.builder.op("Select", y >= nearest, nearest, nearest - self._constant(y, [1.0]))

    def _widened(self, x: Value) -> Value:
        if x.dtype.bits <= 8:
            return self.builder.op("Dequantize", x, scales=[1.0])
        return x if x.dtype == DType.f32 else x.astype("f32")

    def _times(self, y: Value, factor: float) -> Value:
        self.exact &= _is_power_of_two(factor)
        return y if factor == 1 else y * self._constant(y, [factor])

    def _constant(self, like: Value, per_channel: Sequence[float]) -> Value:
        shape = (1, len(per_channel), *(1,) * (len(like.shape) - 2))
        constant = self.builder.constant("", shape)
        self.fixed[constant.id] = np.array(per_channel, np.float32).reshape(shape)
        return constant

    def _scale(self, name: str) -> Quantity:
        return self.setup.scales.get(name, Quantity(1.0))

    def _scales(self, scale: Quantity, name: str, channels: int) -> list[float]:
        self.exact &= _is_power_of_two(scale.value)
        entries = self._entries(scale, name, channels)
        return [scale.value * _CHANNEL_FACTORS[n % len(_CHANNEL_FACTORS)] for n in entries]

    def _zero_points(self, zero_point: Quantity, name: str, channels: int) -> list[int]:
        return [int(zero_point.value) + n % 3 for n in self._entries(zero_point, name, channels)]

    def _entries(self, quantity: Quantity, name: str, channels: int) -> Sequence[int]:
        """Which of the quantity's values each channel takes; just one if they all share it."""
        mask = quantity.mask
        if mask == 0:
            return [0]
        is_grouped = name == "wei" and self.descriptor.g is not None
        if is_grouped and mask in (1, 2):  # the first axis is the group, and the second is within
            width = channels // self.descriptor.groups
            return [divmod(n, width)[mask - 1] for n in range(channels)]
        weights_mask = 0b11 if is_grouped else 0b01
        if mask not in (None, weights_mask if name == "wei" else 0b10):
            raise unimplemented(f"a scale or zero point along other axes than {name}'s channels")
        return range(channels)

    def _quantization(self, x: Value, name: str, axis: int, scale: Quantity) -> dict[str, Any]:
        scales = self._scales(scale, name, x.shape[axis])
        zero_point = self.setup.zero_points.get(name, Quantity(0))
        zps = self._zero_points(zero_point, name, x.shape[axis])
        count = max(len(scales), len(zps))
        return {
            "qtype": "per_channel" if count > 1 else "per_tensor",
            "axis": axis,
            "scales": (scales * count)[:count],
            "zps": (zps * count)[:count] if x.dtype.is_integer or any(zps) else (),
        }


def _is_power_of_two(value: float) -> bool:
    """And a moderate one, so that it cannot push a sum out of the mantissa."""
    return math.frexp(abs(value))[0] == 0.5 and 2**-4 <= abs(value) <= 2**4
