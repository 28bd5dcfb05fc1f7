"""Raise GELU and its gradient, and let the gradient of ReLU read less."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from jaxgraph.graph import Graph, Op, Tensor
from jaxgraph.graph.editing import passed_on
from jaxgraph.passes.context import Context
from jaxgraph.passes.raising.drafts import Draft, Raising, Result
from jaxgraph.passes.raising.frames import Frame
from jaxgraph.passes.raising.gradients import gradients
from jaxgraph.passes.raising.probe import ARITHMETIC, Probe, Value, Wanted
from jaxgraph.passes.raising.surroundings import Surroundings
from jaxgraph.reference import REFERENCES
from jaxgraph.reference.elementwise import GELU_CUBIC, GELU_SLOPE

_MODES = {"Tanh": "gelu_tanh", "Sigmoid": "gelu_tanh", "Erf": "gelu_erf", "Erfc": "gelu_erf"}
_KINDS = ARITHMETIC | {*_MODES, "Exp"}
_CONSTANTS = (GELU_SLOPE, GELU_CUBIC, math.sqrt(2), math.sqrt(0.5), 2 / math.sqrt(math.pi))
_MOST_STEPS = 10  # from x to the argument of the gate


def raise_gelu(graph: Graph, context: Context) -> Graph:
    return Raising(graph, context, "raise_gelu").each([*_MODES], _attempt)


def _attempt(raising: Raising, gate: Op) -> None:
    for tensor in _sole_variables(raising, gate.inputs[0]):
        if len(raising.readers(tensor)) > 1 and _raise(raising, gate, tensor):
            return


def _sole_variables(raising: Raising, tensor: Tensor) -> Iterator[Tensor]:
    """The tensors of which `tensor` is a function, with nothing else but numbers."""
    variables = {tensor.id: tensor}
    for _ in range(_MOST_STEPS):
        op = raising.producer(variables.pop(max(variables.values(), key=raising.position).id))
        if not op or op.kind not in ARITHMETIC:
            return
        variables.update((t.id, t) for t in raising.variables(op))
        if not variables:
            return
        if len(variables) == 1:
            yield from variables.values()


def _raise(raising: Raising, gate: Op, tensor: Tensor) -> bool:
    shape, mode = gate.inputs[0].shape, _MODES[gate.kind]
    probe = Probe(raising, gate, Frame.of(shape), _KINDS, _CONSTANTS)
    if not probe.is_practical or tensor.size != gate.inputs[0].size:
        return False
    x = Value(tensor, probe.sample("x"), probe.frame.dims)
    probe = probe.run(x, Wanted(REFERENCES["GELU"].function(x.array, mode=mode), x.dims))
    draft = Draft(raising, gate)
    operand = draft.reshaped(tensor, shape)
    draft.op(probe, "GELU", [operand], [Result(shape, probe.found)], mode=mode)
    dx_of = partial(REFERENCES["GELUBackward"].function, x.array, mode=mode)
    for each in gradients(probe, [x, *probe.latest], dx_of, x.dims):
        inputs = [operand, draft.spread(probe.frame, each.dy, x.dims, shape)]
        draft.op(each.probe, "GELUBackward", inputs, [Result(shape, each.dx)], mode=mode)
    return draft.commit()


def gate_by_relu(graph: Graph, context: Context) -> Graph:
    """x > 0 is ReLU(x) > 0. A gradient that asks so leaves x itself unstored."""
    around = Surroundings(graph, context)
    replacements: dict[int, list[Op]] = {}
    for relu in around.anchors("ReLU"):
        [x], [y] = relu.inputs, relu.outputs
        others = [op for op in around.readers(x) if op is not relu]
        is_gate = (op.kind == "Greater" and around.number(op.inputs[1]) == 0 for op in others)
        if x.dtype != y.dtype or x.id in around.results or not around.producer(x):
            continue
        if others and all(is_gate):
            gates = [
                replace(op, inputs=(y, op.inputs[1]), origins=passed_on([op], "gate_by_relu"))
                for op in others
            ]
            replacements |= {op.id: [new] for op, new in zip(others, gates, strict=True)}
    return around.with_replacements(replacements)
