"""Tensors in the protocol's two forms: JSON numbers, and little-endian bytes."""

import itertools
import json
import math
import reprlib
from typing import Any

import ml_dtypes
import numpy as np
import orjson
from numpy.typing import NDArray

from jaxgraph.graph import DType, GraphError, Shape
from jaxgraph.graph.limits import MAX_RANK, MAX_TENSOR_BYTES
from jaxgraph.service.messages import BytesLike

Array = NDArray[Any]

_EXACT_BELOW = 2**53  # a larger integer written with a point may have been rounded
_DATATYPES = {
    DType.f32: "FP32",
    DType.bf16: "BF16",
    DType.f16: "FP16",
    DType.s64: "INT64",
    DType.s32: "INT32",
    DType.s8: "INT8",
    DType.u8: "UINT8",
    DType.boolean: "BOOL",
    DType.f64: "FP64",
    DType.s16: "INT16",
    DType.u16: "UINT16",
    DType.u32: "UINT32",
    DType.u64: "UINT64",
}
# The protocol lacks these types, so each travels as the narrowest one that holds all its values.
_CARRIERS = {
    DType.f8_e5m2: DType.f16,
    DType.f8_e4m3: DType.f16,
    DType.s4: DType.s8,
    DType.u4: DType.u8,
}


def carrier(dtype: DType) -> DType:
    return _CARRIERS.get(dtype, dtype)


def datatype(dtype: DType) -> str:
    if carrier(dtype) not in _DATATYPES:
        raise GraphError(f"the protocol has no type for {dtype}")
    return _DATATYPES[carrier(dtype)]


def read_shape(sizes: list[Any]) -> Shape:
    if len(sizes) > MAX_RANK:
        raise GraphError(f"the shape has rank {len(sizes)}; the limit is {MAX_RANK}")
    if not all(type(size) is int and size >= 0 for size in sizes):
        raise GraphError(f"a shape holds integers of 0 or more, not {reprlib.repr(sizes)}")
    if math.prod(filter(None, sizes)) > MAX_TENSOR_BYTES:
        raise GraphError(f"the shape {reprlib.repr(sizes)} is too large")
    return tuple(sizes)


def from_bytes(data: BytesLike, dtype: DType, shape: Shape) -> Array:
    """A view of `data` wherever that is possible."""
    wire = carrier(dtype).numpy
    if len(data) != (size := math.prod(shape) * wire.itemsize):
        raise GraphError(f"{datatype(dtype)}{list(shape)} takes {size} bytes, not {len(data)}")
    if dtype is DType.boolean:  # kernels rely on a true byte being 1
        return np.frombuffer(data, np.uint8).astype(np.bool_).reshape(shape)
    values = np.require(np.frombuffer(data, wire), requirements="A")
    return (_narrowed(values, dtype) if dtype in _CARRIERS else values).reshape(shape)


def from_json(data: list[Any], dtype: DType, shape: Shape) -> Array:
    """`data` is flat and row-major, or nested as `shape` says."""
    if data and isinstance(data[0], list):
        data = _flattened(data, shape)
    if len(data) != (size := math.prod(shape)):
        raise GraphError(f"the shape {list(shape)} takes {size} values, not {len(data)}")
    allowed = {int, float} if dtype.is_float else {int} if dtype.is_integer else {int, bool}
    if not set(map(type, data)) <= allowed:
        for value in data:
            is_whole = type(value) is float and value.is_integer() and abs(value) < _EXACT_BELOW
            if type(value) not in allowed and not is_whole:
                raise GraphError(f"{reprlib.repr(value)} is no {datatype(dtype)} value")
    whole = np.uint64 if dtype is DType.u64 else np.int64
    try:
        values = np.fromiter(data, np.float64 if dtype.is_float else whole, size)
    except OverflowError:
        raise GraphError(f"a value is outside the range of {dtype}") from None
    return _narrowed(values, dtype).reshape(shape)


def to_bytes(array: Array, dtype: DType) -> memoryview:
    flat = np.ascontiguousarray(array, carrier(dtype).numpy).reshape(-1)
    return flat.view(np.uint8).data


def to_json(array: Array, dtype: DType) -> orjson.Fragment:
    written = DType.f32 if dtype.is_float and dtype.bits < 32 else carrier(dtype)
    flat = np.ascontiguousarray(array, written.numpy).reshape(-1)
    if np.isfinite(flat).all():
        return orjson.Fragment(orjson.dumps(flat, option=orjson.OPT_SERIALIZE_NUMPY))
    # orjson would write null, which loses the difference between NaN and the infinities.
    return orjson.Fragment(json.dumps(flat.tolist(), separators=(",", ":")))


def _flattened(data: list[Any], shape: Shape) -> list[Any]:
    level = [data]
    for size in shape:
        if not all(isinstance(row, list) and len(row) == size for row in level):
            raise GraphError(f"the nested lists do not have the shape {list(shape)}")
        level = list(itertools.chain.from_iterable(level))
    return level


def _narrowed(values: Array, dtype: DType) -> Array:
    """Floats are rounded, but nothing may wrap around or overflow."""
    with np.errstate(all="ignore"):
        result = values.astype(dtype.numpy)
        if dtype.is_float:
            lost = ~np.isfinite(result) & ~np.isnan(values) & (result != values)
        elif dtype.is_integer:
            limits = ml_dtypes.iinfo(dtype.numpy)
            lost = (values < limits.min) | (values > limits.max)
        else:
            lost = values != result
    if lost.any():
        raise GraphError(f"{values[lost.argmax()]} is outside the range of {dtype}")
    return result
