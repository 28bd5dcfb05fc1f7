"""Move the transposes that `vmap` puts inside a softmax or its gradient out of the way.

Grouped-query attention in `jax.nn` has them, unless a mask or a bias comes first.
"""

from jaxgraph.graph import Graph, Op, Tensor
from jaxgraph.ops.movement import permutation
from jaxgraph.passes.context import Context
from jaxgraph.passes.raising.drafts import Raising

_NAME = "align_softmax"


def align_softmax(graph: Graph, context: Context) -> Graph:
    graph = Raising(graph, context, _NAME).each(["Subtract"], _align_maximum)
    return Raising(graph, context, _NAME).each(["Add"], _align_terms)


def _align_maximum(raising: Raising, difference: Op) -> None:
    """transpose(x) - transpose(max(x)) becomes transpose(x) - max(transpose(x))."""
    moved, shift = difference.inputs
    transpose = raising.producer(moved)
    if not transpose or transpose.kind != "StaticTranspose" or shift.rank != moved.rank:
        return
    x, order = transpose.inputs[0], permutation(transpose)
    reduced = [n for n, size in enumerate(shift.shape) if size != moved.shape[n]]
    kept = [order[n] for n, size in enumerate(shift.shape) if size > 1]
    if reduced and _axes_of_maximum(raising, shift, x) == kept:
        last = raising.graph.producers[shift.id]
        new = raising.new_op(last, "ReduceMax", [moved], [shift], axes=reduced, keep_dims=True)
        raising.replacements[last.id] = [new]


def _align_terms(raising: Raising, total: Op) -> None:
    """transpose(a) + transpose(y * sum(c)) becomes transpose(a + y * sum(c))."""
    moves = [
        op for op in map(raising.producer, total.inputs) if op and op.kind == "StaticTranspose"
    ]
    if len(moves) < 2 or permutation(moves[0]) != permutation(moves[1]):
        return
    a, b = terms = [op.inputs[0] for op in moves]
    products = (op for op in map(raising.producer, terms) if op and op.kind == "Multiply")
    factors = (raising.producer(raising.source(t)) for op in products for t in op.inputs)
    is_plain = a.type == b.type and total.inputs[0].type == total.inputs[1].type
    if is_plain and any(op and op.kind == "ReduceSum" for op in factors):
        inner = raising.new_tensor(total.outputs[0].dtype, a.shape)
        order = permutation(moves[0])
        raising.replacements[total.id] = [
            raising.new_op(total, "Add", terms, [inner]),
            raising.new_op(total, "StaticTranspose", [inner], total.outputs, order=order),
        ]


def _axes_of_maximum(raising: Raising, tensor: Tensor, x: Tensor) -> list[int] | None:
    """If `tensor` only moves a maximum of `x`: the axis of `x` in each of its own longer than 1."""
    op = raising.producer(tensor)
    if not op or len(raising.readers(tensor)) > 1 or tensor.dtype != x.dtype:
        return None
    source = op.inputs[0] if op.inputs else None
    if op.kind == "ReduceMax" and source == x and tensor.rank == x.rank:
        return _long_axes(tensor)
    if not source or op.kind not in ("StaticReshape", "StaticTranspose"):
        return None
    if (axes := _axes_of_maximum(raising, source, x)) is None:
        return None
    if op.kind == "StaticTranspose":
        by_source = dict(zip(_long_axes(source), axes, strict=True))
        return [by_source[axis] for axis in permutation(op) if axis in by_source]
    sizes = [tensor.shape[axis] for axis in _long_axes(tensor)]
    return axes if sizes == [x.shape[axis] for axis in axes] else None


def _long_axes(tensor: Tensor) -> list[int]:
    return [axis for axis, size in enumerate(tensor.shape) if size > 1]
