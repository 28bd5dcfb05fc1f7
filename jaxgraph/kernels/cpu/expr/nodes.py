"""Elementwise expressions. Shape changes sink to the leaves, so they cost nothing at run time."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from jaxgraph.graph import DType, Order, Shape, Tensor
from jaxgraph.kernels.cpu.expr.view import View

Kind = Literal["float", "int", "uint", "bool"]


@dataclass(frozen=True)
class Table:
    """Numbers that an op carries in its attributes. They become part of the code."""

    dtype: DType
    data: bytes

    @property
    def size(self) -> int:
        return len(self.data) // self.dtype.numpy.itemsize


@dataclass(frozen=True)
class Name:
    """Of a placeholder."""


@dataclass(frozen=True)
class Supplied(Name):
    """A value that a kernel computes itself, such as a product's sum."""

    what: str
    number: int = 0


VALUE = Supplied("value")  # the only or the first one

# A tensor or table to `load` or `place`, a literal's number, a placeholder's name, or what a
# primitive takes beside its operands: a type to convert to, or a number of bits.
Payload = Tensor | Table | float | Name | DType | None


@dataclass(frozen=True, eq=False)
class Expr:
    """A node. Equal nodes are one object, so `is` compares structure.

    `op` is a JAX primitive's name, or `store` (of a value to a place), or a leaf: `load`, `place`,
    `literal`, `iota` (its own offset), or `placeholder` (a value that the kernel supplies).
    `choose` is a `select_n` that skips a value which no lane takes, and `displaced` is a load
    with a further offset.
    """

    op: str
    kind: Kind
    shape: Shape
    args: tuple[Expr, ...]
    payload: Payload
    view: View | None

    @property
    def source(self) -> Tensor | Table:
        """Of a load or a place."""
        assert isinstance(self.payload, Tensor | Table)
        return self.payload

    @property
    def number(self) -> float:
        """Of a literal."""
        assert isinstance(self.payload, int | float)
        return self.payload

    @property
    def name(self) -> Name:
        """Of a placeholder."""
        assert isinstance(self.payload, Name)
        return self.payload

    @property
    def place(self) -> Expr:
        """Of a store."""
        assert self.op == "store"
        return self.args[1]

    @property
    def leaf_view(self) -> View:
        """Of any leaf but a literal."""
        assert self.view
        return self.view

    def nodes(self, known: Container[Hashable] = (), whole: Container[str] = ()) -> list[Expr]:
        """Each node once, after its operands, but none below a `known` node or a `whole` op."""
        if not (known or whole):
            return [*self._below, self]
        return self._walk(known, whole)

    @cached_property
    def _below(self) -> list[Expr]:
        """Without itself, as a circle would keep it until the next collection."""
        return self._walk((), ())[:-1]

    def _walk(self, known: Container[Hashable], whole: Container[str]) -> list[Expr]:
        if self in known or self.op in whole:
            return [self]
        ordered: dict[Expr, None] = {}
        stack = [(self, iter(self.args))]
        while stack:
            for x in stack[-1][1]:
                if x in ordered:
                    continue
                if x.args and x not in known and x.op not in whole:
                    stack.append((x, iter(x.args)))
                    break
                ordered[x] = None
            else:
                ordered[stack.pop()[0]] = None
        return list(ordered)

    def views(self, *ops: str) -> list[View]:
        return [x.view for x in self.nodes() if x.view and (not ops or x.op in ops)]

    def placeholders(self) -> list[Expr]:
        return [x for x in self.nodes() if x.op == "placeholder"]

    @property
    def follows_placeholders(self) -> bool:
        """Whether it has placeholders, and each of its elements takes theirs at the same index."""
        return set(self.views("placeholder")) == {View.dense(self.shape)}

    def varies(self, axis: int) -> bool:
        return any(view.varies(axis) for view in self.views())

    @property
    def largest_view(self) -> View | None:
        """Of the buffers that this reads or writes."""
        nodes = self.nodes()
        sizes = {x: x.leaf_view.elements for op in ("place", "load") for x in nodes if x.op == op}
        for gather in (x for x in nodes if x.op == "displaced"):  # a view for each of its offsets
            offsets = max((view.elements for view in gather.args[1].views()), default=1)
            sizes[gather.args[0]] = gather.args[0].leaf_view.elements * offsets
        return max(sizes, key=sizes.__getitem__).view if sizes else None

    def stride(self, axis: int, lanes: int = 0) -> int | None:
        """Along `axis`, in the largest buffer."""
        return view.stride(axis, lanes) if (view := self.largest_view) else 0

    @property
    def destination(self) -> Tensor:
        """Of a store."""
        tensor = self.place.source
        assert isinstance(tensor, Tensor)
        return tensor

    @property
    def exact_type(self) -> DType:
        """A type that holds each of its values without rounding."""
        if self.op == "load":
            return self.source.dtype
        if self.op == "choose" and len(types := {x.exact_type for x in self.args[1:]}) == 1:
            return types.pop()
        if self.op == "displaced":
            return self.args[0].exact_type
        is_rounded = self.op in ("round_to", "to_int")
        return self.payload if is_rounded and isinstance(self.payload, DType) else DType.f32

    @property
    def numbers(self) -> np.ndarray[Any, Any] | None:
        """The values of a literal or a table. Those of any other node come only at run time."""
        if isinstance(self.payload, Table):
            return np.frombuffer(self.payload.data, self.payload.dtype.numpy)
        return np.array([self.payload]) if self.op == "literal" else None

    def rebuilt(self, shape: Shape, leaf: Callable[[Expr], Expr]) -> Expr:
        new: dict[Expr, Expr] = {}
        for x in self.nodes():
            args = tuple(new[arg] for arg in x.args)
            new[x] = leaf(x) if x.view else node(x.op, x.kind, shape, args, x.payload)
        return new[self]

    def replaced(self, changes: Mapping[Expr, Expr]) -> Expr:
        new = dict(changes)
        for x in (x for x in self.nodes(changes) if x not in changes):
            new[x] = node(x.op, x.kind, x.shape, tuple(new[a] for a in x.args), x.payload, x.view)
        return new[self]

    def filled(self, value: Expr) -> Expr:
        """With `value` in the place of its placeholders."""
        return self.rebuilt(self.shape, lambda leaf: value if leaf.op == "placeholder" else leaf)

    def viewed(self, shape: Sequence[int], change: Callable[[View], View]) -> Expr:
        def leaf(x: Expr) -> Expr:
            return node(x.op, x.kind, tuple(shape), (), x.payload, x.view and change(x.view))

        return self.rebuilt(tuple(shape), leaf)

    def reshape(self, *shape: int) -> Expr:
        if -1 in shape:
            rest = math.prod(self.shape) // -math.prod(shape)
            shape = tuple(rest if size == -1 else size for size in shape)
        return self if shape == self.shape else self.viewed(shape, lambda v: v.reshaped(shape))

    def transpose(self, *order: int) -> Expr:
        return self.viewed([self.shape[axis] for axis in order], lambda v: v.transposed(order))

    @property
    def swapped(self) -> Expr:
        """With the last two axes exchanged."""
        rank = len(self.shape)
        return self.transpose(*range(rank - 2), rank - 1, rank - 2)

    def broadcast(self, shape: Shape, kept: Sequence[int] | None = None) -> Expr:
        """Aligned to the right, unless `kept` says where each axis goes."""
        if shape == self.shape:
            return self
        places = range(len(shape) - len(self.shape), len(shape)) if kept is None else kept
        return self.viewed(shape, lambda view: view.broadcast(shape, places))

    def slice(self, axis: int, start: int, size: int, step: int = 1) -> Expr:
        axis %= len(self.shape)
        if size == self.shape[axis] and (step == 1 or size == 1):
            return self
        shape = (*self.shape[:axis], size, *self.shape[axis + 1 :])
        return self.viewed(shape, lambda view: view.sliced(axis, start, size, step))

    @property
    def corner(self) -> Expr:
        """Its first element, in a shape of one."""
        return self.viewed((1,), lambda view: replace(view, axes=((),)))

    def arranged_like(self, view: View, shape: Shape) -> Expr:
        """Undo the shape changes that one leaf went through. Axes that repeat it come last."""
        runs = view.runs
        order = sorted(range(len(runs)), key=lambda n: -runs[n][1])
        return self.reshape(*(size for size, _ in runs)).transpose(*order).reshape(*shape)

    def apply(self, op: str, *others: Expr | float, kind: Kind | None = None) -> Expr:
        args = [x if isinstance(x, Expr) else literal(x, self.kind, self.shape) for x in others]
        return node(op, kind or self.kind, self.shape, (self, *args))


_nodes: weakref.WeakValueDictionary[Hashable, Expr] = weakref.WeakValueDictionary()


def node(
    op: str,
    kind: Kind,
    shape: Shape,
    args: tuple[Expr, ...] = (),
    payload: Payload = None,
    view: View | None = None,
) -> Expr:
    key = (op, kind, shape, args, repr(payload) if op == "literal" else payload, view)  # for -0.0
    return _nodes.get(key) or _nodes.setdefault(key, Expr(op, kind, shape, args, payload, view))


def kind_of(dtype: DType) -> Kind:
    if dtype is DType.u32:
        return "uint"
    return "float" if dtype.is_float else "int" if dtype.is_integer else "bool"


def literal(value: float, kind: Kind, shape: Shape) -> Expr:
    return node("literal", kind, shape, payload=float(value) if kind == "float" else int(value))


def placeholder(shape: Shape, name: Name = VALUE, kind: Kind = "float") -> Expr:
    return node("placeholder", kind, shape, payload=name, view=View.dense(shape))


def iota(shape: Shape, axis: int, kind: Kind = "int") -> Expr:
    return node("iota", kind, shape, view=View.dense((shape[axis],)).broadcast(shape, [axis]))


def load(tensor: Tensor, order: Order) -> Expr:
    if tensor.dtype == DType.s64:  # stored as pairs of words
        words = replace(tensor, dtype=DType.s32, shape=(*tensor.shape, 2))
        view = View.dense(words.shape, (*order, tensor.rank))
        return node("load", "uint", words.shape, payload=words, view=view)
    view = View.dense(tensor.shape, order)
    return node("load", kind_of(tensor.dtype), tensor.shape, payload=tensor, view=view)


def store(value: Expr, tensor: Tensor, order: Order) -> Expr:
    view = View.dense(tensor.shape, order)
    place = node("place", value.kind, tensor.shape, payload=tensor, view=view)
    return value.apply("store", place.reshape(*value.shape))


def table(array: np.ndarray[Any, Any], kind: Kind) -> Expr:
    if (array == array.flat[0]).all():
        return literal(array.flat[0], kind, array.shape)
    dtype = {"float": DType.f32, "bool": DType.boolean}.get(kind, DType.s32)
    payload = Table(dtype, array.astype(dtype.numpy).tobytes())
    return node("load", kind, array.shape, payload=payload, view=View.dense(array.shape))
