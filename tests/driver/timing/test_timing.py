"""Timing logic, on a clock that only the contenders advance."""

import itertools

import numpy as np
import pytest

from jaxgraph.driver.timing import Budget, measure, ratio, rounds


class Clock:
    def __init__(self):
        self.seconds, self.calls = 0.0, []

    def contender(self, name, ms, first_ms=None):
        def run():
            self.seconds += (ms if name in self.calls else first_ms or ms) / 1e3
            self.calls.append(name)

        return run


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(rounds, "perf_counter", lambda: clock.seconds)
    return clock


def test_contenders_take_turns_and_warm_up_is_left_out(clock):
    contenders = {"a": clock.contender("a", 1, first_ms=50), "b": clock.contender("b", 2)}
    times = measure(contenders, Budget(ms=600))
    assert (times["a"].max_ms, times["b"].median_ms) == pytest.approx((1, 2))
    assert len(times["a"].rounds_ms) == len(times["b"].rounds_ms) == rounds.MAX_ROUNDS
    assert len(list(itertools.groupby(clock.calls))) > rounds.MAX_ROUNDS
    assert 0.5 < clock.seconds < 0.9


@pytest.mark.parametrize("runs", [1, 7, 100])
def test_a_fixed_count_is_exact(clock, runs):
    assert measure({"a": clock.contender("a", 1)}, Budget(runs=runs))["a"].runs == runs


def test_a_slow_contender_still_gets_five_runs(clock):
    assert measure({"a": clock.contender("a", 1000)}, Budget(ms=10))["a"].runs == 5


def test_no_warm_up_means_one_call(clock):
    measure({"a": clock.contender("a", 1)}, Budget(runs=1, warm_up=False))
    assert clock.calls == ["a"]


def test_the_interval_covers_the_true_ratio():
    rng, covered = np.random.default_rng(0), 0
    for _ in range(60):
        over, under = rng.lognormal(0, 0.1, (2, 30))
        low, high = ratio(list(1.5 * over), list(under)).interval
        assert high / low < 1.35
        covered += low <= 1.5 <= high
    assert covered >= 54


def test_pairing_cancels_drift():
    drift = list(np.linspace(1, 3, 30))
    slower = [1.2 * ms for ms in drift]
    assert not ratio(slower, drift).within_noise


def test_tiny_differences_and_few_rounds_prove_nothing():
    assert ratio([1.01] * 30, [1.0] * 30).within_noise
    assert ratio([2.0] * 2, [1.0] * 2).interval is None
