"""Give attention against a cache that stays in place a live length, which follows from its mask.

The cache ends after the last key that the mask shows to any query. Scores and values are both
masked from there on, so whatever lies beyond, NaN included, means nothing and need not be read.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from jaxgraph.graph import DType, Graph, Op, Shape, Tensor
from jaxgraph.ops import traits_of
from jaxgraph.ops.constants import constant_text
from jaxgraph.ops.movement import permutation
from jaxgraph.passes.attention import forward_readers, size_and_stride
from jaxgraph.passes.context import Context
from jaxgraph.passes.raising.drafts import Raising
from jaxgraph.passes.scores import ScoreOps, score_ops, scoring_products

_HIDDEN = -60_000.0  # a mask puts at most this, which f16's lowest number is under


class _Mask(NamedTuple):
    condition: Tensor
    shows: bool  # the value under which a key counts
    filler: float


def bound_caches(graph: Graph, context: Context) -> Graph:
    if not context.state or context.cuts or context.place:
        return graph
    raising = Raising(graph, context, "bound_caches")
    for product in scoring_products(graph):
        found = score_ops(graph, product, raising.positions)
        if found and not found.gradient_product and len(found.readers) == 1:
            _bound(raising, found)
    return raising.with_replacements(raising.replacements)


def _bound(raising: Raising, found: ScoreOps) -> None:
    softmax, (reader,) = found.first("SoftMax"), found.readers
    if not softmax or not forward_readers(found):
        return
    scores, later = softmax.inputs[0], found.after(softmax)
    side = int(any(reader.inputs[0] in op.outputs for op in (softmax, *later)))
    values, mask = reader.inputs[side], _mask_of(raising, scores)
    is_plain = all(traits_of(op).moves for op in later) and values.rank > 1
    if not (mask and is_plain and _is_state(raising, values)):
        return
    keys = softmax.attrs["axis"] % scores.rank
    shape = (1,) * (scores.rank - mask.condition.rank) + mask.condition.shape
    if shape[keys] != scores.shape[keys]:
        return
    depth = values.rank - 1 - (side != reader.attrs["transpose_b" if side else "transpose_a"])
    # Each sample, or each head, has a length of its own if it has values of its own.
    samples: dict[int, int] = {}  # by an axis of the scores, that of the values
    for axis in (n for n, size in enumerate(shape) if size > 1):
        if (own := _followed(axis, later)) is None:
            continue
        own += values.rank - reader.inputs[1 - side].rank
        is_next = max(samples.values(), default=-1) < own < values.rank - 2
        if is_next and values.shape[own] == shape[axis]:
            samples[axis] = own
    ops = _Ops(raising, softmax)
    length = ops.live_length(mask, shape, keys, samples.keys())
    bounded = ops.within(scores, keys, length, samples.keys(), -math.inf)
    raising.replacements[softmax.id] = [*ops.take(), replace(softmax, inputs=(bounded,))]
    operands = list(reader.inputs)
    operands[side] = ops.within(values, depth, length, samples.values(), 0.0)
    raising.replacements[reader.id] = [*ops.take(), replace(reader, inputs=tuple(operands))]


def _mask_of(raising: Raising, scores: Tensor) -> _Mask | None:
    """The Select that gives `scores`, or that is added to them last."""
    op = _writer(raising, scores)
    is_added = bool(op and op.kind == "Add")
    for each in (_writer(raising, t) for t in op.inputs) if op and is_added else [op]:
        if each and each.kind == "Select" and each.inputs[0].dtype is DType.boolean:
            for shows, hidden in ((True, each.inputs[2]), (False, each.inputs[1])):
                if (filler := raising.number(hidden)) is not None and filler <= _HIDDEN:
                    return _Mask(each.inputs[0], shows, filler)
    return None


def _writer(raising: Raising, tensor: Tensor) -> Op | None:
    while (op := raising.producer(tensor)) and op.kind in ("TypeCast", "Broadcast"):
        tensor = op.inputs[0]
    return op


def _is_state(raising: Raising, tensor: Tensor) -> bool:
    """Whether it is some part of a state tensor, before or after its update."""
    while tensor.id not in raising.context.state:
        op = raising.producer(tensor)
        if not (
            op and op.inputs and (traits_of(op).form in ("moves", "local") or op.kind == "Scatter")
        ):
            return False
        tensor = op.inputs[0]
    return True


def _followed(axis: int, moves: Sequence[Op]) -> int | None:
    """Where an axis ends up, unless it is split or joined."""
    for op in moves:
        source, result = op.inputs[0], op.outputs[0]
        if op.kind == "StaticTranspose":
            axis = list(permutation(op)).index(axis)
            continue
        places = [size_and_stride(result, n) for n in range(result.rank)]
        if size_and_stride(source, axis) not in places:
            return None
        axis = places.index(size_and_stride(source, axis))
    return axis


class _Ops:
    """New ops, which stand for `like`."""

    def __init__(self, raising: Raising, like: Op) -> None:
        self._raising, self._like, self._ops = raising, like, list[Op]()

    def take(self) -> list[Op]:
        taken, self._ops = self._ops, []
        return taken

    def live_length(self, mask: _Mask, shape: Shape, keys: int, kept: Collection[int]) -> Tensor:
        """With the `kept` axes of `shape`, which is the condition's at the rank of the scores."""
        one, none = self._number(1, DType.s32), self._number(0, DType.s32)
        counts = self._op("WrappingAdd", DType.s32, shape, self._index(shape, keys), one)
        options = (counts, none) if mask.shows else (none, counts)
        seen = self._largest(self._op("Select", DType.s32, shape, mask.condition, *options), [keys])
        if mask.filler > -math.inf:  # a query that sees no key then weighs all of them alike
            is_blind = self._op("Equal", DType.boolean, seen.shape, seen, none)
            whole = self._op(
                "Constant", DType.s32, seen.shape, value=str(shape[keys]), shape=seen.shape
            )
            seen = self._op("Select", DType.s32, seen.shape, is_blind, whole, seen)
        return self._largest(seen, [n for n in range(len(shape)) if n not in kept])

    def within(
        self, x: Tensor, axis: int, length: Tensor, kept: Collection[int], filler: float
    ) -> Tensor:
        by_sample = tuple(size if n in kept else 1 for n, size in enumerate(x.shape))
        line = tuple(size if n == axis else 1 for n, size in enumerate(x.shape))
        length = self._op(
            "StaticReshape", DType.s32, by_sample, length, shape=by_sample, special_zero=False
        )
        both = tuple(map(max, line, by_sample))
        is_live = self._op("Less", DType.boolean, both, self._index(line, axis), length)
        return self._op("Select", x.dtype, x.shape, is_live, x, self._number(filler, x.dtype))

    def _largest(self, x: Tensor, axes: list[int]) -> Tensor:
        shape = tuple(1 if n in axes else size for n, size in enumerate(x.shape))
        return self._op("ReduceMax", x.dtype, shape, x, axes=tuple(axes), keep_dims=True)

    def _index(self, shape: Shape, axis: int) -> Tensor:
        like = self._op("Constant", DType.s32, shape, value="0", shape=shape)
        return self._op("GenIndex", DType.s32, shape, like, axis=axis)

    def _number(self, number: float, dtype: DType) -> Tensor:
        return self._op("Constant", dtype, (), value=constant_text(number))

    def _op(self, kind: str, dtype: DType, to: Shape, /, *inputs: Tensor, **attrs: Any) -> Tensor:
        result = self._raising.new_tensor(dtype, to)
        self._ops.append(self._raising.new_op(self._like, kind, inputs, [result], **attrs))
        return result
