"""Whether Winograd's method pays for a convolution, with which tiles, and on which weights."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from jaxgraph.kernels.cpu.conv.band import Band
from jaxgraph.kernels.cpu.conv.cook_toom import Transform, exact_steps
from jaxgraph.kernels.cpu.conv.layer import Layer
from jaxgraph.kernels.cpu.expr.nodes import Expr, table
from jaxgraph.kernels.cpu.gemm.tile import choose_tile, cover_cycles
from jaxgraph.kernels.cpu.image import Image
from jaxgraph.kernels.cpu.scope import CpuScope
from jaxgraph.kernels.cpu.sharing import block_rows
from jaxgraph.kernels.cpu.target.microkernel import MicroKernel, TileShape
from jaxgraph.kernels.cpu.vector.indices import ceil_div, round_up

_MAX_TAPS = 256  # the code that transforms the weights has a term for each


@dataclass(frozen=True)
class WinogradPlan:
    """Height and width are transformed. Taps in depth, like phases, act as further channels."""

    down: Transform
    across: Transform
    image: Image  # as the convolution sees it
    band: Band  # whose positions are tiles
    tile: TileShape
    cycles: float
    microkernel: MicroKernel
    parts: int  # of the depth, whose sums are transformed back apart

    @property
    def pixel_words(self) -> int:
        return self.microkernel.steps(self.image.channels)

    @property
    def depth(self) -> int:
        """The steps of each element's product."""
        phases = self.down.phases * self.across.phases
        return self.image.window.kernel[0] * phases * self.pixel_words

    @property
    def part_steps(self) -> int:
        return self.depth if self.parts == 1 else round_up(ceil_div(self.depth, self.parts), 2)

    @property
    def places(self) -> list[tuple[int, int]]:
        """Of the pixels in a tile."""
        return list(itertools.product(range(self.down.outputs), range(self.across.outputs)))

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


def plan_winograd(
    scope: CpuScope,
    image: Image,
    layer: Layer,
    microkernel: MicroKernel,
    transforms: Callable[[int, int], Sequence[Transform]],
) -> WinogradPlan | None:
    """With the fastest transforms, if the window has any."""
    window = image.window
    if (
        not scope.winograd
        or window.dilations[1:] != (1, 1)
        or math.prod(window.kernel[1:]) > _MAX_TAPS
    ):
        return None
    options = map(transforms, window.kernel[1:], window.strides[1:])
    pairs = [(a, b) for a, b in itertools.product(*options) if a.points or b.points]
    plans = (_plan(scope, image, layer, microkernel, *pair) for pair in pairs)
    return min(plans, key=lambda plan: plan.cycles, default=None)


def _plan(
    scope: CpuScope,
    image: Image,
    layer: Layer,
    microkernel: MicroKernel,
    down: Transform,
    across: Transform,
) -> WinogradPlan:
    target, window, (planes, height, width) = scope.target, image.window, image.positions
    kernel = window.kernel[0], down.span, across.span
    strides = window.strides[0], down.outputs * down.stride, across.outputs * across.stride
    positions = planes, ceil_div(height, down.outputs), ceil_div(width, across.outputs)
    window = replace(window, kernel=kernel, strides=strides)
    tiled = replace(image, window=window, positions=positions)

    elements = down.inputs * across.inputs
    pieces, piece = kernel[0] * down.phases, across.phases * microkernel.steps(image.channels)
    weight_bytes = 4 * pieces * piece * layer.channels
    costs, budgets, lanes = target.costs, target.budgets, target.lanes
    few, many = costs.winograd_tiles
    wanted = few if elements * weight_bytes < budgets.winograd_weights else many
    usual = choose_tile(microkernel, lanes, tiled.rows, layer.channels)
    panels = layer.groups * ceil_div(layer.channels, usual.vectors * lanes)
    cut = functools.cache(lambda rows: Band(tiled, microkernel, rows, usual.mr))
    packing = 2 * costs.winograd_transform * costs.multiplies / (usual.vectors * lanes)
    rows = block_rows(
        target, wanted, usual.mr, panels, lambda n: (cut(n).blocks, cut(n).mc), packing
    )
    band = cut(rows)
    tile = choose_tile(microkernel, lanes, band.mc, layer.channels)

    step = cover_cycles(microkernel, lanes, tile, band.mc, layer.channels) * tiled.rows / band.mc
    vectors = pieces * ceil_div(piece, lanes) + ceil_div(layer.channels, lanes)
    memory = weight_bytes / costs.memory_bytes
    spills = elements * band.mc * pieces * piece * 4 > budgets.winograd_inputs
    transforms = tiled.rows * vectors * costs.winograd_transform * (3 if spills else 1)
    # The products and the weights' trip from memory overlap in part.
    cycles = math.hypot(step * (pieces * piece + 2), memory) + transforms
    if not scope.is_constant(layer.weights):
        cycles += 2 * memory + weight_bytes / 4 / target.lanes * down.kernel * across.kernel
    cycles *= elements * layer.groups
    parts = ceil_div(pieces * piece, exact_steps(down, across)) if microkernel.is_integer else 1
    return WinogradPlan(down, across, image, band, tile, cycles, microkernel, parts)
