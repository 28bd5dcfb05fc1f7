"""Winograd's inner product, for CPUs whose adders would idle beside their multipliers.

    a₀b₀ + a₁b₁ = (a₀ + b₁)(a₁ + b₀) - a₀a₁ - b₀b₁

The last two terms belong to a row and to a column, so they are summed once for each. With every
third step taken directly, three steps cost two additions and two multiplications.

The sums only keep their precision if a and b are of one size. So in each block of the depth, each
line (a row on the left, a column on the right) is scaled by a power of two. A tile is computed
directly if `lines.py` rules out one of its lines, or if its results are negligible.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from jaxgraph.graph import DType, Op
from jaxgraph.kernels.cpu.expr.nodes import Expr
from jaxgraph.kernels.cpu.gemm import lines
from jaxgraph.kernels.cpu.gemm.epilogue import Epilogue
from jaxgraph.kernels.cpu.gemm.lhs import Matrix, RowBlock, Runs, choose_mc
from jaxgraph.kernels.cpu.gemm.method import Method
from jaxgraph.kernels.cpu.gemm.nest import multiply
from jaxgraph.kernels.cpu.gemm.panels import Panels
from jaxgraph.kernels.cpu.gemm.rhs import Accumulate, Packed, Position, choose_kc
from jaxgraph.kernels.cpu.gemm.tile import Tile
from jaxgraph.kernels.cpu.kernel import KernelBuilder
from jaxgraph.kernels.cpu.scope import CpuScope
from jaxgraph.kernels.cpu.vector import math as fn
from jaxgraph.kernels.cpu.vector.indices import ceil_div
from jaxgraph.kernels.cpu.vector.ir import Index, IrValue, Variable
from jaxgraph.kernels.cpu.vector.pointer import Pointer
from jaxgraph.kernels.step import Step

_PATIENCE = 2  # sound tiles in a row, after an unsound one, before pairs are tried again
_SQUARES = 2.0**80  # a line's mean square is brought to 1 from this far off, either way


class _Terms(NamedTuple):
    """What follows each line in memory, for each block of its depth."""

    correction: IrValue  # the sum of its pairs' products; NaN if it must be multiplied directly
    size: IrValue  # by which it was divided
    typical: IrValue  # the size of a sum of unrelated products


def paired_method(scope: CpuScope, anchor: Op, left: Expr, direct: Panels) -> Method | None:
    """For a product whose `direct` form is in f32, where the CPU and the options call for it."""
    target, costs, rows = scope.target, scope.costs, left.shape[1]
    is_large = left.stride(-1) == 1 and direct.cycles(costs, rows) > costs.paired_least_work
    is_wanted = scope.winograd == "always" or (
        scope.winograd and costs.has_separate_adders and is_large
    )
    if not (is_wanted and target.paired and direct.microkernel.is_f32 and direct.steps >= 3):
        return None
    panels, runs = (
        _Panels.for_rows(direct.operands, target.paired, target.lanes, rows),
        Runs(direct.steps),
    )
    panels = replace(panels, kc=choose_kc(target, panels, runs)[1])

    def write(k: KernelBuilder, epilogue: Epilogue) -> Sequence[Step]:
        matrix = Matrix(left, panels, choose_mc(target, panels, rows, 4 * panels.steps))
        rhs = _ScaledRhs(scope, anchor, panels, runs)
        multiply(k, _ScaledLhs(matrix, panels, scope.is_constant(left)), rhs, epilogue)
        return rhs.packing

    return Method(
        target.paired.suffix, _cycles(scope, panels, direct, rows) / costs.paired_margin, write
    )


def _cycles(scope: CpuScope, panels: Panels, direct: Panels, rows: int) -> float:
    costs, is_constant = scope.costs, all(map(scope.is_constant, panels.operands))
    guards = rows * panels.count * panels.tile.vectors * 2
    scaling = rows * (4 * panels.steps / panels.lanes + 20)
    packing = 0 if is_constant else panels.nbytes / costs.packed_bytes
    # Weights that were narrow now take twice as long to come from memory.
    waiting = 2 * (panels.nbytes - direct.nbytes) / costs.memory_bytes
    working = panels.cycles(costs, rows) + panels.batch * (guards + scaling + packing)
    return max(working, panels.batch * waiting)


def _sign(step: int) -> float:
    """Both sides negate these steps, or the correction of positive values would outgrow the sum."""
    return -1.0 if step % 6 == 3 else 1.0


def _measured(line: lines.Line, steps: int) -> _Terms:
    """The correction so far is 0 or NaN."""
    k, mean, is_zero = line.mean_square.k, line.mean_square, line.is_zero
    bits = fn.at_least(k.select(mean < _SQUARES, mean, _SQUARES), 1 / _SQUARES).bitcast(k.integers)
    root = ((bits + 0x40000000) >> 1 & 0x7F800000).bitcast(k.floats)
    is_even = (mean < _SQUARES) & line.is_even
    return _Terms(
        k.select(is_even, k.zeros, math.nan),
        k.select(is_zero, 0.0, root),
        k.select(is_zero, 0.0, k.lift(math.sqrt(steps), k.floats)),
    )


def _inverse(size: IrValue) -> IrValue:
    """Of a power of two."""
    return (0x7F000000 - size.bitcast(size.k.integers)).bitcast(size.type)


@dataclass(frozen=True)
class _Panels(Panels):
    kc: int = 0

    @property
    def tail(self) -> int:
        return len(_Terms._fields) * ceil_div(self.steps, self.kc)

    @property
    def dtype(self) -> DType:
        """Widening narrow weights as they are loaded would keep the adders from their work."""
        return DType.f32

    def terms(self, line: Pointer, block: Index, stride: int) -> list[Pointer]:
        """Of a line whose steps lie `stride` apart."""
        count = len(_Terms._fields)
        return [line + (self.steps + block * count + n) * stride for n in range(count)]

    def blocks(self, k: KernelBuilder) -> Iterator[tuple[Index, Index, int]]:
        """Each one's number, first step and length."""
        for first, left in k.vectors(self.steps, self.kc):
            yield first // self.kc, first, left or self.kc

    def finish(self, k: KernelBuilder, panel: Pointer) -> None:
        for vector in k.range(self.tile.vectors):
            column = panel + vector * k.lanes
            for block, first, steps in self.blocks(k):
                terms = self._scale(k, column + first * self.nr, steps)
                for place, term in zip(self.terms(column, block, self.nr), terms, strict=True):
                    place.store(term)

    def _scale(self, k: KernelBuilder, column: Pointer, steps: int) -> _Terms:
        terms = _measured(lines.of_columns(column, steps, self.nr), steps)
        correction, inverse = Variable(terms.correction), _inverse(terms.size)
        for first, left in k.vectors(steps, 6):
            places = [column + (first + n) * self.nr for n in range(left or 6)]
            scaled = [x.load() * (inverse * _sign(n)) for n, x in enumerate(places)]
            for place, value in zip(places, scaled, strict=True):
                place.store(value)
            for n in range(0, len(scaled) - 2, 3):
                correction.value = fn.fma(scaled[n], scaled[n + 1], correction.value)
        return terms._replace(correction=correction.value)


class _ScaledLhs:
    """A matrix whose rows are scaled as they are packed, and followed by their terms."""

    def __init__(self, matrix: Matrix, panels: _Panels, is_constant: bool) -> None:
        self._matrix, self._panels, self._is_constant = matrix, panels, is_constant
        self.runs, self.blocks, self.mc = matrix.runs, matrix.blocks, matrix.mc

    def pack(
        self, k: KernelBuilder, batch: Index, block: Index, stale: IrValue | bool | None = None
    ) -> RowBlock:
        matrix = self._matrix
        rows, stride = matrix.in_scratch(k, block, self._panels.steps + self._panels.tail)
        with k.when(k.is_stale(batch * self.blocks + block) if stale is None else stale):
            if matrix.lies_as_words:
                self._fill(k, matrix.in_place(k, batch, block), rows)
            else:
                matrix.fill(k, batch, rows, stride)
                self._fill(k, rows, rows)
        return rows

    def _fill(self, k: KernelBuilder, source: RowBlock, rows: RowBlock) -> None:
        for number in k.range(rows.count):
            for block, first, steps in self._panels.blocks(k):
                line = lines.of_row(source.row(number) + first, steps, self._is_constant)
                terms = _measured(line, steps)
                places = self._panels.terms(rows.row(number), block, 1)
                for place, term in zip(places, terms, strict=True):
                    place.store_first(term)
        for number in k.range(rows.count):
            for block, first, steps in self._panels.blocks(k):
                correction, size, _ = self._panels.terms(rows.row(number), block, 1)
                starts = source.row(number) + first, rows.row(number) + first
                pairs = self._scale(k, *starts, steps, _inverse(size.splat()))
                correction.store_first(pairs + correction.splat())

    def _scale(
        self, k: KernelBuilder, source: Pointer, row: Pointer, steps: int, inverse: IrValue
    ) -> IrValue:
        """Gives the sum of the pairs' products."""
        sums = [Variable(k.zeros) for _ in range(3)]
        for chain, start, live, left in lines.in_threes(k, steps):
            numbers = range(chain * k.lanes, (chain + 1) * k.lanes)
            leads = [step % 3 == 0 and n + 2 < left for n, step in enumerate(numbers)]
            following = (source + start + 1).load(left - 1 if left <= k.lanes else None) * inverse
            signs = k.constant(list(map(_sign, numbers)), "float")
            x = (source + start).load(live) * (inverse * signs)
            (row + start).store(x, live)
            total = sums[chain].value
            sums[chain].value = k.select(
                k.constant(leads, "i1"), fn.fma(x, following, total), total
            )
        return fn.across(sums[0].value + sums[1].value + sums[2].value, IrValue.__add__)


class _ScaledRhs(Packed):
    def prepare(self, k: KernelBuilder, batch: Index, panel: Index, block: Index) -> Accumulate:
        # Data that defeats the pairs mostly goes on doing so, and would pay for both forms.
        tiles_to_wait = Variable(k.lift(0))
        return partial(self._accumulate, k, tiles_to_wait)

    def _accumulate(
        self, k: KernelBuilder, wait: Variable, tile: Tile, rows: Sequence[Pointer], at: Position
    ) -> None:
        panels, part = self.panels, Tile(k, tile.microkernel, tile.shape)
        assert isinstance(panels, _Panels)
        columns = [self.panel(k, at.batch, at.panel) + j for j in range(0, panels.nr, k.lanes)]

        def terms() -> tuple[list[_Terms], list[_Terms]]:
            """Loaded anew for each use, or they would hold registers through the loops."""
            lefts = (panels.terms(row, at.block, 1) for row in rows)
            rights = (panels.terms(column, at.block, panels.nr) for column in columns)
            return (
                [_Terms(*(place.splat() for place in places)) for places in lefts],
                [_Terms(*(place.load() for place in places)) for places in rights],
            )

        lefts, rights = terms()
        correction = functools.reduce(IrValue.__add__, (x.correction for x in (*lefts, *rights)))
        in_pairs = Variable(~k.any(correction.differs(correction)) & wait.value.equals(0))
        for attempt in k.forever():
            part.clear()
            with k.when(in_pairs.value):
                self.each_run(k, part.accumulate_pairs, rows, at)
                lefts, rights = terms()
                for i, j, total in part:
                    total.value -= lefts[i].correction + rights[j].correction
            with k.when(~in_pairs.value):
                self.each_run(k, part.accumulate, rows, at)
            is_sound = _is_sound(part, *terms())
            wait.value = k.select(is_sound, k.max(wait.value - 1, 0), _PATIENCE)
            attempt.unless(in_pairs.value & ~is_sound)
            in_pairs.value = k.lift(False, "i1")
        lefts, rights = terms()
        for i, j, total in tile:
            total.value = fn.fma(part.sums[i][j].value, lefts[i].size * rights[j].size, total.value)


def _is_sound(tile: Tile, lefts: Sequence[_Terms], rights: Sequence[_Terms]) -> IrValue:
    """Whether each of its lines has a result that is not negligible, and none has a NaN."""
    k, sizes = tile.k, [[fn.absolute(total.value) for total in sums] for sums in tile.sums]
    sound = k.lift(True, "i1")
    for row, terms in zip(sizes, lefts, strict=True):
        sound &= k.any(functools.reduce(fn.at_least, row) >= terms.typical * lines.NEGLIGIBLE_ROW)
    typical = functools.reduce(fn.at_least, (terms.typical for terms in lefts))
    for column, terms in zip(zip(*sizes, strict=True), rights, strict=True):
        floor = fn.at_most(terms.typical, typical) * lines.NEGLIGIBLE_COLUMN
        sound &= ~k.any(~(functools.reduce(fn.at_least, column) >= floor))
    return sound
