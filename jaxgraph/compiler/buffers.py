"""Host memory for a call's inputs and outputs, without a page fault for each 4 KB of them."""

import functools
import math
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from jaxgraph.compiler import private_jax
from jaxgraph.compiler.devices import Device
from jaxgraph.graph import Shape
from jaxgraph.kernels.step import ADDRESS

ALIGNMENT = 64  # XLA reads a C-ordered NumPy array in place if it starts at a multiple of this
STAGED_BYTES = 64 << 10  # from this size, our copy of an input is faster than XLA's
RECYCLED_BYTES = 2 << 20  # from this size, page faults cost a call more than recycling does
SPARE_SETS = 2  # `y = program(x)` in a loop holds one set of outputs while it fills the next


def aligned_empty(shape: Shape, dtype: DTypeLike) -> NDArray[Any]:
    """As `np.empty`, but a program can read it without a copy."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    block = np.empty(size + ALIGNMENT, np.uint8)
    start = -block.ctypes.data % ALIGNMENT
    return block[start : start + size].view(dtype).reshape(shape)


def private_copy(array: Any, device: Device) -> jax.Array:
    """`array` on `device`, in memory that no caller can reach."""
    copy = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    with jax.enable_x64(True):  # or JAX would narrow it
        placed: jax.Array = jax.device_put(copy, device)
    return placed


def writable_copy(array: NDArray[Any], sharding: jax.sharding.Sharding) -> jax.Array:
    """`array` in memory of XLA's own, the only kind that a run overwrites in place."""
    block = aligned_empty((array.nbytes + array.itemsize,), np.uint8)
    unaligned = block[array.itemsize :].view(array.dtype).reshape(array.shape)  # so XLA must copy
    unaligned[...] = array
    with jax.enable_x64(True):
        copy: jax.Array = jax.device_put(unaligned, sharding).block_until_ready()
    return copy


def poisoned(shape: Shape, dtype: np.dtype[Any]) -> NDArray[Any]:
    """What a right result is unlikely to hold: NaN, True, or an integer such as 0x5A5A5A5A."""
    if jnp.issubdtype(dtype, np.integer):
        return np.full(shape, 0x5A5A5A5A >> (32 - ml_dtypes.iinfo(dtype).bits), dtype)
    return np.full(shape, np.nan, dtype)


class Addresses:
    """What generated kernels take in place of some arrays. One serves one call at a time.

    XLA reads the operands where they lie, and so holds their lines, and with those the arrays,
    until the run is over, even if an interrupt ends the call sooner.
    """

    def __init__(self, count: int, device: Device) -> None:
        self._lines = _Lines(count)
        self._operands = []
        for line in np.asarray(self._lines)[:, : ADDRESS.size]:
            # JAX takes its own arrays much faster, but one that is a copy would not see a change.
            alias = jax.device_put(line, device)
            is_alias = alias.unsafe_buffer_pointer() == line.ctypes.data
            self._operands.append(alias if is_alias else line)

    def of(self, arrays: Sequence[Any]) -> list[Any]:
        self._lines.arrays = [np.ascontiguousarray(array) for array in arrays]
        self._lines.words[:, 0] = [array.ctypes.data for array in self._lines.arrays]
        return self._operands

    def release(self) -> None:
        """After the run."""
        self._lines.arrays = []


class _Lines:
    def __init__(self, count: int) -> None:
        self.words = aligned_empty((count, ALIGNMENT // 8), np.uint64)
        self.arrays: list[NDArray[Any]] = []
        self.__array_interface__ = self.words.view(ADDRESS.dtype).__array_interface__


def address_table(arrays: Sequence[jax.Array], device: Device) -> jax.Array:
    """Pairs of words, and a last one of zeros. The caller keeps `arrays` alive."""
    addresses = np.array([*(array.unsafe_buffer_pointer() for array in arrays), 0], np.uint64)
    return private_copy(addresses.view(np.uint32).reshape(-1, 2), device)


def needs_staging(array: Any, by_address: bool) -> bool:
    """Whether `array` would be copied into fresh pages before it is read."""
    return (
        isinstance(array, np.ndarray)
        and array.nbytes >= STAGED_BYTES
        and not (array.flags.c_contiguous and (by_address or array.ctypes.data % ALIGNMENT == 0))
    )


class Staging:
    """Aligned arrays that are lent for the length of one call."""

    def __init__(self) -> None:
        self._spare: dict[int, NDArray[Any]] = {}

    def take(self, key: int, shape: Shape, dtype: np.dtype[Any]) -> NDArray[Any]:
        """One key always has one shape and type."""
        spare = self._spare.pop(key, None)
        return aligned_empty(shape, dtype) if spare is None else spare

    def give_back(self, arrays: dict[int, NDArray[Any]]) -> None:
        self._spare.update(arrays)


def _public_device_put(aval: Any, sharding: Any, arrays: list[Any], devices: list[Device]) -> Any:
    return jax.device_put(arrays[0], sharding)


# What `jax.device_put` comes to, at a tenth of its cost.
_device_put = private_jax.batched_device_put or _public_device_put
# Without it, a lease ends at JAX's next call, and a run may get fresh buffers meanwhile.
_collect_garbage = private_jax.collect_garbage or (lambda: None)


class Recycler:
    """Finds results that no caller can reach any more, so that a run may overwrite them.

    A caller never gets a result itself, but a read-only alias that holds a lease on its memory.
    Every further alias, be it NumPy's, DLPack's or JAX's, keeps that one alive, and so the lease.
    """

    def __init__(self, compile_allocator: Callable[[], jax.stages.Compiled]) -> None:
        self._allocator, self._lock = functools.cache(compile_allocator), threading.Lock()
        self._lent: deque[list[tuple[jax.Array, weakref.ref[_Lease]]]] = deque(maxlen=SPARE_SETS)
        self._types: list[tuple[Any, Any, list[Device], int]] = []  # JAX is slow to tell them

    def prepare(self) -> None:
        self._allocator()

    def take(self) -> list[jax.Array]:
        """Buffers for a run's results."""
        _collect_garbage()  # only now does JAX drop dead leases
        with self._lock:
            for position, loans in enumerate(self._lent):  # the newest may still be in a cache
                if all(lease() is None for _, lease in loans):
                    del self._lent[position]
                    return [result for result, _ in loans]
        return list(self._allocator()())

    def lend(self, results: Sequence[jax.Array]) -> list[jax.Array]:
        """Aliases of `results`, which must be ready."""
        if not self._types:
            self._types = [(x.aval, x.sharding, [x.device], x.nbytes) for x in results]
        leases = [_Lease(x, size) for x, (*_, size) in zip(results, self._types, strict=True)]
        with self._lock:
            self._lent.appendleft([(lease.result, weakref.ref(lease)) for lease in leases])
        return [
            _device_put(
                aval, sharding, [np.ndarray(aval.shape, aval.dtype, np.asarray(x))], devices
            )
            for x, (aval, sharding, devices, _) in zip(leases, self._types, strict=True)
        ]


class _Lease:
    def __init__(self, result: jax.Array, size: int) -> None:
        self.result = result
        self.__array_interface__ = {
            "version": 3,
            "data": (result.unsafe_buffer_pointer(), True),
            "shape": (size,),
            "typestr": "|u1",
        }
