"""A user's rules: replace a pattern with other ops, or compute it with a function."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax

from jaxgraph.frontend.builder import Builder, Value
from jaxgraph.frontend.patterns import Match, Pat, matches
from jaxgraph.graph import Graph, GraphError, Op, Tensor
from jaxgraph.graph.editing import fresh_ids, passed_on, spliced
from jaxgraph.graph.subgraphs import upstream
from jaxgraph.ops import storage
from jaxgraph.ops.numerics import narrow

RuleFunction = Callable[..., Any]


@dataclass(frozen=True, repr=False)
class Rule:
    pattern: Pat
    function: RuleFunction

    @property
    def name(self) -> str:
        """What reports call it."""
        return re.sub(r"\W", "", getattr(self.function, "__name__", ""), flags=re.ASCII) or "rule"

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name} of {self.pattern}>"

    def _call(self, match: Match, operands: Mapping[int, Any], *first: Any) -> Sequence[Any] | None:
        """The function's results, one for each of the root's, or None if it declines."""
        captured = {name: operands[t.id] for name, t in match.tensors.items()}
        try:
            returned = self.function(*first, **captured, **match.named_ops)
        except Exception as error:
            cause = f"{self.name} raised {type(error).__name__}: {error}"
            raise GraphError(cause, op=match.root) from error
        if returned is None:
            return None
        results = returned if isinstance(returned, tuple | list) else [returned]
        shapes = [list(getattr(result, "shape", ["?"])) for result in results]
        if shapes != (wanted := [list(storage.spec(t).shape) for t in match.root.outputs]):
            cause = f"{self.name} gives results of the shapes {shapes}, in place of {wanted}"
            raise GraphError(cause, op=match.root)
        return results


class Rewrite(Rule):
    def apply(self, graph: Graph, barriers: Collection[int] = ()) -> Graph:
        """One pass over `graph`, which itself comes back if nothing matched.

        No match reaches across a tensor in `barriers`.
        """
        roots = [op for op in graph.ops if op.kind == self.pattern.kind]
        if not roots:
            return graph
        op_ids, tensor_ids = fresh_ids(graph)
        replacements: dict[int, list[Op]] = {}
        for op in roots:
            for match in matches(self.pattern, op, graph):
                if any(t.id in barriers for inner in match.ops[:-1] for t in inner.outputs):
                    continue
                if new := self._replacement(match, tensor_ids, op_ids):
                    replacements[op.id] = new
                    break
        return spliced(graph, replacements)

    def _replacement(
        self, match: Match, tensor_ids: Iterator[int], op_ids: Iterator[int]
    ) -> list[Op] | None:
        builder, root = Builder(), match.root
        given = {t.id: builder.input(t.name, t.shape, t.dtype) for t in match.inputs}
        if (results := self._call(match, given, builder)) is None:
            return None
        known = {given[t.id].id: t for t in match.inputs}
        ends = []
        for value, wanted in zip(results, root.outputs, strict=True):
            if not isinstance(value, Value) or value.dtype != wanted.dtype:
                raise GraphError(f"{self.name} gives {value} in place of {wanted.type}", op=root)
            ends.append(builder.op("Reorder", value) if value.id in known else value)
            known[ends[-1].id] = wanted

        def translated(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
            known.update(
                {t.id: replace(t, id=next(tensor_ids)) for t in tensors if t.id not in known}
            )
            return tuple(known[t.id] for t in tensors)

        new = upstream(builder.build(*ends), [value.tensor for value in ends])
        if any(t.id not in known for t in new.inputs):
            hint = "a rewrite may use numbers, but no array or input of its own"
            raise GraphError(f"{self.name} adds an input to the graph", hint=hint, op=root)
        built = new.ops
        origins = passed_on([root, *match.ops], self.name)
        return [
            replace(
                op,
                id=root.id if op is built[-1] else next(op_ids),
                inputs=translated(op.inputs),
                outputs=translated(op.outputs),
                name=f"{self.name}_{op.name}",
                origins=origins,
            )
            for op in built
        ]


class Implementation(Rule):
    def find(self, graph: Graph, barriers: Collection[int] = ()) -> Iterator[Match]:
        """The matches that it accepts, of which no inner tensor is needed elsewhere."""
        kept = {*barriers, *(t.id for t in graph.outputs)}
        for op in graph.ops:
            for match in matches(self.pattern, op, graph):
                if match.is_closed(graph, kept) and self._accepts(match):
                    yield match
                    break

    def lower(self, match: Match, *arrays: jax.Array) -> list[jax.Array]:
        """The root's results, from one array for each of `match.inputs`."""
        results = self._call(match, {t.id: x for t, x in zip(match.inputs, arrays, strict=True)})
        return [narrow(y, t.dtype) for y, t in zip(results or (), match.root.outputs, strict=False)]

    def _accepts(self, match: Match) -> bool:
        specs = map(storage.spec, match.inputs)
        return bool(jax.eval_shape(lambda *arrays: self.lower(match, *arrays), *specs))


def rewrite(pattern: Pat) -> Callable[[RuleFunction], Rewrite]:
    """Make a rule of a function that builds the ops to replace `pattern`, or returns None.

    It gets a `Builder`, then by name each captured tensor as a `Value` and each captured `Op`.
    """
    return lambda function: Rewrite(pattern, _taking(function, pattern, "builder"))


def implementation(pattern: Pat) -> Callable[[RuleFunction], Implementation]:
    """Make a rule of a JAX or Pallas function that computes `pattern`, or returns None.

    It gets by name each captured tensor as an array of its own type, and each captured `Op`.
    """
    return lambda function: Implementation(pattern, _taking(function, pattern))


def _taking(function: RuleFunction, pattern: Pat, *first: str) -> RuleFunction:
    try:
        inspect.signature(function).bind(*first, **dict.fromkeys(pattern.names))
    except TypeError as error:
        raise GraphError(
            f"the function does not fit the pattern {pattern}: {error}",
            hint=f"it must take ({', '.join([*first, *sorted(pattern.names)])})",
        ) from None
    return function
