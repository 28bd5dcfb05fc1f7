"""Sizes that a kernel reads at run time, so that other signatures can use the same code."""

import struct

from jaxgraph.kernels.cpu.runtime.jit import DATA
from jaxgraph.kernels.cpu.vector.ir import Index, IrFunction, IrValue


class OpenSizes:
    """Until it `is_on`, each size stays the number that it is."""

    def __init__(self, k: IrFunction) -> None:
        self._k, self.is_on = k, False
        self._numbers: dict[IrValue, int] = {}

    def __call__(self, number: int) -> Index:
        """Equal numbers get a place each, since they may differ in the next signature."""
        if not self.is_on:
            return number
        place = f"getelementptr i64, ptr @{DATA}, i64 {len(self._numbers)}"
        address = self._k.emit("ptr", place, at_entry=True)
        size = self._k.emit("i64", f"load i64, {address}, !invariant.load !{{}}", at_entry=True)
        self._numbers[size] = number
        return size

    def number(self, size: Index) -> int:
        """What it is in this signature."""
        return self._numbers[size] if isinstance(size, IrValue) else size

    @property
    def definitions(self) -> list[str]:
        room = f"@{DATA} = global [{len(self.data)} x i8] zeroinitializer, align 8"
        return [room] if self._numbers else []

    @property
    def data(self) -> bytes:
        return struct.pack(f"={len(self._numbers)}q", *self._numbers.values())
