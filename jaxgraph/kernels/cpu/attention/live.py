"""Find the live length of a cache: the keys from which on both scores and values are masked.

Such a key adds 0 times 0 to the result, whatever the cache holds there, so no kernel reads it.
"""

import math
from contextlib import suppress
from typing import NamedTuple

from jaxgraph.kernels.candidate import Declined
from jaxgraph.kernels.cpu.attention.problem import Attention
from jaxgraph.kernels.cpu.expr.from_jaxpr import without_rounding
from jaxgraph.kernels.cpu.expr.nodes import Expr, iota
from jaxgraph.kernels.cpu.kernel import KernelBuilder, Lanes
from jaxgraph.kernels.cpu.vector.ir import Index


class LivePart(NamedTuple):
    length: Expr  # [batch, 1, 1]
    scores: Expr  # this and `values` hold only for the keys below that length
    values: Expr


def live_part(problem: Attention) -> LivePart | None:
    with suppress(Declined):
        scores, values = _cut(problem.scores, -math.inf), _cut(problem.values, 0.0)
        if scores and values and scores[0] is values[0] and not problem.weights:
            return LivePart(*scores, values[1])
    return None


def live_keys(k: KernelBuilder, problem: Attention, batch: Index) -> Index:
    """How many keys of a batch count."""
    part, keys = live_part(problem), problem.keys.shape[1]
    if not part:
        return keys
    length = k.first(k.evaluate(part.length, [batch, 0, 0], Lanes(-1, 1))).cast("sext", "i64")
    return k.min(k.max(length, 0), keys)


def _cut(x: Expr, filler: float) -> tuple[Expr, Expr] | None:
    """The length and the value in `where(key < length, value, filler)`."""
    x = without_rounding(x, x.exact_type)
    if x.op != "select_n":
        return None
    condition, no, yes = x.args
    if condition.op != "lt" or no.op != "literal" or no.number != filler:
        return None
    key, length = condition.args
    if key is not iota(x.shape, 2) or length.varies(1) or length.varies(2):
        return None
    return length.slice(1, 0, 1).slice(2, 0, 1), yes
