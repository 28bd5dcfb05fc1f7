"""The three things that go into the disk cache, each keyed by all that it is made from."""

import functools
import pickle
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import cloudpickle
import jax

from jaxgraph.compiler.cache.disk import NO_CACHE, DiskCache, source_digest
from jaxgraph.compiler.devices import Device
from jaxgraph.compiler.private_jax import serialize_executable
from jaxgraph.compiler.xla import compile_lowered
from jaxgraph.kernels.backend import Backend
from jaxgraph.kernels.planner import Problem, Selection, select
from jaxgraph.kernels.step import Step


def selection(disk: DiskCache, backend: Backend, problem: Problem) -> Selection:
    """Keyed by jaxgraph's source, so only for graphs that no other code has a say in."""
    graph = problem.graph

    def describe() -> object:
        facts = [(i, i in problem.constants, i in problem.barriers) for i in graph.tensors]
        offered = [op.id for op in problem.ops], sorted(problem.on_constants)
        shape = (graph.ops, graph.outputs, graph.fpmath, facts, problem.orders, offered)
        setting = (
            problem.is_divided,
            problem.donors,
            problem.folds_once,
            graph.is_open,
            problem.timer is None,
        )
        return source_digest(), backend.identity, shape, setting

    if backend.identity is None:
        return select(backend, problem)
    return disk.fetch(describe, lambda: select(backend, problem), cloudpickle.dumps, pickle.loads)


def object_code(disk: DiskCache, key: Hashable, build: Callable[[], bytes]) -> bytes:
    """With `disk` bound, this is a `CodeCache`."""
    return disk.fetch(lambda: (source_digest("jit.py"), key), build, bytes, bytes)


def xla_executable(
    disk: DiskCache,
    lower: Callable[[], jax.stages.Lowered],
    steps: Sequence[Step],
    device: Device,
    options: dict[str, Any] | None,
    recipe: Callable[[], object] | None = None,
) -> jax.stages.Compiled:
    """A `recipe` is all that jaxgraph's own code lowers it from. A hit then saves the lowering."""
    lowered = functools.cache(lower)

    def describe() -> object:
        # The text leaves out the scopes, by which the HLO is mapped back to ops.
        target = (device.client.platform_version, device.device_kind, device.id)
        source = (source_digest(), _jax_settings(), recipe()) if recipe else lowered().as_text()
        return target, options, [step.scope for step in steps], source

    def dump(compiled: jax.stages.Compiled) -> bytes:
        if not is_self_contained(lowered().as_text()):
            raise ValueError("the text names neither those arrays' values nor a callback's code")
        return pickle.dumps(serialize_executable.serialize(compiled))

    def load(content: bytes) -> jax.stages.Compiled:
        code, inputs, outputs = pickle.loads(content)
        compiled: jax.stages.Compiled = serialize_executable.deserialize_and_load(
            code, inputs, outputs, backend=device.client, execution_devices=[device]
        )
        return compiled

    if serialize_executable is None:
        disk = NO_CACHE
    return _taking_4_bits(
        disk.fetch(describe, lambda: compile_lowered(lowered(), device, options), dump, load)
    )


def _jax_settings() -> list[tuple[str, Any]]:
    """As this thread has them. Some, such as the precision of products, reach the lowering."""
    return sorted(jax.config.values.items())


def is_self_contained(stablehlo: str) -> bool:
    """Callbacks are not, nor is it where newer JAX passes closed-over arrays as arguments."""
    return not re.search(r"jax\.const|python_\w*callback", stablehlo)


def _taking_4_bits(compiled: jax.stages.Compiled) -> jax.stages.Compiled:
    """Older jaxlibs misreport a 4-bit array's layout, and then refuse it as an argument."""
    if jax.__version_info__ < (0, 12):
        executable: Any = getattr(compiled, "_executable", None)
        if not all(hasattr(executable, name) for name in ("in_avals", "_xla_in_layouts")):
            return compiled
        pairs = zip(executable.in_avals, executable._xla_in_layouts, strict=True)
        executable._xla_in_layouts = [None if "int4" in x.dtype.name else own for x, own in pairs]
    return compiled
