"""Find the gradients of a spelt-out op, among the readers of its inner tensors."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from jaxgraph.graph import Tensor
from jaxgraph.passes.raising import samples
from jaxgraph.passes.raising.frames import Dims
from jaxgraph.passes.raising.probe import Probe, Value, Wanted
from jaxgraph.passes.raising.surroundings import FLOATS
from jaxgraph.reference import Array

_MOST_STEPS = 8  # from a cotangent to its first meeting with an inner tensor
_MOST_FAILURES = 48


@dataclass(frozen=True)
class Gradient:
    probe: Probe  # whose last run began at dy
    dy: Value | float  # a sum or a mean of the result has a number for its cotangent
    dx: Sequence[Value]  # the tensors that hold it, each maybe with a rest


def gradients(
    forward: Probe, inner: Sequence[Value], dx_of: Callable[[Array], Array], dims: Dims
) -> list[Gradient]:
    """One for each backward pass through an op whose result has `dims`.

    `dx_of` gives the gradient for x from that for the result.
    """
    found: list[Gradient] = []
    tried: set[int] = set()
    failures, whole = 0, forward.frame.dims
    for tensor, own_dims in _cotangents(forward, inner, dims, tried):
        dy = Value(tensor, forward.sample("dy", own_dims), own_dims)
        alone = Wanted(dx_of(dy.array), whole, is_gradient=True)
        # In x + f(x), the cotangent of the other use is dy itself.
        with_dy = replace(alone, array=alone.array + dy.array)
        probe = forward.run(dy, *([alone, with_dy] if own_dims == whole else [alone]))
        dx = [v if alone.is_in(v) else replace(v, rest=(*v.rest, tensor)) for v in probe.found]
        if dx:
            found.append(Gradient(probe, dy, dx))
            tried.update(value.tensor.id for value in probe.latest)
        elif (failures := failures + 1) == _MOST_FAILURES:
            break
    return found or _with_a_number(forward, inner, dx_of(np.ones_like(forward.sample("dy", dims))))


def _with_a_number(forward: Probe, inner: Sequence[Value], slope: Array) -> list[Gradient]:
    """Such a gradient is itself among the inner tensors: it is the last multiple of `slope`."""
    place = np.argmax(np.abs(slope[samples.ORDINARY]))
    for value in reversed(inner):
        if value.dims == forward.frame.dims and value.tensor.dtype in FLOATS:
            dy = value.array[samples.ORDINARY].flat[place] / slope[samples.ORDINARY].flat[place]
            if 0 < abs(dy) < np.inf and Wanted(slope * dy, value.dims).is_in(value):
                return [Gradient(forward, float(dy), [value])]
    return []


def _cotangents(
    forward: Probe, inner: Sequence[Value], dims: Dims, tried: set[int]
) -> Iterator[tuple[Tensor, Dims]]:
    """What scales an inner tensor, and then whatever that is a linear function of."""
    around, size = forward.around, forward.frame.size(dims)
    for op, tensor in forward.meetings(inner, "Multiply", "Divide"):
        for _ in range(_MOST_STEPS):
            source = around.source(tensor)
            if tensor.id in tried or source.id in tried or source.id in forward.values:
                break
            tried.add(source.id)
            if source.size == size:
                yield source, dims
            elif source.size < op.outputs[0].size == size:
                own_dims = forward.frame.project(dims, op.outputs[0].shape, tensor.shape)
                if own_dims is not None:
                    yield source, own_dims
            before = around.producer(source)
            if not before or before.kind not in forward.kinds:
                break
            if (operand := forward.unknown(before)) is None:
                break
            op, tensor = before, operand
