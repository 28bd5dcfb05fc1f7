"""Vector maths in f32, to a few units in the last place. NaN goes through every function."""

import math
from collections.abc import Callable, Sequence

import ml_dtypes

from jaxgraph.graph import DType
from jaxgraph.kernels.cpu.vector.ir import IrValue, Operand, Variable

LOG2_E = math.log2(math.e)
_LN2_HIGH = 0.693359375  # few bits, so that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_BIASED = 1.5 * 2**23 + 127  # adding it rounds, and leaves a biased exponent in the low bits

# Least-maximum-error fits, lowest power first.
_EXP2 = (1.0, 0.6931513, 0.24016444, 0.055799916, 0.009017028, 0.0018671314)
_EXP2_AROUND_ZERO = (1.0, 0.693147, 0.24022242, 0.055507336, 0.009671513, 0.0013264727)
_EXPM1 = (0.5, 0.16666543, 0.041666277, 0.008366592, 0.0013947064)
_EXP = (1.0, 1.0, *_EXPM1)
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
_ERFCX = (  # erfc(x) · e^(x²), as a quotient
    (1.0, 0.9637751, 0.42992258, 0.080508985),
    (1.0, 2.092151, 1.7907214, 0.7608667, 0.14274825),
)
# Eigen's quotient, which XLA uses too. It reaches 1 at the end of its range.
_TANH_END = 7.99881172180175781
_TANH = (
    (
        4.89352455891786e-03,
        6.37261928875436e-04,
        1.48572235717979e-05,
        5.12229709037114e-08,
        -8.60467152213735e-11,
        2.00018790482477e-13,
        -2.76076847742355e-16,
    ),
    (4.89352518554385e-03, 2.26843463243900e-03, 1.18534705686654e-04, 1.19825839466702e-06),
)
_SIN = (-1.6666654611e-1, 8.3321608736e-3, -1.9515295891e-4)  # Cephes's, up to π/4
_COS = (1.0, -0.5, 4.166664568298827e-2, -1.388731625493765e-3, 2.443315711809948e-5)

_HALF_PI = (1.5707963705062866, -4.371138828673793e-08, -1.7151245100058819e-15)  # f32 parts
_LARGE_ANGLE = 1e5  # up to here, those three parts are enough
# The fraction of 2/π, in digits of 24 bits.
_TWO_OVER_PI = (0xA2F983, 0x6E4E44, 0x1529FC, 0x2757D1, 0xF534DD, 0xC0DB62, 0x95993C, 0x439041)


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
    return x.k.unit.scale(polynomial(rest, _EXP), power)


def decay(x: IrValue) -> IrValue:
    """e^x where x is not positive, with a relative error that grows with -x. From -88 it is 0."""
    return _exp2_of_product(at_least(x, -88.0), LOG2_E)


def _exp2_of_product(x: IrValue, factor: float) -> IrValue:
    """For products from -127 to 0."""
    rounded = fma(x, factor, _BIASED)
    return polynomial(fma(x, factor, _BIASED - rounded), _EXP2_AROUND_ZERO) * _two_to_the(rounded)


def _two_to_the(biased: IrValue) -> IrValue:
    return (biased.bitcast(biased.k.integers) << 23).bitcast(biased.type)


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
    """Within these bounds one f32 holds the power of two, which at the upper one is infinite."""
    power, rest = _split_by_ln2(-x, -87.0, 88.5)
    return 1.0 / fma(polynomial(rest, _EXP), _two_to_the(power + _BIASED), 1.0)


def tanh(x: IrValue) -> IrValue:
    bounded = at_most(at_least(x, -_TANH_END), _TANH_END)
    above, below = (polynomial(bounded * bounded, part) for part in _TANH)
    return x.k.select(absolute(x) < 4e-4, x, bounded * above / below)


def erfc(x: IrValue) -> IrValue:
    tail = _gaussian_tail(x, 1.0, 1.0)
    return x.k.select(x.bitcast(x.k.integers) < 0, 2.0 - tail, tail)


def normal_distribution(x: IrValue) -> IrValue:
    tail = _gaussian_tail(x, math.sqrt(0.5), 0.5)
    return x.k.select(x.bitcast(x.k.integers) < 0, tail, 1.0 - tail)


def _gaussian_tail(x: IrValue, scale: float, factor: float) -> IrValue:
    """factor · erfc(scale · |x|). At the bound on x, the power of two becomes 0."""
    size = at_most(absolute(x), math.sqrt(127 / LOG2_E) / scale)
    above, below = (
        polynomial(size, [own * c * scale**n for n, c in enumerate(part)])
        for own, part in zip((factor, 1.0), _ERFCX, strict=True)
    )
    return above / below * _exp2_of_product(size * size, -LOG2_E * scale**2)


def erf(x: IrValue) -> IrValue:
    return x.k.select(absolute(x) < 0.5, x * polynomial(x * x, _ERF_SMALL), 1.0 - erfc(x))


def sin(x: IrValue) -> IrValue:
    return x.k.select(x.equals(0.0), x, _sine(*_split_by_half_pi(x)))  # keeps the sign of a zero


def cos(x: IrValue) -> IrValue:
    quarters, rest = _split_by_half_pi(x)
    return _sine(quarters + 1, rest)


def _sine(quarters: IrValue, rest: IrValue) -> IrValue:
    """Of quarters · π/2 + rest."""
    k, squared = rest.k, rest * rest
    sine, cosine = fma(rest * squared, polynomial(squared, _SIN), rest), polynomial(squared, _COS)
    unsigned = k.select((quarters & 1).equals(0), sine, cosine)
    return (unsigned.bitcast(k.integers) ^ (quarters & 2) << 30).bitcast(k.floats)


def _split_by_half_pi(x: IrValue) -> tuple[IrValue, IrValue]:
    """x as quarters · π/2 + rest. Only the two lowest bits of the integer `quarters` count."""
    k, shift = x.k, 1.5 * 2**23  # adding it leaves a whole number in the low bits
    shifted, near = fma(x, 2 / math.pi, shift), x
    for part in _HALF_PI:
        near = fma(shifted - shift, -part, near)
    quarters, rest = Variable(shifted), Variable(near)
    is_large = absolute(x) > _LARGE_ANGLE
    with k.when(k.any(is_large)):
        whole, far = _split_large_angle(x)
        quarters.value = k.select(is_large, whole + shift, shifted)
        rest.value = k.select(is_large, far, near)
    return quarters.value.bitcast(k.integers), rest.value


def _split_large_angle(x: IrValue) -> tuple[IrValue, IrValue]:
    """Payne and Hanek's way. In f64, x times a digit of 2/π is exact, and whole turns drop out."""
    k, scaled = x.k, x.cast("fpext", "double")
    quarters = fraction = k.lift(0.0, scaled.type)
    for digit in _TWO_OVER_PI:
        scaled = scaled * 2.0**-24
        term = scaled * float(digit)
        fraction = fraction + fma(k.intrinsic("roundeven", term * 0.25), -4.0, term)
        whole = k.intrinsic("roundeven", fraction)
        quarters, fraction = quarters + whole, fraction - whole
    rest = fma(fraction, _HALF_PI[0], fraction * _HALF_PI[1])
    return quarters.cast("fptrunc", "float"), rest.cast("fptrunc", "float")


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


def _split_by_ln2(x: IrValue, low: float = -110, high: float = 110) -> tuple[IrValue, IrValue]:
    """x as power · ln 2 + rest."""
    x = at_most(at_least(x, low), high)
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
