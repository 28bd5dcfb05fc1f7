"""Inputs that attention needs to be real: masks and softmax statistics."""

from collections.abc import Mapping

import numpy as np

from jaxgraph import reference
from jaxgraph.graph import Graph, Op, Tensor
from jaxgraph.graph.subgraphs import upstream
from jaxgraph.reference import Array, store
from jaxgraph.reference.normalization import softmax

MASKED_SHARE = 0.2
LONGEST_CHAIN = 6  # ops between a mask and its softmax


def fill_attention(
    graph: Graph, values: dict[int, Array], given: Mapping[int, Array], rng: np.random.Generator
) -> None:
    """Overwrite the entries of `values` that have such a role."""
    for op in graph.ops:
        if op.kind == "Add" and (reader := _softmax_after(graph, op)):
            _fill_additive_mask(graph, op, reader, values, rng)
        elif op.kind == "Select" and _softmax_after(graph, op):
            _fill_selecting_mask(op, values, rng)
        elif _subtracts_statistics(graph, op) and op.inputs[1].id in values:
            scores, statistics = op.inputs
            logits = reference.run(upstream(graph, [scores]), values | dict(given))[scores.id]
            with np.errstate(all="ignore"):
                _, log_sums = softmax(logits.astype(np.float32), axis=-1, mode="inf_as_zero")
            values[statistics.id] = store(log_sums, statistics.dtype)


def _subtracts_statistics(graph: Graph, op: Op) -> bool:
    """Whether `op` is the first half of exp(scores - statistics), a recomputed softmax."""
    if op.kind != "Subtract":
        return False
    scores, statistics = op.inputs
    exponentiated = any(reader.kind == "Exp" for reader in graph.consumers[op.outputs[0].id])
    return exponentiated and scores.rank > 0 and statistics.shape == (*scores.shape[:-1], 1)


def _softmax_after(graph: Graph, op: Op) -> Op | None:
    """The softmax over the last axis that a -inf in the result of `op` reaches unchanged."""
    for _ in range(LONGEST_CHAIN):
        result = op.outputs[0]
        if len(readers := graph.consumers[result.id]) != 1 or result.rank < 2:
            return None
        op = readers[0]
        if op.kind == "SoftMax":
            return op if op.attrs["axis"] in (-1, result.rank - 1) else None
        if _subtracts_statistics(graph, op):
            return op
        by = op.inputs[-1]
        scales = op.kind in ("Multiply", "Divide") and by.size == 1 and by.id not in graph.producers
        if not scales and op.kind not in ("Add", "Select", "TypeCast"):
            return None
    return None


def _masked(tensor: Tensor, rng: np.random.Generator) -> Array:
    """Scattered positions to hide. Every row keeps its first."""
    hidden = rng.random(tensor.shape, np.float32) < MASKED_SHARE
    hidden.reshape(-1, max(tensor.shape[-1], 1) if tensor.rank else 1)[:, 0] = False
    return np.asarray(hidden)


def _fill_additive_mask(
    graph: Graph, op: Op, reader: Op, values: dict[int, Array], rng: np.random.Generator
) -> None:
    scores, mask = sorted(op.inputs, key=lambda t: (t.id in values, -t.size))
    reshape = graph.producers.get(mask.id)
    source = reshape.inputs[0] if reshape and reshape.kind == "StaticReshape" else mask
    if source.id not in values or len(graph.consumers[source.id]) > 1 or source.dtype.bits < 16:
        return
    if source.dtype.is_float and source.size > 1 and scores.dtype.is_float:
        hidden = _masked(mask, rng)
        if reader.attrs.get("mode") == "inf_as_zero" and mask.rank > 1 and mask.shape[-2] > 1:
            hidden[..., -1, :] = True
        values[source.id][hidden.reshape(source.shape)] = -np.inf


def _fill_selecting_mask(op: Op, values: dict[int, Array], rng: np.random.Generator) -> None:
    condition, if_true, if_false = op.inputs
    true_hides = if_true.size < if_false.size or (
        if_true.id in values and if_false.id not in values
    )
    filler = if_true if true_hides else if_false
    if filler.id in values and filler.size == 1 and filler.dtype.is_float:
        values[filler.id] = np.full(filler.shape, -np.inf, filler.dtype.numpy)
    if condition.id in values and condition.size > 1:
        values[condition.id] = _masked(condition, rng) == true_hides
    elif condition.id in values:
        values[condition.id] = np.full(condition.shape, not true_hides)
