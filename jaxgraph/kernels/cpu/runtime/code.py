"""Generated code as something that XLA can call, for as long as a plan holds it."""

import ctypes
import functools
import hashlib
import os
import re
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from jaxgraph.kernels.cpu.runtime import jit, scheduler
from jaxgraph.kernels.cpu.target.description import Target
from jaxgraph.kernels.cpu.vector.pointer import LINE
from jaxgraph.kernels.step import CodeCache, uncached

FFI_TARGET = "jaxgraph"
_TASK = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)

_lock = threading.RLock()
_poisoners, _poisoners_lock = ctypes.c_int64(), threading.Lock()  # the handler reads the count
_live: "weakref.WeakValueDictionary[int, Code]" = weakref.WeakValueDictionary()


class Code:
    """One kernel. Its key is a hash of its content, so identical layers share it."""

    def __init__(self, key: int, text: str, target: Target, entry: Sequence[int]) -> None:
        self.key, self.text, self.target, self.entry = key, text, target, entry
        self.compile_ms = 0.0
        self.library: jit.Library | None = None
        self._ahead: Future[bytes] | None = None

    @staticmethod
    def of(text: str, target: Target, *entry: int) -> "Code":
        """`entry` is the scheduler's, from `TASKS` on."""
        digest = hashlib.sha256(repr((text, target.cpu, target.features, entry)).encode()).digest()
        key = int.from_bytes(digest[:8]) >> 1 or 1
        with _lock:
            code = _live.setdefault(key, Code(key, text, target, entry))
        if (submit := _submit.get()) and not (code.library or code._ahead):
            code._ahead = submit(code)
        return code

    def __reduce__(self) -> tuple[object, ...]:
        return Code.of, (self.text, self.target, *self.entry)

    def load(self, cache: CodeCache = uncached) -> bool:
        """Compile it and enter it in the table. False if that was done before."""
        with _lock:
            if self.library is not None:
                return False
            ahead, self._ahead = self._ahead, None
            object_code = ahead.result() if ahead else self.compile(cache)
            library = jit.Library(object_code, self.target)
            table = _table(self.target, cache)
            slots = ((self.key + n) % len(table) for n in range(len(table)))
            # An interrupted load may have left a row with this key, and without its code.
            row = table[next(slot for slot in slots if table[slot][scheduler.KEY] in (0, self.key))]
            row[scheduler.TASK_FUNCTION :] = [library.address("task"), *self.entry]
            row[scheduler.KEY], self.library = self.key, library
            weakref.finalize(self, row.__setitem__, scheduler.KEY, 0).atexit = False
            return True

    def compile(self, cache: CodeCache, on_parsed: Callable[[], None] = lambda: None) -> bytes:
        start = time.perf_counter()
        object_code = _object_code(self.text, self.target, cache, on_parsed)
        self.compile_ms = (time.perf_counter() - start) * 1e3
        return object_code

    def assembly(self) -> str:
        return jit.assembly(self.text, self.target)

    def call(
        self,
        results: Sequence[jax.ShapeDtypeStruct],
        operands: Sequence[jax.Array],
        aliases: dict[int, int] | None = None,
    ) -> Sequence[jax.Array]:
        self.load()
        launch = jax.ffi.ffi_call(FFI_TARGET, list(results), input_output_aliases=aliases)
        return launch(*operands, key=np.int64(self.key))

    def run(self, buffers: Sequence[NDArray[Any]]) -> None:
        """All its tasks, on this thread and without XLA. The outputs come first in `buffers`."""
        self.load()
        assert self.library
        task, (tasks, scratch_bytes, *_) = _TASK(self.library.address("task")), self.entry
        pointers = (ctypes.c_void_p * len(buffers))(*(array.ctypes.data for array in buffers))
        block = np.empty(scratch_bytes + 2 * LINE, np.uint8)
        scratch = block[-block.ctypes.data % LINE :]
        scratch[:LINE] = 0xFF  # it holds nothing from an earlier task
        address = scratch.ctypes.data
        for number in range(tasks):
            task(pointers, address, number)


_submit: ContextVar[Callable[[Code], Future[bytes]] | None] = ContextVar("submit", default=None)


@contextmanager
def compiling_ahead(threads: int, cache: CodeCache) -> Iterator[None]:
    """Meanwhile, other threads compile each kernel that this one writes, for `load` to find."""
    pool = ThreadPoolExecutor(threads + 1, "jaxgraph-compile")

    def submit(code: Code) -> Future[bytes]:
        """Were this thread to go on at once, each short call of LLVM would wait for the GIL."""
        is_under_way = threading.Event()
        future = pool.submit(code.compile, cache, is_under_way.set)
        future.add_done_callback(lambda _: is_under_way.set())
        is_under_way.wait()
        return future

    token = _submit.set(submit)
    try:
        yield
    finally:
        _submit.reset(token)
        pool.shutdown()


def _object_code(
    text: str, target: Target, cache: CodeCache, on_parsed: Callable[[], None] = lambda: None
) -> bytes:
    key = target.cpu, target.features, text
    return cache(key, lambda: jit.object_code(text, target, on_parsed))


def _keep_loaded() -> None:
    """Unloading takes LLVM's lock, which a forked child may have inherited as held."""
    for code in list(_live.values()):
        if code.library:
            code.library.keep_forever()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_keep_loaded)


@contextmanager
def poisoning() -> Iterator[None]:
    """Meanwhile, every kernel in the process spoils its results' memory before it starts."""
    with _poisoners_lock:
        _poisoners.value += 1
    try:
        yield
    finally:
        with _poisoners_lock:
            _poisoners.value -= 1


@functools.cache
def ffi_is_known() -> bool:
    """Whether this jaxlib lays out its call frames as the scheduler reads them."""
    header = Path(jax.ffi.include_dir()) / "xla/ffi/api/c_api.h"
    text = header.read_text() if header.exists() else ""
    version = [int(n) for n in re.findall(r"#define XLA_FFI_API_M\w+OR (\d+)", text)]
    major, least_minor = scheduler.FFI_VERSION
    return len(version) == 2 and version[0] == major and version[1] >= least_minor


_tables: list["ctypes.Array[ctypes.Array[ctypes.c_int64]]"] = []


def _table(target: Target, cache: CodeCache) -> "ctypes.Array[ctypes.Array[ctypes.c_int64]]":
    """The table of loaded kernels. The first use registers the handler, for good."""
    if not _tables:
        table = (ctypes.c_int64 * scheduler.ENTRY_WORDS * scheduler.TABLE_SLOTS)()
        object_code = _object_code(scheduler.scheduler_module(target.unit), target, cache)
        library = jit.Library(object_code, target)
        setup = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)
        if setup(library.address("setup"))(table, ctypes.byref(_poisoners)):
            raise MemoryError("no thread-local key is left for the kernels' scratch")
        handler = ctypes.c_void_p(library.address("handler"))
        jax.ffi.register_ffi_target(FFI_TARGET, jax.ffi.pycapsule(handler), platform="cpu")
        library.keep_forever()
        _tables.append(table)
    return _tables[0]
