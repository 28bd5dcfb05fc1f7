"""Inference requests and responses, with the binary tensor extension."""

import json
import math
import reprlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson

from jaxgraph.graph import GraphError, Tensor
from jaxgraph.graph.errors import blame
from jaxgraph.service import tensors
from jaxgraph.service.config import VERSION
from jaxgraph.service.documents import JsonObject, Reserve, field, parse
from jaxgraph.service.messages import BytesLike

_UNSUPPORTED = ("shared_memory_region", "classification")  # to ignore one would mislead
_BYTES_PER_JSON_VALUE = 80


@dataclass(frozen=True)
class Ports:
    """A model's inputs or outputs, by each name that a request may use."""

    noun: str
    by_name: Mapping[str, Tensor]
    names: Mapping[int, str]  # the one that metadata lists

    @classmethod
    def of(cls, noun: str, ports: Sequence[Tensor]) -> "Ports":
        """An id always works. So does a name, unless it could mean another port."""
        uses = Counter([*(t.name for t in ports), *(str(t.id) for t in ports)])
        names = {t.id: t.name if t.name and uses[t.name] == 1 else str(t.id) for t in ports}
        return cls(noun, {key: t for t in ports for key in (str(t.id), names[t.id])}, names)

    def find(self, entry: Any) -> tuple[str, Tensor]:
        name = field(entry, "name", str)
        if name not in self.by_name:
            raise GraphError(
                f"{reprlib.repr(name)} is not an {self.noun}",
                hint=f"the {self.noun}s are: {', '.join(self.names.values()) or 'none'}",
            )
        return name, self.by_name[name]

    def describe(self) -> list[JsonObject]:
        listed = ((name, self.by_name[name]) for name in self.names.values())
        return [
            {"name": name, "datatype": tensors.datatype(tensor.dtype), "shape": tensor.shape}
            for name, tensor in listed
        ]


@dataclass(frozen=True)
class Wanted:
    name: str
    tensor: Tensor
    binary: bool


@dataclass(frozen=True)
class Request:
    id: str
    arrays: dict[int, tensors.Array]
    outputs: list[Wanted]


@dataclass(frozen=True)
class Response:
    parts: list[BytesLike]
    json_size: int | None = None  # set when binary tensors follow the JSON

    @classmethod
    def of(cls, document: Any) -> "Response":
        return cls([json.dumps(document).encode()])


def read_request(
    body: memoryview, json_size: int | None, inputs: Ports, outputs: Ports, reserve: Reserve
) -> Request:
    if json_size is not None and json_size > len(body):
        raise GraphError(
            f"Inference-Header-Content-Length is {json_size}, but the body has {len(body)} bytes"
        )
    end = len(body) if json_size is None else json_size
    binary = body[end:]
    document = _raw_request(inputs, len(body)) if json_size == 0 else parse(body[:end], reserve)
    arrays = {}
    for entry in field(document, "inputs", list):
        name, tensor = inputs.find(entry)
        with blame(source=f"input {name}"):
            if tensor.id in arrays:
                raise GraphError("it is given twice")
            arrays[tensor.id], used = _read_input(entry, tensor, binary)
        binary = binary[used:]
    if binary:
        raise GraphError(f'{len(binary)} bytes follow the last that "binary_data_size" covers')
    if missing := [name for tensor_id, name in inputs.names.items() if tensor_id not in arrays]:
        raise GraphError(f"missing inputs: {', '.join(missing)}")
    return Request(field(document, "id", str, ""), arrays, _wanted(document, outputs))


def write_response(
    model: str, request: Request, results: Mapping[int, Any], reserve: Reserve
) -> Response:
    entries, binary = [], []
    for wanted in request.outputs:
        array, dtype = np.asarray(results[wanted.tensor.id]), wanted.tensor.dtype
        entry: JsonObject = {
            "name": wanted.name,
            "datatype": tensors.datatype(dtype),
            "shape": array.shape,
        }
        if wanted.binary:
            binary.append(tensors.to_bytes(array, dtype))
            entry["parameters"] = {"binary_data_size": len(binary[-1])}
        else:
            reserve(array.size * _BYTES_PER_JSON_VALUE, f"output {wanted.name} as JSON")
            entry["data"] = tensors.to_json(array, dtype)
        entries.append(entry)
    document: JsonObject = {"model_name": model, "model_version": VERSION, "outputs": entries}
    if request.id:
        document["id"] = orjson.Fragment(json.dumps(request.id))  # it may hold lone surrogates
    text = orjson.dumps(document)
    return Response([text, *binary], len(text) if binary else None)


def _read_input(entry: JsonObject, tensor: Tensor, binary: memoryview) -> tuple[tensors.Array, int]:
    """The array, and how many bytes of `binary` it used."""
    shape = tensors.read_shape(field(entry, "shape", list))
    given, expected = field(entry, "datatype", str), tensors.datatype(tensor.dtype)
    if given != expected:
        raise GraphError(f"the datatype is {reprlib.repr(given)}, but the model takes {expected}")
    parameters = _parameters(entry)
    if parameters.get("binary_data_size") is None:
        return tensors.from_json(field(entry, "data", list), tensor.dtype, shape), 0
    if entry.get("data"):
        raise GraphError('it has both "data" and "binary_data_size"')
    size = field(parameters, "binary_data_size", int)
    if not 0 <= size <= len(binary):
        raise GraphError(
            f'"binary_data_size" is {reprlib.repr(size)}, but {len(binary)} bytes are left',
            hint="the header Inference-Header-Content-Length says where binary data starts",
        )
    return tensors.from_bytes(binary[:size], tensor.dtype, shape), size


def _wanted(document: JsonObject, outputs: Ports) -> list[Wanted]:
    all_binary = field(_parameters(document), "binary_data_output", bool, False)
    wanted: dict[int, Wanted] = {}
    everything = [{"name": name} for name in outputs.names.values()]
    for entry in field(document, "outputs", list, []) or everything:
        name, tensor = outputs.find(entry)
        with blame(source=f"output {name}"):
            if tensor.id in wanted:
                raise GraphError("it is asked for twice")
            binary = field(_parameters(entry), "binary_data", bool, all_binary)
        wanted[tensor.id] = Wanted(name, tensor, binary)
    return list(wanted.values())


def _parameters(entry: JsonObject) -> JsonObject:
    parameters = field(entry, "parameters", dict, {})
    for name in _UNSUPPORTED:
        if parameters.get(name):
            raise GraphError(f'the parameter "{name}" is not supported')
    return parameters


def _raw_request(inputs: Ports, size: int) -> JsonObject:
    """The JSON that a body of bare tensor bytes stands for. Its size settles the first axis."""
    if len(inputs.names) != 1:
        raise GraphError(f"a body without JSON needs a model of one input, not {len(inputs.names)}")
    (entry,) = inputs.describe()
    tensor = inputs.by_name[entry["name"]]
    row = math.prod(tensor.shape[1:]) * tensors.carrier(tensor.dtype).numpy.itemsize
    shape = [size // row, *tensor.shape[1:]] if tensor.rank and row else list(tensor.shape)
    return {
        "inputs": [entry | {"shape": shape, "parameters": {"binary_data_size": size}}],
        "parameters": {"binary_data_output": True},
    }
