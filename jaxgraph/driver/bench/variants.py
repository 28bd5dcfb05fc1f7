"""Compile the programs that a case compares, and hold them to what the options demand."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cache

import numpy as np

from jaxgraph.compiler import Bound, Options, events
from jaxgraph.compiler.execution import watching
from jaxgraph.compiler.planning.extensions import implemented, optimized, rewritten
from jaxgraph.driver.cases import Settings
from jaxgraph.driver.check.checker import VARIANTS
from jaxgraph.driver.explain.info import describe, implementation_names
from jaxgraph.driver.results import CaseResult, Variant
from jaxgraph.driver.status import Status, Verdict
from jaxgraph.driver.timing import Budget, measure
from jaxgraph.driver.timing.contender import Contender
from jaxgraph.frontend import Builder
from jaxgraph.graph import Graph
from jaxgraph.reference import Array

_LONGEST_PROBE = 8  # partitions; a longer chain costs in proportion
_PROBE_BUDGET = Budget(ms=30)


def compile_all(
    graph: Graph, arrays: Mapping[int, Array], settings: Settings, result: CaseResult
) -> dict[str, Contender]:
    """The fused program, and for `bench` the two baselines. Each is described in `result`."""
    if settings.timed:
        settings = settings.without_disk_cache()
    if settings.timed and not watching.is_observed():
        _empty_chain(1, settings.options.engine)  # XLA's start-up is no case's compile time
    with _recording_events(settings, result):
        fused = _first_permitted(graph, arrays, settings, result)
    contenders = {"fused": fused}
    result.variants["fused"] = _described(fused)
    _require_counts(result.variants["fused"], settings)
    if settings.baselines and settings.timed:
        for name, changes in VARIANTS.items():
            options = replace(fused.program.options, **changes)  # type: ignore[arg-type]
            contenders[name] = Contender.of(graph, arrays, options)
            result.variants[name] = _described(contenders[name])
    return contenders


def compile_rivals(
    graph: Graph, arrays: Mapping[int, Array], settings: Settings, result: CaseResult
) -> dict[str, Contender]:
    """A program for each of a user's rules that applies alone, and one for all of them together."""
    options, contenders = settings.without_disk_cache().options, {}
    rules = options.rules
    together = _effect(graph, options)
    effects = [_effect(graph, replace(options, extensions=[rule])) for rule in rules]
    teams = [(f"+{rule.name}", [rule]) for rule, did in zip(rules, effects, strict=True) if did]
    if together and together not in effects:
        teams.append(("+all", rules))
    for name, team in teams:
        while name in contenders:
            name += "'"
        contenders[name] = Contender.of(graph, arrays, replace(options, extensions=team))
        result.variants[name] = _described(contenders[name])
    idle = (rule.name for rule, did in zip(rules, effects, strict=True) if not did)
    result.notes += [f"{name} alone applies nowhere in this graph" for name in idle]
    return contenders


def _described(contender: Contender) -> Variant:
    executable = contender.bound.executable
    analyses = [partition.compiled.memory_analysis() for partition in executable.partitions]
    return Variant(
        compile_ms=executable.compile_ms,
        partitions=len(executable.partitions),
        kernels=contender.kernel_count,
        impl=implementation_names(executable.partitions, contender.bound.fallbacks()),
        temp_bytes=max((each.temp_size_in_bytes for each in analyses if each), default=0),
        transfers=len(executable.transfers),
        transfer_bytes=sum(transfer.tensor.nbytes for transfer in executable.transfers),
    )


def _effect(graph: Graph, options: Options) -> tuple[Graph, list[str]] | None:
    """What the extensions make of `graph`, if anything. An implementation may take a raised op."""
    changed = rewritten(graph, options)
    constants = [t.id for t in graph.inputs if t.role == "constant"]
    keys = [step.key for step in implemented(*optimized(graph, constants, options))]
    return (changed, keys) if keys or changed is not graph else None


def run_once(contenders: Mapping[str, Contender], settings: Settings, result: CaseResult) -> None:
    with _recording_events(settings, result):
        contenders["fused"].run_poisoned()
    if settings.timed:  # then check a run that is not the fused program's first
        for contender in contenders.values():
            contender.run_poisoned()


def dispatch_ms(partitions: int, engine: str) -> float | None:
    """What it costs to launch so many partitions and wait, with nothing for them to do."""
    if watching.is_observed() or not partitions:
        return None
    length = min(partitions, _LONGEST_PROBE)
    timing = measure({"chain": _empty_chain(length, engine)}, _PROBE_BUDGET)["chain"]
    return timing.median_ms * partitions / length


@cache
def _empty_chain(length: int, engine: str) -> Bound:
    builder = Builder()
    value = start = builder.input("x", [1])
    for _ in range(length):
        value = abs(value)
    options = Options(engine=engine, policy="debug", kernels="xla")
    return Contender.of(builder.build(), {start.id: np.ones(1, np.float32)}, options).bound


def _recording_events(settings: Settings, result: CaseResult) -> AbstractContextManager[None]:
    if not settings.verbose:
        return nullcontext()
    return events.listening(lambda event: result.events.append(describe(event)))


def _first_permitted(
    graph: Graph, arrays: Mapping[int, Array], settings: Settings, result: CaseResult
) -> Contender:
    """Pass over implementations as `--skip-impl` and `--impl` ask, from the most special down."""
    passed_over = []
    for options in _fallbacks(settings.options):
        result.events.clear()
        contender = Contender.of(graph, arrays, options)
        impl = implementation_names(contender.bound.executable.partitions)
        names = impl.split("+")
        if options.winograd == "always" and not any("winograd" in name for name in names):
            message = f"no Winograd kernel applies; {impl} would run"
            raise Verdict(Status.SKIPPED, "Case not supported", message)
        wanted = not settings.only_impl or _mentions(names, settings.only_impl)
        if wanted and not _mentions(names, settings.skip_impl):
            return contender
        passed_over.append(impl)
        if names == ["xla"]:
            break
    message = f"passed over {', '.join(dict.fromkeys(passed_over))}"
    raise Verdict(Status.SKIPPED, "Skip-impl option hit", message)


def _fallbacks(options: Options) -> Iterator[Options]:
    yield options
    if options.winograd is True:
        yield replace(options, winograd=False)
    if options.winograd != "always":
        yield replace(options, kernels="xla")


def _mentions(names: list[str], parts: tuple[str, ...]) -> bool:
    return any(part in name for part in parts for name in names)


def _require_counts(fused: Variant, settings: Settings) -> None:
    for noun, actual, expected in (
        ("partitions", fused.partitions, settings.expected_partitions),
        ("kernels", fused.kernels, settings.expected_kernels),
    ):
        if expected and actual != expected:
            message = f"expected {expected} {noun}, got {actual}"
            raise Verdict(Status.UNTESTED_FAILED, f"Wrong number of {noun}", message)
