"""Group a plan's steps into partitions."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence

from jaxgraph.compiler.devices import Device
from jaxgraph.compiler.options import Options
from jaxgraph.compiler.partitions.partition import Originals, Partition
from jaxgraph.compiler.planning.plan import Plan
from jaxgraph.compiler.xla import xla_options
from jaxgraph.graph import Tensor
from jaxgraph.kernels.step import Step
from jaxgraph.ops import traits_of

MAX_LAUNCHES = 1024  # XLA compares all pairs of an executable's kernels


def make_partitions(plan: Plan, options: Options) -> tuple[Partition, ...]:
    def device(step: Step) -> Device:
        return plan.devices[step.ops[-1].id]  # earlier ops may only unpack constants

    def parted(writer: Step, tensor: Tensor, reader: Step) -> bool:
        return tensor.id in options.cuts or device(writer) != device(reader)

    if options.policy == "debug":
        numbers = {op.id: n for n, op in enumerate(plan.graph.ops)}
        stages = {step: numbers[step.ops[-1].id] for step in plan.steps}
    else:
        stages = _stages(plan.steps, parted)
    groups: dict[tuple[int, Device, int], list[Step]] = defaultdict(list)
    launches = Counter[Hashable]()
    for step in sorted(plan.steps, key=stages.__getitem__):
        stage = stages[step], device(step)
        groups[*stage, launches[stage] // MAX_LAUNCHES].append(step)
        launches[stage] += _is_a_launch(step)

    originals: Originals = {}
    partitions, wanted = [], {t.id for t in plan.graph.outputs}
    for (_, place, _), steps in reversed(groups.items()):
        made = {t.id: t for step in steps for t in step.outputs}
        inputs = {t.id: t for step in steps for t in step.inputs if t.id not in made}
        # JAX hands out donated buffers in order, to the first outputs that have their types.
        written = (t for t in made.values() if t.id in wanted)
        outputs = tuple(sorted(written, key=lambda t: t.id not in plan.donors))
        donors = (plan.donors[t.id] for t in outputs if t.id in plan.donors)
        donated = [inputs.pop(i) for i in donors if i in inputs and i not in wanted]
        reads = (*inputs.values(), *donated)
        wanted.update(t.id for t in reads)
        flags = xla_options(place, options.deterministic)
        partitions.append(
            (
                tuple(steps), reads, outputs, plan.orders, place, flags, plan.graph.fpmath,
                options.disk, originals, bool(options.extensions), len(donated),
            )
        )  # fmt: skip
    return tuple(Partition(*fields) for fields in reversed(partitions))


def _is_a_launch(step: Step) -> bool:
    """Whether it is sure to take a kernel of its own, as far as its kind tells."""
    return step.code is not None or not traits_of(step.ops[0]).elementwise


def _stages(steps: Sequence[Step], parted: Callable[[Step, Tensor, Step], bool]) -> dict[Step, int]:
    """Number the steps so that each parted edge leads to a later stage."""
    writers = {t.id: step for step in steps for t in step.outputs}
    readers: dict[Step, list[tuple[Step, bool]]] = defaultdict(list)
    stages = dict.fromkeys(steps, 0)
    for step in steps:
        for tensor in step.inputs:
            if writer := writers.get(tensor.id):
                gap = parted(writer, tensor, step)
                readers[writer].append((step, gap))
                stages[step] = max(stages[step], stages[writer] + gap)
    # Then as late as possible, so that a side branch stays with the op that reads it.
    for step in reversed(steps):
        if readers[step]:
            stages[step] = min(stages[reader] - gap for reader, gap in readers[step])
    return stages
