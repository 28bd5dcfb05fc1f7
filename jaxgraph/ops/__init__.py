"""Each op once in JAX, by family. Importing a family registers its kinds."""

from jaxgraph.ops import (  # noqa: F401
    constants,
    convolution,
    dropout,
    elementwise,
    indexing,
    interpolate,
    matmul,
    movement,
    norms,
    pooling,
    quantize,
    reduction,
    softmax,
)
from jaxgraph.ops.registry import (
    OPS,
    OpDef,
    definition,
    flops,
    inputs_with_role,
    lower_op,
    reduction_length,
    total_flops,
    traits_of,
)
from jaxgraph.ops.traits import Traits

__all__ = [
    "OPS",
    "OpDef",
    "Traits",
    "definition",
    "flops",
    "inputs_with_role",
    "lower_op",
    "reduction_length",
    "total_flops",
    "traits_of",
]
