"""A graph with its constants, compiled once for each signature it is called with."""

import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgraph.compiler import events, forks
from jaxgraph.compiler.arguments import (
    Arguments,
    Results,
    accept,
    at_shapes,
    by_id,
    output_names,
    renamed,
)
from jaxgraph.compiler.buffers import private_copy
from jaxgraph.compiler.devices import find_device
from jaxgraph.compiler.execution import watching
from jaxgraph.compiler.execution.bound import Bound
from jaxgraph.compiler.execution.constants import Constants
from jaxgraph.compiler.execution.executable import Executable
from jaxgraph.compiler.options import Options
from jaxgraph.compiler.programs import pickling
from jaxgraph.compiler.programs.findings import Findings
from jaxgraph.frontend.open_axes import trace_at
from jaxgraph.graph import DType, Graph, GraphError, Shape, Tensor
from jaxgraph.graph.templates import SEED, NeedsInput
from jaxgraph.ops import storage


class CacheInfo(NamedTuple):
    hits: int
    misses: int
    size: int
    nbytes: int


class _Shortcut(NamedTuple):
    """How to repeat a call whose keys, shapes, types and devices have been validated before."""

    key: Hashable
    executable: Executable
    input_ids: list[int] | None  # None if they are the keys already
    names: Mapping[int, str]
    borrowed: bool
    wide_ids: list[int]  # of int64 inputs, which travel in another form


class Program:
    """A compiled graph. Call it with a dict of arrays, from as many threads as you like."""

    def __init__(
        self, graph: Graph, constants: Arguments, options: Options, lent: bool = False
    ) -> None:
        """Constants that are `lent` are not copied, and must not change while it is in use."""
        forks.refuse_if_forked()
        if not isinstance(graph, Graph):
            hint = "make one with jaxgraph.load(source), or with a builder's build()"
            raise GraphError(f"expected a Graph, not {type(graph).__name__}", hint=hint)
        options.validate(graph)
        self.graph, self.options, self.device = graph, options, find_device(options.engine)
        constants = by_id(graph, constants)
        carried = {i: x for i, x in graph.carried_constants.items() if i not in constants}
        self.seed = next((t for t in graph.inputs if t.name == SEED and t.id in carried), None)
        if self.seed:
            del carried[self.seed.id]
        self._carried = set(carried)
        self._twins: dict[frozenset[int], Program] = {}  # by the carried constants that they lack
        constants = carried | constants
        fixed = [t for t in graph.inputs if t.id in constants]
        arrays, self._constant_shapes = self._accept(fixed, constants)
        in_place = self._carried if graph.axes or graph.template else ()  # a model's own weights
        copies = {
            i: x if lent or i in in_place else private_copy(x, self.device)
            for i, x in arrays.items()
        }
        self._constants = Constants(jax.block_until_ready(copies), self.device)
        self.inputs = tuple(t for t in graph.inputs if t.id not in copies)
        # Only a graph with a permuted port lies differently under `bind`.
        self._permuted = any(
            t.order != tuple(range(t.rank)) for t in (*self.inputs, *graph.outputs)
        )
        self._cache: OrderedDict[Hashable, Executable] = OrderedDict()
        # One lock for each signature that some thread is compiling or waiting for.
        self._compiling: weakref.WeakValueDictionary[Hashable, threading.Lock]
        self._compiling = weakref.WeakValueDictionary()
        self._shortcuts: dict[Hashable, _Shortcut] = {}
        self._deciding: tuple[Tensor, ...] = ()  # inputs whose values have decided some shape
        self._pinned: set[Hashable] = set()  # the keys that are never evicted
        self._lock, self._hits, self._misses = threading.Lock(), 0, 0

    def __repr__(self) -> str:
        ports = self.graph.signature_of(self.inputs)
        return f"<Program {ports} on {self.options.engine}, {len(self._cache)} compiled>"

    def __reduce__(self) -> tuple[Any, ...]:
        return pickling.restore, (type(self), *self._sources())

    @property
    def constants(self) -> dict[int, jax.Array]:
        """The program's own copies, by tensor id."""
        forks.refuse_if_forked()
        given, tensors = self._constants.given, self.graph.tensors
        return {i: storage.from_storage(x, tensors[i].dtype) for i, x in given.items()}

    def __call__(self, inputs: Arguments) -> Results:
        """Run on `{id or name: array}`. Names in give names out, if every output has one."""
        forks.refuse_if_forked()
        if self.seed:
            inputs = self.seeded(inputs)
        try:
            call = tuple(
                [
                    (key, x.shape, x.dtype, type(x) is np.ndarray or x.sharding)
                    for key, x in inputs.items()
                ]
            )
        except (AttributeError, TypeError):  # a tracer, or neither NumPy's array nor JAX's
            call = None
        shortcut = self._shortcuts.get(call)
        if shortcut is None or events.listeners:
            twin = self._twin_for(inputs)
            return twin(inputs) if twin else self._validate_and_run(inputs, call)
        key, executable, input_ids, names, borrowed, wide_ids = shortcut
        with self._lock:
            self._hits += 1
            if key in self._cache:
                self._cache.move_to_end(key)
        values = dict(zip(input_ids, inputs.values(), strict=True) if input_ids else inputs)
        for i in wide_ids:
            values[i] = storage.to_storage(values[i], DType.s64)
        outputs = executable.run(values, borrowed)
        return renamed(outputs, names) if names else outputs

    def seeded(self, inputs: Arguments) -> Arguments:
        """With a new seed, if the model draws noise and `inputs` hold none."""
        if not self.seed or self.seed.id in by_id(self.graph, inputs):
            return inputs
        key = SEED if all(isinstance(key, str) for key in inputs) else self.seed.id
        return {**inputs, key: np.frombuffer(os.urandom(self.seed.nbytes), self.seed.dtype.numpy)}

    def bind(self, inputs: Arguments) -> Bound:
        """Copy the inputs into place once, each in the memory order that the graph declares."""
        inputs = self.seeded(inputs)
        if twin := self._twin_for(inputs):
            return twin.bind(inputs)
        arrays, shapes = self._accept(self.inputs, inputs)
        executable, _ = self._for_inputs(shapes, arrays, bound=True)
        return Bound(executable, arrays, output_names(self.graph, inputs))

    def executable(self, inputs: Arguments | None = None) -> Executable:
        """What `bind` runs for these inputs, or for the graph's own shapes."""
        arrays: dict[int, Any] = {}
        shapes = {t.id: t.shape for t in self.inputs}
        if inputs is not None:
            inputs = self.seeded(inputs)
            if twin := self._twin_for(inputs):
                return twin.executable(inputs)
            arrays, shapes = self._accept(self.inputs, inputs)
        return self._for_inputs(shapes, arrays, bound=True)[0]

    def prepare(self, shapes: Mapping[int, Shape], values: Arguments | None = None) -> Executable:
        """Compile what a plain call runs at these shapes, which are given by tensor id.

        A model whose shapes depend on its inputs' values needs those too.
        """
        arrays = self._accept(self.inputs, values)[0] if values else {}
        return self._for_inputs({t.id: shapes[t.id] for t in self.inputs}, arrays, bound=False)[0]

    def adopt_code(self, other: "Program") -> None:
        """Take what `other` has compiled. It may differ only in the values of its constants."""
        assert other.graph is self.graph and other._constant_shapes == self._constant_shapes
        with other._lock:
            compiled = dict(other._cache)
        for key, executable in compiled.items():
            self._cache[key] = executable.with_constants(self._constants, self.options.disk)

    def cache_info(self) -> CacheInfo:
        forks.refuse_if_forked()
        with self._lock:
            return CacheInfo(self._hits, self._misses, len(self._cache), self._cached_bytes())

    def _sources(self) -> tuple[Graph, dict[int, Any], bytes]:
        constants = {i: np.asarray(array) for i, array in self._given_constants().items()}
        return self.graph, constants, pickling.dump_code(self.graph, self.options)

    def _given_constants(self) -> dict[int, jax.Array]:
        return {i: array for i, array in self.constants.items() if i not in self._carried}

    def _twin_for(self, inputs: Arguments) -> "Program | None":
        """If `inputs` replace constants that the graph carries, a program that takes those too."""
        if not self._carried or not (replaced := self._carried & by_id(self.graph, inputs).keys()):
            return None
        with self._lock:
            twin = self._twins.get(frozenset(replaced))
        if twin is None:
            values = {i: x for i, x in self.graph.values.items() if i not in replaced}
            twin = self._for_graph(replace(self.graph, values=values))
        with self._lock:
            return self._twins.setdefault(frozenset(replaced), twin)

    def _for_graph(self, graph: Graph) -> "Program":
        return Program(graph, self._given_constants(), self.options)

    def _accept(
        self, expected: Sequence[Tensor], given: Arguments
    ) -> tuple[dict[int, Any], dict[int, Shape]]:
        forks.refuse_if_forked()
        arrays, shapes = accept(self.graph, expected, given)
        if any(isinstance(array, jax.core.Tracer) for array in arrays.values()):
            hint = "under jit, grad or vmap, use jaxgraph.to_jax(graph)"
            raise GraphError("a program cannot be traced", hint=hint, source=self.graph.source)
        return arrays, shapes

    def _validate_and_run(self, inputs: Arguments, call: Hashable) -> Results:
        arrays, shapes = self._accept(self.inputs, inputs)
        executable, kept = self._for_inputs(shapes, arrays, bound=False)
        values = {i: self._reachable(array) for i, array in arrays.items()} | kept
        borrowed = not all(isinstance(x, jax.Array) for x in inputs.values())
        given, names = by_id(self.graph, inputs), output_names(self.graph, inputs)
        wide_ids = [i for i, x in given.items() if type(x) is np.ndarray and x.dtype == np.int64]
        as_given = all(values[i] is x or i in wide_ids for i, x in given.items())
        plain_keys = all(isinstance(key, int | str) for key in inputs)
        if call is not None and as_given and plain_keys:
            input_ids = None if list(given) == list(inputs) else list(given)
            key = self._key(shapes, bound=False)
            with self._lock:
                if self._cache.get(key) is executable:  # no value had a say in choosing it
                    self._shortcuts[call] = _Shortcut(
                        key, executable, input_ids, names, borrowed, wide_ids
                    )
        return renamed(executable.run(values, borrowed), names)

    def _reachable(self, array: Any) -> Any:
        """`array` where this program's executables can read it."""
        if isinstance(array, jax.Array) and array.devices() != {self.device}:
            return jax.device_put(array, self.device)
        return array

    def _graph_at(self, shapes: Mapping[int, Shape]) -> Graph:
        return at_shapes(self.graph, {**shapes, **self._constant_shapes})

    def _key(
        self, shapes: Mapping[int, Shape], bound: bool, findings: Findings | None = None
    ) -> Hashable:
        return tuple(shapes.values()), bound and self._permuted, findings.key if findings else ()

    def _for_inputs(
        self, shapes: Mapping[int, Shape], arrays: Mapping[int, Any], bound: bool
    ) -> tuple[Executable, dict[int, Any]]:
        """With the further inputs that probes have made for it. A `bound` one needs none.

        The values that decide a model's shapes join its signature, as tracing asks for them.
        """
        findings = Findings()
        if not self.graph.template:
            return self._executable(shapes, bound, findings), {}
        at_hand = {**self._constants.given, **arrays}
        while True:
            deciding = (t for t in self._deciding if t.id in at_hand)
            findings.known |= {t.name: storage.on_host(at_hand[t.id], t.dtype) for t in deciding}
            try:
                executable = self._executable(shapes, bound, findings)
            except NeedsInput as needed:
                with self._lock:
                    self._misses -= 1
                    self._deciding = tuple(dict.fromkeys([*self._deciding, needed.tensor]))
                if needed.tensor.id not in at_hand:
                    raise
                continue
            kept = findings.inputs_of(executable.graph)
            if not executable.graph.is_probe:
                return executable, kept
            if missing := [t for t in self.inputs if t.id not in arrays]:
                raise NeedsInput(missing[0])
            executable.prepare(bound=False)
            values = {i: self._reachable(array) for i, array in arrays.items()} | kept
            findings.add(executable.graph, executable.run(values, borrowed=True), keeps=not bound)

    def _executable(
        self, shapes: Mapping[int, Shape], bound: bool, findings: Findings
    ) -> Executable:
        """Threads take turns at a signature, so one whose compile fails leaves it to the next."""
        forks.refuse_if_forked()
        key = self._key(shapes, bound, findings)
        with self._lock:
            turn = self._compiling.setdefault(key, threading.Lock())
        with turn:
            with self._lock:
                if executable := self._cache.get(key):
                    self._hits += 1
                    self._cache.move_to_end(key)
                else:
                    self._misses += 1
            if not executable:
                return self._build(key, shapes, bound, findings)
        for partition in executable.partitions:
            events.emit(events.Event("compile", partition, 0.0, cache_hit=True))
        executable.prepare(bound)
        return executable

    def _build(
        self, key: Hashable, shapes: Mapping[int, Shape], bound: bool, findings: Findings
    ) -> Executable:
        """Compile outside the program's lock, so that other signatures keep running."""
        executable = self._compile(shapes, findings, declared=bound and self._permuted)
        watching.announce(executable)
        executable.prepare(bound)
        with self._lock:
            self._cache[key] = executable
            self._evict(key, executable)
        return executable

    def _compile(
        self, shapes: Mapping[int, Shape], findings: Findings, declared: bool
    ) -> Executable:
        return Executable(*self._traced(shapes, findings), self.options, declared)

    def _traced(self, shapes: Mapping[int, Shape], findings: Findings) -> tuple[Graph, Constants]:
        if not self.graph.template:
            return self._graph_at(shapes), self._constants
        graph = trace_at(self.graph, self._with_constants(shapes), findings.known, findings.kept)
        graph = replace(graph, is_open=not all(t.known for t in self.inputs))
        return graph, self._constants.for_trace(graph, {*shapes, *findings.inputs_of(graph)})

    def _with_constants(self, shapes: Mapping[int, Shape]) -> dict[int, Shape]:
        """Those of the caller's constants are part of a trace, as those of its inputs are."""
        callers = {i: s for i, s in self._constant_shapes.items() if i not in self._carried}
        return {**shapes, **callers}

    def _evict(self, newest_key: Hashable, newest: Executable) -> None:
        needed = newest.own_bytes + sum(x.nbytes for x in newest.constants.values())
        kept = {newest_key, *self._pinned}
        for key in [k for k in self._cache if k not in kept]:
            if self._cached_bytes() <= needed + self.options.cache_bytes:
                break
            del self._cache[key]
            self._shortcuts = {call: s for call, s in self._shortcuts.items() if s.key != key}

    def _cached_bytes(self) -> int:
        executables = self._cache.values()
        arrays = {id(x): x.nbytes for each in executables for x in each.constants.values()}
        return sum(arrays.values()) + sum(each.own_bytes for each in executables)
