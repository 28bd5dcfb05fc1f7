"""An ONNX model as a graph: traced at once if its shapes are fixed, and else for each signature."""

import itertools
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from jaxgraph.frontend.onnx_import.decoder.model import OnnxDecoder
from jaxgraph.frontend.onnx_import.ops.signals import draws_anew
from jaxgraph.frontend.onnx_import.translate import NeedsValue, missing_ops, to_graph
from jaxgraph.frontend.open_axes import shape_of, trace_at, with_dims
from jaxgraph.graph import UNKNOWN, DType, Graph, GraphError, Shape, Tensor
from jaxgraph.graph.dtypes import BY_NUMPY
from jaxgraph.graph.limits import check_size
from jaxgraph.graph.mapped_files import require_unchanged
from jaxgraph.graph.model import Axes, Decoder, Known, Property
from jaxgraph.graph.templates import SEED, NeedsInput, known_key

_TRACES_KEPT = 4  # whoever sizes a signature traces it just before a program does


def model_graph(model: ir.Model, source: str = "", dims: Mapping[str, int] | None = None) -> Graph:
    if missing := missing_ops(model):
        hint = "docs/onnx-ops.md lists what is supported"
        raise GraphError(f"it has ops that are not supported: {', '.join(missing)}", hint=hint)
    _add_seed(model)
    template = OnnxTemplate(model)
    graph = with_dims(replace(template.ports, template=template, source=source), dims or {})
    if all(t.known for t in graph.inputs):
        with suppress(NeedsInput):
            shapes = {t.id: t.shape for t in graph.inputs if t.id not in graph.values}
            if not (fixed := trace_at(graph, shapes, {})).is_probe:
                return fixed
    return graph


def _add_seed(model: ir.Model) -> None:
    bodies = [model.graph, *(function.graph for function in model.functions.values())]
    if any(draws_anew(node) for body in bodies for node in body.all_nodes()):
        zeros = ir.Tensor(np.zeros(2, np.uint32), name=SEED)
        model.graph.register_initializer(ir.val(SEED, zeros.dtype, zeros.shape, const_value=zeros))


class OnnxTemplate:
    """Tensor ids count the model's inputs, then its outputs, then its initializers."""

    def __init__(self, model: ir.Model) -> None:
        self._model, self.ports = model, _ports(model.graph)
        self._inputs = {t.name: t for t in self.ports.inputs}
        self._lock, self._traces = threading.Lock(), dict[Any, Graph]()

    def __reduce__(self) -> tuple[Any, ...]:
        """The weights travel as arrays, which a pickle holds once, and at any size."""
        weights = {self.ports.tensors[i].name: x for i, x in self.ports.values.items()}
        proto = ir.to_proto(self._model)
        for tensor in proto.graph.initializer:
            if tensor.name in weights:
                tensor.ClearField("raw_data")
        return _restored, (proto.SerializeToString(), weights)

    def trace(self, shapes: Mapping[int, Shape], known: Known, kept: Sequence[Tensor]) -> Graph:
        key = tuple(sorted(shapes.items())), known_key(known), tuple(t.name for t in kept)
        with self._lock:
            if key not in self._traces:
                self._traces[key] = self._renumbered(self._traced(shapes, known, kept))
                if len(self._traces) > _TRACES_KEPT:
                    del self._traces[next(iter(self._traces))]
            return self._traces[key]

    def decoder(self, state: Mapping[int, int]) -> Decoder | None:
        decoder = OnnxDecoder(self._model, self.ports, state, self._renumbered)
        return decoder if decoder.axes else None

    def _traced(self, shapes: Mapping[int, Shape], known: Known, kept: Sequence[Tensor]) -> Graph:
        require_unchanged(self.ports.values.values())
        ports = self.ports.tensors
        for tensor_id, shape in shapes.items():
            check_size(ports[tensor_id].with_shape(shape))
        by_name = {ports[i].name: shape for i, shape in shapes.items()}
        try:
            return to_graph(self._model, by_name, known, kept)
        except NeedsValue as needed:
            raise NeedsInput(self._inputs[needed.value.key]) from None

    def _renumbered(self, graph: Graph) -> Graph:
        outputs = () if graph.is_probe else zip(graph.outputs, self.ports.outputs, strict=True)
        ids = {tensor.id: port.id for tensor, port in outputs}
        for tensor in graph.inputs:
            port = self._inputs.get(tensor.name)
            if port and (tensor.id not in graph.values or tensor.type == port.type):
                ids[tensor.id] = port.id
        fresh = itertools.count(len(self.ports.inputs) + len(self.ports.outputs))
        ids |= {i: next(fresh) for i in graph.tensors if i not in ids}

        renumbered = {i: replace(t, id=ids[i]) for i, t in graph.tensors.items()}

        def moved(tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            return tuple([renumbered[t.id] for t in tensors])

        return replace(
            graph,
            ops=tuple(
                replace(op, inputs=moved(op.inputs), outputs=moved(op.outputs)) for op in graph.ops
            ),
            inputs=moved(graph.inputs),
            outputs=moved(graph.outputs),
            values={ids[i]: array for i, array in graph.values.items()},
        )


def _restored(content: bytes, weights: Mapping[str, Any]) -> OnnxTemplate:
    model = ir.from_proto(onnx.ModelProto.FromString(content))
    for name, array in weights.items():
        model.graph.initializers[name].const_value = ir.Tensor(array, name=name)
    return OnnxTemplate(model)


def _ports(graph: ir.Graph) -> Graph:
    """The model as it declares itself, without ops."""
    ids, inputs, outputs, axes, values = itertools.count(), [], [], {}, {}
    for value in graph.inputs:
        if value.name not in graph.initializers:
            inputs.append(_port(value, next(ids), "input"))
            if value.shape is not None:
                axes[inputs[-1].id] = _axes(value)
    outputs = [_port(value, next(ids), "output") for value in graph.outputs]
    for name, value in graph.initializers.items():
        assert value.const_value is not None
        array = value.const_value.numpy()
        if dtype := BY_NUMPY.get(array.dtype):
            inputs.append(Tensor(next(ids), dtype, array.shape, None, "constant", name))
            values[inputs[-1].id] = array
    return Graph((), tuple(inputs), tuple(outputs), values=values, axes=axes)


def _port(value: ir.Value, tensor_id: int, noun: str) -> Tensor:
    dtype: DType | None = DType.f32  # for an output that declares none; tracing finds its own
    if value.type is not None or noun == "input":
        element = value.dtype if isinstance(value.type, ir.TensorType) else None
        dtype = BY_NUMPY.get(element.numpy()) if element else None
    if dtype is None:
        raise GraphError(
            f"{noun} {value.name!r} has the type {value.type}, which no graph takes",
            hint="a model's ports must be tensors of numbers",
        )
    shape = UNKNOWN if value.shape is None else shape_of(_axes(value))
    role: Property = "variable" if noun == "input" else "undef"
    return Tensor(tensor_id, dtype, shape, None, role, value.name or "")


def _axes(value: ir.Value) -> Axes:
    """An open axis without a name is called after its place, as in `image:0`."""
    axes: list[int | str] = []
    for n, dim in enumerate(value.shape or ()):
        size = dim if isinstance(dim, int) else dim.value
        is_anonymous = size is None or size in ("", "?") or str(size).startswith("-")
        axes.append(f"{value.name}:{n}" if is_anonymous or size is None else size)
    return tuple(axes)
