"""Winograd's inner product, for CPUs whose adders would idle beside their multipliers.

    a₀b₀ + a₁b₁ = (a₀ + b₁)(a₁ + b₀) - a₀a₁ - b₀b₁

The last two terms belong to a row and to a column, so they are summed once for each. With every
third step taken directly, three steps cost two additions and two multiplications.

The sums only keep their precision if a and b are of one size. So in each block of the depth, each
line (a row on the left, a column on the right) is scaled by a power of two. A tile is computed
directly if one of its lines is not finite, is dominated by one value or is a filter that needs the
direct form, or if its results are dwarfed by their terms.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from jaxgraph.graph import DType, Op
from jaxgraph.kernels.cpu.expr.nodes import Expr
from jaxgraph.kernels.cpu.gemm.filters import MOSTLY, needs_direct_form
from jaxgraph.kernels.cpu.gemm.lhs import Matrix
from jaxgraph.kernels.cpu.gemm.nest import cycles, rows_per_block
from jaxgraph.kernels.cpu.gemm.panels import Panels
from jaxgraph.kernels.cpu.gemm.rhs import Packed, Position, Runs, depth_block
from jaxgraph.kernels.cpu.gemm.tile import (
    Dot,
    Prefetch,
    Tile,
    TileShape,
    cover_cycles,
    tile_shapes,
    vector_of,
)
from jaxgraph.kernels.cpu.kernel import KernelBuilder
from jaxgraph.kernels.cpu.loops import odd_lines
from jaxgraph.kernels.cpu.scope import Scope
from jaxgraph.kernels.cpu.target.host import MEMORY_BYTES_PER_CYCLE, Target
from jaxgraph.kernels.cpu.vector import math as fn
from jaxgraph.kernels.cpu.vector.ir import Index, IrValue, Variable, ceil_div
from jaxgraph.kernels.cpu.vector.pointer import Pointer

# The largest result of a line in a tile, against what chance would give. Neighbouring rows are
# often alike, so a column's few results are small together far more often than a row's are.
_DWARFED_ROW, _DWARFED_COLUMN = 1 / 4, 1 / 512
_DOMINANT = 0.75  # one value's share of its line's squares
_SPARSE_DATA = 7 / 8  # zeros in a row; rectified data has fewer, and is no filter
_PATIENCE = 2  # sound tiles in a row, after an unsound one, before pairs are tried again
_MIN_CYCLES = 150_000
_SQUARES = 2.0**80  # a line's mean square is brought to 1 from this far off, either way


class _Terms(NamedTuple):
    """What follows each line in memory, for each block of its depth."""

    surplus: IrValue  # the sum of its pairs' products; NaN if it must be multiplied directly
    size: IrValue  # by which it was divided
    chance: IrValue  # the size of a sum of unrelated products


def paired_operands(
    scope: Scope, anchor: Op, left: Expr, direct: Panels
) -> tuple[Matrix, Packed] | None:
    """The two sides of a product in this form, if that is faster than the `direct` one."""
    target, rows, forced = scope.target, left.shape[1], scope.winograd == "always"
    pays = left.stride(-1) == 1 and cycles(target, direct, rows) > _MIN_CYCLES
    allowed = forced or (scope.winograd and target.has_separate_adders and pays)
    if not allowed or direct.dot is not Dot.F32 or direct.steps < 3:
        return None
    sides = len(direct.operands)
    shapes = (_Shape(x.rows, x.vectors) for x in tile_shapes(target) if x.vectors % sides == 0)
    shapes = (x for x in shapes if (x.rows + 2) * x.vectors + 4 <= target.registers)
    tile = min(shapes, key=lambda x: cover_cycles(target, x, rows, direct.columns, sides))
    panels, runs = _Panels(direct.operands, Dot.F32, tile, target.lanes), Runs(direct.steps)
    panels = replace(panels, block_steps=depth_block(target, panels, runs)[1])
    if _cycles(scope, panels, direct, rows) > 0.93 * cycles(target, direct, rows) and not forced:
        return None
    block_rows = rows_per_block(target, panels, rows, 4 * panels.steps)
    most_zeros = MOSTLY if scope.is_constant(left) else _SPARSE_DATA
    return _Rows(left, panels, block_rows, most_zeros), _Weights(scope, anchor, panels, runs)


def _cycles(scope: Scope, panels: Panels, direct: Panels, rows: int) -> float:
    guards = rows * panels.count * panels.tile.vectors * 2
    scaling = rows * (4 * panels.steps / panels.lanes + 20)
    packing = 0 if all(map(scope.is_constant, panels.operands)) else panels.nbytes / 5
    # Weights that were narrow now take twice as long to come from memory.
    waiting = 2 * (panels.nbytes - direct.nbytes) / MEMORY_BYTES_PER_CYCLE
    working = cycles(scope.target, panels, rows) + panels.batch * (guards + scaling + packing)
    return max(working, panels.batch * waiting)


@dataclass(frozen=True)
class _Shape(TileShape):
    def cycles(self, target: Target) -> float:
        """As for a direct step, but with four operations a cycle, or nearly six with the loads."""
        operations, loads = self.rows * self.vectors * 4 / 3, self.rows + self.vectors
        bound = max(operations / 4, (operations + loads) / 5.5, 4, 1.6 * self.vectors)
        return bound + 0.05 * (loads + 4) + 0.4 * (self.rows > 8 or self.vectors % 2)


def _sign(step: int) -> float:
    """Both sides negate these steps, or the surplus of positive values would outgrow the sum."""
    return -1.0 if step % 6 == 3 else 1.0


def _measured(squares: IrValue, peak: IrValue, steps: int, needs_direct: IrValue) -> _Terms:
    """From a line's sum of squares and its largest size. The surplus so far is 0 or NaN."""
    k, mean = squares.k, squares * (1 / steps)
    bits = fn.at_least(k.select(mean < _SQUARES, mean, _SQUARES), 1 / _SQUARES).bitcast(k.integers)
    root = ((bits + 0x40000000) >> 1 & 0x7F800000).bitcast(k.floats)
    is_zero = peak.equals(0.0) & squares.equals(0.0)
    is_even = (mean < _SQUARES) & (peak * peak <= squares * _DOMINANT) & (is_zero | ~needs_direct)
    return _Terms(
        k.select(is_even, k.lift(0.0, k.floats), math.nan),
        k.select(is_zero, 0.0, root),
        k.select(is_zero, 0.0, k.lift(math.sqrt(steps), k.floats)),
    )


def _inverse(size: IrValue) -> IrValue:
    """Of a power of two."""
    return (0x7F000000 - size.bitcast(size.k.integers)).bitcast(size.type)


@dataclass(frozen=True)
class _Panels(Panels):
    block_steps: int = 0

    @property
    def tail(self) -> int:
        return len(_Terms._fields) * ceil_div(self.steps, self.block_steps)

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
        for first, left in k.vectors(self.steps, self.block_steps):
            yield first // self.block_steps, first, left or self.block_steps

    def finish(self, k: KernelBuilder, panel: Pointer) -> None:
        for vector in k.range(self.tile.vectors):
            column = panel + vector * k.lanes
            for block, first, steps in self.blocks(k):
                terms = self._scale(k, column + first * self.width, steps)
                for place, term in zip(self.terms(column, block, self.width), terms, strict=True):
                    place.store(term)

    def _scale(self, k: KernelBuilder, column: Pointer, steps: int) -> _Terms:
        squares, peak = (Variable(Dot.F32.zero(k)) for _ in range(2))
        for step in k.range(steps):
            x = (column + step * self.width).load()
            squares.value = fn.fma(x, x, squares.value)
            peak.value = fn.at_least(peak.value, fn.absolute(x))
        needs_direct = needs_direct_form(column, steps, self.width)
        terms = _measured(squares.value, peak.value, steps, needs_direct)
        surplus, inverse = Variable(terms.surplus), _inverse(terms.size)
        for first, left in k.vectors(steps, 6):
            places = [column + (first + n) * self.width for n in range(left or 6)]
            scaled = [x.load() * (inverse * _sign(n)) for n, x in enumerate(places)]
            for place, value in zip(places, scaled, strict=True):
                place.store(value)
            for n in range(0, len(scaled) - 2, 3):
                surplus.value = fn.fma(scaled[n], scaled[n + 1], surplus.value)
        return terms._replace(surplus=surplus.value)


class _Rows(Matrix):
    """Always staged, since they are scaled."""

    def __init__(self, expr: Expr, panels: _Panels, block_rows: int, most_zeros: float) -> None:
        super().__init__(expr, panels, block_rows)
        self._panels, self._most_zeros, self._is_staged = panels, most_zeros, True
        self._stride = odd_lines(panels.steps + panels.tail)

    def _fill(self, k: KernelBuilder, count: Index) -> None:
        if not self._lies_as_words:
            super()._fill(k, count)
        source = self._where_it_lies if self._lies_as_words else self.row
        for number in k.range(count):
            for block, first, steps in self._panels.blocks(k):
                terms = self._measure(k, source(number) + first, steps)
                places = self._panels.terms(self.row(number), block, 1)
                for place, term in zip(places, terms, strict=True):
                    place.store_first(term)
        for number in k.range(count):
            for block, first, steps in self._panels.blocks(k):
                surplus, size, _ = self._panels.terms(self.row(number), block, 1)
                lines = source(number) + first, self.row(number) + first
                pairs = self._scale(k, *lines, steps, _inverse(size.splat()))
                surplus.store_first(pairs + surplus.splat())

    def _vectors(
        self, k: KernelBuilder, steps: int
    ) -> Iterator[tuple[int, Index, int | None, int]]:
        """Three at a time: each one's turn, start and live lanes, and the three's steps from it."""
        for first, left in k.vectors(steps, 3 * k.lanes):
            for turn, (at, live) in enumerate(k.unrolled_vectors(left or 3 * k.lanes)):
                yield turn, first + at, live, (left or 3 * k.lanes) - at

    def _measure(self, k: KernelBuilder, source: Pointer, steps: int) -> _Terms:
        squares, peaks, counts = ([Variable(Dot.F32.zero(k)) for _ in range(3)] for _ in range(3))
        for turn, start, live, _ in self._vectors(k, steps):
            x, count = (source + start).load(live), counts[turn].value
            squares[turn].value = fn.fma(x, x, squares[turn].value)
            peaks[turn].value = fn.at_least(peaks[turn].value, fn.absolute(x))
            counts[turn].value = k.select(x.differs(0.0), count + 1.0, count)
        total, peak, not_zero = (
            fn.across(functools.reduce(combine, (x.value for x in parts)), combine)
            for parts, combine in (
                (squares, IrValue.__add__),
                (peaks, fn.at_least),
                (counts, IrValue.__add__),
            )
        )
        return _measured(total, peak, steps, not_zero < (1 - self._most_zeros) * steps)

    def _scale(
        self, k: KernelBuilder, source: Pointer, row: Pointer, steps: int, inverse: IrValue
    ) -> IrValue:
        """Gives the sum of the pairs' products."""
        sums = [Variable(Dot.F32.zero(k)) for _ in range(3)]
        for turn, start, live, left in self._vectors(k, steps):
            numbers = range(turn * k.lanes, (turn + 1) * k.lanes)
            leads = [step % 3 == 0 and n + 2 < left for n, step in enumerate(numbers)]
            following = (source + start + 1).load(left - 1 if left <= k.lanes else None) * inverse
            signs = k.constant(list(map(_sign, numbers)), "float")
            x = (source + start).load(live) * (inverse * signs)
            (row + start).store(x, live)
            total = sums[turn].value
            sums[turn].value = k.select(k.constant(leads, "i1"), fn.fma(x, following, total), total)
        return fn.across(sums[0].value + sums[1].value + sums[2].value, IrValue.__add__)


def _add_pair(total: IrValue, a: Sequence[IrValue], b: Sequence[IrValue]) -> IrValue:
    """In assembly, since LLVM would hoist the additions until they spill the sums."""
    k, three = total.k, f"{{{', '.join([total.type] * 3)}}}"
    text = "vaddps $4, $7, $1; vaddps $5, $6, $2; vfmadd231ps $1, $2, $0"
    operands = ", ".join(map(str, (total, *a, *b)))
    call = f'call {three} asm sideeffect "{text}", "=v,=&v,=&v,0,v,v,v,v"({operands})'
    return k.emit(total.type, f"extractvalue {k.emit(three, call)}, 0")


class _Tile(Tile):
    def __init__(self, direct: Tile) -> None:
        self.k, self.dot, self.shape, self.sums = direct.k, direct.dot, direct.shape, direct.sums
        self._direct = direct

    def accumulate(
        self,
        steps: Index,
        rows: Sequence[Pointer],
        panel: Pointer,
        ahead: Prefetch | None = None,
        stride: int = 1,
    ) -> None:
        k, width, whole = self.k, self.shape.vectors * self.k.lanes, steps - steps % 3
        for first in k.range(0, whole, 3):
            if ahead:
                ahead.after(first).draw(3)
            rights = [functools.partial(vector_of, panel + (first + n) * width) for n in range(3)]
            columns = [(rights[0](j), rights[1](j)) for j in range(self.shape.vectors)]
            for row, sums in zip(rows, self.sums, strict=True):
                a = (row + first).splat(), (row + first + 1).splat()
                for b, total in zip(columns, sums, strict=True):
                    total.value = _add_pair(total.value, a, b)
            self.step(rows, first + 2, rights[2])
        self._direct.accumulate(steps % 3, [row + whole for row in rows], panel + whole * width)


class _Weights(Packed):
    def prepare(self, k: KernelBuilder, batch: Index, panel: Index, block: Index) -> None:
        # Data that defeats the pairs mostly goes on doing so, and would pay for both forms.
        self._wait = Variable(k.lift(0))

    def accumulate(
        self, k: KernelBuilder, tile: Tile, rows: Sequence[Pointer], at: Position
    ) -> None:
        panels, part = self.panels, Tile(k, Dot.F32, tile.shape)
        assert isinstance(panels, _Panels)
        columns = [self.panel(k, at.batch, at.panel) + j for j in range(0, panels.width, k.lanes)]

        def terms() -> tuple[list[_Terms], list[_Terms]]:
            """Loaded anew for each use, or they would hold registers through the loops."""
            lefts = (panels.terms(row, at.block, 1) for row in rows)
            rights = (panels.terms(column, at.block, panels.width) for column in columns)
            return (
                [_Terms(*(place.splat() for place in places)) for places in lefts],
                [_Terms(*(place.load() for place in places)) for places in rights],
            )

        lefts, rights = terms()
        surplus = functools.reduce(IrValue.__add__, (x.surplus for x in (*lefts, *rights)))
        is_done = Variable(k.lift(False, "i1"))
        with k.when(~k.any(surplus.differs(surplus)) & self._wait.value.equals(0)):
            super().accumulate(k, _Tile(part), rows, at)
            lefts, rights = terms()
            for i, j, total in part:
                total.value -= lefts[i].surplus + rights[j].surplus
            is_done.value = _is_sound(part, lefts, rights)
            self._wait.value = k.select(is_done.value, 0, _PATIENCE)
        with k.when(~is_done.value):
            part.clear()
            super().accumulate(k, part, rows, at)
            with k.when(self._wait.value > 0):
                self._wait.value = k.select(
                    _is_sound(part, *terms()), self._wait.value - 1, _PATIENCE
                )
        lefts, rights = terms()
        for i, j, total in tile:
            total.value = fn.fma(part.sums[i][j].value, lefts[i].size * rights[j].size, total.value)


def _is_sound(tile: Tile, lefts: Sequence[_Terms], rights: Sequence[_Terms]) -> IrValue:
    """Whether each of its lines has a result that is not dwarfed, and none has a NaN."""
    k, sizes = tile.k, [[fn.absolute(total.value) for total in sums] for sums in tile.sums]
    sound = k.lift(True, "i1")
    for row, terms in zip(sizes, lefts, strict=True):
        sound &= k.any(functools.reduce(fn.at_least, row) >= terms.chance * _DWARFED_ROW)
    chance = functools.reduce(fn.at_least, (terms.chance for terms in lefts))
    for column, terms in zip(zip(*sizes, strict=True), rights, strict=True):
        floor = fn.at_most(terms.chance, chance) * _DWARFED_COLUMN
        sound &= ~k.any(~(functools.reduce(fn.at_least, column) >= floor))
    return sound
