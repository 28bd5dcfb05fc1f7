"""MatMul."""

from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgraph.graph import DType, FpMath, GraphError, Op
from jaxgraph.ops.attributes import Attribute, expect_broadcast
from jaxgraph.ops.numerics import as_f32, isolate_product, product_precision
from jaxgraph.ops.registry import op
from jaxgraph.ops.traits import Traits, row_major

# Every mode permits an f32 accumulator, so that is what all of them get.
AccumulationMode = Literal["strict", "relaxed", "any", "f32", "f16", "s32"]

_NARROW_PRODUCT = 8  # rows or columns, under which XLA does not sum in blocks
# The sizes, best first, into which a depth is cut where its sums would drift.
_PIECES = range(512, 127, -1)


def _depth(node: Op) -> int:
    a = node.inputs[0]
    return a.shape[-2 if node.attrs["transpose_a"] and a.rank > 1 else -1]


def _batched(node: Op, position: int) -> bool:
    return position == 0 or (position == 1 and node.inputs[1].rank == node.inputs[0].rank > 2)


@op(
    "MatMul",
    Traits(
        "product",
        "matmul",
        roles=["data", "weights", "bias"],
        order=row_major,
        batched=_batched,
        flops=lambda node: 2 * node.outputs[0].size * _depth(node),
        terms=_depth,
    ),
    widens=False,
    attrs={"accumulation_mode": Attribute(AccumulationMode, "strict")},
)
def matmul(
    a: Array,
    b: Array,
    bias: Array | None = None,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    node: Op,
    fpmath: FpMath,
) -> Array:
    a = a.mT if transpose_a and a.ndim > 1 else a
    b = b.mT if transpose_b and b.ndim > 1 else b
    _check_shapes(a, b, transpose_b)
    if a.dtype != b.dtype or a.dtype.itemsize == 1:
        a, b = as_f32(a), as_f32(b)
    precision = product_precision(fpmath, node.inputs[0].dtype, node.inputs[1].dtype)
    if transpose_b and a.ndim > 1 and b.ndim == 2 and a.size == a.shape[-1]:
        # For a single row, XLA's CPU backend would copy all of b to transpose it.
        spare = int(a.dtype == DType.bf16.numpy)  # as in `matrix_product`
        columns = jnp.pad(a.reshape(a.size, 1), [(0, 0), (0, spare)])
        y = matrix_product(b.mT, columns, precision)[:, 0].reshape(*a.shape[:-1], b.shape[1])
    else:
        y = matrix_product(a, b, precision)
    if bias is None:
        return y
    if bias.size == 1:
        return y + as_f32(bias).reshape(())
    expect_broadcast("bias", bias.shape, y.shape)
    return y + lax.broadcast_to_rank(as_f32(bias), y.ndim)


def matrix_product(a: Array, b: Array, precision: lax.Precision) -> Array:
    """As `jnp.matmul` into f32, around XLA's slow paths and without its drift."""
    if a.ndim < 2 or b.ndim < 2:
        y = matrix_product(a[None] if a.ndim < 2 else a, b[:, None] if b.ndim < 2 else b, precision)
        return lax.squeeze(y, [axis for axis, x in ((-2, a), (-1, b)) if x.ndim < 2])
    if a.dtype == DType.bf16.numpy and a.size == a.shape[-1] > 0:
        # On the CPU, XLA widens all of b for a single row, but has a bf16 kernel for two.
        two_rows = jnp.pad(a, [(0, 0)] * (a.ndim - 2) + [(0, 1), (0, 0)])
        return matrix_product(two_rows, b, precision)[..., :1, :]
    if b.ndim > 2:
        rank = max(a.ndim, b.ndim)
        a, b = lax.broadcast_to_rank(a, rank), lax.broadcast_to_rank(b, rank)
    if a.dtype == DType.bf16.numpy and jax.__version_info__ < (0, 12):
        # XLA would fold a late transpose into the product, which then has no bf16 kernel to run.
        a = lax.optimization_barrier(a)
    matmul = partial(jnp.matmul, precision=precision, preferred_element_type=np.float32)
    (rows, depth), columns = a.shape[-2:], b.shape[-1]
    if depth <= _longest_sum(rows, columns) or not 0 < min(rows, columns) <= min(_PIECES):
        return matmul(a, b)
    piece = next((size for size in _PIECES if depth % size == 0), _PIECES[0])
    end = depth - depth % piece
    left = a[..., :end].reshape(*a.shape[:-1], -1, piece).swapaxes(-2, -3)
    right = b[..., :end, :].reshape(*b.shape[:-2], -1, piece, b.shape[-1])
    total = isolate_product(matmul(left, right)).sum(-3)
    return total + matmul(a[..., end:], b[..., end:, :]) if end < depth else total


def _longest_sum(rows: int, columns: int) -> int:
    """XLA adds terms one after another for one row or few sums, and in lanes for one column.

    With AVX2 it also adds long runs for the columns at a matrix's ragged edge.
    """
    if rows == 1 or max(rows, columns) < _NARROW_PRODUCT:
        return 1 << 12
    return 1 << 15 if columns == 1 else 1 << 14


def _check_shapes(a: Array, b: Array, transpose_b: bool) -> None:
    if not a.ndim or not b.ndim:
        raise GraphError("a scalar is no operand of a matrix product", hint="use Multiply")
    inner = b.shape[-2] if b.ndim > 1 else b.shape[0]
    if a.shape[-1] != inner:
        fix = f"the second input fits if transposed; set transpose_b to {int(not transpose_b)}"
        raise GraphError(
            f"inner dimensions differ, {a.shape[-1]} and {inner}",
            hint=fix if a.shape[-1] == b.shape[-1] else "",
        )
    try:
        jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise GraphError(
            f"batch dimensions {list(a.shape[:-2])} and {list(b.shape[:-2])} do not broadcast"
        ) from None
