"""What an executable launches, in terms of the graph's own ops and tensors."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from jaxgraph.driver.explain.sources import InnerKernel, SourceLine, source_lines
from jaxgraph.graph import Graph, Op, Tensor
from jaxgraph.kernels.candidate import Choice


@dataclass(frozen=True)
class KernelInfo:
    """One launch. Kernels are numbered from 0 across all partitions, in XLA's schedule."""

    number: int
    partition: int
    name: str  # of its HLO instruction
    impl: str
    emitter: str
    routes: tuple[str, ...]  # the implementations written in JAX, such as a user's, that it serves
    op_ids: tuple[int, ...]  # in graph order
    bytes_read: int
    bytes_written: int
    is_copy: bool  # XLA added it to reorder or convert; it does no op's arithmetic
    flops: int = 0  # its share of its ops' operations, as the graph defines them

    @property
    def category(self) -> Literal["copy", "xla", "own"]:
        if self.is_copy:
            return "copy"
        return "xla" if self.impl == "xla" else "own"

    @property
    def label(self) -> str:
        if self.is_copy:
            return "xla copy"
        if self.impl != "xla":
            return self.impl
        return f"xla {self.emitter}" + (f" for {'+'.join(self.routes)}" if self.routes else "")

    @property
    def has_bodies(self) -> bool:
        return self.emitter in ("while", "conditional", "call")

    @property
    def nbytes(self) -> int:
        return self.bytes_read + self.bytes_written


@dataclass(frozen=True)
class Buffer:
    """Memory that one kernel writes and others read."""

    type: str
    nbytes: int
    writer: int
    readers: tuple[int, ...]
    tensor_id: int | None  # None for what is no tensor of the graph: a partial result or a copy
    op_ids: tuple[int, ...]  # the ops that it belongs to


@dataclass(frozen=True)
class TransferInfo:
    """A tensor that each run moves to the device of a partition."""

    tensor: Tensor
    source: str
    target: str
    partition: int


@dataclass(frozen=True)
class Part:
    """A partition. They are numbered from 0 in the order in which they run."""

    number: int
    device: str
    op_ids: tuple[int, ...]
    temp_bytes: int  # the peak of XLA's buffer assignment


@dataclass(frozen=True)
class Rewritten:
    """An op of the user's that a pass replaced, or left with no reader."""

    op: Op
    passes: tuple[str, ...]
    op_ids: tuple[int, ...]  # the ops that do its work now, if anything needs it


@dataclass(frozen=True)
class Fusion:
    graph: Graph  # after the passes
    partitions: tuple[Part, ...]
    kernels: tuple[KernelInfo, ...]
    buffers: tuple[Buffer, ...]
    transfers: tuple[TransferInfo, ...]
    removed: Mapping[int, str]  # by op id, why no kernel holds it
    recomputed: Mapping[int, tuple[int, ...]]  # by op id, the kernels that repeat its work
    declined: Mapping[int, str]  # by op id, why no generated kernel took it
    choices: Mapping[int, Choice]  # by op id, the candidate that took it and those that lost
    handover_bytes: int  # what partitions leave for one another
    bodies: Mapping[int, tuple[InnerKernel, ...]]  # by the id of a loop or a branch

    @property
    def temp_bytes(self) -> int:
        return max((part.temp_bytes for part in self.partitions), default=0)

    @cached_property
    def ops(self) -> Mapping[int, Op]:
        return {op.id: op for op in self.graph.ops}

    @cached_property
    def rewritten(self) -> tuple[Rewritten, ...]:
        """With the ops of `graph` that no pass touched, these are all that the user wrote."""
        written = self.graph.as_written.ops
        heirs: dict[int, list[int]] = defaultdict(list)
        passes: dict[int, dict[str, None]] = defaultdict(dict)
        for op in self.graph.ops:
            for origin in op.stands_for:
                heirs[origin.id].append(op.id)
                passes[origin.id] |= dict.fromkeys(origin.passes)
        return tuple(
            Rewritten(op, tuple(passes[op.id]), tuple(heirs[op.id]))
            for op in written
            if passes[op.id] or not heirs[op.id]
        )

    @cached_property
    def homes(self) -> Mapping[int, tuple[KernelInfo, ...]]:
        """By op id, the kernels that do its work."""
        working = [kernel for kernel in self.kernels if not kernel.is_copy]
        homes: dict[int, list[KernelInfo]] = {op_id: [] for op_id in self.ops}
        for kernel in working:
            for op_id in kernel.op_ids:
                homes[op_id].append(kernel)
        return {op_id: tuple(kernels) for op_id, kernels in homes.items()}

    @cached_property
    def lines(self) -> tuple[SourceLine, ...]:
        """For a graph from a JAX function, the kernels that do the work of each line."""
        work = []
        for op_id, kernels in self.homes.items():
            inside = [(each.impl, op) for each in self.bodies.get(op_id, ()) for op in each.ops]
            for kernel in kernels:
                ops = [(kernel.impl, self.ops[op_id]), *(inside if kernel.has_bodies else ())]
                work += [(kernel.number, impl != "xla", op) for impl, op in ops]
        return source_lines(work)

    def fused_edges(self) -> list[Tensor]:
        """The tensors whose writer shares a kernel with one of their readers."""
        graph, homes = self.graph, self.homes
        return [
            tensor
            for op in graph.ops
            for tensor in op.outputs
            if any({*homes[op.id]} & {*homes[reader.id]} for reader in graph.consumers[tensor.id])
        ]
