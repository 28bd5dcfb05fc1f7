"""PyTorch modules as graphs, by way of PyTorch's own ONNX exporter."""

from importlib.util import find_spec
from typing import Any

from jaxgraph.graph import Graph, GraphError


def from_torch(module: Any, /, *args: Any, **kwargs: Any) -> Graph:
    """The graph of `module(*args, **kwargs)`, for `compile`, `bench`, `check` and the rest.

    Each tensor among the arguments is an input, named after its parameter, and any other argument
    is fixed. The graph carries copies of the weights, and of the arguments as examples.
    """
    require_extra()
    from jaxgraph.frontend.torch_import.exporting import module_graph

    return module_graph(module, args, kwargs)


def require_extra() -> None:
    if missing := [name for name in ("torch", "onnxscript") if not find_spec(name)]:
        hint = "install jaxgraph with its extra: pip install '.[torch]'"
        raise GraphError(f"PyTorch models need {' and '.join(missing)}", hint=hint)
