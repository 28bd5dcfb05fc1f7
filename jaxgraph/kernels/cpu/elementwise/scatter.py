"""Scatter of whole rows that adds them up, as in the gradient of an embedding."""

import math
from collections.abc import Iterator

import jax

from jaxgraph.graph import DType, Op
from jaxgraph.kernels.candidate import Candidate, Declined
from jaxgraph.kernels.cpu.expr.from_jaxpr import converted, interpret
from jaxgraph.kernels.cpu.expr.nodes import Expr
from jaxgraph.kernels.cpu.kernel import KernelBuilder, Lanes
from jaxgraph.kernels.cpu.region import Region
from jaxgraph.kernels.cpu.scope import CpuScope
from jaxgraph.kernels.cpu.vector.indices import ceil_div
from jaxgraph.kernels.cpu.vector.ir import Index
from jaxgraph.kernels.cpu.vector.pointer import Pointer
from jaxgraph.kernels.step import Step
from jaxgraph.ops import storage
from jaxgraph.ops.indexing.gather import Indexing


def scatter_add(scope: CpuScope, op: Op) -> Iterator[Candidate]:
    (x, updates, *indices), (output,), shapes = op.inputs, op.outputs, Indexing.of(op)
    rows, width, count = (math.prod(s) for s in (shapes.indexed, shapes.after, shapes.picks))
    lanes = scope.target.lanes
    if op.attrs["reduction"] != "add" or {x.dtype, output.dtype} != {DType.f32}:
        raise Declined("it does not add in f32")
    if len(indices) > 1 or math.prod(shapes.before) > 1 or 2 * width < lanes:
        raise Declined("it does not move long rows by one index")
    if math.prod(shapes.gathered) < scope.costs.least_chain:
        raise Declined("XLA's own loop is as fast at this size")
    region = Region(scope, op)
    start = region.read(x).reshape(-1, rows, width)
    if start.op == "load" and 4 * count < rows:
        raise Declined("it changes few rows, which XLA may do in place")
    terms = converted(region.read(updates), DType.f32).broadcast(shapes.gathered)
    first = scope.store(start, output)
    if first.place.stride(-1) != 1 or terms.reshape(-1, width).stride(-1, lanes) not in (0, 1):
        raise Declined("its rows are not contiguous")
    from_end, mode = op.attrs["from_end"], op.attrs["mode"]
    traced = jax.make_jaxpr(lambda index: shapes.vectors([index], from_end, mode))
    (picks,) = interpret(traced(storage.spec(indices[0])), [region.read(indices[0])])
    operands = first, terms.reshape(-1, count, width), picks.reshape(-1, count)

    def emit() -> list[Step]:
        k = scope.kernel(output)
        _write(k, *operands)
        return [k.finish(region.ops, "scatter")]

    yield region.candidate("scatter", emit)


def _write(k: KernelBuilder, first: Expr, terms: Expr, picks: Expr) -> None:
    """A task owns some rows of the result, and goes through all indices for those that are its.

    So no two threads meet, and a row's terms are added in their order on any number of them.
    """
    (batches, rows, width), count = first.shape, picks.shape[1]
    tasks = ceil_div(k.target.threads * k.target.costs.gradient_tasks_per_thread, batches)
    height = ceil_div(rows, tasks)
    cycles = batches * (rows + 2 * count) * ceil_div(width, k.lanes) * 4
    batch, block = k.tasks(batches, ceil_div(rows, height), cycles=cycles)
    top = block * height
    bottom = k.min(top + height, rows)

    def row_of(number: Index) -> Pointer:
        return k.buffer(first.destination) + first.place.leaf_view.offset([batch, number, 0])

    for row in k.range(top, bottom):
        for column, live in k.vectors(width):
            k.evaluate(first, [batch, row, column], Lanes(-1, live))
    for pick in k.range(count):
        row = k.first(k.evaluate(picks, [batch, pick], Lanes(-1, 1, aligned=False))).cast(
            "sext", "i64"
        )
        with k.when((row >= top) & (row < bottom)):
            for column, live in k.vectors(width):
                term = k.evaluate(terms, [batch, pick, column], Lanes(-1, live))
                place = row_of(row) + column
                place.store(place.load(live) + term, live)
