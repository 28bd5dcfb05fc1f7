"""Sort by a network, which does the same to every line and so needs no branch."""

from collections.abc import Iterator, Sequence

import numpy as np

from jaxgraph.graph import DType, Op
from jaxgraph.kernels.candidate import Candidate, Declined
from jaxgraph.kernels.cpu.expr.nodes import Expr, Table, placeholder
from jaxgraph.kernels.cpu.kernel import KernelBuilder
from jaxgraph.kernels.cpu.ordered.lines import LineGroup, as_lines
from jaxgraph.kernels.cpu.region import Region
from jaxgraph.kernels.cpu.scope import CpuScope
from jaxgraph.kernels.cpu.vector.ir import Index, IrValue, Variable
from jaxgraph.kernels.cpu.vector.pointer import Pointer
from jaxgraph.kernels.step import Step

_LONGEST = 1 << 16  # a network takes n log² n steps, on lines that should stay in the cache
_EXCHANGE_CYCLES = 4
_HIGHEST = 2**31 - 1


def sorting_network(scope: CpuScope, op: Op) -> Iterator[Candidate]:
    (source,), region, axis = op.inputs, Region(scope, op), op.attrs["axis"]
    if source.size < scope.costs.least_reduction or not 1 < source.shape[axis] <= _LONGEST:
        raise Declined("it is small, or its lines are too long for a network")
    x = region.read(source)
    stores = [
        scope.store(placeholder(source.shape, kind=kind), tensor)
        for tensor, kind in zip(op.outputs, (x.kind, "int"), strict=False)
    ]
    lines, *results = (as_lines(each, axis, stores[0]) for each in (x, *stores))

    def emit() -> list[Step]:
        k = scope.kernel(*op.outputs)
        _write(k, lines, results)
        return [k.finish(region.ops, "sort")]

    yield region.candidate("sort", emit)


def _passes(length: int) -> list[tuple[int, int, int]]:
    """Batcher's merge exchange. In a pass, an `i` with `i & bit == match` meets `i + distance`."""
    bits = [1 << n for n in reversed(range((length - 1).bit_length()))]
    passes = []
    for n, bit in enumerate(bits):
        passes += [(bit, 0, bit), *((bit, bit, higher - bit) for higher in bits[:n])]
    return passes


def _write(k: KernelBuilder, x: Expr, results: Sequence[Expr]) -> None:
    """Positions break ties, which makes it stable. The values are then fetched by them."""
    (lines, length), passes = x.shape, _passes(x.shape[1])
    group = LineGroup.of_task(k, lines, len(passes) * length / 2 * _EXCHANGE_CYCLES)
    element = DType.f32 if x.kind == "float" else DType.s32
    values, keys, positions = (k.scratch(t, length * k.lanes) for t in (element, *[DType.s32] * 2))
    group.load(x, values, 0, length)
    for step in k.range(length):
        (keys + step * k.lanes).store(_key((values + step * k.lanes).load()))
        (positions + step * k.lanes).store(k.counting(step, 0))

    table = k.buffer(Table(DType.s32, np.array(passes, np.int32).tobytes()))
    for number in k.range(len(passes)):
        bit, match, distance = ((table + (3 * number + n)).load_scalar() for n in range(3))
        low = Variable(match)
        for loop in k.forever():
            loop.unless(low.value + distance < length)
            _exchange(keys, positions, low.value * k.lanes, (low.value + distance) * k.lanes)
            low.value = ((low.value | bit) + 1) & ~bit | match

    ordered = keys.view(element)
    for step in k.range(length):
        places = (positions + step * k.lanes).load() * k.lanes + k.counting()
        (ordered + step * k.lanes).store(values.gather(places, None))
    for result, memory in zip(results, (ordered, positions), strict=False):
        group.store(result, memory, 0, length)


def _key(value: IrValue) -> IrValue:
    """An integer in the same order. Both zeros get one, and so do all NaNs, which come last."""
    if not value.is_float:
        return value
    k, size = value.k, value.bitcast(value.k.integers) & _HIGHEST
    key = k.select(value < 0.0, -size, k.select(value > 0.0, size, 0))
    return k.select(value.equals(value), key, _HIGHEST)


def _exchange(keys: Pointer, positions: Pointer, low: Index, high: Index) -> None:
    k = keys.base.k
    (a, b), (i, j) = ([(x + at).load() for at in (low, high)] for x in (keys, positions))
    swaps = (a > b) | (a.equals(b) & (i > j))
    (keys + low).store(k.intrinsic("smin", a, b))
    (keys + high).store(k.intrinsic("smax", a, b))
    (positions + low).store(k.select(swaps, j, i))
    (positions + high).store(k.select(swaps, i, j))
