"""A JIT compiler and benchmark for oneDNN Graph JSON, built on JAX and XLA.

Names are imported on first use, so that importing the package does not import JAX.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

_HOMES = {
    "Builder": "frontend",
    "Graph": "graph",
    "GraphError": "graph",
    "Pat": "frontend.patterns",
    "Program": "compiler",
    "bench": "driver.bench.runner",
    "check": "driver.check",
    "compile": "compiler",
    "explain": "report.explain.api",
    "from_jax": "frontend.jax_import.entry",
    "from_torch": "frontend.torch_import",
    "implementation": "frontend.rules",
    "jit": "compiler.jit",
    "load": "frontend",
    "op": "frontend.custom_ops",
    "rewrite": "frontend.rules",
    "sample_inputs": "driver.fill",
    "save": "graph.serialize",
    "to_jax": "compiler",
    "torch_backend": "compiler.pytorch",
}
__all__ = list(_HOMES)

if TYPE_CHECKING:
    from jaxgraph.compiler import Program as Program
    from jaxgraph.compiler import compile as compile
    from jaxgraph.compiler import to_jax as to_jax
    from jaxgraph.compiler.jit import jit as jit
    from jaxgraph.compiler.pytorch import torch_backend as torch_backend
    from jaxgraph.driver.bench.runner import bench as bench
    from jaxgraph.driver.check import check as check
    from jaxgraph.driver.fill import sample_inputs as sample_inputs
    from jaxgraph.frontend import Builder as Builder
    from jaxgraph.frontend import load as load
    from jaxgraph.frontend.custom_ops import op as op
    from jaxgraph.frontend.jax_import.entry import from_jax as from_jax
    from jaxgraph.frontend.patterns import Pat as Pat
    from jaxgraph.frontend.rules import implementation as implementation
    from jaxgraph.frontend.rules import rewrite as rewrite
    from jaxgraph.frontend.torch_import import from_torch as from_torch
    from jaxgraph.graph import Graph as Graph
    from jaxgraph.graph import GraphError as GraphError
    from jaxgraph.graph.serialize import save as save
    from jaxgraph.report.explain.api import explain as explain


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if not _HOMES[name].startswith(("graph", "frontend")):  # it may compile
        import_module("jaxgraph.report.listeners").listen_as_environment_asks()
    return getattr(import_module(f"jaxgraph.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
