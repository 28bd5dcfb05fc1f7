"""The reference once more, with each op's noise added: how far rounding can move each element.

This finds what a formula cannot: values that sit on a rounding tie or a kink, and results that
cancellation or a steep function has made sensitive.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from jaxgraph import reference
from jaxgraph.driver.check import tolerance
from jaxgraph.driver.check.tolerance import Winograd
from jaxgraph.graph import DType, Graph, Op, Tensor
from jaxgraph.graph.subgraphs import upstream
from jaxgraph.ops import reduction_length, traits_of
from jaxgraph.ops.opaque import equation_of
from jaxgraph.reference import Array

PERTURBED_AT_ONCE = 1 << 15
# Weak noise measures smooth sensitivity; strong noise reaches every tie that rounding could cross.
WEAK, STRONG = 1.0, 6.0
LIFELIKE = 0.5  # a rounding error is about half of the largest that it can be
UNREAD = np.empty(0)  # stands in for a result that no op reads, to save rounding it


def unrounded(value: Array, dtype: DType) -> Array:
    """A result as it is compared: not yet rounded to `dtype`, so that ties can be seen."""
    if value.dtype.kind == "c":
        return real_pairs(value)
    if value.dtype == dtype.numpy or dtype in (DType.s32, DType.s64, DType.boolean):
        return reference.store(value, dtype)
    return value.astype(np.float32, copy=False)


def real_pairs(value: Array) -> Array:
    """Complex numbers are compared by their two parts, along a further axis."""
    return np.stack([value.real, value.imag], -1) if value.dtype.kind == "c" else value


def run_unrounded(graph: Graph, inputs: Mapping[int, Array]) -> dict[int, Array]:
    """The reference's outputs, as `unrounded` gives them."""
    return _Run(graph, 0, 0.0).outputs(inputs)


def run_fused(graph: Graph, inputs: Mapping[int, Array]) -> dict[int, Array]:
    """The same with 16-bit values kept in f32 between ops, where they have more range."""
    return _Run(graph, 0, 0.0, rounds=False).outputs(inputs)


def run_perturbed(
    graph: Graph, inputs: Mapping[int, Array], winograd: Winograd, seed: int, amplitude: float
) -> dict[int, Array]:
    """The same with noise. A negative `amplitude` mirrors the noise of a positive one."""
    return _Run(graph, seed, amplitude, winograd).outputs(inputs)


def run_lifelike(
    graph: Graph, inputs: Mapping[int, Array], winograd: Winograd, seed: int, sign: float
) -> dict[int, Array]:
    """The same with as much noise as a right implementation has, rather than the most it may."""
    return _LifelikeRun(graph, seed, sign, winograd).outputs(inputs)


def _quantizes(op: Op) -> bool:
    return traits_of(op).converts == "quantize"


class _Run:
    def __init__(
        self,
        graph: Graph,
        seed: int,
        amplitude: float,
        winograd: Winograd = False,
        rounds: bool = True,
    ) -> None:
        self.graph, self.amplitude, self.rng = graph, amplitude, np.random.default_rng(seed)
        self.signs = self.rng.choice(np.array([1, -1], np.float32), 4 * PERTURBED_AT_ONCE)
        self.wanted, self.winograd, self.rounds = {t.id for t in graph.outputs}, winograd, rounds
        self.results: dict[int, Array] = {}
        self.after_ties: set[int] = set()  # tensors that depend on a quantized result

    def outputs(self, inputs: Mapping[int, Array]) -> dict[int, Array]:
        return reference.walk(self.graph, inputs, self.step) | self.results

    def step(self, op: Op, operands: Sequence[Array]) -> list[Array]:
        results = self.noisy(op, operands) if self.amplitude else reference.evaluate(op, operands)
        pairs = list(zip(op.outputs, results, strict=True))
        if any(t.id in self.after_ties for t in op.inputs):
            self.after_ties.update(t.id for t in op.outputs)
        self.results |= {t.id: unrounded(y, t.dtype) for t, y in pairs if t.id in self.wanted}
        return [self.stored(op, t, y) if self.graph.consumers[t.id] else UNREAD for t, y in pairs]

    def noisy(self, op: Op, operands: Sequence[Array]) -> list[Array]:
        noise = tolerance.op_noise(self.graph, op, self.winograd)
        if not noise.arithmetic:
            return reference.evaluate(op, operands)
        traits, count = traits_of(op), reduction_length(op)
        if (equation := equation_of(op)) and equation.bodies:  # a loop may magnify any error
            pairs = zip(operands, op.inputs, strict=True)
            operands = [self.scaled(x, tolerance.F32) if t.dtype.is_float else x for x, t in pairs]
        elif traits.cancels and operands:
            # A sum's error follows the size of its terms, so it goes into an operand as well.
            at = min((0, 1), key=lambda i: operands[i].size) if traits.product else 0
            sums = count > 1 and "multiplicands" not in traits.roles
            relative = 2 * noise.operands + (noise.arithmetic if sums else tolerance.F32)
            operands = [*operands[:at], self.scaled(operands[at], relative), *operands[at + 1 :]]
        if abs(self.amplitude) > 1 and count > 1 and traits.family != "softmax":
            # The reference sums in float64. In f32, terms like these overflow in some orders.
            first, most = operands[0], np.finfo(np.float32).max / count
            if (huge := np.isfinite(first) & (abs(first) > most)).any():
                operands = [np.where(huge, np.float32(np.nan), first), *operands[1:]]
        results = reference.evaluate(op, operands)
        return [
            self.scaled(y, noise.arithmetic, tolerance.typical(abs(y)) if traits.cancels else 0.0)
            for y in results
        ]

    def stored(self, op: Op, tensor: Tensor, value: Array) -> Array:
        dtype = tensor.dtype
        if self.amplitude and _quantizes(op):
            # Noise cannot make an earlier flip larger, nor try every mix of flips. So under
            # strong noise, whatever follows one is taken to be close to its own tie.
            if abs(self.amplitude) > 1 and tensor.id in self.after_ties:
                strength = abs(self.amplitude)
                value = self.moved(value, lambda size: tolerance.half_step(size, dtype) / strength)
            self.after_ties.add(tensor.id)
        if (self.rounds and not self.amplitude) or dtype not in tolerance.OPTIONAL_ROUNDING:
            return reference.store(value, dtype)
        if self.amplitude and tolerance.may_round(op, dtype):
            value = self.moved(value, lambda size: tolerance.half_step(size, dtype))
        if abs(self.amplitude) > 1 and dtype is DType.f16:  # noise may carry it out of range
            rounded = reference.store(value, dtype)
            return np.where(np.isinf(rounded), rounded, value)
        return value

    def scaled(self, value: Array, relative: float, floor: float = 0.0) -> Array:
        if value.dtype.kind == "c":
            real, imaginary = (self.scaled(x, relative, floor) for x in (value.real, value.imag))
            return np.asarray(real + 1j * imaginary)
        return self.moved(value, lambda size: (size + floor) * relative)

    def moved(self, value: Array, distance: Callable[[Array], Array]) -> Array:
        """Each element up or down by the `distance` for its size. Zeros and infinities stay."""
        moved = np.array(value, np.float32, order="C")
        for start in range(0, moved.size, PERTURBED_AT_ONCE):
            piece = moved.reshape(-1)[start : start + PERTURBED_AT_ONCE]
            size, at = np.abs(piece), self.rng.integers(len(self.signs) - PERTURBED_AT_ONCE)
            shift = distance(size) * (self.signs[at : at + piece.size] * self.amplitude)
            piece += np.where((size > 0) & (size < tolerance.SENTINEL), shift, 0)
            if self.amplitude > 0:
                piece[size < tolerance.SUBNORMAL] = 0
        return moved


class _LifelikeRun(_Run):
    """Only the ops before a Quantize get strong noise, since one tie can move a whole tensor."""

    def __init__(self, graph: Graph, seed: int, sign: float, winograd: Winograd) -> None:
        super().__init__(graph, seed, sign, winograd)
        quantized = [op.outputs[0] for op in graph.ops if _quantizes(op)]
        self.sign, self.before_ties = sign, {op.id for op in upstream(graph, quantized).ops}

    def step(self, op: Op, operands: Sequence[Array]) -> list[Array]:
        self.amplitude = self.sign * (STRONG if op.id in self.before_ties else LIFELIKE)
        self.after_ties.clear()  # a tie falls the other way only if the noise takes it there
        return super().step(op, operands)
