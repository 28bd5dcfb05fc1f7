"""Choose among a backend's candidates, and have the chosen ones write their steps."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from jaxgraph.graph import Graph, Op, Order
from jaxgraph.kernels import tuning
from jaxgraph.kernels.backend import Backend
from jaxgraph.kernels.candidate import XLA, Candidate, Choice, Declined, Loser
from jaxgraph.kernels.precedents import Notes, Outcome, Precedents
from jaxgraph.kernels.scales import ScalesAsData, has_equal_quantized_layers
from jaxgraph.kernels.scope import Scope
from jaxgraph.kernels.step import Step
from jaxgraph.kernels.tuning import Emitted, Timer
from jaxgraph.ops import traits_of

_SLIGHT_ELEMENTS = 1 << 20


@dataclass(frozen=True)
class Problem:
    """One backend's part of a graph."""

    graph: Graph
    ops: Sequence[Op]  # that it must compute
    on_constants: Collection[int]  # ids of further ops that its steps may take in
    orders: Mapping[int, Order]
    constants: Collection[int]
    barriers: Collection[int]  # tensors that must reach memory
    is_divided: bool = True  # among partitions, by cuts, placements or the policy
    donors: Mapping[int, int] = field(default_factory=dict)  # as a `Scope` has them
    folds_once: bool = False  # and not in every call, as in a function that is traced into another
    timer: Timer | None = None  # without one, predicted costs decide


@dataclass
class Selection:
    steps: list[Step] = field(default_factory=list)
    orders: dict[int, Order] = field(default_factory=dict)  # of temporaries, and of some constants
    choices: dict[int, Choice] = field(default_factory=dict)  # by the id of each anchor
    covered: set[int] = field(default_factory=set)  # ids of the ops that the steps compute

    def add(self, other: "Selection") -> None:
        self.steps += other.steps
        self.orders |= other.orders
        self.choices |= other.choices
        self.covered |= other.covered

    @property
    def declined(self) -> dict[int, str]:
        """By op id, why each anchor that is left to XLA is."""
        reasons = {
            op_id: dict.fromkeys(x.reason for x in choice.losers if x.is_worth_telling)
            for op_id, choice in self.choices.items()
            if choice.winner == XLA and op_id not in self.covered
        }
        return {op_id: "; ".join(each) for op_id, each in reasons.items() if each}


def select(backend: Backend, problem: Problem) -> Selection:
    if backend.identity is None or not has_equal_quantized_layers(problem.graph):
        return _select(backend, problem)
    lifted = ScalesAsData(problem.graph, problem.constants, min(0, *problem.orders))
    op_ids, literals = {op.id for op in problem.ops}, {op.id for op in lifted.literals}
    orders = {t.id: t.order for t in lifted.new_tensors}
    problem = replace(
        problem,
        graph=lifted.graph,
        ops=[op for op in lifted.graph.ops if op.id in op_ids],
        on_constants={*problem.on_constants, *literals},
        orders={**problem.orders, **orders},
        constants={*problem.constants, *orders},
    )
    found = _select(backend, problem)
    steps = [*lifted.steps, *lifted.restored(found.steps)]
    return Selection(steps, found.orders | orders, found.choices, found.covered - literals)


def _select(backend: Backend, problem: Problem) -> Selection:
    planner = _Planner(backend, problem)
    for op in backend.anchors(planner.scope, problem.ops):
        if planner.scope.is_free(op):
            planner.settle(op)
    return planner.selection


def _slight(problem: Problem) -> set[int]:
    """Tensors of one type count together, since one kernel may pack them all."""
    tensors = [t for t in problem.graph.tensors.values() if t.id in problem.constants]
    counts = Counter((t.dtype, t.shape) for t in tensors if problem.folds_once)
    return {t.id for t in tensors if 0 < counts[t.dtype, t.shape] * t.size <= _SLIGHT_ELEMENTS}


def _rank(candidate: Candidate) -> tuple[bool, int, float]:
    """One that keeps more products' results out of memory comes first, and then the cheapest."""
    products = sum(traits_of(op).product for op in candidate.ops)
    return bool(candidate.drawback), -products, candidate.cost


def _why_it_lost(loser: Candidate, winner: Candidate) -> str:
    if loser.drawback:
        return loser.drawback
    if _rank(loser)[1] != _rank(winner)[1]:
        return f"{winner.name} fuses more products"
    return f"it is predicted to take {loser.cost / winner.cost:.2f} times as long as {winner.name}"


class _Planner:
    def __init__(self, backend: Backend, problem: Problem) -> None:
        graph, orders = problem.graph, problem.orders
        self._backend, self._precedents = backend, Precedents(graph)
        self._timer = problem.timer
        self._may_repeat = backend.identity is not None
        self.selection, self._orders = Selection(), dict(orders)
        self._taken: set[int] = set()
        self._delays: dict[int, int] = {}
        self._wanted = {t.id for t in graph.outputs}
        self._lowest_id = min(0, *orders)
        self.scope = Scope(
            graph,
            positions={op.id: n for n, op in enumerate(graph.ops)},
            op_ids={*problem.on_constants, *(op.id for op in problem.ops)},
            orders=self._orders,
            constants=problem.constants,
            barriers=problem.barriers,
            taken=self._taken,
            covered=self.selection.covered,
            wanted=self._wanted,
            temporary_ids=iter(()),
            is_divided=problem.is_divided,
            donors=problem.donors,
            delays=self._delays,
            slight=_slight(problem),
        )

    def settle(self, anchor: Op) -> None:
        outcome = self._repeated(anchor) or self._matched(anchor)
        if outcome:
            self.selection.choices[anchor.id] = outcome.choice
            self._claim(outcome.candidate, outcome.steps)

    def _repeated(self, anchor: Op) -> Outcome | None:
        if outcome := self._precedents.repeated(self._new_offer(), anchor):
            with suppress(Declined):
                self._require_place(outcome.candidate, outcome.steps)
                return outcome
        return None

    def _matched(self, anchor: Op) -> Outcome | None:
        if not self._may_repeat or not self._precedents.may_recur(anchor):
            return self._best(self._backend.candidates(self._new_offer(), anchor))
        notes = Notes(self._new_offer())
        if outcome := self._best(self._backend.candidates(notes.watched, anchor)):
            self._precedents.keep(anchor, notes, outcome)
        return outcome

    def _new_offer(self) -> Scope:
        return replace(self.scope, temporary_ids=itertools.count(self._lowest_id - 1, -1))

    def _best(self, offered: Iterable[Candidate | Loser]) -> Outcome | None:
        offered = list(offered)
        losers = [each for each in offered if isinstance(each, Loser)]
        ranked = sorted((each for each in offered if isinstance(each, Candidate)), key=_rank)
        for n, candidate in enumerate(ranked):
            if (steps := self._emitted(candidate, losers)) is None:
                continue
            rest = ranked[n + 1 :]
            if self._timer and tuning.is_worth_timing(candidate):
                return self._fastest(self._timer, (candidate, steps), rest, losers)
            losers += [Loser(x.name, _why_it_lost(x, candidate), "outranked") for x in rest]
            return Outcome(candidate, steps, Choice(candidate.name, tuple(losers)))
        return None

    def _emitted(self, candidate: Candidate, losers: list[Loser]) -> Sequence[Step] | None:
        try:
            steps = candidate.emit()
            self._require_place(candidate, steps)
        except Declined as reason:
            losers.append(Loser(candidate.name, str(reason), "declined"))
            return None
        return steps

    def _fastest(
        self, timer: Timer, first: Emitted, rest: Sequence[Candidate], losers: list[Loser]
    ) -> Outcome:
        emitted = [first]
        for other in rest:
            has_room = other.name == XLA or len(emitted) < tuning.MOST_KERNELS
            if not (has_room and tuning.is_rival(other, first[0])):
                losers.append(Loser(other.name, _why_it_lost(other, first[0]), "outranked"))
            elif (steps := self._emitted(other, losers)) is not None:
                emitted.append((other, steps))
        seconds = tuning.measured(timer, self.scope, emitted)
        best = tuning.winner(seconds)
        winner, steps = emitted[best]
        for (other, _), own in zip(emitted, seconds, strict=True):
            if other is not winner:
                reason = f"it took {own / seconds[best]:.2f} times as long as {winner.name}"
                losers.append(Loser(other.name, reason, "measured"))
        return Outcome(winner, steps, Choice(winner.name, tuple(losers)))

    def _require_place(self, candidate: Candidate, steps: Sequence[Step]) -> None:
        """The steps run in the place of the last op that they cover."""
        graph, positions = self.scope.graph, self.scope.positions
        end = max((positions[op.id] for op in candidate.ops), default=-1)
        own, written = {op.id for op in candidate.ops} - candidate.repeated, set[int]()
        for step in steps:
            writers = (graph.producers.get(t.id) for t in step.inputs if t.id not in written)
            if any(op and op.id in own for op in writers):
                raise Declined("one of its operands depends on its own result")
            written.update(t.id for t in step.outputs)
        readers = (op for tensor_id in written for op in graph.consumers.get(tensor_id, ()))
        if any(self.scope.runs_at(op) <= end and op.id not in own for op in readers):
            raise Declined("one of its statistics is needed before its last op")

    def _claim(self, candidate: Candidate, steps: Sequence[Step]) -> None:
        scope, op_ids = self.scope, {op.id for op in candidate.ops}
        orders = candidate.chosen_orders(scope, steps)
        self.selection.add(Selection(list(steps), orders, covered=op_ids))
        self._orders |= orders
        self._lowest_id = min([self._lowest_id, *orders])
        self._taken |= op_ids - candidate.repeated
        placed = (step for step in steps if any(t.id in scope.graph.tensors for t in step.outputs))
        start = min((scope.positions[step.ops[-1].id] for step in placed), default=0)
        self._delays |= dict.fromkeys(op_ids - candidate.repeated, start)
        self._wanted.update(t.id for step in steps for t in step.inputs)
