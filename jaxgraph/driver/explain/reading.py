"""Read a `Fusion` from the optimised HLO of each partition."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from jaxgraph.compiler import Executable, Partition, hlo
from jaxgraph.compiler.devices import engine_name
from jaxgraph.compiler.planning.plan import Plan
from jaxgraph.driver.explain.dataflow import Dataflow, Launch, Ref, Write
from jaxgraph.driver.explain.fusion import Buffer, Fusion, KernelInfo, Part, TransferInfo
from jaxgraph.driver.explain.labels import restore_labels
from jaxgraph.driver.explain.sources import inner_kernels, without_code
from jaxgraph.graph import Graph, Op, Tensor
from jaxgraph.kernels.step import Step
from jaxgraph.ops import flops

FOLDED = "folded into a constant"
UNUSED = "nothing needs its result"
VANISHED = "XLA left no instruction of it: a view, a change of layout, or merged into a neighbour"


@dataclass(frozen=True, eq=False)
class _Placed:
    """A launch, with where it runs and the step whose generated code it is."""

    number: int
    partition: int
    launch: Launch
    step: Step | None


def describe_fusion(executable: Executable) -> Fusion:
    """Read what `bind` runs."""
    graph, partitions = executable.plan.graph, executable.partitions
    flows = [_dataflow(partition) for partition in partitions]
    placed: list[_Placed] = []
    for n, (partition, flow) in enumerate(zip(partitions, flows, strict=True)):
        for launch in flow.launches:
            placed.append(_Placed(len(placed), n, launch, _step_of(launch, partition)))

    kernels = _with_flops(graph, placed, list(_kernels(executable.plan, placed)))
    launched = {op_id for kernel in kernels for op_id in kernel.op_ids}
    results = {t.id for t in graph.outputs}
    return Fusion(
        graph=without_code(graph),
        partitions=tuple(_part(n, partition) for n, partition in enumerate(partitions)),
        kernels=kernels,
        buffers=tuple(_buffers(executable, flows, placed, kernels)),
        transfers=tuple(
            TransferInfo(each.tensor, each.source, each.target, partitions.index(each.reader))
            for each in executable.transfers
        ),
        removed={i: why for i, why in _fates(executable.plan).items() if i not in launched},
        recomputed=_recomputed(flows, placed),
        declined=dict(sorted(executable.plan.declined.items())),
        choices=dict(sorted(executable.plan.choices.items())),
        handover_bytes=sum(t.nbytes for p in partitions for t in p.outputs if t.id not in results),
        bodies={s.ops[0].id: inner for s in executable.plan.steps if (inner := inner_kernels(s))},
    )


def _dataflow(partition: Partition) -> Dataflow:
    entry, computations = hlo.parse(partition.hlo_text())
    return Dataflow(entry, restore_labels(entry, computations, partition))


def _part(number: int, partition: Partition) -> Part:
    memory = partition.compiled.memory_analysis()
    op_ids = tuple(op.id for op in partition.ops)
    device = engine_name(partition.device)
    return Part(number, device, op_ids, memory.temp_size_in_bytes if memory else 0)


def _step_of(launch: Launch, partition: Partition) -> Step | None:
    for step in partition.steps:
        same_code = step.code and step.code.key == launch.code_key
        if same_code and {op.id for op in step.ops} == {*launch.kernel.op_ids}:
            return step
    return None


def _kernels(plan: Plan, placed: Sequence[_Placed]) -> Iterator[KernelInfo]:
    position = {op.id: n for n, op in enumerate(plan.graph.ops)}
    routed = (step for step in plan.steps if step.impl != "xla" and step.code is None)
    routes = {op.id: step.impl for step in routed for op in step.ops}
    computed = {i for p in placed if not p.launch.moves_only for i in p.launch.kernel.op_ids}
    for each in placed:
        launch, kernel = each.launch, each.launch.kernel
        yield KernelInfo(
            number=each.number,
            partition=each.partition,
            name=kernel.name,
            impl=kernel.impl,
            emitter=launch.emitter,
            routes=tuple(dict.fromkeys(routes[i] for i in kernel.op_ids if i in routes)),
            op_ids=tuple(sorted(kernel.op_ids, key=position.__getitem__)),
            bytes_read=kernel.bytes_read,
            bytes_written=kernel.bytes_written,
            # A move is an op's own work if that op has no other, as with a transpose.
            is_copy=launch.moves_only and computed.issuperset(kernel.op_ids),
        )


def _with_flops(
    graph: Graph, placed: Sequence[_Placed], kernels: Sequence[KernelInfo]
) -> tuple[KernelInfo, ...]:
    """A product counts where it is multiplied. Any other op is shared out by elements."""
    weights: dict[int, dict[int, tuple[bool, int]]] = defaultdict(dict)
    for each, kernel in zip(placed, kernels, strict=True):
        if not kernel.is_copy and not kernel.impl.endswith("_pack"):
            for op_id, elements in each.launch.elements.items():
                weights[op_id][each.number] = op_id in each.launch.products, elements
    shares: dict[int, float] = defaultdict(float)
    for op in graph.ops:
        heavy = {n: size for n, (is_product, size) in weights[op.id].items() if is_product}
        sizes = heavy or {n: size for n, (_, size) in weights[op.id].items()}
        for number, size in sizes.items():
            shares[number] += flops(op) * size / max(sum(sizes.values()), 1)
    return tuple(replace(kernel, flops=round(shares[kernel.number])) for kernel in kernels)


def _fates(plan: Plan) -> dict[int, str]:
    """By op id, why it would be in no kernel."""
    fates = {op.id: UNUSED for op in plan.graph.ops}
    fates |= {op.id: FOLDED for step in plan.folded for op in step.ops}
    return fates | {op.id: VANISHED for step in plan.steps for op in step.ops}


def _recomputed(flows: Sequence[Dataflow], placed: Sequence[_Placed]) -> dict[int, tuple[int, ...]]:
    numbers = {(each.partition, each.launch.kernel.name): each.number for each in placed}
    repeats: dict[int, set[int]] = defaultdict(set)
    for partition, flow in enumerate(flows):
        for op_id, names in flow.recomputed().items():
            repeats[op_id] |= {numbers[partition, name] for name in names}
    # A generated kernel is opaque to XLA. It repeats an op if another one finishes it too.
    for each in placed:
        if step := each.step:
            used = {t.id for t in (*step.outputs, *(t for op in step.ops for t in op.inputs))}
            for op in step.ops:
                if op.outputs[0].id in used:
                    repeats[op.id].add(each.number)
    return {i: tuple(sorted(kernels)) for i, kernels in repeats.items() if len(kernels) > 1}


def _buffers(
    executable: Executable,
    flows: Sequence[Dataflow],
    placed: Sequence[_Placed],
    kernels: Sequence[KernelInfo],
) -> Iterator[Buffer]:
    graph = executable.plan.graph
    aliases: dict[tuple[int, Ref], tuple[int, Ref]] = {}  # a parameter, and the result that it is
    results: dict[int, tuple[int, Ref]] = {}
    for n, (partition, flow) in enumerate(zip(executable.partitions, flows, strict=True)):
        for ref, index in flow.parameters.items():
            if index < len(partition.inputs) and partition.inputs[index].id in results:
                aliases[n, ref] = results[partition.inputs[index].id]
        for output, ref in zip(partition.outputs, flow.results, strict=True):
            results[output.id] = n, ref
    ports = {place: graph.tensors[i] for i, place in results.items() if i in graph.tensors}

    readers: dict[tuple[int, Ref], list[_Placed]] = defaultdict(list)
    for each in placed:
        for ref in each.launch.reads:
            readers[aliases.get((each.partition, ref), (each.partition, ref))].append(each)

    ops = {op.id: op for op in graph.ops}
    for each in placed:
        for write in each.launch.writes:
            place = each.partition, write.ref
            if not readers[place]:
                continue
            tensor = ports.get(place)
            if tensor is None and not kernels[each.number].is_copy:
                tensor = _tensor_of(write, each.step, readers[place], graph, ops)
            yield Buffer(
                type=tensor.type if tensor else f"{write.array.dtype}{list(write.array.shape)}",
                nbytes=write.array.nbytes,
                writer=each.number,
                readers=tuple(reader.number for reader in readers[place]),
                tensor_id=tensor.id if tensor else None,
                op_ids=(graph.producers[tensor.id].id,) if tensor else tuple(sorted(write.op_ids)),
            )


def _tensor_of(
    write: Write,
    step: Step | None,
    readers: Sequence[_Placed],
    graph: Graph,
    ops: Mapping[int, Op],
) -> Tensor | None:
    """XLA's buffer is an op's result if it has that size, and a kernel without the op reads it."""
    if step:
        return graph.tensors.get(step.outputs[write.ref[1]].id)
    others = [reader.launch.elements for reader in readers]
    for op_id in write.op_ids:
        if any(op_id not in elements for elements in others):
            fitting = [t for t in ops[op_id].outputs if t.size == write.array.size]
            if len(fitting) == 1:
                return fitting[0]
    return None
