"""What messages say of FX nodes, and of PyTorch's errors."""

import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from jaxgraph.graph import GraphError

_FRAME = re.compile(r'File "(.*)", line (\d+)')
_PYTORCH = torch.__path__[0] + os.sep
_LONGEST_REASON = 200


def op_at(node: Any) -> str:
    return f"{_operator(node)}{_place([node])}"


def graph_at(nodes: Iterable[Any]) -> str:
    calls = [node for node in nodes if node.op.startswith("call_")]
    return op_at(calls[0]) if len(calls) == 1 else f"the graph of {len(calls)} ops{_place(calls)}"


def reason_of(error: BaseException) -> str:
    """The first line of the innermost cause. The exporter wraps that in pages of advice."""
    while error.__cause__ and not isinstance(error, GraphError):
        error = error.__cause__
    text = error.cause if isinstance(error, GraphError) else str(error)
    return (text.strip() or type(error).__name__).splitlines()[0][:_LONGEST_REASON]


def _operator(node: Any) -> str:
    """A wrapper, such as the one around a custom op that mutates, goes by the op that it wraps."""
    named = [x for x in (node.target, *node.args) if hasattr(x, "overloadpacket")]
    return str(named[0].overloadpacket if named else getattr(node.target, "__name__", node.target))


def _place(nodes: Sequence[Any]) -> str:
    """The first of these nodes' lines in the user's code, or else the first one's layer."""
    for node in nodes:
        frames = _FRAME.findall(node.meta.get("stack_trace") or "")
        if own := [frame for frame in frames if not frame[0].startswith(_PYTORCH)]:
            return " at {}:{}".format(*own[-1])
    layers = (list((node.meta.get("nn_module_stack") or {}).values()) for node in nodes)
    kind = next((stack[-1][1] for stack in layers if stack), None)
    return f" in a {getattr(kind, '__name__', kind)}" if kind else ""
