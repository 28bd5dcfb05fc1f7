"""Sweeps on a real Dask scheduler and workers, all on loopback."""

import itertools
import json
import os
import platform
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from command import jaxgraph, small_layer
from faulty_tasks import misbehave

from jaxgraph.driver.cases import Case, Settings
from jaxgraph.graph import GraphError, serialize

distributed = pytest.importorskip("distributed")
from jaxgraph.driver.executors import cluster, cluster_host  # noqa: E402
from jaxgraph.driver.executors.cluster import Cluster  # noqa: E402

LOOPBACK = ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]


class Processes:
    """A scheduler and its workers. They run in a folder that holds none of the sweep's files."""

    def __init__(self, folder):
        self.folder, self.started = folder, []
        self._start("scheduler", "--port=0", "--scheduler-file=scheduler.json")
        self.client = distributed.Client(
            scheduler_file=folder / "scheduler.json", set_as_default=False
        )
        self.address = self.client.scheduler.address

    def _start(self, *words):
        environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
        command = [sys.executable, "-m", "dask", *words, *LOOPBACK]
        self.started.append(
            psutil.Popen(command, cwd=self.folder, env=environment, stderr=subprocess.DEVNULL)
        )

    def keep_workers(self, count, nanny=False):
        for _ in range(count - len(self.client.nthreads())):
            self._start(
                "worker", self.address, "--nthreads=1", "--nanny" if nanny else "--no-nanny"
            )
        self.client.wait_for_workers(count, timeout=120)

    def close(self):
        self.client.close()
        for process in filter(psutil.Process.is_running, self.started):
            for each in (*process.children(recursive=True), process):
                each.kill()
            process.wait()


@pytest.fixture(scope="module")
def processes(tmp_path_factory):
    running = Processes(tmp_path_factory.mktemp("cluster"))
    yield running
    running.close()


def cases(*names, mode="C", first=0):
    return [Case(n, "graph", name, (name,), Settings(mode)) for n, name in enumerate(names, first)]


def run(executor, task, given):
    return sorted(executor.run(task, given), key=lambda result: result.index)


def overlap(one, other):
    ours, theirs = one.phases_ms, other.phases_ms
    return ours["start"] < theirs["end"] and theirs["start"] < ours["end"]


def test_a_cluster_without_workers_says_so(processes):
    notes = []
    with pytest.raises(GraphError, match="has had no worker"):
        run(Cluster(processes.address, 0.3, notes.append), misbehave, cases("fine"))
    assert notes == [f"waiting for a worker to join {processes.address}"]


def test_a_sweep_that_loses_a_worker_reports_what_a_local_one_does(
    processes, capsys, tmp_path, monkeypatch
):
    processes.keep_workers(2)
    monkeypatch.chdir(tmp_path)
    serialize.save(small_layer(), "layer.json")
    Path("broken.json").write_text("{")
    words = [
        *("--dt=f32,bf16", "--mb=1,2,3,5", "layer.json", "--reset", "broken.json", "missing.json"),
        *("--expected-n-partitions=2", "layer.json", "--reset", "--conv", "mb1ic3ih8oc4kh3"),
        *("--max-memory=1", "--graph", "layer.json"),
    ]
    local = jaxgraph(capsys, "check", "--jobs=0", "--json=-", *words)

    pids = processes.client.run(os.getpid)

    def dispatch_and_kill(sweep, dispatch=cluster._Sweep.dispatch):
        left = dispatch(sweep)
        for job in sweep.running.values():
            if job.case.index == 4 and len(pids) == 2:
                psutil.Process(pids.pop(job.worker)).kill()
        return left

    monkeypatch.setattr(cluster._Sweep, "dispatch", dispatch_and_kill)
    remote = jaxgraph(capsys, "check", f"--scheduler={processes.address}", "--json=-", *words)
    assert "case 4 will run again" in remote.err
    assert len(processes.client.nthreads()) == 1

    here, there = (json.loads(outcome.out)["cases"] for outcome in (local, remote))
    assert [(c["case"], c["status"]) for c in there] == [(c["case"], c["status"]) for c in here]
    assert {c["status"] for c in there} == {"PASSED", "UNTESTED_FAILED", "SKIPPED"}
    assert remote.code == local.code
    assert {c["host"] for c in there} == {platform.node()}
    assert there[0]["environment"]["cpu"]
    assert f"on {platform.node()})" in remote.err


def test_a_case_that_kills_its_workers_fails_alone(processes, monkeypatch):
    monkeypatch.setattr(cluster, "MAX_LOSSES", 2)
    processes.keep_workers(3)
    notes = []
    given = cases("fine", "kill the worker", "slow", "fine")
    results = run(Cluster(processes.address, notify=notes.append), misbehave, given)
    assert [result.status for result in results] == ["PASSED", "FAILED", "PASSED", "PASSED"]
    assert "2 workers died" in results[1].message
    assert [note.partition("; ")[2] for note in notes] == ["case 1 will run again"]


def test_a_crash_costs_no_worker(processes):
    processes.keep_workers(2, nanny=True)  # a nanny's worker is a daemonic process
    workers = processes.client.nthreads()
    results = run(Cluster(processes.address), misbehave, cases("fine", "fine", "crash", "fine"))
    assert [result.reason for result in results] == ["", "", "Crashed", ""]
    assert results[2].host == platform.node()
    assert processes.client.nthreads() == workers


def test_a_timing_has_its_host_to_itself_even_beside_another_sweep(processes):
    processes.keep_workers(2)
    mixed = [*cases("slow", "slow"), *cases("slow", "slow", "slow", mode="P", first=2)]
    with ThreadPoolExecutor(2) as pool:
        sweeps = [pool.submit(run, Cluster(processes.address), misbehave, mixed) for _ in range(2)]
    results = [result for each in sweeps for result in each.result()]
    assert len(results) == 10
    for timed, other in itertools.permutations(results, 2):
        assert timed.index < 2 or not overlap(timed, other)


def test_a_worker_with_another_version_is_named(processes, monkeypatch):
    processes.keep_workers(1)
    monkeypatch.setattr(cluster, "__version__", "0.0.0")
    with pytest.raises(
        GraphError, match=f"cannot run cases: it has jaxgraph {cluster_host.__version__}"
    ):
        run(Cluster(processes.address), misbehave, cases("fine"))


def test_a_lost_scheduler_is_an_error(processes, monkeypatch):
    monkeypatch.setattr(cluster, "CONNECT_TIMEOUT_S", 1)

    def then_kill_the_scheduler():
        processes.started[0].kill()
        processes.started[0].wait()
        yield from cases("fine")

    with pytest.raises(GraphError, match="the scheduler is gone"):
        run(Cluster(processes.address), misbehave, then_kill_the_scheduler())


def test_an_address_where_nothing_listens_is_refused(capsys, monkeypatch):
    monkeypatch.setattr(cluster, "CONNECT_TIMEOUT_S", 0.3)
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{ours.getsockname()[1]}"
        outcome = jaxgraph(capsys, "check", "--scheduler", address, "op/f32/add.json")
    assert outcome.code == 2
    assert "no scheduler answers" in outcome.err


@pytest.mark.parametrize(
    "words", [["--scheduler="], ["--scheduler=nope://"], ["--scheduler=nope://", "--jobs=2"]]
)
def test_bad_options_are_refused(words, capsys):
    outcome = jaxgraph(capsys, "check", *words, "op/f32/add.json")
    assert outcome.code == 2
    assert outcome.err.startswith("error: --")
