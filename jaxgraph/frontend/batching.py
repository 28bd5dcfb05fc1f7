"""A graph at other batch sizes, and where the batch lies in each of its tensors."""

import contextlib
import itertools
import operator
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from jaxgraph.frontend.batch_size import batched_inputs
from jaxgraph.frontend.independence import require_independent
from jaxgraph.frontend.inference import infer_op
from jaxgraph.frontend.open_axes import shape_of, trace_at, with_dims
from jaxgraph.graph import Graph, GraphError, Op, Shape, Tensor
from jaxgraph.graph.errors import blame
from jaxgraph.ops import traits_of


@dataclass(frozen=True)
class Batching:
    """A graph whose samples are known not to mix."""

    graph: Graph
    inputs: tuple[int, ...]  # those whose first axis is the batch
    outputs: Mapping[int, int]  # the axis whose outermost factor is the batch, where there is one

    @classmethod
    def of(cls, graph: Graph, inputs: Collection[int]) -> "Batching":
        """Refuses, by name, the first op in which one sample could affect another."""
        with blame(source=graph.source):
            tensors = [t for t in graph.inputs if t.id in inputs]
            if not tensors:
                raise GraphError("no input has a batch axis", hint="name some with batched=[...]")
            for tensor in tensors:
                if not tensor.size or not tensor.rank or tensor.shape[0] != tensors[0].shape[0]:
                    cause = f"input {tensor.label} is {tensor.type}, so it cannot hold the batch"
                    raise GraphError(cause, hint="name the batched inputs with batched=[...]")
            ids = tuple(t.id for t in tensors)
            # Whatever differs between two batch sizes is the batch.
            two, three = (resized(graph, ids, size) for size in (2, 3))
            require_independent(two, three)
        axes = {t.id: _changed_axis(t.shape, three.tensors[t.id].shape) for t in two.outputs}
        return cls(graph, ids, {i: axis for i, axis in axes.items() if axis is not None})

    def at(self, size: int) -> Graph:
        with blame(source=self.graph.source):
            return resized(self.graph, self.inputs, size)


def likely_batched(graph: Graph, candidates: Collection[int]) -> set[int]:
    """The inputs that `--mb` would resize, and those of their size that meet them elementwise.

    Where `--mb` finds none, the first input stands in.
    """
    if graph.template:
        return {i for i in candidates if i in graph.axes and shape_of(graph.axes[i])[:1] == (-1,)}
    variables = [t for t in graph.inputs if t.id in candidates and t.role != "constant"]
    found = set()
    with contextlib.suppress(GraphError):
        found = batched_inputs(graph) & {t.id for t in variables}
    found = found or {t.id for t in variables[:1] if t.rank}
    sizes = {graph.tensors[i].shape[0] for i in found}
    alike = (t for t in variables if t.rank > 1 and t.shape[0] in sizes)
    return found | {t.id for t in alike if _meets_elementwise(graph, t)}


def _meets_elementwise(graph: Graph, tensor: Tensor) -> bool:
    readers = graph.consumers[tensor.id]
    while len(readers) == 1 and _only_converts(readers[0]):
        readers = graph.consumers[readers[0].outputs[0].id]
    return all(_broadcasts(op) and op.outputs[0].rank == tensor.rank for op in readers)


def _only_converts(op: Op) -> bool:
    return traits_of(op).converts in ("cast", "dequantize") and len(op.inputs) == 1


def _broadcasts(op: Op) -> bool:
    return traits_of(op).family == "binary" or "auto_broadcast" in op.attrs


def resized(graph: Graph, input_ids: Collection[int], size: int) -> Graph:
    """With the first axis of these inputs at `size`."""
    if graph.template:
        names = (axis for i in input_ids for axis in graph.axes.get(i, ())[:1])
        graph = with_dims(graph, {name: size for name in names if isinstance(name, str)})
        shapes = {t.id: t.shape for t in graph.inputs if t.id not in graph.values}
        return trace_at(graph, shapes | {i: (size, *shapes[i][1:]) for i in input_ids}, {})
    declared = graph.tensors[next(iter(input_ids))].shape[0]
    tensors = {
        t.id: t.with_shape((size, *t.shape[1:])) if t.id in input_ids else t for t in graph.inputs
    }
    inputs, ops = tuple(tensors.values()), []
    for before in graph.ops:
        op = replace(before, inputs=tuple(tensors[t.id] for t in before.inputs))
        reshapes = traits_of(op).moves and "shape" in op.attrs
        if reshapes and op.inputs[0].shape != before.inputs[0].shape:
            shape = _reshaped(before, op.inputs[0].shape, declared, size)
            op = replace(op, attrs={**op.attrs, "shape": shape, "special_zero": False})
        try:
            ops.append(infer_op(op))
        except GraphError as error:
            error.cause = f"it cannot take a batch of {size}: {error.cause}"
            error.hint = f"the batch is the first axis of inputs {list(input_ids)}; see batched="
            raise
        tensors |= {t.id: t for t in ops[-1].outputs}
    outputs = tuple(tensors[t.id] for t in graph.outputs)
    return replace(graph, ops=tuple(ops), inputs=inputs, outputs=outputs)


def _reshaped(op: Op, operand: Shape, declared: int, size: int) -> Shape:
    """Files spell the batch size out in a reshape's target, so it must follow the operand."""
    source, target = op.inputs[0].shape, op.outputs[0].shape
    wanted = _elements_before(source)[_changed_axis(source, operand) or 0]
    for axis, before in enumerate(_elements_before(target)[:-1]):
        if before == wanted and target[axis] % declared == 0:
            return (*target[:axis], target[axis] // declared * size, *target[axis + 1 :])
    raise GraphError("it mixes the samples of a batch: no axis of its result holds them", op=op)


def _elements_before(shape: Shape) -> list[int]:
    return list(itertools.accumulate(shape, operator.mul, initial=1))


def _changed_axis(one: Shape, other: Shape) -> int | None:
    return next((n for n, (a, b) in enumerate(zip(one, other, strict=True)) if a != b), None)
