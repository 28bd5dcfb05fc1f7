"""Cut work finer where it would leave many threads idle."""

from collections.abc import Callable

from jaxgraph.kernels.cpu.target.description import Target
from jaxgraph.kernels.cpu.vector.indices import ceil_div, round_up

_PLENTY = 4  # tasks for each thread, from which the last ones hardly matter
_MARGIN = 0.9
_FINEST = 8  # a streaming task shrinks to this fraction of its usual size at most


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
