"""Ops that go along an axis in order: to rank its elements, or for its running sum."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgraph.graph import DType, GraphError, Op
from jaxgraph.ops.attributes import resolve_axis
from jaxgraph.ops.reduction import sum_growth
from jaxgraph.ops.registry import NUMBERS, VALUES, op
from jaxgraph.ops.sizes import gives_times, wants_the_same
from jaxgraph.ops.traits import Traits


def _axis_length(node: Op) -> int:
    length: int = node.inputs[0].shape[node.attrs["axis"]]
    return length


@op(
    "TopK",
    Traits("reduces", terms=_axis_length, wants=wants_the_same, gives=gives_times(1.5)),
    types={"x": NUMBERS},
    results=[NUMBERS, [DType.s32]],
    default_results=lambda node: [node.inputs[0].dtype, DType.s32],
    computes_s64=True,
)
def top_k(x: Array, *, k: int, axis: int = -1) -> list[Array]:
    """The largest elements in falling order, and their positions. Of equal ones, the first wins."""
    axis = resolve_axis(axis, x.ndim)
    if not 0 <= k <= x.shape[axis]:
        raise GraphError(f"k must lie between 0 and {x.shape[axis]}, not {k}")
    return [jnp.moveaxis(y, -1, axis) for y in lax.top_k(jnp.moveaxis(x, axis, -1), k)]


@op(
    "Sort",
    Traits("reduces", terms=_axis_length, wants=wants_the_same),
    types={"x": NUMBERS},
    results=[NUMBERS, [DType.s32]],
    default_results=lambda node: [node.inputs[0].dtype, DType.s32],
)
def sort(x: Array, *, axis: int = -1, node: Op) -> Sequence[Array]:
    """The elements in rising order, NaN last, and their positions. Equal ones keep their order."""
    axis = resolve_axis(axis, x.ndim)
    if node.inputs[0].dtype != node.outputs[0].dtype:
        raise GraphError("the sorted elements must have the type of the input")
    operands = [x, lax.broadcasted_iota(np.int32, x.shape, axis)]
    return lax.sort(operands[: len(node.outputs)], axis, is_stable=True, num_keys=1)


@op(
    "ArgMax",
    Traits("reduces", terms=_axis_length),
    types={"x": VALUES},
    results=[[DType.s32]],
    default_results=lambda node: [DType.s32],
)
def arg_max(x: Array, *, axis: int = -1, smallest: bool = False) -> Array:
    """The position of the first NaN, or else of the first extreme."""
    axis = resolve_axis(axis, x.ndim)
    if not x.shape[axis]:
        raise GraphError(f"axis {axis} is empty")
    return (lax.argmin if smallest else lax.argmax)(x, axis, np.int32)


@op(
    "CumSum",
    Traits("reduces", terms=_axis_length, growth=sum_growth),
    types={"x": NUMBERS},
    results=[NUMBERS],
    computes_s64=True,
)
def cumulative_sum(x: Array, *, axis: int = -1, reverse: bool = False) -> Array:
    return lax.cumsum(x, resolve_axis(axis, x.ndim), reverse)
