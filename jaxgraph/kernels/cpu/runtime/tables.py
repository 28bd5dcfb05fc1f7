"""A kernel's own numbers: in its code, or apart from it, so that layers may share the code."""

import struct
from collections.abc import Collection, Sequence

from jaxgraph.graph import Op
from jaxgraph.kernels.cpu.runtime.jit import DATA
from jaxgraph.kernels.cpu.vector.ir import IrFunction, IrValue
from jaxgraph.kernels.cpu.vector.pointer import LINE
from jaxgraph.ops import traits_of

_LEAST_SCALED_OPS = 16  # fewer are a layer or two, with no code to share


def varying_numbers(ops: Sequence[Op]) -> frozenset[float]:
    """The scales and zero points for whole tensors, in a graph of many quantised layers."""
    scaled = [op for op in ops if traits_of(op).has_static_scales]
    if len(scaled) < _LEAST_SCALED_OPS:
        return frozenset()
    firsts = (
        number for op in scaled for name in ("scales", "zps") for number in op.attrs[name][:1]
    )
    return frozenset(firsts) - {0, 1}


class Tables:
    """If any numbers are `varying`, they and all tables of floats are read from `data`."""

    def __init__(self, k: IrFunction, varying: Collection[float]) -> None:
        self._k, self._varying = k, varying
        self._constants: list[str] = []
        self._numbers: dict[float, IrValue] = {}
        self.data = b""

    @property
    def definitions(self) -> str:
        room = f"@{DATA} = global [{len(self.data)} x i8] zeroinitializer, align {LINE}"
        return "\n".join([*self._constants, room] if self.data else self._constants)

    def address(self, content: bytes, holds_floats: bool) -> IrValue:
        if holds_floats and self._varying:
            return self._in_data(content, LINE)
        name, escaped = f"@table{len(self._constants)}", "\\" + content.hex("\\")
        array = f'[{len(content)} x i8] c"{escaped}"'
        self._constants.append(f"{name} = private constant {array}, align {LINE}")
        return IrValue(self._k, "ptr", name)

    def repeated(self, number: float) -> IrValue:
        """A vector of floats."""
        k = self._k
        if number not in self._varying:
            return k.lift(number, k.floats)
        if number not in self._numbers:
            address = self._in_data(struct.pack("<f", number), 4)
            load = f"load <1 x float>, {address}, align 4, !invariant.load !{{}}"
            one = k.emit("<1 x float>", load, at_entry=True)
            spread = f"shufflevector {one}, {one}, {k.integers} zeroinitializer"
            self._numbers[number] = k.emit(k.floats, spread, at_entry=True)
        return self._numbers[number]

    def _in_data(self, content: bytes, alignment: int) -> IrValue:
        self.data += bytes(-len(self.data) % alignment)
        address = f"getelementptr i8, ptr @{DATA}, i64 {len(self.data)}"
        self.data += content
        return self._k.emit("ptr", address, at_entry=True)
