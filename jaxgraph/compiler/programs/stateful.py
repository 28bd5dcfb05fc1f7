"""A program that keeps some of its tensors from one call to the next, and updates them in place."""

import threading
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import make_single_device_sharding
from numpy.typing import NDArray

from jaxgraph.compiler import forks
from jaxgraph.compiler.arguments import (
    Arguments,
    Results,
    accept,
    by_id,
    listing,
    output_names,
    renamed,
)
from jaxgraph.compiler.buffers import writable_copy
from jaxgraph.compiler.options import Options
from jaxgraph.compiler.programs import pickling
from jaxgraph.compiler.programs.program import CacheInfo
from jaxgraph.compiler.programs.steps import Steps
from jaxgraph.graph import Graph, GraphError, Shape, Tensor
from jaxgraph.graph.limits import MAX_DIM
from jaxgraph.graph.model import Decoder
from jaxgraph.graph.templates import NoFixedCache
from jaxgraph.ops import storage

_MAX_LENGTH = 2048
_LOST = "a call that failed or was interrupted has left the state half written"
_LOST_HINT = "call reset_state(), or go on with a fork that was made before"


class _State(NamedTuple):
    """A call replaces it as a whole. Until then, a buffer that the call has used up is deleted."""

    arrays: Mapping[int, jax.Array]  # by the id of an input. One that is missing holds zeros
    decoder: Decoder | None  # whose caches lie in them, with room to spare
    length: int = 0  # of those caches
    room: int = 0  # their size, once a call has made them ready
    shapes: Mapping[int, Shape] | None = None  # of all arrays, likewise

    @property
    def is_lost(self) -> bool:
        return any(array.is_deleted() for array in self.arrays.values())

    @property
    def axes(self) -> Mapping[int, int]:
        return self.decoder.axes if self.decoder else {}


class StatefulProgram:
    """Call it with the other inputs, for the other outputs. Threads take turns at it."""

    def __init__(
        self,
        graph: Graph,
        constants: Arguments,
        options: Options,
        state: Mapping[Any, Any],
        max_length: int | None = None,
    ) -> None:
        max_length = _MAX_LENGTH if max_length is None else max_length
        if not isinstance(max_length, int | np.integer) or not 1 <= max_length < MAX_DIM:
            raise GraphError(f"max_length is {max_length!r}", hint="give a positive whole number")
        self._steps, self._max_length = Steps(graph, constants, options, state), int(max_length)
        self.graph, self.options, self.inputs = graph, options, self._steps.variables
        self._lock, self._state = threading.Lock(), _State({}, self._steps.decoder)
        self._has_warned = False

    def __repr__(self) -> str:
        return f"<StatefulProgram of {listing(self._steps.held)} on {self.options.engine}>"

    def __reduce__(self) -> tuple[Any, ...]:
        state = dict(zip(self._steps.keys, self._steps.pairs, strict=True))
        sources = (*self._steps.sources(), state, self._max_length)
        with self._lock:
            return pickling.restore, (type(self), *sources), (self._on_host(self._whole()),)

    def __setstate__(self, pickled: tuple[dict[int, Any]]) -> None:
        self._state = self._placed(pickled[0], self._state.decoder)

    @property
    def length(self) -> int:
        """The positions that a decoder's caches hold, and 0 for state of a fixed shape."""
        state, decoder = self._state, self._steps.decoder
        if not decoder and self._steps.changes_shape:  # a caller would build wrong positions on 0
            cause = "the state grows, but not as a decoder's caches do, so its length is not known"
            raise GraphError(cause, hint="count the positions yourself", source=self.graph.source)
        if state.decoder or not decoder:
            return state.length
        # Its caches could not have a fixed size, so they have their true one.
        sizes = (x.shape[decoder.axes[i]] for i, x in state.arrays.items() if i in decoder.axes)
        return max(sizes, default=0)

    def __call__(self, inputs: Arguments) -> Results:
        """One step. An array that is given for a state tensor replaces that first."""
        forks.refuse_if_forked()
        inputs = self._steps.seeded(inputs)
        given = by_id(self.graph, inputs, self._steps.inputs)
        replaced = {t.id: given.pop(t.id) for t in self._steps.held if t.id in given}
        arrays, shapes = self._steps.accept(given)
        with self._lock:
            if replaced:
                is_whole = len(replaced) == len(self._steps.held)
                kept = {} if is_whole else self._on_host(self._whole())
                state = self._placed(kept | self._accepted(replaced), self._state.decoder)
            else:
                state = self._whole()
            reason = "no output is its input with more positions"
            try:
                outputs = self._step(state, arrays, shapes)
            except NoFixedCache as refusal:
                outputs = self._step(self._placed(self._on_host(state), None), arrays, shapes)
                reason = refusal.cause
            if self._steps.changes_shape and not self._has_warned:
                self._has_warned = True
                warnings.warn(
                    f"the state changes its shape, so steps compile: {reason}", stacklevel=2
                )
        return renamed(outputs, output_names(self.graph, inputs))

    def read_state(self) -> dict[Any, NDArray[Any]]:
        """Copies, by name if `compile` was given names, and else by tensor id."""
        forks.refuse_if_forked()
        with self._lock:
            found = self._on_host(self._whole())
        empty = self._steps.state_shapes({})
        return {
            key: found[t.id] if t.id in found else np.zeros(empty[t.id], t.dtype.numpy)
            for key, t in zip(self._steps.keys, self._steps.held, strict=True)
        }

    def reset_state(self, values: Arguments | None = None) -> None:
        """Start again from copies of these values, and else from zeros or from an empty cache."""
        forks.refuse_if_forked()
        given = self._accepted(
            by_id(self.graph, {} if values is None else values, self._steps.held)
        )
        with self._lock:
            state = self._state
            if given or state.is_lost:
                self._state = self._placed(given, state.decoder)
            else:  # what a cache holds beyond its length does not matter
                caches = {i: x for i, x in state.arrays.items() if i in state.axes}
                self._state = _State(caches, state.decoder, room=state.room)

    def rewind(self, length: int) -> None:
        """Have a decoder forget all but its first `length` positions. Nothing is copied."""
        forks.refuse_if_forked()
        with self._lock:
            state = self._whole()
            if not state.decoder:
                raise GraphError("only a decoder's caches can be rewound", hint="use a fork")
            if not isinstance(length, int | np.integer) or not 0 <= length <= state.length:
                raise GraphError(f"cannot rewind to {length!r}", hint=f"give 0 to {state.length}")
            self._state = state._replace(length=int(length))

    def fork(self) -> "StatefulProgram":
        """A program with a copy of the state, which shares the weights and the compiled code."""
        forks.refuse_if_forked()
        twin = object.__new__(type(self))
        with self._lock:
            state = self._whole()
            arrays = {i: writable_copy(np.asarray(x), x.sharding) for i, x in state.arrays.items()}
        vars(twin).update(vars(self), _lock=threading.Lock(), _state=state._replace(arrays=arrays))
        return twin

    def cache_info(self) -> CacheInfo:
        return self._steps.cache_info()

    def _whole(self) -> _State:
        if self._state.is_lost:
            raise GraphError(_LOST, hint=_LOST_HINT, source=self.graph.source)
        return self._state

    def _step(self, state: _State, arrays: dict[int, Any], shapes: dict[int, Shape]) -> Results:
        steps = self._steps
        if state.decoder:
            shapes = steps.without_past(shapes, state.length)
        state = self._ready(state, shapes)
        assert state.shapes
        values = {**arrays, **state.arrays}
        executable, step = steps.for_call({**shapes, **state.shapes}, values, bool(state.decoder))
        if step:
            values |= step.feed(state.length, arrays)
        self._state = state
        try:
            outputs = executable.run(values, borrowed=True)
            self._state = state._replace(
                arrays=steps.successors(values),
                length=state.length + (step.added if step else 0),
                shapes=None if steps.changes_shape else state.shapes,
            )
        except BaseException as error:
            has_run = all(new in values for new in steps.pairs)
            if step and step.appends_only and has_run and len(state.axes) == len(steps.held):
                self._state = state._replace(arrays=steps.successors(values))
            if self._state.is_lost:
                error.add_note(f"{_LOST}: {_LOST_HINT}")
            raise
        return outputs

    def _ready(self, state: _State, shapes: Mapping[int, Shape]) -> _State:
        """With every tensor in place, and room in the caches for a call of these shapes."""
        needed = state.length + self._steps.most_added(shapes) + 1  # so no other axis has its size
        if state.shapes and (not state.axes or (state.length and needed <= state.room)):
            return state
        room = max(state.room, self._max_length + 1)
        while room < needed:
            room = 2 * room - 1
        arrays, fresh = dict(state.arrays), self._steps.state_shapes(shapes)
        for tensor in self._steps.held:
            array, axis = arrays.get(tensor.id), state.axes.get(tensor.id)
            has_values = array is not None and (axis is None or state.length)
            if axis is None and has_values:
                continue
            shape = list(array.shape if array is not None and has_values else fresh[tensor.id])
            if axis is not None:
                shape[axis] = room
            if array is None or array.shape != tuple(shape):
                whole = _zeros(tensor.with_shape(tuple(shape)))
                if axis is not None and has_values:
                    past = _first(axis, state.length)
                    whole[past] = np.asarray(array)[past]
                arrays[tensor.id] = self._placed_array(tensor, whole)
        own = {t.id: storage.logical_shape(arrays[t.id].shape, t.dtype) for t in self._steps.held}
        return state._replace(arrays=arrays, room=room, shapes=own)

    def _accepted(self, given: Mapping[int, Any]) -> dict[int, NDArray[Any]]:
        tensors = [t for t in self._steps.held if t.id in given]
        arrays, shapes = accept(self.graph, tensors, given)
        self._steps.require_fit(shapes)
        return {t.id: storage.on_host(arrays[t.id], t.dtype) for t in tensors}

    def _on_host(self, state: _State) -> dict[int, NDArray[Any]]:
        found = {}
        for tensor in (t for t in self._steps.held if t.id in state.arrays):
            array = np.asarray(state.arrays[tensor.id])
            if tensor.id in state.axes:
                array = array[_first(state.axes[tensor.id], state.length)]
            found[tensor.id] = storage.on_host(array, tensor.dtype)
        return found

    def _placed(self, values: Mapping[int, NDArray[Any]], decoder: Decoder | None) -> _State:
        axes = decoder.axes if decoder else {}
        lengths = {values[i].shape[axis] if i in values else 0 for i, axis in axes.items()}
        if len(lengths) > 1:
            cause = f"the caches differ in length: {min(lengths)} and {max(lengths)}"
            raise GraphError(cause, hint="give all of them", source=self.graph.source)
        length = max(lengths, default=0)
        tensors = [t for t in self._steps.held if t.id in values]
        if not length:  # an empty cache takes its other sizes from the next call
            tensors = [t for t in tensors if t.id not in axes and values[t.id].size]
        return _State({t.id: self._placed_array(t, values[t.id]) for t in tensors}, decoder, length)

    def _placed_array(self, tensor: Tensor, array: NDArray[Any]) -> jax.Array:
        stored = storage.to_storage(array, tensor.dtype)
        return writable_copy(stored, make_single_device_sharding(self._steps.device))


def _zeros(tensor: Tensor) -> NDArray[Any]:
    try:
        return np.zeros(tensor.shape, tensor.dtype.numpy)
    except MemoryError:
        cause = f"there is no memory for state {tensor.label}, {tensor.type}"
        raise GraphError(cause, hint="for a decoder, give a smaller max_length") from None


def _first(axis: int, count: int) -> tuple[slice, ...]:
    return (*[slice(None)] * axis, slice(count))
