"""From a file or a `ModelProto` to a sound model, whose tensors are NumPy arrays."""

import io
import math
import os
import stat
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from jaxgraph.frontend.onnx_import.raw_data import split_raw_data
from jaxgraph.graph import GraphError, limits, onnx_files
from jaxgraph.graph.mapped_files import map_file, release_pages

LEAST_MAPPED_BYTES = 16 << 20  # a smaller file is read, and may then change
_FIELDS_OF_NUMBERS = ("float_data", "int32_data", "int64_data", "double_data", "uint64_data")


def read_model(source: Path | bytes | onnx.ModelProto) -> ir.Model:
    """It shares no memory with a proto, and only a file may have external data."""
    with _parsing():
        proto, data = (source, {}) if isinstance(source, onnx.ModelProto) else _parsed(source)
        if not proto.HasField("graph") or not proto.graph.output:
            raise onnx_files.damaged("it has no graph with outputs")
        if not proto.opset_import:
            raise onnx_files.damaged("it names no opset")
        count = _checked_nodes(proto.graph, set())
        count += sum(len(function.node) for function in proto.functions)
        if count > limits.MAX_ONNX_NODES:
            raise GraphError(f"it has {count:,} nodes; the limit is {limits.MAX_ONNX_NODES:,}")
        model = ir.from_proto(proto)
        model.graph.outputs[:] = dict.fromkeys(model.graph.outputs)  # they go by name
        for graph in _roots(model):
            if not _is_sorted(graph):
                graph.sort()
        _read_tensors(model, _Tensors(source if isinstance(source, Path) else None), data)
        return model


def _parsed(source: Path | bytes) -> tuple[onnx.ModelProto, dict[str, memoryview]]:
    """The model, and by name the data of its large initializers, which stay where they are."""
    if isinstance(source, bytes):
        onnx_files.require_framed(io.BytesIO(source), len(source))
        content = memoryview(source)
    else:
        onnx_files.require_whole(source)
        is_large = source.stat().st_size >= LEAST_MAPPED_BYTES
        content = map_file(source) if is_large else memoryview(source.read_bytes())
    rest, data = split_raw_data(content)
    release_pages(content)
    proto = onnx.load_model_from_string(rest)
    positions = {tensor.name: n for n, tensor in enumerate(proto.graph.initializer)}
    return proto, {name: data[n] for name, n in positions.items() if n in data}


@contextmanager
def _parsing() -> Iterator[None]:
    try:
        yield
    except (GraphError, MemoryError):
        raise
    except Exception as error:  # protobuf, onnx and onnx_ir each have several kinds
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise onnx_files.damaged(str(cause).partition("\n")[0][:200]) from error


def _checked_nodes(graph: onnx.GraphProto, outer: set[str]) -> int:
    """How many there are. onnx_ir would only log a name that nothing defines, and carry on."""
    if graph.sparse_initializer:
        raise GraphError("sparse initializers are not supported", hint="save them as dense ones")
    inputs = [value.name for value in graph.input]
    own = {*inputs, *(tensor.name for tensor in graph.initializer)}
    if len(set(inputs)) < len(inputs) or not all(name and isinstance(name, str) for name in own):
        raise onnx_files.damaged("an input or initializer has no name of its own")
    names = outer | own | {name for node in graph.node for name in node.output}
    count = len(graph.node)
    for node in graph.node:
        if not all(
            isinstance(x, str) for x in (node.name, node.op_type, node.domain, *node.output)
        ):
            raise onnx_files.damaged("a name is not UTF-8")
        if unknown := [name for name in node.input if name and name not in names]:
            reader = f"node {node.name!r} ({node.op_type})"
            raise onnx_files.damaged(f"{reader} reads {unknown[0]!r}, which nothing defines")
        for attribute in node.attribute:
            bodies = [attribute.g] if attribute.HasField("g") else attribute.graphs
            count += sum(_checked_nodes(body, names) for body in bodies)
    if unknown := [value.name for value in graph.output if value.name not in names]:
        raise onnx_files.damaged(f"nothing defines its output {unknown[0]!r}")
    return count


def _roots(model: ir.Model) -> list[ir.Graph]:
    return [model.graph, *(function.graph for function in model.functions.values())]


def _is_sorted(nodes: Iterable[ir.Node]) -> bool:
    seen: set[ir.Node | None] = {None}
    for node in nodes:
        if any(value is not None and value.producer() not in seen for value in node.inputs):
            return False
        seen.add(node)
    return True


def _read_tensors(model: ir.Model, tensors: "_Tensors", data: Mapping[str, memoryview]) -> None:
    """Afterwards nothing refers to the proto, whose memory is only freed as a whole."""
    bodies = _roots(model)
    inner = [graph for body in bodies for graph in body.subgraphs()]
    for graph in (model.graph, *inner):
        for name, value in graph.initializers.items():
            content = data.get(name) if graph is model.graph else None
            value.const_value = tensors.read(value.const_value, content)
    for node in (node for body in bodies for node in body.all_nodes()):
        for name, attribute in list(node.attributes.items()):
            if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                node.attributes[name] = ir.AttrTensor(name, tensors.read(attribute.value))


class _Tensors:
    def __init__(self, model_file: Path | None) -> None:
        self._model_file, self._total = model_file, 0
        self._mapped: dict[str, memoryview] = {}

    def read(self, tensor: Any, data: memoryview | None = None) -> ir.TensorProtocol:
        """`data` is its raw data, if that has been taken out of it."""
        shape, dtype = tuple(tensor.shape), tensor.dtype
        if dtype == ir.DataType.STRING:
            return ir.StringTensor(tensor.numpy(), name=tensor.name)
        label = f"tensor {tensor.name!r}, {dtype.name.lower()}{list(shape)},"
        if min(shape, default=0) < 0:
            raise onnx_files.damaged(f"{label} has a negative size")
        size = -(-math.prod(shape) * dtype.bitwidth // 8)
        self._total += size
        if self._total > limits.MAX_WEIGHT_BYTES:
            limit = limits.MAX_WEIGHT_BYTES >> 40
            raise GraphError(f"{label} takes the weights past the limit of {limit} TiB")
        if isinstance(tensor, ir.ExternalTensor):
            array = _decoded(self._external(tensor, size, label), dtype, shape)
        elif data is None and any(getattr(tensor.raw, field) for field in _FIELDS_OF_NUMBERS):
            array = tensor.numpy()
        elif len(content := tensor.raw.raw_data if data is None else data) == size:
            array = _decoded(content, dtype, shape)
        else:
            raise onnx_files.damaged(f"{label} holds {len(content):,} bytes, and needs {size:,}")
        return ir.Tensor(array, dtype, name=tensor.name)

    def _external(self, tensor: ir.ExternalTensor, size: int, label: str) -> memoryview:
        location, start = os.fspath(tensor.location), tensor.offset or 0
        if start < 0 or (tensor.length or size) != size:
            raise onnx_files.damaged(f"{label} has a wrong offset or length in {location!r}")
        if location not in self._mapped:
            self._mapped[location] = self._map(location)
        if start + size > len(content := self._mapped[location]):
            raise GraphError(
                f"its data file {location!r} is cut short: it has {len(content):,} bytes, "
                f"and {label} ends at {start + size:,}",
                hint="download or copy it again",
            )
        return content[start : start + size]

    def _map(self, location: str) -> memoryview:
        """Each file is mapped once, since every mapping holds a descriptor."""
        if self._model_file is None:
            raise GraphError(
                f"its weights are in the file {location!r}, and it has no folder to look in",
                hint="load it from its path, or put the weights into the model",
            )
        try:
            path = _beside(self._model_file, location)
            if not stat.S_ISREG((status := path.stat()).st_mode):
                raise GraphError(f"its data file {location!r} is not a regular file")
            return map_file(path) if status.st_size else memoryview(b"")
        except OSError as error:
            raise GraphError(
                f"cannot read its data file {location!r}: {error.strerror}",
                hint="keep it beside the model, under that name",
            ) from None


def _beside(model_file: Path, location: str) -> Path:
    """If the model is itself a link, as in Hugging Face's cache, its target's folder counts too."""
    if not Path(location).is_absolute() and ".." not in Path(location).parts:
        path = (model_file.parent / location).resolve()
        if any(
            map(path.is_relative_to, (model_file.parent.resolve(), model_file.resolve().parent))
        ):
            return path
    raise GraphError(
        f"its data file {location!r} lies outside the model's folder",
        hint="external data must be a file in that folder, and no link that leads out of it",
    )


def _decoded(content: bytes | memoryview, dtype: ir.DataType, shape: tuple[int, ...]) -> Any:
    """A view, unless several elements share a byte."""
    if dtype.bitwidth >= 8:
        return np.frombuffer(content, dtype.numpy()).reshape(shape)
    packed = onnx.TensorProto(data_type=dtype.value, dims=shape, raw_data=bytes(content))
    release_pages(content)
    return ir.serde.TensorProtoTensor(packed).numpy()
