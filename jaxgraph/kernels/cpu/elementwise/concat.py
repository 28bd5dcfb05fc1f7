"""Concat, with the elementwise ops around it."""

import itertools
import math
from collections.abc import Sequence

from jaxgraph.graph import DType, Op
from jaxgraph.kernels.cpu.elementwise.chain import MIN_ELEMENTS, write_elementwise
from jaxgraph.kernels.cpu.expr.nodes import Expr, placeholder
from jaxgraph.kernels.cpu.kernel import TASK_ELEMENTS, KernelBuilder, Lanes
from jaxgraph.kernels.cpu.region import Region
from jaxgraph.kernels.cpu.scope import Scope
from jaxgraph.kernels.cpu.vector.ir import ceil_div, round_up
from jaxgraph.kernels.declined import Declined
from jaxgraph.kernels.step import Step


def concatenation(scope: Scope, op: Op) -> list[Step]:
    """Each input goes straight to its place in the result, through the ops before and after."""
    (joined,), region = op.outputs, Region(scope, op)
    if joined.size < MIN_ELEMENTS * len(op.inputs) // 2:
        raise Declined("XLA's own loop is as fast at this size")
    if joined.dtype == DType.s64 or any(tensor.dtype != joined.dtype for tensor in op.inputs):
        raise Declined("it converts its inputs, or they are s64")
    parts = [region.read(tensor) for tensor in op.inputs]
    output, result = region.result(
        {joined: placeholder(0, joined.shape, parts[0].kind)}, joined.shape
    )
    k, axis, order = scope.kernel(output), op.attrs["axis"] % joined.rank, scope.orders[joined.id]
    starts = itertools.accumulate((part.shape[axis] for part in parts), initial=0)
    stores = [
        result.slice(axis, start, part.shape[axis]).filled(part).transpose(*order)
        for start, part in zip(starts, parts, strict=False)
    ]
    rows = math.prod(joined.shape[n] for n in order[: order.index(axis)])
    lines = [store.reshape(rows, -1) for store in stores]
    is_even = all(view.stride(1, k.lanes) in (0, 1) for line in lines for view in line.views())
    if is_even and joined.size <= rows * TASK_ELEMENTS:
        _write_side_by_side(k, lines)
    else:
        for store in stores:
            write_elementwise(k, store)
    return region.claim(k.finish(region.ops, "concat"))


def _write_side_by_side(k: KernelBuilder, parts: Sequence[Expr]) -> None:
    """One thread writes all parts of a row, or two would fight over its cache lines."""
    rows, width = parts[0].shape[0], sum(round_up(part.shape[1], k.lanes) for part in parts)
    height = ceil_div(TASK_ELEMENTS, width)
    (task,) = k.tasks(ceil_div(rows, height), cycles=rows * width / k.lanes * 5)
    k.stream_if_large(parts)
    for row in k.range(task * height, k.min((task + 1) * height, rows)):
        for part in parts:
            for column, count in k.vectors(part.shape[1]):
                k.evaluate(part, [row, column], Lanes(-1, count))
