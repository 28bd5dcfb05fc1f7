"""Find the ops that work on attention's scores, which have a query axis and a key axis."""

import heapq
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from jaxgraph.graph import Graph, Op, Tensor
from jaxgraph.ops import traits_of

_MAX_OPS = 96  # so that a search from each MatMul takes linear time in all
_FEW = 8  # elements of depth for each query, or for each key
_SOFTMAXES = ("SoftMax", "SoftMaxBackward")


@dataclass(frozen=True)
class ScoreOps:
    """Each sequence is in the graph's order."""

    product: Op  # of the queries and the keys
    gradient_product: Op | None  # of the result's gradient and the values
    inner: Sequence[Op]  # elementwise ops, moves, the SoftMax and its gradient
    readers: Sequence[Op]  # the MatMuls that sum over the keys or over the queries

    @property
    def sources(self) -> list[Op]:
        return [self.product, self.gradient_product] if self.gradient_product else [self.product]

    @property
    def ops(self) -> list[Op]:
        return [*self.sources, *self.inner, *self.readers]

    @property
    def are_few(self) -> bool:
        """Whether a gradient stores the scores faster than it packs their operands once more."""
        operands = max(tensor.size for tensor in self.product.inputs)
        return self.product.outputs[0].size * _FEW <= operands

    def first(self, kind: str) -> Op | None:
        return next((op for op in self.inner if op.kind == kind), None)

    def after(self, source: Op) -> list[Op]:
        """The inner ops that depend on `source`."""
        return downstream(self.inner, [source])

    @property
    def gradients(self) -> list[Op]:
        """The inner ops that depend on both products. They make the gradient of the scores."""
        if not self.gradient_product:
            return []
        ids = {op.id for op in self.after(self.product)}
        return [op for op in self.after(self.gradient_product) if op.id in ids]


def scoring_products(graph: Graph) -> list[Op]:
    """The only ops for which `score_ops` may find anything."""
    leading: set[int] = set()  # to a SoftMax or an Exp
    products = []
    for op in reversed(graph.ops):
        size, leads = op.outputs[0].size, op.outputs[0].id in leading
        if leads and op.kind == "MatMul":
            products.append(op)
        elif op.kind in ("SoftMax", "Exp") or (leads and _keeps_scores(op, size)):
            leading.update(t.id for t in op.inputs if t.size == size)
    return products[::-1]


def score_ops(graph: Graph, product: Op, positions: Mapping[int, int]) -> ScoreOps | None:
    """None unless `product` leads through one SoftMax to further MatMuls.

    In oneDNN's form of the gradient, an Exp stands for the SoftMax.
    """
    inner, _ = _spread(graph, [product], positions)
    kinds = [op.kind for op in inner]
    if "SoftMax" not in kinds and "Exp" not in kinds:
        return None
    made = {t.id for op in (product, *inner) for t in op.outputs}
    if "SoftMax" in kinds:
        incoming = [op.inputs[0] for op in inner if op.kind == "SoftMaxBackward"]
    else:
        incoming = [t for op in inner[kinds.index("Exp") :] for t in op.inputs]
    second = _product_before(graph, incoming, product.outputs[0].size, made)
    inner, readers = _spread(graph, [product, second] if second else [product], positions)
    found = ScoreOps(product, second, upstream_of(inner, readers), readers)
    counts = [sum(op.kind == kind for op in found.inner) for kind in _SOFTMAXES]
    if not readers or (second and not found.gradients):
        return None
    return found if counts in ([[1, 1], [0, 0]] if second else [[1, 0]]) else None


def downstream(ops: Iterable[Op], sources: Iterable[Op]) -> list[Op]:
    """Those of `ops`, which are in topological order, that depend on `sources` through them."""
    reached, found = {t.id for op in sources for t in op.outputs}, []
    for op in ops:
        if any(t.id in reached for t in op.inputs):
            reached.update(t.id for t in op.outputs)
            found.append(op)
    return found


def upstream_of(ops: Sequence[Op], readers: Iterable[Op]) -> list[Op]:
    """Those of `ops`, which are in topological order, that `readers` depend on through them."""
    needed, found = {t.id for op in readers for t in op.inputs}, []
    for op in reversed(ops):
        if any(t.id in needed for t in op.outputs):
            needed.update(t.id for t in op.inputs)
            found.append(op)
    return found[::-1]


def _keeps_scores(op: Op, size: int) -> bool:
    is_pointwise = traits_of(op).form not in ("product", "reduces")
    return op.outputs[0].size == size and (is_pointwise or op.kind in _SOFTMAXES)


def _spread(
    graph: Graph, sources: Sequence[Op], positions: Mapping[int, int]
) -> tuple[list[Op], list[Op]]:
    """The ops that carry the results of `sources` on, and the MatMuls in which they end."""
    size = sources[0].outputs[0].size
    inner: list[Op] = []
    readers: list[Op] = []
    waiting: list[int] = []
    seen: set[int] = set()

    def reach(op: Op) -> None:
        for reader in graph.consumers[op.outputs[0].id]:
            if reader.id not in seen:
                seen.add(reader.id)
                heapq.heappush(waiting, positions[reader.id])

    def is_norm(op: Op) -> bool:
        return op.outputs[0].size == size and traits_of(op).form == "reduces"

    for source in sources:
        reach(source)
    while waiting and len(inner) < _MAX_OPS:
        op = graph.ops[heapq.heappop(waiting)]
        if op.kind == "MatMul":
            readers.append(op)
        elif _keeps_scores(op, size):
            inner.append(op)
            reach(op)
        elif is_norm(op) and len(sources) == 1 and all(x.kind == "Add" for x in inner):
            break  # this is a residual stream, which runs through all later layers
    return inner, readers


def _product_before(
    graph: Graph, tensors: Sequence[Tensor], size: int, known: Collection[int]
) -> Op | None:
    """The nearest MatMul that any of `tensors` comes from, other than through the `known` ones."""
    queue, through = list(tensors), set[int]()
    for tensor in queue:
        op = graph.producers.get(tensor.id)
        if op is None or tensor.size != size or op.id in through or len(through) > _MAX_OPS:
            continue
        through.add(op.id)
        if op.kind == "MatMul" and tensor.id not in known:
            return op
        if _keeps_scores(op, size) and op.kind not in (*_SOFTMAXES, "Exp"):
            queue += op.inputs
    return None
