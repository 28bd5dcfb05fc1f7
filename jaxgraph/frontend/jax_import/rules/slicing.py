"""Slices and pads, and the ops that go along one axis."""

import itertools
import math
from collections.abc import Mapping, Sequence

from jaxgraph.frontend.jax_import.emitter import Emitter
from jaxgraph.frontend.jax_import.rules.registry import FLOATS, VALUES, Site, rule
from jaxgraph.graph import DType, Tensor


def sliced(emit: Emitter, x: Tensor, ranges: Mapping[int, range]) -> Tensor:
    """`x` at these positions along some of its axes."""
    cuts = {axis: each for axis, each in ranges.items() if each != range(x.shape[axis])}
    shape = tuple(len(cuts[axis]) if axis in cuts else size for axis, size in enumerate(x.shape))
    if not cuts:
        return x
    if (number := emit.number(x)) is not None:
        return emit.constant(number, x.dtype, shape)
    return emit.op(
        "Slice",
        x,
        to=(x.dtype, shape),
        axes=list(cuts),
        starts=[each.start for each in cuts.values()],
        ends=[each.stop if each.stop >= 0 else -1 - x.shape[axis] for axis, each in cuts.items()],
        steps=[each.step for each in cuts.values()],
    )


@rule("slice")
def static_slice(site: Site, x: Tensor) -> Tensor:
    params = site.params
    bounds = params["start_indices"], params["limit_indices"], params["strides"] or [1] * x.rank
    return sliced(site.emit, x, dict(enumerate(map(range, *bounds))))


@rule("rev")
def reverse(site: Site, x: Tensor) -> Tensor:
    return sliced(site.emit, x, {n: range(x.shape[n])[::-1] for n in site.params["dimensions"]})


@rule("split", "unstack")
def split(site: Site, x: Tensor) -> list[Tensor]:
    """As slices, so that each reader can take in its own part."""
    emit, axis = site.emit, site.params["axis"]
    edges = itertools.accumulate(site.params.get("sizes", [1] * x.shape[axis]), initial=0)
    parts = (sliced(emit, x, {axis: range(*ends)}) for ends in itertools.pairwise(edges))
    return [emit.reshape(part, shape) for part, (_, shape) in zip(parts, site.types, strict=True)]


@rule("pad")
def pad(site: Site, x: Tensor, value: Tensor) -> Tensor | None:
    if not any(map(any, site.params["padding_config"])):
        return x
    if x.dtype not in VALUES:
        return None
    begin, end, between = zip(*site.params["padding_config"], strict=True)
    number = site.emit.number(value)
    operands = [x] if number == 0 and math.copysign(1, number) > 0 else [x, value]
    pads = {"pads_begin": begin, "pads_end": end, "pads_between": between}
    return site.emit.op("Pad", *operands, to=site.types[0], **pads)


def _free_starts(x: Tensor, sizes: Sequence[int], starts: Sequence[Tensor]) -> dict[int, Tensor]:
    """By axis. Where a box is as large as `x`, any start is clipped to 0."""
    return {axis: start for axis, start in enumerate(starts) if sizes[axis] < x.shape[axis]}


@rule("dynamic_slice")
def dynamic_slice(site: Site, x: Tensor, *starts: Tensor) -> Tensor | None:
    emit, shape = site.emit, site.shape
    free = _free_starts(x, shape, starts)
    numbers = {axis: emit.number(start) for axis, start in free.items()}
    if None not in numbers.values():
        firsts = {n: min(max(at, 0), x.shape[n] - shape[n]) for n, at in numbers.items()}
        return sliced(emit, x, {n: range(at, at + shape[n]) for n, at in firsts.items()})
    if x.dtype not in VALUES:
        return None
    attrs = {"axes": list(free), "sizes": [shape[axis] for axis in free]}
    return emit.op("DynamicSlice", x, *free.values(), to=site.types[0], **attrs)


@rule("dynamic_update_slice")
def dynamic_update_slice(site: Site, x: Tensor, update: Tensor, *starts: Tensor) -> Tensor | None:
    if not (free := _free_starts(x, update.shape, starts)):
        return update
    if x.dtype not in VALUES:
        return None
    operands = x, update, *free.values()
    return site.emit.op("DynamicUpdateSlice", *operands, to=site.types[0], axes=list(free))


@rule("top_k")
def top_k(site: Site, x: Tensor) -> Sequence[Tensor] | None:
    if x.dtype not in (*FLOATS, DType.s32, DType.s64):
        return None
    attrs = {"k": site.params["k"], "axis": site.params.get("axis", -1)}
    return site.emit.multi_op("TopK", [x], site.types, **attrs)


@rule("sort")
def sort(site: Site, x: Tensor, *others: Tensor) -> Sequence[Tensor] | None:
    """Of one array, alone or with its positions, as `argsort` and the gradient have it."""
    emit, axis = site.emit, site.params["dimension"]
    indices = [emit.producer(emit.unbroadcast(other), "GenIndex") for other in others]
    are_positions = all(
        index and index.attrs["axis"] == axis and index.outputs[0].size == x.shape[axis] > 1
        for index in indices
    )
    if x.dtype not in (*FLOATS, DType.s32) or len(others) > 1 or not are_positions:
        return None
    return emit.multi_op("Sort", [x], site.types, axis=axis)


@rule("argmax")
def arg_max(site: Site, x: Tensor, smallest: bool = False) -> Tensor | None:
    if x.dtype not in VALUES or x.dtype is DType.s64 or site.dtype is not DType.s32:
        return None
    (axis,) = site.params["axes"]
    return site.emit.op("ArgMax", x, to=site.types[0], axis=axis, smallest=smallest)


@rule("argmin")
def arg_min(site: Site, x: Tensor) -> Tensor | None:
    return arg_max(site, x, smallest=True)


@rule("cumsum")
def cumulative_sum(site: Site, x: Tensor) -> Tensor | None:
    if x.dtype not in (*FLOATS, DType.s32, DType.s64):
        return None
    attrs = {name: site.params[name] for name in ("axis", "reverse")}
    return site.emit.op("CumSum", x, to=site.types[0], **attrs)
