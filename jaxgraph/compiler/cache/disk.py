"""Keep what was compiled in files, so that the next process need not compile it again.

Entries are code that will run, so the folder and each entry are used only if nobody else can write
to them.
"""

import contextlib
import functools
import hashlib
import os
import platform
import stat
import sys
import threading
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import jax
import jaxlib
import llvmlite
import llvmlite.binding as llvm
import numpy as np

from jaxgraph.graph import GraphError
from jaxgraph.graph.files import replacing_privately

T = TypeVar("T")

DEFAULT_MEGABYTES = 512
_SUFFIX = ".jaxgraph"  # no other file in the folder is ever deleted
_SLACK = 16  # the folder is trimmed whenever this fraction of its limit has been written


class DiskCache:
    """With no folder, it only builds. A failure to read or write costs a compile, no more."""

    def __init__(self, folder: Path | None = None, limit: int = 0) -> None:
        self.folder, self.limit = folder, limit
        self.hits = self.misses = 0
        self._lock = threading.Lock()
        self._unchecked_bytes = limit

    def fetch(
        self,
        describe: Callable[[], object],
        build: Callable[[], T],
        dump: Callable[[T], bytes],
        load: Callable[[bytes], T],
    ) -> T:
        """What `build` gives. The repr of what `describe` gives must determine that entirely."""
        if self.folder is None:
            return build()
        name = hashlib.sha256(repr((_toolchain(), describe())).encode()).hexdigest()
        path = self.folder / (name + _SUFFIX)
        with contextlib.suppress(Exception):  # missing, damaged, or refused by its loader
            value = load(_read(path))
            with self._lock:
                self.hits += 1
            return value
        value = build()
        with self._lock:
            self.misses += 1
        with contextlib.suppress(Exception):  # a full disk, or code that cannot be saved
            self._write(path, dump(value))
        return value

    def _write(self, path: Path, content: bytes) -> None:
        with replacing_privately(path, _SUFFIX) as file:
            file.write(_seal(path, content) + content)
        with self._lock:
            self._unchecked_bytes += len(content)
            if self._unchecked_bytes >= self.limit // _SLACK:
                self._unchecked_bytes = 0
                _trim(path.parent, self.limit - self.limit // _SLACK)


NO_CACHE = DiskCache()


def user_cache() -> DiskCache:
    """The cache that JAXGRAPH_CACHE_DIR and JAXGRAPH_CACHE_MB describe."""
    megabytes = os.environ.get("JAXGRAPH_CACHE_MB") or str(DEFAULT_MEGABYTES)
    if not megabytes.isdecimal():
        raise GraphError(f"JAXGRAPH_CACHE_MB is {megabytes!r}", hint="give a whole number")
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "jaxgraph")
    return _open(Path(os.environ.get("JAXGRAPH_CACHE_DIR") or usual), int(megabytes) << 20)


@functools.cache
def source_digest(pattern: str = "*.py") -> str:
    """Changes with any edit to these files of jaxgraph, which its version number does not."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[2].rglob(pattern)):
        digest.update(path.read_bytes())
    return digest.hexdigest()


@functools.cache
def _open(folder: Path, limit: int) -> DiskCache:
    if not limit:
        return NO_CACHE
    try:
        folder = folder.expanduser().resolve()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if _others_can_write(folder.stat()):
            raise PermissionError("other users can write to it")
    except (OSError, RuntimeError) as error:
        warnings.warn(f"the disk cache {folder} is not used: {error}", stacklevel=1)
        return NO_CACHE
    return DiskCache(folder, limit)


@functools.cache
def _toolchain() -> tuple[str, ...]:
    return (
        *(module.__version__ for module in (jax, jaxlib, llvmlite, np)),
        sys.version,
        platform.machine(),
        llvm.get_host_cpu_name(),
        llvm.get_host_cpu_features().flatten(),
        os.environ.get("XLA_FLAGS", ""),
    )


def _seal(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()


def _others_can_write(status: os.stat_result) -> bool:
    return os.name == "posix" and (status.st_uid != os.getuid() or bool(status.st_mode & 0o022))


def _open_entry(path: str, flags: int) -> int:
    """Neither follow a link nor wait at a pipe."""
    return os.open(path, flags | (os.O_NOFOLLOW | os.O_NONBLOCK if os.name == "posix" else 0))


def _read(path: Path) -> bytes:
    with open(path, "rb", opener=_open_entry) as file:
        status = os.fstat(file.fileno())
        if _others_can_write(status) or not stat.S_ISREG(status.st_mode) or status.st_nlink > 1:
            raise PermissionError(path)
        seal, content = file.read(hashlib.sha256().digest_size), file.read()
    if seal != _seal(path, content):
        raise ValueError(f"{path} is damaged")
    with contextlib.suppress(OSError):
        os.utime(path)
    return content


def _trim(folder: Path, limit: int) -> None:
    """Delete the entries that have lain unused for longest. Other processes may do so too."""
    entries = []
    for path in folder.glob(f"*{_SUFFIX}"):
        with contextlib.suppress(FileNotFoundError):
            status = path.lstat()
            entries.append((status.st_mtime_ns, status.st_size, path))
    for _, size, path in sorted(entries, reverse=True):
        limit -= size
        if limit < 0:
            path.unlink(missing_ok=True)
