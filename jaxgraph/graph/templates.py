"""What an imported model demands of its inputs."""

import hashlib
from collections.abc import Hashable, Mapping

from jaxgraph.graph.errors import GraphError
from jaxgraph.graph.model import Graph, Known, Shape, Tensor

# Names the weight from which a model draws its noise. A program takes a new value in each call.
SEED = "jaxgraph.seed"


class NeedsInput(GraphError):
    def __init__(self, tensor: Tensor) -> None:
        hint = f"give it as an array, or on the command line with -i {tensor.name}=FILE"
        super().__init__(f"a shape depends on the value of input {tensor.label}", hint=hint)
        self.tensor = tensor


class NoFixedCache(GraphError):
    """A decoder does something with its caches that only their true length makes right."""


def known_key(known: Known) -> Hashable:
    return tuple((k, hashlib.sha256(known[k].tobytes()).digest()) for k in sorted(known))


def require_declared(graph: Graph, shapes: Mapping[int, Shape]) -> None:
    """Exporters write the sizes of fixed axes into a model, so other sizes could give nonsense."""
    for tensor_id, shape in shapes.items():
        axes = graph.axes.get(tensor_id)
        if axes is not None and (
            len(axes) != len(shape)
            or any(isinstance(a, int) and a != size for a, size in zip(axes, shape, strict=True))
        ):
            raise GraphError(
                f"input {graph.tensors[tensor_id].label} has shape {list(shape)}, "
                f"but the model takes [{', '.join(map(str, axes))}]",
                hint="only an open axis may vary: export the model with dynamic axes",
                source=graph.source,
            )
