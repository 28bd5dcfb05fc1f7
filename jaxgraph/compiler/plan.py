"""Choose an implementation for every op, at one set of shapes."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import jax

from jaxgraph.compiler import artefacts
from jaxgraph.compiler.disk import NO_CACHE
from jaxgraph.compiler.extensions import implemented
from jaxgraph.compiler.layout import memory_orders, weights_order
from jaxgraph.compiler.options import Device, Options, find_device
from jaxgraph.frontend.custom_ops import is_built_in
from jaxgraph.graph import FpMath, Graph, Op, Order
from jaxgraph.kernels import gpu
from jaxgraph.kernels.cpu.backend import Selection
from jaxgraph.kernels.cpu.runtime.code import ffi_is_known
from jaxgraph.kernels.cpu.scope import Scope
from jaxgraph.kernels.cpu.target.host import host
from jaxgraph.kernels.step import Step
from jaxgraph.ops import lower_op
from jaxgraph.ops.numerics import isolate_product
from jaxgraph.passes.folding import fold_constants


@dataclass(frozen=True)
class Plan:
    graph: Graph
    folded: tuple[Step, ...]  # these read constants only, and run once
    steps: tuple[Step, ...]
    orders: Mapping[int, Order]
    devices: Mapping[int, Device]  # by op id
    declined: Mapping[int, str]  # by op id: why no generated kernel took it


def make_plan(graph: Graph, constants: Collection[int], options: Options, declared: bool) -> Plan:
    orders = memory_orders(graph, constants, declared)
    engines = {name: find_device(name) for name in {options.engine, *options.place.values()}}
    devices = {op.id: engines[options.place.get(op.id, options.engine)] for op in graph.ops}
    claimed = implemented(graph, options)
    selection = _generated_kernels(graph, constants, options, orders, devices, claimed)
    steps = needed(_in_order(graph, [*claimed, *selection.steps]), (t.id for t in graph.outputs))

    folding = fold_constants(steps, constants, kept_live=graph.outputs)
    for step in folding.live:
        op = step.ops[0]
        on_cpu = step.code is None and devices[op.id].platform == "cpu"
        if on_cpu and op.kind == "Convolution" and op.inputs[1].id in folding.constants:
            orders[op.inputs[1].id] = weights_order(op)
    return Plan(graph, folding.folded, folding.live, orders, devices, selection.declined)


def _generated_kernels(
    graph: Graph,
    constants: Collection[int],
    options: Options,
    orders: dict[int, Order],
    devices: Mapping[int, Device],
    claimed: Sequence[Step],
) -> Selection:
    """For the ops that no step has `claimed` already."""
    folding = fold_constants(graph.ops, constants)
    fixed, live = folding.constants, []
    barriers = {t.id for t in graph.outputs}.union(options.cuts)
    barriers.update(t.id for step in claimed for t in (*step.inputs, *step.outputs))
    taken = {op.id for step in claimed for op in step.ops}
    for op in folding.live:
        if op.id not in taken:
            live.append(op)
        for tensor in op.outputs:
            leaves = any(
                devices[reader.id] != devices[op.id] for reader in graph.consumers[tensor.id]
            )
            if leaves or options.policy == "debug":
                barriers.add(tensor.id)
    selection, special = Selection(), options.kernels != "xla"
    gpus = dict.fromkeys(device for device in devices.values() if gpu.has_routes(device))
    on_cpus = [op for op in live if devices[op.id] not in gpus]
    if special and on_cpus and (isa := host()) and ffi_is_known():
        scope = Scope(graph, isa, orders, fixed, barriers, options.winograd)
        scope.taken |= taken
        ours_alone = not options.extensions and all(is_built_in(op.kind) for op in graph.ops)
        disk = options.disk if ours_alone else NO_CACHE
        selection = artefacts.kernel_selection(disk, scope, on_cpus)
    for device in gpus:
        op_ids = {op_id for op_id in devices if devices[op_id] == device} - taken
        card = gpu.Scope(graph, device, op_ids, orders, fixed, barriers)
        steps, declined = gpu.select_routes(card, [op for op in live if op.id in op_ids], special)
        selection.steps += steps
        selection.declined |= declined
    return selection


def _in_order(graph: Graph, generated: Sequence[Step]) -> list[Step]:
    """Every op's step: a generated one in the place of its last op, and XLA's for the rest."""
    positions = {op.id: n for n, op in enumerate(graph.ops)}
    made = {t.id for step in generated for t in step.outputs}
    plain = [step for step in xla_steps(graph) if not any(t.id in made for t in step.outputs)]
    ranks, following = {step: positions[step.ops[0].id] for step in plain}, 0
    for step in reversed(generated):  # one that only prepares operands goes with its kernel
        if any(t.id in graph.tensors for t in step.outputs):
            following = positions[step.ops[-1].id]
        ranks[step] = following
    return sorted([*plain, *generated], key=ranks.__getitem__)


def xla_steps(graph: Graph) -> list[Step]:
    """One for each op."""
    reduced: set[int] = set()  # tensors that a reduction reads, with no product in between
    steps = []
    for op in reversed(graph.ops):
        is_product = op.kind == "MatMul" or op.kind.startswith("Conv") or not is_built_in(op.kind)
        is_reduced = any(t.id in reduced for t in op.outputs)
        steps.append(_xla_step(op, graph.fpmath, isolate=is_product and is_reduced))
        if _may_reduce(op) or (is_reduced and not is_product):
            reduced.update(t.id for t in op.inputs)
    return steps[::-1]


def _may_reduce(op: Op) -> bool:
    words = ("Reduce", "Norm", "Soft", "Pool", "BiasAddBackward", "PReLUBackward")
    return any(word in op.kind for word in words) or not is_built_in(op.kind)


def _xla_step(op: Op, fpmath: FpMath, isolate: bool) -> Step:
    def lower(*operands: jax.Array) -> Sequence[jax.Array]:
        results = lower_op(op, operands, fpmath)
        return list(map(isolate_product, results)) if isolate else results

    return Step((op,), op.inputs, op.outputs, lower, key=repr(op))


def needed(steps: Sequence[Step], wanted: Iterable[int]) -> list[Step]:
    """The steps on which the wanted tensors depend, in their order."""
    missing, kept = set(wanted), []
    for step in reversed(steps):
        if any(t.id in missing for t in step.outputs):
            missing.update(t.id for t in step.inputs)
            kept.append(step)
    return kept[::-1]


def trace(steps: Iterable[Step], values: dict[int, jax.Array]) -> None:
    """Apply `steps` in turn, adding their results to `values`."""
    for step in steps:
        with jax.named_scope(step.scope):
            results = step.lower(*(values[t.id] for t in step.inputs))
        values.update(zip((t.id for t in step.outputs), results, strict=True))
