"""What a raising pass may ask about the graph."""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from jaxgraph.graph import DType, Graph, Op, Tensor
from jaxgraph.graph.subgraphs import upstream
from jaxgraph.graph.topology import sort_ops
from jaxgraph.ops.constants import constant_value
from jaxgraph.passes.context import Context

FLOATS = (DType.f32, DType.bf16, DType.f16)


class Surroundings:
    def __init__(self, graph: Graph, context: Context) -> None:
        self.graph, self.context = graph, context

    @cached_property
    def positions(self) -> dict[int, int]:
        return {op.id: position for position, op in enumerate(self.graph.ops)}

    @cached_property
    def barriers(self) -> set[int]:
        """The tensors that no raised op may reach across."""
        return self.context.partition_ends(self.graph)

    @cached_property
    def results(self) -> set[int]:
        """The tensors that are needed even if no op reads them."""
        return self.barriers | {t.id for t in self.graph.outputs}

    def anchors(self, *kinds: str) -> Iterator[Op]:
        """The ops of these kinds that compute on floats."""
        for op in self.graph.ops:
            if op.kind in kinds and op.inputs[0].size and op.outputs[0].dtype in FLOATS:
                yield op

    def producer(self, tensor: Tensor) -> Op | None:
        return None if tensor.id in self.barriers else self.graph.producers.get(tensor.id)

    def readers(self, tensor: Tensor) -> tuple[Op, ...]:
        return self.graph.consumers[tensor.id]

    def position(self, tensor: Tensor) -> int:
        """That of the op which writes it. Inputs come before all ops."""
        op = self.graph.producers.get(tensor.id)
        return self.positions[op.id] if op else -1

    def escapes(self, tensor: Tensor, region: Container[int], ends: Container[int]) -> bool:
        """Whether it is needed outside the ops of `region`, other than for the tensors `ends`."""
        waiting, seen = [tensor], {tensor.id}
        while waiting:
            tensor = waiting.pop()
            readers = self.readers(tensor)
            if tensor.id in self.results or any(op.id not in region for op in readers):
                return True
            for result in (op.outputs[0] for op in readers):
                if result.id not in seen and result.id not in ends:
                    seen.add(result.id)
                    waiting.append(result)
        return False

    def number(self, tensor: Tensor) -> float | None:
        """The value of all its elements, if it is such a constant."""
        op = self.producer(tensor)
        if op and op.kind in ("Broadcast", "StaticReshape"):
            return self.number(op.inputs[0])
        is_number = op and op.kind == "Constant" and tensor.dtype in (*FLOATS, DType.boolean)
        return float(constant_value(op)) if op and is_number else None

    def variables(self, op: Op) -> list[Tensor]:
        """The operands that are not numbers, once each."""
        return list({t.id: t for t in op.inputs if self.number(t) is None}.values())

    def copies(self, tensor: Tensor) -> list[Tensor]:
        """`tensor`, and back to their source those of which it is a reshape or an exact cast."""
        chain = [tensor]
        while (op := self.producer(chain[-1])) and op.kind in ("StaticReshape", "TypeCast"):
            source = op.inputs[0]
            if source.dtype not in FLOATS or chain[-1].dtype not in (source.dtype, DType.f32):
                break
            if op.kind == "TypeCast" and source.dtype == chain[-1].dtype != DType.f32:
                break  # it is there only to insist on a rounding
            chain.append(source)
        return chain

    def source(self, tensor: Tensor) -> Tensor:
        return self.copies(tensor)[-1]

    def with_replacements(self, replacements: Mapping[int, Sequence[Op]]) -> Graph:
        """As `spliced`, but the new ops may read tensors that come later."""
        graph = self.graph
        if not replacements:
            return graph
        ops = sort_ops([new for op in graph.ops for new in replacements.get(op.id, [op])])
        needed = upstream(replace(graph, ops=tuple(ops)), graph.outputs).ops
        return replace(graph, ops=needed, original=graph.as_written)
