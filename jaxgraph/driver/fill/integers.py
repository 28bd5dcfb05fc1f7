"""Indices that are in range, and lengths and window widths that hide some positions but not all."""

import math
from collections.abc import Mapping

import ml_dtypes
import numpy as np

from jaxgraph.driver.fill.integer_uses import LinearForm, Uses, find_uses
from jaxgraph.graph import Graph, Tensor
from jaxgraph.reference import Array, store

WINDOW_SHARE = 0.25  # of the widest window that still hides a key
LENGTH_SHARES = (0.25, 0.75)  # of the positions

Range = tuple[int, int]  # both ends included


def integer_inputs(
    graph: Graph, given: Mapping[int, Array], rng: np.random.Generator
) -> dict[int, Array]:
    """Values for the inputs that have such a role."""
    uses, tensors = find_uses(graph), graph.tensors
    ranges, values = _index_ranges(uses), _thresholds(uses, tensors, given)
    for i, (low, high) in ranges.items():
        high = min(high, ml_dtypes.iinfo(tensors[i].dtype.numpy).max)
        is_also_length = i in values
        values[i] = (
            values[i].clip(low, high) if is_also_length else _draw(tensors[i], low, high, rng)
        )
    return {i: store(x, tensors[i].dtype).reshape(tensors[i].shape) for i, x in values.items()}


def _index_ranges(uses: Uses) -> dict[int, Range]:
    """The values at which each input keeps every index that it is part of in range."""
    ranges: dict[int, Range] = {}
    for index, largest in uses.indices:
        least, most = index.bounds
        for i, factor in index.inputs.items():
            share = factor * len(index.inputs)
            ends = sorted([-least / share, (largest - most) / share])
            low, high = ranges.get(i, (0, math.floor(ends[1])))
            ranges[i] = max(low, math.ceil(ends[0])), min(high, math.floor(ends[1]))
    return {i: (low, max(low, high)) for i, (low, high) in ranges.items()}


def _draw(tensor: Tensor, low: int, high: int, rng: np.random.Generator) -> Array:
    """No value repeats until all have appeared, so a scatter has one right result."""
    count = high - low + 1
    if tensor.size <= 1 < count:  # a lone 0 would hide an index that is ignored
        return rng.integers(low + 1, high + 1, tensor.size)
    distinct = rng.choice(count, min(count, tensor.size), replace=False)
    return rng.permutation(np.resize(low + distinct, tensor.size))


def _thresholds(
    uses: Uses, tensors: Mapping[int, Tensor], given: Mapping[int, Array]
) -> dict[int, Array]:
    """Settle the simplest comparisons first, since the others build on their inputs."""
    values = {i: given[i] for form in uses.thresholds for i in form.inputs if i in given}
    lengths = sorted({i for form in uses.thresholds if len(form.spans) == 1 for i in form.inputs})
    for form in sorted(uses.thresholds, key=lambda form: len(form.inputs)):
        if not form.inputs.keys() & (values.keys() - given.keys()):
            for i, length in _aligning_lengths(form).items():
                values.setdefault(i, np.full(tensors[i].size, length))
        for i in form.inputs:
            if i not in values:
                if len(form.spans) > 1:
                    shares = np.full(tensors[i].size, WINDOW_SHARE)
                else:  # each length has a band of its own, so that a start lies before an end
                    bands, n = np.linspace(*LENGTH_SHARES, len(lengths) + 1), lengths.index(i)
                    shares = np.linspace(bands[n + 1], bands[n], tensors[i].size + 1)[:-1]
                low, high = _crossing(form, i, values)
                values[i] = np.ceil(low + shares * (high - low)).clip(None, max(high - 1, low + 1))
    return values


def _aligning_lengths(form: LinearForm) -> dict[int, int]:
    """A bottom-right causal mask compares row + keys - queries with the column."""
    rising, falling = ([i for i, by in form.inputs.items() if by == sign] for sign in (1, -1))
    if len(form.spans) != 2 or not rising or not falling or math.prod(form.spans) > 0:
        return {}
    down, up = sorted(form.spans)
    return {rising[0]: int(1 - down), falling[0]: int(1 + up)}


def _crossing(form: LinearForm, unknown: int, values: Mapping[int, Array]) -> tuple[float, float]:
    """The values of an input, not below 0, between which `form` takes both signs."""
    settled = (i for i in form.inputs if i in values and values[i].size)
    others = sum(form.inputs[i] * float(values[i].astype(np.float64).min()) for i in settled)
    low, high = sorted(max(-(end + others) / form.inputs[unknown], 0) for end in form.bounds)
    return low, high
