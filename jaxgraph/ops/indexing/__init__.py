"""Ops that pick elements by their position, or find positions."""

from jaxgraph.ops.indexing import gather, ranking, rotary, slicing  # noqa: F401
