"""What all products share on the way to the micro-kernel: operands, and their arithmetic."""

import math
from dataclasses import dataclass

import numpy as np

from jaxgraph.graph import DType, Op
from jaxgraph.kernels.cpu.expr.nodes import Expr
from jaxgraph.kernels.cpu.region import Region
from jaxgraph.kernels.cpu.scope import CpuScope
from jaxgraph.kernels.cpu.target.microkernel import MicroKernel


@dataclass(frozen=True)
class Product:
    """`left` is [batch, rows, depth] and `right` is [batch, columns, depth]."""

    left: Expr
    right: Expr

    @staticmethod
    def of(op: Op, a: Expr, b: Expr) -> "Product":
        """From a MatMul's operands. Batch axes over which `b` repeats join the rows."""
        a = a.reshape(1, -1) if len(a.shape) == 1 else a.swapped if op.attrs["transpose_a"] else a
        b = b.reshape(1, -1) if len(b.shape) == 1 else b if op.attrs["transpose_b"] else b.swapped
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        own = list(((1,) * len(batch) + b.shape[:-2])[len(b.shape) - 2 :])
        while own and own[-1] == 1:
            own.pop()
        outer = batch[: len(own)]
        left = a.broadcast((*batch, *a.shape[-2:])).reshape(math.prod(outer), -1, a.shape[-1])
        right = b.reshape(*own, *b.shape[-2:]).broadcast((*outer, *b.shape[-2:]))
        return Product(left, right.reshape(-1, *b.shape[-2:]))

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.left.shape[0], self.left.shape[1], self.right.shape[1]

    def with_rows(self, rows: int) -> "Product":
        """The same product, with its rows cut into batches of `rows`."""
        batch, old_rows, depth = self.left.shape
        _, columns, _ = self.right.shape
        right = self.right.broadcast((batch, old_rows // rows, columns, depth), (0, 2, 3))
        return Product(self.left.reshape(-1, rows, depth), right.reshape(-1, columns, depth))

    def split_k(self, count: int) -> "Product":
        """A batch for each of `count` parts of the depth. Their results add up to this one's."""

        def cut(x: Expr) -> Expr:
            parts = x.reshape(*x.shape[:2], count, -1).transpose(2, 0, 1, 3)
            return parts.reshape(-1, *parts.shape[2:])

        return Product(cut(self.left), cut(self.right))


def float_microkernel(scope: CpuScope, op: Op) -> MicroKernel:
    types = {tensor.dtype for tensor in op.inputs[:2]}
    may_round = types == {DType.f32} and scope.graph.fpmath.mode in ("bf16", "any")
    takes_bf16 = types == {DType.bf16} or may_round
    return (scope.target.bf16 if takes_bf16 else None) or scope.target.f32


def with_bias(region: Region, op: Op, total: Expr) -> Expr:
    """A MatMul's result, from its sums in any shape."""
    total = total.reshape(*op.outputs[0].shape)
    if len(op.inputs) < 3:
        return total
    bias = region.read(op.inputs[2], size=op.outputs[0].size)
    bias = bias if op.inputs[2].size > 1 else bias.reshape()  # of any rank
    return total.apply("add", bias.broadcast(total.shape))
