"""Let attention's gradient compute the scores again, so that nothing has to store them.

The gradient's ops also move together, as one kernel takes the place of them all.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from jaxgraph.graph import Graph, Op, Tensor
from jaxgraph.graph.editing import fresh_ids, passed_on, spliced
from jaxgraph.ops import traits_of
from jaxgraph.ops.movement import permutation
from jaxgraph.passes.context import Context
from jaxgraph.passes.scores import ScoreOps, downstream, score_ops, scoring_products, upstream_of

NAME = "recompute_scores"
_NEAR = 128  # ops, past which a search between the result and its gradient ends


@dataclass(frozen=True)
class _Gradient:
    ops: Sequence[Op]  # from the product of the queries and the keys on, in topological order
    shared: Collection[int]  # ids of those whose results other ops need too


def recompute_scores(graph: Graph, context: Context) -> Graph:
    positions = {op.id: n for n, op in enumerate(graph.ops)}
    op_ids, tensor_ids = fresh_ids(graph)
    replacements: dict[int, Sequence[Op]] = {}
    groups = []
    for gradient in _gradients(graph, context, positions):
        ops = _with_copies(gradient, op_ids, tensor_ids)
        groups.append([op.id for op in ops])
        replacements |= _delayed(graph, gradient, ops, positions)
    if not groups:
        return graph
    changed = spliced(graph, replacements)
    gathered = _gathered(changed.ops, groups)
    return graph if gathered == graph.ops else replace(changed, ops=gathered)


def _delayed(
    graph: Graph, gradient: _Gradient, new_ops: Sequence[Op], positions: Mapping[int, int]
) -> dict[int, Sequence[Op]]:
    """Each op waits for the next one whose result other ops read, which is in the backward pass."""
    ids = {op.id for op in gradient.ops}
    pairs = sorted(zip(gradient.ops, new_ops, strict=True), key=lambda pair: positions[pair[0].id])
    replacements: dict[int, Sequence[Op]] = {}
    waiting: list[Op] = []
    for old, new in pairs:
        waiting.append(new)
        readers = [reader.id for t in old.outputs for reader in graph.consumers[t.id]]
        if old.id in gradient.shared:
            continue
        if readers and ids.issuperset(readers):
            replacements[old.id] = ()
        else:
            replacements[old.id], waiting = waiting, []
    return replacements


def _gradients(graph: Graph, context: Context, positions: Mapping[int, int]) -> Iterator[_Gradient]:
    ends, results = context.partition_ends(graph), {t.id for t in graph.outputs}
    claimed: set[int] = set()
    for product in scoring_products(graph):
        found = score_ops(graph, product, positions)
        if not found or found.are_few or any(op.id in claimed for op in found.ops):
            continue
        forward = {op.id for op in forward_readers(found)}
        readers = [op for op in found.readers if op.id not in forward]
        # Without the SoftMax's gradient there is only that of the values.
        if not readers or not (found.gradient_product or len(readers) == len(forward) == 1):
            continue
        if _is_one_kernel(graph, found, positions):
            readers = list(found.readers)
        before = [*found.sources, *upstream_of(found.inner, readers)]
        shared = _shared(graph, found, before, readers, results)
        is_cut = any(t.id in ends for op in before for t in op.outputs)
        # A user's op may have effects. oneDNN's form, with no SoftMax, has a copy of its own.
        may_copy = found.first("SoftMax") and all(traits_of(op).built_in for op in before)
        if not is_cut and (may_copy or not shared):
            claimed.update(op.id for op in found.ops)
            yield _Gradient([*before, *readers], shared)


def _shared(
    graph: Graph,
    found: ScoreOps,
    ops: Sequence[Op],
    readers: Sequence[Op],
    results: Collection[int],
) -> set[int]:
    """The ids of those `ops` that more than `readers` need. A bias's gradient is just stored."""
    private, shared = {op.id for op in (*readers, *found.gradients)}, set[int]()
    for op in (op for op in reversed(ops) if op.id not in private):
        others = (x for t in op.outputs for x in graph.consumers[t.id] if x.id not in private)
        is_shared = any(others) or any(t.id in results for t in op.outputs)
        (shared if is_shared else private).add(op.id)
    return shared


def _is_one_kernel(graph: Graph, found: ScoreOps, positions: Mapping[int, int]) -> bool:
    """Whether the gradient can give the result too, as nothing that it reads depends on that."""
    first, last = (positions[found.readers[n].id] for n in (0, -1))
    softmax = found.first("SoftMax")
    if not (found.gradient_product and softmax) or softmax.outputs[1:] or last - first > _NEAR:
        return False
    ids = {op.id for op in found.ops}
    return all(op.id not in ids for op in downstream(graph.ops[first : last + 1], found.readers))


def forward_readers(found: ScoreOps) -> list[Op]:
    """Those that sum the probabilities over the keys."""
    if not (softmax := found.first("SoftMax")):
        return []
    probabilities = softmax.outputs[0]
    # By tensor id, the key axis as its size and its stride in row-major order.
    key_axes = {probabilities.id: size_and_stride(probabilities, softmax.attrs["axis"])}
    gradients = {op.id for op in found.gradients}
    for op in (op for op in found.after(softmax) if op.id not in gradients):
        operand = next((t for t in op.inputs if t.id in key_axes), None)
        if operand and op.kind != "StaticTranspose":
            key_axes[op.outputs[0].id] = key_axes[operand.id]
        elif operand:
            for axis, source in enumerate(permutation(op)):
                if size_and_stride(operand, source) == key_axes[operand.id]:
                    key_axes[op.outputs[0].id] = size_and_stride(op.outputs[0], axis)

    def sums_keys(op: Op) -> bool:
        depths = -2 if op.attrs["transpose_a"] else -1, -1 if op.attrs["transpose_b"] else -2
        operands = zip(op.inputs, depths, strict=False)
        return any(key_axes.get(t.id) == size_and_stride(t, depth) for t, depth in operands)

    return [op for op in found.readers if sums_keys(op)]


def size_and_stride(tensor: Tensor, axis: int) -> tuple[int, int]:
    axis %= tensor.rank
    return tensor.shape[axis], math.prod(tensor.shape[axis + 1 :])


def _with_copies(gradient: _Gradient, op_ids: Iterator[int], tensor_ids: Iterator[int]) -> list[Op]:
    copies: dict[int, Tensor] = {}
    ops = []
    for op in gradient.ops:
        new = replace(op, inputs=tuple(copies.get(t.id, t) for t in op.inputs))
        if op.id in gradient.shared:
            wanted = op.outputs[:1] if op.kind == "SoftMax" else op.outputs  # less its statistics
            copies |= {t.id: replace(t, id=next(tensor_ids), name="") for t in wanted}
            outputs = tuple(copies[t.id] for t in wanted)
            new = replace(new, id=next(op_ids), outputs=outputs, origins=passed_on([op], NAME))
        ops.append(new)
    return ops


def _gathered(ops: Sequence[Op], groups: Sequence[Sequence[int]]) -> tuple[Op, ...]:
    """With each group's ops side by side, in its order, unless another op must come between."""
    ops = list(ops)
    positions = {op.id: n for n, op in enumerate(ops)}
    for group in groups:
        places = [positions[op_id] for op_id in group if op_id in positions]
        if not places:
            continue
        start, stop = min(places), max(places) + 1
        members, ids = [ops[n] for n in places], set(group)
        others = [op for op in ops[start:stop] if op.id not in ids]
        later = downstream(others, members)
        if not downstream(members, later):
            ids.update(op.id for op in later)
            ops[start:stop] = [*(op for op in others if op.id not in ids), *members, *later]
            positions |= {op.id: n for n, op in enumerate(ops[start:stop], start)}
    return tuple(ops)
