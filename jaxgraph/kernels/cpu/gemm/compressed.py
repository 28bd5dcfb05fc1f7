"""Constant int4 and int8 weights for a product with few rows: unpacked only in registers.

A panel is a row of groups. Each holds words of codes, then its columns' scales and zero points.
A code is shifted into the mantissa of a power of two, which takes no conversion.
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
from jaxgraph.kernels.cpu.gemm.tile import Tile, row_sum
from jaxgraph.kernels.cpu.kernel import KernelBuilder, Lanes
from jaxgraph.kernels.cpu.loops import live
from jaxgraph.kernels.cpu.scope import CpuScope
from jaxgraph.kernels.cpu.target.description import Target
from jaxgraph.kernels.cpu.target.microkernel import MicroKernel, TileShape
from jaxgraph.kernels.cpu.vector import math as fn
from jaxgraph.kernels.cpu.vector.ir import Index, IrValue
from jaxgraph.kernels.cpu.vector.pointer import Pointer
from jaxgraph.kernels.step import Step

_MAX_GROUP = 128  # bounds the cancellation when the zero point is taken off a finished sum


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
    return Panels(rights, microkernel, TileShape(min(rows, side), side), target.lanes)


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
        self._bytes = (
            panels.nr * (self._words * 32 + self._scale_type.bits + self._zero_type.bits) // 8
        )
        self._tensor = scope.temporary(
            DType.u8, panels.batch, panels.count, self._groups, self._bytes
        )
        self._base = (
            128.0 if panels.microkernel.lhs is DType.bf16 else 2.0**self._bits
        )  # what a code is added to
        self.packing: Sequence[Step] = [
            self._pack(scope, anchor, [x.recoded(signed=False) for x in operands])
        ]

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
        for group in k.range(self._groups):
            codes, scales, zeros = self._group(k, at.batch, at.panel, group)
            part, starts = Tile(k, microkernel, tile.shape), [row + group * steps for row in rows]
            for word in k.range(self._words):
                line = codes + word * self.panels.nr
                for j in vectors:
                    (line + (j + k.target.costs.prefetch_distance // 4)).prefetch()
                packed = [(line + j).load() for j in vectors]
                for n in range(word_steps):
                    part.step(
                        starts, word * word_steps + n, partial(self._weights, packed, zeros, n)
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
                    value = fn.fma(-totals[i], (zeros + vectors[j]).load(), value)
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
                weights.append((code + self._base - (zeros + j).load()) * (scales + j).load())
            exact.step(elements, depth, weights.__getitem__)
        for i, j, total in tile:
            total.value = exact.sums[i][j].value

    def _weights(
        self, packed: Sequence[IrValue], zeros: Pointer, step: int, vector: int
    ) -> IrValue:
        """One step's codes: less their zero point in f32, and plus `self._base` in bf16."""
        words, base = packed[vector], int(np.float32(self._base).view(np.int32))
        if self.panels.microkernel.lhs is DType.bf16:
            return words >> 4 * step & 0x000F000F | base | base >> 16
        place, shift = 23 - self._bits, 23 - self._bits * (step + 1)
        moved = words << shift if shift >= 0 else words >> -shift
        lifted = (moved & (1 << self._bits) - 1 << place | base).bitcast(words.k.floats)
        return lifted - (zeros + vector * words.lanes).load()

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
                    zero = k.evaluate(converted(operand.zero, DType.f32), index, lanes)
                    (zeros + slot).store(zero + self._base)
                    for word in k.range(self._words):
                        packed = k.lift(0, k.integers)
                        for element in range(per_word):
                            depth = index[-1] + word * per_word + element
                            code = k.evaluate(operand.codes, [*index[:-1], depth], lanes)
                            step, half = divmod(element, panels.microkernel.per_word)
                            packed |= code << step * self._bits + half * 16
                        (codes + (word * panels.nr + slot)).store(packed)
        return k.finish([anchor], "pack")
