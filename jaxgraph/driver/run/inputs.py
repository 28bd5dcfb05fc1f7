"""From the files that a user names to a graph's inputs."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from jaxgraph import reference
from jaxgraph.compiler.arguments import at_shapes, by_id, listing
from jaxgraph.driver.fill import sample_inputs
from jaxgraph.driver.run import tensor_files
from jaxgraph.driver.run.numbers import parse_numbers, read_numbers
from jaxgraph.graph import DType, Graph, GraphError, Op, Shape, Tensor
from jaxgraph.graph.errors import blame
from jaxgraph.ops import traits_of
from jaxgraph.reference import Array


@dataclass(frozen=True)
class Sources:
    """Where a run's inputs come from, and what is done to them first."""

    files: Sequence[str] = ()  # each FILE or KEY=FILE
    means: Sequence[str] = ()  # each [KEY=]FILE or [KEY=]V,V,V
    random: bool = False
    convert: bool = False
    quantize: bool = False


@dataclass(frozen=True)
class _Data:
    array: Array = field(repr=False)
    path: Path
    is_text: bool = False


def gather(
    graph: Graph, sources: Sources, seed: int, notes: list[str]
) -> tuple[Graph, dict[int, Array]]:
    """Every input by id, and `graph` at their shapes."""
    found = _read(graph, sources.files)
    means = _means(graph, sources.means, found)
    arrays, quantized = {}, {}
    for tensor_id, data in found.items():
        tensor = graph.tensors[tensor_id]
        with blame(source=str(data.path)):
            if sources.quantize and _holds_real_values(graph, tensor, data):
                array = quantized[tensor_id] = data.array.astype(np.float64)
            else:
                array = tensor_files.fit(data.array, tensor, sources.convert or data.is_text)
        if tensor_id in means:
            array = _centred(graph, tensor, array, means[tensor_id])
        arrays[tensor_id] = array
    if sources.quantize and not quantized:
        notes.append("--quantize-input: no quantized input was given as floats")
    graph = at_shapes(graph, {t.id: arrays.get(t.id, t).shape for t in graph.inputs})
    examples = graph.carried.keys() - graph.carried_constants.keys() - arrays.keys()
    if examples:
        notes.append(
            f"the example values: {listing([t for t in graph.inputs if t.id in examples])}"
        )
    arrays = {**graph.carried, **arrays}
    for tensor_id in quantized:
        arrays[tensor_id] = _quantized(graph, graph.tensors[tensor_id], arrays)
    if missing := [t for t in graph.inputs if t.id not in arrays]:
        if not sources.random:
            hint = "give each with --input KEY=FILE, or have them filled with --random"
            raise GraphError(f"no data for {listing(missing)}", hint=hint, source=graph.source)
        notes.append(f"filled at random: {listing(missing)}")
        arrays = sample_inputs(graph, seed, given=arrays)
    return graph, arrays


def read_inputs(graph: Graph, files: Sequence[str]) -> dict[int, Array]:
    """The arrays of these files, each FILE or KEY=FILE, by id and rounded to their types."""
    arrays = {}
    for tensor_id, data in _read(graph, files).items():
        with blame(source=str(data.path)):
            arrays[tensor_id] = tensor_files.fit(data.array, graph.tensors[tensor_id], True)
    return arrays


def split_key(text: str) -> tuple[str, str]:
    """`KEY=REST`, or an empty key. The name of a file that exists is never split."""
    key, equals, rest = text.partition("=")
    return (key, rest) if equals and not os.path.exists(text) else ("", text)  # noqa: PTH110


def _read(graph: Graph, texts: Sequence[str]) -> dict[int, _Data]:
    """A file named for one input overrides an archive. Others take the inputs left, in order."""
    archived: dict[int, _Data] = {}
    named: dict[int, _Data] = {}
    unnamed = []
    for key, name in map(split_key, texts):
        path = Path(name)
        if key:
            _add(named, tensor := _input(graph, key), _one_array(path, [tensor.shape], key))
        elif tensor_files.format_of(path) in tensor_files.ARCHIVES:
            arrays = tensor_files.read_arrays(path)
            try:
                for tensor_id, array in by_id(graph, arrays).items():
                    _add(archived, graph.tensors[tensor_id], _Data(array, path))
            except GraphError as error:
                error.source = name
                raise
        else:
            unnamed.append(path)
    found = archived | named
    settled = found.keys() | graph.carried_constants.keys()
    left = [t for t in graph.inputs if t.id not in settled]
    if len(unnamed) > len(left):
        raise GraphError("no input is left for it", source=str(unnamed[len(left)]))
    pairs = zip(left, unnamed, strict=False)
    return found | {tensor.id: _one_array(path, [tensor.shape]) for tensor, path in pairs}


def _input(graph: Graph, key: str) -> Tensor:
    (tensor_id,) = by_id(graph, {key: None})
    return graph.tensors[tensor_id]


def _add(found: dict[int, _Data], tensor: Tensor, data: _Data) -> None:
    if found.setdefault(tensor.id, data) is not data:
        raise GraphError(f"input {tensor.label} is in both {found[tensor.id].path} and {data.path}")


def _one_array(path: Path, shapes: Sequence[Shape], key: str = "") -> _Data:
    kind = tensor_files.format_of(path) if path.is_file() else ".txt"  # a pipe can be read once
    if kind == ".npy":
        return _Data(tensor_files.read_array(path), path)
    if kind == ".txt":
        if any(min(shape, default=0) < 0 for shape in shapes):
            hint = "give the open axes sizes with --dim, or use a .npy file"
            raise GraphError(
                "text has no shape, and nor has its input", hint=hint, source=str(path)
            )
        return _Data(read_numbers(path, shapes), path, is_text=True)
    arrays = tensor_files.read_arrays(path)
    if key not in arrays and len(arrays) != 1:
        cause = f"it holds {len(arrays)} arrays, and none is called {key!r}"
        raise GraphError(cause, source=str(path))
    return _Data(arrays[key] if key in arrays else next(iter(arrays.values())), path)


def _means(graph: Graph, texts: Sequence[str], found: dict[int, _Data]) -> dict[int, str]:
    """Each mean as it was typed, by the id of its input."""
    means: dict[int, str] = {}
    with blame(source="--mean"):
        for key, value in map(split_key, texts):
            images = [t for t in graph.inputs if t.rank == 4 and t.role != "constant"]
            if not key and len(images) != 1:
                raise GraphError("say which input it is for", hint="write --mean KEY=VALUES")
            tensor = _input(graph, key) if key else images[0]
            if tensor.id not in found or tensor.id in means:
                raise GraphError(f"input {tensor.label} needs one --input, and at most one mean")
            means[tensor.id] = value
    return means


def _centred(graph: Graph, tensor: Tensor, array: Array, text: str) -> Array:
    """`array` less one value for each channel, or less a whole image."""
    with blame(source="--mean"):
        if array.ndim != 4 or array.dtype not in (np.float32, np.float64):
            cause = f"input {tensor.label} is {tensor.type}, and a mean needs f32 with four axes"
            raise GraphError(cause)
        axis = _channel_axis(graph, tensor)
        per_channel, image = (array.shape[axis],), array.shape[1:]
        if os.path.exists(text):  # noqa: PTH110
            mean = _one_array(Path(text), [per_channel, image]).array
        elif any(each.isalpha() for each in text.lower().replace("e", "")):
            raise GraphError(f"{text!r} is neither a file nor a list of numbers")
        else:
            mean = parse_numbers(text, [per_channel])
        broadcast = tuple(size if n == axis else 1 for n, size in enumerate(array.shape))[1:]
        shapes = (per_channel, broadcast, image, (1, *broadcast), (1, *image))
        if mean.shape not in shapes or mean.dtype.kind not in "fiu":
            wanted = f"numbers of the shape {list(per_channel)} or {list(image)}"
            raise GraphError(f"it is {mean.dtype}{list(mean.shape)}, in place of {wanted}")
    aligned = mean.reshape(broadcast) if mean.ndim == 1 else mean
    return np.asarray(array - aligned, array.dtype)


def _channel_axis(graph: Graph, tensor: Tensor) -> int:
    """As the first op downstream that has a data format says, or else the second axis."""
    while readers := graph.consumers[tensor.id]:
        if data_format := next(filter(None, (op.attrs.get("data_format") for op in readers)), None):
            return 1 if data_format == "NCX" else 3
        if readers[0].outputs[0].shape != tensor.shape or traits_of(readers[0]).permutes:
            break
        tensor = readers[0].outputs[0]
    return 1


def _dequantizer(graph: Graph, tensor: Tensor) -> Op | None:
    readers = (op for op in graph.consumers[tensor.id] if op.inputs[0] == tensor)
    return next((op for op in readers if traits_of(op).converts == "dequantize"), None)


def _holds_real_values(graph: Graph, tensor: Tensor, data: _Data) -> bool:
    """Text has no type, so it counts as real except for constants, such as weights."""
    is_real = tensor.role != "constant" if data.is_text else data.array.dtype.kind == "f"
    return is_real and tensor.dtype is not DType.s32 and _dequantizer(graph, tensor) is not None


def _quantized(graph: Graph, tensor: Tensor, arrays: dict[int, Array]) -> Array:
    """The inverse of the op that dequantizes `tensor`."""
    op = _dequantizer(graph, tensor)
    assert op is not None
    if op.attrs["qtype"] == "per_group" or any(t.id not in arrays for t in op.inputs):
        cause = "--quantize-input needs scales per tensor or channel, in attributes or given inputs"
        raise GraphError(cause, op=op, source=graph.source)
    inputs = (op.outputs[0], *op.inputs[1:])
    inverse = Op(op.id, traits_of(op).inverse, inputs, (tensor,), op.attrs)
    (scaled,) = reference.evaluate(inverse, [arrays[t.id] for t in op.inputs])
    return reference.store(scaled, tensor.dtype)
