"""Check a caller's arrays against a graph's inputs."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxgraph.frontend import infer
from jaxgraph.frontend.open_axes import traced
from jaxgraph.graph import Graph, GraphError, Shape, Tensor
from jaxgraph.graph.errors import blame, suggest
from jaxgraph.graph.templates import require_declared
from jaxgraph.ops import storage

# By tensor id, by name, or by a builder's `Value`. `Any`, since a mapping's keys are invariant.
Arguments = Mapping[Any, Any]
Results = dict[Any, jax.Array]

_MOST_LISTED = 12


def accept(
    graph: Graph, expected: Sequence[Tensor], given: Arguments
) -> tuple[dict[int, jax.Array], dict[int, Shape]]:
    """The arrays in storage form and their logical shapes, both by tensor id."""
    values = by_id(graph, given, expected)
    arrays, shapes = {}, {}
    with blame(source=graph.source):
        if missing := [t for t in expected if t.id not in values]:
            subject = "input {} is" if len(missing) == 1 else "inputs {} are"
            raise GraphError(f"{subject.format(listing(missing))} missing")
        for tensor in expected:
            array = _typed(as_array(values[tensor.id], tensor), tensor)
            arrays[tensor.id] = storage.to_storage(array, tensor.dtype)
            shapes[tensor.id] = array.shape
    return arrays, shapes


def by_id(
    graph: Graph, given: Arguments, expected: Sequence[Tensor] | None = None
) -> dict[int, Any]:
    """`given` with tensor ids for keys. Each must be one of `expected`, or else any input."""
    expected = graph.inputs if expected is None else expected
    wanted, values = {t.id for t in expected}, {}
    with blame(source=graph.source):
        if not isinstance(given, Mapping):
            raise GraphError(
                f"inputs come as a dict, by tensor id or name, not as {type(given).__name__}",
                hint=f"the inputs are: {listing(expected)}",
            )
        for key, value in given.items():
            tensor = graph.find(key, graph.inputs)
            if tensor is None or tensor.id not in wanted:
                if tensor in graph.inputs:
                    raise GraphError(f"input {tensor.label} was given as a constant already")
                closest = suggest(str(key), (t.name for t in expected if t.name))
                hint = closest or f"the inputs are: {listing(expected)}"
                raise GraphError(f"{key!r} is not an input", hint=hint)
            if tensor.id in values:
                raise GraphError(f"input {tensor.label} is given twice")
            values[tensor.id] = value
    return values


def listing(tensors: Sequence[Tensor]) -> str:
    shown = ", ".join(f"{t.label} ({t.type})" for t in tensors[:_MOST_LISTED]) or "none"
    more = len(tensors) - _MOST_LISTED
    return f"{shown} and {more} more" if more > 0 else shown


def output_names(graph: Graph, keys: Iterable[Any]) -> dict[int, str]:
    """Outputs go by name if all inputs did, and each has a name of its own. Else this is empty."""
    names = {t.id: t.name for t in graph.outputs if t.name}
    types = {type(key) for key in keys}
    by_name = types == {str} if types else all(t.id in graph.values for t in graph.inputs)
    return names if by_name and len(set(names.values())) == len(graph.outputs) else {}


def renamed(outputs: Results, names: Mapping[int, str]) -> Results:
    return {names[i]: array for i, array in outputs.items()} if names else outputs


def at_shapes(
    graph: Graph, shapes: Mapping[int, Shape], values: Mapping[int, Any] | None = None
) -> Graph:
    """`graph` for inputs of these shapes. An error names those that differ from its own.

    An imported model may need the `values` of inputs too, and then carries those that it used.
    """
    if graph.template:
        return traced(graph, shapes, values)
    require_declared(graph, shapes)
    changed = [t for t in graph.inputs if shapes[t.id] != t.shape]
    if not changed:
        return graph if all(t.known for t in graph.inputs) else infer(graph)
    try:
        return infer(graph, {t.id: shapes[t.id] for t in changed})
    except GraphError as error:
        differences = (
            f"input {t.label} has shape {list(shapes[t.id])}, and is declared as {t.type}"
            for t in changed[:_MOST_LISTED]
        )
        error.cause = f"{error.cause} ({'; '.join(differences)})"
        raise


def as_array(value: Any, tensor: Tensor) -> Any:
    """A NumPy or JAX array of the type that `value` has, sharing its memory if it can."""
    if isinstance(value, jax.Array):
        return value
    try:
        if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
            return _from_dlpack(value)
        if isinstance(value, bool | int | float | list | tuple):
            return exactly_as(np.asarray(value), tensor.dtype.numpy)
        return np.asarray(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise GraphError(f"input {tensor.label} is no usable array: {error}") from error


def exactly_as(array: Any, dtype: np.dtype[Any]) -> Any:
    """`array` in `dtype` if that changes none of its values, and otherwise as it is."""
    if array.dtype == dtype or array.dtype.kind in "cmMOSU":
        return array
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
        kept = (converted.astype(array.dtype) == array) & ((converted < 0) == (array < 0))
        both_nan = (converted != converted) & (array != array)
    return converted if np.all(kept | both_nan) else array


def _from_dlpack(value: Any) -> Any:
    if getattr(value, "requires_grad", False):
        value = value.detach()
    try:
        return np.from_dlpack(value)
    except (BufferError, RuntimeError):  # a type that NumPy lacks, or memory that it cannot reach
        with jax.enable_x64(True):  # or JAX would narrow it
            array = jax.dlpack.from_dlpack(value)
        return np.asarray(array) if array.device.platform == "cpu" else array


def _typed(array: Any, tensor: Tensor) -> Any:
    wanted = tensor.dtype.numpy
    if array.dtype == wanted:
        return array
    hint = f"convert it with .astype({wanted.name!r})"
    if wanted == np.int64 and isinstance(array, jax.Array):
        hint = "JAX cuts int64 to 32 bits unless x64 is on: pass a NumPy array, and do not trace it"
    raise GraphError(
        f"input {tensor.label} is {array.dtype}, but the graph declares {tensor.dtype}", hint=hint
    )
