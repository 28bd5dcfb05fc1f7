"""Make graphs in Python, one op to a call, or as one would write them in NumPy."""

from jaxgraph.frontend.builder.graphs import Builder
from jaxgraph.frontend.builder.value import Value

__all__ = ["Builder", "Value"]
