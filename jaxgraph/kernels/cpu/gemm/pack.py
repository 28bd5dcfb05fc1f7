"""Evaluate an operand into the words that the micro-kernel reads, transposing where need be."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from jaxgraph.graph import DType
from jaxgraph.kernels.cpu.expr.nodes import Expr
from jaxgraph.kernels.cpu.gemm.tile import Dot
from jaxgraph.kernels.cpu.kernel import KernelBuilder, Lanes
from jaxgraph.kernels.cpu.loops import sweep
from jaxgraph.kernels.cpu.vector.conversions import to_memory
from jaxgraph.kernels.cpu.vector.ir import Count, Index, IrValue
from jaxgraph.kernels.cpu.vector.pointer import Pointer


@dataclass(frozen=True)
class Words:
    """A matrix seen as words. The last two axes of `expr` are its lines and its summed depth."""

    k: KernelBuilder
    expr: Expr
    dot: Dot
    prefix: Sequence[Index]

    def to_rows(self, destination: Pointer, stride: int, first: Index, lines: Index) -> None:
        """Whole lines as a left operand: [line][step]."""
        turn = self.expr.stride(-1, self.k.lanes) != 1 and self.expr.stride(-2) == 1

        def read(line: Index, step: Index, count: Count) -> IrValue:
            if turn:
                return self.across(first + line, step, Lanes(-2, count, aligned=False))
            return self.along(first + line, step, count)

        def write(line: Index, step: Index, count: Count, words: IrValue) -> None:
            (destination + (line * stride + step)).store(words, count)

        sweep(self.k, lines, self.dot.steps(self.expr.shape[-1]), read, write, turn)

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
        turn = self.expr.stride(-2, lanes) != 1 and self.expr.stride(-1, lanes) == 1

        def read(step: Index, line: Index, count: Count) -> IrValue:
            if turn:
                return self.along(first + line, start + step, count)
            return self.across(first + line, start + step, Lanes(-2, count))

        def write(step: Index, line: Index, _: Count, words: IrValue) -> None:
            place(step, line).store(words)

        sweep(self.k, steps, lines, read, write, turn)

    def along(self, line: Index, step: Index, count: Count) -> IrValue:
        """Consecutive words of one line."""
        k, pack, depth = self.k, self.dot.pack, self.expr.shape[-1]
        parts = []
        for part in range(pack):
            start = step * pack + part * k.lanes
            left = None if count is None else count * pack - part * k.lanes
            if depth % pack:
                left = depth - start
            value = self._read(line, start, Lanes(-1, left))
            parts.append(k.select(k.mask(left), value, 0) if depth % pack else value)
        return as_words(parts, self.dot, self.expr.exact_type == DType.bf16)

    def across(self, line: Index, step: Index, lanes: Lanes) -> IrValue:
        """One word of consecutive lines."""
        k, pack, depth = self.k, self.dot.pack, self.expr.shape[-1]
        words = k.lift(0, k.integers)
        for part in range(pack):
            at = step * pack + part
            ragged = 0 < depth % pack <= part
            value = self._read(line, k.min(at, depth - 1) if ragged else at, lanes)
            if self.dot is Dot.F32:
                return value
            bits = to_memory(value, self.dot.value, self.expr.exact_type == DType.bf16)
            placed = bits.cast("zext", "i32") << part * self.dot.value.bits
            words |= k.select(k.lift(at) < depth, placed, 0) if ragged else placed
        return words

    def _read(self, line: Index, depth: Index, lanes: Lanes) -> IrValue:
        return self.k.evaluate(self.expr, [*self.prefix, line, depth], lanes)


def as_words(vectors: Sequence[IrValue], dot: Dot, exact: bool = False) -> IrValue:
    """`dot.pack` consecutive vectors of elements as one vector of words."""
    k = vectors[0].k
    if dot is Dot.F32:
        return vectors[0]
    if dot is Dot.BF16 and not exact:
        name = "llvm.x86.avx512bf16.cvtne2ps2bf16.512"
        return k.call("<32 x bfloat>", name, vectors[1], vectors[0]).bitcast(k.integers)
    parts = [to_memory(vector, dot.value, exact) for vector in vectors]
    while len(parts) > 1:
        joined = range(2 * parts[0].lanes)
        parts = [k.shuffle(x, y, joined) for x, y in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0].bitcast(k.integers)
