"""oneDNN Graph JSON to a `Graph` with the shapes and attributes that the file declares."""

import json
import re
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar, get_args

from jaxgraph.graph.dtypes import FILE_TYPES, DType
from jaxgraph.graph.errors import GraphError, blame, suggest
from jaxgraph.graph.files import read_bytes
from jaxgraph.graph.limits import (
    MAX_FILE_BYTES,
    MAX_JSON_VALUES,
    MAX_NON_FINITE,
    MAX_OPS,
    check_size,
)
from jaxgraph.graph.model import UNKNOWN, FpMath, Graph, Op, Property, Tensor
from jaxgraph.graph.names import read_names
from jaxgraph.graph.topology import connect
from jaxgraph.graph.value_files import MARK

T = TypeVar("T")
Json = Mapping[str, Any]

# C++ streams print non-finite floats as bare words. Other text is matched in long runs, so as to
# skip strings; their closing quote is optional to keep the scan linear on a broken file.
_TEXT_OR_NON_FINITE = re.compile(
    r'(?P<word>-?\bnan\b|\binf\b)|(?:"(?:[^"\\]++|\\.)*+"?|(?!-?\bnan\b|\binf\b)[in-]|[^"in-]++)++',
    re.DOTALL,
)
_OP_OUTPUTS = re.compile(r'"outputs"\s*+:\s*+\[')  # once in each op, and never in a result file
_JSON_SPELLING = {"inf": "Infinity", "nan": "NaN", "-nan": "NaN"}
_TYPE_NAMES = {dict: "an object", list: "a list", str: "a string", int: "an integer"}
_PARTITIONING_NOTES = ("partition_id", "backend")


def read(path: Path) -> Any:
    """The JSON document in a file."""
    return decode(read_bytes(path, MAX_FILE_BYTES))


def decode(data: bytes) -> Any:
    """The JSON document in `data`, with the liberties that oneDNN's writer takes."""
    if len(data) > MAX_FILE_BYTES:
        raise GraphError(f"the file is over the limit of {MAX_FILE_BYTES >> 20} MiB")
    if sum(map(data.count, (b",", b"[", b"{"))) > MAX_JSON_VALUES:
        raise GraphError(f"the file is over the limit of {MAX_JSON_VALUES:,} JSON values")
    try:
        text = data.decode(json.detect_encoding(data))
        _require_few_ops(len(_OP_OUTPUTS.findall(text)))  # parsing too many takes several seconds
        return json.loads(_respelt(text), strict=False)
    except UnicodeDecodeError as error:
        raise GraphError(
            f"not Unicode text (byte {error.start})", hint="save it as UTF-8"
        ) from None
    except ValueError as error:
        raise GraphError(f"not valid JSON: {error}") from None
    except RecursionError:
        raise GraphError("the JSON is nested too deeply to be a graph") from None


def _require_few_ops(count: int) -> None:
    if count > MAX_OPS:
        raise GraphError(f"the graph has {count:,} ops; the limit is {MAX_OPS:,}")


def _respelt(text: str) -> str:
    """With non-finite floats as Python's parser knows them."""
    if "inf" not in text and "nan" not in text:
        return text
    most = 2 * MAX_NON_FINITE + 1  # a run of other text lies on each side of a word
    text, matches = _TEXT_OR_NON_FINITE.subn(
        lambda match: _JSON_SPELLING.get(match["word"], match[0]), text, count=most + 1
    )
    if matches > most:
        raise GraphError(f"the file is over the limit of {MAX_NON_FINITE:,} inf and nan values")
    return text


def from_dict(document: Any) -> Graph:
    """The graph of a document, sorted and wired. Kinds and attributes are not yet checked."""
    if not isinstance(document, dict) or "graph" not in document:
        raise GraphError('not a oneDNN graph: expected an object with a "graph" list of ops')
    entries = _field(document, "graph", list)
    _require_few_ops(len(entries))

    output_ports = _integers(document, "output_ports", [])
    ops, keep, wildcards = [], set(output_ports), 0
    wildcard_results: dict[int, Json] = {}
    for position, entry in enumerate(entries):
        try:
            kind = _field(entry, "kind", str)
            if kind in ("End", "Wildcard"):
                keep.update(_id(t) for t in _field(entry, "inputs", list, []))
                wildcard_results |= {_id(t): t for t in _field(entry, "outputs", list, [])}
                wildcards += kind == "Wildcard"
            else:
                ops.append(_op(entry))
        except GraphError as error:
            if error.op:
                raise
            raise GraphError(f"graph[{position}]: {error.cause}", hint=error.hint) from None
    if not ops:
        raise GraphError("the graph has no ops to compute")

    digests = [digest for op in ops for digest in MARK.findall(op.name)]
    ops = [replace(op, name=MARK.sub("", op.name)) for op in ops] if digests else ops
    graph = connect(
        [_with_shapes_from(wildcard_results, op) for op in ops],
        keep=keep,
        input_order=_integers(document, "input_ports", []),
        output_order=output_ports,
    )
    graph = replace(graph, values_digest=digests[0]) if digests else graph
    return replace(graph, fpmath=_fpmath(document), wildcards=wildcards)


def _with_shapes_from(wildcard_results: Mapping[int, Json], op: Op) -> Op:
    """A dropped Wildcard may have known a shape that the op reading its result leaves open."""
    inputs = tuple(
        _tensor({**wildcard_results[t.id], "dtype": t.dtype})
        if not t.known and t.id in wildcard_results
        else t
        for t in op.inputs
    )
    return replace(op, inputs=inputs)


def _fpmath(document: Json) -> FpMath:
    mode = _choice(document, "fpmath_mode", ("strict", "bf16", "f16", "tf32", "any"), "strict")
    apply_to_int = document.get("fpmath_mode_apply_to_int", False)
    if apply_to_int not in ("true", "false", True, False):
        raise GraphError('"fpmath_mode_apply_to_int" must be "true" or "false"')
    return FpMath(mode, apply_to_int in ("true", True))


def _op(entry: Json) -> Op:
    kind = entry["kind"]
    if not kind.isidentifier():
        raise GraphError(f"{reprlib.repr(kind)} is not the name of an op kind")
    op = Op(_id(entry), kind, (), ())
    with blame(op=op):
        attrs = _field(entry, "attrs", dict, {})
        op = replace(
            op,
            inputs=tuple(map(_tensor, _field(entry, "inputs", list))),
            outputs=tuple(map(_tensor, _field(entry, "outputs", list))),
            attrs={k: _attribute(k, v) for k, v in attrs.items() if k not in _PARTITIONING_NOTES},
            name=_field(entry, "name", str, ""),
        )
    return read_names(op)


def _attribute(name: str, entry: Any) -> Any:
    """The value alone: the op's definition knows the type better than old files do."""
    if not isinstance(entry, dict) or "value" not in entry:
        raise GraphError(
            f"attribute {reprlib.repr(name)} has no value",
            hint='write attributes as {"type": "s64", "value": 1}',
        )
    value = entry["value"]
    return tuple(value) if isinstance(value, list) else value


def _tensor(entry: Any) -> Tensor:
    tensor_id = _id(entry)
    try:
        dtype = DType(_choice(entry, "dtype", FILE_TYPES))
        shape = _integers(entry, "shape")
        strides = _integers(entry, "stride", list(UNKNOWN))
        layout = _choice(entry, "layout_type", ("strided", "any", "opaque", "undef"), "strided")
        role = _choice(entry, "property_type", get_args(Property), "undef")
        if any(dim < -1 and dim != -(2**63) for dim in shape):
            raise GraphError(f"the shape {reprlib.repr(list(shape))} has a negative dimension")
        known = min(shape, default=0) >= 0
        strided = known and layout == "strided" and min(strides, default=0) >= 0
        if strided and strides and len(strides) != len(shape):
            raise GraphError(f"{len(strides)} strides for a shape of rank {len(shape)}")
    except GraphError as error:
        raise GraphError(f"tensor {tensor_id}: {error.cause}", hint=error.hint) from None
    placed = strided and len(strides) == len(shape)
    tensor = Tensor(
        tensor_id, dtype, shape if known else UNKNOWN, strides if placed else None, role
    )
    check_size(tensor)
    return tensor


def _field(entry: Any, key: str, kind: type[T], default: T | None = None) -> T:
    if not isinstance(entry, dict):
        raise GraphError(f'expected an object with "{key}", found {reprlib.repr(entry)}')
    value = entry.get(key, default)
    if key not in entry and default is None:
        raise GraphError(f'"{key}" is missing')
    if not isinstance(value, kind) or isinstance(value, bool):
        raise GraphError(f'"{key}" must be {_TYPE_NAMES[kind]}, not {reprlib.repr(value)}')
    return value


def _id(entry: Any) -> int:
    value = _field(entry, "id", int)
    if not 0 <= value < 2**64:
        raise GraphError('"id" must be an unsigned 64-bit integer')
    return value


def _integers(entry: Json, key: str, default: list[int] | None = None) -> tuple[int, ...]:
    values = _field(entry, key, list, default)
    if not all(type(value) is int and abs(value) < 2**64 for value in values):
        raise GraphError(f'"{key}" must hold 64-bit integers, not {reprlib.repr(values)}')
    return tuple(values)


def _choice(entry: Json, key: str, choices: Sequence[str], default: str | None = None) -> Any:
    value = _field(entry, key, str, default)
    if value not in choices:
        raise GraphError(
            f'"{key}" cannot be {reprlib.repr(value)}',
            hint=suggest(value, choices) or f"use one of {', '.join(choices)}",
        )
    return value
