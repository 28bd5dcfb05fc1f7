"""Reductions along the innermost axis, with all that follows from them: one trip through memory.

Each reduction is one pass over a block of rows, which by then lies in the cache. Between passes,
the rows of a block lie side by side in the lanes of one vector.
"""

import functools
import math
from collections.abc import Callable, Sequence

from jaxgraph.graph import DType, Shape
from jaxgraph.kernels.cpu.expr.nodes import Expr, Name
from jaxgraph.kernels.cpu.expr.reduction import Reduction, in_passes, per_row, reductions
from jaxgraph.kernels.cpu.kernel import KernelBuilder, Lanes
from jaxgraph.kernels.cpu.loops import extent
from jaxgraph.kernels.cpu.sharing import task_elements
from jaxgraph.kernels.cpu.target.description import Target
from jaxgraph.kernels.cpu.vector.indices import ceil_div, round_up
from jaxgraph.kernels.cpu.vector.ir import Count, Index, IrValue, Variable
from jaxgraph.kernels.cpu.vector.pointer import Pointer
from jaxgraph.kernels.cpu.vector.shuffles import lane_totals

_MIN_BLOCK = 1 << 14  # longer rows are summed a block at a time, or their sums would drift

_Known = dict[Expr | Name, IrValue]
_Evaluate = Callable[[Expr, Index, Count], IrValue]


def write_rows(k: KernelBuilder, results: Sequence[Expr]) -> None:
    """Each result stores [rows, columns] or [rows, 1]."""
    count, columns = shape = reductions(results)[0].operand.shape
    loops, tasks = (
        RowLoops(k, results, shape),
        ceil_div(count * columns, task_elements(k.target, count * columns)),
    )
    per_task = round_up(ceil_div(count, tasks), loops.height(k.target, shape))
    k.open_sizes()
    (task,) = k.tasks(k.size(ceil_div(count, per_task)), cycles=loops.cycles)
    loops.write_task(task, k.size(per_task))


class RowLoops:
    """The passes over matrices of one `shape` that make `results`."""

    def __init__(self, k: KernelBuilder, results: Sequence[Expr], shape: Shape) -> None:
        self.k, self.shape, self.passes = k, shape, in_passes(results)
        self.wide = [x for x in results if x.shape == shape and shape[1] > 1]
        self.narrow = [x for x in results if x not in self.wide]
        self.roots = [*([x.operand for x in each] for each in self.passes), self.wide]
        self.cycles = shape[0] * (ceil_div(shape[1], k.lanes) * 3 + 5) * len(self.roots)

    @staticmethod
    def height(target: Target, shape: Shape) -> int:
        """How many rows go through the passes together."""
        fitting = target.budgets.row_block // (4 * shape[1])
        return min(target.lanes, shape[0], 1 << max(fitting.bit_length() - 1, 0))

    def write_task(self, task: Index, per_task: Index) -> None:
        """`per_task` is a multiple of the height."""
        k, height = self.k, self.height(self.k.target, self.shape)
        count = k.size(self.shape[0])
        k.stream_if_large([root for each in self.roots for root in each])
        for first in k.range(task * per_task, k.min((task + 1) * per_task, count), height):
            self._write_group(first, height, extent(k, first, height, count))

    def write_range(self, start: Index, count: int) -> None:
        k, height = self.k, self.height(self.k.target, (count, self.shape[1]))
        for first in k.range(0, count, height):
            self._write_group(start + first, height, extent(k, first, height, count))

    def _write_group(self, first: Index, height: int, rows: Index) -> None:
        k, block = self.k, _RowGroup(self.k, first, height, rows, self.roots)
        for together in self.passes:
            block.reduce(together)
        block.hoist(self.wide)
        for row in k.range(block.rows):
            evaluate = block.evaluator(row)
            for column, live in k.vectors(self.shape[1]):
                for result in self.wide:
                    evaluate(result, column, live)
        for result in self.narrow:
            block.for_all_rows(result)


class _RowGroup:
    """Up to a vector's worth of rows on their way through passes, which each have some `roots`."""

    def __init__(
        self,
        k: KernelBuilder,
        first: Index,
        height: int,
        rows: Index,
        roots: Sequence[Sequence[Expr]],
    ) -> None:
        self.k, self.first, self.height, self.rows, self.roots = k, first, height, rows, roots
        self.pitch = round_up(roots[0][0].shape[1], k.lanes)
        self.kept = {x: k.scratch(DType.f32, height * self.pitch) for x in _worth_keeping(roots)}
        self.ready: set[Expr] = set()  # kept by an earlier pass
        self.reduced: _Known = {}  # a lane for each row
        self.hoisted: dict[Expr, Pointer] = {}  # the same

    def for_all_rows(self, expr: Expr) -> IrValue:
        lanes = Lanes(0, None if self.rows == self.k.lanes else self.rows, aligned=False)
        return self.k.evaluate(expr, [self.first, 0], lanes, self.reduced)

    def hoist(self, roots: Sequence[Expr]) -> None:
        for x in (x for x in per_row(roots) if x not in self.hoisted):
            self.hoisted[x] = self.k.scratch(DType.f32, self.k.lanes)
            self.hoisted[x].store(self.for_all_rows(x))

    def reduce(self, together: Sequence[Reduction]) -> None:
        k, operands = self.k, [x.operand for x in together]
        self.hoist(operands)
        squares = {x: k.scratch(DType.f32, self.height * k.lanes) for x in together}
        for row in k.range(self.rows):
            for x, value in _reduce(k, together, self.evaluator(row)).items():
                (squares[x] + row * k.lanes).store(value)
        for x, square in squares.items():
            vectors = [(square + row * k.lanes).load() for row in range(self.height)]
            self.reduced[x] = lane_totals(
                k, [vectors[n % self.height] for n in range(k.lanes)], x.of
            )
        self.ready |= self.kept.keys() & {x for operand in operands for x in operand.nodes()}

    def evaluator(self, row: Index) -> _Evaluate:
        """The row's own values are loaded here, since LLVM cannot move them past any store."""
        own: _Known = {x: (at + row).splat() for x, at in self.hoisted.items()}
        return functools.partial(self._evaluate, row, own)

    def _evaluate(self, row: Index, own: _Known, root: Expr, column: Index, live: Count) -> IrValue:
        k, index, lanes, known = self.k, [self.first + row, column], Lanes(1, live), dict(own)
        for x in (x for x in root.nodes(self.ready) if x in self.kept):
            place = self.kept[x] + (row * self.pitch + column)
            known[x] = place.load() if x in self.ready else k.evaluate(x, index, lanes, known)
            if x not in self.ready:
                place.store(known[x])
        # The second pass leaves memory idle, so the next block may come.
        if len(self.roots) > 1 and root in self.roots[1][:1]:
            k.prefetch(self.roots[0][0], [self.first + row + self.height, column])
        return k.evaluate(root, index, lanes, known)


def _reduce(
    k: KernelBuilder, together: Sequence[Reduction], evaluate: _Evaluate
) -> dict[Reduction, IrValue]:
    """Over one row. Each lane holds a part of the result."""
    length, width = together[0].operand.shape[1], k.target.costs.reduction_chains * k.lanes
    block = round_up(max(_MIN_BLOCK, math.isqrt(length * width)), width)
    if length <= 2 * block:
        return _reduce_block(k, together, evaluate, 0, length)
    totals = {x: Variable(k.lift(x.identity, k.floats)) for x in together}
    for first, size in k.vectors(length, block):
        for x, value in _reduce_block(k, together, evaluate, first, size or block).items():
            totals[x].value = x.of(totals[x].value, value)
    return {x: total.value for x, total in totals.items()}


def _reduce_block(
    k: KernelBuilder, together: Sequence[Reduction], evaluate: _Evaluate, first: Index, size: int
) -> dict[Reduction, IrValue]:
    count, width = (
        min(k.target.costs.reduction_chains, ceil_div(size, k.lanes)),
        k.target.costs.reduction_chains * k.lanes,
    )
    chains = {x: [Variable(k.lift(x.identity, k.floats)) for _ in range(count)] for x in together}
    for start, left in k.vectors(size, width):
        for n, (at, live) in enumerate(k.unrolled_vectors(left or width)):
            for x in together:
                value = evaluate(x.operand, start + (first + at), live)
                chains[x][n].value = x.of(
                    chains[x][n].value, k.select(k.mask(live), value, x.identity)
                )
    return {x: functools.reduce(x.of, (chain.value for chain in chains[x])) for x in together}


def _worth_keeping(roots: Sequence[Sequence[Expr]]) -> list[Expr]:
    """Nodes that one pass computes and a later one needs, unless they are as cheap to redo."""
    kept: list[Expr] = []
    earlier: set[Expr] = set()
    for each in roots:
        for x in (x for root in each for x in root.nodes(earlier)):
            if x in earlier and x.kind == "float" and x not in kept and x.args and x.varies(1):
                steps = (y for y in x.nodes(kept) if y not in kept and y.op != "unfused")
                work = [y for y in steps if y.varies(1)]
                if len(work) > 2 or any(y.op not in ("add", "sub", "load") for y in work):
                    kept.append(x)
        earlier.update(x for root in each for x in root.nodes())
    return kept
