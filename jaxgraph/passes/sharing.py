"""Compute equal ops on equal inputs once, wherever `Payoff` finds that it does no harm."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace

from jaxgraph.graph import Graph, Op, Tensor
from jaxgraph.graph.editing import passed_on, spliced
from jaxgraph.ops import OPS, traits_of
from jaxgraph.passes.context import Context
from jaxgraph.passes.folding import fold_constants
from jaxgraph.passes.payoff import Payoff

NAME = "share_repeats"


def share_repeats(graph: Graph, context: Context) -> Graph:
    """One round nearly always does it all. It can leave a tensor with fewer readers, though."""
    while (shared := _share(graph, context)) is not graph:
        graph = shared
    return graph


def is_shared(op: Op) -> bool:
    return any(NAME in origin.passes for origin in op.origins)


def _share(graph: Graph, context: Context) -> Graph:
    if len({(op.kind, *sorted(t.id for t in op.inputs)) for op in graph.ops}) == len(graph.ops):
        return graph  # the first repeat of any graph reads the very same tensors as its twin
    constants = fold_constants(graph.ops, context.constants).constants
    results, payoff = {t.id for t in graph.outputs}, Payoff(graph, context, constants)
    needed = set(results)
    kept_for: dict[int, Op] = {}  # by the id of a repeat, the twin that does its work
    # Readers come first, so that all which only a dropped repeat needs is dropped with it.
    for twins in reversed(_equal_ops(graph, context, constants & results)):
        wanted = [op for op in twins if any(t.id in needed for t in op.outputs)]
        if not wanted:
            continue
        sharers = [op for op in wanted if payoff.allows(op)] if len(wanted) > 1 else []
        for op in sharers[1:]:
            if len(op.outputs) == 1 or results.isdisjoint(t.id for t in op.outputs):
                kept_for[op.id] = sharers[0]
        needed.update(t.id for op in wanted if op.id not in kept_for for t in op.inputs)
        wanted_ids = {op.id for op in wanted}
        kept_for |= {op.id: wanted[0] for op in twins if op.id not in wanted_ids}
    return spliced(graph, _replacements(graph, kept_for, results)) if kept_for else graph


def _equal_ops(graph: Graph, context: Context, unique: Collection[int]) -> list[list[Op]]:
    """Value numbering: the ops in groups that give equal results, each after those that it reads.

    The `unique` tensors, and the cuts, equal no other. Nor do the results of a user's own op,
    whose function may have effects.
    """
    unique = {*unique, *context.cuts}
    numbers = {t.id: t.id for t in graph.inputs}  # by tensor id, the first one that equals it
    groups: dict[Hashable, list[Op]] = {}
    for op in graph.ops:
        alone = not traits_of(op).built_in or any(t.id in unique for t in op.outputs)
        key = op.id if alone else (context.engine_of(op), _computation(op, numbers))
        twins = groups.setdefault(key, [])
        twins.append(op)
        numbers.update((t.id, x.id) for t, x in zip(op.outputs, twins[0].outputs, strict=True))
    return list(groups.values())


def _computation(op: Op, numbers: Mapping[int, int]) -> Hashable:
    """All that the results of `op` depend on."""
    operands = [numbers[t.id] for t in op.inputs]
    if traits_of(op).commutative:
        operands.sort()
    sees_layout = "node" in OPS[op.kind].keywords  # as Dropout, whose stream follows the memory
    results = [(t.dtype, t.shape, t.order if sees_layout else None) for t in op.outputs]
    attrs = repr(sorted(op.attrs.items()))  # as text, since 0.0 == -0.0
    return op.kind, attrs, tuple(operands), tuple(results)


def _replacements(
    graph: Graph, kept_for: Mapping[int, Op], results: Collection[int]
) -> dict[int, Sequence[Op]]:
    repeats: dict[int, list[Op]] = {}  # by the id of the twin that is kept
    for op in graph.ops:
        if op.id in kept_for:
            repeats.setdefault(kept_for[op.id].id, []).append(op)

    replacements: dict[int, Sequence[Op]] = {}
    stand_ins: dict[int, Tensor] = {}
    for op in graph.ops:
        twin = kept_for.get(op.id)
        if twin and op.outputs[0].id in results:  # which stays a tensor, with a layout of its own
            origins = passed_on([op], NAME)
            copy = replace(op, kind="Reorder", inputs=twin.outputs, attrs={}, origins=origins)
            replacements[op.id] = [copy]
        elif twin:
            stand_ins.update(zip((t.id for t in op.outputs), twin.outputs, strict=True))
            replacements[op.id] = []
        elif op.id in repeats or any(t.id in stand_ins for t in op.inputs):
            inputs = tuple(stand_ins.get(t.id, t) for t in op.inputs)
            replacements[op.id] = [_also_for(replace(op, inputs=inputs), repeats.get(op.id, []))]
    return replacements


def _also_for(op: Op, repeats: Sequence[Op]) -> Op:
    if not repeats:
        return op
    own = {origin.id for origin in op.stands_for}
    gained = (origin for origin in passed_on(repeats, NAME) if origin.id not in own)
    return replace(op, origins=(*op.stands_for, *gained))
