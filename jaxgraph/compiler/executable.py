"""A graph compiled at one signature, and a plain call of it."""

import time
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import jax

from jaxgraph.compiler import artefacts, buffers, events, traces
from jaxgraph.compiler.arguments import Results
from jaxgraph.compiler.constants import Constants
from jaxgraph.compiler.extensions import optimized
from jaxgraph.compiler.options import Options, find_device
from jaxgraph.compiler.partition import Partition, make_partitions
from jaxgraph.compiler.plan import make_plan
from jaxgraph.compiler.transfers import Copies, deliver, find_transfers, moved
from jaxgraph.graph import DType, Graph
from jaxgraph.ops import storage

_CODE_BYTES_PER_STEP = 256 << 10  # an estimate, for the cache's bound


class Executable:
    def __init__(self, graph: Graph, constants: Constants, options: Options, declared: bool):
        start, disk = time.perf_counter(), options.disk
        traces.note_signature()
        graph, options = optimized(graph, constants.given, options)
        self.graph, self.device = graph, find_device(options.engine)
        self.plan = make_plan(graph, constants.given, options, declared)
        self.partitions = make_partitions(self.plan, options)
        codes = {step.code for step in (*self.plan.folded, *self.plan.steps) if step.code}
        cache = partial(artefacts.object_code, disk)
        shared_ms = sum(code.compile_ms for code in codes if not code.load(cache))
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
        special = self.placed or self._wide or self._staged_ids or self._recyclers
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
            _ = partition.bound if bound else partition.plain()
            if partition.recycled and not bound:
                self._recyclers[partition].prepare()

    def run(self, values: dict[int, Any], borrowed: bool) -> Results:
        """Run once. `values` holds the inputs, and is used up.

        If some are `borrowed` host memory, which their owner may change next, this waits.
        """
        if self._is_simple and not events.listeners:  # a tiny graph notices each step below
            partition, resident, input_ids, output_ids, _ = self._runs[0]
            values |= resident
            results = partition.plain()(*map(values.__getitem__, input_ids))
            if borrowed or self._generated:
                _finish(results)
            return dict(zip(output_ids, results))  # noqa: B905
        staged = self._stage(values) if borrowed and self._staged_ids else {}
        addresses = {i: buffers.Address(values[i]) for i in self._addressed}
        values |= {i: address.operand() for i, address in addresses.items()}
        self._run_partitions(values, borrowed)
        for address in addresses.values():
            address.release()
        self._staging.give_back(staged)
        return self.hand_over(values)

    def _run_partitions(self, values: dict[int, Any], borrowed: bool) -> None:
        copies: Copies = {}
        for partition, resident, input_ids, output_ids, spent in self._runs:
            values |= resident
            operands = [values[i] for i in input_ids]
            recycler = self._recyclers.get(partition)
            spare = recycler.take() if recycler else []
            if self.placed or events.listeners:
                operands = deliver(partition, operands, self.transfers, copies)
                results = run_observed(partition, partition.plain(), operands + spare)
            else:
                results = partition.plain()(*operands, *spare)
            if borrowed or self._generated or spare:  # a kernel may be evicted as soon as we return
                _finish(results)
            if recycler:
                results = recycler.lend(results)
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
        large = [t for t in graph.inputs if t.nbytes >= buffers.STAGED_BYTES and t.dtype.bits > 4]
        staged = [t for t in large if on_cpu and t.id not in constant_ids]
        self._staging, self._staged_ids = buffers.Staging(), [t.id for t in staged]
        # XLA would copy an array that is not on a cache line, but our kernels can read it as it is.
        by_xla = {t.id for step in self.plan.steps if not step.code for t in step.inputs}
        self._addressed = frozenset(self._staged_ids) - by_xla
        for partition in self.partitions:
            partition.addressed = self._addressed
        self._recyclers: dict[Partition, buffers.Recycler] = {}
        spare_bytes = self._share_recyclers() if on_cpu else 0
        self.own_bytes = (  # the most that it keeps, apart from constants
            _CODE_BYTES_PER_STEP * len(self.plan.steps)
            + sum(t.nbytes for t in staged)
            + spare_bytes
        )

    def _share_recyclers(self) -> int:
        """One for all partitions with large outputs of the same types. Gives what they may keep."""
        shared: dict[Hashable, buffers.Recycler] = {}
        spare_bytes = 0
        for partition in self.partitions:
            size = sum(t.nbytes for t in partition.outputs)
            can_be_lent = all(t.size and t.dtype.bits > 4 for t in partition.outputs)
            if size >= buffers.RECYCLED_BYTES and can_be_lent:
                if (specs := tuple(map(partition.spec, partition.outputs))) not in shared:
                    shared[specs] = buffers.Recycler(partition.allocator)
                    spare_bytes += buffers.SPARE_SETS * size
                partition.recycled, self._recyclers[partition] = True, shared[specs]
        return spare_bytes

    def _stage(self, values: dict[int, Any]) -> dict[int, Any]:
        staged = {}
        for tensor_id in self._staged_ids:
            if buffers.needs_staging(array := values[tensor_id], tensor_id in self._addressed):
                copy = self._staging.take(tensor_id, array.shape, array.dtype)
                copy[...] = array
                values[tensor_id] = staged[tensor_id] = copy
        return staged


def _finish(results: Sequence[jax.Array]) -> None:
    """Wait, even through an interrupt: the caller may go on to drop the code that is running."""
    try:
        results[0].block_until_ready()
    except BaseException:
        results[0].block_until_ready()
        raise


def run_observed(
    partition: Partition, compiled: jax.stages.Compiled, operands: Sequence[jax.Array]
) -> list[jax.Array]:
    """The slow road, on which listeners are told the partition's time."""
    start = time.perf_counter()
    results: list[jax.Array] = compiled(*operands)
    if events.listeners:
        _finish(results)
        events.emit(events.Event("exec", partition, (time.perf_counter() - start) * 1e3))
    return results
