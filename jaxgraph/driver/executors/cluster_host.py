"""What a cluster's worker does with a case: run it in a child process, as `--jobs` does."""

from __future__ import annotations

import fcntl
import multiprocessing
import os
import pickle
import platform
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from queue import SimpleQueue

from jaxgraph import __version__
from jaxgraph.driver.cases import Case
from jaxgraph.driver.environment import environment, own_process
from jaxgraph.driver.executors.workers import Task, Workers
from jaxgraph.driver.results import CaseResult

IDLE_S = 20.0  # after which a child is ended, and gives its memory back


class _Child:
    """A process that serves one sweep, for as long as its cases keep coming."""

    def __init__(self, sweep_id: str, task: Task, timeout_s: float) -> None:
        # Dask's nanny sets this for its workers. It makes malloc return pages, and runs slower.
        os.environ.pop("MALLOC_TRIM_THRESHOLD_", None)
        own_process()
        multiprocessing.current_process().daemon = False  # or it could start no process
        self.sweep_id = sweep_id
        self._cases: SimpleQueue[Case | None] = SimpleQueue()
        self._results = Workers(1, timeout_s).run(task, iter(self._cases.get, None))
        self._expiry: threading.Timer | None = None

    def run(self, case: Case) -> CaseResult:
        if self._expiry:
            self._expiry.cancel()
        self._cases.put(case)
        result = next(self._results)
        self._expiry = threading.Timer(IDLE_S, self._expire)
        self._expiry.daemon = True
        with _idle_lock:
            _idle.append(self)
            self._expiry.start()
        return result

    def _expire(self) -> None:
        with _idle_lock:
            if self in _idle:
                _idle.remove(self)
                self._results.close()


_idle: list[_Child] = []
_idle_lock = threading.Lock()


def run_on_host(version: str, sweep_id: str, order: bytes) -> bytes:
    """The pickled result of a pickled task, case and timeout."""
    if version != __version__:
        raise RuntimeError(f"it has jaxgraph {__version__}")
    task, case, timeout_s = pickle.loads(order)
    with _turn(alone=case.settings.timed):
        result = (_idle_child(sweep_id) or _Child(sweep_id, task, timeout_s)).run(case)
    result.host = result.host or platform.node()
    result.environment = environment()
    return pickle.dumps(result)


def _idle_child(sweep_id: str) -> _Child | None:
    with _idle_lock:
        for child in _idle:
            if child.sweep_id == sweep_id:
                _idle.remove(child)
                return child
    return None


@contextmanager
def _turn(alone: bool) -> Iterator[None]:
    """Keep other sweeps off this host during a timing. The lock dies with its holder."""
    with Path(tempfile.gettempdir(), f"jaxgraph-timing-{os.getuid()}.lock").open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        yield
