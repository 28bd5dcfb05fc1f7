"""The front process's hold on its workers: start them, talk to them, replace them."""

import asyncio
import logging
import multiprocessing
import pickle
import signal
import socket
from collections.abc import AsyncIterator, Callable, Mapping, MutableSequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from http import HTTPStatus
from typing import cast

import numpy as np

from jaxgraph.service.config import Config
from jaxgraph.service.ledger import Ledger
from jaxgraph.service.messages import LENGTHS, Body, Job, Reply, frame
from jaxgraph.service.refusal import Refusal

log = logging.getLogger(__name__)

_SPAWN = multiprocessing.get_context("spawn")
_MAX_IDLE_LANES = 16
_SOCKET_BUFFER = 4 << 20


class WorkerLost(Refusal):
    def __init__(self, jobs: int) -> None:
        super().__init__(
            HTTPStatus.INTERNAL_SERVER_ERROR,
            "the worker process died on this request",
            "the server's log says how",
        )
        self.jobs = jobs  # how many were in progress there


@dataclass(frozen=True)
class Answer:
    payload: memoryview
    json_size: int | None = None


class Worker:
    """One process. Each job in progress has a lane: a socket with a thread at its far end."""

    def __init__(
        self,
        config: Config,
        cells: MutableSequence[int],
        cell: int,
        running: Mapping[int, "Worker"],
        on_exit: Callable[["Worker"], None],
    ) -> None:
        self.cell, self.models, self.accepting = cell, 0, True
        self._timeout_s, self._running, self._on_exit = config.timeout_s, running, on_exit
        self._loop = asyncio.get_running_loop()
        self._idle: list[socket.socket] = []
        self._busy, self._lost_jobs, self._killed, self._gone = 0, 0, False, False
        self._control, far_end = socket.socketpair()
        with far_end:
            self._process = _SPAWN.Process(target=_work, args=(config, cells, cell, far_end))
            self._process.start()
        self.pid = self._process.pid
        log.info("started worker %d", self.pid)
        self._loop.add_reader(self._process.sentinel, self.reap)
        self._started = asyncio.create_task(self._wait_for_start())

    async def call(self, job: Job, body: Body) -> Answer:
        self._busy += 1
        busy = sum(bool(worker._busy) for worker in self._running.values())
        job = replace(job, encoding=body.encoding, json_size=body.json_size, busy_workers=busy)
        try:
            await asyncio.shield(self._started)  # importing JAX is no request's time
            async with asyncio.timeout(self._timeout_s or None):
                reply, payload = await self._exchange(job, body)
        except TimeoutError:
            self.retire("a request timed out")  # nothing but its end stops a compile or a run
            raise Refusal(
                HTTPStatus.SERVICE_UNAVAILABLE,
                f"no result after {self._timeout_s:g} s",
                "the server's --timeout sets the limit",
            ) from None
        except (ConnectionError, EOFError):
            self.accepting, self._lost_jobs = False, max(self._lost_jobs, self._busy)
            raise WorkerLost(self._lost_jobs) from None
        finally:
            self._busy -= 1
            if not self.accepting:
                self._loop.call_soon(self._kill_if_idle)
        if reply.outgrown:
            self.retire("it outgrew --max-cache")
        if reply.refusal:
            raise Refusal(*reply.refusal)
        return Answer(payload, reply.json_size)

    def retire(self, reason: str) -> None:
        """Take no new jobs, and end when those in progress have."""
        if self.accepting:
            log.warning("replacing worker %d: %s", self.pid, reason)
            self.accepting = False
        self._loop.call_soon(self._kill_if_idle)  # later: a load's caller has a job to send yet

    def kill(self) -> None:
        self.accepting, self._killed = False, True
        if not self._gone:
            self._process.kill()

    def reap(self) -> None:
        self._loop.remove_reader(self._process.sentinel)
        self._process.join()
        code = self._process.exitcode or 0
        if not self._killed or code != -signal.SIGKILL:
            how = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"status {code}"
            log.error("worker %d ended with %s", self.pid, how)
        self.accepting, self._gone = False, True
        self._process.close()
        for each in (self._control, *self._idle):
            each.close()
        self._on_exit(self)

    async def _wait_for_start(self) -> None:
        with suppress(OSError, EOFError):  # the first call meets the same error, and reports it
            await self._exchange(Job("start"), Body())

    def _kill_if_idle(self) -> None:
        if not self._busy:
            self.kill()

    async def _exchange(self, job: Job, body: Body) -> tuple[Reply, memoryview]:
        if self._gone:
            raise EOFError
        lane = self._idle.pop() if self._idle else self._new_lane()
        try:
            for piece in frame(job, [body.data]):
                await self._loop.sock_sendall(lane, piece)
            pickled, size = LENGTHS.unpack(await self._receive(lane, LENGTHS.size))
            received = await self._receive(lane, pickled + size)
        except BaseException:
            lane.close()
            raise
        if self.accepting and len(self._idle) < _MAX_IDLE_LANES:
            self._idle.append(lane)
        else:
            lane.close()
        return pickle.loads(received[:pickled]), received[pickled:]

    def _new_lane(self) -> socket.socket:
        lane, far_end = socket.socketpair()
        with far_end:
            for end in (lane, far_end):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER)
            lane.setblocking(False)
            socket.send_fds(self._control, [b"."], [far_end.fileno()])
        return lane

    async def _receive(self, lane: socket.socket, size: int) -> memoryview:
        buffer, filled = np.empty(size, np.uint8).data, 0
        while filled < size:
            if not (count := await self._loop.sock_recv_into(lane, buffer[filled:])):
                raise EOFError
            filled += count
        return buffer


class Pool:
    """Up to `config.workers` processes that share out the models, and two for jobs on their own."""

    def __init__(self, config: Config) -> None:
        self._config = config
        # Cell 0 is the front's. A worker that is on its way out keeps its cell until it is gone.
        cells = _SPAWN.RawArray("q", 2 * config.workers + 6)
        self._cells = cast(MutableSequence[int], cells)
        self.ledger = Ledger(self._cells, 0, config.max_memory)
        self._running: dict[int, Worker] = {}
        self._shared: list[Worker] = []
        self._alone, self._closed = asyncio.Lock(), False
        self._quarantine: Worker | None = None
        self._quarantine_turn, self._suspects = asyncio.Lock(), 0

    def choose(self) -> Worker:
        """The worker for one more model: one of its own, while there are enough."""
        self._shared = [worker for worker in self._shared if worker.accepting]
        if len(self._shared) < self._config.workers and all(w.models for w in self._shared):
            self._shared.append(self._start())
        return min(self._shared, key=lambda worker: worker.models)

    @asynccontextmanager
    async def alone(self) -> AsyncIterator[Worker]:
        """A fresh worker that nobody else uses. There is one at a time."""
        async with self._alone:
            worker = self._start()
            try:
                yield worker
            finally:
                worker.kill()

    @asynccontextmanager
    async def quarantine(self) -> AsyncIterator[Worker]:
        """A worker with no other job, so that its death names the culprit.

        Those who wait for it use the same process, for as long as it lives.
        """
        self._suspects += 1
        try:
            async with self._quarantine_turn:
                if self._quarantine is None or not self._quarantine.accepting:
                    self._quarantine = self._start()
                yield self._quarantine
        finally:
            self._suspects -= 1
            if self._quarantine and not self._suspects:
                self._quarantine.kill()

    def close(self) -> None:
        self._closed = True
        for worker in list(self._running.values()):
            worker.kill()
            worker.reap()

    def _start(self) -> Worker:
        if self._closed:
            raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, "the server is stopping")
        free = [cell for cell in range(1, len(self._cells)) if cell not in self._running]
        if not free:
            raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, "the workers are restarting", "try again")
        worker = Worker(self._config, self._cells, free[0], self._running, self._forget)
        self._running[free[0]] = worker
        return worker

    def _forget(self, worker: Worker) -> None:
        self._cells[worker.cell] = 0
        del self._running[worker.cell]


def _work(config: Config, cells: MutableSequence[int], cell: int, control: socket.socket) -> None:
    # A signal to the whole process group must not end the work that the front process drains.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)

    from jaxgraph.service.worker import Host  # only workers import JAX

    Host(config, Ledger(cells, cell, config.max_memory)).serve(control)
