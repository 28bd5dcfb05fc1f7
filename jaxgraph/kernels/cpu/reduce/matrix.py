"""Large tensors as matrices: reductions along their rows, and sums down their columns.

Each task adds its own rows into a row of partial sums. A second kernel adds those in a fixed order.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from jaxgraph.graph import DType, Op, Shape
from jaxgraph.kernels.candidate import Declined
from jaxgraph.kernels.cpu.expr.nodes import Expr, Name, node
from jaxgraph.kernels.cpu.expr.reduction import Reduction, reductions, renamed
from jaxgraph.kernels.cpu.expr.stores import bundled, destinations
from jaxgraph.kernels.cpu.expr.view import View
from jaxgraph.kernels.cpu.reduce.match import arranged_as, by_rows, reads_own_row, reduction_steps
from jaxgraph.kernels.cpu.reduce.rows import RowLoops
from jaxgraph.kernels.cpu.reduce.split import are_contiguous, runs_along_rows, write_reductions
from jaxgraph.kernels.cpu.scope import CpuScope
from jaxgraph.kernels.cpu.vector.indices import ceil_div, round_up
from jaxgraph.kernels.step import Step
from jaxgraph.ops import traits_of

_MOST_ROWS = 128  # that a task adds one after another; a longer sum would drift
_TASKS_PER_THREAD = 4


@dataclass(frozen=True)
class Matrix:
    shape: Shape
    along_rows: bool  # whether memory runs along them
    sums_columns: bool  # whether it may
    name = "rows_joint"

    @staticmethod
    def around(scope: CpuScope, operand: Expr) -> Iterator["Matrix"]:
        """Those for which a reduction of `operand` runs along the rows, or down the columns."""
        along_rows, (count, length) = runs_along_rows(operand), operand.shape
        rows, columns = (count, length) if along_rows else (length, count)
        sums_columns = rows >= scope.target.threads and 2 * columns >= scope.target.lanes
        if sums_columns and not along_rows:
            yield Matrix((rows, columns), along_rows=True, sums_columns=True)
        yield Matrix(operand.shape, along_rows, sums_columns and along_rows)

    def admitting(self, value: Expr) -> "Matrix":
        (rows, columns), placeholders = self.shape, value.placeholders()
        for reduction in reductions([value]):
            operand = self._as_rows(reduction)
            if operand.shape != self.shape or self._column_sums(operand):
                raise Declined("its reductions run along different axes")
            if not reads_own_row(operand):
                raise Declined("a row depends on another")
        sums = self._column_sums(value)
        sizes = [columns] if sums else [rows * columns, rows] if placeholders else [rows * columns]
        is_uniform = len({(x.view, x in sums) for x in placeholders}) <= 1
        if math.prod(value.shape) not in sizes or not is_uniform:
            raise Declined("its results do not line up")
        return self

    def steps(self, scope: CpuScope, stores: list[Expr], ops: list[Op]) -> list[Step]:
        totals = [x for x in stores if self._column_sums(x)]
        operand = self._as_rows(reductions(stores)[0])
        results = [
            by_rows(x, self.shape) if x.placeholders() else arranged_as(operand, x)
            for x in stores
            if x not in totals
        ]
        if any(x.shape not in (self.shape, (self.shape[0], 1)) for x in results):
            raise Declined("its results do not line up")
        wide = [x for x in results if x.shape == self.shape]
        narrow = [x for x in results if x not in wide]
        if totals:
            return self._with_column_sums(scope, wide, narrow, totals, ops)
        results = [bundled(wide), *narrow] if wide else narrow
        anchor = next(op for op in ops if traits_of(op).may_reduce)
        return reduction_steps(scope, ops, results, anchor)

    def _with_column_sums(
        self,
        scope: CpuScope,
        wide: Sequence[Expr],
        narrow: Sequence[Expr],
        totals: Sequence[Expr],
        ops: list[Op],
    ) -> list[Step]:
        (rows, columns), target = self.shape, scope.target
        sums = {x.name: None for total in totals for x in total.placeholders()}
        share = ceil_div(rows, target.threads * _TASKS_PER_THREAD)
        enough = ceil_div(scope.costs.task_elements // 4, columns)
        per_task = round_up(
            min(max(share, enough), _MOST_ROWS), RowLoops.height(target, self.shape)
        )
        tasks = ceil_div(rows, per_task)
        partials = {
            x: scope.temporary(DType.f32, tasks, columns) for x in sums if isinstance(x, Reduction)
        }
        own_row = View((((tasks, columns), (per_task, 0)), ((columns, 1),)))
        additions = []
        for reduction, partial in partials.items():
            before, place = (
                node(leaf, "float", self.shape, payload=partial, view=own_row)
                for leaf in ("load", "place")
            )
            additions.append(before.apply("add", self._as_rows(reduction)).apply("store", place))
        results = [bundled([*wide, *additions]), *narrow]
        operands = [x.operand for x in reductions(results)]
        if not are_contiguous([*operands, *results], along_rows=True, lanes=target.lanes):
            raise Declined("its operands lie in memory in different orders, or in short runs")

        k = scope.kernel(*destinations(results))
        loops = RowLoops(k, results, self.shape)
        (task,) = k.tasks(tasks, cycles=loops.cycles + len(partials) * rows * columns / k.lanes)
        for partial in partials.values():
            for column, live in k.vectors(columns):
                (k.buffer(partial) + task * columns + column).store(k.zeros, live)
        loops.write_task(task, per_task)

        joins: dict[Name, Reduction] = {
            x: replace(x, operand=scope.load(t).swapped) for x, t in partials.items()
        }
        joined = [by_rows(renamed(total, joins), (columns, tasks)) for total in totals]
        first = k.finish(ops, "rows")
        return [first, write_reductions(scope, joined).finish(ops, "rows")]

    def _is_column_sum(self, reduction: Reduction) -> bool:
        operand = reduction.operand
        is_across = operand.shape == self.shape[::-1] and not runs_along_rows(operand)
        return self.sums_columns and reduction.combine == "add" and is_across

    def _column_sums(self, expr: Expr) -> list[Expr]:
        return [
            x
            for x in expr.placeholders()
            if isinstance(x.name, Reduction) and self._is_column_sum(x.name)
        ]

    def _as_rows(self, reduction: Reduction) -> Expr:
        if self._is_column_sum(reduction):
            return reduction.operand.swapped
        if runs_along_rows(reduction.operand) != self.along_rows:
            raise Declined("its operands lie in memory in different orders")
        return reduction.operand
