"""An equation that no rule takes, as an opaque op, which XLA computes."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxgraph.frontend.jax_import import values
from jaxgraph.frontend.jax_import.control_flow import ControlFlow
from jaxgraph.graph import DType, GraphError, Op
from jaxgraph.ops import OPS, Traits, registry, storage, total_flops
from jaxgraph.ops.attributes import Attribute
from jaxgraph.ops.opaque import Body, Equation, Function, equation_of
from jaxgraph.ops.traits import one_per_element
from jaxgraph.reference import REFERENCES, Array, Reference

# JAX has no public mark for these. One that is missing here is still right, but does not fuse.
ELEMENTWISE = frozenset(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh cbrt ceil clamp clz complex conj
    convert_element_type cos cosh digamma div eq erf erf_inv erfc exp exp2 expm1 floor ge gt imag
    integer_pow is_finite le lgamma log log1p logistic lt max min mul ne neg nextafter not or
    population_count pow real reduce_precision rem round rsqrt select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sqrt square sub tan tanh xor""".split()  # noqa: SIM905
)
_serial_numbers = itertools.count()


def equation_for(equation: Any) -> Equation:
    primitive, params, context = equation.primitive, equation.params, equation.ctx

    def bind(operands: Sequence[Any]) -> Sequence[Any]:
        with context.manager:
            results = primitive.bind(*operands, **primitive.get_bind_params(params))
        return list(results) if primitive.multiple_results else [results]

    # The text of a function or of a long array does not tell it from every other.
    is_plain = not equation.effects and all(map(_is_plain, params.values()))
    key = f"{primitive.name}{params if is_plain else next(_serial_numbers)}"
    shapes = tuple(values.tensor_type(atom.aval)[1] for atom in equation.invars)
    function = _on_storage(equation, bind)
    return Equation(primitive.name, key, function, shapes, calls_python=_calls_python(equation))


def _calls_python(equation: Any) -> bool:
    """A callback holds the function that it calls. An effect may stand for one too."""
    inner = (each for jaxpr in core.jaxprs_in_params(equation.params) for each in jaxpr.eqns)
    return bool(equation.effects) or "callback" in equation.params or any(map(_calls_python, inner))


def with_bodies(equation: Any, flow: ControlFlow, bodies: Sequence[Body]) -> Equation:
    def on_values(function: Function, jaxpr: Any, skipped: range) -> Function:
        jaxpr = getattr(jaxpr, "jaxpr", jaxpr)

        def body(*arguments: Any) -> list[Any]:
            given = map(values.stored, arguments, _avals(jaxpr.invars[len(skipped) :]))
            return list(map(values.restored, function(*given), _avals(jaxpr.outvars)))

        return body

    def run_with(functions: Sequence[Function]) -> Function:
        replacements = list(map(on_values, functions, flow.jaxprs, flow.invariants))
        return _on_storage(equation, partial(flow.run, replacements))

    parts = {"bodies": tuple(bodies), "invariants": tuple(flow.invariants)}
    return replace(equation_for(equation), with_bodies=run_with, repeats=flow.repeats, **parts)  # type: ignore[arg-type]


def _avals(atoms: Sequence[Any]) -> list[Any]:
    return [atom.aval for atom in atoms]


def _on_storage(equation: Any, apply: Callable[[Sequence[Any]], Sequence[Any]]) -> Function:
    """One with effects may get a further operand, and gives a further result, for its order."""
    takes, gives, has_effects = _avals(equation.invars), _avals(equation.outvars), equation.effects

    def function(*arrays: jax.Array) -> list[jax.Array]:
        results = map(values.stored, apply(list(map(values.restored, arrays, takes))), gives)
        return [*results, jnp.zeros((), bool)] if has_effects else list(results)

    return function


def _is_plain(param: Any) -> bool:
    if isinstance(param, tuple):
        return all(map(_is_plain, param))
    return param is None or isinstance(param, int | float | str | np.number | np.dtype)


def _by_jax(*operands: Array, op: Op) -> Sequence[Array]:
    """There is no second formula, so this tests what is compiled around the equation."""
    equation: Equation = op.attrs["equation"]
    if op.kind == "OpaqueElementwise":
        operands = np.broadcast_arrays(*operands)
    pairs = zip(operands, op.inputs, strict=True)
    arrays = [storage.to_storage(x.astype(t.dtype.numpy), t.dtype) for x, t in pairs]
    with jax.default_device("cpu"):
        results = zip(equation.function(*map(jnp.asarray, arrays)), op.outputs, strict=True)
        return [np.asarray(storage.from_storage(y, t.dtype)) for y, t in results]


def _register(kind: str, traits: Traits) -> None:
    @registry.op(
        kind,
        traits,
        types={"operands": tuple(DType)},
        results=[tuple(DType)],
        attrs={"equation": Attribute(object, required=True)},
        widens=False,
        built_in=False,
    )
    def opaque(*operands: jax.Array, node: Op) -> Sequence[jax.Array]:
        equation = equation_of(node)
        if equation is None:
            raise GraphError("only jaxgraph.from_jax makes such an op")
        if traits.elementwise:
            shape = jnp.broadcast_shapes(*(t.shape for t in node.inputs))
            pairs = zip(operands, node.inputs, strict=True)
            operands = tuple(jnp.broadcast_to(x, shape + x.shape[t.rank :]) for x, t in pairs)
        elif tuple(t.shape for t in node.inputs) != equation.shapes:
            raise GraphError(
                f"JAX's {equation.primitive} was traced for other shapes",
                hint="call from_jax again with these shapes, or use jaxgraph.jit",
            )
        return equation.function(*operands)

    OPS[kind] = replace(OPS[kind], min_inputs=0)
    REFERENCES[kind] = Reference(_by_jax)


def _flops(op: Op) -> int:
    """Of several bodies the dearest counts, and that of a `while` only once."""
    equation = equation_of(op)
    if not (equation and equation.bodies):
        return one_per_element(op)
    return equation.repeats * max(total_flops(body.graph.ops) for body in equation.bodies)


_register("Opaque", Traits(flops=_flops))
_register("OpaqueElementwise", Traits("elementwise"))
# Each takes the last result of the one before it, which keeps them in order.
_register("OpaqueEffect", Traits(has_effects=True, flops=_flops))
