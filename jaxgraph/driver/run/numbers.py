"""A tensor in plain text. Each cell is one number, and what could be read two ways is refused."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import numpy as np

from jaxgraph.driver.run.cells import BOOLEANS, NUMBER, Row, split_cells
from jaxgraph.graph import GraphError, Shape
from jaxgraph.graph.errors import blame
from jaxgraph.graph.files import read_text
from jaxgraph.graph.limits import MAX_NUMBER_CHARACTERS, MAX_TEXT_BYTES, MAX_TITLE_CHARACTERS
from jaxgraph.reference import Array

_INTEGER = re.compile(r"[+-]?[0-9]{1,19}")
_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_PLAIN = "write one number in each cell, with a point for decimals and nothing between thousands"


def read_numbers(path: Path, shapes: Sequence[Shape]) -> Array:
    """The numbers in a text file, in the first of `shapes` that they fill."""
    with blame(source=str(path)):
        return parse_numbers(read_text(path, MAX_TEXT_BYTES), shapes)


def parse_numbers(text: str, shapes: Sequence[Shape]) -> Array:
    """Row-major; int64 if all are written as integers, and otherwise float64."""
    sizes = {math.prod(shape): shape for shape in reversed(shapes)}
    if len(text) > MAX_TITLE_CHARACTERS + MAX_NUMBER_CHARACTERS * max(sizes):
        raise GraphError(
            f"its {len(text):,} characters are far too many for {max(sizes):,} numbers"
        )
    rows, separator, wraps = split_cells(text)
    words = _words(rows, separator)
    shape = sizes.get(len(words))
    if shape and len(rows) == math.prod(shape[:-1]):  # a line for each row of the tensor
        _require_even([Row(line, list(filter(None, cells))) for line, cells in rows])
    if not wraps:
        _require_even(rows, last_may_be_short=True)
    if shape is None:
        wanted = " or ".join(f"{n:,} for the shape {list(shape)}" for n, shape in sizes.items())
        start = f" from line {rows[0].line} on" if rows and rows[0].line > 1 else ""
        hint = f"{_PLAIN}; for another shape, use --mb, --in-shapes or a .npy file"
        raise GraphError(f"it holds {len(words):,} numbers{start}, in place of {wanted}", hint=hint)
    _require_upright(rows, shape)
    return _values(words).reshape(shape)


def _words(rows: Sequence[Row], separator: str) -> list[str]:
    """Each cell as Python writes a number. Empty columns on either side are margins."""
    used = {column for _, cells in rows for column, cell in enumerate(cells) if cell}
    columns = slice(min(used, default=0), max(used, default=0) + 1)
    words = [BOOLEANS.get(cell.lower(), cell) for _, cells in rows for cell in cells[columns]]

    def refuse(word: str, fault: str, hint: str = _PLAIN) -> NoReturn:
        line, cells = next(row for row in rows if word in row.cells[columns])
        place = f"line {line}, cell {cells.index(word, columns.start) + 1}"
        cause = f"{place}: {word[:40]!r} {fault}" if word else f"{place} {fault}"
        raise GraphError(cause, hint=hint)

    commas, points = ([word for word in words if mark in word] for mark in ",.")
    for word in words:
        if not word:
            refuse(word, "is empty", "fill it in, with 0 or nan if it has no value")
        if not NUMBER.fullmatch(word):
            refuse(word, "is not a number")
    if commas and (points or all(map(_THOUSANDS.fullmatch, commas))):
        refuse(commas[0], "has a comma that may mark decimals or thousands")
    # Spreadsheets part cells with semicolons where a point parts thousands.
    if separator == ";" and points and all(map(_THOUSANDS.fullmatch, points)):
        hint = "part the cells with commas, and write nothing between thousands"
        refuse(points[0], "has a point that may mark decimals or thousands", hint)
    return [word.replace(",", ".") for word in words] if commas else words


def _require_even(rows: Sequence[Row], last_may_be_short: bool = False) -> None:
    """A cell too many and a cell too few would leave the count right, and shift those between."""
    widths = Counter(len(cells) for _, cells in rows)
    usual = max(widths, key=widths.__getitem__, default=0)
    for row in rows:
        width = len(row.cells)
        if width > usual or (width < usual and not (last_may_be_short and row is rows[-1])):
            cause = f"line {row.line} ends at cell {width}, and other rows at cell {usual}"
            raise GraphError(cause, hint=_PLAIN)


def _require_upright(rows: Sequence[Row], shape: Shape) -> None:
    sides = [size for size in shape if size != 1]
    is_even = len({sum(map(bool, cells)) for _, cells in rows}) == 1
    if is_even and len(sides) == 2 and sides[0] != sides[1] == len(rows):
        cause = f"it has {len(rows)} rows of {sides[0]} numbers, but the shape is {list(shape)}"
        raise GraphError(cause, hint="transpose it, or put all the numbers on one line")


def _values(words: list[str]) -> Array:
    if all(map(_INTEGER.fullmatch, words)) and "-0" not in words:
        integers = list(map(int, words))
        if all(-(2**63) <= value < 2**63 for value in integers):
            return np.array(integers, np.int64)
    values = np.array(words, np.float64)
    for position in np.flatnonzero(np.isinf(values)):
        if "inf" not in words[position].lower():
            raise GraphError(f"{words[position][:40]!r} is too large a number")
    return values
