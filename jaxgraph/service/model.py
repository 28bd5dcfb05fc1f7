"""A model as the front process knows it: enough to load it again in any worker."""

import asyncio
import itertools
import json
import logging
from http import HTTPStatus
from weakref import WeakSet

from jaxgraph.service.messages import Action, Body, Files, Job, Stored
from jaxgraph.service.pool import Answer, Pool, Worker, WorkerLost
from jaxgraph.service.refusal import Refusal, flattened
from jaxgraph.service.statistics import Statistics

log = logging.getLogger(__name__)

_SHARED_ATTEMPTS = 2
_keys = itertools.count(1)
NO_BODY = Body()


class Model:
    """One load of one model: from an upload in the body of a load `request`, or else `source`."""

    def __init__(
        self, pool: Pool, name: str, source: Files | Stored | None, request: Body = NO_BODY
    ) -> None:
        self.name, self.source, self.request = name, source, request
        self.request_has_upload, self.statistics = False, Statistics()
        self._pool, self._key = pool, next(_keys)
        self._metadata: dict[str, object] | None = None
        self._failure: tuple[HTTPStatus, str] | None = None
        self._worker: Worker | None = None
        self._quarantines: WeakSet[Worker] = WeakSet()  # those that have loaded it
        self._loading, self._unused, self._users = asyncio.Lock(), asyncio.Event(), 0

    @property
    def pid(self) -> int | None:
        return self._worker.pid if self._worker and self._worker.accepting else None

    @property
    def loaded(self) -> bool:
        return self._metadata is not None

    async def metadata(self) -> dict[str, object]:
        """Loads the model if need be."""
        if self._metadata is None:
            answer = await self.call("metadata", NO_BODY)
            self._metadata = json.loads(bytes(answer.payload))
        return self._metadata

    async def call(self, action: Action, body: Body) -> Answer:
        self._users += 1
        try:
            return await self._call_with_retries(Job(action, self._key), body)
        finally:
            self._users -= 1
            if not self._users:
                self._unused.set()

    async def call_alone(self, action: Action, body: Body) -> Answer:
        async with self._pool.alone() as worker:
            await self._load(worker)
            return await worker.call(Job(action, self._key), body)

    async def close(self) -> None:
        """Free the worker's copy, once the requests in progress have ended."""
        while self._users:
            self._unused.clear()
            await self._unused.wait()
        if (worker := self._worker) and worker.accepting:
            worker.models -= 1
            try:
                await worker.call(Job("drop", self._key), NO_BODY)
            except Refusal as error:
                worker.retire(f"it could not drop a model: {error}")

    async def _call_with_retries(self, job: Job, body: Body) -> Answer:
        """Any job in a worker that died may be to blame, or none, as when it was killed.

        So they all run again in its replacement. If that dies too, they take turns in quarantine,
        where only the guilty fail.
        """
        for _ in range(_SHARED_ATTEMPTS):
            try:
                return await (await self._placed()).call(job, body)
            except WorkerLost as lost:
                if lost.jobs == 1:  # the only suspect must not endanger others again
                    break
        async with self._pool.quarantine() as worker:
            if worker not in self._quarantines:
                await self._load(worker)
                self._quarantines.add(worker)
            return await worker.call(job, body)

    async def _placed(self) -> Worker:
        async with self._loading:
            if self._worker is None or not self._worker.accepting:
                worker = self._pool.choose()
                worker.models += 1
                try:
                    await self._load(worker)
                except BaseException:
                    worker.models -= 1
                    raise
                self._worker = worker
            return self._worker

    async def _load(self, worker: Worker) -> None:
        if self._failure:
            raise Refusal(*self._failure)
        try:
            answer = await worker.call(Job("load", self._key, self.name, self.source), self.request)
        except Refusal as error:
            if error.status < HTTPStatus.INTERNAL_SERVER_ERROR:  # the same files would fail again
                self._failure = flattened(error)
                log.warning("cannot load %s: %s", self.name, error)
            raise
        self.request_has_upload = json.loads(bytes(answer.payload))
