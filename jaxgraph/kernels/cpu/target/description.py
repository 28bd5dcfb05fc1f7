"""All that kernels know of the CPU that they are written for."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from jaxgraph.graph import DType
from jaxgraph.kernels.cpu.target.costs import Budgets, Costs
from jaxgraph.kernels.cpu.target.microkernel import MicroKernel
from jaxgraph.kernels.cpu.vector.ir import VectorUnit
from jaxgraph.kernels.machine import Caches


@dataclass(frozen=True, eq=False)
class Target:
    """Its repr tells it from any other that jaxgraph describes, so caches may key on that."""

    name: str  # of its instruction set, in the names of kernels
    architecture: str  # this, `cpu` and `features` are as LLVM takes them
    cpu: str
    features: str
    unit: VectorUnit = field(repr=False)
    microkernels: Sequence[MicroKernel] = field(repr=False)  # the fastest first
    costs: Costs
    caches: Caches
    threads: int
    is_fitted: bool  # whether `costs` were measured on such a CPU

    @property
    def lanes(self) -> int:
        return self.unit.lanes

    @property
    def registers(self) -> int:
        return self.unit.registers

    @cached_property
    def budgets(self) -> Budgets:
        return Budgets.of(*self.caches)

    @cached_property
    def f32(self) -> MicroKernel:
        """Every target has this one."""
        return next(x for x in self.microkernels if x.is_f32 and not x.add_pair)

    @property
    def bf16(self) -> MicroKernel | None:
        return next((x for x in self.microkernels if x.lhs is DType.bf16), None)

    @property
    def int8(self) -> MicroKernel:
        """Every target has this one too."""
        return next(x for x in self.microkernels if x.is_integer)

    @property
    def int16(self) -> MicroKernel | None:
        return next((x for x in self.microkernels if x.lhs is DType.s16), None)

    @property
    def paired(self) -> MicroKernel | None:
        return next((x for x in self.microkernels if x.add_pair), None)

    def has_instructions_of(self, other: "Target") -> bool:
        needed = {feature for feature in other.features.split(",") if feature.startswith("+")}
        is_kin = self.architecture == other.architecture
        return is_kin and needed <= set(self.features.split(","))

    def runnable_on(self, host: "Target", emulate: bool = False) -> "Target":
        """The same kernels, for `host`. In plain IR, and slow, if it lacks an instruction."""
        if emulate or not host.has_instructions_of(self):
            unit = replace(self.unit, is_emulated=True, attributes=host.unit.attributes)
            return replace(
                self,
                architecture=host.architecture,
                cpu=host.cpu,
                features=host.features,
                unit=unit,
            )
        absent = [feature for feature in self.features.split(",") if feature.startswith("-")]
        return replace(self, cpu=host.cpu, features=",".join([host.features, *absent]))
