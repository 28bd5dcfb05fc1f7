"""The backend for each kind of device. One that is not used is not imported."""

import sys
from typing import Any

from jaxgraph.kernels.backend import Backend
from jaxgraph.kernels.machine import core_count


def backend_for(
    device: Any, use_kernels: bool = True, winograd: bool | str = True, threads: int | None = None
) -> Backend:
    """Without `use_kernels`, it offers only what XLA's own code needs to be right and fast."""
    if is_gpu(device):
        from jaxgraph.kernels.gpu.backend import GpuBackend

        return GpuBackend(device, use_kernels)
    from jaxgraph.kernels.cpu.backend import CpuBackend

    return CpuBackend(use_kernels, winograd, threads)


def share_cores(processes: int) -> None:
    """From now on, generated kernels take this process's part of the cores alone."""
    from jaxgraph.kernels.cpu.runtime.code import limit_threads

    limit_threads(core_count() // processes if processes > 1 else sys.maxsize)


def is_gpu(device: Any) -> bool:
    return bool(device.platform == "gpu")
