"""From LLVM text to machine code in this process."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from jaxgraph.kernels.cpu.target.description import Target

DATA = "data"  # the global that a `Library` fills
UNOPTIMISED = "; unoptimised\n"  # a text that starts so compiles in a quarter of the time

llvm.initialize_all_targets()  # so that code for any CPU can be written here
llvm.initialize_all_asmprinters()
llvm.initialize_native_asmparser()


class _Unlocked(NamedTuple):
    """llvmlite holds one lock around all of LLVM, though modules in two contexts share nothing."""

    run_passes: Callable[..., Any]
    emit: Callable[..., Any]


def _find_unlocked() -> _Unlocked | None:
    """Without its private way to these two slow calls, kernels compile one at a time."""
    try:
        library = llvm.ffi.lib
        wrappers = library.LLVMPY_RunNewModulePassManager, library.LLVMPY_TargetMachineEmitToMemory
        return _Unlocked(*(wrapper._cfn for wrapper in wrappers))
    except AttributeError:
        return None


_unlocked = _find_unlocked()


def object_code(text: str, target: Target, on_parsed: Callable[[], None] = lambda: None) -> bytes:
    """After `on_parsed` come only two long calls, which need no GIL."""
    with _optimised(text, target, on_parsed) as (module, machine):
        return _emit_object(machine, module)


def assembly(text: str, target: Target) -> str:
    with _optimised(text, target) as (module, machine):
        return str(machine.emit_assembly(module))


class Library:
    """Loaded object code. It is unloaded when this is dropped."""

    def __init__(self, code: bytes, target: Target, data: bytes = b"") -> None:
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(target))
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        if data:
            ctypes.memmove(self._engine.get_global_value_address(DATA), data, len(data))

    def address(self, function: str) -> int:
        return int(self._engine.get_function_address(function))

    def keep_forever(self) -> None:
        """Not even interpreter shutdown unloads it."""
        self._engine.detach()


def _emit_object(machine: llvm.TargetMachine, module: llvm.ModuleRef) -> bytes:
    if not _unlocked:
        return bytes(machine.emit_object(module))
    library = llvm.ffi.lib
    with llvm.ffi.OutputString() as error:
        if not (buffer := _unlocked.emit(machine, module, 1, error)):
            raise RuntimeError(str(error))
    try:
        start, size = library.LLVMPY_GetBufferStart(buffer), library.LLVMPY_GetBufferSize(buffer)
        return ctypes.string_at(start, size)
    finally:
        library.LLVMPY_DisposeMemoryBuffer(buffer)


def _machine(target: Target, level: int = 2) -> llvm.TargetMachine:
    system = llvm.get_process_triple().partition("-")[2]
    return llvm.Target.from_triple(f"{target.architecture}-{system}").create_target_machine(
        target.cpu, target.features, opt=level, jit=True
    )


@contextmanager
def _optimised(
    text: str, target: Target, on_parsed: Callable[[], None] = lambda: None
) -> Iterator[tuple[llvm.ModuleRef, llvm.TargetMachine]]:
    is_quick = text.startswith(UNOPTIMISED)
    # A context of its own, since LLVM frees types and constants only with their context.
    with (
        llvm.create_context() as context,
        _machine(target, 0 if is_quick else 2) as machine,
        llvm.parse_assembly(text, context) as module,
    ):
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        tuning = llvm.create_pipeline_tuning_options(speed_level=0 if is_quick else 1)
        tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
        builder = llvm.create_pass_builder(machine, tuning)
        passes = builder.getModulePassManager()
        on_parsed()
        if _unlocked:
            _unlocked.run_passes(passes, module, builder)
        else:
            passes.run(module, builder)
        _free(passes)
        yield module, machine


def _free(passes: llvm.ModulePassManager) -> None:
    """llvmlite's own `close` leaks them, 60 kB each time. Without its private way, they do leak."""
    manager = getattr(llvm.newpassmanagers, "NewPassManager", None)
    if dispose := getattr(manager, "_dispose", None):
        dispose(passes)
        passes.detach()
