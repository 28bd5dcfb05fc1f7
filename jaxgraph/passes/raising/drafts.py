"""Build the ops that replace a spelt-out form, and put them into the graph if it then vanishes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from jaxgraph.graph import DType, Graph, Op, Origin, Shape, Tensor
from jaxgraph.graph.editing import fresh_ids, passed_on
from jaxgraph.ops import OPS
from jaxgraph.ops.constants import constant_text
from jaxgraph.passes.context import Context
from jaxgraph.passes.raising.frames import Dims, Frame
from jaxgraph.passes.raising.probe import Probe, Value
from jaxgraph.passes.raising.surroundings import Surroundings


@dataclass(frozen=True)
class Result:
    """One output of a raised op, and the tensors that it is to fill."""

    shape: Shape
    holders: Sequence[Value] = ()
    dtype: DType | None = None  # else the widest of theirs


class Raising(Surroundings):
    """One pass over a graph."""

    def __init__(self, graph: Graph, context: Context, name: str) -> None:
        super().__init__(graph, context)
        self.name = name
        self.replacements: dict[int, list[Op]] = {}

    def each(self, kinds: Sequence[str], attempt: Callable[["Raising", Op], object]) -> Graph:
        """The graph after an attempt at every op of these kinds."""
        with np.errstate(all="ignore"):
            for op in self.anchors(*kinds):
                attempt(self, op)
        return self.with_replacements(self.replacements)

    @cached_property
    def _ids(self) -> tuple[Iterator[int], Iterator[int]]:
        return fresh_ids(self.graph)

    def new_op(
        self, like: Op, kind: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor], **attrs: Any
    ) -> Op:
        """It has the name, the source line and the placement of the op that it is `like`."""
        return replace(
            like,
            id=next(self._ids[0]),
            kind=kind,
            inputs=tuple(inputs),
            outputs=tuple(outputs),
            attrs=OPS[kind].complete(attrs),
            origins=passed_on([like], self.name),
        )

    def new_tensor(self, dtype: DType, shape: Shape) -> Tensor:
        return Tensor(next(self._ids[1]), dtype, shape)


class Draft:
    """The ops for one form and its gradients. The graph gets all of them, or none."""

    def __init__(self, raising: Raising, anchor: Op) -> None:
        self._raising, self._anchor = raising, anchor
        self._ops: list[Op] = []  # that have no place yet
        self._replacements: dict[int, list[Op]] = {}
        self._region: dict[int, Op] = {}
        self._filled: set[int] = set()  # the tensors of the graph that the new ops write
        self._credited: set[int] = set()

    def reshaped(self, tensor: Tensor, shape: Shape) -> Tensor:
        if tensor.shape == shape:
            return tensor
        for op in self._raising.graph.consumers.get(tensor.id, ()):
            result = op.outputs[0]
            is_taken = op.id in self._raising.replacements or op.id in self._replacements
            is_same = op.kind == "StaticReshape" and _has_type(result, tensor.dtype, shape)
            if is_same and not is_taken and result.id not in self._raising.barriers:
                return result
        return self._reshape(tensor, self._raising.new_tensor(tensor.dtype, shape))

    def spread(self, frame: Frame, value: Value | float, dims: Dims, shape: Shape) -> Tensor:
        """`value`, repeated until it has `dims`, in `shape`."""
        if not isinstance(value, Value):
            return self.constant(value, shape)
        tensor = value.tensor
        if value.dims != dims:
            own = tuple(frame.sizes[dim] if dim in value.dims else 1 for dim in dims)
            whole = self._raising.new_tensor(tensor.dtype, frame.shape(dims))
            tensor = self._add("Broadcast", [self.reshaped(tensor, own)], whole, shape=whole.shape)
        return self.reshaped(tensor, shape)

    def constant(self, number: float, shape: Shape, dtype: DType = DType.f32) -> Tensor:
        result = self._raising.new_tensor(dtype, shape)
        return self._add("Constant", [], result, value=constant_text(number), shape=shape)

    def elementwise(self, kind: str, *operands: Tensor) -> Tensor:
        """In f32, and in the shape of the first operand."""
        return self._add(kind, operands, self._raising.new_tensor(DType.f32, operands[0].shape))

    def op(
        self,
        probe: Probe,
        kind: str,
        inputs: Sequence[Tensor],
        results: Sequence[Result],
        **attrs: Any,
    ) -> list[Tensor]:
        """A raised op, which takes the place of the ops of `probe` that lead to its results."""
        # A sum of two gradients holds each of them, with the other as its rest.
        results = [
            replace(result, holders=[v for v in result.holders if v.tensor.id not in self._filled])
            for result in results
        ]
        raising, outputs = self._raising, [self._output(result) for result in results]
        producers = raising.graph.producers
        replaced = [producers[v.tensor.id] for result in results for v in result.holders]
        self._region.update(probe.ops)
        ends = replaced or [self._anchor]  # if only its gradient reads it
        raised = raising.new_op(ends[0], kind, inputs, outputs, **attrs)
        self._ops.append(replace(raised, origins=self._origins(ends)))
        for result, output in zip(results, outputs, strict=True):
            for holder in result.holders:
                if holder.tensor != output:
                    self._fill(holder, output)
        if replaced:
            self._replacements |= {op.id: [] for op in replaced} | {replaced[0].id: self._ops}
            self._filled.update(op.outputs[0].id for op in replaced)
            self._ops = []
        return outputs

    @property
    def is_complete(self) -> bool:
        """Not while the anchor is still needed, since its work would then be done twice."""
        result = self._anchor.outputs[0]
        return not self._raising.escapes(result, self._region, self._filled)

    def commit(self) -> bool:
        replacements = self._raising.replacements
        if not self.is_complete or not replacements.keys().isdisjoint(self._replacements):
            return False
        replacements |= self._replacements
        return True

    def _output(self, result: Result) -> Tensor:
        tensors = [holder.tensor for holder in result.holders]
        dtype = result.dtype or max((t.dtype for t in tensors), key=_bits, default=DType.f32)
        for holder in result.holders:
            if not holder.rest and _has_type(holder.tensor, dtype, result.shape):
                return holder.tensor
        return self._raising.new_tensor(dtype, result.shape)

    def _fill(self, holder: Value, output: Tensor) -> None:
        goal = holder.tensor
        if not holder.rest:
            self._reshape(output, goal)
            return
        total = self.reshaped(output, goal.shape)
        for count, term in enumerate(holder.rest, 1):
            is_last = count == len(holder.rest)
            result = goal if is_last else self._raising.new_tensor(goal.dtype, goal.shape)
            shape = goal.shape if term.size == goal.size else () if term.size == 1 else term.shape
            total = self._add("Add", [self.reshaped(term, shape), total], result)

    def _reshape(self, tensor: Tensor, result: Tensor) -> Tensor:
        return self._add("StaticReshape", [tensor], result, shape=result.shape, special_zero=False)

    def _add(self, kind: str, inputs: Sequence[Tensor], result: Tensor, **attrs: Any) -> Tensor:
        like = self._raising.graph.producers.get(result.id, self._anchor)
        self._ops.append(self._raising.new_op(like, kind, inputs, [result], **attrs))
        return result

    def _origins(self, replaced: Sequence[Op]) -> tuple[Origin, ...]:
        """Those of the ops on the way to `replaced` that no other raised op stands for."""
        raising, waiting, ops = self._raising, list(replaced), []
        while waiting:
            op = waiting.pop()
            if op.id in self._region and op.id not in self._credited:
                self._credited.add(op.id)
                ops.append(op)
                waiting += filter(None, map(raising.producer, op.inputs))
        ops.sort(key=lambda op: raising.positions[op.id])
        return passed_on([replaced[0], *ops], raising.name)


def _has_type(tensor: Tensor, dtype: DType, shape: Shape) -> bool:
    return tensor.dtype == dtype and tensor.shape == shape


def _bits(dtype: DType) -> int:
    return dtype.bits
