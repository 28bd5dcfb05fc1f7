"""A worker process: it holds models, and does each job on the thread of the job's lane."""

import logging
import os
import pickle
import socket
import sys
import threading
import time
from contextlib import ExitStack, suppress
from functools import cached_property
from http import HTTPStatus
from typing import NoReturn

import jax
import numpy as np
import psutil

from jaxgraph.compiler import Options
from jaxgraph.compiler.devices import find_device
from jaxgraph.frontend.plugins import Plugin
from jaxgraph.graph import GraphError
from jaxgraph.graph.errors import blame
from jaxgraph.kernels.backends import share_cores
from jaxgraph.service.config import Config
from jaxgraph.service.documents import Reserve, inflate, parse
from jaxgraph.service.hosted import Hosted
from jaxgraph.service.inference import Response
from jaxgraph.service.inspection import inspect
from jaxgraph.service.ledger import Ledger
from jaxgraph.service.logs import start_logging
from jaxgraph.service.messages import LENGTHS, Job, Reply, Stored, frame
from jaxgraph.service.refusal import Refusal, flattened
from jaxgraph.service.store import read_stored
from jaxgraph.service.uploads import Upload, read_upload

log = logging.getLogger(__name__)

_ALIGNMENT = 64  # at which XLA reads a NumPy array in place
_CACHE_SHARES = 4  # a model evicts old signatures well before its worker has to be replaced
_QUICK_S = 0.001  # a job that ends sooner has compiled nothing
_SWITCH_INTERVAL_S = 0.0005  # a request takes the GIL several times, perhaps from a long trace


class Host:
    def __init__(self, config: Config, ledger: Ledger) -> None:
        start_logging()
        sys.setswitchinterval(_SWITCH_INTERVAL_S)
        # Each request runs on its own thread, and not behind others in XLA's one queue.
        jax.config.update("jax_cpu_enable_async_dispatch", False)
        self._config, self._ledger = config, ledger
        self._models: dict[int, Hosted] = {}
        self._process = psutil.Process()
        self._first_bytes = self._process.memory_info().rss

    @cached_property
    def _options(self) -> Options:
        """Only the operator chooses these, and so only the operator's plugins ever run."""
        config = self._config
        plugins = [Plugin.read(path) for path in config.plugins]
        for plugin in plugins:
            plugin.load()  # graphs may use its ops
        share = config.max_cache // _CACHE_SHARES
        return Options(**config.compile_options, extensions=plugins, cache_bytes=share)

    def serve(self, control: socket.socket) -> NoReturn:
        """Take lanes until the front process is gone."""
        try:
            while descriptors := socket.recv_fds(control, 1, 1)[1]:
                lane = socket.socket(fileno=descriptors[0])
                threading.Thread(target=self._attend, args=(lane,), daemon=True).start()
        finally:
            os._exit(0)

    def _attend(self, lane: socket.socket) -> None:
        with lane, suppress(EOFError, ConnectionError):
            while True:
                self._answer(lane)

    def _answer(self, lane: socket.socket) -> None:
        pickled, size = LENGTHS.unpack(_receive(lane, LENGTHS.size))
        job: Job = pickle.loads(_receive(lane, pickled))
        body = _receive(lane, size, aligned_at=job.json_size or 0)
        with ExitStack() as held:

            def reserve(count: int, what: str) -> None:
                held.enter_context(self._ledger.holding(count, what))

            start = time.perf_counter()
            try:
                response, refusal = self._do(job, body, reserve), None
            except Exception as error:
                response, refusal = Response([]), flattened(_as_refusal(error))
            outgrown = time.perf_counter() - start > _QUICK_S and self._is_outgrown()
            reply = Reply(refusal, response.json_size, outgrown)
            for piece in frame(reply, response.parts):
                lane.sendall(piece)

    def _do(self, job: Job, body: memoryview, reserve: Reserve) -> Response:
        if job.encoding:
            body = inflate(body, self._config.max_body, reserve)
        match job.action:
            case "infer":
                share_cores(job.busy_workers)
                return self._models[job.key].infer(body, job.json_size, reserve)
            case "explain" | "profile" | "bench":
                return inspect(job.action, self._models[job.key], parse(body, reserve), reserve)
            case "metadata":
                return Response.of(self._models[job.key].metadata())
            case "cache":
                return Response.of(self._models[job.key].cache())
            case "start":
                find_device(self._options.engine)
            case "load":
                upload = read_upload(parse(body, reserve), reserve)
                source = upload or job.source
                if isinstance(source, Stored):
                    source = self._read_stored(job.name, source, reserve)
                model = Hosted(job.name, source, self._options, self._ledger, reserve)
                self._ledger.add(model.nbytes)  # in place of what the load reserved
                self._models[job.key] = model
                return Response.of(upload is not None)
            case "drop":
                self._ledger.add(-self._models.pop(job.key).nbytes)
        return Response([])

    def _read_stored(self, name: str, stored: Stored, reserve: Reserve) -> Upload:
        reserve(stored.size, f"the stored upload of {name}")
        with blame(source=f"the stored upload of {name}"):
            body = read_stored(stored)
            data = (
                inflate(body.data, self._config.max_body, reserve) if body.encoding else body.data
            )
            if upload := read_upload(parse(data, reserve), reserve):
                return upload
            raise GraphError("it holds no graph", hint="upload it again, or unload it")

    def _is_outgrown(self) -> bool:
        """XLA, LLVM and JAX keep memory that no eviction frees, so the process is the bound."""
        needed = self._ledger.own + sum(m.first_compile_bytes for m in [*self._models.values()])
        grown = self._process.memory_info().rss - self._first_bytes - needed
        return grown > self._config.max_cache


def _as_refusal(error: Exception) -> GraphError:
    if isinstance(error, GraphError):
        return error
    if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
        return Refusal(HTTPStatus.SERVICE_UNAVAILABLE, "the machine is out of memory")
    log.error("internal error", exc_info=error)
    return Refusal(
        HTTPStatus.INTERNAL_SERVER_ERROR,
        f"internal error ({type(error).__name__})",
        "the server's log has the details",
    )


def _receive(lane: socket.socket, size: int, aligned_at: int | None = None) -> memoryview:
    """`size` bytes, placed so that the one at `aligned_at` starts a cache line."""
    if aligned_at is None:
        buffer = memoryview(bytearray(size))
    else:
        room = np.empty(size + _ALIGNMENT, np.uint8)
        start = -(room.ctypes.data + aligned_at) % _ALIGNMENT
        buffer = room[start : start + size].data
    filled = 0
    while filled < size:
        if not (count := lane.recv_into(buffer[filled:], 0, socket.MSG_WAITALL)):
            raise EOFError
        filled += count
    return buffer
