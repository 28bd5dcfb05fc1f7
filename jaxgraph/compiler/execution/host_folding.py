"""Pack and rearrange constants without XLA, which would compile first and copy all its operands."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from jaxgraph.compiler.buffers import ALIGNMENT, aligned_empty
from jaxgraph.compiler.planning.tracing import needed
from jaxgraph.graph import DType, Order, Tensor
from jaxgraph.graph.mapped_files import release_pages
from jaxgraph.kernels.machine import core_count
from jaxgraph.kernels.orders import to_logical, to_physical
from jaxgraph.kernels.step import HostCall, Step
from jaxgraph.ops import inputs_with_role, storage, traits_of
from jaxgraph.reference import REFERENCES
from jaxgraph.reference.interpreter import rounded

_COPIED_AT_ONCE = 8 << 20  # bytes
_MOST_COMPUTED = 1 << 16  # elements
_LEAST_SHARED_BYTES = 1 << 20  # less would not repay starting threads


def host_steps(steps: Sequence[Step], given: Mapping[int, Any]) -> list[Step]:
    """Those that need no XLA, nor any step that does."""
    known, found = set(given), []
    for step in steps:
        has_words = any(t.dtype is DType.s64 for t in (*step.inputs, *step.outputs))
        is_possible = _is_launch(step) or (_suits_numpy(step) and not has_words)
        if is_possible and all(t.id in known for t in step.inputs):
            known.update(t.id for t in step.outputs)
            found.append(step)
    return found


def fold_on_host(
    steps: Sequence[Step],
    given: Mapping[int, Any],
    wanted: Sequence[Tensor],
    orders: Mapping[int, Order],
) -> list[Any]:
    """The wanted tensors, which may be given ones too, in memory order and in memory of their own.

    They share one block, so that small ones lie in huge pages too.
    """
    steps = needed(steps, (t.id for t in wanted))
    places = dict(zip((t.id for t in wanted), _one_block(wanted, orders), strict=True))
    values = {t.id: given[t.id] for step in steps for t in step.inputs if t.id in given}
    readers = Counter(t.id for step in steps for t in step.inputs)
    launched = {t.id for step in steps if _is_launch(step) for t in step.outputs}

    def run(step: Step) -> None:
        operands = [np.asarray(values[t.id]) for t in step.inputs]
        if isinstance(step.lower, HostCall):
            for t in step.outputs:
                place = places[t.id] if t.id in places else _one_block([t], orders)[0]
                values[t.id] = to_logical(place, orders[t.id])
            step.lower.on_host(operands, [values[t.id] for t in step.outputs])
        else:
            with np.errstate(all="ignore"):
                results = rounded(step.ops[0], operands)
            values.update(zip((t.id for t in step.outputs), results, strict=True))
        for operand in operands:
            release_pages(operand)

    def pieces(tensor: Tensor) -> Iterator[tuple[Any, Any]]:
        array = np.asarray(given[tensor.id] if tensor.id in given else values[tensor.id])
        return _pieces(to_physical(array, orders[tensor.id]), places[tensor.id])

    with ThreadPoolExecutor(core_count(), "jaxgraph-fold") as pool:
        each = pool.map if sum(t.nbytes for t in wanted) >= _LEAST_SHARED_BYTES else map
        for wave in _waves(steps):
            list(each(run, wave))
            readers.subtract(t.id for step in wave for t in step.inputs)
            for tensor_id in [i for i in values if not readers[i] and i not in places]:
                del values[tensor_id]
        list(each(_copy, [x for t in wanted if t.id not in launched for x in pieces(t)]))
    return list(places.values())


def _is_launch(step: Step) -> bool:
    return isinstance(step.lower, HostCall) and all(t.dtype.bits > 4 for t in step.outputs)


def _suits_numpy(step: Step) -> bool:
    """Whether it only moves or picks elements, or dequantises a few, as those of a bias."""
    op, traits = step.ops[0], traits_of(step.ops[0])
    is_plain = step.impl == "xla" and (step.inputs, step.outputs) == (op.inputs, op.outputs)
    if not (is_plain and traits.built_in and op.kind in REFERENCES):
        return False
    result, indices = op.outputs[0], inputs_with_role(op, "index")
    if traits.converts == "dequantize":
        return result.dtype is DType.f32 and result.size <= _MOST_COMPUTED
    has_one_type = len({t.dtype for t in (*op.inputs, *op.outputs) if t not in indices}) == 1
    is_quick = traits.cheap or (bool(indices) and not traits.may_reduce)
    return REFERENCES[op.kind].exact and is_quick and has_one_type and not traits.checks_range


def _waves(steps: Sequence[Step]) -> Iterator[list[Step]]:
    """Groups that read only earlier ones. The largest come first, while the least is in memory."""
    depths: dict[int, int] = {}
    waves: dict[int, list[Step]] = {}
    for step in steps:
        depth = max((depths.get(t.id, 0) for t in step.inputs), default=0)
        depths.update((t.id, depth + 1) for t in step.outputs)
        waves.setdefault(depth, []).append(step)
    for depth in sorted(waves):
        yield sorted(waves[depth], key=lambda step: -sum(t.nbytes for t in step.inputs))


def _one_block(tensors: Sequence[Tensor], orders: Mapping[int, Order]) -> list[Any]:
    specs = list(map(storage.spec, tensors))
    sizes = [spec.size * spec.dtype.itemsize for spec in specs]
    block = aligned_empty((sum(size + -size % ALIGNMENT for size in sizes),), np.uint8)
    arrays, start = [], 0
    for tensor, spec, size in zip(tensors, specs, sizes, strict=True):
        shape = (*(spec.shape[axis] for axis in orders[tensor.id]), *spec.shape[tensor.rank :])
        arrays.append(block[start : start + size].view(spec.dtype).reshape(shape))
        start += size + -size % ALIGNMENT
    return arrays


def _pieces(source: Any, target: Any) -> Iterator[tuple[Any, Any]]:
    """Of a copy, so that a large table is never in memory twice."""
    if source.nbytes <= _COPIED_AT_ONCE:
        yield source, target
    elif len(source) == 1:
        yield from _pieces(source[0], target[0])
    else:
        middle = len(source) // 2
        yield from _pieces(source[:middle], target[:middle])
        yield from _pieces(source[middle:], target[middle:])


def _copy(piece: tuple[Any, Any]) -> None:
    source, target = piece
    target[...] = source
    release_pages(source)
