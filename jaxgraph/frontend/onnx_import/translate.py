"""From a parsed model to a graph: its nodes are traced as JAX functions, and then imported."""

from collections import ChainMap, Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import onnx
import onnx_ir as ir

from jaxgraph.frontend.jax_import.entry import with_outputs
from jaxgraph.frontend.jax_import.importer import import_jaxpr
from jaxgraph.frontend.onnx_import import functions
from jaxgraph.frontend.onnx_import.ops import OPS
from jaxgraph.frontend.onnx_import.probing import run_until_asked
from jaxgraph.frontend.onnx_import.scope import Scope, Trace
from jaxgraph.frontend.onnx_import.values import Known, NeedsValue, Value, numpy_type
from jaxgraph.graph import Graph, GraphError, Shape, Tensor
from jaxgraph.graph.templates import SEED

__all__ = ["NeedsValue", "missing_ops", "to_graph"]

_OLDEST_OPSET = 7  # before it, operands broadcast by other rules


def missing_ops(model: ir.Model) -> list[str]:
    """The ops that cannot be translated, each once, with its domain if that is not ONNX's own."""
    missing, seen = set(), set()
    waiting: list[tuple[Any, functions.Opsets]] = [(model.graph, model.opset_imports)]
    while waiting:
        nodes, imports = waiting.pop()
        opsets = functions.opsets_of(imports)
        for node in (node for graph in (nodes, *functions.subgraphs(nodes)) for node in graph):
            domain, own = functions.domain_of(node), model.functions.get(node.op_identifier())
            if own is not None:
                if node.op_identifier() not in seen:
                    seen.add(node.op_identifier())
                    waiting.append((own, {**opsets, **own.opset_imports}))
            elif (domain, node.op_type) not in OPS and not functions.function_schema(
                domain, node.op_type, opsets.get(domain, 1)
            ):
                missing.add(f"{domain}.{node.op_type}".lstrip("."))
    return sorted(missing)


def to_graph(
    model: ir.Model,
    shapes: Mapping[str, Shape],
    known: Mapping[str, Known],
    kept: Sequence[Tensor],
    run: Callable[[Scope, ir.Graph], tuple[dict[str, Value], dict[str, Value]]] = run_until_asked,
) -> Graph:
    """The model at these shapes of its inputs. Its initializers are constants that carry values.

    Where a shape depends on numbers that are not in `known`, it is a probe, or raises `NeedsValue`
    if they are an input's. What earlier probes have `kept` follows the inputs.
    """
    opsets = functions.opsets_of(model.opset_imports)
    newest = onnx.defs.onnx_opset_version()
    if not _OLDEST_OPSET <= opsets.get("", newest) <= newest:
        raise GraphError(
            f"the model has opset {opsets['']}, but must have one from {_OLDEST_OPSET} to {newest}",
            hint="onnx.version_converter changes a model's opset",
        )
    graph = model.graph
    sources = dict.fromkeys([*graph.inputs, *graph.initializers.values()])
    ports = [x for x in sources if x.name in shapes or x.const_value is None]
    specs = [jax.ShapeDtypeStruct(_shape(x, shapes), _port_type(x)) for x in ports]
    kept_specs = [jax.ShapeDtypeStruct(t.shape, t.dtype.numpy) for t in kept]
    declared = [_port_type(x) for x in graph.outputs if x.type is not None]
    names, questions = list[str](), list[str]()

    def function(tracers: list[jax.Array], earlier: list[jax.Array]) -> list[jax.Array]:
        trace = Trace(model, known, {t.name: x for t, x in zip(kept, earlier, strict=True)})
        trace.inputs = [
            Value(tracer=y, key=x.name or "") for x, y in zip(ports, tracers, strict=True)
        ]
        given: dict[ir.Value, Value | None] = dict(zip(ports, trace.inputs, strict=True))
        scope = Scope(trace, ChainMap(given, dict(_initializers(model, given))), opsets)
        if SEED in graph.initializers:
            trace.seed = scope.values[graph.initializers[SEED]]
        asked, to_keep = run(scope, graph)
        if value := next((x for x in asked.values() if x in trace.inputs), None):
            raise NeedsValue(value)
        results = list((asked | to_keep).items()) or [_output(scope, x) for x in graph.outputs]
        questions.extend(asked)
        names.extend(name for name, _ in results)
        return [value.traced for _, value in results]

    with (
        jax.enable_x64(True),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        closed = jax.make_jaxpr(function)(specs, kept_specs)
        arguments = [x.name or "" for x in ports] + [t.name for t in kept]
        body = import_jaxpr(closed, arguments, scopes_alone=True)
    if not body.results:
        raise GraphError("the model has no outputs")
    if not questions and len(declared) == len(names):
        for name, dtype, result in zip(names, declared, body.results, strict=True):
            if result.dtype.numpy != dtype:
                cause = f"output {name!r} is declared as {dtype}, but is {result.dtype.numpy}"
                raise GraphError(cause)
    return replace(_without_unread_constants(with_outputs(body, names)), asked=tuple(questions))


def _output(scope: Scope, port: ir.Value) -> tuple[str, Value]:
    if (value := scope.read(port)) is None or value.items is not None:
        raise GraphError(f"the model gives no tensor {port.name!r}")
    return port.name or "", value


def _without_unread_constants(graph: Graph) -> Graph:
    """They have been folded, so a caller's value in the place of one would change nothing."""
    values = {i: array for i, array in graph.values.items() if graph.consumers[i]}
    inputs = tuple(t for t in graph.inputs if t.id in values or t.id not in graph.values)
    return replace(graph, inputs=inputs, values=values)


def _shape(port: ir.Value, shapes: Mapping[str, Shape]) -> Shape:
    if port.name is None or port.name not in shapes:
        raise GraphError(f"the shape of input {port.name!r} is unknown")
    return shapes[port.name]


def _port_type(port: ir.Value) -> Any:
    if not isinstance(port.type, ir.TensorType):
        raise GraphError(f"{port.name!r} is no tensor, as each input and output must be")
    return numpy_type(port.type.dtype)


def _initializers(
    model: ir.Model, given: Mapping[ir.Value, Any]
) -> Iterator[tuple[ir.Value, Value | None]]:
    """Of all graphs. Those of two branches may have one name, and are then told apart."""
    roots = [model.graph, *(function.graph for function in model.functions.values())]
    seen = Counter[str]()
    for graph in (each for root in roots for each in (root, *functions.subgraphs(root))):
        for name, value in graph.initializers.items():
            if value not in given and value.const_value is not None:
                seen[name] += 1
                numpy_type(value.const_value.dtype)
                name = f"{name}:{seen[name]}" if seen[name] > 1 else name
                yield value, Value.constant(name, value.const_value.numpy(), value.meta)
