"""Prove that a mask leaves some scores without any effect, and find them before they are computed.

A probability is exactly 0 if its score lies far enough below the largest of its row. That one is
not known yet, so a kernel skips the scores that cannot exceed `LOW`, and sees afterwards that each
row's largest is above `SAFE`. Where it is not, as in a fully masked row, the kernel starts again.
"""

import math
from collections.abc import Callable, Sequence

from jaxgraph.kernels.cpu.expr.nodes import Expr, Supplied, literal, node, placeholder
from jaxgraph.kernels.cpu.kernel import KernelBuilder, Lanes
from jaxgraph.kernels.cpu.vector import math as fn
from jaxgraph.kernels.cpu.vector.ir import Index, IrValue, Variable

LOW = -1024.0
SAFE = LOW + 128  # exp(-128) is 0 in f32
THRESHOLD = Supplied("threshold")  # `LOW`, or less where a kernel starts again
_ROUNDING = 1.25  # more than the rounding of operands and sums can add to a product
_MONOTONIC = ("round_to", "shorten", "unfused")


def masks_in(scores: Expr) -> dict[Expr, str]:
    """What may be masks, each with the primitive that applies it: `select_n`, `add` or `sub`."""
    return {
        arg: x.op
        for x in scores.nodes()
        if x.op in ("select_n", "add", "sub") and x.placeholders()
        for arg in x.args
        if not arg.placeholders() and (arg.varies(1) or arg.varies(2))
    }


def has_a_diagonal(scores: Expr) -> bool:
    """Whether the edge of a mask may run across the rows and the keys, as a causal one does."""
    return any(x.varies(1) and x.varies(2) for x in masks_in(scores))


def negligible(scores: Expr | None, zeros: Sequence[Expr]) -> Expr:
    """A condition under which `scores` is at most THRESHOLD, and each of `zeros` is 0.

    Each placeholder in it stands for a bound on the magnitude of that value.
    """
    conditions = [_Bounds(x).size[x].apply("eq", 0.0, kind="bool") for x in zeros]
    if scores:
        threshold = placeholder(scores.shape, THRESHOLD)
        conditions.append(_Bounds(scores).upper[scores].apply("le", threshold, kind="bool"))
    while len(conditions) > 1:
        conditions.append(conditions.pop().apply("and", conditions.pop()))
    return conditions[0]


class _Bounds:
    """For each node, one bound on its magnitude and one on its value.

    Wherever the node may be NaN, or nothing is known, both are NaN or +inf.
    """

    def __init__(self, root: Expr) -> None:
        self.size: dict[Expr, Expr] = {}
        self.upper: dict[Expr, Expr] = {}
        self._unknown = literal(math.nan, "float", root.shape)
        self._varying: set[Expr] = set()  # with the placeholders
        for x in root.nodes():
            if x.op == "placeholder" or self._varying.intersection(x.args):
                self._varying.add(x)
                self.size[x] = self._size(x) if x.kind == "float" else self._unknown
                self.upper[x] = self._upper(x) if x.kind == "float" else self._unknown
            elif x.kind == "float":
                self.size[x], self.upper[x] = x.apply("abs"), x

    def _size(self, x: Expr) -> Expr:
        sizes = [self.size.get(arg, arg) for arg in x.args]
        match x.op:
            case "placeholder":
                return x
            case "neg" | "abs":
                return sizes[0]
            case "add" | "sub" | "max" | "min" | "at_least" | "at_most":
                return sizes[0].apply("add", sizes[1])
            case "mul" | "square":
                return _like(x, sizes)
            case "div" if x.args[1] not in self._varying:
                return _like(x, sizes)
            case "select_n" if x.args[0] not in self._varying:
                return _like(x, sizes)
            case "tanh" | "logistic":
                return sizes[0].apply("mul", 0.0).apply("add", 1.0)
            case "exp":
                return self.upper[x.args[0]].apply("add", 1.0).apply("exp")
        return _like(x, sizes) if x.op in _MONOTONIC else self._unknown

    def _upper(self, x: Expr) -> Expr:
        uppers = [self.upper.get(arg, arg) for arg in x.args]
        fixed = [arg not in self._varying for arg in x.args]
        if x.op in (*_MONOTONIC, "add", "max", "at_least"):
            return _like(x, uppers)
        if (x.op == "select_n" and fixed[0]) or (x.op == "sub" and fixed[1]):
            return _like(x, uppers)
        if (x.op == "mul" and any(fixed)) or (x.op == "div" and fixed[1]):
            factor = x.args[fixed.index(True)]
            is_positive = factor.apply("gt", 0.0, kind="bool")
            keeps_order = is_positive.apply("and", factor.apply("lt", math.inf, kind="bool"))
            return keeps_order.apply("select_n", self.size[x], _like(x, uppers), kind="float")
        return self.size[x]


def _like(x: Expr, args: Sequence[Expr]) -> Expr:
    return node(x.op, x.kind, x.shape, tuple(args), x.payload)


def largest(k: KernelBuilder, matrix: Expr, batch: Index, first: Index, count: Index) -> IrValue:
    """The largest magnitude in `count` lines of [batch, lines, columns]. A NaN counts as that."""
    spans = [(first, count), (0, matrix.shape[-1])]
    if matrix.stride(-1, k.lanes) != 1 and matrix.stride(-2, k.lanes) == 1:
        matrix, spans = matrix.swapped, spans[::-1]

    def larger(x: IrValue, y: IrValue) -> IrValue:
        return k.intrinsic("smax", x, y)

    bits = Variable(k.lift(0, k.integers))
    for line in k.range(spans[0][1]):
        for at, live in k.vectors(spans[1][1]):
            index = [batch, spans[0][0] + line, spans[1][0] + at]
            value = k.evaluate(matrix, index, Lanes(-1, live, aligned=isinstance(spans[1][0], int)))
            magnitude = fn.absolute(k.select(k.mask(live), value, 0.0))
            bits.value = larger(bits.value, magnitude.bitcast(k.integers))
    return fn.across(bits.value, larger).bitcast(k.floats)


def product_bound(left: IrValue, right: IrValue, depth: int) -> IrValue:
    """From the largest magnitudes of its operands."""
    return left * right * (depth * _ROUNDING)


def is_finite(x: IrValue) -> IrValue:
    """Of a vector whose lanes are alike."""
    return x.k.any(fn.absolute(x) < math.inf)


def trimmed(
    k: KernelBuilder, size: Index, step: int, any_counts: Callable[[Index], IrValue]
) -> tuple[Index, Index]:
    """What is left of 0 to `size`, in whole steps, without those at its ends that do not count."""
    low, high = Variable(k.lift(0)), Variable(k.lift(size))
    for loop in k.forever():
        loop.unless(high.value > 0)
        loop.unless(~any_counts(high.value - step))
        high.value -= step
    for loop in k.forever():
        loop.unless(low.value + step < high.value)
        loop.unless(~any_counts(low.value))
        low.value += step
    return low.value, high.value
