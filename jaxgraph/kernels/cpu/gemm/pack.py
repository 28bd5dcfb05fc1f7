"""Pack an operand into the words that the micro-kernel reads, transposing where need be."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from jaxgraph.graph import DType
from jaxgraph.kernels.cpu.expr.nodes import Expr
from jaxgraph.kernels.cpu.expr.quantizing import with_short_quantizers
from jaxgraph.kernels.cpu.kernel import KernelBuilder, Lanes
from jaxgraph.kernels.cpu.loops import sweep
from jaxgraph.kernels.cpu.target.microkernel import MicroKernel
from jaxgraph.kernels.cpu.vector.ir import Count, Index, IrValue
from jaxgraph.kernels.cpu.vector.pointer import Pointer
from jaxgraph.kernels.cpu.vector.shuffles import joined


@dataclass(frozen=True)
class Words:
    """A matrix seen as words. The last two axes of `expr` are its lines and its summed depth."""

    k: KernelBuilder
    expr: Expr
    microkernel: MicroKernel
    prefix: Sequence[Index]

    def to_rows(self, block: Pointer, stride: int, first: Index, lines: Index) -> None:
        """Whole lines as a left operand: [line][step]."""
        k, steps = self.k, self.microkernel.steps(self.expr.shape[-1])
        transpose = self.expr.stride(-1, k.lanes) != 1 and self.expr.stride(-2) == 1

        def read(line: Index, step: Index, count: Count) -> IrValue:
            if transpose:
                return self.across(first + line, step, Lanes(-2, count, aligned=False))
            return self.along(first + line, step, count)

        def write(line: Index, step: Index, count: Count, words: IrValue) -> None:
            place = block + (line * stride + step)
            if not stride == steps < k.lanes:
                place.store(words, count)
                return
            # Masked stores are slow, and the next lines overwrite what a whole vector spills.
            has_room = k.lift(lines - line) * stride >= k.lanes
            with k.when(has_room):
                place.store(words)
            with k.when(~has_room):
                place.store(words, count)

        sweep(k, lines, steps, read, write, transpose)

    def to_panels(
        self,
        place: Callable[[Index, Index], Pointer],
        first: Index,
        lines: Index,
        start: Index,
        steps: Index,
    ) -> None:
        """A block as a right operand. `place(step, line)` takes a whole vector of lines."""
        lanes = self.k.lanes
        transpose = self.expr.stride(-2, lanes) != 1 and self.expr.stride(-1, lanes) == 1

        def read(step: Index, line: Index, count: Count) -> IrValue:
            if transpose:
                return self.along(first + line, start + step, count)
            return self.across(first + line, start + step, Lanes(-2, count))

        def write(step: Index, line: Index, _: Count, words: IrValue) -> None:
            place(step, line).store(words)

        sweep(self.k, steps, lines, read, write, transpose)

    def along(self, line: Index, step: Index, count: Count) -> IrValue:
        """Consecutive words of one line."""
        k, per_word, depth = self.k, self.microkernel.per_word, self.expr.shape[-1]
        if self._bytes and per_word == 4 and depth % per_word == 0:
            start = self._bytes.leaf_view.offset([*self.prefix, line, step * per_word])
            words = (k.buffer(self._bytes.source) + start).view(DType.s32).load(count)
            return words if self._bytes is self.expr else words ^ 0x80808080
        parts = []
        for part in range(per_word):
            start = step * per_word + part * k.lanes
            left = None if count is None else count * per_word - part * k.lanes
            if depth % per_word:
                left = depth - start
            value = self._read(line, start, Lanes(-1, left))
            parts.append(k.select(k.mask(left), value, 0) if depth % per_word else value)
        return as_words(parts, self.microkernel, self.expr.exact_type == DType.bf16)

    def across(self, line: Index, step: Index, lanes: Lanes) -> IrValue:
        """One word of consecutive lines."""
        k, per_word, depth = self.k, self.microkernel.per_word, self.expr.shape[-1]
        words = k.lift(0, k.integers)
        for part in range(per_word):
            at = step * per_word + part
            ragged = 0 < depth % per_word <= part
            value = self._read(line, k.min(at, depth - 1) if ragged else at, lanes)
            if self.microkernel.is_f32:
                return value
            bits = self.microkernel.elements(value, self.expr.exact_type == DType.bf16)
            placed = bits.cast("zext", "i32") << part * self.microkernel.element_bits
            words |= k.select(k.lift(at) < depth, placed, 0) if ragged else placed
        return words

    @cached_property
    def _bytes(self) -> Expr | None:
        """Its load, if it is bytes that follow one another, with at most their top bit changed."""
        x = self.expr
        if x.op == "add" and x.args[1].op == "literal" and abs(x.args[1].number) == 128:
            x = x.args[0]
        is_bytes = x.op == "load" and x.exact_type in (DType.u8, DType.s8)
        return x if is_bytes and x.stride(-1) == 1 and not x.leaf_view.overhangs else None

    @cached_property
    def _quick(self) -> Expr:
        return with_short_quantizers(self.expr)

    def _read(self, line: Index, depth: Index, lanes: Lanes) -> IrValue:
        return self.k.evaluate(self._quick, [*self.prefix, line, depth], lanes)


def as_words(vectors: Sequence[IrValue], microkernel: MicroKernel, exact: bool = False) -> IrValue:
    """`microkernel.per_word` consecutive vectors of elements as one vector of words."""
    k = vectors[0].k
    if microkernel.is_f32:
        return vectors[0]
    if microkernel.lhs is DType.bf16 and k.unit.pair_to_bf16 and not exact:
        return k.unit.pair_to_bf16(*vectors)
    return joined([microkernel.elements(vector, exact) for vector in vectors]).bitcast(k.integers)
