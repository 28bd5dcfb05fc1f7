"""Run PyTorch's ONNX exporter, and import what it gives."""

import functools
import inspect
import logging
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass

from jaxgraph.frontend.onnx_import.template import model_graph
from jaxgraph.frontend.torch_import.messages import op_at, reason_of
from jaxgraph.frontend.torch_import.tensors import as_numpy, why_it_cannot_cross
from jaxgraph.graph import Graph, GraphError
from jaxgraph.graph.errors import blame

OPSET = 23  # the first with Attention and RMSNormalization

# With 0 or False for one of these, an op that is tagged as random draws nothing.
_SWITCHES = ("dropout_p", "dropout", "train", "training")
_exporting = threading.RLock()  # an export sets flags of PyTorch's for the whole process


def module_graph(module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Graph:
    if not isinstance(module, torch.nn.Module):
        hint = "wrap it in a module whose forward calls it"
        raise GraphError(f"expected a torch.nn.Module, not {type(module).__name__}", hint=hint)
    module = getattr(module, "_orig_mod", module)  # within what torch.compile gives
    leaves = torch.utils._pytree.tree_leaves((args, kwargs))
    examples = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    with blame(source=(source := type(module).__name__)):
        for tensor in (*examples, *module.parameters(), *module.buffers()):
            if obstacle := why_it_cannot_cross(tensor):
                raise GraphError(obstacle, hint="a graph takes dense, real tensors on the CPU")
        model = onnx_model(module, args, kwargs)
        _name_outputs(model.graph)
        graph = model_graph(model, source)
    ports = [t for t in graph.inputs if t.role != "constant"]
    values = {t.id: as_numpy(x).copy() for t, x in zip(ports, examples, strict=True)}
    return replace(graph, values={**graph.values, **values})


def onnx_model(module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> ir.Model:
    """At the shapes of these arguments. It shares no memory with the module."""
    try:
        with _exporting, _quietly(), torch.inference_mode(False), torch.no_grad():
            # Given a module, the exporter may settle for the one path that these arguments take.
            program = torch.export.export(module, tuple(args), dict(kwargs), strict=False)
            nodes = _all_nodes(program.graph_module)
            _refuse_random(nodes)
            opset = OPSET if all(map(_suits_onnx_attention, nodes)) else OPSET - 1
            exported = _exporter(opset)(program)
    except GraphError:
        raise
    except Exception as error:  # the exporter has many kinds
        hint = 'torch.compile(module, backend="jaxgraph") leaves such a part to PyTorch'
        raise GraphError(f"the export fails: {reason_of(error)}", hint=hint) from error
    model: ir.Model = exported.model
    RemoveUnusedNodesPass()(model)
    for name, value in model.graph.initializers.items():
        assert value.const_value is not None
        value.const_value = ir.Tensor(as_numpy(value.const_value.raw).copy(), name=name)
    return model


def is_random(node: Any) -> bool:
    """Whether this FX node draws from PyTorch's generator."""
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    parameters = node.target._schema.arguments
    arguments = {p.name: p.default_value for p in parameters} | dict(node.kwargs)
    arguments |= {p.name: x for p, x in zip(parameters, node.args, strict=False)}
    switches = (*_SWITCHES, "p") if "dropout" in node.target.name() else _SWITCHES
    return all(arguments.get(name) != 0 for name in switches)


@functools.cache
def _exporter(opset: int) -> Callable[..., Any]:
    """`torch.onnx.export` builds its table of ops anew each time, which takes over a second."""
    options = {"opset_version": opset, "optimize": False, "verbose": False}
    try:
        from torch.onnx._internal.exporter import _core, _registration

        registry = _registration.ONNXRegistry.from_torchlib(opset)
        inspect.signature(_core.export).bind(None, registry=registry, **options)
        return functools.partial(_core.export, registry=registry, **options)
    except (ImportError, AttributeError, TypeError):  # these are private, and differ by release
        return functools.partial(torch.onnx.export, **options)


def _all_nodes(module: Any) -> list[Any]:
    graphs = [each.graph for each in module.modules() if isinstance(each, torch.fx.GraphModule)]
    return [node for graph in graphs for node in graph.nodes]


def _suits_onnx_attention(node: Any) -> bool:
    """ONNX's op wants heads, and pads a short mask where PyTorch's repeats it."""
    if node.target is not torch.ops.aten.scaled_dot_product_attention.default:
        return True
    operands = (*node.args, *node.kwargs.values())
    query, key, value, *masks = (x.meta["val"] for x in operands if isinstance(x, torch.fx.Node))
    has_heads = query.dim() == key.dim() == value.dim() == 4
    return has_heads and all(mask.shape[-1] == key.shape[2] for mask in masks)


def _refuse_random(nodes: Sequence[Any]) -> None:
    if node := next(filter(is_random, nodes), None):
        hint = "call .eval() on the module, or pass the random numbers in as an input"
        raise GraphError(f"{op_at(node)} draws random numbers, which a graph cannot", hint=hint)


def _name_outputs(graph: ir.Graph) -> None:
    """As `from_jax` does. The exporter's own names are those of the last ops."""
    if not graph.outputs:
        raise GraphError("the module returns no tensor")
    for n, value in enumerate(list(graph.outputs)):
        copy = ir.node("Identity", [value], name="copy")
        graph.append(copy)
        port = graph.outputs[n] = copy.outputs[0]
        port.name = f"output.{n}" if len(graph.outputs) > 1 else "output"
        port.type, port.shape = value.type, value.shape


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns of its own deprecated calls, and of packages that it does not need."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
