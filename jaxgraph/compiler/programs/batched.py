"""A program that takes any batch up to a limit, by padding it to one of a few compiled sizes."""

import bisect
import operator
from collections.abc import Collection, Hashable, Mapping
from typing import Any

import jax
import numpy as np

from jaxgraph.compiler.arguments import Arguments, Results, by_id, output_names, renamed
from jaxgraph.compiler.buffers import Staging, private_copy
from jaxgraph.compiler.options import Options
from jaxgraph.compiler.programs import pickling
from jaxgraph.compiler.programs.program import Program
from jaxgraph.frontend.batching import Batching, likely_batched
from jaxgraph.graph import DType, Graph, GraphError, Shape
from jaxgraph.graph.limits import MAX_DIM
from jaxgraph.ops import storage


def bucket_sizes(max_batch: int) -> list[int]:
    """1, 2, 3, 4, 6, 8, 12 and so on, so that padding adds less than half."""
    steps = (factor << n for n in range(max_batch.bit_length()) for factor in (1, 3))
    return sorted({max_batch, *(size for size in steps if size < max_batch)})


class BatchedProgram(Program):
    """Every size is compiled at once. Padding and trimming happen on the host, and compile nothing.

    `padding` is what fills the dead rows. No value of it can change a live one.
    """

    def __init__(
        self,
        graph: Graph,
        constants: Arguments,
        options: Options,
        max_batch: int,
        batched: Collection[Any] | None = None,
    ) -> None:
        if not isinstance(max_batch, int | np.integer) or not 1 <= max_batch <= MAX_DIM:
            raise GraphError(f"max_batch is {max_batch!r}", hint="give a positive whole number")
        super().__init__(graph, constants, options)
        if graph.axes and not graph.template:
            hint = "export it with an open first axis, and give that no size in dims="
            raise GraphError("the model's batch is fixed", hint=hint, source=graph.source)
        self.max_batch, self.padding = operator.index(max_batch), 0.0
        declared = (
            graph if graph.template else super()._graph_at({t.id: t.shape for t in self.inputs})
        )
        if batched is None:
            ids = likely_batched(declared, [t.id for t in self.inputs])
        else:
            ids = set(by_id(graph, dict.fromkeys(batched), self.inputs))
        self.batching = Batching.of(declared, ids)
        self.sizes = bucket_sizes(self.max_batch)
        self._pinned = {self._key(self._shapes_at(size), bound=False) for size in self.sizes}
        self._buckets = [(self.prepare(self._shapes_at(size)), Staging()) for size in self.sizes]

    def __reduce__(self) -> tuple[Any, ...]:
        sources = (*self._sources(), self.max_batch, tuple(self.batching.inputs))
        return pickling.restore, (type(self), *sources), {"padding": self.padding}

    def _for_graph(self, graph: Graph) -> Program:
        batched = tuple(self.batching.inputs)
        return BatchedProgram(graph, self._given_constants(), self.options, self.max_batch, batched)

    def _validate_and_run(self, inputs: Arguments, call: Hashable) -> Results:
        arrays, shapes = self._accept(self.inputs, inputs)
        if self._key(shapes, bound=False) in self._pinned:
            return super()._validate_and_run(inputs, call)
        batch = self._batch_of(shapes)
        position = bisect.bisect_left(self.sizes, batch)
        size, (executable, staging) = self.sizes[position], self._buckets[position]
        with self._lock:
            self._hits += 1
        padded = {}
        for tensor_id in self.batching.inputs:
            if len(array := arrays[tensor_id]) != size:
                rows = staging.take(tensor_id, (size, *array.shape[1:]), array.dtype)
                rows[:batch] = array
                rows[batch:] = self.padding if self.graph.tensors[tensor_id].dtype.is_float else 0
                padded[tensor_id] = rows
        values = {i: self._reachable(array) for i, array in (arrays | padded).items()}
        outputs = executable.run(values, borrowed=True)
        staging.give_back(padded)
        if batch != size:
            for tensor_id, axis in self.batching.outputs.items():
                outputs[tensor_id] = self._trimmed(outputs[tensor_id], axis, batch, size)
        return renamed(outputs, output_names(self.graph, inputs))

    def _shapes_at(self, size: int) -> dict[int, Shape]:
        batched = self.batching.inputs
        return {t.id: (size, *t.shape[1:]) if t.id in batched else t.shape for t in self.inputs}

    def _graph_at(self, shapes: Mapping[int, Shape]) -> Graph:
        batch = self._batch_of(shapes)
        exact = shapes == self._shapes_at(batch)
        return self.batching.at(batch) if exact else super()._graph_at(shapes)

    def _batch_of(self, shapes: Mapping[int, Shape]) -> int:
        """An input that is declared with one row may keep it, and then serves every sample."""
        batch = max(shapes[i][0] if shapes[i] else 0 for i in self.batching.inputs)
        if not 1 <= batch <= self.max_batch:
            cause = f"a batch of {batch} is not between 1 and max_batch, {self.max_batch}"
            raise GraphError(cause, source=self.graph.source)
        for tensor, wanted in zip(self.inputs, self._shapes_at(batch).values(), strict=True):
            given = shapes[tensor.id]
            if given != wanted and not (given == tensor.shape and given[0] == 1):
                raise GraphError(
                    f"input {tensor.label} has shape {list(given)}, not {list(wanted)}",
                    hint=f"only the first axis of inputs {list(self.batching.inputs)} may vary",
                    source=self.graph.source,
                )
        return batch

    def _trimmed(self, array: jax.Array, axis: int, batch: int, size: int) -> jax.Array:
        live = np.asarray(array)[
            (slice(None),) * axis + (slice(array.shape[axis] // size * batch),)
        ]
        if live.dtype == np.int64:
            words = private_copy(storage.to_storage(live, DType.s64), self.device)
            trimmed: jax.Array = storage.from_storage(words, DType.s64)
        else:
            trimmed = jax.device_put(live, self.device)
        return trimmed
