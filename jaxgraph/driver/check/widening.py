"""Judges one output by ever wider tolerances, up to a limit.

Each width follows from the reference alone. It is worked out when a program first needs it, and
every program starts again from the narrowest, so no verdict depends on an earlier one.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

from jaxgraph.driver.check.comparison import CAP, SENSITIVE, Allowance, Comparison, ExpectedOutput
from jaxgraph.driver.check.overall import Overall
from jaxgraph.driver.check.perturbation import STRONG, WEAK, run_fused, run_lifelike, run_perturbed
from jaxgraph.driver.check.tolerance import Winograd
from jaxgraph.graph import Graph
from jaxgraph.graph.subgraphs import upstream
from jaxgraph.reference import Array, store

# Each round has a mirrored pair of perturbed runs for each of its (seed, amplitude).
ROUNDS = (((0, WEAK),), ((1, STRONG),), ((2, WEAK), (3, WEAK), (4, STRONG), (5, WEAK)))
FACTORS = {WEAK: 6.0, STRONG: 1.5}  # on the distance by which such a run moves an element
LIFELIKE_RUNS = 8
MANY_ERRORS = 1000


class Judge:
    def __init__(
        self,
        graph: Graph,
        inputs: Mapping[int, Array],
        target: ExpectedOutput,
        relative: float,
        winograd: Winograd,
    ) -> None:
        self._whole_graph, self._inputs, self._winograd = graph, inputs, winograd
        self._target, self._id, self._relative = target, target.tensor.id, relative
        self._allowances = [Allowance(relative)]  # then by rows, then after each round
        self._honest = [Overall()]  # the largest errors of the first so many right runs

    def doubt(self) -> str:
        """Why a match would prove little, even without widening."""
        return self._target.doubt(self._allowances[0])

    def compare(self, got: Array) -> Comparison:
        comparison, width = self._compare_elements(got)
        doubt = self._target.doubt(self._allowances[width])
        if not comparison.passed:
            return replace(comparison, doubt=doubt)
        fault, runs = self._compare_overall(got)
        if fault:
            return replace(comparison, fault=fault, doubt=doubt)
        if comparison.past_cap and not doubt:
            far = f"{comparison.far_off} elements are off by over {CAP:.0%}"
            doubt = f"{SENSITIVE} {far}"
        return replace(comparison, widened=bool(width or runs), doubt=doubt)

    def _compare_elements(self, got: Array) -> tuple[Comparison, int]:
        target = self._target
        widest = 0 if target.exact or not self._relative else 1 + len(ROUNDS)
        for width in range(widest + 1):
            if width == len(self._allowances):
                self._allowances.append(self._wider(self._allowances[-1], width))
            comparison = target.compare(got, self._allowances[width])
            many = comparison.errors > max(target.tensor.size / 4, MANY_ERRORS)
            if comparison.passed or (many and width == widest - 1):  # spare the longest round
                break
        return comparison, width

    def _wider(self, allowance: Allowance, width: int) -> Allowance:
        target = self._target
        if width == 1:
            return target.widened_by_rows(allowance)
        for seed, amplitude in ROUNDS[width - 2]:
            if seed == 1:  # only to learn where that is finite and the reference is not
                allowance = target.widened(allowance, self._fused(), factor=0)
            for signed in (amplitude, -amplitude):
                moved = run_perturbed(self._graph, self._inputs, self._winograd, seed, signed)
                allowance = target.widened(allowance, moved[self._id], FACTORS[amplitude])
        return allowance

    def _compare_overall(self, got: Array) -> tuple[str, int]:
        """What is wrong with `got` as a whole, and the number of right runs that it was held to."""
        overall = self._target.overall(got)
        for runs in range(LIFELIKE_RUNS + 2):
            if runs == len(self._honest):
                self._honest.append(self._honest[-1].covering(self._honest_error(runs)))
            if not (fault := overall.fault(self._relative, self._honest[runs])):
                break
        return fault, runs

    def _honest_error(self, run: int) -> Overall:
        if run == 1:
            values = self._fused()
        else:
            seed, sign = run // 2, (-1.0) ** run
            values = run_lifelike(self._graph, self._inputs, self._winograd, seed, sign)[self._id]
        return self._target.overall(store(values, self._target.tensor.dtype))

    def _fused(self) -> Array:
        return run_fused(self._graph, self._inputs)[self._id]

    @cached_property
    def _graph(self) -> Graph:
        return upstream(self._whole_graph, [self._target.tensor])
