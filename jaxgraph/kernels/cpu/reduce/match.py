"""Match softmax, norms and reductions with their elementwise neighbours."""

import math
from collections.abc import Iterator
from functools import partial

from jaxgraph.graph import Op, Tensor
from jaxgraph.kernels.candidate import Candidate, Declined
from jaxgraph.kernels.cpu.expr.nodes import Expr
from jaxgraph.kernels.cpu.expr.reduction import reductions
from jaxgraph.kernels.cpu.reduce.split import (
    by_direction,
    needs_split,
    split_reductions,
    write_reductions,
)
from jaxgraph.kernels.cpu.region import Region
from jaxgraph.kernels.cpu.scope import CpuScope
from jaxgraph.kernels.step import Step


def reduction(scope: CpuScope, op: Op) -> Iterator[Candidate]:
    if not scope.reduces(op):
        raise Declined("it reduces nothing")
    region, size = Region(scope, op), max(tensor.size for tensor in op.inputs)
    main, *others = region.apply(op, lambda tensor: region.read(tensor, size=size))

    def stored(tensor: Tensor, value: Expr) -> Expr:
        result, views, passes = (
            scope.store(value, tensor),
            value.views("placeholder"),
            reductions([value]),
        )
        if not passes:
            return result
        shape = passes[0].operand.shape
        result = result.arranged_like(views[0], (shape[0], -1))
        operands = [reduction.operand for reduction in passes]
        same_shape = all(x.shape == shape for x in operands) and result.shape[1] in (1, shape[1])
        if not (same_shape and all(map(_reads_own_row, (result, *operands)))):
            raise Declined("its reductions run along different axes")
        return result

    def ending(tensor: Tensor, value: Expr) -> Expr:
        if main.placeholders() and not value.placeholders():
            raise Declined("its result is unused")
        return stored(tensor, value)

    results = [region.follow({op.outputs[0]: main}, ending), *map(stored, op.outputs[1:], others)]
    operand = reductions(results)[0].operand
    results = [x if x.placeholders() else _arranged_as(operand, x) for x in results]
    parts = by_direction(results).values()

    def emit(may_split: bool) -> list[Step]:
        steps, last = [], []
        for part in parts:
            if may_split and needs_split(scope.target, part):
                before, part = split_reductions(scope, op, part)
                steps += before
            last += part
        return [*steps, write_reductions(scope, last).finish(region.ops, "rows")]

    drawback = ""
    if any(needs_split(scope.target, part) for part in parts):
        yield region.candidate("rows_split", partial(emit, True))
        drawback = "its rows are ragged, or too few for the threads"
    yield region.candidate("rows", partial(emit, False), drawback=drawback)


def _arranged_as(operand: Expr, result: Expr) -> Expr:
    """`result` with its elements where `operand` has them, so that both take one trip."""
    view, place = operand.largest_view, result.place.leaf_view
    if not (view and place and view.elements == place.elements == math.prod(operand.shape)):
        return result
    ranked = sorted(view.runs, key=lambda run: -run[1])
    in_memory = result.arranged_like(place, (-1,)).reshape(*(size for size, _ in ranked))
    return in_memory.transpose(*map(ranked.index, view.runs)).reshape(*operand.shape)


def _reads_own_row(root: Expr) -> bool:
    """Whether each row takes the reductions of the same row, and of no other."""
    step = min(1, root.shape[0] - 1)
    return all(view.stride(0) == step and not view.varies(1) for view in root.views("placeholder"))
