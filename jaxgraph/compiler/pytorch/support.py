"""Which nodes of an FX graph must stay in PyTorch, as far as that shows before they are tried."""

import operator
from typing import Any

import torch

from jaxgraph.frontend.torch_import.exporting import is_random
from jaxgraph.frontend.torch_import.tensors import is_dense, why_it_cannot_cross

QUIETLY = ""  # the reason of a node that does no work, or only follows from one that has a reason

_aten = torch.ops.aten
_UNINITIALISED = {
    _aten.empty,
    _aten.empty_like,
    _aten.empty_permuted,
    _aten.empty_strided,
    _aten.new_empty,
    _aten.new_empty_strided,
}
_READ_STRIDES = {_aten.as_strided, _aten.as_strided_copy, _aten.as_strided_scatter}


def why_in_pytorch(node: Any) -> str | None:
    """None if this call can be tried. A `getitem` is not asked, and goes with its operand."""
    packet = getattr(node.target, "overloadpacket", None)
    operands = [x.meta.get("val") for x in node.all_input_nodes]
    results = torch.utils._pytree.tree_leaves(node.meta.get("val"))
    results = [x for x in results if x is not None]
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        return "it is control flow, or has side effects"
    if packet is None or packet in _UNINITIALISED or not results:
        return QUIETLY
    if not all(map(has_fixed_shape, operands)):
        return QUIETLY
    if not all(map(has_fixed_shape, results)):
        return "it gives a number or a shape that depends on the data"
    if is_random(node):
        return "it draws from PyTorch's generator"
    if node.target._schema.is_mutable:
        return "it has side effects"
    if obstacle := next(filter(None, map(why_it_cannot_cross, (*operands, *results))), None):
        return obstacle
    lies_plainly = all(is_dense(x) and x.storage_offset() == 0 for x in results)
    if packet in _READ_STRIDES or not (lies_plainly or is_view(node)):
        return "it depends on how a tensor lies in memory"
    return None


def has_fixed_shape(value: Any) -> bool:
    if not isinstance(value, torch.Tensor):
        return False
    strides = value.stride() if value.layout == torch.strided else ()
    return all(isinstance(size, int) for size in (*value.shape, *strides))


def is_view(node: Any) -> bool:
    return bool(getattr(origin(node).target, "is_view", False))


def origin(node: Any) -> Any:
    """The node that does the work. It is another one if `node` only picks one of its results."""
    return origin(node.args[0]) if node.target is operator.getitem else node
