"""Winograd's filtering along one axis, on the points 0, ±p for each given p, and infinity."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import SupportsFloat

import numpy as np
from numpy.polynomial.polynomial import polyfromroots
from numpy.typing import NDArray

from jaxgraph.kernels.cpu.vector.indices import ceil_div
from jaxgraph.kernels.cpu.vector.ir import IrValue

# The second set rounds about a third as much as the customary ±1 and ±2.
_POINTS = ((1.0,), (0.625, 1.5))


@dataclass(frozen=True)
class Transform:
    """With no points it changes nothing.

    A strided filter splits into phases, each a dense filter, that act as further channels.
    """

    points: tuple[float, ...]
    kernel: int
    stride: int

    @staticmethod
    def options(kernel: int, stride: int) -> list["Transform"]:
        if kernel <= stride:
            return [Transform((), kernel, stride)]
        transforms = (Transform(points, kernel, stride) for points in _POINTS)
        return [transform for transform in transforms if transform.outputs > 1]

    @property
    def phases(self) -> int:
        return min(self.kernel, self.stride)

    @property
    def taps(self) -> int:
        """In each phase."""
        return ceil_div(self.kernel, self.stride)

    @property
    def inputs(self) -> int:
        return 2 * len(self.points) + 2 if self.points else 1

    @property
    def outputs(self) -> int:
        return self.inputs - self.taps + 1

    @property
    def span(self) -> int:
        """The pixels under one tile."""
        return (self.inputs - 1) * self.stride + self.phases

    @property
    def _finite(self) -> list[float]:
        return [0.0, *(sign * point for point in self.points for sign in (1, -1))]

    def filter_weights(self, tap: int) -> NDArray[np.float64]:
        """What one tap of the filter adds to each transformed element and phase."""
        power, phase = divmod(tap, self.stride)
        finite = self._finite if self.points else []
        weights = np.zeros((self.inputs, self.phases))
        weights[:-1, phase] = [
            p**power / np.prod([p - q for q in finite if q != p]) for p in finite
        ]
        weights[-1, phase] = power == self.taps - 1
        return weights

    def forward(self, pixels: Sequence[IrValue]) -> list[IrValue]:
        """The rows for p and -p are the sum and difference of an even and an odd part."""
        if not self.points:
            return list(pixels)
        results = [_weighted(polyfromroots(self._finite[1:]), pixels)]
        for point in self.points:
            odd_weights = polyfromroots([q for q in self._finite if abs(q) != point])
            odd, even = _weighted(odd_weights, pixels), _weighted(odd_weights, pixels[1:])
            results += [_weighted([sign * point, 1], [odd, even]) for sign in (1, -1)]
        return [*results, _weighted(polyfromroots(self._finite), pixels)]

    def backward(self, products: Sequence[IrValue]) -> list[IrValue]:
        pairs = list(zip(products[1:-1:2], products[2:-1:2], strict=True))
        parts = [[plus + minus for plus, minus in pairs], [plus - minus for plus, minus in pairs]]
        results = []
        for n in range(self.outputs):
            ends = [products[0]] if n == 0 else [products[-1]] if n == self.outputs - 1 else []
            results.append(_weighted([*(p**n for p in self.points), 1], [*parts[n % 2], *ends]))
        return results


def _weighted(weights: Iterable[SupportsFloat], values: Sequence[IrValue]) -> IrValue:
    """Σ weight · value, from the last term, whose weight is mostly 1."""
    terms = [(float(w), x) for w, x in zip(weights, values, strict=False) if abs(float(w)) > 1e-12]
    products = [x if w == 1 else -x if w == -1 else x * w for w, x in reversed(terms)]
    return sum(products[1:], products[0])
