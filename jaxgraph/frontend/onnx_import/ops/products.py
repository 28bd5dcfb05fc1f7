"""Products of matrices."""

import jax.numpy as jnp
from jax import Array, lax

from jaxgraph.frontend.jax_import.graph_ops import graph_op
from jaxgraph.frontend.onnx_import.ops.registry import RUNTIME, has_kinds, one_type, op


def product(
    a: Array,
    b: Array,
    bias: Array | None = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
) -> Array:
    one_type(a, b)
    if has_kinds(a) and a.size and b.size:
        operands = [a, b] if bias is None else [a, b, bias]
        return graph_op("MatMul", *operands, transpose_a=transpose_a, transpose_b=transpose_b)
    a, b = a.mT if transpose_a else a, b.mT if transpose_b else b
    y = jnp.matmul(a, b, precision=lax.Precision.HIGHEST)
    return y if bias is None else y + jnp.broadcast_to(bias, y.shape)


@op("MatMul")
def matmul(a: Array, b: Array) -> Array:
    return product(a, b)


@op("Gemm")
def gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    c = c if beta else None
    if alpha == 1 and (c is None or beta == 1):
        return product(a, b, c, bool(transA), bool(transB))
    y = product(a, b, None, bool(transA), bool(transB)) * alpha
    return (y if c is None else y + jnp.broadcast_to(c * beta, y.shape)).astype(a.dtype)


@op("FusedMatMul", domain=RUNTIME)
def fused_matmul(
    a: Array,
    b: Array,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Array:
    a, b = (
        jnp.moveaxis(x, 0, -2) if moved else x for x, moved in ((a, transBatchA), (b, transBatchB))
    )
    return product(a, b, None, bool(transA), bool(transB)) * alpha


@op("Einsum")
def einsum(*operands: Array, equation: str) -> Array:
    one_type(*operands)
    y = jnp.einsum(equation.replace(" ", ""), *operands, precision=lax.Precision.HIGHEST)
    return y.astype(operands[0].dtype)


@op("Det")
def determinant(x: Array) -> Array:
    wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    y: Array = jnp.linalg.det(wide).astype(x.dtype)
    return y
