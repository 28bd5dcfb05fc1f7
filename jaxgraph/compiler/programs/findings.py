"""What one call has found out so far, of a model whose shapes depend on values."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from jaxgraph.graph import Graph, Tensor
from jaxgraph.graph.templates import known_key
from jaxgraph.ops import storage


class Findings:
    def __init__(self) -> None:
        self.known: dict[str, Any] = {}  # the values that decide shapes
        self.kept: list[Tensor] = []  # the other results of probes
        self._arrays: dict[str, Any] = {}

    @property
    def key(self) -> Hashable:
        return (known_key(self.known), *self._arrays) if self.known else ()

    def add(self, probe: Graph, results: Mapping[int, Any], keeps: bool) -> None:
        for tensor in probe.outputs:
            if tensor.name in probe.asked:
                self.known[tensor.name] = np.array(results[tensor.id])
            elif keeps:
                self.kept.append(tensor)
                self._arrays[tensor.name] = storage.to_storage(results[tensor.id], tensor.dtype)

    def inputs_of(self, graph: Graph) -> dict[int, Any]:
        """What was kept, by its ids in a later trace."""
        return {t.id: self._arrays[t.name] for t in graph.inputs if t.name in self._arrays}
