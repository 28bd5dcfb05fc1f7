"""Ops that move or index elements without computing on them. They take every type."""

import math
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgraph.graph import DType, GraphError, Op, Order, Tensor, dense_strides
from jaxgraph.ops.attributes import Ints, resolve_axis
from jaxgraph.ops.registry import ANY, op
from jaxgraph.ops.sizes import wants_the_same
from jaxgraph.ops.traits import Orders, Traits, no_arithmetic, row_major

MOVES = Traits("moves", cheap=True, flops=no_arithmetic, wants=wants_the_same, sign="kept")


def check_one_type(node: Op) -> None:
    """Narrow types convert freely, but s64 is stored as word pairs and can only be moved."""
    tensors = (*node.inputs, *node.outputs)
    if len({tensor.dtype is DType.s64 for tensor in tensors}) > 1:
        raise GraphError("s64 cannot be converted to or from another type")


def _like_the_largest_part(node: Op, result: Tensor, orders: Orders) -> Order:
    return orders[max(node.inputs, key=lambda part: part.size).id]


@op(
    "Concat",
    Traits(
        "local",
        roles=["term"],
        embeds=True,
        order=_like_the_largest_part,
        batched=lambda node, position: True,
        flops=no_arithmetic,
    ),
    types={"inputs": ANY},
    results=[ANY],
    widens=False,
)
def concat(*inputs: Array, axis: int, node: Op) -> Array:
    axis = resolve_axis(axis, node.inputs[0].rank)
    if len({t.dtype for t in node.inputs}) > 1:
        raise GraphError("the inputs must have one type")
    if len({(t.rank, t.shape[:axis], t.shape[axis + 1 :]) for t in node.inputs}) > 1:
        raise GraphError(f"the inputs' shapes may differ only along axis {axis}")
    check_one_type(node)
    return jnp.concatenate(inputs, axis)


def _order_as_it_lies(node: Op, result: Tensor, orders: Orders) -> Order:
    """That in which no element has to move, or else one that keeps the channels innermost."""
    (source,), plain = node.inputs, row_major(node, result, orders)
    strides = dense_strides(source.shape, orders[source.id])
    if not source.size or strides == dense_strides(source.shape):
        return plain

    def offset(position: int) -> int:
        """In memory, of the element that comes at this position in row-major order."""
        index = zip(source.shape, dense_strides(source.shape), strides, strict=True)
        return sum(position // step % size * stride for size, step, stride in index)

    steps = dense_strides(result.shape)
    seen = replace(result, strides=tuple(map(offset, steps)))
    is_in_place = all(
        size == 1 or offset(step * (size - 1)) == stride * (size - 1)
        for size, step, stride in zip(
            result.shape, steps, dense_strides(result.shape, seen.order), strict=True
        )
    )
    return seen.order if is_in_place or offset(1) != 1 else plain


@op(
    "StaticReshape",
    replace(MOVES, order=_order_as_it_lies),
    types={"x": ANY},
    results=[ANY],
    widens=False,
)
def reshape(x: Array, *, shape: Ints, special_zero: bool, node: Op) -> Array:
    check_one_type(node)
    source = node.inputs[0]
    if min(shape, default=0) < -1 or shape.count(-1) > 1:
        raise GraphError(f"shape {list(shape)} may hold one -1 and no other negative size")
    if special_zero and 0 in shape[source.rank :]:
        raise GraphError(f"shape {list(shape)} copies a dimension that the input does not have")
    sizes = [source.shape[n] if special_zero and not size else size for n, size in enumerate(shape)]
    if -1 in sizes and 0 not in sizes:
        sizes[sizes.index(-1)] = source.size // -math.prod(sizes)
    if -1 in sizes or math.prod(sizes) != source.size:
        raise GraphError(
            f"cannot reshape {list(source.shape)} to {list(shape)}",
            hint="a -1 in shape, or a 0 with special_zero, adapts to the input",
        )
    return x.reshape((*sizes, *x.shape[source.rank :]))


def permutation(node: Op) -> list[int]:
    """Of a StaticTranspose: the operand's axis for each of the result's."""
    rank = node.inputs[0].rank
    order = node.attrs["order"] or range(rank)[::-1]
    return [resolve_axis(axis, rank, "order entry") for axis in order]


def _order_in_place(node: Op, result: Tensor, orders: Orders) -> Order:
    """The result's memory order in which no element has to move."""
    axes = permutation(node)
    return tuple(axes.index(axis) for axis in orders[node.inputs[0].id])


@op(
    "StaticTranspose",
    replace(MOVES, permutes=True, order=_order_in_place),
    types={"x": ANY},
    results=[ANY],
    widens=False,
)
def transpose(x: Array, *, order: Ints, node: Op) -> Array:
    check_one_type(node)
    rank, axes = node.inputs[0].rank, permutation(node)
    if sorted(axes) != list(range(rank)):
        raise GraphError(f"order {list(order)} must name each of the {rank} axes once")
    return lax.transpose(x, (*axes, *range(rank, x.ndim)))


@op("Reorder", MOVES, types={"x": ANY}, results=[ANY], widens=False)
def reorder(x: Array, *, node: Op) -> Array:
    """Only the output's strides differ, and those are the compiler's business."""
    check_one_type(node)
    return x


@op(
    "GenIndex",
    Traits("local", cheap=True, flops=no_arithmetic),
    types={"x": ANY},
    results=[(DType.s32,)],
    default_results=lambda node: [DType.s32],
    widens=False,
)
def gen_index(x: Array, *, axis: int, node: Op) -> Array:
    shape = x.shape[: node.inputs[0].rank]
    return lax.broadcasted_iota(np.int32, shape, resolve_axis(axis, len(shape)))
