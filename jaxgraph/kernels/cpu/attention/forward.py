"""Attention with a running softmax: scores exist only for a tile of rows and a block of keys."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jaxgraph.graph import DType
from jaxgraph.kernels.cpu.attention.mask import masked_out
from jaxgraph.kernels.cpu.expr.nodes import VALUE, Expr
from jaxgraph.kernels.cpu.gemm.in_place import add_across, add_along
from jaxgraph.kernels.cpu.gemm.lhs import Matrix
from jaxgraph.kernels.cpu.gemm.pack import as_words
from jaxgraph.kernels.cpu.gemm.panels import Panels
from jaxgraph.kernels.cpu.gemm.tile import Strip, Tile, cover_cycles, strips
from jaxgraph.kernels.cpu.kernel import KernelBuilder, Lanes
from jaxgraph.kernels.cpu.loops import extent, live, odd_lines
from jaxgraph.kernels.cpu.target.description import Target
from jaxgraph.kernels.cpu.target.microkernel import MicroKernel, TileShape
from jaxgraph.kernels.cpu.vector import math as fn
from jaxgraph.kernels.cpu.vector.indices import ceil_div, round_up
from jaxgraph.kernels.cpu.vector.ir import Index, IrValue, Variable
from jaxgraph.kernels.cpu.vector.pointer import Pointer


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
    microkernels: tuple[MicroKernel, MicroKernel]


class _Packed(NamedTuple):
    """One block of keys."""

    keys: Pointer
    values: Pointer
    is_finite: Pointer  # of its values; noted only under a mask


def attention_tiles(target: Target, problem: Attention) -> tuple[float, TileShape, TileShape]:
    """The cycles of both products, and their tiles, which have the same rows."""
    (batches, rows, depth), (_, columns, keys) = problem.queries.shape, problem.values.shape
    (first, second), lanes = problem.microkernels, target.lanes
    scoring = {
        x: cover_cycles(first, lanes, x, rows, keys) * first.steps(depth) for x in first.shapes
    }
    mixing = {
        x: cover_cycles(second, lanes, x, rows, columns) * second.steps(keys) for x in second.shapes
    }
    pairs = (
        (a, b)
        for a, b in itertools.product(scoring, mixing)
        if a.mr == b.mr <= target.registers // 4 and a.vectors % second.per_word == 0
    )
    a, b = min(pairs, key=lambda pair: scoring[pair[0]] + mixing[pair[1]])
    return batches * (scoring[a] + mixing[b]), a, b


def write_attention(
    k: KernelBuilder, problem: Attention, cycles: float, scoring: TileShape, mixing: TileShape
) -> None:
    _AttentionWriter(k, problem, cycles, scoring, mixing).write()


class _AttentionWriter:
    def __init__(
        self,
        k: KernelBuilder,
        problem: Attention,
        cycles: float,
        scoring: TileShape,
        mixing: TileShape,
    ) -> None:
        self.k, self.problem, target = k, problem, k.target
        (batches, rows, depth), (_, columns, keys) = problem.queries.shape, problem.values.shape
        self.length, self.mr = keys, scoring.mr
        self.mask = None if problem.weights else masked_out(problem.scores)
        self.keys = Panels(
            [problem.keys.reshape(batches, 1, keys, depth)],
            problem.microkernels[0],
            scoring,
            k.lanes,
        )
        self.values = Panels(
            [problem.values.reshape(batches, 1, columns, keys)],
            problem.microkernels[1],
            mixing,
            k.lanes,
        )

        tiles = ceil_div(rows, self.mr)
        wanted = max(
            ceil_div(tiles, target.costs.attention_task_tiles),
            min(tiles, ceil_div(target.threads, batches)),
        )
        queries = Matrix(problem.queries, self.keys, ceil_div(tiles, wanted) * self.mr)
        self.sum_stride = self.values.count * self.values.nr
        self.block = self._keys_per_block(target.budgets.scratch_block)
        usual = self.keys.lies_along_depth and not self.values.lies_along_depth
        self.in_place = tiles == 1 and usual  # as in decoding
        self.batch, task = k.tasks(batches, queries.blocks, cycles=cycles)
        # Later rows see more keys under a causal mask, so they go first and short tasks last.
        self.queries = queries.pack(k, self.batch, queries.blocks - 1 - task, keep=False)
        # With several tasks to a head, a thread packs its keys and values once and keeps them.
        self.keeps_packed = queries.blocks > 1

        self.padded_rows = padded_rows = round_up(queries.mc, self.mr)
        self.score_stride = odd_lines(self.block)
        self.scores = k.scratch(DType.f32, self.mr * self.score_stride)
        self.peaks = k.scratch(DType.f32, self.mr * k.lanes)
        self.sums = k.scratch(DType.f32, padded_rows * self.sum_stride)
        self.maxima, self.totals = (k.scratch(DType.f32, padded_rows * k.lanes) for _ in range(2))

    def write(self) -> None:
        k, count = self.k, self.queries.count
        for row in k.range(self.padded_rows):
            (self.maxima + row * k.lanes).store(k.lift(-math.inf, k.floats))
            (self.totals + row * k.lanes).store(k.zeros)
            for column in k.range(0, self.sum_stride, k.lanes):
                (self.sums + (row * self.sum_stride + column)).store(k.zeros)
        stale = k.is_stale(self.batch) if self.keeps_packed else True
        for start in k.range(0, self.length, self.block):
            packed = None if self.in_place else self._pack(start, self.keeps_packed, stale)
            for strip in strips(k, count, self.mr):
                self._attend(strip, start, packed)
        for row in k.range(count):
            self._finish(row)

    def _keys_per_block(self, budget: int) -> int:
        nr = self.keys.nr
        if self.problem.weights:  # those need whole rows of final probabilities
            return round_up(self.length, nr)
        key_bytes = 4 * (self.keys.steps + self.sum_stride / self.values.microkernel.per_word)
        scores_in_l1 = self.k.target.budgets.scores / 4 / self.mr
        most = max(1, int(min(budget / key_bytes, scores_in_l1) // nr)) * nr
        return round_up(ceil_div(self.length, ceil_div(self.length, most)), nr)

    def _pack(self, start: Index, keep: bool, stale: IrValue | bool) -> _Packed:
        k, keys, values = self.k, self.keys, self.values
        panels, steps = self.block // keys.nr, self.block // values.microkernel.per_word
        slots, slot = (ceil_div(self.length, self.block), start // self.block) if keep else (1, 0)
        sizes = panels * keys.size, values.count * steps * values.nr
        packed_keys = k.scratch(keys.microkernel.word, slots * sizes[0]) + slot * sizes[0]
        packed_values = k.scratch(values.microkernel.word, slots * sizes[1]) + slot * sizes[1]
        is_finite = k.scratch(DType.s32, slots) + slot
        with k.when(stale):
            if self.mask:
                is_finite.store_scalar(self._are_finite(start, start + self.block))
            head, step = [self.batch, 0], start // values.microkernel.per_word
            span = start // keys.nr, panels
            keys.fill(k, packed_keys, keys.size, head, span, (0, keys.steps))
            depth = step, extent(k, step, steps, values.steps)
            values.fill(k, packed_values, steps * values.nr, head, (0, values.count), depth)
        return _Packed(packed_keys, packed_values, is_finite)

    def _are_finite(self, start: Index, stop: Index) -> IrValue:
        """Whether the values of these keys are, so that weights of zero add nothing."""
        k, values, along_keys = self.k, self.problem.values, self.values.lies_along_depth
        keys = start, k.max(k.min(stop, self.length) - start, 0)
        lines, along = (
            ((0, self.values.columns), keys) if along_keys else (keys, (0, self.values.columns))
        )
        finite = Variable(k.mask(None))
        for line in k.range(lines[1]):
            for at, count in k.vectors(along[1]):
                index = [self.batch, lines[0] + line, along[0] + at]
                value = k.evaluate(
                    values if along_keys else values.swapped, index, Lanes(-1, count)
                )
                finite.value &= fn.absolute(value) < math.inf
        return ~k.any(~finite.value)

    def _attend(self, strip: Strip, start: Index, packed: _Packed | None) -> None:
        """Fold one block of keys into one strip of rows. `low` and `high` count its keys."""
        k, keys, values = self.k, self.keys, self.values
        row, indices, queries = strip.first, self.queries.indices(strip), self.queries.of(strip)
        size = extent(k, start, self.block, self.length)
        padded_size = (size + keys.nr - 1) // keys.nr * keys.nr
        low, high = self._unmasked(indices, start, padded_size, packed)
        with k.when(low < high):
            for i in range(self.mr):
                (self.peaks + i * k.lanes).store((self.maxima + (row + i) * k.lanes).load())
            for key, tile in strip.tiles(keys.microkernel, keys.tile, k.range(low, high, keys.nr)):
                if packed:
                    tile.accumulate(keys.steps, queries, packed.keys + key * keys.steps)
                else:
                    panel = (start + key) // keys.nr
                    add_along(k, tile, queries, keys, self.batch, panel, (0, keys.steps))
                self._keep_scores(tile, indices, start, key)
            decays = self._exponentiate(row, indices, start, low, high)

            per_word = values.microkernel.per_word
            words = [
                (self.scores + i * self.score_stride).view(values.microkernel.word)
                + low // per_word
                for i in range(self.mr)
            ]
            steps = (k.min(high, size) - low + per_word - 1) // per_word
            columns = k.range(0, self.sum_stride, values.nr)
            for column, tile in strip.tiles(values.microkernel, values.tile, columns):
                sums = self.sums + (row * self.sum_stride + column)
                if packed:
                    offset = column * (self.block // per_word) + low // per_word * values.nr
                    tile.accumulate(steps, words, packed.values + offset)
                else:
                    span = (start + low) // per_word, steps
                    panel = column // values.nr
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
        k, nr, condition = self.k, self.keys.nr, self.mask
        if not condition:
            return 0, size

        def all_masked(key: Index) -> IrValue:
            seen = k.mask(0)
            for j in range(0, nr, k.lanes):
                lanes = Lanes(-1, live(k, start + key + j, self.length, nr))
                for index in indices:
                    masked = k.evaluate(condition, [self.batch, index, start + key + j], lanes)
                    seen |= ~masked & k.mask(lanes.count)
            return ~k.any(seen)

        low, high = Variable(k.lift(0)), Variable(k.lift(size))
        for loop in k.forever():
            loop.unless(high.value > 0)
            loop.unless(all_masked(high.value - nr))
            high.value -= nr
        for loop in k.forever():
            loop.unless(low.value + nr < high.value)
            loop.unless(all_masked(low.value))
            low.value += nr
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
                lanes = Lanes(-1, live(k, start + column, self.length, self.keys.nr))
                index = [self.batch, indices[i], start + column]
                score = k.evaluate(self.problem.scores, index, lanes, {VALUE: total.value})
                score = k.select(k.mask(lanes.count), score, -math.inf)
                (self.scores + (i * self.score_stride + column)).store(score)
                peak = fn.at_least(peak, score)  # a NaN is passed over here, and reaches the total
            (self.peaks + i * k.lanes).store(peak)

    def _exponentiate(
        self, row: Index, indices: Sequence[Index], start: Index, low: Index, high: Index
    ) -> list[IrValue]:
        """Turn the scores into words, in place. Gives the factor that shrinks each row's sums."""
        k, weights, microkernel = self.k, self.problem.weights, self.values.microkernel
        shifts, decays, totals = [], [], []
        for i in range(self.mr):
            maximum = self.maxima + (row + i) * k.lanes
            peak = fn.across((self.peaks + i * k.lanes).load(), fn.at_least)
            shifts.append(k.select(peak.equals(-math.inf), 0.0, peak))
            decays.append(fn.exp2((maximum.load() - shifts[i]) * fn.LOG2_E))
            totals.append(Variable(k.zeros))
            maximum.store(peak)

        def exponentials(i: int, key: Index, count: int) -> list[IrValue]:
            line = self.scores + (i * self.score_stride + key)
            return [
                fn.exp2(((line + n * k.lanes).load() - shifts[i]) * fn.LOG2_E) for n in range(count)
            ]

        for key in k.range(low, high, k.lanes * microkernel.per_word):
            for i in range(self.mr):
                vectors = exponentials(i, key, microkernel.per_word)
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
            for line in k.range(self.mr):
                index = k.min(indices[0] + line, indices[-1])
                self._reweigh(weights, line, index, self._inverse(row + line), high)
        return decays

    def _reweigh(
        self, weights: Expr, i: Index, index: Index, inverse: IrValue, keys: Index
    ) -> None:
        """Normalise a whole row of exponentials, and apply the ops that follow the softmax."""
        k, per_word = self.k, self.values.microkernel.per_word
        for key in k.range(0, keys, k.lanes * per_word):
            vectors = []
            for column in (key + n * k.lanes for n in range(per_word)):
                lanes = Lanes(-1, live(k, column, self.length, self.keys.nr))
                given = (self.scores + (i * self.score_stride + column)).load() * inverse
                weight = k.evaluate(weights, [self.batch, index, column], lanes, {VALUE: given})
                vectors.append(k.select(k.mask(lanes.count), weight, 0.0))
            self._put(i, key, vectors)

    def _put(self, i: Index, key: Index, vectors: Sequence[IrValue]) -> None:
        """Store probabilities as words, over scores that are used up."""
        microkernel, line = self.values.microkernel, self.scores + i * self.score_stride
        (line.view(microkernel.word) + key // microkernel.per_word).store(
            as_words(vectors, microkernel)
        )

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
            index = [self.batch, self.queries.first + row, column]
            k.evaluate(problem.result, index, Lanes(-1, count), {VALUE: mean})
        if problem.statistics:
            total, empty = self._total(row), 0.0 if problem.empty_rows_are_zero else math.nan
            logarithm = (self.maxima + row * k.lanes).load() + fn.log(total)
            logarithm = k.select(total.equals(0.0), empty, logarithm)
            index = [self.batch, self.queries.first + row, 0]
            k.evaluate(problem.statistics, index, Lanes(-1, 1), {VALUE: logarithm})
