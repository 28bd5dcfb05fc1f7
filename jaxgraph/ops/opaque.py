"""What an opaque op holds: an equation of a JAX function for which there is no kind.

It is code, so such an op exists only in memory. The importer registers their kinds.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax

from jaxgraph.graph import DType, Graph, Op, Shape, Tensor

Function: TypeAlias = Callable[..., Sequence[jax.Array]]  # on arrays in storage form


@dataclass(frozen=True, eq=False)
class Body:
    """A function as a graph: that of a loop, of a branch, or of a whole program."""

    graph: Graph  # its inputs are the function's arguments, and then those that carry values
    results: tuple[Tensor, ...]  # unlike a graph's outputs, they may repeat or be inputs


@dataclass(frozen=True, eq=False, repr=False)
class Equation:
    primitive: str
    key: str  # equal only for equations that compute the same from the same operands
    function: Function
    shapes: tuple[Shape, ...]  # of the operands: JAX has traced it for these alone
    bodies: tuple[Body, ...] = ()
    # For each body, the operands that are its first arguments, and the same in every iteration.
    invariants: tuple[range, ...] = ()
    # The equation again, given a function in the place of each body, without those arguments.
    with_bodies: Callable[[Sequence[Function]], Function] | None = None
    repeats: int = 1  # how often a body runs, where that is known beforehand
    calls_python: bool = False  # itself, or in a body

    def __repr__(self) -> str:
        return self.key


def needs_x64(ops: Iterable[Op]) -> bool:
    """Whether JAX would narrow some of their values. Our own kinds hold s64 in word pairs."""
    for op in ops:
        types, equation = {t.dtype for t in (*op.inputs, *op.outputs)}, equation_of(op)
        if types & {DType.f64, DType.u64, DType.c128} or (equation and DType.s64 in types):
            return True
        if equation and any(needs_x64(body.graph.ops) for body in equation.bodies):
            return True
    return False


def x64_if(is_needed: bool) -> AbstractContextManager[Any]:
    """It holds for this thread alone."""
    return jax.enable_x64(True) if is_needed else nullcontext()


def equation_of(node: Op) -> Equation | None:
    found: Any = node.attrs.get("equation")
    return found if isinstance(found, Equation) else None
