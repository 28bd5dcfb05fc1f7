"""Raise layer, RMS, group and batch normalization, and their gradients."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from jaxgraph.graph import DType, Graph, Op, Tensor
from jaxgraph.ops import traits_of
from jaxgraph.passes.context import Context
from jaxgraph.passes.raising import samples
from jaxgraph.passes.raising.drafts import Draft, Raising, Result
from jaxgraph.passes.raising.frames import Frame
from jaxgraph.passes.raising.gradients import Gradient, gradients
from jaxgraph.passes.raising.norm_forms import Form, forms
from jaxgraph.passes.raising.probe import ON_ROWS, Probe, Value, Wanted, axes
from jaxgraph.passes.raising.surroundings import Surroundings
from jaxgraph.reference import Array

_KINDS = ON_ROWS | {"Sqrt", "SquaredDifference"}
_MOST_GAINS = 4  # that are tried for one norm


@dataclass(frozen=True)
class _Standardized:
    """What a norm makes of the samples."""

    probe: Probe
    x: Value
    epsilon: float
    centred: bool

    def average(self, array: Array) -> Array:
        return np.asarray(array.mean(axes(self.probe.frame.row), keepdims=True))

    @cached_property
    def mean(self) -> Array:
        return self.average(self.x.array) if self.centred else np.zeros(())

    @cached_property
    def variance(self) -> Array:
        return self.average((self.x.array - self.mean) ** 2)

    @cached_property
    def y(self) -> Array:
        return np.asarray((self.x.array - self.mean) / np.sqrt(self.variance + self.epsilon))

    def gradient(self, dy: Array) -> Array:
        dx = dy - self.y * self.average(dy * self.y) - (self.average(dy) if self.centred else 0)
        return np.asarray(dx / np.sqrt(self.variance + self.epsilon))


@dataclass(frozen=True)
class _Norm:
    """A norm that is spelt out in the graph."""

    form: Form
    probe: Probe  # which has found y
    inner: Sequence[Value]
    gamma: Value | None = None
    beta: Value | None = None

    @property
    def parameters(self) -> list[Value]:
        return [value for value in (self.gamma, self.beta) if value]


def raise_norms(graph: Graph, context: Context) -> Graph:
    return Raising(graph, context, "raise_norms").each(["ReduceSum", "ReduceMean"], _attempt)


def _attempt(raising: Raising, total: Op) -> None:
    """At a sum of squares."""
    for tensor, centred in _operands(raising, total):
        if _raise(raising, total, tensor, centred):
            return


def _operands(raising: Raising, total: Op) -> Iterator[tuple[Tensor, bool]]:
    """What may be x, and whether its mean would be taken off."""
    square = raising.producer(raising.source(total.inputs[0]))
    if not square:
        return
    if square.kind == "SquaredDifference":
        yield square.inputs[0], True
    is_product = square.kind == "Multiply" and len({raising.source(t) for t in square.inputs}) == 1
    if is_product or _exponent(raising, square) == 2:
        base = square.inputs[0]
        difference = raising.producer(raising.source(base))
        if difference and difference.kind == "Subtract":
            yield difference.inputs[0], True
        yield base, True
        yield base, False


def _exponent(around: Surroundings, op: Op) -> float:
    """0, unless the op takes a fixed power."""
    if op.kind == "Pow":
        return float(op.attrs.get("beta") or around.number(op.inputs[-1]) or 0)
    return {"Square": 2, "Sqrt": 0.5}.get(op.kind, 0)


def _raise(raising: Raising, total: Op, tensor: Tensor, centred: bool) -> bool:
    shape, copies = total.inputs[0].shape, raising.copies(tensor)
    frame = Frame.of(shape, total.attrs["axes"], (t.shape for t in copies))
    blank = Probe(raising, total, frame, _KINDS, [1 / frame.size(frame.row)])
    if not (blank.is_practical and frame.row) or tensor.size != total.inputs[0].size:
        return False
    radicand = _radicand(blank.run(Value(copies[-1], blank.sample("x"), frame.dims)))
    if radicand is None or not 0 <= (epsilon := radicand.array[samples.ZEROS].flat[0]) < np.inf:
        return False
    # A later sum may take in further dims, as that over a `vmap` does.
    frame = replace(frame, row=tuple(sorted({*frame.row, *frame.others(radicand.dims)})))
    blank = replace(blank, frame=frame)
    x = Value(copies[-1], blank.sample("x"), frame.dims)
    standard = _Standardized(blank, x, float(epsilon), centred)
    plain = blank.run(x, Wanted(standard.y, frame.dims))
    possible = list(forms(frame, shape, centred=centred))
    norms = _norms(standard, plain, possible) if possible else ()
    return any(_replace(raising, standard, plain, norm) for norm in norms)


def _radicand(probe: Probe) -> Value | None:
    """What stands under the first root. Where x is 0, that is epsilon."""
    roots = (op for op in probe.ops.values() if abs(_exponent(probe.around, op)) == 0.5)
    return next((probe.values.get(op.inputs[0].id) for op in roots), None)


def _norms(standard: _Standardized, plain: Probe, possible: Sequence[Form]) -> Iterator[_Norm]:
    """With as many parameters as can be found, and then with none.

    Last come those that have no y, since only their gradient is needed.
    """
    dims, inner = plain.frame.dims, [standard.x, *plain.latest]
    gains = _parameters(plain, inner, "Multiply", "gamma", possible)
    without_y = []
    for form, gamma in itertools.islice(gains, _MOST_GAINS):
        y = standard.y * gamma.array
        scaled = plain.run(gamma, Wanted(y, dims))
        # Other layers may share gamma, so its own readers say nothing about this one.
        products = [v for v in scaled.latest if plain.around.source(v.tensor) != gamma.tensor]
        norm = _Norm(form, scaled, [*inner, *products], gamma)
        if not scaled.found:
            without_y.append(norm)
            continue
        for _, beta in _parameters(scaled, scaled.found, "Add", "beta", [form]):
            shifted = scaled.run(beta, Wanted(y + beta.array, dims))
            if standard.centred and shifted.found and not _is_read(shifted, scaled.found):
                yield replace(norm, probe=shifted, beta=beta)
        yield norm
    bare = _Norm(possible[0], plain, inner)
    if plain.found:
        yield bare
    elif plain.holders(Wanted(standard.variance, plain.frame.kept)):
        yield from (*without_y, bare)


def _is_read(probe: Probe, values: Sequence[Value]) -> bool:
    """Whether one of them is needed for anything but what the probe has found."""
    ends = {value.tensor.id for value in probe.found}
    return any(probe.around.escapes(value.tensor, probe.ops, ends) for value in values)


def _parameters(
    probe: Probe, values: Sequence[Value], kind: str, name: str, possible: Sequence[Form]
) -> Iterator[tuple[Form, Value]]:
    """The unknowns that meet `values` in an op of this kind, and vary as a form's parameters do."""
    for op, tensor in probe.meetings(values, kind):
        dims = probe.dims_of(tensor, op)
        if form := next((form for form in possible if form.channels == dims), None):
            source = probe.around.source(tensor)
            yield form, Value(source, probe.sample(name, form.channels), form.channels)


def _replace(raising: Raising, standard: _Standardized, plain: Probe, norm: _Norm) -> bool:
    form, frame, draft = norm.form, plain.frame, Draft(raising, plain.anchor)
    scale = norm.gamma.array if norm.gamma else 1.0
    backward = gradients(
        norm.probe, norm.inner, lambda dy: standard.gradient(dy * scale), frame.dims
    )
    if not (norm.probe.found or backward):
        return False

    x = draft.reshaped(standard.x.tensor, form.shape)
    affine = [draft.reshaped(value.tensor, form.parameter_shape) for value in norm.parameters]
    attrs = {**form.attrs, "epsilon": standard.epsilon}
    if form.kind in ("LayerNorm", "GroupNorm"):
        attrs["use_affine"] = bool(affine)
    if standard.centred and len(affine) == 1:
        affine.append(draft.constant(0.0, form.parameter_shape, affine[0].dtype))

    y = Result(form.shape, norm.probe.found)
    moments = _moments(standard, plain, norm) if standard.centred else []
    inputs, results, options = [x, *affine], [y], {}
    if form.kind == "BatchNormForwardTraining":
        # The program keeps its own running averages.
        inputs[1:1] = [draft.constant(0.0, form.statistic_shape)] * 2
        results += [Result(form.statistic_shape), Result(form.statistic_shape), *moments]
    elif standard.centred:
        is_kept = bool(backward) or any(_is_read(norm.probe, each.holders) for each in moments)
        results += moments if is_kept else []
        options["keep_stats"] = is_kept
    statistics = draft.op(norm.probe, form.kind, inputs, results, **attrs, **options)[1:][-2:]

    for each in backward:
        dy = draft.spread(frame, each.dy, frame.dims, form.shape)
        results = [Result(form.shape, each.dx), *_parameter_gradients(standard, norm, each)]
        draft.op(each.probe, form.backward, [x, dy, *statistics, *affine[:1]], results, **attrs)
    return draft.commit()


def _moments(standard: _Standardized, plain: Probe, norm: _Norm) -> list[Result]:
    """The op's mean and variance also serve the program's own uses, such as running averages.

    They then depend on the op's parameters, which must not depend on any norm's in turn.
    """
    around = plain.around
    start = around.position(plain.latest[0].tensor)
    is_safe = all(
        around.position(value.tensor) < start or _follows_from_inputs(around, value.tensor)
        for value in norm.parameters
    )
    wanted = (Wanted(array, plain.frame.kept) for array in (standard.mean, standard.variance))
    shape = norm.form.statistic_shape
    return [Result(shape, plain.holders(each) if is_safe else (), DType.f32) for each in wanted]


def _follows_from_inputs(around: Surroundings, tensor: Tensor, steps: int = 4) -> bool:
    """In a few steps that reduce nothing."""
    op = around.graph.producers.get(tensor.id)
    if op is None:
        return True
    if not steps or traits_of(op).may_reduce:
        return False
    return all(_follows_from_inputs(around, operand, steps - 1) for operand in op.inputs)


def _parameter_gradients(standard: _Standardized, norm: _Norm, gradient: Gradient) -> list[Result]:
    """Those for gamma and beta, as far as the program computes them."""
    probe, form, dy = gradient.probe, norm.form, gradient.dy
    summed, position = probe.frame.others(form.channels), probe.around.position
    holders: list[list[Value]] = [[], []]
    if isinstance(dy, Value) and norm.gamma:
        # An earlier tensor could feed the op's own inputs.
        start = max(position(value.tensor) for value in (standard.x, *norm.parameters))
        # With one row there is no sum, and beta's gradient is dy itself.
        products = [dy.array * standard.y, dy.array] if summed else [dy.array * standard.y]
        for found, terms in zip(holders, products, strict=False):
            wanted = Wanted(probe.total(terms, summed), form.channels, is_gradient=True)
            found += [value for value in probe.holders(wanted) if position(value.tensor) > start]
    results = [Result(form.parameter_shape, found) for found in holders[: 1 + standard.centred]]
    # With fewer outputs, a batch norm's gradient would take the statistics as constants.
    while form.kind != "BatchNormForwardTraining" and results and not results[-1].holders:
        results.pop()
    return results
