"""Gather the ops around an anchor into expressions: those before it, and those after it."""

import heapq
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import TypeVar

from jaxgraph.graph import Op, Shape, Tensor
from jaxgraph.kernels.candidate import Candidate, Declined
from jaxgraph.kernels.cpu.expr.nodes import Expr
from jaxgraph.kernels.cpu.scope import CpuScope, rounded_to_8_bits
from jaxgraph.kernels.scope import REACH
from jaxgraph.kernels.step import Step
from jaxgraph.ops import inputs_with_role, traits_of

T = TypeVar("T")

_MAX_FUSED_OPS = 48  # in one kernel: its code, and so its compile time, grows with each


class Region:
    """The ops that one kernel will cover. They are taken only if the planner chooses it."""

    def __init__(self, scope: CpuScope, *anchors: Op) -> None:
        self.scope = scope
        self._ops = {op.id: op for op in anchors}
        self._repeated: set[int] = set()  # ops that others may compute too

    @property
    def ops(self) -> list[Op]:
        return sorted(self._ops.values(), key=lambda op: self.scope.positions[op.id])

    def add(self, op: Op) -> None:
        self._ops[op.id] = op

    def merge(self, other: "Region") -> None:
        self._ops |= other._ops
        self._repeated |= other._repeated

    def candidate(
        self,
        name: str,
        emit: Callable[[], Sequence[Step]],
        cycles: float | None = None,
        drawback: str = "",
    ) -> Candidate:
        """Without `cycles`, its cost is that of moving its operands and results through memory."""
        if cycles is None:
            made = {t.id: t for op in self.ops for t in op.outputs}
            read = {t.id: t for op in self.ops for t in op.inputs}
            moved = sum((made | read)[i].nbytes for i in made.keys() ^ read.keys())
            cycles = moved / self.scope.costs.memory_bytes
        ops, repeated = tuple(self.ops), frozenset(self._repeated)
        return Candidate(name, ops, max(cycles, 1), emit, repeated, drawback=drawback)

    def read(self, tensor: Tensor, weights: bool = False, size: int = 0, depth: int = 0) -> Expr:
        """`tensor`, computed in place where that saves a trip through memory.

        Constants are folded ahead instead, except `weights`, which keep their narrow type.
        A tensor smaller than `size` is broadcast, so computing it in place would repeat work.
        """
        scope, op = self.scope, self.scope.graph.producers.get(tensor.id)
        folded = tensor.id in scope.constants and not weights and not scope.is_generated(tensor)
        if op is None or folded or tensor.id in scope.barriers or not scope.is_free(op):
            return scope.load(tensor)
        alone = len(scope.graph.consumers[tensor.id]) == 1
        worthwhile = self._is_cheap(op) or (alone and not 1 < tensor.size < size)
        if worthwhile and depth + len(self._ops) < _MAX_FUSED_OPS:
            before, size = dict(self._ops), 0 if traits_of(op).embeds else size
            dequantizes = traits_of(op).converts == "dequantize"
            stored = op.inputs[:1] if dequantizes and self._has_stored_codes(op) else ()

            def read(operand: Tensor) -> Expr:
                if operand in stored:
                    return scope.load(operand)
                return self.read(operand, weights, size, depth + 1)

            try:
                value = self._elementwise(op, read)
                if dequantizes and any(x.op == "choose" for x in value.nodes()):
                    self._ops = dict(before)  # only codes that lie in memory multiply as integers
                    value = self._elementwise(op, scope.load)
            except Declined:
                self._ops = before
            else:
                if not alone:
                    self._repeated |= self._ops.keys() - before.keys()
                return value
        return scope.load(tensor)

    def apply(self, op: Op, read: Callable[[Tensor], Expr]) -> list[Expr]:
        """The results of `op`, which joins the region."""
        closed = self.scope.jaxpr(op)
        atoms = itertools.chain(closed.jaxpr.outvars, *(e.invars for e in closed.jaxpr.eqns))
        used = set(map(id, atoms))
        read = cache(read)  # or a chain of ops like x * x would take exponential time
        operands = [
            read(tensor) if id(variable) in used else self.scope.load(tensor)
            for tensor, variable in zip(op.inputs, closed.jaxpr.invars, strict=True)
        ]
        self.add(op)
        return self.scope.results(op, operands)

    def follow(self, seeds: Mapping[Tensor, Expr], finish: Callable[[Tensor, Expr], T]) -> T:
        """Take as many elementwise ops after `seeds` as end in one tensor that `finish` accepts."""
        scope, graph = self.scope, self.scope.graph
        values = {tensor.id: rounded_to_8_bits(value, tensor) for tensor, value in seeds.items()}
        last = next(reversed(list(seeds)))
        endings = [(last, dict(self._ops))] if len(seeds) == 1 else []
        waiting, dequantized = self._readers(values), set[int]()

        def read(tensor: Tensor) -> Expr:
            return values.get(tensor.id) or self.read(tensor, size=last.size)

        while waiting and len(self._ops) < _MAX_FUSED_OPS:
            op = graph.ops[heapq.heappop(waiting)]
            if op.id in self._ops:
                continue
            held = any(t.id in values and scope.must_write(t.id) for t in op.inputs)
            if held or not scope.is_free(op) or op.outputs[0].size != last.size:
                break
            if op.outputs[0].id in scope.donors or self._would_hold_operands(op):
                break
            try:
                values[op.outputs[0].id] = self._elementwise(op, read)
            except Declined:
                break
            for position in self._readers([op.outputs[0].id]):
                heapq.heappush(waiting, position)
            traits = traits_of(op)
            if traits.converts == "dequantize" or (traits.moves and op.inputs[0].id in dequantized):
                dequantized.add(op.outputs[0].id)
                if not scope.must_write(op.outputs[0].id):  # codes are smaller, and faster to use
                    continue
            if not any(self._escapes(i) for i in values if i != op.outputs[0].id):
                endings.append((op.outputs[0], dict(self._ops)))
        refusal = Declined("its results do not meet in one tensor")
        for tensor, self._ops in reversed(endings):
            try:
                return finish(tensor, values[tensor.id])
            except Declined as reason:
                refusal = reason
        raise refusal

    def result(self, seeds: Mapping[Tensor, Expr], shape: Shape) -> tuple[Tensor, Expr]:
        """The tensor that the region writes, and its store, in the placeholders' `shape`."""

        def finish(tensor: Tensor, value: Expr) -> tuple[Tensor, Expr]:
            return tensor, indexed_as_placeholders(self.scope.store(value, tensor), shape)

        return self.follow(seeds, finish)

    def _is_cheap(self, op: Op) -> bool:
        """So are large blocks that an index picks, such as an expert's weights."""
        traits, indices = traits_of(op), inputs_with_role(op, "index")
        if not indices or traits.may_reduce:
            return traits.cheap
        block = op.outputs[0].size // max(index.size for index in indices)
        return traits.cheap or block >= self.scope.costs.least_chain

    def _has_stored_codes(self, dequantize: Op) -> bool:
        """Whether they are made for several readers, or by a product that is yet to be planned."""
        graph, codes = self.scope.graph, dequantize.inputs[0]
        op = graph.producers.get(codes.id)
        if op is None or traits_of(op).converts != "quantize" or codes.id in self.scope.constants:
            return False
        if len(graph.consumers[dequantize.outputs[0].id]) > 1:
            return True
        for _ in range(REACH):
            if not (op and op.inputs and self.scope.only_reader(op.outputs[0])):
                return False
            if traits_of(op).product:
                return self.scope.is_free(op)
            op = graph.producers.get(op.inputs[0].id)
        return False

    def _elementwise(self, op: Op, read: Callable[[Tensor], Expr]) -> Expr:
        if not self.scope.is_elementwise(op):
            raise Declined(f"{op.kind} is not elementwise")
        return self.apply(op, read)[0]

    def _would_hold_operands(self, op: Op) -> bool:
        """Whether waiting for a distant `op` would keep more in memory than running now does."""
        scope, ops = self.scope, self.ops
        if scope.positions[op.id] - scope.positions[ops[-1].id] <= REACH:
            return False
        read = {t.id: t for each in ops for t in each.inputs}
        writers = ((t, scope.graph.producers.get(t.id)) for t in read.values())
        held = (t for t, writer in writers if writer and writer.id not in self._ops)
        return sum(t.nbytes for t in held if t.id not in scope.constants) > 2 * op.outputs[0].nbytes

    def _escapes(self, tensor_id: int) -> bool:
        readers = self.scope.graph.consumers[tensor_id]
        return self.scope.must_write(tensor_id) or any(op.id not in self._ops for op in readers)

    def _readers(self, tensor_ids: Iterable[int]) -> list[int]:
        readers = (op for i in tensor_ids for op in self.scope.graph.consumers[i])
        return sorted({self.scope.positions[op.id] for op in readers})


def indexed_as_placeholders(expr: Expr, shape: Shape) -> Expr:
    """Rearranged so that its placeholders, made with `shape`, are read at their own index."""
    if views := expr.views("placeholder"):
        expr = expr.arranged_like(views[0], shape)
    if not expr.follows_placeholders:
        raise Declined("its result is unused or repeated, or meets a transposed copy of itself")
    return expr
