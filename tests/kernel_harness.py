"""Prove a generated kernel right: against the reference, and between guard pages."""

import ctypes
import functools
import mmap
import os
import random
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import jax
import numpy as np
import pytest
import qemu

from jaxgraph.compiler import Options, compile
from jaxgraph.compiler.planning.plan import make_plan
from jaxgraph.compiler.planning.tracing import trace
from jaxgraph.driver.check import check
from jaxgraph.driver.fill import sample_inputs
from jaxgraph.graph import DType, Graph, Tensor
from jaxgraph.kernels.cpu import backend
from jaxgraph.kernels.cpu.kernel import KernelBuilder
from jaxgraph.kernels.cpu.runtime import jit
from jaxgraph.kernels.cpu.target import arm, x86
from jaxgraph.kernels.cpu.target.host import host
from jaxgraph.kernels.machine import Caches
from jaxgraph.kernels.scope import Scope
from jaxgraph.ops import storage

needs_kernels = pytest.mark.skipif(host() is None, reason="no kernels are generated for this CPU")
# Each CPU, and whether it runs in plain IR even on a host that has all it needs.
TARGETS = {
    "zen5": (x86.described("zen5"), False),
    "zen3": (x86.described("zen3"), False),
    "neon": (arm.described(), False),
    "zen5 emulated": (x86.described("zen5"), True),
    "avx2_vnni": (x86.described("zen5", "avx2_vnni"), False),
    "avx512": (x86.described("zen5", "avx512"), False),
    "avx512_vnni": (x86.described("zen5", "avx512_vnni"), False),
}
X86 = [name for name, (each, _) in TARGETS.items() if each.architecture == "x86_64"]
_THREADS = (1, 2, 2, 3, 8, 16, 64, 192)
_CACHES = [
    Caches(l1 << 10, l2 << 10, l3 << 20)
    for l1, l2, l3 in [(48, 1024, 32), (32, 512, 32), (32, 256, 2), (64, 2048, 256)]
]
_real_forms = []  # of the target in use, while that is emulated


@contextmanager
def planning_for(name, **changes):
    """Meanwhile, kernels are written for one of `TARGETS`, and run here whatever this CPU is."""
    described, emulate = TARGETS[name]
    real = replace(described, **{"is_fitted": True} | changes)  # or timings would choose
    runnable = real.runnable_on(host(), emulate)
    _real_forms[:] = [real] if runnable.unit.is_emulated else []
    try:
        with mock.patch.object(backend, "host", lambda: runnable):
            yield runnable
    finally:
        _real_forms.clear()


def target():
    """The one that kernels are being written for."""
    return backend.host()


def seeded(count, *targets):
    """Run a test `count` times, each with its own `rng`, target, threads and caches.

    `targets` names some of `TARGETS`, in place of all or of those in JAXGRAPH_TEST_TARGETS.
    JAXGRAPH_TEST_SCALE multiplies the count.
    """
    targets = targets or os.environ.get("JAXGRAPH_TEST_TARGETS", ",".join(TARGETS)).split(",")
    seeds = range(count * int(os.environ.get("JAXGRAPH_TEST_SCALE", "1")))

    def decorate(test):
        @needs_kernels
        @pytest.mark.parametrize("seed", seeds)
        def run(seed):
            machine = random.Random(f"machine{test.__name__}{seed}")
            threads, caches = machine.choice(_THREADS), machine.choice(_CACHES)
            with planning_for(targets[seed % len(targets)], threads=threads, caches=caches):
                test(random.Random(f"{test.__name__}{seed}"))

        return run

    return decorate


def ragged(rng, low, high):
    """A size, small more often than large, and often at the edge of a vector."""
    size = round(low * (high / low) ** rng.random())
    return max(low, size // 16 * 16 + rng.choice([0, 0, 1, -1])) if rng.random() < 0.45 else size


def compiled(graph, inputs, **options):
    constants = {t.id: inputs[t.id] for t in graph.inputs if t.role == "constant"}
    return compile(graph, constants, **options)


def implementations(graph, **options):
    plan = compiled(graph, sample_inputs(graph), **options).executable().plan
    return [step.impl for step in plan.steps]


def in_type(family, dtype):
    """The name of a float product's kernel, which says if it uses an instruction for bf16."""
    return f"{family}_bf16" if dtype == "bf16" and target().bf16 else family


def assert_kernel(graph, *families, given=None, **options):
    """A kernel that runs must have one of these names, whole, after its instruction set's."""
    inputs = sample_inputs(graph, given=given)
    program = compiled(graph, inputs, **options)
    plan = program.executable().plan
    names = {f"jit_{target().name}_{family}" for family in families}
    assert names & {step.impl for step in plan.steps}, plan.choices
    _run_guarded(plan, inputs)
    result = check(graph, inputs=inputs, program=program, diagnose=False)
    assert result.status == "PASSED", result.message
    for real in _real_forms:
        real_plan = _compile_for(real, plan, options)
        if real.architecture == "aarch64" and qemu.is_installed():
            on_arm = functools.partial(_run_under_qemu, real_plan)
            result = check(graph, inputs=inputs, program=on_arm, diagnose=False)
            assert result.status == "PASSED", result.message


def _compile_for(real, emulated, options):
    """The instructions that the twins stand for must compile too, in the same kernels."""
    constants = {t.id for t in emulated.graph.inputs if t.role == "constant"}
    with mock.patch.object(backend, "host", lambda: real):
        plan = make_plan(emulated.graph, constants, Options(**options), declared=True)
    assert [step.impl for step in plan.steps] == [step.impl for step in emulated.steps]
    for code in {step.code for step in (*plan.folded, *plan.steps) if step.code}:
        assert _object_code(code)
    return plan


@functools.lru_cache(16)
def _object_code(code):
    """With the sizes that loading it would fill in."""
    sizes = "".join(f"\\{byte:02x}" for byte in code.data)
    room = f"@{jit.DATA} = global [{len(code.data)} x i8] "
    text = code.text.replace(f"{room}zeroinitializer", f'{room}c"{sizes}"')
    return jit.object_code(text, code.target)


def _run_under_qemu(plan, inputs):
    values = {t.id: storage.to_storage(inputs[t.id], t.dtype) for t in plan.graph.inputs}
    for step in (*plan.folded, *plan.steps):
        if not step.code:
            values |= jax.device_put({t.id: values[t.id] for t in step.inputs})
            trace([step], values)
            continue
        outputs = [np.full(t.nbytes, 0xFF, np.uint8) for t in step.outputs]
        operands = [_bytes(values[t.id], t, plan) for t in step.inputs]
        for operand, output in step.lower.aliases.items():
            outputs[output] = operands[operand]
        written = qemu.run(_object_code(step.code), [*outputs, *operands], *step.code.entry[:2])
        for tensor, raw in zip(step.outputs, written, strict=False):
            values[tensor.id] = _from_bytes(raw, tensor, plan)
    return {t.id: storage.from_storage(values[t.id], t.dtype) for t in plan.graph.outputs}


def _from_bytes(raw, tensor, plan):
    order = plan.orders[tensor.id]
    if tensor.dtype.bits == 4:
        raw = np.stack([raw & 15, raw >> 4], axis=1).reshape(-1)[: tensor.size]
    physical = raw.view(tensor.dtype.numpy).reshape([tensor.shape[axis] for axis in order])
    return physical.transpose(np.argsort(order))


def bare_kernel(size, dtype=DType.f32):
    """A kernel to write by hand, and its one output."""
    result = Tensor(0, dtype, (size,))
    scope = Scope(Graph((), (), ()), {}, (), {}, (), (), (), (), (), iter(()))
    return KernelBuilder(target(), scope, [result]), result


def run_tasks(code, buffers, scratch, numbers):
    """On this thread, without the scheduler. The outputs come first in `buffers`."""
    task = code.task_function()
    pointers = np.array([x.ctypes.data for x in buffers], np.uint64)
    for number in numbers:
        task(pointers.ctypes.data, scratch.ctypes.data, number)


def _run_guarded(plan, inputs):
    """Each kernel again, with its buffers against a guard page and all it writes spoilt."""
    values = {t.id: storage.to_storage(inputs[t.id], t.dtype) for t in plan.graph.inputs}
    values = jax.device_put(values)
    for step in (*plan.folded, *plan.steps):
        trace([step], values)
        if not step.code:
            continue
        tasks, scratch_bytes, *_ = step.code.entry
        expected = [_bytes(values[t.id], t, plan) for t in step.outputs]
        # What the first run left unwritten is stale memory, which may equal one filling, not both.
        for at_end, filling in ((True, 0xFF), (False, 0x7B)):
            outputs = [_guarded(np.full_like(x, filling), at_end) for x in expected]
            operands = [_guarded(_bytes(values[t.id], t, plan), at_end) for t in step.inputs]
            scratch = _guarded(np.full(scratch_bytes, 0xFF, np.uint8), at_end)
            # A thread takes its own tasks in order, and then any that others have left.
            order = range(tasks) if at_end else random.Random(0).sample(range(tasks), tasks)
            run_tasks(step.code, [*outputs, *operands], scratch, order)
            for tensor, got, wanted in zip(step.outputs, outputs, expected, strict=True):
                if tensor.id in plan.graph.tensors:  # packed weights have unused corners
                    _assert_same(got.view(tensor.dtype.numpy), wanted.view(tensor.dtype.numpy))


def _assert_same(got, wanted):
    # XLA's threads flush subnormal numbers to zero, and this one does not.
    np.testing.assert_allclose(got.astype("f8"), wanted.astype("f8"), rtol=0, atol=1e-30)


def _bytes(array, tensor, plan):
    order = plan.orders[tensor.id]
    physical = np.asarray(array).transpose(*order, *range(len(order), array.ndim))
    raw = np.ascontiguousarray(physical).reshape(-1).view(np.uint8)
    if tensor.dtype.bits == 4:
        raw = np.append(raw, np.zeros(raw.size % 2, np.uint8))
        return raw[::2] & 15 | raw[1::2] << 4
    return raw


def _guarded(data, at_end):
    page = mmap.PAGESIZE
    inner = -(-data.size // page) * page
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    for offset in (0, page + inner):
        address = ctypes.c_void_p(memory.ctypes.data + offset)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    start = page + (inner - data.size) * at_end
    memory[start : start + data.size] = data
    return memory[start : start + data.size]
