"""`from_jax`: a function and its arguments as a graph with named ports."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxgraph.frontend.jax_import import values
from jaxgraph.frontend.jax_import.importer import import_jaxpr
from jaxgraph.frontend.jax_import.original import JaxFunction
from jaxgraph.graph import Graph, GraphError, Op, Tensor
from jaxgraph.graph.editing import fresh_ids
from jaxgraph.graph.names import with_names
from jaxgraph.ops.opaque import Body


def from_jax(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Graph:
    """The graph of `function(*args, **kwargs)`, for `bench`, `check`, `explain` and `save`.

    Each array among the arguments is an input, named by its place, as in `params.dense.kernel`.
    The graph carries its value as an example, unless it is a `jax.ShapeDtypeStruct`. Any other
    argument, such as a flag or a Python number, is fixed. Arrays that the function closes over
    are constants. The outputs are the leaves of the result, in order.
    """
    source = getattr(function, "__name__", type(function).__name__)
    paths, tree = jax.tree.flatten_with_path((args, kwargs))
    leaves = [leaf for _, leaf in paths]
    traced = [
        n for n, leaf in enumerate(leaves) if hasattr(leaf, "shape") and hasattr(leaf, "dtype")
    ]

    def on_arrays(*arrays: Any) -> Any:
        given = dict(zip(traced, arrays, strict=True))
        args, kwargs = jax.tree.unflatten(
            tree, [given.get(n, leaf) for n, leaf in enumerate(leaves)]
        )
        return function(*args, **kwargs)

    closed, result = jax.make_jaxpr(on_arrays, return_shape=True)(*(leaves[n] for n in traced))
    if not values.has_tensors_alone(closed) or any(
        isinstance(x, jax.core.Tracer) for x in closed.consts
    ):
        raise GraphError(
            "a graph holds no refs, tracers, arrays on a mesh, symbolic shapes or exotic types",
            hint="jaxgraph.jit takes such a function, and leaves it to XLA",
            source=source,
        )
    parameters = _parameter_names(function, len(args))
    names = [_input_name(paths[n][0], parameters) for n in traced]
    body = import_jaxpr(closed, names, locate=True)
    if not body.results:
        raise GraphError("the function returns no array", source=source)
    outputs = [_joined("output", path) for path, _ in jax.tree.flatten_with_path(result)[0]]
    graph = with_outputs(body, outputs)
    examples = {
        tensor.id: np.asarray(values.logical(leaves[n], aval), tensor.dtype.numpy)
        for n, tensor, aval in zip(traced, graph.inputs, closed.in_avals, strict=False)
        if not isinstance(leaves[n], jax.ShapeDtypeStruct | jax.core.Tracer)
    }
    graph = replace(graph, values={**graph.values, **examples}, source=source)
    if closed.effects:  # which a check must not repeat
        return graph
    return replace(graph, function=JaxFunction(on_arrays, closed.in_avals, graph))


def _parameter_names(function: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    named = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [*named, *(f"arg{n}" for n in range(len(named), count))]


def _input_name(path: Sequence[Any], parameters: Sequence[str]) -> str:
    group, argument, *inside = path
    return _joined(argument.key if group.idx else parameters[argument.idx], inside)


def _joined(first: str, path: Sequence[Any]) -> str:
    return ".".join(
        filter(None, [first, jax.tree_util.keystr((*path,), simple=True, separator=".")])
    )


def with_outputs(body: Body, names: Sequence[str]) -> Graph:
    """Each result as an output of its own. The mark of the last effect, if any, follows them."""
    graph, (op_ids, tensor_ids) = body.graph, fresh_ids(body.graph)
    unclaimed, copies, outputs = {t.id: t for t in graph.outputs}, [], list[Tensor]()
    for result in body.results:
        if not unclaimed.pop(result.id, None):
            copy = Tensor(next(tensor_ids), result.dtype, result.shape)
            copies.append(Op(next(op_ids), "Reorder", (result,), (copy,), name="copy"))
            result = copy
        outputs.append(result)
    outputs += unclaimed.values()
    named = dict(zip((t.id for t in outputs), [*names, "effects"], strict=False))
    ops = tuple(with_names(op, named) for op in (*graph.ops, *copies))
    return replace(graph, ops=ops, outputs=tuple(replace(t, name=named[t.id]) for t in outputs))
