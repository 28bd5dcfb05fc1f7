"""A Log means the logarithm of the exact value before it, even where that is too small for f32.

e^-90 is flushed to zero, though -90 is an ordinary number. So the Log of a SoftMax, a Sigmoid or an
Exp is taken from that op's own input. The compiler and the reference both read a graph this way.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from jaxgraph.graph.dtypes import DType
from jaxgraph.graph.editing import fresh_ids, passed_on, spliced
from jaxgraph.graph.model import Graph, Op

# The op that gives the logarithm of each kind's result, with the attributes that it adds.
_LOGARITHMS: Mapping[str, tuple[str, Mapping[str, Any]]] = {
    "SoftMax": ("LogSoftmax", {}),
    "Sigmoid": ("SoftPlus", {"beta": -1.0}),
    "Exp": ("Reorder", {}),
}
_MOVES = ("StaticReshape", "StaticTranspose", "Reorder")
_FINE_TYPES = (DType.f32, DType.bf16, DType.f16)  # whose rounding a fused program may skip


def with_direct_logarithms(graph: Graph) -> Graph:
    """`graph` itself, if it has no such Log."""
    logs = [(op, chain) for op in graph.ops if op.kind == "Log" and (chain := _chain(graph, op))]
    if not logs:
        return graph
    op_ids, tensor_ids = fresh_ids(graph)
    replacements = {log.id: _logarithm(log, chain, tensor_ids, op_ids) for log, chain in logs}
    return spliced(graph, replacements)


def _chain(graph: Graph, log: Op) -> list[Op]:
    """The op whose logarithm is taken, and those that move its result to `log`. Else empty."""
    chain: list[Op] = []
    tensor = log.inputs[0]
    while (op := graph.producers.get(tensor.id)) and tensor.dtype in _FINE_TYPES:
        if op.kind in _LOGARITHMS and tensor.id == op.outputs[0].id:
            return [op, *reversed(chain)]
        if op.kind not in _MOVES and (op.kind, tensor.dtype) != ("TypeCast", DType.f32):
            break
        chain.append(op)
        tensor = op.inputs[0]
    return []


def _logarithm(
    log: Op, chain: list[Op], tensor_ids: Iterator[int], op_ids: Iterator[int]
) -> list[Op]:
    """The chain again, on logarithms. Its last op takes the place of `log`."""
    kind, attrs = _LOGARITHMS[chain[0].kind]
    ops, inputs = [], chain[0].inputs
    first = replace(chain[0], kind=kind, attrs={**chain[0].attrs, **attrs})
    for op, source in zip([first, *chain[1:]], chain, strict=True):
        origins = passed_on([log, source], "direct_logarithms")
        result = replace(op.outputs[0], id=next(tensor_ids), dtype=DType.f32, name="")
        ops.append(replace(op, id=next(op_ids), inputs=inputs, outputs=(result,), origins=origins))
        inputs = (result,)
    return [*ops[:-1], replace(ops[-1], id=log.id, name=log.name, outputs=log.outputs)]
