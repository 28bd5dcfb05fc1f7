"""Apply a user's rules, and the built-in passes, to a graph that is being compiled."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial

from jaxgraph.compiler.options import Options
from jaxgraph.graph import Graph
from jaxgraph.graph.errors import blame
from jaxgraph.kernels.step import Step
from jaxgraph.passes.context import Context
from jaxgraph.passes.pipeline import optimize, run_passes, users_passes


def optimized(
    graph: Graph,
    constants: Collection[int],
    options: Options,
    donors: Mapping[int, int] | None = None,
) -> tuple[Graph, Options]:
    """The graph after all the passes, and the options with a placement for each of its ops."""
    donors = donors or {}
    context = replace(_context(options, constants), state={*donors, *donors.values()})
    graph = optimize(graph, context)
    return graph, replace(options, place=context.placements(graph)) if options.place else options


def rewritten(graph: Graph, options: Options) -> Graph:
    """The graph after the user's rewrites alone."""
    context = _context(options)
    return run_passes(graph, users_passes(context), context)


def implemented(graph: Graph, options: Options) -> list[Step]:
    """A step for each match of an implementation. Of two that overlap, the first one wins."""
    context = _context(options)
    steps: list[Step] = []
    taken: set[int] = set()
    with blame(source=graph.source):
        for rule in context.implementations:
            barriers = set(graph.tensors) if options.policy == "debug" else set()
            for match in rule.find(graph, barriers | context.partition_ends(graph)):
                if taken.isdisjoint(op_ids := {op.id for op in match.ops}):
                    taken |= op_ids
                    lower, key = partial(rule.lower, match), f"{rule.name}{match.ops}"
                    steps.append(
                        Step(match.ops, match.inputs, match.root.outputs, lower, key, rule.name)
                    )
    return steps


def _context(options: Options, constants: Collection[int] = ()) -> Context:
    return Context(constants, options.cuts, options.place, options.rules)
