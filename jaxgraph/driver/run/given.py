"""A case's graph for the data that the user gives it."""

from collections.abc import Sequence
from dataclasses import replace

from jaxgraph.compiler.arguments import at_shapes
from jaxgraph.driver.cases import Case, OnnxFile
from jaxgraph.driver.run.inputs import read_inputs
from jaxgraph.graph import Graph


def case_graph(case: Case, notes: list[str]) -> Graph:
    """At the shapes of the case's input files, and carrying their values in place of a fill."""
    files = case.settings.input_files
    graph = graph_for(case, files, notes)
    if not files:
        return graph
    arrays = read_inputs(graph, files)
    graph = at_shapes(graph, {t.id: arrays.get(t.id, t).shape for t in graph.inputs})
    return replace(graph, values={**graph.values, **arrays})


def graph_for(
    case: Case, files: Sequence[str], notes: list[str], for_any_values: bool = False
) -> Graph:
    """A model with open axes is traced for these files. Other graphs are left as they are.

    Unless it must hold `for_any_values`, their values may decide shapes too.
    """
    if not files or not isinstance(case.problem, OnnxFile):
        return case.graph(notes)
    model = case.problem.model()
    arrays = read_inputs(model, files) if model.template else {}
    shapes = {i: array.shape for i, array in arrays.items()}
    return case.problem.traced(model, shapes, {} if for_any_values else arrays, notes)
