"""The passes, in the order in which they run."""

from collections.abc import Callable, Iterable
from typing import TypeAlias

from jaxgraph.frontend.rules import Rewrite
from jaxgraph.graph import Graph, GraphError
from jaxgraph.graph.errors import blame
from jaxgraph.graph.logarithms import with_direct_logarithms
from jaxgraph.passes.attention import recompute_scores
from jaxgraph.passes.caches import bound_caches
from jaxgraph.passes.context import Context
from jaxgraph.passes.narrowing import narrow_to_slices
from jaxgraph.passes.ordering import update_early
from jaxgraph.passes.padding import absorb_padding
from jaxgraph.passes.raising.activations import gate_by_relu, raise_gelu
from jaxgraph.passes.raising.alignment import align_softmax
from jaxgraph.passes.raising.norms import raise_norms
from jaxgraph.passes.raising.rotary import raise_rotary
from jaxgraph.passes.raising.softmax import raise_softmax
from jaxgraph.passes.sharing import share_repeats
from jaxgraph.passes.siblings import join_siblings
from jaxgraph.passes.splits import split_into_slices

# Either gives back the very graph that it got, if it finds nothing to change.
Pass: TypeAlias = Rewrite | Callable[[Graph, Context], Graph]


def direct_logarithms(graph: Graph, context: Context) -> Graph:
    """This is part of what a graph means, so it holds across cuts and placements too."""
    return with_direct_logarithms(graph)


BUILT_IN: tuple[Pass, ...] = (
    direct_logarithms,  # first, since it would change the Log of a softmax that was spelt out
    split_into_slices,
    absorb_padding,
    align_softmax,
    raise_softmax,
    raise_norms,
    raise_gelu,
    raise_rotary,
    gate_by_relu,
    narrow_to_slices,
    bound_caches,
    share_repeats,
    join_siblings,
    update_early,
    recompute_scores,  # last, since it puts the ops of one kernel side by side
)


def optimize(graph: Graph, context: Context) -> Graph:
    """The graph that is compiled: after the user's rewrites, and then the built-in passes."""
    return run_passes(graph, [*users_passes(context), *BUILT_IN], context)


def users_passes(context: Context) -> list[Pass]:
    return [rule for rule in context.rules if isinstance(rule, Rewrite)]


def run_passes(graph: Graph, passes: Iterable[Pass], context: Context) -> Graph:
    """Each runs once, in the order given."""
    with blame(source=graph.source):
        for each in passes:
            graph = _run(each, graph, context)
    return graph


def _run(step: Pass, graph: Graph, context: Context) -> Graph:
    name = step.name if isinstance(step, Rewrite) else step.__name__
    try:
        if isinstance(step, Rewrite):
            result = step.apply(graph, context.partition_ends(graph))
        else:
            result = step(graph, context)
        if result is not graph:
            _verify(graph, result)
    except GraphError as error:
        error.cause = f"pass {name}: {error.cause}"
        raise
    except Exception as error:
        raise GraphError(f"pass {name}: {type(error).__name__}: {error}") from error
    return result


def _verify(before: Graph, after: Graph) -> None:
    """Catch a broken graph here, where it is known which pass broke it."""
    if (after.inputs, after.outputs) != (before.inputs, before.outputs):
        raise GraphError("it changed the graph's ports")
    tensors, op_ids = {t.id: t for t in after.inputs}, set()
    for op in after.ops:
        if op.id in op_ids or any(t.id in tensors for t in op.outputs):
            raise GraphError("it used an id twice", op=op)
        if any(t.id not in tensors or tensors[t.id].type != t.type for t in op.inputs):
            raise GraphError("it left an operand that no earlier op writes", op=op)
        op_ids.add(op.id)
        tensors.update((t.id, t) for t in op.outputs)
    if missing := [t.id for t in after.outputs if t.id not in tensors]:
        raise GraphError(f"it left no op that writes output {missing[0]}")
