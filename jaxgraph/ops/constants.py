"""Ops that fill a shape: with one number, or by repeating a smaller tensor."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgraph.graph import DType, GraphError, Op
from jaxgraph.ops import storage
from jaxgraph.ops.attributes import Ints, expect_broadcast
from jaxgraph.ops.registry import ANY, op
from jaxgraph.ops.sizes import wants_the_same
from jaxgraph.ops.traits import Traits, no_arithmetic


def constant_text(number: Any) -> str:
    """A number as a Constant's `value`: text, which holds every type's values, and infinities."""
    item = np.asarray(number).item()
    return repr(int(item) if isinstance(item, bool) else item)


def constant_value(node: Op) -> Any:
    """The number with which a Constant fills its result, as a Python number."""
    text, dtype = node.attrs["value"], node.outputs[0].dtype
    parse: type = float if dtype.is_float else complex if dtype.numpy.kind == "c" else int
    try:
        with np.errstate(over="ignore"):
            return np.array(parse(text), dtype.numpy).item()
    except (ValueError, OverflowError):
        raise GraphError(f"value {text[:40]!r} is no number of type {dtype}") from None


def _require_sizes(shape: Ints) -> None:
    if min(shape, default=0) < 0:
        raise GraphError(f"shape {list(shape)} has a negative size")


@op(
    "Constant",
    Traits("local", cheap=True, flops=no_arithmetic, roles=()),
    results=[tuple(DType)],
    default_results=lambda node: [DType.f32],
)
def constant(*, value: str, shape: Ints = (), node: Op) -> Array:
    _require_sizes(shape)
    dtype = node.outputs[0].dtype
    stored = storage.to_storage(np.array(constant_value(node), dtype.numpy), dtype)
    return lax.broadcast(stored, shape)


@op(
    "Broadcast",
    Traits("local", cheap=True, flops=no_arithmetic, wants=wants_the_same, sign="kept"),
    types={"x": ANY},
    results=[ANY],
    widens=False,
)
def broadcast(x: Array, *, shape: Ints, node: Op) -> Array:
    _require_sizes(shape)
    source = node.inputs[0]
    expect_broadcast("x", source.shape, shape)
    if source.dtype != node.outputs[0].dtype:
        raise GraphError("the result must have the type of the input")
    return jnp.broadcast_to(x, (*shape, *x.shape[source.rank :]))
