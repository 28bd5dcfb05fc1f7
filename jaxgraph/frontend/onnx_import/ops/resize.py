"""Resize. Each output's sources and weights are worked out in NumPy, one axis at a time."""

from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgraph.frontend.jax_import.graph_ops import graph_op
from jaxgraph.frontend.onnx_import.ops.indexing import picked
from jaxgraph.frontend.onnx_import.ops.registry import (
    Either,
    Ints,
    Node,
    chosen,
    has_kinds,
    ints,
    is_float,
    op,
)
from jaxgraph.frontend.onnx_import.values import Known, Value, lifted
from jaxgraph.graph import GraphError
from jaxgraph.ops.indexing.indices import distinct_axes
from jaxgraph.ops.interpolate import MAX_SIZE

_ROUNDINGS: dict[str, Callable[[Known], Known]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


@dataclass(frozen=True)
class _Axis:
    number: int
    source: int
    target: int
    scale: float

    def coordinates(self, mode: str, start: float = 0.0, end: float = 1.0) -> Known:
        """Where each output lies among the inputs."""
        index, last = np.arange(self.target, dtype=np.float64), self.source - 1
        centres = (index + 0.5) / self.scale - 0.5
        corners = index * last / max(self.target - 1, 1)
        cropped = corners * (end - start) if self.target > 1 else index + (end - start) * last / 2
        modes = {
            "half_pixel": centres,
            "half_pixel_symmetric": centres + (self.source - self.target / self.scale) / 2,
            "pytorch_half_pixel": centres if self.target > 1 else index,
            "align_corners": corners,
            "asymmetric": index / self.scale,
            "tf_half_pixel_for_nn": centres + 0.5,
            "tf_crop_and_resize": cropped + start * last,
        }
        found: Known = chosen("coordinate_transformation_mode", mode, modes)
        return found.round(9)  # so that a tie or a whole number is not missed by a rounding


def cubic_weights(distance: Either, a: float) -> Either:
    d = abs(distance)
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, ((d - 5) * d + 8) * d * a - 4 * a
    return near * (d <= 1) + far * ((d > 1) & (d < 2))


def _axes(
    shape: Ints, places: Ints, scales: Known | None, sizes: Known | None, policy: str
) -> list[_Axis]:
    sources = np.array([shape[n] for n in places], np.int64)
    if sizes is not None and sizes.size:
        factors, targets = sizes / sources, sizes
        policies = {"stretch": None, "not_larger": np.min, "not_smaller": np.max}
        if common := chosen("keep_aspect_ratio_policy", policy, policies):
            factors = np.full(len(places), common(factors))
            targets = np.floor(factors * sources + 0.5)
    elif scales is not None and scales.size:
        factors, targets = scales, np.floor(scales.astype(np.float32) * sources.astype(np.float32))
    else:
        raise GraphError("it needs scales or sizes")
    if not ((targets >= 0) & (targets <= MAX_SIZE)).all():
        raise GraphError(f"the output sizes {targets.tolist()} must lie from 0 to {MAX_SIZE}")
    columns = places, ints(sources), ints(targets), factors.astype(np.float64).tolist()
    return [_Axis(*each) for each in zip(*columns, strict=True)]


def _as_interpolate(x: Array, axes: list[_Axis], mode: str, where: list[Known]) -> Array | None:
    """Our own kind, if it takes each output from the same place."""
    if not has_kinds(x) or not 3 <= x.ndim <= 5 or any(axis.number < 2 for axis in axes):
        return None
    targets = {axis.number: axis.target for axis in axes}
    sizes = [targets.get(n, x.shape[n]) for n in range(2, x.ndim)]
    for name in ("half_pixel", "align_corners"):

        def agrees(axis: _Axis, wanted: Known, name: str = name) -> bool:
            if mode == "nearest":
                repeats = np.arange(axis.source).repeat(axis.target // axis.source)
                return np.array_equal(wanted, repeats)
            exact = _Axis(0, axis.source, axis.target, axis.target / axis.source)
            return np.allclose(exact.coordinates(name), wanted, rtol=0, atol=1e-8)

        if all(map(agrees, axes, where)):
            attrs = {"sizes": sizes, "coordinate_transformation_mode": name, "data_format": "NCX"}
            kind = mode if mode == "nearest" else ("linear", "bilinear", "trilinear")[x.ndim - 3]
            return graph_op("Interpolate", x, mode=kind, **attrs)  # type: ignore[arg-type]
    return None


def _along(axis: _Axis, x: Array, values: Known) -> Array:
    return lifted(values.reshape(-1, *[1] * (x.ndim - axis.number - 1)))


def _filtered(
    x: Array, axis: _Axis, where: Known, cubic_a: float | None, antialias: int, exclude_outside: int
) -> Array:
    stretch = min(axis.scale, 1.0) if antialias else 1.0
    reach = int(np.ceil((1 if cubic_a is None else 2) / stretch))
    sources = np.floor(where)[:, None] + np.arange(1 - reach, reach + 1)
    distance = (sources - where[:, None]) * stretch
    weights = (1 - abs(distance)).clip(0) if cubic_a is None else cubic_weights(distance, cubic_a)
    if exclude_outside:
        weights *= (sources >= 0) & (sources < axis.source)
    weights /= np.where(totals := weights.sum(1, keepdims=True), totals, 1)
    taps = picked(x, [sources.clip(0, axis.source - 1).astype(np.int32)], axis.number)
    factors = lifted(
        weights.astype(x.dtype).reshape(*weights.shape, *[1] * (x.ndim - axis.number - 1))
    )
    y: Array = (taps * factors).sum(axis.number + 1)
    return y


@op("Resize", "Upsample")
def resize(
    x: Array,
    roi: Value | None = None,
    scales: Known | None = None,
    sizes: Known | None = None,
    *,
    antialias: int = 0,
    axes: Ints = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    node: Node,
) -> Array:
    transformation, is_old = coordinate_transformation_mode, node.version < 11
    if is_old:  # the second input is the scales
        scales, transformation = node.known(roi) if roi else scales, "asymmetric"
    mode = chosen("mode", mode, {name: name for name in ("nearest", "linear", "cubic")})
    places = distinct_axes(axes or range(x.ndim), x.ndim)
    crops = transformation == "tf_crop_and_resize"
    boxes = node.known(roi).reshape(2, -1).T.tolist() if crops and roi else [[0, 1]] * len(places)
    given = _axes(x.shape, places, scales, sizes, keep_aspect_ratio_policy)
    if not x.size or not all(axis.target for axis in given):
        targets = {axis.number: axis.target for axis in given}
        return jnp.zeros([targets.get(n, size) for n, size in enumerate(x.shape)], x.dtype)
    pairs = [(a, a.coordinates(transformation, *box)) for a, box in zip(given, boxes, strict=True)]
    pairs = [(a, where) for a, where in pairs if not np.array_equal(where, np.arange(a.source))]
    changed, wheres = [axis for axis, _ in pairs], [where for _, where in pairs]
    if mode == "nearest":
        for n, axis in enumerate(changed):
            rounding = ("ceil" if axis.scale < 1 else "floor") if is_old else nearest_mode
            wheres[n] = chosen("nearest_mode", rounding, _ROUNDINGS)(wheres[n]).clip(
                0, axis.source - 1
            )
    is_plain = changed and not (crops or antialias or mode == "cubic")
    if is_plain and (y := _as_interpolate(x, changed, mode, wheres)) is not None:
        return y
    y = x if mode == "nearest" else x.astype(jnp.promote_types(x.dtype, np.float32))
    for axis, where in zip(changed, wheres, strict=True):
        if mode == "nearest":
            y = picked(y, [where.astype(np.int32)], axis.number)
        else:
            cubic_a = cubic_coeff_a if mode == "cubic" else None
            y = _filtered(y, axis, where, cubic_a, antialias, exclude_outside)
    for axis, where in pairs if crops else ():
        is_outside = _along(axis, y, (where < 0) | (where > axis.source - 1))
        y = jnp.where(is_outside, np.array(extrapolation_value).astype(y.dtype), y)
    if is_float(y) and not is_float(x):
        y = jnp.clip(jnp.rint(y), np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    return y.astype(x.dtype)
