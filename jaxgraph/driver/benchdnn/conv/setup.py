"""The knobs of the convolution drivers, in their old and current spellings."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from jaxgraph.driver import values
from jaxgraph.driver.benchdnn.conv.buffers import ConvBuffer
from jaxgraph.driver.benchdnn.conv.quantities import Quantity, parse_mask, parse_scale
from jaxgraph.driver.benchdnn.conv.refusal import unimplemented
from jaxgraph.graph import DType, FpMath, GraphError, Shape

DIRECTIONS = ("FWD_B", "FWD_D", "FWD_I", "BWD_D", "BWD_W", "BWD_WB")
_TYPE_NAME = "f8_e5m2|f8_e4m3|bf16|f16|f32|f64|s32|s16|s8|u8"
_CONV_TYPES = ("f32", "bf16", "f16", "f8_e5m2", "f8_e4m3", "s32", "s8", "u8")
_ABSENT_TYPES = ("s16", "f64", "f4_e2m1", "f4_e3m0", "s4", "u4", "e8m0")


@dataclass(frozen=True)
class Types:
    src: DType = DType.f32
    weights: DType = DType.f32
    dst: DType = DType.f32


@dataclass(frozen=True)
class PostOp:
    name: str
    arguments: tuple[str, ...] = ()


@dataclass(frozen=True)
class OldAttributes:
    round_down: bool = False
    output_scale: Quantity | None = None  # multiplies the result, bias included
    post_ops: tuple[PostOp, ...] = ()


@dataclass(frozen=True)
class ConvSetup:
    direction: str = "FWD_B"
    types: Types = Types()
    bias_type: DType | None = None
    src_tag: str = "any"
    weights_tag: str = "any"
    dst_tag: str = "any"
    strides: Mapping[str, Shape] = field(default_factory=dict)  # by src, wei or dst
    scales: Mapping[str, Quantity] = field(default_factory=dict)
    zero_points: Mapping[str, Quantity] = field(default_factory=dict)
    post_ops: tuple[PostOp, ...] = ()
    old: OldAttributes = OldAttributes()
    fpmath: FpMath | None = None
    buffers: Mapping[int, ConvBuffer] = field(default_factory=dict)  # by oneDNN's argument id

    @property
    def is_forward(self) -> bool:
        return self.direction.startswith("FWD")

    @property
    def bias(self) -> DType | None:
        """Its type, if there is one. A direction that names the bias also makes it f32."""
        if self.direction.endswith("B"):
            return DType.f32
        return None if self.direction == "BWD_D" else self.bias_type

    @property
    def all_post_ops(self) -> tuple[PostOp, ...]:
        return self.old.post_ops + self.post_ops


def parse_type(text: str) -> DType:
    if text.lower() in _ABSENT_TYPES:
        raise unimplemented(f"convolution in {text}")
    return DType(values.choice(text, _CONV_TYPES))


def parse_types(text: str) -> Types:
    """Read `DT`, `SRC:WEI:DST`, or a configuration name such as `u8s8u8s32` or `f32_wino`."""
    names = text.split(":")
    if match := re.fullmatch(rf"((?:{_TYPE_NAME})+)(_full|_no_limits|_wino)?", text.lower()):
        names = re.findall(_TYPE_NAME, match[1])
        if len(names) == 4:
            names.pop()  # the accumulator
    if len(names) not in (1, 3):
        raise GraphError(f"{text!r} names neither one type nor three (source, weights, result)")
    return Types(*(parse_type(name) for name in (names * 3)[:3]))


def parse_bias_type(text: str) -> DType | None:
    return None if text == "undef" else parse_type(text)


def parse_strides(text: str) -> dict[str, Shape]:
    parts = text.split(":")
    if len(parts) != 3:
        raise GraphError(f"{text!r} is not of the form [SRC]:[WEI]:[DST]")
    named = zip(("src", "wei", "dst"), parts, strict=True)
    return {name: values.dims(part) for name, part in named if part}


def parse_post_ops(text: str) -> tuple[PostOp, ...]:
    parts = re.split(r";|\+(?![0-9])", text.strip("'\""))  # benchdnn prints a million as 1e+06
    entries = [part.split(":") for part in parts if part]
    return tuple(PostOp(name.lower(), tuple(arguments)) for name, *arguments in entries)


def parse_old_attributes(text: str) -> OldAttributes:
    """Read `irmode=down;oscale=per_oc:2;post_ops='sum:0.5;relu'`, each part optional."""
    parts = {}
    for part in re.findall(r"(?:[^;']|'[^']*')+", text.strip('"')):
        key, _, value = part.partition("=")
        parts[values.choice(key, ("irmode", "oscale", "post_ops"))] = value
    scale = parts.get("oscale", "none")
    return OldAttributes(
        round_down=values.choice(parts.get("irmode", "nearest"), ("nearest", "down")) == "down",
        output_scale=None if scale.startswith("none") else parse_scale(scale),
        post_ops=parse_post_ops(parts.get("post_ops", "")),
    )


def parse_output_scale(text: str) -> OldAttributes:
    return parse_old_attributes(f"oscale={text}")


def check_rounding(text: str) -> None:
    """Read `ARG[:MODE[:SEED]][+...]`."""
    modes = set()
    for entry in text.split("+"):
        argument, mode, seed = _padded(entry, "", "environment", "0")
        values.choice(argument, ("dst", "diff_src", "diff_weights", "src", "src0", "wei"))
        values.count(seed)
        modes.add(values.choice(mode, ("environment", "stochastic")))
    if "stochastic" in modes:
        raise unimplemented("stochastic rounding")


def check_dropout(text: str) -> None:
    """Read `PROBABILITY[:...]`, where the rest seeds and lays out a mask."""
    probability = values.number(text.partition(":")[0])
    if not 0 <= probability <= 1:
        raise GraphError(f"the probability {probability:g} is not between 0 and 1")
    if probability:
        raise unimplemented("a convolution with dropout")


def check_reductions(text: str) -> None:
    """Read `ARG:POLICY:TYPE:GROUPS[+...]`."""
    for entry in text.split("+"):
        argument, policy, type_name, groups = _padded(entry, "", "", "s32", "1")
        values.choice(argument, ("src", "src0", "wei"))
        parse_mask(policy)
        values.choice(type_name, ("s32", "s8", "u8"))
        values.dims(groups)
    raise unimplemented("a convolution with precomputed reductions")


def _padded(entry: str, *defaults: str) -> tuple[str, ...]:
    given = entry.split(":", maxsplit=len(defaults) - 1)
    return (*given, *defaults[len(given) :])
