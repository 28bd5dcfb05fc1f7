"""GroupNorm in two trips: each channel's moments, then the normalisation with all that follows."""

import math
from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxgraph.graph import DType, Op, Tensor
from jaxgraph.kernels.candidate import Candidate, Declined
from jaxgraph.kernels.cpu.elementwise.chain import Chain
from jaxgraph.kernels.cpu.expr.from_jaxpr import interpret
from jaxgraph.kernels.cpu.expr.nodes import Expr
from jaxgraph.kernels.cpu.kernel import KernelBuilder, Lanes
from jaxgraph.kernels.cpu.loops import extent
from jaxgraph.kernels.cpu.reduce.rows import write_rows
from jaxgraph.kernels.cpu.reduce.slabs import keeps_busy
from jaxgraph.kernels.cpu.region import Region
from jaxgraph.kernels.cpu.scope import CpuScope
from jaxgraph.kernels.cpu.vector.indices import ceil_div
from jaxgraph.kernels.step import Step
from jaxgraph.ops.attributes import channel_axis
from jaxgraph.ops.norms.channels import apply_group_norm
from jaxgraph.ops.norms.statistics import averaging, moments
from jaxgraph.ops.numerics import as_f32, narrow

_CHUNK = 128  # pixels whose moments are taken about the first of them


def suits_slabs(scope: CpuScope, op: Op) -> bool:
    """Whether one trip will do: its slabs stay in the cache, and there are enough of them."""
    x = op.inputs[0]
    is_planar = scope.load(x).stride(channel_axis(x.rank, op.attrs["data_format"])) != 1
    slabs = x.shape[0] * (op.attrs["groups"] if is_planar else 1)
    return x.nbytes <= slabs * scope.target.budgets.slab and keeps_busy(scope.target, slabs)


def group_norm(scope: CpuScope, op: Op) -> Iterator[Candidate]:
    source, channel = op.inputs[0], channel_axis(op.inputs[0].rank, op.attrs["data_format"])
    if source.size < scope.costs.least_passes:
        raise Declined("it is too small to repay a kernel")
    x, batch, channels = scope.load(source), source.shape[0], source.shape[channel]
    spatial = [axis for axis in range(1, source.rank) if axis != channel]
    flat = x.transpose(0, *spatial, channel).reshape(batch, -1, channels)
    pixels, channels_last = flat.shape[1], flat.stride(-1) == 1
    counts = np.diff([*range(0, pixels, _CHUNK if channels_last else pixels), pixels])
    means, squares = (scope.temporary(DType.f32, batch, len(counts), channels) for _ in range(2))
    centre, scale = (scope.temporary(DType.f32, batch, channels) for _ in range(2))

    y = x.apply("sub", scope.load(centre).broadcast(x.shape, (0, channel)))
    y = y.apply("mul", scope.load(scale).broadcast(x.shape, (0, channel)))
    if len(op.inputs) > 2:
        y = y.apply("add", scope.load(op.inputs[2]).broadcast(x.shape, (channel,)))
    region, lanes = Region(scope, op), scope.target.lanes
    normalise = region.follow(
        {op.outputs[0]: y},
        lambda output, value: Chain.of(scope.store(value, output), lanes).contiguous(),
    )

    def emit() -> list[Step]:
        k = scope.kernel(means, squares)
        if channels_last:
            _column_moments(k, flat, means, squares)
        else:
            write_rows(k, _row_moments(scope, flat, means, squares))
        reads, writes = (means, squares, *op.inputs[1:2]), (centre, scale, *op.outputs[1:])
        by_group = Step((op,), reads, writes, partial(_by_group, op, counts), repr(op))
        return [k.finish([op], "moments"), by_group, normalise.step(scope, region.ops)]

    yield region.candidate("moments", emit)


def _by_group(
    op: Op, counts: NDArray[np.int64], means: jax.Array, squares: jax.Array, *gamma: jax.Array
) -> list[jax.Array]:
    """Each channel's centre and scale, and the op's statistics, from chunks of `counts` pixels."""
    (batch, _, channels), groups = means.shape, op.attrs["groups"]
    means, squares = (x.reshape(batch, -1, groups, channels // groups) for x in (means, squares))
    weights, size = counts.astype(np.float32)[:, None, None], op.inputs[0].size // batch // groups
    origin = means[:, :1, :, :1]  # taken off first, so that the mean of a constant is exact
    mean = origin[:, 0, :, 0] + ((means - origin) * weights).sum((1, 3)) / size
    variance = (squares + weights * (means - mean[:, None, :, None]) ** 2).sum((1, 3)) / size
    ones, attrs = jnp.ones((batch, channels), np.float32), op.attrs
    scale = apply_group_norm(
        ones,
        jnp.zeros_like(mean),
        variance,
        *map(as_f32, gamma),
        epsilon=attrs["epsilon"],
        data_format="NXC",
    )
    statistics = [
        narrow(x, t.dtype) for x, t in zip((mean, variance), op.outputs[1:], strict=False)
    ]
    return [mean.repeat(channels // groups, 1), scale, *statistics]


def _row_moments(scope: CpuScope, x: Expr, means: Tensor, squares: Tensor) -> list[Expr]:
    rows = x.swapped.reshape(-1, x.shape[1])

    def mean_and_squares(rows: jax.Array) -> tuple[jax.Array, jax.Array]:
        _, mean, variance = moments(rows, averaging([1]))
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
            (sums + column).store(k.zeros)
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
