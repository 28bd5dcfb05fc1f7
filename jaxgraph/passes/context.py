"""What a pass must respect, besides the graph's values and ports."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from jaxgraph.frontend.rules import Implementation, Rule
from jaxgraph.graph import Graph, Op


@dataclass(frozen=True)
class Context:
    """The ids are those of the graph as its author wrote it."""

    constants: Collection[int] = ()  # the inputs whose values are fixed
    cuts: Collection[int] = ()
    place: Mapping[int, str] = field(default_factory=dict)  # op id -> engine
    rules: Sequence[Rule] = ()  # the user's
    state: Collection[int] = ()  # the inputs that are updated in place, and their successors

    @property
    def implementations(self) -> list[Implementation]:
        return [rule for rule in self.rules if isinstance(rule, Implementation)]

    def engine_of(self, op: Op) -> str | None:
        """Where the op is placed, if anywhere. A new op goes with the one that it replaces."""
        ids = (op.id, op.origins[0].id) if op.origins else (op.id,)
        return next((self.place[i] for i in ids if i in self.place), None)

    def placements(self, graph: Graph) -> dict[int, str]:
        """`place`, for the ops of a rewritten graph."""
        return {op.id: engine for op in graph.ops if (engine := self.engine_of(op))}

    def partition_ends(self, graph: Graph) -> set[int]:
        """The cuts, and the tensors that pass between ops with different placements."""
        ends = set(self.cuts)
        if self.place:
            for tensor_id, op in graph.producers.items():
                if any(self.engine_of(x) != self.engine_of(op) for x in graph.consumers[tensor_id]):
                    ends.add(tensor_id)
        return ends
