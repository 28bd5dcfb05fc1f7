"""What a tokenizer gives a language model beside the ids. Exporters name these inputs alike."""

import numpy as np

from jaxgraph.graph import DType, Graph, Tensor
from jaxgraph.reference import Array

SHORTEST_SHARE = 0.5  # of the longest sequence in a batch


def token_inputs(graph: Graph) -> dict[int, Array]:
    """For an imported model, and for s64 inputs, which a converted one still has."""
    values = {}
    for tensor in graph.inputs:
        if (graph.axes or tensor.dtype is DType.s64) and tensor.rank and tensor.size:
            if "mask" in tensor.name.lower():
                values[tensor.id] = _padding_mask(tensor)
            elif "position" in tensor.name.lower() and tensor.dtype.is_integer:
                values[tensor.id] = np.broadcast_to(np.arange(tensor.shape[-1]), tensor.shape)
    return {i: np.array(x, graph.tensors[i].dtype.numpy, order="C") for i, x in values.items()}


def _padding_mask(tensor: Tensor) -> Array:
    """Ones for the tokens, in sequences that get shorter. Any other mask hides nothing."""
    if tensor.rank != 2 or tensor.dtype.is_float:  # it may be a factor or a term
        return np.ones(tensor.shape)
    batch, length = tensor.shape
    lengths = np.linspace(length, SHORTEST_SHARE * length, batch)
    return np.asarray(np.arange(length) < lengths[:, None])
