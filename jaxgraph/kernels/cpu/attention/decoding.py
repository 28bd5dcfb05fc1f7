"""Attention with few queries, which waits for memory. Keys and values are read where they lie.

Where the heads do not go evenly into the threads, tasks take parts of the live keys. Each leaves
a running softmax for its rows, and a second kernel joins those.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from jaxgraph.graph import DType, Op
from jaxgraph.kernels.cpu.attention import mask
from jaxgraph.kernels.cpu.attention.live import live_keys, live_part
from jaxgraph.kernels.cpu.attention.problem import PRODUCT, Attention
from jaxgraph.kernels.cpu.attention.rows import (
    exponential,
    inverse_of,
    shift_of,
    store_block,
    values_times_zero,
)
from jaxgraph.kernels.cpu.gemm.in_place import add_along
from jaxgraph.kernels.cpu.gemm.lhs import Matrix
from jaxgraph.kernels.cpu.gemm.panels import Panels
from jaxgraph.kernels.cpu.gemm.tile import Tile
from jaxgraph.kernels.cpu.kernel import KernelBuilder, Lanes
from jaxgraph.kernels.cpu.loops import live
from jaxgraph.kernels.cpu.scope import CpuScope
from jaxgraph.kernels.cpu.summation import run_length
from jaxgraph.kernels.cpu.target.description import Target
from jaxgraph.kernels.cpu.target.microkernel import TileShape
from jaxgraph.kernels.cpu.vector import math as fn
from jaxgraph.kernels.cpu.vector.indices import ceil_div, round_up
from jaxgraph.kernels.cpu.vector.ir import Index, IrValue, Variable
from jaxgraph.kernels.cpu.vector.pointer import LINE, Pointer
from jaxgraph.kernels.step import Step

_LEAST_KEYS = 64  # in a task's part
_MOST_PARTS = 64
_BLOCK = 16  # keys. So few keep both streams busy, unless a sum would have too many blocks


def is_decoding(target: Target, problem: Attention) -> bool:
    """The other kernel takes the rest, and masks by which it can skip keys that this one reads."""
    selects = "select_n" in mask.masks_in(problem.scores).values() and not live_part(problem)
    return (
        problem.queries.shape[1] <= target.costs.few_rows
        and all(microkernel.is_f32 for microkernel in problem.microkernels)
        and problem.keys.stride(-1, target.lanes) == problem.values.stride(-2, target.lanes) == 1
        and not (problem.weights or problem.statistics or selects)
    )


def decoding_steps(scope: CpuScope, problem: Attention, ops: Sequence[Op]) -> list[Step]:
    (batches, rows, depth), (_, columns, keys) = problem.queries.shape, problem.values.shape
    threads, costs = scope.target.threads, scope.costs
    cycles = batches * keys * (depth + columns) * 4 / costs.memory_bytes
    parts = min(threads // math.gcd(threads, batches), keys // _LEAST_KEYS, _MOST_PARTS)
    is_even = batches >= costs.gradient_tasks_per_thread * threads
    size = rows * _row_size(scope.target.lanes, columns)
    if parts <= 1 or is_even or cycles < 2 * costs.thread_work:
        k = scope.kernel(problem.result.destination)
        (batch,), memory = k.tasks(batches, cycles=cycles), k.scratch(DType.f32, size)
        _Part(k, problem, batch, memory).write(0, 1)
        _join(k, problem, batch, memory, 1)
        return [k.finish(ops, "attention")]
    between = scope.temporary(DType.f32, batches, parts, size)
    first, second = scope.kernel(between), scope.kernel(problem.result.destination)
    batch, part = first.tasks(batches, parts, cycles=cycles)
    memory = first.buffer(between) + (batch * parts + part) * size
    _Part(first, problem, batch, memory).write(part, parts)
    (batch,) = second.tasks(batches, cycles=between.size / second.lanes)
    _join(second, problem, batch, second.buffer(between) + batch * parts * size, parts)
    return [first.finish(ops, "attention"), second.finish(ops, "attention_join")]


def _row_size(lanes: int, columns: int) -> int:
    """A running softmax has a vector for its maximum, one for its total, and then its sums."""
    return 2 * lanes + round_up(columns, lanes)


class _Part:
    """Some keys of one batch. Each half of the work on a block draws in half of the next."""

    def __init__(self, k: KernelBuilder, problem: Attention, batch: Index, memory: Pointer) -> None:
        (batches, rows, depth), (_, columns, keys) = problem.queries.shape, problem.values.shape
        self.k, self.batch, self.length = k, batch, live_keys(k, problem, batch)
        if part := live_part(problem):
            problem = replace(problem, scores=part.scores, values=part.values)
        self.problem, operand = problem, problem.keys.reshape(batches, 1, keys, depth)
        self.keys = Panels([operand], k.target.f32, TileShape(rows, 1), k.lanes)
        queries = Matrix(problem.queries, self.keys, rows).pack(k, batch, 0, stale=True)
        self.queries = [queries.row(i) for i in range(rows)]
        self.block = round_up(max(_BLOCK, ceil_div(keys, run_length(_BLOCK))), k.lanes)
        self.scores = [k.scratch(DType.f32, self.block) for _ in range(rows)]
        self.rows = [memory + i * _row_size(k.lanes, columns) for i in range(rows)]

    def write(self, part: Index, parts: int) -> None:
        k, size = self.k, _row_size(self.k.lanes, self.problem.values.shape[1])
        for row in self.rows:
            row.store(k.lift(-math.inf, k.floats))
            for at in k.range(k.lanes, size, k.lanes):
                (row + at).store(k.zeros)
        share = (self.length + parts * k.lanes - 1) // (parts * k.lanes) * k.lanes
        stop = k.min((part + 1) * share, self.length)
        for start in k.range(part * share, stop, self.block):
            count = k.min(stop - start, self.block)
            self._mix(start, count, self._exponentiate(count, self._score(start, count)))

    def _score(self, start: Index, count: Index) -> list[IrValue]:
        """Gives each row's largest score so far."""
        k, keys, problem = self.k, self.keys, self.problem
        peaks = [Variable(row.load()) for row in self.rows]
        for key in k.range(0, count, k.lanes):
            first, tile = start + key, Tile(k, keys.microkernel, keys.tile)
            for n in k.range(k.lanes // 2):
                self._draw(start + key // 2 + n, 0, 1)
            add_along(k, tile, self.queries, keys, self.batch, first // k.lanes, (0, keys.steps))
            lanes = Lanes(-1, k.min(count - key, k.lanes))
            for i, _, total in tile:
                index = [self.batch, i, first]
                score = k.evaluate(problem.scores, index, lanes, {PRODUCT: total.value})
                score = k.select(k.mask(lanes.count), score, -math.inf)
                (self.scores[i] + key).store(score)
                peaks[i].value = fn.at_least(peaks[i].value, score)
        return [fn.across(peak.value, fn.at_least) for peak in peaks]

    def _exponentiate(self, count: Index, peaks: Sequence[IrValue]) -> list[IrValue]:
        """Gives the factor that shrinks each row's sums."""
        k, shifts = self.k, list(map(shift_of, peaks))
        totals, decays = [Variable(k.zeros) for _ in peaks], []
        for key in k.range(0, count, k.lanes):
            for scores, shift, total in zip(self.scores, shifts, totals, strict=True):
                weights = exponential((scores + key).load(), shift)
                (scores + key).store(weights)
                total.value += weights
        for row, peak, shift, total in zip(self.rows, peaks, shifts, totals, strict=True):
            decays.append(exponential(row.load(), shift))
            row.store(peak)
            (row + k.lanes).store(fn.fma((row + k.lanes).load(), decays[-1], total.value))
        return decays

    def _mix(self, start: Index, count: Index, decays: Sequence[IrValue]) -> None:
        k, values, rows = self.k, self.problem.values, len(self.rows)
        columns, microkernel = values.shape[1], k.target.f32
        widest = max(shape.vectors for shape in microkernel.shapes if shape.mr == rows)
        vectors = ceil_div(columns, k.lanes)
        width = max(n for n in range(1, widest + 1) if vectors % n == 0) * k.lanes
        for column in k.range(0, columns, width):
            tile = Tile(k, microkernel, TileShape(rows, width // k.lanes))
            for key in k.range(count):
                share = column // width * 2 + key % 2
                self._draw(start + (self.block + key) // 2, share, 2 * ceil_div(columns, width))

                def value(number: int, key: Index = key, column: Index = column) -> IrValue:
                    first = column + number * k.lanes
                    lanes = Lanes(-2, live(k, first, columns))
                    return k.evaluate(values, [self.batch, first, start + key], lanes)

                tile.step(self.scores, key, value)
            for i, j, total in tile:
                sums = self.rows[i] + (column + (2 + j) * k.lanes)
                sums.store(fn.fma(sums.load(), decays[i], total.value))

    def _draw(self, key: Index, share: Index, shares: int) -> None:
        """Prefetch one of some equal shares of a later key, and of its value."""
        k = self.k
        key = k.min(key + self.block, self.length - 1)
        for by_key in (self.problem.keys, self.problem.values.swapped):
            size = ceil_div(by_key.shape[-1], shares)
            for x in (x for x in by_key.nodes() if x.op == "load" and x.varies(1) and x.varies(2)):
                for at in range(0, size, 8 * LINE // x.source.dtype.bits):
                    offset = x.leaf_view.offset([self.batch, key, share * size + at])
                    (k.buffer(x.source) + offset).prefetch()


def _join(k: KernelBuilder, problem: Attention, batch: Index, memory: Pointer, parts: int) -> None:
    """Store the result, from the running softmax of each part: [part][row]."""
    rows, columns = problem.result.shape[1:]
    size = _row_size(k.lanes, columns)
    means, decays = k.scratch(DType.f32, rows * size), k.scratch(DType.f32, parts * k.lanes)
    for row in k.range(rows):
        own = memory + row * size
        peak, total = Variable(own.load()), Variable(k.zeros)
        for part in k.range(1, parts):
            peak.value = fn.at_least(peak.value, (own + part * rows * size).load())
        for part in k.range(parts):
            state = own + part * rows * size
            decay = exponential(state.load(), shift_of(peak.value))
            (decays + part * k.lanes).store(decay)
            total.value = fn.fma((state + k.lanes).load(), decay, total.value)
        inverse = inverse_of(problem.empty_rows_are_zero or problem.drops_nan, total.value)
        for column in k.range(0, columns, k.lanes):
            mean = Variable(k.zeros)
            for part in k.range(parts):
                sums = (own + (part * rows * size + 2 * k.lanes + column)).load()
                mean.value = fn.fma(sums, (decays + part * k.lanes).load(), mean.value)
            mean.value *= inverse
            if problem.drops_nan:
                with k.when(k.any(inverse.differs(inverse))):
                    mean.value = values_times_zero(k, problem.values, batch, column)
            (means + (row * size + column)).store(mean.value)
    store_block(k, problem.result, batch, 0, rows, lambda i, j: (means + (i * size + j)).load())
