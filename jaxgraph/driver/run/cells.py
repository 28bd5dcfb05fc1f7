"""Split the text of a tensor into rows of cells, with one separator for the whole text."""

import csv
import re
from collections.abc import Sequence
from typing import NamedTuple

from jaxgraph.graph import GraphError

NUMBER = re.compile(r"[+-]?(([0-9]+([.,][0-9]*)?|\.[0-9]+)(e[+-]?[0-9]+)?|inf(inity)?|nan)", re.I)
BOOLEANS = {"true": "1", "false": "0"}

_COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?]).*")  # not a spreadsheet's #N/A or #DIV/0!
_DECLARED_SEPARATOR = re.compile(r"sep=([,;:|\t])\s")
_WORD = re.compile(r"""[^\s,;:|"'\[\]{}]+""")
_QUOTED = re.compile(r'"[^"]*"')
_BRACKET = re.compile(r"[\[\]{}]")
_ROW_END = re.compile(r"[\[\]{};]")
# A comma may stand inside a number, so it parts cells only if none of those before it does.
_SEPARATORS = {
    ";": ";",
    "\t": r"[^,\s] *\t",
    "|": r"\|",
    " ": r"[\w.] +[\w.+-]",
    ",": ",",
    ":": ":",
}


class Row(NamedTuple):
    line: int
    cells: list[str]


class Cells(NamedTuple):
    rows: list[Row]
    separator: str
    wraps: bool  # a line break need not end a row, as it does in a spreadsheet's file


def split_cells(text: str) -> Cells:
    """Without titles, comments and empty rows."""
    lines = _data_lines(text)
    is_list = any(_BRACKET.search(line) for _, line in lines)
    if is_list:  # as Python, C or MATLAB writes one
        parts = ((n, part.strip(", \t")) for n, line in lines for part in _ROW_END.split(line))
        lines = [(number, part) for number, part in parts if part]
    declared = _DECLARED_SEPARATOR.match(text)
    separator = declared[1] if declared else _separator([line for _, line in lines])
    rows = (_row(number, line, separator) for number, line in lines)
    return Cells([row for row in rows if any(row.cells)], separator, is_list or separator == " ")


def _data_lines(text: str) -> list[tuple[int, str]]:
    """By number, from the first that is mostly numbers."""
    lines: list[tuple[int, str]] = []
    for number, whole in enumerate(text.replace("\N{MINUS SIGN}", "-").splitlines(), 1):
        line = _COMMENT.sub("", whole)
        if line.strip() and (lines or _is_mostly_numbers(_WORD.findall(line))):
            lines.append((number, line))
    return lines


def _is_mostly_numbers(words: Sequence[str]) -> bool:
    numbers = [word for word in words if NUMBER.fullmatch(word) or word.lower() in BOOLEANS]
    return 2 * len(numbers) > len(words)


def _separator(lines: Sequence[str]) -> str:
    """The first that half of the lines have."""
    bare = [_QUOTED.sub("0", line) for line in lines]
    for separator, pattern in _SEPARATORS.items():
        if 2 * sum(bool(re.search(pattern, line)) for line in bare) >= max(len(bare), 1):
            return separator
    return ","


def _row(number: int, line: str, separator: str) -> Row:
    if separator != "\t":
        line = line.replace("\t", " ").strip()
    try:
        (cells,) = csv.reader([line], delimiter=separator, skipinitialspace=True)
    except csv.Error as error:
        raise GraphError(f"line {number}: {error}") from None
    return Row(number, [cell.strip().strip("'") for cell in cells])
