"""Reductions of floats."""

from jaxgraph.frontend.jax_import.rules.registry import Site, float_rule
from jaxgraph.graph import Tensor


def _as_kind(primitive: str, kind: str) -> None:
    @float_rule(primitive)
    def reduce(site: Site, x: Tensor) -> Tensor:
        if axes := sorted(axis for axis in site.params["axes"] if x.shape[axis] > 1):
            kept = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
            x = site.emit.op(kind, x, to=(x.dtype, kept), axes=axes, keep_dims=True)
        return site.emit.reshape(x, site.shape)


_as_kind("reduce_sum", "ReduceSum")
_as_kind("reduce_max", "ReduceMax")
_as_kind("reduce_min", "ReduceMin")
_as_kind("reduce_prod", "ReduceProd")
