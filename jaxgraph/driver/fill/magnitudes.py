"""Chooses each input's magnitude, so that every op's result comes out near its goal.

One pass in graph order estimates the size of each tensor. An input stays free through casts,
reshapes and quantization, until the first op that computes with it settles its size.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import ml_dtypes

from jaxgraph.driver.fill.draw import Fill
from jaxgraph.driver.fill.goals import find_goals
from jaxgraph.graph import DType, Graph, Op, Tensor
from jaxgraph.ops import inputs_with_role, reduction_length, traits_of
from jaxgraph.ops.opaque import Equation, equation_of
from jaxgraph.ops.quantize import room, usual_scale, usual_zero_point
from jaxgraph.ops.sizes import Sign

LARGEST_UNASKED = 256.0  # what a quantized product may reach when nothing downstream minds
FLOAT_RANGES = {DType.f16: (1e-3, 1e3), DType.f8_e4m3: (0.1, 64.0), DType.f8_e5m2: (0.01, 1e3)}


@dataclass(frozen=True)
class Free:
    """A tensor that is `gain` times an input whose size is still open."""

    source: Tensor
    gain: float
    least: float  # the bounds on this tensor's root mean square
    most: float
    quantized: bool
    centre: float = 0.0

    @property
    def natural(self) -> float:
        return self.most if self.quantized else 1.0

    def times(self, factor: float) -> "Free":
        gain, least, most = self.gain * factor, self.least * factor, self.most * factor
        return replace(self, gain=gain, least=least, most=most)


def choose_fills(graph: Graph) -> dict[int, Fill]:
    planner = _SizeSolver(graph)
    for op in graph.ops:
        planner.visit(op)
    for tensor in (*graph.outputs, *graph.inputs):
        planner.settle(tensor)
    return planner.fills


def _free(tensor: Tensor) -> Free:
    if tensor.dtype.is_integer:
        return Free(tensor, 1.0, 0.15, room(tensor.dtype), quantized=True)
    return Free(tensor, 1.0, *FLOAT_RANGES.get(tensor.dtype, (1e-12, 1e12)), quantized=False)


class _SizeSolver:
    def __init__(self, graph: Graph) -> None:
        self.goals = find_goals(graph)
        self.free = {t.id: _free(t) for t in graph.inputs}
        self.fills: dict[int, Fill] = {}
        self.rms: dict[int, float] = {}
        self.one_signed = {t.id for t in graph.inputs if t.dtype in (DType.u8, DType.u4)}

    def is_open(self, tensor: Tensor) -> bool:
        return tensor.id in self.free and self.free[tensor.id].source.id not in self.fills

    def settle(
        self, tensor: Tensor, rms: float | None = None, sign: Sign = "any", lift: float = 0.0
    ) -> float:
        """The tensor's size: `rms` if it was still open, as nearly as its type allows."""
        if not (free := self.free.get(tensor.id)):
            return self.rms[tensor.id]
        if self.is_open(tensor):
            goal = self.goals[tensor.id]
            size = min(max(rms or goal.rms or free.natural, free.least), free.most) / free.gain
            centre = free.centre + (0 if free.quantized or goal.sign != "any" else lift * size)
            sign = sign if goal.sign == "any" or sign == "positive" else goal.sign
            self.fills[free.source.id] = Fill(size, sign, centre)
        return self.fills[free.source.id].rms * free.gain

    def visit(self, op: Op) -> None:
        if not op.inputs:
            self.rms |= {t.id: 1.0 for t in op.outputs}
            return
        result, first = op.outputs[0], op.inputs[0]
        sign = traits_of(op).sign
        if sign == "non_negative" or (sign == "kept" and first.id in self.one_signed):
            self.one_signed.add(result.id)
        if self.is_open(first) and (free := self._still_free(op)):
            self.free[result.id] = free
            return
        size = self._result_size(op, self.goals[result.id].rms)
        for tensor in op.inputs:
            self.settle(tensor)
        self.rms |= {t.id: min(max(size, 1e-12), 1e12) for t in op.outputs}

    def _still_free(self, op: Op) -> Free | None:
        data, result = op.inputs[0], op.outputs[0]
        free, traits = self.free[data.id], traits_of(op)
        if traits.moves:
            return free
        if traits.converts == "quantize" and traits.has_static_scales:
            most = room(result.dtype, usual_zero_point(op))
            return replace(free.times(1 / usual_scale(op)), least=0.3, most=most, quantized=True)
        if traits.converts == "dequantize" and traits.has_static_scales:
            if free.source.dtype.is_integer:
                free = self._centred(op, free, usual_zero_point(op))
            return free.times(usual_scale(op))
        if traits.converts == "dequantize" and self.is_open(scales := op.inputs[1]):
            if free.source.dtype.is_integer:
                self.free[data.id] = self._centred(op, free, self._zero_points(op, data.dtype))
            goal = self.goals[result.id]
            self.goals[result.id] = replace(goal, sign="positive")  # it is the scales that are open
            return self.free[scales.id].times(self.settle(data))
        return None

    def _centred(self, op: Op, free: Free, zero_point: int) -> Free:
        most = room(free.source.dtype, zero_point)
        if zero_point > most:
            self.one_signed.discard(op.outputs[0].id)
        return replace(free, centre=zero_point, most=most)

    def _zero_points(self, op: Op, dtype: DType) -> int:
        """Put run-time zero points near the middle of `dtype`, and say where that is."""
        if len(op.inputs) < 3 or op.inputs[2].id not in self.free or not dtype.is_integer:
            return 0
        source = self.free[op.inputs[2].id].source
        data, own = (ml_dtypes.iinfo(d.numpy) for d in (dtype, op.inputs[2].dtype))
        middle = min((data.min + data.max + 1) // 2, own.max - 3)
        return int(self.fills.setdefault(source.id, Fill(2.0, centre=middle)).centre)

    def _result_size(self, op: Op, goal: float | None) -> float:
        traits, first = traits_of(op), op.inputs[0]
        if traits.product:
            return self._product(op, goal)
        if (equation := equation_of(op)) and equation.bodies:
            return self._loop(op, equation)
        if terms := inputs_with_role(op, "term", "subtrahend", "compared"):
            return traits.gives(op, self._sum(terms, goal))
        if "factor" in traits.roles:
            return self._scaling(op, goal)
        if traits.normalizes:
            return self._norm_gradient(op) if traits.gradient_of else self._norm(op, goal or 1.0)
        if "scale" in traits.roles:
            return self._dynamic_conversion(op, goal)
        if traits.growth:
            gain = traits.growth(reduction_length(op), first.id in self.one_signed)
            return gain * self.settle(first, min(1.0, (goal or LARGEST_UNASKED) / gain))
        for slope in inputs_with_role(op, "slope"):
            self.settle(slope, 0.4, "nonzero")
        return traits.gives(op, self.settle(first))

    def _loop(self, op: Op, equation: Equation) -> float:
        """Its weights get the size that its body asks for. Larger ones would make it chaotic."""
        for body, positions in zip(equation.bodies, equation.invariants, strict=True):
            fills = choose_fills(body.graph)
            for position, inner in zip(positions, body.graph.inputs, strict=False):
                self.settle(op.inputs[position], fills[inner.id].rms, fills[inner.id].sign)
        return 1.0

    def _product(self, op: Op, goal: float | None) -> float:
        a, b = op.inputs[:2]
        if not self.is_open(b):
            a, b = b, a  # b absorbs whatever a leaves to do
        count = reduction_length(op)
        adds_up = {a.id, b.id} <= self.one_signed
        gain = max(math.sqrt(count), 0.6 * count if adds_up else 0)
        sizes = [self.free[t.id].natural if self.is_open(t) else self.settle(t) for t in (a, b)]
        natural, quantized = gain * math.prod(sizes), self.is_open(b) and self.free[b.id].quantized
        goal = goal or (min(natural, LARGEST_UNASKED) if quantized else 1.0)
        gain *= self.settle(a, sizes[0] * math.sqrt(goal / natural) if quantized else sizes[0])
        size = gain * self.settle(b, goal / gain)
        for bias in op.inputs[2:]:
            self.settle(bias, size / 2)
        return size

    def _sum(self, terms: Sequence[Tensor], goal: float | None) -> float:
        """Give open terms about the size of the others, so that each one matters."""
        known = max((self.settle(t) for t in terms if not self.is_open(t)), default=0.0)
        naturals = [self.free[t.id].natural for t in terms if self.is_open(t)]
        size = 0.7 * min(known or goal or min(naturals), goal or LARGEST_UNASKED)
        first, *others = [self.settle(t, size) for t in terms]
        # Means add up in full. An estimate that fell short would compound along a residual chain.
        leaning = any(t.id in self.one_signed and t.id not in self.free for t in terms)
        second = max(others, default=0.0)
        return first + second if leaning else math.hypot(first, second)

    def _scaling(self, op: Op, goal: float | None) -> float:
        a, b = op.inputs
        if "divisor" in traits_of(op).roles:
            size = self.settle(a)
            return size / self.settle(b, size / (goal or size / 2), "nonzero")
        if not self.is_open(b) or (self.is_open(a) and a.size < b.size):
            a, b = b, a
        size = self.settle(a)
        if not goal and not 1e-2 < size < 1e2:
            goal = 1.0  # it has drifted
        usual = 0.5 if b.size == 1 else 1.0
        factor = goal / size if goal else usual
        return size * self.settle(b, factor, "nonzero")

    def _norm(self, op: Op, goal: float) -> float:
        size = self.settle(op.inputs[0], lift=0.5)  # a mean of zero would hide a missing centring
        self._statistics(op, size)
        for shift in inputs_with_role(op, "shift"):
            self.settle(shift, 0.4 * goal)
        gains = inputs_with_role(op, "gain")
        return self.settle(gains[0], 0.8 * goal, "nonzero") if gains else 1.0

    def _norm_gradient(self, op: Op) -> float:
        size = self.settle(op.inputs[0])
        self._statistics(op, size)
        return self.settle(inputs_with_role(op, "gradient")[0]) / size

    def _statistics(self, op: Op, size: float) -> None:
        for mean in inputs_with_role(op, "mean"):
            self.settle(mean, 0.3 * size)
        for variance in inputs_with_role(op, "variance"):
            self.settle(variance, size * size, "positive")

    def _dynamic_conversion(self, op: Op, goal: float | None) -> float:
        data, result, (scales,) = op.inputs[0], op.outputs[0], inputs_with_role(op, "scale")
        size = self.settle(data)
        if traits_of(op).converts == "dequantize":
            self._zero_points(op, data.dtype)
            return size * self.settle(scales, (goal or 1.0) / size, "positive")
        steps = 0.7 * room(result.dtype, self._zero_points(op, result.dtype))
        return size / self.settle(scales, size / steps, "positive")
