"""Make graphs in Python, one op to a call."""

from __future__ import annotations

import inspect
import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, get_args, get_type_hints

from jaxgraph.frontend.inference import checked_shape, infer_op
from jaxgraph.graph import (
    UNKNOWN,
    DType,
    FpMath,
    Graph,
    GraphError,
    Op,
    Shape,
    Tensor,
    dense_strides,
    serialize,
)
from jaxgraph.graph.dtypes import FILE_TYPES
from jaxgraph.graph.errors import blame
from jaxgraph.graph.limits import check_size
from jaxgraph.graph.model import Property
from jaxgraph.graph.names import with_names
from jaxgraph.graph.topology import connect
from jaxgraph.ops import definition


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor of a graph being built. Operators add ops to its builder."""

    builder: Builder
    tensor: Tensor

    @property
    def id(self) -> int:
        """The key of this tensor among a program's inputs or outputs."""
        return self.tensor.id

    @property
    def shape(self) -> Shape:
        return self.tensor.shape

    @property
    def dtype(self) -> DType:
        return self.tensor.dtype

    def __repr__(self) -> str:
        return f"Value({self.tensor.name or self.id}: {self.tensor.type})"

    def __add__(self, other: Value) -> Value:
        return self.builder.op("Add", self, other)

    def __sub__(self, other: Value) -> Value:
        return self.builder.op("Subtract", self, other)

    def __mul__(self, other: Value) -> Value:
        return self.builder.op("Multiply", self, other)

    def __truediv__(self, other: Value) -> Value:
        return self.builder.op("Divide", self, other)

    def __matmul__(self, other: Value) -> Value:
        return self.builder.op("MatMul", self, other)

    def __ge__(self, other: Value) -> Value:
        return self.builder.op("GreaterEqual", self, other)

    def __pow__(self, exponent: float) -> Value:
        return self.builder.op("Pow", self, beta=exponent)

    def __abs__(self) -> Value:
        return self.builder.op("Abs", self)

    def _reflected(self, other: object) -> Value:
        """Python comes here only if the left operand is no Value."""
        raise _not_a_value(other)

    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rmatmul__ = _reflected
    __array_ufunc__ = None  # so that NumPy arrays come here too

    def named(self, name: str) -> Value:
        """This tensor, which the graph will know by `name` too."""
        self.builder.names[self.id] = name
        return Value(self.builder, replace(self.tensor, name=name))

    def reshape(self, *shape: int) -> Value:
        return self.builder.op("StaticReshape", self, shape=shape, special_zero=False)

    def transpose(self, *order: int) -> Value:
        return self.builder.op("StaticTranspose", self, order=order)

    def astype(self, dtype: str) -> Value:
        return self.builder.op("TypeCast", self, dtype=dtype)


class Builder:
    """Builds a graph. Each call is checked at once; ids count up from 0 in order of creation.

    >>> b = Builder("bf16")
    >>> x, w = b.input("x", [8, 64]), b.constant("w", [64, 32])
    >>> b.op("ReLU", x @ w)
    Value(3: bf16[8, 32])
    """

    def __init__(
        self, dtype: str = "f32", *, fpmath: Any = "strict", fpmath_to_int: bool = False
    ) -> None:
        modes = get_args(get_type_hints(FpMath)["mode"])
        with blame(source=_calling_line()):
            self.dtype = _dtype(dtype)
            if fpmath not in modes:
                raise GraphError(f"fpmath must be one of {', '.join(modes)}, not {fpmath!r}")
        self.fpmath = FpMath(fpmath, fpmath_to_int)
        self._tensors: list[Tensor] = []
        self._ops: list[Op] = []
        self.names: dict[int, str] = {}  # by tensor id, those given with `Value.named`

    def input(
        self,
        name: str,
        shape: Sequence[int],
        dtype: str | None = None,
        *,
        order: Sequence[int] | None = None,
    ) -> Value:
        """A tensor passed at each call. `order` lists its axes in memory, outermost first."""
        return self._declare(name, shape, dtype, order, "variable")

    def constant(
        self,
        name: str,
        shape: Sequence[int],
        dtype: str | None = None,
        *,
        order: Sequence[int] | None = None,
    ) -> Value:
        """An input that stays the same between calls, such as weights. Graphs hold no data."""
        return self._declare(name, shape, dtype, order, "constant")

    def op(self, kind: str, *inputs: Value, dtype: str | None = None, **attrs: Any) -> Value:
        """Add an op and return its first result, which has type `dtype` if that is given."""
        return self._add(kind, inputs, attrs, [] if dtype is None else [dtype], exactly=False)[0]

    def multi_op(
        self, kind: str, *inputs: Value, dtypes: Sequence[str] = (), **attrs: Any
    ) -> list[Value]:
        """Add an op and return all its results: one for each of `dtypes` if those are given."""
        return self._add(kind, inputs, attrs, dtypes, exactly=bool(dtypes))

    def reorder(self, x: Value, order: Sequence[int]) -> Value:
        """`x` with its axes in another order in memory."""
        with blame(source=_calling_line()):
            self._check_own([x])
            strides = _strides(x.shape, order)
        result = replace(self.op("Reorder", x).tensor, strides=strides)
        self._tensors[-1], self._ops[-1] = result, replace(self._ops[-1], outputs=(result,))
        return Value(self, result)

    def build(self, *outputs: Value) -> Graph:
        """The graph so far. Its outputs are `outputs`, then every result that no op reads."""
        with blame(source=_calling_line()):
            self._check_own(outputs)
            if not self._ops:
                raise GraphError("the graph has no ops to compute")
            ids = [value.id for value in outputs]
            ops = [with_names(op, self.names) for op in self._ops]
            graph = connect(ops, keep=ids, input_order=range(len(self._tensors)), output_order=ids)
            for value in outputs:
                if value.id not in graph.producers:
                    raise GraphError(f"{value} is an input, and only an op's result is an output")
        return replace(graph, fpmath=self.fpmath)

    def save(self, path: str | os.PathLike[str], *outputs: Value) -> None:
        serialize.save(self.build(*outputs), path)

    def _declare(
        self,
        name: str,
        shape: Sequence[int],
        dtype: str | None,
        order: Sequence[int] | None,
        role: Property,
    ) -> Value:
        with blame(source=_calling_line()):
            sizes, element = checked_shape(shape), _dtype(dtype or self.dtype)
            tensor = Tensor(len(self._tensors), element, sizes, _strides(sizes, order), role, name)
            check_size(tensor)
        self._tensors.append(tensor)
        return Value(self, tensor)

    def _add(
        self,
        kind: str,
        inputs: Sequence[Value],
        attrs: dict[str, Any],
        dtypes: Sequence[str],
        *,
        exactly: bool,
    ) -> list[Value]:
        def result(position: int, dtype: DType) -> Tensor:
            row_major = dense_strides(UNKNOWN)
            return Tensor(len(self._tensors) + position, dtype, UNKNOWN, row_major, "variable")

        with blame(source=_calling_line()):
            self._check_own(inputs)
            number, operands = len(self._ops), tuple(x.tensor for x in inputs)
            op = Op(
                number, kind, operands, (result(0, self.dtype),), name=f"{kind.lower()}_{number}"
            )
            with blame(op=op):
                spec = definition(kind)
                spec.check_counts(op)
                op = replace(op, attrs=spec.complete(_window_defaults(op) | attrs))
                types = [_dtype(dtype) for dtype in dtypes]
                types += [] if exactly else spec.default_results(op)[len(types) :]
            op = infer_op(replace(op, outputs=tuple(itertools.starmap(result, enumerate(types)))))
        self._ops.append(op)
        self._tensors += op.outputs
        return [Value(self, tensor) for tensor in op.outputs]

    def _check_own(self, values: Sequence[object]) -> None:
        for value in values:
            if not isinstance(value, Value):
                raise _not_a_value(value)
            if value.builder is not self:
                raise GraphError(f"{value} belongs to another builder")


def _not_a_value(operand: object) -> GraphError:
    return GraphError(
        f"an operand must be a tensor of this builder, not {type(operand).__name__}",
        hint='a graph holds no data: declare b.constant("scale", [1]) and give its value later',
        source=_calling_line(),
    )


def _window_defaults(op: Op) -> dict[str, Any]:
    """Files must spell these out; a builder's caller may leave them neutral."""
    attrs = definition(op.kind).attrs
    if "auto_pad" not in attrs:
        return {}
    ones = (1,) * (op.inputs[0].rank - 2)
    neutral = {"strides": ones, "dilations": ones, "pads_begin": (), "pads_end": ()}
    return {name: value for name, value in neutral.items() if name in attrs}


def _dtype(name: str) -> DType:
    if name not in FILE_TYPES:
        raise GraphError(f"unknown data type {name!r}", hint=f"use one of {', '.join(FILE_TYPES)}")
    return DType(name)


def _strides(shape: Shape, order: Sequence[int] | None) -> tuple[int, ...]:
    if order is not None and sorted(order) != list(range(len(shape))):
        raise GraphError(f"order {list(order)} must name each of the {len(shape)} axes once")
    return dense_strides(shape, None if order is None else tuple(order))


def _calling_line() -> str:
    """FILE:LINE of the nearest caller outside this module."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_filename == __file__:
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""
