"""Generated code as something that XLA can call, for as long as a plan holds it."""

import ctypes
import functools
import hashlib
import os
import re
import sys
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

from jaxgraph.kernels.cpu.runtime import handler, jit, scheduler
from jaxgraph.kernels.cpu.target.description import Target
from jaxgraph.kernels.cpu.vector.pointer import LINE
from jaxgraph.kernels.step import CodeCache, uncached

FFI_TARGET = "jaxgraph"
_TASK = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)

_lock = threading.RLock()
_settings, _poisoners_lock = (ctypes.c_int64 * scheduler.SETTING_WORDS)(), threading.Lock()
_settings[scheduler.MOST_THREADS] = sys.maxsize
_live: "weakref.WeakValueDictionary[int, Code]" = weakref.WeakValueDictionary()
_modules: "weakref.WeakValueDictionary[bytes, _Module]" = weakref.WeakValueDictionary()


class _Module:
    """One text and its object code, which kernels that differ only in their data share."""

    def __init__(self, text: str, target: Target) -> None:
        self.text, self.target = text, target
        self.compile_ms = 0.0
        self.ahead: Future[bytes] | None = None
        self.object_code: bytes | None = None

    def compile(self, cache: CodeCache, on_parsed: Callable[[], None] = lambda: None) -> bytes:
        start = time.perf_counter()
        object_code = _object_code(self.text, self.target, cache, on_parsed)
        self.compile_ms = (time.perf_counter() - start) * 1e3
        return object_code

    def compiled(self, cache: CodeCache) -> bytes:
        if self.object_code is None:
            ahead, self.ahead = self.ahead, None
            self.object_code = ahead.result() if ahead else self.compile(cache)
        return self.object_code


class Code:
    """One kernel. Its key is a hash of its content, so identical layers share it."""

    def __init__(self, key: int, module: _Module, entry: Sequence[int], data: bytes) -> None:
        self.key, self.text, self.target = key, module.text, module.target
        self._module, self.entry, self.data = module, entry, data
        self.compile_ms = 0.0
        self.library: jit.Library | None = None

    @staticmethod
    def of(text: str, target: Target, *entry: int, data: bytes = b"") -> "Code":
        """`entry` is the scheduler's, from `TASKS` on. `data` fills the global `jit.DATA`."""
        name = hashlib.sha256(f"{target.cpu} {target.features} {text}".encode()).digest()
        digest = hashlib.sha256(name + repr(entry).encode() + data).digest()
        key = int.from_bytes(digest[:8]) >> 1 or 1
        with _lock:
            module = _modules.setdefault(name, _Module(text, target))
            code = _live.setdefault(key, Code(key, module, entry, data))
        if (submit := _submit.get()) and not (module.object_code or module.ahead):
            module.ahead = submit(module)
        return code

    def __reduce__(self) -> tuple[object, ...]:
        return functools.partial(Code.of, data=self.data), (self.text, self.target, *self.entry)

    def load(self, cache: CodeCache = uncached) -> bool:
        """Compile it and enter it in the table. False if that was done before."""
        with _lock:
            if self.library is not None:
                return False
            is_first = self._module.object_code is None
            library = jit.Library(self._module.compiled(cache), self.target, self.data)
            self.compile_ms = self._module.compile_ms if is_first else 0.0
            table = _table(self.target, cache)
            slots = ((self.key + n) % len(table) for n in range(len(table)))
            # An interrupted load may have left a row with this key, and without its code.
            row = table[next(slot for slot in slots if table[slot][scheduler.KEY] in (0, self.key))]
            row[scheduler.TASK_FUNCTION :] = [library.address("task"), *self.entry]
            row[scheduler.KEY], self.library = self.key, library
            weakref.finalize(self, row.__setitem__, scheduler.KEY, 0).atexit = False
            return True

    def load_for_trace(self) -> None:
        if not _loads_later.get():
            self.load()

    def assembly(self) -> str:
        return jit.assembly(self.text, self.target)

    def call(
        self,
        results: Sequence[jax.ShapeDtypeStruct],
        operands: Sequence[jax.Array],
        aliases: dict[int, int] | None = None,
    ) -> Sequence[jax.Array]:
        self.load_for_trace()
        launch = jax.ffi.ffi_call(FFI_TARGET, list(results), input_output_aliases=aliases)
        return launch(*operands, key=np.int64(self.key))

    def task_function(self) -> Callable[..., Any]:
        """It takes the addresses of the buffers' list and of the scratch, and a task's number."""
        self.load()
        assert self.library
        return _TASK(self.library.address("task"))

    def run(self, buffers: Sequence[NDArray[Any]]) -> None:
        """All its tasks, on this thread and without XLA. The outputs come first in `buffers`."""
        task, (tasks, scratch_bytes, *_) = self.task_function(), self.entry
        pointers = (ctypes.c_void_p * len(buffers))(*(array.ctypes.data for array in buffers))
        block = np.empty(scratch_bytes + 2 * LINE, np.uint8)
        scratch = block[-block.ctypes.data % LINE :]
        scratch[:LINE] = 0xFF  # it holds nothing from an earlier task
        address = scratch.ctypes.data
        for number in range(tasks):
            task(pointers, address, number)


_submit: ContextVar[Callable[[_Module], Future[bytes]] | None] = ContextVar("submit", default=None)


@contextmanager
def compiling_ahead(threads: int, cache: CodeCache) -> Iterator[None]:
    """Meanwhile, other threads compile each kernel that this one writes, for `load` to find."""
    pool = ThreadPoolExecutor(threads + 1, "jaxgraph-compile")

    def submit(module: _Module) -> Future[bytes]:
        """Were this thread to go on at once, each short call of LLVM would wait for the GIL."""
        is_under_way = threading.Event()
        future = pool.submit(module.compile, cache, is_under_way.set)
        future.add_done_callback(lambda _: is_under_way.set())
        is_under_way.wait()
        return future

    token = _submit.set(submit)
    try:
        yield
    finally:
        _submit.reset(token)
        pool.shutdown(wait=False)


_loads_later = ContextVar("loads_later", default=False)


@contextmanager
def loading_later(target: Target, cache: CodeCache) -> Iterator[None]:
    """Meanwhile, tracing a kernel leaves `load` to the caller."""
    with _lock:
        _table(target, cache)  # XLA looks for the handler as it compiles
    token = _loads_later.set(True)
    try:
        yield
    finally:
        _loads_later.reset(token)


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
        _settings[scheduler.POISONING] += 1
    try:
        yield
    finally:
        with _poisoners_lock:
            _settings[scheduler.POISONING] -= 1


def limit_threads(count: int) -> None:
    """From now on, no launch in this process takes more, whatever it was planned for."""
    _settings[scheduler.MOST_THREADS] = max(count, 1)


@functools.cache
def ffi_is_known() -> bool:
    """Whether this jaxlib lays out its call frames as the scheduler reads them."""
    header = Path(jax.ffi.include_dir()) / "xla/ffi/api/c_api.h"
    text = header.read_text() if header.exists() else ""
    version = [int(n) for n in re.findall(r"#define XLA_FFI_API_M\w+OR (\d+)", text)]
    major, least_minor = handler.FFI_VERSION
    return len(version) == 2 and version[0] == major and version[1] >= least_minor


_tables: list["ctypes.Array[ctypes.Array[ctypes.c_int64]]"] = []


def _table(target: Target, cache: CodeCache) -> "ctypes.Array[ctypes.Array[ctypes.c_int64]]":
    """The table of loaded kernels. The first use registers the handler, for good."""
    if not _tables:
        table = (ctypes.c_int64 * scheduler.ENTRY_WORDS * scheduler.TABLE_SLOTS)()
        object_code = _object_code(handler.handler_module(target.unit), target, cache)
        library = jit.Library(object_code, target)
        setup = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)
        if setup(library.address("setup"))(table, _settings):
            raise MemoryError("no thread-local key is left for the kernels' scratch")
        address = ctypes.c_void_p(library.address("handler"))
        jax.ffi.register_ffi_target(FFI_TARGET, jax.ffi.pycapsule(address), platform="cpu")
        library.keep_forever()
        _tables.append(table)
    return _tables[0]
