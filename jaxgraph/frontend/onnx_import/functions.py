"""Nodes that stand for other nodes: a model's own functions, and those in ONNX's schemas."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import onnx
import onnx_ir as ir

from jaxgraph.frontend.onnx_import.values import Value
from jaxgraph.graph import GraphError

Opsets = Mapping[str, int]

_RANDOM = {"Bernoulli"}  # sampling is not supported


def domain_of(node: ir.Node) -> str:
    return "" if node.domain == "ai.onnx" else node.domain


def opsets_of(imports: Opsets) -> dict[str, int]:
    return {"" if domain == "ai.onnx" else domain: n for domain, n in imports.items()}


def subgraphs(nodes: Iterable[ir.Node]) -> Iterator[ir.Graph]:
    """At any depth."""
    for node in nodes:
        for attribute in node.attributes.values():
            if attribute.type is ir.AttributeType.GRAPH and not attribute.is_ref():
                yield attribute.value
                yield from subgraphs(attribute.value)


@functools.lru_cache(maxsize=1024)
def function_schema(domain: str, op_type: str, version: int) -> Any:
    """The op's schema if ONNX defines it by a function, or else None."""
    try:
        schema: Any = onnx.defs.get_schema(op_type, version, domain)
    except (onnx.defs.SchemaError, TypeError):
        return None
    has_function = schema.has_function or schema.has_context_dependent_function
    return schema if has_function and op_type not in _RANDOM else None


def expansion(
    schema: Any,
    node: ir.Node,
    attributes: Mapping[str, ir.Attr],
    arguments: Sequence[Value | None],
    version: int,
) -> ir.Function:
    """The schema's function for this node, with the schema's defaults as its own."""
    versions = schema.function_opset_versions or schema.context_dependent_function_opset_versions
    version = max((n for n in versions if n <= version), default=min(versions))
    if schema.function_opset_versions:
        text = schema.get_function_with_opset_version(version)
    else:
        inputs = ["" if x is None else f"input{n}" for n, x in enumerate(arguments)]
        outputs = [f"output{n}" if x.name else "" for n, x in enumerate(node.outputs)]
        call = onnx.helper.make_node(node.op_type, inputs, outputs, domain=node.domain)
        for name, attribute in attributes.items():
            call.attribute.append(ir.serde.serialize_attribute(attribute))
            call.attribute[-1].name = name
        types = [_type(x).SerializeToString() for x in arguments]
        text = schema.get_context_dependent_function_with_opset_version(
            version, call.SerializeToString(), types
        )
    proto = onnx.FunctionProto.FromString(text)
    if not proto.node:
        raise GraphError("ONNX defines no result for these inputs and attributes")
    made = {name for each in proto.node for name in each.output}
    proto.input.extend(name for name in proto.output if name not in made)  # so they are absent
    del proto.attribute[:]
    defaults = (attribute.default_value for attribute in schema.attributes.values())
    proto.attribute_proto.extend(default for default in defaults if default.name)
    return ir.serde.deserialize_function(proto)


def _type(value: Value | None) -> onnx.TypeProto:
    if value is None:
        return onnx.TypeProto()
    if value.items is not None:
        return onnx.helper.make_sequence_type_proto(_type(next(iter(value.items), None)))
    return onnx.helper.make_tensor_type_proto(ir.DataType.from_numpy(value.dtype), value.shape)
