"""Convolution as a product whose left operand is read straight from the padded image."""

import math
from collections.abc import Sequence
from dataclasses import replace

from jaxgraph.graph import Op
from jaxgraph.kernels.cpu import winograd, winograd_plan
from jaxgraph.kernels.cpu.band import Band
from jaxgraph.kernels.cpu.elementwise import write_without_sums
from jaxgraph.kernels.cpu.expr import Expr, hole, literal
from jaxgraph.kernels.cpu.gemm import Epilogue, Matrix, Rows, cycles, multiply, rows_per_block
from jaxgraph.kernels.cpu.image import TRANSPOSED_KINDS, Image, Patches, Phase, phases
from jaxgraph.kernels.cpu.kernel import Kernel
from jaxgraph.kernels.cpu.layer import Layer
from jaxgraph.kernels.cpu.paired import paired_operands
from jaxgraph.kernels.cpu.panels import Panels
from jaxgraph.kernels.cpu.product import (
    MIN_PRODUCTS,
    float_dot,
    int8_correction,
    int8_operands,
    int8_sum,
    leaves_lanes_idle,
    without_division,
)
from jaxgraph.kernels.cpu.quantized import Affine
from jaxgraph.kernels.cpu.region import Region, Scope
from jaxgraph.kernels.cpu.tile import Dot, choose_tile
from jaxgraph.kernels.cpu.weights import Packed
from jaxgraph.kernels.declined import Declined
from jaxgraph.kernels.step import Step


def convolution(scope: Scope, op: Op) -> list[Step]:
    region = Region(scope)
    layer = Layer.of(region, op)
    image = Image.of(op, region.read(op.inputs[0]), layer.groups)
    shape = layer.groups, image.rows, layer.channels
    depth = layer.weights.shape[1] * image.channels
    if math.prod(shape) * depth < MIN_PRODUCTS:
        raise Declined("it is too small to repay a kernel")
    dot, sums, correction = float_dot(scope, op), hole(0, shape), None

    codes = int8_operands(scope.isa, image.pixels, layer.weights, depth)
    if codes and _multiplies_as_int8(*codes, padded=image.is_padded or op.kind in TRANSPOSED_KINDS):
        pixels, weights = codes
        scale, zero = (
            x.reshape(-1).slice(0, 0, 1).broadcast(shape) for x in (pixels.scale, pixels.zero)
        )
        weight_scale = weights.scale.slice(1, 0, 1).slice(3, 0, 1).reshape(layer.groups, 1, -1)
        dot, sums = Dot.INT8, int8_sum(scale.apply("mul", weight_scale.broadcast(shape)))
        correction = int8_correction(zero, literal(0, "int", shape), depth)
        padding = pixels.zero.payload if pixels.zero.op == "literal" else 0
        image = replace(image, pixels=pixels.codes, padding=padding)
        layer = replace(layer, weights=weights.codes)
    elif dot is Dot.F32:
        is_usual = (
            op.kind == "Convolution" and op.inputs[0].rank < 5 and image.pixels.stride(-1) == 1
        )
        if is_usual and leaves_lanes_idle(scope.isa, op, layer.groups * layer.channels):
            raise Declined("XLA is faster with so few output channels")
        layer = layer.with_scaled_weights()

    output, result = region.result(layer.seeds(sums), shape)
    k, steps, families = scope.kernel(output), list(layer.steps), []
    for phase in _parts(op, image, result, scope.isa.lanes):
        part = phase.of_output(without_division(result))
        if phase.is_empty:
            write_without_sums(k, part)
        else:
            epilogue = Epilogue(part, correction and phase.of_output(correction))
            own_layer = replace(layer, weights=phase.of_weights(layer.weights))
            family, packs = _write(k, scope, phase.image, own_layer, dot, epilogue)
            steps += packs
            families.append(family)
    family = min(families, key=lambda name: name != "winograd", default="conv")
    return region.claim(*steps, k.finish(region.ops, family))


def _parts(op: Op, image: Image, result: Expr, lanes: int) -> Sequence[Phase | Patches]:
    transposed = op.kind in TRANSPOSED_KINDS
    if transposed and Patches.fit(image):
        patches = Patches(image, is_planar=result.args[1].stride(-1) != 1)
        is_contiguous = patches.of_output(result).args[1].stride(-1, lanes) == 1
        if is_contiguous or result.shape[-1] < lanes:
            return [patches]
    return phases(image, transposed)


def _write(
    k: Kernel, scope: Scope, image: Image, layer: Layer, dot: Dot, epilogue: Epilogue
) -> tuple[str, Sequence[Step]]:
    """Gives the name of the method, and the steps that pack the weights for it."""
    isa = scope.isa
    panels = Panels([layer.weights], dot, choose_tile(isa, image.rows, layer.channels), isa.lanes)
    plan = winograd_plan.choose(scope, image, layer, cycles(isa, panels, image.rows))
    if plan and dot is not Dot.INT8:
        return "winograd", winograd.write(k, scope, plan, layer, epilogue)

    left: Rows
    if image.is_pointwise and image.pixels.stride(-1) == 1:
        if paired := paired_operands(scope, layer.op, image.as_matrix(), panels):
            multiply(k, *paired, epilogue)
            return "1x1_paired", paired[1].steps
        wanted = rows_per_block(isa, panels, image.rows, 4 * panels.steps)
        left = Matrix(image.as_matrix(), panels, wanted)
    else:
        pixels_per_row = image.window.kernel[0] * math.prod(image.window.strides[1:])
        wanted = rows_per_block(isa, panels, image.rows, 4 * panels.tap_steps * pixels_per_row)
        left = Band(image.flattened(), dot, wanted, panels.tile.rows)
    packed = Packed(scope, layer.op, panels, left.runs)
    multiply(k, left, packed, epilogue)
    return ("1x1" if image.is_pointwise else "conv") + dot.suffix, packed.steps


def _multiplies_as_int8(pixels: Affine, weights: Affine, padded: bool) -> bool:
    """Padding holds the zero point, which must therefore be a known byte."""
    paddable = pixels.zero.op == "literal" and 0 <= pixels.zero.payload <= 255
    uniform = pixels.uniform_along(*range(6)) and weights.uniform_along(1, 3)
    return uniform and weights.is_centred and (paddable or not padded)
