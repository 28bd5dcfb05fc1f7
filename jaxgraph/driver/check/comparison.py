"""Judges one output against the reference."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

from jaxgraph.driver.check import tolerance
from jaxgraph.driver.check.overall import Overall
from jaxgraph.graph import DType, Tensor
from jaxgraph.reference import Array, store

COMPARED_AT_ONCE = 1 << 15
# Rounding keeps most elements well inside their tolerance; a fault spread thinly does not.
BULK_LEVEL, BULK_SHARE, BULK_LEAST = 0.25, 0.2, 16
BLANK_SHARE = 0.95
# The cap on widening: it may excuse an error of over CAP of an element's size in only so many.
CAP, CAP_SHARE, CAP_LEAST = 0.25, 0.01, 10
LEAST_SLACK = tolerance.SUBNORMAL  # so that no error in no tolerance is not 0/0
SENSITIVE = "is so sensitive to rounding that"
FEW = 10  # elements; shares of fewer mean nothing


@dataclass(frozen=True)
class Element:
    index: tuple[int, ...]
    got: float
    expected: float
    allowed: float

    def __str__(self) -> str:
        return (
            f"{list(self.index)}: got {self.got:.9g}, expected {self.expected:.9g}"
            f" within {self.allowed:.3g}"
        )


@dataclass(frozen=True, eq=False)
class Allowance:
    """How far each element of one output may be off."""

    relative: float
    spread: Array | None = None  # what widening has added
    unstable: Array | None = None  # where perturbed runs overflow and the reference does not


@dataclass(frozen=True)
class Comparison:
    tensor: Tensor
    errors: int  # elements outside their tolerance
    drifting: int  # elements past BULK_LEVEL of it
    worst: Element | None  # the one that uses most of its tolerance; None if all are equal
    used: float  # how much of its tolerance that is; above 1 is an error
    relative_error: float  # L2, over the finite elements
    far_off: int = 0  # elements past the cap on widening
    fault: str = ""  # what is wrong with the tensor as a whole, although no element is
    widened: bool = False  # it agrees, but only within a widened tolerance
    doubt: str = ""  # why its agreement proves little

    @property
    def passed(self) -> bool:
        most_drifting = max(BULK_SHARE * self.tensor.size, BULK_LEAST)
        return not self.errors and not self.fault and self.drifting <= most_drifting

    @property
    def mismatches(self) -> int:
        if self.passed:
            return 0
        return self.tensor.size if self.fault else self.errors or self.drifting

    @property
    def is_sensitive(self) -> bool:
        return self.doubt.startswith(SENSITIVE)

    @property
    def past_cap(self) -> bool:
        return self.far_off > max(CAP_SHARE * self.tensor.size, CAP_LEAST)

    def __str__(self) -> str:
        name, size = f"tensor {self.tensor.id} {self.tensor.type}", self.tensor.size
        if self.passed:
            how = " within a widened tolerance" if self.widened else ""
            return f"{name} agrees{how}, with relative error {self.relative_error:.2g}"
        if self.errors:
            return f"{name}: {self.errors} of {size} elements are wrong, the worst at {self.worst}"
        drift = f"{self.drifting} of {size} elements are further off than rounding explains"
        return f"{name}: {self.fault or drift}, the worst at {self.worst}"


@dataclass
class ExpectedOutput:
    """What one output should hold."""

    tensor: Tensor
    value: Array  # before its last rounding
    exact: bool = False

    def __post_init__(self) -> None:
        self.value = np.asarray(self.value, order="C")
        dtype, picks = self.tensor.dtype, tolerance.sample(self.value)
        # Quantized values count from their zero point, which the median stands in for.
        quantized = dtype.is_integer and dtype.bits <= 8 and picks.size > FEW
        self.centre = float(np.median(_saturated(picks, dtype))) if quantized else 0.0
        self.typical = tolerance.typical(picks - self.centre)

    @property
    def rounded(self) -> Array:
        return store(self.value, self.tensor.dtype)

    def widened_by_rows(self, allowance: Allowance) -> Allowance:
        """Allow for rows that are larger than most: sums err in step with their terms."""
        sizes = np.abs(np.atleast_1d(_saturated(self.value, self.tensor.dtype)) - self.centre)
        sizes[~(sizes < tolerance.SENTINEL)] = 0
        excess = np.maximum(sizes.mean(-1, keepdims=True) - self.typical, 0) * allowance.relative
        return replace(allowance, spread=np.broadcast_to(excess, sizes.shape).ravel())

    def widened(self, allowance: Allowance, perturbed: Array, factor: float) -> Allowance:
        """Allow each element `factor` times the distance by which noise moved it."""
        dtype = self.tensor.dtype
        with np.errstate(all="ignore"):
            moved, base = (_saturated(np.atleast_1d(x), dtype) for x in (perturbed, self.value))
            distance = np.abs(moved - base).astype(np.float32)
            lost = ~np.isfinite(distance)
            unstable = lost & (moved != base) & ~(np.isnan(moved) & np.isnan(base))
            distance[lost] = 0
            # A few draws can all miss one element, but hardly its whole row.
            by_row = np.fmin(factor * distance.mean(-1, keepdims=True), CAP * self._sizes(base))
            spread, unstable = np.maximum(factor * distance, by_row).ravel(), unstable.ravel()
        return Allowance(
            allowance.relative,
            spread if allowance.spread is None else np.maximum(allowance.spread, spread),
            unstable if allowance.unstable is None else allowance.unstable | unstable,
        )

    def overall(self, got: Array) -> Overall:
        """The error of `got` as a whole, leaving out what its last rounding explains."""
        dtype = self.tensor.dtype
        with np.errstate(all="ignore"):
            mine, want = (_saturated(tolerance.sample(x), dtype) for x in (got, self.value))
            errors = np.sign(mine - want) * np.maximum(abs(mine - want) - self._rounding(want), 0)
            sizes = self._sizes(want).astype(np.float64)
            kept = np.isfinite(errors) & (sizes > 0) & (sizes < tolerance.SENTINEL)
            return Overall.of((errors / sizes)[kept], ((want - self.centre) / sizes)[kept])

    def compare(self, got: Array, allowance: Allowance) -> Comparison:
        errors = drifting = far_off = 0
        worst, most, squares = None, 0.0, np.zeros(2)
        with np.errstate(all="ignore"):
            for start, mine, want, allowed, used in self._judged(got, allowance):
                if (peak := float(used.max())) > BULK_LEVEL:
                    errors += int(np.count_nonzero(used > 1))
                    drifting += int(np.count_nonzero(used > BULK_LEVEL))
                if allowance.spread is not None:
                    cap = CAP * self._sizes(want) + self._rounding(want)
                    far_off += int(np.count_nonzero(np.abs(mine - want) > cap))
                if peak > most:
                    most, at = peak, int(used.argmax())
                    index = tuple(map(int, np.unravel_index(start + at, self.tensor.shape)))
                    worst = Element(index, float(mine[at]), float(want[at]), float(allowed[at]))
                squares += _sums_of_squares(mine - want, want)
        relative_error = float(np.sqrt(squares[0] / squares[1])) if squares[1] else 0.0
        return Comparison(self.tensor, errors, drifting, worst, most, relative_error, far_off)

    def _judged(
        self, got: Array, allowance: Allowance
    ) -> Iterator[tuple[int, Array, Array, Array, Array]]:
        """In blocks: the offset, both values, the error allowed, and the share of that used."""
        dtype, flat, values = self.tensor.dtype, got.reshape(-1), self.value.reshape(-1)
        for start in range(0, flat.size, COMPARED_AT_ONCE):
            block = slice(start, start + COMPARED_AT_ONCE)
            mine, want = _saturated(flat[block], dtype), _saturated(values[block], dtype)
            if self.exact:
                want = _saturated(store(values[block], dtype), dtype)
            slack, step = self._slack(want, allowance, block), self._rounding(want)
            used = np.maximum(np.abs(mine - want) - step, 0) / (slack + LEAST_SLACK)
            if not used.max() <= 1:  # an error or a NaN
                same = (mine == want) | (np.isnan(mine) & np.isnan(want))
                used = np.where(same, 0, np.where(np.isnan(used), np.inf, used))
                if not self.exact:
                    unstable = allowance.unstable is not None and allowance.unstable[block]
                    used[self._overflows_alike(mine, want, slack, unstable)] = 0
            yield start, mine, want, slack + step, used

    def _sizes(self, want: Array) -> Array:
        """What each element's error is measured against."""
        return np.asarray(np.abs(want - self.centre) + self.typical)

    def _slack(self, want: Array, allowance: Allowance, block: slice) -> Array:
        """The error allowed before the last rounding."""
        if self.exact:
            return np.zeros_like(want)
        slack = self._sizes(want) * allowance.relative
        return slack if allowance.spread is None else slack + allowance.spread[block]

    def _rounding(self, want: Array) -> Array | float:
        """What the last rounding, or a flush to zero, may add."""
        if self.exact:
            return 0.0
        dtype = self.tensor.dtype
        if dtype in (DType.f32, DType.s32, DType.s64, DType.boolean) or dtype.is_foreign:
            return tolerance.SUBNORMAL
        return np.maximum(tolerance.half_step(want, dtype), tolerance.SUBNORMAL)

    def _overflows_alike(
        self, mine: Array, want: Array, slack: Array, unstable: Array | bool
    ) -> Array:
        """Where a value within tolerance would have overflowed to the one that we got."""
        alike = np.zeros(mine.shape, bool)
        finite = np.isfinite(mine) & np.isfinite(want)
        for edge in (want - slack, want + slack):
            stored = store(edge, self.tensor.dtype).astype(mine.dtype)
            alike |= (stored == mine) | (np.isnan(stored) & np.isnan(mine) & np.isfinite(want))
        return np.asarray((alike | unstable) & ~finite)

    def doubt(self, allowance: Allowance) -> str:
        """Why a match with this output would prove little, if it would."""
        dtype = self.tensor.dtype
        values = store(tolerance.sample(self.value), dtype).astype(np.float64)
        blank, kind = ~np.isfinite(values), "zeros or non-finite"
        if values.size >= FEW and dtype is not DType.boolean:
            blank |= values == np.rint(self.centre)
        is_mask = np.isin(values, (0, 1)).all()
        if values.size >= FEW and dtype.is_integer and dtype.bits <= 8 and not is_mask:
            limits, kind = ml_dtypes.iinfo(dtype.numpy), "one value or saturated"
            blank |= (values == limits.min) | (values == limits.max)
        if not values.size:
            return ""
        if blank.mean() > BLANK_SHARE:
            return f"is {blank.mean():.0%} {kind}"
        sizes = self._sizes(values)
        slack = sizes * (0.0 if self.exact else allowance.relative)
        if allowance.spread is not None:
            slack += tolerance.sample(allowance.spread.reshape(self.tensor.shape))
        if (blank | (slack > sizes / 2)).mean() > BLANK_SHARE:
            return f"{SENSITIVE} almost any value would pass"
        return ""


def _saturated(values: Array, dtype: DType) -> Array:
    """In a float type that holds `dtype` exactly; integers clipped to its range."""
    if dtype in (DType.s32, DType.s64) or dtype.is_foreign:
        return values.astype(np.float64)
    values = values.astype(np.float32, copy=False)
    if dtype.is_integer:
        limits = ml_dtypes.iinfo(dtype.numpy)
        return np.asarray(np.where(np.isnan(values), 0, values).clip(limits.min, limits.max))
    return values


def _sums_of_squares(error: Array, want: Array) -> Array:
    sums = np.array([error @ error, want @ want], np.float64)
    if np.isfinite(sums).all():
        return sums
    ordinary = np.isfinite(error) & (np.abs(want) < tolerance.SENTINEL)
    return np.array([np.square(x[ordinary], dtype=np.float64).sum() for x in (error, want)])
