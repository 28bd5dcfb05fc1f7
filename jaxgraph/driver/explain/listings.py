"""The text of each stage of a compile."""

from __future__ import annotations

import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from jaxgraph.compiler import Executable, Partition
from jaxgraph.graph import GraphError
from jaxgraph.kernels.step import GeneratedCode, with_inner

STAGES = {"jaxpr": "#", "stablehlo": "//", "hlo": "//", "llvm": ";", "asm": "#"}  # comment marks


def emit(executable: Executable, stage: str) -> str:
    """Every partition at `stage`, each under a comment. Generated kernels come before XLA's."""
    if stage not in STAGES:
        raise GraphError(f"unknown stage {stage!r}", hint=f"choose from {', '.join(STAGES)}")
    return "\n".join(
        f"{STAGES[stage]} partition {number}{title}\n{text.strip()}\n"
        for number, partition in enumerate(executable.partitions)
        for title, text in _sections(partition, stage)
    )


def _sections(partition: Partition, stage: str) -> Iterator[tuple[str, str]]:
    if stage == "jaxpr":
        yield "", partition.traced().jaxpr.pretty_print(name_stack=True, use_color=False)
    elif stage == "stablehlo":
        yield "", partition.traced().lower().as_text()
    elif stage == "hlo":
        yield "", partition.hlo_text()
    else:
        sections = [*_generated(partition, stage), *_written_by_xla(partition, stage)]
        yield from sections or [("", f"{STAGES[stage]} no code: every kernel is a library call")]


def _generated(partition: Partition, stage: str) -> Iterator[tuple[str, str]]:
    scopes: dict[GeneratedCode, list[str]] = {}
    for step in with_inner(partition.steps):
        if step.code:
            scopes.setdefault(step.code, []).append(step.scope)
    for code, names in scopes.items():
        yield f", {', '.join(names)}", code.text if stage == "llvm" else code.assembly()


def _written_by_xla(partition: Partition, stage: str) -> Iterator[tuple[str, str]]:
    """XLA keeps no code that we could ask for, so compile once more and have it dumped."""
    platform = partition.device.platform
    machine_code = "*.o" if platform == "cpu" else "*.ptx"
    pattern = "*ir-with-opt*.ll" if stage == "llvm" else machine_code
    with tempfile.TemporaryDirectory() as folder:
        dump = {"xla_dump_to": folder, "xla_dump_emitter_re": "llvm"}
        partition.traced().lower().compile({**partition.xla_options, **dump})
        for path in sorted(Path(folder).glob(pattern)):
            text = _disassemble(path) if path.suffix == ".o" else path.read_text()
            yield f", XLA's {path.name}", text


def _disassemble(path: Path) -> str:
    if not (objdump := shutil.which("objdump")):
        return "# XLA gives object code only; install objdump (binutils) to see it here"
    command = [objdump, "--disassemble", "--no-show-raw-insn", path.name]
    return subprocess.run(command, cwd=path.parent, capture_output=True, text=True).stdout
