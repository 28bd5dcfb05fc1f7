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

import torch

from jaxgraph.compiler import forks
from jaxgraph.compiler.arguments import Results
from jaxgraph.compiler.options import Options
from jaxgraph.compiler.programs.program import Program
from jaxgraph.compiler.pytorch.writes import TRACKED_BYTES, Watch, tracks_pages
from jaxgraph.frontend.torch_import.tensors import extent
from jaxgraph.graph import Graph

RESTLESS = 3  # a weight that has changed before so many calls in a row becomes a plain input

# From tensors by their positions among the arguments, to arrays by the ids of the graph's inputs.
Arrays = Callable[[Mapping[int, Any]], dict[int, Any]]


@dataclass
class _Packed:
    """One set of weights. Each goes by its number in the set."""

    owners: list[weakref.ref[Any]]
    program: Program | None = None
    watch: Watch | None = None
    streaks: Counter[int] = field(default_factory=Counter)


def is_worth_packing(weight: Any) -> bool:
    """To compare a matrix with a copy costs more than to read it as an input, unpacked."""
    return weight.dim() != 2 or extent(weight) < TRACKED_BYTES or tracks_pages()


class Programs:
    def __init__(
        self, graph: Graph, options: Options, count: int, weights: Sequence[int], arrays: Arrays
    ) -> None:
        """`weights` are positions among the `count` arguments."""
        self._graph, self._options, self._arrays = graph, options, arrays
        self._weights = list(weights)
        self._others = [n for n in range(count) if n not in weights]
        self._packed: dict[tuple[int, ...], _Packed] = {}  # by the identities of the tensors
        self._newest: Program | None = None  # whose code the next one takes
        self._lock = threading.Lock()

    def run(self, args: Sequence[Any]) -> Results:
        forks.refuse_if_forked()
        with self._lock:
            program, others = self._program_for(args), self._others
        return program(self._arrays({n: args[n] for n in others}))

    def _program_for(self, args: Sequence[Any]) -> Program:
        weights = [args[n] for n in self._weights]
        packed, addresses = self._packed_for(weights), list(map(torch.Tensor.data_ptr, weights))
        changed = packed.watch.changed(addresses) if packed.watch else []
        if changed or packed.streaks:
            packed.streaks = Counter({n: packed.streaks[n] + 1 for n in changed})
        if packed.program and not changed:
            return packed.program
        if restless := [self._weights[n] for n in changed if packed.streaks[n] >= RESTLESS]:
            self._weights = [n for n in self._weights if n not in restless]
            self._others, self._newest = [*self._others, *restless], None
            self._packed.clear()
            return self._program_for(args)
        # Of aliases, which let the tensors die.
        arrays = self._arrays({n: args[n].detach() for n in self._weights})
        # Watch first, so that no write can fall between the packing and the watch.
        packed.program, spans = None, list(zip(addresses, map(extent, weights), strict=True))
        if packed.watch:
            packed.watch.renew({n: spans[n] for n in changed})
        else:
            packed.watch = Watch(spans)
        program = Program(self._graph, arrays, self._options, lent=True)
        if self._newest:
            program.adopt_code(self._newest)
        packed.program = self._newest = program
        return program

    def _packed_for(self, weights: Sequence[Any]) -> _Packed:
        key, sets = tuple(map(id, weights)), self._packed
        if key not in sets:
            sets[key] = _Packed([weakref.ref(x, lambda _: sets.pop(key, None)) for x in weights])
        return sets[key]
