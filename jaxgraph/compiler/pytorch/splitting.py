"""Cut an FX graph into as few segments as the nodes that stay in PyTorch allow.

No view crosses the edge of a segment. Each side makes it again from its base, so that it costs no
copy, and PyTorch's side gets the very strides and aliasing that it expects.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from jaxgraph.compiler.pytorch.support import is_view, origin

IS_WEIGHT = "jaxgraph_is_weight"  # in an input's `meta`: it is a parameter or a buffer

Node = Any


def split(module: Any, kept: Collection[Node], wrap: Callable[[Any], Callable[..., Any]]) -> Any:
    """A module that runs the `kept` nodes itself, and calls `wrap(segment)` for the others."""
    nodes = list(module.graph.nodes)
    repeated = {
        node
        for node in nodes
        if node.op == "get_attr" or (is_view(node) and origin(node) not in kept)
    }
    stages = _stages(nodes, kept, repeated)
    members: dict[int, list[Node]] = defaultdict(list)
    for node in nodes:
        if node in stages:
            members[stages[node]].append(node)

    graph, copies = torch.fx.Graph(), {}

    def copy_of(node: Node) -> Node:
        if node not in copies:
            copies[node] = graph.node_copy(node, copy_of)
        return copies[node]

    for node in module.graph.find_nodes(op="placeholder"):
        copy_of(node)
    for stage, inside in sorted(members.items()):
        if stage % 2 == 0:
            for node in inside:
                copy_of(node)
            continue
        results = [x for x in inside if any(stages[y] != stage for y in _readers(x, repeated))]
        if results:
            segment, operands = extract(module, inside, results, repeated)
            call = graph.call_function(wrap(segment), tuple(map(copy_of, operands)))
            copies |= {x: torch.fx.Proxy(call)[n].node for n, x in enumerate(results)}
    return torch.fx.GraphModule(module, graph)


def extract(
    module: Any, inside: Sequence[Node], results: Sequence[Node], repeated: Collection[Node] = ()
) -> tuple[Any, list[Node]]:
    """A module of these nodes and the `repeated` ones that they read, and what it takes."""
    graph, copies, operands = torch.fx.Graph(), {}, list[Node]()

    def copy_of(node: Node) -> Node:
        if node in copies:
            pass
        elif node in repeated:
            copies[node] = graph.node_copy(node, copy_of)
        else:
            with graph.inserting_after(copies[operands[-1]] if operands else graph._root):
                copies[node] = graph.placeholder(node.name)
            copies[node].meta = dict(node.meta)
            operands.append(node)
        return copies[node]

    for node in inside:
        copies[node] = graph.node_copy(node, copy_of)
    graph.output(tuple(copies[node] for node in results))
    return torch.fx.GraphModule(module, graph), operands


def _stages(
    nodes: Sequence[Node], kept: Collection[Node], repeated: Collection[Node]
) -> dict[Node, int]:
    """When each node runs: in PyTorch at even stages, and in a segment at odd ones.

    It runs as late as it can, so that what is made of a weight is made beside its reader, and can
    be folded. PyTorch's nodes keep their order, on which random numbers and effects depend.
    """
    stages: dict[Node, int] = {}
    pytorch_stage = 0
    for node in reversed(nodes):
        if node.op == "placeholder" or node in repeated:
            continue
        latest = min((stages[reader] for reader in _readers(node, repeated)), default=0)
        if node.op == "output" or origin(node) in kept:
            stages[node] = pytorch_stage = min(latest - latest % 2, pytorch_stage)
        else:
            stages[node] = latest if latest % 2 else latest - 1
    return {node: stages[origin(node)] for node in stages}


def _readers(node: Node, repeated: Collection[Node]) -> list[Node]:
    return [
        x for user in node.users for x in (_readers(user, repeated) if user in repeated else [user])
    ]
