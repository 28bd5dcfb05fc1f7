"""Attention's gradient in one kernel, which computes the scores again for each block of rows.

A block holds whole rows, so it needs no statistics from the forward pass. A saved log-sum-exp would
be wrong for a row that a finite mask hides: the mask's number plus log(keys) rounds to that number.
"""

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial, reduce

from jaxgraph.graph import DType
from jaxgraph.kernels.cpu.attention import mask
from jaxgraph.kernels.cpu.attention.block import Block, Cell, GradientPlan, Span
from jaxgraph.kernels.cpu.attention.gradient_products import (
    ScoreProduct,
    SumOverKeys,
    SumOverRows,
    tile_over_keys,
    tile_over_rows,
)
from jaxgraph.kernels.cpu.attention.problem import (
    GRADIENT,
    PROBABILITY,
    PRODUCT,
    ROW_TERM,
    AttentionGradient,
)
from jaxgraph.kernels.cpu.attention.rows import exponential, inverse_of, shift_of, tile_overhead
from jaxgraph.kernels.cpu.expr.nodes import Expr, Name
from jaxgraph.kernels.cpu.gemm.tile import cover_cycles
from jaxgraph.kernels.cpu.kernel import KernelBuilder, Known
from jaxgraph.kernels.cpu.target.description import Target
from jaxgraph.kernels.cpu.target.microkernel import MicroKernel, TileShape
from jaxgraph.kernels.cpu.vector import math as fn
from jaxgraph.kernels.cpu.vector.indices import ceil_div, round_up
from jaxgraph.kernels.cpu.vector.ir import Index, IrValue, Variable
from jaxgraph.kernels.cpu.vector.pointer import Pointer

_MAX_SPLITS = 32  # each has sums of its own in memory
_MAX_ROW_TERM = 2.0**100  # assumed while scores are skipped, and checked afterwards


def plan_gradient(target: Target, problem: AttentionGradient) -> GradientPlan:
    (batches, rows, keys), lanes = problem.shape, target.lanes
    is_masked = mask.has_a_diagonal(problem.masked)

    def product(microkernel: MicroKernel, tile: TileShape, m: int, n: int, depth: int) -> float:
        return cover_cycles(microkernel, lanes, tile, m, n) * microkernel.steps(depth)

    def cycles(tile: TileShape) -> float:
        total = sum(
            product(x.microkernel, tile, rows, keys, x.depth) for x in problem.sources.values()
        )
        for x in problem.over_keys:
            total += product(x.microkernel, tile_over_keys(lanes, tile, x), rows, x.columns, keys)
        for x in problem.over_rows:
            total += product(x.microkernel, tile_over_rows(lanes, tile, x), x.columns, keys, rows)
        return batches * total * tile_overhead(target, tile, keys, is_masked)

    def holds_whole_words(tile: TileShape) -> bool:
        along_keys = all(tile.vectors % x.microkernel.per_word == 0 for x in problem.over_keys)
        return along_keys and all(tile.mr % x.microkernel.per_word == 0 for x in problem.over_rows)

    def time(splits: int) -> float:
        """A further task packs the keys and values again, and its sums take a trip to memory."""
        task_rows = rows / splits + target.costs.attention_split_rows * (splits > 1)
        return ceil_div(batches * splits, target.threads) * task_rows

    tile = min(filter(holds_whole_words, target.f32.shapes), key=cycles)
    splits = min(range(1, min(ceil_div(rows, 4 * tile.mr), _MAX_SPLITS) + 1), key=time)
    blocks = round_up(ceil_div(rows, target.costs.attention_gradient_rows), splits)
    block_rows = round_up(ceil_div(rows, blocks), tile.mr)
    return GradientPlan(tile, block_rows, min(splits, ceil_div(rows, block_rows)), cycles(tile))


def write_gradient(k: KernelBuilder, problem: AttentionGradient, plan: GradientPlan) -> None:
    _GradientWriter(k, problem, plan).write()


class _GradientWriter:
    def __init__(self, k: KernelBuilder, problem: AttentionGradient, plan: GradientPlan) -> None:
        self.k, self.problem, self.block = k, problem, Block(k, problem.shape, plan)
        weights = list(dict.fromkeys(x.weights for x in problem.mixings))
        stored = [store.args[0] for store in problem.stored]
        later = [*weights, *stored, *filter(None, [problem.row_terms])]
        self.negligible = None
        if mask.masks_in(problem.masked):
            self.negligible = mask.negligible(problem.scores, later)

        # Weights overwrite what they come from. So do probabilities, unless that is needed later.
        names = list(problem.sources)
        if problem.scores and any(x.name == PRODUCT for y in later for x in y.placeholders()):
            names.append(PROBABILITY)
        arrays = [self.block.array() for _ in range(max(len(names), len(weights)))]
        self.arrays: dict[Name, Pointer] = {PROBABILITY: arrays[0]}
        self.arrays |= zip(names, arrays, strict=False)
        self.weights = dict(zip(weights, arrays, strict=False))
        self.products = {name: ScoreProduct(self.block, x) for name, x in problem.sources.items()}
        self.maxima, self.inverses, self.row_terms = (  # a vector for each row
            k.scratch(DType.f32, plan.block_rows * k.lanes) for _ in range(3)
        )

    def write(self) -> None:
        problem, block, sources = self.problem, self.block, self.problem.sources.values()
        over_keys = [SumOverKeys(block, x, self.weights[x.weights]) for x in problem.over_keys]
        over_rows = [SumOverRows(block, x, self.weights[x.weights]) for x in problem.over_rows]
        sums: list[SumOverRows | SumOverKeys] = [*over_rows, *over_keys]
        by_key = [*(x.right for x in sources), *(x.other.swapped for x in problem.over_keys)]
        by_row = [*(x.left for x in sources), *(x.other.swapped for x in problem.over_rows)]
        key_sizes = self._largest(by_key, 0, block.keys)
        for turn in block.turns():
            for _ in self._attempts(key_sizes, self._largest(by_row, block.first_row, block.count)):
                self._normalize()
                self._sum_row_terms()
            for each in over_rows:
                each.start_block()
            for span in block.spans():
                self._weigh(span)
                for taker in sums:
                    taker.take(span)
            for result in over_keys:
                result.store()
            for each in over_rows:
                each.end_block(turn)
            self._store_skipped()
        for each in over_rows:
            each.store()

    def _largest(self, matrices: Iterable[Expr], first: Index, count: Index) -> dict[Expr, IrValue]:
        wanted = dict.fromkeys(matrices if self.negligible else ())
        return {x: mask.largest(self.k, x, self.block.batch, first, count) for x in wanted}

    def _attempts(
        self, key_sizes: Mapping[Expr, IrValue], row_sizes: Mapping[Expr, IrValue]
    ) -> Iterator[None]:
        """A loop that runs again, with nothing skipped, if what was skipped might have counted."""
        k = self.k
        if not self.negligible:
            yield
            return
        assumed = {PROBABILITY: 0.0, ROW_TERM: _MAX_ROW_TERM, mask.THRESHOLD: mask.LOW}
        bounds: dict[Expr | Name, IrValue] = {x: k.lift(n, k.floats) for x, n in assumed.items()}
        for name, x in self.problem.sources.items():
            bounds[name] = mask.product_bound(row_sizes[x.left], key_sizes[x.right], x.depth)
        # A weight of 0 makes a NaN of any number that is not finite.
        sizes = (*key_sizes.values(), *row_sizes.values())
        may_skip = Variable(reduce(operator.and_, map(mask.is_finite, sizes)))
        for loop in k.forever():
            has_skipped = self._skip(self.negligible, bounds, may_skip.value)
            yield
            loop.unless(has_skipped & self._is_in_doubt())
            may_skip.value = k.lift(False, "i1")

    def _skip(self, negligible: Expr, bounds: Known, may_skip: IrValue) -> IrValue:
        """Narrow each panel to the rows that count. Gives whether that leaves any out."""
        k, block, has_skipped = self.k, self.block, Variable(self.k.lift(False, "i1"))
        padded = (block.count + block.mr - 1) // block.mr * block.mr

        def any_counts(panel: Index, first: Index) -> IrValue:
            counts = Variable(k.mask(0))
            for cell in block.cells(Span(panel, first, k.min(first + block.mr, block.count))):
                is_negligible = k.evaluate(negligible, cell.at, cell.lanes, bounds)
                counts.value |= ~is_negligible & k.mask(cell.lanes.count)
            return k.any(counts.value) | ~may_skip

        def rows_of(panel: Index) -> tuple[Index, Index]:
            first, stop = mask.trimmed(k, padded, block.mr, partial(any_counts, panel))
            has_skipped.value |= k.lift(stop - first) < padded
            return first, stop

        block.narrow(rows_of)
        return has_skipped.value

    def _is_in_doubt(self) -> IrValue:
        k, is_sure = self.k, Variable(self.k.mask(None))
        for row in k.range(self.block.count if self.problem.scores else 0):
            inverse = self._of(self.inverses, row)
            is_sure.value &= (self._of(self.maxima, row) > mask.SAFE) & (inverse < math.inf)
            if self.problem.row_terms:
                is_sure.value &= fn.absolute(self._of(self.row_terms, row)) < _MAX_ROW_TERM
        return k.any(~is_sure.value)

    def _normalize(self) -> None:
        """Leave the scores' exponentials, and each row's largest and the inverse of its sum."""
        k, block, scores, array = self.k, self.block, self.problem.scores, self.arrays[PROBABILITY]
        self._change(self.maxima, lambda _: k.lift(-math.inf, k.floats))
        for span in block.spans():
            self.products[PRODUCT].write(self.arrays[PRODUCT], span)
            if scores:
                for row, cells in block.rows(span):
                    values = [self._evaluate(scores, cell, -math.inf) for cell in cells]
                    _store(array, cells, values)
                    self._fold(self.maxima, row, fn.at_least, values)
        if not scores:
            return
        self._change(self.maxima, partial(fn.across, combine=fn.at_least))
        self._change(self.inverses, lambda _: k.zeros)
        for span in block.spans():
            for row, cells in block.rows(span):
                shift = shift_of(self._of(self.maxima, row))
                values = [exponential((array + cell.offset).load(), shift) for cell in cells]
                _store(array, cells, values)
                self._fold(self.inverses, row, operator.add, values)
        self._change(self.inverses, partial(inverse_of, self.problem.empty_rows_are_zero))

    def _sum_row_terms(self) -> None:
        if GRADIENT not in self.products:
            return
        self._change(self.row_terms, lambda _: self.k.zeros)
        for span in self.block.spans():
            self.products[GRADIENT].write(self.arrays[GRADIENT], span)
            if terms := self.problem.row_terms:
                for row, cells in self.block.rows(span):
                    addends = [self._evaluate(terms, cell) for cell in cells]
                    self._fold(self.row_terms, row, operator.add, addends)
        self._change(self.row_terms, partial(fn.across, combine=operator.add))

    def _weigh(self, span: Span) -> None:
        for cell in self.block.cells(span):
            for store in self.problem.stored:
                self._evaluate(store, cell)
            values = [self._evaluate(x, cell) for x in self.weights]
            for array, value in zip(self.weights.values(), values, strict=True):
                (array + cell.offset).store(value)

    def _store_skipped(self) -> None:
        for store in self.problem.stored:
            for span in self.block.skipped():
                for cell in self.block.cells(span):
                    self.k.evaluate(store, cell.at, cell.lanes, {store.args[0]: self.k.zeros})

    def _evaluate(self, expr: Expr, cell: Cell, dead: float = 0.0) -> IrValue:
        """With `dead` in the lanes past the last key."""
        k, given = self.k, dict[Expr | Name, IrValue]()
        for name in (x.name for x in expr.placeholders()):
            if name == ROW_TERM:
                given[name] = self._of(self.row_terms, cell.row)
            else:
                given[name] = (self.arrays[name] + cell.offset).load()
            if name == PROBABILITY:
                given[name] *= self._of(self.inverses, cell.row)
        value = k.evaluate(expr, cell.at, cell.lanes, given)
        return k.select(k.mask(cell.lanes.count), value, dead)

    def _of(self, vectors: Pointer, row: Index) -> IrValue:
        return (vectors + row * self.k.lanes).load()

    def _fold(
        self,
        vectors: Pointer,
        row: Index,
        combine: Callable[[IrValue, IrValue], IrValue],
        terms: Sequence[IrValue],
    ) -> None:
        (vectors + row * self.k.lanes).store(reduce(combine, terms, self._of(vectors, row)))

    def _change(self, vectors: Pointer, change: Callable[[IrValue], IrValue]) -> None:
        for row in self.k.range(self.block.count):
            (vectors + row * self.k.lanes).store(change(self._of(vectors, row)))


def _store(array: Pointer, cells: Sequence[Cell], values: Sequence[IrValue]) -> None:
    for cell, value in zip(cells, values, strict=True):
        (array + cell.offset).store(value)
