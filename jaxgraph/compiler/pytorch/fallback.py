"""Compile what can be compiled of an FX graph at fixed shapes, and leave the rest to PyTorch.

There is no list of supported ops. A segment is tried on its first real inputs, and must give
PyTorch's own results. If it does not, its ops are tried in halves until the culprits are known.
"""

import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.fx.node import map_arg
from torch.utils._python_dispatch import _disable_current_modes

from jaxgraph.compiler.options import Options
from jaxgraph.compiler.pytorch import notices
from jaxgraph.compiler.pytorch.segment import Segment
from jaxgraph.compiler.pytorch.splitting import Node, extract, split
from jaxgraph.compiler.pytorch.support import QUIETLY, is_view, origin, why_in_pytorch
from jaxgraph.frontend.torch_import.messages import graph_at, op_at, reason_of
from jaxgraph.graph import GraphError

Function = Callable[..., Any]
Culprits = dict[Hashable, str]  # why each form of a call has failed


def divided(module: Any, options: Options, culprits: Culprits | None = None) -> Function:
    """Computes what `module` does. Its segments are compiled when they are first called."""
    known = {} if culprits is None else culprits
    reasons = {node: known.get(_form(node)) or why_in_pytorch(node) for node in _calls(module)}
    kept = {node: reason for node, reason in reasons.items() if reason is not None}
    for node, reason in kept.items():
        if reason != QUIETLY and not is_view(node):
            notices.tell(op_at(node), reason)
    outer = split(module, kept, lambda segment: _on_first_call(segment, options, known))
    forward: Function = outer.forward
    return forward


def _on_first_call(module: Any, options: Options, culprits: Culprits) -> Function:
    function: Function | None = None
    lock = threading.Lock()

    def segment(*args: Any) -> Any:
        nonlocal function
        if function is None:
            with lock, _disable_current_modes():  # AOTAutograd watches a first call through one
                function = function or _compile(module, args, options, culprits)
        return function(*args)

    return segment


def _compile(module: Any, args: Sequence[Any], options: Options, culprits: Culprits) -> Function:
    by_form = {_form(node): node for node in _calls(module)}
    if by_form.keys() & culprits.keys():  # another segment has found them meanwhile
        return divided(module, options, culprits)
    part = graph_at(module.graph.nodes)
    in_pytorch: Function = module.forward
    expected = in_pytorch(*args)  # which raises PyTorch's own error for bad input
    try:
        segment = _checked(module, args, expected, options)
    except Exception as error:
        reason = reason_of(error)
    else:
        return _guarded(segment, in_pytorch, part)
    interpreter = torch.fx.Interpreter(module, garbage_collect_values=False)
    interpreter.run(*args)
    suspects = sorted(by_form.values())
    if found := dict(_failing(module, suspects, interpreter.env, options)):
        culprits |= found
        return divided(module, options, culprits)
    notices.tell(part, reason)
    return in_pytorch


def _guarded(segment: Segment, in_pytorch: Function, part: str) -> Function:
    """A segment has no effects, so PyTorch can repeat a failed call, and word its own error."""

    def run(*args: Any) -> Any:
        try:
            return segment(args)
        except Exception as error:
            reason = reason_of(error)
        results = in_pytorch(*args)
        notices.tell(f"some calls of {part}", reason)
        return results

    return run


def _failing(
    module: Any, nodes: Sequence[Node], values: dict[Node, Any], options: Options
) -> Iterator[tuple[Hashable, str]]:
    """The forms of those of `nodes` that fail alone, on the `values` that they had."""
    inside = sorted({*nodes, *(x for node in nodes for x in node.users if origin(x) is node)})
    results = [node for node in inside if isinstance(values[node], torch.Tensor)]
    probe, operands = extract(module, inside, results)
    try:
        _checked(probe, [values[x] for x in operands], [values[x] for x in results], options)
        return
    except Exception as error:
        reason = reason_of(error)
    if len(nodes) == 1:
        yield _form(nodes[0]), reason
    else:
        yield from _failing(module, nodes[: len(nodes) // 2], values, options)
        yield from _failing(module, nodes[len(nodes) // 2 :], values, options)


def _checked(
    module: Any, args: Sequence[Any], expected: Sequence[Any], options: Options
) -> Segment:
    """This catches a translation that means something else. It is no test of rounding."""
    segment = Segment(module, args, options)
    tolerance = _tolerance(node.meta.get("val") for node in module.graph.nodes)
    for ours, theirs in zip(segment(args), expected, strict=True):
        if not _agree(ours, theirs, tolerance):
            raise GraphError("its translation gives other values than PyTorch does")
    return segment


def _tolerance(values: Iterable[Any]) -> float:
    """Half the digits of the narrowest float type among them."""
    types = {x.dtype for x in values if isinstance(x, torch.Tensor) and x.is_floating_point()}
    return float(max((torch.finfo(dtype).eps for dtype in types), default=0) ** 0.5)


def _agree(ours: Any, theirs: Any, tolerance: float) -> bool:
    if not theirs.is_floating_point():
        return bool(torch.equal(ours, theirs))
    ours, theirs = ours.double(), theirs.double()
    same = (ours == theirs) | (ours.isnan() & theirs.isnan())
    error = torch.where(same, 0, ours - theirs).norm()
    size = theirs.nan_to_num(0, 0, 0).norm()
    noise = tolerance * theirs.numel() ** 0.5  # all that is left where terms of size 1 cancel
    return bool(error <= tolerance * (size + 10 * noise))


def _calls(module: Any) -> list[Node]:
    return [x for x in module.graph.nodes if x.op == "call_function" and origin(x) is x]


def _form(node: Node) -> Hashable:
    """What calls that fail alike have in common, as in the layers of a model."""

    def type_of(operand: Node) -> Any:
        value = operand.meta.get("val")
        return (value.dtype, value.dim()) if isinstance(value, torch.Tensor) else None

    return node.target, repr(map_arg((node.args, node.kwargs), type_of))
