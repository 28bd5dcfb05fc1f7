"""JAX's transformations of the primitive. Each transforms the jaxpr, and fuses what comes of it."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend import core
from jax.interpreters import ad, batching, partial_eval

from jaxgraph.compiler import private_jax
from jaxgraph.compiler.jit.primitive import JitOptions, fused, fused_p
from jaxgraph.frontend.jax_import.opaque import ELEMENTWISE

_CHEAP = ELEMENTWISE | {
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "split", "concatenate"),
    *("pad", "rev", "iota", "copy", "stop_gradient", "reduce_sum", "reduce_max", "reduce_min"),
    *("jit", "custom_jvp_call"),
}


def _is_worth_saving(primitive: Any, *avals: Any, **params: Any) -> bool:
    """The backward graph repeats the cheap forward ops, and attention's batched products.

    It then holds whole norms, activations and attention, and so their gradients can be raised.
    """
    if primitive.name == "dot_general":
        contracted, batch = params["dimension_numbers"]
        return not batch[0] or not contracted[0]
    return primitive.name not in _CHEAP


def _of_some(jaxpr: Any, operands: Sequence[Any], free: Sequence[int]) -> Callable[..., list[Any]]:
    """The jaxpr as a function of the operands at these positions."""

    def function(*values: Any) -> list[Any]:
        given = dict(zip(free, values, strict=True))
        return list(core.jaxpr_as_fun(jaxpr)(*(given.get(n, x) for n, x in enumerate(operands))))

    return function


def _spread(values: Sequence[Any], positions: Sequence[int], others: Sequence[Any]) -> list[Any]:
    given = dict(zip(positions, values, strict=True))
    return [given.get(n, other) for n, other in enumerate(others)]


def _having_tangents(values: Sequence[Any]) -> list[int]:
    """While differentiating, the positions of the values whose tangent is not known to be zero."""
    found: list[int] = []
    witness = jax.custom_jvp(lambda *_: ())

    def note(primals: Any, tangents: Sequence[Any]) -> tuple[tuple[()], tuple[()]]:
        found[:] = [n for n, x in enumerate(tangents) if not isinstance(x, SymbolicZero)]
        return (), ()

    witness.defjvp(note, symbolic_zeros=True)
    witness(*values)
    return [n for n in found if jnp.issubdtype(values[n].dtype, jnp.inexact)]


def _jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, jaxpr: Any, options: JitOptions | None
) -> tuple[list[Any], list[Any]]:
    """Two calls: one gives the results and residuals, and one is linear, for JAX to transpose."""
    moving = [n for n, x in enumerate(tangents) if not isinstance(x, ad.Zero)]
    moving = [n for n in moving if jnp.issubdtype(jaxpr.in_avals[n].dtype, jnp.inexact)]
    function, moved = _of_some(jaxpr, primals, moving), list[int]()
    if not jaxpr.effects:  # which must not be repeated
        function = jax.checkpoint(function, policy=_is_worth_saving, prevent_cse=False)

    def differentiated(*values: Any) -> tuple[list[Any], list[Any]]:
        results = function(*values)
        moved[:] = _having_tangents(results)
        return [results[n] for n in moved], results

    def forward() -> tuple[list[Any], Any]:
        _, linear, results = jax.linearize(
            differentiated, *(primals[n] for n in moving), has_aux=True
        )
        return results, linear

    results, linear = fused(forward, options)
    changes = fused(lambda: linear(*(tangents[n] for n in moving)), options)
    zeros = [ad.Zero(aval.to_tangent_aval()) for aval in jaxpr.out_avals]
    return results, _spread(changes, moved, zeros)


def _transpose(
    cotangents: Sequence[Any], *operands: Any, jaxpr: Any, options: JitOptions | None
) -> list[Any]:
    linear = [n for n, x in enumerate(operands) if ad.is_undefined_primal(x)]
    live = [n for n, x in enumerate(cotangents) if not isinstance(x, ad.Zero)]
    function = _of_some(jaxpr, operands, linear)

    def live_results(*values: Any) -> list[Any]:
        results = function(*values)
        return [results[n] for n in live]

    def backward() -> Any:
        transposed = jax.linear_transpose(live_results, *(operands[n].aval for n in linear))
        return transposed([cotangents[n] for n in live])

    return _spread(fused(backward, options), linear, [None] * len(operands))


def _being_mapped(values: Sequence[Any]) -> list[int]:
    """Under `vmap`, the positions of the values that differ along its axis."""
    found: list[int] = []
    witness = jax.custom_batching.custom_vmap(lambda *_: ())

    @witness.def_vmap
    def note(size: int, are_mapped: Sequence[bool], *_: Any) -> tuple[tuple[()], tuple[()]]:
        found[:] = [n for n, is_mapped in enumerate(are_mapped) if is_mapped]
        return (), ()

    witness(*values)
    return found


def _batch(
    axis: Any,
    operands: Sequence[Any],
    dims: Sequence[Any],
    *,
    jaxpr: Any,
    options: JitOptions | None,
) -> tuple[list[Any], list[int | None]]:
    def sample(*values: Any) -> tuple[dict[int, Any], dict[int, Any]]:
        results = dict(enumerate(core.jaxpr_as_fun(jaxpr)(*values)))
        return {n: results.pop(n) for n in _being_mapped([*results.values()])}, results

    batched = jax.vmap(sample, tuple(dims), (0, None), axis.name, axis.size, axis.spmd_name)
    mapped, same = fused(lambda: batched(*operands), options)
    results, positions = mapped | same, range(len(jaxpr.out_avals))
    return [results[n] for n in positions], [0 if n in mapped else None for n in positions]


def _prune(used_results: list[bool], *rest: Any) -> tuple[list[bool], Any]:
    equation = rest[-1]  # newer JAX first says which refs are live, and there are none
    closed = equation.params["jaxpr"]
    if not any(used_results) and not equation.effects:
        return [False] * len(equation.invars), None
    jaxpr: Any
    jaxpr, used = partial_eval.dce_jaxpr(closed.jaxpr, used_results)
    if not isinstance(jaxpr, core.ClosedJaxpr):  # in newer JAX, every jaxpr has its constants
        jaxpr = core.ClosedJaxpr(jaxpr, closed.consts)
    return used, equation.replace(
        invars=[x for x, is_used in zip(equation.invars, used, strict=True) if is_used],
        outvars=[x for x, is_used in zip(equation.outvars, used_results, strict=True) if is_used],
        params={**equation.params, "jaxpr": jaxpr},
        effects=jaxpr.effects,
    )


def _checkify(*arguments: Any, jaxpr: Any, options: JitOptions | None) -> Any:
    """Checks go between the equations, so XLA computes a checked function."""
    first = len(arguments) - len(jaxpr.in_avals)
    *context, error, enabled = arguments[:first]  # newer JAX has the context
    return private_jax.checkify.checkify_jaxpr(*context, jaxpr, enabled, error, *arguments[first:])


ad.primitive_jvps[fused_p] = _jvp
ad.primitive_transposes[fused_p] = _transpose
batching.fancy_primitive_batchers[fused_p] = _batch
partial_eval.dce_rules[fused_p] = _prune
if private_jax.checkify:
    private_jax.checkify.error_checks[fused_p] = _checkify
