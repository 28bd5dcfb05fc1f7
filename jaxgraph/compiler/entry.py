"""The way in: `compile`."""

from collections.abc import Collection, Mapping
from typing import Any, overload

from jaxgraph.compiler.arguments import Arguments
from jaxgraph.compiler.options import Options
from jaxgraph.compiler.programs.batched import BatchedProgram
from jaxgraph.compiler.programs.program import Program
from jaxgraph.compiler.programs.stateful import StatefulProgram
from jaxgraph.graph import Graph, GraphError


@overload
def compile(
    graph: Graph,
    constants: Arguments | None = None,
    *,
    state: None = None,
    **options: Any,
) -> Program: ...


@overload
def compile(
    graph: Graph, constants: Arguments | None = None, *, state: Mapping[Any, Any], **options: Any
) -> StatefulProgram: ...


def compile(
    graph: Graph,
    constants: Arguments | None = None,
    *,
    max_batch: int | None = None,
    batched: Collection[Any] | None = None,
    state: Mapping[Any, Any] | None = None,
    max_length: int | None = None,
    **options: Any,
) -> Program | StatefulProgram:
    """A callable for `graph`, which compiles once for each set of input shapes.

    Args:
        constants: Inputs that are copied, folded and packed now, by tensor id or name. They
            join the constants that the graph carries, and win over those.
        max_batch: Compile now for every batch from 1 to this, and never again.
        batched: The inputs whose first axis is that batch, if not the likely ones.
        state: Inputs that stay inside the program, each with the output that replaces it.
        max_length: The positions for which a decoder's cache has room at first.
        options: The fields of `Options`: `engine`, `policy`, `kernels`, `winograd`, `threads`,
            `tune`, `deterministic`, `cuts`, `place`, `extensions`, `disk_cache` and `cache_bytes`.
    """
    given = {} if constants is None else constants
    if state is not None:
        if max_batch is not None or batched is not None:
            raise GraphError(
                "a program with state cannot pad its batch", hint="leave max_batch out"
            )
        return StatefulProgram(graph, given, Options(**options), state, max_length)
    if max_length is not None:
        raise GraphError("max_length has no meaning without state")
    if max_batch is not None:
        return BatchedProgram(graph, given, Options(**options), max_batch, batched)
    if batched is not None:
        raise GraphError("batched has no meaning without max_batch")
    return Program(graph, given, Options(**options))
