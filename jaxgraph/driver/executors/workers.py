"""Run cases in worker processes, so that a crash, a hang or a leak costs one case only."""

from __future__ import annotations

import signal
import time
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Protocol

from jaxgraph.driver.cases import Case
from jaxgraph.driver.executors.processes import new_child
from jaxgraph.driver.results import CaseResult
from jaxgraph.driver.status import Status, Verdict
from jaxgraph.kernels.machine import core_count

Task = Callable[[Case], CaseResult]  # must pickle

# XLA and LLVM keep some memory for each compile, so a worker is replaced once it has grown so much.
MAX_GROWTH_BYTES = 512 << 20


class Executor(Protocol):
    def run(self, task: Task, cases: Iterable[Case]) -> Generator[CaseResult]:
        """Yield one result for each case, in any order. Closing the generator stops the work."""


class InProcess:
    """No isolation: for debuggers and profilers."""

    def run(self, task: Task, cases: Iterable[Case]) -> Generator[CaseResult]:
        yield from map(task, cases)


@dataclass(frozen=True)
class Workers:
    """Up to `jobs` cases at a time, but a timed case always runs alone."""

    jobs: int = 1
    timeout_s: float = 0.0  # for one case; 0 is none

    def run(self, task: Task, cases: Iterable[Case]) -> Generator[CaseResult]:
        pool = [_Worker(task) for _ in range(self.jobs)]
        try:
            for case in cases:
                if case.verdict:  # settled already, so not worth a process
                    yield task(case)
                    continue
                if case.settings.timed:
                    yield from self._wait(pool, leave=0)
                idle = next(worker for worker in pool if worker.case is None)
                idle.start(case, self._threads(case))
                yield from self._wait(pool, leave=0 if case.settings.timed else self.jobs - 1)
            yield from self._wait(pool, leave=0)
        finally:
            for worker in pool:
                worker.stop()

    def _threads(self, case: Case) -> int | None:
        """Cases that run side by side share the cores. Their kernels stay those of a lone run."""
        if case.settings.timed or self.jobs == 1:
            return case.settings.options.threads
        return case.settings.options.threads or max(1, core_count() // self.jobs)

    def _wait(self, pool: list[_Worker], leave: int) -> Generator[CaseResult]:
        """Collect results until at most `leave` workers are busy."""
        while len(busy := [worker for worker in pool if worker.case]) > leave:
            ready = wait([worker.pipe for worker in busy], timeout=0.25)
            for worker in busy:
                if worker.pipe in ready:
                    yield worker.collect()
                elif 0 < self.timeout_s < time.monotonic() - worker.started:
                    message = f"no result after {self.timeout_s:g} s; --timeout sets the limit"
                    yield worker.give_up("Timed out", message)


class _Worker:
    """One process, started when it is first needed and again after each loss."""

    def __init__(self, task: Task) -> None:
        self.case: Case | None = None
        self.started = 0.0
        self.pipe: Connection
        self._task = task
        self._process: BaseProcess | None = None
        self._first_bytes = 0
        self._threads: int | None = None

    def start(self, case: Case, threads: int | None) -> None:
        if self._process is None or not self._process.is_alive() or threads != self._threads:
            self.stop()
            self._process, self.pipe = new_child()
        self.case, self.started, self._threads = case, time.monotonic(), threads
        try:
            self.pipe.send((self._task, case, threads))
        except ConnectionError:
            return  # it has died, which `collect` reports

    def collect(self) -> CaseResult:
        assert self._process is not None
        try:
            answer: tuple[CaseResult, int] = self.pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join(timeout=5)
            code = self._process.exitcode or 0
            how = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"status {code}"
            return self.give_up("Crashed", f"the worker process ended with {how}")
        result, resident_bytes = answer
        self.case = None
        self._first_bytes = self._first_bytes or resident_bytes
        if resident_bytes > self._first_bytes + MAX_GROWTH_BYTES:
            self.stop()
        return result

    def give_up(self, reason: str, message: str) -> CaseResult:
        assert self.case is not None
        result = self.case.new_result()
        result.conclude(Verdict(Status.FAILED, reason, message))
        result.elapsed_ms = (time.monotonic() - self.started) * 1e3
        self.stop()
        return result

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self.pipe.close()
        self.case, self._process, self._first_bytes = None, None, 0
