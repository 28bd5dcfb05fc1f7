"""An FX graph of ATen ops at fixed shapes, compiled through ONNX, and called on tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from jaxgraph.compiler.options import Options
from jaxgraph.compiler.pytorch.splitting import IS_WEIGHT
from jaxgraph.compiler.pytorch.stand_ins import STAND_INS
from jaxgraph.compiler.pytorch.weights import Programs, is_worth_packing
from jaxgraph.frontend.onnx_import.template import model_graph
from jaxgraph.frontend.torch_import.exporting import onnx_model
from jaxgraph.frontend.torch_import.tensors import as_numpy, as_torch, is_dense, order_of
from jaxgraph.graph import GraphError, Order, Shape
from jaxgraph.graph.model import dense_strides


class Segment:
    """Its graph's ports have their axes in memory order, so that tensors cross as they lie."""

    def __init__(self, module: Any, args: Sequence[Any], options: Options) -> None:
        results = [node.meta["val"] for node in module.graph.output_node().args[0]]
        self._orders = [order_of(x) for x in args]
        examples = [
            torch.empty([x.shape[axis] for axis in order], dtype=x.dtype, device="cpu")
            for x, order in zip(args, self._orders, strict=True)
        ]
        permuted = _for_export(module, self._orders, [order_of(x) for x in results])
        graph = model_graph(onnx_model(permuted, examples, {}))
        if graph.template:
            raise GraphError("its translation has a shape that depends on the data")
        self._ids = [t.id for t in graph.inputs if t.role != "constant"]
        self._results = [
            (port.id, tuple(x.shape), _dense_strides(x), x.dtype)
            for port, x in zip(graph.outputs, results, strict=True)
        ]
        inputs = module.graph.find_nodes(op="placeholder")
        weights = [n for n, node in enumerate(inputs) if node.meta.get(IS_WEIGHT)]
        weights = [n for n in weights if is_worth_packing(args[n])]
        self._programs = Programs(graph, options, len(inputs), weights, self._arrays)

    def __call__(self, args: Sequence[Any]) -> list[Any]:
        outputs = self._programs.run(args)
        return [as_torch(np.asarray(outputs[i], order="C"), *rest) for i, *rest in self._results]

    def _arrays(self, tensors: Mapping[int, Any]) -> dict[int, Any]:
        return {self._ids[n]: as_numpy(x).transpose(self._orders[n]) for n, x in tensors.items()}


def _for_export(module: Any, inputs: Sequence[Order], outputs: Sequence[Order]) -> Any:
    """`module` between permutations, and in ops whose meaning no longer depends on strides."""
    graph, orders = torch.fx.Graph(), iter(inputs)
    copies: dict[Any, Any] = {}

    def permuted(node: Any, order: Order) -> Any:
        is_plain = list(order) == sorted(order)
        return (
            node if is_plain else graph.call_function(torch.ops.aten.permute.default, (node, order))
        )

    ports = module.graph.find_nodes(op="placeholder")
    for node, port in [(node, graph.placeholder(node.name)) for node in ports]:
        copies[node] = permuted(port, _inverse(next(orders)))
    for node in module.graph.nodes:
        if node.op == "output":
            pairs = zip(node.args[0], outputs, strict=True)
            graph.output(tuple(permuted(copies[result], order) for result, order in pairs))
        elif node.op != "placeholder":
            copy = copies[node] = graph.node_copy(node, copies.__getitem__)
            copy.meta = {key: x for key, x in node.meta.items() if key == "stack_trace"}
            copy.target = STAND_INS.get(node.target, node.target)
    return torch.fx.GraphModule(module, graph)


def _dense_strides(tensor: Any) -> Shape:
    """Its own, unless it has gaps."""
    own: Shape = tensor.stride()
    return own if is_dense(tensor) else dense_strides(tuple(tensor.shape), order_of(tensor))


def _inverse(order: Order) -> Order:
    return tuple(sorted(range(len(order)), key=order.__getitem__))
