"""CumSum of floats, with the elementwise ops around it."""

from collections.abc import Iterator

from jaxgraph.graph import DType, Op
from jaxgraph.kernels.candidate import Candidate, Declined
from jaxgraph.kernels.cpu.expr.nodes import Expr, placeholder
from jaxgraph.kernels.cpu.kernel import KernelBuilder
from jaxgraph.kernels.cpu.loops import extent
from jaxgraph.kernels.cpu.ordered.lines import LineGroup, as_lines
from jaxgraph.kernels.cpu.region import Region
from jaxgraph.kernels.cpu.scope import CpuScope
from jaxgraph.kernels.cpu.summation import two_sum
from jaxgraph.kernels.cpu.vector.indices import ceil_div
from jaxgraph.kernels.cpu.vector.ir import Variable
from jaxgraph.kernels.step import Step

_BLOCK = 32  # steps that are summed apart before they join the total, so that it does not drift
_STEP_CYCLES = 8


def running_sum(scope: CpuScope, op: Op) -> Iterator[Candidate]:
    (source,), region, axis = op.inputs, Region(scope, op), op.attrs["axis"]
    if source.size < scope.costs.least_reduction or not source.dtype.is_float:
        raise Declined("it is small, or sums integers")
    if source.size < 2 * source.shape[axis]:
        raise Declined("a single line would leave the other lanes idle")
    x = region.read(source)
    output, result = region.result({op.outputs[0]: placeholder(source.shape)}, source.shape)
    terms, sums = as_lines(x, axis, result), as_lines(result, axis, result)

    def emit() -> list[Step]:
        k = scope.kernel(output)
        _write(k, terms, sums, op.attrs["reverse"])
        return [k.finish(region.ops, "cumsum")]

    yield region.candidate("cumsum", emit)


def _write(k: KernelBuilder, terms: Expr, sums: Expr, reverse: bool) -> None:
    lines, length = terms.shape
    group, blocks = LineGroup.of_task(k, lines, length * _STEP_CYCLES), ceil_div(length, _BLOCK)
    memory = k.scratch(DType.f32, _BLOCK * k.lanes)
    total, lost = Variable(k.zeros), Variable(k.zeros)
    for block in k.range(blocks):
        start = (blocks - 1 - block if reverse else block) * _BLOCK
        steps, part = extent(k, start, _BLOCK, length), Variable(lost.value)
        group.load(terms, memory, start, steps)
        for step in k.range(steps):
            place = memory + (steps - 1 - step if reverse else step) * k.lanes
            part.value += place.load()
            place.store(total.value + part.value)
        total.value, lost.value = two_sum(total.value, part.value)
        group.store(sums, memory, start, steps)
