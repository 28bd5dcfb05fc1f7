"""Concat, with the elementwise ops around it."""

import itertools
import math
from collections.abc import Iterator, Sequence

from jaxgraph.graph import DType, Op
from jaxgraph.kernels.candidate import Candidate, Declined
from jaxgraph.kernels.cpu.elementwise.chain import Chain
from jaxgraph.kernels.cpu.expr.nodes import Expr, placeholder
from jaxgraph.kernels.cpu.kernel import KernelBuilder, Lanes
from jaxgraph.kernels.cpu.region import Region
from jaxgraph.kernels.cpu.scope import CpuScope
from jaxgraph.kernels.cpu.vector.indices import ceil_div, round_up
from jaxgraph.kernels.step import Step


def concatenation(scope: CpuScope, op: Op) -> Iterator[Candidate]:
    """Each input goes straight to its place in the result, through the ops before and after."""
    (whole,), region = op.outputs, Region(scope, op)
    if whole.size < scope.costs.least_passes * len(op.inputs) // 2:
        raise Declined("XLA's own loop is as fast at this size")
    if whole.dtype == DType.s64 or any(tensor.dtype != whole.dtype for tensor in op.inputs):
        raise Declined("it converts its inputs, or they are s64")
    parts = [region.read(tensor) for tensor in op.inputs]
    output, result = region.result(
        {whole: placeholder(whole.shape, kind=parts[0].kind)}, whole.shape
    )
    axis, order = op.attrs["axis"] % whole.rank, scope.order(whole)
    starts = itertools.accumulate((part.shape[axis] for part in parts), initial=0)
    stores = [
        result.slice(axis, start, part.shape[axis]).filled(part).transpose(*order)
        for start, part in zip(starts, parts, strict=False)
    ]
    rows = math.prod(whole.shape[n] for n in order[: order.index(axis)])
    lines = [store.reshape(rows, -1) for store in stores]
    lanes = scope.target.lanes
    is_even = all(view.stride(1, lanes) in (0, 1) for line in lines for view in line.views())
    is_side_by_side = is_even and whole.size <= rows * scope.costs.task_elements
    chains = [] if is_side_by_side else [Chain.of(store, lanes).contiguous() for store in stores]

    def emit() -> list[Step]:
        k = scope.kernel(output)
        if is_side_by_side:
            _write_side_by_side(k, lines)
        for chain in chains:
            chain.write(k)
        return [k.finish(region.ops, "concat")]

    yield region.candidate("concat", emit)


def _write_side_by_side(k: KernelBuilder, parts: Sequence[Expr]) -> None:
    """One thread writes all parts of a row, or two would fight over its cache lines."""
    rows, width = parts[0].shape[0], sum(round_up(part.shape[1], k.lanes) for part in parts)
    height = ceil_div(k.target.costs.task_elements, width)
    (task,) = k.tasks(ceil_div(rows, height), cycles=rows * width / k.lanes * 5)
    k.stream_if_large(parts)
    for row in k.range(task * height, k.min((task + 1) * height, rows)):
        for part in parts:
            for column, count in k.vectors(part.shape[1]):
                k.evaluate(part, [row, column], Lanes(-1, count))
