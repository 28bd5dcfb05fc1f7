"""Seeded inputs that suit their role in the graph."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from jaxgraph import reference
from jaxgraph.driver.fill.attention import fill_attention
from jaxgraph.driver.fill.draw import Fill, draw
from jaxgraph.driver.fill.integers import integer_inputs
from jaxgraph.driver.fill.magnitudes import choose_fills
from jaxgraph.driver.fill.tokens import token_inputs
from jaxgraph.frontend import infer
from jaxgraph.graph import Graph, Op, Tensor
from jaxgraph.ops import inputs_with_role, reduction_length, traits_of
from jaxgraph.ops.attributes import channels
from jaxgraph.reference import Array, store
from jaxgraph.reference.axes import along

# A gain on each input's size, and a shift in units of it. Later attempts serve graphs whose
# results said too little, such as those that a ReLU or a Quantize left all zero.
ATTEMPTS = ((1.0, 0.0), (0.3, 0.0), (4.0, 0.25), (1.0, 1.0), (1.0, -1.0))
DROPOUT_RATE = 0.25

InputArrays = dict[int, Array]


def sample_inputs(
    graph: Graph, seed: int = 0, *, attempt: int = 0, given: Mapping[int, Array] | None = None
) -> InputArrays:
    """A value for every input of `graph` but those `given` or carried, which stay as they are.

    Sizes are chosen so that results stay finite and quantized ones off saturation.
    """
    if graph.template or not all(t.known for t in graph.inputs):
        graph = infer(graph)  # refuses, and says which shape or value to give
    given = {**graph.carried, **(given or {})}
    if all(t.id in given for t in graph.inputs):
        return {t.id: given[t.id] for t in graph.inputs}
    fills = choose_fills(graph)
    rng = np.random.default_rng([seed % 2**64, attempt])
    carried = graph.carried
    drawn = (t for t in graph.inputs if t.id not in carried)
    values = {**carried, **{t.id: draw(t, _vary(fills[t.id], attempt), rng) for t in drawn}}
    for op in (op for op in graph.ops if op.inputs):
        for tensor, value in _special_operands(graph, op, values, rng):
            if tensor.id in values:
                values[tensor.id] = store(np.asarray(value), tensor.dtype).reshape(tensor.shape)
    values |= integer_inputs(graph, given, rng)
    fill_attention(graph, values, given, rng)
    values |= token_inputs(graph) | dict(given)
    return {t.id: values[t.id] for t in graph.inputs}


def _vary(fill: Fill, attempt: int) -> Fill:
    if fill.sign != "any" or not attempt:
        return fill
    gain, shift = ATTEMPTS[attempt]
    return replace(fill, rms=fill.rms * gain, centre=fill.centre + fill.rms * gain * shift)


def _special_operands(
    graph: Graph, op: Op, values: InputArrays, rng: np.random.Generator
) -> Iterator[tuple[Tensor, Array]]:
    """Operands of `op` for which plain noise will not do."""
    if not op.inputs:
        return
    traits, first = traits_of(op), op.inputs[0]
    for position, tensor in enumerate(op.inputs):
        match traits.role(position):
            case "seed":
                yield tensor, rng.integers(1, 2**62, tensor.shape)
            case "probability":
                yield tensor, np.full(tensor.shape, DROPOUT_RATE)
            case "multiplicands" if tensor.id in values:
                spread = min(1 / math.sqrt(reduction_length(op)), 0.5)
                sizes = np.exp(spread * np.tanh(values[tensor.id].astype(np.float32)))
                yield tensor, sizes * rng.choice(np.array([1, -1], np.float32), tensor.shape)
            case "result":
                yield from _forward_result(op, tensor, values)
    if traits.gradient_of and op.attrs.get("use_dst"):
        yield from _forward_result(op, first, values)
    if traits.normalizes and op.attrs["epsilon"] > 0 and first.size:
        yield from _near_epsilon(graph, op, values)


def _forward_result(op: Op, tensor: Tensor, values: InputArrays) -> Iterator[tuple[Tensor, Array]]:
    """A gradient that takes the forward op's result gets one that the op could have given."""
    if tensor.id in values:
        attrs = {"mode": "none", **op.attrs}
        forward = Op(op.id, traits_of(op).gradient_of, (tensor,), (tensor,), attrs)
        yield tensor, reference.evaluate(forward, [values[tensor.id]])[0]


def _near_epsilon(graph: Graph, op: Op, values: InputArrays) -> Iterator[tuple[Tensor, Array]]:
    """Bring every fourth variance down to about epsilon, where a wrong epsilon shows."""
    x, traits = op.inputs[0], traits_of(op)
    if traits.normalizes == "rows":
        rows = x.shape[: op.attrs["begin_norm_axis"]]
        groups = np.arange(math.prod(rows)).reshape(rows + (1,) * (x.rank - len(rows)))
    else:
        count = channels(x, op)
        index = np.arange(count) // (count // op.attrs.get("groups", count))
        groups = along(index, 1 if op.attrs["data_format"] == "NCX" else -1, x.rank)
    shrink = np.where(groups % 4 == 1, min(math.sqrt(op.attrs["epsilon"]), 1), 1).astype(np.float32)
    variances = [(tensor, shrink**2) for tensor in inputs_with_role(op, "variance")]
    if not traits.may_reduce:  # the gain shrinks too, so that the result keeps its size
        factors = [(tensor, shrink) for tensor in inputs_with_role(op, "gain")] + variances
    elif traits.gradient_of:
        linear = inputs_with_role(op, "data", "gradient", "mean")
        factors = [(tensor, shrink) for tensor in linear] + variances
    else:
        factors = [(term, shrink) for term in _summands(graph, x) if term.shape == x.shape]
    if all(t.id in values and len(graph.consumers[t.id]) == 1 for t, _ in factors):
        for tensor, factor in factors:
            yield tensor, values[tensor.id].astype(np.float32) * _fitted(factor, tensor, op)


def _fitted(factor: Array, tensor: Tensor, norm: Op) -> Array:
    """`factor`, which broadcasts against the norm's data, for one of its operands."""
    if tensor.shape == norm.inputs[0].shape:
        return factor
    if "groups" in norm.attrs:  # a statistic of each sample's groups
        return factor.reshape(norm.attrs["groups"], -1)[:, 0]
    return factor.reshape(tensor.shape)


def _summands(graph: Graph, tensor: Tensor) -> tuple[Tensor, ...]:
    """What a norm reads, seen through a residual connection or a cast."""
    producer = graph.producers.get(tensor.id)
    if producer and (producer.kind == "Add" or traits_of(producer).converts == "cast"):
        return producer.inputs
    return (tensor,)
