"""Chains of elementwise ops and changes of layout, where XLA leaves bandwidth unused."""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from jaxgraph.graph import Op
from jaxgraph.kernels.candidate import Candidate, Declined
from jaxgraph.kernels.cpu.expr.nodes import VALUE, Expr, literal, placeholder
from jaxgraph.kernels.cpu.expr.stores import destinations, in_memory_order
from jaxgraph.kernels.cpu.kernel import KernelBuilder, Lanes
from jaxgraph.kernels.cpu.loops import extent, sweep
from jaxgraph.kernels.cpu.region import Region
from jaxgraph.kernels.cpu.scope import CpuScope
from jaxgraph.kernels.cpu.sharing import task_elements
from jaxgraph.kernels.cpu.vector.indices import ceil_div, round_up, unravel
from jaxgraph.kernels.cpu.vector.ir import Count, Index, IrValue
from jaxgraph.kernels.step import Step
from jaxgraph.ops import traits_of


def elementwise(scope: CpuScope, op: Op) -> Iterator[Candidate]:
    """`op` with the elementwise ops that lead to it."""
    output = op.outputs[0]
    if output.size < scope.costs.least_chain:
        raise Declined("XLA's own loop is as fast at this size")
    if len(op.outputs) > 1 or scope.reduces(op):
        raise Declined("it is not elementwise")
    region, size = Region(scope, op), 0 if traits_of(op).embeds else output.size
    (value,) = region.apply(op, lambda tensor: region.read(tensor, size=size))
    result = scope.store(value, output)
    is_view = value.op == "load" and value.view == result.place.view
    if is_view and not (output in scope.graph.outputs and value.source in scope.graph.inputs):
        raise Declined("it moves no data")
    if traits_of(op).embeds and len(region.ops) == 1:
        raise Declined("it only copies, which XLA does as fast")
    chain = Chain.of(result, scope.target.lanes).contiguous()
    yield region.candidate("eltwise", lambda: [chain.step(scope, region.ops)])


def write_without_sums(k: KernelBuilder, result: Expr) -> None:
    """Run a product's epilogue where the product is empty."""
    Chain.of(result.filled(literal(0, "float", result.shape)), k.lanes).write(k)


@dataclass(frozen=True)
class Chain:
    """A store over its whole shape, whose last axis is the innermost in the output's memory."""

    result: Expr
    lanes: int
    transposes: bool  # whether the value lies along the axis before the last

    @staticmethod
    def of(result: Expr, lanes: int) -> "Chain":
        result = _simplified(result, lanes)
        value, last = result.args[0], len(result.shape) - 1
        along = next((axis for axis in range(last) if value.stride(axis) == 1), None)
        if along is None or value.stride(last, lanes) in (0, 1):
            return Chain(result, lanes, transposes=False)
        others = [axis for axis in range(last) if axis != along]
        return Chain(result.transpose(*others, along, last), lanes, transposes=True)

    def contiguous(self) -> "Chain":
        """Itself. Declines if it would gather its large operands, or leave most lanes idle."""
        size, lanes = math.prod(self.result.shape), self.lanes
        views = self.result.args[0].views("load", "place")
        large = [view for view in views if view.elements * lanes > size]
        gathers = any(view.stride(self._read_axis, lanes) not in (0, 1, -1) for view in large)
        gathers = gathers and not _swaps_neighbours(self.result, lanes)
        if gathers or 2 * self.result.shape[-1] < lanes:
            raise Declined("its operands lie in memory in different orders, or in short runs")
        return self

    def step(self, scope: CpuScope, ops: Sequence[Op]) -> Step:
        """As a kernel of its own."""
        k = scope.kernel(*destinations([self.result]))
        if not self.transposes:
            k.update_in_place([self.result])
        self.write(k)
        return k.finish(ops, "eltwise")

    def write(self, k: KernelBuilder) -> None:
        (value, place), (*outer, rows, columns) = self.result.args, self.result.shape
        elements = task_elements(k.target, math.prod(value.shape))
        most = elements // (4 * k.lanes) if self.transposes else elements
        width = round_up(ceil_div(columns, ceil_div(columns, most)), k.lanes)
        height = min(rows, round_up(ceil_div(elements, width), k.lanes if self.transposes else 1))
        planes = math.prod(outer)
        depth = min(planes, max(1, elements // (rows * columns)))  # small planes share a task
        grid = ceil_div(planes, depth), ceil_div(rows, height), ceil_div(columns, width)
        cycles = math.prod(value.shape) / k.lanes * (len(value.nodes()) / 2 + 4)
        layer, down, across = k.tasks(*grid, cycles=cycles)
        if not self.transposes:
            k.stream_if_large([self.result])
        front, top, left = layer * depth, down * height, across * width
        storing = placeholder(value.shape, kind=value.kind).apply("store", place)

        def read(prefix: Sequence[Index], i: Index, j: Index, count: Count) -> IrValue:
            return k.evaluate(value, [*prefix, top + i, left + j], Lanes(self._read_axis, count))

        def write(
            prefix: Sequence[Index], i: Index, j: Index, count: Count, vector: IrValue
        ) -> None:
            k.evaluate(storing, [*prefix, top + i, left + j], Lanes(-1, count), {VALUE: vector})

        block = extent(k, top, height, rows), extent(k, left, width, columns)
        for plane in k.range(extent(k, front, depth, planes)):
            prefix = unravel(front + plane, outer)
            sweep(k, *block, partial(read, prefix), partial(write, prefix), self.transposes)

    @property
    def _read_axis(self) -> int:
        return -2 if self.transposes else -1


def _simplified(result: Expr, lanes: int) -> Expr:
    """In the output's memory order, with at least two axes, each as long as all operands allow."""
    result = in_memory_order(result)
    # Every place where some operand's stride breaks, counted from the innermost element.
    # An index can be worked out lane by lane instead.
    breaks, buffers = {1, result.shape[0]}, result.views("load", "place")
    for view in result.views():
        own = itertools.accumulate((size for size, _ in reversed(view.runs)), operator.mul)
        breaks.update(edge for edge in own if edge >= lanes or view in buffers)
    edges = sorted(breaks - {2} if _swaps_neighbours(result, lanes) else breaks)
    if any(outer % inner for inner, outer in itertools.pairwise(edges)):
        raise Declined("its operands are reshaped in ways that do not line up")
    sizes = [outer // inner for inner, outer in itertools.pairwise(edges)] or [1]
    return result.reshape(1, *reversed(sizes))


def _swaps_neighbours(result: Expr, lanes: int) -> bool:
    """Whether it exchanges the members of pairs, and all its operands are a shuffle away."""
    views = result.views("load")
    has_pairs = any(view.axes[-1][-1:] == ((2, -1),) for view in views)
    return has_pairs and all(view.near_offsets(-1, min(lanes, 4), aligned=True) for view in views)
