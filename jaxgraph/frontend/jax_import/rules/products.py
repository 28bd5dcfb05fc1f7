"""`dot_general`, as a MatMul between transposes and reshapes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from jax import lax

from jaxgraph.frontend.jax_import.emitter import Emitter
from jaxgraph.frontend.jax_import.rules.registry import Site, float_rule
from jaxgraph.graph import DType, Shape, Tensor

# The algorithms that sum in f32, each with the types that XLA's CPU code then leaves unrounded.
_EXACT_TYPES = {
    lax.DotAlgorithmPreset.F32_F32_F32: {DType.f32, DType.bf16, DType.f16},
    lax.DotAlgorithmPreset.BF16_BF16_F32: {DType.f32, DType.bf16},
    lax.DotAlgorithmPreset.F16_F16_F32: {DType.f16},
}


class _Side(NamedTuple):
    """An operand, and its axes by what the product does with them."""

    tensor: Tensor
    contracted: Sequence[int]
    batch: Sequence[int]

    @property
    def free(self) -> list[int]:
        return [a for a in range(self.tensor.rank) if a not in (*self.contracted, *self.batch)]

    def sizes(self, axes: Sequence[int]) -> Shape:
        return tuple(self.tensor.shape[axis] for axis in axes)


@float_rule("dot_general")
def dot_general(site: Site, a: Tensor, b: Tensor) -> Tensor | None:
    precision = site.params["precision"]
    is_algorithm = isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset)
    if is_algorithm and not {a.dtype, b.dtype} <= _EXACT_TYPES.get(precision, set()):
        return None
    contracted, batch = site.params["dimension_numbers"]
    left, right = map(_Side, (a, b), contracted, batch)
    batches, rows, columns = len(left.batch), len(left.free), len(right.free)
    is_transposed = site.reader is not None and site.reader.primitive.name == "transpose"
    last = site.reader.params["permutation"][-1:] if is_transposed else ()
    if not (columns and any(batches <= axis < batches + rows for axis in last)):
        return _product(site.emit, left, right, site.dtype)
    # Autodiff and einsum often transpose a product. Its operands swap, so that its rows stay whole.
    swapped, middle = _product(site.emit, right, left, site.dtype), batches + columns
    order = [*range(batches), *range(middle, middle + rows), *range(batches, middle)]
    return site.emit.transpose(swapped, order)


def _product(emit: Emitter, left: _Side, right: _Side, dtype: DType) -> Tensor:
    batch, depth = left.sizes(left.batch), math.prod(left.sizes(left.contracted))
    rows, columns = left.sizes(left.free), right.sizes(right.free)
    lines = rows if rows and not batch else (math.prod(rows),)
    a = emit.transpose(left.tensor, [*left.batch, *left.free, *left.contracted])
    b = emit.transpose(right.tensor, [*right.batch, *right.contracted, *right.free])
    a = emit.reshape(a, (*batch, *lines, depth))
    b = emit.reshape(b, (*batch, depth, math.prod(columns)))
    if depth == 1:
        b = emit.reshape(b, (1,) * (a.rank - b.rank) + b.shape)
        y = emit.elementwise("Multiply", a, b, dtype=dtype)
    else:
        y = emit.op("MatMul", a, b, to=(dtype, (*batch, *lines, math.prod(columns))))
    return emit.reshape(y, (*batch, *rows, *columns))
