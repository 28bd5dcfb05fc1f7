"""PyTorch's CPU tensors as NumPy arrays, and back, in the same memory.

`Tensor.numpy` will not do: it lacks bf16, and forbids resizing the tensor ever after.
"""

import functools
from typing import Any

import ml_dtypes
import numpy as np
import torch
from numpy.typing import NDArray

from jaxgraph.graph import DType, GraphError, Order, Shape, Tensor
from jaxgraph.graph.model import dense_strides

_NAMES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")
NUMPY_TYPES = {getattr(torch, name): np.dtype(name) for name in _NAMES}
NUMPY_TYPES[torch.bfloat16] = np.dtype(ml_dtypes.bfloat16)


class _Memory:
    """An array made of this keeps `owner` alive."""

    def __init__(self, owner: Any, address: int, layout: dict[str, Any]) -> None:
        self._owner, self.__array_interface__ = owner, layout | {"data": (address, False)}


@functools.lru_cache(maxsize=1024)
def _layout(shape: Shape, strides: Shape, dtype: Any) -> dict[str, Any]:
    """For NumPy, which knows bf16 only as integers."""
    plain = NUMPY_TYPES[torch.int16 if dtype is torch.bfloat16 else dtype]
    steps = tuple(stride * plain.itemsize for stride in strides)
    return {"version": 3, "shape": tuple(shape), "strides": steps, "typestr": plain.str}


def why_it_cannot_cross(tensor: Any) -> str | None:
    if tensor.device.type != "cpu":
        return f"it has tensors on {tensor.device}"
    if tensor.layout != torch.strided:
        return f"it has tensors of layout {tensor.layout}"
    if tensor.dtype not in NUMPY_TYPES:
        return f"it has tensors of {tensor.dtype}"
    return "it has a lazily negated tensor" if tensor.is_neg() else None


def as_numpy(tensor: Any) -> NDArray[Any]:
    dtype = tensor.dtype
    if not (address := tensor.data_ptr()):
        if tensor.numel():
            raise GraphError("a tensor's storage has been freed")
        return np.empty(tensor.shape, NUMPY_TYPES[dtype])
    array = np.asarray(_Memory(tensor, address, _layout(tensor.shape, tensor.stride(), dtype)))
    return array.view(NUMPY_TYPES[dtype]) if dtype is torch.bfloat16 else array


def as_torch(array: NDArray[Any], shape: Shape, strides: Shape, dtype: Any) -> Any:
    """The memory of a dense `array` as such a tensor, which is writable even if `array` is not."""
    if not array.size:
        return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    memory = _Memory(array, array.ctypes.data, _layout(shape, strides, dtype))
    tensor = torch.from_numpy(np.asarray(memory))
    return tensor.view(dtype) if dtype is torch.bfloat16 else tensor


def order_of(tensor: Any) -> Order:
    return Tensor(0, DType.f32, tuple(tensor.shape), tensor.stride()).order


def is_dense(tensor: Any) -> bool:
    """Whether its elements fill a span of memory, each once."""
    dense = dense_strides(tuple(tensor.shape), order_of(tensor))
    axes = zip(tensor.shape, tensor.stride(), dense, strict=True)
    return not tensor.numel() or all(size == 1 or a == b for size, a, b in axes)


def extent(tensor: Any) -> int:
    """The bytes from its first element to the end of its last."""
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    last = sum((size - 1) * stride for size, stride in axes)
    return int((last + 1) * tensor.element_size()) if tensor.numel() else 0
