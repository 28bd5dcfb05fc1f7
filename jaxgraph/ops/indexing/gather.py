"""Gather and Scatter. They index as NumPy's `x[:, i, j]`, with arrays for neighbouring axes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgraph.graph import DType, GraphError, Op, Shape
from jaxgraph.ops.attributes import expect_broadcast, resolve_axis
from jaxgraph.ops.indexing.indices import INDEX_TYPES, as_s32, clipped
from jaxgraph.ops.numerics import narrow, select, widen
from jaxgraph.ops.registry import VALUES, op
from jaxgraph.ops.sizes import wants_the_same
from jaxgraph.ops.traits import Traits, no_arithmetic, row_major


@dataclass(frozen=True)
class Indexing:
    """The shapes of a Gather or a Scatter. The data's is `batch + before + indexed + after`."""

    batch: Shape  # which the indices share with the data
    before: Shape
    indexed: Shape
    after: Shape
    picks: Shape  # of the indices, behind their batch axes

    @staticmethod
    def of(node: Op) -> "Indexing":
        shape, shared = node.inputs[0].shape, node.attrs["batch_dims"]
        indices = node.inputs[2:] if "reduction" in node.attrs else node.inputs[1:]
        axis = resolve_axis(node.attrs["axis"], len(shape))
        end = axis + len(indices)
        if end > len(shape):
            raise GraphError(f"{len(indices)} indices from axis {axis} exceed rank {len(shape)}")
        try:
            common = jnp.broadcast_shapes(*(index.shape for index in indices))
        except ValueError:
            shapes = ", ".join(str(list(index.shape)) for index in indices)
            raise GraphError(f"the indices' shapes {shapes} do not broadcast") from None
        if not 0 <= shared <= min(axis, len(common)):
            raise GraphError(f"batch_dims must lie between 0 and {min(axis, len(common))}")
        expect_broadcast("the indices' batch", common[:shared], shape[:shared])
        if 0 in shape[axis:end]:
            raise GraphError(f"an indexed axis of {list(shape)} is empty")
        parts = shape[:shared], shape[shared:axis], shape[axis:end], shape[end:]
        return Indexing(*parts, common[shared:])

    @property
    def gathered(self) -> Shape:
        """The shape of a Gather's result, and of a Scatter's updates."""
        return (*self.batch, *self.before, *self.picks, *self.after)

    @property
    def dimension_numbers(self) -> tuple[tuple[int, ...], ...]:
        """The fields of JAX's numbers, which have one order for `gather` and `scatter`."""
        axis, rank = len(self.batch) + len(self.before), len(self.gathered)
        windows = (*range(len(self.batch), axis), *range(rank - len(self.after), rank))
        indexed, batch = tuple(range(axis, axis + len(self.indexed))), tuple(range(len(self.batch)))
        return windows, indexed, indexed, batch, batch

    def vectors(self, indices: Sequence[Array], from_end: bool, mode: str) -> Array:
        """The indices side by side, along a new last axis."""
        columns = []
        for index, size in zip(indices, self.indexed, strict=True):
            index = as_s32(index)
            index = select(index < 0, index + size, index) if from_end else index
            index = clipped(index, size - 1) if mode == "clip" else index
            columns.append(jnp.broadcast_to(index[..., None], (*self.batch, *self.picks, 1)))
        return lax.concatenate(columns, columns[0].ndim - 1)


def _gather_batch(node: Op, position: int) -> bool:
    looks_up_rows = node.attrs["axis"] % node.inputs[0].rank == 0
    return bool(node.attrs["batch_dims"] or looks_up_rows == (position > 0))


@op(
    "Gather",
    Traits(
        "local",
        roles=["data", "index"],
        order=row_major,
        batched=_gather_batch,
        flops=no_arithmetic,
        wants=wants_the_same,
        sign="kept",
    ),
    types={"x": VALUES, "indices": INDEX_TYPES},
    results=[VALUES],
    widens=False,
    computes_s64=True,
)
def gather(
    x: Array,
    *indices: Array,
    axis: int = 0,
    batch_dims: int = 0,
    mode: Literal["clip", "zero", "fill"] = "clip",
    from_end: bool = True,
    node: Op,
) -> Array:
    """`mode` says what an index out of range gives. Under `from_end`, -1 is the last position."""
    shapes = Indexing.of(node)
    sizes = (
        *(min(n, 1) for n in shapes.batch),
        *shapes.before,
        *(1,) * len(indices),
        *shapes.after,
    )
    return lax.gather(
        x,
        shapes.vectors(indices, from_end, mode),
        lax.GatherDimensionNumbers(*shapes.dimension_numbers),
        sizes,
        mode="clip" if mode == "clip" else "fill",
        fill_value=0 if mode == "zero" else None,
    )


def _most_updates(node: Op) -> int:
    """Of one element: all indices may be the same."""
    return 1 + math.prod(Indexing.of(node).picks) if node.attrs["reduction"] == "add" else 1


def _scatter_batch(node: Op, position: int) -> bool:
    return position == 1 or _gather_batch(node, position)


@op(
    "Scatter",
    Traits(
        "reduces",
        roles=["term", "term", "index"],
        batched=_scatter_batch,
        flops=lambda node: math.prod(Indexing.of(node).gathered) * (_most_updates(node) > 1),
        terms=_most_updates,
    ),
    types={"x": VALUES, "updates": VALUES, "indices": INDEX_TYPES},
    results=[VALUES],
    widens=False,
    computes_s64=True,
)
def scatter(
    x: Array,
    updates: Array,
    *indices: Array,
    axis: int = 0,
    batch_dims: int = 0,
    reduction: Literal["set", "add"] = "set",
    mode: Literal["drop", "clip"] = "drop",
    from_end: bool = True,
    node: Op,
) -> Array:
    """`x` with `updates` in the places that Gather would read, or added to those."""
    shapes, dtype = Indexing.of(node), node.inputs[0].dtype
    expect_broadcast("updates", updates.shape, shapes.gathered)
    if reduction == "add" and dtype is DType.boolean:
        raise GraphError("booleans cannot be added", hint="convert them to s32 first")
    if reduction == "add" and dtype.is_float:
        x, dtype = widen(x), DType.f32
    updates = jnp.broadcast_to(narrow(updates, dtype), shapes.gathered)
    vectors = shapes.vectors(indices, from_end, mode)
    if math.prod(shapes.picks) == 1 and len(shapes.batch) == x.ndim - 1 > 0:
        return _one_to_a_row(x, updates, vectors, reduction == "add")
    numbers = lax.ScatterDimensionNumbers(*shapes.dimension_numbers)
    combine = lax.scatter_add if reduction == "add" else lax.scatter
    return combine(x, vectors, updates, numbers, mode=mode)


def _one_to_a_row(x: Array, updates: Array, index: Array, adds: bool) -> Array:
    """As in the gradient of a cross-entropy. This form is elementwise, so it fuses."""
    updates, index = (each.reshape(*x.shape[:-1], 1) for each in (updates, index))
    is_picked = lax.broadcasted_iota(np.int32, x.shape, x.ndim - 1) == index
    return select(is_picked, x + updates if adds else updates, x)
