"""Compile one case as its settings ask, then answer questions about it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from jaxgraph.driver.bench import variants
from jaxgraph.driver.cases import Settings
from jaxgraph.driver.explain.ablation import ablate_edges, choose_edges
from jaxgraph.driver.explain.explanation import Explanation, explain_bound
from jaxgraph.driver.explain.reading import describe_fusion
from jaxgraph.driver.fill import sample_inputs
from jaxgraph.driver.memory import require_memory
from jaxgraph.driver.results import CaseResult
from jaxgraph.driver.timing import TimedCall, measure
from jaxgraph.driver.timing.cold import rotating
from jaxgraph.driver.timing.contender import Contender
from jaxgraph.graph import Graph, Tensor

_EDGES_PER_BUDGET = 3


class Inquiry:
    """Raises a `Verdict` where `bench` would skip or fail the case before running it."""

    def __init__(
        self,
        graph: Graph,
        settings: Settings,
        inputs: Mapping[int, Any] | None = None,
        notes: Sequence[str] = (),
    ) -> None:
        self._settings = replace(settings, mode="P" if settings.baselines else "I")
        self._settings = self._settings.without_disk_cache()
        self._budget, self._notes = settings.budget, list(notes)
        settings.options.validate(graph)
        require_memory(graph, self._settings)
        self._arrays = sample_inputs(graph, settings.seed, given=inputs)
        self._contenders = variants.compile_all(graph, self._arrays, self._settings, CaseResult(""))
        self._fused = self._contenders["fused"]
        self.executable = self._fused.bound.executable

    def explain(
        self,
        case: str,
        profile: bool = False,
        ablate: bool | Collection[int] = False,
        progress: Callable[[Sequence[Tensor]], Iterable[Tensor]] = iter,
    ) -> Explanation:
        """`ablate` is True for every fused edge, or names some. `progress` wraps their list."""
        fused, budget, edges = self._fused, self._budget, []
        if ablate:  # first, so that a wrong id costs no timing
            edges = choose_edges(describe_fusion(self.executable), fused.program.graph, ablate)
        if profile:
            explanation = explain_bound(fused.bound, case, budget, self._runner(fused))
        else:
            explanation = explain_bound(fused.bound, case)
        if self._settings.baselines:
            runs = {name: self._runner(each) for name, each in self._contenders.items()}
            explanation = replace(explanation, timings=measure(runs, budget))
        if ablate:
            each = replace(budget, ms=budget.ms / _EDGES_PER_BUDGET)
            found = ablate_edges(fused, self._arrays, progress(edges), each, self._runner)
            explanation = replace(explanation, ablations=tuple(found))
        return replace(explanation, notes=tuple(dict.fromkeys([*explanation.notes, *self._notes])))

    def _runner(self, contender: Contender) -> TimedCall:
        cold = self._settings.cold_cache
        if cold is None:
            return contender.bound
        return rotating(contender.bound, contender.inputs, cold, self._notes)
