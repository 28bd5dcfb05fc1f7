"""Narrows a failed check down to one op."""

from collections.abc import Callable

from jaxgraph.graph import Graph, Op, Tensor
from jaxgraph.graph.subgraphs import upstream


def first_divergence(graph: Graph, output: Tensor, fails: Callable[[Graph], bool]) -> Op | None:
    """An op behind `output` whose result is wrong although all that it reads is right.

    Bisects, compiling the graph up to one op at a time. Exposing every tensor at once would
    undo the very fusions that are most likely to be at fault.
    """
    suspects = list(upstream(graph, [output]).ops)
    while len(suspects) > 1:
        part = upstream(graph, suspects[len(suspects) // 2 - 1].outputs)
        inside, failed = {op.id for op in part.ops}, fails(part)
        suspects = [op for op in suspects if (op.id in inside) == failed]
    return suspects[0] if suspects else None
