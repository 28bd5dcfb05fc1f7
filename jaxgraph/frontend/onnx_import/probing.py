"""Trace a model's own graph as far as the values at hand allow.

Where a shape depends on a computed value, the trace ends in a probe. That gives all such values
that can be found so far, since each probe costs a compile. It also gives what the rest of the model
reads of its work, which a later trace takes as inputs, so that nothing is compiled or run twice.
"""

import onnx_ir as ir

from jaxgraph.frontend.onnx_import.ops.signals import draws_anew
from jaxgraph.frontend.onnx_import.scope import Scope, needed, read_by
from jaxgraph.frontend.onnx_import.values import NeedsValue, Value

Named = dict[str, Value]


def run_until_asked(scope: Scope, graph: ir.Graph) -> tuple[Named, Named]:
    """The values that shapes are waiting for, and those to keep. Both are empty at the end."""
    trace, asked = scope.trace, Named()
    varying = {x for x, value in scope.values.maps[0].items() if value in trace.inputs}
    waiting: set[ir.Value | None] = set()  # the results of nodes that could not run
    read_later: set[ir.Value | None] = set(graph.outputs)
    ran: list[ir.Value] = []
    for node in needed(list(graph), graph.outputs):
        operands = set(read_by(node))
        if waiting.isdisjoint(operands):
            try:
                scope.step(node)
            except NeedsValue as question:
                asked[question.value.key] = question.value
            else:
                if draws_anew(node) or not varying.isdisjoint(operands):
                    results = [x for x in node.outputs if _is_traced(scope.values.get(x))]
                    _take_over(scope, results)
                    varying.update(results)
                    ran += results
                continue
        waiting.update(node.outputs)
        read_later |= operands
    if not asked:
        return {}, {}
    edge = {x.name or "": value for x in ran if x in read_later and (value := scope.values[x])}
    return asked, {
        name: value
        for name, value in (edge | trace.worth_keeping).items()
        if name not in trace.kept and name not in asked and value not in trace.inputs
    }


def _is_traced(value: Value | None) -> bool:
    return value is not None and value.numbers is None and value.tracer is not None


def _take_over(scope: Scope, results: list[ir.Value]) -> None:
    """A result that an earlier probe kept is read from there, which leaves its nodes unread."""
    for result in results:
        if result.name and result.name in scope.trace.kept and (value := scope.values[result]):
            value.tracer = scope.trace.kept[result.name]
