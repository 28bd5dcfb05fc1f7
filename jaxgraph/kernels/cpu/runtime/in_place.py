"""Order a launch that overwrites an input after the other launches that read it.

XLA goes by data dependencies alone, and without one it would copy the input twice.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from jaxgraph.kernels.cpu.runtime.calls import KernelCall
from jaxgraph.kernels.step import Step
from jaxgraph.ops import traits_of


def after_their_readers(steps: Sequence[Step]) -> list[Step]:
    """Such a launch gets a result of each reader as a further operand, which it ignores."""
    readers = _other_readers(steps)
    if not readers:
        return list(steps)
    ancestors: dict[int, int] = {}  # by tensor id, a bit for each step that it comes after
    bits, ordered = dict[Step, int](), []
    for number, step in enumerate(_postponed(steps, readers)):
        bits[step] = before = 1 << number
        for tensor in step.inputs:
            before |= ancestors.get(tensor.id, 0)
        further = []
        for reader in reversed(readers.get(step, ())):
            if reader in bits and not before & bits[reader]:
                further.append(reader)
                before |= ancestors[reader.outputs[0].id]
        ordered.append(_waiting_for(step, further) if further else step)
        ancestors.update((tensor.id, before) for tensor in step.outputs)
    return ordered


def _other_readers(steps: Sequence[Step]) -> dict[Step, list[Step]]:
    """For each launch that overwrites inputs, the others that read them, in their order."""
    sources: dict[int, int] = {}  # of tensors that XLA may hold as a view of another
    reading: dict[int, list[int]] = defaultdict(list)
    overwritten: dict[Step, list[int]] = {}
    for number, step in enumerate(steps):
        read = [sources.get(tensor.id, tensor.id) for tensor in step.inputs]
        if isinstance(step.lower, KernelCall):
            for tensor_id in read:
                reading[tensor_id].append(number)
            if step.lower.aliases:
                overwritten[step] = [read[at] for at in step.lower.aliases]
        elif len(read) == 1 and traits_of(step.ops[-1]).moves:
            sources[step.outputs[0].id] = read[0]
    return {
        step: [
            steps[n] for n in sorted({n for i in ids for n in reading[i]}) if steps[n] is not step
        ]
        for step, ids in overwritten.items()
    }


def _postponed(steps: Sequence[Step], readers: Mapping[Step, Sequence[Step]]) -> list[Step]:
    """One whose results no step reads moves behind its readers."""
    read = {tensor.id for step in steps for tensor in step.inputs}
    numbers = {step: number for number, step in enumerate(steps)}

    def rank(step: Step) -> float:
        is_last = not any(tensor.id in read for tensor in step.outputs)
        others = readers.get(step, ()) if is_last else ()
        return max([numbers[step], *(numbers[other] + 0.5 for other in others)])

    return sorted(steps, key=rank)


def _waiting_for(step: Step, launches: Sequence[Step]) -> Step:
    call = step.lower
    assert isinstance(call, KernelCall)
    orders = [each.lower.writes[0] for each in launches if isinstance(each.lower, KernelCall)]
    inputs = (*step.inputs, *(each.outputs[0] for each in launches))
    return replace(step, inputs=inputs, lower=replace(call, reads=[*call.reads, *orders]))
