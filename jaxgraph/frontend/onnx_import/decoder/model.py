"""Find a model's growing caches, and trace it for caches of a fixed size."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from jaxgraph.frontend.onnx_import.decoder.host import PROBES, evaluator
from jaxgraph.frontend.onnx_import.decoder.tracing import (
    LENGTH,
    PAST_INPUTS,
    FixedCaches,
    is_copy,
)
from jaxgraph.frontend.onnx_import.translate import to_graph
from jaxgraph.graph import Graph, GraphError, Shape, Tensor
from jaxgraph.graph.mapped_files import require_unchanged
from jaxgraph.graph.model import DecoderStep
from jaxgraph.graph.templates import NoFixedCache
from jaxgraph.ops import storage


class OnnxDecoder:
    axes: Mapping[int, int]
    spanning: Mapping[int, int]

    def __init__(
        self,
        model: ir.Model,
        ports: Graph,
        state: Mapping[int, int],
        renumbered: Callable[[Graph], Graph],
    ) -> None:
        self._model, self._ports, self._renumbered = model, ports, renumbered
        self._state, values = state, {x.name: x for x in model.graph.inputs}
        presents = dict(zip((t.id for t in ports.outputs), model.graph.outputs, strict=True))
        axes = {
            old: _growing_axis(values[ports.tensors[old].name], presents[new])
            for new, old in state.items()
            if old in ports.axes
        }
        self.axes = {
            i: axis
            for i, axis in axes.items()
            if axis is not None and isinstance(ports.axes[i][axis], str)
        }
        others = (t for t in ports.inputs if t.id in ports.axes and t.id not in state.values())
        spans = {t.id: self._spanning_axis(t) for t in others}
        self.spanning = {i: axis for i, axis in spans.items() if axis is not None}

    def trace(self, shapes: Mapping[int, Shape]) -> DecoderStep:
        require_unchanged(self._ports.values.values())
        names = {t.id: t.name for t in self._ports.inputs}
        caches, spanning = ({names[i]: n for i, n in x.items()} for x in (self.axes, self.spanning))
        room = next(shapes[i][axis] for i, axis in self.axes.items())
        tracing = FixedCaches(caches, spanning, room)
        try:
            graph = to_graph(
                self._model, {names[i]: s for i, s in shapes.items()}, {}, (), run=tracing.run
            )
        except GraphError as error:  # the model as it is will show whether the call was at fault
            raise NoFixedCache(error.cause) from None
        graph = self._renumbered(graph)
        for old, new in ((graph.tensors[j], graph.tensors[i]) for i, j in self._state.items()):
            if new.shape != old.shape:
                raise NoFixedCache(f"output {new.name!r} is not {old.name!r} with more positions")
        feed = _feeder(tracing, {t.name: t for t in graph.inputs})
        return DecoderStep(graph, tracing.added, feed, tracing.appends_only)

    def _spanning_axis(self, tensor: Tensor) -> int | None:
        """By a name such as `past + 1` or `total_length`, or else as the last axis of a mask."""
        declared = self._ports.axes
        pasts = {declared[i][axis] for i, axis in self.axes.items()}
        for n, axis in enumerate(declared[tensor.id]):
            if isinstance(axis, str) and n:
                if "total" in axis or not pasts.isdisjoint(re.split(r"[\s+]+", axis)):
                    return n
                sharers = (t for t in self._ports.inputs if axis in declared.get(t.id, ()))
                is_own = not any(t.dtype.is_float and t is not tensor for t in sharers)
                is_mask = "mask" in tensor.name and "encoder" not in tensor.name
                if is_mask and is_own and n == tensor.rank - 1:
                    return n
        return None


def _growing_axis(past: ir.Value, present: ir.Value) -> int | None:
    """That along which `present` is `past` and something more."""
    present = _original(present)
    if (node := present.producer()) is None or past.shape is None:
        return None
    operands = [x and _original(x) for x in node.inputs]
    if node.op_type == "Concat" and len(operands) == 2 and operands[0] is past:
        return int(node.attributes["axis"].value) % len(past.shape)
    first = PAST_INPUTS.get((node.domain, node.op_type))
    if first and past in operands[first : first + 2] and len(past.shape) == 4:
        return 2 if present.index() == 1 + operands.index(past) - first else None
    return None


def _original(x: ir.Value) -> ir.Value:
    while (node := x.producer()) is not None and is_copy(node) and node.inputs[0]:
        x = node.inputs[0]
    return x


def _feeder(
    tracing: FixedCaches, inputs: Mapping[str, Tensor]
) -> Callable[[int, Mapping[int, Any]], dict[int, Any]]:
    wanted = {inputs[name]: each for name, each in tracing.host_inputs.items() if name in inputs}
    variables, length = [inputs[name] for name in tracing.read_on_host], inputs.get(LENGTH)
    assumed = tracing.recipes.assumed
    evaluate = evaluator([*(each.recipe for each in wanted.values()), *assumed, *assumed.values()])

    def feed(past: int, arrays: Mapping[int, Any]) -> dict[int, Any]:
        values = evaluate(past, {t.name: storage.on_host(arrays[t.id], t.dtype) for t in variables})
        for recipe, size in assumed.items():
            if not np.array_equal(values[recipe], values[size]):
                raise NoFixedCache(f"{recipe.name} is {values[recipe]}, and not {values[size]}")
        fed: dict[int, Any] = {length.id: np.array(past, np.int32)} if length else {}
        for tensor, (recipe, axis) in wanted.items():
            sizes = enumerate(recipe.samples[0].shape)
            expected = tuple(size + (past - PROBES[0]) * (n == axis) for n, size in sizes)
            if values[recipe].shape != expected:
                raise NoFixedCache(f"{recipe.name} does not grow with the past")
            padded = np.zeros(tensor.shape, tensor.dtype.numpy)
            padded[tuple(map(slice, expected))] = values[recipe]
            fed[tensor.id] = storage.to_storage(padded, tensor.dtype)
        return fed

    return feed
