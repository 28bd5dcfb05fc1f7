"""Attention on cuDNN's flash kernel, with the graph's own ops for the values that it gets wrong.

cuDNN takes a scale that is fixed at compile time, and a 16-bit bias that must stay far from the
lowest float. A graph's scale and mask are run-time data. So each run first checks that the scores
are moderate and that the mask either hides a key outright or survives the cast. If not, as for a
row masked wholly with a finite value, the run takes the other branch of a `cond`.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgraph.graph import DType, Op, Shape
from jaxgraph.kernels.candidate import Candidate, Declined
from jaxgraph.kernels.gpu.attention_pattern import Pattern, match
from jaxgraph.kernels.gpu.scope import GpuScope, Values, make_step
from jaxgraph.kernels.step import Step
from jaxgraph.ops.numerics import as_f32, narrow, round_to

# With scores and each row's largest bias inside these bounds, a key whose bias is under HIDING has
# weight exp(-3072), which is 0 whatever stands in for that bias.
MAX_SCORE = 2048.0
MAX_BIAS = 1024.0
HIDING = -8192.0
HIDDEN = -32768.0  # finite in f16; cuDNN miscomputes the difference of two huge negative numbers

MAX_DEPTH = 256  # from Hopper on; older cards refuse more than 128 when the step is tried out
MAX_BATCH = 65535  # a dimension of CUDA's grid
MIN_ROWS = 16  # for each key; with fewer, reading the keys for the check costs more than is saved


@dataclass(frozen=True)
class Heads:
    """The leading axes of the scores, sorted into cuDNN's batch, key heads, and groups."""

    batch: Shape
    key_heads: Shape
    group: Shape  # the query heads that share a key head

    @classmethod
    def of(cls, pattern: Pattern) -> "Heads":
        leading = pattern.shape[:-2]
        own = max(_last_real_axis(t.shape, len(leading)) for t in (pattern.keys, pattern.values))
        # JAX wants tokens before heads. Calling each key head a batch entry saves transposing the
        # keys, but a mask that differs between entries would then be repeated for each head.
        shared_mask = not any(_last_real_axis(t.shape, len(leading)) for t in pattern.masks)
        split = own if shared_mask else min(own, 1)
        return cls(leading[:split], leading[split:own], leading[own:])

    def arrange(self, x: Array, grouped: bool) -> Array:
        """[..., tokens, depth] as [batch, tokens, heads, depth]."""
        group = self.group if grouped else (1,) * len(self.group)
        x = jnp.broadcast_to(x, (*self.batch, *self.key_heads, *group, *x.shape[-2:]))
        return x.reshape(math.prod(self.batch), -1, *x.shape[-2:]).swapaxes(1, 2)

    def arrange_bias(self, bias: Array, matrix: Shape) -> Array:
        """As [batch or 1, heads or 1, queries, keys]."""
        split = len(self.batch)
        batch, heads = bias.shape[:split], bias.shape[split:-2]
        batch = self.batch if math.prod(batch) > 1 else batch
        heads = (*self.key_heads, *self.group) if math.prod(heads) > 1 else heads
        bias = jnp.broadcast_to(bias, (*batch, *heads, *matrix))
        return bias.reshape(math.prod(batch), math.prod(heads), *matrix)


def _last_real_axis(shape: Shape, leading_rank: int) -> int:
    """How many of the leading axes it takes to reach the last one that is not broadcast."""
    leading = (*(1,) * (leading_rank + 2 - len(shape)), *shape)[:leading_rank]
    return max((axis + 1 for axis, size in enumerate(leading) if size > 1), default=0)


def cudnn_attention(scope: GpuScope, first: Op) -> Iterator[Candidate]:
    pattern = match(scope, first)
    heads = Heads.of(pattern)
    _require_support(pattern, heads)
    made = {t.id for op in pattern.ops for t in op.outputs}
    inputs = [t for op in pattern.ops for t in op.inputs if t.id not in made]
    compute = partial(_attend, scope, pattern, heads)
    guard = scope.temporary(DType.boolean)
    step = make_step("cudnn_attention", pattern.ops, inputs, [pattern.result, guard], compute)
    step = replace(step, guard=guard)

    def emit() -> list[Step]:
        scope.try_out(step)
        return [step]

    yield Candidate(step.impl, pattern.ops, pattern.queries.dtype.bits / 8, emit)


def _require_support(pattern: Pattern, heads: Heads) -> None:
    q, k, v = pattern.queries, pattern.keys, pattern.values
    if not q.dtype == k.dtype == v.dtype or q.dtype not in (DType.bf16, DType.f16):
        raise Declined("cuDNN's attention takes queries, keys and values all in bf16 or all in f16")
    if pattern.result.dtype != q.dtype:
        raise Declined(f"cuDNN would round the {pattern.result.dtype} result to {q.dtype}")
    depth, (rows, keys) = pattern.depth, pattern.shape[-2:]
    if depth % 8 or not 0 < depth <= MAX_DEPTH or pattern.result.shape[-1] != depth:
        raise Declined(f"cuDNN needs one head size, a multiple of 8 up to {MAX_DEPTH}")
    if pattern.result.shape[:-1] != pattern.shape[:-1]:
        raise Declined("the values have more heads than the scores")
    if rows * math.prod(heads.group) < MIN_ROWS or keys < 2 or not pattern.result.size:
        raise Declined("there are too few queries or keys to repay a flash kernel")
    if pattern.masks and keys % 8:
        raise Declined("a mask's rows must be a multiple of 8 long")
    if math.prod(heads.batch) > MAX_BATCH:
        raise Declined(f"the batch has more than {MAX_BATCH} entries")


def _attend(scope: GpuScope, pattern: Pattern, heads: Heads, values: Values) -> list[Array]:
    q, k, v = pattern.operands(values)
    scale, mask, safe = pattern.scale_and_mask(scope, values, HIDING)
    # At the usual scale, or a power of two times it, this changes no digit of the queries.
    fixed_scale = 1 / math.sqrt(pattern.depth) if pattern.scaled else 1.0
    q = (as_f32(q) * (scale / fixed_scale)).astype(q.dtype)
    safe &= _longest_row(q) * _longest_row(k) * fixed_scale <= MAX_SCORE  # false for a NaN

    if pattern.nan_fill:  # under these bounds, only an empty row has a NaN among its probabilities
        safe &= (values[pattern.nan_fill.id] == 0).all()

    bias = empty = None
    if mask is not None:
        largest = mask.max(axis=-1, keepdims=True)
        empty, hidden = largest == -jnp.inf, mask <= HIDING
        bias = jnp.where(empty, 0, jnp.where(hidden, HIDDEN, mask))
        lossless = round_to(bias, pattern.queries.dtype) == bias
        safe &= (empty | (abs(largest) <= MAX_BIAS)).all() & lossless.all()
        bias = bias.astype(q.dtype)

    def flash() -> Array:
        y = jax.nn.dot_product_attention(
            heads.arrange(q, grouped=True),
            heads.arrange(k, grouped=False),
            heads.arrange(v, grouped=False),
            None if bias is None else heads.arrange_bias(bias, pattern.shape[-2:]),
            scale=fixed_scale,
            is_causal=pattern.causal,
            implementation="cudnn",
        )
        y = y.swapaxes(1, 2).reshape(pattern.result.shape)
        if empty is not None:
            y = jnp.where(empty, 0 if pattern.empty_rows_are_zero else jnp.nan, y)
        return narrow(y, pattern.result.dtype)

    def op_by_op() -> Array:
        results = dict(values)
        scope.run(pattern.ops, results)
        return results[pattern.result.id]

    return [lax.cond(safe, flash, op_by_op), safe]


def _longest_row(x: Array) -> Array:
    return jnp.sqrt(jnp.square(as_f32(x)).sum(axis=-1).max())
