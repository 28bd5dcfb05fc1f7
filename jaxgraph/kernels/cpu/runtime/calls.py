"""A kernel's launch as a JAX function: on XLA's buffers, or with some of them in an arena."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxgraph.graph import Order, Tensor
from jaxgraph.graph.dtypes import BY_NUMPY
from jaxgraph.kernels.cpu.runtime.code import FFI_TARGET, Code
from jaxgraph.kernels.cpu.runtime.handler import IN_TABLE
from jaxgraph.kernels.orders import to_logical, to_physical
from jaxgraph.kernels.step import Joining, Step

_HANDLE = jax.core.ShapedArray((2,), np.uint32)  # holds the arena's address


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

    def _operand(self, number: int, array: jax.Array) -> jax.Array:
        physical, output = to_physical(array, self.reads[number]), self.aliases.get(number)
        if output is None:
            return physical
        return physical.reshape(_physical_type(self.outputs[output], self.writes[output]).shape)


@dataclass(frozen=True)
class ArenaCall:
    """Launches in one call. It takes and gives only XLA's buffers, and after them a handle."""

    steps: Sequence[Step]
    offsets: Mapping[int, int]  # of the tensors in the arena, by id
    joining: Joining | None
    arena_bytes: int
    is_first: bool  # it takes the arena from the pool, and has no handle to take
    is_last: bool  # it gives it back

    @cached_property
    def outputs(self) -> list[Tensor]:
        return [t for step in self.steps for t in step.outputs if t.id not in self.offsets]

    @cached_property
    def inputs(self) -> list[Tensor]:
        own = {t.id for t in self.outputs}
        read = {t.id: t for step in self.steps for t in step.inputs}
        own.update(self.joining.constants if self.joining else ())
        passed = [t for i, t in read.items() if i not in own and i not in self.offsets]
        return [self.joining.table, *passed] if self.joining else passed

    def __call__(self, *arrays: jax.Array) -> list[jax.Array]:
        inputs, outputs = ({t.id: n for n, t in enumerate(x)} for x in (self.inputs, self.outputs))
        # The handler numbers XLA's buffers from -1 down: the handle, results, then operands.
        numbers = {i: -2 - position for position, i in enumerate([*outputs, *inputs])}
        operands, orders, aliases = list(arrays), dict[int, Order](), []
        constants = self.joining.constants if self.joining else ()
        numbers |= {i: IN_TABLE - position for position, i in enumerate(constants)}
        places: list[int] = [self.arena_bytes, self.is_first, self.is_last]
        for step in self.steps:
            call, tensors = step.lower, (*step.outputs, *step.inputs)
            assert isinstance(call, KernelCall)
            call.code.load()
            places += call.code.key, len(tensors)
            places += (self.offsets.get(t.id, numbers.get(t.id, 0)) for t in tensors)
            orders |= {t.id: order for t, order in zip(step.outputs, call.writes, strict=True)}
            for n, at in ((n, inputs[t.id]) for n, t in enumerate(step.inputs) if t.id in inputs):
                operands[at] = call._operand(n, arrays[at])
                if n in call.aliases:
                    aliases.append((at, 1 + outputs[step.outputs[call.aliases[n]].id]))
        types = (_physical_type(t, orders[t.id]) for t in self.outputs)
        handle, *results = _launch_p.bind(
            *operands,
            key=places[3],
            aliases=tuple(aliases),
            places=tuple(places),
            types=(_HANDLE, *(jax.core.ShapedArray(x.shape, x.dtype) for x in types)),
        )
        return [*map(to_logical, results, (orders[i] for i in outputs)), handle]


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
