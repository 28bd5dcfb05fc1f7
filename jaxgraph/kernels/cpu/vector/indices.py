"""Arithmetic on sizes, and on indices that may be known only at run time."""

from collections.abc import Sequence

from jaxgraph.kernels.cpu.vector.ir import Index, IrValue


def ceil_div(x: int, y: int) -> int:
    return -(-x // y)


def round_up(x: int, multiple: int) -> int:
    return ceil_div(x, multiple) * multiple


def may_exceed_one(size: Index) -> bool:
    return isinstance(size, IrValue) or size > 1


def unravel(index: Index, shape: Sequence[Index]) -> list[Index]:
    """Row-major coordinates. The outermost one is not wrapped."""
    coordinates: list[Index] = []
    for size in reversed(shape[1:]):
        coordinates.append(index % size if may_exceed_one(size) else 0)
        index = index // size if may_exceed_one(size) else index
    return [index, *reversed(coordinates)] if shape else []
