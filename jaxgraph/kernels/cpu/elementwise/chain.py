"""Chains of elementwise ops and changes of layout, where XLA leaves bandwidth unused."""

import itertools
import math
import operator

from jaxgraph.graph import Op
from jaxgraph.kernels.cpu.expr.nodes import Expr, literal, placeholder
from jaxgraph.kernels.cpu.expr.reduction import reductions
from jaxgraph.kernels.cpu.kernel import TASK_ELEMENTS, KernelBuilder, Lanes
from jaxgraph.kernels.cpu.loops import extent, sweep
from jaxgraph.kernels.cpu.region import Region
from jaxgraph.kernels.cpu.scope import Scope
from jaxgraph.kernels.cpu.vector.ir import Count, Index, IrValue, ceil_div, round_up, unravel
from jaxgraph.kernels.declined import Declined
from jaxgraph.kernels.step import Step

MIN_ELEMENTS = 1 << 16  # for work that takes several kernels, or one with several parts
_MIN_CHAIN = 1 << 12  # from here XLA may wake threads, which takes longer than the work


def elementwise(scope: Scope, op: Op) -> list[Step]:
    """Tried from the last op backwards, so that it draws in all that leads to `op`."""
    output = op.outputs[0]
    if output.size < _MIN_CHAIN:
        raise Declined("XLA's own loop is as fast at this size")
    if len(op.outputs) > 1 or reductions(scope.alone(op)):
        raise Declined("it is not elementwise")
    region = Region(scope, op)
    (value,) = region.apply(op, lambda tensor: region.read(tensor, size=output.size))
    result = scope.store(value, output)
    is_view = value.op == "load" and value.view == result.args[1].view
    if is_view and not (output in scope.graph.outputs and value.payload in scope.graph.inputs):
        raise Declined("it moves no data")
    k = scope.kernel(output)
    write_elementwise(k, result)
    return region.claim(k.finish(region.ops, "eltwise"))


def write_without_sums(k: KernelBuilder, result: Expr) -> None:
    """Run a product's epilogue where the product is empty."""
    zero = literal(0, "float", result.shape)
    write_elementwise(k, result.filled(zero), however_slow=True)


def write_elementwise(k: KernelBuilder, result: Expr, however_slow: bool = False) -> None:
    """Run a store over its whole shape, in memory order."""
    result = _simplified(result, k.lanes)
    value, place = result.args
    turn_axis = next((n for n in range(len(result.shape) - 1) if value.stride(n) == 1), None)
    turn = turn_axis is not None and value.stride(-1, k.lanes) not in (0, 1)
    if turn:
        others = [n for n in range(len(result.shape) - 1) if n != turn_axis]
        result = result.transpose(*others, turn_axis or 0, len(others) + 1)
        value, place = result.args
    *outer, rows, columns = result.shape
    size = math.prod(result.shape)
    large = [view for view in value.views("load") if view.elements * k.lanes > size]
    gathers = any(view.stride(-1 - turn, k.lanes) not in (0, 1) for view in large)
    if (gathers or 2 * columns < k.lanes) and not however_slow:
        raise Declined("its operands lie in memory in different orders, or in short runs")

    most = TASK_ELEMENTS // (4 * k.lanes) if turn else TASK_ELEMENTS
    width = round_up(ceil_div(columns, ceil_div(columns, most)), k.lanes)
    height = min(rows, round_up(ceil_div(TASK_ELEMENTS, width), k.lanes if turn else 1))
    grid = math.prod(outer), ceil_div(rows, height), ceil_div(columns, width)
    plane, down, across = k.tasks(*grid, cycles=size / k.lanes * (len(value.nodes()) / 2 + 4))
    if not turn:
        k.stream_if_large([result])
    top, left, prefix = down * height, across * width, unravel(plane, outer)
    storing = placeholder(0, result.shape, value.kind).apply("store", place)

    def read(i: Index, j: Index, count: Count) -> IrValue:
        return k.evaluate(value, [*prefix, top + i, left + j], Lanes(-1 - turn, count))

    def write(i: Index, j: Index, count: Count, vector: IrValue) -> None:
        k.evaluate(storing, [*prefix, top + i, left + j], Lanes(-1, count), {0: vector})

    sweep(k, extent(k, top, height, rows), extent(k, left, width, columns), read, write, turn)


def _simplified(result: Expr, lanes: int) -> Expr:
    """In the output's memory order, with at least two axes, each as long as all operands allow."""
    assert result.args[1].view
    result = result.arranged_like(result.args[1].view, (-1,))
    # Every place where some operand's stride breaks, counted from the innermost element.
    # An index can be worked out lane by lane instead.
    breaks, buffers = {1, result.shape[0]}, result.views("load", "place")
    for view in result.views():
        own = itertools.accumulate((size for size, _ in reversed(view.runs)), operator.mul)
        breaks.update(edge for edge in own if edge >= lanes or view in buffers)
    edges = sorted(breaks)
    if any(outer % inner for inner, outer in itertools.pairwise(edges)):
        raise Declined("its operands are reshaped in ways that do not line up")
    sizes = [outer // inner for inner, outer in itertools.pairwise(edges)] or [1]
    return result.reshape(1, *reversed(sizes))
