"""From a file, a parsed document or the name of a shipped case to a graph."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxgraph.frontend.inference import infer_known
from jaxgraph.frontend.spellings import modernize
from jaxgraph.graph import Graph, GraphError, Op, deserialize, onnx_files, value_files
from jaxgraph.graph.errors import blame
from jaxgraph.graph.shipped import find_case
from jaxgraph.ops import definition, traits_of
from jaxgraph.ops.attributes import spatial_axes

if TYPE_CHECKING:
    from onnx import ModelProto

Source = str | os.PathLike[str] | dict[str, Any]


def load(source: "Source | ModelProto", *, dims: Mapping[str, int] | None = None) -> Graph:
    """A sorted, validated graph, with the shape of every result inferred from the inputs.

    `source` is a path, a parsed JSON document, or the name of a shipped case. If the file leaves
    an input's shape unknown, so stays all that depends on it, until `infer` or a call gives one.
    A file that was saved with values finds them beside it; a parsed document has none.

    It may also be an ONNX model: a path that ends in `.onnx`, an `onnx.ModelProto`, or
    `hf:OWNER/NAME`. `dims` fixes the sizes of its open axes, by name. Others stay open.
    """
    if onnx_files.is_model(source):
        return load_onnx(source, dims or {})
    if dims:
        raise GraphError("dims is for the open axes of an ONNX model", hint="use infer")
    graph = parse(source)
    return infer_known(replace(graph, ops=tuple(map(_without_spare_scales, graph.ops))))


def load_onnx(source: Any, dims: Mapping[str, int], name: str = "") -> Graph:
    """From what `load` takes, or from a file's bytes. Messages call it by `name`, if given."""
    path = onnx_files.locate(os.fspath(source)) if isinstance(source, str | os.PathLike) else None
    name = name or (os.fspath(source) if path else "")
    with blame(source=name):
        onnx_files.require_extra("onnx", "onnx_ir")
        from jaxgraph.frontend.onnx_import.reading import read_model
        from jaxgraph.frontend.onnx_import.template import model_graph

        return model_graph(read_model(path or source), name, dims)


def parse(source: Source) -> Graph:
    """The graph as the file declares it, in today's spellings and with every attribute.

    No shape has been checked yet: change what you like, then call `infer`.
    """
    if not isinstance(source, dict | str | os.PathLike):
        raise GraphError(f"expected a path, a case name or a dict, not {type(source).__name__}")
    name = "" if isinstance(source, dict) else os.fspath(source)
    with blame(source=name):
        document = source if isinstance(source, dict) else deserialize.read(_locate(name))
        graph = modernize(deserialize.from_dict(document))
        if graph.values_digest and not isinstance(source, dict):
            graph = value_files.with_values(graph, value_files.read_beside(_locate(name)))
        return replace(graph, ops=tuple(map(_complete, graph.ops)), source=name)


def _locate(name: str) -> Path:
    # Unlike Path's methods, these do not raise on a name that the file system refuses.
    is_file = os.path.exists(name) and not os.path.isdir(name)  # noqa: PTH110, PTH112
    return Path(name) if is_file else find_case(name)


def _complete(op: Op) -> Op:
    with blame(op=op):
        kind = definition(op.kind)
        kind.check_counts(op)
        op = replace(op, attrs=kind.complete(op.attrs))
        return replace(op, attrs={**op.attrs, **_attrs_from_declared_shapes(op)})


def _attrs_from_declared_shapes(op: Op) -> dict[str, Any]:
    """Inference discards declared shapes, so first save those that nothing else gives."""
    result = op.outputs[0]
    traits = traits_of(op)
    if name := traits.shape_attribute:
        if result.known and result.rank:
            return {name: result.shape}
        return {} if any(op.attrs[name]) else {name: ()}
    resizes = traits.family == "interpolate" and not traits.gradient_of
    if resizes and result.known and not (op.attrs["sizes"] or op.attrs["scales"]):
        axes = spatial_axes(result.rank, op.attrs["data_format"])
        return {"sizes": tuple(result.shape[axis] for axis in axes)}
    has_axes_input = len(op.inputs) > 1 and op.attrs.get("axes") == ()
    if has_axes_input and op.attrs.get("keep_dims") and result.known:
        return {"axes": tuple(axis for axis, size in enumerate(result.shape) if size == 1)}
    return {}


def _without_spare_scales(op: Op) -> Op:
    """oneDNN's own files may list more per-channel scales than there are channels."""
    if not traits_of(op).has_static_scales or op.attrs["qtype"] != "per_channel":
        return op
    x, axis = op.inputs[0], op.attrs["axis"]
    if not x.known or not -x.rank <= axis < x.rank:
        return op
    kept = {name: op.attrs[name][: x.shape[axis]] for name in ("scales", "zps")}
    return replace(op, attrs={**op.attrs, **kept})
