"""The memory that one run takes, apart from its constants."""

import math

from jaxgraph.compiler import Executable
from jaxgraph.graph import Graph, Op
from jaxgraph.ops.windows import WINDOW_ATTRS, Window, spatial_shape

_WIDEST_ELEMENT = 4  # narrow types are computed in f32


def estimated_bytes(graph: Graph) -> int:
    """Before compiling: as if nothing were fused."""
    return _ports(graph) + _intermediates(graph) + _padding(graph)


def compiled_bytes(executable: Executable) -> int:
    graph, partitions = executable.graph, executable.partitions
    analyses = [partition.plain().memory_analysis() for partition in partitions]
    scratch = max((each.temp_size_in_bytes for each in analyses if each), default=0)
    scratch += max((partition.arena_bytes for partition in partitions), default=0)
    handed_over = _intermediates(graph) if len(partitions) > 1 else 0
    return _ports(graph) + scratch + handed_over + _padding(graph)


def _ports(graph: Graph) -> int:
    passed = [*(t for t in graph.inputs if t.role != "constant"), *graph.outputs]
    return sum(t.size * t.dtype.numpy.itemsize for t in passed)


def _intermediates(graph: Graph) -> int:
    """Those around the largest op."""
    port_ids = {t.id for t in (*graph.inputs, *graph.outputs)}
    return _WIDEST_ELEMENT * max(
        sum(t.size for t in (*op.inputs, *op.outputs) if t.id not in port_ids) for op in graph.ops
    )


def _padding(graph: Graph) -> int:
    """A kernel may pad its input in scratch of its own, which XLA does not see."""
    windowed = [op for op in graph.ops if WINDOW_ATTRS.keys() <= op.attrs.keys()]
    return _WIDEST_ELEMENT * max(map(_padding_elements, windowed), default=0)


def _padding_elements(op: Op) -> int:
    x = op.inputs[0]
    sizes = spatial_shape(op, x.shape)
    padded = (n + max(sum(pads), 0) for n, pads in zip(sizes, Window.of(op).pads, strict=True))
    return x.size and x.size // math.prod(sizes) * math.prod(padded) - x.size
