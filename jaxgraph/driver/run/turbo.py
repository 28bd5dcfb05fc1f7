"""`--fp16-turbo`: a graph's f32 tensors in f16, wherever that can work."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from jaxgraph.compiler.arguments import listing
from jaxgraph.frontend import infer
from jaxgraph.frontend.inference import infer_op
from jaxgraph.frontend.overrides import keeps_its_type, with_tensors
from jaxgraph.graph import DType, Graph, GraphError, Op
from jaxgraph.ops import inputs_with_role
from jaxgraph.reference import Array

_LARGEST = float(np.finfo(np.float16).max)


def in_f16(
    graph: Graph, arrays: Mapping[int, Array], notes: list[str]
) -> tuple[Graph, dict[int, Array]]:
    """Statistics, scales, inputs too large for f16, and ops that refuse f16 stay as they are."""
    wide = [t for t in graph.tensors.values() if t.dtype is DType.f32]
    kept = {
        t.id
        for op in graph.ops
        for t in (*keeps_its_type(op), *inputs_with_role(op, "scale", "zero_point"))
    }
    if large := [t for t in wide if t.id in arrays and _overflows(arrays[t.id])]:
        notes.append(f"--fp16-turbo: too large for f16, so left in f32: {listing(large)}")
        kept.update(t.id for t in large)
    while True:
        halved = with_tensors(
            graph, (replace(t, dtype=DType.f16) for t in wide if t.id not in kept)
        )
        refused = {
            t.id for op in halved.ops if not _is_valid(op) for t in (*op.inputs, *op.outputs)
        }
        if refused <= kept:
            break
        kept |= refused
    converted = {t.id: arrays[t.id].astype(t.dtype.numpy, copy=False) for t in halved.inputs}
    return infer(halved), converted


def _overflows(array: Array) -> bool:
    return bool(np.any(np.isfinite(array) & (np.abs(array) > _LARGEST)))


def _is_valid(op: Op) -> bool:
    try:
        infer_op(op)
    except GraphError:
        return False
    return True
