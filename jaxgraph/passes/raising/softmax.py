"""Raise SoftMax, LogSoftmax and LogSumExp, and their gradients."""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from jaxgraph.graph import Graph, Op, Shape, Tensor
from jaxgraph.passes.context import Context
from jaxgraph.passes.raising.drafts import Draft, Raising, Result
from jaxgraph.passes.raising.frames import Frame, without
from jaxgraph.passes.raising.gradients import Gradient, gradients
from jaxgraph.passes.raising.probe import ON_ROWS, Probe, Value, Wanted, axes
from jaxgraph.reference import Array

_KINDS = ON_ROWS | {"ReduceMax", "Exp", "Log"}


@dataclass(frozen=True)
class _Logits:
    probe: Probe
    x: Value
    mask: Value | None = None  # where x is -inf, if the program also leaves those out of its sums

    def result(self, kind: str) -> Wanted:
        frame = self.probe.frame
        shift, total = self._shift_and_total(kind)
        if kind == "LogSumExp":
            return Wanted(shift + np.log(total), frame.kept)
        if kind == "LogSoftmax":
            return Wanted(self.x.array - shift - np.log(total), frame.dims)
        return Wanted(np.exp(self.x.array - shift) / total, frame.dims, is_relative=True)

    def gradient(self, kind: str, dy: Array) -> Array:
        shift, total = self._shift_and_total(kind)
        y, row = np.exp(self.x.array - shift) / total, self.probe.frame.row
        if kind == "LogSumExp":
            dx = y * dy
        elif kind == "LogSoftmax":
            dx = dy - y * self.probe.total(dy, row)
        else:
            dx = y * (dy - self.probe.total(dy * y, row))
        return np.where(self.mask.array if self.mask else True, dx, 0)

    def _shift_and_total(self, kind: str) -> tuple[Array, Array]:
        row = self.probe.frame.row
        shift = self.x.array.max(axes(row), keepdims=True)
        if kind == "LogSumExp":
            shift = np.where(np.isfinite(shift), shift, 0)
        return shift, self.probe.total(np.exp(self.x.array - shift), row)


def raise_softmax(graph: Graph, context: Context) -> Graph:
    return Raising(graph, context, "raise_softmax").each(["Exp"], _attempt)


def _attempt(raising: Raising, exp: Op) -> None:
    """At exp(x - a row's statistic). Without that shift, large logits give other results."""
    difference = raising.producer(raising.source(exp.inputs[0]))
    if not difference or difference.kind != "Subtract":
        return
    x, shift = difference.inputs
    if x.shape != difference.outputs[0].shape or shift.size == x.size:
        return
    shift_shape = (1,) * (x.rank - shift.rank) + shift.shape
    reduced = [axis for axis, size in enumerate(x.shape) if shift_shape[axis] != size]
    frame = Frame.of(x.shape, reduced)
    probe = Probe(raising, exp, frame, _KINDS)
    if not probe.is_practical or frame.row[-1] - frame.row[0] >= len(frame.row):
        return
    first, stop = reduced[0], reduced[-1] + 1
    shape = (*x.shape[:first], math.prod(x.shape[first:stop]), *x.shape[stop:])
    logits = _Logits(probe, Value(raising.source(x), probe.sample("logits"), frame.dims))
    if not _raise(raising, logits, shape, first) and (masked := _masked(logits)):
        _raise(raising, masked, shape, first)


def _masked(logits: _Logits) -> _Logits | None:
    """As `jax.nn.softmax` has them, given `where`."""
    probe, x = logits.probe, logits.x
    select = probe.around.producer(x.tensor)
    if not select or select.kind != "Select" or probe.around.number(select.inputs[2]) != -np.inf:
        return None
    dims = probe.frame.project(x.dims, x.tensor.shape, select.inputs[0].shape)
    if dims is None:
        return None
    mask = Value(select.inputs[0], probe.sample("mask", dims) > 0, dims)
    x = replace(x, array=np.where(mask.array, x.array, -np.inf))
    return _Logits(replace(probe, values={mask.tensor.id: mask}), x, mask)


def _raise(raising: Raising, logits: _Logits, shape: Shape, axis: int) -> bool:
    goals = {kind: logits.result(kind) for kind in ("SoftMax", "LogSoftmax", "LogSumExp")}
    probe = logits.probe.run(logits.x, *goals.values())
    holders = {kind: [v for v in probe.found if goal.is_in(v)] for kind, goal in goals.items()}
    draft = Draft(raising, probe.anchor)
    x = draft.reshaped(logits.x.tensor, shape)
    # A program may need only the gradient, and then has no tensor for the result.
    for kind in sorted(goals, key=lambda kind: not holders[kind]):
        if not holders[kind] and draft.is_complete:
            break
        dims = goals[kind].dims
        dx_of = partial(logits.gradient, kind)
        backward = gradients(probe, probe.latest, dx_of, dims)
        if logits.mask and holders[kind] and not backward:
            # The rule of `jax_softmax_custom_jvp` reads the result after its mask.
            masked = probe.run(holders[kind][0])
            backward = gradients(masked, masked.latest, dx_of, dims)
        if not (holders[kind] or backward):
            continue
        y_shape = shape if dims == probe.frame.dims else without(shape, [axis])
        results = [Result(y_shape, holders[kind])]
        if kind == "LogSumExp" and backward:
            results += [Result(y_shape), Result(y_shape)]
        y, *statistics = draft.op(probe, kind, [x], results, axis=axis)
        for each in backward:
            dy = draft.spread(probe.frame, each.dy, dims, y_shape)
            dx = [Result(shape, _before_mask(each, logits.mask))]
            if kind == "LogSumExp":
                draft.op(each.probe, "Multiply", _factors(draft, x, dy, *statistics), dx)
            else:
                draft.op(each.probe, f"{kind}Backward", [dy, y], dx, axis=axis)
    return draft.commit()


def _factors(draft: Draft, x: Tensor, dy: Tensor, shift: Tensor, total: Tensor) -> list[Tensor]:
    """Those of LogSumExp's gradient. It takes the exponentials again, so none are stored."""
    weights = draft.elementwise("Exp", draft.elementwise("Subtract", x, shift))
    return [weights, draft.elementwise("Divide", dy, total)]


def _before_mask(gradient: Gradient, mask: Value | None) -> list[Value]:
    """The op may give anything where the mask then selects 0, if nothing else sees that."""
    if mask is None:
        return list(gradient.dx)
    around, values = gradient.probe.around, gradient.probe.values

    def masks(op: Op) -> bool:
        is_select = op.kind == "Select" and op.inputs[0] == mask.tensor
        return is_select and around.number(op.inputs[2]) == 0

    before = []
    for value in gradient.dx:
        op = around.graph.producers[value.tensor.id]
        dx = values[op.inputs[1].id] if masks(op) else value
        is_hidden = (
            all(map(masks, around.readers(dx.tensor))) and dx.tensor.id not in around.results
        )
        if is_hidden and dx.dims == value.dims:
            before.append(dx)
    return before
