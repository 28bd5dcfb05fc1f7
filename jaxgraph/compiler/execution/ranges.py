"""Fail a call in which an op's operand left its range.

Compiled code cannot raise, so it clips the operand and also gives it back, for the host to judge.
"""

from collections.abc import Mapping
from dataclasses import replace

import jax
import numpy as np

from jaxgraph.graph import DType, Graph, GraphError, Op, Tensor
from jaxgraph.graph.editing import fresh_ids
from jaxgraph.ops import traits_of

Checked = Mapping[int, Op]  # by the id of the further output that holds its operand


def exposed(graph: Graph) -> tuple[Graph, Checked]:
    """`graph` with a further output for each op that checks a range."""
    guards = [op for op in graph.ops if traits_of(op).checks_range]
    if not guards:
        return graph, {}
    (op_ids, tensor_ids), copies = fresh_ids(graph), {}
    for op in guards:
        copy = Tensor(next(tensor_ids), op.inputs[0].dtype, op.inputs[0].shape)
        copies[op.id] = Op(next(op_ids), "Reorder", op.inputs, (copy,), origins=op.stands_for)
    ops = [each for op in graph.ops for each in (copies.get(op.id), op) if each]
    outputs = (*graph.outputs, *(copy.outputs[0] for copy in copies.values()))
    checked = {copies[op.id].outputs[0].id: op for op in guards}
    return replace(graph, ops=tuple(ops), outputs=outputs, original=graph.as_written), checked


def check(checked: Checked, values: Mapping[int, jax.Array], source: str) -> None:
    for tensor_id, op in checked.items():
        array, low, high = np.asarray(values[tensor_id]), op.attrs["min"], op.attrs["max"]
        if op.inputs[0].dtype is DType.s64:
            array = np.ascontiguousarray(array).view(np.int64)
        elif op.inputs[0].dtype is not DType.s32:
            array = array.astype(np.int32)
        if array.size and not low <= array.min() <= array.max() <= high:
            stray = array[(array < low) | (array > high)][0]
            what, hint = f"{op.attrs['what']} {stray}", f"it must lie from {low} to {high}"
            if low == high:  # a flag, which stands for checks that were made inside a loop
                what, hint = op.attrs["what"], "check the inputs"
            place = op.name or f"op {op.id}"
            raise GraphError(f"{place}: {what} is out of range", hint=hint, source=source)
