"""Reductions inside expressions, which see each as a placeholder."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from jaxgraph.kernels.cpu.expr.nodes import Expr, Name, node
from jaxgraph.kernels.cpu.vector import math as fn
from jaxgraph.kernels.cpu.vector.ir import IrValue

REDUCING_PRIMITIVES = {
    "reduce_sum": "add",
    "reduce_max": "max",
    "reduce_min": "min",
    "reduce_prod": "mul",
    "reduce_or": "max",
}
_RULES = {
    "add": (0.0, IrValue.__add__),
    "mul": (1.0, IrValue.__mul__),
    "max": (-math.inf, fn.at_least),
    "min": (math.inf, fn.at_most),
}


@dataclass(frozen=True)
class Reduction(Name):
    """`combine` along the last axis of `operand`, a matrix. Like XLA's, a maximum may drop NaN."""

    combine: str
    operand: Expr

    @property
    def identity(self) -> float:
        return _RULES[self.combine][0]

    def of(self, total: IrValue, value: IrValue) -> IrValue:
        return _RULES[self.combine][1](total, value)


def reductions(exprs: Sequence[Expr]) -> list[Reduction]:
    """The reductions that `exprs` need, each after those that it needs itself."""
    found: dict[Reduction, None] = {}

    def visit(expr: Expr) -> None:
        for name in (x.name for x in expr.placeholders()):
            if isinstance(name, Reduction) and name not in found:
                visit(name.operand)
                found[name] = None

    for expr in exprs:
        visit(expr)
    return list(found)


def renamed(expr: Expr, new: Mapping[Name, Reduction]) -> Expr:
    """With other reductions behind its placeholders."""
    return expr.replaced(
        {x: node(x.op, x.kind, x.shape, (), new[x.name], x.view) for x in expr.placeholders()}
    )


def per_row(roots: Sequence[Expr]) -> list[Expr]:
    """The largest parts of `roots` that are floats, take some work, and are alike along a row."""
    nodes = (x for root in roots for x in root.nodes())
    alike = {x for x in nodes if x.kind == "float" and not x.varies(1) and x.op != "place"}
    found = (x for root in roots for x in root.nodes(alike) if x in alike)
    return list(dict.fromkeys(x for x in found if x.args or x.op == "placeholder"))


def in_passes(exprs: Sequence[Expr]) -> list[list[Reduction]]:
    """The same reductions, in as few passes over the data as their needs allow."""
    waiting, passes = reductions(exprs), []
    while waiting:
        passes.append([x for x in waiting if not set(reductions([x.operand])) & set(waiting)])
        waiting = [x for x in waiting if x not in passes[-1]]
    return passes
