"""Ops that move values without changing them."""

import numpy as np

from jaxgraph.graph import Op
from jaxgraph.reference.axes import along
from jaxgraph.reference.registry import Array, register


@register("Concat", exact=True)
def concat(*parts: Array, axis: int) -> Array:
    mixed = len({part.dtype for part in parts}) > 1
    return np.concatenate([part.astype(np.float64) for part in parts] if mixed else parts, axis)


@register("StaticReshape", exact=True)
def reshape(x: Array, *, shape: tuple[int, ...], special_zero: bool) -> Array:
    return x.reshape([x.shape[i] if special_zero and n == 0 else n for i, n in enumerate(shape)])


@register("StaticTranspose", exact=True)
def transpose(x: Array, *, order: tuple[int, ...]) -> Array:
    return x.transpose(order or None)


@register("Reorder", exact=True)
def reorder(x: Array) -> Array:
    return x


@register("GenIndex", exact=True)
def gen_index(x: Array, *, axis: int) -> Array:
    return np.broadcast_to(along(np.arange(x.shape[axis], dtype=np.int32), axis, x.ndim), x.shape)


@register("Broadcast", exact=True)
def broadcast(x: Array, *, shape: tuple[int, ...]) -> Array:
    return np.broadcast_to(x, shape)


@register("Constant", exact=True)
def constant(*, value: str, shape: tuple[int, ...], op: Op) -> Array:
    dtype = op.outputs[0].dtype
    number = int(value) if dtype.is_integer else complex(value)
    return np.broadcast_to(np.array(number.real if dtype.is_float else number, dtype.numpy), shape)
