"""Programs whose constants are a module's weights, and which follow those when they change.

Dynamo passes the weights with each call, and uses one graph for all modules of a class. So each
set of weights is packed on its own, and all sets share the compiled code.
"""

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from jaxgraph.compiler import forks
from jaxgraph.compiler.arguments import Results
from jaxgraph.compiler.options import Options
from jaxgraph.compiler.programs.program import Program
from jaxgraph.compiler.pytorch.writes import Watch, watch
from jaxgraph.frontend.torch_import.tensors import extent
from jaxgraph.graph import Graph

RESTLESS = 3  # a weight that has changed before so many calls in a row becomes a plain input

# From tensors by their positions among the arguments, to arrays by the ids of the graph's inputs.
Arrays = Callable[[Mapping[int, Any]], dict[int, Any]]


@dataclass
class _Packed:
    """One set of weights. Its dicts go by position among the arguments."""

    owners: list[weakref.ref[Any]]
    program: Program | None = None
    watches: dict[int, Watch] = field(default_factory=dict)
    streaks: Counter[int] = field(default_factory=Counter)


class Programs:
    def __init__(
        self, graph: Graph, options: Options, weights: Sequence[int], arrays: Arrays
    ) -> None:
        self._graph, self._options, self._arrays = graph, options, arrays
        self._weights = list(weights)
        self._packed: dict[tuple[int, ...], _Packed] = {}  # by the identities of the tensors
        self._newest: Program | None = None  # whose code the next one takes
        self._lock = threading.Lock()

    def run(self, args: Sequence[Any]) -> Results:
        forks.refuse_if_forked()
        with self._lock:
            program = self._program_for(args)
            others = sorted(set(range(len(args))).difference(self._weights))
        return program(self._arrays({n: args[n] for n in others}))

    def _program_for(self, args: Sequence[Any]) -> Program:
        packed = self._packed_for([args[n] for n in self._weights])
        changed = [n for n, each in packed.watches.items() if each.has_changed(args[n].data_ptr())]
        packed.streaks = Counter({n: packed.streaks[n] + 1 for n in changed})
        if packed.program and not changed:
            return packed.program
        if restless := {n for n in changed if packed.streaks[n] >= RESTLESS}:
            self._weights = [n for n in self._weights if n not in restless]
            self._newest = None
            self._packed.clear()
            return self._program_for(args)
        # Watch first, so that no write can fall between the packing and the watch.
        packed.program, unwatched = None, changed if packed.watches else self._weights
        spans = [(args[n].data_ptr(), extent(args[n])) for n in unwatched]
        packed.watches |= zip(unwatched, watch(spans), strict=True)
        aliases = {n: args[n].detach() for n in self._weights}  # which let the tensors die
        program = Program(self._graph, self._arrays(aliases), self._options, lent=True)
        if self._newest:
            program.adopt_code(self._newest)
        packed.program = self._newest = program
        return program

    def _packed_for(self, weights: Sequence[Any]) -> _Packed:
        key, sets = tuple(map(id, weights)), self._packed
        if key not in sets:
            sets[key] = _Packed([weakref.ref(x, lambda _: sets.pop(key, None)) for x in weights])
        return sets[key]
