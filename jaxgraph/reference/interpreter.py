"""Runs a graph op by op: widen to float64, compute, round to the declared type."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from jaxgraph.graph import DType, Graph, GraphError, Op
from jaxgraph.graph.logarithms import with_direct_logarithms
from jaxgraph.reference.axes import slices
from jaxgraph.reference.registry import Array, Reference, lookup

Step = Callable[[Op, Sequence[Array]], Sequence[Array]]

EVALUATED_AT_ONCE = 1 << 14  # elements; a formula's temporaries then stay in cache
BATCH = 1 << 18


def run(graph: Graph, inputs: Mapping[int, Any]) -> dict[int, Array]:
    """The graph's outputs by tensor id, in their declared types."""
    return walk(with_direct_logarithms(graph), inputs, rounded)


def rounded(op: Op, operands: Sequence[Array]) -> list[Array]:
    """The op's results in their declared types."""
    return [store(y, t.dtype) for y, t in zip(evaluate(op, operands), op.outputs, strict=True)]


def walk(graph: Graph, inputs: Mapping[int, Any], step: Step) -> dict[int, Array]:
    """Apply `step` to each op in order, dropping every tensor after its last use."""
    values = {t.id: np.asarray(inputs[t.id], t.dtype.numpy) for t in graph.inputs}
    kept = {t.id for t in graph.outputs}
    with np.errstate(all="ignore"):
        for op in graph.ops:
            results = step(op, [values[t.id] for t in op.inputs])
            values.update(zip((t.id for t in op.outputs), results, strict=True))
            del results
            for tensor in (*op.inputs, *op.outputs):
                readers = graph.consumers[tensor.id]
                if tensor.id not in kept and (not readers or readers[-1] is op):
                    values.pop(tensor.id, None)
    return {t.id: values[t.id] for t in graph.outputs}


def evaluate(op: Op, operands: Sequence[Array]) -> list[Array]:
    """The op's results, computed in float64 and held in f32, not yet in their declared types."""
    reference = lookup(op)
    results: Sequence[Array]
    if any(t.dtype is DType.s64 for t in (*op.inputs[:1], *op.outputs[:1])):
        results = reference(op, operands)  # float64 would not hold them
    elif reference.elementwise:
        results = [_in_blocks(reference, op, operands)]
    elif reference.exact:
        results = reference(op, operands)
    elif op.outputs[0].size > BATCH and reference.batch_axes and (axes := reference.batch_axes(op)):
        results = _in_batches(reference, op, operands, axes)
    else:
        wide = zip(reference(op, list(map(_widen, operands))), op.outputs, strict=False)
        results = [np.asarray(y, _holder(tensor.dtype)) for y, tensor in wide]
    for result, tensor in zip(results, op.outputs, strict=True):
        if np.shape(result) != tensor.shape:
            shape = list(np.shape(result))
            raise GraphError(f"the reference gives shape {shape}, not {tensor.type}", op=op)
    return [np.asarray(result) for result in results]


def store(value: Array, dtype: DType) -> Array:
    """Round to `dtype` as oneDNN does: ties to even, integers saturate, floats overflow."""
    if value.dtype == dtype.numpy:
        return value
    if dtype.is_integer:
        limits = ml_dtypes.iinfo(dtype.numpy)
        stored = np.empty(value.shape, dtype.numpy)
        for piece, out in blocks([value], stored):
            out[...] = np.rint(np.where(np.isnan(piece), 0, piece)).clip(limits.min, limits.max)
            if dtype.bits == 64:  # no float64 is its largest value
                out[piece >= limits.max] = limits.max
        return stored
    with np.errstate(all="ignore"):
        if dtype.is_float:
            value = value.astype(np.float32, copy=False)
        if dtype in (DType.f8_e4m3, DType.f8_e5m2):
            value = value.astype(np.float16)  # oneDNN rounds twice on the way to f8
        return value.astype(dtype.numpy, copy=False)


def blocks(operands: Sequence[Array], *results: Array) -> Iterator[tuple[Array, ...]]:
    """Matching flat pieces: of the broadcast `operands` in float64, then of writable `results`."""
    modes: list[Any] = [["readonly"]] * len(operands) + [["readwrite"]] * len(results)
    with np.nditer(
        [*operands, *results],
        flags=["external_loop", "buffered", "zerosize_ok"],
        op_flags=modes,
        op_dtypes=[np.dtype(np.float64)] * len(operands) + [y.dtype for y in results],
        order="C",
        casting="unsafe",
        buffersize=EVALUATED_AT_ONCE,
    ) as pieces:
        yield from pieces


def _widen(x: Array) -> Array:
    is_wide = x.dtype.kind == "c" or (x.dtype.kind in "iu" and x.dtype.itemsize == 8)
    return x if is_wide else x.astype(np.float64, copy=False)


def _holder(dtype: DType) -> np.dtype[Any]:
    """The type in which oneDNN would hold a result before it stores it as `dtype`."""
    if dtype.is_foreign:
        return dtype.numpy
    return np.dtype(np.float64 if dtype in (DType.s32, DType.s64) else np.float32)


def _in_blocks(reference: Reference, op: Op, operands: Sequence[Array]) -> Array:
    shape = np.broadcast_shapes(*(x.shape for x in operands))
    result = np.empty(shape, _holder(op.outputs[0].dtype))
    for *pieces, out in blocks(operands, result):
        out[...] = reference(op, pieces)[0]
    return result


def _in_batches(reference: Reference, op: Op, operands: Sequence[Array], axes: int) -> list[Array]:
    """Slice by slice, so that no large tensor ever exists in float64."""
    results, rank = [np.empty(t.shape, _holder(t.dtype)) for t in op.outputs], op.outputs[0].rank
    for index in slices(op.outputs[0].shape, axes, BATCH):
        pieces = [_widen(_piece(x, index[rank - x.ndim :])) for x in operands]
        for result, piece in zip(results, reference(op, pieces), strict=True):
            result[index] = piece
    return results


def _piece(x: Array, index: Sequence[slice]) -> Array:
    """`x[index]`, with its broadcast axes left whole."""
    pairs = zip(index, x.shape, strict=False)
    return np.asarray(x[tuple(at if n > 1 else slice(None) for at, n in pairs)])
