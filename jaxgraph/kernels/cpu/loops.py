"""Loops over blocks, and the ragged ends of blocks and vectors."""

from collections.abc import Callable, Iterable

from jaxgraph.kernels.cpu.kernel import KernelBuilder
from jaxgraph.kernels.cpu.vector.indices import ceil_div
from jaxgraph.kernels.cpu.vector.ir import Count, Index, IrFunction, IrValue
from jaxgraph.kernels.cpu.vector.pointer import LINE
from jaxgraph.kernels.cpu.vector.shuffles import transposed

Reader = Callable[[Index, Index, Count], IrValue]
Writer = Callable[[Index, Index, Count, IrValue], object]


def extent(k: KernelBuilder, start: Index, size: Index, total: Index) -> Index:
    """The length of the block at `start`, a multiple of `size`: a plain number if all are alike."""
    if isinstance(total, int) and isinstance(size, int) and (total % size == 0 or total < size):
        return min(size, total)
    return k.min(total - start, size)


def live(k: IrFunction, start: Index, total: Index, step: int = 0) -> Count:
    """The live lanes of a vector at `start`, in a block that is a multiple of `step` long."""
    if isinstance(total, int) and total % (step or k.lanes) == 0:
        return None
    left = total - start
    return None if isinstance(left, int) and left >= k.lanes else left


def sweep(
    k: KernelBuilder, rows: Index, columns: Index, read: Reader, write: Writer, transpose: bool
) -> None:
    """Copy a block. `write` gets lanes along a row; with `transpose`, `read` gives a column's."""
    if not transpose:
        for i in k.range(rows):
            for j, count in k.vectors(columns):
                write(i, j, count, read(i, j, count))
        return
    for j in k.range(0, columns, k.lanes):
        for i in k.range(0, rows, k.lanes):
            height, width = live(k, i, rows), live(k, j, columns)
            picks = [j + n if width is None else k.min(j + n, columns - 1) for n in range(k.lanes)]
            square = transposed(k, [read(i, pick, height) for pick in picks])
            for n, vector in enumerate(square):
                with k.when(height is None or height > n):
                    write(i + n, j, width, vector)


def split_range(k: KernelBuilder, split: Index, splits: Index, parts: int) -> Iterable[Index]:
    """The parts that fall to one of several tasks."""
    if splits == parts:
        return [split]
    return k.range(split * parts // splits, (split + 1) * parts // splits)


def odd_lines(words: int) -> int:
    """A row stride of an odd number of cache lines, so that rows fall in different sets."""
    return (ceil_div(words * 4, LINE) | 1) * LINE // 4
