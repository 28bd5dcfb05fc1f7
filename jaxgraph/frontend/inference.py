"""Validate ops and infer their shapes, by tracing their lowerings."""

import functools
import itertools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax

from jaxgraph.frontend.open_axes import traced
from jaxgraph.graph import UNKNOWN, Attr, FpMath, Graph, GraphError, Op, Shape, Tensor
from jaxgraph.graph.errors import blame
from jaxgraph.graph.limits import check_size
from jaxgraph.ops import OpDef, definition, lower_op, storage, traits_of
from jaxgraph.ops.attributes import spatial_axes

# Lists that files leave empty, or write with 12 entries, when every entry is this value.
_NEUTRAL_ENTRY = {"pads_begin": 0, "pads_end": 0, "output_padding": 0, "dilations": 1}


def infer(
    graph: Graph, shapes: Mapping[int, Sequence[int]] | None = None, *, fit_scales: bool = False
) -> Graph:
    """`graph` validated, with new `shapes` for some inputs and every other shape inferred.

    Tensors keep their memory order. With `fit_scales`, per-channel scales are repeated or cut to
    their axis and zero points padded or cut, as benchdnn does.
    """
    if graph.template:
        return traced(graph, {i: checked_shape(shape) for i, shape in (shapes or {}).items()})
    with blame(source=graph.source):
        inputs = {t.id: t for t in graph.inputs}
        for tensor_id, shape in (shapes or {}).items():
            if tensor_id not in inputs:
                raise GraphError(
                    f"tensor {tensor_id} is not an input", hint=f"the inputs are {list(inputs)}"
                )
            inputs[tensor_id] = inputs[tensor_id].with_shape(checked_shape(shape))
        for tensor in inputs.values():
            if not tensor.known:
                raise GraphError(
                    f"the shape of input tensor {tensor.id} is unknown",
                    hint=f"give it, as in --in-shapes={tensor.id}:2x64",
                )
    return infer_known(replace(graph, inputs=tuple(inputs.values())), fit_scales=fit_scales)


def infer_known(graph: Graph, *, fit_scales: bool = False) -> Graph:
    """As `infer`, but what depends on an input of unknown shape stays unknown."""
    if graph.template:
        return graph
    tensors = {t.id: t for t in graph.inputs}
    ops = []
    with blame(source=graph.source):
        for tensor in graph.inputs:
            check_size(tensor)
        for op in graph.ops:
            op = replace(op, inputs=tuple(tensors[t.id] for t in op.inputs))
            op = infer_op(op, fit_scales=fit_scales)
            tensors |= {t.id: t for t in op.outputs}
            ops.append(op)
    return replace(graph, ops=tuple(ops), outputs=tuple(tensors[t.id] for t in graph.outputs))


def infer_op(op: Op, *, fit_scales: bool = False) -> Op:
    """`op` validated, with complete attributes and the shapes of its outputs."""
    with blame(op=op):
        kind = definition(op.kind)
        kind.check_counts(op)
        kind.check_types(op)
        op = replace(op, attrs=kind.complete(op.attrs))
        if not all(t.known for t in op.inputs):
            return op
        op = replace(op, attrs=_fitted_attrs(op, fit_scales))
        shapes = _trace(kind, _anonymous(op), tuple(_without_values(op).items()))
        outputs = tuple(t.with_shape(shape) for t, shape in zip(op.outputs, shapes, strict=True))
        for tensor in outputs:
            check_size(tensor)
        return replace(op, outputs=outputs)


def checked_shape(shape: Sequence[int]) -> Shape:
    try:
        sizes = tuple(map(operator.index, shape))
    except TypeError:
        raise GraphError(f"a shape is a sequence of integers, not {shape!r}") from None
    if min(sizes, default=0) < 0:
        raise GraphError(f"the shape {list(sizes)} has a negative dimension")
    return sizes


def _fitted_attrs(op: Op, fit_scales: bool) -> dict[str, Any]:
    """The attributes whose length or value follows from the first input's shape."""
    if not op.inputs:
        return dict(op.attrs)
    attrs, x, traits = dict(op.attrs), op.inputs[0], traits_of(op)
    if "auto_pad" in attrs:
        for name, neutral in _NEUTRAL_ENTRY.items():
            if name in attrs and set(attrs[name]) <= {neutral}:
                attrs[name] = (neutral,) * (x.rank - 2)
        for name in ("dst_shape", "src_shape"):
            if attrs.get(name):  # a gradient's batch size follows dy
                attrs[name] = (*x.shape[:1], *attrs[name][1:])
    if traits.family == "interpolate" and traits.gradient_of:
        dy = op.inputs[1]  # oneDNN goes by this, whatever the attributes say
        sizes = tuple(dy.shape[axis] for axis in spatial_axes(dy.rank, attrs["data_format"]))
        attrs |= {"sizes": sizes, "scales": ()}
    per_channel = traits.has_static_scales and attrs["qtype"] == "per_channel"
    if fit_scales and per_channel and -x.rank <= attrs["axis"] < x.rank:
        channels = x.shape[attrs["axis"]]
        attrs["scales"] = tuple(itertools.islice(itertools.cycle(attrs["scales"]), channels))
        if attrs["zps"]:
            attrs["zps"] = (attrs["zps"] + (0,) * channels)[:channels]
    return attrs


def _without_values(op: Op) -> Mapping[str, Any]:
    """Its attributes. Layers differ in their scales and zero points, of which only 0 matters."""
    if not traits_of(op).has_static_scales:
        return op.attrs
    scales, zeros = op.attrs["scales"], op.attrs["zps"]
    plain = {
        "scales": (float(0 not in scales),) * len(scales),
        "zps": (int(any(zeros)),) * len(zeros),
    }
    return {**op.attrs, **plain}


def _anonymous(op: Op) -> Op:
    """The op without ids, strides or attributes, so that equal layers are traced once."""
    inputs = tuple(Tensor(0, t.dtype, t.shape) for t in op.inputs)
    outputs = tuple(Tensor(0, t.dtype, UNKNOWN) for t in op.outputs)
    return Op(0, op.kind, inputs, outputs)


@functools.lru_cache(maxsize=4096)
def _trace(kind: OpDef, op: Op, attrs: tuple[tuple[str, Attr], ...]) -> tuple[Shape, ...]:
    """The attributes come apart because they are no part of an op's hash."""
    op = replace(op, attrs=dict(attrs))
    try:
        results = jax.eval_shape(
            lambda *operands: lower_op(op, operands, FpMath()), *map(storage.spec, op.inputs)
        )
    except (TypeError, ValueError, IndexError, ArithmeticError) as error:
        # The lowerings word the likely mistakes themselves; JAX's words will do for the rest.
        raise GraphError(f"{kind.kind} cannot take these inputs: {error}") from error
    pairs = zip(results, op.outputs, strict=True)
    return tuple(storage.logical_shape(result.shape, t.dtype) for result, t in pairs)
