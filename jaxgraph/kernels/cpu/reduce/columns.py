"""Reductions across an outer axis: each lane follows one column down, so no lanes are combined."""

from collections.abc import Sequence

from jaxgraph.graph import DType
from jaxgraph.kernels.cpu.expr.nodes import Expr, Name
from jaxgraph.kernels.cpu.expr.reduction import Reduction, in_passes, per_row, reductions
from jaxgraph.kernels.cpu.kernel import KernelBuilder, Lanes
from jaxgraph.kernels.cpu.loops import extent
from jaxgraph.kernels.cpu.summation import two_sum
from jaxgraph.kernels.cpu.vector.indices import ceil_div, round_up
from jaxgraph.kernels.cpu.vector.ir import Count, Index, IrValue, Variable
from jaxgraph.kernels.cpu.vector.pointer import Pointer

_RUN = 8  # combined in registers, before they join a column's total
_SHORT = 16  # blocks of steps; a sum of more would drift


def write_columns(k: KernelBuilder, results: Sequence[Expr]) -> None:
    """Each result stores [columns, length] or [columns, 1], and memory runs along the columns."""
    passes = reductions(results)
    count, length = passes[0].operand.shape
    roots = [*(reduction.operand for reduction in passes), *results]
    inner = min(size for root in roots for view in root.views() for size, _ in view.axes[0][-1:])
    # A block should stay in L2 from pass to pass, yet be wide enough to stream.
    most = min(
        max(k.target.budgets.column_block // length, 16 * k.lanes),
        ceil_div(count, k.target.threads),
    )
    width = round_up(ceil_div(inner, ceil_div(inner, most)), k.lanes)
    planes, per_task = count // inner, max(1, k.target.costs.task_elements // (width * length))
    cycles = planes * ceil_div(inner, k.lanes) * length * 3 * (len(passes) + 1)
    task, across = k.tasks(ceil_div(planes, per_task), ceil_div(inner, width), cycles=cycles)
    for plane in k.range(task * per_task, k.min((task + 1) * per_task, planes)):
        write_column_block(k, results, inner, plane, across * width, width)


def write_column_block(
    k: KernelBuilder, results: Sequence[Expr], inner: int, plane: Index, first: Index, width: int
) -> None:
    """Up to `width` columns from `first`, in one of the planes of `inner` columns."""
    block = _ColumnGroup(k, inner, plane, first, width)
    for together in in_passes(results):
        block.reduce(together, together[0].operand.shape[1])
    block.hoist([result for result in results if result.shape[1] > 1])
    for result in results:
        for step in k.range(result.shape[1]):
            for column, live in k.vectors(block.size):
                block.evaluate(result, column, live, step)


class _ColumnGroup:
    """Some neighbouring columns of one plane, with what is known about each."""

    def __init__(
        self, k: KernelBuilder, inner: int, plane: Index, first: Index, width: int
    ) -> None:
        self.k, self.inner, self.plane, self.first, self.width = k, inner, plane, first, width
        self.size = extent(k, first, width, inner)
        self.totals: dict[Reduction, Pointer] = {}
        self.hoisted: dict[Expr, Pointer] = {}
        self._in_planes: dict[Expr, Expr] = {}

    def evaluate(self, expr: Expr, column: Index, live: Count, step: Index) -> IrValue:
        given: dict[Expr | Name, IrValue] = {
            x: (at + column).load() for x, at in self.totals.items()
        }
        given |= {self._split(x): (at + column).load() for x, at in self.hoisted.items()}
        index = [self.plane, self.first + column, step]
        return self.k.evaluate(self._split(expr), index, Lanes(1, live), given)

    def hoist(self, roots: Sequence[Expr]) -> None:
        """Work out once what `roots` would compute again at each step."""
        for x in (x for x in per_row(roots) if x.args and x not in self.hoisted):
            values = self._scratch()
            for column, live in self.k.vectors(self.size):
                (values + column).store(self.evaluate(x, column, live, 0))
            self.hoisted[x] = values

    def reduce(self, together: Sequence[Reduction], length: int) -> None:
        k = self.k
        self.hoist([x.operand for x in together])
        totals = {x: self._scratch(x.identity) for x in together}
        drifts = length > _RUN * _SHORT
        lost = {x: self._scratch(0.0) for x in together if drifts and x.combine == "add"}
        is_cheap = sum(len(x.operand.nodes()) for x in together) <= 2 * _RUN
        views = (view for x in together for view in x.operand.views("load"))
        gathers = any(view.varies(1) and view.inner_stride(0) > 1 for view in views)
        for first, steps in k.vectors(length, _RUN):
            for column, live in k.vectors(self.size):
                parts = {x: Variable(k.lift(x.identity, k.floats)) for x in together}
                for step in (range if is_cheap and not gathers else k.range)(steps or _RUN):
                    for x, part in parts.items():
                        value = self.evaluate(x.operand, column, live, first + step)
                        part.value = x.of(part.value, value)
                for x, part in parts.items():
                    before = (totals[x] + column).load()
                    if x in lost:
                        after, error = two_sum(before, part.value + (lost[x] + column).load())
                        (lost[x] + column).store(error)
                    else:
                        after = x.of(before, part.value)
                    (totals[x] + column).store(after)
        self.totals |= totals

    def _split(self, expr: Expr) -> Expr:
        if expr not in self._in_planes:
            self._in_planes[expr] = expr.reshape(expr.shape[0] // self.inner, self.inner, -1)
        return self._in_planes[expr]

    def _scratch(self, initial: float | None = None) -> Pointer:
        k, memory = self.k, self.k.scratch(DType.f32, self.width)
        if initial is not None:
            for column in k.range(0, self.width, k.lanes):
                (memory + column).store(k.lift(initial, k.floats))
        return memory
