"""The ways in which a stencil combines the inputs of one output."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from jaxgraph.kernels.cpu.vector import math as fn
from jaxgraph.kernels.cpu.vector.ir import IrValue

State = Sequence[IrValue]

_MOST_TAPS_IN_F32 = 256


@dataclass(frozen=True)
class Fold:
    """`step` takes the state, each source's value and a weight; `finish` takes the last state."""

    initial: Sequence[float]
    step: Callable[..., State]
    finish: Callable[..., IrValue] = lambda total: total
    join: Callable[[Any, Any], Any] = operator.mul  # makes one weight of those of the axes
    neutral: float = 1.0  # under `join`
    is_sum: bool = False  # a long one must not drift
    element: str = "float"  # of the state

    def for_taps(self, count: int) -> "Fold":
        """In f64 if a sum of so many taps would drift in f32."""
        if not self.is_sum or count <= _MOST_TAPS_IN_F32:
            return self

        def step(state: State, *operands: IrValue) -> State:
            return self.step(state, *(x.cast("fpext", "double") for x in operands))

        def finish(*state: IrValue) -> IrValue:
            return self.finish(*state).cast("fptrunc", "float")

        return replace(self, step=step, finish=finish, element="double")


def _maximum(state: State, x: IrValue, _: IrValue) -> State:
    """A sum of squares notes any NaN in one instruction, where a maximum would need two more."""
    return fn.at_least(state[0], x), fn.fma(x, x, state[1])


def _first_maximum(state: State, x: IrValue, tap: IrValue) -> State:
    return *_maximum(state, x, tap), x.k.select(x > state[0], tap, state[2])


def _unless_nan(_: IrValue, squares: IrValue, found: IrValue) -> IrValue:
    return found.k.select(squares.equals(squares), found, squares)


def _sum_where_tap(state: State, wanted: IrValue, x: IrValue, tap: IrValue) -> State:
    return [x.k.select(wanted.equals(tap), state[0] + x, state[0])]


WEIGHTED_SUM = Fold([0.0], lambda state, x, weight: [fn.fma(x, weight, state[0])], is_sum=True)
# Of the taps that lie inside the image. Without any, it is 0.
MEAN = Fold(
    [0.0, 0.0],
    lambda state, x, _: [state[0] + x, state[1] + 1.0],
    lambda total, count: total / fn.at_least(count, 1.0),
    is_sum=True,
)
MAXIMUM = Fold([-math.inf, 0.0], _maximum, lambda peak, squares: _unless_nan(peak, squares, peak))
# For MaxPool's gradient, where a tap's weight is its number: find the tap at each window's maximum,
# and then add up the gradients of the windows whose maximum is at this tap.
TAP_OF_MAXIMUM = Fold([-math.inf, 0.0, 0.0], _first_maximum, _unless_nan, operator.add, 0.0)
SUM_WHERE_TAP = Fold([0.0], _sum_where_tap, join=operator.add, neutral=0.0, is_sum=True)
