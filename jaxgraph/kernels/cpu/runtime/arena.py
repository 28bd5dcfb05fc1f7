"""Keep the tensors that pass between our kernels in memory that lasts from one call to the next.

XLA allocates its temporary memory for each run, and a large block comes as fresh pages every time.
The launches that use the arena hand its address on, which also keeps them in the plan's order.
"""

import bisect
import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from jaxgraph.graph import DType, Tensor
from jaxgraph.kernels.cpu.runtime.calls import ArenaCall, KernelCall
from jaxgraph.kernels.cpu.vector.indices import round_up
from jaxgraph.kernels.cpu.vector.pointer import LINE
from jaxgraph.kernels.step import Joining, Step

LEAST_ARENA_BYTES = 8 << 20  # glibc learns to reuse blocks of up to 32 MB, XLA's own part included
_LEAST_BYTES = 16 << 10  # smaller tensors stay with XLA
_LEAST_JOINED = 8  # launches, under which the arena would cost what joining them saves
_STAGGER = 5 * LINE  # so that tensors of one size do not fall in the same cache sets


def with_arena(
    steps: Sequence[Step], kept: Collection[int], joining: Joining | None
) -> Sequence[Step]:
    """The same steps, of which only the `kept` tensors and those that XLA touches are XLA's.

    With `joining`, launches that follow each other become one step, and one call of XLA's.
    """
    by_xla = {t.id for step in steps if not _is_launch(step) for t in step.inputs}
    in_place = {new for step in steps for new in _overwritten(step).values()}
    joins = bool(joining) and sum(map(_is_launch, steps)) >= _LEAST_JOINED
    written = (t for step in steps if _is_launch(step) for t in step.outputs)
    large = (t for t in written if joins or t.nbytes >= _LEAST_BYTES)
    outside = {*by_xla, *kept, *in_place}
    offsets, size = _assign(steps, {t.id: t for t in large if t.id not in outside})
    if size < LEAST_ARENA_BYTES and not joins:
        return steps
    groups = _runs(steps, by_xla) if joins else [[step] for step in steps]
    users = [
        n
        for n, (first, *others) in enumerate(groups)
        if others or any(t.id in offsets for t in (*first.inputs, *first.outputs))
    ]
    lowest_id = min(t.id for step in steps for t in (*step.inputs, *step.outputs))
    lowest_id = min(lowest_id, joining.table.id if joining else 0)
    handle_ids, handles = itertools.count(lowest_id - 1, -1), list[Tensor]()
    moved = [group[0] for group in groups]
    for n in users:
        call = ArenaCall(
            groups[n], offsets, joining if joins else None, size, n == users[0], n == users[-1]
        )
        inputs = (*call.inputs, *handles[-1:])
        handles.append(Tensor(next(handle_ids), DType.u32, (2,)))
        outputs = (*call.outputs, handles[-1])
        moved[n] = replace(
            moved[n], inputs=inputs, outputs=outputs, lower=call, arena_bytes=max(size, 1)
        )
    return moved


def _runs(steps: Sequence[Step], by_xla: Collection[int]) -> list[list[Step]]:
    """Each of XLA's steps is alone, and goes ahead of a run of launches that it does not need.

    XLA must see it if a buffer is read after it is overwritten, or may be read through a view.
    """
    groups: list[list[Step]] = []
    run, made, gone = list[Step](), set[int](), set[int]()
    for step in steps:
        read, overwritten = {t.id for t in step.inputs}, _overwritten(step).keys()
        is_alone = not _is_launch(step) or any(i in by_xla or i in made for i in overwritten)
        if run and (read & gone or (is_alone and (read & made or _is_launch(step)))):
            groups.append(run)
            run, made, gone = [], set(), set()
        if is_alone:
            groups.append([step])
        else:
            run.append(step)
            made.update(t.id for t in step.outputs)
            gone.update(overwritten)
    return [*groups, run] if run else groups


def _overwritten(step: Step) -> dict[int, int]:
    """By the id of an input, that of the output in its place."""
    aliases = step.lower.aliases if isinstance(step.lower, KernelCall) else {}
    return {step.inputs[old].id: step.outputs[new].id for old, new in aliases.items()}


def _is_launch(step: Step) -> bool:
    return isinstance(step.lower, KernelCall)


def _assign(steps: Sequence[Step], tensors: Mapping[int, Tensor]) -> tuple[dict[int, int], int]:
    """An offset for each tensor, in the lowest gap that holds it, and the bytes that all take."""
    last_use = {t.id: step for step in steps for t in (*step.outputs, *step.inputs)}
    spans: dict[int, tuple[int, int]] = {}
    live: list[tuple[int, int]] = []  # in order of address
    for step in steps:
        for tensor in (t for t in step.outputs if t.id in tensors):
            size, start = round_up(tensor.nbytes, LINE) + _STAGGER, 0
            for other_start, other_end in live:
                if other_start - start >= size:
                    break
                start = other_end
            spans[tensor.id] = start, start + size
            bisect.insort(live, spans[tensor.id])
        for tensor_id in {t.id for t in (*step.outputs, *step.inputs)}:
            if tensor_id in spans and last_use[tensor_id] is step:
                live.remove(spans[tensor_id])
    offsets = {tensor_id: start for tensor_id, (start, _) in spans.items()}
    return offsets, max((end for _, end in spans.values()), default=0)
