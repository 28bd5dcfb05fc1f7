"""From LLVM text to machine code in this process."""

from collections.abc import Iterator
from contextlib import contextmanager

import llvmlite.binding as llvm

from jaxgraph.kernels.cpu.target.description import Target

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()
llvm.initialize_native_asmparser()


def object_code(text: str, target: Target) -> bytes:
    with _optimised(text, target) as (module, machine):
        return bytes(machine.emit_object(module))


def assembly(text: str, target: Target) -> str:
    with _optimised(text, target) as (module, machine):
        return str(machine.emit_assembly(module))


class Library:
    """Loaded object code. It is unloaded when this is dropped."""

    def __init__(self, code: bytes, target: Target) -> None:
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(target))
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()

    def address(self, function: str) -> int:
        return int(self._engine.get_function_address(function))

    def keep_forever(self) -> None:
        """Not even interpreter shutdown unloads it."""
        self._engine.detach()


def _machine(target: Target) -> llvm.TargetMachine:
    return llvm.Target.from_default_triple().create_target_machine(
        target.cpu, target.features, opt=2, jit=True
    )


@contextmanager
def _optimised(text: str, target: Target) -> Iterator[tuple[llvm.ModuleRef, llvm.TargetMachine]]:
    # A context of its own, since LLVM frees types and constants only with their context.
    with (
        llvm.create_context() as context,
        _machine(target) as machine,
        llvm.parse_assembly(text, context) as module,
    ):
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        tuning = llvm.create_pipeline_tuning_options(speed_level=1)
        tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
        builder = llvm.create_pass_builder(machine, tuning)
        passes = builder.getModulePassManager()
        passes.run(module, builder)
        _free(passes)
        yield module, machine


def _free(passes: llvm.ModulePassManager) -> None:
    """llvmlite's own `close` leaks them, 60 kB each time. Without its private way, they do leak."""
    manager = getattr(llvm.newpassmanagers, "NewPassManager", None)
    if dispose := getattr(manager, "_dispose", None):
        dispose(passes)
        passes.detach()
