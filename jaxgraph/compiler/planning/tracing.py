"""Trace a list of steps, or the part of it that some tensors need."""

from collections.abc import Iterable, Sequence

import jax

from jaxgraph.kernels.step import Step


def needed(steps: Sequence[Step], wanted: Iterable[int]) -> list[Step]:
    """The steps on which the wanted tensors depend, in their order."""
    missing, kept = set(wanted), []
    for step in reversed(steps):
        if any(t.id in missing for t in step.outputs):
            missing.update(t.id for t in step.inputs)
            kept.append(step)
    return kept[::-1]


def trace(steps: Iterable[Step], values: dict[int, jax.Array]) -> None:
    """Apply `steps` in turn, adding their results to `values`."""
    for step in steps:
        with jax.named_scope(step.scope):
            results = step.lower(*(values[t.id] for t in step.inputs))
        values.update(zip((t.id for t in step.outputs), results, strict=True))
