"""Vector maths in f32, to a few units in the last place. NaN goes through every function."""

import math
from collections.abc import Callable, Sequence

import ml_dtypes

from jaxgraph.graph import DType
from jaxgraph.kernels.cpu.vector.ir import IrValue, Operand

LOG2_E = math.log2(math.e)
_LN2_HIGH = 0.693359375  # few bits, so that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH

# Least-maximum-error fits, lowest power first.
_EXP2 = (1.0, 0.6931513, 0.24016444, 0.055799916, 0.009017028, 0.0018671314)
_EXPM1 = (0.5, 0.16666543, 0.041666277, 0.008366592, 0.0013947064)
_LOG1P = (
    -0.49999982,
    0.33333933,
    -0.2500258,
    0.19963446,
    -0.16551869,
    0.14884152,
    -0.1442635,
    0.08977269,
)
_ERF_SMALL = (1.128379, -0.37610734, 0.11245629, -0.02438931)
_ERFC = (
    -1.8253036,
    1.432907,
    0.6308396,
    -0.327656,
    1.1950787,
    -2.5144968,
    2.0739467,
    -0.772462,
    0.107146055,
)


def fma(x: IrValue, y: Operand, z: Operand) -> IrValue:
    return x.k.intrinsic("fma", x, y, z)


def polynomial(x: IrValue, coefficients: Sequence[float]) -> IrValue:
    result = x.k.lift(coefficients[-1], x.type)
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, coefficient)
    return result


def absolute(x: IrValue) -> IrValue:
    return x.k.intrinsic("fabs", x)


def at_least(x: IrValue, bound: Operand) -> IrValue:
    """One instruction, which passes on a NaN in `x` and ignores one in `bound`."""
    return x.k.select(x < bound, bound, x)


def at_most(x: IrValue, bound: Operand) -> IrValue:
    return x.k.select(x > bound, bound, x)


def maximum(x: IrValue, y: IrValue) -> IrValue:
    return x.k.select(y.differs(y), y, at_least(x, y))


def minimum(x: IrValue, y: IrValue) -> IrValue:
    return x.k.select(y.differs(y), y, at_most(x, y))


def across(x: IrValue, combine: Callable[[IrValue, IrValue], IrValue]) -> IrValue:
    """Combine all lanes, and give the result in every lane."""
    distance = x.lanes // 2
    while distance:
        x = combine(x, x.k.shuffle(x, x, [lane ^ distance for lane in range(x.lanes)]))
        distance //= 2
    return x


def exp2(x: IrValue) -> IrValue:
    power, fraction = x.k.unit.split_power(x)
    return x.k.unit.scale(polynomial(fraction, _EXP2), power)


def exp(x: IrValue) -> IrValue:
    power, rest = _split_by_ln2(x)
    return x.k.unit.scale(polynomial(rest, (1.0, 1.0, *_EXPM1)), power)


def expm1(x: IrValue) -> IrValue:
    power, rest = _split_by_ln2(x)
    small = fma(rest * rest, polynomial(rest, _EXPM1), rest)
    return x.k.select(power.equals(0.0), small, x.k.unit.scale(small + 1.0, power) - 1.0)


def log(x: IrValue) -> IrValue:
    k = x.k
    bits = x.bitcast(k.integers) - 0x3F3504F3  # leaves the mantissa between 1/√2 and √2
    exponent = bits.binary("ashr", 23).cast("sitofp", "float")
    m = ((bits & 0x7FFFFF) + 0x3F3504F3).bitcast(k.floats) - 1.0
    result = fma(exponent, _LN2_LOW, fma(m * m, polynomial(m, _LOG1P), m))
    result = k.select(x < math.inf, fma(exponent, _LN2_HIGH, result), x)
    return k.select(x <= 0.0, k.select(x < 0.0, math.nan, k.lift(-math.inf, x.type)), result)


def log1p(x: IrValue) -> IrValue:
    rounded = x.binary("fadd", 1.0)
    lost = (x - (rounded - 1.0)) / rounded
    return log(rounded) + x.k.select(absolute(lost) < 1.0, lost, 0.0)


def logistic(x: IrValue) -> IrValue:
    return 1.0 / (exp(-x) + 1.0)


def tanh(x: IrValue) -> IrValue:
    grown = expm1(at_most(absolute(x), 10.0) * 2.0)
    return x.k.intrinsic("copysign", grown / (grown + 2.0), x)


def erfc(x: IrValue) -> IrValue:
    size = at_most(absolute(x), 10.0)
    u = 2.0 / (size + 2.0)
    tail = u * exp2(fma(size * size, -LOG2_E, polynomial(u, _ERFC)))
    return x.k.select(x < 0.0, 2.0 - tail, tail)


def erf(x: IrValue) -> IrValue:
    return x.k.select(absolute(x) < 0.5, x * polynomial(x * x, _ERF_SMALL), 1.0 - erfc(x))


def rounded_to(x: IrValue, dtype: DType) -> IrValue:
    """The nearest number of a narrower float type, ties to even, subnormals and overflow too."""
    if dtype == DType.f16:
        return x.cast("fptrunc", "half").cast("fpext", "float")
    info = ml_dtypes.finfo(dtype.numpy)
    if dtype == DType.bf16:
        return shortened(x, info.nmant)
    size = absolute(x)
    step = float(info.smallest_subnormal) * 2.0**23  # adding this rounds to a subnormal's step
    size = x.k.select(size < float(info.tiny), (size + step) - step, shortened(size, info.nmant))
    beyond = math.nan if dtype == DType.f8_e4m3 else math.inf
    return x.k.intrinsic("copysign", x.k.select(size > float(info.max), beyond, size), x)


def shortened(x: IrValue, mantissa_bits: int) -> IrValue:
    """Round to fewer bits of mantissa, ties to even."""
    dropped, bits = 23 - mantissa_bits, x.bitcast(x.k.integers)
    if dropped <= 0:
        return x
    nearest = (bits + ((1 << dropped - 1) - 1) + (bits >> dropped & 1)) & -(1 << dropped)
    return x.k.select(x.differs(x), x, nearest.bitcast(x.type))


def _split_by_ln2(x: IrValue) -> tuple[IrValue, IrValue]:
    """x as power · ln 2 + rest."""
    x = at_most(at_least(x, -110.0), 110.0)
    shift = 1.5 * 2**23  # adding it rounds to a whole number
    power = fma(x, LOG2_E, shift) - shift
    return power, fma(power, -_LN2_LOW, fma(power, -_LN2_HIGH, x))


def split_power(x: IrValue) -> tuple[IrValue, IrValue]:
    """A whole number and a fraction. Past 160, 2^x is 0 or infinite in any case."""
    x = at_most(at_least(x, -160.0), 160.0)
    whole = x.k.intrinsic("floor", x)
    return whole, x - whole


def times_power_of_two(x: IrValue, power: IrValue) -> IrValue:
    """For integers up to ±252, as two factors that f32 can hold."""
    half = power.binary("ashr", 1)
    first, second = (((part + 127) << 23).bitcast(x.type) for part in (half, power - half))
    return x * first * second
