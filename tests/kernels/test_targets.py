"""Each target instruction against its twin, and what it takes to add a micro-kernel."""

import re
import subprocess
from pathlib import Path
from unittest import mock

import layers
import numpy as np
import pytest
import qemu
from kernel_harness import assert_kernel, bare_kernel, needs_kernels, planning_for, run_tasks

import jaxgraph.kernels
from jaxgraph.graph import DType
from jaxgraph.kernels.cpu import backend
from jaxgraph.kernels.cpu.expr.nodes import Table
from jaxgraph.kernels.cpu.runtime import handler, jit
from jaxgraph.kernels.cpu.target import arm, x86
from jaxgraph.kernels.cpu.target.host import host
from jaxgraph.kernels.cpu.target.microkernel import MicroKernel
from jaxgraph.kernels.cpu.vector.ir import Instruction

pytestmark = needs_kernels
SIZE = 1024
# The target that has each instruction, and its operands.
INSTRUCTIONS = {
    "VPDPBUSD": ("zen5", "words words words"),
    "VPMADDWD": ("zen3", "words words words"),
    "VPMADDUBSW": ("zen3", "words words words"),
    "VDPBF16PS": ("zen5", "whole pairs pairs"),
    "ADD_PAIR": ("zen3", "floats floats floats floats floats"),
    "VCVTNEPS2BF16": ("zen5", "special"),
    "VCVTNE2PS2BF16": ("zen5", "special special"),
    "VPERMPS": ("zen5", "words floats floats"),
    "VREDUCEPS": ("zen5", "special"),
    "VSCALEFPS": ("zen5", "mantissas powers"),
    "VCVTPS2DQ": ("zen3", "special"),
    "VCVTTPS2DQ": ("zen3", "special"),
}


def operand(kind, rng):
    floats = rng.standard_normal(SIZE, np.float32)
    edges = [0.0, -0.0, np.inf, -np.inf, np.nan, 3e38, -1e-9, 1.00390625, 2.0**31]
    return {
        "words": rng.integers(-(2**31), 2**31, SIZE, np.int32),
        "floats": floats,
        # Sums of these are exact, so the order in which a CPU adds them does not show.
        "whole": np.rint(floats * 1000),
        "pairs": rng.integers(-100, 100, 2 * SIZE).astype(DType.bf16.numpy).view(np.int32),
        "special": np.float32([*edges, *floats[len(edges) :] * 300]),
        "mantissas": 1 + rng.random(SIZE, np.float32),
        "powers": np.float32([np.inf, -np.inf, np.nan, 500, -500, *floats[5:].clip(-3, 3) * 40]),
    }[kind]


def result_bits(instruction, operands):
    k, result = bare_kernel(SIZE, DType.s32)
    k.tasks(1, cycles=1)
    tables = [Table(DType.f32 if x.dtype == "f4" else DType.s32, x.tobytes()) for x in operands]
    for at in k.range(0, SIZE, k.lanes):
        value = instruction(*((k.buffer(table) + at).load() for table in tables))
        bits = value.cast("zext", "i32") if value.element == "i16" else value.bitcast(k.integers)
        (k.buffer(result) + at).store(bits)
    values = np.zeros(SIZE, np.int32)
    run_tasks(k.finish([], "test").code, [values], np.zeros(1024, np.uint8), [0])
    return values


def test_every_instruction_is_compared():
    assert {name for name, x in vars(x86).items() if isinstance(x, Instruction)} == {*INSTRUCTIONS}


@pytest.mark.parametrize("name", INSTRUCTIONS)
def test_a_twin_gives_the_bits_of_its_instruction(name):
    (cpu, kinds), rng = INSTRUCTIONS[name], np.random.default_rng(0)
    if not host().has_instructions_of(x86.described(cpu)):
        pytest.skip("this CPU has only the twin, which the tests of kernels run")
    instruction, operands = getattr(x86, name), [operand(kind, rng) for kind in kinds.split()]
    with planning_for(cpu):
        native, twin = (result_bits(x, operands) for x in (instruction.native, instruction.twin))
    np.testing.assert_array_equal(twin, native)


def test_an_emulated_kernel_has_no_instruction_of_its_target():
    with planning_for("zen5 emulated"):
        for graph in (layers.attention(1, 2, 40, 40, 32, "bf16"), layers.linear_int8(20, 64, 64)):
            steps = jaxgraph.compile(graph).executable().plan.steps
            texts = [step.code.text for step in steps if step.code]
            assert texts and not any("llvm.x86" in text for text in texts)


@pytest.mark.parametrize(
    ("name", "words"),
    [("x86.py", r"llvm\.x86|avx|lanes == (8|16)|znver"), ("arm.py", r"llvm\.aarch64|dotprod")],
)
def test_one_file_knows_each_architecture(name, words):
    files = Path(jaxgraph.kernels.__file__).parent.rglob("*.py")
    assert [x.name for x in files if re.search(words, x.read_text())] == [name]


def test_the_scheduler_compiles_for_arm():
    target = arm.described()
    assert "CNTFRQ_EL0" in jit.assembly(handler.handler_module(target.unit), target)


@pytest.mark.skipif(not qemu.is_installed(), reason="needs qemu-user and a linker for AArch64")
def test_qemu_catches_a_read_past_the_end():
    with mock.patch.object(backend, "host", arm.described):
        k, result = bare_kernel(6)
    k.tasks(1, cycles=1)
    k.buffer(result).store((k.buffer(result) + 3).load())
    code = k.finish([], "test").code
    object_code, numbers = jit.object_code(code.text, code.target), np.arange(7, dtype="f4")
    moved, _ = qemu.run(object_code, [numbers.view("u1")], 1, 64)
    assert moved.view("f4").tolist() == [3, 4, 5, 6, 4, 5, 6]
    with pytest.raises(subprocess.CalledProcessError):
        qemu.run(object_code, [numbers[:6].view("u1")], 1, 64)


def add_widened_bytes(total, left, right):
    for shift in (16, 0):
        total += (left << shift).binary("ashr", 16) * (right << shift).binary("ashr", 16)
    return total


@pytest.mark.parametrize("lhs", [DType.u8, DType.s8])
def test_a_new_record_is_all_that_a_micro_kernel_takes(lhs):
    """Bytes widened to 16 bits, as a CPU without a dot product for bytes would multiply them."""
    zen3 = x86.described("zen3")
    new = MicroKernel(
        "int16", lhs, DType.s8, 2, add_widened_bytes, zen3.f32.shapes, zen3.f32.cycles
    )
    with planning_for("zen3", microkernels=(new, *zen3.microkernels)):
        assert_kernel(layers.linear_int8(21, 67, 45), "matmul_int16")
        assert_kernel(layers.conv_int8(2, 9, 13, 21, 3), "conv_int16", winograd=False)
