"""What a route may ask about the graph and the GPU."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import make_single_device_sharding

from jaxgraph.graph import Op, Tensor
from jaxgraph.kernels.candidate import Declined
from jaxgraph.kernels.scope import Scope
from jaxgraph.kernels.step import Step
from jaxgraph.ops import lower_op, storage

Values = dict[int, jax.Array]


@dataclass(frozen=True)
class GpuScope(Scope):
    device: Any
    refusals: dict[str, str]  # remembers what `try_out` found

    def producer(self, tensor: Tensor) -> Op | None:
        """The op that writes `tensor`, if a step may repeat it."""
        op = self.graph.producers.get(tensor.id)
        return op if op and op.id in self.op_ids and tensor.id not in self.barriers else None

    def run(self, ops: Iterable[Op], values: Values) -> None:
        """Apply `ops` as XLA would without a route, adding their results to `values`."""
        for op in ops:
            results = lower_op(op, [values[t.id] for t in op.inputs], self.graph.fpmath)
            values.update(zip((t.id for t in op.outputs), results, strict=True))

    def try_out(self, step: Step) -> None:
        """Decline a step that does not compile alone.

        What cuDNN supports depends on its version and on the card, and only asking it tells.
        """
        ops = [(op.kind, op.attrs) for op in step.ops if op.kind != "Dequantize"]
        problem = repr((step.impl, ops, [t.type for t in (*step.inputs, *step.outputs)]))
        if problem not in self.refusals:
            self.refusals[problem] = self._refusal(step)
        if self.refusals[problem]:
            raise Declined(f"{step.impl} does not compile here: {self.refusals[problem]}")

    def _refusal(self, step: Step) -> str:
        sharding = make_single_device_sharding(self.device)
        specs = [storage.spec(t).update(sharding=sharding) for t in step.inputs]
        try:
            jax.jit(step.lower).lower(*specs).compile()
        except (RuntimeError, ValueError) as error:  # XLA's errors, and JAX's own checks
            return str(error).strip().partition("\n")[0] or type(error).__name__
        return ""


def make_step(
    impl: str,
    ops: Sequence[Op],
    inputs: Iterable[Tensor],
    outputs: Sequence[Tensor],
    compute: Callable[[Values], Sequence[jax.Array]],
    detail: object = None,
) -> Step:
    """A step whose function finds its operands by id. `detail` is what else it depends on."""
    operands = tuple({t.id: t for t in inputs}.values())

    def lower(*arrays: jax.Array) -> Sequence[jax.Array]:
        return compute({t.id: array for t, array in zip(operands, arrays, strict=True)})

    key = repr((impl, ops, [t.type for t in outputs], detail))
    return Step(tuple(ops), operands, tuple(outputs), lower, key, impl)
