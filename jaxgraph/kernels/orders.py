"""Between an array's logical axes and the order in which they lie in memory."""

from typing import Any, TypeVar

import jax
from numpy.typing import NDArray

from jaxgraph.graph import Order

Array = TypeVar("Array", jax.Array, NDArray[Any])


def to_physical(array: Array, order: Order) -> Array:
    if list(order) == sorted(order):
        return array
    return array.transpose(*order, *range(len(order), array.ndim))  # s64 has a trailing word axis


def to_logical(array: Array, order: Order) -> Array:
    return to_physical(array, tuple(order.index(axis) for axis in range(len(order))))
