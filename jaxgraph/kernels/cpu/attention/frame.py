"""Bring attention's ops into one frame of [batch, rows, keys], however its axes are ordered.

Each placeholder's view says where its element lies among the scores of the first product. So the
view of any later product's operand says how that product orders the rows.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from jaxgraph.graph import Op, Tensor
from jaxgraph.kernels.candidate import Declined
from jaxgraph.kernels.cpu.attention.operands import AttentionRegion
from jaxgraph.kernels.cpu.attention.problem import GRADIENT, PROBABILITY, PRODUCT, ROW_TERM
from jaxgraph.kernels.cpu.expr.nodes import Expr, Name, node, placeholder
from jaxgraph.kernels.cpu.expr.view import Run, View
from jaxgraph.kernels.cpu.gemm.product import Product, with_bias
from jaxgraph.kernels.cpu.region import indexed_as_placeholders
from jaxgraph.kernels.cpu.scope import rounded_to_8_bits
from jaxgraph.passes.scores import ScoreOps

_TRANSPOSED = "the scores meet a transposed copy of themselves"


@dataclass(frozen=True)
class Oriented:
    """A MatMul as a `Product`, in which its operands may have changed places."""

    op: Op
    product: Product
    exchanged: bool

    @staticmethod
    def of(op: Op, a: Expr, b: Expr, exchanged: bool) -> "Oriented":
        if not exchanged:
            return Oriented(op, Product.of(op, a, b), False)
        if min(len(a.shape), len(b.shape)) < 2:
            raise Declined("a vector stands on the wrong side of a MatMul")
        flags = {
            "transpose_a": not op.attrs["transpose_b"],
            "transpose_b": not op.attrs["transpose_a"],
        }
        return Oriented(op, Product.of(replace(op, attrs=flags), b, a), True)

    def as_result(self, sums: Expr) -> Expr:
        """From the product's shape to the MatMul's."""
        shape = self.op.outputs[0].shape
        if self.exchanged:
            return sums.reshape(*shape[:-2], shape[-1], shape[-2]).swapped
        return sums.reshape(*shape)

    def as_sums(self, result: Expr) -> Expr:
        return (result.swapped if self.exchanged else result).reshape(*self.product.shape)


@dataclass(frozen=True)
class Lines:
    """How one product numbers the lines of scores: by its batch, and `rows` in each."""

    runs: Sequence[Run]  # with their strides among the scores
    rows: int

    @staticmethod
    def of(scores: Expr) -> "Lines":
        """From [batch, rows, keys] in that product's order."""
        batch, rows, _ = _view(scores).axes
        return Lines([*batch, *rows], scores.shape[1])

    def by_row(self, x: Expr) -> Expr:
        """[batch, rows, ...] as [lines, ...], in the frame's order."""
        order = sorted(range(len(self.runs)), key=lambda n: -self.runs[n][1])
        rest = x.shape[2:]
        if order != sorted(order):
            x = x.reshape(*(size for size, _ in self.runs), *rest)
            x = x.transpose(*order, *range(len(order), len(x.shape)))
        return x.reshape(-1, *rest)

    def by_batch(self, x: Expr) -> Expr:
        """[batch, m, n] as [lines, m, n], in which the rows of a batch repeat it."""
        return self.by_row(x.broadcast((x.shape[0], self.rows, *x.shape[1:]), (0, 2, 3)))


@dataclass(frozen=True)
class Reader:
    """A MatMul that sums scores against another operand."""

    oriented: Oriented  # with the scores on the left
    lines: Lines
    over_keys: bool
    weights: Expr  # in the first product's shape
    other: Expr  # [lines, columns, keys] over the keys, and else [lines, columns]


class Frame:
    """The values of attention's tensors, as expressions of placeholders."""

    def __init__(self, region: AttentionRegion, found: ScoreOps) -> None:
        self._region, self._found = region, found
        self._inner = {op.outputs[0].id: op for op in found.inner}
        self._sources = {op.outputs[0].id for op in found.sources}
        self._values: dict[int, Expr] = {}
        self.scoring = self._oriented(found.product, self._is_exchanged())
        self.shape = self.scoring.product.shape
        self._key_axis = View.dense(self.shape).axes[-1]
        self._seed(found.product, self.scoring.as_result(placeholder(self.shape, PRODUCT)))
        self.incoming = self._incoming(found.gradient_product) if found.gradient_product else None

    def value(self, tensor: Tensor) -> Expr:
        if tensor.id not in self._values:
            if tensor.id not in self._inner:
                return self._region.mask(tensor, self._found.product.outputs[0].size)
            self._values[tensor.id] = self._result(self._inner[tensor.id])
        return self._values[tensor.id]

    def arranged(self, x: Expr) -> Expr:
        """In the first product's shape."""
        if len(set(x.views("placeholder"))) != 1:
            raise Declined(_TRANSPOSED)
        return indexed_as_placeholders(x, self.shape)

    def scores(self, softmax: Op) -> Expr:
        """A SoftMax's operand."""
        scores = self.value(softmax.inputs[0])
        self._require_keys(softmax, scores)
        if {x.name for x in scores.placeholders()} != {PRODUCT}:
            raise Declined("the scores depend on their own gradient")
        return self.arranged(scores)

    def row_terms(self, gradient: Op) -> Expr:
        """What a SoftMaxBackward sums over the keys."""
        dy, y = map(self.value, gradient.inputs)
        self._require_keys(gradient, y)
        return self.arranged(dy.apply("mul", y))

    def statistics(self, softmax: Op, store: Expr) -> Expr:
        """The store of a SoftMax's second result, as [lines]."""
        scores = self.value(softmax.inputs[0])
        kept = list(scores.shape)
        kept[softmax.attrs["axis"]] = 1
        repeated = store.reshape(*kept).broadcast(scores.shape)
        return repeated.arranged_like(_view(scores), self.shape).slice(-1, 0, 1).reshape(-1)

    def reader(self, op: Op) -> Reader:
        places = [n for n, t in enumerate(op.inputs) if t.id in {*self._inner, *self._sources}]
        if places not in ([0], [1]):
            raise Declined("a later MatMul takes the scores twice, or as its bias")
        weights = self.value(op.inputs[places[0]])
        other = self._region.operand(op.inputs[1 - places[0]])
        operands = (other, weights) if places[0] else (weights, other)
        oriented = Oriented.of(op, *operands, exchanged=bool(places[0]))
        left, right = oriented.product.left, oriented.product.right
        if math.prod(left.shape) != math.prod(self.shape):
            raise Declined("a later MatMul repeats the scores")
        axes, weights = _view(left).axes, self.arranged(weights)
        if axes[2] == self._key_axis:
            lines = Lines.of(left)
            return Reader(oriented, lines, True, weights, lines.by_batch(right))
        if axes[1] == self._key_axis:
            lines = Lines.of(left.swapped)
            return Reader(oriented, lines, False, weights, lines.by_row(right.swapped))
        raise Declined("a later MatMul mixes the keys with another axis")

    def _oriented(self, op: Op, exchanged: bool) -> Oriented:
        a, b = map(self._region.operand, op.inputs[:2])
        return Oriented.of(op, a, b, exchanged)

    def _seed(self, source: Op, sums: Expr) -> None:
        """Give a product its value, and forget all that followed from the last one."""
        result = source.outputs[0]
        self._values = {i: x for i, x in self._values.items() if i in self._sources}
        self._values[result.id] = rounded_to_8_bits(with_bias(self._region, source, sums), result)

    def _is_exchanged(self) -> bool:
        """Whether the keys are the first product's rows."""
        if not (softmax := self._found.first("SoftMax")):
            return False
        shape = self._found.product.outputs[0].shape
        self._seed(self._found.product, placeholder(shape, PRODUCT))
        axis = _view(self.value(softmax.inputs[0])).axes[softmax.attrs["axis"]]
        last_two = View.dense(shape).axes[:-3:-1]
        if axis not in last_two:
            raise Declined("the SoftMax is not over the keys")
        return bool(last_two.index(axis))

    def _incoming(self, op: Op) -> tuple[Product, Lines]:
        """The second product, whose place in the frame shows where it first meets the scores."""
        shape = op.outputs[0].shape
        self._seed(op, placeholder(shape, GRADIENT))
        meeting = self.value(self._found.gradients[0].outputs[0])
        views = {x.name == GRADIENT: x.leaf_view for x in meeting.placeholders()}
        if len(views) != 2:
            raise Declined("the gradient does not depend on the scores")
        sums = _placed(GRADIENT, meeting, views[False]).arranged_like(views[True], shape)
        self._seed(op, sums)
        oriented = self._oriented(op, exchanged=_view(sums).axes[-1:] != (self._key_axis,))
        sums = oriented.as_sums(sums)
        if _view(sums).axes[-1] != self._key_axis:
            raise Declined("the gradient's MatMul mixes the keys with another axis")
        return oriented.product, Lines.of(sums)

    def _result(self, op: Op) -> Expr:
        if op.kind == "SoftMax":
            scores = self.value(op.inputs[0])
            return rounded_to_8_bits(_placed(PROBABILITY, scores, _view(scores)), op.outputs[0])
        if op.kind == "SoftMaxBackward":
            dy, y = map(self.value, op.inputs)
            centred = dy.apply("sub", _placed(ROW_TERM, y, _view(y)))
            return rounded_to_8_bits(y.apply("mul", centred), op.outputs[0])
        if self._region.scope.reduces(op):
            raise Declined(f"{op.kind} is not elementwise")
        return self._region.apply(op, self.value)[0]

    def _require_keys(self, op: Op, operand: Expr) -> None:
        if _view(operand).axes[op.attrs["axis"]] != self._key_axis:
            raise Declined(f"the {op.kind} is not over the keys")


def shared_rows(lines: int, by_batch: Sequence[Expr]) -> int:
    """How many consecutive lines have the same of each of these, which are [lines, m, n]."""
    innermost = ((view.axes[0] or [(1, 0)])[-1] for x in by_batch for view in x.views())
    return math.gcd(lines, *(1 if stride else size for size, stride in innermost))


def one_per_batch(x: Expr, rows: int) -> Expr:
    """[lines, m, n] as [batch, m, n]."""
    return x.reshape(-1, rows, *x.shape[1:]).slice(1, 0, 1).reshape(-1, *x.shape[1:])


def _view(x: Expr) -> View:
    views = set(x.views("placeholder"))
    if len(views) != 1:
        raise Declined(_TRANSPOSED if views else "an op ignores the values of the scores")
    return views.pop()


def _placed(name: Name, like: Expr, view: View) -> Expr:
    return node("placeholder", "float", like.shape, payload=name, view=view)
