"""Choose an implementation for every op, at one set of shapes."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from jaxgraph.compiler.cache import artefacts
from jaxgraph.compiler.cache.disk import NO_CACHE
from jaxgraph.compiler.devices import Device, find_device
from jaxgraph.compiler.options import Options
from jaxgraph.compiler.planning.bodies import PlannedBody, control_flow_step, may_gain
from jaxgraph.compiler.planning.extensions import implemented, optimized
from jaxgraph.compiler.planning.layout import memory_orders
from jaxgraph.compiler.planning.tracing import needed
from jaxgraph.compiler.planning.trials import Trials
from jaxgraph.compiler.planning.xla_steps import xla_steps
from jaxgraph.graph import Graph, Op, Order
from jaxgraph.kernels.backend import Backend
from jaxgraph.kernels.backends import backend_for, is_gpu
from jaxgraph.kernels.candidate import Choice
from jaxgraph.kernels.planner import Problem, Selection
from jaxgraph.kernels.step import Step
from jaxgraph.ops import traits_of
from jaxgraph.ops.opaque import Body, equation_of
from jaxgraph.passes.folding import Folding, fold_constants


@dataclass(frozen=True)
class Plan:
    graph: Graph
    folded: tuple[Step, ...]  # these read constants only, and run once
    steps: tuple[Step, ...]
    orders: Mapping[int, Order]
    devices: Mapping[int, Device]  # by op id
    choices: Mapping[int, Choice]  # by the id of each op that candidates were offered for
    declined: Mapping[int, str]  # by op id: why it is left to XLA
    donors: Mapping[int, int]  # by the id of an output, that of the input whose buffer it may get


def make_plan(
    graph: Graph,
    constants: Collection[int],
    options: Options,
    declared: bool,
    donors: Mapping[int, int] | None = None,
    folds_once: bool = True,
) -> Plan:
    """`donors` has, by the id of an output, that of the input whose buffer it will get."""
    orders = memory_orders(graph, constants, declared)
    engines = {name: find_device(name) for name in {options.engine, *options.place.values()}}
    devices = {op.id: engines[options.place.get(op.id, options.engine)] for op in graph.ops}
    claimed = implemented(graph, options)
    effects = [op.outputs[-1] for op in graph.ops if traits_of(op).has_effects]
    folded_ops = fold_constants(graph.ops, constants, kept_live=effects)
    donors = _through_views(graph, donors or {})
    chosen = _select(graph, folded_ops, options, orders, devices, claimed, donors, folds_once)
    loops = _control_flow([op for op in graph.ops if op.id not in chosen.covered], options)
    ordered = _in_order(graph, [*claimed, *chosen.steps, *loops])
    steps = needed(ordered, (t.id for t in graph.outputs))
    folding = fold_constants(steps, constants, kept_live=[*graph.outputs, *effects])
    orders |= chosen.orders
    return Plan(
        graph,
        folding.folded,
        folding.live,
        orders,
        devices,
        chosen.choices,
        chosen.declined,
        donors or {},
    )


def plan_body(
    body: Body, invariants: int, options: Options, donors: Mapping[int, int] | None = None
) -> PlannedBody:
    """So many of its first arguments stay the same from call to call.

    `donors` has, by the number of a result, that of the argument whose buffer it will get.
    """
    constants = {*body.graph.values, *(t.id for t in body.graph.inputs[:invariants])}
    by_id = {body.results[n].id: body.graph.inputs[m].id for n, m in (donors or {}).items()}
    graph, options = optimized(body.graph, constants, options, by_id)
    plan = make_plan(graph, constants, options, declared=False, donors=by_id, folds_once=False)
    steps: Sequence[Step] = plan.steps
    equations = filter(None, map(equation_of, graph.ops))
    if not any(each.calls_python for each in equations):  # an exception would strand the arena
        backend = backend_for(find_device(options.engine))
        steps = backend.with_arena(steps, {t.id for t in graph.outputs})
    return PlannedBody(body, plan.folded, steps, plan.orders)


def _through_views(graph: Graph, donors: Mapping[int, int]) -> dict[int, int]:
    """The same for the tensors that those outputs merely reshape."""
    found = dict(donors)
    for op in reversed(graph.ops if donors else ()):
        if traits_of(op).moves and op.outputs[0].id in found:
            found.setdefault(op.inputs[0].id, found[op.outputs[0].id])
    return found


def _control_flow(ops: Sequence[Op], options: Options) -> Iterator[Step]:
    """A step for each loop or branch whose bodies gain a kernel. The rest stay as JAX has them."""
    for op in ops:
        equation = equation_of(op)
        if (
            equation
            and equation.bodies
            and (options.extensions or any(map(may_gain, equation.bodies)))
        ):
            engine = options.place.get(op.id, options.engine)
            inner = replace(options, engine=engine, policy="fusion", cuts=(), place={})
            pairs = zip(equation.bodies, equation.invariants, strict=True)
            bodies = [plan_body(body, len(invariants), inner) for body, invariants in pairs]
            if any(body.is_worthwhile for body in bodies) or options.extensions:
                yield control_flow_step(op, equation, bodies)


def _select(
    graph: Graph,
    folding: Folding[Op],
    options: Options,
    orders: Mapping[int, Order],
    devices: Mapping[int, Device],
    claimed: Sequence[Step],
    donors: Mapping[int, int],
    folds_once: bool,
) -> Selection:
    """Each backend's choices, for its ops that no user's step has `claimed`."""
    barriers = {t.id for t in graph.outputs}.union(options.cuts)
    barriers.update(t.id for step in claimed for t in (*step.inputs, *step.outputs))
    taken = {op.id for step in claimed for op in step.ops}
    groups: dict[Device | None, list[Op]] = {}  # all CPU devices share one
    for op in folding.live:
        device = devices[op.id]
        if op.id not in taken:
            groups.setdefault(device if is_gpu(device) else None, []).append(op)
        for tensor in op.outputs:
            leaves = any(devices[reader.id] != device for reader in graph.consumers[tensor.id])
            if leaves or options.policy == "debug":
                barriers.add(tensor.id)

    selection = Selection()
    is_divided = options.policy == "debug" or bool(options.cuts or options.place)
    on_constants = {op.id for op in folding.folded} - taken
    ours_alone = not options.extensions and all(traits_of(op).built_in for op in graph.ops)
    for ops in groups.values():
        use_kernels = options.kernels != "xla"
        backend = backend_for(devices[ops[0].id], use_kernels, options.winograd, options.threads)
        known = {**orders, **selection.orders}
        timer = Trials(devices[ops[0].id]) if _tunes(backend, options) else None
        setting = is_divided, donors, folds_once, timer
        problem = Problem(graph, ops, on_constants, known, folding.constants, barriers, *setting)
        selection.add(
            artefacts.selection(options.disk if ours_alone else NO_CACHE, backend, problem)
        )
    return selection


def _tunes(backend: Backend, options: Options) -> bool:
    if options.tune is None:  # timings could choose other kernels, with other last bits, next time
        is_free = options.winograd != "always" and not options.deterministic
        return is_free and backend.distrusts_its_costs
    return options.tune and backend.identity is not None


def _in_order(graph: Graph, generated: Sequence[Step]) -> list[Step]:
    """Every op's step: a generated one in the place of its last op, and XLA's for the rest."""
    positions = {op.id: n for n, op in enumerate(graph.ops)}
    made = {t.id for step in generated for t in step.outputs}
    plain = xla_steps(graph, made)
    ranks, following = {step: positions[step.ops[0].id] for step in plain}, 0
    for step in reversed(generated):  # one that only prepares operands goes with its kernel
        if any(t.id in graph.tensors for t in step.outputs):
            following = positions[step.ops[-1].id]
        ranks[step] = following if step.inputs or step.code else -1  # numbers for any kernel
    return sorted([*plain, *generated], key=ranks.__getitem__)
