"""Describe a few connected ops, and find them in a graph."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from jaxgraph.graph import Graph, GraphError, Op, Tensor
from jaxgraph.ops import definition, traits_of


class Pat:
    """An op of one kind, with all of its operands. It looks like the graph that it matches.

    An operand is another `Pat`, or a name that captures any tensor. A name that occurs twice must
    be the same tensor. `name` captures the op itself, and other keywords are attributes to match.

    >>> Pat("Multiply", "x", Pat("Sigmoid", "x"))
    Multiply(x, Sigmoid(x))
    """

    def __init__(self, kind: str, *operands: Pat | str, name: str = "", **attrs: Any) -> None:
        takes = definition(kind).attrs
        if not all(isinstance(operand, Pat | str) for operand in operands):
            raise GraphError(f"an operand of the pattern {kind} is neither a Pat nor a name")
        if unknown := attrs.keys() - takes.keys():
            hint = f"it takes {', '.join(takes) or 'none'}"
            raise GraphError(f"{kind} has no attribute {min(unknown)}", hint=hint)
        self.kind, self.operands, self.name = kind, operands, name
        self.attrs = {key: takes[key].convert(key, value) for key, value in attrs.items()}

    def __repr__(self) -> str:
        attrs = (f"{key}={value!r}" for key, value in self.attrs.items())
        return f"{self.kind}({', '.join([*map(str, self.operands), *attrs])})"

    @property
    def names(self) -> set[str]:
        inner = ({x} if isinstance(x, str) else x.names for x in self.operands)
        return {self.name}.union(*inner) - {""}


@dataclass(frozen=True)
class Match:
    ops: tuple[Op, ...] = ()  # each after those that it reads
    tensors: Mapping[str, Tensor] = field(default_factory=dict)
    named_ops: Mapping[str, Op] = field(default_factory=dict)

    @property
    def root(self) -> Op:
        return self.ops[-1]

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return tuple(dict.fromkeys(self.tensors.values()))

    def is_closed(self, graph: Graph, kept: Collection[int]) -> bool:
        """Whether only the root's results are needed outside, and no inner tensor is `kept`."""
        inner = [t for op in self.ops[:-1] for t in op.outputs]
        readers = {reader.id for t in inner for reader in graph.consumers[t.id]}
        escapes = any(t.id in kept or t in self.inputs for t in inner)
        return not escapes and readers <= {op.id for op in self.ops}


def matches(pattern: Pat, op: Op, graph: Graph, so_far: Match | None = None) -> Iterator[Match]:
    """Each way in which `pattern` fits with its root at `op`."""
    so_far = so_far or Match()
    if op.kind != pattern.kind or len(op.inputs) != len(pattern.operands):
        return
    if any(op.attrs.get(key) != value for key, value in pattern.attrs.items()):
        return
    if so_far.named_ops.get(pattern.name, op) is not op:
        return
    if pattern.name:
        so_far = replace(so_far, named_ops={**so_far.named_ops, pattern.name: op})
    for inputs in (op.inputs, op.inputs[::-1]) if traits_of(op).commutative else (op.inputs,):
        for match in _operands(pattern.operands, inputs, graph, so_far):
            yield match if op in match.ops else replace(match, ops=(*match.ops, op))


def _operands(
    patterns: Sequence[Pat | str], tensors: Sequence[Tensor], graph: Graph, so_far: Match
) -> Iterator[Match]:
    if not patterns:
        yield so_far
        return
    for match in _operand(patterns[0], tensors[0], graph, so_far):
        yield from _operands(patterns[1:], tensors[1:], graph, match)


def _operand(pattern: Pat | str, tensor: Tensor, graph: Graph, so_far: Match) -> Iterator[Match]:
    if isinstance(pattern, str):
        if so_far.tensors.get(pattern, tensor).id == tensor.id:
            yield replace(so_far, tensors={**so_far.tensors, pattern: tensor})
    elif (producer := graph.producers.get(tensor.id)) and producer.outputs[0].id == tensor.id:
        yield from matches(pattern, producer, graph, so_far)
