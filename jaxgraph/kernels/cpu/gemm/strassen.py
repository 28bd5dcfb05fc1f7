"""One level of Strassen's method: seven products of quarters do the work of eight.

The left operand's quarters are its even and its odd rows, each in two halves of the depth. The
right one's are two neighbouring panels, in the same halves. Their sums are formed in scratch, so
the weights are packed as for the direct form, and take no more memory.

A sum only keeps the precision of its terms if they are of one size. So an odd row counts r times,
which gives it the size of the even one, and a column of the second panel counts c times:

    M₀ = (A₁₀ + A₁₁)B₀₀      M₁ = (A₀₀ + rA₁₁)(B₀₀ + cB₁₁)    C₀₀ = M₁ + rM₃ - cM₆ + M₅
    M₂ = A₀₀(B₀₁ - B₁₁)      M₄ = (rA₁₀ - A₀₀)(B₀₀ + cB₀₁)    C₁₁ = (M₁ - rM₀ + cM₂ + M₄) / rc
    M₃ = A₁₁(B₁₀ - B₀₀)      M₅ = (A₀₁ - rA₁₁)(B₁₀ + cB₁₁)    C₀₁ = M₂ + M₆
    M₆ = (A₀₀ + A₀₁)B₁₁                                       C₁₀ = M₀ + M₃

Lines that `lines.py` rules out, or whose results are negligible, are multiplied directly.
"""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from jaxgraph.graph import DType, Op, Tensor
from jaxgraph.kernels.cpu.expr.nodes import Expr, Table
from jaxgraph.kernels.cpu.gemm import lines
from jaxgraph.kernels.cpu.gemm.epilogue import Epilogue
from jaxgraph.kernels.cpu.gemm.method import Method
from jaxgraph.kernels.cpu.gemm.nest import split_count
from jaxgraph.kernels.cpu.gemm.panels import Panels
from jaxgraph.kernels.cpu.gemm.strassen_plan import PRODUCTS, StrassenPlan, plan_strassen
from jaxgraph.kernels.cpu.gemm.tile import Prefetch, Tile, tile_loop, vector_of
from jaxgraph.kernels.cpu.kernel import KernelBuilder
from jaxgraph.kernels.cpu.loops import extent, odd_lines, split_range
from jaxgraph.kernels.cpu.scope import CpuScope
from jaxgraph.kernels.cpu.summation import run_length
from jaxgraph.kernels.cpu.vector import math as fn
from jaxgraph.kernels.cpu.vector.ir import Index, IrValue, Variable
from jaxgraph.kernels.cpu.vector.pointer import LINE, Pointer
from jaxgraph.kernels.step import Step

_B00, _B10, _B01, _B11 = range(4)  # as they follow one another in memory
_PLUS_C, _MINUS = range(2)
# The right operands of M₁ to M₅. Each is formed while the product before it runs.
_RIGHT_SUMS = np.array(
    [
        (_B00, _PLUS_C, _B11),
        (_B01, _MINUS, _B11),
        (_B10, _MINUS, _B00),
        (_B00, _PLUS_C, _B01),
        (_B10, _PLUS_C, _B11),
    ],
    np.int32,
)
_SQUARES = 2.0**60  # a line's mean square lies this near to 1, or some factor might overflow
_SAMPLES = 16  # of a line's results, one of which must not be negligible
_STRIPS_AHEAD = 3  # of the rows' sums, which wait in L3
_FEW = 8  # the fast form pays while at most one pair of rows in so many is unsuitable


def strassen_method(scope: CpuScope, anchor: Op, left: Expr, panels: Panels) -> Method | None:
    if not (plan := plan_strassen(scope, left, panels)):
        return None

    def write(k: KernelBuilder, epilogue: Epilogue) -> Sequence[Step]:
        packing, packed = plan.panels.pack(scope, anchor)
        measuring, sizes = _measure_columns(scope, anchor, plan.panels, packed)
        _StrassenWriter(k, plan, epilogue, packed, sizes, scope.is_constant(left)).write()
        return [packing, measuring]

    return Method("_strassen", plan.cycles / scope.costs.strassen_margin, write)


def _size(line: lines.Line) -> IrValue:
    """The root of its mean square, or NaN if it must be multiplied directly."""
    k, mean = line.mean_square.k, line.mean_square
    suits = line.is_even & (mean < _SQUARES) & (mean > 1 / _SQUARES)
    return k.select(suits, k.intrinsic("sqrt", mean), math.nan)


def _has_nan(x: IrValue) -> IrValue:
    return x.k.any(x.differs(x))


def _measure_columns(
    scope: CpuScope, anchor: Op, panels: Panels, packed: Tensor
) -> tuple[Step, Tensor]:
    sizes = scope.temporary(DType.f32, panels.batch * panels.count, panels.nr)
    k = scope.kernel(sizes)
    (panel,) = k.tasks(sizes.shape[0], cycles=packed.size)
    for column in k.range(0, panels.nr, k.lanes):
        first = k.buffer(packed) + (panel * panels.size + column)
        size = _size(lines.of_columns(first, panels.steps, panels.nr))
        (k.buffer(sizes) + (panel * panels.nr + column)).store(size)
    return k.finish([anchor], "pack"), sizes


class _StrassenWriter:
    """A task takes one block of rows, and some pairs of panels. `first` is a pair's first panel."""

    def __init__(
        self,
        k: KernelBuilder,
        plan: StrassenPlan,
        epilogue: Epilogue,
        packed: Tensor,
        sizes: Tensor,
        has_constant_rows: bool,
    ) -> None:
        self.k, self.plan, self.epilogue = k, plan, epilogue
        self.has_constant_rows = has_constant_rows
        panels, nr, left = plan.panels, plan.panels.nr, plan.left
        self.panels, self.nr = panels, nr
        if panels.batch == 1:
            k.open_sizes()
        splits = split_count(k.target, plan.cycles, panels.batch * left.blocks, plan.pairs)
        self.splits = k.size(splits)
        self.batch, block, self.split = k.tasks(
            panels.batch, k.size(left.blocks), self.splits, cycles=plan.cycles
        )
        self.is_stale = k.is_stale(self.batch * left.blocks + block)
        self.rows = left.pack(k, self.batch, block, self.is_stale)
        self.row_pairs = (self.rows.count + 1) // 2
        self.weights = k.buffer(packed) + self.batch * (panels.count * panels.size)
        self.column_sizes = k.buffer(sizes) + self.batch * (panels.count * nr)

        row_pairs = plan.strips * panels.tile.mr
        sum_plane, product_plane = (odd_lines(row_pairs * n) for n in (plan.kc, nr))
        self.result_stride = 2 * panels.operand_nr
        result_plane = 2 * row_pairs * self.result_stride
        planes = sum_plane, product_plane, result_plane
        self.sum_plane, self.product_plane, self.result_plane = map(k.size, planes)
        self.left_sums = k.scratch(DType.f32, plan.depth_blocks * PRODUCTS * sum_plane)
        self.right_sums = k.scratch(DType.f32, 2 * plan.kc * nr)  # one in use, and the next
        self.products = k.scratch(DType.f32, PRODUCTS * product_plane)
        self.results = k.scratch(DType.f32, len(panels.operands) * result_plane)
        self.row_sizes = k.scratch(DType.f32, 2 * row_pairs)
        self.row_factors = k.scratch(DType.f32, 2 * row_pairs)  # r and 1 / r
        self.factors = k.scratch(DType.f32, 3 * nr)  # c, -1 and 1 / c
        self.listed = k.scratch(DType.s32, 2 * row_pairs + 1)  # rows for the direct form

    def write(self) -> None:
        k, rows, width = self.k, self.rows, self.result_stride
        rows_suit = k.scratch(DType.s32, 1)
        with k.when(self.is_stale):
            rows_suit.store_scalar(self._add_rows() & self._looks_sound())
        for pair in split_range(k, self.split, self.splits, self.plan.pairs):
            first, listed = 2 * pair, Variable(k.lift(rows.count))
            is_fast = Variable(rows_suit.load_scalar().differs(0) & self._match_columns(first))
            with k.when(is_fast.value):
                for block in k.range(self.plan.depth_blocks):
                    for product in k.range(PRODUCTS):
                        self._multiply(first, block, k.lift(product))
                self._combine()
                is_fast.value = self._columns_are_sound(first)
                listed.value = self._list_unsound_rows(first)
            with k.when(~is_fast.value):
                listed.value = k.lift(rows.count)
                for row in k.range(rows.count):
                    (self.listed + row).store_scalar(row)
            self._multiply_directly(first, listed.value)
            columns = pair * width, extent(k, pair * width, width, self.panels.columns)
            spans = (rows.first, rows.count), columns
            self.epilogue.from_scratch(
                k, self.results, width, self.batch, *spans, self.result_plane
            )

    def _add_rows(self) -> IrValue:
        """Form the left operands: [block][product][pair][step]. False if too many pairs fail."""
        k, plan, steps = self.k, self.plan, self.panels.steps
        pair, unsuitable = Variable(k.lift(0)), Variable(k.lift(0))

        def row_at(number: Index) -> Pointer:
            return self.rows.row(k.min(2 * pair.value + number, self.rows.count - 1))

        for loop in k.forever():
            loop.unless((pair.value < self.row_pairs) & (unsuitable.value * _FEW <= self.row_pairs))
            sizes, factors = (x + 2 * pair.value for x in (self.row_sizes, self.row_factors))
            for n in k.range(2):
                line = lines.of_row(row_at(n), steps, self.has_constant_rows, row_at(n + 2))
                (sizes + n).store_first(_size(line))
            even, odd = sizes.splat(), (sizes + 1).splat()
            factors.store_first(r := even / odd)
            (factors + 1).store_first(odd / even)
            quarters = [row_at(n) + at for n in range(2) for at in (0, plan.half)]
            self._add_quarters(quarters, r, self.left_sums + pair.value * plan.kc)
            unsuitable.value += _has_nan(r).cast("zext", "i64")
            pair.value += 1
        return unsuitable.value * _FEW <= self.row_pairs

    def _add_quarters(self, quarters: Sequence[Pointer], r: IrValue, sums: Pointer) -> None:
        k, kc = self.k, self.plan.kc
        for block in k.range(self.plan.depth_blocks):
            for step, count in k.vectors(extent(k, block * kc, kc, self.plan.half)):
                a00, a01, a10, a11 = ((x + (block * kc + step)).load(count) for x in quarters)
                mixed = fn.fma(r, a11, a00), fn.fma(r, a10, -a00), fn.fma(-r, a11, a01)
                values = a10 + a11, mixed[0], a00, a11, mixed[1], mixed[2], a00 + a01
                for n, value in enumerate(values):
                    (sums + ((block * PRODUCTS + n) * self.sum_plane + step)).store(value)

    def _sizes(self, panel: Index, vector: int) -> IrValue:
        return vector_of(self.column_sizes + panel * self.nr, vector)

    def _match_columns(self, first: Index) -> IrValue:
        """Note their factors. False if any column needs the direct form, or has no partner."""
        k, second = self.k, self.k.min(first + 1, self.panels.count - 1)
        suits = k.lift(second > first, "i1")
        for j in range(self.panels.tile.vectors):
            own, other = self._sizes(first, j), self._sizes(second, j)
            for n, factor in enumerate((c := own / other, k.zeros - 1.0, other / own)):
                (self.factors + (n * self.nr + j * k.lanes)).store(factor)
            suits &= ~_has_nan(c)
        return suits

    def _multiply(self, first: Index, block: Index, product: IrValue) -> None:
        """One of the seven, for one block of the depth."""
        k, plan, panels, nr = self.k, self.plan, self.panels, self.nr
        mr, size, quarter = panels.tile.mr, plan.kc * nr, plan.half * nr
        steps = extent(k, block * plan.kc, plan.kc, plan.half)
        corner = self.weights + (first * panels.size + block * size)
        formed, forming = (self.right_sums + (product + n) % 2 * size for n in range(2))
        plain = corner + k.select(product.equals(0), _B00, _B11) * quarter
        is_plain = product.equals(0) | product.equals(PRODUCTS - 1)
        if panels.dtype is DType.f32:
            right = Pointer(k.select(is_plain, plain.address(), formed.address()), DType.f32)
        else:  # narrower weights are widened as they are added, or else here
            right = formed
            for at in k.range(0, k.select(is_plain, steps * nr, 0), k.lanes):
                (formed + at).store((plain + at).load())

        recipe = k.buffer(Table(DType.s32, _RIGHT_SUMS.tobytes()))
        recipe += 3 * k.min(product, len(_RIGHT_SUMS) - 1)
        x, sign, y = ((recipe + n).load_scalar() for n in range(3))
        strips = (self.row_pairs + mr - 1) // mr
        share = k.select(product < len(_RIGHT_SUMS), k.lift(steps + strips - 1) // strips, 0)

        is_last = k.lift(block).equals(plan.depth_blocks - 1)
        onward = k.select(is_last, 2 * panels.size - block * size, size)
        following = corner + (onward + k.min(product, _B11) * quarter)
        sums = self.left_sums + (block * PRODUCTS + product) * self.sum_plane
        for strip, _, tile in tile_loop(k, k.target.f32, panels.tile, self.row_pairs, padded=True):
            number = strip.first // mr
            for step in k.range(number * share, k.min((number + 1) * share, steps)):
                for j in range(0, nr, k.lanes):
                    term, base = ((corner + (n * quarter + step * nr + j)).load() for n in (y, x))
                    factor = (self.factors + (sign * nr + j)).load()
                    (forming + (step * nr + j)).store(fn.fma(factor, term, base))
            with k.when(is_last):
                for n in range(0, 2 * mr, PRODUCTS):
                    self._prefetch_results(2 * strip.first + product + n, first)
            place = self.products + (product * self.product_plane + strip.first * nr)
            with k.when(block > 0):
                tile.load(place, nr)
            rows = [sums + row * plan.kc for row in strip.numbers]
            weights = Prefetch.shared(
                following, plan.kc, nr * panels.dtype.bits // 8, number, plan.strips, k.size
            )
            later_rows = (rows[0] + _STRIPS_AHEAD * mr * plan.kc).view(DType.u8)
            tile.accumulate(steps, rows, right, Prefetch(later_rows, 4 * mr, weights))
            tile.store(place, nr)

    def _prefetch_results(self, row: Index, first: Index) -> None:
        for column in range(0, self.result_stride, LINE // 4):
            index = [self.batch, self.rows.first + row, first * self.panels.operand_nr + column]
            self.k.prefetch(self.epilogue.result, index, writes=True)

    def _result(self, row: Index, member: Index, vector: int) -> Pointer:
        """Of one panel of the pair, in [operand][row][column]."""
        width = self.panels.operand_nr
        operand, column = divmod(vector * self.k.lanes, width)
        start = self.results + (operand * self.result_plane + column)
        return start + (row * self.result_stride + member * width)

    def _combine(self) -> None:
        k, nr = self.k, self.nr
        for pair in k.range(self.row_pairs):
            r, inverse_r = ((self.row_factors + (2 * pair + n)).splat() for n in range(2))
            for j in range(self.panels.tile.vectors):
                line = self.products + pair * nr
                m = [vector_of(line + n * self.product_plane, j) for n in range(PRODUCTS)]
                c, inverse_c = vector_of(self.factors, j), vector_of(self.factors + 2 * nr, j)
                c00 = fn.fma(r, m[3], m[1]) + fn.fma(-c, m[6], m[5])
                c11 = (fn.fma(-r, m[0], m[1]) + fn.fma(c, m[2], m[4])) * inverse_r * inverse_c
                for n, value in enumerate((c00, m[2] + m[6], m[0] + m[3], c11)):
                    self._result(2 * pair + n // 2, n % 2, j).store(value)

    def _counts(self, result: IrValue, row: Index, sizes: IrValue, share: float) -> IrValue:
        """Whether it is at least this share of a sum of unrelated products."""
        floor = (self.row_sizes + row).splat() * (share * math.sqrt(self.panels.steps))
        return fn.absolute(result) >= floor * sizes

    def _row_counts(self, results: Sequence[IrValue], row: Index, panel: Index) -> IrValue:
        """Given its results in one panel, whether some of each operand's first ones count."""
        k, vectors = self.k, self.panels.operand_nr // self.k.lanes
        sound = k.lift(True, "i1")
        for first in range(0, len(results), vectors):
            sampled = range(first, first + min(vectors, _SAMPLES // k.lanes))
            counts = (
                self._counts(results[j], row, self._sizes(panel, j), lines.NEGLIGIBLE_ROW)
                for j in sampled
            )
            sound &= k.any(functools.reduce(IrValue.__or__, counts))
        return sound

    def _sampled_row(self, number: Index, samples: int) -> Index:
        return (2 * number + 1) * self.rows.count // (2 * samples)

    def _looks_sound(self) -> IrValue:
        """By one direct tile. Data with negligible results would pay for both forms."""
        k, panels = self.k, self.panels
        tile, middle = Tile(k, k.target.f32, panels.tile), panels.count // 2
        numbers = [self._sampled_row(n, panels.tile.mr) for n in range(panels.tile.mr)]
        rows = list(map(self.rows.row, numbers))
        tile.accumulate(panels.steps, rows, self.weights + middle * panels.size)
        sound = k.lift(0)
        for row, sums in zip(numbers, tile.sums, strict=True):
            sound += self._row_counts([x.value for x in sums], row, middle).cast("zext", "i64")
        return (2 * sound > len(rows)) | _has_nan(self._sizes(middle, 0))

    def _list_unsound_rows(self, first: Index) -> IrValue:
        k, count, vectors = self.k, Variable(self.k.lift(0)), range(self.panels.tile.vectors)
        for row in k.range(self.rows.count):
            is_sound = ~_has_nan((self.row_factors + row).splat())
            for member in range(2):
                results = [self._result(row, member, j).load() for j in vectors]
                is_sound &= self._row_counts(results, row, first + member)
            (self.listed + count.value).store_scalar(row)
            count.value += (~is_sound).cast("zext", "i64")
        return count.value

    def _columns_are_sound(self, first: Index) -> IrValue:
        k = self.k
        places = list(itertools.product(range(2), range(self.panels.tile.vectors)))
        counts = [Variable(k.mask(0)) for _ in places]
        for sample in k.range(_SAMPLES):
            row = self._sampled_row(sample, _SAMPLES)
            for (member, j), each in zip(places, counts, strict=True):
                result, sizes = self._result(row, member, j).load(), self._sizes(first + member, j)
                each.value |= self._counts(result, row, sizes, lines.NEGLIGIBLE_COLUMN)
        return ~k.any(~functools.reduce(IrValue.__and__, (each.value for each in counts)))

    def _multiply_directly(self, first: Index, count: Index) -> None:
        """The first `count` of the listed rows."""
        k, panels, run = self.k, self.panels, run_length(self.panels.steps)
        for member in k.range(extent(k, first, 2, panels.count)):
            for start in k.range(0, panels.steps, run):
                panel = self.weights + ((first + member) * panels.size + start * self.nr)
                for strip, _, tile in tile_loop(k, k.target.f32, panels.tile, count):
                    numbers = [(self.listed + n).load_scalar() for n in strip.numbers]
                    rows = [self.rows.row(number) + start for number in numbers]
                    number, strips = strip.first // panels.tile.mr, 2 * self.plan.strips
                    following, steps = panel + panels.size, min(run, panels.steps)
                    ahead = Prefetch.shared(following, steps, 4 * self.nr, number, strips, k.size)
                    tile.accumulate(extent(k, start, run, panels.steps), rows, panel, ahead)
                    with k.when(start > 0):
                        for i, j, total in tile:
                            total.value += self._result(numbers[i], member, j).load()
                    for i, j, total in tile:
                        self._result(numbers[i], member, j).store(total.value)
