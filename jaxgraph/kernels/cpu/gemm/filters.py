"""Which filters Winograd's methods may take.

Their error is small against the largest term, not against each result. That does no harm where
the direct sum cancels too, but the direct sum of some filters is exact or keeps its sign.
"""

import math

from jaxgraph.kernels.cpu.vector import math as fn
from jaxgraph.kernels.cpu.vector.ir import IrFunction, IrValue, Variable
from jaxgraph.kernels.cpu.vector.pointer import Pointer

_MOSTLY = 0.5
# Fixed-point numbers are as exact as whole ones. A longer filter may have finer steps, since
# trained weights in a short float type are then unlikely to lie on such a grid by chance.
_LEAST_STEPS, _STEPS_PER_WEIGHT = 256, 16


class _Tally:
    """What is known of the weights that each lane has seen."""

    def __init__(self, k: IrFunction) -> None:
        self.k = k
        self.lowest, self.highest, self.count = (Variable(k.zeros) for _ in range(3))
        self.finest = Variable(k.lift(math.inf, k.floats))

    def add(self, x: IrValue) -> None:
        k, is_zero, finest = self.k, x.equals(0.0), self.finest.value
        self.lowest.value = fn.at_most(self.lowest.value, x)
        self.highest.value = fn.at_least(self.highest.value, x)
        self.count.value = k.select(is_zero, self.count.value, self.count.value + 1.0)
        self.finest.value = k.select(is_zero, finest, fn.at_most(finest, _last_bit(x)))

    def join_lanes(self) -> None:
        for variable, combine in (
            (self.lowest, fn.at_most),
            (self.highest, fn.at_least),
            (self.count, IrValue.__add__),
            (self.finest, fn.at_most),
        ):
            variable.value = fn.across(variable.value, combine)

    def needs_direct_form(self, length: int) -> IrValue:
        """Whether it is of one sign, mostly zero, or of whole numbers. All zeros suit any form."""
        lowest, highest, finest = self.lowest.value, self.highest.value, self.finest.value
        peak, steps = fn.at_least(highest, -lowest), max(_LEAST_STEPS, _STEPS_PER_WEIGHT * length)
        has_one_sign = lowest.equals(0.0) | highest.equals(0.0)
        is_whole = (finest >= 1.0) | (finest * steps >= peak)
        is_sparse = self.count.value < (1 - _MOSTLY) * length
        return (peak > 0.0) & (has_one_sign | is_whole | is_sparse)


def columns_need_direct_form(columns: Pointer, length: int, stride: int) -> IrValue:
    """For a filter in each lane, whose weights lie `stride` apart."""
    tally = _Tally(k := columns.base.k)
    for step in k.range(length):
        tally.add((columns + step * stride).load())
    return tally.needs_direct_form(length)


def row_needs_direct_form(row: Pointer, length: int) -> IrValue:
    """For one filter whose weights follow one another. Every lane has the answer."""
    tally = _Tally(k := row.base.k)
    for step, count in k.vectors(length):
        tally.add((row + step).load(count))
    tally.join_lanes()
    return tally.needs_direct_form(length)


def _last_bit(x: IrValue) -> IrValue:
    """The largest power of two that divides `x`."""
    size = fn.absolute(x)
    bits = size.bitcast(x.k.integers)
    return x.k.select((bits & 0x7FFFFF).equals(0), size, size - (bits & (bits - 1)).bitcast(x.type))
