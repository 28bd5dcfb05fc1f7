"""GroupNorm in two trips: each channel's moments, then the normalisation with all that follows."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxgraph.graph import DType, Op, Tensor
from jaxgraph.kernels.cpu.elementwise.chain import MIN_ELEMENTS, write_elementwise
from jaxgraph.kernels.cpu.expr.from_jaxpr import interpret
from jaxgraph.kernels.cpu.expr.nodes import Expr
from jaxgraph.kernels.cpu.kernel import KernelBuilder, Lanes
from jaxgraph.kernels.cpu.loops import extent
from jaxgraph.kernels.cpu.reduce.rows import write_rows
from jaxgraph.kernels.cpu.region import Region
from jaxgraph.kernels.cpu.scope import Scope
from jaxgraph.kernels.cpu.vector.ir import ceil_div
from jaxgraph.kernels.declined import Declined
from jaxgraph.kernels.step import Step
from jaxgraph.ops.norm import apply_group_norm, moments
from jaxgraph.ops.numerics import as_f32, narrow
from jaxgraph.ops.reduction import mean_over

_CHUNK = 128  # pixels whose moments are taken about the first of them


def group_norm(scope: Scope, op: Op) -> list[Step]:
    source, channel = op.inputs[0], 1 if op.attrs["data_format"] == "NCX" else op.inputs[0].rank - 1
    if source.size < MIN_ELEMENTS:
        raise Declined("it is too small to repay a kernel")
    x, batch, channels = scope.load(source), source.shape[0], source.shape[channel]
    spatial = [axis for axis in range(1, source.rank) if axis != channel]
    flat = x.transpose(0, *spatial, channel).reshape(batch, -1, channels)
    pixels, channels_last = flat.shape[1], flat.stride(-1) == 1
    chunk = _CHUNK if channels_last else pixels
    counts = np.diff([*range(0, pixels, chunk), pixels])
    means, squares = (scope.fresh(DType.f32, batch, len(counts), channels) for _ in range(2))
    k = scope.kernel(means, squares)
    if channels_last:
        _column_moments(k, flat, means, squares)
    else:
        write_rows(k, _row_moments(scope, flat, means, squares))
    measured = k.finish([op], "moments")

    centre, scale = (scope.fresh(DType.f32, batch, channels) for _ in range(2))
    groups, epsilon = op.attrs["groups"], op.attrs["epsilon"]

    def combine(means: jax.Array, squares: jax.Array, *gamma: jax.Array) -> list[jax.Array]:
        means, squares = (
            x.reshape(batch, -1, groups, channels // groups) for x in (means, squares)
        )
        weights, size = counts.astype(np.float32)[:, None, None], pixels * channels // groups
        mean, between = moments(means, lambda x: (x * weights).sum((1, 3), keepdims=True) / size)
        mean, variance = mean[:, 0, :, 0], between[:, 0, :, 0] + squares.sum((1, 3)) / size
        ones = jnp.ones((batch, channels), np.float32)
        slope = apply_group_norm(
            ones,
            jnp.zeros_like(mean),
            variance,
            *map(as_f32, gamma),
            epsilon=epsilon,
            data_format="NXC",
        )
        statistics = [
            narrow(x, t.dtype) for x, t in zip((mean, variance), op.outputs[1:], strict=False)
        ]
        return [mean.repeat(channels // groups, 1), slope, *statistics]

    combined = Step(
        (op,),
        (means, squares, *op.inputs[1:2]),
        (centre, scale, *op.outputs[1:]),
        combine,
        repr(op),
    )
    y = x.apply("sub", scope.load(centre).broadcast(x.shape, (0, channel)))
    y = y.apply("mul", scope.load(scale).broadcast(x.shape, (0, channel)))
    if len(op.inputs) > 2:
        y = y.apply("add", scope.load(op.inputs[2]).broadcast(x.shape, (channel,)))
    region = Region(scope, op)

    def normalise(output: Tensor, value: Expr) -> Step:
        k = scope.kernel(output)
        write_elementwise(k, scope.store(value, output))
        return k.finish(region.ops, "eltwise")

    return region.claim(measured, combined, region.follow({op.outputs[0]: y}, normalise))


def _row_moments(scope: Scope, x: Expr, means: Tensor, squares: Tensor) -> list[Expr]:
    rows = x.swapped.reshape(-1, x.shape[1])

    def mean_and_squares(rows: jax.Array) -> tuple[jax.Array, jax.Array]:
        mean, variance = moments(rows, lambda values: mean_over(values, [1]))
        return mean, variance * rows.shape[1]

    jaxpr = jax.make_jaxpr(mean_and_squares)(jax.ShapeDtypeStruct(rows.shape, np.float32))
    return list(map(scope.store, interpret(jaxpr, [rows]), (means, squares)))


def _column_moments(k: KernelBuilder, x: Expr, means: Tensor, squares: Tensor) -> None:
    """The mean of each chunk of pixels, and the sum of squared deviations from it."""
    batch, pixels, channels = x.shape
    chunks = ceil_div(pixels, _CHUNK)
    image, chunk = k.tasks(batch, chunks, cycles=math.prod(x.shape) / k.lanes * 3)
    first, count = chunk * _CHUNK, extent(k, chunk * _CHUNK, _CHUNK, pixels)
    origins, linear, quadratic = (k.scratch(DType.f32, channels) for _ in range(3))
    for column, live in k.vectors(channels):
        (origins + column).store(k.evaluate(x, [image, first, column], Lanes(-1, live)))
        for sums in (linear, quadratic):
            (sums + column).store(k.lift(0.0, k.floats))
    for pixel in k.range(first + 1, first + count):
        for column, live in k.vectors(channels):
            value = k.evaluate(x, [image, pixel, column], Lanes(-1, live))
            offset = value - (origins + column).load()
            (linear + column).store((linear + column).load() + offset)
            (quadratic + column).store((quadratic + column).load() + offset * offset)
    size = k.counting(count, 0).cast("sitofp", "float")
    for column, live in k.vectors(channels):
        total, at = (linear + column).load(), (image * chunks + chunk) * channels + column
        (k.buffer(means) + at).store((origins + column).load() + total / size, live)
        (k.buffer(squares) + at).store((quadratic + column).load() - total * total / size, live)
