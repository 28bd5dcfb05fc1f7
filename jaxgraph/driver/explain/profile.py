"""Time each kernel of a running program with XLA's profiler."""

from __future__ import annotations

import statistics
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import jax

from jaxgraph.compiler import Bound, Executable, events
from jaxgraph.driver.explain.fusion import Fusion
from jaxgraph.driver.timing import Budget, TimedCall, measure
from jaxgraph.driver.timing.rounds import MIN_ROUNDS
from jaxgraph.graph import GraphError
from jaxgraph.kernels.step import UNWRITTEN

_MARK = "jaxgraph partition done "
_END = "end: "  # a kernel that hands work to other threads closes with such an event
_MAX_LAUNCHES_PER_ROUND = 2000  # reading the trace takes longer than the runs


@dataclass(frozen=True)
class Profile:
    whole_ms: float  # one run with the profiler off
    kernels_ms: tuple[float, ...]  # by kernel number
    launches: int  # how many the profiler saw in one run
    runs: int

    @property
    def total_ms(self) -> float:
        return sum(self.kernels_ms)

    def share(self, number: int) -> float:
        return self.kernels_ms[number] / self.total_ms if self.total_ms else 0.0


@dataclass(frozen=True)
class TraceSpan:
    name: str
    start_ns: float
    end_ns: float


def profile_kernels(bound: Bound, run: TimedCall, fusion: Fusion, budget: Budget) -> Profile:
    """`run` stands in for `bound`. Profiled and plain runs take turns, as machines drift."""
    twin = bound.for_profiler()
    traced = run if twin is bound else twin
    numbers = {(kernel.partition, kernel.name): kernel.number for kernel in fusion.kernels}
    readers = _readers(fusion)
    turn = replace(budget, ms=budget.ms / MIN_ROUNDS / 2)
    most = max(1, _MAX_LAUNCHES_PER_ROUND // max(len(numbers), len(fusion.partitions), 1))
    whole_ms: list[float] = []
    samples: list[list[float]] = []
    launches: list[int] = []
    for _ in range(MIN_ROUNDS):
        timing = measure({"whole": run}, turn)["whole"]
        whole_ms += timing.rounds_ms
        for partitions in _traced_runs(twin.executable, traced, min(timing.runs, most)):
            samples.append([0.0] * len(numbers))
            launches.append(sum(map(len, partitions)))
            for partition, spans in enumerate(partitions):
                # What runs inside a loop lies within the loop's own span.
                own = [span for span in spans if (partition, span.name) in numbers]
                for name, ns in share_time(until_read(own, readers[partition])).items():
                    samples[-1][numbers[partition, name]] = ns / 1e6
    if numbers and any(launches) and not any(map(any, samples)):
        hint = "time the whole with `jaxgraph bench`, and report this with the version of jaxlib"
        raise GraphError("cannot profile: XLA's profiler names none of the kernels", hint=hint)
    return Profile(
        whole_ms=statistics.median(whole_ms),
        kernels_ms=tuple(map(statistics.median, zip(*samples, strict=True))),
        launches=statistics.median_high(launches),
        runs=len(samples),
    )


def _readers(fusion: Fusion) -> list[dict[str, list[str]]]:
    """For each partition, by a kernel's name, those that read its results."""
    readers: list[dict[str, list[str]]] = [{} for _ in fusion.partitions]
    for buffer in fusion.buffers:
        writer, others = fusion.kernels[buffer.writer], (fusion.kernels[n] for n in buffer.readers)
        names = readers[writer.partition].setdefault(writer.name, [])
        names += [kernel.name for kernel in others if kernel.partition == writer.partition]
    return readers


def until_read(spans: Sequence[TraceSpan], readers: Mapping[str, list[str]]) -> list[TraceSpan]:
    """XLA may run all that follows a threaded kernel before it records that kernel's end."""
    starts = {span.name: span.start_ns for span in spans}

    def end(span: TraceSpan) -> float:
        return min([span.end_ns, *(starts[x] for x in readers.get(span.name, ()) if x in starts)])

    return [replace(span, end_ns=max(end(span), span.start_ns)) for span in spans]


def share_time(spans: Sequence[TraceSpan]) -> dict[str, float]:
    """Nanoseconds by name. Kernels that run at once share that stretch equally."""
    edges = [(span.start_ns, True, n) for n, span in enumerate(spans)]
    edges += [(span.end_ns, False, n) for n, span in enumerate(spans)]
    totals = {span.name: 0.0 for span in spans}
    running: set[int] = set()
    before = 0.0
    for now, starts, n in sorted(edges, key=lambda edge: (edge[0], not edge[1])):
        for other in running:
            totals[spans[other].name] += (now - before) / len(running)
        running, before = running | {n} if starts else running - {n}, now
    return totals


def _traced_runs(
    executable: Executable, run: TimedCall, count: int
) -> Iterator[list[list[TraceSpan]]]:
    """For each run, the spans of each partition. Kernels' names are unique only within one."""
    numbers = {partition: n for n, partition in enumerate(executable.partitions)}

    def mark(event: events.Event) -> None:
        if event.kind == "exec" and event.partition in numbers:
            with jax.profiler.TraceAnnotation(f"{_MARK}{numbers[event.partition]}"):
                pass

    options = jax.profiler.ProfileOptions()
    options.python_tracer_level, options.host_tracer_level = 0, 1
    with tempfile.TemporaryDirectory() as folder:
        with ExitStack() as stack:
            try:
                stack.enter_context(jax.profiler.trace(folder, profiler_options=options))
            except RuntimeError as error:
                hint = "JAX runs one profile at a time"
                raise GraphError(f"cannot profile: {error}", hint=hint) from None
            stack.enter_context(events.listening(mark))
            for _ in range(count + 1):
                run()
        (path,) = Path(folder).rglob("*.xplane.pb")
        groups = _between_marks(jax.profiler.ProfileData.from_file(str(path)))
    for index in range(1, count + 1):  # the first run pays for starting the profiler
        yield groups[index * len(numbers) :][: len(numbers)]


def _between_marks(data: jax.profiler.ProfileData) -> list[list[TraceSpan]]:
    seen = [event for plane in data.planes for line in plane.lines for event in line.events]
    groups: list[list[TraceSpan]] = []
    spans: list[TraceSpan] = []
    latest: dict[str, int] = {}
    for event in sorted(seen, key=lambda event: event.start_ns):
        name, end_ns = event.name, event.start_ns + event.duration_ns
        if name.startswith(_MARK):
            groups.append(spans)
            spans, latest = [], {}
        elif name.startswith(_END):
            if (index := latest.get(name.removeprefix(_END))) is not None:
                spans[index] = replace(spans[index], end_ns=max(end_ns, spans[index].end_ns))
        elif instruction := dict(event.stats).get("hlo_op"):
            if instruction.startswith(UNWRITTEN):  # it only holds the workspace
                continue
            latest[instruction] = len(spans)
            spans.append(TraceSpan(instruction, event.start_ns, end_ns))
    return groups
