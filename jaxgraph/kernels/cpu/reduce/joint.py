"""Several reductions and the elementwise ops among them, in one trip through memory.

That is how a norm's gradient goes, and a norm or a loss that is spelt out op by op.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Protocol, Self

from jaxgraph.graph import Op
from jaxgraph.kernels.candidate import Candidate, Declined
from jaxgraph.kernels.cpu.cluster import MAX_MEMBERS, Cluster, Member
from jaxgraph.kernels.cpu.expr.nodes import Expr
from jaxgraph.kernels.cpu.expr.reduction import reductions
from jaxgraph.kernels.cpu.reduce.matrix import Matrix
from jaxgraph.kernels.cpu.reduce.slabs import Slabs
from jaxgraph.kernels.cpu.scope import CpuScope
from jaxgraph.kernels.scope import REACH
from jaxgraph.kernels.step import Step
from jaxgraph.ops import traits_of

_MAX_REDUCTIONS = 16


class Form(Protocol):
    """A way to run through the large tensors, which suits some reductions."""

    @property
    def name(self) -> str: ...

    def admitting(self, value: Expr) -> Self:
        """The form once it also computes `value`. Declines if it cannot."""

    def steps(self, scope: CpuScope, stores: list[Expr], ops: list[Op]) -> list[Step]: ...


def joint_reductions(scope: CpuScope, anchor: Op) -> Iterator[Candidate]:
    """For each form that takes in the most ops; and then for the anchor alone, if they fail."""
    alone = Cluster(scope, max(tensor.size for tensor in anchor.inputs))
    alone.add(first := alone.applicant(anchor))
    if not (found := reductions(first.values)):
        raise Declined("it reduces nothing")
    operand = found[0].operand
    matrices, slabs = Matrix.around(scope, operand), Slabs.around(anchor, operand)
    is_broken = operand.stride(1) is None  # a matrix would take a trip for each pass
    forms: list[Form] = [*slabs, *matrices] if is_broken else [*matrices, *slabs]
    if not (forms := _admitting(forms, first)):
        raise Declined("its reductions run along different axes")
    options = [(alone, forms, "")]
    if not scope.is_divided:
        starts = (*_shared_producers(scope, first), anchor)
        grown = next(filter(None, (_grown(alone, start, forms) for start in starts)), None)
        if grown and len(grown[0].members) > 1:
            options = [(*grown, ""), (alone, forms, "it leaves its neighbours to other kernels")]
    for cluster, fitting, drawback in options:
        if _gains(cluster):
            for form in fitting:
                candidate = cluster.candidate(form.name, partial(form.steps, scope))
                yield replace(candidate, drawback=drawback)


def _gains(cluster: Cluster) -> bool:
    """Whether it is more than one reduction with a chain of ops before it and after it."""
    first, *others = cluster.members
    readers = (
        op for tensor in first.op.outputs[1:] for op in cluster.scope.graph.consumers[tensor.id]
    )
    soonest = min(map(cluster.scope.runs_at, readers), default=math.inf)
    return (
        len({x.operand.shape for x in reductions(first.values)}) > 1
        or any(traits_of(member.op).may_reduce for member in others)
        or (bool(others) and len(cluster.stores()) > len(first.op.outputs))
        or soonest < cluster.scope.positions[first.op.id] + REACH  # which would cut a chain short
    )


def _admitting(forms: Sequence[Form], member: Member) -> list[Form]:
    left = []
    for form in forms:
        try:
            for value in member.values:
                form = form.admitting(value)
        except Declined:
            continue
        left.append(form)
    return left


def _shared_producers(scope: CpuScope, member: Member) -> list[Op]:
    """The elementwise ops just before it, whose results others read too. The earliest first."""
    ops, size = member.region.ops, max(tensor.size for tensor in member.op.inputs)
    large = (t for op in ops for t in op.inputs if t.size == size and t.id not in scope.constants)
    producers = filter(None, (scope.graph.producers.get(tensor.id) for tensor in large))
    found = {
        scope.positions[op.id]: op
        for op in producers
        if scope.is_free(op) and traits_of(op).elementwise and op not in ops
    }
    return [found[position] for position in sorted(found)]


def _grown(alone: Cluster, start: Op, forms: Sequence[Form]) -> tuple[Cluster, list[Form]] | None:
    """The ops from `start` on that read the cluster's results or its large operands.

    A kernel runs in the place of its last op, so it ends before any other step that reads from it.
    None if that comes before the anchor.
    """
    scope, anchor = alone.scope, alone.members[0]
    cluster, best = Cluster(scope, alone.size), None
    operands = _large_operands(alone, anchor)
    needs_kernel: set[int] = set()  # tensors that follow from a reduction, or from `start`
    position = last = scope.positions[start.id]
    limit = len(scope.graph.ops)
    while position < min(limit, last + REACH) and len(cluster.members) < MAX_MEMBERS:
        op, position = scope.graph.ops[position], position + 1
        traits, ids = traits_of(op), {tensor.id for tensor in op.inputs}
        is_reader = op is start or op is anchor.op or not ids.isdisjoint(cluster.values)
        if not is_reader and ids.isdisjoint(operands):
            continue
        if traits.cheap and not is_reader:  # its readers repeat it
            operands.update(tensor.id for tensor in op.outputs)
            continue
        member = anchor if op is start is anchor.op else _applicant(cluster, op, anchor.op)
        if not (member and (left := _admitting(forms, member))):
            if is_reader:
                limit = min(limit, scope.runs_at(op))
            continue
        cluster.add(member)
        forms = left
        if any(tensor.size == cluster.size for tensor in (*op.inputs, *op.outputs)):
            last = position
        operands |= _large_operands(cluster, member)
        if traits.may_reduce or op is start or not ids.isdisjoint(needs_kernel):
            needs_kernel.update(tensor.id for tensor in op.outputs)
            if (best or op is anchor.op) and not _is_better_repeated(op):
                best = len(cluster.members), left
    return best and (Cluster(scope, alone.size, cluster.members[: best[0]]), best[1])


def _applicant(cluster: Cluster, op: Op, anchor: Op) -> Member | None:
    traits = traits_of(op)
    is_plain = op is anchor or not (traits.product or traits.form == "unknown")
    if not (is_plain and cluster.scope.is_free(op)):
        return None
    try:
        member = cluster.applicant(op)
    except Declined:
        return None
    too_many = traits.may_reduce and (
        len(reductions([*cluster.values.values(), *member.values])) > _MAX_REDUCTIONS
    )
    return None if too_many else member


def _large_operands(cluster: Cluster, member: Member) -> set[int]:
    return {t.id for op in member.region.ops for t in op.inputs if t.size == cluster.size}


def _is_better_repeated(op: Op) -> bool:
    """Whether its readers should compute it, as its result is larger than its operands."""
    return traits_of(op).cheap and op.outputs[0].nbytes > max(t.nbytes for t in op.inputs)
