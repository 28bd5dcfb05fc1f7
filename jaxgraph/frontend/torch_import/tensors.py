"""PyTorch's CPU tensors as NumPy arrays, and back, in the same memory.

`Tensor.numpy` will not do: it lacks bf16, and forbids resizing the tensor ever after.
"""

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
import torch
from numpy.typing import NDArray

from jaxgraph.graph import DType, Order, Tensor
from jaxgraph.graph.model import dense_strides

_NAMES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")
NUMPY_TYPES = {getattr(torch, name): np.dtype(name) for name in _NAMES}
NUMPY_TYPES[torch.bfloat16] = np.dtype(ml_dtypes.bfloat16)


class _Memory:
    """Elements as plain integers. An array made of this keeps `owner` alive."""

    def __init__(
        self, owner: Any, address: int, shape: Sequence[int], strides: Sequence[int], width: int
    ) -> None:
        self._owner = owner
        self.__array_interface__ = {
            "version": 3,
            "data": (address, False),
            "shape": tuple(shape),
            "strides": tuple(stride * width for stride in strides),
            "typestr": f"<i{width}",
        }


def why_it_cannot_cross(tensor: Any) -> str | None:
    if tensor.device.type != "cpu":
        return f"it has tensors on {tensor.device}"
    if tensor.layout != torch.strided:
        return f"it has tensors of layout {tensor.layout}"
    if tensor.dtype not in NUMPY_TYPES:
        return f"it has tensors of {tensor.dtype}"
    return "it has a lazily negated tensor" if tensor.is_neg() else None


def as_numpy(tensor: Any) -> NDArray[Any]:
    dtype = NUMPY_TYPES[tensor.dtype]
    if not tensor.numel():  # it has no address
        return np.empty(tensor.shape, dtype)
    memory = _Memory(tensor, tensor.data_ptr(), tensor.shape, tensor.stride(), dtype.itemsize)
    return np.asarray(memory).view(dtype)


def as_torch(array: NDArray[Any], strides: Sequence[int] | None = None) -> Any:
    """Writable even if `array` is not. `strides` may differ from its own on axes of size 1."""
    dtype, width = getattr(torch, array.dtype.name), array.itemsize
    strides = strides or [stride // width for stride in array.strides]
    if not array.size:
        return torch.empty_strided(array.shape, strides, dtype=dtype, device="cpu")
    memory = _Memory(array, array.ctypes.data, array.shape, strides, width)
    return torch.from_numpy(np.asarray(memory)).view(dtype)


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
