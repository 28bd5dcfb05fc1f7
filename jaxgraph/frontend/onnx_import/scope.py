"""Run a model's nodes in order, inside a trace of JAX's."""

import zlib
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx_ir as ir
from jax import Array
from jax.extend import source_info_util

from jaxgraph.frontend.jax_import.graph_ops import graph_op
from jaxgraph.frontend.onnx_import import functions
from jaxgraph.frontend.onnx_import.ops import OPS
from jaxgraph.frontend.onnx_import.ops.registry import Declines, OnnxOp, form_of, has_kinds
from jaxgraph.frontend.onnx_import.values import Known, NeedsValue, Value, dtype_of
from jaxgraph.graph import GraphError, Tensor
from jaxgraph.graph.limits import MAX_OPS, check_size

_MOST_NODES = 10 * MAX_OPS  # with each call and each unrolled iteration counted
_MOST_NESTED = 50
# What NumPy and JAX raise for operands or attributes that do not fit.
_MISFITS = (
    *(TypeError, ValueError, LookupError, ArithmeticError, AttributeError, AssertionError),
    *(NotImplementedError, MemoryError),
)


class NodeError(GraphError):
    """One that names its node already."""


@dataclass
class Trace:
    """What all scopes of one trace share."""

    model: ir.Model
    known: Mapping[str, Known]
    kept: Mapping[str, Array]  # by name, what earlier probes have computed
    worth_keeping: dict[str, Value] = field(default_factory=dict)  # from inside nodes
    inputs: list[Value] = field(default_factory=list)
    failures: list[list[Array]] = field(default_factory=list)  # for each body that is open
    seed: Value | None = None
    nodes: int = 0

    def numbers(self, value: Value) -> Known:
        if value.numbers is not None:
            return value.numbers
        if value.refold and value.key not in self.known:
            numbers = value.refold().array
        elif value.in_body:
            raise GraphError("a shape depends on a value inside a loop or a branch")
        elif value.key in self.known:
            numbers = np.asarray(self.known[value.key], value.dtype).reshape(value.shape)
        else:
            raise NeedsValue(value)
        value.numbers = np.asarray(numbers)
        return value.numbers


@dataclass(frozen=True)
class Scope:
    """One run of a graph or a function."""

    trace: Trace
    values: ChainMap[ir.Value, Value | None]
    opsets: functions.Opsets
    attributes: Mapping[str, ir.Attr] = field(default_factory=dict)  # of the function's call
    prefix: str = ""  # of its values' keys
    depth: int = 0
    is_hidden: bool = False  # whether its nodes come from a schema, and not from the model

    def run(self, nodes: Iterable[ir.Node], outputs: Sequence[ir.Value]) -> list[Value | None]:
        if self.depth > _MOST_NESTED:
            raise GraphError(f"functions and subgraphs nest more than {_MOST_NESTED} deep")
        for node in needed(list(nodes), outputs):
            self.step(node)
        return [self.read(output) for output in outputs]

    def step(self, node: ir.Node) -> None:
        self.trace.nodes += 1
        if self.trace.nodes > _MOST_NODES:
            raise NodeError(f"the model unrolls into more than {_MOST_NODES} nodes")
        for output, value in zip(node.outputs, Call(self, node).results(), strict=False):
            self.values[output] = value
            if value and not value.key:
                value.key = f"{self.prefix}{output.name}"
                value.in_body = bool(self.trace.failures)

    def read(self, value: ir.Value | None) -> Value | None:
        if value is None or not value.name:
            return None
        if value not in self.values:
            raise GraphError(f"nothing gives {value.name!r} before it is read")
        return self.values[value]


def needed(nodes: Sequence[ir.Node], outputs: Sequence[ir.Value]) -> list[ir.Node]:
    """Exporters leave nodes that nothing reads, and these might ask for values."""
    read, found = set[ir.Value | None](outputs), []
    for node in reversed(nodes):
        if not read.isdisjoint(node.outputs):
            found.append(node)
            read.update(read_by(node))
    return found[::-1]


def read_by(node: ir.Node) -> Iterator[ir.Value | None]:
    yield from node.inputs
    for graph in functions.subgraphs([node]):
        yield from graph.outputs
        yield from (x for inner in graph for x in inner.inputs)


@dataclass(frozen=True)
class Call:
    """One run of a node. To its op it is the `Node`."""

    scope: Scope
    proto: ir.Node

    @property
    def version(self) -> int:
        return self.scope.opsets.get(functions.domain_of(self.proto), 1)

    @property
    def is_outermost(self) -> bool:
        return not self.scope.prefix

    @property
    def _key(self) -> str:
        return self.scope.prefix + next((x.name for x in self.proto.outputs if x.name), "")

    def results(self) -> list[Value | None]:
        node, arguments = self.proto, list[Value | None]()
        name = node.name or self._key
        stack = source_info_util.new_name_stack(name)
        try:
            arguments += map(self.scope.read, node.inputs)
            while arguments and arguments[-1] is None:
                arguments.pop()
            with nullcontext() if self.scope.is_hidden else source_info_util.set_name_stack(stack):
                results = self._dispatch(arguments)
            for n in range(len(results), len(node.outputs)):
                if self.wants(n):
                    raise GraphError(f"output {n} is not supported")
            return results
        except (NeedsValue, NodeError):
            raise
        except (GraphError, *_MISFITS) as error:
            if self.scope.is_hidden:
                raise
            cause, hint = getattr(error, "cause", str(error)), getattr(error, "hint", "")
            inputs = ", ".join(map(_described, arguments))
            hint = hint or (f"its inputs are {inputs}" if inputs else "")
            raise NodeError(f"node {name!r} ({node.op_type}): {cause}", hint=hint) from error

    def _dispatch(self, arguments: Sequence[Value | None]) -> list[Value | None]:
        node, domain = self.proto, functions.domain_of(self.proto)
        attributes = {
            name: self.scope.attributes.get(each.ref_attr_name or "") if each.is_ref() else each
            for name, each in node.attributes.items()
        }
        given = {name: a for name, a in attributes.items() if a is not None and a.value is not None}
        if (own := self.scope.trace.model.functions.get(node.op_identifier())) is not None:
            return self._call(own, arguments, given, self.scope.is_hidden)
        entry = OPS.get((domain, node.op_type))
        schema = functions.function_schema(domain, node.op_type, self.version)
        if entry and not (schema and entry.floats_alone and not has_kinds(arguments[0])):
            with suppress(Declines):
                return self._apply(entry, arguments, {n: _plain(x) for n, x in given.items()})
        if not schema:
            raise GraphError(f"the op {node.op_type} is not supported")
        function = functions.expansion(schema, node, given, arguments, self.version)
        return self._call(function, arguments, given, is_hidden=True)

    def _call(
        self,
        function: ir.Function,
        arguments: Sequence[Value | None],
        attributes: Mapping[str, ir.Attr],
        is_hidden: bool,
    ) -> list[Value | None]:
        values: dict[ir.Value, Value | None] = dict.fromkeys(function.inputs)
        values.update(zip(function.inputs, arguments, strict=False))
        scope = Scope(
            self.scope.trace,
            ChainMap(values, self.scope.values.maps[-1]),
            {**self.scope.opsets, **functions.opsets_of(function.opset_imports)},
            {**function.attributes, **attributes},
            f"{self._key}/",
            self.scope.depth + 1,
            is_hidden,
        )
        wanted = {n: x for n, x in enumerate(function.outputs) if self.wants(n)}
        results = dict(zip(wanted, scope.run(function, list(wanted.values())), strict=True))
        return [results.get(n) for n in range(len(function.outputs))]

    def in_numpy(self) -> Callable[..., Any] | None:
        """The node as a function of NumPy's arrays, if its op takes those."""
        node = self.proto
        if not (entry := OPS.get((functions.domain_of(node), node.op_type))):
            return None
        forms = [entry.form(n) for n in range(len(node.inputs))]
        if not (entry.folds or set(forms) == {"known"}):
            return None
        attributes = {name: _plain(each) for name, each in node.attributes.items()}
        function = partial(entry.function, **self._keywords(entry, attributes))

        def with_values(*arrays: Known | None) -> Any:
            pairs = zip(arrays, forms, strict=True)
            return function(
                *(Value(x) if form == "value" and x is not None else x for x, form in pairs)
            )

        return with_values if "value" in forms else function

    def _keywords(self, entry: OnnxOp, attributes: Mapping[str, Any]) -> dict[str, Any]:
        keywords = dict(attributes)
        for name, value in attributes.items():
            if not entry.takes(name):
                raise GraphError(f"the attribute {name} is not supported")
            if any(name == parameter.name for parameter in entry.inputs):
                is_value = form_of(entry.parameters[name]) == "value"
                keywords[name] = Value.of(np.array(value)) if is_value else np.array(value)
        if "node" in entry.parameters:
            keywords["node"] = self
        return keywords

    def _apply(
        self, entry: OnnxOp, arguments: Sequence[Value | None], attributes: Mapping[str, Any]
    ) -> list[Value | None]:
        keywords = self._keywords(entry, attributes)
        forms = [entry.form(n) for n in range(len(arguments))]
        data = [x for x, form in zip(arguments, forms, strict=True) if x and form == "traced"]
        may_fold = entry.folds and all(x.is_small for x in data)
        folds = may_fold and all(x.numbers is not None for x in data)

        def operand(value: Value | None, form: str) -> Any:
            if value is None or form == "value":
                return value
            return self.known(value) if form == "known" or folds else value.traced

        # Under `jit`, JAX would trace each of its simple functions anew at each shape.
        is_plain = entry.folds and not folds
        with np.errstate(all="ignore"), jax.disable_jit() if is_plain else nullcontext():
            returned = entry.function(*map(operand, arguments, forms), **keywords)
        listed = returned if isinstance(returned, list | tuple) else [returned]
        results = [None if x is None else Value.of(x) for x in listed]
        for value in results:
            if value and value.items is None:
                check_size(Tensor(0, dtype_of(value), value.shape))
        are_integers = all(x.dtype.kind in "ib" for x in data)
        if entry.invertible and may_fold and not folds and are_integers and results[0]:

            def refold() -> Any:
                for value in data:
                    self.known(value)
                return self._apply(entry, arguments, attributes)[0]

            results[0].refold = refold
        return results

    def wants(self, output: int) -> bool:
        value = self.proto.outputs[output] if output < len(self.proto.outputs) else None
        return value is not None and bool(value.uses() or value.is_graph_output())

    def known(self, x: Any, label: str = "") -> Known:
        trace, value = self.scope.trace, Value.of(x)
        if not value.key:
            value.key, value.in_body = f"{self._key}:{label}", bool(trace.failures)
        return trace.numbers(value)

    def kept(self, x: Array, label: str) -> Array:
        trace, key = self.scope.trace, f"{self._key}:{label}"
        if trace.failures:
            return x
        trace.worth_keeping[key] = Value.of(x)
        return trace.kept.get(key, x)

    def is_input(self, value: Value) -> bool:
        return value in self.scope.trace.inputs

    def random_key(self) -> Array:
        trace = self.scope.trace
        if trace.failures:  # so the loop is unrolled, and each iteration has a key of its own
            raise GraphError("it draws random numbers inside a loop or a branch")
        assert trace.seed
        key = jax.random.wrap_key_data(trace.seed.traced, impl="threefry2x32")
        return jax.random.fold_in(key, np.uint32(zlib.crc32(self._key.encode())))

    def checked(self, x: Any, low: int, high: int, what: str = "index") -> Any:
        x, failures = Value.of(x).array, self.scope.trace.failures
        if not dtype_of(x).is_integer:
            raise GraphError(f"an {what} must be an integer, not {x.dtype}")
        if not x.size:
            return np.zeros(x.shape, np.int32)
        if isinstance(x, np.ndarray):
            if (strays := x[(x < low) | (x > high)]).size:
                hint = f"it must lie from {low} to {high}"
                raise GraphError(f"{what} {strays[0]} is out of range", hint=hint)
            return x.astype(np.int32)
        if high < low:
            raise GraphError(f"any {what} is out of range, since the axis is empty")
        x = x.astype(np.int64) if dtype_of(x).is_foreign else x
        if not failures:
            return graph_op("CheckRange", x, min=low, max=high, what=what)
        clipped = jnp.clip(x.astype(np.int64), low, high)
        failures[-1].append(jnp.any(clipped != x))
        return clipped.astype(np.int32)

    def run(self, graph: ir.Graph, arguments: Sequence[Value | None], label: Any) -> list[Any]:
        if len(arguments) != len(graph.inputs):
            raise GraphError(f"its subgraph takes {len(graph.inputs)} inputs, not {len(arguments)}")
        outer, prefix = self.scope, f"{self._key}/{label}/"
        for name, value in zip(graph.inputs, arguments, strict=True):
            if value and not value.key:
                value.key, value.in_body = f"{prefix}{name.name}", bool(outer.trace.failures)
        values = outer.values.new_child(dict(zip(graph.inputs, arguments, strict=True)))
        scope = replace(outer, values=values, prefix=prefix, depth=outer.depth + 1)
        return scope.run(graph, graph.outputs)

    @contextmanager
    def body(self) -> Iterator[list[Array]]:
        failures = self.scope.trace.failures
        failures.append([])
        try:
            yield failures[-1]
        finally:
            failures.pop()


def _plain(attribute: ir.Attr) -> Any:
    return attribute.value.numpy() if attribute.type is ir.AttributeType.TENSOR else attribute.value


def _described(value: Value | None) -> str:
    if value is None or value.items is not None:
        return "a sequence" if value else "none"
    return f"{dtype_of(value)}{list(value.shape)}"
