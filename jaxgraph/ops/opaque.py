"""What an opaque op holds: an equation of a JAX function for which there is no kind.

It is code, so such an op exists only in memory. The importer registers their kinds.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax

from jaxgraph.graph import Graph, Op, Shape, Tensor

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

    def __repr__(self) -> str:
        return self.key


def equation_of(node: Op) -> Equation | None:
    found: Any = node.attrs.get("equation")
    return found if isinstance(found, Equation) else None
