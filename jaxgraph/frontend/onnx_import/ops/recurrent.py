"""RNN, GRU and LSTM. The inputs of all steps are projected in one product, ahead of the loop."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgraph.frontend.onnx_import.ops import activations as named
from jaxgraph.frontend.onnx_import.ops.indexing import reversed_within
from jaxgraph.frontend.onnx_import.ops.products import product
from jaxgraph.frontend.onnx_import.ops.quantization import dynamic_quantize_matmul
from jaxgraph.frontend.onnx_import.ops.registry import RUNTIME, Node, chosen, op
from jaxgraph.frontend.onnx_import.values import Value, lifted
from jaxgraph.graph import GraphError

Activation = Callable[[Array], Array]
State = list[Array]
Linear = Callable[[Array, Array | None], Array]  # one direction's product, with a bias
# From a direction's number, its activations, one step's projected input and the state.
Cell = Callable[[int, Sequence[Activation], Array, State], State]

# Each with the defaults of the alpha and beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Array], Sequence[float]]] = {
    "relu": (named.relu, ()),
    "tanh": (lax.tanh, ()),
    "sigmoid": (named.sigmoid, ()),
    "affine": (lambda x, alpha, beta: x * alpha + beta, (1.0, 0.0)),
    "leakyrelu": (named.leaky_relu, (0.01,)),
    "thresholdedrelu": (lambda x, alpha: jnp.where(x > alpha, x, 0), (1.0,)),
    "scaledtanh": (lambda x, alpha, beta: lax.tanh(x * beta) * alpha, (1.0, 1.0)),
    "hardsigmoid": (named.hard_sigmoid, (0.2, 0.5)),
    "elu": (named.elu, (1.0,)),
    "softsign": (lambda x: x / (1 + abs(x)), ()),
    "softplus": (named.softplus, ()),
}


def _activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> list[Activation]:
    given, functions = {"alpha": iter(alphas), "beta": iter(betas)}, list[Activation]()
    for name in names:
        function, defaults = chosen("an activation", name.lower(), _ACTIVATIONS)
        pairs = zip(given, defaults, strict=False)
        functions.append(partial(function, **{key: next(given[key], x) for key, x in pairs}))
    return functions


def _clipped(x: Array, clip: float | None) -> Array:
    return x if clip is None else jnp.clip(x, -clip, clip)


def _recur(
    cell: Cell,
    usual: Sequence[str],
    x: Array,
    weights: Sequence[Linear],
    bias: Array | None,
    lengths: Value | None,
    initial: Sequence[Array | None],
    size: int,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
    node: Node,
) -> list[Array]:
    """All hidden states, and then each part of the last state. `usual` are the activations."""
    ways = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
    directions = chosen("direction", direction, ways)
    if hidden_size not in (0, size) or len(weights) != len(directions):
        raise GraphError("its weights do not fit hidden_size and direction")
    names = activations or [*usual] * len(directions)
    functions = _activations(names, activation_alpha, activation_beta)
    if layout:
        x, initial = x.swapaxes(0, 1), [s if s is None else s.swapaxes(0, 1) for s in initial]
    counts = node.checked(lengths, 0, len(x), "length") if lengths else np.array(len(x))
    counts = None if isinstance(counts, np.ndarray) and (counts == len(x)).all() else lifted(counts)
    runs = []
    for n, backwards in enumerate(directions):
        step = partial(cell, n, functions[n * len(usual) : (n + 1) * len(usual)])
        projected = weights[n](x, None if bias is None else bias[n])
        state = [jnp.zeros((x.shape[1], size), x.dtype) if s is None else s[n] for s in initial]
        runs.append(_one_direction(step, projected, state, counts, backwards))
    y, *last = (jnp.stack(parts, -3) for parts in zip(*runs, strict=True))
    return [y.transpose(2, 0, 1, 3), *(s.swapaxes(0, 1) for s in last)] if layout else [y, *last]


def _one_direction(
    step: Callable[[Array, State], State],
    x: Array,
    state: State,
    lengths: Array | None,
    backwards: bool,
) -> list[Array]:
    """Beyond its length, a sample keeps its state and gives zeros."""
    if lengths is None:
        if len(x) == 1:  # as in streaming; a file can hold this
            state = step(x[0], state)
            return [state[0][None], *state]
        state, y = lax.scan(
            lambda old, row: (new := step(row, old), new[0]), state, x, None, backwards
        )
        return [y, *state]

    def masked(old: State, inputs: tuple[Array, Array]) -> tuple[State, Array]:
        row, time = inputs
        is_live, new = (time < lengths)[:, None], step(row, old)
        kept = [jnp.where(is_live, *pair) for pair in zip(new, old, strict=True)]
        return kept, jnp.where(is_live, new[0], 0)

    x = reversed_within(x, lengths, 1, 0) if backwards else x
    state, y = lax.scan(masked, state, (x, lax.iota(np.int32, len(x))))
    return [reversed_within(y, lengths, 1, 0) if backwards else y, *state]


def _linears(weights: Array) -> list[Linear]:
    def linear(matrix: Array) -> Linear:
        return lambda x, bias: product(x, matrix, bias, transpose_b=True)

    return list(map(linear, weights))


def _quantized_linears(codes: Array, scales: Value, zeros: Value) -> list[Linear]:
    def linear(matrix: Array, scale: Value, zero: Value) -> Linear:
        return lambda x, bias: dynamic_quantize_matmul(x, matrix, scale, zero, bias)

    return list(map(linear, codes, map(Value.of, scales.array), map(Value.of, zeros.array)))


def _both_biases(bias: Array | None) -> Array | None:
    return None if bias is None else jnp.add(*jnp.split(bias, 2, -1))


@op("RNN")
def rnn(
    x: Array,
    weights: Array,
    recurrence: Array,
    bias: Array | None = None,
    lengths: Value | None = None,
    hidden: Array | None = None,
    *,
    clip: float | None = None,
    node: Node,
    **attrs: Any,
) -> list[Array]:
    matrices, size = list(recurrence), recurrence.shape[-1]

    def cell(n: int, f: Sequence[Activation], row: Array, state: State) -> State:
        return [f[0](_clipped(row + product(state[0], matrices[n], transpose_b=True), clip))]

    operands = x, _linears(weights), _both_biases(bias), lengths, [hidden], size
    return _recur(cell, ["tanh"], *operands, node=node, **attrs)


@op("GRU")
def gru(
    x: Array,
    weights: Array,
    recurrence: Array,
    bias: Array | None = None,
    lengths: Value | None = None,
    hidden: Array | None = None,
    *,
    clip: float | None = None,
    linear_before_reset: int = 0,
    node: Node,
    **attrs: Any,
) -> list[Array]:
    size = recurrence.shape[-1]
    bias = jnp.zeros((len(weights), 6 * size), x.dtype) if bias is None else bias
    matrices = [jnp.split(matrix, [2 * size]) for matrix in recurrence]
    shifts = [jnp.split(shift[3 * size :], [2 * size]) for shift in bias]

    def cell(n: int, f: Sequence[Activation], row: Array, state: State) -> State:
        def recurrent(h: Array, part: int) -> Array:
            return product(h, matrices[n][part], shifts[n][part], transpose_b=True)

        (h,), (gates, fresh) = state, jnp.split(row, [2 * size], -1)
        update, reset = jnp.split(f[0](_clipped(gates + recurrent(h, 0), clip)), 2, -1)
        fresh += reset * recurrent(h, 1) if linear_before_reset else recurrent(reset * h, 1)
        return [(1 - update) * f[1](_clipped(fresh, clip)) + update * h]

    operands = x, _linears(weights), bias[:, : 3 * size], lengths, [hidden], size
    return _recur(cell, ["sigmoid", "tanh"], *operands, node=node, **attrs)


@op("LSTM")
def lstm(
    x: Array,
    weights: Array,
    recurrence: Array,
    bias: Array | None = None,
    lengths: Value | None = None,
    hidden: Array | None = None,
    memory: Array | None = None,
    peepholes: Array | None = None,
    *,
    node: Node,
    **attrs: Any,
) -> list[Array]:
    first, again = _linears(weights), _linears(recurrence)
    operands = bias, lengths, [hidden, memory], peepholes
    return _lstm(x, first, again, *operands, recurrence.shape[-1], node=node, **attrs)


@op("DynamicQuantizeLSTM", domain=RUNTIME)
def dynamic_quantize_lstm(
    x: Array,
    weights: Array,
    recurrence: Array,
    bias: Array | None,
    lengths: Value | None,
    hidden: Array | None,
    memory: Array | None,
    peepholes: Array | None,
    weights_scale: Value,
    weights_zero: Value,
    recurrence_scale: Value,
    recurrence_zero: Value,
    *,
    node: Node,
    **attrs: Any,
) -> list[Array]:
    """Its matrices are transposed. The input is quantised as a whole, and each step's state."""
    first = _quantized_linears(weights, weights_scale, weights_zero)
    again = _quantized_linears(recurrence, recurrence_scale, recurrence_zero)
    operands = bias, lengths, [hidden, memory], peepholes
    return _lstm(x, first, again, *operands, recurrence.shape[1], node=node, **attrs)


def _lstm(
    x: Array,
    weights: Sequence[Linear],
    recurrence: Sequence[Linear],
    bias: Array | None,
    lengths: Value | None,
    initial: Sequence[Array | None],
    peepholes: Array | None,
    size: int,
    *,
    clip: float | None = None,
    input_forget: int = 0,
    node: Node,
    **attrs: Any,
) -> list[Array]:
    def cell(n: int, f: Sequence[Activation], row: Array, state: State) -> State:
        def gate(part: int, c: Array) -> Array:
            peek = 0 if peepholes is None else peepholes[n, part * size : (part + 1) * size] * c
            return f[0](_clipped(sums[part] if peepholes is None else sums[part] + peek, clip))

        h, c = state
        sums = jnp.split(row + recurrence[n](h, None), 4, -1)
        admit = gate(0, c)
        c = (1 - admit if input_forget else gate(2, c)) * c + admit * f[1](_clipped(sums[3], clip))
        return [gate(1, c) * f[2](c), c]

    operands = x, weights, _both_biases(bias), lengths, initial, size
    return _recur(cell, ["sigmoid", "tanh", "tanh"], *operands, node=node, **attrs)
