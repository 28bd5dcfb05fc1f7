"""The primitive that calls a jaxpr through a graph."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import jax
from jax.extend import core
from jax.interpreters import mlir

from jaxgraph.compiler.jit.donation import donors
from jaxgraph.compiler.jit.lowering import lower
from jaxgraph.compiler.options import Options
from jaxgraph.frontend.jax_import.importer import FUSED
from jaxgraph.frontend.jax_import.values import has_tensors_alone

Result = TypeVar("Result")


@dataclass(frozen=True, eq=False, repr=False)
class JitOptions:
    """A primitive's parameters must be hashable. None stands for the defaults."""

    chosen: Options
    updates: Mapping[int, int] = field(default_factory=dict)  # a result's donor, by their numbers


fused_p = core.Primitive(FUSED)
fused_p.multiple_results = True


def fused(
    thunk: Callable[[], Result], options: JitOptions | None, donated: Sequence[Any] = ()
) -> Result:
    """Trace `thunk`, and call it as one primitive, on the tracers that it closes over."""
    closed, structure = jax.make_jaxpr(thunk, return_shape=True)()
    jaxpr, constants = closed.jaxpr, closed.consts
    if has_tensors_alone(closed) and all(map(mlir.lowerable_effects.contains, closed.effects)):
        results = _bind(jaxpr, dict(zip(jaxpr.constvars, constants, strict=True)), options, donated)
    else:
        results = jax.core.eval_jaxpr(jaxpr, constants)
    result: Result = jax.tree.unflatten(jax.tree.structure(structure), results)
    return result


def _bind(
    jaxpr: Any, given: dict[Any, Any], options: JitOptions | None, donated: Sequence[Any]
) -> list[Any]:
    """A result that is an operand passes the primitive by, so that JAX sees that it is no copy."""
    traced = {var: x for var, x in given.items() if isinstance(x, jax.core.Tracer)}
    arrays = {var: x for var, x in given.items() if var not in traced}
    passed = [not isinstance(atom, core.Literal) and atom in traced for atom in jaxpr.outvars]
    made = [atom for atom, is_passed in zip(jaxpr.outvars, passed, strict=True) if not is_passed]
    debug_info = jaxpr.debug_info.with_unknown_names()
    inner = core.Jaxpr(list(arrays), list(traced), made, jaxpr.eqns, jaxpr.effects, debug_info)
    closed = core.ClosedJaxpr(inner, list(arrays.values()))
    if donated or (options and options.updates):  # a transformation has other operands
        updates = _updates(jaxpr.outvars, passed, traced, donated)
        options = JitOptions(options.chosen if options else Options(), updates)
    results = iter(fused_p.bind(*traced.values(), jaxpr=closed, options=options))
    pairs = zip(jaxpr.outvars, passed, strict=True)
    return [traced[atom] if is_passed else next(results) for atom, is_passed in pairs]


def _updates(
    results: Sequence[Any], passed: Sequence[bool], traced: dict[Any, Any], donated: Sequence[Any]
) -> dict[int, int]:
    numbers = {variable: n for n, variable in enumerate(traced)}
    variables = {id(x): variable for variable, x in traced.items()}
    given = [variables[id(x)] for x in donated if id(x) in variables]
    found = zip(donors([atom.aval for atom in results], given), passed, strict=True)
    own = [donor for donor, is_passed in found if not is_passed]
    return {n: numbers[donor] for n, donor in enumerate(own) if donor is not None}


def _evaluate(*operands: Any, jaxpr: Any, options: JitOptions | None) -> Sequence[Any]:
    return list(core.jaxpr_as_fun(jaxpr)(*operands))


def _types(*operands: Any, jaxpr: Any, options: JitOptions | None) -> tuple[Any, Any]:
    return jaxpr.out_avals, jaxpr.effects


def _lower_for_cpu(context: Any, *operands: Any, jaxpr: Any, options: JitOptions | None) -> Any:
    options = options or JitOptions(Options())
    return lower(context, operands, jaxpr, options.chosen, options.updates)


fused_p.def_impl(_evaluate)
fused_p.def_effectful_abstract_eval(_types)
mlir.register_lowering(fused_p, mlir.lower_fun(_evaluate))
mlir.register_lowering(fused_p, _lower_for_cpu, platform="cpu")
