"""Whether Strassen's method suits a product, with which blocks, and at what cost."""

from dataclasses import dataclass, replace
from functools import cached_property

from jaxgraph.kernels.cpu.expr.nodes import Expr
from jaxgraph.kernels.cpu.gemm.lhs import Matrix
from jaxgraph.kernels.cpu.gemm.panels import Panels
from jaxgraph.kernels.cpu.scope import CpuScope
from jaxgraph.kernels.cpu.summation import run_length
from jaxgraph.kernels.cpu.target.description import Target
from jaxgraph.kernels.cpu.target.microkernel import TileShape
from jaxgraph.kernels.cpu.vector.indices import ceil_div, round_up

PRODUCTS = 7


@dataclass(frozen=True)
class StrassenPlan:
    target: Target
    left: Matrix
    panels: Panels

    @property
    def half(self) -> int:
        """Of the depth."""
        return self.panels.steps // 2

    @property
    def kc(self) -> int:
        """So that a sum of the weights' quarters stays in L1."""
        blocks = ceil_div(4 * self.half * self.panels.nr, self.target.budgets.strassen_sum)
        return round_up(ceil_div(self.half, blocks), self.target.lanes)

    @property
    def depth_blocks(self) -> int:
        return ceil_div(self.half, self.kc)

    @property
    def pairs(self) -> int:
        """Of panels."""
        return ceil_div(self.panels.count, 2)

    @property
    def strips(self) -> int:
        """Of a block's pairs of rows."""
        return ceil_div(self.left.mc, 2 * self.panels.tile.mr)

    @cached_property
    def cycles(self) -> float:
        panels, costs, lanes = self.panels, self.target.costs, self.target.lanes
        batch, rows, depth = self.left.expr.shape
        whole_pairs = panels.columns // (2 * panels.operand_nr)
        tiles = PRODUCTS * whole_pairs * ceil_div(rows, 2 * panels.tile.mr)
        steps = self.half + self.depth_blocks * costs.strassen_start_steps
        products = tiles * steps * panels.microkernel.cycles(panels.tile)
        # Each thread that works on a block forms its sums.
        repeats = max(1, self.target.threads / (batch * self.left.blocks))
        columns = panels.count * panels.nr
        sizes = rows * depth * repeats, self.left.blocks * depth * columns, rows * columns
        sums = sum(
            size / lanes * cost for size, cost in zip(sizes, costs.strassen_sums, strict=True)
        )
        direct = panels.cycles(costs, rows) * (1 - 2 * whole_pairs / panels.count)
        return batch * (products + sums) + direct


def plan_strassen(scope: CpuScope, left: Expr, panels: Panels) -> StrassenPlan | None:
    """For constant weights that are multiplied in f32, where the CPU and the options allow it."""
    target, (_, rows, depth) = scope.target, left.shape
    if not (scope.winograd and scope.costs.strassen_margin and panels.microkernel.is_f32):
        return None
    would_drift = run_length(depth) < run_length(1)  # no sum here carries its rounding error
    if depth % 2 or would_drift or not all(map(scope.is_constant, panels.operands)):
        return None
    block_rows = ceil_div(rows, ceil_div(rows, scope.costs.strassen_mc))
    if PRODUCTS * block_rows * depth * target.threads > target.caches.l3:  # their sums, in bytes
        return None

    def plan(tile: TileShape) -> StrassenPlan:
        own = replace(panels, tile=tile)
        return StrassenPlan(target, Matrix(left, own, round_up(block_rows, 2 * tile.mr)), own)

    # With open axes, all lengths share the weights as they are packed for the direct form.
    tiles = [
        tile
        for tile in ([panels.tile] if scope.graph.is_open else target.f32.shapes)
        if tile.vectors in scope.costs.strassen_vectors and tile.vectors % len(panels.operands) == 0
    ]
    return min(map(plan, tiles), key=lambda each: each.cycles, default=None)
