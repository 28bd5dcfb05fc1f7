"""What a backend offers for an op: ways to compute it, and reasons why other ways do not apply."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from jaxgraph.graph import Op, Order
from jaxgraph.kernels.scope import Scope
from jaxgraph.kernels.step import Step


class Declined(Exception):
    """A way to compute some ops does not apply. The message is the reason that users read."""


class Unrelated(Declined):
    """The ops are nothing like the pattern, so this says little about why XLA has them."""


@dataclass(frozen=True)
class Candidate:
    """Making one changes nothing and writes no code. Only `emit` does, and it may still decline."""

    name: str
    ops: tuple[Op, ...]  # that it covers, in the graph's order
    cost: float  # predicted for each product among them, in the backend's own unit
    emit: Callable[[], Sequence[Step]]
    repeated: frozenset[int] = frozenset()  # ids of ops among them that others may compute too
    orders: Mapping[int, Order] = field(default_factory=dict)  # wanted for constants, by tensor id
    drawback: str = ""  # what its cost leaves out. It is then taken only if the others fail

    def chosen_orders(self, scope: Scope, steps: Sequence[Step]) -> dict[int, Order]:
        """Of its temporaries and constants. Any other tensor lies as its writer leaves it."""
        written = (t for step in steps for t in step.outputs)
        orders = {t.id: t.order for t in written if t.id not in scope.graph.tensors}
        is_ours = (i for i in self.orders if i in scope.constants and i not in scope.barriers)
        return orders | {i: self.orders[i] for i in is_ours}


@dataclass(frozen=True)
class Loser:
    name: str
    reason: str
    how: Literal["unrelated", "declined", "outranked", "measured"]

    @property
    def is_worth_telling(self) -> bool:
        return self.how in ("declined", "measured")


@dataclass(frozen=True)
class Choice:
    winner: str
    losers: tuple[Loser, ...]


XLA = "xla"


def xla_candidate(
    orders: Mapping[int, Order], emit: Callable[[], Sequence[Step]] = tuple
) -> Candidate:
    """It needs no steps, as the compiler gives XLA all that is left. Nothing predicts its time."""
    drawback = "the others decline the sizes at which XLA is as fast"
    return Candidate(XLA, (), math.inf, emit, orders=orders, drawback=drawback)


def offers(name: str, match: Callable[[], Iterable[Candidate]]) -> Iterator[Candidate | Loser]:
    """A family's candidates, and the reason if it declines."""
    try:
        yield from match()
    except Declined as reason:
        yield Loser(name, str(reason), "unrelated" if isinstance(reason, Unrelated) else "declined")
