"""The one micro-kernel: a block of sums in registers, fed by dot products of 32-bit words."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cache, partial
from operator import itemgetter

from jaxgraph.graph import DType
from jaxgraph.kernels.cpu.target.host import Target
from jaxgraph.kernels.cpu.vector import math as fn
from jaxgraph.kernels.cpu.vector.ir import Index, IrFunction, IrValue, Variable, ceil_div, round_up
from jaxgraph.kernels.cpu.vector.pointer import LINE, Pointer

_UNROLLED_VECTORS = 12  # a loop over fewer would spend too much on its start


class Dot(Enum):
    """An instruction that multiplies the elements of two words and adds them to a sum."""

    F32 = DType.f32
    BF16 = DType.bf16
    INT8 = DType.u8  # unsigned on the left, signed on the right

    @property
    def pack(self) -> int:
        """Elements in a word."""
        return 32 // self.value.bits

    @property
    def word(self) -> DType:
        return DType.f32 if self is Dot.F32 else DType.s32

    @property
    def sum(self) -> DType:
        return DType.s32 if self is Dot.INT8 else DType.f32

    @property
    def suffix(self) -> str:
        """For an implementation's name."""
        return "" if self is Dot.F32 else f"_{self.name.lower()}"

    def steps(self, depth: int) -> int:
        return ceil_div(depth, self.pack)

    def zero(self, k: IrFunction) -> IrValue:
        return k.lift(0, k.integers if self is Dot.INT8 else k.floats)

    def ones(self, k: IrFunction) -> IrValue:
        if self is Dot.F32:
            return k.lift(1.0, k.floats)
        return k.lift(0x3F803F80 if self is Dot.BF16 else 0x01010101, k.integers)

    def add_product(self, total: IrValue, left: IrValue, right: IrValue) -> IrValue:
        k = total.k
        if self is Dot.F32:
            return fn.fma(left, right, total)
        if self is Dot.BF16:
            pairs = (x.bitcast(f"<{2 * k.lanes} x bfloat>") for x in (left, right))
            return k.call(total.type, "llvm.x86.avx512bf16.dpbf16ps.512", total, *pairs)
        return k.call(total.type, f"llvm.x86.avx512.vpdpbusd.{32 * k.lanes}", total, left, right)


@dataclass(frozen=True)
class TileShape:
    rows: int
    vectors: int

    def cycles(self, target: Target) -> float:
        """One step: two products and two loads a cycle, a sum's latency, and weights from L2."""
        rows, vectors = self.rows, self.vectors
        bound = max(rows * vectors / 2, (rows + vectors) / 2, 5, vectors * target.lanes / 8)
        return bound + 0.05 * (rows + vectors + 4) + 0.3 * (rows > 8)  # pointers then run short


def tile_shapes(target: Target) -> list[TileShape]:
    """Those whose sums fit in the registers, beside one side's operands and one of the other's."""
    sizes = itertools.product(range(1, 13), range(1, 9))
    return [TileShape(r, v) for r, v in sizes if r * v + min(r, v) + 1 <= target.registers]


def cover_cycles(
    target: Target, shape: TileShape, rows: int, columns: int, operands: int = 1
) -> float:
    """One step over a block. Each of several right operands gets a share of the vectors."""
    width = shape.vectors // operands * target.lanes
    return ceil_div(rows, shape.rows) * ceil_div(columns, width) * shape.cycles(target)


def choose_tile(target: Target, rows: int, columns: int, operands: int = 1) -> TileShape:
    shapes = (shape for shape in tile_shapes(target) if shape.vectors % operands == 0)
    return min(shapes, key=lambda shape: cover_cycles(target, shape, rows, columns, operands))


@dataclass(frozen=True)
class Prefetch:
    """Memory to draw towards L2 while a tile works: `rate` bytes with each step."""

    start: Pointer
    rate: int

    @staticmethod
    def shared(block: Pointer, steps: int, step_bytes: int, tile: Index, tiles: int) -> "Prefetch":
        """One tile's part of the next block, which all tiles of this block draw in between them."""
        rate = round_up(ceil_div(step_bytes, tiles), 4)
        return Prefetch(block.view(DType.u8) + tile * (steps * rate), rate)

    def after(self, steps: Index) -> "Prefetch":
        return Prefetch(self.start + steps * self.rate, self.rate)

    def draw(self, steps: int) -> None:
        for line in range(0, self.rate * steps, LINE):
            (self.start + line).prefetch()


class Tile:
    def __init__(self, k: IrFunction, dot: Dot, shape: TileShape) -> None:
        self.k, self.dot, self.shape = k, dot, shape
        self.sums = [
            [Variable(dot.zero(k)) for _ in range(shape.vectors)] for _ in range(shape.rows)
        ]

    def __iter__(self) -> Iterator[tuple[int, int, Variable]]:
        return ((i, j, total) for i, row in enumerate(self.sums) for j, total in enumerate(row))

    def step(self, rows: Sequence[Pointer], at: Index, right: Callable[[int], IrValue]) -> None:
        """Add the products of word `at` of each row, and each of the vectors that `right` gives."""
        lefts = cache(lambda i: (rows[i] + at).splat())
        rights = cache(right)
        # The shorter side stays in registers while the longer one passes through.
        by_columns = self.shape.rows < self.shape.vectors
        for i, j, total in sorted(self, key=itemgetter(by_columns)):
            total.value = self.dot.add_product(total.value, lefts(i), rights(j))

    def accumulate(
        self,
        steps: Index,
        rows: Sequence[Pointer],
        panel: Pointer,
        ahead: Prefetch | None = None,
        stride: int = 1,
    ) -> None:
        """Add the products of `rows`, with words `stride` apart, and a [step][column] panel."""
        k, width = self.k, self.shape.vectors * self.k.lanes
        unroll = 1
        if isinstance(steps, int) and steps:
            unroll = steps if steps * self.shape.vectors <= _UNROLLED_VECTORS else 2 - steps % 2
        for first in k.range(0, steps, unroll):
            if ahead:
                ahead.after(first).draw(unroll)
            for step in (first + n for n in range(unroll)):
                self.step(rows, step * stride, partial(vector_of, panel + step * width))

    def clear(self) -> None:
        for _, _, total in self:
            total.value = self.dot.zero(self.k)

    def load(self, block: Pointer, stride: int) -> None:
        for i, j, total in self:
            total.value = (block + (i * stride + j * self.k.lanes)).load()

    def store(self, block: Pointer, stride: int) -> None:
        for i, j, total in self:
            (block + (i * stride + j * self.k.lanes)).store(total.value)


def vector_of(line: Pointer, number: int) -> IrValue:
    return (line + number * line.base.k.lanes).load()


def row_sum(dot: Dot, row: Pointer, steps: int) -> IrValue:
    """The sum of a row's elements, in every lane."""
    k = row.base.k
    total = Variable(dot.zero(k))
    for step, count in k.vectors(steps):
        total.value = dot.add_product(total.value, (row + step).load(count), dot.ones(k))
    return fn.across(total.value, IrValue.__add__)
