"""The innermost step of a product, as a record that a target lists."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from jaxgraph.graph import DType
from jaxgraph.kernels.cpu.vector.conversions import to_memory
from jaxgraph.kernels.cpu.vector.indices import ceil_div
from jaxgraph.kernels.cpu.vector.ir import IrFunction, IrValue


@dataclass(frozen=True)
class TileShape:
    """The sums that stay in registers: MR rows, each of `vectors` vectors. NR is their lanes."""

    mr: int
    vectors: int


@dataclass(frozen=True)
class ByteChains:
    """The two steps in which a CPU with no dot product of bytes makes one. Both add to a sum."""

    # To each half of a word, wrapping: its two products of u8 and s8, whose sum saturates.
    add_bytes: Callable[[IrValue, IrValue, IrValue], IrValue]
    add_halves: Callable[[IrValue, IrValue, IrValue], IrValue]  # to a word, its two products of s16


@dataclass(frozen=True)
class MicroKernel:
    """Adds to each lane of a sum the products of the elements in two 32-bit words."""

    name: str  # ends the names of the kernels that use it; the plain one in f32 has none
    lhs: DType
    rhs: DType
    per_word: int  # elements. Integers are widened if they would not fill it
    multiply_add: Callable[[IrValue, IrValue, IrValue], IrValue]  # sum, left words, right words
    shapes: Sequence[TileShape]  # those that fit in the registers
    cycles: Callable[[TileShape], float]  # of one step
    # Winograd's inner product: adds (a₀ + b₁)(a₁ + b₀), from the sum, a₀, a₁, b₀ and b₁.
    add_pair: Callable[..., IrValue] | None = None
    chains: ByteChains | None = None  # twice as fast as `multiply_add`, where the operands allow

    @property
    def is_integer(self) -> bool:
        return self.lhs.is_integer

    @property
    def is_f32(self) -> bool:
        return self.lhs is DType.f32

    @property
    def element_bits(self) -> int:
        return 32 // self.per_word

    @property
    def word(self) -> DType:
        return DType.f32 if self.is_f32 else DType.s32

    @property
    def accumulator(self) -> DType:
        return DType.s32 if self.is_integer else DType.f32

    @property
    def suffix(self) -> str:
        return self.name and f"_{self.name}"

    def steps(self, depth: int) -> int:
        return ceil_div(depth, self.per_word)

    def zero(self, k: IrFunction) -> IrValue:
        """A vector of empty sums."""
        return k.lift(0, k.integers) if self.is_integer else k.zeros

    def words_of(self, k: IrFunction, number: int) -> IrValue:
        """A vector of words with `number` in every element."""
        if self.is_f32:
            return k.lift(number, k.floats)
        element = f"i{self.element_bits // 8}" if self.is_integer else self.lhs.numpy
        word = np.full(self.per_word, number).astype(element).view(np.int32)
        return k.lift(int(word[0]), k.integers)

    def filled_with(self, integers: IrValue) -> IrValue:
        """The same for a number that comes at run time."""
        mask = (1 << self.element_bits) - 1
        return (integers & mask) * (0xFFFFFFFF // mask)

    def elements(self, value: IrValue, exact: bool) -> IrValue:
        """The bits of each lane, as they stand in a word. `exact` says that none need rounding."""
        if self.is_integer:
            return value.cast("trunc", f"i{self.element_bits}")
        return to_memory(value, self.lhs, exact)
