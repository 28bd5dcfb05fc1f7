"""Match softmax, norms and reductions with their elementwise neighbours."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

from jaxgraph.graph import Op, Shape, Tensor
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
        result, passes = scope.store(value, tensor), reductions([value])
        return by_rows(result, passes[0].operand.shape) if passes else result

    def ending(tensor: Tensor, value: Expr) -> Expr:
        if main.placeholders() and not value.placeholders():
            raise Declined("its result is unused")
        return stored(tensor, value)

    results = [region.follow({op.outputs[0]: main}, ending), *map(stored, op.outputs[1:], others)]
    operand = reductions(results)[0].operand
    results = [x if x.placeholders() else arranged_as(operand, x) for x in results]
    emit, drawback = partial(reduction_steps, scope, region.ops, results, op), ""
    if any(needs_split(scope.target, part) for part in by_direction(results).values()):
        yield region.candidate("rows_split", emit)
        drawback = "its rows are ragged, or too few for the threads"
    yield region.candidate("rows", partial(emit, may_split=False), drawback=drawback)


def reduction_steps(
    scope: CpuScope, ops: Sequence[Op], results: Sequence[Expr], anchor: Op, may_split: bool = True
) -> list[Step]:
    steps, last = [], []
    for part in by_direction(results).values():
        if may_split and needs_split(scope.target, part):
            before, part = split_reductions(scope, anchor, part)
            steps += before
        last += part
    return [*steps, write_reductions(scope, last).finish(ops, "rows")]


def by_rows(result: Expr, shape: Shape) -> Expr:
    """A store with a row for each row of its reductions, whose operands must have `shape`."""
    operands = [reduction.operand for reduction in reductions([result])]
    fits = math.prod(result.shape) in (shape[0], math.prod(shape))
    if fits and all(x.shape == shape for x in operands):
        result = result.arranged_like(result.views("placeholder")[0], (shape[0], -1))
        if all(map(reads_own_row, (result, *operands))):
            return result
    raise Declined("its reductions run along different axes")


def arranged_as(operand: Expr, result: Expr) -> Expr:
    """`result` with its elements where `operand` has them, so that both take one trip."""
    view, place = operand.largest_view, result.place.leaf_view
    if not (view and place and view.elements == place.elements == math.prod(operand.shape)):
        return result
    ranked = sorted(view.runs, key=lambda run: -run[1])
    in_memory = result.arranged_like(place, (-1,)).reshape(*(size for size, _ in ranked))
    return in_memory.transpose(*map(ranked.index, view.runs)).reshape(*operand.shape)


def reads_own_row(root: Expr) -> bool:
    """Whether each row takes the reductions of the same row, and of no other."""
    step = min(1, root.shape[0] - 1)
    return all(view.stride(0) == step and not view.varies(1) for view in root.views("placeholder"))
