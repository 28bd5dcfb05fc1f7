"""Gather ops into one kernel that writes several tensors, where a `Region` ends in one."""

import heapq
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import jax

from jaxgraph.graph import Op, Tensor
from jaxgraph.kernels.candidate import Candidate, Declined
from jaxgraph.kernels.cpu.expr.nodes import Expr
from jaxgraph.kernels.cpu.expr.stores import in_memory_order
from jaxgraph.kernels.cpu.region import Region
from jaxgraph.kernels.cpu.scope import CpuScope
from jaxgraph.kernels.orders import to_logical, to_physical
from jaxgraph.kernels.step import Step
from jaxgraph.ops import traits_of

MAX_MEMBERS = 64  # its code, and so its compile time, grows with each


@dataclass(frozen=True)
class Member:
    """An op of a cluster, with those before it that it computes in place."""

    op: Op
    values: Sequence[Expr]  # of its outputs
    region: Region


class Cluster:
    """Its members come in the graph's order. `size` is that of the large tensors among them."""

    def __init__(self, scope: CpuScope, size: int, members: Sequence[Member] = ()) -> None:
        self.scope, self.size = scope, size
        self.members: list[Member] = []
        self.values: dict[int, Expr] = {}  # by tensor id
        for member in members:
            self.add(member)

    def applicant(self, op: Op) -> Member:
        """`op` as it would join. Declines one that has no expression."""
        region, size = Region(self.scope, op), max(t.size for t in (*op.inputs, *op.outputs))
        values = region.apply(op, lambda t: self.values.get(t.id) or region.read(t, size=size))
        return Member(op, values, region)

    def add(self, member: Member) -> None:
        self.members.append(member)
        self.values.update(zip((t.id for t in member.op.outputs), member.values, strict=True))

    def stores(self) -> list[Expr]:
        """Of the tensors that are needed beyond it."""
        scope, inside = self.scope, {op.id for op in merged([self]).ops}
        made = (t for member in self.members for t in member.op.outputs)
        stores = [scope.store(self.values[t.id], t) for t in made if escapes(scope, t, inside)]
        if not stores:
            raise Declined("its results are unused")
        return stores

    def candidate(
        self, name: str, write: Callable[[list[Expr], list[Op]], list[Step]]
    ) -> Candidate:
        """`write` gives the steps that make some stores, in the name of some ops."""
        region = merged([self])

        def emit() -> list[Step]:
            stores, views = _without_views(self.stores())
            return [*write(stores, region.ops), *(_view(region, *each) for each in views)]

        return region.candidate(name, emit)


def merged(clusters: Sequence[Cluster]) -> Region:
    region = Region(clusters[0].scope)
    for member in (member for cluster in clusters for member in cluster.members):
        region.merge(member.region)
    return region


def escapes(scope: CpuScope, tensor: Tensor, inside: Collection[int]) -> bool:
    """Whether `tensor` must reach memory, if one kernel covers the ops with the ids `inside`."""
    others = (op for op in scope.graph.consumers[tensor.id] if op.id not in inside)
    return scope.must_write(tensor.id) or any(
        op.id not in scope.covered or (scope.is_free(op) and scope.is_needed(op)) for op in others
    )


def leading_to(scope: CpuScope, last: Op, end: int) -> Cluster:
    """`last` with the elementwise ops before it, for a kernel that runs at the position `end`."""
    unfit: set[int] = set()
    while True:
        cluster = Cluster(scope, last.outputs[0].size)
        try:
            for op in ops_leading_to(scope, last, end, unfit):
                member = cluster.applicant(op)
                if member.values[0].placeholders():
                    raise Declined("it is not elementwise")
                cluster.add(member)
            return cluster
        except Declined:
            if op is last:
                raise
            unfit.add(op.id)


def ops_leading_to(scope: CpuScope, last: Op, end: int, unfit: Collection[int] = ()) -> list[Op]:
    """Those of the size of `last` whose other readers come after `end`, or are mere views."""
    graph, positions, found = scope.graph, scope.positions, dict[int, Op]()
    waiting, size = [-positions[last.id]], last.outputs[0].size
    while waiting and len(found) < MAX_MEMBERS:
        op = graph.ops[-heapq.heappop(waiting)]
        traits, output = traits_of(op), op.outputs[0]
        is_alike = len(op.outputs) == 1 and output.size == size and output.id not in scope.constants
        if op.id in found or op.id in unfit or not (is_alike and scope.is_free(op)):
            continue
        others = [reader for reader in graph.consumers[output.id] if reader.id not in found]
        sooner = [reader for reader in others if scope.runs_at(reader) <= end]
        is_repeated = traits.cheap and others  # by those others
        if op is not last and (traits.may_reduce or traits.product or is_repeated):
            continue
        if not all(is_last_view(scope, each) and each.id not in unfit for each in sooner):
            continue
        found |= {each.id: each for each in (op, *sooner)}
        for producer in filter(None, (graph.producers.get(t.id) for t in op.inputs)):
            heapq.heappush(waiting, -positions[producer.id])
    return sorted(found.values(), key=lambda op: positions[op.id])


def is_last_view(scope: CpuScope, op: Op) -> bool:
    """Whether it only gives one of the graph's outputs its shape or type."""
    is_view = traits_of(op).moves and op.inputs[0].size == op.outputs[0].size
    return is_view and scope.is_free(op) and not scope.graph.consumers[op.outputs[0].id]


def _without_views(stores: Sequence[Expr]) -> tuple[list[Expr], list[tuple[Tensor, Tensor]]]:
    """Of stores that would write the same bytes, the first; and the others' tensors, with its."""
    firsts: dict[object, Expr] = {}
    views = []
    for store in stores:
        first = firsts.setdefault((in_memory_order(store).args[0], store.destination.dtype), store)
        if first is not store:
            views.append((store.destination, first.destination))
    return list(firsts.values()), views


def _view(region: Region, tensor: Tensor, source: Tensor) -> Step:
    """`tensor` as the bytes of `source`, which costs XLA nothing."""
    order, source_order = region.scope.order(tensor), region.scope.order(source)
    shape = [tensor.shape[axis] for axis in order]

    def lower(array: jax.Array) -> list[jax.Array]:
        return [to_logical(to_physical(array, source_order).reshape(shape), order)]

    key = repr(("view", shape, order, source_order))
    return Step((region.ops[-1],), (source,), (tensor,), lower, key)
