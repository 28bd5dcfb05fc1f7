"""Sparse small integers, whose sums f32 holds exactly in whatever order they are added."""

from collections.abc import Mapping

import numpy as np

from jaxgraph.graph import DType, Graph, Tensor
from jaxgraph.ops import flops, traits_of
from jaxgraph.reference import Array, store

_RANGES = {DType.f32: (-32, 32), DType.u8: (0, 8), DType.f8_e5m2: (-2, 2), DType.f8_e4m3: (-2, 2)}
_NARROW_RANGE = (-4, 4)
_BIAS_LIMIT = 8
# How large a sum each type of result shows in full. Of f32's 24 bits, some are left for scales.
_ROOM = {DType.f32: 2**16, DType.s32: 2**16, DType.f16: 2**11, DType.bf16: 2**8, DType.u8: 2**8}
_NARROW_ROOM = 2**7
_SMOOTH_ROOM = 16  # beyond it, post-ops such as tanh and exp saturate or overflow
_MAX_DENSITY = 0.25
_MIN_TERMS = 4  # so that few sums are empty


def sparse_integers(
    graph: Graph, seed: int, fixed: Mapping[int, Array], gain: float, zero: float
) -> dict[int, Array]:
    """Inputs for a descriptor's graph. Its first input is thinned until the sums fit the result.

    `gain` is what scales multiply a sum by, and `zero` is the first input's zero point.
    """
    rng, result = np.random.default_rng(seed), graph.outputs[0].dtype
    saturates = any(traits_of(op).saturates for op in graph.ops)
    if saturates:
        room, largest = _SMOOTH_ROOM, 2
    else:
        room = _ROOM.get(result, _NARROW_ROOM)
        largest = 32 if room == _ROOM[DType.f32] else 8
    if saturates or result.bits <= 8:
        room = int(room / max(abs(gain), 2**-8))
    values = {t.id: _values(t, largest) for t in graph.inputs if t.id not in fixed}
    first, second = graph.inputs[:2]
    if result == DType.u8 and values[second.id][0] < 0:
        values[second.id] = values[second.id][1:]  # or half of the sums would be cut to 0
    drawn = {
        i: rng.integers(each[0], each[-1] + 1, graph.tensors[i].shape, np.int8)
        for i, each in values.items()
    }

    (convolution,) = (op for op in graph.ops if traits_of(op).convolves)
    terms = max(flops(convolution) / 2 / max(convolution.outputs[0].size, 1), 1)
    # The variance of a sum is that of one product, times the number of products kept.
    variance = np.mean(values[first.id] ** 2) * np.mean(values[second.id] ** 2)
    kept = max(_MIN_TERMS, min(terms * _MAX_DENSITY, (room / 3) ** 2 / variance))
    drawn[first.id] *= rng.random(first.shape, np.float32) < kept / terms

    arrays = {i: x.astype(np.float32) for i, x in drawn.items()}
    arrays[first.id] += zero
    return {**{i: store(x, graph.tensors[i].dtype) for i, x in arrays.items()}, **fixed}


def _values(tensor: Tensor, largest: int) -> Array:
    """The integers that a tensor is drawn from."""
    low, high = _RANGES.get(tensor.dtype, _NARROW_RANGE)
    if tensor.name == "bias":
        low, high = (0 if tensor.dtype == DType.u8 else -_BIAS_LIMIT), _BIAS_LIMIT
    elif tensor.name == "div":
        low = 1
    return np.arange(max(low, -largest), min(high, largest) + 1)
