"""Which inputs each output of a pooling or an interpolation takes, along one axis."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxgraph.kernels.candidate import Declined
from jaxgraph.kernels.cpu.vector.indices import ceil_div

MAX_ENTRIES = 1 << 22  # of one axis's table, which is worked out whole


@dataclass(frozen=True)
class Taps:
    """`inputs` and `weights` are [outputs, taps]. An input outside 0 to `size` is no tap."""

    inputs: NDArray[np.int64]
    weights: NDArray[Any]
    size: int

    @staticmethod
    def identity(size: int, weight: float) -> Taps:
        return Taps(np.arange(size)[:, None], np.full((size, 1), weight), size)

    @property
    def outputs(self) -> int:
        return len(self.inputs)

    @cached_property
    def live(self) -> NDArray[np.bool_]:
        return (self.inputs >= 0) & (self.inputs < self.size)

    def transposed(self) -> Taps:
        """For the gradient: which outputs each input went to."""
        sources, outputs = self.inputs[self.live], np.nonzero(self.live)[0]
        order = np.argsort(sources, kind="stable")
        sources = sources[order]
        ranks = np.arange(len(sources)) - np.searchsorted(sources, sources)
        shape = require_table(self.size, ranks.max(initial=0) + 1)
        inputs, weights = np.full(shape, -1), np.zeros(shape)
        inputs[sources, ranks] = outputs[order]
        weights[sources, ranks] = self.weights[self.live][order]
        return Taps(inputs, weights, self.outputs)

    def joined(self, inner: Taps, join: Callable[[Any, Any], Any]) -> Taps:
        """This axis and the next one, seen as a single axis."""
        shape = require_table(*np.multiply(self.inputs.shape, inner.inputs.shape))

        def outer(combine: Callable[[Any, Any], Any], x: NDArray[Any], y: NDArray[Any]) -> Any:
            return combine(x[:, None, :, None], y[None, :, None, :]).reshape(shape)

        inputs = outer(np.add, self.inputs * inner.size, inner.inputs)
        inputs[~outer(np.logical_and, self.live, inner.live)] = -1
        return Taps(inputs, outer(join, self.weights, inner.weights), self.size * inner.size)


@dataclass(frozen=True)
class Groups:
    """An axis's taps for some consecutive outputs at a time. Groups that are alike share a pattern.

    At its tap t, a group reads `span` inputs from `bases[group] + shifts[pattern, t]`.
    """

    bases: NDArray[np.int64]
    patterns: NDArray[np.int64]
    counts: NDArray[np.int64]  # of taps; this and the rest are by pattern
    shifts: NDArray[np.int64]
    picks: NDArray[np.int64]  # [pattern, tap, output]: among those inputs, or -1 for none
    weights: NDArray[np.float32]  # the same shape
    span: int

    @staticmethod
    def of(taps: Taps, width: int) -> Groups:
        groups = ceil_div(taps.outputs, width)
        repeated = np.minimum(np.arange(groups * width), taps.outputs - 1).reshape(groups, width)
        # Taps that no output of the group takes go last, past its count.
        order = np.argsort(~taps.live[repeated].any(1), kind="stable")
        grid = repeated[:, None, :], order[..., None]
        live, inputs, weights = taps.live[grid], taps.inputs[grid], taps.weights[grid]
        starts = np.where(live, inputs, taps.size).min(2)
        reach = np.where(live, inputs - starts[..., None], 0).max() + 1
        span = min(ceil_div(reach, width) * width, taps.size)
        starts = np.minimum(starts, taps.size - span)  # so that no read needs a mask of its own
        bases, used = starts.min(1), live.any(2)
        fields: tuple[NDArray[Any], ...] = (
            used.sum(1),
            (starts - bases[:, None]) * used,
            np.where(live, inputs - starts[..., None], -1),
            np.where(live, weights, 0).astype(np.float32),
        )
        rows = np.hstack([x.reshape(groups, -1) for x in fields])
        as_bytes = rows.view(f"V{rows[0].nbytes}").ravel()
        _, firsts, patterns = np.unique(as_bytes, return_index=True, return_inverse=True)
        counts, shifts, picks, weights = (x[firsts] for x in fields)
        return Groups(bases, patterns, counts, shifts, picks, weights, int(span))

    @property
    def total(self) -> int:
        """The taps of all groups."""
        return int(self.counts[self.patterns].sum())


def require_table(outputs: int, taps: int) -> tuple[int, int]:
    if outputs * taps > MAX_ENTRIES:
        raise Declined("the table of its taps would be too large")
    return outputs, taps
