"""The function that a graph was imported from, kept so that `check` can hold the graph to it."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxgraph.frontend.jax_import import values
from jaxgraph.graph import Graph, Tensor


@dataclass(frozen=True, eq=False)
class JaxFunction:
    function: Callable[..., Any]  # of one array for each of the graph's first inputs
    avals: Sequence[Any]
    graph: Graph  # as it was imported

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a graph that travels leaves it behind

    def stands_for(self, graph: Graph, inputs: Mapping[int, Any]) -> bool:
        """False once the graph has been edited, or an array that it closes over replaced."""
        own = self.graph
        if (graph.ops, graph.inputs, graph.outputs) != (own.ops, own.inputs, own.outputs):
            return False
        closed_over = own.inputs[len(self.avals) :]
        return all(inputs[t.id].tobytes() == own.values[t.id].tobytes() for t in closed_over)

    def run(self, inputs: Mapping[int, Any], in_float64: bool) -> dict[int, Any]:
        """The outputs by id under `jax.jit`, in their declared types."""

        def argument(tensor: Tensor, aval: Any) -> Any:
            array = np.asarray(inputs[tensor.id], tensor.dtype.numpy)
            if in_float64 and tensor.dtype.is_float:
                return array.astype(np.float64)
            return values.from_logical(array, aval)

        x64 = in_float64 or jax.config.jax_enable_x64  # type: ignore[attr-defined]
        with jax.enable_x64(x64), jax.default_device("cpu"), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about types that the user did not choose
            arguments = map(argument, self.graph.inputs, self.avals)
            results = jax.tree.leaves(jax.jit(self.function)(*arguments))
            return {
                t.id: np.asarray(values.logical(y, y)).astype(t.dtype.numpy)
                for t, y in zip(self.graph.outputs, results, strict=True)
            }
