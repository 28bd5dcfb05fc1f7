"""Parsers for the values of options. Each raises a `GraphError` that says what it wanted."""

import math
import re
from collections.abc import Callable, Collection
from typing import TypeVar

from jaxgraph.graph import GraphError

T = TypeVar("T")

DIMS = re.compile(r"[0-9]{1,18}(x[0-9]{1,18})*")
_UNITS = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


def count(text: str) -> int:
    if not re.fullmatch(r"\+?[0-9]{1,20}", text):
        raise GraphError(f"{text!r} is not a whole number of 0 or more")
    return int(text)


def dims(text: str) -> tuple[int, ...]:
    if not DIMS.fullmatch(text):
        raise GraphError(f"{text!r} is not a shape or strides such as 2x64x7x7")
    return tuple(int(size) for size in text.split("x"))


def number(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise GraphError(f"{text!r} is not a finite number")
    return value


def boolean(text: str) -> bool:
    return choice(text, ("true", "false", "1", "0")) in ("true", "1")


def choice(text: str, choices: Collection[str]) -> str:
    """The entry of `choices` that `text` spells, in any case."""
    for known in choices:
        if known.lower() == text.lower():
            return known
    raise GraphError(f"{text!r} is not one of {', '.join(choices)}")


def byte_size(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?)([KMGT]?)", text.upper())
    if not match:
        raise GraphError(f"{text!r} is not a size such as 512M or 2G")
    return int(float(match[1]) * _UNITS[match[2]])


def parse_by_id(text: str, parse: Callable[[str], T]) -> dict[int, T]:
    """Read `ID:VALUE[+ID:VALUE...]`."""
    entries: dict[int, T] = {}
    for entry in id_entries(text):
        key, colon, value = entry.partition(":")
        if not (key.isdigit() and colon and value):
            raise GraphError(f"{entry!r} is not of the form ID:VALUE")
        if count(key) in entries:
            raise GraphError(f"id {key} is given twice")
        entries[count(key)] = parse(value)
    return entries


def id_entries(text: str) -> list[str]:
    """Split at each `+` that is not the sign of a number or of its exponent."""
    return re.split(r"(?<![:x])(?<![0-9.][eE])\+", text) if text else []
