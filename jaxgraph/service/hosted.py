"""A model inside a worker: its program, and the memory that each signature takes."""

import functools
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from http import HTTPStatus
from pathlib import Path

from jaxgraph.compiler import Options, Program
from jaxgraph.compiler.arguments import at_shapes, by_id
from jaxgraph.driver.run.tensor_files import fit, read_arrays
from jaxgraph.frontend import load
from jaxgraph.frontend.inference import infer_known
from jaxgraph.frontend.loading import load_onnx
from jaxgraph.frontend.open_axes import trace_at
from jaxgraph.graph import Graph, GraphError, Shape, Tensor, deserialize, onnx_files, value_files
from jaxgraph.graph.errors import blame
from jaxgraph.graph.files import read_bytes
from jaxgraph.graph.limits import MAX_ONNX_BYTES
from jaxgraph.graph.templates import NeedsInput
from jaxgraph.service.config import VERSION
from jaxgraph.service.documents import JsonObject, Reserve
from jaxgraph.service.footprint import compiled_bytes, estimated_bytes
from jaxgraph.service.inference import Ports, Response, read_request, write_response
from jaxgraph.service.ledger import Ledger
from jaxgraph.service.messages import Files
from jaxgraph.service.refusal import Refusal
from jaxgraph.service.tensors import Array
from jaxgraph.service.uploads import Upload

_BYTES_PER_OP = 8 << 10
_COPIES_WHILE_PARSING = 2
_SIGNATURES_SIZED = 4096
_TENSORS = "the tensors at these shapes"


class Hosted:
    def __init__(
        self,
        name: str,
        source: Upload | Files | None,
        options: Options,
        ledger: Ledger,
        reserve: Reserve,
    ) -> None:
        if source is None:
            raise Refusal(
                HTTPStatus.NOT_FOUND,
                f"unknown model {name}, and the request uploads no graph",
                'send it as the parameter "file:1/model.json"',
            )
        self.name = name
        self._is_onnx = isinstance(source.graph, bytes) or onnx_files.is_model(source.graph)
        if self._is_onnx:
            self.graph, constants = _read_model(name, source, reserve), {}
        else:
            graph = _read_graph(name, source)
            constants = _read_constants(graph, source, reserve)
            self.graph = _with_constants(graph, constants)
        weights = self.graph.carried_constants | constants
        self.nbytes = sum(x.nbytes for x in weights.values()) + _BYTES_PER_OP * len(self.graph.ops)
        reserve(self.nbytes, f"model {name}")
        self.program = Program(self.graph, constants, options)
        self.inputs = Ports.of("input", [t for t in self.program.inputs if t != self.program.seed])
        self.outputs = Ports.of("output", self.graph.outputs)
        self.first_compile_bytes = 0  # mostly packed weights, which every signature needs
        self._ledger, self._sizings = ledger, 0
        self._footprints: dict[tuple[Shape, ...], int] = {}
        self._sized_by_values = False

    def metadata(self) -> JsonObject:
        return {
            "name": self.name,
            "versions": [VERSION],
            "platform": "onnx_onnxv1" if self._is_onnx else "onednn_graph",
            "inputs": self.inputs.describe(),
            "outputs": self.outputs.describe(),
        }

    def cache(self) -> JsonObject:
        info = self.program.cache_info()
        # A request that sizes its signature looks it up twice.
        return info._replace(hits=max(info.hits - self._sizings, 0))._asdict()

    def infer(self, body: memoryview, json_size: int | None, reserve: Reserve) -> Response:
        request = read_request(body, json_size, self.inputs, self.outputs, reserve)
        arrays = self.program.seeded(request.arrays)
        signature = tuple(arrays[t.id].shape for t in self.program.inputs)
        if (footprint := self._footprints.get(signature)) is None or self._sized_by_values:
            footprint = self._size(signature, arrays)
        reserve(footprint, _TENSORS)
        return write_response(self.name, request, self.program(arrays), reserve)

    def _size(self, signature: tuple[Shape, ...], arrays: Mapping[int, Array]) -> int:
        """Bytes for one run. An estimate refuses quickly, and the compiler then has its say."""
        shapes = {t.id: shape for t, shape in zip(self.program.inputs, signature, strict=True)}
        if signature not in self._footprints:
            self._ledger.require(self._estimate(shapes), _TENSORS)
        footprint = compiled_bytes(self.program.prepare(shapes, arrays))
        self._sizings += 1
        self.first_compile_bytes = self.first_compile_bytes or self.program.cache_info().nbytes
        if len(self._footprints) >= _SIGNATURES_SIZED:
            self._footprints.clear()
        self._footprints[signature] = footprint
        return footprint

    def _estimate(self, shapes: Mapping[int, Shape]) -> int:
        """Where values decide shapes, only of the ops up to the first such value."""
        if not self.graph.template:
            return estimated_bytes(reshaped(self.graph, shapes))
        try:
            graph = trace_at(self.graph, shapes, {})
        except NeedsInput:
            self._sized_by_values = True
            return 0
        self._sized_by_values |= graph.is_probe
        return estimated_bytes(graph)


def reshaped(graph: Graph, shapes: Mapping[int, Shape]) -> Graph:
    return at_shapes(graph, {t.id: t.shape for t in graph.inputs} | dict(shapes))


def _read_model(name: str, source: Upload | Files, reserve: Reserve) -> Graph:
    """An upload has no folder, and so can name no external data."""
    with blame(source=name):
        if source.constants is not None:
            raise GraphError("an ONNX model holds its own weights", hint="upload it alone")
        size = len(source.graph) if isinstance(source, Upload) else source.graph.stat().st_size
        reserve(_COPIES_WHILE_PARSING * min(size, MAX_ONNX_BYTES), "parsing the model")
        return load_onnx(source.graph, {}, name)


def _read_graph(name: str, source: Upload | Files) -> Graph:
    """Messages name the model, and never a path on the server."""
    with blame(source=name):
        document = source.graph if isinstance(source, Upload) else deserialize.read(source.graph)
        if not isinstance(document, dict):  # `load` would take a string for a path
            raise GraphError("not a oneDNN graph: expected a JSON object")
        return replace(load(document), source=name)


def _read_constants(graph: Graph, source: Upload | Files, reserve: Reserve) -> dict[int, Array]:
    if graph.values_digest and source.suffix != ".npz":
        return _saved_constants(graph, source.constants, reserve)
    if source.constants is None:
        return {}
    read = functools.partial(read_arrays, reserve=lambda size: reserve(size, "reading them"))
    try:
        if isinstance(source, Files):
            arrays = read(source.constants)
        else:
            with tempfile.NamedTemporaryFile(suffix=source.suffix) as file:
                file.write(source.constants)
                file.flush()
                arrays = read(Path(file.name))
        return {i: _fitted(x, graph.tensors[i]) for i, x in by_id(graph, arrays).items()}
    except GraphError as error:
        error.source = f"the constants of {graph.source}"
        raise


def _saved_constants(graph: Graph, file: Path | bytes | None, reserve: Reserve) -> dict[int, Array]:
    """Of a graph that was saved with values. Those of its other inputs are only examples."""
    with blame(source=graph.source):
        if file is None:
            raise value_files.missing(graph.source + value_files.SUFFIX)
        size = len(file) if isinstance(file, bytes) else file.stat().st_size
        reserve(2 * size, "reading its values")
        try:
            content = file if isinstance(file, bytes) else read_bytes(file, size)
        except GraphError as error:  # it names a path on the server
            raise GraphError(f"its values: {error.cause}") from None
        return value_files.with_values(graph, content).carried_constants


def _fitted(array: Array, tensor: Tensor) -> Array:
    try:
        return fit(array, tensor)
    except GraphError as error:  # its hint is for the command line
        raise GraphError(error.cause, hint=f"convert it to {tensor.dtype.numpy.name}") from None


def _with_constants(graph: Graph, constants: Mapping[int, Array]) -> Graph:
    """Exactly the inputs in the file are constant, whatever the graph says, and at its shapes."""
    inputs = [
        replace(t.with_shape(constants[t.id].shape), role="constant")
        if t.id in constants
        else replace(t, role="variable" if t.role == "constant" else t.role)
        for t in graph.inputs
    ]
    return infer_known(replace(graph, inputs=tuple(inputs)))
