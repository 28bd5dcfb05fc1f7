"""Take one case from its file to its result: build, compile, check and time."""

from __future__ import annotations

import platform
import time
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from jaxgraph.compiler import Options
from jaxgraph.compiler.arguments import Arguments
from jaxgraph.compiler.devices import find_device
from jaxgraph.driver.bench import variants
from jaxgraph.driver.benchdnn.conv.problem import ConvProblem
from jaxgraph.driver.cases import Case, Settings
from jaxgraph.driver.check import check, expect
from jaxgraph.driver.check.checker import by_stages, keywords, may_use_winograd, with_inputs
from jaxgraph.driver.check.expectation import Expectation
from jaxgraph.driver.explain.explanation import explain_bound
from jaxgraph.driver.fill import sample_inputs
from jaxgraph.driver.memory import require_memory
from jaxgraph.driver.results import CaseResult
from jaxgraph.driver.run.given import case_graph
from jaxgraph.driver.status import Status, Verdict
from jaxgraph.driver.timing import TimedCall, measure
from jaxgraph.driver.timing.cold import rotating
from jaxgraph.driver.timing.contender import Contender
from jaxgraph.driver.timing.rounds import page_fault_notes
from jaxgraph.frontend.custom_ops import is_own_reference
from jaxgraph.graph import Graph, GraphError, serialize
from jaxgraph.ops import total_flops


def bench(
    graph: Graph,
    *,
    inputs: Arguments | None = None,
    seed: int = 0,
    max_ms: float = 3000.0,
    runs: int = 0,
    **options: Any,
) -> CaseResult:
    """Check `graph`, then time it unfused, fused by XLA alone, and fused with generated kernels.

    `inputs` replaces some or all of the seeded fill. Timing takes `max_ms` in all, or exactly
    `runs` runs of each variant. The other keywords are those of `compile`.
    """
    settings = Settings(
        "CP", Options(**options), baselines=True, seed=seed, max_ms=max_ms, runs=runs
    )
    result = CaseResult(graph.source or "graph")
    graph, given = with_inputs(graph, inputs or {})
    with _recording(result):
        _Evaluation(graph, settings, result).run(given or None)
    return result


def run_case(case: Case) -> CaseResult:
    """Never raises: whatever goes wrong is the case's result."""
    result = case.new_result()
    with _recording(result):
        if case.verdict:
            raise case.verdict
        try:
            _run(case, result)
        except GraphError as error:
            raise Verdict(Status.INVALID_ARGUMENTS, "", str(error), bad_input=True) from None
        except (Verdict, BrokenPipeError):
            raise
        except Exception as error:
            if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
                raise Verdict(Status.SKIPPED, "Not enough RAM", str(error)) from None
            raise Verdict(Status.FAILED, "Internal error", traceback.format_exc()) from None
    result.excused = case.settings.allow_unimpl and result.status == Status.UNIMPLEMENTED
    return result


def _run(case: Case, result: CaseResult) -> None:
    try:
        graph = case_graph(case, result.notes)
    except GraphError as error:
        reason = "Rewriter failed" if case.has_overrides else "Bad input"
        raise Verdict(Status.UNTESTED_FAILED, reason, str(error), bad_input=True) from None
    evaluation = _Evaluation(graph, case.settings, result)
    if isinstance(case.problem, ConvProblem):
        inputs, exact = case.problem.inputs(case.settings.seed)
        evaluation.run(inputs, exact=exact and not may_use_winograd(case.settings.options))
    else:
        evaluation.run()


@contextmanager
def _recording(result: CaseResult) -> Iterator[None]:
    start, result.host = time.perf_counter(), platform.node()
    try:
        yield
    except Verdict as verdict:
        result.conclude(verdict)
    result.elapsed_ms = (time.perf_counter() - start) * 1e3


class _Evaluation:
    """Fills in a result. Making one describes the graph, and refuses one too large to run."""

    def __init__(self, graph: Graph, settings: Settings, result: CaseResult) -> None:
        self.graph, self.settings, self.result = graph, settings, result
        result.inputs = {t.id: t.type for t in graph.inputs}
        result.ops, result.wildcards = len(graph.ops), graph.wildcards
        result.flops = total_flops(graph.ops)
        result.input_bytes = sum(t.nbytes for t in graph.inputs)
        result.output_bytes = sum(t.nbytes for t in graph.outputs)
        if settings.verbose >= 7:
            with suppress(GraphError):  # no file can hold an opaque op
                result.document = serialize.to_dict(graph)
        result.device = find_device(settings.options.engine).device_kind
        result.threads = settings.options.thread_count
        settings.options.validate(graph)
        require_memory(graph, settings)

    def run(self, given: Mapping[int, Any] | None = None, exact: bool = False) -> None:
        graph, settings, result = self.graph, self.settings, self.result
        expected = None
        if settings.checked:
            with self._phase("compute_ref"):
                expected = expect(graph, seed=settings.seed, inputs=given, exact=exact)
                inputs = expected.inputs
            result.notes += [
                f"{kind} has no reference, so it is compared with its own function in float64"
                for kind in dict.fromkeys(op.kind for op in graph.ops)
                if is_own_reference(kind)
            ]
        else:
            with self._phase("fill"):
                inputs = sample_inputs(graph, settings.seed, given=given)
        with self._phase("create"):
            contenders = self._compile(inputs)
        if settings.mode == "I":
            result.status = Status.INITIALIZED
            return

        result.status = Status.EXECUTED
        if settings.mode != "S":
            with self._phase("execute"):
                variants.run_once(contenders, settings, result)
        if expected:
            with self._phase("compare"):
                for name, contender in contenders.items():
                    self._check(name, contender, expected)
        if settings.mode == "B":
            self._compare_two_runs(contenders["fused"])
        if settings.timed:
            del expected
            with self._phase("measure"):
                self._time(contenders)
        elif settings.explained:
            result.explanation = explain_bound(contenders["fused"].bound, result.case)

    def _compile(self, inputs: Mapping[int, Any]) -> dict[str, Contender]:
        """A comparison sets a user's rules beside the built-in programs. Other runs apply them."""
        graph, settings, result = self.graph, self.settings, self.result
        if not (settings.baselines and settings.timed and settings.options.extensions):
            return variants.compile_all(graph, inputs, settings, result)
        built_in = replace(settings, options=replace(settings.options, extensions=()))
        contenders = variants.compile_all(graph, inputs, built_in, result)
        return contenders | variants.compile_rivals(graph, inputs, settings, result)

    def _check(self, name: str, contender: Contender, expected: Expectation) -> None:
        """Judge the very buffers that will be timed."""
        result, options = self.result, keywords(contender.program.options)
        graph = replace(self.graph, source="")  # the repro line is ours to give
        outputs = contender.bound.outputs()
        outcome = check(graph, expected=expected, program=lambda _: outputs, **options)
        if name == "fused" or not outcome.passed:
            outcome = by_stages(outcome, expected, contender.program, outputs)
        result.variants[name].widened = outcome.widened
        if name == "fused" or not outcome.passed:
            result.status = Status(outcome.status)
            result.compared, result.mismatches = outcome.total, outcome.errors
            result.error = outcome.relative_error
            result.message = "" if result.status == Status.PASSED else outcome.message
        if name == "fused" and outcome.status == "PASSED":
            doubts = [f"output {c.tensor.label} {c.doubt}" for c in outcome.outputs if c.doubt]
            result.notes += [outcome.message] if outcome.stages else doubts
        if not outcome.passed:
            diagnosed = check(graph, expected=expected, program=contender.program)
            message = outcome.message if diagnosed.passed else diagnosed.message
            raise Verdict(Status.FAILED, "" if name == "fused" else f"{name} program", message)

    def _compare_two_runs(self, contender: Contender) -> None:
        first = contender.bound.outputs()
        contender.run_poisoned()
        for tensor_id, again in contender.bound.outputs().items():
            if np.asarray(again).tobytes() != np.asarray(first[tensor_id]).tobytes():
                raise Verdict(Status.FAILED, "", f"output {tensor_id} differs between two runs")
        self.result.status = Status.PASSED

    def _time(self, contenders: Mapping[str, Contender]) -> None:
        result, cold = self.result, self.settings.cold_cache
        runs: dict[str, TimedCall] = {
            name: rotating(each.bound, each.inputs, cold, result.notes) if cold else each.bound
            for name, each in contenders.items()
        }
        result.notes = list(dict.fromkeys(result.notes))
        budget = self.settings.budget
        timings = measure(runs, budget)
        result.notes += page_fault_notes(timings)
        for name, timing in timings.items():
            result.variants[name].timing = timing
            if name in contenders:
                result.variants[name].transfer_ms = contenders[name].transfer_ms()
        if self.settings.explained:
            found = explain_bound(contenders["fused"].bound, result.case, budget, runs["fused"])
            result.explanation = replace(found, timings=timings)
        if unfused := result.variants.get("unfused"):
            result.dispatch_ms = variants.dispatch_ms(
                unfused.partitions, self.settings.options.engine
            )

    @contextmanager
    def _phase(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.result.phases_ms[name] = (time.perf_counter() - start) * 1e3
