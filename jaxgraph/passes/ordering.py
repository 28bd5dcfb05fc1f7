"""Change the order of a graph's ops, so that large tensors need not wait in memory."""

from collections import defaultdict
from dataclasses import replace

from jaxgraph.graph import Graph, Op
from jaxgraph.ops import traits_of
from jaxgraph.passes.context import Context

_LEAST_ELEMENTS = 1 << 17  # smaller updates wait until the end, to share a launch
_LEAST_WAIT = 4  # products that the update would wait for


def update_early(graph: Graph, context: Context) -> Graph:
    """Compute a large output as soon as can be, if only elementwise ops are left to do for it.

    An optimiser comes after the whole backward pass, so all gradients would be held until then.
    An update still waits for the other readers of its inputs, so that it can overwrite them.
    """
    tail = _elementwise_tail(graph)
    ready: dict[int, int] = {}  # by tensor id: the position of the last other op that it waits for
    last_reads, products = _last_reads(graph, tail), [0]
    due: dict[int, list[Op]] = defaultdict(list)
    ports = {tensor.id for tensor in graph.outputs}
    for position, op in enumerate(graph.ops):
        products.append(products[-1] + traits_of(op).product)
        start = position
        if op.id in tail:
            waits = (ready.get(t.id, last_reads.get(t.id, 0) * (t.size > 1)) for t in op.inputs)
            start = min(max(waits, default=0), position)
            is_large = any(t.id in ports and t.size > _LEAST_ELEMENTS for t in op.outputs)
            if is_large and products[position] - products[start + 1] >= _LEAST_WAIT:
                due[start].append(op)
        ready.update((tensor.id, start) for tensor in op.outputs)
    if not due:
        return graph

    ordered: dict[int, Op] = {}
    positions = {op.id: position for position, op in enumerate(graph.ops)}
    for position, op in enumerate(graph.ops):
        ordered.setdefault(op.id, op)
        waiting, found = list(due.get(position, ())), dict[int, Op]()
        while waiting:
            if (each := waiting.pop()).id not in ordered and positions[each.id] not in found:
                found[positions[each.id]] = each
                waiting += filter(None, (graph.producers.get(t.id) for t in each.inputs))
        ordered |= {found[n].id: found[n] for n in sorted(found)}
    return replace(graph, ops=tuple(ordered.values()), original=graph.as_written)


def _elementwise_tail(graph: Graph) -> set[int]:
    """The ids of the elementwise and cheap ops that lead to no op of another kind."""
    tail: set[int] = set()
    for op in reversed(graph.ops):
        traits = traits_of(op)
        readers = (reader for tensor in op.outputs for reader in graph.consumers[tensor.id])
        is_light = (traits.elementwise or traits.cheap) and not traits.has_effects
        if is_light and all(reader.id in tail for reader in readers):
            tail.add(op.id)
    return tail


def _last_reads(graph: Graph, tail: set[int]) -> dict[int, int]:
    """By tensor id, where an op outside the tail reads it last, even through cheap ops."""
    last: dict[int, int] = {}
    for position, op in reversed(list(enumerate(graph.ops))):
        if op.id not in tail:
            through = (last.get(t.id, 0) for t in op.outputs if traits_of(op).cheap)
            latest = max([position, *through])
            last |= {t.id: max(latest, last.get(t.id, 0)) for t in op.inputs}
    return last
