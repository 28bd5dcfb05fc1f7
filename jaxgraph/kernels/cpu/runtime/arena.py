"""Keep the tensors that pass between our kernels in memory that lasts from one call to the next.

XLA allocates its temporary memory for each run, and a large block comes as fresh pages every time.
The launches that use the arena hand its address on, which also keeps them in the plan's order.
"""

import bisect
import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial

from jaxgraph.graph import DType, Tensor
from jaxgraph.kernels.cpu.runtime.calls import KernelCall, Places
from jaxgraph.kernels.cpu.vector.indices import round_up
from jaxgraph.kernels.cpu.vector.pointer import LINE
from jaxgraph.kernels.step import Step

LEAST_ARENA_BYTES = 8 << 20  # glibc learns to reuse blocks of up to 32 MB, XLA's own part included
_LEAST_BYTES = 16 << 10  # smaller tensors stay with XLA
_STAGGER = 5 * LINE  # so that tensors of one size do not fall in the same cache sets


def with_arena(steps: Sequence[Step], kept: Collection[int]) -> Sequence[Step]:
    """The same steps, of which only the `kept` tensors and those that XLA touches are XLA's."""
    by_xla = {t.id for step in steps if not _is_launch(step) for t in step.inputs}
    written = (t for step in steps if _is_launch(step) for t in step.outputs)
    private = {
        t.id: t
        for t in written
        if t.nbytes >= _LEAST_BYTES and t.id not in by_xla and t.id not in kept
    }
    offsets, size = _assign(steps, private)
    if size < LEAST_ARENA_BYTES:
        return steps
    users = [s for s in steps if any(t.id in offsets for t in (*s.inputs, *s.outputs))]
    lowest_id = min(t.id for step in steps for t in (*step.inputs, *step.outputs))
    handle_ids, handles, moved = itertools.count(min(lowest_id, 0) - 1, -1), list[Tensor](), {}
    for step in users:
        assert isinstance(step.lower, KernelCall)
        own = [offsets.get(t.id) for t in (*step.outputs, *step.inputs)]
        places = Places(size, step is users[0], step is users[-1], own)
        inputs = (*(t for t in step.inputs if t.id not in offsets), *handles[-1:])
        handles.append(Tensor(next(handle_ids), DType.u32, (2,)))
        outputs = (*(t for t in step.outputs if t.id not in offsets), handles[-1])
        lower = partial(step.lower.in_arena, places)
        moved[step] = replace(step, inputs=inputs, outputs=outputs, lower=lower, arena_bytes=size)
    return [moved.get(step, step) for step in steps]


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
