"""A graph compiled at one signature, and a plain call of it."""

import copy
import time
from collections import deque
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax

from jaxgraph.compiler import buffers, events, traces
from jaxgraph.compiler.arguments import Results
from jaxgraph.compiler.cache import artefacts
from jaxgraph.compiler.cache.disk import DiskCache
from jaxgraph.compiler.devices import find_device
from jaxgraph.compiler.execution import ranges
from jaxgraph.compiler.execution.constants import Constants, Folds
from jaxgraph.compiler.execution.schedule import PartitionCall, finish, run_schedule
from jaxgraph.compiler.options import Options
from jaxgraph.compiler.partitions.grouping import make_partitions
from jaxgraph.compiler.partitions.partition import Partition
from jaxgraph.compiler.partitions.transfers import Copies, find_transfers, moved
from jaxgraph.compiler.planning.extensions import optimized
from jaxgraph.compiler.planning.plan import make_plan
from jaxgraph.graph import DType, Graph, Tensor
from jaxgraph.kernels.backends import backend_for
from jaxgraph.kernels.step import GeneratedCode, generated_code
from jaxgraph.ops import storage
from jaxgraph.ops.opaque import needs_x64, x64_if

_CODE_BYTES_PER_STEP = 256 << 10  # an estimate, for the cache's bound


class Executable:
    def __init__(
        self,
        graph: Graph,
        constants: Constants,
        options: Options,
        declared: bool,
        state: Mapping[int, int] | None = None,
    ) -> None:
        """`state` has, by the id of an output, that of the input which it replaces.

        `run` leaves those outputs among its `values`, and may use up the inputs' buffers.
        """
        self.needs_x64, self._state = needs_x64(graph.ops), state or {}
        with x64_if(self.needs_x64):
            self._build(graph, constants, options, declared)

    def _build(self, graph: Graph, constants: Constants, options: Options, declared: bool) -> None:
        if events.listeners:  # they are told compile times, which must be true ones
            options = replace(options, disk_cache=False)
        start, disk = time.perf_counter(), options.disk
        traces.note_signature()
        types = {t.id: t.type for t in (*graph.inputs, *graph.outputs)}
        donors = {new: old for new, old in self._state.items() if types[new] == types[old]}
        graph, options = optimized(graph, constants.given, options, donors)
        self.graph, self.device = graph, find_device(options.engine)
        results = [t for t in graph.outputs if t.id not in self._state]
        self._output_ids = [t.id for t in results]
        self._wide = [t for t in results if t.dtype == DType.s64]
        graph, self._checked = ranges.exposed(graph)
        self._code_cache = partial(artefacts.object_code, disk)
        with backend_for(self.device).compiling_ahead(self._code_cache):
            self.plan = make_plan(graph, constants.given, options, declared, donors)
            self.partitions = make_partitions(self.plan, options)
        # `prepare` loads these, so that XLA compiles meanwhile. That would blur a listener's times.
        self._unloaded = set() if events.listeners else generated_code(self.plan.steps)
        shared_ms = self._load(
            generated_code([*self.plan.folded, *self.plan.steps]) - self._unloaded
        )
        self._take(constants, disk)
        for partition in self.partitions:
            partition.constants = frozenset(self.constants)
        self._folds: Folds = {}  # for `with_constants`
        self.transfers = find_transfers(self.partitions)
        self.placed = any(partition.device != self.device for partition in self.partitions)
        self._generated = bool(generated_code(self.plan.steps))
        self._schedule: list[PartitionCall] = []  # of a plain call
        self._prepare_buffers(constants.given)
        in_one = len(self.partitions) == 1 and self.partitions[0].outputs == graph.outputs
        special = self.placed or self._wide or self._staged_ids or self._recyclers or self._checked
        self._is_simple = in_one and not (special or self.needs_x64 or self._state)
        self._charge((time.perf_counter() - start) * 1e3 + shared_ms)
        for partition in self.partitions:
            partition.on_compile = events.emit_compile

    def _load(self, codes: Iterable[GeneratedCode]) -> float:
        """Gives the milliseconds that those took to compile which others had loaded already."""
        return sum(code.compile_ms for code in codes if not code.load(self._code_cache))

    def _charge(self, planning_ms: float) -> None:
        for partition in self.partitions:
            partition.planning_ms += planning_ms * len(partition.steps) / len(self.plan.steps)

    @property
    def compile_ms(self) -> float:
        """Planning, generating kernels, folding constants, and XLA's compiles."""
        return sum(partition.planning_ms + partition.compile_ms for partition in self.partitions)

    def with_constants(self, constants: Constants, disk: DiskCache) -> "Executable":
        """The same code on other values of the same shapes, which are folded and packed now."""
        twin = copy.copy(self)
        with x64_if(self.needs_x64):
            twin._take(constants, disk, self._folds)
        twin._schedule = []
        return twin

    def showing(self, tensors: Sequence[Tensor], **xla_options: Any) -> "Executable":
        """For a `Bound` that runs the same steps, and gives these results of theirs too."""
        twin, graph = copy.copy(self), self.plan.graph
        twin.plan = replace(self.plan, graph=replace(graph, outputs=(*graph.outputs, *tensors)))
        twin.partitions = tuple(
            partition.giving(tensors, xla_options) for partition in self.partitions
        )
        twin._output_ids = [*self._output_ids, *(t.id for t in tensors)]
        twin._wide = [*self._wide, *(t for t in tensors if t.dtype == DType.s64)]
        return twin

    def prepare(self, bound: bool) -> None:
        """Have XLA compile all that `Bound`, or else `run`, will need."""
        if not (codes := self._unloaded):
            self._compile(bound)
            return
        with backend_for(self.device).loading_later(self._code_cache):
            self._compile(bound)
        start = time.perf_counter()
        shared_ms = self._load(codes)
        self._unloaded = set()
        self._charge((time.perf_counter() - start) * 1e3 + shared_ms)

    def _compile(self, bound: bool) -> None:
        if bound:
            for partition in self.partitions:
                _ = partition.bound
        elif not self._schedule:
            self._schedule = self._plain_schedule()

    def run(self, values: dict[Any, Any], borrowed: bool) -> Results:
        """Run once, after `prepare`. `values` holds the inputs, and is used up.

        If some are `borrowed` host memory, which their owner may change next, this waits.
        """
        waits = borrowed or self._generated  # a kernel may be evicted as soon as we return
        if self._is_simple and not events.listeners:  # a tiny graph notices each step below
            _, compiled, constants, input_ids, output_ids, _, _ = self._schedule[0]
            values |= constants
            results = compiled(*map(values.__getitem__, input_ids))
            if waits:
                finish(results)
            return dict(zip(output_ids, results))  # noqa: B905
        staged = self._stage(values) if borrowed and self._staged_ids else {}
        addresses = self._take_addresses(values) if self._addressed else None
        copies: Copies | None = {} if self.placed or events.listeners else None
        with x64_if(self.needs_x64):
            run_schedule(self._schedule, values, self.transfers, copies, waits)
        if addresses:
            addresses.release()
            self._spare_addresses.append(addresses)
        self._staging.give_back(staged)
        return self.hand_over(values)

    def hand_over(self, values: Mapping[int, jax.Array]) -> Results:
        ranges.check(self._checked, values, self.graph.source)
        outputs = {i: values[i] for i in self._output_ids}
        for tensor in self._wide:
            outputs[tensor.id] = storage.from_storage(outputs[tensor.id], tensor.dtype)
        return outputs

    def _take(self, constants: Constants, disk: DiskCache, folds: Folds | None = None) -> None:
        self.constants = constants.resolve(self.plan, disk, folds)
        # Constants wait on the device of the partition that reads them.
        self.resident = [
            {
                t.id: moved(self.constants[t.id], partition.device)
                for t in partition.inputs
                if t.id in self.constants
            }
            for partition in self.partitions
        ]

    def _plain_schedule(self) -> list[PartitionCall]:
        last_reader = {t.id: p for p in self.partitions for t in p.inputs}
        kept = {t.id for t in self.plan.graph.outputs}
        schedule = []
        for partition, resident in zip(self.partitions, self.resident, strict=True):
            reads, writes = (
                [t.id for t in partition.plain_inputs],
                [t.id for t in partition.outputs],
            )
            spent = [i for i in reads if last_reader.get(i) is partition and i not in kept]
            if (table := partition.joining.table).id in reads:
                constants = [resident[i] for i in partition.joining.constants]
                resident = {i: array for i, array in resident.items() if i in reads}
                resident[table.id] = buffers.address_table(constants, partition.device)
            compiled, recycler = partition.plain(), self._recyclers.get(partition)
            if recycler:
                recycler.prepare()
            schedule.append(
                PartitionCall(partition, compiled, resident, reads, writes, spent, recycler)
            )
        return schedule

    def _prepare_buffers(self, constant_ids: Mapping[int, Any]) -> None:
        graph, on_cpu = self.graph, self.device.platform == "cpu" and not self.placed
        large = [t for t in graph.inputs if t.nbytes >= buffers.STAGED_BYTES and t.dtype.bits > 4]
        resident = {*constant_ids, *self._state.values()}
        staged = [t for t in large if on_cpu and t.id not in resident]
        self._staging, self._staged_ids = buffers.Staging(), [t.id for t in staged]
        # XLA would copy an array that is not on a cache line, but our kernels can read it as it is.
        by_xla = {t.id for step in self.plan.steps if not step.code for t in step.inputs}
        self._addressed = frozenset(self._staged_ids) - by_xla
        self._spare_addresses: deque[buffers.Addresses] = deque(maxlen=buffers.SPARE_SETS)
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
            is_state = any(t.id in self._state for t in partition.outputs)
            if size >= buffers.RECYCLED_BYTES and can_be_lent and not is_state:
                if (specs := tuple(map(partition.spec, partition.outputs))) not in shared:
                    shared[specs] = buffers.Recycler(partition.allocator)
                    spare_bytes += buffers.SPARE_SETS * size
                partition.recycled, self._recyclers[partition] = True, shared[specs]
        return spare_bytes

    def _take_addresses(self, values: dict[int, Any]) -> buffers.Addresses:
        try:
            addresses = self._spare_addresses.pop()
        except IndexError:
            addresses = buffers.Addresses(len(self._addressed), self.device)
        operands = addresses.of([values[i] for i in self._addressed])
        values.update(zip(self._addressed, operands, strict=True))
        return addresses

    def _stage(self, values: dict[int, Any]) -> dict[int, Any]:
        staged = {}
        for tensor_id in self._staged_ids:
            if buffers.needs_staging(array := values[tensor_id], tensor_id in self._addressed):
                aligned = self._staging.take(tensor_id, array.shape, array.dtype)
                aligned[...] = array
                values[tensor_id] = staged[tensor_id] = aligned
        return staged
