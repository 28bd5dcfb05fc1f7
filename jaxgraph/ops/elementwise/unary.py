"""Elementwise ops of one input, and their gradients.

The gradients are spelled out because autodiff picks other values than oneDNN at the kinks.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import numpy as np
from jax import Array, lax

from jaxgraph.graph import GraphError, Op
from jaxgraph.ops.attributes import Attribute, expect_shape
from jaxgraph.ops.numerics import exact_quotient, normal_distribution, round_even, select
from jaxgraph.ops.registry import NUMBERS, OPS, Function, op
from jaxgraph.ops.sizes import (
    Goal,
    Wants,
    gives_size,
    gives_times,
    wants_nonzero,
    wants_positive_for_a_sign,
    wants_size,
    wants_the_same,
)
from jaxgraph.ops.traits import Traits, first_two_inputs

GeluMode = Literal["gelu_erf", "gelu_tanh"]

_GELU_SCALE = math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715


def _wants_the_bend(node: Op, result: Goal) -> Goal:
    """For a function that is linear for large operands, and bends within a few units of zero."""
    return Goal(min(result.rms or 2.0, 4.0), result.sign)


def _wants_positive(node: Op, result: Goal) -> Goal:
    return Goal(None, "positive")


def _wants_for_log(node: Op, result: Goal) -> Goal:
    return Goal(None if result.sign == "any" else 3.0, "positive")


_unary = partial(Traits, "elementwise", "unary")
_GATE = _unary(wants=_wants_the_bend, gives=gives_times(0.7))


def _plain(kind: str, function: Callable[[Array], Array], traits: Traits) -> None:
    op(kind, traits)(lambda x: function(x))


_plain("Abs", lax.abs, _unary(wants=_wants_the_bend, sign="non_negative"))
_plain(
    "Exp",
    lax.exp,
    _unary(
        cancels=False,
        wants=wants_size(1.0),
        gives=lambda node, size: math.exp(min(size, 2.0) ** 2),
        sign="non_negative",
        saturates=True,
    ),
)
_plain("Log", lax.log, _unary(wants=_wants_for_log, gives=gives_size(1.0)))
_plain(
    "Reciprocal",
    lambda x: exact_quotient(np.float32(1), x),
    _unary(cancels=False, wants=wants_nonzero, gives=lambda node, size: 1 / size),
)
_plain("Log1p", lax.log1p, _unary(wants=_wants_positive, gives=gives_size(0.7)))
_plain("Expm1", lax.expm1, _unary(wants=wants_size(1.0), gives=gives_size(2.0), saturates=True))
_plain("Erf", lax.erf, _unary(wants=wants_size(1.0), gives=gives_size(0.7), saturates=True))
_plain(
    "Erfc",
    lax.erfc,
    _unary(wants=wants_size(1.0), gives=gives_size(1.2), sign="non_negative", saturates=True),
)
_WAVE = _unary(wants=wants_size(2.0), gives=gives_size(0.7))
_plain("Sin", lax.sin, _WAVE)
_plain("Cos", lax.cos, _WAVE)
_ROUNDING = _unary(wants=wants_size(8.0))
_plain("Round", round_even, _ROUNDING)
_plain("Floor", lax.floor, _ROUNDING)
_plain("Ceil", lax.ceil, _ROUNDING)
_plain(
    "Sigmoid",
    lax.logistic,
    _unary(wants=wants_size(1.5), gives=gives_size(0.6), sign="non_negative", saturates=True),
)
_plain(
    "Sqrt",
    lax.sqrt,
    _unary(
        cancels=False,
        wants=_wants_positive,
        gives=lambda node, size: math.sqrt(size),
        sign="non_negative",
    ),
)
_plain(
    "Square",
    lambda x: x * x,
    _unary(
        cancels=False,
        gives=lambda node, size: 1.7 * size * size,
        sign="non_negative",
        saturates=True,
    ),
)
_plain("Tanh", lax.tanh, _unary(wants=wants_size(1.0), gives=gives_size(0.7), saturates=True))


@op("Sign", _unary(gives=gives_size(1.0)), types={"x": NUMBERS}, results=[NUMBERS])
def sign(x: Array) -> Array:
    return lax.sign(x)


@op("ReLU", _unary(wants=wants_positive_for_a_sign, gives=gives_times(0.7), sign="non_negative"))
def relu(x: Array) -> Array:
    return select(x <= 0, 0.0, x)  # lax.max can lose a NaN; see numerics.maximum


def _wants_the_bounds(node: Op, result: Goal) -> Goal:
    bounds = [abs(node.attrs[name]) for name in ("min", "max") if 0 < abs(node.attrs[name]) < 1e4]
    return Goal(min(0.7 * max(bounds, default=1.0), result.rms or math.inf), result.sign)


def _clamped_size(node: Op, size: float) -> float:
    bound: float = max(abs(node.attrs["min"]), abs(node.attrs["max"]))
    return min(size, bound)


@op("Clamp", _unary(wants=_wants_the_bounds, gives=_clamped_size))
def clamp(x: Array, *, min: float, max: float) -> Array:
    x = select(x < min, min, x)
    return select(x > max, max, x)


@op("Elu", _unary(wants=_wants_the_bend))
def elu(x: Array, *, alpha: float) -> Array:
    # The unused branch must stay finite, or it turns the gradient into NaN.
    return select(x > 0, x, alpha * lax.expm1(select(x > 0, 0.0, x)))


@op("GELU", _GATE)
def gelu(x: Array, *, mode: GeluMode = "gelu_erf") -> Array:
    return x * _gelu_gate(x, mode)


def _gelu_gate(x: Array, mode: GeluMode) -> Array:
    """Not (1 + erf) / 2 or (1 + tanh) / 2, which lose every digit as x falls towards -5."""
    if mode == "gelu_erf":
        return normal_distribution(x)
    return lax.logistic(x * (2 * _GELU_SCALE + 2 * _GELU_SCALE * _GELU_CUBIC * (x * x)))


@op(
    "HardSigmoid",
    _unary(
        wants=lambda node, result: Goal(0.4 / (abs(node.attrs["alpha"]) or 1.0)),
        gives=gives_size(0.6),
        sign="non_negative",
        saturates=True,
    ),
)
def hard_sigmoid(x: Array, *, alpha: float, beta: float) -> Array:
    return clamp(alpha * x + beta, min=0, max=1)


@op("HardSwish", _GATE)
def hard_swish(x: Array) -> Array:
    return x * hard_sigmoid(x, alpha=1 / 6, beta=0.5)


@op("LeakyReLU", _unary(cancels=False, wants=wants_the_same, sign="kept"))
def leaky_relu(x: Array, *, alpha: float) -> Array:
    return select(x > 0, x, alpha * x)


@op("Mish", _GATE)
def mish(x: Array) -> Array:
    return x * _mish_gate(x)


def _mish_gate(x: Array) -> Array:
    """tanh(ln(1 + e^x)) from one exponential. It is 1 in f32 long before x reaches 20."""
    e = lax.exp(lax.min(x, np.float32(20)))
    n = e * (e + 2)
    return n / (n + 2)


@op("Pow", _unary(wants=_wants_positive, saturates=True), attrs={"beta": Attribute(float)})
def power(x: Array, exponent: Array | None = None, *, node: Op) -> Array:
    """Files of oneDNN 0.x give the exponent as a tensor."""
    if (exponent is None) == ("beta" not in node.attrs):
        raise GraphError("give the exponent either as the attribute beta or as a second input")
    if exponent is not None:
        return x**exponent
    beta = node.attrs["beta"]
    return lax.integer_pow(x, int(beta)) if beta in (1, 2, 3) else lax.pow(x, np.float32(beta))


@op("SoftPlus", _unary(wants=_wants_the_bend))
def soft_plus(x: Array, *, beta: float = 1.0) -> Array:
    if beta == 0:
        raise GraphError("beta must not be 0")
    scaled = beta * x
    positive = scaled > 0
    tail = lax.log1p(lax.exp(select(positive, -scaled, scaled))) * (1 / beta)
    return select(positive, x + tail, tail)


def _backward(
    forward: str, *, use_dst: bool = False, gated: bool = False, wants: Wants | None = None
) -> Callable[[Function], Function]:
    """Register dx = dy * slope(x, **attrs), with the attributes of the forward kind."""

    def register(slope: Function) -> Function:
        attrs = dict(OPS[forward].attrs) | ({"use_dst": Attribute(bool, True)} if use_dst else {})
        traits = _unary(
            gradient_of=forward,
            roles=["data", "gradient"],
            batched=first_two_inputs,
            wants=wants or OPS[forward].traits.wants,
        )

        @op(f"{forward}Backward", traits, attrs=attrs)
        def backward(x: Array, dy: Array, *, node: Op) -> Array:
            expect_shape("dy", dy.shape, x.shape)
            factor: Array = slope(x, **node.attrs)
            if factor.dtype == bool:  # a closed gate gives 0 even for an infinite dy
                return select(lax.ne(x, x), x, select(factor, dy, 0.0))
            return select(factor == 0, 0.0, dy * factor) if gated else dy * factor

        return slope

    return register


@_backward("Abs")
def _abs_slope(x: Array) -> Array:
    return select(x > 0, 1.0, select(x < 0, -1.0, x))


@_backward("Clamp", use_dst=True)
def _clamp_slope(x: Array, *, min: float, max: float, **_: Any) -> Array:
    return (x > min) & (x < max)


@_backward("Elu", use_dst=True)
def _elu_slope(x: Array, *, alpha: float, use_dst: bool) -> Array:
    return select(x > 0, 1.0, x + alpha if use_dst else alpha * lax.exp(x))


@_backward("GELU")
def _gelu_slope(x: Array, *, mode: GeluMode) -> Array:
    gate = _gelu_gate(x, mode)
    if mode == "gelu_erf":
        return gate + x * lax.exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))
    square = lax.min(x * x, np.float32(400))  # the gate is flat out there; this must not overflow
    return gate + x * (gate * (1 - gate)) * (2 * _GELU_SCALE * (1 + 3 * _GELU_CUBIC * square))


@_backward("HardSigmoid", gated=True)
def _hard_sigmoid_slope(x: Array, *, alpha: float, beta: float) -> Array:
    line = alpha * x + beta
    return select((line <= 0) | (line >= 1), 0.0, select(lax.ne(x, x), x, alpha))


@_backward("HardSwish", gated=True)
def _hard_swish_slope(x: Array) -> Array:
    return select(x <= -3, 0.0, select(x >= 3, 1.0, x * (1 / 3) + 0.5))


@_backward("Mish")
def _mish_slope(x: Array) -> Array:
    gate = _mish_gate(x)
    return gate + x * lax.logistic(x) * (1 - gate * gate)


@_backward("ReLU", use_dst=True, wants=wants_size(None))  # both signs, so that the gate shows
def _relu_slope(x: Array, **_: Any) -> Array:
    return x > 0


@_backward("Sigmoid", use_dst=True)
def _sigmoid_slope(x: Array, *, use_dst: bool) -> Array:
    return x * (1 - x) if use_dst else lax.logistic(x) * lax.logistic(-x)


@_backward("SoftPlus")
def _soft_plus_slope(x: Array, *, beta: float) -> Array:
    return lax.logistic(beta * x)


@_backward("Sqrt", use_dst=True)
def _sqrt_slope(x: Array, *, use_dst: bool) -> Array:
    return 0.5 / (x if use_dst else lax.sqrt(x))


@_backward("Tanh", use_dst=True)
def _tanh_slope(x: Array, *, use_dst: bool) -> Array:
    y = x if use_dst else lax.tanh(x)
    return (1 - y) * (1 + y)
