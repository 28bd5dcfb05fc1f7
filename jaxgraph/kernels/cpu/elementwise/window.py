"""DynamicUpdateSlice into a donated buffer, with the elementwise ops that make the update.

XLA writes in place too, but it hands a program with any arithmetic of its own to another thread.
"""

import math
from collections.abc import Iterator

from jaxgraph.graph import DType, Op
from jaxgraph.kernels.candidate import Candidate, Declined
from jaxgraph.kernels.cpu.kernel import Lanes
from jaxgraph.kernels.cpu.loops import split_range
from jaxgraph.kernels.cpu.region import Region
from jaxgraph.kernels.cpu.scope import CpuScope
from jaxgraph.kernels.cpu.vector.indices import ceil_div, unravel
from jaxgraph.kernels.cpu.vector.ir import Index
from jaxgraph.kernels.step import Step

_TYPES = DType.f32, DType.bf16, DType.f16


def window_update(scope: CpuScope, op: Op) -> Iterator[Candidate]:
    (whole, update, *starts), (output,) = op.inputs, op.outputs
    if scope.donors.get(output.id) != whole.id or not output.rank:
        raise Declined("it does not overwrite a donated buffer")
    if {whole.dtype, update.dtype} != {output.dtype} or output.dtype not in _TYPES:
        raise Declined("it converts its update, or that is no float")
    if any(start.dtype is not DType.s32 for start in starts):
        raise Declined("its starts are not s32")
    region, place = Region(scope, op), scope.load(output).leaf_view
    value, corner = region.read(update), [region.read(start).reshape(1) for start in starts]
    if place != scope.load(whole).leaf_view or place.stride(-1) != 1:
        raise Declined("the buffer does not lie along its last axis")
    if any(x.payload == whole for expr in (value, *corner) for x in expr.nodes()):
        raise Declined("the update reads the buffer")
    *outer, columns = update.shape

    def emit() -> list[Step]:
        k = scope.kernel(output)
        k.overwrite(whole, output)
        lines = math.prod(outer)
        tasks = min(lines, ceil_div(update.size, scope.costs.task_elements))
        (task,) = k.tasks(tasks, cycles=update.size / k.lanes * len(value.nodes()))
        first: list[Index] = [0] * output.rank
        for axis, start in zip(op.attrs["axes"], corner, strict=True):
            at = k.first(k.evaluate(start, [0], Lanes(-1, 1))).cast("sext", "i64")
            first[axis] = k.min(k.max(at, 0), output.shape[axis] - update.shape[axis])
        for line in split_range(k, task, tasks, lines):
            for column, count in k.vectors(columns):
                index = [*(unravel(line, outer) if outer else ()), column]
                offset = place.offset([x + y for x, y in zip(first, index, strict=True)])
                (k.buffer(output) + offset).store(k.evaluate(value, index, Lanes(-1, count)), count)
        return [k.finish(region.ops, "window")]

    yield region.candidate("window", emit, update.nbytes / scope.costs.memory_bytes)
