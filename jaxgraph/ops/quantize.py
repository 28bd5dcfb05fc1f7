"""Quantization and casts."""

from dataclasses import replace
from functools import partial
from typing import Literal

import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import Array, lax

from jaxgraph.graph import DType, GraphError, Op, Shape
from jaxgraph.ops.attributes import Floats, Ints, along_axis, expect_shape, resolve_axis
from jaxgraph.ops.movement import MOVES
from jaxgraph.ops.numerics import as_f32, exact_quotient, round_to
from jaxgraph.ops.registry import FLOATS, INTEGERS, NUMBERS, op
from jaxgraph.ops.sizes import Goal, wants_the_sign
from jaxgraph.ops.traits import Traits

Granularity = Literal["per_tensor", "per_channel"]

_QUANTIZED = tuple(dtype for dtype in NUMBERS if dtype.bits <= 8)


def _spread(name: str, values: Array, shape: Shape, qtype: str, axis: int) -> Array:
    """Per-tensor or per-channel scales or zero points, to broadcast against `shape`."""
    if qtype == "per_tensor":
        if values.size != 1:
            raise GraphError(
                f"per_tensor takes one entry in {name}, not {values.size}",
                hint="set qtype to per_channel for one per index of axis",
            )
        return as_f32(values).reshape(())
    axis = resolve_axis(axis, len(shape))
    if name == "zps" and values.size == 1:
        return as_f32(values).reshape(())
    if values.size != shape[axis]:
        raise GraphError(
            f"{name} has {values.size} entries, but axis {axis} has size {shape[axis]}"
        )
    return along_axis(name, as_f32(values).ravel(), shape, axis)


def _static(
    scales: Floats, zps: Ints, shape: Shape, qtype: str, axis: int
) -> tuple[Array, Array | None]:
    scale = _spread("scales", jnp.asarray(np.array(scales, np.float32)), shape, qtype, axis)
    if not any(zps):
        return scale, None
    return scale, _spread("zps", jnp.asarray(np.array(zps, np.float32)), shape, qtype, axis)


def _quantize(x: Array, scale: Array, zero_point: Array | None) -> Array:
    """The zero point comes before the rounding, which the conversion to the output type does."""
    scaled = exact_quotient(x, scale)
    return scaled if zero_point is None else scaled + zero_point


def _dequantize(q: Array, scale: Array, zero_point: Array | None) -> Array:
    return as_f32(q) * scale if zero_point is None else (as_f32(q) - zero_point) * scale


def usual_scale(node: Op) -> float:
    """Of an op whose scales are attributes."""
    return float(np.median(np.abs(node.attrs["scales"]))) or 1.0


def usual_zero_point(node: Op) -> int:
    return int(np.median(node.attrs.get("zps") or 0))


def room(dtype: DType, zero_point: float = 0) -> float:
    """The root mean square, in steps, that uses a quantized type well and rarely saturates it."""
    if dtype.is_float:
        return 8.0
    limits = ml_dtypes.iinfo(dtype.numpy)
    near, far = sorted([abs(zero_point - limits.min), abs(limits.max - zero_point)])
    return float(min(near if 4 * near > far else far, 255) / 3)


def _wants_to_fit(node: Op, result: Goal) -> Goal:
    steps = room(node.outputs[0].dtype, usual_zero_point(node))
    return Goal(usual_scale(node) * steps, result.sign)


def _quantized_size(node: Op, size: float) -> float:
    return min(size / usual_scale(node), 3 * room(node.outputs[0].dtype, usual_zero_point(node)))


def _batched_with_groups(node: Op, position: int) -> bool:
    return position == 0 or node.inputs[position].rank == node.inputs[0].rank > 2


_conversion = partial(Traits, "local", cancels=False, wants=wants_the_sign, sign="kept")
_quantizer = partial(_conversion, converts="quantize")
_dequantizer = partial(_conversion, converts="dequantize", cheap=True)


@op(
    "Quantize",
    _quantizer(inverse="Dequantize", wants=_wants_to_fit, gives=_quantized_size),
    results=[_QUANTIZED],
    default_results=lambda node: [DType.u8],
)
def quantize(
    x: Array, *, scales: Floats, zps: Ints = (), qtype: Granularity = "per_tensor", axis: int = 1
) -> Array:
    if 0 in scales:
        raise GraphError("scales must not hold 0")
    return _quantize(x, *_static(scales, zps, x.shape, qtype, axis))


@op(
    "Dequantize",
    _dequantizer(inverse="Quantize", gives=lambda node, size: size * usual_scale(node)),
    types={"q": (*_QUANTIZED, DType.s32)},
    default_results=lambda node: [DType.f32],
)
def dequantize(
    q: Array, *, scales: Floats, zps: Ints = (), qtype: Granularity = "per_tensor", axis: int = 1
) -> Array:
    return _dequantize(q, *_static(scales, zps, q.shape, qtype, axis))


@op(
    "DynamicQuantize",
    _quantizer(inverse="DynamicDequantize", roles=["data", "scale", "zero_point"]),
    types={"zps": INTEGERS},
    results=[_QUANTIZED],
    default_results=lambda node: [DType.u8],
)
def dynamic_quantize(
    x: Array,
    scales: Array,
    zps: Array | None = None,
    *,
    qtype: Granularity = "per_tensor",
    axis: int = 1,
) -> Array:
    zero_point = None if zps is None else _spread("zps", zps, x.shape, qtype, axis)
    return _quantize(x, _spread("scales", scales, x.shape, qtype, axis), zero_point)


@op(
    "DynamicDequantize",
    _dequantizer(
        inverse="DynamicQuantize",
        roles=["data", "scale", "zero_point"],
        batched=_batched_with_groups,
    ),
    types={"q": _QUANTIZED, "zps": (*INTEGERS, *FLOATS)},
    default_results=lambda node: [node.inputs[1].dtype],
)
def dynamic_dequantize(
    q: Array,
    scales: Array,
    zps: Array | None = None,
    *,
    qtype: Literal["per_tensor", "per_channel", "per_group"] = "per_tensor",
    axis: int = 1,
    group_shape: Ints = (),
) -> Array:
    def spread(name: str, values: Array) -> Array:
        if qtype == "per_group":
            return _spread_groups(name, values, q.shape, group_shape)
        return _spread(name, values, q.shape, qtype, axis)

    return _dequantize(q, spread("scales", scales), None if zps is None else spread("zps", zps))


def _spread_groups(name: str, values: Array, shape: Shape, group_shape: Ints) -> Array:
    if len(group_shape) != len(shape) or any(
        group < 1 or size % group for size, group in zip(shape, group_shape, strict=True)
    ):
        raise GraphError(f"group_shape {list(group_shape)} does not divide the shape {list(shape)}")
    if name == "zps" and values.size == 1:
        return as_f32(values).reshape(())
    counts = [size // group for size, group in zip(shape, group_shape, strict=True)]
    expect_shape(name, values.shape, counts, hint="that is the input's shape over group_shape")
    split: list[int] = []
    placed = []
    for count, group in zip(counts, group_shape, strict=True):
        placed.append(len(split))
        split += [count, group] if group > 1 else [count]
    return lax.broadcast_in_dim(as_f32(values), split, placed).reshape(shape)


@op(
    "TypeCast",
    replace(MOVES, converts="cast"),
    types={"x": NUMBERS},
    results=[NUMBERS],
    default_results=lambda node: [DType.f32],
)
def type_cast(x: Array, *, node: Op) -> Array:
    target = node.outputs[0].dtype
    return round_to(as_f32(x), target) if target in (DType.bf16, DType.f16) else x
