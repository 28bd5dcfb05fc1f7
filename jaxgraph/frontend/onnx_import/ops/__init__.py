"""ONNX's ops as JAX functions, by family. Importing a family registers its ops."""

from jaxgraph.frontend.onnx_import.ops import (  # noqa: F401
    activations,
    attention,
    control,
    convolution,
    detection,
    elementwise,
    indexing,
    norms,
    products,
    quantization,
    quantized_operators,
    recurrent,
    reductions,
    resize,
    shapes,
    signals,
)
from jaxgraph.frontend.onnx_import.ops.registry import OPS

__all__ = ["OPS"]
