"""Elementwise ops of two or three inputs."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import jax.numpy as jnp
from jax import Array, lax

from jaxgraph.graph import DType, GraphError, Op, Shape
from jaxgraph.ops.attributes import (
    DataFormat,
    along_axis,
    channel_axis,
    expect_broadcast,
    expect_shape,
)
from jaxgraph.ops.elementwise import integers
from jaxgraph.ops.numerics import exact_quotient, maximum, minimum, select
from jaxgraph.ops.reduction import shrinkage, sum_growth, sum_over, sum_to_shape
from jaxgraph.ops.registry import NUMBERS, VALUES, op
from jaxgraph.ops.sizes import wants_the_same
from jaxgraph.ops.traits import Traits, first_two_inputs

Broadcast = Literal["numpy", "none"]
Binary = Callable[[Array, Array], Array]

_PAIR = {"a": NUMBERS, "b": NUMBERS}


def _common_shape(a: Array, b: Array, auto_broadcast: Broadcast) -> Shape:
    shapes = f"shapes {list(a.shape)} and {list(b.shape)}"
    if auto_broadcast == "none" and a.shape != b.shape:
        raise GraphError(f"{shapes} differ, and auto_broadcast is none")
    try:
        return jnp.broadcast_shapes(a.shape, b.shape)
    except ValueError:
        raise GraphError(f"{shapes} do not broadcast") from None


def align(a: Array, b: Array, auto_broadcast: Broadcast, dtype: DType) -> tuple[Array, Array]:
    """Both operands in `dtype`, at the result's rank."""
    rank = len(_common_shape(a, b, auto_broadcast))
    a, b = (lax.broadcast_to_rank(lax.convert_element_type(x, dtype.numpy), rank) for x in (a, b))
    return a, b


def common_type(a: Array, b: Array) -> DType:
    """Integers stay integers: f32 would lose those above 2**24."""
    if a.dtype == DType.s64.numpy:
        return DType.s64
    are_integers = not any(jnp.issubdtype(x.dtype, jnp.floating) for x in (a, b))
    return DType.s32 if are_integers else DType.f32


def _broadcast_batch(node: Op, position: int) -> bool:
    operand, rank = node.inputs[position], max(t.rank for t in node.inputs)
    leads = position == 0 or node.inputs[0].rank < rank
    return operand.rank == rank and (leads or operand.shape[0] != 1)


binary_traits = partial(Traits, "elementwise", "binary", batched=_broadcast_batch)


def _arithmetic(
    kind: str, in_f32: Binary, in_s32: Binary, traits: Traits, computes_s64: bool = False
) -> None:
    @op(kind, traits, types=_PAIR, results=[NUMBERS], computes_s64=computes_s64)
    def arithmetic(a: Array, b: Array, *, auto_broadcast: Broadcast = "numpy", node: Op) -> Array:
        if common_type(a, b) is DType.s64:
            return in_s32(*align(a, b, auto_broadcast, DType.s64))
        has_s32 = any(t.dtype is DType.s32 for t in (*node.inputs, *node.outputs))
        if has_s32 and node.outputs[0].dtype.is_integer and common_type(a, b) is DType.s32:
            return in_s32(*align(a, b, auto_broadcast, DType.s32))
        return in_f32(*align(a, b, auto_broadcast, DType.f32))


_EXTREME = binary_traits(roles=["term"], commutative=True)
_arithmetic(
    "Add", lax.add, integers.add, binary_traits(roles=["term"], commutative=True, cancels=False)
)
_arithmetic(
    "Subtract",
    lax.sub,
    integers.subtract,
    binary_traits(roles=["term", "subtrahend"], cancels=False),
)
_arithmetic(
    "Multiply",
    lax.mul,
    integers.multiply,
    binary_traits(roles=["factor"], commutative=True, cancels=False),
)
_arithmetic(
    "Divide",
    exact_quotient,
    integers.divide,
    binary_traits(roles=["factor", "divisor"], cancels=False),
)
_arithmetic("Maximum", maximum, lax.max, _EXTREME, computes_s64=True)
_arithmetic("Minimum", minimum, lax.min, _EXTREME, computes_s64=True)
_arithmetic(
    "SquaredDifference",
    lambda a, b: lax.integer_pow(a - b, 2),
    integers.squared_difference,
    binary_traits(
        roles=["compared"], commutative=True, cancels=False, gives=lambda node, size: size * size
    ),
)


def _select_batch(node: Op, position: int) -> bool:
    operand, result = node.inputs[position], node.outputs[0]
    return operand.rank == result.rank and (operand.shape[0] != 1 or operand.size == result.size)


@op(
    "Select",
    Traits("elementwise", roles=["condition", "term"], batched=_select_batch),
    types={"cond": (DType.boolean, DType.u8, DType.s8), "a": VALUES, "b": VALUES},
    results=[VALUES],
    default_results=lambda node: [node.inputs[1].dtype],
    computes_s64=True,
)
def select_op(cond: Array, a: Array, b: Array, *, auto_broadcast: Broadcast = "numpy") -> Array:
    shape = _common_shape(a, b, auto_broadcast)
    if auto_broadcast == "none":
        expect_shape("cond", cond.shape, shape)
    expect_broadcast("cond", cond.shape, shape)
    if a.dtype != b.dtype:
        a, b = align(a, b, auto_broadcast, common_type(a, b))
    return select(cond if cond.dtype == bool else cond != 0, a, b)


@op("BiasAdd", Traits("local", "binary", roles=["term"], batched=_broadcast_batch, cancels=False))
def bias_add(x: Array, bias: Array, *, data_format: DataFormat = "NXC") -> Array:
    return x + along_axis("bias", bias, x.shape, channel_axis(x.ndim, data_format))


@op(
    "BiasAddBackward",
    Traits(
        "reduces", gradient_of="BiasAdd", roles=["gradient"], terms=shrinkage, growth=sum_growth
    ),
)
def bias_add_backward(dy: Array, *, data_format: DataFormat = "NXC") -> Array:
    channel = channel_axis(dy.ndim, data_format)
    return sum_over(dy, [axis for axis in range(dy.ndim) if axis != channel]).ravel()


def _aligned_slope(slope: Array, x: Array, data_format: DataFormat, per_channel: bool) -> Array:
    if per_channel and slope.ndim == 1 and slope.size != 1 and x.ndim > 1:
        return along_axis("slope", slope, x.shape, channel_axis(x.ndim, data_format))
    expect_broadcast("slope", slope.shape, x.shape)
    return lax.broadcast_to_rank(slope, x.ndim)


@op(
    "PReLU",
    Traits(
        "local",
        roles=["data", "slope"],
        batched=first_two_inputs,
        cancels=False,
        wants=wants_the_same,
        sign="kept",
    ),
)
def prelu(
    x: Array, slope: Array, *, data_format: DataFormat = "NXC", per_channel_broadcast: bool = True
) -> Array:
    return select(x > 0, x, x * _aligned_slope(slope, x, data_format, per_channel_broadcast))


@op(
    "PReLUBackward",
    Traits(
        "reduces",
        gradient_of="PReLU",
        roles=["data", "slope", "gradient"],
        batched=lambda node, position: node.inputs[position].shape == node.inputs[0].shape,
        terms=shrinkage,
    ),
    default_results=lambda node: [t.dtype for t in node.inputs[:2]],
)
def prelu_backward(
    x: Array, slope: Array, dy: Array, *, data_format: DataFormat = "NXC"
) -> tuple[Array, Array]:
    expect_shape("dy", dy.shape, x.shape)
    aligned = _aligned_slope(slope, x, data_format, per_channel=True)
    dslope = sum_to_shape(dy * select(x > 0, 0.0, x), aligned.shape)
    return select(x > 0, dy, dy * aligned), dslope.reshape(slope.shape)
