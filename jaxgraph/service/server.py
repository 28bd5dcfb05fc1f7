"""Listen, serve until a signal comes, and drain."""

import asyncio
import ctypes
import logging
import platform
import resource
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import uvicorn
import uvloop

from jaxgraph.driver.environment import available_bytes
from jaxgraph.graph import GraphError
from jaxgraph.service.access import require_token
from jaxgraph.service.app import App
from jaxgraph.service.bodies import PATIENCE_S
from jaxgraph.service.config import Config
from jaxgraph.service.connection import Connection
from jaxgraph.service.folder import Folder
from jaxgraph.service.logs import start_logging
from jaxgraph.service.messages import Job
from jaxgraph.service.model import NO_BODY
from jaxgraph.service.pool import Pool
from jaxgraph.service.repository import Repository
from jaxgraph.service.store import Store

log = logging.getLogger(__name__)

_MAX_HEAD_BYTES = 64 << 10
_KEEP_ALIVE_S = 120
_OPEN_FILES = 10_240
_MALLOC_THRESHOLDS = {-1: 64 << 20, -3: 32 << 20}  # M_TRIM_THRESHOLD, M_MMAP_THRESHOLD


def serve(config: Config, announce: Callable[[str, int], None]) -> None:
    """Take over the process. `announce` gets the URL and the number of models, once it is up."""
    config = replace(config, max_memory=config.max_memory or available_bytes() // 2)
    folder, store = Folder(config.folder), Store(config)
    with listen(config) as listener:
        start_logging()
        log.info("uploads are kept in %s", store.path)
        _allow_open_files()
        _keep_freed_memory()
        uvloop.run(_serve(config, folder, store, listener, announce))


def listen(config: Config) -> socket.socket:
    """The address that is checked is the very one that is bound."""
    try:
        found = socket.getaddrinfo(config.host, config.port, type=socket.SOCK_STREAM)
        family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        require_token(str(address[0]), config.token)
        return socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
    except (OSError, UnicodeError) as error:
        raise GraphError(
            f"cannot listen at {config.host!r}, port {config.port}: {error}",
            hint="choose another --host or --port; port 0 takes a free one",
        ) from None


async def _serve(
    config: Config,
    folder: Folder,
    store: Store,
    listener: socket.socket,
    announce: Callable[[str, int], None],
) -> None:
    pool = Pool(config)
    repository = Repository(config, folder, store, pool)
    server = uvicorn.Server(
        uvicorn.Config(
            App(config, repository, pool),
            http=Connection,
            h11_max_incomplete_event_size=_MAX_HEAD_BYTES,
            ws="none",
            lifespan="off",
            proxy_headers=False,
            server_header=False,
            log_config=None,
            access_log=config.access_log,
            timeout_keep_alive=_KEEP_ALIVE_S,
            timeout_graceful_shutdown=round(config.timeout_s + PATIENCE_S)
            if config.timeout_s
            else None,
        )
    )
    # Uvicorn raises the signal again after draining. With this handler, that ends in status 0.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, server.handle_exit)
    try:
        await pool.choose().call(Job("start"), NO_BODY)  # refuses an engine that is not there
        preloading = asyncio.create_task(repository.index())
        host, port = listener.getsockname()[:2]
        announce(f"http://{f'[{host}]' if ':' in host else host}:{port}", len(repository.names()))
        await server.serve([listener])
        preloading.cancel()
    finally:
        pool.close()
    # After a second Ctrl-C there are requests left. Let them report that their workers are gone.
    await asyncio.wait([preloading, *server.server_state.tasks], timeout=1)


def _keep_freed_memory() -> None:
    """By default glibc returns each body's pages, and the next request faults them in again."""
    if platform.libc_ver()[0] == "glibc":
        for option, size in _MALLOC_THRESHOLDS.items():
            ctypes.CDLL(None).mallopt(option, size)


def _allow_open_files() -> None:
    """Each request in progress takes two sockets, and the usual soft limit is 256 or 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
