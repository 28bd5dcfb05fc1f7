"""The order in which each tensor lies in memory, wherever it reaches memory."""

from collections.abc import Collection

from jaxgraph.graph import Graph, Order
from jaxgraph.ops import traits_of


def memory_orders(graph: Graph, constants: Collection[int], declared: bool) -> dict[int, Order]:
    """Ports lie as the graph declares, or else row-major. The rest follow from the ops."""
    ports = [t for t in (*graph.inputs, *graph.outputs) if t.id not in constants]
    orders = {t.id: tuple(range(t.rank)) for t in (*graph.inputs, *graph.outputs)}
    if declared:
        orders |= {t.id: t.order for t in ports}
    for op in graph.ops:
        for tensor in op.outputs:
            orders.setdefault(tensor.id, traits_of(op).order(op, tensor, orders))
    return orders
