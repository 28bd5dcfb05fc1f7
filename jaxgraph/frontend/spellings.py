"""Bring the spellings of oneDNN 0.x and 3.0 up to date."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from jaxgraph.graph import UNKNOWN, Graph, GraphError, Op, Tensor
from jaxgraph.graph.topology import connect
from jaxgraph.ops import OPS, traits_of

_KIND_PARTS = {
    "HardTanh": "Clamp",
    "BackpropFilters": "BackwardWeights",
    "Backprop": "Backward",
}
_ATTRIBUTES = {
    "filter_format": "weights_format",
    "filter_shape": "weights_shape",
    "input_shape": "src_shape",
    "output_shape": "dst_shape",
}
_TRANSPOSED_FORMATS = {"OIX": "IOX", "XIO": "XOI"}
_RETIRED = frozenset(
    "Negative Rsqrt Index DynamicReshape DynamicTranspose "  # noqa: SIM905
    "LogicalAnd LogicalOr LogicalXor LogicalNot PowBackprop PowBackpropExponent".split()
)


def modernize(graph: Graph) -> Graph:
    op_ids = _unused_ids({op.id for op in graph.ops})
    tensor_ids = _unused_ids(set(graph.tensors))
    ops = [new for op in graph.ops for new in _swap_channels(_rename(op), op_ids, tensor_ids)]
    outputs = [t.id for t in graph.outputs]
    wired = connect(
        ops, keep=outputs, input_order=[t.id for t in graph.inputs], output_order=outputs
    )
    return replace(graph, ops=wired.ops, inputs=wired.inputs, outputs=wired.outputs)


def _unused_ids(used: set[int]) -> Iterator[int]:
    return (candidate for candidate in itertools.count() if candidate not in used)


def _rename(op: Op) -> Op:
    kind = op.kind
    if kind not in OPS:
        if kind in _RETIRED:
            raise GraphError("this kind left oneDNN before 3.0 and has no successor", op=op)
        for old, new in _KIND_PARTS.items():
            kind = kind.replace(old, new)
    if kind not in OPS:
        return op
    current = OPS[kind].attrs
    attrs = {k if k in current else _ATTRIBUTES.get(k, k): v for k, v in op.attrs.items()}
    inputs = op.inputs[:2] if op.kind == "MaxPoolBackprop" else op.inputs  # less its indices
    return replace(op, kind=kind, attrs=attrs, inputs=inputs)


def _swap_channels(op: Op, op_ids: Iterator[int], tensor_ids: Iterator[int]) -> list[Op]:
    """ConvTranspose's old weight formats have I and O exchanged, so transpose the weights."""
    old_format = op.attrs.get("weights_format")
    is_old = traits_of(op).family == "convtranspose" and old_format in tuple(_TRANSPOSED_FORMATS)
    if not is_old or len(op.inputs) < 2 or not op.outputs:
        return [op]
    strides = op.attrs.get("strides")
    order = list(range(2 + (len(strides) if isinstance(strides, tuple) else 0)))
    first = 0 if old_format == "OIX" else len(order) - 2
    order[first : first + 2] = first + 1, first

    def swapped(shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(shape[axis] for axis in order) if len(shape) == len(order) else UNKNOWN

    def transpose(source: Tensor, result: Tensor) -> Op:
        return Op(next(op_ids), "StaticTranspose", (source,), (result,), {"order": tuple(order)})

    attrs = {**op.attrs, "weights_format": _TRANSPOSED_FORMATS[str(old_format)]}
    makes_weights = traits_of(op).makes_weights
    old = op.outputs[0] if makes_weights else op.inputs[1]
    new = Tensor(next(tensor_ids), old.dtype, swapped(old.shape))
    if not makes_weights:
        inputs = (op.inputs[0], new, *op.inputs[2:])
        return [transpose(old, new), replace(op, inputs=inputs, attrs=attrs)]
    if isinstance(attrs.get("weights_shape"), tuple) and any(attrs["weights_shape"]):
        attrs["weights_shape"] = swapped(attrs["weights_shape"])
    return [replace(op, outputs=(new,), attrs=attrs), transpose(new, old)]
