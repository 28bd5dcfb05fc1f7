"""Read the values of the knobs that change a graph."""

import itertools
import math
import re
from typing import cast, get_args

from jaxgraph.driver import values
from jaxgraph.frontend.overrides import ShapeSpec
from jaxgraph.graph import DType, FpMath, GraphError, Order
from jaxgraph.graph.dtypes import FILE_TYPES
from jaxgraph.graph.limits import MAX_CASES
from jaxgraph.graph.model import Property

_SIZES = re.compile(r"([^=,]+)=([0-9]{1,10}(?:,[0-9]{1,10})*)(?:[,+]|$)")


def parse_dims(text: str) -> dict[str, int]:
    return {name: sizes[-1] for name, sizes in _dim_lists(text).items()}


def merged_dims(before: str, text: str) -> str:
    """What `--dim` adds up to, as a list with an entry for each combination of sizes."""
    lists = _dim_lists(before) | _dim_lists(text)
    if math.prod(map(len, lists.values())) > MAX_CASES:
        raise GraphError(f"more than {MAX_CASES:,} cases", hint="split the sweep")
    entries = [[f"{name}={size}" for size in sizes] for name, sizes in lists.items()]
    return ",".join(map("+".join, itertools.product(*entries)))


def _dim_lists(text: str) -> dict[str, list[int]]:
    lists: dict[str, dict[int, None]] = {}
    position = 0
    while position < len(text):
        if not (entry := _SIZES.match(text, position)):
            raise GraphError(f"{text!r} is not of the form NAME=N", hint="such as --dim batch=8")
        lists.setdefault(entry[1], {}).update(dict.fromkeys(map(int, entry[2].split(","))))
        position = entry.end()
    return {name: list(sizes) for name, sizes in lists.items()}


def parse_in_shapes(text: str) -> dict[int, ShapeSpec]:
    return values.parse_by_id(text, _shape_spec)


def parse_op_attrs(text: str) -> dict[int, dict[str, str]]:
    return values.parse_by_id(text, _attributes)


def parse_op_kinds(text: str) -> dict[int, str]:
    return values.parse_by_id(text, str)


def parse_dtypes(text: str) -> DType | dict[int, DType]:
    if ":" in text:
        return values.parse_by_id(text, lambda name: DType(values.choice(name, FILE_TYPES)))
    name = values.choice(text, ("f32", "bf16", "f16", "undef"))
    return {} if name == "undef" else DType(name)


def parse_roles(text: str) -> dict[int, Property]:
    return values.parse_by_id(
        text, lambda name: cast(Property, values.choice(name, get_args(Property)))
    )


def parse_fpmath(text: str) -> FpMath:
    mode, colon, apply_to_int = text.partition(":")
    mode = values.choice(mode, ("strict", "bf16", "f16", "tf32", "any"))
    return FpMath(mode, bool(colon) and values.boolean(apply_to_int))  # type: ignore[arg-type]


def parse_tag(tag: str) -> Order:
    """The memory order that a tag such as `acdb` names."""
    order = tuple(ord(letter) - ord("a") for letter in tag)
    if sorted(order) != list(range(len(tag))):
        raise GraphError(
            f"{tag!r} is neither a list of sizes such as 2x64x7x7 nor a layout such as acdb"
        )
    return order


def sorted_by_id(text: str) -> str:
    """`ID:VALUE+...` with its ids ascending. Text of any other form stays as it is."""
    entries = values.id_entries(text)
    if not all(re.match(r"[0-9]{1,20}:", entry) for entry in entries):
        return text
    return "+".join(sorted(entries, key=lambda entry: int(entry.partition(":")[0])))


def _shape_spec(text: str) -> ShapeSpec:
    shape_text, star, layout = text.partition("*")
    if text.isalpha():
        shape_text, layout = "", text
    if star and not layout:
        raise GraphError(f"{text!r} has no layout after the *")
    shape = None
    if shape_text:
        shape = () if shape_text == "-" else values.dims(shape_text)
    if not layout:
        return ShapeSpec(shape)
    if values.DIMS.fullmatch(layout):
        return ShapeSpec(shape, strides=values.dims(layout))
    return ShapeSpec(shape, order=parse_tag(layout))


def _attributes(text: str) -> dict[str, str]:
    attributes = {}
    for entry in text.split("*"):
        name, _, value = entry.partition(":")
        if not value:
            raise GraphError(f"{entry!r} is not of the form NAME:VALUE")
        attributes[name] = value
    return attributes
