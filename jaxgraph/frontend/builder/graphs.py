"""The builder, which holds a graph while it grows."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast, get_args, get_type_hints

import numpy as np
from numpy.typing import ArrayLike

from jaxgraph.frontend.builder.operands import as_numbers, converted, operand_type, own_type
from jaxgraph.frontend.builder.value import Operand, Value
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
from jaxgraph.ops.attributes import expect_shape
from jaxgraph.ops.constants import constant_text

_FOLDER = str(Path(__file__).parent)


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
        self._values: dict[int, Any] = {}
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
        shape: Sequence[int] | ArrayLike | None = None,
        dtype: str | None = None,
        *,
        value: ArrayLike | None = None,
        order: Sequence[int] | None = None,
    ) -> Value:
        """An input that stays the same between calls, such as weights.

        Given a `value`, the graph carries a copy of it. An array or a number may also stand in
        the place of `shape`, which is a list or tuple of integers.
        """
        with self.all_or_nothing():
            if value is None and shape is None:
                raise GraphError("a constant needs a shape or a value")
            if value is None and not _is_shape(shape):
                shape, value = None, shape
            if value is None:
                return self._declare(name, shape, dtype, order, "constant")
            array = as_numbers(value)
            if shape is not None:
                expect_shape("the value", array.shape, checked_shape(cast(Any, shape)))
            element = _dtype(dtype or own_type(array, self.dtype))
            constant = self._declare(name, array.shape, element, order, "constant")
            self._values[constant.id] = converted(array, element)
            return constant

    def op(self, kind: str, *inputs: Operand, dtype: str | None = None, **attrs: Any) -> Value:
        """Add an op and return its first result, which has type `dtype` if that is given."""
        return self._add(kind, inputs, attrs, [] if dtype is None else [dtype], exactly=False)[0]

    def multi_op(
        self, kind: str, *inputs: Operand, dtypes: Sequence[str] = (), **attrs: Any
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
        values = {t.id: self._values[t.id] for t in graph.inputs if t.id in self._values}
        return replace(graph, fpmath=self.fpmath, values=values)

    def save(self, path: str | os.PathLike[str], *outputs: Value) -> None:
        serialize.save(self.build(*outputs), path)

    @contextlib.contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """An error inside names the caller's line, and takes back what was added meanwhile."""
        tensors, ops = len(self._tensors), len(self._ops)
        try:
            yield
        except GraphError as error:
            del self._tensors[tensors:], self._ops[ops:]
            self._values = {i: x for i, x in self._values.items() if i < tensors}
            error.source = error.source or _calling_line()
            raise

    def _declare(
        self,
        name: str,
        shape: Any,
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
        inputs: Sequence[Operand],
        attrs: dict[str, Any],
        dtypes: Sequence[str],
        *,
        exactly: bool,
    ) -> list[Value]:
        def result(position: int, dtype: DType) -> Tensor:
            row_major = dense_strides(UNKNOWN)
            return Tensor(len(self._tensors) + position, dtype, UNKNOWN, row_major, "variable")

        with self.all_or_nothing():
            operands = tuple(x.tensor for x in self._as_values(kind, inputs))
            number = len(self._ops)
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

    def _as_values(self, kind: str, inputs: Sequence[Operand]) -> list[Value]:
        """A number becomes a Constant op, and an array a constant that the graph carries."""
        tensors = [x for x in inputs if isinstance(x, Value)]
        self._check_own(tensors)
        if len(tensors) == len(inputs):
            return tensors
        takes, values = list(definition(kind).operands.values()) or [()], []
        for position, x in enumerate(inputs):
            if not isinstance(x, Value):
                array, allowed = as_numbers(x), takes[min(position, len(takes) - 1)]
                partners = [
                    other.dtype
                    for n, other in enumerate(inputs)
                    if isinstance(other, Value) and takes[min(n, len(takes) - 1)] == allowed
                ]
                dtype = operand_type(array, partners, allowed, self.dtype)
                if array.ndim:
                    x = self.constant("", value=array, dtype=dtype)
                else:
                    x = self.op(
                        "Constant", dtype=dtype, value=constant_text(converted(array, dtype))
                    )
            values.append(x)
        return values

    def _check_own(self, values: Sequence[object]) -> None:
        for value in values:
            if not isinstance(value, Value):
                raise GraphError(f"expected a tensor of this builder, not {type(value).__name__}")
            if value.builder is not self:
                raise GraphError(f"{value} belongs to another builder")


def _is_shape(given: object) -> bool:
    return isinstance(given, Sequence) and all(isinstance(n, int | np.integer) for n in given)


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
    """FILE:LINE of the nearest caller outside this package."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_filename.startswith((_FOLDER, contextlib.__file__)):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""
