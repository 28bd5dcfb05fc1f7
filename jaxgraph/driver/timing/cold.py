"""`--cold-cache`: rotate through copies of the buffers, so that no run finds its own in a cache."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax

from jaxgraph.compiler import Bound, Executable
from jaxgraph.compiler.arguments import accept
from jaxgraph.driver import values
from jaxgraph.driver.timing.rounds import TimedCall
from jaxgraph.kernels.machine import total_cache_bytes

MAX_COPIES = 2000
_ASSUMED_CACHE_BYTES = 128 << 20  # for a GPU, and for a system that does not tell
_DEFAULT_TLB_BYTES = 1 << 30


@dataclass(frozen=True)
class ColdCache:
    weights_only: bool
    extra_bytes: int = 0  # more copies, to outrun the TLB as well

    @property
    def pool_bytes(self) -> int:
        return 2 * cache_bytes() + self.extra_bytes


def parse_cold_cache(text: str) -> ColdCache | None:
    mode, _, extension = text.partition("+")
    mode = values.choice(mode, ("none", "wei", "all", "custom"))
    extra_bytes = 0
    if extension:
        name, _, size = extension.partition(":")
        values.choice(name, ("tlb",))
        extra_bytes = values.byte_size(size) if size else _DEFAULT_TLB_BYTES
    return None if mode == "none" else ColdCache(mode == "wei", extra_bytes)


def cache_bytes() -> int:
    """The size of all the CPU's caches together."""
    return total_cache_bytes() or _ASSUMED_CACHE_BYTES


def rotating(
    bound: Bound, inputs: Mapping[int, Any], cold: ColdCache, notes: list[str]
) -> TimedCall:
    """Like `bound`, but each call works on the copy that has lain unused for longest."""
    executable = bound.executable
    copied_bytes = sum(x.nbytes for resident in executable.resident for x in resident.values())
    weights_only = cold.weights_only and copied_bytes > 0
    variables = [t for t in executable.graph.inputs if t.id in inputs]
    if not weights_only:
        copied_bytes += sum(t.nbytes for t in variables) + bound.written_bytes
    if cold.weights_only and not weights_only:
        notes.append("cold cache: no tensor is marked constant, so all buffers rotate")
    pool_bytes = cold.pool_bytes
    if any(partition.device.platform == "gpu" for partition in executable.partitions):
        pool_bytes = max(pool_bytes, 2 * _ASSUMED_CACHE_BYTES + cold.extra_bytes)
    count = pool_bytes // max(copied_bytes, 1) + 2
    if count > MAX_COPIES:
        count = MAX_COPIES
        notes.append(f"cold cache: {MAX_COPIES} copies of buffers this small may stay in a cache")

    clones = [_with_own_constants(executable) for _ in range(count)]
    if weights_only:
        turns = itertools.cycle(clones)

        def run_on_next_weights() -> None:
            for resident, fresh in zip(executable.resident, next(turns).resident, strict=True):
                resident.update(fresh)
            bound()

        return run_on_next_weights

    arrays, _ = accept(executable.graph, variables, inputs)
    copies = [Bound(clone, arrays) for clone in clones]
    for each in copies:
        each()  # take the page faults now
    bounds = itertools.cycle(copies)
    return lambda: next(bounds)()


def _with_own_constants(executable: Executable) -> Executable:
    clone = copy.copy(executable)
    clone.resident = jax.block_until_ready(jax.tree.map(lambda x: x.copy(), executable.resident))
    return clone
