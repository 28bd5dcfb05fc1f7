"""Change a graph as benchdnn's knobs do: shapes, layouts, attributes, kinds, types and roles."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

from jaxgraph.frontend.batch_size import batched_inputs, token_inputs
from jaxgraph.frontend.batching import resized
from jaxgraph.frontend.inference import infer
from jaxgraph.frontend.op_edits import edit_ops
from jaxgraph.graph import DType, FpMath, Graph, GraphError, Op, Order, Shape, Tensor, dense_strides
from jaxgraph.graph.errors import blame
from jaxgraph.graph.model import Property
from jaxgraph.ops import inputs_with_role, traits_of


@dataclass(frozen=True)
class ShapeSpec:
    """A new shape, a new layout (by `order` or by `strides`), or both."""

    shape: Shape | None = None
    order: Order | None = None
    strides: tuple[int, ...] | None = None

    def applied_to(self, tensor: Tensor) -> Tensor:
        shape = tensor.shape if self.shape is None else self.shape
        layout = self.strides or self.order
        if layout and len(layout) != len(shape):
            raise GraphError(
                f"the layout for tensor {tensor.id} has {len(layout)} entries, "
                f"but its shape {list(shape)} has {len(shape)}"
            )
        return replace(
            tensor, shape=shape, strides=self.strides or dense_strides(shape, self.order)
        )


@dataclass(frozen=True)
class Overrides:
    """The keys are tensor ids, or op ids for `op_attrs` and `op_kinds`."""

    mb: int = 0
    shapes: Mapping[int, ShapeSpec] = field(default_factory=dict)
    op_attrs: Mapping[int, Mapping[str, str]] = field(default_factory=dict)  # values as typed
    op_kinds: Mapping[int, str] = field(default_factory=dict)
    dtypes: DType | Mapping[int, DType] = field(default_factory=dict)
    roles: Mapping[int, Property] = field(default_factory=dict)
    fpmath: FpMath | None = None
    fit_scales: bool = False  # `apply` always fits per-channel scales; this asks for nothing else

    @property
    def reshapes(self) -> bool:
        return bool(self.mb or self.shapes or self.op_attrs)


def apply(graph: Graph, overrides: Overrides, notes: list[str]) -> Graph:
    """`graph`, which may come straight from `parse`, changed and then validated."""
    with blame(source=graph.source):
        specs = _port_specs(graph, overrides.shapes, notes)
        batched = batched_inputs(graph) if overrides.mb else ()
        if batched and not specs and token_inputs(graph):  # unlike benchdnn's, its reshapes follow
            with suppress(GraphError):
                graph = resized(infer(graph), batched, overrides.mb)
        graph = _retyped(graph, overrides.dtypes)
        _require_tensors(graph, overrides.roles, "--tensor-property")
        graph = with_tensors(
            graph, (replace(graph.tensors[i], role=role) for i, role in overrides.roles.items())
        )
        graph = with_tensors(
            graph, (specs[t.id].applied_to(t) for t in graph.inputs if t.id in specs)
        )
        graph = with_tensors(
            graph,
            (t.with_shape((overrides.mb, *t.shape[1:])) for t in graph.inputs if t.id in batched),
        )
        graph = edit_ops(graph, overrides.op_kinds, overrides.op_attrs)
        if overrides.reshapes:
            graph = _regrouped(graph, overrides)
        graph = replace(graph, ops=tuple(_with_result_shape(op, specs) for op in graph.ops))
        graph = infer(graph, fit_scales=True)
        if any(t.id in specs for t in graph.inputs):
            graph = _with_inherited_layouts(graph, specs)
        graph = with_tensors(
            graph, (_output(t, specs[t.id]) for t in graph.outputs if t.id in specs)
        )
    return replace(graph, fpmath=overrides.fpmath or graph.fpmath)


def with_tensors(graph: Graph, tensors: Iterable[Tensor]) -> Graph:
    """`graph` with each of `tensors` in place of every use of its id."""
    by_id = {tensor.id: tensor for tensor in tensors}

    def swapped(old: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple(by_id.get(tensor.id, tensor) for tensor in old)

    ops = (replace(op, inputs=swapped(op.inputs), outputs=swapped(op.outputs)) for op in graph.ops)
    return replace(
        graph, ops=tuple(ops), inputs=swapped(graph.inputs), outputs=swapped(graph.outputs)
    )


def _port_specs(
    graph: Graph, specs: Mapping[int, ShapeSpec], notes: list[str]
) -> dict[int, ShapeSpec]:
    inputs = ", ".join(f"{t.id} ({t.type})" for t in graph.inputs)
    ports = {t.id for t in (*graph.inputs, *graph.outputs)}
    known = {i: spec for i, spec in specs.items() if i in graph.tensors}
    if internal := known.keys() - ports:
        cause = f"--in-shapes: tensor {min(internal)} is internal, so its shape is inferred"
        raise GraphError(cause, hint=f"the inputs are {inputs}")
    for tensor_id in specs.keys() - known.keys():
        cause = f"--in-shapes: the graph has no tensor {tensor_id}"
        # oneDNN's own batch files list stale ids beside good ones.
        if not known:
            raise GraphError(cause, hint=f"the inputs are {inputs}")
        notes.append(f"{cause}, so that entry has no effect")
    return known


def _require_tensors(graph: Graph, ids: Iterable[int], option: str) -> None:
    if unknown := set(ids) - graph.tensors.keys():
        raise GraphError(f"{option}: the graph has no tensor {min(unknown)}")


def _retyped(graph: Graph, dtypes: DType | Mapping[int, DType]) -> Graph:
    if isinstance(dtypes, DType):
        for op in graph.ops:
            if traits_of(op).converts:
                raise GraphError(
                    f"--dt={dtypes} cannot retype a graph that converts between types",
                    op=op,
                    hint=f"name the tensors, as in --dt=0:{dtypes}+1:{dtypes}",
                )
        spared = {t.id for op in graph.ops for t in keeps_its_type(op)}
        floats = (i for i, t in graph.tensors.items() if t.dtype.is_float and i not in spared)
        dtypes = dict.fromkeys(floats, dtypes)
    _require_tensors(graph, dtypes, "--dt")
    return with_tensors(graph, (replace(graph.tensors[i], dtype=t) for i, t in dtypes.items()))


def keeps_its_type(op: Op) -> tuple[Tensor, ...]:
    """Parameters and statistics, which are f32 whatever the data is."""
    if not traits_of(op).f32_parameters:
        return ()
    parameters = inputs_with_role(op, "gain", "shift", "mean", "variance", "probability")
    return (*parameters, *op.outputs[1:])


def _regrouped(graph: Graph, overrides: Overrides) -> Graph:
    """Keep each per-group dequantization's `group_shape` and scales in step, whichever is new."""
    ops, resized = [], []
    for op in graph.ops:
        if op.attrs.get("qtype") == "per_group" and op.inputs[0].id not in graph.producers:
            source, *parameters = op.inputs
            if "group_shape" in overrides.op_attrs.get(op.id, {}):
                counts = _quotient(op, source.shape, op.attrs["group_shape"])
                unset = (t for t in parameters if t.id not in overrides.shapes)
                resized += [t.with_shape(counts) for t in unset if t.rank == source.rank]
            else:
                group_shape = _quotient(op, source.shape, parameters[0].shape)
                op = replace(op, attrs={**op.attrs, "group_shape": group_shape})
        ops.append(op)
    return with_tensors(replace(graph, ops=tuple(ops)), resized)


def _quotient(op: Op, shape: Shape, divisor: Shape) -> Shape:
    pairs = list(zip(shape, divisor, strict=False))
    if len(shape) != len(divisor) or any(part < 1 or size % part for size, part in pairs):
        raise GraphError(f"{list(divisor)} does not divide {list(shape)} into groups", op=op)
    return tuple(size // part for size, part in pairs)


def _with_result_shape(op: Op, specs: Mapping[int, ShapeSpec]) -> Op:
    """A shape given for a gradient that only an attribute can size goes into that attribute."""
    spec = specs.get(op.outputs[0].id)
    if (name := traits_of(op).shape_attribute) and spec and spec.shape:
        return replace(op, attrs={**op.attrs, name: spec.shape})
    return op


def _with_inherited_layouts(graph: Graph, specs: Mapping[int, ShapeSpec]) -> Graph:
    """Every op passes on the memory order of its first input."""
    orders: dict[int, Order | None] = {
        t.id: (t.id in specs and specs[t.id].order) or _dense_order(t) for t in graph.inputs
    }
    for op in graph.ops:
        rearranges = traits_of(op).moves and not traits_of(op).converts
        for result in op.outputs:
            inherits = op.inputs and not rearranges and result.rank == op.inputs[0].rank
            orders[result.id] = orders[op.inputs[0].id] if inherits else None
    results = (t for op in graph.ops for t in op.outputs if t.strides is not None)
    return with_tensors(
        graph, (replace(t, strides=dense_strides(t.shape, orders[t.id])) for t in results)
    )


def _dense_order(tensor: Tensor) -> Order | None:
    """None for a tensor with gaps, which oneDNN does not pass on."""
    dense = dense_strides(tensor.shape, tensor.order)
    axes = zip(tensor.shape, tensor.strides or dense, dense, strict=True)
    return tensor.order if all(size == 1 or a == b for size, a, b in axes) else None


def _output(inferred: Tensor, spec: ShapeSpec) -> Tensor:
    if spec.shape not in (None, inferred.shape):
        raise GraphError(
            f"--in-shapes gives output {inferred.id} the shape {list(spec.shape or ())}, "
            f"but its op makes {list(inferred.shape)}"
        )
    return spec.applied_to(inferred)
