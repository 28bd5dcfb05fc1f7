"""Decide what follows from the constants alone. The compiler computes those values, once."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from jaxgraph.graph import Tensor


class _Node(Protocol):
    """An op of a graph, or a step of a plan."""

    @property
    def inputs(self) -> Sequence[Tensor]: ...
    @property
    def outputs(self) -> Sequence[Tensor]: ...


Node = TypeVar("Node", bound=_Node)


@dataclass(frozen=True)
class Folding(Generic[Node]):
    folded: tuple[Node, ...]  # these read constants only
    live: tuple[Node, ...]
    constants: frozenset[int]  # the given tensors, and the results of `folded`


def fold_constants(
    nodes: Iterable[Node], given: Collection[int], kept_live: Iterable[Tensor] = ()
) -> Folding[Node]:
    """Split `nodes`, which are in topological order. One that writes `kept_live` stays live."""
    constants, live_ids = set(given), {t.id for t in kept_live}
    folded, live = [], []
    for node in nodes:
        results = {t.id for t in node.outputs}
        if all(t.id in constants for t in node.inputs) and results.isdisjoint(live_ids):
            constants |= results
            folded.append(node)
        else:
            live.append(node)
    return Folding(tuple(folded), tuple(live), frozenset(constants))
