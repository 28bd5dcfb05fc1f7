"""What the planner and the compiler ask of a kind of device."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import jax

from jaxgraph.graph import Op
from jaxgraph.kernels.candidate import Candidate, Loser
from jaxgraph.kernels.scope import Scope
from jaxgraph.kernels.step import CodeCache, Joining, Step


class Backend(Protocol):
    @property
    def identity(self) -> str | None:
        """All that its choices depend on beside the graph. None if they may not be cached."""

    @property
    def distrusts_its_costs(self) -> bool:
        """Whether its heavy candidates should be timed, unless the user says otherwise."""

    def anchors(self, scope: Scope, ops: Sequence[Op]) -> Iterable[Op]:
        """The ops to find candidates for, in turn. Each is chosen for before the next is asked."""

    def candidates(self, scope: Scope, op: Op) -> Iterable[Candidate | Loser]:
        """XLA is among them."""

    @property
    def has_free_buffers(self) -> bool:
        """Whether `buffers` takes no time."""

    def buffers(
        self, specs: Sequence[jax.ShapeDtypeStruct], cache: CodeCache, after: Sequence[jax.Array]
    ) -> list[jax.Array]:
        """While tracing: arrays of any content, which XLA makes only `after` some others."""

    def with_arena(
        self, steps: Sequence[Step], kept: Collection[int], joining: Joining | None = None
    ) -> Sequence[Step]:
        """Steps for one executable that give the same `kept` tensors, with fewer page faults."""

    def compiling_ahead(self, cache: CodeCache) -> AbstractContextManager[None]:
        """Meanwhile, its own kernels compile on other threads as soon as they are written."""

    def loading_later(self, cache: CodeCache) -> AbstractContextManager[None]:
        """Meanwhile, tracing a kernel does not wait for its code. The caller must `load` it."""

    def poisoning(self) -> AbstractContextManager[None]:
        """Meanwhile, its own kernels spoil their results' memory before they start."""
