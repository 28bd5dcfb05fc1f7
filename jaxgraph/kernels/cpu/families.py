"""Which families of kernels are offered which ops. Their cost is in cycles of one core."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial, wraps
from typing import Any

from jaxgraph.graph import Op, Order
from jaxgraph.kernels.candidate import Candidate, Declined, Loser, offers, xla_candidate
from jaxgraph.kernels.cpu.attention.match import attention
from jaxgraph.kernels.cpu.conv.depthwise_match import (
    depthwise,
    depthwise_project,
    expand_depthwise,
    expand_depthwise_project,
)
from jaxgraph.kernels.cpu.conv.match import convolution
from jaxgraph.kernels.cpu.conv.weight_gradient import weight_gradient
from jaxgraph.kernels.cpu.elementwise.chain import elementwise
from jaxgraph.kernels.cpu.elementwise.concat import concatenation
from jaxgraph.kernels.cpu.elementwise.scatter import scatter_add
from jaxgraph.kernels.cpu.elementwise.updates import several_results
from jaxgraph.kernels.cpu.elementwise.window import window_update
from jaxgraph.kernels.cpu.expr.reduction import REDUCING_PRIMITIVES
from jaxgraph.kernels.cpu.gemm.matmul import gated_matmul, matmul
from jaxgraph.kernels.cpu.ordered.running_sum import running_sum
from jaxgraph.kernels.cpu.ordered.sort import sorting_network
from jaxgraph.kernels.cpu.pool.match import avg_pool, interpolate, max_pool, max_pool_gradient
from jaxgraph.kernels.cpu.reduce.group_norm import group_norm, suits_slabs
from jaxgraph.kernels.cpu.reduce.joint import joint_reductions
from jaxgraph.kernels.cpu.reduce.match import reduction
from jaxgraph.kernels.cpu.scope import CpuScope
from jaxgraph.kernels.cpu.target.description import Target
from jaxgraph.kernels.scope import Scope
from jaxgraph.ops import traits_of
from jaxgraph.ops.windows import Window

_Matcher = Callable[[CpuScope, Op], Iterable[Candidate]]

# Any other op that reduces is offered to `reduction`, and the rest to `elementwise`.
_FAMILIES: Mapping[str, Sequence[_Matcher]] = {
    "MatMul": (attention, gated_matmul, matmul),
    "Convolution": (
        expand_depthwise_project,
        expand_depthwise,
        depthwise_project,
        depthwise,
        convolution,
    ),
    "ConvTranspose": (depthwise, convolution),
    "ConvolutionBackwardData": (depthwise, convolution),
    "ConvTransposeBackwardData": (depthwise, convolution),
    "ConvolutionBackwardWeights": (weight_gradient,),
    "ConvTransposeBackwardWeights": (weight_gradient,),
    "AvgPool": (avg_pool,),
    "AvgPoolBackward": (avg_pool,),
    "Interpolate": (interpolate,),
    "InterpolateBackward": (interpolate,),
    "MaxPool": (max_pool,),
    "MaxPoolBackward": (max_pool_gradient,),
    "CumSum": (running_sum,),
    "Sort": (sorting_network,),
}


class Families:
    """For one graph. Without a target, XLA is the only candidate."""

    def __init__(self, target: Target | None, winograd: bool | str) -> None:
        self._target, self._winograd = target, winograd
        self._traced: dict[Hashable, Any] = {}
        self._reducing: dict[int, bool] = {}

    def anchors(self, scope: Scope, ops: Sequence[Op]) -> Iterator[Op]:
        """The heaviest first, so that they take in their neighbours."""
        ops = [op for op in ops if all(tensor.size for tensor in (*op.inputs, *op.outputs))]
        yield from (op for op in ops if op.kind in _FAMILIES)
        if self._target is None:
            return
        own = self._extended(scope, self._target)
        rest = [op for op in ops if op.kind not in _FAMILIES]
        yield from (op for op in rest if scope.is_free(op) and _is_large_reduction(own, op))
        # Those have taken in each Concat that they alone read.
        yield from (op for op in rest if op.kind == "Concat" and scope.is_needed(op))
        rest = [op for op in rest if op.kind != "Concat"]
        for op in reversed(rest):  # so that each chain draws in all that leads to its end
            if scope.is_free(op) and scope.is_needed(op) and not _is_large_reduction(own, op):
                yield op

    def candidates(self, scope: Scope, op: Op) -> Iterator[Candidate | Loser]:
        if self._target:
            own = self._extended(scope, self._target)
            for family in _families(own, op):
                yield from offers(family.__name__, partial(family, own, op))
        yield xla_candidate({op.inputs[1].id: _xla_order(op)} if op.kind == "Convolution" else {})

    def _extended(self, scope: Scope, target: Target) -> CpuScope:
        return CpuScope(
            **vars(scope),
            target=target,
            winograd=self._winograd,
            traced=self._traced,
            reducing=self._reducing,
        )


def _families(scope: CpuScope, op: Op) -> Sequence[_Matcher]:
    if op.kind in _FAMILIES:
        return _FAMILIES[op.kind]
    if op.kind == "Concat":
        return [concatenation]
    if op.kind == "DynamicUpdateSlice":
        return [window_update]
    if op.kind == "Scatter":
        return [scatter_add, elementwise]
    is_large_reduction = _is_large_reduction(scope, op)
    if op.kind == "GroupNorm" and op.inputs[0].rank > 2:
        in_one_trip = is_large_reduction and suits_slabs(scope, op)
        return [_preferring(joint_reductions, group_norm) if in_one_trip else group_norm]
    if is_large_reduction:
        return [_preferring(joint_reductions, reduction)]
    return [_preferring(several_results, elementwise)]


def _preferring(joint: _Matcher, plain: _Matcher) -> _Matcher:
    """What `joint` offers saves trips through memory, which a candidate's own cost leaves out."""

    @wraps(plain)
    def match(scope: CpuScope, op: Op) -> Iterator[Candidate]:
        better: list[Candidate] = []
        with suppress(Declined):
            better += joint(scope, op)
        yield from better
        for each in plain(scope, op):
            yield replace(each, drawback="it takes more trips or launches") if better else each

    return match


def _is_large_reduction(scope: CpuScope, op: Op) -> bool:
    """A user's op need not declare that it reduces, so its jaxpr has the last word."""
    largest = max((t.size for t in op.inputs), default=0)
    least = (
        scope.costs.least_norm
        if traits_of(op).normalizes == "rows"
        else scope.costs.least_reduction
    )
    if not traits_of(op).may_reduce or largest < least:
        return False
    return any(each.primitive.name in REDUCING_PRIMITIVES for each in scope.jaxpr(op).eqns)


def _xla_order(convolution: Op) -> Order:
    """Where XLA's own code wants the weights: taps, input channels, output channels."""
    attrs, rank = convolution.attrs, convolution.inputs[1].rank
    # A dot reads the weights of a 1x1 window either way round.
    is_matrix = max(Window.of(convolution).kernel) == 1 and attrs["data_format"] == "NXC"
    if attrs["weights_format"] == "OIX" and not is_matrix:
        return (*range(2, rank), 1, 0)
    return tuple(range(rank))
