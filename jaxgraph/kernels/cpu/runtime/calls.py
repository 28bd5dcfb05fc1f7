"""A kernel's launch as a JAX function: on XLA's buffers, or with some of them in an arena."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxgraph.graph import Order, Tensor
from jaxgraph.graph.dtypes import BY_NUMPY
from jaxgraph.kernels.cpu.runtime.code import FFI_TARGET, Code
from jaxgraph.kernels.orders import to_logical, to_physical

_HANDLE = jax.core.ShapedArray((2,), np.uint32)  # holds the arena's address


@dataclass(frozen=True)
class Places:
    """Where one launch finds its buffers."""

    arena_bytes: int
    is_first: bool  # it takes the arena from the pool
    is_last: bool  # it gives it back
    offsets: Sequence[int | None]  # of its outputs and then its inputs. None for one of XLA's


@dataclass(frozen=True)
class KernelCall:
    """It takes and gives arrays of logical shape."""

    code: Code
    outputs: Sequence[Tensor]
    reads: Sequence[Order]
    writes: Sequence[Order]
    aliases: Mapping[int, int]  # by the number of an input, that of the output that overwrites it

    def __call__(self, *arrays: jax.Array) -> list[jax.Array]:
        results = list(map(_physical_type, self.outputs, self.writes))
        operands = [self._operand(n, array) for n, array in enumerate(arrays)]
        physical = self.code.call(results, operands, dict(self.aliases))
        return list(map(to_logical, physical, self.writes))

    def on_host(self, operands: Sequence[Any], results: Sequence[Any]) -> None:
        written = list(map(to_physical, results, self.writes))
        assert not self.aliases and all(array.flags.c_contiguous for array in written)
        self.code.run([*written, *self.as_read(operands)])

    def as_read(self, operands: Sequence[Any]) -> list[Any]:
        """Host arrays with the bytes that the kernel expects."""
        return list(map(_as_xla_has_it, map(to_physical, operands, self.reads)))

    def in_arena(self, places: Places, *arrays: jax.Array) -> list[jax.Array]:
        """Only XLA's buffers are passed, and after them the handle from the launch before."""
        count = len(self.outputs)
        outside = [n for n, offset in enumerate(places.offsets) if offset is None]
        written, read = [n for n in outside if n < count], [n for n in outside if n >= count]
        operands = [self._operand(n - count, x) for x, n in zip(arrays, read, strict=False)]
        pairs = ((n + count, output) for n, output in self.aliases.items() if output in written)
        aliases = tuple((read.index(n), 1 + written.index(output)) for n, output in pairs)
        types = [_physical_type(self.outputs[n], self.writes[n]) for n in written]
        # The scheduler numbers XLA's buffers from -1 down: the handle, results, then operands.
        numbers = {n: -2 - position for position, n in enumerate(outside)}
        entries = [numbers.get(n, offset) for n, offset in enumerate(places.offsets)]
        self.code.load_for_trace()
        handle, *results = _launch_p.bind(
            *operands,
            *arrays[len(read) :],
            key=self.code.key,
            aliases=aliases,
            places=(places.arena_bytes, places.is_first, places.is_last, *entries),
            types=(_HANDLE, *(jax.core.ShapedArray(x.shape, x.dtype) for x in types)),
        )
        return [*map(to_logical, results, (self.writes[n] for n in written)), handle]

    def _operand(self, number: int, array: jax.Array) -> jax.Array:
        physical, output = to_physical(array, self.reads[number]), self.aliases.get(number)
        if output is None:
            return physical
        return physical.reshape(_physical_type(self.outputs[output], self.writes[output]).shape)


def _as_xla_has_it(array: Any) -> Any:
    """Without gaps, and with two 4-bit elements to a byte."""
    array = np.ascontiguousarray(array)
    if BY_NUMPY[array.dtype].bits != 4:
        return array
    codes = array.reshape(-1).view(np.uint8)
    pairs = (np.append(codes, np.uint8(0)) if codes.size % 2 else codes).view(np.uint16)
    return (pairs & 0xF | pairs >> 4 & 0xF0).astype(np.uint8)


def _physical_type(tensor: Tensor, order: Order) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct([tensor.shape[axis] for axis in order], tensor.dtype.numpy)


def _lower(
    context: Any, *operands: Any, key: int, places: Sequence[int], types: Any, aliases: Any
) -> Any:
    """Without a side effect, XLA could merge two launches, or move one out of its loop."""
    lowering = jax.ffi.ffi_lowering(
        FFI_TARGET, has_side_effect=True, operand_output_aliases=dict(aliases)
    )
    return lowering(context, *operands, key=np.int64(key), places=np.array(places, np.int64))


_launch_p = Primitive("launch")
_launch_p.multiple_results = True
_launch_p.def_abstract_eval(lambda *_, types, **others: types)
mlir.register_lowering(_launch_p, _lower)
