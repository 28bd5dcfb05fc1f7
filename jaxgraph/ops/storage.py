"""How tensors travel through JAX.

JAX cuts 64-bit integers to 32 bits unless the whole process enables x64, so an s64 tensor
travels as uint32 with a trailing axis of two words, the low one first.
"""

import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgraph.graph import DType, Shape, Tensor

assert sys.byteorder == "little", "word pairs are views of little-endian integers"


def spec(tensor: Tensor) -> jax.ShapeDtypeStruct:
    if tensor.dtype is DType.s64:
        return jax.ShapeDtypeStruct((*tensor.shape, 2), np.uint32)
    return jax.ShapeDtypeStruct(tensor.shape, tensor.dtype.numpy)


def logical_shape(stored: Shape, dtype: DType) -> Shape:
    return stored[:-1] if dtype is DType.s64 else stored


def to_storage(array: Any, dtype: DType) -> Any:
    """A caller's array, which may be a tracer, as the lowerings take it."""
    if dtype is not DType.s64:
        return array
    if isinstance(array, jax.core.Tracer):
        low = array.astype(np.uint32)
        high = array >> 32 if array.dtype.itemsize == 8 else jnp.where(array < 0, -1, 0)
        return jnp.stack([low, high.astype(np.uint32)], axis=-1)
    return np.asarray(array).astype(np.int64, order="C")[..., np.newaxis].view(np.uint32)


def from_storage(array: Any, dtype: DType) -> Any:
    """A lowering's result as the caller gets it."""
    if dtype is not DType.s64:
        return array
    with jax.enable_x64(True):
        return jax.lax.bitcast_convert_type(array, np.int64)


def on_host(array: Any, dtype: DType) -> Any:
    """A NumPy copy of a stored array, in its own type."""
    copy = np.array(array, order="C")
    return copy.view(np.int64)[..., 0] if dtype is DType.s64 else copy
