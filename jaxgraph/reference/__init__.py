"""Every op once more, in float64 NumPy. Shares no arithmetic with `jaxgraph.ops`."""

from jaxgraph.reference import (  # noqa: F401  (importing a family registers it)
    convolution,
    dropout,
    elementwise,
    indexing,
    linear,
    logic,
    movement,
    normalization,
    pooling,
    quantization,
)
from jaxgraph.reference.interpreter import evaluate, run, store, walk
from jaxgraph.reference.registry import REFERENCES, Array, Reference, lookup, register

__all__ = [
    "REFERENCES",
    "Array",
    "Reference",
    "evaluate",
    "lookup",
    "register",
    "run",
    "store",
    "walk",
]
