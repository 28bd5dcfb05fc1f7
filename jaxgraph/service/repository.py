"""Which models there are: those in the folder and in the store of uploads, as they are now."""

import asyncio
import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus

from jaxgraph.graph import GraphError
from jaxgraph.graph.errors import suggest
from jaxgraph.service.config import VERSION, Config
from jaxgraph.service.folder import Folder, require_name
from jaxgraph.service.messages import Body, Files, Stored
from jaxgraph.service.model import NO_BODY, Model
from jaxgraph.service.pool import Pool
from jaxgraph.service.refusal import Refusal, mebibytes
from jaxgraph.service.store import Store

log = logging.getLogger(__name__)

MAX_UPLOADS = 1000
QUEUES = 4  # how many models may have a full queue at once


class Repository:
    def __init__(self, config: Config, folder: Folder, store: Store, pool: Pool) -> None:
        self._config, self._folder, self._store, self._pool = config, folder, store, pool
        self._models: dict[str, Model] = {}
        self._unloaded: set[str] = set()
        self._hidden: dict[str, Files | None] = {}  # what each upload was last seen to hide
        self._queued: Counter[str] = Counter()
        self._closing: set[asyncio.Task[None]] = set()
        self._indexing = asyncio.Semaphore(config.workers)

    @property
    def requests(self) -> int:
        return self._queued.total()

    def names(self) -> list[str]:
        return sorted({*self._folder.names(), *self._store.names()})

    def get(self, name: str) -> Model:
        """Use the model before the next `await`: it may be replaced at any of them."""
        source = self._store.find(name) or self._folder.find(name)
        if source is None:
            self._replace(name, None)
            raise self._unknown(name)
        if self._is_unloaded(name):
            raise Refusal(HTTPStatus.BAD_REQUEST, f"model {name} is unloaded", "load it first")
        model = self._models.get(name)
        if model is None or model.source != source:
            self._replace(name, model := Model(self._pool, name, source))
        if isinstance(source, Stored):
            self._log_hidden_files(name)
        return model

    @contextmanager
    def queued(self, name: str) -> Iterator[None]:
        """Each model has a queue of its own, so that a slow one cannot shut out the others."""
        limit = self._config.max_queue
        if self._queued[name] >= limit or self.requests >= QUEUES * limit:
            raise Refusal(
                HTTPStatus.SERVICE_UNAVAILABLE,
                f"the queue is full: {self._queued[name]} requests are in progress for {name}, "
                f"and {self.requests} in all",
                "try again, or raise the server's --max-queue",
            )
        self._queued[name] += 1
        try:
            yield
        finally:
            self._queued[name] -= 1
            if not self._queued[name]:
                del self._queued[name]

    async def metadata(self, name: str) -> dict[str, object]:
        model = self.get(name)
        if model.loaded:  # a full queue does not make a model unready
            return await model.metadata()
        with self.queued(name):
            return await model.metadata()

    async def index(self) -> list[dict[str, str]]:
        """The state of every model, which loads those that nobody has asked for yet."""
        names = self.names()
        for name in self._models.keys() - set(names):
            self._replace(name, None)
        return await asyncio.gather(*map(self._state, names))

    async def load(self, name: str, request: Body) -> None:
        """Load or reload a model. The one before it serves on unless and until that succeeds."""
        require_name(name)
        try:
            files = self._folder.find(name)
        except GraphError:
            if not request.size:
                raise
            files = None  # an upload needs nothing from the folder
        source = files or self._store.find(name)
        if source is None and not request.size:
            raise self._unknown(name)
        model = Model(self._pool, name, source, request)
        try:
            with self.queued(name):
                await model.metadata()
                if model.request_has_upload:
                    self._require_room_for_upload(name, request.size)
                    model.source = await asyncio.to_thread(self._store.save, name, request)
                elif files:
                    self._store.delete(name)
        except BaseException:
            self._close(model)
            raise
        model.request = NO_BODY
        self._unloaded.discard(name)
        self._replace(name, model)
        if isinstance(model.source, Stored):
            self._log_hidden_files(name)

    def unload(self, name: str) -> None:
        """Delete an upload, and stop serving a model in the folder, whose files stay."""
        require_name(name)
        if name not in self.names():
            raise self._unknown(name)
        self._store.delete(name)
        self._replace(name, None)
        if name in self._folder.names():
            self._unloaded.add(name)
        log.info("unloaded %s", name)

    def _is_unloaded(self, name: str) -> bool:
        """Another server that shares the store may have taken an upload since."""
        return name in self._unloaded and not self._store.find(name)

    async def _state(self, name: str) -> dict[str, str]:
        entry = {"name": name, "version": VERSION, "state": "READY", "reason": ""}
        if self._is_unloaded(name):
            return entry | {"state": "UNAVAILABLE", "reason": "unloaded"}
        try:
            async with self._indexing:
                await self.metadata(name)
        except GraphError as error:
            return entry | {"state": "UNAVAILABLE", "reason": str(error)}
        return entry

    def _replace(self, name: str, model: Model | None) -> None:
        self._hidden.pop(name, None)
        if old := self._models.pop(name, None):
            self._close(old)
        if model:
            self._models[name] = model
            origin = "its upload" if isinstance(model.source, Stored) else "the folder"
            log.info("serving %s from %s", name, origin)

    def _close(self, model: Model) -> None:
        task = asyncio.create_task(model.close())
        self._closing.add(task)
        task.add_done_callback(self._closing.discard)

    def _log_hidden_files(self, name: str) -> None:
        """Once, and again after each edit: whoever made it expects it to be served."""
        with suppress(GraphError):  # an upload needs nothing from the folder
            files = self._folder.find(name)
            if files and files != self._hidden.get(name):
                log.warning("an upload hides %s; a plain load serves the file", files.graph)
            self._hidden[name] = files

    def _require_room_for_upload(self, name: str, size: int) -> None:
        others = [self._store.find(other) for other in self._store.names() if other != name]
        total, limit = size + sum(each.size for each in others if each), self._config.max_memory
        if len(others) >= MAX_UPLOADS or total > limit:
            raise Refusal(
                HTTPStatus.SERVICE_UNAVAILABLE,
                f"that would make {len(others) + 1:,} uploads of {mebibytes(total)}; "
                f"the limits are {MAX_UPLOADS:,} and {mebibytes(limit)}",
                "unload one",
            )

    def _unknown(self, name: str) -> Refusal:
        hint = suggest(name, self.names()) or "POST /v2/repository/index lists the models"
        return Refusal(HTTPStatus.NOT_FOUND, f"unknown model {name}", hint)
