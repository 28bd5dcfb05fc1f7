"""Pooling, interpolation and their gradients, as stencils."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from jaxgraph.graph import DType, Op, Order, Shape, Tensor
from jaxgraph.kernels.candidate import Candidate, Declined
from jaxgraph.kernels.cpu.elementwise.second_pass import Destination
from jaxgraph.kernels.cpu.expr.affine import Affine
from jaxgraph.kernels.cpu.expr.nodes import Expr, placeholder
from jaxgraph.kernels.cpu.image import as_output, as_pixels, sizes_of, window_of
from jaxgraph.kernels.cpu.pool import folds
from jaxgraph.kernels.cpu.pool.stencil import Stencil, StencilLayout
from jaxgraph.kernels.cpu.pool.taps import Taps, require_table
from jaxgraph.kernels.cpu.region import Region
from jaxgraph.kernels.cpu.scope import CpuScope
from jaxgraph.kernels.step import Step
from jaxgraph.ops.interpolate import sources_along
from jaxgraph.ops.pooling import least_maximum

_PLANAR = 0, 4, 1, 2, 3  # the memory order of pixels with the channels outermost
_CHEAP_NODES = 6  # an input that takes more is not computed again for each tap


def max_pool(scope: CpuScope, op: Op) -> Iterator[Candidate]:
    _require_image(scope, op)
    taps = _window_taps(op, op.inputs[0], op.outputs[0])
    region, source = _read(scope, op, op.inputs[0], taps)
    lowest = least_maximum(op)
    return _candidates(
        region, op, [source], taps, folds.MAXIMUM, lambda x: x.apply("at_least", lowest)
    )


def max_pool_gradient(scope: CpuScope, op: Op) -> Iterator[Candidate]:
    """One kernel notes the tap at each window's maximum; a second sends the gradient there.

    Windows that overlap much take two passes: along the lines, and then down their maxima.
    """
    _require_image(scope, op)
    (x, dy), kernel = op.inputs, window_of(op).kernel
    if math.prod(kernel) > 2**24:
        raise Declined("f32 cannot number the taps of its window")
    deep, tall, wide = (
        replace(axis, weights=axis.weights * np.arange(kernel[n]) * math.prod(kernel[n + 1 :]))
        for n, axis in enumerate(_window_taps(op, x, dy))
    )
    passes, down, across = [[deep, tall, wide]], deep.live.sum() * tall.live.sum(), wide.live.sum()
    if down * across > 3 * (deep.size * tall.size * across + down * wide.outputs):
        *planes, line = (Taps.identity(n, 0) for n in (deep.size, tall.size, wide.outputs))
        passes = [[*planes, wide], [deep, tall, line]]
    source, gradient = (_pixels(op, scope.load(t)) for t in (x, dy))
    order, earlier = _PLANAR if source.stride(-1) != 1 else (), []

    def folded(fold: folds.Fold, taps: Sequence[Taps], dtype: DType, *sources: Expr) -> Expr:
        tensor = scope.temporary(dtype, *_shape(sources[0], taps), order=order)
        stencil = Stencil(sources, taps, fold, scope.store(placeholder(tensor.shape), tensor))
        earlier.append(StencilLayout.best(stencil, scope.target))
        return scope.load(tensor)

    exact = DType.bf16 if math.prod(kernel) <= 256 else DType.f32
    chosen = folded(folds.TAP_OF_MAXIMUM, passes[0], exact, source)
    for taps in passes[1:]:
        maxima = folded(folds.MAXIMUM, passes[0], DType.f32, source)
        rows = folded(folds.TAP_OF_MAXIMUM, taps, exact, maxima)
        gradient = folded(folds.SUM_WHERE_TAP, _backwards(taps), DType.f32, rows, gradient)
    region, taps = Region(scope, op), _backwards(passes[0])
    return _candidates(region, op, [chosen, gradient], taps, folds.SUM_WHERE_TAP, earlier=earlier)


def avg_pool(scope: CpuScope, op: Op) -> Iterator[Candidate]:
    """Forward or backward."""
    _require_image(scope, op)
    source, result, backward = op.inputs[0], op.outputs[0], op.kind == "AvgPoolBackward"
    taps = _window_taps(op, result, source) if backward else _window_taps(op, source, result)
    fold, divisor = folds.WEIGHTED_SUM, math.prod(window_of(op).kernel)
    if op.attrs["exclude_pad"] and not all(axis.live.all() for axis in taps):
        fold, divisor = folds.WEIGHTED_SUM if backward else folds.MEAN, 1
        taps = list(map(_shared_out, taps)) if backward else taps
    taps = _backwards(taps) if backward else taps
    region, pixels = _read(scope, op, source, taps)
    return _candidates(region, op, [pixels], taps, fold, lambda x: x.apply("div", divisor))


def interpolate(scope: CpuScope, op: Op) -> Iterator[Candidate]:
    """Forward or backward."""
    _require_image(scope, op)
    if op.kind == "InterpolateBackward":
        source = op.inputs[1]
        taps = _backwards(_interpolating_taps(op, op.outputs[0], source))
    else:
        source = op.inputs[0]
        taps = _interpolating_taps(op, source, op.outputs[0])
    region, pixels = _read(scope, op, source, taps)
    return _candidates(region, op, [pixels], taps, folds.WEIGHTED_SUM)


def _window_taps(op: Op, large: Tensor, small: Tensor) -> list[Taps]:
    window, axes = window_of(op), []
    for n, (size, outputs) in enumerate(_sizes(op, large, small)):
        shape = require_table(outputs, window.kernel[n])
        places, taps = np.indices(shape)
        inputs = places * window.strides[n] + taps * window.dilations[n] - window.pads_begin[n]
        axes.append(Taps(inputs, np.ones(shape), size))
    return axes


def _shared_out(axis: Taps) -> Taps:
    """Each window's taps inside the image have equal weights, which add up to 1."""
    return replace(axis, weights=axis.weights / axis.live.sum(1, keepdims=True).clip(1))


def _interpolating_taps(op: Op, source: Tensor, result: Tensor) -> list[Taps]:
    axes = []
    for size, outputs in _sizes(op, source, result):
        require_table(outputs, 2)
        inputs, weights = zip(*sources_along(op, size, outputs), strict=True)
        axes.append(Taps(np.stack(inputs, 1).astype(np.int64), np.stack(weights, 1), size))
    return axes


def _require_image(scope: CpuScope, op: Op) -> None:
    if max(t.size for t in (*op.inputs, *op.outputs)) < scope.costs.least_products:
        raise Declined("it is too small to repay a kernel")
    if not 3 <= op.outputs[0].rank <= 5:
        raise Declined("it does not have one to three spatial axes")


def _sizes(op: Op, source: Tensor, result: Tensor) -> list[tuple[int, int]]:
    """Of both tensors, along each of three spatial axes."""
    return list(zip(sizes_of(op, source.shape), sizes_of(op, result.shape), strict=True))


def _backwards(taps: Sequence[Taps]) -> list[Taps]:
    return [axis.transposed() for axis in taps]


def _shape(source: Expr, taps: Sequence[Taps]) -> Shape:
    return source.shape[0], *(axis.outputs for axis in taps), source.shape[-1]


def _pixels(op: Op, data: Expr) -> Expr:
    pixels = as_pixels(op, data, 1)
    return pixels.reshape(*pixels.shape[1:])


def _read(scope: CpuScope, op: Op, tensor: Tensor, taps: Sequence[Taps]) -> tuple[Region, Expr]:
    region = Region(scope, op)
    source = region.read(tensor)
    reads = math.prod(axis.live.sum() / axis.size for axis in taps)
    is_codes = (affine := Affine.of(source)) and affine.codes.op == "load"
    if reads > 1 and len(source.nodes()) > _CHEAP_NODES and not is_codes:
        region, source = Region(scope, op), scope.load(tensor)
    return region, _pixels(op, source)


def _candidates(
    region: Region,
    op: Op,
    sources: Sequence[Expr],
    taps: Sequence[Taps],
    fold: folds.Fold,
    finish: Callable[[Expr], Expr] = lambda value: value,
    earlier: Sequence[StencilLayout] = (),
) -> Iterator[Candidate]:
    """In one pass and in two, after any `earlier` kernels."""
    scope, family = region.scope, "pool" if "Pool" in op.kind else "interpolate"
    shape = _shape(sources[0], taps)
    value = finish(placeholder((1, math.prod(shape[:-1]), shape[-1])))
    _, result = region.result({op.outputs[0]: as_output(op, value)}, shape)
    stencil = Stencil(sources, taps, fold, result)
    order = _PLANAR if stencil.is_planar else ()
    destination = Destination(result)
    if stencil.transposes:
        destination = Destination.via_temporary(scope, result, order)
    stencil = replace(stencil, result=destination.result)

    def emit(*layouts: StencilLayout) -> list[Step]:
        first = [each.written(scope).finish([op], family) for each in (*earlier, *layouts[:-1])]
        return [*first, *destination.steps(layouts[-1].written(scope), region, op, family)]

    if len(sources) == 1 and (passes := _in_two_passes(scope, stencil, order)):
        cycles = sum(each.cycles for each in passes) + scope.costs.launch
        cycles /= scope.costs.two_pass_margin
        yield region.candidate(f"{family}_two_passes", partial(emit, *passes), cycles)
    whole = StencilLayout.best(stencil, scope.target)
    yield region.candidate(family, partial(emit, whole), whole.cycles)


def _in_two_passes(scope: CpuScope, whole: Stencil, order: Order) -> list[StencilLayout]:
    """Down the columns and then along the lines, which pays for a large window. Else empty."""
    (deep, tall, wide), (images, *_, channels) = whole.axes, whole.result.shape
    if deep.inputs.shape[1] == tall.inputs.shape[1] == 1:
        return []
    shape = images, deep.outputs, tall.outputs, wide.size, channels
    between = scope.temporary(DType.f32, *shape, order=order)
    *planes, line = (Taps.identity(size, whole.fold.neutral) for size in shape[1:4])
    passes = (
        replace(whole, axes=(deep, tall, line), result=scope.store(placeholder(shape), between)),
        replace(whole, axes=(*planes, wide), sources=[scope.load(between)]),
    )
    try:
        return [StencilLayout.best(each, scope.target) for each in passes]
    except Declined:
        return []
