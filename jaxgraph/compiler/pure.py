"""A graph as a plain JAX function."""

from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp

from jaxgraph.compiler import forks
from jaxgraph.compiler.arguments import (
    Arguments,
    Results,
    accept,
    at_shapes,
    by_id,
    output_names,
    renamed,
)
from jaxgraph.compiler.planning.tracing import trace
from jaxgraph.compiler.planning.xla_steps import xla_steps
from jaxgraph.graph import Graph, Tensor
from jaxgraph.ops import storage
from jaxgraph.passes.context import Context
from jaxgraph.passes.pipeline import optimize


def to_jax(graph: Graph) -> Callable[[Arguments], Results]:
    """`graph` as a function from a dict of its inputs to a dict of its outputs.

    A constant whose value the graph carries may be left out.

    It holds no generated kernel, so `jit`, `grad`, `vmap`, sharding and `export` all apply.
    """

    def function(inputs: Arguments) -> Results:
        forks.refuse_if_forked()
        given = graph.carried_constants | by_id(graph, inputs)
        arrays, shapes = accept(graph, graph.inputs, given)
        concrete = {i: x for i, x in given.items() if not isinstance(x, jax.core.Tracer)}
        shaped = at_shapes(graph, shapes, concrete)
        derived = [t for t in shaped.inputs if t.id not in arrays]  # while tracing a model
        arrays |= {t.id: storage.to_storage(shaped.values[t.id], t.dtype) for t in derived}

        def compute(arrays: Results) -> Results:
            values = {i: jnp.asarray(array) for i, array in arrays.items()}
            trace(xla_steps(optimize(shaped, Context())), values)
            return {t.id: storage.from_storage(values[t.id], t.dtype) for t in graph.outputs}

        if shardings := _explicit_shardings(arrays.values(), shaped.outputs):
            outputs = jax.sharding.auto_axes(compute, out_sharding=shardings)(arrays)
        else:
            outputs = compute(arrays)
        return renamed(outputs, output_names(graph, inputs))

    return function


def _explicit_shardings(
    inputs: Iterable[jax.Array], outputs: Sequence[Tensor]
) -> dict[int, jax.NamedSharding]:
    """On a mesh with explicit axes, XLA shards the inside, and we must say how each output lies.

    Its first axis is sharded like that of the first input of the same length; the rest are not.
    """
    sharded = [each for each in map(jax.typeof, inputs) if each.sharding.mesh.explicit_axes]
    if not sharded:
        return {}
    leading = {each.shape[:1]: each.sharding.spec[:1] for each in reversed(sharded)}
    mesh = sharded[0].sharding.mesh
    return {t.id: jax.NamedSharding(mesh, jax.P(*leading.get(t.shape[:1], ()))) for t in outputs}
