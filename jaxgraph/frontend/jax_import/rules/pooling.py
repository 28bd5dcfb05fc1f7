"""Maxima and sums over windows, and the gradient of the maxima."""

import math
from dataclasses import dataclass
from typing import Any

from jaxgraph.frontend.jax_import.rules.registry import Site, float_rule
from jaxgraph.graph import Shape, Tensor

_MOST_SUMMED_TAPS = 64  # a longer window is mostly a running sum, for which XLA has a better way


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
def sum_pool(site: Site, x: Tensor) -> Tensor | None:
    """A depthwise convolution with ones. An AvgPool would divide, and so round, once too often."""
    if not (pool := _pool(site, x)) or math.prod(pool.kernel) > _MOST_SUMMED_TAPS:
        return None
    image = site.emit.reshape(x, pool.image(x.shape))
    channels = image.shape[1 if pool.channels_first else -1]
    ones = site.emit.constant(1, x.dtype, (*pool.kernel, 1, channels))
    dilations = [1] * len(pool.kernel)
    return _apply(site, pool, "Convolution", image, ones, dilations=dilations, groups=channels)
