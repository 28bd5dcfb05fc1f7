"""Scales and zero points: `ARG:POLICY[:VALUE][:TYPE[:GROUPS]][+...]`."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from jaxgraph.driver import values
from jaxgraph.driver.benchdnn.conv.refusal import unimplemented
from jaxgraph.graph import DType, GraphError

ALL_AXES = -1
# The axes along which values vary, as oneDNN's bit mask.
_MASKS = {
    "common": 0,
    "host_scalar": 0,
    "per_oc": 2,
    "per_ocic": 3,
    "per_dim_01": 3,
    **{f"per_dim_{axis}": 1 << axis for axis in range(4)},
    **dict.fromkeys(("per_tensor", "mx", "dynamic_fp"), ALL_AXES),
}
_SCALE_TYPES = {
    **{name: DType(name).numpy for name in ("f32", "bf16", "f16", "f8_e5m2", "f8_e4m3")},
    "e8m0": np.dtype(ml_dtypes.float8_e8m0fnu),
}
_ZERO_POINT_TYPES = ("s32", "s8", "u8", "s4", "u4")
_OTHER_ARGUMENTS = re.compile(r"src1|msrc[0-9]+|attr_post_op_dw_(wei|dst)")


@dataclass(frozen=True)
class Quantity:
    """A scale or a zero point: one `value`, or values around it along the axes of `mask`."""

    value: float
    mask: int | None = 0  # None is `per_oc`, whose axes depend on the tensor

    @property
    def varies(self) -> bool:
        return self.mask != 0


def parse_mask(text: str) -> int:
    """A policy's name, or the mask itself."""
    return values.count(text) if text.isdigit() else _MASKS[values.choice(text, _MASKS)]


def parse_scales(text: str) -> dict[str, Quantity]:
    return _by_argument(text, parse_scale)


def parse_zero_points(text: str) -> dict[str, Quantity]:
    return _by_argument(text, _zero_point)


def parse_scale(text: str) -> Quantity:
    """The value is the one that its type can hold."""
    mask, value, type_name = _fields(text, default=1.0)
    dtype = _SCALE_TYPES[values.choice(type_name or "f32", _SCALE_TYPES)]
    with np.errstate(over="ignore"):
        stored = float(np.array(value).astype(dtype))
    if not np.isfinite(stored):
        raise GraphError(f"the scale {value:g} does not fit {type_name or 'f32'}")
    return Quantity(stored, mask)


def _zero_point(text: str) -> Quantity:
    mask, value, type_name = _fields(text, default=0.0)
    dtype = DType(values.choice(type_name or "s32", _ZERO_POINT_TYPES))
    bounds = ml_dtypes.iinfo(dtype.numpy)
    if not (value.is_integer() and bounds.min <= value <= bounds.max):
        raise GraphError(f"the zero point {value:g} is not a whole number that fits {dtype}")
    return Quantity(value, mask)


def _fields(text: str, default: float) -> tuple[int | None, float, str]:
    policy, *rest = text.split(":")
    mask = None if policy.lower() == "per_oc" else parse_mask(policy)
    value = default
    # Old releases gave a value with any policy, and marked with `*` one passed at run time.
    if rest and not rest[0][:1].isalpha():
        value = values.number(rest.pop(0).removesuffix("*"))
    type_name, *groups = rest or [""]
    if groups:
        values.dims(":".join(groups))
        raise unimplemented("a convolution with scales or zero points in groups")
    return mask, value, type_name


def _by_argument(text: str, parse: Callable[[str], Quantity]) -> dict[str, Quantity]:
    quantities = {}
    for entry in re.split(r"\+(?=[A-Za-z])", text):
        argument, _, rest = entry.partition(":")
        if _OTHER_ARGUMENTS.fullmatch(argument):
            raise unimplemented(f"a convolution with a scale or zero point on {argument}")
        name = values.choice(argument, ("src", "src0", "wei", "dst")).removesuffix("0")
        quantities[name] = parse(rest)
    return quantities
