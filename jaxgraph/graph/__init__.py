"""Immutable graphs, their JSON form and their errors. Imports no JAX."""

from jaxgraph.graph.dtypes import DType
from jaxgraph.graph.errors import GraphError
from jaxgraph.graph.model import (
    UNKNOWN,
    Attr,
    FpMath,
    Graph,
    Op,
    Order,
    Origin,
    Shape,
    Tensor,
    dense_strides,
)

__all__ = [
    "UNKNOWN",
    "Attr",
    "DType",
    "FpMath",
    "Graph",
    "GraphError",
    "Op",
    "Order",
    "Origin",
    "Shape",
    "Tensor",
    "dense_strides",
]
