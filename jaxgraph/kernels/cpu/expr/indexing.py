"""Concatenations, pads and gathers as expressions. Like reshapes, they sink to the leaves.

A part of a concatenation is read as if it went on over the whole result, and `choose` takes it
where it holds. A gather moves each load by an offset that is itself an expression.
"""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxgraph.graph import Shape
from jaxgraph.kernels.candidate import Declined
from jaxgraph.kernels.cpu.expr.nodes import Expr, iota, literal, node

_MAX_PARTS = 4  # each vector asks every part whether it is its turn


def concatenated(parts: Sequence[Expr], axis: int) -> Expr:
    if len(parts) > _MAX_PARTS:
        raise Declined(f"it joins {len(parts)} parts")
    *starts, size = itertools.accumulate((part.shape[axis] for part in parts), initial=0)
    result = _placed(parts[0], axis, 0, size)
    for start, part in zip(starts[1:], parts[1:], strict=True):
        has_begun = iota(result.shape, axis).apply("ge", start, kind="bool")
        result = has_begun.apply("choose", result, _placed(part, axis, start, size), kind=part.kind)
    return result


def padded(x: Expr, value: Expr, pads: Sequence[tuple[int, int, int]], shape: Shape) -> Expr:
    """`pads` has three amounts for each axis: before, after and between the elements."""
    for axis, (begin, _, between) in enumerate(pads):
        period, size = between + 1, shape[axis]
        if size % period:
            raise Declined("its spread elements do not divide the padded axis")
        start, phase = divmod(begin, period)
        x = _surrounded(x, value, axis, start, size // period)
        if between:
            before, after = x.shape[: axis + 1], x.shape[axis + 1 :]
            x = _surrounded(x.reshape(*before, 1, *after), value, axis + 1, phase, period)
            x = x.reshape(*before[:-1], size, *after)
    return x


def _surrounded(x: Expr, value: Expr, axis: int, start: int, size: int) -> Expr:
    """`size` elements along `axis`: those of `x` from `start` on, and elsewhere `value`."""
    end = start + x.shape[axis]
    if start <= 0 and end >= size:
        return x.slice(axis, -start, size)
    x = _placed(x, axis, start, size)
    at = iota(x.shape, axis)
    is_inside = at.apply("ge", start, kind="bool").apply("and", at.apply("lt", end, kind="bool"))
    return is_inside.apply("choose", value.broadcast(x.shape), x, kind=x.kind)


def _placed(x: Expr, axis: int, start: int, size: int) -> Expr:
    """`x` from `start` on, along an axis of `size`. What it gives elsewhere means nothing."""
    _require_memory(x)
    shape = (*x.shape[:axis], size, *x.shape[axis + 1 :])
    return x.viewed(shape, lambda view: view.continued(axis, -start, size))


def gathered(x: Expr, indices: Expr, params: Mapping[str, Any], shape: Shape) -> Expr:
    """JAX's `gather`, with these parameters."""
    numbers, sizes = params["dimension_numbers"], params["slice_sizes"]
    picking = [axis for axis in range(len(shape)) if axis not in numbers.offset_dims]
    starts = {
        axis: indices.slice(-1, n, 1).reshape(*indices.shape[:-1]).broadcast(shape, picking)
        for n, axis in enumerate(numbers.start_index_map)
    }
    batching = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    targets = {axis: picking[own] for axis, own in batching}  # where each axis goes in the result
    sizes = [x.shape[axis] if axis in targets else size for axis, size in enumerate(sizes)]
    kept = [axis for axis in range(len(sizes)) if axis not in numbers.collapsed_slice_dims]
    targets.update(zip([n for n in kept if n not in targets], numbers.offset_dims, strict=True))

    def arranged(window: Expr) -> Expr:
        window = window.reshape(*(sizes[axis] for axis in kept))
        order = sorted(range(len(kept)), key=lambda n: targets[kept[n]])
        return window.transpose(*order).broadcast(shape, sorted(targets.values()))

    result = window_at(x, starts, sizes, shape, arranged)
    if params["mode"].name != "FILL_OR_DROP" or not starts:
        return result
    fits = (
        at.apply("eq", _clipped(at, x.shape[n] - sizes[n]), kind="bool") for n, at in starts.items()
    )
    filler = literal(params["fill_value"], x.kind, shape)
    all_fit = functools.reduce(lambda a, b: a.apply("and", b), fits)
    return all_fit.apply("select_n", filler, result, kind=x.kind)


def window_at(
    x: Expr,
    starts: Mapping[int, Expr],
    sizes: Sequence[int],
    shape: Shape,
    arranged: Callable[[Expr], Expr] = lambda window: window,
) -> Expr:
    """A box of `sizes`, whose corner is known at run time and is clipped so that the box fits.

    `arranged` gives the box the result's `shape`, which `starts` have already.
    """
    _require_memory(x)
    if any(start.kind != "int" or start.placeholders() for start in starts.values()):
        raise Declined("its indices are unsigned, or are the kernel's own results")
    room = {axis: x.shape[axis] - sizes[axis] for axis in starts}
    corner = {axis: _clipped(start, room[axis]) for axis, start in starts.items() if room[axis]}

    def moved(leaf: Expr) -> Expr:
        box = leaf
        for axis, size in enumerate(sizes):
            box = box.slice(axis, 0, size)
        box = arranged(box)
        for axis, start in corner.items():  # the slice has declined an axis with no one stride
            if stride := leaf.leaf_view.stride(axis):
                offset = start.apply("mul", stride)
                box = box.apply("add", offset) if leaf.op == "iota" else _displaced(box, offset)
        return box

    new: dict[Expr, Expr] = {}
    for each in x.nodes():
        args = tuple(new[arg] for arg in each.args)
        if each.op == "displaced":
            new[each] = _displaced(*args)
        else:
            new[each] = (
                moved(each) if each.view else node(each.op, each.kind, shape, args, each.payload)
            )
    return new[x]


def _displaced(load: Expr, offset: Expr) -> Expr:
    if load.op == "displaced":
        load, offset = load.args[0], offset.apply("add", load.args[1])
    return load.apply("displaced", offset)


def _clipped(index: Expr, largest: int) -> Expr:
    return index.apply("max", 0).apply("min", largest)


def _require_memory(x: Expr) -> None:
    if x.placeholders():
        raise Declined("it would read the kernel's own results at another place")
