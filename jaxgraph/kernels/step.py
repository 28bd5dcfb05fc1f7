"""The unit of a plan: some ops, and the JAX function that computes them."""

import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import jax
import numpy as np

from jaxgraph.graph import Op, Tensor

SCOPE = re.compile(r"\bops_(\d+(?:_\d+)*)\.(\w+)")  # finds `Step.scope`: op ids, implementation
ADDRESS = np.zeros(4, np.uint16)  # to a kernel, an operand like this stands for what it points to
UNWRITTEN = "unwritten"  # names the instruction that makes a backend's free buffers

# Gives the object code that a key stands for, or else builds it.
CodeCache = Callable[[Hashable, Callable[[], bytes]], bytes]


def uncached(key: Hashable, build: Callable[[], bytes]) -> bytes:
    return build()


class GeneratedCode(Protocol):
    key: int  # a hash of its content
    text: str  # in LLVM's IR
    compile_ms: float

    def load(self, cache: CodeCache = uncached) -> bool:
        """Compile it, so that XLA can call it. False if that was done before."""

    def assembly(self) -> str: ...


@runtime_checkable
class HostCall(Protocol):
    """A step's `lower` that also runs without XLA."""

    def on_host(self, operands: Sequence[Any], results: Sequence[Any]) -> None:
        """On this thread, and on NumPy arrays of logical shape. `results` lie in memory order."""


@dataclass(frozen=True, eq=False)
class Step:
    """`lower` takes and gives arrays of logical shape, one for each of `inputs` and `outputs`.

    Two steps with one `key` compute the same function, so their folded constants are shared.
    """

    ops: tuple[Op, ...]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    lower: Callable[..., Sequence[jax.Array]]
    key: str
    impl: str = "xla"
    code: GeneratedCode | None = None  # the generated kernel, if it is one
    inner: tuple["Step", ...] = ()  # those of a loop's or a branch's bodies
    guard: Tensor | None = None  # a last output, false in a run that falls back on the plain ops
    arena_bytes: int = 0  # the size of the arena in which it finds some of its tensors

    @property
    def scope(self) -> str:
        """The name under which the step shows in the HLO."""
        return f"ops_{'_'.join(str(op.id) for op in self.ops)}.{self.impl}"


@dataclass(frozen=True)
class Joining:
    """Lets a backend make one step of several. The HLO then no longer shows each kernel."""

    constants: Sequence[int]  # ids of tensors that stay where they are, which a step need not take
    table: Tensor  # what it takes instead: their addresses, as pairs of words


def with_inner(steps: Iterable[Step]) -> Iterator[Step]:
    """Each step, followed by those of its bodies."""
    for step in steps:
        yield step
        yield from with_inner(step.inner)


def generated_code(steps: Iterable[Step]) -> set[GeneratedCode]:
    """The kernels that these steps run, in their bodies too."""
    return {step.code for step in with_inner(steps) if step.code}
