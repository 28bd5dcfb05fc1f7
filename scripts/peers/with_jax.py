"""The obvious translation under one `jax.jit`, with default settings."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from jaxgraph.compiler.devices import find_device
from jaxgraph.graph import Graph
from peers.common import Arrays, Rules, Runner, attributes, require_rules

Attrs = dict[str, Any]


def _convolution(a: Attrs, x: Any, weights: Any, bias: Any) -> Any:
    layout = "NCHW" if a["data_format"] == "NCX" else "NHWC"
    y = jax.lax.conv_general_dilated(
        x,
        weights,
        a["strides"],
        list(zip(a["pads_begin"], a["pads_end"], strict=True)),
        dimension_numbers=(layout, "OIHW", layout),
        feature_group_count=a["groups"],
    )
    return y + (bias[:, None, None] if layout == "NCHW" else bias)


def _matmul(a: Attrs, x: Any, w: Any, bias: Any = 0) -> Any:
    return jnp.matmul(x, w.mT if a["transpose_b"] else w, preferred_element_type="f4") + bias


def _normalize(a: Attrs, x: Any, axes: Any) -> Any:
    return jax.nn.standardize(x.astype("f4"), axes, epsilon=a["epsilon"])


def _group_norm(a: Attrs, x: Any, gamma: Any, beta: Any) -> Any:
    groups = x.reshape(len(x), -1, a["groups"], x.shape[-1] // a["groups"])
    return _normalize(a, groups, (1, 3)).reshape(x.shape) * gamma + beta


def _per_group(a: Attrs, weights: Any, scales: Any, zeros: Any) -> Any:
    group = a["group_shape"][0]
    return (weights.astype(scales.dtype) - zeros.repeat(group, 0)) * scales.repeat(group, 0)


_RULES: Rules = {
    "Add": lambda a, x, y: x + y,
    "Subtract": lambda a, x, y: x - y,
    "Multiply": lambda a, x, y: x * y,
    "Divide": lambda a, x, y: x / y,
    "GreaterEqual": lambda a, x, y: x >= y,
    "Select": lambda a, condition, x, y: jnp.where(condition, x, y),
    "ReLU": lambda a, x: jax.nn.relu(x),
    "Sigmoid": lambda a, x: jax.nn.sigmoid(x),
    "GELU": lambda a, x: jax.nn.gelu(x, approximate=False),
    "Square": lambda a, x: jnp.square(x),
    "Abs": lambda a, x: abs(x),
    "Sqrt": lambda a, x: jnp.sqrt(x),
    "Exp": lambda a, x: jnp.exp(x),
    "Clamp": lambda a, x: x.clip(a["min"], a["max"]),
    "SoftMax": lambda a, x: jax.nn.softmax(x, a["axis"]),
    "GenIndex": lambda a, x: jax.lax.broadcasted_iota("i4", x.shape, a["axis"]),
    "LayerNorm": lambda a, x, gamma, beta: _normalize(a, x, -1) * gamma + beta,
    "Dequantize": lambda a, x: (x - a["zps"]) * a["scales"],
    "Quantize": lambda a, x: (x / a["scales"] + a["zps"]).round().clip(0, 255),
    "Convolution": _convolution,
    "MatMul": _matmul,
    "GroupNorm": _group_norm,
    "DynamicDequantize": _per_group,
}


def runner(graph: Graph, inputs: Arrays, engine: str) -> Runner:
    require_rules(graph, _RULES)

    @jax.jit
    def forward(given: dict[int, jax.Array]) -> list[jax.Array]:
        values = dict(given)
        for op in graph.ops:
            result = _RULES[op.kind](attributes(op), *(values[t.id] for t in op.inputs))
            values[op.outputs[0].id] = result.astype(op.outputs[0].dtype.numpy)
        return [values[t.id] for t in graph.outputs]

    placed = jax.device_put(dict(inputs), find_device(engine))

    def run() -> Any:
        return jax.block_until_ready(forward(placed))

    return Runner(run, run)
