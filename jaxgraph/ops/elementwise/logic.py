"""Comparisons, logical ops, and arithmetic on indices as JAX and C do it."""

from jax import Array, lax

from jaxgraph.graph import DType, GraphError, Op
from jaxgraph.ops.elementwise.binary import Binary, Broadcast, align, binary_traits, common_type
from jaxgraph.ops.quantize import type_cast
from jaxgraph.ops.registry import INTEGERS, NUMBERS, VALUES, DTypes, op
from jaxgraph.ops.sizes import gives_size, wants_size
from jaxgraph.ops.traits import Traits

_BITS: DTypes = (*INTEGERS, DType.boolean)


def _boolean(node: Op) -> list[DType]:
    return [DType.boolean]


def _comparison(kind: str, holds: Binary, *, commutative: bool = False) -> None:
    @op(
        kind,
        binary_traits(roles=["compared"], commutative=commutative, gives=gives_size(0.7)),
        types={"a": VALUES, "b": VALUES},
        results=[(DType.boolean, *NUMBERS)],
        default_results=_boolean,
        computes_s64=True,
    )
    def comparison(a: Array, b: Array, *, auto_broadcast: Broadcast = "numpy") -> Array:
        return holds(*align(a, b, auto_broadcast, common_type(a, b)))


_comparison("Equal", lax.eq, commutative=True)
_comparison("NotEqual", lax.ne, commutative=True)
_comparison("Less", lax.lt)
_comparison("LessEqual", lax.le)
_comparison("Greater", lax.gt)
_comparison("GreaterEqual", lax.ge)


@op("IsFinite", Traits("elementwise", "unary"), results=[[DType.boolean]], default_results=_boolean)
def is_finite(x: Array) -> Array:
    return lax.is_finite(x)


def _one_type(node: Op) -> DType:
    types = {tensor.dtype for tensor in (*node.inputs, *node.outputs)}
    if len(types) > 1:
        raise GraphError(
            f"the inputs and the result must have one type, but have {', '.join(sorted(types))}",
            hint="Convert changes a type",
        )
    return types.pop()


def _exact(kind: str, function: Binary, types: DTypes, traits: Traits) -> None:
    """Register an op whose operands and result have one type, in which it computes."""

    @op(kind, traits, types={"a": types, "b": types}, results=[types], computes_s64=True)
    def exact(a: Array, b: Array, *, node: Op) -> Array:
        dtype = _one_type(node)
        # The generated kernels have no narrower integers.
        wide = DType.s32 if dtype.is_integer and dtype.bits < 32 else dtype
        return lax.convert_element_type(function(*align(a, b, "numpy", wide)), dtype.numpy)


_SYMMETRIC = binary_traits(roles=["term"], commutative=True, cancels=False)
_exact("And", lax.bitwise_and, _BITS, _SYMMETRIC)
_exact("Or", lax.bitwise_or, _BITS, _SYMMETRIC)
_exact("Xor", lax.bitwise_xor, _BITS, _SYMMETRIC)

_DIVIDING = binary_traits(roles=["factor", "divisor"], cancels=False)
_exact("WrappingAdd", lax.add, INTEGERS, _SYMMETRIC)
_exact("WrappingSubtract", lax.sub, INTEGERS, binary_traits(roles=["term", "subtrahend"]))
_exact("WrappingMultiply", lax.mul, INTEGERS, binary_traits(roles=["factor"], commutative=True))
_exact("Quotient", lax.div, INTEGERS, _DIVIDING)
_exact("Remainder", lax.rem, INTEGERS, _DIVIDING)


@op("Not", Traits("elementwise", "unary"), types={"x": _BITS}, results=[_BITS], computes_s64=True)
def invert(x: Array, *, node: Op) -> Array:
    _one_type(node)
    return lax.bitwise_not(x)


@op(
    "Convert",
    Traits("elementwise", "unary", cheap=True, wants=wants_size(8.0)),
    types={"x": VALUES},
    results=[VALUES],
    default_results=lambda node: [DType.s32],
    computes_s64=True,
)
def convert(x: Array, *, node: Op) -> Array:
    """Unlike TypeCast, it cuts a fraction off, and keeps an integer's low bits."""
    target = node.outputs[0].dtype
    if target.is_float:
        return type_cast(x, node=node)
    return lax.convert_element_type(x, target.numpy)
