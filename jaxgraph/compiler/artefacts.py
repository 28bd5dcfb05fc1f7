"""The three things that go into the disk cache, each keyed by all that it is made from."""

import pickle
import re
from collections.abc import Mapping, Sequence
from typing import Any

import cloudpickle
import jax
from jax.experimental import serialize_executable

from jaxgraph.compiler.disk import DiskCache, source_digest
from jaxgraph.compiler.options import Device
from jaxgraph.graph import Op, Order
from jaxgraph.kernels.cpu.backend import Selection, select_kernels
from jaxgraph.kernels.cpu.runtime import jit
from jaxgraph.kernels.cpu.scope import Scope
from jaxgraph.kernels.cpu.target.host import Target, host
from jaxgraph.kernels.step import Step


def kernel_selection(disk: DiskCache, scope: Scope, ops: Sequence[Op]) -> Selection:
    """Keyed by jaxgraph's source, so only for graphs that no other code has a say in."""
    graph = scope.graph

    def describe() -> object:
        facts = [(i, i in scope.constants, i in scope.barriers) for i in graph.tensors]
        offered = [op.id for op in ops]
        shape = (graph.ops, graph.outputs, graph.fpmath, facts, scope.orders, offered)
        return source_digest(), scope.target, scope.winograd, shape

    def build() -> tuple[Selection, Mapping[int, Order]]:
        return select_kernels(scope, ops), scope.orders

    selection, orders = disk.fetch(describe, build, cloudpickle.dumps, pickle.loads)
    scope.orders.update(orders)
    return selection


def object_code(disk: DiskCache, text: str, isa: Target) -> bytes:
    return disk.fetch(
        lambda: (source_digest("jit.py"), isa.cpu, isa.features, text),
        lambda: jit.object_code(text, isa),
        bytes,
        bytes,
    )


def xla_executable(
    disk: DiskCache,
    lowered: jax.stages.Lowered,
    steps: Sequence[Step],
    device: Device,
    options: dict[str, Any] | None,
) -> jax.stages.Compiled:
    def describe() -> object:
        # The text leaves out the scopes, by which the HLO is mapped back to ops.
        target = (device.client.platform_version, device.device_kind, device.id, host())
        return target, options, [step.scope for step in steps], lowered.as_text()

    def dump(compiled: jax.stages.Compiled) -> bytes:
        if not is_self_contained(lowered.as_text()):
            raise ValueError("the text names neither those arrays' values nor a callback's code")
        return pickle.dumps(serialize_executable.serialize(compiled))

    def load(content: bytes) -> jax.stages.Compiled:
        code, inputs, outputs = pickle.loads(content)
        compiled: jax.stages.Compiled = serialize_executable.deserialize_and_load(
            code, inputs, outputs, backend=device.client, execution_devices=[device]
        )
        return compiled

    return _taking_4_bits(
        disk.fetch(describe, lambda: compile_lowered(lowered, device, options), dump, load)
    )


def is_self_contained(stablehlo: str) -> bool:
    """Callbacks are not, nor is it where newer JAX passes closed-over arrays as arguments."""
    return not re.search(r"jax\.const|python_\w*callback", stablehlo)


def compile_lowered(
    lowered: jax.stages.Lowered, device: Device, options: dict[str, Any] | None
) -> jax.stages.Compiled:
    try:
        return lowered.compile(options)
    except jax.errors.JaxRuntimeError:
        if device.platform != "gpu":
            raise
    # XLA fuses some products with a broadcast that it then cannot tile. cuBLAS takes any product.
    return lowered.compile((options or {}) | {"xla_gpu_enable_triton_gemm": False})


def _taking_4_bits(compiled: jax.stages.Compiled) -> jax.stages.Compiled:
    """Older jaxlibs misreport a 4-bit array's layout, and then refuse it as an argument."""
    if jax.__version_info__ < (0, 12):
        executable: Any = compiled._executable
        pairs = zip(executable.in_avals, executable._xla_in_layouts, strict=True)
        executable._xla_in_layouts = [None if "int4" in x.dtype.name else own for x, own in pairs]
    return compiled
