"""Comparisons, logic, casts, and arithmetic on integers."""

from collections.abc import Collection

from jaxgraph.frontend.jax_import.rules.registry import FLOATS, INTEGERS, VALUES, Site, rule
from jaxgraph.graph import DType, Tensor

_BITS = (*INTEGERS, DType.boolean)


def _as_kinds(types: Collection[DType], **kinds: str) -> None:
    """These primitives have the meaning of these kinds, on operands of these types."""
    for primitive, kind in kinds.items():

        @rule(primitive)
        def same_meaning(site: Site, *operands: Tensor, kind: str = kind) -> Tensor | None:
            if all(x.dtype in types for x in operands):
                return site.emit.elementwise(kind, *operands, dtype=site.dtype)
            return None


_as_kinds(VALUES, eq="Equal", ne="NotEqual", lt="Less", le="LessEqual")
_as_kinds(VALUES, gt="Greater", ge="GreaterEqual")
_as_kinds(_BITS, **{"and": "And", "or": "Or", "xor": "Xor", "not": "Not"})
_as_kinds(FLOATS, is_finite="IsFinite")
_as_kinds(INTEGERS, add="WrappingAdd", sub="WrappingSubtract", mul="WrappingMultiply")
_as_kinds(INTEGERS, div="Quotient", rem="Remainder", max="Maximum", min="Minimum")
_as_kinds(set(INTEGERS) - {DType.s64}, sign="Sign")


@rule("neg")
def negate(site: Site, x: Tensor) -> Tensor | None:
    if x.dtype not in INTEGERS:
        return None
    return site.emit.elementwise("WrappingSubtract", site.emit.constant(0, x.dtype), x)


@rule("abs")
def absolute(site: Site, x: Tensor) -> Tensor | None:
    negated = negate(site, x)
    return negated and site.emit.elementwise("Maximum", x, negated)


@rule("convert_element_type")
def convert(site: Site, x: Tensor) -> Tensor | None:
    if x.dtype in VALUES and site.dtype in VALUES:
        return site.emit.elementwise("Convert", x, dtype=site.dtype)
    return None


def _as_extreme(primitive: str, kind: str) -> None:
    @rule(primitive)
    def of_booleans(site: Site, x: Tensor) -> Tensor | None:
        if x.dtype is not DType.boolean:
            return None
        emit, axes = site.emit, site.params["axes"]
        kept = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
        numbers = emit.elementwise("Convert", x, dtype=DType.f32)
        extreme = emit.op(kind, numbers, to=(DType.f32, kept), axes=axes, keep_dims=True)
        return emit.reshape(emit.elementwise("Convert", extreme, dtype=x.dtype), site.shape)


_as_extreme("reduce_or", "ReduceMax")
_as_extreme("reduce_and", "ReduceMin")
