"""Find rotary embedding and its gradient, however they slice, pad, stack and transpose.

For the first and the second member of each pair, the result is written out as a sum of products
of elements. It is a rotation if those are (a cos - b sin) and (b cos + a sin).
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from jaxgraph.graph import DType, Graph, Op, Shape, Tensor, dense_strides
from jaxgraph.graph.editing import passed_on
from jaxgraph.passes.context import Context
from jaxgraph.passes.raising.drafts import Raising
from jaxgraph.passes.raising.surroundings import FLOATS
from jaxgraph.passes.raising.walks import Irregular, Walk, covering_order

_MAX_DEPTH = 12  # of ops between a result and its products, or a product and its factors

# The same values as elements of ever earlier tensors, by tensor id, each with a sign.
_Factor = dict[int, tuple[int, Walk]]


@dataclass(frozen=True)
class _Term:
    sign: int
    factors: tuple[_Factor, _Factor]


class _Part(NamedTuple):
    """A term, once it is known which factor is x."""

    x: Walk
    sign: int
    table: _Factor


@dataclass(frozen=True)
class _Operand:
    """A whole tensor, with its stride for each loop: the rows', the pairs', and the members'."""

    tensor: Tensor
    sizes: Shape
    strides: tuple[int, ...]

    @staticmethod
    def of(first: Walk, second: Walk) -> "_Operand | None":
        sizes, strides = (*first.sizes, 2), (*first.strides, second.start)
        is_even = first.start == 0 and first.strides == second.strides
        if is_even and covering_order(sizes, strides, first.tensor.size) is not None:
            return _Operand(first.tensor, sizes, strides)
        return None


def raise_rotary(graph: Graph, context: Context) -> Graph:
    if not any(op.kind == "Slice" for op in graph.ops):
        return graph
    return Raising(graph, context, "raise_rotary").each(["Add", "Subtract", "Concat"], _attempt)


def _attempt(raising: Raising, root: Op) -> None:
    result = root.outputs[0]
    if not result.rank or result.shape[-1] % 2:
        return
    for interleaved in (False, True):
        with suppress(Irregular):
            reader = _Reader(raising, root)
            first, second = (reader.terms(walk) for walk in _members(result, interleaved))
            for kind, operands in _rotations([*first, *second]) if len(first) == 2 else ():
                raising.replacements[root.id] = _build(raising, root, kind, operands, interleaved)
                return


def _members(result: Tensor, interleaved: bool) -> list[Walk]:
    sizes = (*result.shape[:-1], result.shape[-1] // 2)
    steps = (*dense_strides(result.shape)[:-1], 2 if interleaved else 1)
    strides = tuple(step if size > 1 else 0 for size, step in zip(sizes, steps, strict=True))
    return [Walk(result, start, sizes, strides) for start in (0, 1 if interleaved else sizes[-1])]


class _Reader:
    def __init__(self, raising: Raising, root: Op) -> None:
        self._raising, self._root = raising, root

    def terms(self, walk: Walk, sign: int = 1, depth: int = 0) -> list[_Term]:
        """Up to two products whose sum these elements are."""
        op = self._raising.producer(walk.tensor) if depth else self._root
        if op is None or depth > _MAX_DEPTH or not self._may_skip(op, self._root.outputs[0].dtype):
            raise Irregular
        if op.kind in ("Add", "Subtract"):
            signs, found = (sign, sign if op.kind == "Add" else -sign), []
            for operand, own in zip(op.inputs, signs, strict=True):
                found += self.terms(walk.in_operand(operand), own, depth + 1)
                if len(found) > 2:
                    raise Irregular
            return found
        if negated := self._negated(op):
            return self.terms(walk.in_operand(negated), -sign, depth + 1)
        if op.kind == "Multiply":
            a, b = (self._factor(walk.in_operand(operand)) for operand in op.inputs)
            return [_Term(sign, (a, b))]
        source = walk.source(op)
        return self.terms(source, sign, depth + 1) if source else []

    def _factor(self, walk: Walk | None) -> _Factor:
        factor, sign = _Factor(), 1
        with suppress(Irregular):
            while walk and walk.tensor.dtype in FLOATS and len(factor) < _MAX_DEPTH:
                factor[walk.tensor.id] = sign, walk
                op = self._raising.producer(walk.tensor)
                if op is None or not self._may_skip(op, DType.f32):
                    break
                negated = self._negated(op)
                sign, walk = (
                    (-sign, walk.in_operand(negated)) if negated else (sign, walk.source(op))
                )
        return factor

    def _negated(self, op: Op) -> Tensor | None:
        if op.kind == "Multiply":
            for x, other in itertools.permutations(op.inputs):
                if self._raising.number(other) == -1:
                    return x
        return None

    @staticmethod
    def _may_skip(op: Op, result: DType) -> bool:
        """Whether `op` rounds no more than a result of this type does."""
        own, floats = op.outputs[0].dtype, all(t.dtype in FLOATS for t in op.inputs)
        is_exact = op.kind != "TypeCast" and all(t.dtype == own for t in op.inputs)
        return floats and (own in (DType.f32, result) or is_exact)


def _rotations(terms: Sequence[_Term]) -> Iterator[tuple[str, list[_Operand]]]:
    """`terms` are two for the first members, and two for the second."""
    if len(terms) != 4:
        return
    for tensor_id in (i for factor in terms[0].factors for i in factor):
        if not all(any(tensor_id in factor for factor in term.factors) for term in terms):
            continue
        parts = [_part(term, tensor_id) for term in terms]
        a_cos, b_sin = sorted(parts[:2], key=lambda part: part.x.start)
        a_sin, b_cos = sorted(parts[2:], key=lambda part: part.x.start)
        x, cos = _Operand.of(a_cos.x, b_cos.x), _table(a_cos, b_cos, 1)
        if not (x and cos and (a_cos.x, b_cos.x) == (a_sin.x, b_sin.x)):
            continue
        if x.tensor.size == math.prod(x.sizes):
            if sin := _table(b_sin, a_sin, -1):
                yield "Rotary", [x, cos, sin]
            if sin := _table(a_sin, b_sin, -1):
                yield "RotaryBackward", [x, cos, sin]


def _part(term: _Term, x_id: int) -> _Part:
    own, other = term.factors if x_id in term.factors[0] else term.factors[::-1]
    sign, walk = own[x_id]
    return _Part(walk, term.sign * sign, other)


def _table(first: _Part, second: _Part, sign: int) -> _Operand | None:
    """The earliest tensor that holds the factors of both, the first with this `sign`."""
    for tensor_id in reversed([i for i in first.table if i in second.table]):
        (own, walk), (other, next_walk) = first.table[tensor_id], second.table[tensor_id]
        table = _Operand.of(walk, next_walk)
        if table and (first.sign * own, second.sign * other) == (sign, 1):
            *_, pairs, members = table.strides
            if pairs or not members or table.sizes[-2] == 1:  # the op takes no other shape
                return table
    return None


def _build(
    raising: Raising, root: Op, kind: str, operands: Sequence[_Operand], interleaved: bool
) -> list[Op]:
    ops: list[Op] = []

    def moved(kind: str, x: Tensor, to: Shape, **attrs: Any) -> Tensor:
        ops.append(raising.new_op(root, kind, [x], [raising.new_tensor(x.dtype, to)], **attrs))
        return ops[-1].outputs[0]

    def reshaped(x: Tensor, shape: Shape) -> Tensor:
        return (
            x
            if x.shape == shape
            else moved("StaticReshape", x, shape, shape=shape, special_zero=False)
        )

    def arranged(operand: _Operand) -> Tensor:
        """With the axes of the result, and size 1 where it repeats."""
        x, sizes, strides = operand.tensor, list(operand.sizes), list(operand.strides)
        if not interleaved:
            sizes[-2:], strides[-2:] = sizes[:-3:-1], strides[:-3:-1]
        order = covering_order(sizes, strides, x.size) or []
        if order != sorted(order):
            x, axes = reshaped(x, tuple(sizes[n] for n in order)), sorted(order)
            x = moved(
                "StaticTranspose", x, tuple(sizes[n] for n in axes), order=[*map(order.index, axes)]
            )
        own = [size if stride else 1 for size, stride in zip(sizes, strides, strict=True)]
        return reshaped(x, (*own[:-2], own[-2] * own[-1]))

    inputs = [arranged(operand) for operand in operands]
    raised = raising.new_op(root, kind, inputs, root.outputs, interleaved=interleaved)
    replaced = _between(raising, root, {operand.tensor.id for operand in operands})
    return [*ops, replace(raised, origins=passed_on([root, *replaced], raising.name))]


def _between(raising: Raising, root: Op, ends: set[int]) -> list[Op]:
    """The ops on the way from the tensors `ends` to `root`."""
    found, waiting = {}, [(root, 0)]
    while waiting:
        op, depth = waiting.pop()
        if op.id not in found:
            found[op.id] = op
            earlier = (raising.producer(t) for t in op.inputs if t.id not in ends)
            waiting += [(x, depth + 1) for x in earlier if x and depth < 2 * _MAX_DEPTH]
    return sorted(found.values(), key=lambda op: raising.positions[op.id])
