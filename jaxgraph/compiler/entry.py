"""The way in: `compile`."""

from collections.abc import Collection
from typing import Any

from jaxgraph.compiler.arguments import Arguments
from jaxgraph.compiler.options import Options
from jaxgraph.compiler.programs.batched import BatchedProgram
from jaxgraph.compiler.programs.program import Program
from jaxgraph.graph import Graph, GraphError


def compile(
    graph: Graph,
    constants: Arguments | None = None,
    *,
    max_batch: int | None = None,
    batched: Collection[Any] | None = None,
    **options: Any,
) -> Program:
    """A callable for `graph`, which compiles once for each set of input shapes.

    Args:
        constants: Inputs that are copied, folded and packed now, by tensor id or name. They
            join the constants that the graph carries, and win over those.
        max_batch: Compile now for every batch from 1 to this, and never again.
        batched: The inputs whose first axis is that batch, if not the likely ones.
        options: The fields of `Options`: `engine`, `policy`, `kernels`, `winograd`, `threads`,
            `tune`, `deterministic`, `cuts`, `place`, `extensions`, `disk_cache` and `cache_bytes`.
    """
    given = {} if constants is None else constants
    if max_batch is not None:
        return BatchedProgram(graph, given, Options(**options), max_batch, batched)
    if batched is not None:
        raise GraphError("batched has no meaning without max_batch")
    return Program(graph, given, Options(**options))
