"""Add ops to a graph in one canonical form, so that passes need know few spellings.

Equal ops are made once. Reshapes and transposes merge, and a broadcast moves past them and past
elementwise ops, so that it remains only where something needs the whole tensor.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxgraph.graph import DType, Op, Shape, Tensor
from jaxgraph.graph.model import Property
from jaxgraph.ops import definition, traits_of
from jaxgraph.ops.constants import constant_text, constant_value
from jaxgraph.reference.interpreter import rounded

Type = tuple[DType, Shape]


class Emitter:
    """It checks nothing: JAX has, and a rule takes only what its ops can do."""

    def __init__(self) -> None:
        self.ops: list[Op] = []
        self.inputs: list[Tensor] = []
        self.name = self.location = ""  # of the ops that come next
        self._tensor_ids = itertools.count()
        self._producers: dict[int, Op] = {}
        self._made: dict[Hashable, tuple[Tensor, ...]] = {}

    def input(self, dtype: DType, shape: Shape, role: Property, name: str = "") -> Tensor:
        self.inputs.append(Tensor(next(self._tensor_ids), dtype, shape, None, role, name))
        return self.inputs[-1]

    def multi_op(
        self, kind: str, inputs: Sequence[Tensor], types: Sequence[Type], **attrs: Any
    ) -> tuple[Tensor, ...]:
        attrs, operands = definition(kind).complete(attrs), [t.id for t in inputs]
        if traits_of(kind).commutative:
            operands.sort()
        key = kind, tuple(operands), tuple(types), repr(attrs)  # as text, since 0.0 == -0.0
        if key not in self._made:
            outputs = tuple(Tensor(next(self._tensor_ids), *each) for each in types)
            op = Op(len(self.ops), kind, tuple(inputs), outputs, attrs, self.name)
            self.ops.append(replace(op, location=self.location) if self.location else op)
            self._producers.update((t.id, self.ops[-1]) for t in outputs)
            self._made[key] = outputs
        return self._made[key]

    def op(self, kind: str, *inputs: Tensor, to: Type, **attrs: Any) -> Tensor:
        """`to` is the result's type and shape."""
        return self.multi_op(kind, inputs, [to], **attrs)[0]

    def producer(self, tensor: Tensor, kind: str = "") -> Op | None:
        """The op that makes `tensor`, unless a kind is given and it is of another."""
        op = self._producers.get(tensor.id)
        return op if op and kind in ("", op.kind) else None

    def number(self, tensor: Tensor) -> Any:
        """The one value of all its elements if that is known, or else None."""
        constant = self.producer(tensor, "Constant")
        return constant_value(constant) if constant else None

    def constant(self, number: Any, dtype: DType, shape: Shape = ()) -> Tensor:
        text = constant_text(np.asarray(number).astype(dtype.numpy))
        return self.op("Constant", to=(dtype, shape), value=text, shape=shape)

    def broadcast(self, x: Tensor, shape: Shape) -> Tensor:
        """`x` is a scalar, or has the rank of `shape`."""
        if x.size == math.prod(shape):
            return self.reshape(x, shape)
        if (number := self.number(x)) is not None:
            return self.constant(number, x.dtype, shape)
        return self.op("Broadcast", self.unbroadcast(x), to=(x.dtype, shape), shape=shape)

    def unbroadcast(self, x: Tensor) -> Tensor:
        """The smallest tensor of which `x` is a broadcast. It is a scalar, or has the same rank."""
        if (number := self.number(x)) is not None:
            return self.constant(number, x.dtype)
        if broadcast := self.producer(x, "Broadcast"):
            x = broadcast.inputs[0]
        source = self.unreshaped(x)
        return x if source.rank else source

    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        if (shape := tuple(shape)) == x.shape:
            return x
        x = self.unreshaped(x)
        if shape == x.shape:
            return x
        if (number := self.number(x)) is not None:
            return self.constant(number, x.dtype, shape)
        small = self.unbroadcast(x) if self.producer(x, "Broadcast") else None
        if small and (not small.rank or _without_ones(shape) == _without_ones(x.shape)):
            sizes = (size for size, full in zip(small.shape, x.shape, strict=False) if full != 1)
            spread = [1 if full == 1 else next(sizes, 1) for full in shape]
            return self.broadcast(self.reshape(small, spread), shape)
        return self.op("StaticReshape", x, to=(x.dtype, shape), shape=shape, special_zero=False)

    def transpose(self, x: Tensor, order: Sequence[int]) -> Tensor:
        shape, moved = tuple(x.shape[a] for a in order), [a for a in order if x.shape[a] != 1]
        if moved == sorted(moved) or self.number(x) is not None:
            return self.reshape(x, shape)
        if earlier := self.producer(x, "StaticTranspose"):
            return self.transpose(earlier.inputs[0], [earlier.attrs["order"][a] for a in order])
        if self.producer(x, "Broadcast"):
            small = self.unbroadcast(x)
            return self.broadcast(self.transpose(small, order) if small.rank else small, shape)
        return self.op("StaticTranspose", x, to=(x.dtype, shape), order=tuple(order))

    def elementwise(
        self, kind: str, *operands: Tensor, dtype: DType | None = None, **attrs: Any
    ) -> Tensor:
        """Its type is by default that of the last operand."""
        result_type = dtype or operands[-1].dtype

        def apply(small: Sequence[Tensor], shape: Shape) -> Tensor:
            numbers = [self.number(x) for x in small]
            if None in numbers or not traits_of(kind).built_in:
                return self.op(kind, *small, to=(result_type, shape), **attrs)
            result = Tensor(0, result_type, ())
            op = Op(0, kind, tuple(small), (result,), definition(kind).complete(attrs))
            arrays = [np.array(n, x.dtype.numpy) for n, x in zip(numbers, small, strict=True)]
            with np.errstate(all="ignore"):
                return self.constant(rounded(op, arrays)[0], result_type)

        return self.on_fewest_elements(operands, apply)

    def on_fewest_elements(
        self, operands: Sequence[Tensor], apply: Callable[[Sequence[Tensor], Shape], Tensor]
    ) -> Tensor:
        """Apply an elementwise function before any broadcast, and broadcast its result."""
        full = np.broadcast_shapes(*(x.shape for x in operands))
        small = [self.unbroadcast(x) for x in operands]
        shape = np.broadcast_shapes(*(x.shape for x in small))
        home = self._with_reduced_axes([x for x in small if x.rank], shape)
        result = apply(
            [self.reshape(x, home) if x.rank and home != shape else x for x in small], home
        )
        return self.broadcast(self.reshape(result, shape) if result.rank else result, full)

    def _with_reduced_axes(self, operands: Sequence[Tensor], shape: Shape) -> Shape:
        """Arithmetic on a reduction's results stays at the rank that the reduction has."""
        if all(x.shape == shape for x in operands):
            for source in map(self.unreshaped, operands):
                if source.rank > len(shape) and _without_ones(source.shape) == _without_ones(shape):
                    return source.shape
        return shape

    def unreshaped(self, x: Tensor) -> Tensor:
        reshape = self.producer(x, "StaticReshape")
        return reshape.inputs[0] if reshape else x


def _without_ones(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)
