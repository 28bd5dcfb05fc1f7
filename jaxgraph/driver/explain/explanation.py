"""All that `explain` finds out about one case, as plain data that pickles."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from jaxgraph.compiler import Bound
from jaxgraph.driver.explain.ablation import Ablation
from jaxgraph.driver.explain.fusion import Fusion, KernelInfo
from jaxgraph.driver.explain.info import fallback_notes
from jaxgraph.driver.explain.profile import Profile, profile_kernels
from jaxgraph.driver.explain.reading import describe_fusion
from jaxgraph.driver.explain.roofline import Roofline, Standing, measure_rooflines, standing
from jaxgraph.driver.timing import Budget, TimedCall, Timing


@dataclass(frozen=True)
class Explanation:
    case: str
    fusion: Fusion
    profile: Profile | None = None
    rooflines: Mapping[str, Roofline] = field(default_factory=dict)  # by device
    ablations: tuple[Ablation, ...] | None = None
    timings: Mapping[str, Timing] = field(default_factory=dict)  # fused, unfused, xla
    notes: tuple[str, ...] = ()

    def standing(self, kernel: KernelInfo) -> Standing | None:
        if self.profile is None:
            return None
        roofline = self.rooflines[self.fusion.partitions[kernel.partition].device]
        return standing(self.fusion, kernel, self.profile.kernels_ms[kernel.number], roofline)


def explain_bound(
    bound: Bound, case: str, profile: Budget | None = None, run: TimedCall | None = None
) -> Explanation:
    """Describe a bound program, and with a budget, profile it. `run` stands in for calling it."""
    fusion = describe_fusion(bound.executable)
    explanation = Explanation(case, fusion, notes=tuple(fallback_notes(bound.fallbacks())))
    if profile is None:
        return explanation
    return replace(
        explanation,
        profile=profile_kernels(bound, run or bound, fusion, profile),
        rooflines=measure_rooflines(fusion, profile),
    )
