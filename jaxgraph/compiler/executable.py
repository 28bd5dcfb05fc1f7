"""A graph compiled at one signature, and the two ways to run it."""

import threading
import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxgraph.compiler import artefacts, buffers, events
from jaxgraph.compiler.arguments import Results, renamed
from jaxgraph.compiler.constants import Constants
from jaxgraph.compiler.extensions import rewritten
from jaxgraph.compiler.options import Options, find_device
from jaxgraph.compiler.partition import Partition, make_partitions
from jaxgraph.compiler.plan import make_plan
from jaxgraph.compiler.transfers import Copies, deliver, find_transfers, moved, place_inputs
from jaxgraph.graph import DType, Graph
from jaxgraph.graph.logarithms import with_direct_logarithms
from jaxgraph.kernels.orders import to_logical, to_physical
from jaxgraph.ops import storage

_CODE_BYTES_PER_STEP = 256 << 10  # an estimate, for the cache's bound


class Executable:
    def __init__(self, graph: Graph, constants: Constants, options: Options, declared: bool):
        start, disk = time.perf_counter(), options.disk
        self.graph = graph = with_direct_logarithms(rewritten(graph, options))
        self.device = find_device(options.engine)
        self.plan = make_plan(graph, constants.given, options, declared)
        self.partitions = make_partitions(self.plan, options)
        codes = {step.code for step in (*self.plan.folded, *self.plan.steps) if step.code}
        emit = partial(artefacts.object_code, disk)
        shared_ms = sum(code.compile_ms for code in codes if not code.load(emit))
        self.constants = constants.resolve(self.plan, disk)
        # Constants wait on the device of the partition that reads them.
        self.resident = [
            {
                t.id: moved(self.constants[t.id], partition.device)
                for t in partition.inputs
                if t.id in self.constants
            }
            for partition in self.partitions
        ]
        self.transfers = find_transfers(self.partitions)
        self.placed = any(partition.device != self.device for partition in self.partitions)
        self._generated = any(step.code for step in self.plan.steps)
        self._output_ids = [t.id for t in graph.outputs]
        self._wide = [t for t in graph.outputs if t.dtype == DType.s64]
        self._runs = self._schedule()
        self._prepare_buffers(constants.given)
        in_one = len(self.partitions) == 1 and self.partitions[0].outputs == graph.outputs
        special = self.placed or self._wide or self._staged_ids or self._recycler
        self._is_simple = in_one and not special
        planning_ms = (time.perf_counter() - start) * 1e3 + shared_ms
        for partition in self.partitions:
            partition.planning_ms = planning_ms * len(partition.steps) / len(self.plan.steps)

    @property
    def compile_ms(self) -> float:
        """Planning, generating kernels, folding constants, and XLA's compiles."""
        return sum(partition.planning_ms + partition.compile_ms for partition in self.partitions)

    def prepare(self, bound: bool) -> None:
        """Have XLA compile all that `Bound`, or else `run`, will need."""
        for partition in self.partitions:
            _ = partition.compiled if bound else partition.plain()
            if self._recycler and not bound and not events.listeners:
                partition.plain(reuse=True)

    def run(self, values: dict[int, Any], borrowed: bool) -> Results:
        """Run once. `values` holds the inputs, and is used up.

        If some are `borrowed` host memory, which their owner may change next, this waits.
        """
        if self._is_simple and not events.listeners:  # a tiny graph notices each step below
            partition, resident, input_ids, output_ids, _ = self._runs[0]
            values |= resident
            results = partition.plain()(*map(values.__getitem__, input_ids))
            if borrowed or self._generated:
                results[0].block_until_ready()
            return dict(zip(output_ids, results))  # noqa: B905
        staged = self._stage(values) if borrowed and self._staged_ids else {}
        pointed_to = {i: np.ascontiguousarray(values[i]) for i in self._addressed}
        values |= {i: buffers.address_of(array) for i, array in pointed_to.items()}
        try:
            self._run_partitions(values, borrowed)
        except KeyboardInterrupt:
            self._abandoned.append(pointed_to)  # kernels may be reading them still
            raise
        self._staging.give_back(staged)
        return self.hand_over(values)

    def _run_partitions(self, values: dict[int, Any], borrowed: bool) -> None:
        copies: Copies = {}
        for partition, resident, input_ids, output_ids, spent in self._runs:
            values |= resident
            operands = [values[i] for i in input_ids]
            if self.placed or events.listeners:
                operands = deliver(partition, operands, self.transfers, copies)
                results = _run_observed(partition, partition.plain(), operands)
            elif self._recycler:
                results = _run_recycling(partition, operands, self._recycler)
            else:
                results = partition.plain()(*operands)
            if borrowed or self._generated:  # a kernel may be evicted as soon as we return
                results[0].block_until_ready()
            values.update(zip(output_ids, results))  # noqa: B905
            for tensor_id in spent:
                del values[tensor_id]

    def hand_over(self, values: Mapping[int, jax.Array]) -> Results:
        outputs = {i: values[i] for i in self._output_ids}
        for tensor in self._wide:
            outputs[tensor.id] = storage.from_storage(outputs[tensor.id], tensor.dtype)
        return outputs

    def _schedule(
        self,
    ) -> list[tuple[Partition, dict[int, jax.Array], list[int], list[int], list[int]]]:
        """Each partition with its constants, and the ids that it reads, writes and reads last."""
        last_reader = {t.id: p for p in self.partitions for t in p.inputs}
        kept = set(self._output_ids)
        runs = []
        for partition, resident in zip(self.partitions, self.resident, strict=True):
            reads = [t.id for t in partition.inputs]
            spent = [i for i in reads if last_reader[i] is partition and i not in kept]
            runs.append((partition, resident, reads, [t.id for t in partition.outputs], spent))
        return runs

    def _prepare_buffers(self, constant_ids: Mapping[int, Any]) -> None:
        graph, on_cpu = self.graph, self.device.platform == "cpu" and not self.placed
        buffers.warm_allocator()
        large = [t for t in graph.inputs if t.nbytes >= buffers.STAGED_BYTES and t.dtype.bits > 4]
        staged = [t for t in large if on_cpu and t.id not in constant_ids]
        self._staging, self._staged_ids = buffers.Staging(), [t.id for t in staged]
        # XLA would copy an array that is not on a cache line, but our kernels can read it as it is.
        by_xla = {t.id for step in self.plan.steps if not step.code for t in step.inputs}
        self._addressed = frozenset(self._staged_ids) - by_xla
        self._abandoned: list[object] = []
        for partition in self.partitions:
            partition.addressed = self._addressed
        output_bytes = sum(t.nbytes for t in graph.outputs)
        recycles = (
            on_cpu
            and len(self.partitions) == 1
            and output_bytes >= buffers.RECYCLED_BYTES
            and all(t.size and t.dtype.bits > 4 for t in graph.outputs)
        )
        self._recycler = buffers.Recycler(self.device) if recycles else None
        self.own_bytes = (  # the most that it keeps, apart from constants
            _CODE_BYTES_PER_STEP * len(self.plan.steps)
            + sum(t.nbytes for t in staged)
            + recycles * buffers.SPARE_SETS * output_bytes
        )

    def _stage(self, values: dict[int, Any]) -> dict[int, Any]:
        staged = {}
        for tensor_id in self._staged_ids:
            if buffers.needs_staging(array := values[tensor_id], tensor_id in self._addressed):
                copy = self._staging.take(tensor_id, array.shape, array.dtype)
                copy[...] = array
                values[tensor_id] = staged[tensor_id] = copy
        return staged


class Bound:
    """A program with its inputs in place. A call runs once, into the same buffers, and waits."""

    def __init__(
        self,
        executable: Executable,
        inputs: Mapping[int, jax.Array],
        names: Mapping[int, str] | None = None,
    ) -> None:
        self.executable, self._names = executable, names or {}
        self._lock, self._ran = threading.Lock(), False
        orders = executable.plan.orders
        self._values = {
            i: buffers.private_copy(to_physical(array, orders[i]), executable.device)
            for i, array in inputs.items()
        }
        self._placed_inputs = place_inputs(executable.partitions, self._values)
        self._runs = []
        for partition, resident in zip(executable.partitions, executable.resident, strict=True):
            for tensor in partition.outputs:
                spec = partition.spec(tensor)
                blank = np.zeros(spec.shape, spec.dtype)
                self._values[tensor.id] = jax.device_put(blank, partition.device)
            output_ids = [t.id for t in partition.outputs]
            operand_ids = [t.id for t in partition.inputs] + output_ids
            self._runs.append((partition, partition.compiled, resident, operand_ids, output_ids))
        self._last_ids = [t.id for t in executable.graph.outputs]
        jax.block_until_ready([self._values, list(self._placed_inputs.values())])

    def __repr__(self) -> str:
        return f"<Bound {self.executable.graph.signature}>"

    def __call__(self) -> None:
        values, observed = self._values, self.executable.placed or events.listeners
        copies = dict(self._placed_inputs) if observed else {}
        with self._lock:
            for partition, compiled, resident, operand_ids, output_ids in self._runs:
                values |= resident
                operands = [values[i] for i in operand_ids]
                if observed:
                    operands = deliver(partition, operands, self.executable.transfers, copies)
                    results = _run_observed(partition, compiled, operands)
                else:
                    results = compiled(*operands)
                values.update(zip(output_ids, results))  # noqa: B905
            for tensor_id in self._last_ids:
                values[tensor_id].block_until_ready()
            self._ran = True

    def poison(self) -> None:
        """Spoil the buffers that the next call writes, so that a store that it omits shows."""
        with self._lock:
            for partition in self.executable.partitions:
                for tensor in partition.outputs:
                    spec = partition.spec(tensor)
                    spoilt = jax.device_put(buffers.poisoned(spec.shape, spec.dtype), spec.sharding)
                    # Only memory that XLA owns is overwritten in place.
                    self._values[tensor.id] = spoilt.copy().block_until_ready()
            self._ran = False

    def outputs(self) -> Results:
        """Copies of the last run's results, in logical shape."""
        if not self._ran:
            self()
        orders = self.executable.plan.orders
        with self._lock:
            copies = {i: to_logical(self._values[i], orders[i]).copy() for i in self._last_ids}
            return renamed(self.executable.hand_over(jax.block_until_ready(copies)), self._names)


def _run_observed(
    partition: Partition, compiled: jax.stages.Compiled, operands: Sequence[jax.Array]
) -> list[jax.Array]:
    """The slow road, on which listeners are told the partition's time."""
    start = time.perf_counter()
    results: list[jax.Array] = compiled(*operands)
    if events.listeners:
        jax.block_until_ready(results)
        events.emit(events.Event("exec", partition, (time.perf_counter() - start) * 1e3))
    return results


def _run_recycling(
    partition: Partition, operands: Sequence[jax.Array], recycler: buffers.Recycler
) -> list[jax.Array]:
    spare = recycler.take() or []
    results = partition.plain(reuse=bool(spare))(*operands, *spare)
    return recycler.lend(jax.block_until_ready(results))
