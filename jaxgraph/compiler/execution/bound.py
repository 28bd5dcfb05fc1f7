"""An executable with its inputs in place, which runs into the same buffers every time."""

import threading
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import jax
import numpy as np
from jax.sharding import make_single_device_sharding

from jaxgraph.compiler import buffers, events, forks
from jaxgraph.compiler.arguments import Results, renamed
from jaxgraph.compiler.execution.executable import Executable
from jaxgraph.compiler.execution.schedule import PartitionCall, run_schedule
from jaxgraph.compiler.partitions.partition import Partition
from jaxgraph.compiler.partitions.transfers import place_inputs
from jaxgraph.compiler.xla import SINGLE_LAUNCHES
from jaxgraph.kernels.backends import backend_for, is_gpu
from jaxgraph.kernels.orders import to_logical, to_physical
from jaxgraph.kernels.step import Step
from jaxgraph.ops.opaque import x64_if


class Bound:
    """A program with its inputs in place. A call runs once, into the same buffers, and waits."""

    def __init__(
        self,
        executable: Executable,
        inputs: Mapping[int, jax.Array],
        names: Mapping[int, str] | None = None,
    ) -> None:
        self.executable, self._names = executable, names or {}
        self._lock, self._ran, self._poisoned = threading.Lock(), False, False
        orders = executable.plan.orders
        placed = {
            i: buffers.private_copy(to_physical(array, orders[i]), executable.device)
            for i, array in inputs.items()
        }
        self._input_ids = list(placed)
        self._placed_inputs = place_inputs(executable.partitions, placed)
        self._values: dict[Any, jax.Array] = placed  # by tensor id, or by a key of the workspace
        self._written: dict[Hashable, jax.ShapeDtypeStruct] = {}
        self._schedule: list[PartitionCall] = []
        for partition, resident in zip(executable.partitions, executable.resident, strict=True):
            written = _written_by(partition)
            self._written |= written
            operand_keys = [*(t.id for t in partition.inputs), *written]
            self._schedule.append(
                PartitionCall(partition, partition.bound, resident, operand_keys, list(written))
            )
        self._last_ids = [t.id for t in executable.plan.graph.outputs]
        self._fill(list(self._written), np.zeros)
        jax.block_until_ready([*self._values.values(), *self._placed_inputs.values()])

    def __repr__(self) -> str:
        return f"<Bound {self.executable.graph.signature}>"

    @property
    def written_bytes(self) -> int:
        """The size of the buffers that a call overwrites."""
        return sum(spec.size * spec.dtype.itemsize for spec in self._written.values())

    def __call__(self) -> None:
        forks.refuse_if_forked()
        with self._lock:
            try:
                if self._poisoned:
                    self._run_poisoning()
                else:
                    self._run()
            except BaseException:  # a run that is cut short may have taken its buffers with it
                self._ran = False
                self._fill(
                    [key for key in self._written if self._values[key].is_deleted()], np.zeros
                )
                jax.block_until_ready([self._values[key] for key in self._written])
                raise
            self._ran, self._poisoned = True, False

    def poison(self) -> None:
        """Spoil the buffers that the next call writes, so that a store that it omits shows.

        XLA passes memory on within a run, so each generated kernel also spoils its own first.
        """
        forks.refuse_if_forked()
        with self._lock:
            self._fill(list(self._written), buffers.poisoned)
            self._ran, self._poisoned = False, True

    def outputs(self) -> Results:
        """Copies of the last run's results, in logical shape."""
        forks.refuse_if_forked()
        if not self._ran:
            self()
        orders = self.executable.plan.orders
        with self._lock, x64_if(self.executable.needs_x64):
            copies = {i: to_logical(self._values[i], orders[i]).copy() for i in self._last_ids}
            return renamed(self.executable.hand_over(jax.block_until_ready(copies)), self._names)

    def fallbacks(self) -> list[Step]:
        """The steps whose guards send these inputs to the plain ops. Asking takes a compile."""
        guards = {step: step.guard for step in self.executable.plan.steps if step.guard}
        if not guards:
            return []
        results = Bound(self.executable.showing([*guards.values()]), self._inputs()).outputs()
        return [step for step, guard in guards.items() if not results[guard.id]]

    def for_profiler(self) -> "Bound":
        """Itself, or for a GPU a twin that launches the same kernels one by one."""
        if not any(is_gpu(partition.device) for partition in self.executable.partitions):
            return self
        return Bound(self.executable.showing((), **SINGLE_LAUNCHES), self._inputs())

    def _inputs(self) -> dict[int, jax.Array]:
        orders = self.executable.plan.orders
        return {i: to_logical(self._values[i], orders[i]) for i in self._input_ids}

    def _run_poisoning(self) -> None:
        with ExitStack() as stack:
            for device in {partition.device for partition in self.executable.partitions}:
                stack.enter_context(backend_for(device).poisoning())
            self._run()

    def _run(self) -> None:
        values, executable = self._values, self.executable
        copies = dict(self._placed_inputs) if executable.placed or events.listeners else None
        if executable.needs_x64:  # a tiny graph would notice even an idle context
            with jax.enable_x64(True):
                run_schedule(self._schedule, values, executable.transfers, copies, waits=False)
        else:
            run_schedule(self._schedule, values, executable.transfers, copies, waits=False)
        for tensor_id in self._last_ids:
            values[tensor_id].block_until_ready()

    def _fill(self, keys: Sequence[Hashable], content: Callable[..., Any]) -> None:
        for key in keys:
            spec = self._written[key]
            self._values[key] = buffers.writable_copy(
                content(spec.shape, spec.dtype), spec.sharding
            )


def _written_by(partition: Partition) -> dict[Hashable, jax.ShapeDtypeStruct]:
    """Its outputs and then its workspace, in which partitions share the buffers of one size."""
    written: dict[Hashable, jax.ShapeDtypeStruct]
    written = {t.id: partition.spec(t) for t in partition.outputs}
    seen, sharding = Counter[int](), make_single_device_sharding(partition.device)
    for size in partition.workspace_sizes:
        seen[size] += 1
        key = partition.device, size, seen[size]
        written[key] = jax.ShapeDtypeStruct((size,), np.uint8, sharding=sharding)
    return written
