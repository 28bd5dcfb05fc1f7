"""Maxima and sums over windows, and the gradient of the maxima."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jax.extend import core

from jaxgraph.frontend.jax_import.rules.registry import Site, float_rule
from jaxgraph.graph import DType, Shape, Tensor

_MOST_SUMMED_TAPS = 64  # a longer window is mostly a running sum, for which XLA has a better way
_FEWEST_CHANNELS = 8  # that fill the lanes of a depthwise kernel


@dataclass(frozen=True)
class _Pool:
    """An array as an image: the axes along which the window moves are its space."""

    space: slice
    channels_first: bool
    attrs: dict[str, Any]
    kernel: Shape

    def image(self, shape: Shape) -> Shape:
        before, sizes, after = (
            shape[: self.space.start],
            shape[self.space],
            shape[self.space.stop :],
        )
        if self.channels_first:
            return (math.prod(before[:-1]), before[-1], *sizes)
        return (math.prod(before), *sizes, math.prod(after))


def _pool(site: Site, x: Tensor) -> _Pool | None:
    params = site.params
    kernel, strides, pads = (params[n] for n in ("window_dimensions", "window_strides", "padding"))
    moves = [n for n in range(x.rank) if (kernel[n], strides[n], *pads[n]) != (1, 1, 0, 0)]
    is_dilated = max((*params.get("base_dilation", ()), *params.get("window_dilation", ()), 1)) > 1
    if not moves or moves[-1] - moves[0] > 2 or is_dilated or min(map(min, pads)) < 0:
        return None
    space = slice(moves[0], moves[-1] + 1)
    channels_first = space.stop == x.rank and space.start > 0
    attrs = {
        "strides": strides[space],
        "pads_begin": [low for low, _ in pads[space]],
        "pads_end": [high for _, high in pads[space]],
        "data_format": "NCX" if channels_first else "NXC",
    }
    return _Pool(space, channels_first, attrs, kernel[space])


def _apply(site: Site, pool: _Pool, kind: str, *operands: Tensor, **attrs: Any) -> Tensor:
    to = site.dtype, pool.image(site.shape)
    return site.emit.reshape(
        site.emit.op(kind, *operands, to=to, **pool.attrs, **attrs), site.shape
    )


@float_rule("reduce_window_max")
def max_pool(site: Site, x: Tensor) -> Tensor | None:
    if not (pool := _pool(site, x)):
        return None
    image = site.emit.reshape(x, pool.image(x.shape))
    return _apply(site, pool, "MaxPool", image, kernel=pool.kernel, keep_minus_inf=True)


@float_rule("select_and_scatter_add")
def max_pool_gradient(site: Site, dy: Tensor, x: Tensor) -> Tensor | None:
    if site.params["select_prim"].name != "ge" or not (pool := _pool(site, x)):
        return None
    images = [site.emit.reshape(each, pool.image(each.shape)) for each in (x, dy)]
    return _apply(site, pool, "MaxPoolBackward", *images, kernel=pool.kernel)


@float_rule("reduce_window_sum")
def sum_pool_gradient(site: Site, spread: Tensor) -> Tensor | None:
    """JAX spreads the gradient out with zeros, and sums windows of that."""
    emit, source, pool = site.emit, site.sources[0], _pool(site, spread)
    if not (pool and source and source[0].primitive.name == "pad"):
        return None
    (dy, filling), config = source[1], source[0].params["padding_config"]
    begin = [
        size - 1 - low for size, (low, _, _) in zip(pool.kernel, config[pool.space], strict=True)
    ]
    end = [
        size - 1 - high for size, (_, high, _) in zip(pool.kernel, config[pool.space], strict=True)
    ]
    strides = [gap + 1 for _, _, gap in config[pool.space]]
    others = (*config[: pool.space.start], *config[pool.space.stop :])
    is_plain = set(site.params["window_strides"]) == {1} and not np.any(site.params["padding"])
    if not is_plain or np.any(others) or emit.number(filling) != 0 or max(strides) == 1:
        return None
    if not dy.size or min(begin) < 0 or any(e <= -s for e, s in zip(end, strides, strict=True)):
        return None
    end = [max(pad, 0) for pad in end]  # the last rows may lie under no window
    pool = replace(
        pool, attrs=pool.attrs | {"strides": strides, "pads_begin": begin, "pads_end": end}
    )
    attrs = {"kernel": pool.kernel, "exclude_pad": False, "src_shape": pool.image(site.shape)}
    shares = _apply(site, pool, "AvgPoolBackward", emit.reshape(dy, pool.image(dy.shape)), **attrs)
    return emit.elementwise("Multiply", shares, emit.constant(math.prod(pool.kernel), site.dtype))


@float_rule("reduce_window_sum")
def sum_pool(site: Site, x: Tensor) -> Tensor | None:
    """An AvgPool where its division loses nothing, and else a depthwise convolution with ones."""
    if not (pool := _pool(site, x)):
        return None
    emit, taps = site.emit, math.prod(pool.kernel)
    image = emit.reshape(x, pool.image(x.shape))
    if (taps.bit_count() == 1 and x.dtype != DType.f16) or _is_divided_by(site.reader, taps):
        means = _apply(site, pool, "AvgPool", image, kernel=pool.kernel, exclude_pad=False)
        return emit.elementwise("Multiply", means, emit.constant(taps, x.dtype))
    channels = image.shape[1 if pool.channels_first else -1]
    if taps > _MOST_SUMMED_TAPS or channels < _FEWEST_CHANNELS:
        return None
    ones, dilations = emit.constant(1, x.dtype, (*pool.kernel, 1, channels)), [1] * len(pool.kernel)
    return _apply(site, pool, "Convolution", image, ones, dilations=dilations, groups=channels)


def _is_divided_by(reader: Any, number: int) -> bool:
    divisor = reader.invars[1] if reader and reader.primitive.name == "div" else None
    return isinstance(divisor, core.Literal) and np.array_equal(divisor.val, number)
