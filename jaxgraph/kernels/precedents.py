"""Repeat a choice wherever the graph looks the same, so that equal layers are matched once.

What matchers offer follows from what they ask the scope. So their questions are noted with the
answers. If the ops around another anchor give the same answers, its steps are the same but for
their ops and tensors.
"""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, cast

from jaxgraph.graph import Graph, Op, Tensor
from jaxgraph.kernels.candidate import Candidate, Choice
from jaxgraph.kernels.scope import REACH, Scope
from jaxgraph.kernels.step import Step

# The tables of a scope, by the kind of id that they take.
BY_OP = ("positions", "op_ids", "taken", "covered", "delays")
BY_TENSOR = ("orders", "constants", "barriers", "wanted", "donors", "slight")
_MOST_KEPT = 12  # for anchors of one kind and shape


class Outcome(NamedTuple):
    candidate: Candidate
    steps: Sequence[Step]
    choice: Choice


class _Question(NamedTuple):
    table: str
    id: int
    part: int | str = "value"  # or "has"; of a tensor's readers, "count" or a position among them


def _answer(scope: Scope, question: _Question) -> Any:
    name, key, part = question
    if name == "consumers":
        readers = scope.graph.consumers[key]
        if isinstance(part, str):
            return len(readers)
        return readers[part] if -len(readers) <= part < len(readers) else None
    table = scope.graph.producers if name == "producers" else getattr(scope, name)
    return key in table if part == "has" else table.get(key)


@dataclass
class Notes:
    """The questions that are put to `watched`, which stands for the scope of one offer."""

    scope: Scope
    answers: dict[_Question, Any] = field(default_factory=dict)
    is_complete: bool = True  # False once a matcher has looked at the graph in another way

    @property
    def watched(self) -> Scope:
        tables: dict[str, Any] = {name: _Table(self, name) for name in (*BY_OP, *BY_TENSOR)}
        return replace(self.scope, graph=cast(Graph, _WatchedGraph(self)), **tables)

    def ask(self, question: _Question) -> Any:
        if question not in self.answers:
            self.answers[question] = _answer(self.scope, question)
        return self.answers[question]


class _Table:
    def __init__(self, notes: Notes, name: str) -> None:
        self._notes, self._name = notes, name

    def __contains__(self, key: int) -> bool:
        return bool(self._notes.ask(_Question(self._name, key, "has")))

    def __getitem__(self, key: int) -> Any:
        if (value := self.get(key)) is None:
            raise KeyError(key)
        return value

    def get(self, key: int, default: Any = None) -> Any:
        value = self._notes.ask(_Question(self._name, key))
        return default if value is None else value


class _Readers(Sequence[Op]):
    """A mask has readers in every layer, which count as asked for only if they are looked at."""

    def __init__(self, notes: Notes, tensor_id: int) -> None:
        self._notes, self._id = notes, tensor_id

    def __len__(self) -> int:
        return int(self._notes.ask(_Question("consumers", self._id, "count")))

    def __getitem__(self, position: Any) -> Any:
        if isinstance(position, slice):
            return tuple(self)[position]
        if (reader := self._notes.ask(_Question("consumers", self._id, position))) is None:
            raise IndexError(position)
        return reader


class _Consumers:
    def __init__(self, notes: Notes) -> None:
        self._notes = notes

    def __getitem__(self, tensor_id: int) -> _Readers:
        return _Readers(self._notes, tensor_id)

    def get(self, tensor_id: int, default: Any = None) -> Any:
        return self[tensor_id] if tensor_id in self._notes.scope.graph.tensors else default


class _WatchedGraph:
    def __init__(self, notes: Notes) -> None:
        self._notes, graph = notes, notes.scope.graph
        self.producers, self.consumers = _Table(notes, "producers"), _Consumers(notes)
        # An op that is found by its position alone has no counterpart, and so cannot be covered.
        self.ops, self.tensors, self.fpmath = graph.ops, graph.tensors, graph.fpmath
        self.is_open = graph.is_open

    def __getattr__(self, name: str) -> Any:
        self._notes.is_complete = False
        return getattr(self._notes.scope.graph, name)


@dataclass(frozen=True)
class _Precedent:
    anchor: Op
    answers: dict[_Question, Any]
    outcome: Outcome


class _Differs(Exception):
    pass


class Precedents:
    """The choices that have been made in one graph."""

    def __init__(self, graph: Graph) -> None:
        numbers: dict[Hashable, int] = {}
        self._forms = {op.id: numbers.setdefault(_form(op), len(numbers)) for op in graph.ops}
        self._counts = Counter(self._forms.values())
        self._kept: dict[int, list[_Precedent]] = defaultdict(list)

    def may_recur(self, anchor: Op) -> bool:
        return self._counts[self._forms[anchor.id]] > 1

    def keep(self, anchor: Op, notes: Notes, outcome: Outcome) -> None:
        names_a_tensor = any(re.search(r"tensor \d", x.reason) for x in outcome.choice.losers)
        if notes.is_complete and not names_a_tensor:
            kept = self._kept[self._forms[anchor.id]]
            kept[:] = [_Precedent(anchor, notes.answers, outcome), *kept[: _MOST_KEPT - 1]]

    def repeated(self, scope: Scope, anchor: Op) -> Outcome | None:
        """An earlier outcome, moved to `anchor`. `scope` is that of a new offer."""
        for precedent in self._kept[self._forms[anchor.id]]:
            try:
                return _Analogy(scope, self._forms).carry_over(precedent, anchor)
            except _Differs:
                continue
        return None


def _form(op: Op) -> Hashable:
    """The attributes as text, since 0.0 == -0.0."""
    types = tuple((t.dtype, t.shape, t.strides, t.role) for t in (*op.inputs, *op.outputs))
    return op.kind, repr(op.attrs), len(op.inputs), types


class _Analogy:
    """Pairs the ops and tensors around one anchor with those around another, one to one."""

    def __init__(self, scope: Scope, forms: dict[int, int]) -> None:
        self._scope, self._forms = scope, forms
        self._ops: dict[int, Op] = {}
        self._tensors: dict[int, Tensor] = {}
        self._paired: set[int] = set()  # ids of the new tensors
        self._positions: set[tuple[int, int]] = set()
        self._temporaries: dict[int, int] = {}

    def carry_over(self, precedent: _Precedent, anchor: Op) -> Outcome:
        self._pair_ops(precedent.anchor, anchor)
        waiting = list(precedent.answers.items())
        while len(left := [each for each in waiting if not self._compare(*each)]) < len(waiting):
            waiting = left
        self._require_same_order(*(self._scope.positions[x.id] for x in (precedent.anchor, anchor)))
        candidate, steps, choice = precedent.outcome
        moved = [
            replace(
                step,
                ops=tuple(self._op(op.id) for op in step.ops),
                inputs=tuple(map(self._tensor, step.inputs)),
                outputs=tuple(map(self._tensor, step.outputs)),
            )
            for step in steps
        ]
        tensors = self._scope.graph.tensors
        candidate = replace(
            candidate,
            ops=tuple(self._op(op.id) for op in candidate.ops),
            repeated=frozenset(self._op(i).id for i in candidate.repeated if i in self._ops),
            orders={self._tensor(tensors[i]).id: order for i, order in candidate.orders.items()},
        )
        return Outcome(candidate, moved, choice)

    def _compare(self, question: _Question, then: Any) -> bool:
        """False if what it asks about has no counterpart yet."""
        scope, name = self._scope, question.table
        other = (self._ops if name in BY_OP else self._tensors).get(question.id)
        if other is None:
            return False
        now = _answer(scope, _Question(name, other.id, question.part))
        has_values = question.part != "has" and then is not None and now is not None
        if has_values and isinstance(then, Op):
            self._pair_ops(then, now)
        elif has_values and name in ("positions", "delays"):
            # A constant is made in the first layer that needs it, and may run at any time.
            if self._ops[question.id].outputs[0].id not in scope.constants:
                self._positions.add((then, now))
        elif has_values and name == "donors":
            donors = scope.graph.tensors[then], scope.graph.tensors[now]
            if donors[0].type != donors[1].type:
                raise _Differs
            self._pair_tensors(*donors)
        elif then != now:
            raise _Differs
        return True

    def _pair_ops(self, then: Op, now: Op) -> None:
        if self._ops.get(then.id) is now:
            return
        if self._forms[then.id] != self._forms[now.id]:
            raise _Differs
        for pair in zip((*then.inputs, *then.outputs), (*now.inputs, *now.outputs), strict=True):
            self._pair_tensors(*pair)  # their outputs keep ops one to one
        self._ops[then.id] = now

    def _pair_tensors(self, then: Tensor, now: Tensor) -> None:
        if then.id not in self._tensors and now.id not in self._paired:
            self._tensors[then.id] = now
            self._paired.add(now.id)
        elif then.id not in self._tensors or self._tensors[then.id].id != now.id:
            raise _Differs

    def _require_same_order(self, anchor_then: int, anchor_now: int) -> None:
        """Ops may lie further apart or closer, as long as neighbours stay neighbours.

        One that both places share, such as a mask's, has no distance to keep.
        """
        pairs = sorted({*self._positions, (anchor_then, anchor_now)})
        for (then, now), (next_then, next_now) in itertools.pairwise(pairs):
            is_in_order = then < next_then and now < next_now
            is_as_near = (next_then - then > REACH) == (next_now - now > REACH) or then == now
            if not (is_in_order and is_as_near):
                raise _Differs

    def _op(self, op_id: int) -> Op:
        if op_id not in self._ops:
            raise _Differs
        return self._ops[op_id]

    def _tensor(self, tensor: Tensor) -> Tensor:
        if tensor.id in self._tensors:
            return self._tensors[tensor.id]
        if tensor.id in self._scope.graph.tensors:
            raise _Differs
        if tensor.id not in self._temporaries:
            self._temporaries[tensor.id] = next(self._scope.temporary_ids)
        return replace(tensor, id=self._temporaries[tensor.id])
