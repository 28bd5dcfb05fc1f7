"""Gathers and scatters in which each index picks one position of an axis."""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax import Array, lax

from jaxgraph.frontend.jax_import.emitter import Emitter
from jaxgraph.frontend.jax_import.rules.registry import VALUES, Site, rule
from jaxgraph.frontend.jax_import.rules.slicing import sliced
from jaxgraph.graph import DType, Shape, Tensor


@dataclass(frozen=True)
class _Numbers:
    """JAX's dimension numbers, whose fields have one order for both primitives."""

    windows: Sequence[int]  # axes of the gathered array that come from the data
    dropped: Sequence[int]  # axes of the data that it lacks
    indexed: Sequence[int]  # axes of the data, one for each column of the indices
    data_batch: Sequence[int]
    index_batch: Sequence[int]

    def window_of(self, rank: int) -> dict[int, int]:
        """For each axis of the data that the gathered array has, its place there."""
        kept = [axis for axis in range(rank) if axis not in (*self.dropped, *self.data_batch)]
        return dict(zip(kept, self.windows, strict=True))


@dataclass(frozen=True)
class _Form:
    """The operands of our op, and how its axes follow from those of JAX's."""

    data_order: list[int]
    gathered_order: list[int]
    gathered_shape: Shape
    indices: list[Tensor]
    attrs: dict[str, Any]


def _form(site: Site, x: Tensor, vectors: Tensor, gathered: Shape) -> _Form | None:
    emit, numbers = site.emit, _Numbers(*site.params["dimension_numbers"])
    window_of = numbers.window_of(x.rank)
    sizes = [gathered[window_of[axis]] if axis in window_of else 1 for axis in range(x.rank)]
    columns = dict(zip(numbers.indexed, _columns(emit, vectors), strict=True))
    # A mapped `dynamic_slice` has a start even for each axis that it takes whole.
    is_clipped = site.params["mode"].name == "CLIP"
    idle = [n for n in columns if sizes[n] > 1 and (is_clipped or emit.number(columns[n]) == 0)]
    indexed = sorted(columns.keys() - idle)
    whole = [axis for axis in range(x.rank) if axis not in (*indexed, *numbers.data_batch)]
    if not indexed or any(sizes[axis] != 1 for axis in indexed) or x.dtype not in VALUES:
        return None
    if any(sizes[axis] != x.shape[axis] for axis in whole):
        return None
    before, after = [n for n in whole if n < indexed[0]], [n for n in whole if n > indexed[0]]
    picks = [n for n in range(vectors.rank - 1) if n not in numbers.index_batch]
    index_order = [*numbers.index_batch, *picks]

    raw = {axis: _before_wrapping(emit, columns[axis], x.shape[axis]) for axis in indexed}
    from_end = None not in raw.values()
    indices = [raw[axis] or columns[axis] if from_end else columns[axis] for axis in indexed]

    place_of = [axis for axis in range(len(gathered)) if axis not in numbers.windows]
    order = [place_of[n] for n in numbers.index_batch]
    order += [window_of[n] for n in before if n in window_of] + [place_of[n] for n in picks]
    order += [window_of[n] for n in (*indexed, *after) if n in window_of]
    shape = [x.shape[n] for n in (*numbers.data_batch, *before)]
    shape += [vectors.shape[n] for n in picks] + [x.shape[n] for n in after]
    shared = len(numbers.data_batch)
    return _Form(
        [*numbers.data_batch, *before, *indexed, *after],
        order,
        tuple(shape),
        [emit.transpose(emit.reshape(i, vectors.shape[:-1]), index_order) for i in indices],
        {"axis": shared + len(before), "batch_dims": shared, "from_end": from_end},
    )


def _columns(emit: Emitter, vectors: Tensor) -> Sequence[Tensor]:
    last, count = vectors.rank - 1, vectors.shape[-1]
    concat = emit.producer(vectors, "Concat")
    if concat and concat.attrs["axis"] == last and len(concat.inputs) == count:
        return concat.inputs
    return [sliced(emit, vectors, {last: range(n, n + 1)}) for n in range(count)]


def _before_wrapping(emit: Emitter, index: Tensor, size: int) -> Tensor | None:
    """The i of `where(i < 0, i + size, i)`, as `jax.numpy` writes every index."""
    if reshape := emit.producer(index, "StaticReshape"):
        index = reshape.inputs[0]
    if not (select := emit.producer(index, "Select")):
        return None
    condition, wrapped, raw = select.inputs
    parts = (emit.producer(condition, "Less"), 0), (emit.producer(wrapped, "WrappingAdd"), size)
    fits = all(op and op.inputs[0] == raw and emit.number(op.inputs[1]) == n for op, n in parts)
    return raw if fits else None


def _gather_mode(site: Site) -> str | None:
    if site.params["mode"].name != "FILL_OR_DROP":
        return "clip"  # as XLA does with a broken promise
    filler, dtype = site.params["fill_value"], site.dtype
    if filler == 0 and math.copysign(1, filler) > 0:
        return "zero"
    if dtype.is_integer:
        limits = np.iinfo(dtype.numpy)
        return "fill" if filler == (limits.min or limits.max) else None
    return "fill" if dtype is DType.boolean or math.isnan(filler) else None


@rule("gather")
def gather(site: Site, x: Tensor, vectors: Tensor) -> Tensor | None:
    emit = site.emit
    if box := _box(site, x, vectors, site.shape):
        return emit.reshape(sliced(emit, x, box), site.shape)
    form = _form(site, x, vectors, site.shape)
    if not form or not (mode := _gather_mode(site)):
        return None
    operands = emit.transpose(x, form.data_order), *form.indices
    y = emit.op("Gather", *operands, to=(x.dtype, form.gathered_shape), mode=mode, **form.attrs)
    y = emit.reshape(y, [site.shape[axis] for axis in form.gathered_order])
    return emit.transpose(y, _inverse(form.gathered_order))


@rule("scatter")
def scatter_set(site: Site, x: Tensor, vectors: Tensor, updates: Tensor) -> Tensor | None:
    if site.params["update_jaxpr"] is not None:  # as from `.at[].apply`
        return None
    return _scatter(site, x, vectors, updates, "set")


@rule("scatter-add", "scatter_add")
def scatter_add(site: Site, x: Tensor, vectors: Tensor, updates: Tensor) -> Tensor | None:
    return None if x.dtype is DType.boolean else _scatter(site, x, vectors, updates, "add")


def _scatter(site: Site, x: Tensor, vectors: Tensor, updates: Tensor, how: str) -> Tensor | None:
    emit, form = site.emit, _form(site, x, vectors, updates.shape)
    if not form:
        box = _box(site, x, vectors, updates.shape) if x.dtype in VALUES else None
        return _updated(site, x, box, updates, how) if box else None
    is_one_box = how == "set" and vectors.rank == 1 and vectors.dtype is DType.s32
    if is_one_box and form.data_order != sorted(form.data_order) and x.dtype is not DType.s64:
        return _set_box(site, x, vectors, updates)
    x = emit.transpose(x, form.data_order)
    updates = emit.reshape(emit.transpose(updates, form.gathered_order), form.gathered_shape)
    attrs = {"reduction": how, "mode": "clip" if site.params["mode"].name == "CLIP" else "drop"}
    y = emit.op("Scatter", x, updates, *form.indices, to=(x.dtype, x.shape), **attrs, **form.attrs)
    return emit.transpose(y, _inverse(form.data_order))


def _set_box(site: Site, x: Tensor, vectors: Tensor, updates: Tensor) -> Tensor:
    """As in `cache.at[layer, :, position].set(y)`. Transposes would copy it all."""
    numbers, drops = _Numbers(*site.params["dimension_numbers"]), site.params["mode"].name != "CLIP"
    places = numbers.window_of(x.rank)
    box = [updates.shape[places[axis]] if axis in places else 1 for axis in range(x.rank)]

    def write(whole: Array, new: Array, *columns: Array) -> Array:
        starts = dict(zip(numbers.indexed, (each.reshape(()) for each in columns), strict=True))
        corner, new = [starts.get(n, np.int32(0)) for n in range(x.rank)], new.reshape(box)
        if drops:
            fits = ((at >= 0) & (at <= x.shape[n] - box[n]) for n, at in starts.items())
            old = lax.dynamic_slice(whole, corner, box, allow_negative_indices=False)
            new = lax.select(functools.reduce(operator.and_, fits), new, old)
        return lax.dynamic_update_slice(whole, new, corner, allow_negative_indices=False)

    return site.trace(write, x, updates, *_columns(site.emit, vectors))[0]


def _box(site: Site, x: Tensor, vectors: Tensor, gathered: Shape) -> dict[int, range] | None:
    """As in `x.at[2:5].set(y)`: one box, at a place that is known and in range."""
    emit, numbers = site.emit, _Numbers(*site.params["dimension_numbers"])
    if vectors.rank != 1:
        return None
    starts = dict(zip(numbers.indexed, map(emit.number, _columns(emit, vectors)), strict=True))
    sizes = {axis: gathered[place] for axis, place in numbers.window_of(x.rank).items()}
    if None in starts.values():
        return None
    box = {n: range(starts.get(n, 0), starts.get(n, 0) + sizes.get(n, 1)) for n in range(x.rank)}
    return box if all(0 <= box[n].start < box[n].stop <= x.shape[n] for n in box) else None


def _updated(site: Site, x: Tensor, box: dict[int, range], updates: Tensor, how: str) -> Tensor:
    emit = site.emit
    updates = emit.reshape(updates, [len(each) for each in box.values()])
    if how == "add":
        kind = "Add" if x.dtype.is_float else "WrappingAdd"
        updates = emit.elementwise(kind, sliced(emit, x, box), updates)
    starts = (emit.constant(each.start, DType.s32) for each in box.values())
    return emit.op("DynamicUpdateSlice", x, updates, *starts, to=site.types[0], axes=list(box))


def _inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)
