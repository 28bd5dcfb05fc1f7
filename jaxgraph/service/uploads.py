"""The files that a load request carries. Their names only tell their kinds apart."""

import base64
import reprlib
from dataclasses import dataclass
from typing import Any

from jaxgraph.graph import GraphError, deserialize, onnx_files
from jaxgraph.graph.errors import blame
from jaxgraph.service.documents import JsonObject, Reserve, field, parse, parsed_bytes
from jaxgraph.service.folder import CONSTANT_SUFFIXES, GRAPH_SUFFIXES


@dataclass(frozen=True)
class Upload:
    graph: Any  # a parsed document, or the bytes of an ONNX model
    constants: bytes | None = None
    suffix: str = ""  # of the constants' file


def read_upload(request: JsonObject, reserve: Reserve) -> Upload | None:
    """The graph may be a `file:` parameter, the `config` parameter, or the whole request."""
    if "graph" in request:
        return Upload(request)
    if request and "parameters" not in request:
        raise GraphError('expected "parameters", or a oneDNN graph with its "graph" list')
    parameters = field(request, "parameters", dict, {})
    graphs, constants = list[Any](), []
    with blame(source="config"):
        text = field(parameters, "config", str, "")
        if "graph" in (config := parse(text.encode(errors="replace"), reserve)):
            graphs.append(config)
    for key in parameters:
        if key.startswith("file:"):
            with blame(source=reprlib.repr(key)):
                suffix = _suffix(key)
                content = _decoded(field(parameters, key, str))
                if suffix == onnx_files.SUFFIX:
                    graphs.append(content)
                elif suffix in GRAPH_SUFFIXES:
                    reserve(parsed_bytes(content), "parsing the graph")
                    graphs.append(deserialize.decode(content))
                else:
                    constants.append((content, suffix))
    if not graphs and not constants:
        return None
    if len(graphs) != 1 or len(constants) > 1:
        raise GraphError(
            "an upload is one graph and at most one file of constants, "
            f"not {len(graphs)} and {len(constants)}"
        )
    return Upload(graphs[0], *constants[0]) if constants else Upload(graphs[0])


def _suffix(key: str) -> str:
    *others, last = suffixes = (*GRAPH_SUFFIXES, *CONSTANT_SUFFIXES)
    for suffix in suffixes:
        if key.lower().endswith(suffix):
            return suffix
    raise GraphError(f"a file must end in {', '.join(others)} or {last}")


def _decoded(text: str) -> bytes:
    try:
        return base64.b64decode("".join(text.split()), validate=True)  # `base64` wraps its lines
    except ValueError as error:
        raise GraphError(f"not valid base64: {error}") from None
