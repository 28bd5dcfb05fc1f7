"""Evaluate the ops that follow from a few tensors, on samples, to see which hold a wanted value.

A probe has only a few elements along each dimension, and each stands for many in a sum. So its
cost does not depend on the tensors' sizes.

Agreeing on samples proves an identity between smooth functions, but not between functions with
branches. So a probe knows only the smooth kinds that a pass lists, and the few branches that
libraries use as guards, which the samples take in both directions.
"""

import heapq
import math
from collections.abc import Collection, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from jaxgraph.graph import DType, Op, Tensor
from jaxgraph.passes.raising import samples
from jaxgraph.passes.raising.frames import Dims, Frame, without
from jaxgraph.passes.raising.surroundings import FLOATS, Surroundings
from jaxgraph.reference import REFERENCES, Array

_COPIES = ("StaticReshape", "TypeCast", "Convert", "Broadcast")
_REDUCTIONS = ("ReduceSum", "ReduceMean", "ReduceMax")
_GUARDS = ("Maximum", "ReLU", "Abs", "IsFinite", "Equal", "NotEqual", "Greater", "GreaterEqual")
ARITHMETIC = frozenset(
    {*_COPIES, "Add", "Subtract", "Multiply", "Divide", "Reciprocal", "Square", "Pow"}
)
ON_ROWS = ARITHMETIC | {*_GUARDS, "Select", "ReduceSum", "ReduceMean"}

_MOST_OPS = 160  # in one run, so that a pass stays linear in the graph
_MOST_TERMS = 8
_MOST_DIMS = 8
_TOLERANCE = 2e-6  # for constants in f32, against the largest value of a trial
_NOISE = 1e-13  # of float64, where terms of about 1 cancel


@dataclass(frozen=True)
class Value:
    tensor: Tensor
    array: Array
    dims: Dims
    bits: int = 32  # of the narrowest type on the way here
    rest: tuple[Tensor, ...] = ()  # unknown terms, which the tensor holds besides


@dataclass(frozen=True)
class Wanted:
    array: Array
    dims: Dims
    is_gradient: bool = False
    is_relative: bool = False  # whether small values count as much as large ones

    def is_in(self, value: Value) -> bool:
        # A rounding on the way is a part of the value, unless the result is as coarse itself.
        if value.dims != self.dims or value.tensor.dtype.bits > value.bits:
            return False
        got, want = (x.reshape(len(x), -1) for x in np.broadcast_arrays(value.array, self.array))
        finite = np.isfinite(want)
        if (np.isfinite(got) != finite).any():
            return False
        sizes = np.where(finite, np.abs(want), 0)
        sizes = sizes if self.is_relative else sizes.max(1, keepdims=True)
        noise = _NOISE if self.is_gradient else np.finfo(np.float64).tiny
        close = np.abs(got - want) <= _TOLERANCE * sizes + noise
        same = (got == want) | (np.isnan(got) & np.isnan(want))
        if self.is_gradient:
            same |= samples.INFINITE_TERMS[:, None]
        return bool(np.where(finite, close, same).all())


@dataclass(frozen=True)
class Probe:
    around: Surroundings
    anchor: Op  # the op that gave the form away
    frame: Frame
    kinds: Collection[str]
    constants: Sequence[float] = ()  # which stand for their own roundings to a constant's type
    values: Mapping[int, Value] = field(default_factory=dict)  # by tensor id
    ops: Mapping[int, Op] = field(default_factory=dict)  # all that were evaluated, by id
    latest: Sequence[Value] = ()  # those that the last run added, in the graph's order
    found: Sequence[Value] = ()  # those of them that it was looking for

    @property
    def is_practical(self) -> bool:
        return 0 < len(self.frame.sizes) <= _MOST_DIMS

    def sample(self, name: str, dims: Dims | None = None) -> Array:
        return samples.sample(name, self.frame, self.frame.dims if dims is None else dims)

    def total(self, array: Array, dims: Dims) -> Array:
        """What the sum over `dims` would be at full size."""
        return np.asarray(array.mean(axes(dims), keepdims=True) * self.frame.size(dims))

    def run(self, given: Value, *goals: Wanted) -> "Probe":
        """With all that follows from one more tensor, as far as those that hold one of `goals`.

        A gradient is followed further, since terms that cancel may still be added to it.
        """
        around, values, ops = self.around, {**self.values, given.tensor.id: given}, dict(self.ops)
        is_gradient = any(goal.is_gradient for goal in goals)
        own = {given.tensor.id}  # the tensors that follow from it
        past: set[int] = set()  # those that hold a goal, or follow from one that does
        latest: list[Value] = []
        found: dict[int, Value] = {}
        waiting = [around.positions[op.id] for op in around.readers(given.tensor)]
        while waiting and len(latest) < _MOST_OPS:
            op = around.graph.ops[heapq.heappop(waiting)]
            operands, result = {t.id for t in op.inputs}, op.outputs[0]
            is_past, is_reshape = not past.isdisjoint(operands), op.kind == "StaticReshape"
            if op.id in ops or (is_past and not (is_reshape or is_gradient)):
                continue
            if (value := self._evaluate(op, values, own if is_gradient else None)) is None:
                continue
            ops[op.id] = op
            latest.append(value)
            # Once a goal is found, its sums with other tensors stay as they are.
            is_own_sum = op.kind == "Add" and operands <= own
            is_new = (
                not is_past
                or is_own_sum
                or (is_reshape and operands <= found.keys() and not value.rest)
            )
            if is_new and any(goal.is_in(value) for goal in goals):
                found[result.id] = value
            if is_past or result.id in found:
                past.add(result.id)
            if result.id not in around.barriers:
                values[result.id] = value
                own.add(result.id)
                for reader in around.readers(result):
                    heapq.heappush(waiting, around.positions[reader.id])
        # One that only leads to another is of no use.
        needed = [value for value in found.values() if around.escapes(value.tensor, ops, found)]
        return replace(self, values=values, ops=ops, latest=latest, found=needed)

    def holders(self, wanted: Wanted) -> list[Value]:
        """The tensors of the last run in which `wanted` first arises, and their reshapes."""
        holders: dict[int, Value] = {}
        later: set[int] = set()
        for value in self.latest:
            if not value.rest and wanted.is_in(value):
                op = self.around.graph.producers[value.tensor.id]
                is_reshaped = op.kind == "StaticReshape" and op.inputs[0].id in holders
                if is_reshaped or later.isdisjoint(t.id for t in op.inputs):
                    holders[value.tensor.id] = value
                later.add(value.tensor.id)
        return [*holders.values()]

    def unknown(self, op: Op) -> Tensor | None:
        """The one operand that has no value here."""
        missing = [t for t in self.around.variables(op) if t.id not in self.values]
        return missing[0] if len(missing) == 1 and missing[0].dtype in FLOATS else None

    def meetings(self, values: Sequence[Value], *kinds: str) -> Iterator[tuple[Op, Tensor]]:
        """The ops of these kinds in which one of `values` meets an unknown, and that unknown."""
        around = self.around
        readers = {around.positions[op.id] for v in values for op in around.readers(v.tensor)}
        for op in (around.graph.ops[position] for position in sorted(readers)):
            if op.kind in kinds and (other := self.unknown(op)):
                yield op, other

    def dims_of(self, operand: Tensor, op: Op) -> Dims | None:
        """Those of an unknown operand of an elementwise op."""
        known = tuple((t.shape, self.values[t.id].dims) for t in op.inputs if t.id in self.values)
        shape = op.outputs[0].shape
        dims = self.frame.broadcast(shape, known)
        return None if dims is None else self.frame.project(dims, shape, operand.shape)

    def _evaluate(
        self, op: Op, values: Mapping[int, Value], terms: Container[int] | None
    ) -> Value | None:
        """For a gradient, only `terms` count in a sum. Whatever else is added goes to the rest."""
        result, context = op.outputs[0], self.around.context
        if op.kind not in self.kinds or result.dtype not in (*FLOATS, DType.boolean):
            return None
        if op.kind in _COPIES and result.dtype is DType.boolean and op.inputs[0].dtype.is_float:
            return None  # this is a comparison
        if context.engine_of(op) != context.engine_of(self.anchor):
            return None
        is_sum = terms is not None and op.kind == "Add"
        others = tuple(t for t in op.inputs if is_sum and t.id not in (terms or ()))
        variables = [t for t in self.around.variables(op) if t not in others]
        if not variables or any(t.id not in values for t in variables):
            return None
        known = [values[t.id] for t in variables]
        rest = (*(term for value in known for term in value.rest), *others)
        if rest and not self._passes_on(op, rest):
            return None
        if op.kind in _GUARDS and not self._is_guard(op, known):
            return None
        if (dims := self._result_dims(op, known)) is None:
            return None

        if op.kind in _REDUCTIONS:
            array = self._reduced(op, known[0], dims)
        elif others or op.kind in _COPIES:
            array = known[0].array
        else:
            operands = [
                values[t.id].array if t in variables else self._number(t) for t in op.inputs
            ]
            array = REFERENCES[op.kind](op, operands)[0]
        array = np.broadcast_to(np.asarray(array, np.float64), samples.shape_of(self.frame, dims))
        bits = min(value.bits for value in known)
        if result.dtype.is_float and (op.kind not in _COPIES or result.dtype != op.inputs[0].dtype):
            bits = min(bits, result.dtype.bits)
        return Value(result, array, dims, bits, rest)

    def _passes_on(self, op: Op, rest: Sequence[Tensor]) -> bool:
        """A gradient's terms are added one by one, in any order, to those from x's other uses."""
        size = self.frame.size(self.frame.dims)
        if op.outputs[0].size != size or len(rest) > _MOST_TERMS:
            return False
        if op.kind == "Add":
            return op.inputs[0] != op.inputs[1]
        return op.kind == "StaticReshape" and all(t.size in (1, size) for t in rest)

    def _is_guard(self, op: Op, known: Sequence[Value]) -> bool:
        """Whether it holds a row's statistic against 0 or an infinity, or finds the maximum."""
        if len(known) > 1:
            return op.kind == "Equal"
        numbers = (self.around.number(t) for t in op.inputs)
        is_statistic = set(known[0].dims) != set(self.frame.dims)
        return is_statistic and all(not x or math.isinf(x) for x in numbers)

    def _result_dims(self, op: Op, known: Sequence[Value]) -> Dims | None:
        first, result = known[0], op.outputs[0]
        if op.kind in _REDUCTIONS:
            shape = first.tensor.shape
            if len(op.inputs) > 1:
                return None
            return self.frame.project(first.dims, shape, without(shape, op.attrs["axes"]))
        if all(value.tensor.size == result.size for value in known):
            return first.dims if all(value.dims == first.dims for value in known) else None
        return self.frame.broadcast(result.shape, tuple((v.tensor.shape, v.dims) for v in known))

    def _reduced(self, op: Op, operand: Value, dims: Dims) -> Array:
        gone = tuple(dim for dim in operand.dims if dim not in dims)
        if op.kind == "ReduceSum":
            return self.total(operand.array, gone)
        reduce = np.max if op.kind == "ReduceMax" else np.mean
        return np.asarray(reduce(operand.array, axes(gone), keepdims=True))

    def _number(self, tensor: Tensor) -> Array:
        number = self.around.number(tensor)
        if number and tensor.dtype in FLOATS:
            for exact in self.constants:
                if float(tensor.dtype.numpy.type(exact)) == abs(number):
                    return np.asarray(math.copysign(exact, number))
        return np.asarray(number, np.float64)


def axes(dims: Dims) -> tuple[int, ...]:
    """Of a sample, whose first axis is the trial."""
    return tuple(dim + 1 for dim in dims)
