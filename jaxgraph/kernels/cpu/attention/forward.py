"""Attention with a running softmax: scores exist only for a tile of rows and a block of keys."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jaxgraph.graph import DType
from jaxgraph.kernels.cpu.attention.mask import masked_out
from jaxgraph.kernels.cpu.expr.nodes import Expr
from jaxgraph.kernels.cpu.gemm.in_place import add_across, add_along
from jaxgraph.kernels.cpu.gemm.lhs import Matrix
from jaxgraph.kernels.cpu.gemm.nest import tile_rows
from jaxgraph.kernels.cpu.gemm.pack import as_words
from jaxgraph.kernels.cpu.gemm.panels import Panels
from jaxgraph.kernels.cpu.gemm.tile import Dot, Tile, TileShape, cover_cycles, tile_shapes
from jaxgraph.kernels.cpu.kernel import KernelBuilder, Lanes
from jaxgraph.kernels.cpu.loops import extent, live, odd_lines
from jaxgraph.kernels.cpu.target.host import Target
from jaxgraph.kernels.cpu.vector import math as fn
from jaxgraph.kernels.cpu.vector.ir import Index, IrValue, Variable, ceil_div, round_up
from jaxgraph.kernels.cpu.vector.pointer import Pointer

_TILES_PER_TASK = 16


@dataclass(frozen=True)
class Attention:
    queries: Expr  # [batch, rows, depth]
    keys: Expr  # [batch, keys, depth]
    values: Expr  # [batch, columns, keys]
    scores: Expr  # [batch, rows, keys], from the first product
    weights: Expr | None  # the same shape, from the probabilities, if anything changes them
    result: Expr  # [batch, rows, columns], from the second product
    statistics: Expr | None  # [batch, rows, 1], from the log of the softmax's divisor
    empty_rows_are_zero: bool
    dots: tuple[Dot, Dot]


class _Packed(NamedTuple):
    """One block of keys."""

    keys: Pointer
    values: Pointer
    is_finite: Pointer  # of its values; noted only under a mask


def write_attention(k: KernelBuilder, problem: Attention) -> None:
    _Writer(k, problem).write()


def _tiles(target: Target, problem: Attention) -> tuple[float, TileShape, TileShape]:
    """The cycles for one batch, and the tiles of both products, which have the same rows."""
    (_, rows, depth), (_, columns, keys) = problem.queries.shape, problem.values.shape
    first, second = problem.dots

    def cycles(scoring: TileShape, mixing: TileShape) -> float:
        scoring_cycles = cover_cycles(target, scoring, rows, keys) * first.steps(depth)
        return scoring_cycles + cover_cycles(target, mixing, rows, columns) * second.steps(keys)

    pairs = (
        (a, b)
        for a, b in itertools.product(tile_shapes(target), repeat=2)
        if a.rows == b.rows <= target.registers // 4 and a.vectors % second.pack == 0
    )
    best = min(pairs, key=lambda pair: cycles(*pair))
    return cycles(*best), *best


class _Writer:
    def __init__(self, k: KernelBuilder, problem: Attention) -> None:
        self.k, self.problem, target = k, problem, k.target
        (batches, rows, depth), (_, columns, keys) = problem.queries.shape, problem.values.shape
        cycles, scoring, mixing = _tiles(target, problem)
        self.length, self.height = keys, scoring.rows
        self.mask = None if problem.weights else masked_out(problem.scores)
        self.keys = Panels(
            [problem.keys.reshape(batches, 1, keys, depth)], problem.dots[0], scoring, k.lanes
        )
        self.values = Panels(
            [problem.values.reshape(batches, 1, columns, keys)], problem.dots[1], mixing, k.lanes
        )

        tiles = ceil_div(rows, self.height)
        wanted = max(
            ceil_div(tiles, _TILES_PER_TASK), min(tiles, ceil_div(target.threads, batches))
        )
        queries = Matrix(problem.queries, self.keys, ceil_div(tiles, wanted) * self.height)
        self.sum_stride = self.values.count * self.values.width
        self.block = self._keys_per_block(target.l2 // 4)
        usual = self.keys.lies_along_depth and not self.values.lies_along_depth
        self.in_place = tiles == 1 and usual  # as in decoding
        self.batch, turn = k.tasks(batches, queries.blocks, cycles=cycles * batches)
        # Later rows see more keys under a causal mask, so they go first and short tasks last.
        self.queries = queries
        self.first, self.count = queries.stage(k, self.batch, queries.blocks - 1 - turn, keep=False)

        padded_rows = round_up(queries.block_rows, self.height)
        self.score_stride = odd_lines(self.block)
        self.scores = k.scratch(DType.f32, self.height * self.score_stride)
        self.peaks = k.scratch(DType.f32, self.height * k.lanes)
        self.sums = k.scratch(DType.f32, padded_rows * self.sum_stride)
        self.maxima, self.totals = (k.scratch(DType.f32, padded_rows * k.lanes) for _ in range(2))

    def write(self) -> None:
        k, queries, count = self.k, self.queries, self.count
        for row in k.range(round_up(queries.block_rows, self.height)):
            (self.maxima + row * k.lanes).store(k.lift(-math.inf, k.floats))
            (self.totals + row * k.lanes).store(k.lift(0.0, k.floats))
            for column in k.range(0, self.sum_stride, k.lanes):
                (self.sums + (row * self.sum_stride + column)).store(k.lift(0.0, k.floats))

        # With several tasks to a head, a thread packs its keys and values once and keeps them.
        keep = queries.blocks > 1
        stale = k.is_stale(self.batch) if keep else True
        for start in k.range(0, self.length, self.block):
            packed = None if self.in_place else self._pack(start, keep, stale)
            for row in k.range(0, count, self.height):
                numbers = tile_rows(k, row, count, self.height)
                indices = [self.first + n for n in numbers]
                self._attend(row, indices, [queries.row(n) for n in numbers], start, packed)
        for row in k.range(count):
            self._finish(row)

    def _keys_per_block(self, budget: int) -> int:
        width = self.keys.width
        if self.problem.weights:  # those need whole rows of final probabilities
            return round_up(self.length, width)
        key_bytes = 4 * (self.keys.steps + self.sum_stride / self.values.dot.pack)
        scores_in_l1 = self.k.target.l1 / 3 / 4 / self.height
        most = max(1, int(min(budget / key_bytes, scores_in_l1) // width)) * width
        return round_up(ceil_div(self.length, ceil_div(self.length, most)), width)

    def _pack(self, start: Index, keep: bool, stale: IrValue | bool) -> _Packed:
        k, keys, values = self.k, self.keys, self.values
        panels, steps = self.block // keys.width, self.block // values.dot.pack
        slots, slot = (ceil_div(self.length, self.block), start // self.block) if keep else (1, 0)
        sizes = panels * keys.size, values.count * steps * values.width
        packed_keys = k.scratch(keys.dot.word, slots * sizes[0]) + slot * sizes[0]
        packed_values = k.scratch(values.dot.word, slots * sizes[1]) + slot * sizes[1]
        is_finite = k.scratch(DType.s32, slots) + slot
        with k.when(stale):
            if self.mask:
                is_finite.store_scalar(self._are_finite(start, start + self.block))
            head, step = [self.batch, 0], start // values.dot.pack
            span = start // keys.width, panels
            keys.fill(k, packed_keys, keys.size, head, span, (0, keys.steps))
            depth = step, extent(k, step, steps, values.steps)
            values.fill(k, packed_values, steps * values.width, head, (0, values.count), depth)
        return _Packed(packed_keys, packed_values, is_finite)

    def _are_finite(self, start: Index, stop: Index) -> IrValue:
        """Whether the values of these keys are, so that weights of zero add nothing."""
        k, values, turned = self.k, self.problem.values, self.values.lies_along_depth
        keys = start, k.max(k.min(stop, self.length) - start, 0)
        lines, along = (
            ((0, self.values.columns), keys) if turned else (keys, (0, self.values.columns))
        )
        finite = Variable(k.mask(None))
        for line in k.range(lines[1]):
            for at, count in k.vectors(along[1]):
                index = [self.batch, lines[0] + line, along[0] + at]
                value = k.evaluate(values if turned else values.swapped, index, Lanes(-1, count))
                finite.value &= fn.absolute(value) < math.inf
        return ~k.any(~finite.value)

    def _attend(
        self,
        row: Index,
        indices: Sequence[Index],
        queries: Sequence[Pointer],
        start: Index,
        packed: _Packed | None,
    ) -> None:
        """Fold one block of keys into one tile of rows. `low` and `high` count its keys."""
        k, keys, values = self.k, self.keys, self.values
        size = extent(k, start, self.block, self.length)
        padded_size = (size + keys.width - 1) // keys.width * keys.width
        low, high = self._unmasked(indices, start, padded_size, packed)
        with k.when(low < high):
            for i in range(self.height):
                (self.peaks + i * k.lanes).store((self.maxima + (row + i) * k.lanes).load())
            for key in k.range(low, high, keys.width):
                tile = Tile(k, keys.dot, keys.tile)
                if packed:
                    tile.accumulate(keys.steps, queries, packed.keys + key * keys.steps)
                else:
                    panel = (start + key) // keys.width
                    add_along(k, tile, queries, keys, self.batch, panel, (0, keys.steps))
                self._keep_scores(tile, indices, start, key)
            decays = self._exponentiate(row, indices, start, low, high)

            pack = values.dot.pack
            words = [
                (self.scores + i * self.score_stride).view(values.dot.word) + low // pack
                for i in range(self.height)
            ]
            steps = (k.min(high, size) - low + pack - 1) // pack
            for column in k.range(0, self.sum_stride, values.width):
                tile = Tile(k, values.dot, values.tile)
                sums = self.sums + (row * self.sum_stride + column)
                if packed:
                    offset = column * (self.block // pack) + low // pack * values.width
                    tile.accumulate(steps, words, packed.values + offset)
                else:
                    span = (start + low) // pack, steps
                    panel = column // values.width
                    add_across(k, tile, words, values, self.batch, panel, span)
                if self.block < self.length:  # added last, or a long sum would drift
                    for i, j, total in tile:
                        earlier = (sums + (i * self.sum_stride + j * k.lanes)).load()
                        total.value = fn.fma(earlier, decays[i], total.value)
                tile.store(sums, self.sum_stride)

    def _unmasked(
        self, indices: Sequence[Index], start: Index, size: Index, packed: _Packed | None
    ) -> tuple[Index, Index]:
        """Trim the panels at either end of the block in which every score is masked.

        None is trimmed if that could hide a value that is not finite: 0 times that is NaN.
        """
        k, width, condition = self.k, self.keys.width, self.mask
        if not condition:
            return 0, size

        def all_masked(key: Index) -> IrValue:
            seen = k.mask(0)
            for j in range(0, width, k.lanes):
                lanes = Lanes(-1, live(k, start + key + j, self.length, width))
                for index in indices:
                    masked = k.evaluate(condition, [self.batch, index, start + key + j], lanes)
                    seen |= ~masked & k.mask(lanes.count)
            return ~k.any(seen)

        low, high = Variable(k.lift(0)), Variable(k.lift(size))
        for loop in k.forever():
            loop.unless(high.value > 0)
            loop.unless(all_masked(high.value - width))
            high.value -= width
        for loop in k.forever():
            loop.unless(low.value + width < high.value)
            loop.unless(all_masked(low.value))
            low.value += width
        if packed:
            may_trim = packed.is_finite.load_scalar().differs(0)
        else:
            may_trim = self._are_finite(start, start + low.value)
            may_trim &= self._are_finite(start + high.value, start + size)
        return k.select(may_trim, low.value, 0), k.select(may_trim, high.value, size)

    def _keep_scores(self, tile: Tile, indices: Sequence[Index], start: Index, key: Index) -> None:
        k = self.k
        for i, sums in enumerate(tile.sums):
            peak = (self.peaks + i * k.lanes).load()
            for j, total in enumerate(sums):
                column = key + j * k.lanes
                lanes = Lanes(-1, live(k, start + column, self.length, self.keys.width))
                index = [self.batch, indices[i], start + column]
                score = k.evaluate(self.problem.scores, index, lanes, {0: total.value})
                score = k.select(k.mask(lanes.count), score, -math.inf)
                (self.scores + (i * self.score_stride + column)).store(score)
                peak = fn.at_least(peak, score)  # a NaN is passed over here, and reaches the total
            (self.peaks + i * k.lanes).store(peak)

    def _exponentiate(
        self, row: Index, indices: Sequence[Index], start: Index, low: Index, high: Index
    ) -> list[IrValue]:
        """Turn the scores into words, in place. Gives the factor that shrinks each row's sums."""
        k, weights, dot = self.k, self.problem.weights, self.values.dot
        shifts, decays, totals = [], [], []
        for i in range(self.height):
            maximum = self.maxima + (row + i) * k.lanes
            peak = fn.across((self.peaks + i * k.lanes).load(), fn.at_least)
            shifts.append(k.select(peak.equals(-math.inf), 0.0, peak))
            decays.append(fn.exp2((maximum.load() - shifts[i]) * fn.LOG2_E))
            totals.append(Variable(k.lift(0.0, k.floats)))
            maximum.store(peak)

        def exponentials(i: int, key: Index, count: int) -> list[IrValue]:
            line = self.scores + (i * self.score_stride + key)
            return [
                fn.exp2(((line + n * k.lanes).load() - shifts[i]) * fn.LOG2_E) for n in range(count)
            ]

        for key in k.range(low, high, k.lanes * dot.pack):
            for i in range(self.height):
                vectors = exponentials(i, key, dot.pack)
                totals[i].value += sum(vectors[1:], vectors[0])
                if weights:
                    for n, vector in enumerate(vectors):
                        (self.scores + (i * self.score_stride + key + n * k.lanes)).store(vector)
                else:
                    self._put(i, key, vectors)
        for i, total in enumerate(totals):
            place = self.totals + (row + i) * k.lanes
            place.store(fn.fma(place.load(), decays[i], total.value))
        if weights:
            for line in k.range(self.height):
                index = k.min(indices[0] + line, indices[-1])
                self._reweigh(weights, line, index, self._inverse(row + line), high)
        return decays

    def _reweigh(
        self, weights: Expr, i: Index, index: Index, inverse: IrValue, keys: Index
    ) -> None:
        """Normalise a whole row of exponentials, and apply the ops that follow the softmax."""
        k, pack = self.k, self.values.dot.pack
        for key in k.range(0, keys, k.lanes * pack):
            vectors = []
            for column in (key + n * k.lanes for n in range(pack)):
                lanes = Lanes(-1, live(k, column, self.length, self.keys.width))
                given = (self.scores + (i * self.score_stride + column)).load() * inverse
                weight = k.evaluate(weights, [self.batch, index, column], lanes, {0: given})
                vectors.append(k.select(k.mask(lanes.count), weight, 0.0))
            self._put(i, key, vectors)

    def _put(self, i: Index, key: Index, vectors: Sequence[IrValue]) -> None:
        """Store probabilities as words, over scores that are used up."""
        dot, line = self.values.dot, self.scores + i * self.score_stride
        (line.view(dot.word) + key // dot.pack).store(as_words(vectors, dot))

    def _total(self, row: Index) -> IrValue:
        return fn.across((self.totals + row * self.k.lanes).load(), IrValue.__add__)

    def _inverse(self, row: Index) -> IrValue:
        total = self._total(row)
        if self.problem.empty_rows_are_zero:
            total = self.k.select(total.equals(0.0), 1.0, total)
        return 1.0 / total

    def _finish(self, row: Index) -> None:
        k, problem = self.k, self.problem
        inverse = 1.0 if problem.weights else self._inverse(row)
        for column, count in k.vectors(self.values.columns):
            mean = (self.sums + (row * self.sum_stride + column)).load() * inverse
            index = [self.batch, self.first + row, column]
            k.evaluate(problem.result, index, Lanes(-1, count), {0: mean})
        if problem.statistics:
            total, empty = self._total(row), 0.0 if problem.empty_rows_are_zero else math.nan
            logarithm = (self.maxima + row * k.lanes).load() + fn.log(total)
            logarithm = k.select(total.equals(0.0), empty, logarithm)
            index = [self.batch, self.first + row, 0]
            k.evaluate(problem.statistics, index, Lanes(-1, 1), {0: logarithm})
