"""What a matcher may ask about the graph. It can change none of it."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field

from jaxgraph.graph import DType, Graph, Op, Order, Tensor, dense_strides
from jaxgraph.ops import traits_of

REACH = 32  # ops in between, past which another is no neighbour


@dataclass(frozen=True)
class Scope:
    graph: Graph
    positions: Mapping[int, int]  # of the ops in the graph, by id
    op_ids: Container[int]  # of the ops that this backend may compute
    orders: Mapping[int, Order]
    constants: Container[int]
    barriers: Container[int]  # tensors that must reach memory
    # What the planner has chosen so far.
    taken: Container[int]  # ops that no further candidate may cover
    covered: Container[int]  # those, and the cheap ones that candidates repeat
    wanted: Container[int]  # the graph's outputs, and the tensors that chosen steps read
    temporary_ids: Iterator[int]  # of this offer alone
    # Whether steps go to several partitions. If not, one step may write several barriers.
    is_divided: bool = field(default=True, kw_only=True)
    # By the id of a result, that of the input whose buffer it will get.
    donors: Mapping[int, int] = field(default_factory=dict, kw_only=True)
    # By the id of a taken op, the position before which none of its candidate's steps run.
    delays: Mapping[int, int] = field(default_factory=dict, kw_only=True)
    # Constants that are folded once, and too small to repay optimising a kernel that reads them.
    slight: Container[int] = field(default=(), kw_only=True)

    def temporary(self, dtype: DType, *shape: int, order: Order = ()) -> Tensor:
        """A tensor that passes between two steps and is no part of the graph."""
        return Tensor(next(self.temporary_ids), dtype, shape, dense_strides(shape, order))

    def order(self, tensor: Tensor) -> Order:
        return self.orders.get(tensor.id, tensor.order)

    def is_free(self, op: Op) -> bool:
        return op.id in self.op_ids and op.id not in self.taken

    def is_generated(self, tensor: Tensor, depth: int = 8) -> bool:
        """Whether a few cheap ops make it from no input, as they do a number or a mask."""
        op = self.graph.producers.get(tensor.id)
        if op is None or not depth:
            return False
        on_indices = traits_of(op).elementwise and not any(t.dtype.is_float for t in op.inputs)
        is_cheap = traits_of(op).cheap or on_indices
        return is_cheap and all(self.is_generated(operand, depth - 1) for operand in op.inputs)

    def runs_at(self, op: Op) -> int:
        """The earliest position at which its operands may be read."""
        return max(self.positions[op.id], self.delays.get(op.id, 0))

    def is_needed(self, op: Op) -> bool:
        """Whether anything reads a result of `op` from memory.

        A reader that a kernel only repeats counts if its own results are needed.
        """
        waiting, seen = [op], {op.id}
        while waiting:
            results = waiting.pop().outputs
            readers = {x.id: x for t in results for x in self.graph.consumers[t.id]}
            if any(t.id in self.wanted for t in results):
                return True
            if any(reader_id not in self.covered for reader_id in readers):
                return True
            waiting += [x for x in readers.values() if x.id not in seen and self.is_free(x)]
            seen.update(readers)
        return False

    def must_write(self, tensor_id: int) -> bool:
        """Whether the tensor has to reach memory, even if a kernel covers all of its readers."""
        return tensor_id in self.barriers or tensor_id in self.wanted

    def only_reader(self, tensor: Tensor) -> Op | None:
        """The one op that needs `tensor`, if it may be fused with the op that writes it."""
        readers = self.graph.consumers[tensor.id]
        is_private = not self.must_write(tensor.id) and len(readers) == 1
        return readers[0] if is_private and self.is_free(readers[0]) else None
