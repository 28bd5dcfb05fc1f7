"""Attention with a running softmax: scores exist only for a tile of rows and a block of keys."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from jaxgraph.graph import DType
from jaxgraph.kernels.cpu.attention import mask
from jaxgraph.kernels.cpu.attention.live import live_keys
from jaxgraph.kernels.cpu.attention.problem import PROBABILITY, PRODUCT, Attention
from jaxgraph.kernels.cpu.attention.rows import (
    exponential,
    inverse_of,
    shift_of,
    store_block,
    values_times_zero,
)
from jaxgraph.kernels.cpu.expr.nodes import VALUE, Expr, Name
from jaxgraph.kernels.cpu.gemm.in_place import add_across, add_along
from jaxgraph.kernels.cpu.gemm.lhs import Matrix
from jaxgraph.kernels.cpu.gemm.pack import as_words
from jaxgraph.kernels.cpu.gemm.panels import Panels
from jaxgraph.kernels.cpu.gemm.tile import Strip, Tile, strips
from jaxgraph.kernels.cpu.kernel import KernelBuilder, Lanes
from jaxgraph.kernels.cpu.loops import extent, live, odd_lines
from jaxgraph.kernels.cpu.sharing import block_rows, cut_evenly
from jaxgraph.kernels.cpu.target.microkernel import TileShape
from jaxgraph.kernels.cpu.vector import math as fn
from jaxgraph.kernels.cpu.vector.indices import ceil_div, round_up
from jaxgraph.kernels.cpu.vector.ir import Index, IrValue, Variable
from jaxgraph.kernels.cpu.vector.pointer import Pointer

_KEPT_BYTES = 3 << 19  # of packed keys and values, that any number of threads may each keep


class _Packed(NamedTuple):
    """One block of keys."""

    keys: Pointer
    values: Pointer
    sizes: Pointer  # the largest magnitudes of its keys and its values; noted only under a mask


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
        usual_rows = ceil_div(tiles, wanted) * self.mr
        mc = block_rows(target, usual_rows, self.mr, batches, cut_evenly(rows))
        queries = Matrix(problem.queries, self.keys, mc)
        self.sum_stride = self.values.count * self.values.nr
        self.block = self._keys_per_block(target.budgets.scratch_block)
        usual = self.keys.lies_along_depth and not self.values.lies_along_depth
        self.in_place = tiles == 1 and usual  # as in decoding
        masks = set(mask.masks_in(problem.scores).values())
        # An added mask hides only products that are small beside it. To know that in decoding,
        # the keys would have to be read, which is all the work that there is to save.
        self.bounds_products = not self.in_place and bool(masks - {"select_n"})
        self.negligible = None
        if self.bounds_products or "select_n" in masks:
            self.negligible = mask.negligible(problem.scores, list(filter(None, [problem.weights])))
        self.batch, task = k.tasks(batches, queries.blocks, cycles=cycles)
        # Later rows see more keys under a causal mask, so they go first and short tasks last.
        self.queries = queries.pack(k, self.batch, queries.blocks - 1 - task, stale=True)
        # With several tasks to a head, a thread packs its keys and values once and keeps them.
        packed_bytes = 4 * keys * (self.keys.steps + self.sum_stride)
        is_affordable = packed_bytes <= _KEPT_BYTES or target.threads <= 4 * batches
        self.keeps_packed = queries.blocks > 1 and is_affordable

        self.padded_rows = padded_rows = round_up(queries.mc, self.mr)
        self.score_stride = odd_lines(self.block)
        self.scores = k.scratch(DType.f32, self.mr * self.score_stride)
        self.peaks = k.scratch(DType.f32, self.mr * k.lanes)
        self.sums = k.scratch(DType.f32, padded_rows * self.sum_stride)
        self.maxima, self.totals = (k.scratch(DType.f32, padded_rows * k.lanes) for _ in range(2))
        self.is_due = k.scratch(DType.s32, padded_rows // self.mr)  # for each strip
        self.threshold = Variable(k.lift(mask.LOW, k.floats))
        self.has_skipped = Variable(k.lift(False, "i1"))
        self.query_size = k.lift(math.inf, k.floats)
        if self.bounds_products:
            span = self.queries.first, self.queries.count
            self.query_size = mask.largest(k, problem.queries, self.batch, *span)

    def write(self) -> None:
        k = self.k
        stale = Variable(k.is_stale(self.batch) if self.keeps_packed else k.lift(True, "i1"))
        for _ in self._attempts():
            for strip in self._due_strips():
                self._clear(strip)
            for start in k.range(0, live_keys(k, self.problem, self.batch), self.block):
                packed = (
                    None if self.in_place else self._pack(start, self.keeps_packed, stale.value)
                )
                for strip in self._due_strips():
                    self._attend(strip, start, packed)
            stale.value = k.lift(not self.keeps_packed, "i1")
        self._finish()

    def _attempts(self) -> Iterator[None]:
        """A loop that runs again for the strips in which what was skipped might have counted."""
        k, weights = self.k, self.problem.weights
        if not self.negligible:
            yield
            return
        for number in k.range(self.padded_rows // self.mr):
            (self.is_due + number).store_scalar(1)
        for loop in k.forever():
            yield
            loop.unless(self.has_skipped.value & k.any(self.threshold.value.equals(mask.LOW)))
            any_is_due = Variable(k.lift(False, "i1"))
            for strip in strips(k, self.queries.count, self.mr):
                is_sure = k.mask(None)
                for at in ((strip.first + i) * k.lanes for i in range(self.mr)):
                    is_sure &= (self.maxima + at).load() > mask.SAFE
                    if weights:  # these may drop each NaN but those that were skipped
                        is_sure &= (self.totals + at).load() < math.inf
                (self.is_due + strip.first // self.mr).store_scalar(k.any(~is_sure))
                any_is_due.value |= k.any(~is_sure)
            loop.unless(any_is_due.value)
            self.threshold.value = k.lift(math.nan if weights else -math.inf, k.floats)

    def _due_strips(self) -> Iterator[Strip]:
        for strip in strips(self.k, self.queries.count, self.mr):
            is_due = self.is_due + strip.first // self.mr
            with self.k.when(is_due.load_scalar().differs(0) if self.negligible else True):
                yield strip

    def _clear(self, strip: Strip) -> None:
        k = self.k
        for row in k.range(strip.first, strip.first + self.mr):
            (self.maxima + row * k.lanes).store(k.lift(-math.inf, k.floats))
            (self.totals + row * k.lanes).store(k.zeros)
            for column in k.range(0, self.sum_stride, k.lanes):
                (self.sums + (row * self.sum_stride + column)).store(k.zeros)

    def _keys_per_block(self, budget: int) -> int:
        nr = self.keys.nr
        if self.problem.weights:  # those need whole rows of final probabilities
            return round_up(self.length, nr)
        key_bytes = 4 * (self.keys.steps + self.sum_stride / self.values.microkernel.per_word)
        scores_in_l1 = self.k.target.budgets.scores / 4 / self.mr
        most = max(1, int(min(budget / key_bytes, scores_in_l1) // nr)) * nr
        return round_up(ceil_div(self.length, ceil_div(self.length, most)), nr)

    def _pack(self, start: Index, keep: bool, stale: IrValue) -> _Packed:
        k, keys, values = self.k, self.keys, self.values
        panels, steps = self.block // keys.nr, self.block // values.microkernel.per_word
        slots, slot = (ceil_div(self.length, self.block), start // self.block) if keep else (1, 0)
        sizes = panels * keys.size, values.count * steps * values.nr
        packed_keys = k.scratch(keys.microkernel.word, slots * sizes[0]) + slot * sizes[0]
        packed_values = k.scratch(values.microkernel.word, slots * sizes[1]) + slot * sizes[1]
        largest = k.scratch(DType.f32, 2 * slots) + 2 * slot
        with k.when(stale):
            head, step = [self.batch, 0], start // values.microkernel.per_word
            span = start // keys.nr, panels
            keys.fill(k, packed_keys, keys.size, head, span, (0, keys.steps))
            depth = step, extent(k, step, steps, values.steps)
            values.fill(k, packed_values, steps * values.nr, head, (0, values.count), depth)
            if self.bounds_products:
                largest.store_first(self._largest(self.problem.keys, start, start + self.block))
            if self.negligible:
                by_key = self.problem.values.swapped
                (largest + 1).store_first(self._largest(by_key, start, start + self.block))
        return _Packed(packed_keys, packed_values, largest)

    def _largest(self, by_key: Expr, start: Index, stop: Index) -> IrValue:
        count = self.k.max(self.k.min(stop, self.length) - start, 0)
        return mask.largest(self.k, by_key, self.batch, start, count)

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
        """Trim the panels at either end of the block in which every score is negligible.

        None is trimmed if that could hide a value that is not finite: 0 times that is NaN.
        """
        k, nr, condition = self.k, self.keys.nr, self.negligible
        if not condition:
            return 0, size
        products, depth = k.lift(math.inf, k.floats), self.problem.queries.shape[-1]
        if packed and self.bounds_products:
            products = mask.product_bound(self.query_size, packed.sizes.splat(), depth)
        bounds: dict[Expr | Name, IrValue] = {
            PRODUCT: products,
            PROBABILITY: k.zeros,
            mask.THRESHOLD: self.threshold.value,
        }

        def rows() -> Iterable[Index]:
            are_alike = not any(view.varies(1) for view in condition.views("load", "iota"))
            return indices[:1] if are_alike else k.range(indices[0], indices[-1] + 1)

        def any_counts(key: Index) -> IrValue:
            counts = Variable(k.mask(0))
            for row in rows():
                for first in (start + key + j for j in range(0, nr, k.lanes)):
                    lanes = Lanes(-1, live(k, first, self.length, nr))
                    is_negligible = k.evaluate(condition, [self.batch, row, first], lanes, bounds)
                    counts.value |= ~is_negligible & k.mask(lanes.count)
            return k.any(counts.value)

        low, high = mask.trimmed(k, size, nr, any_counts)
        if packed:
            may_trim = mask.is_finite((packed.sizes + 1).splat())
        else:
            by_key = self.problem.values.swapped
            may_trim = mask.is_finite(self._largest(by_key, start, start + low))
            may_trim &= mask.is_finite(self._largest(by_key, start + high, start + size))
        self.has_skipped.value |= may_trim & (k.lift(high - low) < size)
        return k.select(may_trim, low, 0), k.select(may_trim, high, size)

    def _keep_scores(self, tile: Tile, indices: Sequence[Index], start: Index, key: Index) -> None:
        """Only the last panel can be ragged, so the others are written apart, with no masks."""
        k, nr = self.k, self.keys.nr
        is_whole = k.lift(start + key) <= self.length - nr
        forms = [(True, True)] if self.length % nr == 0 else [(is_whole, True), (~is_whole, False)]
        for applies, has_all_lanes in forms:
            with k.when(applies):
                for i, sums in enumerate(tile.sums):
                    peak = (self.peaks + i * k.lanes).load()
                    for j, total in enumerate(sums):
                        column = key + j * k.lanes
                        lanes = Lanes(-1, None if has_all_lanes else self.length - start - column)
                        index, given = [self.batch, indices[i], start + column], total.value
                        score = k.evaluate(self.problem.scores, index, lanes, {PRODUCT: given})
                        score = k.select(k.mask(lanes.count), score, -math.inf)
                        (self.scores + (i * self.score_stride + column)).store(score)
                        peak = fn.at_least(peak, score)  # a NaN passes by, and reaches the total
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
            shifts.append(shift_of(peak))
            decays.append(exponential(maximum.load(), shifts[i]))
            totals.append(Variable(k.zeros))
            maximum.store(peak)

        def exponentials(i: int, key: Index, count: int) -> list[IrValue]:
            line = self.scores + (i * self.score_stride + key)
            return [exponential((line + n * k.lanes).load(), shifts[i]) for n in range(count)]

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
                self._reweigh(weights, line, index, self._inverse(row + line), (low, high))
        return decays

    def _reweigh(
        self, weights: Expr, i: Index, index: Index, inverse: IrValue, keys: tuple[Index, Index]
    ) -> None:
        """Normalise a whole row of exponentials, and apply the ops that follow the softmax."""
        k, per_word = self.k, self.values.microkernel.per_word
        for key in k.range(*keys, k.lanes * per_word):
            vectors = []
            for column in (key + n * k.lanes for n in range(per_word)):
                lanes = Lanes(-1, live(k, column, self.length, self.keys.nr))
                given = (self.scores + (i * self.score_stride + column)).load() * inverse
                at = [self.batch, index, column]
                weight = k.evaluate(weights, at, lanes, {PROBABILITY: given})
                vectors.append(k.select(k.mask(lanes.count), weight, 0.0))
            self._put(i, key, vectors)

    def _put(self, i: Index, key: Index, vectors: Sequence[IrValue]) -> None:
        """Store probabilities as words, over scores that are used up."""
        microkernel, line = self.values.microkernel, self.scores + i * self.score_stride
        (line.view(microkernel.word) + key // microkernel.per_word).store(
            as_words(vectors, microkernel)
        )

    def _inverse(self, row: Index) -> IrValue:
        keeps_zeros = self.problem.empty_rows_are_zero or self.problem.drops_nan
        return inverse_of(keeps_zeros, (self.totals + row * self.k.lanes).load())

    def _drop_if_nan(self, row: Index) -> None:
        """One NaN makes all of a row's probabilities NaN. As zeros, they still meet the values."""
        k, totals = self.k, self.totals + row * self.k.lanes
        with k.when(k.any(totals.load().differs(totals.load()))):
            totals.store(k.zeros)
            for column in k.range(0, self.values.columns, k.lanes):
                total = values_times_zero(k, self.problem.values, self.batch, column)
                (self.sums + (row * self.sum_stride + column)).store(total)

    def _finish(self) -> None:
        k, problem, first, count = self.k, self.problem, self.queries.first, self.queries.count
        for row in k.range(count):
            if problem.statistics:
                total = fn.across((self.totals + row * k.lanes).load(), IrValue.__add__)
                logarithm = (self.maxima + row * k.lanes).load() + fn.log(total)
                empty = 0.0 if problem.empty_rows_are_zero else math.nan
                logarithm = k.select(total.equals(0.0), empty, logarithm)
                index = [self.batch, first + row, 0]
                k.evaluate(problem.statistics, index, Lanes(-1, 1), {VALUE: logarithm})
            if problem.drops_nan:
                self._drop_if_nan(row)
            (self.totals + row * k.lanes).store(self._inverse(row))

        def mean(row: Index, column: Index) -> IrValue:
            sums = (self.sums + (row * self.sum_stride + column)).load()
            return sums if problem.weights else sums * (self.totals + row * k.lanes).load()

        store_block(k, problem.result, self.batch, first, count, mean)
