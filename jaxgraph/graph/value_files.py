"""The values that a graph carries, in NAME.safetensors beside NAME.json.

The graph file ends an op's name with a digest of that file, so no other is ever taken for it.
"""

import hashlib
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import DTypeLike, NDArray

from jaxgraph.graph.dtypes import DType
from jaxgraph.graph.errors import GraphError, blame
from jaxgraph.graph.files import read_bytes
from jaxgraph.graph.limits import MAX_ARRAY_BYTES, MAX_FILE_BYTES
from jaxgraph.graph.model import Graph

SUFFIX = ".safetensors"
MARK = re.compile(r"@values=([0-9a-f]{32})")
_OURS = {"written_by": "jaxgraph.save"}

_TYPES: Mapping[str, DTypeLike] = {
    **{f"{kind.upper()}{8 * size}": f"<{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": f"<f{size}" for size in (2, 4, 8)},
    "BOOL": DType.boolean.numpy,
    "BF16": DType.bf16.numpy,
    "F8_E4M3": DType.f8_e4m3.numpy,
    "F8_E5M2": DType.f8_e5m2.numpy,
}


def encode_safetensors(
    arrays: Mapping[str, NDArray[Any]], metadata: dict[str, str] | None = None
) -> bytes:
    """The format has no 4-bit integers, so those become bytes."""
    return safetensors.numpy.save(
        {
            key: np.asarray(x, np.int8 if "int4" in x.dtype.name else None, order="C")
            for key, x in arrays.items()
        },
        metadata,
    )


def decode_safetensors(content: bytes) -> dict[str, NDArray[Any]]:
    arrays = {}
    for key, entry in safetensors.deserialize(content):
        if entry["dtype"] not in _TYPES:
            raise GraphError(f"{key!r} has the type {entry['dtype']}, which no graph takes")
        arrays[key] = np.frombuffer(entry["data"], _TYPES[entry["dtype"]]).reshape(entry["shape"])
    return arrays


def path_beside(graph_file: Path) -> Path:
    return graph_file.with_name(graph_file.name.removesuffix(".json") + SUFFIX)


def encode_values(graph: Graph) -> bytes:
    """Empty if there are none. The keys are names where those will do, and else ids."""
    values = {graph.tensors[i]: x for i, x in graph.carried.items() if graph.consumers[i]}
    names = [t.name for t in graph.tensors.values() if t.name]
    by_name = len(set(names)) == len(names) and all(t.name[:1].isalpha() for t in values)
    arrays = {t.name if by_name else str(t.id): np.asarray(x) for t, x in values.items()}
    return encode_safetensors(arrays, _OURS) if arrays else b""


def require_replaceable(path: Path) -> None:
    """The name is not the user's choice, and a model's own weights often have it."""
    if not path.is_file():
        return
    with suppress(OSError, safetensors.SafetensorError), safetensors.safe_open(path, "np") as file:
        if file.metadata() == _OURS:
            return
    raise GraphError(
        f"its values would replace {path.name}, which was not saved with a graph",
        hint="save the graph under another name, or remove that file",
    )


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def mark_of(content: bytes) -> str:
    return f"@values={digest(content)}"


def read_beside(graph_file: Path) -> bytes:
    path = path_beside(graph_file)
    if not path.is_file():
        raise missing(path.name)
    return read_bytes(path, min(path.stat().st_size, MAX_ARRAY_BYTES))


def read_both(graph_file: Path) -> tuple[bytes, bytes]:
    """The content of a graph file, and that of its values if it was saved with any."""
    content = read_bytes(graph_file, MAX_FILE_BYTES)
    has_values = re.search(MARK.pattern.encode(), content)
    with blame(source=str(graph_file)):
        return content, read_beside(graph_file) if has_values else b""


def missing(name: str) -> GraphError:
    return GraphError(
        f"the graph was saved with values, but {name} is missing",
        hint="keep the two files together, under one name",
    )


def with_values(graph: Graph, content: bytes) -> Graph:
    """`graph`, which was saved with values, carrying those in the `content` of their file."""
    if digest(content) != graph.values_digest:
        raise GraphError(
            f"its {SUFFIX} file is not the one that was saved with it",
            hint="it is cut short, changed or from another save: copy or save both files again",
        )
    try:
        arrays = decode_safetensors(content)
    except safetensors.SafetensorError as error:
        raise GraphError(f"its {SUFFIX} file is damaged: {error}") from None
    values = {}
    for key, array in arrays.items():
        if (tensor := graph.find(key, graph.inputs)) is None or tensor.id in graph.producers:
            raise GraphError(f"its {SUFFIX} file holds {key!r}, which is not an input")
        array = array.astype(tensor.dtype.numpy) if tensor.dtype.bits == 4 else array
        if (array.dtype, array.shape) != (tensor.dtype.numpy, tensor.shape):
            raise GraphError(
                f"input {tensor.label} is {tensor.type}, "
                f"but its saved value is {array.dtype}{list(array.shape)}",
                hint="the graph file was edited: change the graph in Python, and save it again",
            )
        values[tensor.id] = array
    return replace(graph, values=values)
