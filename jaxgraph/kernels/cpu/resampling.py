"""Pooling, interpolation and their gradients, as stencils."""

import math
from collections.abc import Sequence
from dataclasses import replace

import ml_dtypes
import numpy as np

from jaxgraph.graph import DType, Op, Order, Tensor
from jaxgraph.kernels.cpu import folds
from jaxgraph.kernels.cpu.expr import Expr, hole
from jaxgraph.kernels.cpu.finishing import Target
from jaxgraph.kernels.cpu.image import as_output, as_pixels, sizes_of, window_of
from jaxgraph.kernels.cpu.product import MIN_PRODUCTS, without_division
from jaxgraph.kernels.cpu.region import Region, Scope
from jaxgraph.kernels.cpu.stencil import Stencil, stencil_cycles, write_stencil
from jaxgraph.kernels.cpu.taps import Taps, require_table
from jaxgraph.kernels.declined import Declined
from jaxgraph.kernels.step import Step
from jaxgraph.ops.interpolate import sources_along

_SECOND_KERNEL_CYCLES = 20_000
_CHEAP_NODES = 6  # an input that takes more is not computed again for each tap


def max_pool(scope: Scope, op: Op) -> list[Step]:
    taps = _window_taps(op, op.inputs[0], op.outputs[0])
    region, source = _read(scope, op, op.inputs[0], taps)
    lowest = float(ml_dtypes.finfo(op.outputs[0].dtype.numpy).min)
    return _finish(region, op, [source], taps, folds.MAXIMUM, lowest)


def max_pool_gradient(scope: Scope, op: Op) -> list[Step]:
    """One kernel notes the tap at each window's maximum; a second sends the gradient there."""
    (x, dy), kernel = op.inputs, window_of(op).kernel
    taps = [
        replace(axis, weights=axis.weights * np.arange(kernel[n]) * math.prod(kernel[n + 1 :]))
        for n, axis in enumerate(_window_taps(op, x, dy))
    ]
    exact = DType.bf16 if math.prod(kernel) <= 256 else DType.f32
    chosen = scope.fresh(exact, *dy.shape, order=scope.orders[x.id])
    note = _pixels(op, scope.store(hole(0, dy.shape), chosen))
    k = scope.kernel(chosen)
    write_stencil(k, Stencil([_pixels(op, scope.load(x))], taps, folds.TAP_OF_MAXIMUM, note))
    sources = [_pixels(op, scope.load(t)) for t in (chosen, dy)]
    backwards, noting = [axis.transposed() for axis in taps], [k.finish([op], "pool")]
    return _finish(Region(scope, op), op, sources, backwards, folds.SUM_WHERE_TAP, before=noting)


def weighted_sums(scope: Scope, op: Op) -> list[Step]:
    """AvgPool, Interpolate, and their gradients."""
    backward, source = op.kind.endswith("Backward"), op.inputs[op.kind == "InterpolateBackward"]
    ends = (op.outputs[0], source) if backward else (source, op.outputs[0])
    taps = (_averaging_taps if "Pool" in op.kind else _interpolating_taps)(op, *ends)
    taps = [axis.transposed() for axis in taps] if backward else taps
    region, pixels = _read(scope, op, source, taps)
    return _finish(region, op, [pixels], taps, folds.WEIGHTED_SUM)


def _window_taps(op: Op, large: Tensor, small: Tensor) -> list[Taps]:
    window, axes = window_of(op), []
    for n, (size, outputs) in enumerate(_sizes(op, large, small)):
        shape = require_table(outputs, window.kernel[n])
        places, taps = np.indices(shape)
        inputs = places * window.strides[n] + taps * window.dilations[n] - window.pads_begin[n]
        axes.append(Taps(inputs, np.ones(shape), size))
    return axes


def _averaging_taps(op: Op, large: Tensor, small: Tensor) -> list[Taps]:
    axes = []
    for axis in _window_taps(op, large, small):
        counted = axis.live if op.attrs["exclude_pad"] else axis.weights
        axes.append(replace(axis, weights=axis.weights / counted.sum(1, keepdims=True).clip(1)))
    return axes


def _interpolating_taps(op: Op, source: Tensor, target: Tensor) -> list[Taps]:
    axes = []
    for size, outputs in _sizes(op, source, target):
        require_table(outputs, 2)
        inputs, weights = zip(*sources_along(op, size, outputs), strict=True)
        axes.append(Taps(np.stack(inputs, 1).astype(np.int64), np.stack(weights, 1), size))
    return axes


def _sizes(op: Op, source: Tensor, target: Tensor) -> list[tuple[int, int]]:
    """Of both tensors, along each of three spatial axes."""
    if max(source.size, target.size) < MIN_PRODUCTS:
        raise Declined("it is too small to repay a kernel")
    if not 3 <= source.rank <= 5:
        raise Declined("it does not have one to three spatial axes")
    return list(zip(sizes_of(op, source.shape), sizes_of(op, target.shape), strict=True))


def _pixels(op: Op, data: Expr) -> Expr:
    pixels = as_pixels(op, data, 1)
    return pixels.reshape(*pixels.shape[1:])


def _read(scope: Scope, op: Op, tensor: Tensor, taps: Sequence[Taps]) -> tuple[Region, Expr]:
    region = Region(scope, op)
    source = region.read(tensor)
    reads = math.prod(axis.live.sum() / axis.size for axis in taps)
    if reads > 1 and len(source.nodes()) > _CHEAP_NODES:
        region, source = Region(scope, op), scope.load(tensor)
    return region, _pixels(op, source)


def _finish(
    region: Region,
    op: Op,
    sources: Sequence[Expr],
    taps: Sequence[Taps],
    fold: folds.Fold,
    lowest: float | None = None,
    before: Sequence[Step] = (),
) -> list[Step]:
    scope, family = region.scope, "pool" if "Pool" in op.kind else "interpolate"
    shape = sources[0].shape[0], *(axis.outputs for axis in taps), sources[0].shape[-1]
    value = hole(0, (1, math.prod(shape[:-1]), shape[-1]))
    value = value if lowest is None else value.apply("at_least", lowest)
    result = region.result({op.outputs[0]: as_output(op, value)}, shape)[1]
    stencil, steps = Stencil(sources, taps, fold, without_division(result)), list(before)
    order = (0, 4, 1, 2, 3) if stencil.is_planar else ()
    target = Target(stencil.result)
    if stencil.turns:
        target = Target.by_way_of(scope, stencil.result, order)
    stencil = replace(stencil, result=target.result)
    if len(sources) == 1 and (passes := _in_two_passes(scope, stencil, order)):
        k, stencil = scope.kernel(passes[0].result.destination), passes[1]
        write_stencil(k, passes[0])
        steps.append(k.finish([op], family))
    k = target.kernel(scope)
    write_stencil(k, stencil)
    return region.claim(*steps, *target.steps(k, region, op, family))


def _in_two_passes(scope: Scope, whole: Stencil, order: Order) -> tuple[Stencil, Stencil] | None:
    """Down the columns and then along the lines, if that is faster, as it is for a large window."""
    (deep, tall, wide), (images, *_, channels) = whole.axes, whole.result.shape
    shape = images, deep.outputs, tall.outputs, wide.size, channels
    between = scope.fresh(DType.f32, *shape, order=order)
    *planes, line = (Taps.identity(size, whole.fold.neutral) for size in shape[1:4])
    passes = (
        replace(whole, axes=(deep, tall, line), result=scope.store(hole(0, shape), between)),
        replace(whole, axes=(*planes, wide), sources=[scope.load(between)]),
    )
    both = sum(stencil_cycles(each, scope.isa.lanes) for each in passes) + _SECOND_KERNEL_CYCLES
    return passes if both < 0.8 * stencil_cycles(whole, scope.isa.lanes) else None
