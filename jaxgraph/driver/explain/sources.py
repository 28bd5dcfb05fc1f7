"""What a JAX function brings to an explanation: the insides of loops, and lines of source."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from jaxgraph.graph import Graph, Op
from jaxgraph.kernels.step import Step, with_inner
from jaxgraph.ops.opaque import equation_of


@dataclass(frozen=True)
class InnerKernel:
    """A generated kernel in the bodies of a loop or a branch, or all that XLA does in them.

    The ids of its ops and tensors count within their body.
    """

    impl: str
    ops: tuple[Op, ...]


@dataclass(frozen=True)
class SourceLine:
    location: str  # FILE:LINE
    generated: tuple[int, ...]  # the kernels in which generated code does some of its work
    xla: tuple[int, ...]  # and those in which XLA's does


def inner_kernels(step: Step) -> tuple[InnerKernel, ...]:
    """Those of nested bodies are listed with the rest."""
    inside = list(with_inner(step.inner))
    own = [InnerKernel(each.impl, _plain(each.ops)) for each in inside if each.impl != "xla"]
    left = [op for each in inside if each.impl == "xla" for op in each.ops]
    for each in (step, *inside):
        if not each.inner and each.impl == "xla":
            left += _ops_inside(each.ops)
    return (*own, InnerKernel("xla", _plain(left))) if left else tuple(own)


def _ops_inside(ops: Iterable[Op]) -> Iterator[Op]:
    for equation in filter(None, map(equation_of, ops)):
        for body in equation.bodies:
            yield from body.graph.ops
            yield from _ops_inside(body.graph.ops)


def locations(op: Op) -> list[str]:
    """The lines that wrote the user's ops for which this one stands."""
    return list(dict.fromkeys(origin.location for origin in op.stands_for if origin.location))


def source_lines(work: Iterable[tuple[int, bool, Op]]) -> tuple[SourceLine, ...]:
    """From each op's kernel, and whether generated code does it there. In the files' order."""
    found: dict[str, dict[bool, set[int]]] = defaultdict(lambda: defaultdict(set))
    for number, is_generated, op in work:
        for location in locations(op) if op.inputs else ():  # equal numbers share one op
            found[location][is_generated].add(number)
    return tuple(
        SourceLine(at, tuple(sorted(found[at][True])), tuple(sorted(found[at][False])))
        for at in sorted(found, key=file_and_line)
    )


def file_and_line(location: str) -> tuple[str, int]:
    file, _, line = location.rpartition(":")
    return file, int(line)


def without_code(graph: Graph) -> Graph:
    """An explanation goes from a worker to its parent, which needs no functions or weights."""
    original = graph.original and without_code(graph.original)
    return replace(graph, ops=_plain(graph.ops), original=original, values={}, function=None)


def _plain(ops: Sequence[Op]) -> tuple[Op, ...]:
    return tuple(
        replace(op, attrs={"primitive": code.primitive}) if (code := equation_of(op)) else op
        for op in ops
    )
