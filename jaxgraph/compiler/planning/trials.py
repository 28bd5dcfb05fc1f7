"""Time one way of computing a few ops, apart from the rest of the graph, on seeded data."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxgraph.compiler.devices import Device
from jaxgraph.compiler.planning.tracing import needed, trace
from jaxgraph.compiler.planning.xla_steps import xla_steps
from jaxgraph.compiler.xla import xla_options
from jaxgraph.graph import DType, Op, Order, Tensor
from jaxgraph.kernels.orders import to_logical, to_physical
from jaxgraph.kernels.scope import Scope
from jaxgraph.kernels.step import Step
from jaxgraph.kernels.tuning import Entrant
from jaxgraph.ops import storage
from jaxgraph.passes.folding import fold_constants

_ROUNDS = 5
_PERIOD = 10007  # of the data; a prime, so that no two rows are alike
_TURN_S = 0.004  # at least, for each entrant in a round
_HOPELESS = 2.0  # times the best, after which an entrant sits out the other rounds

Values = dict[int, jax.Array]


@dataclass(frozen=True)
class Trials:
    device: Device

    def __call__(self, scope: Scope, ops: Sequence[Op], entrants: Sequence[Entrant]) -> list[float]:
        """The seconds that each takes for `ops`. XLA computes those that its steps leave out."""
        with jax.core.eval_context(), jax.transfer_guard("allow"):  # `jit` plans while tracing
            runs = [self._prepared(scope, ops, entrant) for entrant in entrants]
            best = list(map(_fastest_run, runs))
            for _ in range(_ROUNDS - 1):
                for n, run in enumerate(runs):
                    if best[n] < _HOPELESS * min(best):
                        best[n] = min(best[n], _fastest_run(run))
        return best

    def _prepared(self, scope: Scope, ops: Sequence[Op], entrant: Entrant) -> Callable[[], Any]:
        read = {t.id for op in ops for t in op.inputs}
        results = [t for op in ops for t in op.outputs if t.id not in read]
        steps = needed(_completed(scope, ops, entrant.steps), (t.id for t in results))
        made = {t.id for step in steps for t in step.outputs}
        given = {t.id: t for step in steps for t in step.inputs if t.id not in made}
        tensors = given | {t.id: t for step in steps for t in step.outputs}
        orders = {i: entrant.orders.get(i, scope.order(t)) for i, t in tensors.items()}
        values = {i: self._seeded(t, orders[i]) for i, t in given.items()}
        folding = fold_constants(steps, [i for i in given if i in scope.constants], results)
        operands = {t.id for step in folding.live for t in step.inputs}
        if packed := [t for step in folding.folded for t in step.outputs if t.id in operands]:
            values |= self._jitted(folding.folded, packed, orders)(values)
        compiled = self._jitted(folding.live, results, orders)
        # The steps come along, since they keep their kernels loaded.
        return lambda: (jax.block_until_ready(compiled(values)), steps)

    def _jitted(
        self, steps: Sequence[Step], results: Sequence[Tensor], orders: Mapping[int, Order]
    ) -> Callable[[Values], Values]:
        def trial(physical: Values) -> Values:
            logical = {i: to_logical(array, orders[i]) for i, array in physical.items()}
            trace(steps, logical)
            return {t.id: to_physical(logical[t.id], orders[t.id]) for t in results}

        return jax.jit(trial, compiler_options=xla_options(self.device))

    def _seeded(self, tensor: Tensor, order: Order) -> jax.Array:
        """Of both signs, since Winograd's methods step aside for others."""
        noise = np.random.default_rng(0).standard_normal(_PERIOD, np.float32)
        numbers: Any = np.resize(noise, tensor.shape)
        if tensor.dtype is DType.boolean:
            numbers = np.ones_like(numbers)
        elif tensor.dtype.is_integer:
            numbers = np.asarray(numbers * 24).astype(np.int8)
        stored = storage.to_storage(numbers.astype(tensor.dtype.numpy), tensor.dtype)
        array: jax.Array = jax.device_put(to_physical(stored, order), self.device)
        return array


def _completed(scope: Scope, ops: Sequence[Op], own: Sequence[Step]) -> list[Step]:
    """`own`, in the place of its last op among XLA's steps for what it does not write."""
    made = {t.id for step in own for t in step.outputs}
    part = replace(scope.graph, ops=tuple(ops))
    plain = xla_steps(part, made)
    end = max((scope.positions[op.id] for step in own for op in step.ops), default=-1)
    before = [step for step in plain if scope.positions[step.ops[0].id] <= end]
    return [*before, *own, *plain[len(before) :]]


def _fastest_run(run: Callable[[], Any]) -> float:
    times: list[float] = []
    while len(times) < 2 or sum(times) < _TURN_S:  # the very first run compiles
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)
