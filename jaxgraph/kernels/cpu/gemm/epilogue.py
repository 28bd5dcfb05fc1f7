"""What a product does with its finished sums."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from jaxgraph.kernels.cpu.expr.nodes import VALUE, Expr
from jaxgraph.kernels.cpu.gemm.panels import Panels
from jaxgraph.kernels.cpu.gemm.tile import Tile
from jaxgraph.kernels.cpu.kernel import KernelBuilder, Known, Lanes
from jaxgraph.kernels.cpu.loops import live, sweep
from jaxgraph.kernels.cpu.vector.ir import Count, Index, IrValue
from jaxgraph.kernels.cpu.vector.pointer import Pointer

Span = tuple[Index, Index]  # a start and a length


@dataclass(frozen=True)
class Epilogue:
    """`result` stores [batch, rows, columns]. `correction` first makes a float of an int8 sum."""

    result: Expr
    correction: Expr | None = None

    @property
    def is_transposed(self) -> bool:
        """Whether the output lies along its rows."""
        place = self.result.place.leaf_view
        lies_along_rows = place.inner_stride(-2) == 1 and place.inner_stride(-1) != 1
        return lies_along_rows and self._image is not None

    @property
    def _image(self) -> int | None:
        """A number of rows over which every operand advances evenly."""
        sizes = [size for view in self.result.views() for size, _ in view.axes[-2][-1:]] or [1]
        return min(sizes) if all(size % min(sizes) == 0 for size in sizes) else None

    def from_scratch(
        self,
        k: KernelBuilder,
        sums: Pointer,
        stride: int,
        batch: Index,
        rows: Span,
        columns: Span,
        plane: Index = 0,
    ) -> None:
        """Finish a block of [row][column] sums. Those of further operands follow, `plane` apart."""
        names = {x.name for x in self.result.placeholders()}
        if self.is_transposed and len(names) == 1:
            self._transposed_from_scratch(k, sums, stride, batch, rows, columns)
            return
        for i in k.range(rows[1]):
            for j, count in k.vectors(columns[1]):
                place = sums + (i * stride + j)
                given: Known = {
                    replace(VALUE, number=n): (place + n * plane).load() for n in range(len(names))
                }
                index = [batch, rows[0] + i, columns[0] + j]
                k.evaluate(self.result, index, Lanes(-1, count), given)

    def _transposed_from_scratch(
        self, k: KernelBuilder, sums: Pointer, stride: int, batch: Index, rows: Span, columns: Span
    ) -> None:
        (first, count), image = rows, self._image
        assert image
        result = self.result.reshape(self.result.shape[0], -1, image, self.result.shape[2])

        def finish_image(number: Index) -> None:
            start = k.max(first, number * image)
            skipped = start - first

            def read(j: Index, i: Index, _: Count) -> IrValue:
                return (sums + ((skipped + i) * stride + j)).load()

            def write(j: Index, i: Index, live_rows: Count, value: IrValue) -> None:
                index = [batch, number, start - number * image + i, columns[0] + j]
                k.evaluate(result, index, Lanes(-2, live_rows, aligned=False), {VALUE: value})

            stop = k.min(first + count, (number + 1) * image)
            sweep(k, columns[1], stop - start, read, write, transpose=True)

        for number in k.range(first // image, (first + count - 1) // image + 1):
            finish_image(number)


def finished_vectors(
    k: KernelBuilder,
    tile: Tile,
    result: Expr,
    panels: Panels,
    batch: Index,
    panel: Index,
    rows: Sequence[Index],
) -> list[tuple[int, Index, IrValue]]:
    """Run `result` on a tile's sums. Gives each vector with its row in the tile, and its column."""
    vectors, finished = panels.operand_nr // k.lanes, []
    for i, j in itertools.product(range(len(rows)), range(vectors)):
        column = panel * panels.operand_nr + j * k.lanes
        sums = enumerate(tile.sums[i][j::vectors])  # one for each right operand
        given: Known = {replace(VALUE, number=n): total.value for n, total in sums}
        lanes = Lanes(-1, live(k, column, panels.columns, panels.operand_nr))
        finished.append((i, column, k.evaluate(result, [batch, rows[i], column], lanes, given)))
    return finished
