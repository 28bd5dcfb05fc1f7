"""One reference run, against which any number of implementations can be judged."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxgraph.driver import tolerance
from jaxgraph.driver.compare import Comparison, Target
from jaxgraph.driver.fill import ATTEMPT_GAINS, sample_inputs
from jaxgraph.driver.perturbation import run_fused, run_perturbed, run_unrounded
from jaxgraph.graph import Graph, GraphError
from jaxgraph.graph.subgraphs import upstream
from jaxgraph.reference import Array

# (noise amplitude, factor on its effect) for each mirrored pair of perturbed runs. Weak noise
# measures smooth sensitivity; strong noise reaches every tie that rounding could have crossed.
PERTURBATIONS = ((1.0, 6.0), (6.0, 1.5), (1.0, 6.0), (1.0, 6.0), (6.0, 1.5), (1.0, 6.0))
MANY_ERRORS = 1000


class Expectation:
    """Inputs for a graph, and what its outputs should then be."""

    def __init__(self, graph: Graph, inputs: Mapping[int, Array], *, exact: bool = False) -> None:
        self.graph, self.inputs, self.exact = graph, dict(inputs), exact
        values, relative = run_unrounded(graph, inputs), tolerance.relative_tolerances(graph)
        self.targets = {
            t.id: Target(t, values.pop(t.id), relative[t.id], exact) for t in graph.outputs
        }
        self._perturbed = dict.fromkeys(self.targets, 0)

    @classmethod
    def sample(
        cls, graph: Graph, seed: int = 0, given: Mapping[int, Array] | None = None, **options: bool
    ) -> "Expectation":
        """From the first fill whose outputs say enough, or else from the usual one."""
        if given is not None and all(t.id in given for t in graph.inputs):
            return cls(graph, given, **options)
        first = cls(graph, sample_inputs(graph, seed, given=given), **options)
        for attempt in range(1, len(ATTEMPT_GAINS)) if first.doubt() else ():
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
        doubts = ((tensor_id, target.doubt()) for tensor_id, target in self.targets.items())
        return "; ".join(f"tensor {tensor_id} {doubt}" for tensor_id, doubt in doubts if doubt)

    def compare(self, outputs: Mapping[int, Any]) -> tuple[Comparison, ...]:
        """Judge `{tensor id: array}`, one comparison for each output of the graph."""
        return tuple(self._compare(target, outputs) for target in self.targets.values())

    def _compare(self, target: Target, outputs: Mapping[int, Any]) -> Comparison:
        tensor = target.tensor
        got = np.asarray(outputs[tensor.id]) if tensor.id in outputs else None
        if got is None or (got.shape, got.dtype) != (tensor.shape, tensor.dtype.numpy):
            found = "missing" if got is None else f"{got.dtype}{list(got.shape)}"
            raise GraphError(
                f"output {tensor.id} should be {tensor.type}, but is {found}",
                source=self.graph.source,
            )
        # Each refinement only widens the tolerance, so it waits until some element needs it.
        while not (comparison := target.compare(got)).passed and self._refine(target, comparison):
            pass
        return comparison

    def _refine(self, target: Target, failed: Comparison) -> bool:
        """Widen `target` by one more step, unless none is left that could explain `failed`."""
        tensor, done = target.tensor, self._perturbed[target.tensor.id]
        hopeless = done >= 2 and failed.errors > max(tensor.size / 4, MANY_ERRORS)
        if self.exact or not target.relative or hopeless or done == len(PERTURBATIONS):
            return False
        if target.spread is None:
            target.widen_by_rows()
            return True
        self._perturbed[tensor.id] += 1
        (amplitude, factor), part = PERTURBATIONS[done], upstream(self.graph, [tensor])
        if done == 1:  # only to learn where that is finite and the reference is not
            target.widen(run_fused(part, self.inputs)[tensor.id], factor=0)
        for signed in (amplitude, -amplitude):
            target.widen(run_perturbed(part, self.inputs, done, signed)[tensor.id], factor)
        return True
