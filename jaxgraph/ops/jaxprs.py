"""An op's jaxpr, and what all its readers need."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar, cast

import jax
import numpy as np
from jax.extend import core

from jaxgraph.graph import FpMath, Op
from jaxgraph.ops import storage
from jaxgraph.ops.registry import lower_op

T = TypeVar("T")

# These primitives only apply their inner jaxpr to their operands. `remat2` is `jax.checkpoint`.
_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2"}


def jaxpr_of(op: Op, fpmath: FpMath) -> Any:
    """The closed jaxpr of `op`, from its inputs in storage form to its outputs."""
    lower = partial(lower_op, op, fpmath=fpmath)
    return jax.make_jaxpr(lower)([storage.spec(t) for t in op.inputs])


def is_call(equation: Any) -> bool:
    return equation.primitive.name in _CALLS


def inner_jaxpr(equation: Any) -> Any:
    """The body of a call or a scan, open or closed. None if the equation has none."""
    return equation.params.get("jaxpr") or equation.params.get("call_jaxpr")


def evaluate(
    closed: Any,
    operands: Sequence[T],
    constant: Callable[[Any, np.dtype[Any]], T],
    apply: Callable[[Any, list[T]], Sequence[T]],
) -> list[T]:
    """The results of a jaxpr, open or closed, in values of the caller's own.

    `constant` makes one from a number or an array and its type, and `apply` gives those of an
    equation's results from those of its operands.
    """
    jaxpr = getattr(closed, "jaxpr", closed)
    values = dict(zip(jaxpr.invars, operands, strict=True))
    for variable, value in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
        values[variable] = constant(value, variable.aval.dtype)

    def read(atom: Any) -> T:
        if isinstance(atom, core.Literal):
            return constant(atom.val, cast(Any, atom.aval).dtype)
        return values[atom]

    for equation in jaxpr.eqns:
        results = apply(equation, [read(atom) for atom in equation.invars])
        values.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]
