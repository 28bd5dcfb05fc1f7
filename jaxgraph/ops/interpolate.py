"""Interpolate and its transpose. Source positions are worked out on the host, in integers."""

import math
from typing import Any, Literal

import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

from jaxgraph.graph import GraphError, Op, Shape
from jaxgraph.ops.adjoint import adjoint
from jaxgraph.ops.attributes import Attribute, DataFormat, Floats, Ints, spatial_axes
from jaxgraph.ops.registry import INDICES, op
from jaxgraph.ops.sizes import wants_the_same
from jaxgraph.ops.traits import Traits, first_two_inputs

MAX_SIZE = 2**24  # along an axis, whose table of sources is worked out whole

_Source = tuple[NDArray[np.int32], NDArray[Any]]

_ATTRS = {
    "mode": Attribute(Literal["nearest", "linear", "bilinear", "trilinear"], required=True),
    "coordinate_transformation_mode": Attribute(
        Literal["half_pixel", "align_corners"], "half_pixel"
    ),
    "sizes": Attribute(Ints, ()),
    "scales": Attribute(Floats, ()),
    "data_format": Attribute(DataFormat, "NXC"),
}


def _output_sizes(node: Op, source: Shape) -> Shape:
    sizes, scales = node.attrs["sizes"], node.attrs["scales"]
    if bool(sizes) == bool(scales):
        raise GraphError("exactly one of sizes and scales must be given")
    if len(sizes or scales) != len(source):
        name = "sizes" if sizes else "scales"
        raise GraphError(f"{name} needs one entry for each of the {len(source)} spatial axes")
    with np.errstate(over="ignore", invalid="ignore"):
        wanted = sizes or (np.array(source, np.float32) * np.array(scales, np.float32)).tolist()
    if not all(0 <= size <= MAX_SIZE for size in wanted):
        raise GraphError(f"the output sizes {list(wanted)} must lie from 0 to {MAX_SIZE}")
    if 0 in source and min(wanted) >= 1:
        raise GraphError("there is nothing to interpolate along an axis of size 0")
    return tuple(int(size) for size in wanted)


def _coordinates(node: Op, source: int, target: int) -> tuple[NDArray[np.int64], int]:
    """Where each output lies among the inputs, as numerators and their common denominator."""
    index = np.arange(target, dtype=np.int64)
    if node.attrs["coordinate_transformation_mode"] == "align_corners":
        numerators, denominator = index * (source - 1), max(target - 1, 1)
    else:
        numerators, denominator = (2 * index + 1) * source - target, 2 * target
    return numerators.clip(0, (source - 1) * denominator), denominator


def sources_along(node: Op, source: int, target: int) -> list[_Source]:
    """What each output takes along one axis: one or two inputs, each with its weight."""
    ones = np.ones(target, np.float32)
    if source == target:
        return [(np.arange(target, dtype=np.int32), ones)]
    numerators, denominator = _coordinates(node, source, target)
    below, rest = np.divmod(numerators, denominator)
    if node.attrs["mode"] == "nearest":
        return [((below + (2 * rest >= denominator)).astype(np.int32), ones)]
    weight = (rest / denominator).astype(np.float32)
    return [
        (below.astype(np.int32), ones - weight),
        ((below + (rest > 0)).astype(np.int32), weight),
    ]


def _weighted(x: Array, axis: int, inputs: NDArray[np.int32], weights: NDArray[Any]) -> Array:
    taken = x.at[*(slice(None),) * axis, inputs].get(
        mode="promise_in_bounds", indices_are_sorted=True
    )
    others = [other for other in range(x.ndim) if other != axis]
    return taken if (weights == 1).all() else taken * lax.expand_dims(weights, others)


@op(
    "Interpolate",
    Traits("local", "interpolate", roles=["data", "shape"], wants=wants_the_same, sign="kept"),
    types={"sizes_input": INDICES},
    attrs=_ATTRS,
)
def interpolate(x: Array, sizes_input: Array | None = None, *, node: Op) -> Array:
    axes = spatial_axes(x.ndim, node.attrs["data_format"])
    sizes = _output_sizes(node, tuple(x.shape[axis] for axis in axes))
    for axis, size in zip(axes, sizes, strict=True):
        if size != x.shape[axis]:
            terms = [_weighted(x, axis, *each) for each in sources_along(node, x.shape[axis], size)]
            x = sum(terms[1:], terms[0])
    return x


def _readers_per_source(node: Op) -> int:
    """Each output of the forward op reads up to two sources along each spatial axis."""
    x, dy = node.inputs[:2]
    return math.ceil(dy.size / x.size) << (x.rank - 2)


@op(
    "InterpolateBackward",
    Traits(
        "reduces",
        "interpolate",
        gradient_of="Interpolate",
        roles=["data", "gradient", "shape"],
        batched=first_two_inputs,
        terms=_readers_per_source,
    ),
    types={"sizes_input": INDICES},
    attrs=_ATTRS,
)
def interpolate_backward(
    x: Array, dy: Array, sizes_input: Array | None = None, *, node: Op
) -> Array:
    return adjoint(lambda x: interpolate(x, node=node), x.shape, dy)
