"""Convolution as a product whose left operand is read straight from the padded image."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from jaxgraph.graph import DType, Op
from jaxgraph.kernels.candidate import Candidate, Declined
from jaxgraph.kernels.cpu.conv.band import Band
from jaxgraph.kernels.cpu.conv.layer import Layer
from jaxgraph.kernels.cpu.conv.phases import MANY_PHASES, Patches, Phase, phases
from jaxgraph.kernels.cpu.conv.winograd import winograd_method
from jaxgraph.kernels.cpu.conv.winograd_int8 import int8_winograd_method
from jaxgraph.kernels.cpu.elementwise.chain import write_without_sums
from jaxgraph.kernels.cpu.elementwise.second_pass import Destination
from jaxgraph.kernels.cpu.expr.affine import Affine
from jaxgraph.kernels.cpu.expr.nodes import Expr, literal, placeholder
from jaxgraph.kernels.cpu.gemm.chains import chained_method
from jaxgraph.kernels.cpu.gemm.epilogue import Epilogue
from jaxgraph.kernels.cpu.gemm.int8 import IN_FLOATS, int8_correction, int8_operands, int8_sum
from jaxgraph.kernels.cpu.gemm.lhs import choose_mc, matrix_lhs
from jaxgraph.kernels.cpu.gemm.method import FORCED, Method, matrix_method
from jaxgraph.kernels.cpu.gemm.nest import multiply
from jaxgraph.kernels.cpu.gemm.paired import paired_method
from jaxgraph.kernels.cpu.gemm.panels import Panels
from jaxgraph.kernels.cpu.gemm.product import float_microkernel
from jaxgraph.kernels.cpu.gemm.rhs import matrix_rhs, packed_rhs
from jaxgraph.kernels.cpu.gemm.strassen import strassen_method
from jaxgraph.kernels.cpu.image import TRANSPOSED_KINDS, Image, sliced
from jaxgraph.kernels.cpu.kernel import KernelBuilder
from jaxgraph.kernels.cpu.region import Region
from jaxgraph.kernels.cpu.scope import CpuScope
from jaxgraph.kernels.cpu.summation import run_length
from jaxgraph.kernels.cpu.target.microkernel import MicroKernel
from jaxgraph.kernels.step import Step


@dataclass(frozen=True)
class _ConvolutionForm:
    """The operands as a kernel takes them, and what follows its sums."""

    microkernel: MicroKernel
    image: Image
    layer: Layer
    result: Expr  # stores [groups, rows, channels]
    zero_point: Expr | None = None  # of an image of integers
    filter_zeros: Expr | None = None  # as [groups, 1, channels], unless all are 0


def convolution(scope: CpuScope, op: Op) -> Iterator[Candidate]:
    region = Region(scope)
    layer = Layer.of(region, op)
    image = Image.of(op, region.read(op.inputs[0]), layer.groups)
    shape = layer.groups, image.rows, layer.channels
    depth = layer.weights.shape[1] * image.channels
    if op.kind in TRANSPOSED_KINDS and math.prod(shape) * depth < scope.costs.least_products:
        raise Declined("it is too small to repay a kernel for each phase")
    microkernel, codes = float_microkernel(scope, op), _codes(scope, image, layer)
    if microkernel.is_f32 and not codes and _is_too_narrow(op, image, layer, scope.target.lanes):
        raise Declined("XLA is faster with so few output channels")
    _, result = region.result(layer.seeds(placeholder(shape)), shape)
    in_floats = _ConvolutionForm(microkernel, image, layer, result)
    if codes:
        yield from _candidates(region, _in_integers(scope.target.int8, in_floats, *codes))
    yield from _candidates(region, in_floats, IN_FLOATS if codes else "")


def _codes(scope: CpuScope, image: Image, layer: Layer) -> tuple[Affine, Affine] | None:
    """Of the image and the weights, if they can be multiplied as integers."""
    microkernel, depth = scope.target.int8, layer.weights.shape[1] * image.channels
    if not (codes := int8_operands(microkernel, image.pixels, layer.weights, depth)):
        return None
    pixels, weights = codes
    can_pad = pixels.zero_is_a_code  # since padding holds it
    is_padded = image.is_padded or layer.op.kind in TRANSPOSED_KINDS
    is_uniform = pixels.uniform_along(*range(6)) and weights.uniform_along(1, 3)
    # Others need the sum of each window's words, which must then hold nothing else.
    is_plain = layer.op.kind not in TRANSPOSED_KINDS and max(image.window.dilations) == 1
    can_centre = weights.is_centred or (is_plain and image.channels % microkernel.per_word == 0)
    return codes if is_uniform and can_centre and (can_pad or not is_padded) else None


def _in_integers(
    microkernel: MicroKernel, form: _ConvolutionForm, pixels: Affine, weights: Affine
) -> _ConvolutionForm:
    shape = form.result.shape
    scale, zero = pixels.scale.corner, pixels.zero.corner
    filter_scale, filter_zeros = (
        x.slice(1, 0, 1).slice(3, 0, 1).reshape(shape[0], 1, -1)
        for x in (weights.scale, weights.zero)
    )
    scale = scale.broadcast(shape).apply("mul", filter_scale.broadcast(shape))
    padding = zero if pixels.zero_is_a_code else None
    image = replace(form.image, pixels=pixels.codes, padding=padding)
    layer = replace(form.layer, weights=weights.codes)
    result, zeros = (
        form.result.filled(int8_sum(scale)),
        None if weights.is_centred else filter_zeros,
    )
    return _ConvolutionForm(microkernel, image, layer, result, zero, zeros)


def _is_too_narrow(op: Op, image: Image, layer: Layer, lanes: int) -> bool:
    """Whether it has too few outputs for a tile, in a form that XLA sums along the channels."""
    is_usual = op.kind == "Convolution" and op.inputs[0].rank < 5 and image.pixels.stride(-1) == 1
    is_narrow = 4 * layer.groups * layer.channels <= lanes
    depth = layer.weights.shape[1] * image.channels
    would_drift = depth > 2 * run_length(depth)
    return is_usual and is_narrow and not would_drift and op.inputs[0].dtype is DType.f32


def _candidates(region: Region, form: _ConvolutionForm, drawback: str = "") -> Iterator[Candidate]:
    """One in the direct form, and one with a fast form in the phases that gain from it."""
    scope, op, is_forced = region.scope, form.layer.op, region.scope.winograd == "always"
    parts, destination = _parts(scope, op, form.image, form.result)
    methods = {n: _methods(scope, form, part) for n, part in enumerate(parts) if not part.is_empty}

    def candidate(chosen: dict[int, Method], drawback: str) -> Candidate:
        names = [method.name for method in chosen.values()]
        name = next((x for x in names if x.startswith("winograd")), next(iter(names), "conv"))

        def emit() -> list[Step]:
            k, steps = destination.kernel(scope), list(form.layer.steps)
            for n, part in enumerate(parts):
                result = part.of_output(destination.result)
                if part.is_empty:
                    write_without_sums(k, result)
                else:
                    steps += chosen[n].write(k, _epilogue(form, result))
            return [*steps, *destination.steps(k, region, op, name)]

        return region.candidate(name, emit, sum(x.cycles for x in chosen.values()), drawback)

    direct = {n: each for n, (each, _) in methods.items()}
    if fast := {n: each for n, (_, each) in methods.items() if each}:
        gaining = {n: x for n, x in fast.items() if is_forced or x.cycles < direct[n].cycles}
        yield candidate(direct | (gaining or fast), drawback)
        drawback = drawback or (FORCED if is_forced else "")
    yield candidate(direct, drawback)


def _epilogue(form: _ConvolutionForm, result: Expr) -> Epilogue:
    if form.zero_point is None:
        return Epilogue(result)
    filter_zeros = form.filter_zeros or literal(0, "int", (1,))
    left, right = (x.broadcast(result.shape) for x in (form.zero_point, filter_zeros))
    depth = form.layer.weights.shape[1] * form.image.channels
    return Epilogue(result, int8_correction(form.microkernel, left, right, depth))


def _parts(
    scope: CpuScope, op: Op, image: Image, result: Expr
) -> tuple[Sequence[Phase | Patches], Destination]:
    channels, lanes = result.shape[-1], scope.target.lanes
    is_planar, count = result.place.stride(-1) != 1, math.prod(image.window.strides)
    # Only a dilated window's edges are cut off: Winograd would gain more from any other.
    edge_rows = scope.costs.phase_rows if max(image.window.dilations) > 1 else 0
    if op.kind not in TRANSPOSED_KINDS:
        return phases(image, transposed=False, edge_rows=edge_rows), Destination(result)
    if count > 1 and (patches := Patches.of(image, is_planar)):
        is_cropped = patches.whole != image or any(image.window.pads_begin)
        is_contiguous = not is_cropped and patches.of_output(result).place.stride(-1, lanes) == 1
        if is_contiguous or 2 * channels <= lanes or count > MANY_PHASES:
            return [patches], _cropping(
                scope, image, patches, result
            ) if is_cropped else Destination(result)
    would_scatter = count > 1 and is_planar and 2 * channels >= lanes
    destination = (
        Destination.via_temporary(scope, result, (1, 0, 2))
        if would_scatter
        else Destination(result)
    )
    return phases(image, transposed=True, edge_rows=edge_rows), destination


def _cropping(scope: CpuScope, image: Image, patches: Patches, result: Expr) -> Destination:
    (groups, _, channels), batch = result.shape, image.pixels.shape[1]
    kept = list(zip(image.window.pads_begin, image.positions, (1, 1, 1), strict=True))
    destination = Destination.via_temporary(
        scope,
        result.reshape(groups, batch, *image.positions, channels),
        (1, 2, 3, 4, 0, 5),
        (groups, batch, *patches.whole.positions, channels),
        lambda whole: sliced(whole, 2, *kept),
    )
    return replace(destination, result=destination.result.reshape(groups, -1, channels))


def _methods(
    scope: CpuScope, form: _ConvolutionForm, part: Phase | Patches
) -> tuple[Method, Method | None]:
    """The direct one for a phase, and one of Winograd's if any applies."""
    image, layer = part.image, replace(form.layer, weights=part.of_weights(form.layer.weights))
    panels = Panels.for_rows([layer.weights], form.microkernel, scope.target.lanes, image.rows)
    name = ("1x1" if image.is_pointwise else "conv") + form.microkernel.suffix
    chained = partial(chained_method, scope, layer.op, name, panels, image.rows, form.zero_point)
    if image.is_pointwise and image.pixels.stride(-1) == 1:
        left, rhs = image.as_matrix(), partial(matrix_rhs, scope, layer.op, panels, image.rows)
        if method := chained(partial(matrix_lhs, scope.target, left, panels)):
            return method, None
        fast = paired_method(scope, layer.op, left, panels)
        fast = fast or strassen_method(scope, layer.op, left, panels)
        direct = matrix_method(scope, name, left, panels, rhs)
        return direct, fast and replace(fast, name="1x1" + fast.name)
    write = partial(_write_on_band, scope, layer.op, image, panels)
    plain = Method(name, panels.cycles(scope.costs, image.rows), write)
    direct = chained(partial(_band, scope, image, panels)) or plain
    if form.zero_point:
        return direct, None if form.filter_zeros else int8_winograd_method(scope, image, layer)
    return direct, winograd_method(scope, image, layer)


def _write_on_band(
    scope: CpuScope, op: Op, image: Image, panels: Panels, k: KernelBuilder, epilogue: Epilogue
) -> Sequence[Step]:
    band = _band(scope, image, panels)
    rhs = packed_rhs(scope, op, panels, band.runs, image.rows)
    multiply(k, band, rhs, epilogue)
    return rhs.packing


def _band(scope: CpuScope, image: Image, panels: Panels) -> Band:
    pixels_per_row = image.window.kernel[0] * math.prod(image.window.strides[1:])
    mc = choose_mc(scope.target, panels, image.rows, 4 * panels.tap_steps * pixels_per_row)
    if image.window.dilations[1] > max(1, mc / image.positions[2]):
        image = image.upright()
    return Band(image.flattened(), panels.microkernel, mc, panels.tile.mr)
