"""`--op-kind` and `--op-attrs`: swap, delete and reconfigure ops."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from jaxgraph.graph import Graph, GraphError, Op, Tensor
from jaxgraph.graph.errors import blame, suggest
from jaxgraph.graph.topology import connect
from jaxgraph.ops import definition, traits_of
from jaxgraph.ops.attributes import Floats, Ints

_DELETE = "undef"
_BOOLEANS = {"0": False, "false": False, "1": True, "true": True}
_RIVALS = {"sizes": "scales", "scales": "sizes"}  # Interpolate takes exactly one of them


def edit_ops(
    graph: Graph, kinds: Mapping[int, str], attrs: Mapping[int, Mapping[str, str]]
) -> Graph:
    """Both mappings go by op id. The result still needs `infer`."""
    for option, edits in (("--op-kind", kinds), ("--op-attrs", attrs)):
        if unknown := edits.keys() - {op.id for op in graph.ops}:
            listing = ", ".join(f"{op.id} ({op.kind})" for op in graph.ops[:20])
            raise GraphError(
                f"{option}: the graph has no op {min(unknown)}", hint=f"its ops include {listing}"
            )
    ops = []
    for op in graph.ops:
        with blame(op=op):
            if kinds.get(op.id, _DELETE) != _DELETE:
                op = _swapped(op, kinds[op.id])
            ops.append(_reconfigured(op, attrs.get(op.id, {})))
    graph = replace(graph, ops=tuple(ops))
    deleted = {op_id for op_id, kind in kinds.items() if kind == _DELETE}
    return _without(graph, deleted) if deleted else graph


def _swapped(op: Op, kind: str) -> Op:
    takes = definition(kind).attrs
    old, new = traits_of(op), traits_of(kind)
    alike = old.family == new.family and bool(old.gradient_of) == bool(new.gradient_of)
    if not alike or old.family not in ("unary", "binary"):
        raise GraphError(
            f"--op-kind cannot make it {kind}", hint="a binary op stays binary, a unary one unary"
        )
    return replace(op, kind=kind, attrs={k: v for k, v in op.attrs.items() if k in takes})


def _reconfigured(op: Op, texts: Mapping[str, str]) -> Op:
    takes, attrs = definition(op.kind).attrs, dict(op.attrs)
    for name, text in texts.items():
        if name not in takes:
            hint = suggest(name, takes) or f"it takes {', '.join(takes) or 'none'}"
            raise GraphError(f"--op-attrs: there is no attribute {name!r}", hint=hint)
        attrs[name] = takes[name].convert(name, _typed(text, takes[name].type))
        if traits_of(op).family == "interpolate" and name in _RIVALS and _RIVALS[name] not in texts:
            attrs[_RIVALS[name]] = ()
    return replace(op, attrs=attrs)


def _typed(text: str, kind: Any) -> Any:
    """`text` as a value of `kind`, or else unchanged, for the attribute itself to refuse."""
    try:
        if kind == Ints:
            return (0,) if text == "-" else tuple(map(int, text.split("x")))
        if kind == Floats:
            return tuple(map(float, text.split("x")))
        if kind is bool:
            return _BOOLEANS.get(text.lower(), text)
        return kind(text) if kind in (int, float) else text
    except ValueError:
        return text


def _without(graph: Graph, op_ids: set[int]) -> Graph:
    forwarded: dict[int, Tensor] = {}
    kept = []
    for op in graph.ops:
        if op.id in op_ids:
            source = _passed_through(graph, op)
            forwarded[op.outputs[0].id] = forwarded.get(source.id, source)
        else:
            kept.append(replace(op, inputs=tuple(forwarded.get(t.id, t) for t in op.inputs)))
    outputs = [forwarded.get(t.id, t).id for t in graph.outputs]
    if not all(tensor_id in graph.producers for tensor_id in outputs):
        raise GraphError("--op-kind deletes every op that leads to an output")
    wired = connect(
        kept, keep=outputs, input_order=[t.id for t in graph.inputs], output_order=outputs
    )
    return replace(graph, ops=wired.ops, inputs=wired.inputs, outputs=wired.outputs)


def _passed_through(graph: Graph, op: Op) -> Tensor:
    produced = [t for t in op.inputs if t.id in graph.producers]
    traits = traits_of(op)
    if traits.family == "unary" and not traits.gradient_of:
        return op.inputs[0]
    if traits.family == "binary" and len(produced) == 1:
        return produced[0]
    raise GraphError(
        "--op-kind cannot delete it",
        op=op,
        hint="it deletes a unary op, or a binary op of which just one input comes from another op",
    )
