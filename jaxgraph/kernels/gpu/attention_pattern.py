"""Find attention: MatMul, then scales and masks in any order, SoftMax, and MatMul."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from jaxgraph.graph import Op, Shape, Tensor
from jaxgraph.kernels.candidate import Declined
from jaxgraph.kernels.gpu.scope import GpuScope, Values
from jaxgraph.ops.numerics import as_f32

_SCALES = ("Multiply", "Divide")
# The places among an op's inputs in which the scores may arrive.
_SCORE_POSITIONS = {
    "Multiply": (0, 1),
    "Divide": (0,),
    "Add": (0, 1),
    "Select": (1, 2),
    "TypeCast": (0,),
    "SoftMax": (0,),
    "MatMul": (0,),
}


@dataclass(frozen=True)
class Link:
    """An op on the way from the scores to the result."""

    op: Op
    position: int  # of the scores among its inputs

    @property
    def other(self) -> Tensor:
        """The scale, the additive mask, or what a Select puts in the place of a score."""
        return self.op.inputs[3 - self.position if self.op.kind == "Select" else 1 - self.position]


@dataclass(frozen=True)
class Pattern:
    ops: tuple[Op, ...]  # in the graph's order, from one MatMul to the other
    adjustments: tuple[Link, ...]  # the scales and masks
    indexing: tuple[Op, ...]  # ops that compute a mask from the scores' shape
    causal: bool  # the only mask hides later keys
    empty_rows_are_zero: bool
    nan_fill: Tensor | None  # what stands in for a NaN among the probabilities

    @property
    def queries(self) -> Tensor:
        return self.ops[0].inputs[0]

    @property
    def keys(self) -> Tensor:
        return self.ops[0].inputs[1]

    @property
    def values(self) -> Tensor:
        return self.ops[-1].inputs[1]

    @property
    def result(self) -> Tensor:
        return self.ops[-1].outputs[0]

    @property
    def shape(self) -> Shape:
        """That of the scores."""
        return self.ops[0].outputs[0].shape

    @property
    def depth(self) -> int:
        return self.queries.shape[-2 if self.ops[0].attrs["transpose_a"] else -1]

    @property
    def scaled(self) -> bool:
        return any(link.op.kind in _SCALES for link in self.adjustments)

    @property
    def masks(self) -> list[Tensor]:
        """Those that become a bias."""
        return [
            link.op.inputs[0] if link.op.kind == "Select" else link.other
            for link in self.adjustments
            if link.op.kind not in _SCALES and not self.causal
        ]

    def operands(self, values: Values) -> tuple[Array, Array, Array]:
        """Queries, keys and values, each as [..., tokens, depth]."""
        q, k, v = (values[t.id] for t in (self.queries, self.keys, self.values))
        first, second = self.ops[0].attrs, self.ops[-1].attrs
        return (
            q.mT if first["transpose_a"] else q,
            k if first["transpose_b"] else k.mT,
            v.mT if second["transpose_b"] else v,
        )

    def scale_and_mask(
        self, scope: GpuScope, given: Values, hiding: float
    ) -> tuple[Array, Array | None, Array]:
        """The SoftMax reads scores * scale + mask, if the third result holds.

        A Select replaces scores instead of adding to them, which is the same only while what it
        puts there ends up under `hiding`.
        """
        values = self._with_indices(scope, given)
        rank = len(self.shape)
        scale, mask, replaced = (
            jnp.float32(1),
            jnp.zeros((1,) * rank, jnp.float32),
            jnp.zeros((), bool),
        )
        for link in self.adjustments:
            op, other = link.op, as_f32(values[link.other.id])
            if op.kind in _SCALES:
                factor = (other if op.kind == "Multiply" else 1 / other).reshape(())
                scale, mask = scale * factor, mask * factor
            elif op.kind == "Add":
                mask += other
            else:
                # Causal: one key stands for all that are hidden, and cuDNN knows which they are.
                chosen = jnp.array(False) if self.causal else values[op.inputs[0].id] != 0
                hides = ~chosen if link.position == 1 else chosen
                mask, replaced = jnp.where(hides, other, mask), replaced | hides
        additive = (~replaced | (mask <= hiding)).all()
        return scale, mask if self.masks else None, additive

    def _with_indices(self, scope: GpuScope, given: Values) -> Values:
        """Indices of rows and columns are the same for all heads, so one head's will do."""
        values = dict(given)
        for op in self.indexing:
            if op.kind == "GenIndex":
                axis = op.attrs["axis"] % len(self.shape)
                shape = [size if a == axis else 1 for a, size in enumerate(self.shape)]
                values[op.outputs[0].id] = lax.broadcasted_iota(jnp.int32, shape, axis)
            else:
                scope.run([op], values)
        return values


def match(scope: GpuScope, first: Op) -> Pattern:
    links = _follow(scope, first)
    softmax = next(link for link in links if link.op.kind == "SoftMax")
    filling = [link for link in links[links.index(softmax) :] if link.op.kind == "Select"]
    if len(filling) > 1:
        raise Declined("NaN is replaced twice among the probabilities")
    tests = [scope.graph.producers[link.op.inputs[0].id] for link in filling]
    spine = [first, *tests, *(link.op for link in links)]
    spine.sort(key=lambda op: scope.positions[op.id])
    adjustments = [link for link in links[: links.index(softmax)] if link.op.kind != "TypeCast"]
    _require_plain(first, softmax.op, spine[-1], adjustments)

    ops = _with_indexing(scope, spine)
    indexing = tuple(op for op in ops if op not in spine)
    inside = {op.id for op in ops}
    for tensor in (t for op in ops[:-1] for t in op.outputs):
        readers = scope.graph.consumers[tensor.id]
        if tensor.id in scope.barriers or any(op.id not in inside for op in readers):
            raise Declined(f"tensor {tensor.id} is needed outside the attention")
    masks = [link for link in adjustments if link.op.kind not in _SCALES]
    causal = len(masks) == 1 and _is_causal(scope, masks[0])
    fill = filling[0].other if filling else None
    zero = bool(filling) or softmax.op.attrs["mode"] == "inf_as_zero"
    return Pattern(ops, tuple(adjustments), indexing, causal, zero, fill)


def _follow(scope: GpuScope, first: Op) -> list[Link]:
    """The ops after `first`, up to the second MatMul."""
    links: list[Link] = []
    scores = first.outputs[0]
    while not links or links[-1].op.kind != "MatMul":
        readers = [op for op in scope.graph.consumers[scores.id] if op.kind != "GenIndex"]
        after_softmax = any(each.op.kind == "SoftMax" for each in links)
        if after_softmax and _replaces_nan(scores, readers):
            links.append(Link(readers[-1], 2))
            scores = readers[-1].outputs[0]
            continue
        if len(readers) != 1 or readers[0].inputs.count(scores) > 1:
            raise Declined("no SoftMax and second MatMul follow it")
        link = Link(readers[0], readers[0].inputs.index(scores))
        fits = link.op.kind == "TypeCast" or after_softmax == (link.op.kind == "MatMul")
        if not fits or link.position not in _SCORE_POSITIONS.get(link.op.kind, ()):
            raise Declined(f"cuDNN's attention has no place for {link.op.kind} op {link.op.id}")
        if scores.shape != first.outputs[0].shape or not (
            scores.dtype.is_float and scores.dtype.bits >= 16
        ):
            raise Declined("the scores are broadcast or quantized on their way")
        links.append(link)
        scores = link.op.outputs[0]
    return links


def _replaces_nan(x: Tensor, readers: Sequence[Op]) -> bool:
    """Whether they are `Select(x != x, fill, x)`, as PyTorch's exporter writes for empty rows."""
    if not readers:
        return False
    test, choice = readers[0], readers[-1]
    return (
        (test.kind, test.inputs) == ("NotEqual", (x, x))
        and choice.kind == "Select"
        and choice.inputs[::2] == (test.outputs[0], x)
        and choice.inputs[1].size == 1
        and choice.outputs[0].type == x.type
    )


def _require_plain(first: Op, softmax: Op, second: Op, adjustments: Collection[Link]) -> None:
    if any(len(op.inputs) > 2 or min(t.rank for t in op.inputs) < 2 for op in (first, second)):
        raise Declined("a MatMul has a bias or a vector operand")
    if second.attrs["transpose_a"] or softmax.attrs["axis"] not in (-1, softmax.inputs[0].rank - 1):
        raise Declined("the SoftMax is not over the keys")
    if any(link.op.kind != "Add" and link.other.size != 1 for link in adjustments):
        raise Declined("a scale, or what a Select fills in, is not a single number")


def _with_indexing(scope: GpuScope, spine: list[Op]) -> tuple[Op, ...]:
    """`spine`, and the ops that compute its masks from a GenIndex of the scores."""
    graph = scope.graph
    scores = {op.outputs[0].id for op in spine[:-1]}
    derived: set[int] = set()
    ops = []
    for op in graph.ops[scope.positions[spine[0].id] : scope.positions[spine[-1].id] + 1]:
        read = {t.id for t in op.inputs}
        if op not in spine:
            indexes = op.kind == "GenIndex" and read <= scores
            if not indexes and not read & derived:
                continue
            if not indexes and op.attrs.get("auto_broadcast") != "numpy":
                raise Declined(f"{op.kind} op {op.id} computes the mask in an unknown way")
            derived.update(t.id for t in op.outputs)
        ops.append(op)
    if any(op.id not in scope.op_ids for op in ops):
        raise Declined("part of the attention runs on another device")
    return tuple(ops)


def _is_causal(scope: GpuScope, link: Link) -> bool:
    """Whether it keeps the scores of a square matrix where row >= column."""
    shape, producers = link.op.outputs[0].shape, scope.graph.producers
    comparison = producers.get(link.op.inputs[0].id)
    if link.op.kind != "Select" or link.position != 1 or shape[-2] != shape[-1]:
        return False
    if not comparison or comparison.kind != "GreaterEqual":
        return False
    axes = [
        op.attrs["axis"] % len(shape) - len(shape)
        for tensor in comparison.inputs
        if (op := producers.get(tensor.id)) and op.kind == "GenIndex" and tensor.shape == shape
    ]
    return axes == [-2, -1]
