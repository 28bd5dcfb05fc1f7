"""Ops that compute each element from the matching ones of their operands."""

from jaxgraph.ops.elementwise import binary, logic, unary  # noqa: F401
