"""Reductions of numbers."""

from collections.abc import Sequence

from jax import lax

from jaxgraph.frontend.jax_import.rules.registry import FLOATS, Site, float_rule, rule
from jaxgraph.graph import DType, Tensor
from jaxgraph.ops import definition


def _as_kind(primitive: str, kind: str) -> None:
    @rule(primitive)
    def reduce(site: Site, x: Tensor) -> Tensor | None:
        if x.dtype not in (*FLOATS, DType.s32) or x.dtype not in definition(kind).operands["x"]:
            return None
        if axes := sorted(axis for axis in site.params["axes"] if x.shape[axis] > 1):
            kept = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
            x = site.emit.op(kind, x, to=(x.dtype, kept), axes=axes, keep_dims=True)
        return site.emit.reshape(x, site.shape)


_as_kind("reduce_sum", "ReduceSum")
_as_kind("reduce_max", "ReduceMax")
_as_kind("reduce_min", "ReduceMin")
_as_kind("reduce_prod", "ReduceProd")


@float_rule("psum")
def sum_over_vmap(site: Site, *operands: Tensor) -> Sequence[Tensor] | None:
    """`vmap` has turned the name of its axis into a position."""
    axes = site.params["axes"]
    if site.params["axis_index_groups"] or not all(isinstance(axis, int) for axis in axes):
        return None
    return site.trace(lambda *xs: [lax.reduce_sum(x, axes) for x in xs], *operands)
