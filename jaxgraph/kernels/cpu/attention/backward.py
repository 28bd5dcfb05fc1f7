"""Attention's gradient in one kernel, which computes the scores again for each block of rows.

A block holds whole rows, so it needs no statistics from the forward pass. Its scores lie in panels:
[panel][row][key]. The gradients of the keys and values grow in scratch, as [panel][column][key].
"""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple

from jaxgraph.graph import DType
from jaxgraph.kernels.cpu.attention import mask
from jaxgraph.kernels.cpu.attention.problem import (
    GRADIENT,
    PROBABILITY,
    PRODUCT,
    ROW_TERM,
    AttentionGradient,
    Mixing,
)
from jaxgraph.kernels.cpu.attention.rows import (
    exponential,
    inverse_of,
    shift_of,
    store_block,
    tile_overhead,
)
from jaxgraph.kernels.cpu.expr.nodes import Expr, Name
from jaxgraph.kernels.cpu.gemm.pack import Words
from jaxgraph.kernels.cpu.gemm.panels import Panels
from jaxgraph.kernels.cpu.gemm.product import Product
from jaxgraph.kernels.cpu.gemm.tile import Tile, cover_cycles
from jaxgraph.kernels.cpu.kernel import KernelBuilder, Lanes
from jaxgraph.kernels.cpu.loops import extent, live, odd_lines
from jaxgraph.kernels.cpu.summation import BlockSums
from jaxgraph.kernels.cpu.target.description import Target
from jaxgraph.kernels.cpu.target.microkernel import TileShape
from jaxgraph.kernels.cpu.vector import math as fn
from jaxgraph.kernels.cpu.vector.indices import ceil_div, round_up
from jaxgraph.kernels.cpu.vector.ir import Index, IrValue, Variable
from jaxgraph.kernels.cpu.vector.pointer import Pointer

_MAX_SPLITS = 32  # each has sums of its own in memory
_MAX_ROW_TERM = 2.0**100  # assumed while scores are skipped, and checked afterwards

_Combine = Callable[[IrValue, IrValue], IrValue]


@dataclass(frozen=True)
class GradientPlan:
    tile: TileShape  # of rows and keys
    block_rows: int
    splits: int  # tasks among which a batch's blocks are dealt
    cycles: float


def plan_gradient(target: Target, problem: AttentionGradient) -> GradientPlan:
    (batches, rows, keys), f32 = problem.scoring.shape, target.f32
    cover = partial(cover_cycles, f32, target.lanes)
    is_masked = mask.has_a_diagonal(problem.masked)

    def cycles(tile: TileShape) -> float:
        products = (x for x in (problem.scoring, problem.incoming) if x)
        total = sum(cover(tile, rows, keys) * x.left.shape[-1] for x in products)
        for x in problem.over_keys:
            total += cover(_tile_over_keys(target, tile, x), rows, x.columns) * keys
        for x in problem.over_rows:
            total += cover(_tile_over_rows(target, tile, x), x.columns, keys) * rows
        return batches * total * tile_overhead(target, tile, keys, is_masked)

    tile = min((x for x in f32.shapes if x.mr <= target.registers // 4 + 2), key=cycles)
    blocks = ceil_div(rows, target.costs.attention_gradient_rows)

    def time(splits: int) -> float:
        """A further task packs the keys and values again, and its sums take a trip to memory."""
        task_rows = rows / splits + target.costs.attention_split_rows * (splits > 1)
        return ceil_div(batches * splits, target.threads) * task_rows

    splits = min(range(1, min(ceil_div(rows, 4 * tile.mr), _MAX_SPLITS) + 1), key=time)
    block_rows = round_up(ceil_div(rows, round_up(blocks, splits)), tile.mr)
    return GradientPlan(tile, block_rows, min(splits, ceil_div(rows, block_rows)), cycles(tile))


def _tile_over_keys(target: Target, scoring: TileShape, mixing: Mixing) -> TileShape:
    shapes = (x for x in target.f32.shapes if x.mr == scoring.mr)
    return min(shapes, key=lambda x: cover_cycles(target.f32, target.lanes, x, 1, mixing.columns))


def _tile_over_rows(target: Target, scoring: TileShape, mixing: Mixing) -> TileShape:
    shapes = (x for x in target.f32.shapes if x.vectors == scoring.vectors)
    return min(shapes, key=lambda x: cover_cycles(target.f32, target.lanes, x, mixing.columns, 1))


def write_gradient(k: KernelBuilder, problem: AttentionGradient, plan: GradientPlan) -> None:
    _GradientWriter(k, problem, plan).write()


class _Span(NamedTuple):
    """The rows of a block that count in one panel. They start with a strip."""

    panel: Index
    first: Index
    stop: Index


class _Cell(NamedTuple):
    """One vector of scores."""

    row: Index  # in the block
    offset: Index  # in each array of scores
    index: Sequence[Index]
    lanes: Lanes


class _GradientWriter:
    first_row: Index  # of the block at hand
    count: Index  # of its rows

    def __init__(self, k: KernelBuilder, problem: AttentionGradient, plan: GradientPlan) -> None:
        self.k, self.problem, self.plan, self.f32 = k, problem, plan, k.target.f32
        self.batches, self.rows, self.keys = problem.scoring.shape
        self.mr, self.nr = plan.tile.mr, plan.tile.vectors * k.lanes
        self.panels, self.panel_size = ceil_div(self.keys, self.nr), plan.block_rows * self.nr
        self.batch, self.split = k.tasks(self.batches, plan.splits, cycles=plan.cycles)
        self.products = {PRODUCT: problem.scoring}
        if problem.incoming:
            self.products[GRADIENT] = problem.incoming

        self.weights = list(dict.fromkeys(x.weights for x in problem.mixings))
        self.results = [*self.weights, *(store.args[0] for store in problem.stored)]
        later = [*self.results, *filter(None, [problem.row_terms])]
        names = list(self.products)
        if problem.scores and any(x.name == PRODUCT for y in later for x in y.placeholders()):
            names.append(PROBABILITY)
        # Weights overwrite what they come from. So do probabilities, unless that is needed later.
        count = max(len(names), len(self.weights))
        self.arrays = [self._floats(self.panels * self.panel_size) for _ in range(count)]
        self.array_of = {PROBABILITY: self.arrays[0]} | dict(zip(names, self.arrays, strict=False))
        self.shifts, self.inverses, self.row_terms = (
            self._floats(plan.block_rows * k.lanes) for _ in range(3)
        )
        self.spans = k.scratch(DType.s32, 2 * self.panels)
        self.negligible = None
        if mask.masks_in(problem.masked):
            self.negligible = mask.negligible(problem.scores, later)

        matrices = [x.left for x in self.products.values()]
        matrices += [x.other.swapped for x in problem.over_rows]
        # A tile's last columns may lie past a row's end, and its last rows past the block's.
        strides = {x: odd_lines(x.shape[-1]) for x in matrices}
        self.row_blocks = {
            x: (self._floats((plan.block_rows + 1) * n), n) for x, n in strides.items()
        }

    def write(self) -> None:
        k, problem, plan = self.k, self.problem, self.plan
        packed = {name: self._pack_keys(product) for name, product in self.products.items()}
        others = [self._pack_other(mixing) for mixing in problem.over_keys]
        blocks = ceil_div(self.rows, plan.block_rows)
        sums = [
            BlockSums(k, self.panels * self._sums_size(x), blocks, 1) for x in problem.over_rows
        ]
        matrices = [x.right for x in self.products.values()]
        matrices += [x.other.swapped for x in problem.over_keys]
        key_sizes = self._largest(matrices, 0, self.keys)
        for turn in k.range((blocks - 1 - self.split) // plan.splits + 1):
            self.first_row = (turn * plan.splits + self.split) * plan.block_rows
            self.count = extent(k, self.first_row, plan.block_rows, self.rows)
            for matrix, (memory, stride) in self.row_blocks.items():
                words = Words(k, matrix, self.f32, [self.batch])
                words.to_rows(memory, stride, self.first_row, self.count)
            sizes = key_sizes | self._largest(list(self.row_blocks), self.first_row, self.count)
            for _ in self._attempts(sizes):
                self._normalize(packed[PRODUCT])
                self._sum_row_terms(packed.get(GRADIENT))
            for span in self._spans():
                self._weigh(span)
                for mixing, each in zip(problem.over_rows, sums, strict=True):
                    self._add_over_rows(mixing, each.sums, span)
            for mixing, (panels, memory) in zip(problem.over_keys, others, strict=True):
                self._sum_over_keys(mixing, panels, memory)
            self._store_skipped()
            for each in sums:
                each.end_block(turn)
        for mixing, each in zip(problem.over_rows, sums, strict=True):
            self._store_over_rows(mixing, each.finished())

    def _floats(self, count: int) -> Pointer:
        return self.k.scratch(DType.f32, count)

    def _pack_keys(self, product: Product) -> Pointer:
        operand = product.right.reshape(self.batches, 1, self.keys, -1)
        panels = Panels([operand], self.f32, self.plan.tile, self.k.lanes)
        memory = self._floats(self.panels * panels.size)
        panels.fill(
            self.k, memory, panels.size, [self.batch, 0], (0, self.panels), (0, panels.steps)
        )
        return memory

    def _pack_other(self, mixing: Mixing) -> tuple[Panels, Pointer]:
        """With zeros up to the end of the last panel of scores."""
        k, tile = self.k, _tile_over_keys(self.k.target, self.plan.tile, mixing)
        panels = Panels(
            [mixing.other.reshape(self.batches, 1, -1, self.keys)], self.f32, tile, k.lanes
        )
        size = self.panels * self.nr * panels.nr
        memory = self._floats(panels.count * size)
        panels.fill(k, memory, size, [self.batch, 0], (0, panels.count), (0, self.keys))
        for panel in k.range(panels.count if panels.size < size else 0):
            for at in k.range(panels.size, size, k.lanes):
                (memory + (panel * size + at)).store(k.zeros)
        return panels, memory

    def _largest(self, matrices: Sequence[Expr], first: Index, count: Index) -> dict[Expr, IrValue]:
        wanted = dict.fromkeys(matrices if self.negligible else ())
        return {x: mask.largest(self.k, x, self.batch, first, count) for x in wanted}

    def _attempts(self, sizes: dict[Expr, IrValue]) -> Iterator[None]:
        """A loop that runs again, with nothing skipped, if what was skipped might have counted."""
        k = self.k
        if not self.negligible:
            yield
            return
        bounds: dict[Expr | Name, IrValue] = {
            name: mask.product_bound(sizes[x.left], sizes[x.right], x.left.shape[-1])
            for name, x in self.products.items()
        }
        assumed = {PROBABILITY: 0.0, ROW_TERM: _MAX_ROW_TERM, mask.THRESHOLD: mask.LOW}
        bounds |= {name: k.lift(number, k.floats) for name, number in assumed.items()}
        may_skip = Variable(k.lift(True, "i1"))
        for size in sizes.values():  # or a weight of 0 would make a NaN
            may_skip.value &= mask.is_finite(size)
        for loop in k.forever():
            has_skipped = self._find_spans(bounds, may_skip.value)
            yield
            loop.unless(has_skipped & self._is_in_doubt())
            may_skip.value = k.lift(False, "i1")

    def _find_spans(self, bounds: dict[Expr | Name, IrValue], may_skip: IrValue) -> IrValue:
        """Note each panel's span. Gives whether any leaves rows out."""
        k, condition, has_skipped = self.k, self.negligible, Variable(self.k.lift(False, "i1"))
        assert condition

        def any_counts(panel: Index, first: Index) -> IrValue:
            counts = Variable(k.mask(0))
            for cell in self._cells(_Span(panel, first, k.min(first + self.mr, self.count))):
                is_negligible = k.evaluate(condition, cell.index, cell.lanes, bounds)
                counts.value |= ~is_negligible & k.mask(cell.lanes.count)
            return k.any(counts.value) | ~may_skip

        padded = (self.count + self.mr - 1) // self.mr * self.mr
        for panel in k.range(self.panels):
            first, stop = mask.trimmed(k, padded, self.mr, partial(any_counts, panel))
            (self.spans + 2 * panel).store_scalar(first)
            (self.spans + (2 * panel + 1)).store_scalar(k.min(stop, self.count))
            has_skipped.value |= k.lift(stop - first) < padded
        return has_skipped.value

    def _is_in_doubt(self) -> IrValue:
        k, is_sure = self.k, Variable(self.k.mask(None))
        for row in k.range(self.count if self.problem.scores else 0):
            inverse = (self.inverses + row * k.lanes).load()
            is_sure.value &= (self.shifts + row * k.lanes).load() > mask.SAFE
            is_sure.value &= (inverse > 0.0) & (inverse < math.inf)
            if self.problem.row_terms:
                is_sure.value &= (
                    fn.absolute((self.row_terms + row * k.lanes).load()) < _MAX_ROW_TERM
                )
        return k.any(~is_sure.value)

    def _span(self, panel: Index) -> _Span:
        if not self.negligible:
            return _Span(panel, 0, self.count)
        return _Span(panel, *((self.spans + (2 * panel + n)).load_scalar() for n in range(2)))

    def _spans(self) -> Iterator[_Span]:
        for panel in self.k.range(self.panels):
            span = self._span(panel)
            with self.k.when(span.first < span.stop):
                yield span

    def _rows(self, span: _Span) -> Iterator[tuple[Index, list[_Cell]]]:
        k = self.k

        def cell(row: Index, lane: int) -> _Cell:
            key = span.panel * self.nr + lane
            offset = span.panel * self.panel_size + row * self.nr + lane
            lanes = Lanes(-1, live(k, key, self.keys, self.nr))
            return _Cell(row, offset, [self.batch, self.first_row + row, key], lanes)

        for row in k.range(span.first, span.stop):
            yield row, [cell(row, lane) for lane in range(0, self.nr, k.lanes)]

    def _cells(self, span: _Span) -> Iterator[_Cell]:
        return (cell for _, cells in self._rows(span) for cell in cells)

    def _evaluate(self, expr: Expr, cell: _Cell, dead: float = 0.0) -> IrValue:
        """With `dead` in the lanes past the last key."""
        k, given = self.k, dict[Expr | Name, IrValue]()
        for name in (x.name for x in expr.placeholders()):
            if name == ROW_TERM:
                given[name] = (self.row_terms + cell.row * k.lanes).load()
            else:
                given[name] = (self.array_of[name] + cell.offset).load()
            if name == PROBABILITY:
                given[name] *= (self.inverses + cell.row * k.lanes).load()
        value = k.evaluate(expr, cell.index, cell.lanes, given)
        return k.select(k.mask(cell.lanes.count), value, dead)

    def _multiply(self, name: Name, packed: Pointer, span: _Span) -> None:
        left = self.products[name].left
        (rows, stride), depth = self.row_blocks[left], left.shape[-1]
        for row in self.k.range(span.first, span.stop, self.mr):
            tile, strip = Tile(self.k, self.f32, self.plan.tile), rows + row * stride
            lefts = [strip.view(DType.f32) + i * stride for i in range(self.mr)]
            tile.accumulate(depth, lefts, packed + span.panel * (depth * self.nr))
            tile.store(
                self.array_of[name] + (span.panel * self.panel_size + row * self.nr), self.nr
            )

    def _fold(self, vectors: Pointer, row: Index, combine: _Combine, terms: list[IrValue]) -> None:
        place = vectors + row * self.k.lanes
        place.store(reduce(combine, terms, place.load()))

    def _change(self, vectors: Pointer, change: Callable[[IrValue], IrValue]) -> None:
        for row in self.k.range(self.count):
            place = vectors + row * self.k.lanes
            place.store(change(place.load()))

    def _normalize(self, keys: Pointer) -> None:
        """Leave the scores' exponentials, and each row's largest and the inverse of its sum."""
        k, scores, array = self.k, self.problem.scores, self.array_of[PROBABILITY]
        self._change(self.shifts, lambda _: k.lift(-math.inf, k.floats))
        for span in self._spans():
            self._multiply(PRODUCT, keys, span)
            if scores:
                for row, cells in self._rows(span):
                    values = [self._evaluate(scores, cell, -math.inf) for cell in cells]
                    _store(array, cells, values)
                    self._fold(self.shifts, row, fn.at_least, values)
        if not scores:
            return
        self._change(self.shifts, lambda peaks: fn.across(peaks, fn.at_least))
        self._change(self.inverses, lambda _: k.zeros)
        for span in self._spans():
            for row, cells in self._rows(span):
                shift = shift_of((self.shifts + row * k.lanes).load())
                values = [exponential((array + cell.offset).load(), shift) for cell in cells]
                _store(array, cells, values)
                self._fold(self.inverses, row, operator.add, values)
        self._change(self.inverses, partial(inverse_of, self.problem.empty_rows_are_zero))

    def _sum_row_terms(self, values: Pointer | None) -> None:
        terms = self.problem.row_terms
        if not values:
            return
        self._change(self.row_terms, lambda _: self.k.zeros)
        for span in self._spans():
            self._multiply(GRADIENT, values, span)
            if terms:
                for row, cells in self._rows(span):
                    addends = [self._evaluate(terms, cell) for cell in cells]
                    self._fold(self.row_terms, row, operator.add, addends)
        self._change(self.row_terms, partial(fn.across, combine=operator.add))

    def _weigh(self, span: _Span) -> None:
        for cell in self._cells(span):
            for store in self.problem.stored:
                self._evaluate(store, cell)
            weights = [self._evaluate(x, cell) for x in self.weights]
            for array, weight in zip(self.arrays, weights, strict=False):
                (array + cell.offset).store(weight)

    def _store_skipped(self) -> None:
        k = self.k
        for panel in k.range(self.panels if self.negligible and self.problem.stored else 0):
            span = self._span(panel)
            for skipped in (_Span(panel, 0, span.first), _Span(panel, span.stop, self.count)):
                for cell in self._cells(skipped):
                    for store in self.problem.stored:
                        k.evaluate(store, cell.index, cell.lanes, {store.args[0]: k.zeros})

    def _weights_of(self, mixing: Mixing, panel: Index, row: Index) -> Pointer:
        array = self.arrays[self.weights.index(mixing.weights)]
        return (array + (panel * self.panel_size + row * self.nr)).view(DType.f32)

    def _sums_size(self, mixing: Mixing) -> int:
        """Of one panel."""
        tile = _tile_over_rows(self.k.target, self.plan.tile, mixing)
        return round_up(mixing.columns, tile.mr) * self.nr

    def _add_over_rows(self, mixing: Mixing, sums: Pointer, span: _Span) -> None:
        k, shape = self.k, _tile_over_rows(self.k.target, self.plan.tile, mixing)
        rows, stride = self.row_blocks[mixing.other.swapped]
        weights = self._weights_of(mixing, span.panel, span.first)
        for column in k.range(0, mixing.columns, shape.mr):
            tile, corner = Tile(k, self.f32, shape), rows + (span.first * stride + column)
            lefts = [corner.view(DType.f32) + i for i in range(shape.mr)]
            tile.accumulate(span.stop - span.first, lefts, weights, stride=stride)
            _add_to(sums + (span.panel * self._sums_size(mixing) + column * self.nr), self.nr, tile)

    def _sum_over_keys(self, mixing: Mixing, panels: Panels, packed: Pointer) -> None:
        k, stride = self.k, panels.count * panels.nr
        sums = self._floats(self.plan.block_rows * stride)
        for at in k.range(0, self.plan.block_rows * stride, k.lanes):
            (sums + at).store(k.zeros)
        together = max(1, int(k.target.budgets.scores) // (4 * self.nr * panels.nr))  # stay in L1
        for start in k.range(0, self.panels, together):
            for column in k.range(0, stride, panels.nr):
                for row in k.range(0, self.count, self.mr):
                    tile = Tile(k, self.f32, panels.tile)
                    for panel in k.range(start, k.min(start + together, self.panels)):
                        span, weights = self._span(panel), self._weights_of(mixing, panel, row)
                        right = packed + (column * self.panels + panel * panels.nr) * self.nr
                        with k.when((k.lift(row) >= span.first) & (k.lift(row) < span.stop)):
                            lefts = [weights + i * self.nr for i in range(self.mr)]
                            tile.accumulate(self.nr, lefts, right)
                    _add_to(sums + (row * stride + column), stride, tile)

        def read(row: Index, column: Index) -> IrValue:
            return (sums + (row * stride + column)).load()

        store_block(k, mixing.result, self.batch, self.first_row, self.count, read)

    def _store_over_rows(self, mixing: Mixing, sums: Pointer) -> None:
        def read(column: Index, key: Index) -> IrValue:
            panel = sums + key // self.nr * self._sums_size(mixing)
            return (panel + (column * self.nr + key % self.nr)).load()

        batch = self.split * self.batches + self.batch
        store_block(self.k, mixing.result.swapped, batch, 0, mixing.columns, read)


def _store(array: Pointer, cells: Sequence[_Cell], values: Sequence[IrValue]) -> None:
    for cell, value in zip(cells, values, strict=True):
        (array + cell.offset).store(value)


def _add_to(sums: Pointer, stride: int, tile: Tile) -> None:
    """Earlier sums come in last, or a long sum would drift."""
    for i, j, total in tile:
        total.value += (sums + (i * stride + j * tile.k.lanes)).load()
    tile.store(sums, stride)
