"""Convolution as a product whose left operand is read straight from the padded image."""

import math
from collections.abc import Sequence
from dataclasses import replace

from jaxgraph.graph import DType, Op
from jaxgraph.kernels.cpu.conv.band import Band
from jaxgraph.kernels.cpu.conv.layer import Layer
from jaxgraph.kernels.cpu.conv.phases import MANY_PHASES, Patches, Phase, phases
from jaxgraph.kernels.cpu.conv.winograd import write_winograd
from jaxgraph.kernels.cpu.conv.winograd_plan import choose_winograd
from jaxgraph.kernels.cpu.elementwise.chain import write_without_sums
from jaxgraph.kernels.cpu.elementwise.second_pass import Destination
from jaxgraph.kernels.cpu.expr.affine import Affine
from jaxgraph.kernels.cpu.expr.nodes import Expr, literal, placeholder
from jaxgraph.kernels.cpu.gemm.epilogue import Epilogue
from jaxgraph.kernels.cpu.gemm.int8 import int8_correction, int8_operands, int8_sum
from jaxgraph.kernels.cpu.gemm.lhs import Matrix, Rows
from jaxgraph.kernels.cpu.gemm.nest import cycles, multiply, rows_per_block
from jaxgraph.kernels.cpu.gemm.paired import paired_operands
from jaxgraph.kernels.cpu.gemm.panels import Panels
from jaxgraph.kernels.cpu.gemm.product import MIN_PRODUCTS, float_dot
from jaxgraph.kernels.cpu.gemm.rhs import Packed
from jaxgraph.kernels.cpu.gemm.tile import Dot, choose_tile
from jaxgraph.kernels.cpu.image import TRANSPOSED_KINDS, Image, sliced
from jaxgraph.kernels.cpu.kernel import KernelBuilder
from jaxgraph.kernels.cpu.region import Region
from jaxgraph.kernels.cpu.scope import Scope
from jaxgraph.kernels.declined import Declined
from jaxgraph.kernels.step import Step


def convolution(scope: Scope, op: Op) -> list[Step]:
    region = Region(scope)
    layer = Layer.of(region, op)
    image = Image.of(op, region.read(op.inputs[0]), layer.groups)
    shape = layer.groups, image.rows, layer.channels
    depth = layer.weights.shape[1] * image.channels
    if op.kind in TRANSPOSED_KINDS and math.prod(shape) * depth < MIN_PRODUCTS:
        raise Declined("it is too small to repay a kernel for each phase")
    dot, sums, zero = float_dot(scope, op), placeholder(0, shape), None

    codes = int8_operands(scope.target, image.pixels, layer.weights, depth)
    if codes and _multiplies_as_int8(*codes, padded=image.is_padded or op.kind in TRANSPOSED_KINDS):
        pixels, weights = codes
        scale, zero = (x.reshape(-1).slice(0, 0, 1) for x in (pixels.scale, pixels.zero))
        filter_scale = weights.scale.slice(1, 0, 1).slice(3, 0, 1).reshape(layer.groups, 1, -1)
        scale = scale.broadcast(shape).apply("mul", filter_scale.broadcast(shape))
        dot, sums = Dot.INT8, int8_sum(scale)
        padding = pixels.zero.payload if pixels.zero.op == "literal" else 0
        image = replace(image, pixels=pixels.codes, padding=padding)
        layer = replace(layer, weights=weights.codes)
    elif dot is Dot.F32:
        if _is_too_narrow(op, image, layer, scope.target.lanes):
            raise Declined("XLA is faster with so few output channels")
        layer = layer.with_scaled_weights()

    _, result = region.result(layer.seeds(sums), shape)
    parts, destination = _parts(scope, op, image, result)
    k, steps, families = destination.kernel(scope), list(layer.steps), []
    for phase in parts:
        part = phase.of_output(destination.result)
        if phase.is_empty:
            write_without_sums(k, part)
        else:
            centred = literal(0, "int", part.shape)
            correction = zero and int8_correction(zero.broadcast(part.shape), centred, depth)
            own_layer = replace(layer, weights=phase.of_weights(layer.weights))
            family, packs = _write(
                k, scope, phase.image, own_layer, dot, Epilogue(part, correction)
            )
            steps += packs
            families.append(family)
    family = min(families, key=lambda name: name != "winograd", default="conv")
    return region.claim(*steps, *destination.steps(k, region, op, family))


def _is_too_narrow(op: Op, image: Image, layer: Layer, lanes: int) -> bool:
    """Whether it has too few outputs for a tile, in a form that XLA sums along the channels."""
    is_usual = op.kind == "Convolution" and op.inputs[0].rank < 5 and image.pixels.stride(-1) == 1
    is_narrow = 4 * layer.groups * layer.channels <= lanes
    return is_usual and is_narrow and op.inputs[0].dtype is DType.f32


def _parts(
    scope: Scope, op: Op, image: Image, result: Expr
) -> tuple[Sequence[Phase | Patches], Destination]:
    channels, lanes = result.shape[-1], scope.target.lanes
    is_planar, count = result.args[1].stride(-1) != 1, math.prod(image.window.strides)
    edges = max(image.window.dilations) > 1  # Winograd would gain more from any other
    if op.kind not in TRANSPOSED_KINDS:
        return phases(image, transposed=False, edges=edges), Destination(result)
    if count > 1 and (patches := Patches.of(image, is_planar)):
        is_cropped = patches.whole != image or any(image.window.pads_begin)
        is_contiguous = not is_cropped and patches.of_output(result).args[1].stride(-1, lanes) == 1
        if is_contiguous or 2 * channels <= lanes or count > MANY_PHASES:
            destination = (
                _cropping(scope, image, patches, result) if is_cropped else Destination(result)
            )
            return [patches], destination
    turns = count > 1 and is_planar and 2 * channels >= lanes
    destination = Destination.by_way_of(scope, result, (1, 0, 2)) if turns else Destination(result)
    return phases(image, transposed=True, edges=edges), destination


def _cropping(scope: Scope, image: Image, patches: Patches, result: Expr) -> Destination:
    (groups, _, channels), batch = result.shape, image.pixels.shape[1]
    kept = list(zip(image.window.pads_begin, image.positions, (1, 1, 1), strict=True))
    destination = Destination.by_way_of(
        scope,
        result.reshape(groups, batch, *image.positions, channels),
        (1, 2, 3, 4, 0, 5),
        (groups, batch, *patches.whole.positions, channels),
        lambda whole: sliced(whole, 2, *kept),
    )
    return replace(destination, result=destination.result.reshape(groups, -1, channels))


def _write(
    k: KernelBuilder, scope: Scope, image: Image, layer: Layer, dot: Dot, epilogue: Epilogue
) -> tuple[str, Sequence[Step]]:
    """Gives the name of the method, and the steps that pack the weights for it."""
    target = scope.target
    panels = Panels(
        [layer.weights], dot, choose_tile(target, image.rows, layer.channels), target.lanes
    )
    plan = choose_winograd(scope, image, layer, cycles(target, panels, image.rows))
    if plan and dot is not Dot.INT8:
        return "winograd", write_winograd(k, scope, plan, layer, epilogue)

    left: Rows
    if image.is_pointwise and image.pixels.stride(-1) == 1:
        if paired := paired_operands(scope, layer.op, image.as_matrix(), panels):
            multiply(k, *paired, epilogue)
            return "1x1_paired", paired[1].steps
        wanted = rows_per_block(target, panels, image.rows, 4 * panels.steps)
        left = Matrix(image.as_matrix(), panels, wanted)
    else:
        pixels_per_row = image.window.kernel[0] * math.prod(image.window.strides[1:])
        wanted = rows_per_block(target, panels, image.rows, 4 * panels.tap_steps * pixels_per_row)
        if image.window.dilations[1] > max(1, wanted / image.positions[2]):
            image = image.upright()
        left = Band(image.flattened(), dot, wanted, panels.tile.rows)
    packed = Packed(scope, layer.op, panels, left.runs)
    multiply(k, left, packed, epilogue)
    return ("1x1" if image.is_pointwise else "conv") + dot.suffix, packed.steps


def _multiplies_as_int8(pixels: Affine, weights: Affine, padded: bool) -> bool:
    """Padding holds the zero point, which must therefore be a known byte."""
    paddable = pixels.zero.op == "literal" and 0 <= pixels.zero.payload <= 255
    uniform = pixels.uniform_along(*range(6)) and weights.uniform_along(1, 3)
    return uniform and weights.is_centred and (paddable or not padded)
