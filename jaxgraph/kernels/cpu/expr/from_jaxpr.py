"""Turn the jaxpr of an op's one definition into expressions."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from jaxgraph.graph import DType, Shape
from jaxgraph.graph.dtypes import FILE_TYPES
from jaxgraph.kernels.candidate import Declined
from jaxgraph.kernels.cpu.expr.indexing import concatenated, gathered, padded, window_at
from jaxgraph.kernels.cpu.expr.nodes import (
    Expr,
    Kind,
    Payload,
    iota,
    kind_of,
    node,
    placeholder,
    table,
)
from jaxgraph.kernels.cpu.expr.reduction import REDUCING_PRIMITIVES, Reduction
from jaxgraph.kernels.cpu.expr.rules import RULES
from jaxgraph.kernels.cpu.expr.view import View
from jaxgraph.ops import numerics
from jaxgraph.ops.jaxprs import evaluate, inner_jaxpr, is_call

_DTYPES = {dtype.numpy: dtype for dtype in (*FILE_TYPES, DType.u32) if dtype != DType.s64}
_IDENTITIES = {"copy", "copy_p", "stop_gradient", "optimization_barrier"}
# These functions are written around XLA's rewrites, which generated code does not have.
_PLAIN_FORMS: Mapping[str, Callable[..., Expr]] = {
    numerics.exact_quotient.__name__: lambda a, b: a if _is_number(b, 1) else a.apply("div", b),
    numerics.normal_distribution.__name__: lambda x: x.apply("normal_distribution"),
    numerics.rounded_operand.__name__: lambda x: x if x.op == "load" else x.apply("unfused"),
}


def interpret(closed: Any, operands: Sequence[Expr], rounds: bool = True) -> list[Expr]:
    """Without `rounds`, results stay in f32 instead of being rounded to a 16-bit type."""
    outvars = getattr(closed, "jaxpr", closed).outvars

    def apply(equation: Any, args: list[Expr]) -> list[Expr]:
        name = equation.primitive.name
        if is_call(equation) and equation.params.get("name") in _PLAIN_FORMS:
            operands = [x.broadcast(tuple(equation.outvars[0].aval.shape)) for x in args]
            results = [_PLAIN_FORMS[equation.params["name"]](*operands)]
        elif is_call(equation):
            results = interpret(inner_jaxpr(equation), args)
        elif name in _IDENTITIES:
            results = args
        elif len(equation.outvars) == 1:
            results = [_apply(name, args, equation.params, equation.outvars[0].aval)]
        else:
            raise Declined(f"the primitive {name} has no vector form")
        is_result = any(equation.outvars[0] is result for result in outvars)
        if is_result and not rounds and name == "convert_element_type" and results != args:
            results = [without_rounding(results[0], DType.bf16, DType.f16)]
        return results

    return evaluate(closed, operands, _constant, apply)


def _constant(value: Any, dtype: np.dtype[Any]) -> Expr:
    kind = _kind(dtype)
    return table(np.asarray(value, dtype), kind)


def without_rounding(x: Expr, *dtypes: DType) -> Expr:
    return x.args[0] if x.op == "round_to" and x.payload in dtypes else x


def converted(x: Expr, dtype: DType) -> Expr:
    kind = kind_of(dtype)
    if kind == "float":
        x = x if x.kind == "float" else _elementwise("to_float", [x], kind)
        exact = dtype in (DType.f32, x.exact_type)
        return x if exact else _elementwise("round_to", [x], kind, dtype)
    if kind == "bool":
        return x if x.kind == "bool" else _elementwise("to_bool", [x], kind)
    if x.kind == "float" or (x.kind != "bool" and dtype not in (DType.s32, x.exact_type)):
        return _elementwise("to_int", [_unclipped(x, dtype)], kind, dtype)
    return x if x.kind == "int" else _elementwise("retype", [x], kind)


def _unclipped(x: Expr, dtype: DType) -> Expr:
    """Without bounds that a conversion to an integer type applies anyway."""
    limits = ml_dtypes.iinfo(dtype.numpy)
    for op, bound in (("at_most", limits.max), ("at_least", limits.min)):
        x = x.args[0] if x.op == op and _is_number(x.args[1], bound) else x
    return x


def _is_number(x: Expr, number: float) -> bool:
    return x.op == "literal" and x.number == number


def _is_whole(x: Expr) -> bool:
    """Whether rounding would change nothing, as after ONNX has added its zero point."""
    if x.op == "add":
        return all(y.op != "add" and _is_whole(y) for y in x.args)
    return x.op in ("round_even", "to_float") or (x.op == "literal" and x.number % 1 == 0)


def _kind(dtype: np.dtype[Any]) -> Kind:
    if dtype not in _DTYPES:
        raise Declined(f"the type {dtype} has no vector form")
    return kind_of(_DTYPES[dtype])


def _apply(name: str, args: Sequence[Expr], params: Mapping[str, Any], result: Any) -> Expr:
    shape, kind = tuple(result.shape), _kind(result.dtype)
    if 0 in shape:
        raise Declined("it has an empty tensor")
    if name == "iota":
        index = iota(shape, params["dimension"], "uint" if kind == "uint" else "int")
        return converted(index, DType.f32) if kind == "float" else _wrapped(index, result)
    if not args:
        raise Declined(f"the primitive {name} has no vector form")
    x = args[0]
    match name:
        case "broadcast_in_dim":
            return x.broadcast(shape, params["broadcast_dimensions"])
        case "reshape" | "squeeze" if not params.get("dimensions") or name == "squeeze":
            return x.reshape(*shape)
        case "transpose":
            return x.transpose(*params["permutation"])
        case "slice":
            for axis, start in enumerate(params["start_indices"]):
                x = x.slice(axis, start, shape[axis], (params["strides"] or [1] * len(shape))[axis])
            return x
        case "convert_element_type" if kind != "uint":
            return converted(x, _DTYPES[result.dtype])
        case "convert_element_type" | "bitcast_convert_type" if (
            result.dtype.itemsize == 4 and shape == x.shape
        ):
            crosses = (x.kind == "float") != (kind == "float")
            if crosses and name == "convert_element_type":
                return _elementwise("to_uint", [x], kind)
            if x.kind == kind:
                return x
            return _elementwise("bitcast" if crosses else "retype", [x], kind)
        case "reduce_precision" if params["exponent_bits"] == 8:
            if params["mantissa_bits"] == 7:
                return converted(x, DType.bf16)
            return _elementwise("shorten", [x], kind, params["mantissa_bits"])
        case "concatenate" | "stack" if (
            params.get("dimension", params.get("axis")) == len(shape) - 1
            and shape[-1] == len(args) <= 4
        ):
            return _stacked(args, shape)
        case "concatenate":
            return concatenated(args, params["dimension"])
        case "rev":
            for axis in params["dimensions"]:
                x = x.slice(axis, shape[axis] - 1, shape[axis], -1)
            return x
        case "pad":
            return padded(x, args[1], params["padding_config"], shape)
        case "gather":
            return gathered(x, args[1], params, shape)
        case "dynamic_slice":
            starts = {axis: start.broadcast(shape) for axis, start in enumerate(args[1:])}
            return window_at(x, starts, shape, shape)
        case "round":
            rounding = "round_even" if params["rounding_method"] else "round_away"
            return x if _is_whole(x) else _elementwise(rounding, [x], kind)
        case "integer_pow":
            return _wrapped(_power(x, params["y"]), result)
        case "clamp":
            low, value, high = (arg.broadcast(shape) for arg in args)
            return _bounded("min", _bounded("max", value, low), high)
        case "max" | "min":
            return _bounded(name, *(arg.broadcast(shape) for arg in args))
        case _ if name in REDUCING_PRIMITIVES and kind in ("float", "bool"):
            total = _reduced(REDUCING_PRIMITIVES[name], converted(x, DType.f32), params["axes"])
            return converted(total, DType.boolean) if kind == "bool" else total
    if name == "select_n" and (len(args) != 3 or x.kind != "bool"):
        raise Declined("a selection among several values has no vector form")
    if kind == "int" and result.dtype != np.int32 and name != "select_n":
        raise Declined(f"{name} on {result.dtype} has no vector form")
    return _elementwise(name, [arg.broadcast(shape) for arg in args], kind)


def _wrapped(x: Expr, result: Any) -> Expr:
    """Registers hold narrow integers in 32 bits, where they do not overflow."""
    return converted(x, _DTYPES[result.dtype]) if x.kind == "int" else x


def _reduced(combine: str, x: Expr, axes: Sequence[int]) -> Expr:
    """A placeholder, whose rows follow one another as they do in memory."""
    views = x.views("load") + x.views("placeholder")
    view = max(views, key=lambda view: view.elements, default=View.dense(x.shape))
    kept = [axis for axis in range(len(x.shape)) if axis not in axes]
    in_memory = sorted(kept, key=lambda axis: -view.inner_stride(axis))
    shape = tuple(x.shape[axis] for axis in in_memory)
    rows = x.transpose(*in_memory, *axes).reshape(math.prod(shape), -1)
    return placeholder(shape, Reduction(combine, rows)).transpose(*map(in_memory.index, kept))


def _stacked(parts: Sequence[Expr], shape: Shape) -> Expr:
    """Along a new last axis. Each lane computes every part and picks one."""
    result, *others = (part.reshape(*shape[:-1], 1).broadcast(shape) for part in parts)
    for n, part in enumerate(others, 1):
        is_this_part = iota(shape, len(shape) - 1).apply("eq", n, kind="bool")
        result = _elementwise("select_n", [is_this_part, result, part], part.kind)
    return result


def _elementwise(name: str, args: Sequence[Expr], kind: Kind, payload: Payload = None) -> Expr:
    if name not in RULES[args[-1].kind]:
        raise Declined(f"the primitive {name} has no vector form")
    return node(name, kind, args[0].shape, tuple(args), payload)


def _bounded(name: str, x: Expr, y: Expr) -> Expr:
    """A bound that cannot be NaN takes one instruction instead of three."""
    x, y = (y, x) if x.op == "literal" else (x, y)
    if x.kind == "float" and y.op == "literal" and not math.isnan(y.number):
        name = "at_least" if name == "max" else "at_most"
    return _elementwise(name, [x, y], x.kind)


def _power(x: Expr, exponent: int) -> Expr:
    if exponent <= 0:
        one = table(np.ones(()), x.kind).broadcast(x.shape)
        return _elementwise("div", [one, _power(x, -exponent)], x.kind) if exponent else one
    if exponent == 1:
        return x
    squared = _elementwise("square", [_power(x, exponent // 2)], x.kind)
    return squared.apply("mul", x) if exponent % 2 else squared
