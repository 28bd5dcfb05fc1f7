"""Unary and binary ops, and their gradients."""

import math
from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np

from jaxgraph.reference.axes import all_but, along, channel_axis, sum_to
from jaxgraph.reference.registry import Array, register

GELU_SLOPE, GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715
_FEW_ELEMENTS = 1 << 14


def _special(name: str, x: Array) -> Any:
    """SciPy takes 0.1 s to import, which the few samples of a pass would not repay."""
    if x.size <= _FEW_ELEMENTS:
        return np.vectorize(getattr(math, name), otypes=[np.float64])(x)
    return getattr(import_module("scipy.special"), name)(x)


def _normal_cdf(x: Array) -> Any:
    return _special("erfc", -x * math.sqrt(0.5)) / 2


def _sigmoid(x: Array) -> Any:
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


def _gelu_tanh(x: Array) -> Any:
    return np.tanh(GELU_SLOPE * (x + GELU_CUBIC * x * x * x))


def _gelu(x: Array, *, mode: str) -> Any:
    return x * (1 + _gelu_tanh(x)) / 2 if mode == "gelu_tanh" else x * _normal_cdf(x)


def _gelu_backward(x: Array, dy: Array, *, mode: str) -> Any:
    if mode == "gelu_tanh":
        t = _gelu_tanh(x)
        return dy * (1 + t) * (1 + x * (1 - t) * GELU_SLOPE * (1 + 3 * GELU_CUBIC * x * x)) / 2
    return dy * (_normal_cdf(x) + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi))


def _softplus(x: Array) -> Any:
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


def _mish_backward(x: Array, dy: Array) -> Any:
    t = np.tanh(_softplus(x))
    return dy * (t + x * _sigmoid(x) * (1 - t * t))


def _elu_backward(v: Array, dy: Array, *, alpha: float, use_dst: bool) -> Any:
    return dy * np.where(v > 0, 1, v + alpha if use_dst else alpha * np.exp(v))


def _hard_sigmoid_backward(x: Array, dy: Array, *, alpha: float, beta: float) -> Any:
    line = alpha * x + beta
    return _gate(x, (line > 0) & (line < 1), alpha * dy)


def _sigmoid_backward(v: Array, dy: Array, *, use_dst: bool) -> Any:
    return dy * v * (1 - v) if use_dst else dy * _sigmoid(v) * _sigmoid(-v)


def _tanh_backward(v: Array, dy: Array, *, use_dst: bool) -> Any:
    y = v if use_dst else np.tanh(v)
    return dy * (1 - y) * (1 + y)


def _pow(x: Array, exponent: Array | None = None, *, beta: float = 1.0) -> Any:
    # An array exponent keeps NumPy off its shortcuts, which differ from C's pow at -inf.
    return np.power(x, np.full_like(x, beta) if exponent is None else exponent)


def _gate(v: Array, is_open: Any, dx: Any) -> Any:
    """`dx` where the forward op has a slope and 0 elsewhere, but NaN stays NaN."""
    return np.where(np.isnan(v), v, np.where(is_open, dx, 0))


def _hard_swish_backward(x: Array, dy: Array) -> Any:
    return _gate(x, x > -3, dy * np.where(x >= 3, 1, x / 3 + 0.5))


_EXACT: dict[str, Callable[..., Any]] = {
    "Abs": lambda x: np.abs(x),
    "AbsBackward": lambda x, dy: dy * np.sign(x),
    "Clamp": lambda x, *, min, max: np.minimum(np.maximum(x, min), max),
    "ClampBackward": lambda v, dy, *, min, max: _gate(v, (min < v) & (v < max), dy),
    "Ceil": lambda x: np.ceil(x),
    "Floor": lambda x: np.floor(x),
    "Maximum": lambda a, b: np.maximum(a, b),
    "Minimum": lambda a, b: np.minimum(a, b),
    "ReLU": lambda x: np.maximum(x, 0),
    "ReLUBackward": lambda v, dy: _gate(v, v > 0, dy),
    "Round": lambda x: np.rint(x),
    "Sign": lambda x: np.sign(x),
    "Select": lambda cond, a, b: np.where(cond != 0, a, b),
}
_ROUNDED: dict[str, Callable[..., Any]] = {
    "Add": lambda a, b: a + b,
    "Cos": lambda x: np.cos(x),
    "Divide": lambda a, b: a / b,
    "Elu": lambda x, *, alpha: np.where(x > 0, x, alpha * np.expm1(x)),
    "EluBackward": _elu_backward,
    "Erf": lambda x: _special("erf", x),
    "Erfc": lambda x: _special("erfc", x),
    "Exp": lambda x: np.exp(x),
    "Expm1": lambda x: np.expm1(x),
    "GELU": _gelu,
    "GELUBackward": _gelu_backward,
    "HardSigmoid": lambda x, *, alpha, beta: np.clip(alpha * x + beta, 0, 1),
    "HardSigmoidBackward": _hard_sigmoid_backward,
    "HardSwish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "HardSwishBackward": _hard_swish_backward,
    "LeakyReLU": lambda x, *, alpha: np.where(x > 0, x, alpha * x),
    "Log": lambda x: np.log(x),
    "Log1p": lambda x: np.log1p(x),
    "Mish": lambda x: x * np.tanh(_softplus(x)),
    "MishBackward": _mish_backward,
    "Multiply": lambda a, b: a * b,
    "Pow": _pow,
    "Reciprocal": lambda x: 1 / x,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "SigmoidBackward": _sigmoid_backward,
    "Sin": lambda x: np.sin(x),
    "SoftPlus": lambda x, *, beta: _softplus(beta * x) / beta,
    "SoftPlusBackward": lambda x, dy, *, beta: dy * _sigmoid(beta * x),
    "Sqrt": lambda x: np.sqrt(x),
    "SqrtBackward": lambda v, dy, *, use_dst: dy / (2 * (v if use_dst else np.sqrt(v))),
    "Square": lambda x: x * x,
    "SquaredDifference": lambda a, b: (a - b) ** 2,
    "Subtract": lambda a, b: a - b,
    "Tanh": lambda x: np.tanh(x),
    "TanhBackward": _tanh_backward,
}
for _kind, _formula in (_EXACT | _ROUNDED).items():
    register(_kind, exact=_kind in _EXACT, elementwise=True)(_formula)


@register("BiasAdd")
def bias_add(x: Array, bias: Array, *, data_format: str) -> Any:
    return x + along(bias, channel_axis(x, data_format), x.ndim)


@register("BiasAddBackward")
def bias_add_backward(dy: Array, *, data_format: str) -> Any:
    return dy.sum(all_but(channel_axis(dy, data_format), dy.ndim))


@register("PReLU")
def prelu(x: Array, slope: Array, *, data_format: str, per_channel_broadcast: bool) -> Any:
    if slope.ndim == 1 and per_channel_broadcast:
        slope = along(slope, channel_axis(x, data_format), x.ndim)
    return np.where(x > 0, x, slope * x)


@register("PReLUBackward")
def prelu_backward(x: Array, slope: Array, dy: Array, *, data_format: str) -> Any:
    placed = along(slope, channel_axis(x, data_format), x.ndim) if slope.ndim == 1 else slope
    dslope = sum_to(dy * np.minimum(x, 0), placed.shape)
    return np.where(x > 0, dy, placed * dy), dslope.reshape(slope.shape)
