"""Weights that stay in their file, and count as this process's memory only while they are read."""

import mmap
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from jaxgraph.graph.errors import GraphError

_GRANULE = 2 << 20  # the system may map this much around a page that is touched


class _MappedFile(mmap.mmap):
    path: Path
    status: os.stat_result


def map_file(path: Path) -> memoryview:
    """Read-only. The file must not be empty."""
    with path.open("rb") as file:
        mapped = _MappedFile(file.fileno(), 0, access=mmap.ACCESS_READ)
        mapped.path, mapped.status = path.resolve(), os.fstat(file.fileno())
    return memoryview(mapped)


def release_pages(data: Any) -> None:
    """If an array or a memoryview lies in a mapped file. A later read fetches them again."""
    if (file := _file_of(data)) is not None and hasattr(mmap, "MADV_DONTNEED"):
        base = np.frombuffer(file, np.uint8).ctypes.data
        low, high = np.lib.array_utils.byte_bounds(np.asarray(data))
        start = max(0, low - low % _GRANULE - base)
        with suppress(OSError, ValueError):  # locked memory, or an empty array at the end
            file.madvise(mmap.MADV_DONTNEED, start, high + -high % _GRANULE - base - start)


def require_unchanged(arrays: Iterable[Any]) -> None:
    """Reading a file that was rewritten would give other weights, or end the process."""
    for file in {id(file): file for file in map(_file_of, arrays) if file is not None}.values():
        try:
            now, then = file.path.stat(), file.status
        except OSError:  # a mapping outlasts the file's name
            continue
        is_same = (now.st_size, now.st_mtime_ns) == (then.st_size, then.st_mtime_ns)
        if os.path.samestat(now, then) and not is_same:
            raise GraphError(
                f"{file.path} has changed since its weights were mapped",
                hint="load it again; to replace a model in use, rename a new file over it",
            )


def _file_of(data: Any) -> _MappedFile | None:
    while isinstance(data, np.ndarray | memoryview):
        data = data.obj if isinstance(data, memoryview) else data.base
    return data if isinstance(data, _MappedFile) else None
