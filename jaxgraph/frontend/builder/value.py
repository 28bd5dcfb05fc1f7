"""A tensor of a graph being built, with NumPy's operators and methods."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeAlias

from numpy.typing import ArrayLike

from jaxgraph.frontend.builder.operands import as_numbers, own_type
from jaxgraph.frontend.builder.subscripts import Subscript
from jaxgraph.graph import DType, GraphError, Shape, Tensor

Operand: TypeAlias = "Value | ArrayLike"
Axes: TypeAlias = int | Sequence[int] | None
_Operator: TypeAlias = Callable[["Value", Operand], "Value"]


class Owner(Protocol):
    """What a value needs of its builder."""

    dtype: DType
    names: dict[int, str]

    def op(self, kind: str, *inputs: Operand, dtype: str | None = None, **attrs: Any) -> Value: ...

    def all_or_nothing(self) -> AbstractContextManager[None]: ...


def _in_both_orders(function: Callable[[Owner, Operand, Operand], Value]) -> list[_Operator]:
    """An operator, and its reflected form."""

    def apply(builder: Owner, a: Operand, b: Operand) -> Value:
        with builder.all_or_nothing():
            return function(builder, a, b)

    return [lambda x, y: apply(x.builder, x, y), lambda x, y: apply(x.builder, y, x)]


def _as_kind(kind: str) -> list[_Operator]:
    return _in_both_orders(lambda builder, a, b: builder.op(kind, a, b))


def _type_of(builder: Owner, x: Operand) -> DType:
    return x.dtype if isinstance(x, Value) else own_type(as_numbers(x), builder.dtype)


def _floats(builder: Owner, *operands: Operand) -> DType:
    """The first float type among the tensors, or else the builder's."""
    types = [*(x.dtype for x in operands if isinstance(x, Value)), builder.dtype, DType.f32]
    return next(dtype for dtype in types if dtype.is_float)


def _promoted(builder: Owner, *operands: Operand, to_floats: bool = False) -> list[Operand]:
    """Booleans count as numbers, and integers that meet a float number become floats."""
    has_fraction = any(_type_of(builder, x).is_float for x in operands if not isinstance(x, Value))
    meets_floats = any(_type_of(builder, x).is_float for x in operands)

    def promoted(x: Operand) -> Operand:
        if not isinstance(x, Value) or x.dtype.is_float:
            return x
        if to_floats or has_fraction or (x.dtype is DType.boolean and meets_floats):
            return x.astype(_floats(builder, *operands))
        return x.astype(DType.s32) if x.dtype is DType.boolean else x

    return list(map(promoted, operands))


def _arithmetic(kind: str) -> list[_Operator]:
    return _in_both_orders(lambda builder, a, b: builder.op(kind, *_promoted(builder, a, b)))


def _divide(builder: Owner, a: Operand, b: Operand) -> Value:
    """Two tensors give a quotient in the type of the first, as the op does."""
    has_number = not (isinstance(a, Value) and isinstance(b, Value))
    return builder.op("Divide", *_promoted(builder, a, b, to_floats=has_number))


def _has_other_sign(remainder: Value, divisor: Operand) -> Value:
    """Where a division towards zero differs from Python's, which rounds down."""
    return remainder.builder.op("NotEqual", remainder, 0) & ((remainder ^ divisor) < 0)


def _floor_divide(builder: Owner, a: Operand, b: Operand) -> Value:
    if _type_of(builder, a).is_float or _type_of(builder, b).is_float:
        quotient = builder.op("Divide", *_promoted(builder, a, b, to_floats=True), dtype="f32")
        return builder.op("Floor", quotient, dtype=_floats(builder, a, b))
    remainder = builder.op("Remainder", a, b)
    return builder.op("Quotient", a, b) - _has_other_sign(remainder, b).astype(remainder.dtype)


def _modulo(builder: Owner, a: Operand, b: Operand) -> Value:
    if _type_of(builder, a).is_float or _type_of(builder, b).is_float:
        a, b = _promoted(builder, a, b, to_floats=True)
        return builder.op("Subtract", a, _floor_divide(builder, a, b) * b)
    remainder = builder.op("Remainder", a, b)
    return builder.op("Select", _has_other_sign(remainder, b), remainder + b, remainder)


def _power(builder: Owner, a: Operand, b: Operand) -> Value:
    a, b = _promoted(builder, a, b, to_floats=True)
    if isinstance(b, Value) or as_numbers(b).ndim:
        return builder.op("Pow", a, b)
    return builder.op("Pow", a, beta=float(as_numbers(b)))


def _sizes(given: Sequence[Any]) -> Any:
    """NumPy takes a shape as several arguments, or as one."""
    return given[0] if len(given) == 1 and isinstance(given[0], Sequence) else given


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor of a graph being built. Operators add ops to its builder."""

    builder: Owner
    tensor: Tensor

    @property
    def id(self) -> int:
        """The key of this tensor among a program's inputs or outputs."""
        return self.tensor.id

    @property
    def shape(self) -> Shape:
        return self.tensor.shape

    @property
    def ndim(self) -> int:
        return self.tensor.rank

    @property
    def dtype(self) -> DType:
        return self.tensor.dtype

    def __repr__(self) -> str:
        return f"Value({self.tensor.name or self.id}: {self.tensor.type})"

    __add__, __radd__ = _arithmetic("Add")
    __sub__, __rsub__ = _arithmetic("Subtract")
    __mul__, __rmul__ = _arithmetic("Multiply")
    __matmul__, __rmatmul__ = _arithmetic("MatMul")
    __truediv__, __rtruediv__ = _in_both_orders(_divide)
    __floordiv__, __rfloordiv__ = _in_both_orders(_floor_divide)
    __mod__, __rmod__ = _in_both_orders(_modulo)
    __pow__, __rpow__ = _in_both_orders(_power)
    __and__, __rand__ = _as_kind("And")
    __or__, __ror__ = _as_kind("Or")
    __xor__, __rxor__ = _as_kind("Xor")
    __array_ufunc__ = None  # so that a NumPy array on the left comes here too

    def __lt__(self, other: Operand) -> Value:
        return self.builder.op("Less", self, other)

    def __le__(self, other: Operand) -> Value:
        return self.builder.op("LessEqual", self, other)

    def __gt__(self, other: Operand) -> Value:
        return self.builder.op("Greater", self, other)

    def __ge__(self, other: Operand) -> Value:
        return self.builder.op("GreaterEqual", self, other)

    def __eq__(self, other: Any) -> Any:
        return self._equality("Equal", other)

    def __ne__(self, other: Any) -> Any:
        return self._equality("NotEqual", other)

    __hash__ = object.__hash__  # a value is a key among a program's inputs

    def _equality(self, kind: str, other: Any) -> Any:
        is_operand = isinstance(other, int | float | list) or hasattr(other, "shape")
        return self.builder.op(kind, self, other) if is_operand else NotImplemented

    def __bool__(self) -> bool:
        if self.dtype is DType.boolean:
            with self.builder.all_or_nothing():
                raise GraphError(
                    f"the truth of {self} is not known while the graph is built",
                    hint='write & | ~ for and, or and not, and b.op("Select", ...) for if',
                )
        return True

    def __neg__(self) -> Value:
        return self * -1

    def __pos__(self) -> Value:
        return self

    def __invert__(self) -> Value:
        return self.builder.op("Not", self)

    def __abs__(self) -> Value:
        if self.dtype.is_integer:
            return self.builder.op("Maximum", self, -self)
        return self.builder.op("Abs", self)

    def __iter__(self) -> Iterator[Value]:
        if not self.ndim:
            raise TypeError("a tensor of rank 0 has no rows")
        return (self[n] for n in range(self.shape[0]))

    def __getitem__(self, key: Any) -> Value:
        """As in NumPy, except that a tensor's indices are clipped to their axis."""
        builder, x = self.builder, self
        with builder.all_or_nothing():
            subscript = Subscript.of(self.shape, key)
            if slices := subscript.slices:
                starts, ends, steps = zip(*slices.values(), strict=True)
                x = builder.op("Slice", x, axes=list(slices), starts=starts, ends=ends, steps=steps)
            if x.shape != subscript.shape:
                x = x._reshaped_from_the_right(subscript.shape)
            if not (axes := list(subscript.arrays)):
                return x
            if subscript.arrays_go_first and axes[-1] >= len(axes):
                x = x.transpose(*axes, *(n for n in range(x.ndim) if n not in axes))
            axis = 0 if subscript.arrays_go_first else axes[0]
            return builder.op("Gather", x, *subscript.arrays.values(), axis=axis)

    def _reshaped_from_the_right(self, shape: Shape) -> Value:
        """Leading axes that stay are copied, so that the graph takes other batch sizes too."""
        kept = [*map(operator.eq, shape, self.shape), False].index(False)
        if 0 in shape:
            return self.reshape(shape)
        sizes = (0,) * kept + shape[kept:]
        return self.builder.op("StaticReshape", self, shape=sizes, special_zero=True)

    def named(self, name: str) -> Value:
        """This tensor, which the graph will know by `name` too."""
        self.builder.names[self.id] = name
        return Value(self.builder, replace(self.tensor, name=name))

    def reshape(self, *shape: int | Sequence[int]) -> Value:
        return self.builder.op("StaticReshape", self, shape=_sizes(shape), special_zero=False)

    def transpose(self, *order: int | Sequence[int]) -> Value:
        return self.builder.op("StaticTranspose", self, order=_sizes(order))

    @property
    def T(self) -> Value:
        return self.transpose(*reversed(range(self.ndim)))

    @property
    def mT(self) -> Value:
        """With the last two axes exchanged."""
        return self.transpose(*range(self.ndim - 2), -1, -2)

    def astype(self, dtype: str) -> Value:
        """It rounds to nearest and saturates. The op Convert cuts off, as NumPy does."""
        kind = "Convert" if DType.boolean in (self.dtype, dtype) else "TypeCast"
        return self.builder.op(kind, self, dtype=dtype)

    def sum(self, axis: Axes = None, keepdims: bool = False) -> Value:
        return self._reduced("ReduceSum", axis, keepdims)

    def mean(self, axis: Axes = None, keepdims: bool = False) -> Value:
        return self._reduced("ReduceMean", axis, keepdims)

    def max(self, axis: Axes = None, keepdims: bool = False) -> Value:
        return self._reduced("ReduceMax", axis, keepdims)

    def min(self, axis: Axes = None, keepdims: bool = False) -> Value:
        return self._reduced("ReduceMin", axis, keepdims)

    def _reduced(self, kind: str, axis: Axes, keepdims: bool) -> Value:
        axes = range(self.ndim) if axis is None else axis if isinstance(axis, Sequence) else [axis]
        with self.builder.all_or_nothing():
            x = self
            if not x.dtype.is_float:
                dtype = _floats(self.builder) if kind == "ReduceMean" else DType.s32
                x = x if x.dtype is dtype else x.astype(dtype)
            return self.builder.op(kind, x, axes=axes, keep_dims=keepdims)
