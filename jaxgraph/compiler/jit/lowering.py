"""Lower a jaxpr for the CPU: import it, plan it, and trace the plan in its place."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import mlir

from jaxgraph.compiler.cache.disk import NO_CACHE
from jaxgraph.compiler.devices import find_device
from jaxgraph.compiler.execution.constants import Constants
from jaxgraph.compiler.jit import lifetimes
from jaxgraph.compiler.options import Options
from jaxgraph.compiler.planning.bodies import PlannedBody, may_gain
from jaxgraph.compiler.planning.plan import plan_body
from jaxgraph.frontend.jax_import import values
from jaxgraph.frontend.jax_import.importer import import_jaxpr
from jaxgraph.kernels.backends import backend_for
from jaxgraph.kernels.step import generated_code, uncached

_LEAST_FOLDED_BYTES = 1 << 16  # of closed-over arrays; less is quicker to pack in every call


def lower(
    context: Any, operands: Sequence[Any], jaxpr: Any, options: Options, donors: Mapping[int, int]
) -> Any:
    """`donors` has, by the number of a result, that of the operand whose buffer it will get."""
    function = core.jaxpr_as_fun(jaxpr)
    with (
        # The user's strictness is about the user's code, which has been traced by now.
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        backend_for(find_device("cpu")).compiling_ahead(uncached),
    ):
        is_local = _stays_in_this_process_on_one_device(context.module_context)
        if is_local and (may_gain(body := import_jaxpr(jaxpr)) or options.extensions):
            planned = plan_body(body, 0, options, donors)
            if planned.is_worthwhile or options.extensions:
                codes = generated_code([*planned.folded, *planned.steps])
                context.module_context.add_keepalive(lifetimes.lease(codes))
                function = _on_jax_values(planned, jaxpr)
        return mlir.lower_fun(function)(context, *operands)


def _stays_in_this_process_on_one_device(module: Any) -> bool:
    """An export could not find our kernels again, and XLA cannot divide one among devices."""
    axes = module.axis_context
    is_whole = isinstance(axes, mlir.ShardingContext) and axes.num_devices == 1
    return is_whole and not module.lowering_parameters.for_export


def _on_jax_values(planned: PlannedBody, jaxpr: Any) -> Callable[..., Sequence[Any]]:
    known = _folded_ahead(planned)

    def function(*operands: Any) -> Sequence[Any]:
        results = planned.bind((), known)(*map(values.stored, operands, jaxpr.in_avals))
        return list(map(values.restored, results, jaxpr.out_avals))

    return function


def _folded_ahead(planned: PlannedBody) -> dict[int, jax.Array]:
    """What follows from closed-over weights, such as their packed form, is computed once, now."""
    graph = planned.body.graph
    if sum(array.nbytes for array in graph.values.values()) < _LEAST_FOLDED_BYTES:
        return {}
    derived = set(graph.values)
    for step in planned.folded:
        if any(t.id in derived for t in step.inputs):
            derived.update(t.id for t in step.outputs)
    derived -= graph.values.keys()
    wanted = {t.id: t for step in planned.steps for t in step.inputs if t.id in derived}
    if not wanted:
        return {}
    with jax.core.eval_context(), jax.transfer_guard("allow"):
        constants = Constants(planned.carried, find_device("cpu"))
        arrays = constants.fold(planned.folded, planned.orders, [*wanted.values()], NO_CACHE)
    return dict(zip(wanted, arrays, strict=True))
