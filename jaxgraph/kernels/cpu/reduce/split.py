"""Choose the kernel for some reductions, and cut up those that no single kernel does well.

Such a row is reduced in pieces, by one kernel for each pass. A small kernel then joins the pieces.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from jaxgraph.graph import DType, Op, Shape
from jaxgraph.kernels.candidate import Declined
from jaxgraph.kernels.cpu.elementwise.chain import Chain
from jaxgraph.kernels.cpu.expr.nodes import Expr, Name, placeholder
from jaxgraph.kernels.cpu.expr.reduction import Reduction, in_passes, per_row, reductions, renamed
from jaxgraph.kernels.cpu.expr.stores import destinations
from jaxgraph.kernels.cpu.kernel import KernelBuilder
from jaxgraph.kernels.cpu.reduce.columns import write_columns
from jaxgraph.kernels.cpu.reduce.rows import write_rows
from jaxgraph.kernels.cpu.scope import CpuScope
from jaxgraph.kernels.cpu.target.description import Target
from jaxgraph.kernels.cpu.vector.indices import ceil_div, round_up
from jaxgraph.kernels.step import Step

_Direction = tuple[Shape, bool]  # what is reduced, and whether memory runs along its rows

_MIN_STEPS = 64  # in a piece of a column


def runs_along_rows(operand: Expr) -> bool:
    view = operand.largest_view
    return view is None or view.inner_stride(1) == 1 or not view.varies(0)


def _direction(results: Sequence[Expr]) -> _Direction | None:
    for operand in (reduction.operand for reduction in reductions(results)):
        return operand.shape, runs_along_rows(operand)
    return None


def by_direction(results: Sequence[Expr]) -> dict[_Direction | None, list[Expr]]:
    """Those whose reductions run the same way share their passes. One with none may join them."""
    ways, parts = [_direction([result]) for result in results], defaultdict(list)
    for result, way in zip(results, ways, strict=True):
        parts[way or next((x for x in ways if x and x[0] == result.shape), None)].append(result)
    return parts


def write_reductions(scope: CpuScope, results: Sequence[Expr]) -> KernelBuilder:
    k = scope.kernel(*destinations(results))
    for way, part in by_direction(results).items():
        if way is None:
            for result in part:
                Chain.of(result, k.lanes).write(k)
        elif are_contiguous([*(x.operand for x in reductions(part)), *part], way[1], k.lanes):
            (write_rows if way[1] else write_columns)(k, part)
        else:
            raise Declined("its operands lie in memory in different orders, or in short runs")
    return k


def are_contiguous(roots: Sequence[Expr], along_rows: bool, lanes: int) -> bool:
    """Whether all buffers as large as the first root run along the rows, or else across them."""
    views = (view for root in roots for view in root.views("load", "place"))
    large = [view for view in views if view.elements == math.prod(roots[0].shape)]
    steps = {view.stride(1, lanes) if along_rows else view.inner_stride(0) for view in large}
    return steps - {-1} == {1}  # a reversed vector is a shuffle away


def needs_split(target: Target, results: Sequence[Expr]) -> bool:
    """Whether rows are broken into ragged runs, or are too few to share among the threads."""
    way = _direction(results)
    if way is None or math.prod(way[0]) < target.costs.least_passes:
        return False
    (count, length), along_rows = way
    view = reductions(results)[0].operand.largest_view
    if view is None:
        return False
    if along_rows:
        is_ragged = view.stride(1, target.lanes) is None and 2 * view.axes[1][-1][0] >= target.lanes
        return is_ragged or count < target.threads
    is_one_plane = (view.stride(0), view.stride(1)) == (1, count)
    return (
        is_one_plane
        and length >= 4 * _MIN_STEPS
        and count < target.costs.column_vectors * target.lanes * target.threads
    )


def split_reductions(
    scope: CpuScope, op: Op, results: Sequence[Expr]
) -> tuple[list[Step], list[Expr]]:
    """The steps that reduce the pieces, and `results` as they follow from what those leave."""
    split = _Split(scope, op, results)
    for together in in_passes(results):
        split.reduce(together)
    wide = [result for result in results if result.shape[1] > 1]
    narrow = [split.over_pieces(result) for result in results if result not in wide]
    return split.steps, [*split.hoisted(wide), *narrow]


class _Split:
    def __init__(self, scope: CpuScope, op: Op, results: Sequence[Expr]) -> None:
        self.scope, self.op, way = scope, op, _direction(results)
        view = reductions(results)[0].operand.largest_view
        assert way and view
        (self.count, self.length), along_rows = way
        if len(view.axes[1]) > 1:
            self.piece = view.axes[1][-1][0]
        elif along_rows:
            self.piece = scope.costs.task_elements // 2
        else:
            self.piece = round_up(
                max(ceil_div(scope.costs.task_elements, self.count), _MIN_STEPS), _MIN_STEPS
            )
        # Pieces are taken in the order in which they lie in memory.
        self.rows_first = along_rows and (self.count == 1 or view.inner_stride(0) > self.piece)
        self.steps: list[Step] = []
        self._joins: dict[Name, Reduction] = {}
        self._known: dict[Expr, Expr] = {}

    def reduce(self, together: Sequence[Reduction]) -> None:
        (whole, rest), stores = divmod(self.length, self.piece), []
        shape, order = (self.count, whole + bool(rest)), (0, 1) if self.rows_first else (1, 0)
        spans = [(0, whole, self.piece), (whole, bool(rest), rest)]
        for x, operand in zip(together, self.hoisted([x.operand for x in together]), strict=True):
            partial = self.scope.temporary(DType.f32, *shape, order=order)
            self._joins[x] = replace(x, operand=self.scope.load(partial))
            store = self.scope.store(placeholder(shape), partial)
            for first, number, size in (span for span in spans if span[1]):
                pieces = operand.slice(1, first * self.piece, number * size)
                pieces = pieces.reshape(-1, number, size).transpose(*order, 2).reshape(-1, size)
                place = store.slice(1, first, number).transpose(*order).reshape(-1, 1)
                value = placeholder(place.shape, replace(x, operand=pieces)) if size > 1 else pieces
                stores.append(place.filled(value))
        self._add_step(stores)

    def over_pieces(self, expr: Expr) -> Expr:
        """With each reduction taken over its pieces."""
        return renamed(expr, self._joins)

    def hoisted(self, roots: Sequence[Expr]) -> list[Expr]:
        """`roots` with no reductions left: a step works out what they need for each row."""
        stores = []
        for x in (x for x in per_row(roots) if x not in self._known):
            values = self.scope.temporary(DType.f32, self.count, 1)
            stores.append(self.scope.store(self.over_pieces(x).slice(1, 0, 1), values))
            self._known[x] = self.scope.load(values).broadcast(x.shape)
        self._add_step(stores)
        return [root.replaced(self._known) for root in roots]

    def _add_step(self, stores: Sequence[Expr]) -> None:
        if stores:
            self.steps.append(write_reductions(self.scope, stores).finish([self.op], "rows"))
