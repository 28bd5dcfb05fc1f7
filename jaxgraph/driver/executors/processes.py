"""Child processes that answer each task on a case with its result. Importing this is quick."""

from __future__ import annotations

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

import psutil

from jaxgraph.driver.environment import size_thread_pool

ChildProcess = tuple[BaseProcess, Connection]

_spares: list[ChildProcess] = []


def start_ahead(module: str) -> None:
    """Have the next child import `module` now, while its parent does the same."""
    _spares.append(_start(module))


def new_child() -> ChildProcess:
    return _spares.pop() if _spares else _start(__name__)


def _start(module: str) -> ChildProcess:
    context = multiprocessing.get_context("spawn")  # JAX's threads do not survive a fork
    pipe, far_end = context.Pipe()
    process = context.Process(target=_serve, args=(module, far_end), daemon=True)
    with _deaf_to_ctrl_c():
        process.start()
    far_end.close()
    return process, pipe


@contextmanager
def _deaf_to_ctrl_c() -> Iterator[None]:
    """Ctrl-C is the parent's to handle. A process started meanwhile ignores it from birth."""
    if threading.current_thread() is not threading.main_thread():  # it may not set handlers
        yield
        return
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)


def _serve(module: str, pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    import_module(module)
    while True:
        try:
            task, case, threads = pipe.recv()
        except EOFError:
            return
        size_thread_pool(threads)
        pipe.send((task(case), psutil.Process().memory_info().rss))


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
