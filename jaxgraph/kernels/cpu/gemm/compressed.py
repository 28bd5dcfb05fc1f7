"""Constant int4 and int8 weights for a product with few rows: unpacked only in registers.

A panel is a row of groups. Each holds words of codes, then its columns' scales and zero points.
A code is masked out as the low bits of a power of two's mantissa, which takes no conversion.
"""

import math
import operator
from collections.abc import Sequence
from functools import partial, reduce

import numpy as np

from jaxgraph.graph import DType, Op
from jaxgraph.kernels.cpu.expr.affine import Affine
from jaxgraph.kernels.cpu.expr.from_jaxpr import converted
from jaxgraph.kernels.cpu.expr.nodes import Expr
from jaxgraph.kernels.cpu.gemm.panels import Panels
from jaxgraph.kernels.cpu.gemm.rhs import Accumulate, Position
from jaxgraph.kernels.cpu.gemm.tile import Prefetch, Tile, row_sum
from jaxgraph.kernels.cpu.kernel import KernelBuilder, Lanes
from jaxgraph.kernels.cpu.loops import live
from jaxgraph.kernels.cpu.scope import CpuScope
from jaxgraph.kernels.cpu.target.description import Target
from jaxgraph.kernels.cpu.target.microkernel import MicroKernel, TileShape
from jaxgraph.kernels.cpu.vector import math as fn
from jaxgraph.kernels.cpu.vector.indices import ceil_div
from jaxgraph.kernels.cpu.vector.ir import Index, IrValue
from jaxgraph.kernels.cpu.vector.pointer import Pointer
from jaxgraph.kernels.step import Step

_MAX_GROUP = 128  # bounds the cancellation when the zero point is taken off a finished sum
_SUMS = 4  # that a tile needs, to hide the latency of adding to one
_EXPONENT = 0x7F800000
_BF16_BASE = 128.0  # the power of two whose last bit of mantissa counts 1


def group_size(operands: Sequence[Affine]) -> int:
    """A run of the depth with one scale and zero point that fills whole words, or else 0."""
    views = [view for x in operands for part in (x.scale, x.zero) for view in part.views()]
    innermost = [view.axes[-1][-1] for view in views if view.varies(-1)]
    if any(stride for _, stride in innermost) or len({x.dtype.bits for x in operands}) > 1:
        return 0
    common = math.gcd(operands[0].codes.shape[-1], *(size for size, _ in innermost))
    return max((size for size in range(8, _MAX_GROUP + 1, 8) if common % size == 0), default=0)


def compressed_panels(
    target: Target, rights: Sequence[Expr], wanted: MicroKernel, rows: int
) -> Panels:
    """A small tile leaves registers for unpacking. Only int4 codes fit the mantissa of a bf16."""
    affine, side = Affine.of(rights[0]), target.registers // 8
    microkernel = wanted if affine and affine.dtype.bits == 4 else target.f32
    height = min(rows, max(side, _SUMS))
    return Panels(
        rights, microkernel, TileShape(height, max(side, _SUMS // height // 2 * 2)), target.lanes
    )


class Compressed:
    blocks = group = 1

    def __init__(
        self, scope: CpuScope, anchor: Op, panels: Panels, operands: Sequence[Affine]
    ) -> None:
        self.panels, self._size = panels, group_size(operands)
        self._bits, self._groups = operands[0].dtype.bits, operands[0].codes.shape[-1] // self._size
        self._words, self.block_terms = self._size * self._bits // 32, self._groups
        scales = {x.scale.exact_type for x in operands}
        zeros = {y.exact_type for x in operands for y in x.zero.nodes() if y.op == "load"}
        self._scale_type = scales.pop() if len(scales) == 1 else DType.f32
        self._zero_type = DType.f16 if all(dtype.bits <= 8 for dtype in zeros) else DType.f32
        if any(x.zero.op == "literal" and abs(x.zero.number) > 1024 for x in operands):
            self._zero_type = DType.f32
        unsigned = [x.recoded(signed=False) for x in operands]
        numbers = {x.zero.number if x.zero.op == "literal" else None for x in unsigned}
        self._zero = numbers.pop() if len(numbers) == 1 else None  # is stored only if it varies
        zero_bits = self._zero_type.bits if self._zero is None else 0
        self._bytes = panels.nr * (self._words * 32 + self._scale_type.bits + zero_bits) // 8
        self._tensor = scope.temporary(
            DType.u8, panels.batch, panels.count, self._groups, self._bytes
        )
        self.packing: Sequence[Step] = [self._pack(scope, anchor, unsigned)]

    def prepare(self, k: KernelBuilder, batch: Index, panel: Index, block: Index) -> Accumulate:
        return partial(self._accumulate, k)

    def _accumulate(
        self, k: KernelBuilder, tile: Tile, rows: Sequence[Pointer], at: Position
    ) -> None:
        microkernel, vectors = tile.microkernel, range(0, self.panels.nr, k.lanes)
        steps, word_steps = (
            self._size // microkernel.per_word,
            32 // self._bits // microkernel.per_word,
        )
        distance = k.target.costs.prefetch_distance
        for group in k.range(self._groups):
            codes, scales, zeros = self._group(k, at.batch, at.panel, group)
            part, starts = Tile(k, microkernel, tile.shape), [row + group * steps for row in rows]
            ahead = Prefetch(codes.view(DType.u8) + distance, ceil_div(self._bytes, self._words))
            centres = [self._centre(zeros + j) for j in vectors]
            for word in k.range(self._words):
                line = codes + word * self.panels.nr
                ahead.after(word).draw(1)
                for n in range(word_steps):
                    part.step(
                        starts, word * word_steps + n, partial(self._weights, line, centres, n)
                    )
            # A pair of bf16 cannot be subtracted from, so there the zero point comes off the sum.
            totals = (
                [row_sum(microkernel, start, steps) for start in starts]
                if microkernel.lhs is DType.bf16
                else []
            )
            for i, j, total in tile:
                value = part.sums[i][j].value
                if totals:
                    value = fn.fma(-totals[i], centres[j] + _BF16_BASE, value)
                total.value = fn.fma(value, (scales + vectors[j]).load(), total.value)
        if microkernel.lhs is DType.bf16:
            overflows = (~(fn.absolute(total.value) < math.inf) for _, _, total in tile)
            with k.when(k.any(reduce(operator.or_, overflows))):
                self._recompute_in_f32(k, tile, rows, at)

    def _recompute_in_f32(
        self, k: KernelBuilder, tile: Tile, rows: Sequence[Pointer], at: Position
    ) -> None:
        """Taking the zero point off an infinite sum gives NaN, so here it comes off each code."""
        exact, elements = Tile(k, k.target.f32, tile.shape), [row.view(DType.bf16) for row in rows]
        for depth in k.range(self._groups * self._size):
            codes, scales, zeros = self._group(k, at.batch, at.panel, depth // self._size)
            line = codes + depth % self._size // 8 * self.panels.nr
            shift = k.counting(depth % 8 // 2 * 4 + depth % 2 * 16, 0)
            weights = []
            for j in range(0, self.panels.nr, k.lanes):
                code = ((line + j).load() >> shift & 15).cast("sitofp", "float")
                weights.append((code - self._centre(zeros + j)) * (scales + j).load())
            exact.step(elements, depth, weights.__getitem__)
        for i, j, total in tile:
            total.value = exact.sums[i][j].value

    def _centre(self, zeros: Pointer) -> IrValue:
        k = zeros.base.k
        return zeros.load() if self._zero is None else k.lift(self._zero, k.floats)

    def _weights(
        self, line: Pointer, centres: Sequence[IrValue], step: int, vector: int
    ) -> IrValue:
        """One step's codes: less their zero point in f32, and plus `_BF16_BASE` in bf16.

        With all bits of the exponent set, one mask picks a code and the power in which it counts 1.
        Each place in a word takes two registers, so there are two, and later loads start later.
        """
        k = line.base.k
        words = line + vector * k.lanes
        if self.panels.microkernel.lhs is DType.bf16:
            codes = words.load() >> 4 * step & 0x000F000F
            return codes | _bits(_BF16_BASE) | _bits(_BF16_BASE) >> 16
        place = step % 2 * self._bits
        moved = (words.view(DType.u8) + step // 2 * self._bits // 4).view(DType.s32).load()
        # LLVM would turn a constant that it knows into a second operation for each code.
        exponent = k.spread(k.hidden(_EXPONENT, at_entry=True).cast("trunc", "i32"))
        base = 2.0 ** (23 - place)
        lifted = (moved | exponent) & ((1 << self._bits) - 1 << place | _bits(base))
        return lifted.bitcast(k.floats) - (centres[vector] + base)

    def _group(
        self, k: KernelBuilder, batch: Index, panel: Index, group: Index
    ) -> tuple[Pointer, ...]:
        number = (batch * self.panels.count + panel) * self._groups + group
        codes = (k.buffer(self._tensor) + number * self._bytes).view(DType.s32)
        scales = (codes + self._words * self.panels.nr).view(self._scale_type)
        return codes, scales, (scales + self.panels.nr).view(self._zero_type)

    def _pack(self, scope: CpuScope, anchor: Op, operands: Sequence[Affine]) -> Step:
        panels, per_word = self.panels, 32 // self._bits
        k = scope.kernel(self._tensor)
        batch, panel = k.tasks(panels.batch, panels.count, cycles=self._tensor.nbytes)
        for group in k.range(self._groups):
            codes, scales, zeros = self._group(k, batch, panel, group)
            for n, operand in enumerate(operands):
                for j in k.range(0, panels.operand_nr, k.lanes):
                    column, slot = panel * panels.operand_nr + j, n * panels.operand_nr + j
                    lanes = Lanes(-2, live(k, column, panels.columns, panels.operand_nr))
                    index = [batch, 0, column, group * self._size]
                    (scales + slot).store(k.evaluate(operand.scale, index, lanes))
                    if self._zero is None:
                        zero = converted(operand.zero, DType.f32)
                        (zeros + slot).store(k.evaluate(zero, index, lanes))
                    for word in k.range(self._words):
                        packed = k.lift(0, k.integers)
                        for element in range(per_word):
                            depth = index[-1] + word * per_word + element
                            code = k.evaluate(operand.codes, [*index[:-1], depth], lanes)
                            step, half = divmod(element, panels.microkernel.per_word)
                            packed |= code << step * self._bits + half * 16
                        (codes + (word * panels.nr + slot)).store(packed)
        return k.finish([anchor], "pack")


def _bits(number: float) -> int:
    return int(np.float32(number).view(np.int32))
