"""Reductions along the innermost axis, with all that follows from them: one trip through memory.

Each reduction is one pass over a block of rows, which by then lies in the cache. Between passes,
the rows of a block lie side by side in the lanes of one vector.
"""

import functools
import math
from collections.abc import Callable, Sequence

from jaxgraph.graph import DType
from jaxgraph.kernels.cpu.expr.nodes import Expr, Name
from jaxgraph.kernels.cpu.expr.reduction import Reduction, in_passes, per_row
from jaxgraph.kernels.cpu.kernel import KernelBuilder, Lanes
from jaxgraph.kernels.cpu.loops import extent
from jaxgraph.kernels.cpu.vector.indices import ceil_div, round_up
from jaxgraph.kernels.cpu.vector.ir import Count, Index, IrValue, Variable
from jaxgraph.kernels.cpu.vector.pointer import Pointer
from jaxgraph.kernels.cpu.vector.shuffles import lane_totals

_MIN_BLOCK = 1 << 14  # longer rows are summed a block at a time, or their sums would drift

_Known = dict[Expr | Name, IrValue]
_Evaluate = Callable[[Expr, Index, Count], IrValue]


def write_rows(k: KernelBuilder, results: Sequence[Expr]) -> None:
    """Each result stores [rows, columns] or [rows, 1]."""
    passes = in_passes(results)
    count, columns = shape = passes[0][0].operand.shape
    wide = [x for x in results if x.shape == shape and columns > 1]
    roots = [*([reduction.operand for reduction in each] for each in passes), wide]
    fitting = k.target.budgets.row_block // (4 * columns)
    height = min(k.lanes, count, 1 << max(fitting.bit_length() - 1, 0))
    per_task = round_up(
        ceil_div(count, ceil_div(count * columns, k.target.costs.task_elements)), height
    )
    cycles = count * (ceil_div(columns, k.lanes) * 3 + 5) * len(roots)
    (task,) = k.tasks(ceil_div(count, per_task), cycles=cycles)
    k.stream_if_large([root for each in roots for root in each])
    for first in k.range(task * per_task, k.min((task + 1) * per_task, count), height):
        block = _RowGroup(k, first, height, extent(k, first, height, count), roots)
        for together in passes:
            block.reduce(together)
        block.hoist(wide)
        for row in k.range(block.rows):
            evaluate = block.evaluator(row)
            for column, live in k.vectors(columns):
                for result in wide:
                    evaluate(result, column, live)
        for result in results:
            if result not in wide:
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
        if root in self.roots[1][:1]:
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
