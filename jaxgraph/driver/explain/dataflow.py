"""Follow buffers and values through optimised HLO: who writes what, and what is computed twice."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from jaxgraph.compiler import hlo
from jaxgraph.compiler.hlo import Computations, HloInstruction
from jaxgraph.driver.explain.labels import PRODUCTS

Ref = tuple[str, int]  # a buffer: the instruction that writes it, and its place among the results

_MOVES = {*hlo.FREE, "copy", "transpose", "reshape", "convert", "fusion", "call"}
# A fusion does these by indexing, so repeating one costs no arithmetic.
_INDEXING = {*_MOVES, "broadcast", "iota", "slice", "dynamic-slice", "pad", "reverse"}
_FUSION_KIND = re.compile(r'"kind":"_*(\w+?)(?:_fusion)?"|kind=k(\w+)')
_INDEX = re.compile(r"index=(\d+)")
_CODE_KEY = re.compile(r"\bkey = (\d+)")


@dataclass(frozen=True)
class Write:
    ref: Ref
    array: hlo.ArrayType
    op_ids: set[int]  # the ops of the last instruction that worked on it


@dataclass(frozen=True)
class Launch:
    kernel: hlo.Kernel
    emitter: str  # which part of XLA wrote it, or what it calls
    code_key: int | None  # for a generated kernel
    reads: tuple[Ref, ...]
    writes: tuple[Write, ...]
    moves_only: bool  # it reorders or converts, and computes nothing
    elements: Mapping[int, int]  # by op id, how many its instructions here work on
    products: set[int]  # the ops whose product or library call is here
    values: Mapping[int, set[int]]  # each value computed here, by number, with its ops


class Dataflow:
    """One executable. `parameters` and `results` are in the order of the partition's ports."""

    def __init__(self, entry: str, computations: Computations) -> None:
        self._computations = computations
        body = self._computations[entry]
        self._by_name = {instruction.name: instruction for instruction in body}
        self._sizes = {
            instruction.name: sum(array.size for array in instruction.arrays)
            for computation in self._computations.values()
            for instruction in computation
        }
        self._values = _Values(self._computations, body)
        self.launches = [self._launch(kernel) for kernel in hlo.launches(body, self._computations)]
        self.parameters = {(i.name, 0): int(i.arguments) for i in body if i.opcode == "parameter"}
        self.results = self._buffers(_root(body).name)

    def recomputed(self) -> dict[int, set[str]]:
        """By op id, the kernels that compute one and the same value of it."""
        homes = Counter(number for launch in self.launches for number in launch.values)
        repeats = defaultdict(set)
        for launch in self.launches:
            for number, op_ids in launch.values.items():
                for op_id in op_ids if homes[number] > 1 else ():
                    repeats[op_id].add(launch.kernel.name)
        return repeats

    def _launch(self, kernel: hlo.Kernel) -> Launch:
        instruction = self._by_name[kernel.name]
        inside = list(hlo.nested(instruction, self._computations))
        working = [each for each in inside if each.opcode not in (*hlo.FREE, "fusion", "call")]
        elements: Counter[int] = Counter()
        for each in working:
            size = max(self._sizes[name] for name in (each.name, *each.operands))
            elements.update(dict.fromkeys(each.op_ids, size))
        reads = (ref for name in instruction.operands for ref in self._buffers(name))
        key = _CODE_KEY.search(instruction.attributes) if instruction.target else None
        return Launch(
            kernel=kernel,
            emitter=_emitter(instruction),
            code_key=int(key[1]) if key else None,
            reads=tuple(dict.fromkeys(reads)),
            writes=tuple(
                Write((kernel.name, n), array, self._last_ops(instruction, n))
                for n, array in enumerate(instruction.arrays)
            ),
            moves_only=all(each.opcode in _MOVES for each in inside),
            elements=elements,
            products={i for each in working if each.opcode in PRODUCTS for i in each.op_ids},
            values=self._values.computed[kernel.name],
        )

    def _buffers(self, name: str) -> list[Ref]:
        """The buffers behind a name, through the instructions that only rename or regroup."""
        instruction = self._by_name[name]
        if instruction.opcode not in ("bitcast", "tuple", "get-tuple-element"):
            return [(name, n) for n in range(len(instruction.arrays))]
        refs = [ref for operand in instruction.operands for ref in self._buffers(operand)]
        if instruction.opcode == "get-tuple-element":
            return refs[int(_INDEX.findall(instruction.attributes)[0]) :][:1]
        return refs

    def _last_ops(self, instruction: HloInstruction, index: int) -> set[int]:
        if instruction.opcode != "fusion":
            return instruction.op_ids
        body = self._computations[instruction.callees[0]]
        by_name, last = {each.name: each for each in body}, _root(body)
        if last.opcode == "tuple":
            last = by_name[last.operands[index]]
        while last.operands and (last.opcode == "bitcast" or not last.op_ids):
            last = by_name[last.operands[0]]
        return last.op_ids or instruction.op_ids


class _Values:
    """Value numbering across fusions: equal instructions on equal operands get one number."""

    def __init__(self, computations: Computations, entry: Sequence[HloInstruction]) -> None:
        self._computations = computations
        self._numbers: dict[Hashable, int] = {}
        self.computed: dict[str, dict[int, set[int]]] = defaultdict(dict)  # by kernel
        known: dict[str, int] = {}
        for instruction in entry:
            known[instruction.name] = self._number(instruction, known, instruction.name)

    def _number(self, instruction: HloInstruction, known: Mapping[str, int], kernel: str) -> int:
        operands = tuple(known[name] for name in instruction.operands)
        if instruction.opcode == "fusion":
            body = self._computations[instruction.callees[0]]
            inner: dict[str, int] = {}
            for each in body:
                inner[each.name] = (
                    operands[int(each.arguments)]
                    if each.opcode == "parameter"
                    else self._number(each, inner, kernel)
                )
            return inner[_root(body).name]
        settings = instruction.attributes.partition(", metadata=")[0]
        # The text does not say all about a custom call, nor about a long literal.
        opaque = instruction.target or "..." in instruction.arguments
        what = instruction.name if opaque else (instruction.opcode, instruction.shape, settings)
        key = (what, operands or instruction.arguments)
        number = self._numbers.setdefault(key, len(self._numbers))
        if instruction.opcode not in _INDEXING and any(a.size > 1 for a in instruction.arrays):
            self.computed[kernel][number] = instruction.op_ids
        return number


def _root(body: Sequence[HloInstruction]) -> HloInstruction:
    return next(instruction for instruction in body if instruction.is_root)


def _emitter(instruction: HloInstruction) -> str:
    if instruction.opcode == "fusion":
        *_, names = _FUSION_KIND.findall(instruction.attributes)
        return f"{''.join(names).lower()} fusion"
    return instruction.target or instruction.opcode
