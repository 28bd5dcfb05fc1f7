"""Norms over an image's pixels, such as GroupNorm and its gradient, a sample at a time.

A slab is a sample, or some of its channels. A task takes it through every pass while it is in the
cache. Each reduction goes over the pixels of one channel first, and then over what that leaves.
Whatever mixes the slabs, such as the gradient of gamma, is left to a small second kernel.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from jaxgraph.graph import DType, Op, Tensor
from jaxgraph.kernels.candidate import Declined
from jaxgraph.kernels.cpu.expr.nodes import Expr, Name, node, placeholder
from jaxgraph.kernels.cpu.expr.reduction import Reduction, in_passes, reductions, renamed
from jaxgraph.kernels.cpu.expr.stores import bundled, destinations, in_memory_order, with_stores
from jaxgraph.kernels.cpu.kernel import KernelBuilder
from jaxgraph.kernels.cpu.reduce.columns import write_column_block
from jaxgraph.kernels.cpu.reduce.rows import RowLoops
from jaxgraph.kernels.cpu.reduce.split import are_contiguous
from jaxgraph.kernels.cpu.scope import CpuScope
from jaxgraph.kernels.cpu.target.description import Target
from jaxgraph.kernels.cpu.vector.indices import ceil_div, round_up
from jaxgraph.kernels.cpu.vector.ir import Index
from jaxgraph.kernels.cpu.vector.pointer import LINE
from jaxgraph.kernels.step import Step

_BUSY = 0.75  # the share of the threads' time that the slabs should fill


@dataclass(frozen=True)
class Slabs:
    batch: int
    size: int  # of the large tensors
    is_planar: bool  # whether each channel is an image of its own in memory
    pixels: int = 0  # that every reduction of a large tensor runs over; 0 before the first
    name = "slabs"

    @staticmethod
    def around(anchor: Op, operand: Expr) -> Iterator["Slabs"]:
        x = anchor.inputs[0]
        if x.rank > 2 and x.size == math.prod(operand.shape):
            yield from (Slabs(x.shape[0], x.size, is_planar) for is_planar in (False, True))

    def admitting(self, value: Expr) -> "Slabs":
        pixels, large = self.pixels, [value] if self._is_large(value) else []
        found = reductions([value])
        for reduction in (x for x in found if self._is_large(x.operand)):
            operand, targets = self._in_memory(reduction)
            runs = targets.reshape(self.batch, -1).leaf_view.axes[1] or ((1, 1),)
            size, stride = runs[-1 if self.is_planar else 0]
            pixels = 1 if stride else math.gcd(pixels, size)
            large.append(operand)
        if pixels == 1 or not all(_is_local(x, self.batch) for x in large):
            raise Declined("its reductions do not run over each sample's pixels")
        small = (x for x in (value, *(r.operand for r in found)) if not self._is_large(x))
        if pixels and any(math.prod(x.shape) * pixels > self.size for x in small):
            raise Declined("it has more values than the samples have channels")
        return replace(self, pixels=pixels)

    def steps(self, scope: CpuScope, stores: list[Expr], ops: list[Op]) -> list[Step]:
        split: dict[Name, Reduction] = {}
        stores = [self._by_channel(x, split) for x in stores]
        large = [self._rows(in_memory_order(x)) for x in stores if self._is_large(x)]
        small = [in_memory_order(x).reshape(-1, 1) for x in stores if not self._is_large(x)]
        over_pixels = [x for x in reductions(stores) if self._is_large(x.operand)]
        roots = [*large, *(x.operand for x in over_pixels)]
        is_in_order = all(_is_local(x, self.batch) for x in roots)
        if not (is_in_order and are_contiguous(roots, self.is_planar, scope.target.lanes)):
            raise Declined("its operands lie in memory in different orders, or in short runs")
        slabs = self._count(scope.target, roots, has_large_result=bool(large))
        own = [x for x in small if _is_local(x, slabs)]

        stages = _Stages(scope, self.size)
        sums = [placeholder((x.operand.shape[0], 1), x) for x in over_pixels]
        first = stages.toward([*large, *own], sums)
        k = scope.kernel(*destinations([*large, *own]), *stages.totals.values())
        per_task = max(1, scope.costs.task_elements * slabs // self.size)
        cycles = self.size / k.lanes * 3 * (len(over_pixels) + len(large))
        (task,) = k.tasks(ceil_div(slabs, per_task), cycles=cycles)
        k.stream_if_large(roots)
        for slab in k.range(task * per_task, k.min((task + 1) * per_task, slabs)):
            for stage in first:
                self._write(k, stage, slab, slabs)
        steps = [k.finish(ops, "slabs")]

        if rest := [x for x in small if x not in own]:
            second = stages.toward(rest, [])
            k = scope.kernel(*destinations([x for stage in second for x in stage]))
            k.tasks(1, cycles=0)
            for stage in second:
                self._write(k, stage, 0, 1)
            steps.append(k.finish(ops, "slabs"))
        return steps

    def _write(self, k: KernelBuilder, stage: Sequence[Expr], slab: Index, slabs: int) -> None:
        root = next((x.operand for x in reductions(stage)), stage[0])
        count = root.shape[0] // slabs
        if self.is_planar and self._is_large(root):
            RowLoops(k, stage, root.shape).write_range(slab * count, count)
        else:
            write_column_block(k, stage, count, slab, 0, count)

    def _count(self, target: Target, roots: Sequence[Expr], has_large_result: bool) -> int:
        """The fewest slabs that keep the threads busy, and that stay in the cache if they can."""
        channels = self.size // self.batch // self.pixels
        if not self.is_planar and 2 * channels < target.lanes:
            raise Declined("its channels are too few to fill a vector")
        step, slabs = 1 if self.is_planar else LINE // 4, self.batch
        for width in range(channels - channels % step, 0, -step):
            fits = 4 * self.size // slabs <= target.budgets.column_block
            if keeps_busy(target, slabs) and (fits or not self.is_planar or not has_large_result):
                break
            more = self.batch * channels // width
            if channels % width == 0 and all(_is_local(x, more) for x in roots):
                slabs = more
        return slabs

    def _is_large(self, expr: Expr) -> bool:
        return math.prod(expr.shape) == self.size

    def _in_memory(self, reduction: Reduction) -> tuple[Expr, Expr]:
        """Its operand in the order of memory, and the number of the row that each element is in."""
        operand, view = reduction.operand, reduction.operand.largest_view
        if view is None or view.elements != self.size:
            raise Declined("it reduces no large tensor")
        rows = placeholder(operand.shape[:1]).broadcast(operand.shape, [0])
        return operand.arranged_like(view, (-1,)), rows.arranged_like(view, (-1,))

    def _rows(self, flat: Expr) -> Expr:
        """A row of pixels for each sample and channel."""
        if not self.is_planar:
            flat = flat.reshape(self.batch, self.pixels, -1).swapped
        return flat.reshape(-1, self.pixels)

    def _by_channel(self, expr: Expr, known: dict[Name, Reduction]) -> Expr:
        """With each reduction of a large tensor taken over each channel's pixels first."""
        for reduction in (x for x in reductions([expr]) if x not in known):
            new = replace(reduction, operand=renamed(reduction.operand, known))
            if self._is_large(new.operand):
                operand, rows = map(self._rows, self._in_memory(new))
                count, new = new.operand.shape[0], replace(new, operand=operand)
                targets = rows.leaf_view
                if targets.stride(0) != 1 or count != operand.shape[0]:
                    each = placeholder(operand.shape[:1], new)
                    view = replace(targets, axes=targets.axes[:1])
                    new = replace(new, operand=each.arranged_like(view, (count, -1)))
            known[reduction] = new
        return renamed(expr, known)


class _Stages:
    """Loops in the order in which they must run. Each leaves its reductions in small tensors."""

    def __init__(self, scope: CpuScope, size: int) -> None:
        self._scope, self._size = scope, size
        self.totals: dict[Name, Tensor] = {}

    def toward(self, stores: Sequence[Expr], wanted: Sequence[Expr]) -> list[list[Expr]]:
        """Those that make `stores`, and the reductions in `wanted`."""
        stages, waiting = [], list(stores)
        for together in in_passes([*stores, *wanted]):
            by_shape: dict[tuple[int, ...], list[Reduction]] = {}
            for x in (x for x in together if x not in self.totals):
                by_shape.setdefault(x.operand.shape, []).append(x)
            for shape, alike in by_shape.items():
                is_large = math.prod(shape) == self._size
                ready = [x for x in waiting if is_large and x.shape == shape and self._is_ready(x)]
                waiting = [x for x in waiting if x not in ready]
                stages.append(self._reducing(alike, ready))
        for shape in dict.fromkeys(x.shape for x in waiting):
            stages.append([self._loaded(bundled([x for x in waiting if x.shape == shape]))])
        return stages

    def _reducing(self, together: Sequence[Reduction], stores: Sequence[Expr]) -> list[Expr]:
        """The first reduction makes `stores` on its way."""
        stage: list[Expr] = []
        for x in together:
            operand = self._loaded(with_stores(x.operand, () if stage else stores))
            self.totals[x] = total = self._scope.temporary(DType.f32, operand.shape[0], 1)
            value = placeholder(total.shape, replace(x, operand=operand))
            stage.append(self._scope.store(value, total))
        return stage

    def _is_ready(self, expr: Expr) -> bool:
        return all(x.name in self.totals for x in expr.placeholders())

    def _loaded(self, expr: Expr) -> Expr:
        """With its reductions read from memory, once for each row where that will do."""

        gathered = {x.args[0] for x in expr.nodes() if x.op == "displaced"}

        def leaf(x: Expr) -> Expr:
            if x.op == "placeholder":
                x = node("load", "float", x.shape, payload=self.totals[x.name], view=x.view)
            is_hoisted = x.op == "load" and not x.varies(1) and x.shape[1] > 1 and x not in gathered
            return x.apply("first") if is_hoisted else x

        return expr.rebuilt(expr.shape, leaf)


def keeps_busy(target: Target, slabs: int) -> bool:
    return slabs >= _BUSY * round_up(slabs, target.threads)


def _is_local(expr: Expr, slabs: int) -> bool:
    """Whether, cut in so many equal parts, each needs only the same part of any reduction."""
    checked: set[Name] = set()

    def holds(expr: Expr) -> bool:
        if math.prod(expr.shape) % slabs:
            return False
        for x in expr.placeholders():
            assert isinstance(x.name, Reduction)
            rows = x.name.operand.shape[0]
            if (
                rows % slabs
                or x.leaf_view.reshaped((slabs, math.prod(x.shape) // slabs)).stride(0)
                != rows // slabs
            ):
                return False
            if x.name not in checked and not holds(x.name.operand):
                return False
            checked.add(x.name)
        return True

    try:
        return slabs == 1 or holds(expr)
    except Declined:
        return False
