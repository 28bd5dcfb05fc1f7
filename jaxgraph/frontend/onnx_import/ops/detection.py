"""Ops that sample an image at computed places, and the suppression of overlapping boxes."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgraph.frontend.onnx_import.ops.convolution import per_channel, window_of
from jaxgraph.frontend.onnx_import.ops.indexing import picked, true_positions
from jaxgraph.frontend.onnx_import.ops.registry import Node, chosen, is_float, op
from jaxgraph.frontend.onnx_import.ops.resize import cubic_weights
from jaxgraph.frontend.onnx_import.ops.shapes import positions
from jaxgraph.frontend.onnx_import.values import Known, Value, lifted

Tap = tuple[Array, Array]  # along one axis: positions, as floats, and their weights

_FEW_BOXES, _MOST_PAIRS = 32, 1 << 24  # between these, comparing all pairs beats a loop over boxes


def _taps(where: Array, mode: str = "linear") -> list[Tap]:
    if mode == "nearest":
        return [(jnp.rint(where), jnp.ones_like(where))]
    floor = jnp.floor(where)
    if mode == "linear":
        return [(floor, 1 - (where - floor)), (floor + 1, where - floor)]
    return [(floor + n, cubic_weights(floor + n - where, -0.75)) for n in range(-1, 3)]


def _terms(x: Array, samples: Array, taps: Sequence[Sequence[Tap]]) -> Iterator[Array]:
    """The weighted pixels of each corner, with channels last. Those outside the image are 0."""
    pixels = jnp.moveaxis(x, 1, -1)
    for corner in itertools.product(*taps):
        pairs = [(place, size - 1) for (place, _), size in zip(corner, x.shape[2:], strict=True)]
        inside = functools.reduce(jnp.logical_and, ((p >= 0) & (p <= last) for p, last in pairs))
        index = [jnp.clip(place, 0, last).astype(np.int32) for place, last in pairs]
        weight = functools.reduce(jnp.multiply, (weight for _, weight in corner))
        yield jnp.where(inside[..., None], picked(pixels, [samples, *index]) * weight[..., None], 0)


def _sampled(x: Array, samples: Array, taps: Sequence[Sequence[Tap]]) -> Array:
    return functools.reduce(jnp.add, _terms(x, samples, taps))


def _wide(x: Array) -> Array:
    return x.astype(jnp.promote_types(x.dtype, np.float32))


@op("GridSample")
def grid_sample(
    x: Array,
    grid: Array,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Array:
    names = {name: name.removeprefix("bi") for name in ("linear", "bilinear", "cubic", "bicubic")}
    mode = chosen("mode", mode, {"nearest": "nearest", **names})
    chosen("padding_mode", padding_mode, dict.fromkeys(["zeros", "border", "reflection"]))
    taps = []
    for size, where in zip(x.shape[2:], jnp.unstack(_wide(grid), axis=-1)[::-1], strict=True):
        low, span = (0.0, size - 1) if align_corners else (-0.5, size)
        where = (where + 1) / 2 * span if align_corners else ((where + 1) * span - 1) / 2

        def folded(place: Array, low: float = low, span: int = span, last: int = size - 1) -> Array:
            if padding_mode == "reflection" and span:
                place = low + span - abs((place - low) % (2 * span) - span)
            return place if padding_mode == "zeros" else jnp.clip(place, 0, last)

        if mode == "linear" or (mode == "cubic" and padding_mode == "border"):
            is_inside = (where >= low) & (where <= low + span)
            where = jnp.where(is_inside, where, folded(where))
        taps.append([(folded(place), weight) for place, weight in _taps(where, mode)])
    samples = positions(grid.shape[:-1], 0)
    if mode == "nearest" and not is_float(x):  # an integer times 1.0 could lose its low bits
        taps = [[(place, jnp.ones_like(place, x.dtype))] for ((place, _),) in taps]
    return jnp.moveaxis(_sampled(x, samples, taps), -1, 1).astype(x.dtype)


@op("DeformConv")
def deform_conv(
    x: Array,
    weights: Array,
    offset: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    **attrs: Any,
) -> Array:
    window = window_of(x.shape[2:], **{**attrs, "kernel_shape": weights.shape[2:]})
    sizes, images = window.slide(x.shape[2:]), len(x) * offset_group
    shape = images, math.prod(window.kernel), *sizes
    offset = _wide(offset).reshape(*shape[:2], len(sizes), *sizes)
    in_kernel = np.indices(window.kernel, np.int32).reshape(len(sizes), -1, *[1] * len(sizes))
    taps = []
    for n, (stride, dilation) in enumerate(zip(window.strides, window.dilations, strict=True)):
        usual = positions(shape, 2 + n) * stride + (in_kernel[n] * dilation - window.pads_begin[n])
        taps.append(_taps(usual.astype(offset.dtype) + offset[:, :, n]))
    columns = _sampled(x.reshape(images, -1, *x.shape[2:]), positions(shape, 0), taps)
    columns = columns if mask is None else columns * mask.reshape(*shape, 1)
    columns = jnp.moveaxis(columns, -1, 1).reshape(len(x), group, -1, math.prod(sizes))
    filters = weights.reshape(group, len(weights) // group, -1)
    y = jnp.matmul(filters, columns, precision=lax.Precision.HIGHEST).reshape(len(x), -1, *sizes)
    return (y if bias is None else y + per_channel(bias, y.ndim)).astype(x.dtype)


@op("RoiAlign")
def roi_align(
    x: Array,
    rois: Array,
    batch_indices: Value,
    *,
    coordinate_transformation_mode: str = "",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    node: Node,
) -> Array:
    """Without `sampling_ratio`, the most samples that a bin takes join the signature."""
    shifts = {"half_pixel": 0.5, "output_half_pixel": 0.0, "": 0.5 * (node.version >= 16)}
    shift = chosen("coordinate_transformation_mode", coordinate_transformation_mode, shifts)
    averages, bins = (
        chosen("mode", mode, {"avg": True, "max": False}),
        (output_height, output_width),
    )
    if not len(rois):
        return jnp.zeros((0, x.shape[1], *bins), x.dtype)
    corners = (_wide(rois) * spatial_scale - shift)[:, ::-1]
    starts, extents = corners[:, 2:], corners[:, :2] - corners[:, 2:]
    steps = (extents if shift else jnp.maximum(extents, 1)) / np.array(bins, extents.dtype)
    counts = jnp.full_like(steps, sampling_ratio) if sampling_ratio > 0 else jnp.ceil(steps)
    most = max(
        sampling_ratio if sampling_ratio > 0 else int(node.known(counts.max(), "samples")), 1
    )
    shape, taps = (len(rois), *bins, most, most), []
    is_taken = is_inside = lifted(np.array(True))
    for n, size in enumerate(x.shape[2:]):
        start, step, count = (
            each[:, n].reshape(-1, 1, 1, 1, 1) for each in (starts, steps, counts)
        )
        own, sample = (positions(shape, axis + n).astype(step.dtype) for axis in (1, 3))
        where = start + own * step + (sample + 0.5) * step / jnp.maximum(count, 1)
        is_taken, is_inside = (
            is_taken & (sample < count),
            is_inside & (where >= -1) & (where <= size),
        )
        taps.append(_taps(jnp.clip(where, 0, size - 1)))
    samples = lifted(node.checked(batch_indices, 0, len(x) - 1)).reshape(-1, 1, 1, 1, 1)
    y = functools.reduce(jnp.add if averages else jnp.maximum, _terms(x, samples, taps))
    y, taken = jnp.where(jnp.expand_dims(is_inside, -1), y, 0), jnp.expand_dims(is_taken, -1)
    number = taken.astype(y.dtype).sum((3, 4))
    if averages:
        y = jnp.where(taken, y, 0).sum((3, 4)) / jnp.maximum(number, 1)
    else:
        y = jnp.where(number > 0, jnp.where(taken, y, -np.inf).max((3, 4)), 0)
    return jnp.moveaxis(y, -1, 1).astype(x.dtype)


@op("NonMaxSuppression")
def non_max_suppression(
    boxes: Array,
    scores: Array,
    most: Known | None = None,
    iou_threshold: Array | None = None,
    score_threshold: Array | None = None,
    *,
    center_point_box: int = 0,
    node: Node,
) -> Any:
    _, classes, count = scores.shape
    limit = 0 if most is None else min(max(int(most.item()), 0), count)
    if not limit or not scores.size:
        return np.zeros((0, 3), np.int64)
    a, b = boxes[..., :2], boxes[..., 2:]
    ends = (a - b / 2, a + b / 2) if center_point_box else (jnp.minimum(a, b), jnp.maximum(a, b))
    overlap = np.float32(0) if iou_threshold is None else iou_threshold.reshape(())
    alive = scores == scores if score_threshold is None else scores > score_threshold.reshape(())
    in_pairs = limit >= _FEW_BOXES and scores.size * count <= _MOST_PAIRS
    select = functools.partial(_at_once if in_pairs else _greedy, overlap=overlap, limit=limit)
    kept = jax.vmap(jax.vmap(select, (None, None, 0, 0)))(*ends, scores, alive).ravel()
    kept = node.kept(kept, "boxes")
    slots = true_positions(kept >= 0, node)
    if not slots.size:
        return np.zeros((0, 3), np.int64)
    columns = slots // (classes * limit), slots // limit % classes, picked(kept, [slots])
    return jnp.stack(columns, -1).astype(np.int64)


def _greedy(
    low: Array, high: Array, scores: Array, alive: Array, overlap: Any, limit: int
) -> Array:
    """The boxes that one class keeps, best first, and then -1."""

    def step(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        n, alive, kept = state
        best = lax.argmax(alive & (scores == jnp.where(alive, scores, -np.inf).max()), 0, np.int32)
        covered = _overlapping(low, high, low[best], high[best], overlap)
        return n + 1, (alive & ~covered).at[best].set(False), kept.at[n].set(best)

    start = jnp.zeros((), np.int32), alive, jnp.full(limit, -1, np.int32)
    return lax.while_loop(lambda state: (state[0] < limit) & state[1].any(), step, start)[2]


def _at_once(
    low: Array, high: Array, scores: Array, alive: Array, overlap: Any, limit: int
) -> Array:
    """The same from all pairs: a box stays unless a better one that stays covers it.

    Each round settles at least the best box that is still open, and a few usually settle all.
    """
    order = lax.top_k(jnp.where(alive, scores, -np.inf), len(scores))[1]
    low, high, alive = (picked(x, [order]) for x in (low, high, alive))
    place = lax.iota(np.int32, len(order))
    covers = _overlapping(low[:, None], high[:, None], low, high, overlap) & (
        place < place[:, None]
    )

    def step(state: tuple[Array, Array]) -> tuple[Array, Array]:
        return state[1], alive & ~(covers & state[1]).any(1)

    stays = lax.while_loop(lambda state: (state[0] != state[1]).any(), step, (~alive, alive))[1]
    slots = jnp.where(stays, lax.cumsum(stays.astype(np.int32)) - 1, np.int32(limit))
    return jnp.full(limit, -1, np.int32).at[slots].set(order, mode="drop")


def _overlapping(low: Array, high: Array, other_low: Array, other_high: Array, most: Any) -> Array:
    """Whether the intersection over the union is above `most`."""

    def area(sides: Array) -> Array:
        return sides[..., 0] * sides[..., 1]

    height, width = (
        jnp.minimum(high[..., n], other_high[..., n]) - jnp.maximum(low[..., n], other_low[..., n])
        for n in range(2)
    )
    shared = height.clip(0) * width.clip(0)
    union = area(high - low) + area(other_high - other_low) - shared
    is_above: Array = (shared > 0) & (shared / union > most)
    return is_above
