"""Tensors, ops and graphs as immutable values."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, NoReturn, Protocol

from jaxgraph.graph.dtypes import BY_NUMPY, DType
from jaxgraph.graph.errors import GraphError
from jaxgraph.graph.mapped_files import require_unchanged

Shape = tuple[int, ...]
Order = tuple[int, ...]  # axes as they lie in memory, outermost first
Axes = tuple[int | str, ...]  # a shape as a model declares it, with a name for each open axis
Known = Mapping[str, Any]  # by name, the values that decide shapes
Attr = bool | int | float | str | tuple[int, ...] | tuple[float, ...]
Property = Literal["undef", "variable", "constant", "host_scalar"]

UNKNOWN: Shape = (-1,)  # a shape that the file leaves open; it says nothing about rank
_MOST_PORTS_SHOWN, _MOST_OPS_SHOWN = 8, 40


def dense_strides(shape: Shape, order: Order | None = None) -> tuple[int, ...]:
    """The strides of a tensor without gaps, row-major unless `order` says otherwise."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order or range(len(shape))):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


@dataclass(frozen=True)
class Tensor:
    """A logical tensor. Without `strides`, its place in memory is the compiler's choice."""

    id: int
    dtype: DType
    shape: Shape
    strides: tuple[int, ...] | None = None
    role: Property = "undef"  # oneDNN's `property_type`
    name: str = field(default="", compare=False)  # given by the builder

    @property
    def known(self) -> bool:
        """Whether the shape is known. Only loading can leave one open; `infer` closes them all."""
        return min(self.shape, default=0) >= 0

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return (self.size * self.dtype.bits + 7) // 8

    @property
    def type(self) -> str:
        return f"{self.dtype}[{', '.join('?' if n < 0 else str(n) for n in self.shape)}]"

    @property
    def label(self) -> str:
        """What messages call it."""
        return f"{self.id} {self.name!r}" if self.name else str(self.id)

    @property
    def order(self) -> Order:
        """The memory order that the strides declare, with gaps closed up."""
        strides = self.strides
        if strides is None:
            return tuple(range(self.rank))
        # An axis of size 1 or stride 0 says nothing about order, so it keeps its place.
        placed = [axis for axis in range(self.rank) if self.shape[axis] > 1 and strides[axis]]
        outermost_first = iter(sorted(placed, key=lambda axis: -strides[axis]))
        return tuple(next(outermost_first) if a in placed else a for a in range(self.rank))

    def with_shape(self, shape: Shape) -> Tensor:
        """This tensor at another shape, in the same memory order if the rank stays."""
        if shape == self.shape:
            return self
        if self.strides is None:
            return replace(self, shape=shape)
        order = self.order if len(shape) == self.rank else None
        return replace(self, shape=shape, strides=dense_strides(shape, order))


class _FrozenDict(dict[str, Any]):
    """Unlike a mapping proxy, this can be pickled and copied."""

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("an op's attributes are read-only; use dataclasses.replace")

    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return _FrozenDict, (dict(self),)


@dataclass(frozen=True)
class Origin:
    """An op as the graph's author wrote it."""

    id: int
    kind: str
    name: str
    passes: tuple[str, ...] = ()  # those that have replaced it since, in order
    location: str = ""


@dataclass(frozen=True)
class Op:
    """One operation. In a loaded graph `attrs` holds every attribute, defaults included."""

    id: int
    kind: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    attrs: Mapping[str, Any] = field(default_factory=dict, hash=False)
    name: str = ""
    origins: tuple[Origin, ...] = field(default=(), compare=False)  # set by passes; never saved
    location: str = field(default="", compare=False)  # FILE:LINE in a JAX function; never saved

    def __post_init__(self) -> None:
        object.__setattr__(self, "attrs", _FrozenDict(self.attrs))

    @property
    def stands_for(self) -> tuple[Origin, ...]:
        """The author's ops whose work this one does. The first is the one whose place it has."""
        return self.origins or (Origin(self.id, self.kind, self.name, location=self.location),)


@dataclass(frozen=True)
class FpMath:
    """The narrowest type to which products may round their f32 operands."""

    mode: Literal["strict", "bf16", "f16", "tf32", "any"] = "strict"
    apply_to_int: bool = False


class DecoderStep(NamedTuple):
    """A decoder's graph for calls that add `added` positions to caches of a fixed size."""

    graph: Graph
    added: int
    # Gives the graph's further inputs, from the number of positions so far and a call's arrays.
    feed: Callable[[int, Mapping[int, Any]], dict[int, Any]]
    appends_only: bool  # whether even a call that fails leaves those positions as they were


class Decoder(Protocol):
    """A model whose caches grow with each call, in a form whose shapes do not."""

    axes: Mapping[int, int]  # by the id of each such cache, the axis that grows
    spanning: Mapping[int, int]  # likewise for the inputs that span all positions, such as a mask

    def trace(self, shapes: Mapping[int, Shape]) -> DecoderStep:
        """The caches have their full size, and the spanning inputs only their new positions."""


class Template(Protocol):
    """An imported model whose ops depend on its inputs' shapes."""

    def trace(self, shapes: Mapping[int, Shape], known: Known, kept: Sequence[Tensor]) -> Graph:
        """The graph for inputs of these shapes. Its ports and weights always have the same ids.

        A weight that has a shape here is left to the caller. If some shape depends on the value of
        an input that is not `known`, this raises `NeedsInput`. If on computed values, the result
        is a probe: its first outputs are those values, which are `asked` for by name. The caller
        may keep its other outputs. A trace with those as `kept` takes them as inputs, by name,
        and does not compute them again.
        """

    def decoder(self, state: Mapping[int, int]) -> Decoder | None:
        """None unless some of these outputs extend their inputs. `state` goes by the outputs."""


@dataclass(frozen=True, repr=False)
class Graph:
    """Ops in topological order. `End` and `Wildcard` are gone: `outputs` keeps what they meant."""

    ops: tuple[Op, ...]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    fpmath: FpMath = FpMath()
    source: str = field(default="", compare=False)  # the file or case name, for messages
    wildcards: int = field(default=0, compare=False)  # how many were dropped on load
    original: Graph | None = field(default=None, compare=False)  # set by passes; never saved
    # Arrays that it carries for some of its inputs, by tensor id. A caller's own values win.
    values: Mapping[int, Any] = field(default_factory=dict, compare=False)
    values_digest: str = field(default="", compare=False)  # of those that its file was saved with
    function: Any = field(default=None, compare=False)  # `from_jax`'s `JaxFunction`; never saved
    axes: Mapping[int, Axes] = field(default_factory=dict, compare=False)  # of imported inputs
    template: Template | None = None  # with one, there are ports and weights, but no ops yet
    asked: tuple[str, ...] = field(default=(), compare=False)  # see `Template.trace`
    # Whether it is one trace of a model that will be called at other sizes too.
    is_open: bool = field(default=False, compare=False)

    def __repr__(self) -> str:
        lines = [f"Graph {self.source}".strip() + self.signature]
        for op in self.ops[:_MOST_OPS_SHOWN]:
            operands = ", ".join(map(_variable, op.inputs))
            lines.append(f"  {_ports(op.outputs)} = {op.kind}({operands})  # op {op.id}")
        if len(self.ops) > _MOST_OPS_SHOWN:
            lines.append(f"  ... and {len(self.ops) - _MOST_OPS_SHOWN} more ops")
        return "\n".join(lines)

    def __getstate__(self) -> dict[str, Any]:
        require_unchanged(self.values.values())
        return vars(self)

    @property
    def is_probe(self) -> bool:
        return bool(self.asked)

    @property
    def as_written(self) -> Graph:
        """This graph before any pass."""
        return self.original or self

    @property
    def carried(self) -> Mapping[int, Any]:
        """The `values` that still fit their inputs. Floats follow a change of type."""
        require_unchanged(self.values.values())
        return self._fitting_values

    @cached_property
    def _fitting_values(self) -> Mapping[int, Any]:
        values = {t: self.values[t.id] for t in self.inputs if t.id in self.values}
        return {
            t.id: x if x.dtype == t.dtype.numpy else x.astype(t.dtype.numpy)
            for t, x in values.items()
            if x.shape == t.shape
            and (x.dtype == t.dtype.numpy or (t.dtype.is_float and BY_NUMPY[x.dtype].is_float))
        }

    @property
    def carried_constants(self) -> dict[int, Any]:
        """These need not be given. What a graph carries for any other input is only an example."""
        return {i: x for i, x in self.carried.items() if self.tensors[i].role == "constant"}

    def constants_among(self, arrays: Mapping[int, Any]) -> dict[int, Any]:
        """From a value for every input, those that `compile` must be given."""
        constants = (t.id for t in self.inputs if t.role == "constant")
        carried = self.carried
        return {i: arrays[i] for i in constants if arrays[i] is not carried.get(i)}

    @property
    def signature(self) -> str:
        return self.signature_of(self.inputs)

    def signature_of(self, inputs: Sequence[Tensor]) -> str:
        return f"({_ports(inputs)}) -> ({_ports(self.outputs)})"

    def find(self, key: Any, preferred: Sequence[Tensor] = ()) -> Tensor | None:
        """The tensor with this id or name, or the one that a `Tensor` or a `Value` stands for.

        Of namesakes, such as a model's input that is also an output, only the `preferred` count.
        """
        if not isinstance(key, str):
            tensor_id = getattr(key, "id", key)
            is_id = hasattr(tensor_id, "__index__")
            return self.tensors.get(operator.index(tensor_id)) if is_id else None
        named = self._named.get(key, [])
        if len(named) > 1:
            named = [t for t in named if t in preferred] or named
        if len(named) > 1:
            cause = f"tensors {[t.id for t in named]} are all named {key!r}"
            raise GraphError(cause, hint="use an id", source=self.source)
        if not named and key.isdecimal() and len(key) <= len(str(2**64)):
            return self.tensors.get(int(key))
        return named[0] if named else None

    @cached_property
    def _named(self) -> Mapping[str, list[Tensor]]:
        named: dict[str, list[Tensor]] = {}
        for tensor in self.tensors.values():
            if tensor.name:
                named.setdefault(tensor.name, []).append(tensor)
        return named

    @cached_property
    def tensors(self) -> Mapping[int, Tensor]:
        return {t.id: t for t in (*self.inputs, *(t for op in self.ops for t in op.outputs))}

    @cached_property
    def producers(self) -> Mapping[int, Op]:
        """The op that makes each tensor. Inputs have no entry."""
        return {t.id: op for op in self.ops for t in op.outputs}

    @cached_property
    def consumers(self) -> Mapping[int, tuple[Op, ...]]:
        """The ops that read each tensor, once each, in graph order."""
        readers: dict[int, list[Op]] = {tensor_id: [] for tensor_id in self.tensors}
        for op in self.ops:
            for tensor_id in {t.id for t in op.inputs}:
                readers[tensor_id].append(op)
        return {tensor_id: tuple(ops) for tensor_id, ops in readers.items()}


def _variable(tensor: Tensor) -> str:
    return tensor.name or f"%{tensor.id}"


def _ports(tensors: Sequence[Tensor]) -> str:
    shown = [f"{_variable(t)}: {t.type}" for t in tensors[:_MOST_PORTS_SHOWN]]
    more = len(tensors) - len(shown)
    return ", ".join([*shown, f"{more} more"] if more else shown)
