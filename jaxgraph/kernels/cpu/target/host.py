"""The target that this process runs on."""

import functools
import os

import llvmlite.binding as llvm

from jaxgraph.graph import GraphError
from jaxgraph.kernels.cpu.target import arm, x86
from jaxgraph.kernels.cpu.target.description import Target
from jaxgraph.kernels.machine import core_count, host_caches


def host() -> Target | None:
    """None where jaxgraph generates no code, and XLA does everything."""
    return _describe(os.environ.get("JAXGRAPH_MAX_CPU_ISA", "").lower() or "all")


@functools.cache
def _describe(limit: str) -> Target | None:
    if limit not in x86.LIMITS:
        hint = f"choose from {', '.join(x86.LIMITS)}"
        raise GraphError(f"JAXGRAPH_MAX_CPU_ISA is {limit!r}", hint=hint)
    if os.name != "posix" or limit == "none":
        return None
    cpu = llvm.get_host_cpu_name()
    if llvm.get_process_triple().startswith(("aarch64", "arm64")):
        return arm.describe(cpu, host_caches(), core_count()) if arm.has_dot_product() else None
    return x86.describe(cpu, llvm.get_host_cpu_features(), host_caches(), core_count(), limit)
