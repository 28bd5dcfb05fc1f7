"""Which filters Winograd's methods may take.

Their error is small against the largest term, not against each result. That does no harm where
the direct sum cancels too, but the direct sum of some filters is exact or keeps its sign.
"""

import math

from jaxgraph.kernels.cpu.vector import math as fn
from jaxgraph.kernels.cpu.vector.ir import IrValue, Variable
from jaxgraph.kernels.cpu.vector.pointer import Pointer

MOSTLY = 0.5
_FIXED_POINT_STEPS = 256  # a filter of bytes times a power of two is as exact as whole numbers


def needs_direct_form(filters: Pointer, length: int, stride: int) -> IrValue:
    """For a filter in each lane: whether it is of one sign, mostly zero, or of whole numbers.

    One that is all zero is exact in any form.
    """
    k = filters.base.k
    lowest, highest, zeros = (Variable(k.zeros) for _ in range(3))
    finest = Variable(k.lift(math.inf, k.floats))
    for step in k.range(length):
        x = (filters + step * stride).load()
        lowest.value, highest.value = fn.at_most(lowest.value, x), fn.at_least(highest.value, x)
        is_zero = x.equals(0.0)
        zeros.value = k.select(is_zero, zeros.value + 1.0, zeros.value)
        finest.value = k.select(is_zero, finest.value, fn.at_most(finest.value, _last_bit(x)))
    peak = fn.at_least(highest.value, -lowest.value)
    has_one_sign = lowest.value.equals(0.0) | highest.value.equals(0.0)
    is_whole = (finest.value >= 1.0) | (finest.value * _FIXED_POINT_STEPS >= peak)
    return (peak > 0.0) & (has_one_sign | is_whole | (zeros.value > MOSTLY * length))


def _last_bit(x: IrValue) -> IrValue:
    """The largest power of two that divides `x`."""
    size = fn.absolute(x)
    bits = size.bitcast(x.k.integers)
    return x.k.select((bits & 0x7FFFFF).equals(0), size, size - (bits & (bits - 1)).bitcast(x.type))
