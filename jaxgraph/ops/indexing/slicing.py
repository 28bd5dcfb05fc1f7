"""Ops that cut a box out of a tensor, or put a tensor into a larger box."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from jax import Array, lax

from jaxgraph.graph import GraphError, Op, Order, Tensor
from jaxgraph.ops.attributes import Ints, resolve_axis
from jaxgraph.ops.indexing.indices import (
    INDEX_TYPES,
    as_s32,
    clipped,
    distinct_axes,
    expect_entries,
)
from jaxgraph.ops.movement import MOVES, check_one_type
from jaxgraph.ops.numerics import narrow
from jaxgraph.ops.registry import ANY, VALUES, op
from jaxgraph.ops.traits import Orders, Traits, first_two_inputs, no_arithmetic


def _like_the_source(node: Op, result: Tensor, orders: Orders) -> Order:
    return orders[node.inputs[0].id]


_CUTS = replace(MOVES, form="local", order=_like_the_source)
_SURROUNDS = Traits(
    "local", roles=["term"], embeds=True, flops=no_arithmetic, order=_like_the_source
)


@op("Slice", _CUTS, types={"x": ANY}, results=[ANY], widens=False)
def slice_op(
    x: Array, *, axes: Ints, starts: Ints, ends: Ints, steps: Ints = (), node: Op
) -> Array:
    """`x[start:end:step]` along each of `axes`, as in Python."""
    check_one_type(node)
    steps = steps or (1,) * len(axes)
    expect_entries(len(axes), starts=starts, ends=ends, steps=steps)
    if 0 in steps:
        raise GraphError("a step must not be 0")
    for axis, *bounds in zip(
        distinct_axes(axes, node.inputs[0].rank), starts, ends, steps, strict=True
    ):
        taken = range(x.shape[axis])[slice(*bounds)]
        low, high = sorted([taken[0], taken[-1]]) if taken else (0, -1)
        x = lax.slice_in_dim(x, low, high + 1, abs(taken.step) if len(taken) > 1 else 1, axis)
        if taken.step < 0:
            x = lax.rev(x, [axis])
    return x


@op(
    "Split",
    _CUTS,
    types={"x": ANY},
    results=[ANY],
    default_results=lambda node: [node.inputs[0].dtype] * max(len(node.attrs["sizes"]), 1),
    widens=False,
)
def split(x: Array, *, axis: int, sizes: Ints, node: Op) -> list[Array]:
    check_one_type(node)
    axis = resolve_axis(axis, node.inputs[0].rank)
    if min(sizes, default=-1) < 0 or sum(sizes) != x.shape[axis]:
        raise GraphError(f"sizes {list(sizes)} must add up to {x.shape[axis]}, with none negative")
    edges = itertools.accumulate(sizes, initial=0)
    return [lax.slice_in_dim(x, start, end, axis=axis) for start, end in itertools.pairwise(edges)]


@op(
    "Pad",
    _SURROUNDS,
    types={"x": VALUES, "value": VALUES},
    results=[VALUES],
    widens=False,
    computes_s64=True,
)
def pad(
    x: Array,
    value: Array | None = None,
    *,
    pads_begin: Ints,
    pads_end: Ints,
    pads_between: Ints = (),
    node: Op,
) -> Array:
    """A negative pad crops. `pads_between` go between each two neighbours."""
    between = pads_between or (0,) * x.ndim
    expect_entries(x.ndim, pads_begin=pads_begin, pads_end=pads_end, pads_between=between)
    if min(between, default=0) < 0:
        raise GraphError("pads_between must not be negative")
    if value is not None and value.size != 1:
        raise GraphError(f"value must be one number, but has shape {list(value.shape)}")
    filler = np.zeros((), x.dtype) if value is None else narrow(value, node.inputs[0].dtype)
    return lax.pad(x, filler.reshape(()), list(zip(pads_begin, pads_end, between, strict=True)))


def _corner(
    x: Array, box: Sequence[int], starts: tuple[Array, ...], axes: list[int], node: Op
) -> list[Array]:
    """Where a box starts along every axis. `starts` are the last inputs of `node`."""
    expect_entries(len(axes), starts=starts)
    corner = [lax.full((), 0, np.int32)] * x.ndim
    for axis, start, tensor in zip(axes, starts, node.inputs[-len(starts) :], strict=True):
        if tensor.size != 1:
            raise GraphError(f"a start must be one number, but has shape {list(tensor.shape)}")
        corner[axis] = clipped(as_s32(start).reshape(()), x.shape[axis] - box[axis])
    return corner


@op(
    "DynamicSlice",
    replace(_CUTS, roles=["data", "index"]),
    types={"x": VALUES, "starts": INDEX_TYPES},
    results=[VALUES],
    widens=False,
    computes_s64=True,
)
def dynamic_slice(x: Array, *starts: Array, axes: Ints, sizes: Ints, node: Op) -> Array:
    """A start is clipped, so that the whole slice lies within `x`."""
    resolved = distinct_axes(axes, x.ndim)
    expect_entries(len(axes), sizes=sizes)
    wanted = dict(zip(resolved, sizes, strict=True))
    shape = [wanted.get(axis, size) for axis, size in enumerate(x.shape)]
    if not all(0 <= size <= whole for size, whole in zip(shape, x.shape, strict=True)):
        raise GraphError(f"a slice of shape {shape} does not fit into {list(x.shape)}")
    corner = _corner(x, shape, starts, resolved, node)
    return lax.dynamic_slice(x, corner, shape, allow_negative_indices=False)


@op(
    "DynamicUpdateSlice",
    replace(_SURROUNDS, roles=["term", "term", "index"], batched=first_two_inputs),
    types={"x": VALUES, "update": VALUES, "starts": INDEX_TYPES},
    results=[VALUES],
    widens=False,
    computes_s64=True,
)
def dynamic_update_slice(x: Array, update: Array, *starts: Array, axes: Ints, node: Op) -> Array:
    """`x` with `update` in the place that DynamicSlice would read."""
    if update.ndim != x.ndim or any(np.greater(update.shape, x.shape)):
        raise GraphError(f"an update of shape {list(update.shape)} does not fit {list(x.shape)}")
    corner = _corner(x, update.shape, starts, distinct_axes(axes, x.ndim), node)
    update = narrow(update, node.inputs[0].dtype)
    return lax.dynamic_update_slice(x, update, corner, allow_negative_indices=False)
