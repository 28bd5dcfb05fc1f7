"""What the host's CPU offers: vector width, dot products, caches and cores."""

import functools
import os
from dataclasses import dataclass
from pathlib import Path

import llvmlite.binding as llvm

from jaxgraph.graph import GraphError

MEMORY_BYTES_PER_CYCLE = 7  # for each thread, as cost models take it

_AVX2 = {"avx2", "fma", "f16c"}
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
# The prefixes of the features that each value of JAXGRAPH_MAX_CPU_ISA hides.
_MASKS = {
    "all": (),
    "avx512_vnni": ("avx512bf16", "avx512fp16", "avx10", "amx"),
    "avx512": ("avx512bf16", "avx512fp16", "avx10", "amx", "avx512vnni", "avxvnni"),
    "avx2_vnni": ("avx512", "avx10", "amx", "evex512"),
    "avx2": ("avx512", "avx10", "amx", "evex512", "avxvnni"),
    "none": ("",),
}


@dataclass(frozen=True)
class Target:
    cpu: str
    features: str  # as LLVM takes them
    lanes: int  # 32-bit elements in a vector
    has_bf16_dot: bool
    has_int8_dot: bool
    l1: int
    l2: int
    l3: int
    threads: int

    @property
    def name(self) -> str:
        return "avx512" if self.lanes == 16 else "avx2"

    @property
    def has_separate_adders(self) -> bool:
        """Whether whole vectors can be added while both multipliers are busy, as on AMD's Zen."""
        return self.lanes == 16 and self.cpu.startswith("znver")

    @property
    def registers(self) -> int:
        return 2 * self.lanes


def host() -> Target | None:
    """None where jaxgraph generates no code, and XLA does everything."""
    return _describe(os.environ.get("JAXGRAPH_MAX_CPU_ISA", "").lower() or "all")


@functools.cache
def _describe(limit: str) -> Target | None:
    if limit not in _MASKS:
        raise GraphError(
            f"JAXGRAPH_MAX_CPU_ISA is {limit!r}", hint=f"choose from {', '.join(_MASKS)}"
        )
    features = {
        name: present and not name.startswith(_MASKS[limit])
        for name, present in llvm.get_host_cpu_features().items()
    }
    present = {name for name, on in features.items() if on}
    if os.name != "posix" or not present >= _AVX2:
        return None
    wide = present >= _AVX512
    return Target(
        cpu=llvm.get_host_cpu_name(),
        features=",".join("-+"[on] + name for name, on in sorted(features.items())),
        lanes=16 if wide else 8,
        has_bf16_dot=wide and "avx512bf16" in present,
        has_int8_dot=("avx512vnni" if wide else "avxvnni") in present,
        l1=_cache_bytes(0, typical=32 << 10),
        l2=_cache_bytes(2, typical=512 << 10),
        l3=_cache_bytes(3, typical=16 << 20),
        threads=_cores(),
    )


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _cache_bytes(index: int, typical: int) -> int:
    size = Path(f"/sys/devices/system/cpu/cpu0/cache/index{index}/size")
    kilobytes = int(size.read_text().strip().removesuffix("K")) if size.exists() else 0
    return kilobytes << 10 or typical  # some virtual machines report a size of 0
