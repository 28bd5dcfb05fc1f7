"""Send cases to the workers of a Dask cluster.

The sweep picks each case's worker itself. Left to choose, the scheduler would start other work
beside a timing, and would blame a worker's death on every case queued there.
"""

from __future__ import annotations

import pickle
import threading
import time
import uuid
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import distributed
from distributed.comm.addressing import get_address_host

from jaxgraph import __version__
from jaxgraph.driver.cases import Case
from jaxgraph.driver.executors.cluster_host import run_on_host
from jaxgraph.driver.executors.workers import Task
from jaxgraph.driver.results import CaseResult
from jaxgraph.driver.status import Status, Verdict
from jaxgraph.graph import GraphError

CONNECT_TIMEOUT_S = 10.0
MAX_LOSSES = 3  # a case fails once it has been on so many workers when they died
_POLL_S = 0.25


@dataclass
class _Job:
    case: Case
    losses: int = 0
    worker: str = ""  # the address of the one that has it

    def excludes(self, job: _Job, worker: str) -> bool:
        """Whether `job` must stay off `worker` while this one runs."""
        if self.case.settings.timed or job.case.settings.timed:
            return get_address_host(worker) == get_address_host(self.worker)
        # A case that has seen a worker die gets one to itself, so that it takes no other along.
        return worker == self.worker and bool(self.losses or job.losses)


@dataclass(frozen=True)
class Cluster:
    """One case at a time on each worker thread, and a timed case alone on its host."""

    address: str
    timeout_s: float = 0.0  # for one case, and for a wait with no worker; 0 is none
    notify: Callable[[str], None] = lambda message: None

    def run(self, task: Task, cases: Iterable[Case]) -> Generator[CaseResult]:
        with self._connection() as client:
            sweep = _Sweep(self, client, task)
            for case in cases:
                if case.verdict:  # settled already, so not worth sending
                    yield task(case)
                    continue
                sweep.waiting.append(_Job(case))
                while sweep.dispatch():
                    yield from sweep.collect()
            while sweep.dispatch() or sweep.running:
                yield from sweep.collect()

    @contextmanager
    def _connection(self) -> Iterator[distributed.Client]:
        source = f"--scheduler={self.address}"
        try:
            client = distributed.Client(
                self.address, timeout=CONNECT_TIMEOUT_S, set_as_default=False
            )
        except (OSError, ValueError, RuntimeError) as error:
            hint = "start one with `dask scheduler`; its address looks like tcp://HOST:8786"
            raise GraphError(f"no scheduler answers: {error}", hint=hint, source=source) from None
        try:
            yield client
        except OSError as error:
            raise GraphError(f"the scheduler is gone: {error}", source=source) from None
        finally:
            with suppress(OSError):
                client.close()


class _Sweep:
    def __init__(self, cluster: Cluster, client: distributed.Client, task: Task) -> None:
        self.waiting: deque[_Job] = deque()
        self.running: dict[distributed.Future[bytes], _Job] = {}
        self._cluster, self._client, self._task = cluster, client, task
        self._news = threading.Event()  # set when a case ends
        self._id = uuid.uuid4().hex
        self._threads: dict[str, int] = {}  # by worker
        self._deserted_since: float | None = None

    def dispatch(self) -> bool:
        """Start as many waiting cases as have room, in order, and say whether any are left."""
        self._count_workers()
        while self.waiting and (worker := self._free_worker(self.waiting[0])):
            job = self.waiting.popleft()
            job.worker = worker
            # As bytes: Dask would take a dataclass apart, and the versions must be compared first.
            order = pickle.dumps((self._task, job.case, self._cluster.timeout_s))
            future = self._client.submit(
                run_on_host, __version__, self._id, order, workers=[worker], pure=False
            )
            future.add_done_callback(lambda _: self._news.set())
            self.running[future] = job
        return bool(self.waiting)

    def collect(self) -> Iterator[CaseResult]:
        """Wait a moment, yield what has finished, and take back what lost workers had."""
        self._news.wait(_POLL_S)
        self._news.clear()
        for future, job in list(self.running.items()):
            lost = job.worker not in self._threads
            if future.status in ("finished", "error", "cancelled") and not lost:
                try:
                    result = self._result(future, job)
                except TimeoutError:  # its worker may have died since; the next count tells
                    continue
                if result:
                    del self.running[future]
                    yield result
                    continue
                lost = True
            if lost:
                future.cancel()
                yield from self._take_back(self.running.pop(future))

    def _result(self, future: distributed.Future[bytes], job: _Job) -> CaseResult | None:
        """None if the worker died first."""
        try:
            result: CaseResult = pickle.loads(future.result(timeout=CONNECT_TIMEOUT_S))
        except (distributed.KilledWorker, distributed.CancelledError):
            return None
        except TimeoutError:
            raise
        except Exception as error:  # a case's own faults are in its result, so this is the set-up
            raise GraphError(
                f"worker {job.worker} cannot run cases: {error}",
                hint=f"install jaxgraph[cluster] {__version__} on the scheduler and every worker",
            ) from None
        return result

    def _take_back(self, job: _Job) -> Iterator[CaseResult]:
        job.losses += 1
        if job.losses < MAX_LOSSES:
            self._cluster.notify(f"lost worker {job.worker}; case {job.case.index} will run again")
            self.waiting.appendleft(job)
            return
        result = job.case.new_result()
        message = f"{job.losses} workers died while they ran it, the last being {job.worker}"
        result.conclude(Verdict(Status.FAILED, "Crashed", message))
        result.host = get_address_host(job.worker)
        yield result

    def _count_workers(self) -> None:
        if self._client.status != "running":
            raise ConnectionError("the connection broke")
        self._threads = self._client.nthreads()
        if self._threads:
            self._deserted_since = None
        elif self._deserted_since is None:
            self._deserted_since = time.monotonic()
            self._cluster.notify(f"waiting for a worker to join {self._cluster.address}")
        elif 0 < self._cluster.timeout_s < time.monotonic() - self._deserted_since:
            raise GraphError(
                f"the cluster has had no worker for {self._cluster.timeout_s:g} s",
                hint=f"start one with `dask worker {self._cluster.address}`",
            )

    def _free_worker(self, job: _Job) -> str | None:
        """The least busy worker that may take `job` now."""
        others = self.running.values()
        loads = Counter(other.worker for other in others)
        free = (
            worker
            for worker, threads in self._threads.items()
            if loads[worker] < threads and not any(other.excludes(job, worker) for other in others)
        )
        return min(free, key=loads.__getitem__, default=None)
