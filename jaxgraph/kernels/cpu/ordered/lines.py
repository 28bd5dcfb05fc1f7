"""Lines along one axis, side by side in the lanes of vectors, so that no lanes are combined."""

from dataclasses import dataclass

from jaxgraph.kernels.cpu.expr.nodes import VALUE, Expr
from jaxgraph.kernels.cpu.expr.view import View
from jaxgraph.kernels.cpu.kernel import KernelBuilder, Lanes
from jaxgraph.kernels.cpu.loops import extent, sweep
from jaxgraph.kernels.cpu.vector.indices import ceil_div
from jaxgraph.kernels.cpu.vector.ir import Count, Index, IrValue
from jaxgraph.kernels.cpu.vector.pointer import Pointer


def as_lines(x: Expr, axis: int, like: Expr) -> Expr:
    """[lines, length], with the lines in the order in which `like` has them in memory."""
    view = like.largest_view or View.dense(x.shape)
    others = [n for n in range(len(x.shape)) if n != axis % len(x.shape)]
    others.sort(key=lambda n: -view.inner_stride(n))
    return x.transpose(*others, axis % len(x.shape)).reshape(-1, x.shape[axis])


@dataclass(frozen=True)
class LineGroup:
    """Up to a vector's worth of lines. In scratch they lie as [step][lane]."""

    k: KernelBuilder
    first: Index
    count: Index

    @staticmethod
    def of_task(k: KernelBuilder, lines: int, group_cycles: float) -> "LineGroup":
        groups = ceil_div(lines, k.lanes)
        (task,) = k.tasks(groups, cycles=groups * group_cycles)
        return LineGroup(k, task * k.lanes, extent(k, task * k.lanes, k.lanes, lines))

    def load(self, x: Expr, memory: Pointer, start: Index, steps: Index) -> None:
        k, is_along = self.k, _lies_along(x)

        def read(step: Index, line: Index, count: Count) -> IrValue:
            return k.evaluate(x, [self.first + line, start + step], Lanes(int(is_along), count))

        def write(step: Index, line: Index, count: Count, value: IrValue) -> None:
            (memory + step * k.lanes).store(value)

        sweep(k, steps, self.count, read, write, transpose=is_along)

    def store(self, result: Expr, memory: Pointer, start: Index, steps: Index) -> None:
        """`result` gets the values in the place of its placeholder."""
        k, is_along = self.k, _lies_along(result)

        def read(row: Index, column: Index, count: Count) -> IrValue:
            return (memory + (column if is_along else row) * k.lanes).load()

        def write(row: Index, column: Index, count: Count, value: IrValue) -> None:
            line, step = (row, column) if is_along else (column, row)
            index = [self.first + line, start + step]
            k.evaluate(result, index, Lanes(int(is_along), count), {VALUE: value})

        rows, columns = (self.count, steps) if is_along else (steps, self.count)
        sweep(k, rows, columns, read, write, transpose=is_along)


def _lies_along(x: Expr) -> bool:
    return x.stride(1) == 1 or x.shape[0] == 1
