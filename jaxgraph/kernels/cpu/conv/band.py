"""The padded input rows under a block of output pixels, packed so that taps need no checks."""

from typing import NamedTuple

from jaxgraph.kernels.cpu.gemm.lhs import RowBlock, Runs
from jaxgraph.kernels.cpu.gemm.pack import Words
from jaxgraph.kernels.cpu.image import Image
from jaxgraph.kernels.cpu.kernel import KernelBuilder, Lanes
from jaxgraph.kernels.cpu.loops import extent
from jaxgraph.kernels.cpu.summation import run_length
from jaxgraph.kernels.cpu.target.microkernel import MicroKernel
from jaxgraph.kernels.cpu.vector.indices import ceil_div, round_up, unravel
from jaxgraph.kernels.cpu.vector.ir import Index, IrValue
from jaxgraph.kernels.cpu.vector.pointer import LINE, Pointer


class PixelBlock(NamedTuple):
    """A packed block of a band, and where it lies among the output's lines."""

    windows: RowBlock
    first_line: Index
    lines: Index
    first_column: Index
    columns: Index


class Band:
    """A left operand. A block is some whole lines of output pixels, or a part of one long line.

    Lines are counted through all planes of all images, so a block may span several.
    """

    def __init__(self, image: Image, microkernel: MicroKernel, wanted_rows: int, mr: int) -> None:
        self.image, self._microkernel, window = image, microkernel, image.window
        planes, self._height, width = image.positions
        self._lines = image.pixels.shape[1] * planes * self._height
        if width > 2 * wanted_rows:
            self.width = round_up(ceil_div(width, ceil_div(width, wanted_rows)), mr)
            self.block_lines = 1
        else:
            self.width, self.block_lines = width, self._best_lines(wanted_rows / width, mr)
        self._parts = ceil_div(width, self.width)
        self.blocks = ceil_div(self._lines, self.block_lines) * self._parts
        self.mc = self.block_lines * self.width

        (_, self._down, across), (_, span, reach) = window.strides, window.spans
        self._plane_rows = (self._height - 1) * self._down + span
        crossings = ceil_div(self.block_lines - 1, self._height)
        self._rows = (
            (self.block_lines - 1) * self._down + span + crossings * max(span - self._down, 0)
        )
        self._columns = (self.width - 1) * across + reach
        self._pixel_words = microkernel.steps(image.channels)
        self._row_words = round_up(self._columns * self._pixel_words, LINE // 4)

        sizes = self._rows * self._row_words, self._row_words, self._pixel_words
        grid = [
            (n, size * gap)
            for n, size, gap in zip(window.kernel, sizes, (1, *window.dilations[1:]), strict=True)
        ]
        # A row of taps is one run, unless its sum would drift. Only a lone run is cut into blocks.
        row_steps = window.kernel[2] * self._pixel_words
        is_short = row_steps <= run_length(row_steps) or window.kernel[:2] == (1, 1)
        taps_in_run = grid.pop()[0] if window.dilations[2] == 1 and is_short else 1
        self.runs = Runs(taps_in_run * self._pixel_words, grid)

    def _best_lines(self, wanted: float, mr: int) -> int:
        """Near the wanted number, with the fewest tiles in all. A block has a small cost too."""
        width = self.image.positions[2]

        def cost(lines: int) -> tuple[float, float]:
            blocks, rest = divmod(self._lines, lines)
            tiles = blocks * ceil_div(lines * width, mr) + ceil_div(rest * width, mr)
            return tiles + ceil_div(self._lines, lines) / 4, abs(lines - wanted)

        most = min(self._lines, max(1, int(wanted * 1.6)))
        return min(range(min(most, max(1, round(wanted * 0.75))), most + 1), key=cost)

    def locate(self, k: KernelBuilder, block: Index) -> tuple[Index, Index, Index, Index]:
        """The block's first line and how many it has; then the same for its columns."""
        line, column = block // self._parts * self.block_lines, block % self._parts * self.width
        lines = extent(k, line, self.block_lines, self._lines)
        if self._parts == 1:
            return line, lines, 0, self.width
        return line, lines, column, extent(k, column, self.width, self.image.positions[2])

    def pack(
        self, k: KernelBuilder, batch: Index, block: Index, stale: IrValue | bool | None = None
    ) -> RowBlock:
        image, window = self.image, self.image.window
        line, lines, column, columns = self.locate(k, block)
        memory = k.scratch(self._microkernel.word, window.kernel[0] * self._rows * self._row_words)
        top = self._padded_row(line)
        with k.when(k.is_stale(batch * self.blocks + block) if stale is None else stale):
            for tap in k.range(window.kernel[0]):
                last = self._padded_row(line + lines - 1)
                for row in k.range(last + window.spans[1] - top):
                    grid = 0, image.positions[0], self._plane_rows
                    number, plane, padded_row = unravel(top + row, grid)
                    start = memory + self.offset(tap, row, 0)
                    depth = plane * window.strides[0] + tap * window.dilations[0]
                    place = batch, number, depth, padded_row, column * window.strides[2]
                    pack_row(
                        k, image, self._microkernel, start, place, self._columns, self._pixel_words
                    )

        def window_at(number: Index) -> Pointer:
            down: Index = 0
            across = number
            if self.block_lines > 1:
                own_line, across = number // self.width, number % self.width
                down = self._padded_row(line + own_line) - top
            return memory + (
                down * self._row_words + across * (window.strides[2] * self._pixel_words)
            )

        return RowBlock(line * image.positions[2] + column, lines * columns, window_at)

    def offset(self, tap: Index, row: Index, column: Index) -> Index:
        """From a pixel to another under the same window, in words."""
        return (tap * self._rows + row) * self._row_words + column * self._pixel_words

    def tap_offset(self, tap: Index) -> Index:
        """The same, from the window's first tap to another in row-major order."""
        window = self.image.window
        deep, down, across = unravel(tap, window.kernel)
        return self.offset(deep, down * window.dilations[1], across * window.dilations[2])

    def _padded_row(self, line: Index) -> Index:
        return line // self._height * self._plane_rows + line % self._height * self._down


def pack_row(
    k: KernelBuilder,
    image: Image,
    microkernel: MicroKernel,
    memory: Pointer,
    place: tuple[Index, ...],
    columns: int,
    words: int,
) -> None:
    """Copy `columns` pixels, `words` apart.

    `place` is group, image, and the padded depth, row and column.
    """
    pixels = image.pixels
    depth, row, column = (
        at - pad for at, pad in zip(place[2:], image.window.pads_begin, strict=True)
    )
    planes, height, width = pixels.shape[2:5]
    inside = k.lift(depth).compare("ult", "", planes) & k.lift(row).compare("ult", "", height)
    low = k.min(k.max(0 - column, 0), columns)
    high = k.max(k.min(width - column, columns), low)
    blank = microkernel.words_of(k, 0)
    if image.padding:
        blank = microkernel.filled_with(k.evaluate(image.padding, [0], Lanes(0)))

    def pad(first: Index, last: Index) -> None:
        for word, count in k.vectors((last - first) * words):
            (memory + (first * words + word)).store(blank, count)

    with k.when(~inside):
        pad(0, columns)
    with k.when(inside):
        pad(0, low)
        pad(high, columns)
        prefix, start = [*place[:2], depth, row], memory + low * words
        line = pixels.reshape(*pixels.shape[:4], 1, -1)
        dense = image.channels == words * microkernel.per_word and all(
            view.stride(-1) in (0, 1) for view in line.views()
        )
        if dense and isinstance(low, int) and isinstance(high, int) and isinstance(column, int):
            if high > low:  # one long run makes full use of each vector, however few the channels
                first, size = (low + column) * image.channels, (high - low) * image.channels
                line = line.slice(-1, first, size)
                Words(k, line, microkernel, prefix).to_rows(start, 0, 0, 1)
        else:
            Words(k, pixels, microkernel, prefix).to_rows(start, words, low + column, high - low)
