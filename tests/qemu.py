"""Run a kernel's AArch64 object code under qemu-user, with each buffer against a guard page.

On Debian: apt-get install qemu-user binutils-aarch64-linux-gnu libc6-arm64-cross
"""

import functools
import mmap
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from jaxgraph.kernels.cpu.runtime import jit
from jaxgraph.kernels.cpu.target import arm
from jaxgraph.kernels.cpu.vector.ir import IrFunction, module

_ROOT, _LINKER, _QEMU = Path("/usr/aarch64-linux-gnu"), "aarch64-linux-gnu-ld", "qemu-aarch64"
_LIBC = _ROOT / "lib/libc.so.6"
_BASE, _PAGE, _MAP_FIXED = 1 << 36, mmap.PAGESIZE, 0x10
# The words that open the memory image. The addresses of buffers and of guard pages follow.
_TASKS, _COUNT, _BUFFERS, _GUARDS = 0, 1, 2, 256


def is_installed():
    return bool(shutil.which(_LINKER) and shutil.which(_QEMU) and _LIBC.exists())


def run(object_code, buffers, tasks, scratch_bytes):
    """Each buffer's bytes after all tasks. The outputs come first."""
    arrays = [*buffers, np.full(scratch_bytes, 0xFF, np.uint8)]
    guards = np.cumsum([-(-array.size // _PAGE) * _PAGE + _PAGE for array in arrays])
    starts = guards - [array.size for array in arrays]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "memory")
        image = np.memmap(path, np.uint8, "w+", shape=int(guards[-1]) + _PAGE)
        header = image.view(np.int64)
        header[_TASKS], header[_COUNT] = tasks, len(arrays)
        header[_BUFFERS:][: len(arrays)] = _BASE + starts
        header[_GUARDS:][: len(arrays)] = _BASE + guards
        for array, start in zip(arrays, starts, strict=True):
            image[start : start + array.size] = array
        with path.open("r+b") as memory:
            program = _linked(object_code, Path(folder))
            subprocess.run([_QEMU, "-L", _ROOT, program], stdin=memory, cwd=folder, check=True)
        return [np.array(image[start:stop]) for start, stop in zip(starts, guards, strict=True)]


def _linked(object_code, folder):
    kernel, start, program = folder / "kernel.o", folder / "start.o", folder / "program"
    kernel.write_bytes(object_code)
    start.write_bytes(_start())
    loader = "--dynamic-linker=/lib/ld-linux-aarch64.so.1"
    subprocess.run([_LINKER, loader, "-o", program, start, kernel, _LIBC], check=True)
    return program


@functools.cache
def _start():
    """The program maps its standard input, and takes the scratch from the last buffer."""
    target = arm.described()
    k = IrFunction(target.unit, "_start", [])
    zero, writable = k.lift(0), k.lift(mmap.PROT_READ | mmap.PROT_WRITE)
    size = k.call("i64", "lseek", zero, zero, k.lift(2))
    flags = k.lift(mmap.MAP_SHARED | _MAP_FIXED)
    image = k.call("ptr", "mmap", k.lift(_BASE), size, writable, flags, zero, zero)

    def address(number):
        return k.emit("ptr", f"getelementptr i64, {image}, {k.lift(number)}")

    def word(number, type="i64"):
        return k.emit(type, f"load {type}, {address(number)}")

    for n in k.range(word(_COUNT)):
        k.call("i32", "mprotect", word(n + _GUARDS), k.lift(_PAGE), zero)
    for task in k.range(word(_TASKS)):
        k.call("void", "task", address(_BUFFERS), word(word(_COUNT) + (_BUFFERS - 1), "ptr"), task)
    k.call("void", "_exit", zero)
    return jit.object_code(module([k]), target)
