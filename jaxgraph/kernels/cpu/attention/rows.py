"""What attention and its gradient both do with rows: the steps of a softmax, and their stores."""

import math
from collections.abc import Callable

from jaxgraph.kernels.cpu.expr.nodes import VALUE, Expr
from jaxgraph.kernels.cpu.kernel import KernelBuilder, Lanes
from jaxgraph.kernels.cpu.loops import live, sweep
from jaxgraph.kernels.cpu.target.description import Target
from jaxgraph.kernels.cpu.target.microkernel import TileShape
from jaxgraph.kernels.cpu.vector import math as fn
from jaxgraph.kernels.cpu.vector.ir import Count, Index, IrValue, Variable


def tile_overhead(target: Target, tile: TileShape, keys: int, is_masked: bool) -> float:
    """A factor on the cycles of products whose tile of scores has this shape.

    Fewer rows wait longer for their panels, and a wider panel reaches further into a mask.
    """
    return (
        1
        + target.costs.attention_panel_wait / tile.mr
        + is_masked * tile.vectors * target.lanes / keys
    )


def shift_of(largest: IrValue) -> IrValue:
    """What is subtracted from the scores of a row, which may all be -inf."""
    return largest.k.select(largest.equals(-math.inf), 0.0, largest)


def exponential(score: IrValue, shift: IrValue) -> IrValue:
    return score.k.unit.decay(score - shift)


def inverse_of(empty_rows_are_zero: bool, sums: IrValue) -> IrValue:
    """Of the total of all lanes."""
    total = fn.across(sums, IrValue.__add__)
    return 1.0 / (total.k.select(total.equals(0.0), 1.0, total) if empty_rows_are_zero else total)


def values_times_zero(k: KernelBuilder, values: Expr, batch: Index, column: Index) -> IrValue:
    """A vector of the result for probabilities of 0. It is NaN where a value is not finite."""
    lanes, total = Lanes(-2, live(k, column, values.shape[1])), Variable(k.zeros)
    for key in k.range(values.shape[2]):
        total.value += k.evaluate(values, [batch, column, key], lanes) * 0.0
    return total.value


def store_block(
    k: KernelBuilder,
    result: Expr,
    batch: Index,
    first: Index,
    lines: Index,
    read: Callable[[Index, Index], IrValue],
) -> None:
    """Some lines of [batch, lines, columns]. `read(line, column)` gives sums along one of them."""
    place, columns = result.place, result.shape[-1]
    is_transposed = place.stride(-1, k.lanes) != 1 and place.leaf_view.inner_stride(-2) == 1

    def along(line: Index, column: Index, count: Count, sums: IrValue) -> None:
        k.evaluate(result, [batch, first + line, column], Lanes(-1, count), {VALUE: sums})

    def across(column: Index, line: Index, count: Count, sums: IrValue) -> None:
        lanes = Lanes(-2, count, aligned=isinstance(first, int))
        k.evaluate(result, [batch, first + line, column], lanes, {VALUE: sums})

    if is_transposed:
        sweep(k, columns, lines, lambda column, line, _: read(line, column), across, True)
    else:
        sweep(k, lines, columns, lambda line, column, _: read(line, column), along, False)
