"""Elementwise ops with several results, and many small sets of them in one launch.

An optimiser is both: each parameter's update gives its new value and its new state.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from jaxgraph.graph import DType, Op, Tensor
from jaxgraph.kernels.candidate import Candidate, Declined
from jaxgraph.kernels.cpu.cluster import Cluster, is_last_view, leading_to, merged, ops_leading_to
from jaxgraph.kernels.cpu.elementwise.chain import Chain
from jaxgraph.kernels.cpu.expr.nodes import Expr, Table, node
from jaxgraph.kernels.cpu.expr.stores import bundled, destinations, in_memory_order
from jaxgraph.kernels.cpu.expr.view import View
from jaxgraph.kernels.cpu.kernel import KernelBuilder, Lanes
from jaxgraph.kernels.cpu.scope import CpuScope
from jaxgraph.kernels.step import Step
from jaxgraph.ops import traits_of

_FEWEST, _MOST = 4, 128  # chains in a launch
_MOST_FORMS = 8  # each has code of its own
_SMALL_TASKS = 4  # a chain with more work than this gets a launch of its own
_LAUNCH_TASKS = 64  # of work in a launch, for which all of its operands must wait in memory
_ANY_LENGTH = 1 << 30


def several_results(scope: CpuScope, op: Op) -> Iterator[Candidate]:
    """`op` with the elementwise ops that lead to it, even those whose results have other uses."""
    if scope.is_divided or len(op.outputs) > 1:
        return
    if len(chains := _small_chains(scope, op)) >= _FEWEST:
        region = merged([chain.cluster for chain in chains])
        yield region.candidate("eltwise_batch", lambda: [_batch_step(scope, chains, region.ops)])
    elif op.outputs[0].size >= scope.costs.least_chain:
        end = scope.positions[op.id]
        if any(_is_shared(scope, each) for each in ops_leading_to(scope, op, end)[:-1]):
            yield leading_to(scope, op, end).candidate("eltwise_joint", partial(_steps, scope))


def _is_shared(scope: CpuScope, op: Op) -> bool:
    """Whether a chain with one result would stop at it."""
    return not (traits_of(op).cheap or scope.only_reader(op.outputs[0]))


def _steps(scope: CpuScope, stores: list[Expr], ops: list[Op]) -> list[Step]:
    return [Chain.of(_as_one(stores), scope.target.lanes).contiguous().step(scope, ops)]


def _as_one(stores: Sequence[Expr]) -> Expr:
    """One loop for them all, which the last one leads."""
    return bundled([in_memory_order(x) for x in reversed(stores)])


@dataclass(frozen=True)
class _FlatChain:
    """A cluster whose operands are single numbers, or lie in memory as its results do."""

    cluster: Cluster
    form: Expr  # its stores, on stand-ins of any length; so equal chains have one form
    tensors: dict[Tensor, Tensor]  # by stand-in
    stores: Expr  # on its own tensors

    @staticmethod
    def of(cluster: Cluster) -> "_FlatChain":
        stores, stand_ins = _as_one(cluster.stores()), dict[Tensor, Tensor]()
        whole = View.dense(stores.shape)

        def leaf(x: Expr) -> Expr:
            view, source = x.leaf_view, x.payload
            if not isinstance(source, Tensor) or view.overhangs or (x.varies(0) and view != whole):
                raise Declined("its operands do not lie as its results do")
            number = -1 - len(stand_ins)
            stand_in = stand_ins.setdefault(source, Tensor(number, source.dtype, (_ANY_LENGTH,)))
            view = View((((_ANY_LENGTH, int(x.varies(0))),),), view.start)
            return node(x.op, x.kind, (_ANY_LENGTH,), payload=stand_in, view=view)

        form = stores.rebuilt((_ANY_LENGTH,), leaf)
        tensors = {stand_in: tensor for tensor, stand_in in stand_ins.items()}
        return _FlatChain(cluster, form, tensors, stores)


def _small_chains(scope: CpuScope, anchor: Op) -> list[_FlatChain]:
    """The anchor's, and others that end in the graph's outputs and can wait until it runs."""
    graph, end, task = scope.graph, scope.positions[anchor.id], scope.costs.task_elements

    def is_end(op: Op) -> bool:
        output = op.outputs[0]
        return (
            1 < output.size <= _SMALL_TASKS * task
            and _computes(scope, op)
            and len(op.outputs) == 1
            and scope.is_free(op)
            and scope.positions[op.id] <= end
            and output.id not in scope.constants
            and all(scope.positions[reader.id] > end for reader in graph.consumers[output.id])
        )

    if not (is_end(anchor) and anchor.outputs[0].id in scope.barriers):
        return []
    writers = filter(None, (graph.producers.get(tensor.id) for tensor in graph.outputs))
    ends = {scope.positions[op.id]: op for op in writers if is_end(op)}
    if len(ends) < _FEWEST or end not in ends:
        return []
    chains, forms, size = list[_FlatChain](), set[Expr](), 0
    for op in (ends[position] for position in sorted(ends, reverse=True)[: 2 * _MOST]):
        try:
            chain = _FlatChain.of(leading_to(scope, op, end))
        except Declined:
            if op is anchor:
                return []
            continue
        forms.add(chain.form)
        size += chain.cluster.size
        if len(forms) > _MOST_FORMS or size > _LAUNCH_TASKS * task or len(chains) == _MOST:
            break
        chains.append(chain)
    return chains


def _computes(scope: CpuScope, op: Op) -> bool:
    """Whether it is elementwise, or the only use of a result that is."""
    if is_last_view(scope, op) and scope.only_reader(op.inputs[0]):
        op = scope.graph.producers.get(op.inputs[0].id, op)
    return traits_of(op).elementwise and scope.is_free(op)


def _batch_step(scope: CpuScope, chains: Sequence[_FlatChain], ops: Sequence[Op]) -> Step:
    roots = [chain.stores for chain in chains]
    k = scope.kernel(*destinations(roots))
    k.update_in_place(roots)
    for form in dict.fromkeys(chain.form for chain in chains):
        _write_alike(k, [chain for chain in chains if chain.form is form])
    return k.finish(ops, "eltwise_batch")


def _write_alike(k: KernelBuilder, chains: Sequence[_FlatChain]) -> None:
    """One loop serves them all. A table gives each task its chain, and its part of that."""
    form, piece = chains[0].form, k.target.costs.task_elements // 4
    parts = [
        (number, start, min(piece, chain.cluster.size - start))
        for number, chain in enumerate(chains)
        for start in range(0, chain.cluster.size, piece)
    ]
    vectors = sum(chain.cluster.size for chain in chains) / k.lanes
    (task,) = k.tasks(len(parts), cycles=vectors * (len(form.nodes()) / 2 + 4))
    table = k.buffer(Table(DType.s32, np.array(parts, np.int32).tobytes())) + 3 * task
    number, start, length = ((table + n).load_scalar() for n in range(3))
    for stand_in in chains[0].tensors:
        k.choose_buffer(stand_in, [chain.tensors[stand_in] for chain in chains], number)
    for at, live in k.vectors(length):
        k.evaluate(form, [start + at], Lanes(0, live))
