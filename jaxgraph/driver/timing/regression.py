"""Set two result files side by side, and judge what changed."""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from jaxgraph.driver.timing.rounds import CONFIDENCE, MIN_ROUNDS, NOISE_FLOOR, Ratio

_SOUND = ("PASSED", "EXECUTED", "INITIALIZED", "MISTRUSTED")


@dataclass(frozen=True)
class Entry:
    """One variant of one case. A file need not say everything."""

    case: str
    status: str
    median_ms: float | None = None
    rounds_ms: tuple[float, ...] = ()
    kernels: int | None = None
    temp_bytes: int | None = None
    error: float | None = None
    impl: str = ""


@dataclass(frozen=True)
class SavedResults:
    environment: Mapping[str, str]
    entries: tuple[Entry, ...]


class Judgement(StrEnum):
    SLOWER = "slower"
    BROKEN = "broken"  # it ran before, and does not now
    FASTER = "faster"
    FIXED = "fixed"
    UNCHANGED = "unchanged"
    NOISY = "within noise"  # the medians differ by more than the threshold, which proves nothing
    UNTIMED = "not timed"
    NO_LONGER_TIMED = "no longer timed"
    REMOVED = "only in old"
    ADDED = "only in new"


@dataclass(frozen=True)
class Change:
    case: str
    old: Entry | None
    new: Entry | None
    outcome: Judgement
    time: Ratio | None = None  # new over old
    doubt: str = ""  # why the change counts as noise

    @property
    def is_regression(self) -> bool:
        return self.outcome in (Judgement.SLOWER, Judgement.BROKEN)

    @property
    def is_missing(self) -> bool:
        """The new file lacks the case, or its time, and so could hide a regression."""
        return self.outcome in (Judgement.REMOVED, Judgement.NO_LONGER_TIMED)


def compare_results(old: SavedResults, new: SavedResults, threshold: float) -> list[Change]:
    """Cases pair up by name, and repeats of one in their order. A `threshold` of 0.1 is 10%."""
    before, after = _by_key(old.entries), _by_key(new.entries)
    return [
        _change(key[0], before.get(key), after.get(key), threshold) for key in {**before, **after}
    ]


def environment_changes(old: SavedResults, new: SavedResults) -> dict[str, tuple[str, str]]:
    pairs = {
        key: (old.environment.get(key, "unknown"), new.environment.get(key, "unknown"))
        for key in {**old.environment, **new.environment}
    }
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


def _by_key(entries: Iterable[Entry]) -> dict[tuple[str, int], Entry]:
    seen: Counter[str] = Counter()
    keyed = {}
    for entry in entries:
        keyed[entry.case, seen[entry.case]] = entry
        seen[entry.case] += 1
    return keyed


def _change(case: str, old: Entry | None, new: Entry | None, threshold: float) -> Change:
    if old is None or new is None:
        return Change(case, old, new, Judgement.REMOVED if old else Judgement.ADDED)
    if (old.status in _SOUND) != (new.status in _SOUND):
        return Change(case, old, new, Judgement.BROKEN if old.status in _SOUND else Judgement.FIXED)
    before, after = _rounds(old), _rounds(new)
    if not before or not after:
        return Change(case, old, new, Judgement.NO_LONGER_TIMED if before else Judgement.UNTIMED)
    time = _slowdown(before, after)
    if 1 / (1 + threshold) <= time.value <= 1 + threshold:
        return Change(case, old, new, Judgement.UNCHANGED, time)
    if doubt := _doubt(time, min(after) / min(before), threshold):
        return Change(case, old, new, Judgement.NOISY, time, doubt)
    return Change(case, old, new, Judgement.SLOWER if time.value > 1 else Judgement.FASTER, time)


def _slowdown(before: list[float], after: list[float]) -> Ratio:
    """The ratio of the medians, with the interval that the Mann-Whitney test gives.

    A few disturbed rounds widen it less than they do a bootstrap's, which would hide slowdowns.
    """
    value = statistics.median(after) / statistics.median(before)
    if min(len(before), len(after)) < MIN_ROUNDS:
        return Ratio(value, None)
    pairs = np.sort(np.divide.outer(after, before), axis=None)
    deviation = math.sqrt(len(pairs) * (len(before) + len(after) + 1) / 12)
    ranks = statistics.NormalDist((len(pairs) - 1) / 2, deviation)
    outside = int(ranks.inv_cdf((1 - CONFIDENCE) / 2))
    low, high = float(pairs[outside]), float(pairs[-1 - outside])
    return Ratio(value, (min(low, value), max(high, value)))


def _doubt(time: Ratio, best_rounds: float, threshold: float) -> str:
    """Why a change in the median may be noise. Both ratios are new over old."""
    if time.interval is None:
        return ""
    low, high = time.interval
    if low <= 1 <= high:
        return "the medians differ, but the interval includes no change"
    # A busy machine slows most rounds but seldom all. A change in the code moves the best one too.
    moved = best_rounds if time.value > 1 else 1 / best_rounds
    if moved <= 1 + max(threshold, NOISE_FLOOR):
        return "the medians differ, but the best rounds do not"
    return ""


def _rounds(entry: Entry) -> list[float]:
    """`median_ms` is the time. The rounds, where the file has them, give its spread."""
    if entry.median_ms is None:
        return []
    rounds = entry.rounds_ms or (entry.median_ms,)
    scale = entry.median_ms / statistics.median(rounds)
    return [ms * scale for ms in rounds]
