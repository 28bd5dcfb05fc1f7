"""Second kernels, which finish what a first one has left in memory."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from jaxgraph.graph import DType, Op, Order, Shape, Tensor
from jaxgraph.kernels.cpu.elementwise.chain import Chain
from jaxgraph.kernels.cpu.expr.nodes import Expr, placeholder
from jaxgraph.kernels.cpu.kernel import KernelBuilder
from jaxgraph.kernels.cpu.region import Region
from jaxgraph.kernels.cpu.scope import CpuScope
from jaxgraph.kernels.step import Step


@dataclass(frozen=True)
class Destination:
    """What a kernel stores. If that is only on the way to the result, a second kernel follows."""

    result: Expr
    second_pass: Chain | None = None

    @staticmethod
    def via_temporary(
        scope: CpuScope,
        result: Expr,
        order: Order,
        shape: Shape | None = None,
        crop: Callable[[Expr], Expr] = lambda whole: whole,
    ) -> "Destination":
        """For a kernel that would scatter its results, or that computes more than is wanted."""
        between = scope.temporary(DType.f32, *shape or result.shape, order=order)
        second_pass = Chain.of(result.filled(crop(scope.load(between))), scope.target.lanes)
        return Destination(scope.store(placeholder(between.shape), between), second_pass)

    def kernel(self, scope: CpuScope) -> KernelBuilder:
        return scope.kernel(self.result.destination)

    def steps(self, k: KernelBuilder, region: Region, anchor: Op, family: str) -> list[Step]:
        if self.second_pass is None:
            return [k.finish(region.ops, family)]
        return [k.finish([anchor], family), self.second_pass.step(region.scope, region.ops)]


def sum_of_splits(scope: CpuScope, partial_sums: Tensor, result: Expr) -> Chain:
    """`result`, on the sum of `partial_sums` over their first axis."""
    whole, count = scope.load(partial_sums), partial_sums.shape[0]
    parts = (whole.slice(0, n, 1).reshape(*result.shape) for n in range(count))
    total = functools.reduce(lambda x, y: x.apply("add", y), parts)
    return Chain.of(result.filled(total), scope.target.lanes)
