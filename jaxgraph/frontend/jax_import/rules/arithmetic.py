"""Elementwise arithmetic on floats."""

import math
from collections.abc import Sequence

from jaxgraph.frontend.jax_import.rules.registry import (
    FLOATS,
    INTEGERS,
    VALUES,
    Site,
    float_rule,
    rule,
)
from jaxgraph.graph import DType, Shape, Tensor
from jaxgraph.ops import traits_of

_SAME_MEANING = {
    "abs": "Abs",
    "add": "Add",
    "add_any": "Add",
    "ceil": "Ceil",
    "cos": "Cos",
    "erf": "Erf",
    "erfc": "Erfc",
    "exp": "Exp",
    "expm1": "Expm1",
    "floor": "Floor",
    "log1p": "Log1p",
    "logistic": "Sigmoid",
    "min": "Minimum",
    "sign": "Sign",
    "sin": "Sin",
    "sqrt": "Sqrt",
    "square": "Square",
    "sub": "Subtract",
    "tanh": "Tanh",
}


def _as_kind(primitive: str, kind: str) -> None:
    float_rule(primitive)(lambda site, *xs: site.emit.elementwise(kind, *xs, dtype=site.dtype))


for _primitive, _kind in _SAME_MEANING.items():
    _as_kind(_primitive, _kind)


def _other_than(site: Site, number: float, a: Tensor, b: Tensor) -> Tensor | None:
    """One operand, at the result's shape, if the other is this number."""
    for x, other in ((a, b), (b, a)):
        if site.emit.number(other) == number and x.dtype == site.dtype:
            return site.emit.broadcast(x, site.shape)
    return None


@float_rule("mul")
def multiply(site: Site, a: Tensor, b: Tensor) -> Tensor:
    simpler = _other_than(site, 1, a, b) or _masked(site, a, b) or _masked(site, b, a)
    return simpler or site.emit.elementwise("Multiply", a, b, dtype=site.dtype)


def _masked(site: Site, x: Tensor, factor: Tensor) -> Tensor | None:
    """Under `jax.jit` a factor of booleans selects, unless it is broadcast or bf16.

    Programs rely on it: one-hot labels times log-probabilities of -inf give 0 there, not NaN.
    """
    emit, dtype = site.emit, site.dtype
    convert = emit.producer(emit.unreshaped(factor), "Convert")
    if not convert or convert.inputs[0].dtype is not DType.boolean or dtype is DType.bf16:
        return None
    if factor.shape != site.shape or x.dtype != dtype:
        return None
    mask = emit.reshape(convert.inputs[0], site.shape)
    return select(site, mask, emit.constant(0, dtype), x)


@float_rule("div")
def divide(site: Site, a: Tensor, b: Tensor) -> Tensor:
    """The sum over a window is a multiple of an AvgPool, which its division gives back."""
    emit, source = site.emit, site.sources[0]
    is_pooled = source and source[0].primitive.name == "reduce_window_sum" and a.shape == site.shape
    product = emit.producer(emit.unreshaped(a), "Multiply") if is_pooled else None
    if product and emit.number(product.inputs[1]) == emit.number(b):
        return emit.reshape(product.inputs[0], site.shape)
    return emit.elementwise("Divide", a, b, dtype=site.dtype)


@float_rule("one_minus_square")
def one_minus_square(site: Site, x: Tensor) -> Sequence[Tensor]:
    """The slope of tanh, in newer versions of JAX."""
    return site.trace(lambda array: (1 + array) * (1 - array), x)


@float_rule("max")
def maximum(site: Site, a: Tensor, b: Tensor) -> Tensor:
    if x := _other_than(site, 0, a, b):
        return site.emit.elementwise("ReLU", x)
    return _other_than(site, -math.inf, a, b) or site.emit.elementwise("Maximum", a, b)


@float_rule("log")
def logarithm(site: Site, x: Tensor) -> Tensor:
    """A graph takes the Log of a Sigmoid exactly, where JAX's underflows. An Abs parts the two."""
    emit, source = site.emit, x
    while (op := emit.producer(source)) and traits_of(op).moves:
        source = op.inputs[0]
    return emit.elementwise(
        "Log", emit.elementwise("Abs", x) if emit.producer(source, "Sigmoid") else x
    )


@float_rule("neg")
def negate(site: Site, x: Tensor) -> Tensor:
    return site.emit.elementwise("Multiply", x, site.emit.constant(-1, x.dtype))


@float_rule("rsqrt")
def reciprocal_root(site: Site, x: Tensor) -> Tensor:
    root = site.emit.elementwise("Sqrt", x, dtype=DType.f32)
    return site.emit.elementwise("Reciprocal", root, dtype=x.dtype)


@float_rule("clamp")
def clamp(site: Site, low: Tensor, x: Tensor, high: Tensor) -> Tensor:
    return site.emit.elementwise("Minimum", site.emit.elementwise("Maximum", x, low), high)


@float_rule("integer_pow")
def integer_power(site: Site, x: Tensor) -> Tensor | None:
    emit, exponent = site.emit, site.params["y"]

    def power(n: int) -> Tensor:
        if n == 1:
            return x
        squared = emit.elementwise("Square", power(n // 2))
        return emit.elementwise("Multiply", squared, x) if n % 2 else squared

    if exponent == 0:
        return emit.constant(1, x.dtype, x.shape)
    return power(exponent) if exponent > 0 else emit.elementwise("Reciprocal", power(-exponent))


@float_rule("pow")
def power(site: Site, x: Tensor, exponent: Tensor) -> Tensor:
    if (number := site.emit.number(exponent)) in (1, 2, 3):
        return site.emit.elementwise("Pow", site.emit.broadcast(x, site.shape), beta=number)
    return site.emit.elementwise("Pow", x, exponent)


@float_rule("round")
def round_even(site: Site, x: Tensor) -> Tensor | None:
    return site.emit.elementwise("Round", x) if site.params["rounding_method"] else None


@rule("convert_element_type")
def convert(site: Site, x: Tensor) -> Tensor | None:
    if x.dtype == site.dtype:
        return x
    if site.dtype in FLOATS and x.dtype in (*FLOATS, *INTEGERS) and x.dtype is not DType.s64:
        return site.emit.elementwise("TypeCast", x, dtype=site.dtype)
    return None


@rule("select_n")
def select(site: Site, which: Tensor, *choices: Tensor) -> Tensor | None:
    if which.dtype != DType.boolean or len(choices) != 2 or site.dtype not in VALUES:
        return None
    emit = site.emit
    if (chosen := emit.number(which)) is not None:
        return choices[chosen]

    def apply(operands: Sequence[Tensor], shape: Shape) -> Tensor:
        condition, no, yes = operands
        if shape not in (no.shape, yes.shape):  # a Select's condition may not enlarge its result
            no = emit.broadcast(no, shape)
        return emit.op("Select", condition, yes, no, to=(site.dtype, shape))

    return emit.on_fewest_elements([which, *choices], apply)
