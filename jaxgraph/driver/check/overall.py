"""The error of a tensor as a whole, which shows faults too small to see in any one element."""

import math
from dataclasses import dataclass

import numpy as np

from jaxgraph.driver.check import tolerance
from jaxgraph.reference import Array

LEAST_ELEMENTS = 16
OUTLIER_SHARE, LEAST_OUTLIERS = 0.02, 2  # these are left to the rule for single elements
LEAST_NOISE = tolerance.F16 / 4  # that rule also sees all that is smaller than this
SCATTER_PER_NOISE = 0.75  # an op's noise is a bound, which real errors stay well below
HONEST_ERRORS_ALLOWED = 1.3
STANDARD_ERRORS_ALLOWED = 3.0


@dataclass(frozen=True)
class Overall:
    """Measured, or else allowed."""

    scatter: float = 0.0  # the root mean square of the relative errors
    gain: float = 0.0  # the part of them that scales all values alike
    weight: float = 0.0  # how many elements' worth of evidence there is for the gain

    @classmethod
    def of(cls, errors: Array, values: Array) -> "Overall":
        """From errors and expected values, both relative to each element's size."""
        if errors.size < LEAST_ELEMENTS:
            return cls()
        outliers = max(int(OUTLIER_SHARE * errors.size), LEAST_OUTLIERS)
        bound = np.sort(np.abs(errors))[-1 - outliers]
        errors, weight = errors.clip(-bound, bound), float(values @ values)
        gain = float(errors @ values) / weight if weight else 0.0
        return cls(float(np.sqrt(np.mean(np.square(errors)))), gain, weight)

    def fault(self, relative: float, honest: "Overall") -> str:
        """What rounding does not explain, given the elements' tolerance and an honest error."""
        noise = max(relative / tolerance.NOISES_ALLOWED, LEAST_NOISE)
        most_scatter = max(SCATTER_PER_NOISE * noise, HONEST_ERRORS_ALLOWED * honest.scatter)
        # Rounding errors have no common direction, except that of a scalar that was rounded.
        by_chance = min(self.scatter, most_scatter) / math.sqrt(self.weight or 1)
        most_gain = min(2 * noise, tolerance.BF16) + max(
            STANDARD_ERRORS_ALLOWED * by_chance, HONEST_ERRORS_ALLOWED * honest.gain
        )
        if abs(self.gain) > most_gain:
            size = f"{_percent(abs(self.gain))} too {'large' if self.gain > 0 else 'small'}"
            return f"the values are at least {size}, where rounding explains {_percent(most_gain)}"
        if self.scatter > most_scatter:
            error = f"the typical error is {_percent(self.scatter)}"
            return f"{error}, where rounding explains {_percent(most_scatter)}"
        return ""

    def covering(self, other: "Overall") -> "Overall":
        return Overall(max(self.scatter, other.scatter), max(abs(self.gain), abs(other.gain)))


def _percent(share: float) -> str:
    return f"{100 * share:.2g}%"
