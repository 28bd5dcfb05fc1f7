import itertools
from dataclasses import replace

import psutil
from faulty_tasks import misbehave

from jaxgraph.compiler import Options
from jaxgraph.driver.cases import Case, Settings
from jaxgraph.driver.executors import workers
from jaxgraph.driver.executors.workers import Workers


def cases(*names, mode="C"):
    return [Case(n, "graph", name, (name,), Settings(mode)) for n, name in enumerate(names)]


def test_a_crash_fails_its_case_alone():
    before, crashed, after = Workers().run(misbehave, cases("fine", "crash", "fine"))
    assert (before.status, after.status) == ("PASSED", "PASSED")
    assert (crashed.status, crashed.reason, crashed.repro) == ("FAILED", "Crashed", ("crash",))
    assert "signal 9" in crashed.message
    assert not psutil.pid_exists(int(after.host))


def test_a_hang_is_ended():
    (hung,) = Workers(timeout_s=0.5).run(misbehave, cases("hang"))
    assert (hung.status, hung.reason) == ("FAILED", "Timed out")


def test_a_worker_is_kept_until_it_has_grown(monkeypatch):
    monkeypatch.setattr(workers, "MAX_GROWTH_BYTES", 32 << 20)
    first, leaky, last = Workers().run(misbehave, cases("fine", "leak", "fine"))
    assert first.host == leaky.host != last.host


def test_checks_share_the_workers_but_timings_run_alone():
    mixed = [*cases("fine", "fine"), *cases("fine", "fine", "slow", "slow", "slow", mode="P")[2:]]
    results = sorted(Workers(jobs=2).run(misbehave, mixed), key=lambda result: result.index)
    assert results[0].host != results[1].host
    for timed, other in itertools.product(results[2:], results):
        ours, theirs = timed.phases_ms, other.phases_ms
        assert timed is other or ours["end"] <= theirs["start"] or theirs["end"] <= ours["start"]


def test_workers_share_the_cores_unless_a_case_names_its_threads(monkeypatch):
    monkeypatch.setattr(workers, "core_count", lambda: 8)
    shared, own = cases("pool", "pool")
    own = replace(own, settings=Settings("C", options=Options(threads=3)))
    results = sorted(Workers(jobs=4).run(misbehave, [shared, own]), key=lambda x: x.index)
    assert [result.message for result in results] == ["2", "3"]
