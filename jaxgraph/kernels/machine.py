"""The host's cores and data caches."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import loky


class Caches(NamedTuple):
    """In bytes, as one core sees them."""

    l1: int
    l2: int
    l3: int


_TYPICAL = Caches(32 << 10, 512 << 10, 16 << 20)


@cache
def core_count() -> int:
    """Of those that this process may run on, within its container's quota."""
    return int(loky.cpu_count())


def host_caches() -> Caches:
    """A typical size stands in for each that Linux does not give, or gives as 0."""
    sizes = {level: size for level, size, _ in _data_caches("cpu0")}
    return Caches(*(sizes.get(level) or typical for level, typical in enumerate(_TYPICAL, 1)))


def total_cache_bytes() -> int:
    """Of all cores together. 0 on a system that does not tell."""
    return sum(size for _, size, _ in _data_caches("cpu*"))


def _data_caches(cores: str) -> set[tuple[int, int, str]]:
    """Each one's level, its bytes, and the cores that share it."""
    caches = set()
    for size in Path("/sys/devices/system/cpu").glob(f"{cores}/cache/index*/size"):
        kind, level, sharing = (
            size.with_name(name).read_text().strip()
            for name in ("type", "level", "shared_cpu_list")
        )
        if kind != "Instruction":
            caches.add((int(level), int(size.read_text().strip().removesuffix("K")) << 10, sharing))
    return caches
