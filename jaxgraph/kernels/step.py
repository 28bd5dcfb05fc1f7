"""The unit of a plan: some ops, and the JAX function that computes them."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax

from jaxgraph.graph import Op, Tensor
from jaxgraph.kernels.cpu.runtime.code import Code

SCOPE = re.compile(r"\bops_(\d+(?:_\d+)*)\.(\w+)")  # finds `Step.scope`: op ids, implementation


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
    code: Code | None = None  # the generated kernel, if it is one

    @property
    def scope(self) -> str:
        """The name under which the step shows in the HLO."""
        return f"ops_{'_'.join(str(op.id) for op in self.ops)}.{self.impl}"
