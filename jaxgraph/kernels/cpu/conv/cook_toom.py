"""Winograd's filtering along one axis, on the points 0, ±p for each given p, and infinity."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self, SupportsFloat

import numpy as np
from numpy.polynomial.polynomial import polyfromroots
from numpy.typing import NDArray

from jaxgraph.kernels.cpu.vector.indices import ceil_div
from jaxgraph.kernels.cpu.vector.ir import IrValue
from jaxgraph.kernels.cpu.vector.narrow import halves

_LARGEST_WEIGHT, _LARGEST_PIXEL = 128, 255  # among bytes, the latter less their zero point


@dataclass(frozen=True)
class Transform:
    """With no points it changes nothing.

    A strided filter splits into phases, each a dense filter, that act as further channels.
    """

    # The second set rounds about a third as much as the customary ±1 and ±2.
    POINTS: ClassVar[Sequence[tuple[float, ...]]] = ((1.0,), (0.625, 1.5))

    points: tuple[float, ...]
    kernel: int
    stride: int

    @classmethod
    def options(cls, kernel: int, stride: int) -> list[Self]:
        if kernel <= stride:
            return [cls((), kernel, stride)]
        transforms = (cls(points, kernel, stride) for points in cls.POINTS)
        return [transform for transform in transforms if transform.is_usable]

    @property
    def is_usable(self) -> bool:
        return self.outputs > 1

    @property
    def gain(self) -> int:
        """The multiple of each output that `backward` gives."""
        return 1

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


class WholeTransform(Transform):
    """For bytes. Filters are scaled to whole numbers, and both operands transform within 16 bits.

    Along each axis a pixel grows at most tenfold, and a weight sixteenfold. Where it does so along
    both, either all factors are positive or half are, so a filter of -128 still fits.
    """

    POINTS = ((1.0,), (1.0, 2.0))

    @property
    def is_usable(self) -> bool:
        return super().is_usable and self.taps <= 4

    @property
    def gain(self) -> int:
        return (1, 2, 24)[len(self.points)]

    @property
    def _last_factor(self) -> int:
        """The part of the gain that the point at infinity gets only after the products."""
        return 4 if len(self.points) == 2 else 1

    def filter_weights(self, tap: int) -> NDArray[np.float64]:
        weights = super().filter_weights(tap) * self.gain
        weights[-1] /= self._last_factor
        return np.rint(weights)

    def forward(self, pixels: Sequence[IrValue]) -> list[IrValue]:
        results = super().forward([halves(words) for words in pixels])
        return [x.bitcast(pixels[0].type) for x in results]

    def backward(self, products: Sequence[IrValue]) -> list[IrValue]:
        return super().backward([*products[:-1], products[-1] * self._last_factor])


def exact_steps(down: Transform, across: Transform) -> int:
    """The most pairs of channels, an even number, whose outputs can be told from their multiples.

    Those wrap at 32 bits. The gain's odd factor can be undone, but each factor of 2 costs a bit.
    """
    gain, taps = down.gain * across.gain, down.taps * across.taps
    return (2**31 // (gain & -gain) - 1) // (4 * taps * _LARGEST_WEIGHT * _LARGEST_PIXEL) * 2


def _weighted(weights: Iterable[SupportsFloat], values: Sequence[IrValue]) -> IrValue:
    """Σ weight · value, from the last term, whose weight is mostly 1."""
    terms = [(float(w), x) for w, x in zip(weights, values, strict=False) if abs(float(w)) > 1e-12]
    products = [x if w == 1 else -x if w == -1 else x * w for w, x in reversed(terms)]
    return sum(products[1:], products[0])
