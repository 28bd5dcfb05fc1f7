"""One reference run, against which any number of implementations can be judged."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from jaxgraph.driver.check import tolerance
from jaxgraph.driver.check.comparison import Comparison, ExpectedOutput
from jaxgraph.driver.check.perturbation import real_pairs, run_unrounded
from jaxgraph.driver.check.tolerance import Winograd
from jaxgraph.driver.check.widening import Judge
from jaxgraph.driver.fill import sample_inputs
from jaxgraph.driver.fill.inputs import ATTEMPTS
from jaxgraph.graph import DType, Graph, GraphError, Tensor
from jaxgraph.graph.errors import blame
from jaxgraph.graph.logarithms import with_direct_logarithms
from jaxgraph.reference import Array


class Expectation:
    """Inputs for a graph, and what its outputs should then be."""

    def __init__(self, graph: Graph, inputs: Mapping[int, Array], *, exact: bool = False) -> None:
        self._written, graph = graph, with_direct_logarithms(graph)
        self.graph, self.inputs, self.exact = graph, dict(inputs), exact
        with blame(source=graph.source):
            values = run_unrounded(graph, inputs)
        self.targets = {
            t.id: ExpectedOutput(_as_compared(t), values.pop(t.id), exact) for t in graph.outputs
        }
        self._judges: dict[Winograd, dict[int, Judge]] = {}

    @classmethod
    def sample(
        cls, graph: Graph, seed: int = 0, given: Mapping[int, Array] | None = None, **options: bool
    ) -> "Expectation":
        """From the first fill whose outputs say enough, or else from the usual one."""
        given = {**graph.carried, **(given or {})}
        if all(t.id in given for t in graph.inputs):
            return cls(graph, given, **options)
        first = cls(graph, sample_inputs(graph, seed, given=given), **options)
        for attempt in range(1, len(ATTEMPTS)) if first.doubt() else ():
            inputs = sample_inputs(graph, seed, attempt=attempt, given=given)
            if not (other := cls(graph, inputs, **options)).doubt():
                return other
        return first

    @property
    def outputs(self) -> dict[int, Array]:
        """The reference's outputs in their declared types."""
        return {tensor_id: target.rounded for tensor_id, target in self.targets.items()}

    def doubt(self) -> str:
        """Why a match would prove little, if it would."""
        doubts = ((i, judge.doubt()) for i, judge in self._judges_for(False).items())
        return "; ".join(f"tensor {tensor_id} {doubt}" for tensor_id, doubt in doubts if doubt)

    def compare(
        self, outputs: Mapping[int, Any], winograd: Winograd = True
    ) -> tuple[Comparison, ...]:
        """Judge `{tensor id: array}`, from a program that may or may not use Winograd's method."""
        return tuple(
            judge.compare(real_pairs(self._output(self.graph.tensors[tensor_id], outputs)))
            for tensor_id, judge in self._judges_for(winograd).items()
        )

    @cached_property
    def against_function(self) -> tuple[Comparison, ...]:
        """Where the JAX function itself, if the graph came from one, does not give these outputs.

        It runs in float64, and failing that in its own types: with x64 on it may no longer trace,
        or mean something else. Keys, which are u32, would give other random numbers.
        """
        function = self._written.function
        if function is None or not function.stands_for(self._written, self.inputs):
            return ()
        if not any(t.dtype is DType.u32 for t in self.graph.tensors.values()):
            with suppress(Exception):
                if all(c.passed for c in self.compare(function.run(self.inputs, in_float64=True))):
                    return ()
        comparisons = self.compare(function.run(self.inputs, in_float64=False))
        return tuple(c for c in comparisons if not c.passed)

    def _judges_for(self, winograd: Winograd) -> dict[int, Judge]:
        graph = self.graph
        if not any(tolerance.may_use_winograd(op, winograd) for op in graph.ops):
            winograd = False  # so that all programs share the further reference runs
        if winograd not in self._judges:
            relative = tolerance.relative_tolerances(graph, winograd)
            self._judges[winograd] = {
                i: Judge(graph, self.inputs, target, relative[i], winograd)
                for i, target in self.targets.items()
            }
        return self._judges[winograd]

    def _output(self, tensor: Tensor, outputs: Mapping[int, Any]) -> Array:
        got = np.asarray(outputs[tensor.id]) if tensor.id in outputs else None
        if got is None or (got.shape, got.dtype) != (tensor.shape, tensor.dtype.numpy):
            found = "missing" if got is None else f"{got.dtype}{list(got.shape)}"
            raise GraphError(
                f"output {tensor.id} should be {tensor.type}, but is {found}",
                source=self.graph.source,
            )
        return got


def _as_compared(tensor: Tensor) -> Tensor:
    parts = {DType.c64: DType.f32, DType.c128: DType.f64}.get(tensor.dtype)
    return replace(tensor, dtype=parts, shape=(*tensor.shape, 2), strides=None) if parts else tensor
