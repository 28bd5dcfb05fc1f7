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
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path

if sys.platform == "linux":
    import fcntl

Span = tuple[int, int]  # an address and a size

TRACKED_BYTES = 32 << 10  # below this, comparing is as quick as asking the kernel

# From linux/userfaultfd.h and linux/fs.h.
_USERFAULTFD = {"x86_64": 323, "aarch64": 282}
_USER_MODE_ONLY, _API_VERSION, _WP_UNPOPULATED, _WP_ASYNC = 1, 0xAA, 1 << 13, 1 << 15
_API, _REGISTER, _UNREGISTER, _WRITEPROTECT = 0xC018AA3F, 0xC020AA00, 0x8010AA01, 0xC018AA06
_REGISTER_MODE_WP, _WRITEPROTECT_MODE_WP = 2, 1
_PAGEMAP_SCAN, _CHECK_WPASYNC, _PAGE_IS_WRITTEN = 0xC0606610, 2, 2


class Watch:
    """Of some spans. It holds no reference to them, and reads one only if it is still in use."""

    def __init__(self, spans: Sequence[Span]) -> None:
        self._spans = _watched(spans)
        self._gather()

    def changed(self, addresses: list[int]) -> list[int]:
        """The numbers of the spans, given where each lies now. Writing equal values may count."""
        # A model has hundreds of weights, so the usual case is settled for all at once.
        is_in_place = addresses == self._addresses
        if (
            is_in_place
            and self._copies == self._views
            and not any(map(_Pages.written, self._pages))
        ):
            return []
        return [n for n, span in enumerate(self._spans) if span.has_changed(addresses[n])]

    def renew(self, spans: Mapping[int, Span]) -> None:
        """Start again with some of them, by number."""
        for n, span in zip(spans, _watched(list(spans.values())), strict=True):
            self._spans[n] = span
        self._gather()

    def _gather(self) -> None:
        self._addresses = [span.address for span in self._spans]
        self._pages = [span.pages for span in self._spans if span.pages]
        self._views = [view for span in self._spans for view in span.views]
        self._copies = [copy for span in self._spans for copy in span.copies]


class _Watched:
    def __init__(self, address: int, size: int, pages: "_Pages | None") -> None:
        self.address, self.pages, end = address, pages, address + size
        rest = [(address, pages.start), (pages.end, end)] if pages else [(address, end)]
        self.views = [
            memoryview((ctypes.c_char * (b - a)).from_address(a)) for a, b in rest if b > a
        ]
        self.copies = list(map(bytearray, self.views))  # which compare with `memcmp`

    def has_changed(self, address: int) -> bool:
        if address != self.address or (self.pages and self.pages.written()):
            return True
        return self.copies != self.views


def tracks_pages() -> bool:
    """Whether large spans can be watched without a copy."""
    return _tracker(os.getpid()) is not None


def _watched(spans: Sequence[Span]) -> list[_Watched]:
    tracker = _tracker(os.getpid()) if any(size >= TRACKED_BYTES for _, size in spans) else None
    shared = _shared_mappings() if tracker else []
    watched = []
    for address, size in spans:
        start, end = address + -address % mmap.PAGESIZE, address + size
        end -= end % mmap.PAGESIZE
        is_private = not any(a < end and start < b for a, b in shared)
        pages = (
            tracker.track(start, end) if tracker and size >= TRACKED_BYTES and is_private else None
        )
        watched.append(_Watched(address, size, pages))
    return watched


def _shared_mappings() -> list[tuple[int, ...]]:
    """Writes to these need not pass through this process's page tables."""
    rows = (line.split() for line in Path("/proc/self/maps").read_bytes().splitlines())
    return [tuple(int(x, 16) for x in row[0].split(b"-")) for row in rows if row[1].endswith(b"s")]


def _words(*values: int) -> bytearray:
    return bytearray(struct.pack(f"{len(values)}Q", *values))


class _Pages:
    """Whole pages under write protection, which the kernel itself lifts at the first write."""

    def __init__(self, pagemap: int, start: int, end: int) -> None:
        self.start, self.end, self._pagemap, self._written = start, end, pagemap, False
        self._found = (ctypes.c_uint64 * 3)()
        found, wanted = ctypes.addressof(self._found), _PAGE_IS_WRITTEN
        self._scan = _words(96, _CHECK_WPASYNC, start, end, 0, found, 1, 1, 0, wanted, 0, wanted)

    def written(self) -> bool:
        try:
            if fcntl.ioctl(self._pagemap, _PAGEMAP_SCAN, self._scan):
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
                fcntl.ioctl(
                    self._faults, _REGISTER, _words(start, end - start, _REGISTER_MODE_WP, 0)
                )
                fcntl.ioctl(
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
                fcntl.ioctl(self._faults, _UNREGISTER, _words(start, end - start))

    def _overlapping(self, start: int, end: int) -> list[_Pages]:
        return [pages for pages in self._live if pages.start < end and start < pages.end]


@functools.cache
def _tracker(process: int) -> _Tracker | None:
    """None if the kernel is too old, or a sandbox does not allow it."""
    if sys.platform != "linux" or (call := _USERFAULTFD.get(platform.machine())) is None:
        return None
    if not _is_safe_to_try(call):
        return None
    faults = ctypes.CDLL(None).syscall(call, os.O_CLOEXEC | _USER_MODE_ONLY)
    if faults < 0:
        return None
    try:
        fcntl.ioctl(faults, _API, _words(_API_VERSION, _WP_ASYNC | _WP_UNPOPULATED, 0))
        return _Tracker(faults, os.open("/proc/self/pagemap", os.O_RDONLY))
    except OSError:
        os.close(faults)
        return None


def _is_safe_to_try(call: int) -> bool:
    """A seccomp filter may kill whoever makes this system call, so a child goes first."""
    try:
        if b"Seccomp:\t2" not in Path("/proc/thread-self/status").read_bytes():
            return True
        if getattr(sys, "frozen", False) or not Path(sys.executable).name.startswith("python"):
            return False  # it would start the host program again
        trial = f"import ctypes; ctypes.CDLL(None).syscall({call}, {_USER_MODE_ONLY}); print(1)"
        command = [sys.executable, "-I", "-S", "-c", trial]
        return bool(subprocess.run(command, capture_output=True, timeout=10, check=False).stdout)
    except (OSError, subprocess.SubprocessError):
        return False
