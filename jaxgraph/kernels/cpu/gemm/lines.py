"""Which lines of a product, rows on the left and columns on the right, a fast form may take.

Its error is small against a line's size, and not against each term. That shows if one value
dominates the line, if the line is a filter that needs the direct form, or if all of its results
are negligible.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from jaxgraph.kernels.cpu.gemm.filters import columns_need_direct_form, row_needs_direct_form
from jaxgraph.kernels.cpu.loops import live
from jaxgraph.kernels.cpu.vector import math as fn
from jaxgraph.kernels.cpu.vector.ir import Index, IrFunction, IrValue, Variable
from jaxgraph.kernels.cpu.vector.pointer import Pointer

# The largest result of a line in a tile, against a typical one. Neighbouring rows are
# often alike, so a column's few results are small together far more often than a row's are.
NEGLIGIBLE_ROW, NEGLIGIBLE_COLUMN = 1 / 4, 1 / 512
_DOMINANT = 0.75  # one value's share of its line's squares
_SPARSE_DATA = 7 / 8  # zeros in a row that changes. Rectified data has fewer, and is no filter


class Line(NamedTuple):
    """What is known of the line in each lane."""

    mean_square: IrValue
    is_zero: IrValue
    is_even: IrValue  # so that its values allow a fast form

    @staticmethod
    def of(squares: IrValue, peak: IrValue, steps: int, needs_direct: IrValue) -> "Line":
        is_zero = peak.equals(0.0) & squares.equals(0.0)
        is_even = (peak * peak <= squares * _DOMINANT) & (is_zero | ~needs_direct)
        return Line(squares * (1 / steps), is_zero, is_even)


def of_columns(columns: Pointer, steps: int, stride: int) -> Line:
    """One in each lane, whose values lie `stride` apart."""
    k = columns.base.k
    squares, peak = (Variable(k.zeros) for _ in range(2))
    for step in k.range(steps):
        x = (columns + step * stride).load()
        squares.value = fn.fma(x, x, squares.value)
        peak.value = fn.at_least(peak.value, fn.absolute(x))
    needs_direct = columns_need_direct_form(columns, steps, stride)
    return Line.of(squares.value, peak.value, steps, needs_direct)


def of_row(row: Pointer, steps: int, is_constant: bool, ahead: Pointer | None = None) -> Line:
    """Every lane has the answer. Meanwhile, the row `ahead` is drawn in."""
    k = row.base.k
    squares, peaks, counts = ([Variable(k.zeros) for _ in range(3)] for _ in range(3))
    for chain, start, lanes, _ in in_threes(k, steps):
        if ahead:
            (ahead + start).prefetch()
        x, count = (row + start).load(lanes), counts[chain].value
        squares[chain].value = fn.fma(x, x, squares[chain].value)
        peaks[chain].value = fn.at_least(peaks[chain].value, fn.absolute(x))
        counts[chain].value = count + x.differs(0.0).cast("uitofp", "float")
    total, peak, not_zero = (
        fn.across(functools.reduce(combine, (x.value for x in parts)), combine)
        for parts, combine in (
            (squares, IrValue.__add__),
            (peaks, fn.at_least),
            (counts, IrValue.__add__),
        )
    )
    if is_constant:
        return Line.of(total, peak, steps, row_needs_direct_form(row, steps))
    # It may be a filter too, but one sign and a few zeros are usual in data.
    is_sparse = not_zero < (1 - _SPARSE_DATA) * steps
    return Line.of(total, peak, steps, k.spread(_is_whole(row, steps)) | is_sparse)


def _is_whole(row: Pointer, steps: int) -> IrValue:
    """The first vector nearly always settles it."""
    k = row.base.k
    start = Variable(k.lift(0))
    for loop in k.forever():
        loop.unless(start.value < steps)
        x = (row + start.value).load(live(k, start.value, steps))
        loop.unless(~k.any(x.differs(k.intrinsic("trunc", x))))
        start.value += k.lanes
    return start.value >= steps


def in_threes(k: IrFunction, steps: int) -> Iterator[tuple[int, Index, int | None, int]]:
    """Vectors: each one's number, start and live lanes, and the steps left of its three."""
    for first, left in k.vectors(steps, 3 * k.lanes):
        for chain, (at, lanes) in enumerate(k.unrolled_vectors(left or 3 * k.lanes)):
            yield chain, first + at, lanes, (left or 3 * k.lanes) - at
