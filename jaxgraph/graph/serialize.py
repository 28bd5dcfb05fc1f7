"""A `Graph` as JSON that oneDNN and benchdnn read: their keys only, in their order."""

import json
import math
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxgraph.graph import value_files
from jaxgraph.graph.errors import GraphError, blame
from jaxgraph.graph.files import is_stream, write_atomically
from jaxgraph.graph.model import Attr, Graph, Op, Tensor, dense_strides
from jaxgraph.graph.names import spell_names

_FORMAT_VERSION = "3.13.0"
_UNKNOWN_DIMS = (-(2**63),)
_TYPE_NAMES = {bool: "bool", int: "s64", float: "f32", str: "string"}
_MEANINGFUL_WHEN_EMPTY = ("shape", "order")  # any other empty list means "not set"


def to_dict(graph: Graph) -> dict[str, Any]:
    if graph.template:
        hint = "fix its open axes with jaxgraph.load(path, dims={...}), or use jaxgraph convert"
        raise GraphError("cannot save a model whose shapes depend on its inputs", hint=hint)
    _require_no_code(graph)
    ops = list(graph.ops)
    free_ids = iter(sorted(set(range(len(ops) + len(graph.outputs))) - {op.id for op in ops}))
    # benchdnn ignores the ports, so an output that ops also read needs an End.
    ops += [Op(next(free_ids), "End", (t,), ()) for t in graph.outputs if graph.consumers[t.id]]
    input_ids = {t.id for t in graph.inputs}
    return {
        "version": _FORMAT_VERSION,
        "engine_kind": "cpu",
        "fpmath_mode": graph.fpmath.mode,
        "fpmath_mode_apply_to_int": str(graph.fpmath.apply_to_int).lower(),
        "input_ports": [t.id for t in graph.inputs],
        "output_ports": [t.id for t in graph.outputs],
        "graph": [_op(op, input_ids) for op in ops],
    }


def to_json(graph: Graph) -> str:
    """The text of a graph file, one op to a line."""
    document = to_dict(graph)
    ops = ",\n".join(f"    {json.dumps(op)}" for op in document.pop("graph"))
    header = "".join(f'  "{key}": {json.dumps(value)},\n' for key, value in document.items())
    return f'{{\n{header}  "graph": [\n{ops}\n  ]\n}}\n'


def save(graph: Graph, path: str | os.PathLike[str]) -> None:
    """Write the graph file, and beside it NAME.safetensors if the graph carries values."""
    with blame(source=os.fspath(path)):
        _require_no_code(graph)
        file, values = Path(path), value_files.encode_values(graph)
        if not file.name or file.is_dir():
            raise GraphError("cannot write it: Is a directory")
        if values and is_stream(file):
            raise GraphError("the graph carries values, which need a file beside it")
        if values:
            first, *others = graph.ops
            marked = replace(first, name=first.name + value_files.mark_of(values))
            graph = replace(graph, ops=(marked, *others))
        text, beside = to_json(graph), value_files.path_beside(file)
        is_outdated = not values and _belong_together(file, beside)
        if values:
            value_files.require_replaceable(beside)
            write_atomically(beside, values)
        write_atomically(file, text)
        if is_outdated:  # or a server would take it for the new graph's constants
            beside.unlink(missing_ok=True)


def _belong_together(graph_file: Path, values_file: Path) -> bool:
    with suppress(OSError, GraphError):
        if graph_file.is_file() and values_file.is_file():
            content, values = value_files.read_both(graph_file)
            return value_files.mark_of(values).encode() in content
    return False


def _require_no_code(graph: Graph) -> None:
    """Nor any type that only code can compute on."""
    opaque = [op for op in graph.ops if "equation" in op.attrs]
    places = {op.attrs["equation"].primitive: op.location for op in opaque}
    if places:
        listed = (f"{name} at {place}" if place else name for name, place in places.items())
        raise GraphError(
            f"cannot save it: no op kind stands for JAX's {', '.join(listed)}",
            hint="a graph file holds no code; write it with other operations, or use jaxgraph.jit",
        )
    for op in graph.ops:
        if foreign := [t.dtype for t in (*op.inputs, *op.outputs) if t.dtype.is_foreign]:
            raise GraphError(f"cannot save it: a graph file has no type {foreign[0]}", op=op)


def _op(op: Op, input_ids: set[int]) -> dict[str, Any]:
    return {
        "id": op.id,
        "name": spell_names(op),
        "kind": op.kind,
        "attrs": {
            name: _attribute(value)
            for name, value in op.attrs.items()
            if value != () or name in _MEANINGFUL_WHEN_EMPTY
        },
        "inputs": [_tensor(t, is_input=t.id in input_ids) for t in op.inputs],
        "outputs": [_tensor(t, is_input=False) for t in op.outputs],
    }


def _attribute(value: Attr) -> dict[str, Any]:
    if isinstance(value, tuple):
        item_type = type(value[0]) if value else int
        return {"type": f"{_TYPE_NAMES[item_type]}[]", "value": [_scalar(item) for item in value]}
    return {"type": _TYPE_NAMES[type(value)], "value": _scalar(value)}


def _scalar(value: float | str) -> float | str:
    if isinstance(value, bool):
        return int(value)
    if isinstance(value, float):
        # Neither JSON nor benchdnn has an infinity; the largest f32 bounds every finite value too.
        number = np.nan_to_num(np.float32(value), nan=math.nan)
        return float(str(number))  # the shortest digits that give this f32 back
    return value


def _tensor(tensor: Tensor, *, is_input: bool) -> dict[str, Any]:
    strides = tensor.strides
    if strides is None and is_input and tensor.known:
        strides = dense_strides(tensor.shape)  # the library cannot choose a caller's layout
    return {
        "id": tensor.id,
        "dtype": tensor.dtype.value,
        "shape": list(tensor.shape if tensor.known else _UNKNOWN_DIMS),
        "stride": list(_UNKNOWN_DIMS if strides is None else strides),
        "layout_type": "any" if strides is None else "strided",
        "property_type": tensor.role,
    }
