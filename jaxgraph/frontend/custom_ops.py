"""A user's own op kinds, each with something to check it against."""

import functools
import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxgraph import ops
from jaxgraph.graph import DType, FpMath, Op
from jaxgraph.graph.dtypes import BY_NUMPY
from jaxgraph.ops import registry, storage
from jaxgraph.ops.indexing.indices import as_s32
from jaxgraph.reference import REFERENCES, Array, Reference

Function = TypeVar("Function", bound=Callable[..., Any])


def op(
    kind: str, *, reference: Callable[..., Any] | None = None, **schema: Any
) -> Callable[[Function], Function]:
    """Register a JAX function as an op kind, in place of any earlier one of your own.

    Positional parameters are its inputs, and keyword-only ones its attributes. Floats arrive as
    f32, s64 as s32, and other integers and booleans as they are. `reference` is the same
    in NumPy, on float64 arrays. Without one, `check` compares the compiled op with this very
    function run in float64, which tests the compiler and not the formula. The other keywords are
    those of `jaxgraph.ops.registry.op`, such as `traits`.
    """

    def register(function: Function) -> Function:
        if kind in ops.OPS and not ops.traits_of(kind).built_in:
            del ops.OPS[kind]
        parameters = list(inspect.signature(function).parameters)
        declared = schema.get("types") or {}
        defaults = {"results": [registry.VALUES], "default_results": _traced_result}
        types = {**dict.fromkeys(parameters, registry.ANY), **declared}
        registry.op(kind, built_in=False, **{**defaults, **schema, "types": types})(
            _taking_s64(function, parameters, declared)
        )
        REFERENCES[kind] = Reference(reference or _in_float64)
        return function

    return register


def _taking_s64(
    function: Callable[..., Any], parameters: Sequence[str], declared: Collection[str]
) -> Callable[..., Any]:
    """JAX has no 64-bit integers by default. Only an input with declared types gets both words."""

    @functools.wraps(function)
    def on_s32(*operands: jax.Array, **attrs: Any) -> Any:
        names = (parameters[min(n, len(parameters) - 1)] for n in range(len(operands)))
        pairs = zip(operands, names, strict=True)
        arrays = (
            as_s32(x) if x.dtype == np.uint32 and name not in declared else x for x, name in pairs
        )
        return function(*arrays, **attrs)

    return on_s32


def _traced_result(node: Op) -> Sequence[DType]:
    """Integers and booleans stay what the function gives. Floats are like the first float input."""
    floats = next((t.dtype for t in node.inputs if t.dtype.is_float), DType.f32)
    spec = ops.OPS[node.kind]

    def first_result(*operands: jax.Array) -> Any:
        return jax.tree.leaves(spec.call(node, operands, FpMath()))[0]

    try:
        dtype = BY_NUMPY[jax.eval_shape(first_result, *map(storage.spec, node.inputs)).dtype]
    except Exception:  # inference will say what is wrong
        return [floats]
    return [floats if dtype.is_float or dtype not in spec.results[0] else dtype]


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
