"""How large an op's operand should be, and how large its result then is. Test data follows this."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from jaxgraph.graph import Op

Sign = Literal["any", "nonzero", "positive"]


@dataclass(frozen=True)
class Goal:
    """The root mean square and the sign that a tensor should have, where they matter."""

    rms: float | None = None
    sign: Sign = "any"


# From the goal for an op's result, the goal for its first input.
Wants = Callable[[Op, Goal], Goal]
# From the root mean square of an op's first input, or of the sum of its terms, that of its result.
Gives = Callable[[Op, float], float]


def wants_size(rms: float | None) -> Wants:
    return lambda node, result: Goal(rms)


def wants_the_same(node: Op, result: Goal) -> Goal:
    return result


def wants_the_sign(node: Op, result: Goal) -> Goal:
    return Goal(None, result.sign)


def wants_nonzero(node: Op, result: Goal) -> Goal:
    return Goal(None, "positive" if result.sign == "positive" else "nonzero")


def wants_positive_for_a_sign(node: Op, result: Goal) -> Goal:
    """The result's size, and positive if the result's sign matters at all."""
    return Goal(result.rms, "any" if result.sign == "any" else "positive")


def gives_size(rms: float) -> Gives:
    return lambda node, size: rms


def gives_times(gain: float) -> Gives:
    return lambda node, size: gain * size
