"""Run the projections of one tensor, such as queries, keys and values, as one product.

The input is then read and prepared once, and the threads share one launch. Kernels read the
joined weights and the slices of the result where they lie, so neither is a copy.
"""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from jaxgraph.graph import Graph, Op, Tensor
from jaxgraph.graph.editing import passed_on
from jaxgraph.passes.context import Context
from jaxgraph.passes.raising.drafts import Raising

_MOST_SIBLINGS = 3  # that are neighbours. Later layers' results would wait in memory


class _Projection(NamedTuple):
    ops: Sequence[Op]  # the MatMul, and any Add of its bias
    weights: Tensor
    bias: Tensor | None


def join_siblings(graph: Graph, context: Context) -> Graph:
    if context.implementations:  # their patterns may name the products as the user wrote them
        return graph
    raising = Raising(graph, context, "join_siblings")
    families: dict[Hashable, list[_Projection]] = {}
    for op in raising.anchors("MatMul"):
        if found := _projection(raising, op):
            types = [t and t.dtype for t in (found.weights, found.bias, found.ops[-1].outputs[0])]
            key = op.inputs[0].id, repr(op.attrs), context.engine_of(op), *types
            families.setdefault(key, []).append(found)
    for family in families.values():
        if 1 < len(family) <= _MOST_SIBLINGS:
            raising.replacements |= {op.id: [] for each in family for op in each.ops}
            raising.replacements[family[0].ops[0].id] = list(_joined(raising, family))
    return raising.with_replacements(raising.replacements)


def _projection(raising: Raising, product: Op) -> _Projection | None:
    """If it has constant weights of its own, and its result is only split into heads.

    Any other reader might have run in its epilogue.
    """
    constants, (_, weights, *biases) = raising.context.constants, product.inputs

    def only_reader(op: Op) -> Op | None:
        readers = raising.readers(op.outputs[0])
        return readers[0] if len(readers) == 1 and op.outputs[0].id not in raising.results else None

    ops, result, reader = [product], product.outputs[0], only_reader(product)
    if reader and reader.kind == "Add" and not biases and reader.outputs[0].type == result.type:
        biases = [t for t in reader.inputs if t != result] or [result]
        ops, reader = [product, reader], only_reader(reader)
    if not (reader and reader.kind == "StaticReshape" and reader.outputs[0].rank > result.rank > 1):
        return None
    if weights.id not in constants or weights.rank != 2 or len(raising.readers(weights)) > 1:
        return None
    if not biases:
        return _Projection(ops, weights, None)
    is_row = biases[0].shape[-1:] == (biases[0].size,) == result.shape[-1:]
    source = raising.source(biases[0])
    return (
        _Projection(ops, weights, source)
        if is_row and source.id in constants and source.rank == 1
        else None
    )


def _joined(raising: Raising, family: Sequence[_Projection]) -> Iterator[Op]:
    first, results = family[0].ops[0], [each.ops[-1].outputs[0] for each in family]
    edges = list(itertools.accumulate((result.shape[-1] for result in results), initial=0))
    operands = [first.inputs[0]]
    biases = [each.bias for each in family if each.bias]
    column_axis = 0 if first.attrs["transpose_b"] else 1
    for parts, axis in (([each.weights for each in family], column_axis), (biases, 0)):
        if parts:
            shape = (*parts[0].shape[:axis], edges[-1], *parts[0].shape[axis + 1 :])
            operands.append(raising.new_tensor(parts[0].dtype, shape))
            yield raising.new_op(first, "Concat", parts, operands[-1:], axis=axis)
    whole = raising.new_tensor(results[0].dtype, (*results[0].shape[:-1], edges[-1]))
    product = raising.new_op(first, "MatMul", operands, [whole], **first.attrs)
    yield replace(product, origins=passed_on((op for x in family for op in x.ops), raising.name))
    for each, result, (start, end) in zip(family, results, itertools.pairwise(edges), strict=True):
        bounds = {"axes": (whole.rank - 1,), "starts": (start,), "ends": (end,)}
        yield raising.new_op(each.ops[-1], "Slice", [whole], [result], **bounds)
