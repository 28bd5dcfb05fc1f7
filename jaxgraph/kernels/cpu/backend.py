"""Offer a graph's ops to the kernel families, the heaviest first."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from jaxgraph.graph import Op
from jaxgraph.kernels.cpu.attention.match import attention
from jaxgraph.kernels.cpu.conv.depthwise_match import (
    depthwise_alone,
    depthwise_project,
    expand_depthwise,
    expand_depthwise_project,
)
from jaxgraph.kernels.cpu.conv.match import convolution
from jaxgraph.kernels.cpu.conv.weight_gradient import weight_gradient
from jaxgraph.kernels.cpu.elementwise.chain import elementwise
from jaxgraph.kernels.cpu.elementwise.concat import concatenation
from jaxgraph.kernels.cpu.expr.reduction import REDUCING_PRIMITIVES
from jaxgraph.kernels.cpu.gemm.matmul import gated, matmul
from jaxgraph.kernels.cpu.pool.match import avg_pool, interpolate, max_pool, max_pool_gradient
from jaxgraph.kernels.cpu.reduce.group_norm import group_norm
from jaxgraph.kernels.cpu.reduce.match import MIN_REDUCED, reducing
from jaxgraph.kernels.cpu.scope import Scope
from jaxgraph.kernels.declined import Declined
from jaxgraph.kernels.step import Step

Family = Callable[[Scope, Op], list[Step]]

_PRODUCTS: Mapping[str, Sequence[Family]] = {
    "MatMul": (attention, gated, matmul),
    "Convolution": (
        expand_depthwise_project,
        expand_depthwise,
        depthwise_project,
        depthwise_alone,
        convolution,
    ),
    **dict.fromkeys(
        ("ConvTranspose", "ConvolutionBackwardData", "ConvTransposeBackwardData"),
        (depthwise_alone, convolution),
    ),
    **dict.fromkeys(
        ("ConvolutionBackwardWeights", "ConvTransposeBackwardWeights"), (weight_gradient,)
    ),
    **dict.fromkeys(("AvgPool", "AvgPoolBackward"), (avg_pool,)),
    **dict.fromkeys(("Interpolate", "InterpolateBackward"), (interpolate,)),
    "MaxPool": (max_pool,),
    "MaxPoolBackward": (max_pool_gradient,),
    "Concat": (concatenation,),
}


@dataclass
class Selection:
    steps: list[Step] = field(default_factory=list)
    declined: dict[int, str] = field(default_factory=dict)  # by op id, why it is left to XLA


def select_kernels(scope: Scope, ops: Sequence[Op]) -> Selection:
    selection = Selection()
    ops = [op for op in ops if all(tensor.size for tensor in (*op.inputs, *op.outputs))]

    def offer(op: Op, families: Iterable[Family]) -> None:
        for family in families:
            if op.id in scope.taken:
                return
            try:
                selection.steps += family(scope, op)
            except Declined as reason:
                selection.declined[op.id] = str(reason)

    for op in ops:
        offer(op, _PRODUCTS.get(op.kind, ()))
    rest = [op for op in ops if op.kind not in _PRODUCTS]
    reducers = {op.id for op in rest if op.kind == "GroupNorm" or _reduces(scope, op)}
    for op in (op for op in rest if op.id in reducers):
        offer(op, [group_norm if op.kind == "GroupNorm" else reducing])
    for op in reversed(rest):
        if op.id not in reducers and scope.is_needed(op):
            offer(op, [elementwise])
    selection.declined = {i: why for i, why in selection.declined.items() if i not in scope.covered}
    return selection


def _reduces(scope: Scope, op: Op) -> bool:
    if op.id in scope.taken or max(tensor.size for tensor in op.inputs) < MIN_REDUCED:
        return False
    return any(equation.primitive.name in REDUCING_PRIMITIVES for equation in scope.jaxpr(op).eqns)
