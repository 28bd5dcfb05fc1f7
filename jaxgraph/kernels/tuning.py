"""Choose among a heavy product's leading candidates by timing them, XLA's among them."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

from jaxgraph.graph import Op, Order
from jaxgraph.kernels.candidate import XLA, Candidate
from jaxgraph.kernels.scope import Scope
from jaxgraph.kernels.step import Step
from jaxgraph.ops import total_flops, traits_of

MOST_KERNELS = 3  # that are timed for one anchor
MARGIN = 1.05  # by which another must beat the predicted winner
_LEAST_FLOPS, _LEAST_BYTES = 20_000_000, 2 << 20  # below both, a launch's noise would decide
_MOST_FLOPS, _MOST_ELEMENTS = 50 * 10**9, 1 << 26  # past either, a trial costs seconds or gigabytes
_MOST_REMEMBERED = 4096


class Entrant(NamedTuple):
    steps: Sequence[Step]
    orders: Mapping[int, Order]  # of its temporaries, and those that it wants for constants


# Gives the seconds that each entrant takes for the ops.
Timer = Callable[[Scope, Sequence[Op], Sequence[Entrant]], Sequence[float]]
Emitted = tuple[Candidate, Sequence[Step]]

_measured: OrderedDict[Hashable, Sequence[float]] = OrderedDict()
_lock = threading.Lock()  # trials would disturb each other


def is_worth_timing(candidate: Candidate) -> bool:
    products = _products(candidate)
    flops, read = total_flops(products), sum(t.nbytes for op in products for t in op.inputs)
    # XLA may store any of them in f32, even attention's scores and unpacked weights.
    elements = max((t.size for op in candidate.ops for t in (*op.inputs, *op.outputs)), default=0)
    is_affordable = flops <= _MOST_FLOPS and elements <= _MOST_ELEMENTS
    return is_affordable and (flops >= _LEAST_FLOPS or read >= _LEAST_BYTES)


def is_rival(other: Candidate, first: Candidate) -> bool:
    """XLA must stand in for what one of them leaves out, which is fair only for light ops."""
    return other.name == XLA or (not other.drawback and _products(other) == _products(first))


def measured(timer: Timer, scope: Scope, emitted: Sequence[Emitted]) -> Sequence[float]:
    """Seconds for each. Regions with the same ops, types and code are timed once in a process."""
    covered = {op.id: op for candidate, _ in emitted for op in candidate.ops}
    ops = sorted(covered.values(), key=lambda op: scope.positions[op.id])
    codes = tuple(step.code.key for _, steps in emitted for step in steps if step.code)
    key = codes, repr([(op.kind, op.attrs, [t.type for t in op.inputs]) for op in ops])
    with _lock:
        if key not in _measured:
            _measured[key] = timer(scope, ops, [_entrant(scope, *each) for each in emitted])
            if len(_measured) > _MOST_REMEMBERED:
                _measured.popitem(last=False)
        return _measured[key]


def winner(seconds: Sequence[float]) -> int:
    """The first is the predicted one."""
    fastest = min(range(len(seconds)), key=seconds.__getitem__)
    return fastest if seconds[fastest] * MARGIN < seconds[0] else 0


def _entrant(scope: Scope, candidate: Candidate, steps: Sequence[Step]) -> Entrant:
    return Entrant(steps, candidate.chosen_orders(scope, steps))


def _products(candidate: Candidate) -> list[Op]:
    return [op for op in candidate.ops if traits_of(op).product]
