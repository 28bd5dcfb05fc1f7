"""Replace ops of a graph, and keep track of what its author wrote."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from jaxgraph.graph.model import Graph, Op, Origin
from jaxgraph.graph.subgraphs import upstream


def fresh_ids(graph: Graph) -> tuple[Iterator[int], Iterator[int]]:
    """Op ids and tensor ids that mean nothing yet, in `graph` or to its author."""
    versions = (graph, graph.as_written)
    last_op = max((op.id for each in versions for op in each.ops), default=-1)
    last_tensor = max((i for each in versions for i in each.tensors), default=-1)
    return itertools.count(last_op + 1), itertools.count(last_tensor + 1)


def passed_on(ops: Iterable[Op], by: str) -> tuple[Origin, ...]:
    """The origins of whatever the pass named `by` puts in the place of `ops`."""
    origins = {origin.id: origin for op in ops for origin in op.stands_for}
    return tuple(
        origin if by in origin.passes else replace(origin, passes=(*origin.passes, by))
        for origin in origins.values()
    )


def spliced(graph: Graph, replacements: Mapping[int, Sequence[Op]]) -> Graph:
    """`graph` with other ops in the place of some, by id, less all that is then not needed.

    An input that is no longer read stays, so that callers need not know of the change.
    """
    if not replacements:
        return graph
    ops = tuple(new for op in graph.ops for new in replacements.get(op.id, [op]))
    needed = upstream(replace(graph, ops=ops), graph.outputs).ops
    return replace(graph, ops=needed, original=graph.as_written)
