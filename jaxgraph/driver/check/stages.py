"""Judges a program stage by stage, each from the values that the program itself gave it.

One rounding that falls the other way can spread through a quantized model, until its outputs say
nothing. It cannot spread if the reference starts again from the program's own choice.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxgraph import compiler
from jaxgraph.compiler.arguments import accept
from jaxgraph.driver.check.comparison import Comparison
from jaxgraph.driver.check.expectation import Expectation
from jaxgraph.driver.check.tolerance import Winograd
from jaxgraph.graph import Graph, Tensor
from jaxgraph.graph.editing import fresh_ids
from jaxgraph.graph.subgraphs import upstream
from jaxgraph.ops import traits_of
from jaxgraph.reference import Array


def compare_stages(
    expected: Expectation, program: compiler.Program, outputs: Mapping[int, Any], winograd: Winograd
) -> tuple[Comparison, ...]:
    """One for the result of each stage, or none if `outputs` cannot be traced to such stages."""
    inputs = {t.id: expected.inputs[t.id] for t in program.inputs}
    executable = program.executable(inputs)
    if not (edges := _edges(expected.graph, executable)):
        return ()
    arrays, _ = accept(program.graph, program.inputs, inputs)
    shown = compiler.Bound(executable.showing(edges), arrays).outputs()
    values = {i: np.asarray(array) for i, array in shown.items()}
    if any(values[i].tobytes() != np.asarray(y).tobytes() for i, y in outputs.items()):
        return ()  # showing more has changed what XLA fuses, so these are another run's values
    graph, given = _cut(expected.graph, edges, values)
    return Expectation(graph, expected.inputs | given).compare(values, winograd)


def _edges(graph: Graph, executable: compiler.Executable) -> list[Tensor]:
    """The tensors of `graph` that can be shown without a change to any kernel or rounding."""
    steps, results = executable.plan.steps, {t.id for t in graph.outputs}
    stored = {t.id for step in steps if step.code for t in (*step.inputs, *step.outputs)}
    return [
        t
        for step in steps
        for t in step.outputs
        if (op := graph.producers.get(t.id))
        and t.id not in results
        and (t.id in stored or traits_of(op).converts == "quantize")
    ]


def _cut(
    graph: Graph, edges: Sequence[Tensor], values: Mapping[int, Array]
) -> tuple[Graph, dict[int, Array]]:
    """`graph` with each edge as an output, whose readers take a new input, and those inputs."""
    _, tensor_ids = fresh_ids(graph)
    new = {t.id: replace(t, id=next(tensor_ids), name="") for t in edges}
    ops = (replace(op, inputs=tuple(new.get(t.id, t) for t in op.inputs)) for op in graph.ops)
    cut = replace(graph, ops=tuple(ops), inputs=(*graph.inputs, *new.values()), function=None)
    results = [*(graph.tensors[t.id] for t in edges), *graph.outputs]
    return upstream(cut, results), {t.id: values[i] for i, t in new.items()}
