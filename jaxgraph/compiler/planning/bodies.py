"""A planned function that is traced into a larger one: a loop's body, or a jitted program."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax

from jaxgraph.compiler.planning.tracing import needed, trace
from jaxgraph.graph import Op, Order
from jaxgraph.kernels.orders import to_logical, to_physical
from jaxgraph.kernels.step import Step
from jaxgraph.ops import storage, traits_of
from jaxgraph.ops.opaque import Body, Equation, Function, equation_of

_LEAST_ELEMENTS = 1 << 15  # over all ops in kernels


@dataclass(frozen=True)
class PlannedBody:
    body: Body
    folded: Sequence[Step]  # these read only carried values, and the arguments that stay the same
    steps: Sequence[Step]
    orders: Mapping[int, Order]

    @property
    def is_worthwhile(self) -> bool:
        """If not, XLA should get the function as JAX has it: it keeps small loops in one piece."""
        ops = [op for step in self.steps if step.code for op in step.ops]
        return _is_much_work(ops) or any(step.inner for step in self.steps)

    @cached_property
    def carried(self) -> dict[int, Any]:
        """Its graph's values, in storage form."""
        graph = self.body.graph
        return {i: storage.to_storage(x, graph.tensors[i].dtype) for i, x in graph.values.items()}

    def bind(
        self, invariants: Sequence[jax.Array], known: Mapping[int, jax.Array] | None = None
    ) -> Function:
        """Trace all that follows from the first arguments, and give the function of the others.

        `known` has some results of the folded steps, in memory order.
        """
        graph, fixed = self.body.graph, dict(known or {})
        arguments = [t.id for t in graph.inputs if t.id not in graph.values]
        values = dict(zip(arguments, invariants, strict=False))
        values |= self.carried
        read = [t.id for step in self.steps for t in step.inputs] + [
            t.id for t in self.body.results
        ]
        trace(needed(self.folded, (i for i in read if i not in fixed)), values)
        # In memory order, since XLA would not cancel a transpose outside a loop with one inside.
        for i in (i for i in read if i in values and i not in fixed):
            fixed[i] = to_physical(values[i], self.orders[i])

        def function(*changing: jax.Array) -> list[jax.Array]:
            values = {i: to_logical(array, self.orders[i]) for i, array in fixed.items()}
            values.update(zip(arguments[len(invariants) :], changing, strict=True))
            trace(self.steps, values)
            return [values[t.id] for t in self.body.results]

        return function


def may_gain(body: Body) -> bool:
    """False if not even kernels for all of its ops would be worthwhile, so it needs no plan."""
    equations = filter(None, map(equation_of, body.graph.ops))
    inner = (each for equation in equations for each in equation.bodies)
    return _is_much_work(body.graph.ops) or any(map(may_gain, inner))


def _is_much_work(ops: Sequence[Op]) -> bool:
    elements = sum(max(t.size for t in (*op.inputs, *op.outputs)) for op in ops)
    return elements >= _LEAST_ELEMENTS or any(traits_of(op).product for op in ops)


def control_flow_step(op: Op, equation: Equation, bodies: Sequence[PlannedBody]) -> Step:
    """What a body computes from its invariants alone, such as packed weights, precedes the loop."""

    def lower(*operands: jax.Array) -> Sequence[jax.Array]:
        assert equation.with_bodies
        pairs = zip(bodies, equation.invariants, strict=True)
        functions = [body.bind([operands[n] for n in positions]) for body, positions in pairs]
        return equation.with_bodies(functions)(*operands)

    inner = tuple(step for body in bodies for step in (*body.folded, *body.steps))
    return Step((op,), op.inputs, op.outputs, lower, repr(op), inner=inner)
