"""Where sharing a repeat makes nothing slower.

A tensor with readers in two kernels goes through memory, while a repeat might have stayed in the
registers of each. So an op is shared only if its result reaches memory anyway, or if its work
outweighs that trip.
"""

from collections.abc import Collection, Iterator

from jaxgraph.frontend.patterns import matches
from jaxgraph.graph import Graph, Op, Tensor
from jaxgraph.ops import flops, traits_of
from jaxgraph.passes.context import Context

# Work is priced in bytes of memory traffic. Each figure errs towards leaving a repeat alone.
_FLOPS_PER_BYTE = 64
_TRIP_BYTES_PER_ELEMENT = 12  # an f32 is written once and read twice
_LAUNCH_BYTES = 64 << 10  # for the kernels of the epilogues that no longer fuse
_LONGEST_EPILOGUE = 16
_ATTENTION = {("MatMul", "SoftMax"), ("SoftMax", "MatMul")}  # whose scores must not be stored


class Payoff:
    """An anchor is an op that a kernel is built around. The other ops may join any kernel."""

    def __init__(self, graph: Graph, context: Context, constants: Collection[int]) -> None:
        self._graph, self._results = graph, {t.id for t in graph.outputs}
        self._claimed = set(_inside_implementations(graph, context))
        self._folded = _folded_whole(graph, constants)
        self._next_anchors = _next_anchors(graph)

    def allows(self, op: Op) -> bool:
        """Whether `op` may hand its readers to an equal op, or take on that one's."""
        if any(t.id in self._claimed for t in op.outputs):
            return False
        if all(t.id in self._folded for t in op.outputs):
            return True
        if (anchor := self._anchor_before(op)) is None:
            return False
        following = (kind for t in op.outputs for kind in self._next_anchors[t.id])
        if any((anchor.kind, kind) in _ATTENTION for kind in following):
            return False
        return _outweighs_a_trip(anchor, op) or all(self._is_stored(t, anchor) for t in op.outputs)

    def _anchor_before(self, op: Op) -> Op | None:
        """The anchor whose kernel can end in `op`: all that it makes is needed for `op` alone."""
        graph, inside, waiting = self._graph, {op.id}, [op]
        while waiting and len(inside) <= _LONGEST_EPILOGUE:
            if _is_anchor(last := waiting.pop()):
                return last
            for tensor in () if _widens(last) else last.inputs:
                writer = graph.producers.get(tensor.id)
                if not writer or writer.id in inside or tensor.size != op.outputs[0].size:
                    continue
                readers = (x for t in writer.outputs for x in graph.consumers[t.id])
                is_private = self._results.isdisjoint(t.id for t in writer.outputs)
                if is_private and all(reader.id in inside for reader in readers):
                    inside.add(writer.id)
                    waiting.append(writer)
        return None

    def _is_stored(self, tensor: Tensor, anchor: Op) -> bool:
        """Whether it passes from the anchor's kernel to others, in a layout of our choosing."""
        if tensor.id in self._results:
            return False
        for reader in self._graph.consumers[tensor.id]:
            if not _is_anchor(reader):
                if not (_widens(reader) and self._is_stored(reader.outputs[0], anchor)):
                    return False
            elif traits_of(reader).product and traits_of(anchor).product:  # these may be one kernel
                return False
        return True


def _outweighs_a_trip(anchor: Op, last: Op) -> bool:
    saved = sum(t.nbytes for t in anchor.inputs) + flops(anchor) // _FLOPS_PER_BYTE
    return saved >= _TRIP_BYTES_PER_ELEMENT * sum(t.size for t in last.outputs) + _LAUNCH_BYTES


def _is_anchor(op: Op) -> bool:
    return traits_of(op).form in ("product", "reduces")


def _widens(op: Op) -> bool:
    """Such an op, Dequantize for one, belongs in its reader's kernel, which loads fewer bytes."""
    return any(op.outputs[0].dtype.bits > first.dtype.bits for first in op.inputs[:1])


def _folded_whole(graph: Graph, constants: Collection[int]) -> set[int]:
    """The constants that no kernel would rather unpack from a narrower type, as it does weights."""
    whole = {t.id for t in graph.inputs if t.id in constants}
    for op in graph.ops:
        if all(t.id in whole for t in op.inputs) and not _widens(op):
            whole.update(t.id for t in op.outputs)
    return whole


def _next_anchors(graph: Graph) -> dict[int, set[str]]:
    """By tensor id, the kinds of the anchors that it reaches with no other anchor in between."""
    kinds: dict[int, set[str]] = {tensor_id: set() for tensor_id in graph.tensors}
    for op in reversed(graph.ops):
        reached = {op.kind} if _is_anchor(op) else {k for t in op.outputs for k in kinds[t.id]}
        for tensor in op.inputs:
            kinds[tensor.id] |= reached
    return kinds


def _inside_implementations(graph: Graph, context: Context) -> Iterator[int]:
    """The tensors inside the patterns that the user computes, which one more reader would undo."""
    for rule in context.implementations:
        for op in graph.ops:
            for match in matches(rule.pattern, op, graph):
                yield from (t.id for inner in match.ops[:-1] for t in inner.outputs)
