"""Steps that make one XLA executable, and the forms in which it is compiled."""

import itertools
import re
import threading
import time
import zlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from typing import Any

import jax
import numpy as np
from jax.sharding import make_single_device_sharding

from jaxgraph.compiler import hlo
from jaxgraph.compiler.cache import artefacts
from jaxgraph.compiler.cache.disk import NO_CACHE, DiskCache
from jaxgraph.compiler.devices import Device
from jaxgraph.compiler.partitions import workspace
from jaxgraph.compiler.planning.tracing import trace
from jaxgraph.graph import DType, FpMath, Op, Order, Tensor
from jaxgraph.kernels.backends import backend_for
from jaxgraph.kernels.orders import to_logical, to_physical
from jaxgraph.kernels.step import ADDRESS, SCOPE, Joining, Step
from jaxgraph.ops import storage, traits_of
from jaxgraph.ops.opaque import equation_of, needs_x64, x64_if

Originals = dict[Hashable, tuple[jax.stages.Compiled, list[str]]]  # each with its steps' scopes
_ids = itertools.count(100_000)
_TABLE_ID = -1 << 62  # below that of any temporary


@dataclass(eq=False)
class Partition:
    """Takes and gives its tensors in memory order. Packed weights are inputs with negative ids."""

    steps: tuple[Step, ...]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    orders: Mapping[int, Order]
    device: Device
    xla_options: Mapping[str, Any]
    fpmath: FpMath
    disk: DiskCache = NO_CACHE
    # Shared by the partitions of one executable, so that repeated layers compile once.
    originals: Originals = field(default_factory=dict, repr=False)
    has_extensions: bool = True  # whether a rule of the user's may be among its steps
    donated: int = 0  # so many of its last inputs are given up, in the order of their successors
    id: int = field(default_factory=_ids.__next__)
    planning_ms: float = 0.0  # its share of generating kernels and folding constants
    compile_ms: float = 0.0  # in XLA
    addressed: frozenset[int] = frozenset()  # inputs that a plain call passes by their addresses
    constants: frozenset[int] = frozenset()  # inputs that are the same arrays in each call
    recycled: bool = False  # whether a plain call passes buffers for the outputs
    on_compile: "Callable[[Partition], None] | None" = field(default=None, repr=False)
    _forms: dict[tuple[bool, bool, bool], jax.stages.Compiled] = field(
        default_factory=dict, repr=False
    )
    _bound: tuple[jax.stages.Compiled, tuple[int, ...]] | None = field(default=None, repr=False)
    _renamed: dict[str, str] = field(default_factory=dict, repr=False)  # the original's scopes
    _lock: threading.RLock = field(default_factory=threading.RLock, repr=False)

    @cached_property
    def ops(self) -> tuple[Op, ...]:
        return tuple({op.id: op for step in self.steps for op in step.ops}.values())

    def giving(self, tensors: Sequence[Tensor], further_options: Mapping[str, Any]) -> "Partition":
        """One that is yet to be compiled, and also gives those of `tensors` that it makes."""
        own = {t.id for step in self.steps for t in step.outputs} - {t.id for t in self.outputs}
        outputs = (*self.outputs, *(t for t in tensors if t.id in own))
        options = {**self.xla_options, **further_options}
        ports = self.steps, self.inputs, outputs, self.orders
        return Partition(*ports, self.device, options, self.fpmath)

    def spec(self, tensor: Tensor) -> jax.ShapeDtypeStruct:
        logical = storage.spec(tensor)
        shape = (*(tensor.shape[a] for a in self._order(tensor)), *logical.shape[tensor.rank :])
        return jax.ShapeDtypeStruct(
            shape, logical.dtype, sharding=make_single_device_sharding(self.device)
        )

    def _order(self, tensor: Tensor) -> Order:
        return tensor.order if tensor is self.joining.table else self.orders[tensor.id]

    def traced(
        self,
        reuse: bool = True,
        by_address: bool = False,
        in_arena: bool = False,
        spare_bytes: Sequence[int] = (),
    ) -> jax.stages.Traced:
        """With `reuse`, it takes a buffer for each output after the inputs, and overwrites it.

        Buffers of `spare_bytes` for its workspace follow those, and come back after the outputs.
        """
        inputs = self.plain_inputs if in_arena else self.inputs

        def partition(*arrays: jax.Array) -> list[jax.Array]:
            given = zip(inputs, arrays, strict=False)
            values = {t.id: to_logical(array, self._order(t)) for t, array in given}
            trace(self._steps_in_arena if in_arena else self.steps, values)
            results = [to_physical(values[t.id], self.orders[t.id]) for t in self.outputs]
            return results + self._unwritten(spare, after=results) if spare else results

        # JAX's own persistent cache tells modules apart by name, but not by their scopes.
        partition.__name__ += f"_{zlib.crc32(repr(self._scopes).encode()):08x}"
        specs = [self.spec(t) for t in (*inputs, *(self.outputs if reuse else ()))]
        for n, tensor in enumerate(inputs):
            if by_address and tensor.id in self.addressed:
                specs[n] = specs[n].update(shape=ADDRESS.shape, dtype=ADDRESS.dtype)
        spare = [specs[0].update(shape=(size,), dtype=np.uint8) for size in spare_bytes]
        specs += spare
        return jax.jit(
            partition,
            donate_argnums=range(len(inputs) - self.donated, len(specs)),
            keep_unused=True,
            out_shardings=make_single_device_sharding(self.device),
        ).trace(*specs)

    @property
    def compiled(self) -> jax.stages.Compiled:
        """The kernels that `bind` runs, with their intermediates in XLA's temporary memory."""
        return self._form((True, False, False))

    @property
    def bound(self) -> jax.stages.Compiled:
        """The form that `bind` runs: `compiled`, with a workspace if that memory is large."""
        return self._bind()[0]

    @property
    def workspace_sizes(self) -> tuple[int, ...]:
        return self._bind()[1]

    def _bind(self) -> tuple[jax.stages.Compiled, tuple[int, ...]]:
        with self._lock:
            if self._bound is None:
                compiled, start = self.compiled, time.perf_counter()
                is_free = backend_for(self.device).has_free_buffers
                sizes = workspace.sizes_for(compiled) if is_free else ()
                if sizes:
                    compiled = self._compile(True, False, False, sizes)
                    self.compile_ms += (time.perf_counter() - start) * 1e3
                self._bound = compiled, sizes
            return self._bound

    def plain(self) -> jax.stages.Compiled:
        """The form that a plain call runs."""
        return self._form((self.recycled, bool(self.addressed), bool(self.arena_bytes)))

    @cached_property
    def plain_inputs(self) -> tuple[Tensor, ...]:
        """What that form takes. Each operand costs a call time, so a table stands for constants."""
        read = {t.id for step in self._steps_in_arena for t in step.inputs}
        if self.joining.table.id not in read:
            return self.inputs
        return self.joining.table, *(t for t in self.inputs if t.id in read)

    @cached_property
    def joining(self) -> Joining:
        constants = [t.id for t in self.inputs if t.id in self.constants]
        return Joining(constants, Tensor(_TABLE_ID, DType.u32, (len(constants) + 1, 2)))

    @cached_property
    def arena_bytes(self) -> int:
        """Of the intermediates that a plain call keeps outside XLA's memory."""
        return max(step.arena_bytes for step in self._steps_in_arena)

    @cached_property
    def _steps_in_arena(self) -> Sequence[Step]:
        equations = filter(None, map(equation_of, self.ops))
        if any(each.calls_python for each in equations):  # an exception would strand the arena
            return self.steps
        return backend_for(self.device).with_arena(
            self.steps, {t.id for t in self.outputs}, self.joining
        )

    def allocator(self) -> jax.stages.Compiled:
        """Gives fresh buffers for the outputs."""
        specs = [self.spec(t) for t in self.outputs]
        allocate = jax.jit(lambda: self._unwritten(specs), out_shardings=specs[0].sharding)
        with x64_if(needs_x64(self.ops)):
            lowered = allocate.lower()
        return artefacts.xla_executable(self.disk, lambda: lowered, (), self.device, None)

    def _unwritten(
        self, specs: Sequence[jax.ShapeDtypeStruct], after: Sequence[jax.Array] = ()
    ) -> list[jax.Array]:
        cache = partial(artefacts.object_code, self.disk)
        return backend_for(self.device).buffers(specs, cache, after)

    def _form(self, key: tuple[bool, bool, bool]) -> jax.stages.Compiled:
        if key not in self._forms:
            with self._lock:
                if key not in self._forms:
                    start = time.perf_counter()
                    self._forms[key] = self._compile(*key)
                    self.compile_ms = (time.perf_counter() - start) * 1e3
                    if self.on_compile:
                        self.on_compile(self)
        return self._forms[key]

    def hlo_text(self) -> str:
        """The optimised HLO of `compiled`, under this partition's own op ids."""
        text = self.compiled.as_text() or ""
        return SCOPE.sub(lambda scope: self._renamed.get(scope[0], scope[0]), text)

    def kernels(self) -> tuple[hlo.Kernel, ...]:
        """The launches of one run under `bind`, in the order of its schedule."""
        return hlo.read_kernels(self.hlo_text())

    @property
    def _scopes(self) -> list[str]:
        return [step.scope for step in self.steps]

    def _is_ours(self) -> bool:
        """Whether its steps' keys say all that they do, given jaxgraph's source."""
        is_built_in = all(traits_of(op).built_in and not equation_of(op) for op in self.ops)
        return is_built_in and not self.has_extensions and self.device.platform == "cpu"

    def _recipe(self, reuse: bool, by_address: bool, in_arena: bool) -> object:
        steps = [(x.key, [t.id for t in (*x.inputs, *x.outputs)]) for x in self.steps]
        ports = [(t.id, t.type, self.orders[t.id]) for t in (*self.inputs, *self.outputs)]
        passing = reuse, in_arena, self.donated, sorted(self.addressed) if by_address else None
        return steps, ports, self.joining.constants, len(self.inputs), self.fpmath, passing

    def _compile(
        self, reuse: bool, by_address: bool, in_arena: bool, spare_bytes: Sequence[int] = ()
    ) -> jax.stages.Compiled:
        @cache
        def lower() -> jax.stages.Lowered:
            with x64_if(needs_x64(self.ops)):
                traced = self.traced(reuse, by_address, in_arena, spare_bytes)
                lowered: jax.stages.Lowered = traced.lower()
            return lowered

        options = dict(self.xla_options)
        build = partial(
            artefacts.xla_executable, self.disk, lower, self.steps, self.device, options
        )
        # Equal text would not show which of several steps made an instruction.
        if len(self.steps) > 1:
            is_described = self._is_ours() and not spare_bytes  # whose kernel tracing must load
            return build(
                partial(self._recipe, reuse, by_address, in_arena) if is_described else None
            )
        if not artefacts.is_self_contained(text := lower().as_text()):
            return build()
        key = self.device, re.sub(r"@jit_partition_\w+", "", text, count=1)
        if key not in self.originals:
            self.originals[key] = build(), self._scopes
        compiled, scopes = self.originals[key]
        if reuse and not by_address and not spare_bytes:
            self._renamed = dict(zip(scopes, self._scopes, strict=True))
        return compiled
