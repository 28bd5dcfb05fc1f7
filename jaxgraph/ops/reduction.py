"""The Reduce ops, and the reductions that other families build on."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgraph.graph import DType, GraphError, Op, Shape
from jaxgraph.ops.attributes import Ints, resolve_axis
from jaxgraph.ops.numerics import exact_quotient, isolate_high_rank, select
from jaxgraph.ops.registry import FLOATS, INDICES, op
from jaxgraph.ops.sizes import wants_the_sign
from jaxgraph.ops.traits import Traits

_Reducer = Callable[[Array, Sequence[int]], Array]


def _keeping_dims(primitive: _Reducer) -> _Reducer:
    def reduce(x: Array, axes: Sequence[int]) -> Array:
        axes = sorted(axes)
        return lax.expand_dims(primitive(isolate_high_rank(x), axes), axes)

    return reduce


sum_over = _keeping_dims(lax.reduce_sum)
# These two may overlook a NaN: on the CPU, XLA hands large ones to a library that does.
fast_max_over = _keeping_dims(lambda x, axes: jnp.max(x, tuple(axes), initial=-np.inf))
_fast_min_over = _keeping_dims(lambda x, axes: jnp.min(x, tuple(axes), initial=np.inf))
_any_over = _keeping_dims(lax.reduce_or)


def mean_over(x: Array, axes: Sequence[int]) -> Array:
    return exact_quotient(sum_over(x, axes), np.float32(math.prod(x.shape[n] for n in axes)))


def sum_to_shape(x: Array, shape: Shape) -> Array:
    """The transpose of broadcasting `shape`, which has the rank of `x`."""
    return sum_over(x, [axis for axis, size in enumerate(shape) if size != x.shape[axis]])


def _propagating_nan(reduce: _Reducer) -> _Reducer:
    return lambda x, axes: select(_any_over(lax.ne(x, x), axes), np.nan, reduce(x, axes))


def shrinkage(node: Op) -> int:
    """How many elements of the first input there are to each of the last output."""
    return node.inputs[0].size // node.outputs[-1].size


def sum_growth(count: int, one_signed: bool) -> float:
    return count if one_signed else math.sqrt(count)


_reduction = partial(Traits, "reduces", "reduction", roles=["data", "shape"], terms=shrinkage)


def _register(kind: str, reduce: _Reducer, traits: Traits, in_s32: _Reducer | None = None) -> None:
    types = (*FLOATS, DType.s32) if in_s32 else FLOATS

    @op(kind, traits, types={"x": types, "axes_input": INDICES}, results=[types])
    def reduction(
        x: Array, axes_input: Array | None = None, *, axes: Ints = (), keep_dims: bool = False
    ) -> Array:
        if axes_input is not None and not axes:
            raise GraphError(
                "the axes are a run-time input, so the output's shape cannot be inferred",
                hint="give them as the attribute axes",
            )
        resolved = [resolve_axis(axis, x.ndim) for axis in axes]
        if len(set(resolved)) < len(resolved):
            raise GraphError(f"axes {list(axes)} name an axis twice")
        if not resolved:
            return x
        result = (in_s32 if in_s32 and x.dtype == np.int32 else reduce)(x, resolved)
        return result if keep_dims else lax.squeeze(result, resolved)


_register("ReduceSum", sum_over, _reduction(growth=sum_growth), sum_over)
_register(
    "ReduceMean",
    mean_over,
    _reduction(growth=lambda count, one_signed: sum_growth(count, one_signed) / count),
)
_register(
    "ReduceProd", _keeping_dims(lax.reduce_prod), _reduction(roles=["multiplicands", "shape"])
)
_register(
    "ReduceMax",
    _propagating_nan(fast_max_over),
    _reduction(wants=wants_the_sign),
    _keeping_dims(lax.reduce_max),
)
_register(
    "ReduceMin",
    _propagating_nan(_fast_min_over),
    _reduction(wants=wants_the_sign),
    _keeping_dims(lax.reduce_min),
)
_register(
    "ReduceL1",
    lambda x, axes: sum_over(lax.abs(x), axes),
    _reduction(growth=lambda count, one_signed: count),
)
_register(
    "ReduceL2",
    lambda x, axes: lax.sqrt(sum_over(x * x, axes)),
    _reduction(growth=lambda count, one_signed: math.sqrt(count)),
)
