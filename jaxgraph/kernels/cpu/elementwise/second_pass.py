"""Second kernels, which finish what a first one has left in memory."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from jaxgraph.graph import DType, Op, Order, Shape, Tensor
from jaxgraph.kernels.cpu.elementwise.chain import write_elementwise
from jaxgraph.kernels.cpu.expr.nodes import Expr, placeholder
from jaxgraph.kernels.cpu.kernel import KernelBuilder
from jaxgraph.kernels.cpu.region import Region
from jaxgraph.kernels.cpu.scope import Scope
from jaxgraph.kernels.step import Step


@dataclass(frozen=True)
class Destination:
    """What a kernel stores. If that is only on the way to the result, a second kernel follows."""

    result: Expr
    following: KernelBuilder | None = None

    @staticmethod
    def by_way_of(
        scope: Scope,
        result: Expr,
        order: Order,
        shape: Shape | None = None,
        crop: Callable[[Expr], Expr] = lambda whole: whole,
    ) -> "Destination":
        """For a kernel that would scatter its results, or that computes more than is wanted."""
        k = scope.kernel(result.destination)
        between = scope.fresh(DType.f32, *shape or result.shape, order=order)
        write_elementwise(k, result.filled(crop(scope.load(between))), however_slow=True)
        return Destination(scope.store(placeholder(0, between.shape), between), k)

    def kernel(self, scope: Scope) -> KernelBuilder:
        return scope.kernel(self.result.destination)

    def steps(self, k: KernelBuilder, region: Region, anchor: Op, family: str) -> list[Step]:
        if self.following is None:
            return [k.finish(region.ops, family)]
        return [k.finish([anchor], family), self.following.finish(region.ops, "eltwise")]


def adding_shares(scope: Scope, shares: Tensor, result: Expr) -> KernelBuilder:
    """A kernel that runs `result` on the sum of `shares` over their first axis."""
    count, k = shares.shape[0], scope.kernel(result.destination)
    parts = (scope.load(shares).slice(0, n, 1).reshape(*result.shape) for n in range(count))
    total = functools.reduce(lambda x, y: x.apply("add", y), parts)
    write_elementwise(k, result.filled(total), however_slow=True)
    return k
