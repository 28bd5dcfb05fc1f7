"""Several stores as one expression, so that one loop computes what they share only once."""

from collections.abc import Sequence

from jaxgraph.graph import Tensor
from jaxgraph.kernels.cpu.expr.nodes import Expr


def with_stores(value: Expr, stores: Sequence[Expr]) -> Expr:
    """`value`, whose evaluation also makes `stores`, which have its shape.

    All of their operands are read before the first is made, so a store may overwrite one.
    """
    return value.apply("first", *(x.args[0] for x in stores), *stores) if stores else value


def bundled(stores: Sequence[Expr]) -> Expr:
    """The first store, which makes the others too."""
    first, *others = stores
    return with_stores(first.args[0], others).apply("store", first.place)


def in_memory_order(store: Expr) -> Expr:
    """With one axis, which runs through its destination from start to end."""
    return store.arranged_like(store.place.leaf_view, (-1,))


def destinations(roots: Sequence[Expr]) -> list[Tensor]:
    """All that `roots` write."""
    stores = (x for root in roots for x in reversed(root.nodes()) if x.op == "store")
    return list(dict.fromkeys(x.destination for x in stores))
