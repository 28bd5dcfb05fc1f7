"""From an ONNX model to a graph."""

from jaxgraph.frontend.deferred_imports import import_deferring

import_deferring("onnx_ir", "sympy")  # 0.4 s and 35 MB, for arithmetic that we never ask of it
