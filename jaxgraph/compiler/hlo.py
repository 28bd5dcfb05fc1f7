"""The kernels that an executable really launches, read from XLA's optimised HLO."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from jaxgraph.kernels.step import SCOPE

# These only name or regroup buffers.
FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all"}
_HEADER = re.compile(r"(ENTRY )?%?([\w.\-]+) .*\{")
_INSTRUCTION = re.compile(r"\s+(ROOT )?%?([\w.\-]+) = (.+?) ([a-z][\w\-]*)\(([^)]*)\)(.*)")
_CALLEE = re.compile(r"(?:calls|to_apply|body|condition|\w+_computations?)=(\{[^}]*\}|\S+)")
_NAME = re.compile(r"%([\w.\-]+)")
_ARRAY = re.compile(r"(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_OP_NAME = re.compile(r'op_name="([^"]*)"')
_TARGET = re.compile(r'custom_call_target="([^"]*)"')


@dataclass(frozen=True)
class Kernel:
    """One launch: a fusion, a library call or a generated kernel. A loop counts as one."""

    name: str  # the HLO instruction, which the profiler calls `hlo_op`
    opcode: str
    impl: str
    op_ids: tuple[int, ...]  # empty for a copy that XLA added
    bytes_read: int
    bytes_written: int


@dataclass(frozen=True)
class ArrayType:
    dtype: str  # as HLO spells it
    bits: int
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return (self.size * self.bits + 7) // 8


@dataclass(frozen=True)
class HloInstruction:
    name: str
    shape: str
    opcode: str
    arguments: str  # what stands between the brackets: operands, a literal or a number
    attributes: str
    is_root: bool

    @property
    def operands(self) -> list[str]:
        return _NAME.findall(self.arguments)

    @property
    def arrays(self) -> list[ArrayType]:
        """Its result, or each element of it if that is a tuple."""
        return [
            ArrayType(dtype, int(bits or 8), tuple(int(size) for size in sizes.split(",") if size))
            for dtype, bits, sizes in _ARRAY.findall(self.shape)
        ]

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays)

    @property
    def op_ids(self) -> set[int]:
        """The outermost scope of each name counts: those within it are a loop's own ops."""
        names = ";".join(_OP_NAME.findall(self.attributes)).split(";")
        scopes = filter(None, map(SCOPE.search, names))
        return {int(op_id) for scope in scopes for op_id in scope[1].split("_")}

    @property
    def target(self) -> str:
        """What a custom call calls."""
        return match[1] if (match := _TARGET.search(self.attributes)) else ""

    @property
    def callees(self) -> list[str]:
        return [name for names in _CALLEE.findall(self.attributes) for name in _NAME.findall(names)]

    @property
    def scopes(self) -> list[tuple[str, str]]:
        """The op ids and the implementation name of each step that it was traced under."""
        return SCOPE.findall(" ".join(_OP_NAME.findall(self.attributes)))


Computations = Mapping[str, Sequence[HloInstruction]]


def read_kernels(hlo: str) -> tuple[Kernel, ...]:
    entry, computations = parse(hlo)
    return tuple(launches(computations[entry], computations))


def parse(hlo: str) -> tuple[str, Computations]:
    """The name of the entry computation, and the instructions of every computation."""
    entry = ""
    computations: dict[str, list[HloInstruction]] = {}
    current: list[HloInstruction] = []
    for line in hlo.splitlines():
        if header := _HEADER.fullmatch(line):
            current = computations[header[2]] = []
            entry = header[2] if header[1] else entry
        elif match := _INSTRUCTION.fullmatch(line):
            root, name, shape, opcode, arguments, attributes = match.groups()
            current.append(HloInstruction(name, shape, opcode, arguments, attributes, bool(root)))
    return entry, computations


def launches(body: Sequence[HloInstruction], computations: Computations) -> Iterator[Kernel]:
    by_name = {instruction.name: instruction for instruction in body}
    for instruction in body:
        if instruction.opcode in FREE:
            continue
        op_ids = {op_id for each in nested(instruction, computations) for op_id in each.op_ids}
        yield Kernel(
            name=instruction.name,
            opcode=instruction.opcode,
            impl=_implementation(instruction),
            op_ids=tuple(sorted(op_ids)),
            bytes_read=sum(by_name[name].nbytes for name in set(instruction.operands)),
            bytes_written=instruction.nbytes,
        )


def nested(instruction: HloInstruction, computations: Computations) -> Iterator[HloInstruction]:
    yield instruction
    if instruction.opcode in ("fusion", "call", "while", "conditional"):
        # A reduction's own body is left out: XLA shares one between unrelated ops.
        for callee in instruction.callees:
            for inner in computations[callee]:
                if inner.opcode not in ("parameter", "constant"):
                    yield from nested(inner, computations)


def _implementation(instruction: HloInstruction) -> str:
    """A custom call, or a branch to one, is a step's own kernel; XLA wrote all around it."""
    if (instruction.target or instruction.opcode == "conditional") and instruction.scopes:
        return instruction.scopes[-1][1]
    return "xla"
