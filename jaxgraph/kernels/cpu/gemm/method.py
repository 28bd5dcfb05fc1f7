"""One way to compute a product whose operands are found."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from jaxgraph.kernels.cpu.expr.nodes import Expr
from jaxgraph.kernels.cpu.gemm.epilogue import Epilogue
from jaxgraph.kernels.cpu.gemm.lhs import matrix_lhs
from jaxgraph.kernels.cpu.gemm.nest import multiply
from jaxgraph.kernels.cpu.gemm.panels import Panels
from jaxgraph.kernels.cpu.gemm.rhs import Rhs
from jaxgraph.kernels.cpu.kernel import KernelBuilder
from jaxgraph.kernels.cpu.scope import CpuScope
from jaxgraph.kernels.step import Step


@dataclass(frozen=True)
class Method:
    name: str
    cycles: float  # as predicted, with the margin by which its model must be distrusted
    write: Callable[
        [KernelBuilder, Epilogue], Sequence[Step]
    ]  # gives the steps that must run first


FORCED = 'the option winograd is "always"'


def matrix_method(
    scope: CpuScope, name: str, left: Expr, panels: Panels, make_rhs: Callable[[], Rhs]
) -> Method:
    """The direct form, for a left operand of [batch, rows, depth]."""
    rows = left.shape[1]

    def write(k: KernelBuilder, epilogue: Epilogue) -> Sequence[Step]:
        rhs = make_rhs()
        multiply(k, matrix_lhs(scope.target, left, rhs.panels), rhs, epilogue)
        return rhs.packing

    return Method(name, panels.cycles(scope.costs, rows), write)
