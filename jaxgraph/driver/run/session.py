"""Run cases on given data. The runs of one session share their compiled programs."""

import hashlib
import threading
import time
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from jaxgraph.compiler import Bound, Options, Program
from jaxgraph.driver.cases import Case
from jaxgraph.driver.memory import require_memory
from jaxgraph.driver.run.inputs import Sources, gather
from jaxgraph.driver.run.turbo import in_f16
from jaxgraph.driver.status import Verdict
from jaxgraph.driver.timing import Budget, measure
from jaxgraph.graph import Graph, GraphError, Tensor
from jaxgraph.reference import Array

_PROGRAMS_KEPT = 16
_THRESHOLD_BUDGET = Budget(ms=200)


@dataclass(frozen=True)
class RunRequest:
    case: Case
    graph: Graph
    sources: Sources = field(default_factory=Sources)
    fp16: bool = False
    intermediates: bool = False
    threshold_ms: float = 0.0  # 0 is none
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class RunOutcome:
    request: RunRequest
    bound: Bound = field(repr=False)
    outputs: Mapping[Tensor, Array]
    intermediates: Mapping[Tensor, Array]
    ready_ms: float  # compiling, or finding it compiled, and placing the inputs
    run_ms: float  # the first run, or with a threshold, the median of warm ones
    notes: Sequence[str]

    @property
    def too_slow(self) -> bool:
        return 0 < self.request.threshold_ms < self.run_ms


class Session:
    """Safe to use from several threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._programs: OrderedDict[Hashable, Program] = OrderedDict()
        self._evicted_compiles = 0

    @property
    def compiles(self) -> int:
        with self._lock:
            kept = sum(program.cache_info().misses for program in self._programs.values())
            return kept + self._evicted_compiles

    def run(self, request: RunRequest) -> RunOutcome:
        settings, notes = request.case.settings, list(request.notes)
        _require_memory(request.graph, request)
        declared, arrays = gather(request.graph, request.sources, settings.seed, notes)
        _require_memory(declared, request)
        graph, arrays = in_f16(declared, arrays, notes) if request.fp16 else (declared, arrays)

        start = time.perf_counter()
        bound = self._bind(graph, arrays, settings.options)
        ready = time.perf_counter()
        bound()
        run_ms = (time.perf_counter() - ready) * 1e3
        if request.threshold_ms:
            run_ms = measure({"run": bound}, _THRESHOLD_BUDGET)["run"].median_ms

        results = bound.outputs()
        outputs = {t: np.asarray(results[t.id], t.dtype.numpy) for t in declared.outputs}
        if request.fp16 and not all(np.isfinite(array).all() for array in outputs.values()):
            note = "--fp16-turbo: an output was not finite in f16, so this ran in f32"
            return self.run(replace(request, fp16=False, notes=[*request.notes, note]))
        inner = (
            self._intermediates(graph, arrays, settings.options) if request.intermediates else {}
        )
        return RunOutcome(request, bound, outputs, inner, (ready - start) * 1e3, run_ms, notes)

    def _intermediates(
        self, graph: Graph, arrays: Mapping[int, Array], options: Options
    ) -> dict[Tensor, Array]:
        """From a program of their own, so that looking changes neither the outputs nor the time."""
        results = tuple(t for op in graph.ops for t in op.outputs)
        values = self._bind(replace(graph, outputs=results), arrays, options).outputs()
        return {t: np.asarray(values[t.id]) for t in results if t not in graph.outputs}

    def _bind(self, graph: Graph, arrays: Mapping[int, Array], options: Options) -> Bound:
        constants = {t.id: arrays[t.id] for t in graph.inputs if t.role == "constant"}
        digest = hashlib.sha256()
        for array in constants.values():
            digest.update(np.ascontiguousarray(array).view(np.uint8).data)
        key = (graph, repr(options), digest.digest())
        with self._lock:
            if key not in self._programs:
                self._programs[key] = Program(graph, graph.constants_among(arrays), options)
            self._programs.move_to_end(key)
            program = self._programs[key]
            if len(self._programs) > _PROGRAMS_KEPT:
                self._evicted_compiles += self._programs.popitem(last=False)[1].cache_info().misses
        return program.bind({t.id: arrays[t.id] for t in program.inputs})


def _require_memory(graph: Graph, request: RunRequest) -> None:
    try:
        require_memory(graph, replace(request.case.settings, mode="R"))
    except Verdict as verdict:
        raise GraphError(verdict.message, source=graph.source) from None
