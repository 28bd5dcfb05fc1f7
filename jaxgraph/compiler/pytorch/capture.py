"""From a graph that Dynamo captured to functional graphs of ATen ops, each at fixed shapes.

AOTAutograd does the first half. Around what we compile, it writes mutated inputs back, rebuilds
outputs that alias inputs, and unwraps tensor subclasses.
"""

import threading
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import RestartAnalysis
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import _disable_current_modes

from jaxgraph.compiler.options import Options
from jaxgraph.compiler.pytorch import notices
from jaxgraph.compiler.pytorch.fallback import divided
from jaxgraph.compiler.pytorch.splitting import IS_WEIGHT
from jaxgraph.compiler.pytorch.support import has_fixed_shape
from jaxgraph.frontend.torch_import.messages import graph_at, reason_of

Function = Callable[..., Any]
_NEEDS_GRADIENTS = "it needs gradients; for inference, call it under torch.no_grad()"


def compile_captured(module: Any, examples: Sequence[Any], options: Options) -> Function:
    part = graph_at(module.graph.nodes)

    def left_to_pytorch(graph: Any, _: Any = None, reason: str = _NEEDS_GRADIENTS) -> Function:
        notices.tell(part, reason)
        forward: Function = graph.forward
        return forward

    results = (x.meta.get("example_value") for x in module.graph.output_node().all_input_nodes)
    if any(getattr(result, "grad_fn", None) for result in results):
        return left_to_pytorch(module)  # as it is, since AOTAutograd has no second derivatives
    backend = aot_autograd(
        inference_compiler=partial(_compile_functional, options=options, part=part),
        fw_compiler=lambda graph, _: make_boxed_func(left_to_pytorch(graph)),
    )
    try:
        compiled: Function = backend(module, examples)
    except (RestartAnalysis, notices.FallbackWarning):
        raise
    except Exception as error:
        return left_to_pytorch(module, reason=reason_of(error))
    return compiled


def _compile_functional(module: Any, _: Any, options: Options, part: str) -> Any:
    facts = torch._guards.TracingContext.get().fw_metadata
    inputs = module.graph.find_nodes(op="placeholder")
    mutated = {n + len(facts.tokens) for n, x in enumerate(facts.input_info) if x.mutates_data}
    weights = set(facts.static_input_indices) - mutated  # parameters and buffers
    for position, node in enumerate(inputs):
        node.meta[IS_WEIGHT] = position in weights
    if all(has_fixed_shape(node.meta.get("val")) for node in inputs):
        return make_boxed_func(divided(module, options))
    return make_boxed_func(_BySignature(module, options, part).run)


class _BySignature:
    """A graph with dynamic shapes or numbers, which is traced again at each that it meets."""

    def __init__(self, module: Any, options: Options, part: str) -> None:
        self._module, self._options, self._part = module, options, part
        self._compiled: dict[Hashable, Function] = {}
        self._lock = threading.Lock()

    def run(self, *args: Any) -> Any:
        signature = tuple((x.shape, x.stride()) if isinstance(x, torch.Tensor) else x for x in args)
        with self._lock:
            function = self._compiled.get(signature) or self._compile(signature, args)
        return function(*args)

    def _compile(self, signature: Hashable, args: Sequence[Any]) -> Function:
        function: Function = self._module.forward
        if len(self._compiled) >= (limit := torch._dynamo.config.recompile_limit):
            reason = f"it has met {limit} already, which is torch._dynamo.config.recompile_limit"
            notices.tell(f"further shapes of {self._part}", reason)
            return function
        try:
            fixed = self._traced_at(args)
        except Exception as error:
            notices.tell(self._part, reason_of(error))
        else:
            function = divided(fixed, self._options)
        self._compiled[signature] = function
        return function

    def _traced_at(self, args: Sequence[Any]) -> Any:
        run = torch.fx.Interpreter(self._module).run
        with _disable_current_modes(), torch.fx.traceback.preserve_node_meta():
            fixed = make_fx(run, tracing_mode="fake", _allow_non_fake_inputs=True)(*args)
        inputs = (each.graph.find_nodes(op="placeholder") for each in (self._module, fixed))
        for old, new in zip(*inputs, strict=True):
            new.meta[IS_WEIGHT] = old.meta[IS_WEIGHT]
        return fixed
