"""The table of ONNX's ops. An op is a JAX function; its signature says what it takes."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Protocol, TypeAlias, TypeVar

import jax.numpy as jnp
import numpy as np
import onnx_ir as ir
from jax import Array

from jaxgraph.frontend.jax_import.rules.registry import FLOATS
from jaxgraph.frontend.onnx_import.values import MOST_FOLDED, Known, Value, dtype_of, lifted
from jaxgraph.graph import GraphError

Function = TypeVar("Function", bound=Callable[..., Any])
Ints: TypeAlias = Sequence[int]
# NumPy's arrays if the op `folds` and all its operands are small and known, and otherwise JAX's.
Either: TypeAlias = Any
Form = Literal["traced", "known", "value"]

RUNTIME = "com.microsoft"  # the domain of ONNX Runtime's own ops


class Declines(Exception):
    """An op leaves this node to the function in its schema."""


class Node(Protocol):
    """What an op may ask about its place in the model."""

    @property
    def proto(self) -> ir.Node: ...
    @property
    def version(self) -> int:
        """Of its opset."""

    @property
    def is_outermost(self) -> bool:
        """Whether it stands in the model's own graph."""

    def wants(self, output: int) -> bool:
        """Whether anything reads this output."""

    def known(self, x: Any, label: str = "") -> Known:
        """The numbers of a `Value`, or of an array under a label. They join the signature."""

    def kept(self, x: Array, label: str) -> Array:
        """`x`, which is costly and leads to a `known` value. The probe for that hands it on."""

    def is_input(self, value: Value) -> bool: ...

    def random_key(self) -> Array:
        """One for this run of this node, from the call's seed."""

    def checked(self, x: Any, low: int, high: int, what: str = "index") -> Either:
        """Integers as int32. It is an error if one lies outside this range."""

    def run(self, graph: ir.Graph, arguments: Sequence[Value | None], label: Any) -> list[Any]:
        """The values that a subgraph gives. Each run of one node needs a label of its own."""

    def body(self) -> AbstractContextManager[list[Array]]:
        """Trace a body of JAX's control flow, and collect whether its checks fail."""


@dataclass(frozen=True)
class OnnxOp:
    function: Callable[..., Any]
    folds: bool
    invertible: bool
    floats_alone: bool

    @cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.function).parameters

    @cached_property
    def inputs(self) -> list[inspect.Parameter]:
        return [p for p in self.parameters.values() if p.kind < p.KEYWORD_ONLY]

    def takes(self, attribute: str) -> bool:
        """An op with `**attrs` hands them on to a function that names them."""
        return attribute != "node" and (attribute in self.parameters or "attrs" in self.parameters)

    @cached_property
    def _forms(self) -> list[Form]:
        return list(map(form_of, self.inputs))

    def form(self, position: int) -> Form:
        if position < len(self.inputs):
            return self._forms[position]
        if self.inputs and self.inputs[-1].kind is inspect.Parameter.VAR_POSITIONAL:
            return self._forms[-1]
        raise GraphError(f"input {position} is not supported")


def form_of(parameter: inspect.Parameter) -> Form:
    if parameter.annotation in (Value, Value | None):
        return "value"
    return "known" if parameter.annotation in (Known, Known | None) else "traced"


OPS: dict[tuple[str, str], OnnxOp] = {}


def op(
    *names: str,
    domain: str = "",
    folds: bool = False,
    invertible: bool = False,
    floats_alone: bool = False,
) -> Callable[[Function], Function]:
    """Positional parameters are inputs, and keyword-only ones attributes, under ONNX's names.

    An input's annotation says how it arrives: an `Array` as a tracer, `Known` as NumPy's array,
    and a `Value` as it is. One that older opsets have as an attribute may come as that. The
    keyword `node` receives the `Node`.

    Args:
        folds: Whether it computes on NumPy's arrays too, as shapes need.
        invertible: Whether its operands follow from its result, so that a signature may as well
            hold those.
        floats_alone: Whether types that our kinds lack go to the function that ONNX defines.
    """

    def register(function: Function) -> Function:
        for name in names:
            OPS[domain, name] = OnnxOp(function, folds, invertible, floats_alone)
        return function

    return register


def xp(*arrays: Any) -> Any:
    """The one of NumPy and `jax.numpy` that suits these arrays."""
    return np if all(isinstance(x, np.ndarray | np.generic | None) for x in arrays) else jnp


def has_kinds(x: Any) -> bool:
    """Whether it is of a float type that all of our kinds take."""
    return dtype_of(x) in FLOATS


def is_float(x: Any) -> bool:
    return dtype_of(x).is_float


def scalar(number: float, like: Any) -> Any:
    return np.asarray(number).astype(like.dtype)


def ints(values: Any) -> list[int]:
    return [int(n) for n in np.asarray(values).ravel().tolist()]


def one_type(*arrays: Any) -> None:
    """JAX would promote them."""
    if len(types := {x.dtype for x in arrays}) > 1:
        listed = ", ".join(sorted(map(str, types)))
        raise GraphError(f"its inputs must have one type, but have {listed}")


def traced_if_large(x: Either, shape: Ints) -> Either:
    """For an op whose result, of this shape, may be far larger than its operand."""
    return lifted(x) if math.prod(shape) > MOST_FOLDED else x


def chosen(name: str, value: str, choices: Mapping[str, Any]) -> Any:
    if value not in choices:
        raise GraphError(f"{name} is {value!r}, but must be one of {', '.join(choices)}")
    return choices[value]
