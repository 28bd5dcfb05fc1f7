"""JAX's primitives as graph ops, by family. Importing a family registers its rules."""

from jaxgraph.frontend.jax_import.rules import (  # noqa: F401
    arithmetic,
    convolution,
    gather,
    logic,
    movement,
    pooling,
    products,
    reductions,
    slicing,
)
from jaxgraph.frontend.jax_import.rules.registry import RULES, Site

__all__ = ["RULES", "Site"]
