"""The three kinds of product in attention's gradient. Making one packs what a task keeps."""

from jaxgraph.graph import DType
from jaxgraph.kernels.cpu.attention.block import Block, Span
from jaxgraph.kernels.cpu.attention.problem import Mixing, Scoring
from jaxgraph.kernels.cpu.attention.rows import store_block
from jaxgraph.kernels.cpu.expr.nodes import Expr
from jaxgraph.kernels.cpu.gemm.pack import as_words
from jaxgraph.kernels.cpu.gemm.panels import Panels
from jaxgraph.kernels.cpu.gemm.tile import Tile, cover_cycles, vector_of
from jaxgraph.kernels.cpu.summation import BlockSums
from jaxgraph.kernels.cpu.target.microkernel import TileShape
from jaxgraph.kernels.cpu.vector.indices import round_up
from jaxgraph.kernels.cpu.vector.ir import Index, IrValue
from jaxgraph.kernels.cpu.vector.pointer import Pointer


def tile_over_keys(lanes: int, scoring: TileShape, mixing: Mixing) -> TileShape:
    """Of rows and columns."""
    shapes = (x for x in mixing.microkernel.shapes if x.mr == scoring.mr)
    return min(shapes, key=lambda x: cover_cycles(mixing.microkernel, lanes, x, 1, mixing.columns))


def tile_over_rows(lanes: int, scoring: TileShape, mixing: Mixing) -> TileShape:
    """Of columns and keys."""
    shapes = (x for x in mixing.microkernel.shapes if x.vectors == scoring.vectors)
    return min(shapes, key=lambda x: cover_cycles(mixing.microkernel, lanes, x, mixing.columns, 1))


class ScoreProduct:
    """Makes scores from rows and keys."""

    def __init__(self, block: Block, scoring: Scoring) -> None:
        k, self._block, microkernel = block.k, block, scoring.microkernel
        self._rows, self._stride = block.operand(scoring.left, microkernel)
        keys = scoring.right.reshape(block.batches, 1, block.keys, -1)
        self._panels = panels = Panels([keys], microkernel, block.plan.tile, k.lanes)
        self._packed = k.scratch(microkernel.word, panels.count * panels.size)
        whole = (0, panels.count), (0, panels.steps)
        panels.fill(k, self._packed, panels.size, [block.batch, 0], *whole)

    def write(self, scores: Pointer, span: Span) -> None:
        block, panels = self._block, self._panels
        for row in block.k.range(span.first, span.stop, block.mr):
            tile = Tile(block.k, panels.microkernel, panels.tile)
            lefts = _strip(self._rows + row * self._stride, self._stride, tile)
            tile.accumulate(panels.steps, lefts, self._packed + span.panel * panels.size)
            tile.store(scores + block.offset(span.panel, row), block.nr)


class SumOverKeys:
    """Gives a result for each row, as the gradient of the queries does."""

    def __init__(self, block: Block, mixing: Mixing, weights: Pointer) -> None:
        k, microkernel = block.k, mixing.microkernel
        self._block, self._mixing, self._weights = block, mixing, weights
        self._words = weights if microkernel.is_f32 else block.array(microkernel.per_word)
        other = mixing.other.reshape(block.batches, 1, -1, block.keys)
        tile = tile_over_keys(k.lanes, block.plan.tile, mixing)
        self._panels = panels = Panels([other], microkernel, tile, k.lanes)
        self._steps = block.nr // microkernel.per_word  # in a panel of scores
        size = block.panels * self._steps * panels.nr
        self._packed = k.scratch(microkernel.word, panels.count * size)
        panels.fill(k, self._packed, size, [block.batch, 0], (0, panels.count), (0, panels.steps))
        for panel in k.range(panels.count if panels.size < size else 0):
            for at in k.range(panels.size, size, k.lanes):  # past the last key
                (self._packed + (panel * size + at)).store(microkernel.words_of(k, 0))

    def take(self, span: Span) -> None:
        """The weights of one panel are ready."""
        block, microkernel = self._block, self._mixing.microkernel
        if microkernel.is_f32:
            return
        first, stop = (block.offset(span.panel, row) for row in (span.first, span.stop))
        for at in block.k.range(first, stop, microkernel.per_word * block.k.lanes):
            vectors = [vector_of(self._weights + at, n) for n in range(microkernel.per_word)]
            words = as_words(vectors, microkernel, self._mixing.weights.exact_type == DType.bf16)
            (self._words + at // microkernel.per_word).store(words)

    def store(self) -> None:
        block, panels, k = self._block, self._panels, self._block.k
        stride = panels.count * panels.nr
        sums = k.scratch(DType.f32, block.plan.block_rows * stride)
        for at in k.range(0, block.plan.block_rows * stride, k.lanes):
            (sums + at).store(k.zeros)
        in_l1 = max(1, int(k.target.budgets.scores) // (4 * self._steps * panels.nr))
        for start in k.range(0, block.panels, in_l1):
            for column in k.range(0, stride, panels.nr):
                for row in k.range(0, block.count, block.mr):
                    tile = Tile(k, panels.microkernel, panels.tile)
                    for panel in k.range(start, k.min(start + in_l1, block.panels)):
                        self._add(tile, block.span(panel), row, column)
                    _add_to(sums + (row * stride + column), stride, tile)

        def read(row: Index, column: Index) -> IrValue:
            return (sums + (row * stride + column)).load()

        store_block(k, self._mixing.result, block.batch, block.first_row, block.count, read)

    def _add(self, tile: Tile, span: Span, row: Index, column: Index) -> None:
        block, steps = self._block, self._steps
        with block.k.when((block.k.lift(row) >= span.first) & (block.k.lift(row) < span.stop)):
            corner = self._words + block.offset(span.panel, row) // tile.microkernel.per_word
            right = self._packed + (column * block.panels + span.panel * tile.nr) * steps
            tile.accumulate(steps, _strip(corner, steps, tile), right)


class SumOverRows:
    """Gives a result for each key. Its sums grow in scratch, as [panel][column][key]."""

    def __init__(self, block: Block, mixing: Mixing, weights: Pointer) -> None:
        k, self._block, self._mixing, self._weights = block.k, block, mixing, weights
        self._rows, self._stride = block.operand(mixing.other.swapped, k.target.f32)
        self._tile = tile_over_rows(k.lanes, block.plan.tile, mixing)
        self._panel_size = round_up(mixing.columns, self._tile.mr) * block.nr
        self._sums = BlockSums(k, block.panels * self._panel_size, block.blocks, 1)
        self._words = self._rows

    def start_block(self) -> None:
        self._words = self._as_words(
            self._rows, self._stride, self._block.count, self._mixing.other
        )

    def take(self, span: Span) -> None:
        block, mixing, k = self._block, self._mixing, self._block.k
        rows, per_word = span.stop - span.first, mixing.microkernel.per_word
        weights = self._weights + block.offset(span.panel, span.first)
        words = self._as_words(weights, block.nr, rows, mixing.weights)
        for column in k.range(0, mixing.columns, self._tile.mr):
            tile = Tile(k, mixing.microkernel, self._tile)
            lefts = _strip(self._words + (span.first // per_word * self._stride + column), 1, tile)
            tile.accumulate((rows + per_word - 1) // per_word, lefts, words, stride=self._stride)
            sums = self._sums.sums + (span.panel * self._panel_size + column * block.nr)
            _add_to(sums, block.nr, tile)

    def end_block(self, turn: Index) -> None:
        self._sums.end_block(turn)

    def store(self) -> None:
        block, sums = self._block, self._sums.finished()

        def read(column: Index, key: Index) -> IrValue:
            panel = sums + key // block.nr * self._panel_size
            return (panel + (column * block.nr + key % block.nr)).load()

        batch = block.split * block.batches + block.batch
        store_block(block.k, self._mixing.result.swapped, batch, 0, self._mixing.columns, read)

    def _as_words(self, floats: Pointer, stride: int, rows: Index, source: Expr) -> Pointer:
        """With the same stride. Each word holds one column of consecutive rows."""
        k, microkernel = self._block.k, self._mixing.microkernel
        if microkernel.is_f32:
            return floats.view(DType.f32)
        per_word, is_exact = microkernel.per_word, source.exact_type == DType.bf16
        memory = k.scratch(microkernel.word, (self._block.plan.block_rows // per_word + 1) * stride)
        for row in k.range(0, rows, per_word):
            for column in k.range(0, stride, k.lanes):
                words = k.lift(0, k.integers)
                for part in range(per_word):
                    value = (floats + ((row + part) * stride + column)).load()
                    bits = microkernel.elements(value, is_exact).cast("zext", "i32")
                    is_live = k.lift(row + part) < rows
                    words |= k.select(is_live, bits << part * microkernel.element_bits, 0)
                (memory + (row // per_word * stride + column)).store(words)
        return memory


def _strip(corner: Pointer, stride: int, tile: Tile) -> list[Pointer]:
    """The rows of a left operand, which one register then addresses."""
    base = corner.view(corner.dtype)
    return [base + i * stride for i in range(tile.shape.mr)]


def _add_to(sums: Pointer, stride: int, tile: Tile) -> None:
    """Earlier sums come in last, or a long sum would drift."""
    for i, j, total in tile:
        total.value += (sums + (i * stride + j * tile.k.lanes)).load()
    tile.store(sums, stride)
