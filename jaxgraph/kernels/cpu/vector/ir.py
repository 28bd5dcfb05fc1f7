"""A small vector IR, written out as LLVM text. Python loops unroll; `IrFunction.range` ones run."""

from __future__ import annotations

import ctypes
import functools
import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeAlias, overload

Index: TypeAlias = "IrValue | int"
Operand: TypeAlias = "IrValue | int | float"
Count: TypeAlias = "IrValue | int | None"  # how many leading lanes are live; None for all

# Instructions. LLVM would take long to analyse such a loop's counter, and save next to nothing.
_LONG_BODY = 200


@dataclass(eq=False, slots=True)  # not frozen, which would double the time to write a kernel
class IrValue:
    """An i64 index, a pointer, a condition, or a vector of floats, integers or conditions."""

    k: IrFunction
    type: str
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a run-time value cannot steer Python; use IrFunction.when")

    @property
    def element(self) -> str:
        return _lanes_and_element(self.type)[1]

    @property
    def lanes(self) -> int:
        return _lanes_and_element(self.type)[0]

    @property
    def is_float(self) -> bool:
        return self.element in ("float", "double")

    def like(self, element: str) -> str:
        return f"<{self.lanes} x {element}>" if self.lanes else element

    def binary(self, instruction: str, other: Operand) -> IrValue:
        right = self.k.lift(other, self.type)
        return self.k.emit(self.type, f"{instruction} {self}, {right.name}")

    def compare(self, integer: str, floating: str, other: Operand) -> IrValue:
        instruction = f"fcmp {floating}" if self.is_float else f"icmp {integer}"
        right = self.k.lift(other, self.type)
        return self.k.emit(self.like("i1"), f"{instruction} {self}, {right.name}")

    def cast(self, instruction: str, element: str) -> IrValue:
        if element == self.element:
            return self
        return self.k.emit(self.like(element), f"{instruction} {self} to {self.like(element)}")

    def bitcast(self, type: str) -> IrValue:
        return self if type == self.type else self.k.emit(type, f"bitcast {self} to {type}")

    def __add__(self, other: Operand) -> IrValue:
        if self.type == "i64" and other == 0:  # LLVM would take longer to fold these
            return self
        return self.binary("fadd contract" if self.is_float else "add", other)

    def __sub__(self, other: Operand) -> IrValue:
        return self.binary("fsub contract" if self.is_float else "sub", other)

    def __mul__(self, other: Operand) -> IrValue:
        if self.type == "i64" and other == 1:
            return self
        return self.binary("fmul contract" if self.is_float else "mul", other)

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: Operand) -> IrValue:
        return self.k.lift(other, self.type) - self

    def __truediv__(self, other: Operand) -> IrValue:
        return self.binary("fdiv", other)

    def __rtruediv__(self, other: Operand) -> IrValue:
        return self.k.lift(other, self.type) / self

    def __floordiv__(self, other: Index) -> IrValue:
        """Like `%`, for indices that are not negative."""
        return self.binary("udiv", other)

    def __mod__(self, other: Index) -> IrValue:
        return self.binary("urem", other)

    def __rfloordiv__(self, other: int) -> IrValue:
        return self.k.lift(other, self.type) // self

    def __rmod__(self, other: int) -> IrValue:
        return self.k.lift(other, self.type) % self

    def __neg__(self) -> IrValue:
        return self.k.emit(self.type, f"fneg {self}") if self.is_float else 0 - self

    def __and__(self, other: Index) -> IrValue:
        return self.binary("and", other)

    def __or__(self, other: Index) -> IrValue:
        return self.binary("or", other)

    def __xor__(self, other: Index) -> IrValue:
        return self.binary("xor", other)

    def __invert__(self) -> IrValue:
        return self ^ -1

    def __lshift__(self, other: Index) -> IrValue:
        return self.binary("shl", other)

    def __rshift__(self, other: Index) -> IrValue:
        return self.binary("lshr", other)

    def __lt__(self, other: Operand) -> IrValue:
        return self.compare("slt", "olt", other)

    def __le__(self, other: Operand) -> IrValue:
        return self.compare("sle", "ole", other)

    def __gt__(self, other: Operand) -> IrValue:
        return self.compare("sgt", "ogt", other)

    def __ge__(self, other: Operand) -> IrValue:
        return self.compare("sge", "oge", other)

    def equals(self, other: Operand) -> IrValue:
        return self.compare("eq", "oeq", other)

    def differs(self, other: Operand) -> IrValue:
        return self.compare("ne", "une", other)


@dataclass(frozen=True)
class Instruction:
    """One that only some CPUs have, and a twin in plain IR that gives the same on any CPU."""

    native: Callable[..., IrValue]
    twin: Callable[..., IrValue]

    def __call__(self, first: IrValue, *others: IrValue) -> IrValue:
        return (self.twin if first.k.unit.is_emulated else self.native)(first, *others)


@dataclass(frozen=True)
class VectorUnit:
    """What vector code needs of a CPU, beyond the instructions that LLVM has for all."""

    lanes: int  # 32-bit elements in a vector
    registers: int
    attributes: str  # of LLVM functions
    # x as a power and the fraction that is left over, so that 2^x = scale(2^fraction, power).
    split_power: Callable[[IrValue], tuple[IrValue, IrValue]]
    scale: Callable[[IrValue, IrValue], IrValue]  # x · 2^power, for powers up to ±252
    decay: Callable[[IrValue], IrValue]  # the fastest e^x for x ≤ 0
    nearest_int: Callable[[IrValue], IrValue]  # ties to even; the lowest one for what has none
    # Each lane takes the float that its pick names, among up to `permute_sources` vectors.
    permute: Callable[..., IrValue]
    permute_sources: int
    # A ragged tail: lanes outside the mask touch no memory, and load as zero.
    load_tail: Callable[[IrValue, IrValue, str], IrValue]  # address, mask, type
    store_tail: Callable[[IrValue, IrValue, IrValue], object]  # address, mask, value
    store_fence: Callable[[IrFunction], object]  # which streaming stores obey
    spin_pause: Callable[[IrFunction], object]
    tick_rate: Callable[[IrFunction], IrValue]  # of LLVM's cycle counter, in a microsecond
    to_bf16: Instruction | None = None  # a vector of f32 as one of 16 bits
    pair_to_bf16: Instruction | None = None  # two of them as one vector of words
    has_fast_masks: bool = False  # or else a tail of known length is stored in whole pieces
    is_emulated: bool = False  # whether each `Instruction` is written as its twin


class Variable:
    """A value that changes in loops and branches. LLVM keeps it in a register."""

    def __init__(self, initial: IrValue) -> None:
        self._k, self._type = initial.k, initial.type
        self._slot = self._k.stack(initial.type)
        self.value = initial

    @property
    def value(self) -> IrValue:
        return self._k.emit(self._type, f"load {self._type}, {self._slot}")

    @value.setter
    def value(self, new: IrValue) -> None:
        self._k.do(f"store {new}, {self._slot}")


class IrFunction:
    """One LLVM function under construction."""

    def __init__(
        self, unit: VectorUnit, name: str, parameters: Sequence[str], result: str = "void"
    ) -> None:
        self.unit, self.lanes, self.name, self._result = unit, unit.lanes, name, result
        self.floats, self.integers = f"<{unit.lanes} x float>", f"<{unit.lanes} x i32>"
        self.zeros = self.lift(0.0, self.floats)
        self._open_loops = 0
        self.declarations: dict[str, str] = {}
        self._entry: list[str] = []
        self._body: list[str] = []
        self._numbers = itertools.count()
        self.parameters = [IrValue(self, type, f"%p{n}") for n, type in enumerate(parameters)]

    def text(self) -> str:
        assert not self._open_loops, "Python left a run-time loop early, so it has no end"
        head = f"define {self._result} @{self.name}({', '.join(map(str, self.parameters))})"
        end = "ret void" if self._result == "void" else "unreachable"
        opening = f"{head} nounwind {self.unit.attributes} {{"
        return "\n".join([opening, *self._entry, *self._body, end, "}"])

    def emit(self, type: str, instruction: str, at_entry: bool = False) -> IrValue:
        value = IrValue(self, type, f"%v{next(self._numbers)}")
        (self._entry if at_entry else self._body).append(f"{value.name} = {instruction}")
        return value

    def do(self, instruction: str) -> None:
        self._body.append(instruction)

    def call(self, result: str, callee: str | IrValue, *arguments: IrValue) -> IrValue:
        if isinstance(callee, str):
            types = ", ".join(argument.type for argument in arguments)
            self.declarations[callee] = f"declare {result} @{callee}({types})"
        function = f"@{callee}" if isinstance(callee, str) else callee.name
        instruction = f"call {result} {function}({', '.join(map(str, arguments))})"
        if result != "void":
            return self.emit(result, instruction)
        self.do(instruction)
        return IrValue(self, result, "")

    def intrinsic(self, name: str, first: IrValue, *others: Operand) -> IrValue:
        """Call `llvm.NAME` on operands that share their type with the result."""
        operands = [first, *(self.lift(other, first.type) for other in others)]
        return self.call(first.type, f"llvm.{name}.{mangled(first)}", *operands)

    def stack(self, type: str) -> IrValue:
        return self.emit("ptr", f"alloca {type}, align 64", at_entry=True)

    def lift(self, x: Operand, type: str = "i64") -> IrValue:
        """`x` as a value of `type`. A number is repeated in every lane."""
        if isinstance(x, IrValue):
            return x
        lanes, element = _lanes_and_element(type)
        literal = _literal(x, element)
        return IrValue(self, type, f"splat ({element} {literal})" if lanes else literal)

    def constant(self, numbers: Sequence[float], element: str = "i32") -> IrValue:
        text = _vector_literal if element == "float" else _remembered_vector_literal
        return IrValue(self, f"<{len(numbers)} x {element}>", text(tuple(numbers), element))

    def shuffle(self, left: IrValue, right: IrValue, picks: Sequence[int]) -> IrValue:
        type = f"<{len(picks)} x {left.element}>"
        return self.emit(type, f"shufflevector {left}, {right}, {self.constant(picks)}")

    def spread(self, scalar: IrValue, lanes: int = 0) -> IrValue:
        one = f"<1 x {scalar.type}>"
        single = self.emit(one, f"insertelement {one} poison, {scalar}, i32 0")
        return self.shuffle(single, single, [0] * (lanes or self.lanes))

    def first(self, vector: IrValue) -> IrValue:
        return self.emit(vector.element, f"extractelement {vector}, i32 0")

    def counting(self, start: Index = 0, step: int = 1) -> IrValue:
        """The integer vector start, start + step, and so on."""
        steps = self.constant([step * lane for lane in range(self.lanes)])
        return self.spread(self.lift(start).cast("trunc", "i32")) + steps

    def mask(self, count: Count, lanes: int = 0) -> IrValue:
        lanes = lanes or self.lanes
        if not isinstance(count, IrValue):
            return self.constant([int(count is None or n < count) for n in range(lanes)], "i1")
        return self.constant(range(lanes)) < self.spread(count.cast("trunc", "i32"), lanes)

    def any(self, conditions: IrValue) -> IrValue:
        return conditions.bitcast(f"i{conditions.lanes}").differs(0)

    def select(self, condition: IrValue, yes: Operand, no: Operand) -> IrValue:
        type = next((x.type for x in (yes, no) if isinstance(x, IrValue)), "i64")
        return self.emit(type, f"select {condition}, {self.lift(yes, type)}, {self.lift(no, type)}")

    def min(self, x: Index, y: Index) -> Index:
        if isinstance(x, int) and isinstance(y, int):
            return min(x, y)
        return self.intrinsic("smin", self.lift(x), y)

    def max(self, x: Index, y: Index) -> Index:
        if isinstance(x, int) and isinstance(y, int):
            return max(x, y)
        return self.intrinsic("smax", self.lift(x), y)

    def leave(self, result: IrValue | None = None) -> None:
        self.do(f"ret {result if result is not None else 'void'}")
        self.do(f"{self._label()}:")

    def _label(self) -> str:
        return f"b{next(self._numbers)}"

    @contextmanager
    def when(self, condition: IrValue | bool) -> Iterator[None]:
        body, after = self._label(), self._label()
        self.do(f"br {self.lift(condition, 'i1')}, label %{body}, label %{after}\n{body}:")
        yield
        self.do(f"br label %{after}\n{after}:")

    def forever(self) -> Iterator[Exit]:
        """A loop that its body leaves, as in `for loop in k.forever(): loop.unless(more)`."""
        head, after = self._label(), self._label()
        self.do(f"br label %{head}\n{head}:")
        self._open_loops += 1
        yield Exit(self, after)
        self._open_loops -= 1
        self.do(f"br label %{head}\n{after}:")

    def range(self, start: Index, stop: Index | None = None, step: int = 1) -> Iterator[Index]:
        """A run-time loop: the Python body runs once, to write it."""
        start, stop = (0, start) if stop is None else (start, stop)
        if isinstance(start, int) and isinstance(stop, int) and stop - start <= step:
            yield from range(start, stop, step)
            return
        counter = Variable(self.lift(start))
        for loop in self.forever():
            loop.unless((count := counter.value) < stop)
            position, index = len(self._body), self.emit("i64", f"add {count}, 0")
            yield index
            if len(self._body) - position > _LONG_BODY:
                self._body[position] = f"{index.name} = {_hiding(count)}"
            counter.value = count.binary("add nsw", step)

    def hidden(self, number: Index, at_entry: bool = False) -> IrValue:
        """The same number, of which LLVM knows nothing."""
        return self.emit("i64", _hiding(self.lift(number)), at_entry)

    @overload
    def vectors(self, length: int, width: int = 0) -> Iterator[tuple[Index, int | None]]: ...

    @overload
    def vectors(self, length: Index, width: int = 0) -> Iterator[tuple[Index, Count]]: ...

    def vectors(self, length: Index, width: int = 0) -> Iterator[tuple[Index, Count]]:
        """Cover `length` elements with whole vectors and then, written apart, a partial one."""
        width = width or self.lanes
        whole = length - length % width
        for start in self.range(0, whole, width):
            yield start, None
        if isinstance(length, IrValue):
            with self.when(length > whole):
                yield whole, length - whole
        elif length % width:
            yield whole, length % width

    def unrolled_vectors(self, length: int) -> list[tuple[int, int | None]]:
        """The same with no loop."""
        starts = range(0, length, self.lanes)
        return [(at, length - at if length - at < self.lanes else None) for at in starts]


@dataclass(frozen=True)
class Exit:
    k: IrFunction
    label: str

    def unless(self, condition: IrValue) -> None:
        onward = self.k._label()
        self.k.do(f"br {condition}, label %{onward}, label %{self.label}\n{onward}:")


def module(functions: Sequence[IrFunction], preamble: str = "") -> str:
    declarations = {name: line for f in functions for name, line in f.declarations.items()}
    defined = {function.name for function in functions}
    lines = [line for name, line in declarations.items() if name not in defined]
    return "\n".join([preamble, *lines, *(function.text() for function in functions)])


def _hiding(number: IrValue) -> str:
    return f'call i64 asm "", "=r,0"({number}) nounwind memory(none)'


def mangled(value: IrValue) -> str:
    element = {"float": "f32", "double": "f64", "half": "f16", "ptr": "p0"}.get(
        value.element, value.element
    )
    return f"v{value.lanes}{element}" if value.lanes else element


@functools.cache
def _lanes_and_element(type: str) -> tuple[int, str]:
    """A scalar has 0 lanes."""
    lanes, _, element = type.strip("<>").rpartition(" x ")
    return int(lanes) if type.startswith("<") else 0, element


def _vector_literal(numbers: tuple[float, ...], element: str) -> str:
    return f"<{', '.join(f'{element} {_literal(number, element)}' for number in numbers)}>"


# Masks and shuffles recur. Floats are left out, as a cache would take -0.0 for 0.0.
_remembered_vector_literal = functools.lru_cache(1024)(_vector_literal)


def _literal(number: float, element: str) -> str:
    if element in ("float", "double"):
        return "0x" + struct.pack(">d", ctypes.c_float(number).value).hex()
    if element == "ptr":
        return "null"
    half = 1 << (int(element[1:]) - 1)
    return str((int(number) + half) % (2 * half) - half)
