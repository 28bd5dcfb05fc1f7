"""Whether Winograd's method pays for a convolution, with which tiles, and on which weights."""

import functools
import itertools
import math
from dataclasses import dataclass, replace

import numpy as np

from jaxgraph.kernels.cpu.conv.band import Band
from jaxgraph.kernels.cpu.conv.cook_toom import Transform
from jaxgraph.kernels.cpu.conv.layer import Layer
from jaxgraph.kernels.cpu.expr.nodes import Expr, table
from jaxgraph.kernels.cpu.gemm.tile import Dot, TileShape, choose_tile, cover_cycles
from jaxgraph.kernels.cpu.image import Image
from jaxgraph.kernels.cpu.scope import Scope
from jaxgraph.kernels.cpu.target.host import MEMORY_BYTES_PER_CYCLE
from jaxgraph.kernels.cpu.vector.ir import ceil_div

# Few tiles to a block stay in L2; many hide the trip of large weights from memory.
_FEW_TILES, _MANY_TILES = 16, 40
_CYCLES_PER_TRANSFORMED_VECTOR = 3.5


@dataclass(frozen=True)
class WinogradPlan:
    """Height and width are transformed. Taps in depth, like phases, act as further channels."""

    down: Transform
    across: Transform
    image: Image  # as the convolution sees it
    band: Band  # whose positions are tiles
    tile: TileShape
    cycles: float

    def transformed(self, weights: Expr) -> Expr:
        """From [groups, taps, outputs, inputs] to [groups, elements, outputs, channels]."""
        groups, _, outputs, inputs = weights.shape
        down, across, deep = self.down, self.across, self.image.window.kernel[0]
        taps = weights.reshape(groups, deep, -1, outputs, inputs).transpose(0, 2, 3, 1, 4)
        elements, phases = down.inputs * across.inputs, down.phases * across.phases
        shape = groups, elements, outputs, deep, phases, inputs
        terms = []
        for tap, (i, j) in enumerate(itertools.product(range(down.kernel), range(across.kernel))):
            factors = table(np.kron(down.filter_weights(i), across.filter_weights(j)), "float")
            weight = taps.slice(1, tap, 1).broadcast(shape, (0, 1, 2, 3, 5))
            terms.append(weight.apply("mul", factors.broadcast(shape, (1, 4))))
        return functools.reduce(lambda x, y: x.apply("add", y), terms).reshape(*shape[:3], -1)


def choose_winograd(
    scope: Scope, image: Image, layer: Layer, direct_cycles: float
) -> WinogradPlan | None:
    window = image.window
    if not scope.winograd or window.dilations[1:] != (1, 1):
        return None
    options = map(Transform.options, window.kernel[1:], window.strides[1:])
    pairs = [(a, b) for a, b in itertools.product(*options) if a.points or b.points]
    if not pairs:
        return None
    best = min((_plan(scope, image, layer, *pair) for pair in pairs), key=lambda plan: plan.cycles)
    return best if scope.winograd == "always" or best.cycles < 0.8 * direct_cycles else None


def _plan(
    scope: Scope, image: Image, layer: Layer, down: Transform, across: Transform
) -> WinogradPlan:
    target, window, (planes, height, width) = scope.target, image.window, image.positions
    kernel = window.kernel[0], down.span, across.span
    strides = window.strides[0], down.outputs * down.stride, across.outputs * across.stride
    positions = planes, ceil_div(height, down.outputs), ceil_div(width, across.outputs)
    window = replace(window, kernel=kernel, strides=strides)
    tiled = replace(image, window=window, positions=positions)

    elements = down.inputs * across.inputs
    pieces, piece = kernel[0] * down.phases, across.phases * image.channels
    weight_bytes = 4 * pieces * piece * layer.channels
    wanted = _FEW_TILES if elements * weight_bytes < 3 * target.l2 else _MANY_TILES
    band = Band(tiled, Dot.F32, wanted, choose_tile(target, tiled.rows, layer.channels).rows)
    tile = choose_tile(target, band.block_rows, layer.channels)

    step = (
        cover_cycles(target, tile, band.block_rows, layer.channels) * tiled.rows / band.block_rows
    )
    vectors = pieces * ceil_div(piece, target.lanes) + ceil_div(layer.channels, target.lanes)
    memory = weight_bytes / MEMORY_BYTES_PER_CYCLE
    spills = elements * band.block_rows * pieces * piece * 4 > target.l2
    transforms = tiled.rows * vectors * _CYCLES_PER_TRANSFORMED_VECTOR * (3 if spills else 1)
    cycles = math.hypot(step * (pieces * piece + 2), memory) + transforms
    if not scope.is_constant(layer.weights):
        cycles += 2 * memory + weight_bytes / 4 / target.lanes * down.kernel * across.kernel
    return WinogradPlan(down, across, image, band, tile, cycles * elements * layer.groups)
