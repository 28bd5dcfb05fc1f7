"""How far a right implementation may lie from the reference.

Every op has a noise: the relative error that rounding may add to its result. It depends on the
op's kind, types and reduction length, and on whether Winograd's method may compute it.
"""

import itertools
import math
from dataclasses import dataclass
from typing import Literal

import ml_dtypes
import numpy as np

from jaxgraph import reference
from jaxgraph.graph import DType, Graph, Op
from jaxgraph.ops import reduction_length, traits_of
from jaxgraph.ops.attributes import channels
from jaxgraph.ops.opaque import equation_of
from jaxgraph.reference import Array

Winograd = bool | Literal["always"]  # as the option of that name

F32 = 2.0**-24  # half the distance from 1 to the next f32
BF16, F16 = 2.0**-9, 2.0**-12  # about the root mean square error of rounding to each
WINOGRAD = 4e-6  # of F(4x4, 3x3) in f32, and the budget for every other tile and kernel
NOISES_ALLOWED = 8.0
SUBNORMAL = float(np.finfo(np.float32).tiny)  # below this, results may be flushed to zero
SENTINEL = 1e30  # from here on a value is a stand-in for infinity, as in a finite mask
SAMPLE = 1 << 14

# Results in these types may be rounded, or kept in f32. All other types always round.
OPTIONAL_ROUNDING = {DType.bf16: BF16, DType.f16: F16}
NARROWED_OPERANDS = {"strict": 0.0, "bf16": BF16, "any": BF16, "f16": F16, "tf32": 2 * F16}


@dataclass(frozen=True)
class Noise:
    arithmetic: float = 0.0  # of f32 sums and approximations, beside the size of the result
    operands: float = 0.0  # of a product that may round its operands, beside each operand


def op_noise(graph: Graph, op: Op, winograd: Winograd) -> Noise:
    if (equation := equation_of(op)) and equation.bodies:
        inside = (relative_tolerances(body.graph, winograd).values() for body in equation.bodies)
        worst = max(itertools.chain(*inside), default=0.0) / NOISES_ALLOWED
        return Noise(worst * math.sqrt(equation.repeats))
    if reference.lookup(op).exact or all(t.dtype.is_integer for t in (*op.inputs, *op.outputs)):
        return Noise()
    count, traits = reduction_length(op), traits_of(op)
    arithmetic = F32 * math.sqrt(count + (16 if traits.cancels else 4))
    if not traits.product:
        return Noise(arithmetic)
    if may_use_winograd(op, winograd):
        arithmetic = math.hypot(arithmetic, WINOGRAD)
    narrow = OPTIONAL_ROUNDING.get(op.inputs[0].dtype, 0.0)
    if (mode := op.attrs.get("accumulation_mode", "strict")) in ("relaxed", "any", "f16"):
        partial_sums = F16 if mode == "f16" else narrow
        arithmetic = math.hypot(arithmetic, partial_sums * math.sqrt(count))
    # A neighbouring scale may be folded into a narrow operand, which rounds it anew.
    folded = narrow if len(graph.ops) > 1 else 0.0
    return Noise(arithmetic, max(folded, 0.0 if narrow else NARROWED_OPERANDS[graph.fpmath.mode]))


def may_use_winograd(op: Op, winograd: Winograd) -> bool:
    """Whether `op` is a convolution whose windows overlap, which is what the method gains from."""
    traits = traits_of(op)
    if equation := equation_of(op):
        inside = (each for body in equation.bodies for each in body.graph.ops)
        return any(may_use_winograd(each, winograd) for each in inside)
    if not winograd or not traits.convolves or traits.makes_weights:
        return False
    (data, weights, *_), attrs = op.inputs, op.attrs
    is_depthwise = 1 < attrs["groups"] == channels(data, op) == channels(op.outputs[0], op)
    if is_depthwise and winograd != "always":
        return False
    kernel = weights.shape[:-2] if attrs["weights_format"].startswith("X") else weights.shape[2:]
    ones = (1,) * len(kernel)
    axes = zip(kernel, attrs.get("dilations") or ones, attrs.get("strides") or ones, strict=True)
    return any((taps - 1) * dilation >= stride for taps, dilation, stride in axes)


def relative_tolerances(graph: Graph, winograd: Winograd = True) -> dict[int, float]:
    """For each tensor before its own rounding. Noises add in squares along the worst path."""
    before = {t.id: 0.0 for t in graph.inputs}
    after = dict(before)
    for op in graph.ops:
        own = op_noise(graph, op, winograd)
        inherited = max((after[t.id] for t in op.inputs), default=0.0)
        total = math.hypot(inherited, own.arithmetic, own.operands)
        for tensor in op.outputs:
            rounding = OPTIONAL_ROUNDING.get(tensor.dtype, 0.0) * may_round(op, tensor.dtype)
            before[tensor.id], after[tensor.id] = total, math.hypot(total, rounding)
    return {tensor_id: NOISES_ALLOWED * noise for tensor_id, noise in before.items()}


def may_round(op: Op, dtype: DType) -> bool:
    """Whether storing a result of `op` as `dtype` can change it."""
    kept = all(t.dtype in (dtype, DType.boolean) for t in op.inputs)
    return not (kept and reference.lookup(op).exact)


def half_step(values: Array, dtype: DType) -> Array:
    """The most that rounding f32 `values` to `dtype` moves them."""
    if not dtype.is_float:
        return np.asarray(0.5, np.float32)
    limits = ml_dtypes.finfo(dtype.numpy)
    power_of_two = (values.view(np.int32) & 0x7F800000).view(np.float32)
    half = np.maximum(power_of_two, np.float32(limits.tiny)) * (float(limits.eps) / 2)
    return np.asarray(half * (1 + 2.0**-6) if dtype.bits == 8 else half)  # f8 rounds twice


def sample(values: Array) -> Array:
    """The same scattered elements of any array of this shape, in float64."""
    if values.size <= SAMPLE:
        return values.astype(np.float64).ravel()
    picks = np.random.default_rng(0).integers(0, values.size, SAMPLE)
    return np.asarray(values[np.unravel_index(picks, values.shape)], np.float64)


def typical(values: Array) -> float:
    """The median size of the ordinary non-zero elements."""
    sizes = np.abs(sample(values))
    sizes = sizes[(sizes > 0) & (sizes < SENTINEL)]
    return float(np.median(sizes)) if sizes.size else 0.0
