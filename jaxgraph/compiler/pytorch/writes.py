"""Notice any write to a span of memory.

A tensor's version counter will not do. It misses writes through `.data`, NumPy or DLPack, batch
norm's updates of its statistics, and other processes, and an inference tensor has none. Comparing
with a copy misses nothing, but can take as long as the model. So where Linux can tell which pages
have been written, from 6.7 on, only what lies outside whole pages is compared.
See "Pagemap Scan IOCTL" in the kernel's admin-guide/mm/pagemap.rst.
"""

import contextlib
import ctypes
import functools
import mmap
import os
import platform
import struct
import sys
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path

TRACKED_BYTES = 64 << 10  # below this, comparing is as quick as asking the kernel

# From linux/userfaultfd.h and linux/fs.h.
_USERFAULTFD = {"x86_64": 323, "aarch64": 282}
_USER_MODE_ONLY, _API_VERSION, _WP_UNPOPULATED, _WP_ASYNC = 1, 0xAA, 1 << 13, 1 << 15
_API, _REGISTER, _UNREGISTER, _WRITEPROTECT = 0xC018AA3F, 0xC020AA00, 0x8010AA01, 0xC018AA06
_REGISTER_MODE_WP, _WRITEPROTECT_MODE_WP = 2, 1
_PAGEMAP_SCAN, _CHECK_WPASYNC, _PAGE_IS_WRITTEN = 0xC0606610, 2, 2


class Watch:
    """Holds no reference to the memory, and reads it only when told that it is still in use."""

    def __init__(self, address: int, size: int, pages: "_Pages | None") -> None:
        self._address, self._pages = address, pages
        end = address + size
        spans = [(address, pages.start), (pages.end, end)] if pages else [(address, end)]
        views = [(ctypes.c_char * (b - a)).from_address(a) for a, b in spans if b > a]
        # Unlike a memoryview, a bytearray compares with `memcmp`.
        self._copies = [(bytearray(view), memoryview(view)) for view in views]

    def has_changed(self, address: int) -> bool:
        """`address` is where the data lies now. Writing equal values may count as a change."""
        if address != self._address or (self._pages and self._pages.written()):
            return True
        return any(copy != view for copy, view in self._copies)


def watch(spans: Sequence[tuple[int, int]]) -> list[Watch]:
    """A watch for each address and size."""
    tracker = _tracker(os.getpid()) if any(size >= TRACKED_BYTES for _, size in spans) else None
    shared = _shared_mappings() if tracker else []
    watches = []
    for address, size in spans:
        start, end = address + -address % mmap.PAGESIZE, address + size
        end -= end % mmap.PAGESIZE
        is_private = not any(a < end and start < b for a, b in shared)
        pages = (
            tracker.track(start, end) if tracker and size >= TRACKED_BYTES and is_private else None
        )
        watches.append(Watch(address, size, pages))
    return watches


def _shared_mappings() -> list[tuple[int, ...]]:
    """Writes to these need not pass through this process's page tables."""
    rows = (line.split() for line in Path("/proc/self/maps").read_bytes().splitlines())
    return [tuple(int(x, 16) for x in row[0].split(b"-")) for row in rows if row[1].endswith(b"s")]


def _words(*values: int) -> bytearray:
    return bytearray(struct.pack(f"{len(values)}Q", *values))


def _ioctl(descriptor: int, request: int, argument: bytearray) -> int:
    import fcntl  # which Windows lacks

    return int(fcntl.ioctl(descriptor, request, argument))


class _Pages:
    """Whole pages under write protection, which the kernel itself lifts at the first write."""

    def __init__(self, pagemap: int, start: int, end: int) -> None:
        self.start, self.end, self._pagemap, self._written = start, end, pagemap, False
        self._found = (ctypes.c_uint64 * 3)()
        found, wanted = ctypes.addressof(self._found), _PAGE_IS_WRITTEN
        self._scan = _words(96, _CHECK_WPASYNC, start, end, 0, found, 1, 1, 0, wanted, 0, wanted)

    def written(self) -> bool:
        try:
            if _ioctl(self._pagemap, _PAGEMAP_SCAN, self._scan):
                self._written = True
        except OSError:  # the memory has been mapped anew
            self._written = True
        return self._written


class _Tracker:
    def __init__(self, faults: int, pagemap: int) -> None:
        self._faults, self._pagemap, self._process = faults, pagemap, os.getpid()
        self._live: weakref.WeakSet[_Pages] = weakref.WeakSet()
        self._lock = threading.RLock()

    def track(self, start: int, end: int) -> _Pages | None:
        with self._lock:
            for other in self._overlapping(start, end):  # protecting anew hides earlier writes
                other.written()
            pages = _Pages(self._pagemap, start, end)
            self._live.add(pages)
            weakref.finalize(pages, self._release, start, end).atexit = False
            try:
                _ioctl(self._faults, _REGISTER, _words(start, end - start, _REGISTER_MODE_WP, 0))
                _ioctl(
                    self._faults, _WRITEPROTECT, _words(start, end - start, _WRITEPROTECT_MODE_WP)
                )
            except OSError:
                return None
            return None if pages.written() else pages

    def _release(self, start: int, end: int) -> None:
        if os.getpid() != self._process:  # a forked child's descriptor still means its parent
            return
        with self._lock, contextlib.suppress(OSError):
            if not self._overlapping(start, end):
                _ioctl(self._faults, _UNREGISTER, _words(start, end - start))

    def _overlapping(self, start: int, end: int) -> list[_Pages]:
        return [pages for pages in self._live if pages.start < end and start < pages.end]


@functools.cache
def _tracker(process: int) -> _Tracker | None:
    """None if the kernel is too old, or a sandbox does not allow it."""
    if sys.platform != "linux" or (call := _USERFAULTFD.get(platform.machine())) is None:
        return None
    faults = ctypes.CDLL(None).syscall(call, os.O_CLOEXEC | _USER_MODE_ONLY)
    if faults < 0:
        return None
    try:
        _ioctl(faults, _API, _words(_API_VERSION, _WP_ASYNC | _WP_UNPOPULATED, 0))
        return _Tracker(faults, os.open("/proc/self/pagemap", os.O_RDONLY))
    except OSError:
        os.close(faults)
        return None
