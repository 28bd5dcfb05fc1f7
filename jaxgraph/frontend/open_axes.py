"""Sizes for an imported model's open axes, and the model traced at them."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxgraph import reference
from jaxgraph.graph import Graph, GraphError, Shape, Tensor
from jaxgraph.graph.errors import blame, suggest
from jaxgraph.graph.limits import MAX_DIM
from jaxgraph.graph.model import Axes, Known
from jaxgraph.graph.subgraphs import upstream
from jaxgraph.graph.templates import NeedsInput, require_declared


def open_axes(graph: Graph) -> list[str]:
    return list(
        dict.fromkeys(a for axes in graph.axes.values() for a in axes if isinstance(a, str))
    )


def shape_of(axes: Axes) -> Shape:
    return tuple(-1 if isinstance(axis, str) else axis for axis in axes)


def with_dims(graph: Graph, dims: Mapping[str, int]) -> Graph:
    """`graph` with these open axes fixed, and any that is named as their sum, like `past + 1`."""
    names = dict.fromkeys(term for name in open_axes(graph) for term in (name, *_terms(name)))
    for name, size in dims.items():
        if name not in names:
            listed = f"its open axes are: {', '.join(open_axes(graph)) or 'none'}"
            raise GraphError(
                f"the model has no open axis {name!r}", hint=suggest(name, names) or listed
            )
        if not isinstance(size, int | np.integer) or not 0 <= size <= MAX_DIM:
            raise GraphError(f"the size of axis {name} is {size!r}", hint=f"give 0 to {MAX_DIM}")
    axes = {i: tuple(_size(axis, dims) for axis in each) for i, each in graph.axes.items()}
    inputs = (t.with_shape(shape_of(axes[t.id])) if t.id in axes else t for t in graph.inputs)
    return replace(graph, axes=axes, inputs=tuple(inputs))


def dims_of(graph: Graph, shapes: Mapping[int, Shape]) -> dict[str, int]:
    """The sizes that inputs of these shapes give to open axes."""
    require_declared(graph, shapes)
    pairs = (zip(graph.axes.get(i, ()), shape, strict=False) for i, shape in shapes.items())
    return {axis: size for each in pairs for axis, size in each if isinstance(axis, str)}


def traced(
    graph: Graph, shapes: Mapping[int, Shape], values: Mapping[int, Any] | None = None
) -> Graph:
    """A plain graph for these inputs. It carries the `values` that its shapes depend on.

    An input that has no entry in `shapes` takes its sizes from axes of the same name.
    """
    values = values or {}
    given = {i: shape for i, shape in shapes.items() if min(shape, default=0) >= 0}
    with blame(source=graph.source):
        others = {i: axes for i, axes in graph.axes.items() if i not in given}
        sized = with_dims(graph, dims_of(graph, given))
        graph = replace(graph, axes={**graph.axes, **{i: sized.axes[i] for i in others}})
        own = {i for i, weight in graph.values.items() if values.get(i, weight) is weight}
        wanted = {t.id: given.get(t.id, t.shape) for t in sized.inputs if t.id not in own}
        return _answered(graph, wanted, values)


def _answered(graph: Graph, shapes: Mapping[int, Shape], values: Mapping[int, Any]) -> Graph:
    """Trace until no further value is asked for. The reference runs the probes."""
    used, known = dict[int, Any](), dict[str, Any]()

    def value_of(tensor: Tensor) -> Any:
        if tensor.id not in values:
            raise NeedsInput(tensor)
        return used.setdefault(tensor.id, np.asarray(values[tensor.id], tensor.dtype.numpy))

    while True:
        try:
            result = trace_at(graph, shapes, known)
        except NeedsInput as needed:
            known[needed.tensor.name] = value_of(needed.tensor)
            continue
        if not result.is_probe:
            return replace(result, values={**result.values, **used})
        probe = upstream(result, result.outputs[: len(result.asked)])
        arrays = {t.id: value_of(t) for t in probe.inputs if t.id not in probe.values}
        results = reference.run(probe, {**probe.values, **arrays})
        known |= {t.name: results[t.id] for t in probe.outputs}


def trace_at(
    graph: Graph, shapes: Mapping[int, Shape], known: Known, kept: Sequence[Tensor] = ()
) -> Graph:
    """As `Template.trace`, for shapes that are yet to be checked. The result takes no others."""
    assert graph.template
    with blame(source=graph.source):
        _require_sizes(graph, shapes)
        require_declared(graph, shapes)
        result = graph.template.trace(shapes, known, kept)
    axes = {t.id: t.shape for t in result.inputs}
    return replace(result, axes=axes, fpmath=graph.fpmath, source=graph.source)


def _require_sizes(graph: Graph, shapes: Mapping[int, Shape]) -> None:
    unsized = [t for t in graph.inputs if min(shapes.get(t.id, ()), default=0) < 0]
    if rankless := [t for t in unsized if t.id not in graph.axes]:
        hint = f"give the input itself, or its shape, as in --in-shapes={rankless[0].id}:2x64"
        raise GraphError(f"the model declares no shape for input {rankless[0].label}", hint=hint)
    if names := open_axes(replace(graph, axes={t.id: graph.axes[t.id] for t in unsized})):
        terms = dict.fromkeys(x for name in names for x in _terms(name) if not x.isdecimal())
        options = " ".join(f"--dim {name}=N" for name in terms)
        raise GraphError(
            f"these open axes have no size: {', '.join(terms)}",
            hint=f"give the inputs (-i FILE), or {options}; in Python, load takes dims={{...}}",
        )


def _terms(name: str) -> list[str]:
    return [term.strip() for term in name.split("+")]


def _size(axis: int | str, dims: Mapping[str, int]) -> int | str:
    if isinstance(axis, int):
        return axis
    terms = [axis] if axis in dims else _terms(axis)
    if all(term in dims or term.isdecimal() for term in terms):
        return sum(operator.index(dims[term]) if term in dims else int(term) for term in terms)
    return axis
