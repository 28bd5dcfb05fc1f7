"""Long f32 sums that do not drift.

Once a total is far larger than its terms, each addition rounds the same way. So terms are added in
short runs, and the runs join the total with their rounding errors carried along, after Kahan.
"""

from jaxgraph.graph import DType
from jaxgraph.kernels.cpu.kernel import KernelBuilder
from jaxgraph.kernels.cpu.vector.ir import Index, IrValue
from jaxgraph.kernels.cpu.vector.pointer import Pointer


def run_length(terms: int) -> int:
    """How many of a product's `terms` may be added one after another.

    Each run costs a trip of the sums through the cache, which the depths of real layers avoid.
    """
    return 2048 if terms <= 16384 else 256


def two_sum(total: IrValue, part: IrValue) -> tuple[IrValue, IrValue]:
    """Their sum, and what its rounding left out of `part`. That is 0 if the sum is not finite."""
    rounded = total + part
    lost = part - (rounded - total)
    return rounded, part.k.select((lost - lost).equals(0.0), lost, 0.0)


class BlockSums:
    """An array of sums in scratch, to which each of `blocks` blocks adds `block_terms` terms."""

    def __init__(self, k: KernelBuilder, size: int, blocks: int, block_terms: int) -> None:
        self._k, self._size = k, size
        self._period = max(1, run_length(blocks * block_terms) // block_terms)
        self.sums = self._zeros()
        self._totals = self._zeros() if blocks > self._period else None

    def end_block(self, block: Index) -> None:
        if self._totals:
            with self._k.when(self._k.lift((block + 1) % self._period).equals(0)):
                for at in self._k.range(0, self._size, self._k.lanes):
                    total, lost = two_sum((self._totals + at).load(), (self.sums + at).load())
                    (self._totals + at).store(total)
                    (self.sums + at).store(lost)

    def finished(self) -> Pointer:
        if self._totals:
            for at in self._k.range(0, self._size, self._k.lanes):
                (self.sums + at).store((self.sums + at).load() + (self._totals + at).load())
        return self.sums

    def _zeros(self) -> Pointer:
        k, memory = self._k, self._k.scratch(DType.f32, self._size)
        for at in k.range(0, self._size, k.lanes):
            (memory + at).store(k.zeros)
        return memory
