"""Each op as a step that XLA compiles."""

from collections.abc import Container, Sequence

import jax

from jaxgraph.graph import FpMath, Graph, Op
from jaxgraph.kernels.step import Step
from jaxgraph.ops import lower_op, traits_of
from jaxgraph.ops.numerics import isolate_product


def xla_steps(graph: Graph, made: Container[int] = ()) -> list[Step]:
    """One for each op, unless other steps have `made` a result of it."""
    reduced: set[int] = set()  # tensors that a reduction reads, with no product in between
    steps = []
    for op in reversed(graph.ops):
        traits, is_reduced = traits_of(op), any(t.id in reduced for t in op.outputs)
        may_multiply = traits.form in ("product", "unknown")
        if not any(t.id in made for t in op.outputs):
            steps.append(_xla_step(op, graph.fpmath, isolate=may_multiply and is_reduced))
        if traits.may_reduce or (is_reduced and not traits.product):
            reduced.update(t.id for t in op.inputs)
    return steps[::-1]


def _xla_step(op: Op, fpmath: FpMath, isolate: bool) -> Step:
    def lower(*operands: jax.Array) -> Sequence[jax.Array]:
        results = lower_op(op, operands, fpmath)
        return list(map(isolate_product, results)) if isolate else results

    return Step((op,), op.inputs, op.outputs, lower, key=repr((op, isolate)))
