"""A user's own op kinds, each with something to check it against."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxgraph import ops
from jaxgraph.graph import FpMath, Op
from jaxgraph.ops import registry
from jaxgraph.reference import REFERENCES, Array, Reference

Function = TypeVar("Function", bound=Callable[..., Any])


def op(
    kind: str, *, reference: Callable[..., Any] | None = None, **schema: Any
) -> Callable[[Function], Function]:
    """Register a JAX function as an op kind, in place of any earlier one of your own.

    Positional parameters are its inputs, and keyword-only ones its attributes. `reference` is the
    same in NumPy, on float64 arrays. Without one, `check` compares the compiled op with this very
    function run in float64, which tests the compiler and not the formula. The other keywords are
    those of `jaxgraph.ops.registry.op`, such as `traits`.
    """

    def register(function: Function) -> Function:
        if kind in ops.OPS and not ops.traits_of(kind).built_in:
            del ops.OPS[kind]
        registry.op(kind, built_in=False, **schema)(function)
        REFERENCES[kind] = Reference(reference or _in_float64)
        return function

    return register


def is_own_reference(kind: str) -> bool:
    return kind in REFERENCES and REFERENCES[kind].function is _in_float64


def _in_float64(*operands: Array, op: Op) -> Sequence[Array]:
    spec = ops.OPS[op.kind]
    available = {**op.attrs, "node": op, "fpmath": FpMath()}
    with jax.enable_x64(True), jax.default_device("cpu"):
        arrays = (
            jnp.asarray(x, np.float64 if t.dtype.is_float else t.dtype.numpy)
            for x, t in zip(operands, op.inputs, strict=True)
        )
        returned = spec.function(*arrays, **{name: available[name] for name in spec.keywords})
    return [np.array(y, np.float64) for y in jax.tree.leaves(returned)]
