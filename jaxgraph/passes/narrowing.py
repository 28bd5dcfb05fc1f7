"""Compute only the part of a product that a later Slice keeps.

A classifier reads one token of its last layer, and a language model the last one. So that layer
needs the queries, the projection and the feed-forward block for one row alone.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from jaxgraph.graph import Graph, Op, Tensor
from jaxgraph.graph.editing import fresh_ids, passed_on, spliced
from jaxgraph.ops import traits_of
from jaxgraph.ops.movement import permutation
from jaxgraph.passes.context import Context

NAME = "narrow_to_slices"
_MOST_KEPT = 0.75  # of an axis. More would save too little to be worth kernels of another shape

Axes = list[int | None]  # for each operand, the axis that is cut. None if it is needed whole


class _Part(NamedTuple):
    axis: int
    start: int
    size: int

    def of(self, tensor: Tensor, new_id: int) -> Tensor:
        shape = (*tensor.shape[: self.axis], self.size, *tensor.shape[self.axis + 1 :])
        return Tensor(new_id, tensor.dtype, shape)


def narrow_to_slices(graph: Graph, context: Context) -> Graph:
    if not any(map(_part_kept_by, graph.ops)):
        return graph
    narrowable, (op_ids, tensor_ids) = _narrowable(graph, context), fresh_ids(graph)
    parts: dict[int, Tensor] = {}  # by the id of a whole tensor, which is no longer computed
    replacements: dict[int, list[Op]] = {}

    def new(like: Op, **changes: Any) -> Op:
        return replace(like, id=next(op_ids), origins=passed_on([like], NAME), **changes)

    for op in graph.ops:
        follows = any(t.id in parts for t in op.inputs)
        if op.id in narrowable and (follows or traits_of(op).product):
            (part, axes), ops, inputs = narrowable[op.id], [], []
            for tensor, axis in zip(op.inputs, axes, strict=True):
                if axis is None or tensor.id in parts:
                    inputs.append(parts.get(tensor.id, tensor))
                    continue
                inputs.append(part._replace(axis=axis).of(tensor, next(tensor_ids)))
                ends = (part.start + part.size,)
                bounds = {"axes": (axis,), "starts": (part.start,), "ends": ends, "steps": ()}
                ops.append(
                    new(op, kind="Slice", inputs=(tensor,), outputs=(inputs[-1],), attrs=bounds)
                )
            result = parts[op.outputs[0].id] = part.of(op.outputs[0], next(tensor_ids))
            attrs = _reshaping(result) if op.kind == "StaticReshape" else op.attrs
            replacements[op.id] = [
                *ops,
                new(op, inputs=tuple(inputs), outputs=(result,), attrs=attrs),
            ]
        elif follows:  # the Slice, which has nothing left to do
            kept, attrs = parts[op.inputs[0].id], _reshaping(op.outputs[0])
            replacements[op.id] = [new(op, kind="StaticReshape", inputs=(kept,), attrs=attrs)]
    return spliced(graph, replacements)


def _reshaping(result: Tensor) -> Mapping[str, object]:
    return {"shape": result.shape, "special_zero": False}


def _narrowable(graph: Graph, context: Context) -> dict[int, tuple[_Part, Axes]]:
    """By id, the ops whose readers all need the same part of their result, and no more."""
    whole = context.partition_ends(graph) | {t.id for t in graph.outputs}
    needs: dict[int, set[_Part | None]] = {tensor_id: {None} for tensor_id in whole}
    found = {}
    for op in reversed(graph.ops):
        wanted = needs.get(op.outputs[0].id, set())
        part = next(iter(wanted)) if len(wanted) == len(op.outputs) == 1 else None
        own: list[_Part | None] = [_part_kept_by(op)] * len(op.inputs)
        if part and (axes := _operand_axes(op, part.axis)):
            found[op.id] = part, axes
            own = [None if axis is None else part._replace(axis=axis) for axis in axes]
        for tensor, need in zip(op.inputs, own, strict=True):
            needs.setdefault(tensor.id, set()).add(need)
    return found


def _part_kept_by(op: Op) -> _Part | None:
    """If it is a Slice that keeps one short run of one axis."""
    if op.kind != "Slice" or not op.outputs[0].size or set(op.attrs["steps"]) - {1}:
        return None
    source, result = op.inputs[0].shape, op.outputs[0].shape
    bounds = zip(op.attrs["axes"], op.attrs["starts"], strict=True)
    cuts = [(axis, start) for axis, start in bounds if result[axis] < source[axis]]
    if len(cuts) != 1:
        return None
    ((axis, start),) = cuts
    part = _Part(axis % len(source), range(source[axis])[start:][0], result[axis])
    return part if part.size <= _MOST_KEPT * source[axis] else None


def _operand_axes(op: Op, axis: int) -> Axes | None:
    """Those that `axis` of the result follows, element by element, if the op has such axes."""
    shape, traits = op.outputs[0].shape, traits_of(op)
    back = axis - len(shape)  # counted from the end, as operands broadcast

    def aligned(tensor: Tensor) -> int | None:
        has_it = tensor.rank >= -back and tensor.shape[back] > 1
        return tensor.rank + back if has_it else None

    if not traits.built_in:
        return None
    if traits.elementwise or traits.converts == "cast" or (op.kind == "Rotary" and back < -1):
        return list(map(aligned, op.inputs))
    if op.kind == "StaticTranspose":
        return [permutation(op)[axis]]
    if op.kind == "StaticReshape":
        source = op.inputs[0].shape
        alike = (n for n, size in enumerate(source) if size == shape[axis])
        return [n for n in alike if math.prod(source[:n]) == math.prod(shape[:axis])] or None
    if op.kind == "SoftMax" and axis != op.attrs["axis"] % len(shape):
        return [axis]
    if op.kind in ("LayerNorm", "RMSNorm") and axis < op.attrs["begin_norm_axis"] % len(shape):
        return [axis, *(None for _ in op.inputs[1:])]
    if op.kind == "MatMul" and min(t.rank for t in op.inputs[:2]) > 1:
        axes, (a, b, *_) = list(map(aligned, op.inputs)), op.inputs
        if back == -2:
            axes[:2] = a.rank - (1 if op.attrs["transpose_a"] else 2), None
        elif back == -1:
            axes[:2] = None, b.rank - (2 if op.attrs["transpose_b"] else 1)
        return axes
    return None
