"""Products of bytes that add up in 16 bits, for CPUs with no dot product of bytes.

Such a CPU multiplies twice as many bytes into halves of words as it does 16-bit numbers into whole
words. A *chain* of steps adds up there, and is then widened. Halves may wrap on the way, so only
a chain's total must fit. By Cauchy and Schwarz it does if |a - centre| · |w| < 2¹⁵ over its terms.
So the norms of both operands are measured, and each tile takes the longest chains that they allow.
A tile that allows none widens the bytes first. Its sums are exact either way.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from jaxgraph.graph import DType, Op
from jaxgraph.kernels.cpu.expr.nodes import Expr
from jaxgraph.kernels.cpu.gemm.epilogue import Epilogue
from jaxgraph.kernels.cpu.gemm.lhs import Lhs, RowBlock, Runs
from jaxgraph.kernels.cpu.gemm.method import Method
from jaxgraph.kernels.cpu.gemm.nest import multiply
from jaxgraph.kernels.cpu.gemm.panels import Panels
from jaxgraph.kernels.cpu.gemm.rhs import Accumulate, Packed, Position
from jaxgraph.kernels.cpu.gemm.tile import Prefetch, Tile, vector_of
from jaxgraph.kernels.cpu.kernel import KernelBuilder, Lanes
from jaxgraph.kernels.cpu.loops import extent
from jaxgraph.kernels.cpu.scope import CpuScope
from jaxgraph.kernels.cpu.target.microkernel import ByteChains, MicroKernel
from jaxgraph.kernels.cpu.vector import math as fn
from jaxgraph.kernels.cpu.vector import narrow
from jaxgraph.kernels.cpu.vector.indices import ceil_div
from jaxgraph.kernels.cpu.vector.ir import Count, Index, IrValue, Variable
from jaxgraph.kernels.cpu.vector.pointer import Pointer
from jaxgraph.kernels.cpu.vector.shuffles import lane_totals, swap_blocks
from jaxgraph.kernels.step import Step

# Lane n of a strip's sizes and a panel's limits is about chains of 2ⁿ steps. Lane 0 is about a
# single pair of products, which saturates where a chain would wrap.
_LEVELS = 6
_LONGEST = 1 << _LEVELS - 1
_LARGEST_HALF = 2**15 - 1
_SATURATED = 2**16 - 1  # a size that may stand for any larger one


def chained_method(
    scope: CpuScope,
    anchor: Op,
    name: str,
    panels: Panels,
    rows: int,
    zero_point: Expr | None,
    make_lhs: Callable[[], Lhs],
) -> Method | None:
    """For a left operand whose codes lie around the first of `zero_point`."""
    if not (zero_point and panels.microkernel.chains) or rows < scope.costs.chain_rows:
        return None

    def write(k: KernelBuilder, epilogue: Epilogue) -> Sequence[Step]:
        lhs = _Measured(make_lhs(), panels, zero_point.corner)
        bounded = _BoundedPanels(**vars(panels), runs=lhs.runs, has_offsets=not lhs.is_centred)
        rhs = _Chained(scope, anchor, bounded, lhs)
        multiply(k, lhs, rhs, epilogue)
        return rhs.packing

    # Taps of a single word are a photograph's, whose codes are too large for chains.
    slowness = 2 if panels.tap_steps == 1 else 1
    return Method(name, slowness * panels.cycles(scope.costs, rows), write)


def _chains(microkernel: MicroKernel) -> ByteChains:
    assert microkernel.chains
    return microkernel.chains


@dataclass(frozen=True)
class _BoundedPanels(Panels):
    """After the columns' sums come the limits, and then any running sums of the weights' halves.

    The latter, after every other step, take the centre's share out of a chain.
    """

    runs: Runs
    has_offsets: bool

    @property
    def tail(self) -> int:
        return 2 + self.has_offsets * (self.runs.count * ceil_div(self.runs.steps, 2) + 1)

    def limits(self, panel: Pointer) -> Pointer:
        return (panel + (self.steps + 1) * self.nr).view(DType.f32)

    def running_sums(self, panel: Pointer, run: Index, step: Index) -> Pointer:
        """Of all steps before an even `step`, or before a run's end."""
        row = run * ceil_div(self.runs.steps, 2) + (step + 1) // 2
        return panel + (self.steps + 2 + row) * self.nr

    def finish(self, k: KernelBuilder, panel: Pointer) -> None:
        super().finish(k, panel)
        peaks = [Variable(k.lift(1, k.integers)) for _ in range(_LEVELS)]
        for column in k.range(0, self.nr, k.lanes):
            self._measure(k, panel + column, peaks)
        sizes = _by_lane([peak.value for peak in peaks], partial(k.intrinsic, "umax"))
        # A strip's sizes are a quarter of its squared norms. Rounding must not raise a limit.
        room = [_LARGEST_HALF, *[_LARGEST_HALF**2 / 4 * (1 - 2**-20)] * (_LEVELS - 1)]
        limits = k.constant(room + [-1] * (k.lanes - _LEVELS), "float")
        limits /= sizes.cast("sitofp", "float")
        self.limits(panel).store(fn.at_most(limits, _SATURATED - 1))

    def _measure(self, k: KernelBuilder, columns: Pointer, peaks: Sequence[Variable]) -> None:
        zeros, ones = self.microkernel.zero(k), self.microkernel.words_of(k, 1)
        total, norms = Variable(zeros), [[Variable(zeros) for _ in peaks[1:]] for _ in range(2)]
        if self.has_offsets:
            self.running_sums(columns, 0, 0).store(zeros)
        for run in k.range(self.runs.count):
            for step in k.range(self.runs.steps):
                words = (columns + (run * self.runs.steps + step) * self.nr).load()
                weights = [(words << 24 - shift).binary("ashr", 24) for shift in range(0, 32, 8)]
                for (x, y), squares in zip((weights[:2], weights[2:]), norms, strict=True):
                    sizes = [_largest_pair(x, y)]
                    for level, norm in enumerate(squares, 1):
                        starts = k.lift(step % (1 << level)).equals(0)
                        norm.value = k.select(starts, 0, norm.value) + x * x + y * y
                        sizes.append(norm.value)
                    for peak, size in zip(peaks, sizes, strict=True):
                        peak.value = k.intrinsic("umax", peak.value, size)
                if self.has_offsets:
                    total.value = _chains(self.microkernel).add_bytes(total.value, ones, words)
                    self.running_sums(columns, run, step + 1).store(total.value)


def _largest_pair(x: IrValue, y: IrValue) -> IrValue:
    """The most that |ax + by| can be, for a and b between 0 and 1."""
    k = x.k
    above = k.intrinsic("smax", x, 0) + k.intrinsic("smax", y, 0)
    return k.intrinsic("smax", above, above - x - y)


def _by_lane(peaks: Sequence[IrValue], larger: Callable[[IrValue, IrValue], IrValue]) -> IrValue:
    """Lane n holds the largest lane of peak n. The last one repeats."""
    k = peaks[0].k
    return lane_totals(k, [*peaks, *[peaks[-1]] * (k.lanes - len(peaks))], larger)


class _Measured:
    """A left operand that notes the sizes of each strip as it packs a block."""

    sizes: Pointer
    centre: IrValue  # a code, in every lane

    def __init__(self, lhs: Lhs, panels: Panels, centre: Expr) -> None:
        self.runs, self.blocks, self.mc = lhs.runs, lhs.blocks, lhs.mc
        self._lhs, self._panels, self._centre = lhs, panels, centre
        self.is_centred = centre.op == "literal" and centre.number <= 0

    def pack(
        self, k: KernelBuilder, batch: Index, block: Index, stale: IrValue | bool | None = None
    ) -> RowBlock:
        stale = k.is_stale(batch * self.blocks + block) if stale is None else stale
        rows, mr = self._lhs.pack(k, batch, block, stale), self._panels.tile.mr
        self.sizes = k.scratch(DType.f32, ceil_div(self.mc, mr) * k.lanes)
        self.centre = k.evaluate(self._centre.apply("max", 0).apply("min", 255), [0], Lanes(0))
        with k.when(stale):
            for first in k.range(0, rows.count, mr):
                sizes = self._of_strip(k, rows, first, extent(k, first, mr, rows.count))
                (self.sizes + first // mr * k.lanes).store(sizes)
        return rows

    def _of_strip(self, k: KernelBuilder, rows: RowBlock, first: Index, count: Index) -> IrValue:
        peaks = [Variable(k.lift(0, k.integers)) for _ in range(_LEVELS)]
        for number in k.range(first, first + count):
            row = rows.row(number)
            for run in k.range(self.runs.count):
                start = row + self.runs.offset(run)
                for step, steps in k.vectors(self.runs.steps, _LONGEST):
                    self._measure(k, start + step, steps or _LONGEST, peaks)
        codes, *norms = (peak.value for peak in peaks)
        larger = narrow.on_halves("umax")
        halves = _by_lane([larger(codes & 0x00FF00FF, codes >> 8 & 0x00FF00FF), *norms], larger)
        return k.intrinsic("umax", halves & 0xFFFF, halves >> 16).cast("sitofp", "float")

    def _measure(
        self, k: KernelBuilder, start: Pointer, steps: int, peaks: Sequence[Variable]
    ) -> None:
        """Over the steps of one longest chain."""
        norms = [k.lift(0, k.integers)] * (_LONGEST // k.lanes)
        for n, (step, count) in enumerate(k.unrolled_vectors(steps)):
            codes = (start + step).load(count)
            norms[n] = self._quarter_squares(codes, count)
            if not self.is_centred:  # or a pair that saturates would show in the norms
                peaks[0].value = narrow.on_bytes("umax")(peaks[0].value, codes)
        distance = 1
        for peak in peaks[1:]:
            pairs = zip(norms[::2], norms[1::2] or norms, strict=True)
            norms = [narrow.on_halves("uadd.sat")(*swap_blocks(k, *x, distance)) for x in pairs]
            for norm in norms:
                peak.value = narrow.on_halves("umax")(peak.value, norm)
            distance = 2 * distance % k.lanes or 1

    def _quarter_squares(self, codes: IrValue, count: Count) -> IrValue:
        """At least a quarter of each pair's squared distance from the centre."""
        k, zeros = codes.k, codes.k.lift(0, codes.k.integers)
        if not self.is_centred:
            centres, less = (
                self._panels.microkernel.filled_with(self.centre),
                narrow.on_bytes("usub.sat"),
            )
            codes = k.select(k.mask(count), less(codes, centres) | less(centres, codes), 0)
        quarters = narrow.halved_bytes(narrow.halved_bytes(codes))
        return _chains(self._panels.microkernel).add_bytes(zeros, codes, quarters)


class _Chained(Packed):
    def __init__(self, scope: CpuScope, anchor: Op, panels: _BoundedPanels, lhs: _Measured) -> None:
        super().__init__(scope, anchor, panels, lhs.runs, _LONGEST)
        self._bounded, self._lhs, self._chains = panels, lhs, _chains(panels.microkernel)

    def prepare(self, k: KernelBuilder, batch: Index, panel: Index, block: Index) -> Accumulate:
        return partial(self._accumulate, k)

    def _accumulate(
        self, k: KernelBuilder, tile: Tile, rows: Sequence[Pointer], at: Position
    ) -> None:
        panel = self.panel(k, at.batch, at.panel)
        fits = (self._lhs.sizes + at.strip * k.lanes).load() <= self._bounded.limits(panel).load()
        failing = (~fits).bitcast(f"i{k.lanes}").cast("zext", "i64")
        levels = k.call("i64", "llvm.cttz.i64", failing, k.lift(1, "i1"))
        # The narrow sums take all registers, so the wide ones wait in memory.
        totals = k.scratch(DType.s32, tile.shape.mr * tile.nr)
        with k.when(levels > 1):
            self._start(k, tile, totals, panel, at)
            add = partial(self._add_chains, totals, panel, k.lift(1) << levels - 1)
            self.each_run(k, add, rows, at)
        with k.when(levels <= 1):
            self.each_run(k, partial(self._add_widened, tile), rows, at)
            tile.store(totals, tile.nr)
        if self.blocks > 1:
            tile.load(totals, tile.nr)
        tile.copy = totals

    def _add_widened(
        self,
        tile: Tile,
        steps: Index,
        rows: Sequence[Pointer],
        weights: Pointer,
        ahead: Prefetch | None,
    ) -> None:
        """The halves' low bytes and then their high ones, as registers cannot hold both."""
        k, low_bytes = tile.k, narrow.unkept(tile.k, 0x00FF00FF)
        for pick in range(2):
            for step in k.range(steps):
                if ahead and pick:
                    ahead.after(step).draw(1)
                line = weights + step * tile.nr
                vectors = (vector_of(line, j) for j in range(tile.shape.vectors))
                rights = [narrow.widened(words, pick, signed=True) for words in vectors]
                for row, sums in zip(rows, tile.sums, strict=True):
                    words = (row + step).splat()
                    left = narrow.widened(words, 1, signed=False) if pick else words & low_bytes()
                    for right, total in zip(rights, sums, strict=True):
                        total.value = self._chains.add_halves(total.value, left, right)

    def _start(
        self, k: KernelBuilder, tile: Tile, totals: Pointer, panel: Pointer, at: Position
    ) -> None:
        """From the tile's sums, and the centre's share, which the chains leave out."""
        column_sums, is_first = panel + self.panels.steps * tile.nr, k.lift(at.block).equals(0)
        centre = k.select(is_first, self._lhs.centre, 0)
        shares = [centre * vector_of(column_sums, j) for j in range(tile.shape.vectors)]
        for i, j, total in tile:
            (totals + (i * tile.nr + j * k.lanes)).store(total.value + shares[j])

    def _add_chains(
        self,
        totals: Pointer,
        panel: Pointer,
        length: IrValue,
        steps: Index,
        rows: Sequence[Pointer],
        weights: Pointer,
        ahead: Prefetch | None,
    ) -> None:
        k, nr, chains = length.k, self.panels.nr, self._chains
        in_halves = replace(self.panels.microkernel, multiply_add=chains.add_bytes)
        position = Variable(k.lift(0))
        for loop in k.forever():
            first = position.value
            count, chain = k.min(length, steps - first), Tile(k, in_halves, self.panels.tile)
            if self._bounded.has_offsets:
                self._take_out_centre(chain, panel, weights + first * nr, count)
            starts, drawn = [row + first for row in rows], ahead and ahead.after(first)
            chain.accumulate(count, starts, weights + first * nr, drawn, even=_is_even(steps))
            ones = k.lift(0x10001, k.integers)
            for i, j, half in chain:
                place = totals + (i * nr + j * k.lanes)
                place.store(chains.add_halves(place.load(), half.value, ones))
            position.value = first + length
            loop.unless(first + length < steps)

    def _take_out_centre(self, chain: Tile, panel: Pointer, weights: Pointer, count: Index) -> None:
        k, panels = chain.k, self._bounded
        number = (weights.offset - panel.offset) // panels.nr
        run, step = number // panels.runs.steps, number % panels.runs.steps
        before, after = (panels.running_sums(panel, run, step + n) for n in (0, count))
        centres = narrow.halves(self._lhs.centre * 0x10001)
        shares = [
            (narrow.halves(vector_of(before, j)) - narrow.halves(vector_of(after, j))) * centres
            for j in range(chain.shape.vectors)
        ]
        for _, j, half in chain:
            half.value = shares[j].bitcast(k.integers)


def _is_even(steps: Index) -> bool:
    return isinstance(steps, int) and steps % 2 == 0
