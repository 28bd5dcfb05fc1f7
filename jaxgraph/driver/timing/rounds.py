"""Interleaved timing of several callables, and ratios of their times with an interval.

A machine's speed drifts, so contenders take turns in rounds, and the round is the unit of
statistics: runs within one share its conditions and are no independent evidence.
"""

from __future__ import annotations

import statistics
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from time import perf_counter

import numpy as np

TimedCall = Callable[[], object]  # does the work once, and returns when it is complete

MIN_ROUNDS = 5
MAX_ROUNDS = 30
CONFIDENCE = 0.95
# Two builds of one program differ steadily by about this much, from where their buffers lie.
NOISE_FLOOR = 0.03
_WARM_UP_SHARE = 0.1
_MAX_RUNS_PER_ROUND = 10_000
_RESAMPLES = 2000
_NOTABLE_FAULTS_PER_MS = 50  # at about a microsecond each, they exceed the noise floor


@dataclass(frozen=True)
class Budget:
    """How long to measure: `ms` for all contenders together, or exactly `runs` runs of each."""

    ms: float = 3000.0
    runs: int = 0
    warm_up: bool = True


@dataclass(frozen=True)
class Timing:
    median_ms: float  # the median of `rounds_ms`
    min_ms: float
    mean_ms: float
    max_ms: float
    runs: int
    rounds_ms: tuple[float, ...]  # each round's median
    page_faults: float = 0.0  # in one run, in the median round

    @property
    def spread(self) -> float:
        """The interquartile range of the rounds, as a share of their median."""
        low, high = np.quantile(self.rounds_ms, [0.25, 0.75])
        return float(high - low) / self.median_ms

    @classmethod
    def of(cls, rounds: Sequence[Sequence[float]], page_faults: float = 0.0) -> Timing:
        samples = [ms for one_round in rounds for ms in one_round]
        medians = tuple(statistics.median(one_round) for one_round in rounds)
        return cls(
            median_ms=statistics.median(medians),
            min_ms=min(samples),
            mean_ms=statistics.fmean(samples),
            max_ms=max(samples),
            runs=len(samples),
            rounds_ms=medians,
            page_faults=page_faults,
        )


@dataclass(frozen=True)
class Ratio:
    """One time divided by another. There is no interval from fewer than `MIN_ROUNDS` rounds."""

    value: float
    interval: tuple[float, float] | None

    @property
    def within_noise(self) -> bool:
        if self.interval is None:
            return True
        low, high = self.interval
        return low <= 1 + NOISE_FLOOR and high >= 1 / (1 + NOISE_FLOOR)


def measure(contenders: Mapping[str, TimedCall], budget: Budget) -> dict[str, Timing]:
    """Warm the contenders up, then time them in turns. Round i is the same moment for all."""
    share_ms = budget.ms / len(contenders)
    cost_ms = {
        name: _warm_up(run, share_ms * _WARM_UP_SHARE) if budget.warm_up else share_ms
        for name, run in contenders.items()
    }
    if budget.runs:
        count = min(budget.runs, MAX_ROUNDS)
    else:
        count = max(MIN_ROUNDS, min(MAX_ROUNDS, int(budget.ms / sum(cost_ms.values()))))

    names = list(contenders)
    rounds: dict[str, list[list[float]]] = {name: [] for name in names}
    faults: dict[str, list[float]] = {name: [] for name in names}
    turn_ms = share_ms / count
    for index in range(count):
        first = index % len(names)  # nobody always goes first
        for name in names[first:] + names[:first]:
            run = contenders[name]
            if len(names) > 1 and budget.warm_up and cost_ms[name] < turn_ms:
                run()  # the others have evicted its data from the caches
            faults_before = _page_faults()
            if budget.runs:
                samples = [_time(run) for _ in range(index, budget.runs, count)]
            else:
                samples = _time_for(run, turn_ms)
            rounds[name].append(samples)
            faults[name].append((_page_faults() - faults_before) / len(samples))
    return {name: Timing.of(rounds[name], statistics.median(faults[name])) for name in names}


def page_fault_notes(timings: Mapping[str, Timing]) -> list[str]:
    """A remark on each contender whose time includes page faults that another's does not."""
    fewest = min(timing.page_faults for timing in timings.values())
    return [
        f"{name} takes {timing.page_faults:,.0f} page faults a run, on memory allocated within it"
        for name, timing in timings.items()
        if timing.page_faults - fewest > _NOTABLE_FAULTS_PER_MS * max(timing.median_ms, 1)
    ]


def ratio(over: Sequence[float], under: Sequence[float]) -> Ratio:
    """The ratio of the medians of two `rounds_ms`, with a bootstrap interval over the rounds.

    Both must come from one call of `measure`, so that their rounds pair up.
    """
    value = statistics.median(over) / statistics.median(under)
    if min(len(over), len(under)) < MIN_ROUNDS:
        return Ratio(value, None)
    rng = np.random.default_rng(0)
    picks = rng.integers(len(over), size=(_RESAMPLES, len(over)))
    ratios = np.median(np.take(over, picks), 1) / np.median(np.take(under, picks), 1)
    low, high = np.quantile(ratios, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
    return Ratio(value, (min(float(low), value), max(float(high), value)))


def _warm_up(run: TimedCall, duration_ms: float) -> float:
    """Run until warm, and return what one run costs."""
    run()  # the first run pays for page faults
    return statistics.median(_time_for(run, duration_ms))


def _time_for(run: TimedCall, duration_ms: float) -> list[float]:
    deadline = perf_counter() + duration_ms / 1e3
    samples = [_time(run)]
    while perf_counter() + samples[-1] / 1e3 < deadline and len(samples) < _MAX_RUNS_PER_ROUND:
        samples.append(_time(run))
    return samples


def _page_faults() -> int:
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def _time(run: TimedCall) -> float:
    start = perf_counter()
    run()
    return (perf_counter() - start) * 1e3
