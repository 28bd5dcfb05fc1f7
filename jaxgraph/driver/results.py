"""What running a case yields, as plain data that pickles and turns into JSON."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from jaxgraph.driver.explain.explanation import Explanation
from jaxgraph.driver.explain.info import EventInfo
from jaxgraph.driver.status import Status, Verdict
from jaxgraph.driver.timing import Ratio, Timing, ratio

_GOOD = (Status.PASSED, Status.INITIALIZED, Status.EXECUTED)
_BAD = (Status.UNIMPLEMENTED, Status.INVALID_ARGUMENTS, Status.FAILED, Status.UNTESTED_FAILED)


@dataclass
class Variant:
    """One way of compiling a case, and its time if it was timed."""

    compile_ms: float
    partitions: int
    kernels: int
    impl: str  # the kernels' implementation names, joined by `+`
    temp_bytes: int  # the most scratch memory that any one partition needs
    timing: Timing | None = None
    transfers: int = 0  # copies between devices in each run
    transfer_bytes: int = 0
    transfer_ms: float | None = None  # for all of them; `timing` includes it
    widened: bool = False  # it passed its check only within a widened tolerance


@dataclass(repr=False)
class CaseResult:
    case: str  # the file or descriptor, after any knobs that change it
    index: int = 0
    repro: tuple[str, ...] = ()  # the arguments that run this case alone
    status: Status = Status.UNTESTED_FAILED
    reason: str = ""
    message: str = ""
    notes: list[str] = field(default_factory=list)
    bad_input: bool = False  # the case could not be read or built, as opposed to run
    excused: bool = False  # by `--allow-unimpl`
    host: str = ""
    environment: dict[str, str | int] | None = None  # the host's, if it is a cluster's
    device: str = ""
    threads: int = 0
    elapsed_ms: float = 0.0
    phases_ms: dict[str, float] = field(default_factory=dict)

    inputs: dict[int, str] = field(default_factory=dict)  # the type of each, by tensor id
    ops: int = 0
    wildcards: int = 0
    flops: int = 0  # counted from the graph, whatever the algorithm
    input_bytes: int = 0
    output_bytes: int = 0

    compared: int = 0  # output elements held against the reference
    mismatches: int = 0
    error: float | None = None  # the largest relative L2 error of any output

    variants: dict[str, Variant] = field(default_factory=dict)  # fused, unfused, xla
    dispatch_ms: float | None = None  # what the unfused partitions cost with no work in them
    events: list[EventInfo] = field(default_factory=list)  # under -v
    document: dict[str, Any] | None = None  # the graph, under -v7
    explanation: Explanation | None = None  # under --html

    def __repr__(self) -> str:
        lines = [f"{self.status} {self.case} {self.reason}".rstrip()]
        width = max(map(len, self.variants), default=0)
        for name, variant in self.variants.items():
            time = f"{variant.timing.median_ms:9.4g} ms" if variant.timing else ""
            lines.append(f"  {name:{width}}{time}  {variant.kernels} kernels: {variant.impl}")
        if gain := self.gain_over("unfused"):
            noise = ", within noise" if gain.within_noise else ""
            lines.append(f"  fused is {gain.value:.2f}x as fast as unfused{noise}")
        remarks = filter(None, (*self.message.splitlines(), self.widening, *self.notes))
        return "\n".join([*lines, *(f"  {line}" for line in remarks)])

    @property
    def failed(self) -> bool:
        return self.status in _BAD and not self.excused

    @property
    def widened(self) -> bool:
        return any(variant.widened for variant in self.variants.values())

    @property
    def widening(self) -> str:
        """Which programs needed a widened tolerance, in words."""
        names = ", ".join(name for name, variant in self.variants.items() if variant.widened)
        return names and f"the tolerance was widened for: {names}"

    @property
    def fused(self) -> Variant | None:
        return self.variants.get("fused")

    @property
    def speedup(self) -> float | None:
        """The unfused time over the fused time."""
        gain = self.gain_over("unfused")
        return gain.value if gain else None

    def timing(self, variant: str = "fused") -> Timing | None:
        return self.variants[variant].timing if variant in self.variants else None

    def gain_over(self, variant: str) -> Ratio | None:
        """How many times faster than `variant` the fused program is."""
        other, fused = self.timing(variant), self.timing()
        return ratio(other.rounds_ms, fused.rounds_ms) if other and fused else None

    def conclude(self, verdict: Verdict) -> None:
        self.status, self.reason = verdict.status, verdict.reason
        self.message, self.bad_input = verdict.message, verdict.bad_input


def tally(results: Iterable[CaseResult]) -> dict[str, int]:
    """The counters of benchdnn's summary, in its order."""
    results = list(results)
    statuses = Counter(result.status for result in results)
    return {
        "tests": len(results),
        "passed": sum(statuses[status] for status in _GOOD),
        "skipped": statuses[Status.SKIPPED],
        "mistrusted": statuses[Status.MISTRUSTED],
        "unimplemented": statuses[Status.UNIMPLEMENTED],
        "invalid_arguments": statuses[Status.INVALID_ARGUMENTS],
        "failed": sum(result.failed for result in results),
        "listed": statuses[Status.LISTED],
    }
