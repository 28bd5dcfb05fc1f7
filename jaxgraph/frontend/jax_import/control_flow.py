"""Loops, branches and checkpoints: where their bodies are, and how to run them with other ones."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax.numpy as jnp
from jax import lax

Function: TypeAlias = Callable[..., Sequence[Any]]  # on JAX's own values


@dataclass(frozen=True)
class ControlFlow:
    jaxprs: Sequence[Any]
    invariants: Sequence[range]  # as in `Equation`
    run: Callable[[Sequence[Function], Sequence[Any]], Sequence[Any]]  # on bodies and operands
    repeats: int = 1


def control_flow(equation: Any) -> ControlFlow | None:
    describe = _PRIMITIVES.get(equation.primitive.name)
    return describe(equation.params) if describe else None


def _scan(params: Mapping[str, Any]) -> ControlFlow:
    if "ft_in" in params:  # from JAX 0.11 on
        groups = params["ft_in"].update(range(len(params["jaxpr"].in_avals))).unpack()
        constants, carried, _ = (len(list(group)) for group in groups)
    else:
        constants, carried = params["num_consts"], params["num_carry"]

    def run(bodies: Sequence[Function], operands: Sequence[Any]) -> Sequence[Any]:
        def step(carry: list[Any], xs: list[Any]) -> tuple[list[Any], list[Any]]:
            results = list(bodies[0](*carry, *map(_from_bits, xs, operands[first_stacked:])))
            return results[:carried], list(map(_as_bits, results[carried:]))

        first_stacked = constants + carried
        xs = list(map(_as_bits, operands[first_stacked:]))
        options = {name: params[name] for name in ("length", "reverse", "unroll")}
        carry, ys = lax.scan(step, list(operands[constants:first_stacked]), xs, **options)
        return [*carry, *map(_from_bits, ys, params["jaxpr"].out_avals[carried:])]

    return ControlFlow([params["jaxpr"]], [range(constants)], run, params["length"])


def _as_bits(x: Any) -> Any:
    """On the CPU, XLA would widen all of a bf16 array to take or put one slice."""
    return lax.bitcast_convert_type(x, jnp.int16) if x.dtype == jnp.bfloat16 else x


def _from_bits(x: Any, like: Any) -> Any:
    return lax.bitcast_convert_type(x, like.dtype) if like.dtype == jnp.bfloat16 else x


def _while(params: Mapping[str, Any]) -> ControlFlow:
    first, constants = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

    def run(bodies: Sequence[Function], operands: Sequence[Any]) -> Sequence[Any]:
        condition, body = bodies

        def step(carry: list[Any]) -> list[Any]:
            results = list(body(*carry))
            if not params["cond_jaxpr"].out_avals[0].shape:
                return results
            (goes_on,) = condition(*carry)  # under vmap, each sample stops in its own time
            return [_where(goes_on, *pair) for pair in zip(results, carry, strict=True)]

        start = list(operands[constants:])
        return lax.while_loop(lambda carry: condition(*carry)[0].any(), step, start)

    jaxprs = params["cond_jaxpr"], params["body_jaxpr"]
    return ControlFlow(jaxprs, [range(first), range(first, constants)], run)


def _where(leading: Any, new: Any, old: Any) -> Any:
    return lax.select(lax.broadcast_in_dim(leading, jnp.shape(new), range(leading.ndim)), new, old)


def _cond(params: Mapping[str, Any]) -> ControlFlow | None:
    if params.get("branches_platforms"):  # only one of these can be lowered
        return None
    branches = params["branches"]

    def run(bodies: Sequence[Function], operands: Sequence[Any]) -> Sequence[Any]:
        return list(lax.switch(operands[0], bodies, *operands[1:]))

    return ControlFlow(branches, [range(0)] * len(branches), run)


def _checkpoint(params: Mapping[str, Any]) -> ControlFlow:
    """In a gradient it stays apart, or what it recomputes to save memory would be shared again."""

    def run(bodies: Sequence[Function], operands: Sequence[Any]) -> Sequence[Any]:
        return bodies[0](*lax.optimization_barrier(operands))

    return ControlFlow([params["jaxpr"]], [range(0)], run)


def stays_apart(equation: Any) -> bool:
    return bool(equation.params.get("differentiated") and equation.params.get("prevent_cse"))


_PRIMITIVES: Mapping[str, Callable[[Mapping[str, Any]], ControlFlow | None]] = {
    "scan": _scan,
    "while": _while,
    "cond": _cond,
    "remat2": _checkpoint,
}
