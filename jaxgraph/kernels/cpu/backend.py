"""A CPU's backend: generated kernels, and their runtime."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from jaxgraph.graph import Op
from jaxgraph.kernels.candidate import Candidate, Loser
from jaxgraph.kernels.cpu.runtime.arena import with_arena
from jaxgraph.kernels.cpu.runtime.code import (
    compiling_ahead,
    ffi_is_known,
    loading_later,
    poisoning,
)
from jaxgraph.kernels.cpu.runtime.in_place import after_their_readers
from jaxgraph.kernels.cpu.runtime.unwritten import unwritten
from jaxgraph.kernels.cpu.target.description import Target
from jaxgraph.kernels.cpu.target.host import host
from jaxgraph.kernels.scope import Scope
from jaxgraph.kernels.step import CodeCache, Joining, Step

if TYPE_CHECKING:
    from jaxgraph.kernels.cpu.families import Families


class CpuBackend:
    def __init__(self, use_kernels: bool, winograd: bool | str, threads: int | None) -> None:
        self._target = host() if use_kernels and ffi_is_known() else None
        if self._target and threads:
            self._target = _with_threads(self._target, int(threads))
        self._winograd = winograd

    @property
    def identity(self) -> str | None:
        return repr((self._target, self._winograd)) if self._target else None

    @property
    def distrusts_its_costs(self) -> bool:
        return bool(self._target and not self._target.is_fitted)

    def anchors(self, scope: Scope, ops: Sequence[Op]) -> Iterator[Op]:
        return self._families.anchors(scope, ops)

    def candidates(self, scope: Scope, op: Op) -> Iterator[Candidate | Loser]:
        return self._families.candidates(scope, op)

    @property
    def has_free_buffers(self) -> bool:
        return self._target is not None

    def buffers(
        self, specs: Sequence[jax.ShapeDtypeStruct], cache: CodeCache, after: Sequence[jax.Array]
    ) -> list[jax.Array]:
        if self._target is None:
            return [jnp.zeros(spec.shape, spec.dtype) for spec in specs]
        return unwritten(self._target, specs, cache, after)

    def with_arena(
        self, steps: Sequence[Step], kept: Collection[int], joining: Joining | None = None
    ) -> Sequence[Step]:
        return with_arena(after_their_readers(steps), kept, joining)

    def compiling_ahead(self, cache: CodeCache) -> AbstractContextManager[None]:
        return compiling_ahead(self._target.threads, cache) if self._target else nullcontext()

    def loading_later(self, cache: CodeCache) -> AbstractContextManager[None]:
        return loading_later(self._target, cache) if self._target else nullcontext()

    def poisoning(self) -> AbstractContextManager[None]:
        return poisoning()

    @cached_property
    def _families(self) -> "Families":
        """They take 0.1 s to import, and a plan from the disk cache needs none."""
        from jaxgraph.kernels.cpu.families import Families

        return Families(self._target, self._winograd)


@lru_cache(maxsize=16)
def _with_threads(target: Target, threads: int) -> Target:
    """One object for each count, since what is remembered of a target goes by its identity."""
    return target if threads == target.threads else replace(target, threads=threads)
