"""The machine and the versions on which a result depends."""

import os
import platform
import re
from functools import cache
from importlib.metadata import version
from pathlib import Path

import llvmlite.binding as llvm
import psutil

from jaxgraph import __version__
from jaxgraph.kernels.machine import core_count

_CGROUP = Path("/sys/fs/cgroup")


@cache
def environment() -> dict[str, str | int]:
    return {
        "jaxgraph": __version__,
        **{package: version(package) for package in ("jax", "jaxlib", "llvmlite", "numpy")},
        "python": platform.python_version(),
        "system": platform.platform(),
        "host": platform.node(),
        "cpu": _cpu_model(),
        "cpu_target": llvm.get_host_cpu_name(),
        "cores": core_count(),
        "memory_bytes": psutil.virtual_memory().total,
    }


def own_process() -> None:
    """Set what JAX and glibc read as they start, here or in a child. Not for the library."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # leave a GPU's memory free
    os.environ.setdefault("PJRT_NPROC", str(core_count()))  # XLA would ignore a quota
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"  # it would falsify compile times
    # Or a worker's freed blocks may go back to the system, and fault in again on the next run.
    os.environ.setdefault("MALLOC_MMAP_THRESHOLD_", str(32 << 20))
    os.environ.setdefault("MALLOC_TRIM_THRESHOLD_", str(256 << 20))


def size_thread_pool(threads: int | None) -> None:
    """XLA has one pool for the process, which it sizes as it starts. None changes nothing."""
    if threads:
        os.environ["PJRT_NPROC"] = str(threads)


def available_bytes() -> int:
    """The memory that this process could still take, within its container's limit."""
    available = psutil.virtual_memory().available
    limit = _read(_CGROUP / "memory.max")
    if limit.isdigit():
        used = re.search(r"^anon (\d+)", _read(_CGROUP / "memory.stat"), re.MULTILINE)
        available = min(available, int(limit) - (int(used[1]) if used else 0))
    return available


def _cpu_model() -> str:
    model = re.search(r"model name\s*: (.*)", _read(Path("/proc/cpuinfo")))
    return model[1] if model else platform.processor()


def _read(path: Path) -> str:
    return path.read_text().strip() if path.exists() else ""
