"""Share work among many threads: finely enough for all, and within a budget of scratch."""

from collections.abc import Callable

from jaxgraph.kernels.cpu.target.description import Target
from jaxgraph.kernels.cpu.vector.indices import ceil_div, round_up

_PLENTY = 4  # tasks for each thread, from which the last ones hardly matter
_MARGIN = 0.9
_FINEST = 8  # a streaming task shrinks to this fraction of its usual size at most
_THREAD_BYTES = 2 << 20  # of scratch that each thread may have, beside four times the tensors
_FEW_THREADS = 4  # so many always run


def block_rows(
    target: Target,
    usual: int,
    mr: int,
    parts: int,
    cut: Callable[[int], tuple[int, int]],
    packing: float = 0.0,
) -> int:
    """`usual`, or fewer rows if the threads then end sooner. Each block makes `parts` tasks.

    `cut` gives the number of blocks, and the rows in each, that come of asking for some rows.
    `packing` is the work, in tasks, that each thread has to repeat for a block that it takes up.
    """

    def longest_share(wanted: int) -> float:
        blocks, rows = cut(wanted)
        waves = ceil_div(blocks * parts, target.threads)
        products = waves * (round_up(rows, mr) + target.costs.block_start_rows)
        return products + ceil_div(waves, parts) * rows * packing

    if cut(usual)[0] * parts >= _PLENTY * target.threads:
        return usual
    best = min(reversed(range(mr, usual, mr)), key=longest_share, default=usual)
    return best if longest_share(best) < _MARGIN * longest_share(usual) else usual


def cut_evenly(rows: int) -> Callable[[int], tuple[int, int]]:
    return lambda wanted: (ceil_div(rows, wanted), min(rows, wanted))


def task_elements(target: Target, total: int) -> int:
    """What a task of a streaming kernel should move."""
    usual = target.costs.task_elements
    return max(min(usual, ceil_div(total, target.threads)), usual // min(target.threads, _FINEST))


def affordable_threads(target: Target, scratch_bytes: int, tensor_bytes: int) -> int:
    """How many may each have so much scratch, for a kernel on tensors of so many bytes."""
    budget = 4 * tensor_bytes + _THREAD_BYTES * target.threads
    return min(target.threads, max(budget // scratch_bytes, _FEW_THREADS))
