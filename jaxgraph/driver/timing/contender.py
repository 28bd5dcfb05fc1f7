"""A program that is bound to its inputs, ready to be timed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from jaxgraph.compiler import Bound, Options, Program, events
from jaxgraph.graph import Graph
from jaxgraph.reference import Array

_TRANSFER_RUNS = 5


@dataclass(frozen=True)
class Contender:
    program: Program
    bound: Bound
    inputs: Mapping[int, Array]  # those that are not constants

    @classmethod
    def of(cls, graph: Graph, arrays: Mapping[int, Array], options: Options) -> Contender:
        constants = graph.constants_among(arrays)
        program = Program(graph, constants, options)
        inputs = {t.id: arrays[t.id] for t in program.inputs}
        return cls(program, program.bind(inputs), inputs)

    @property
    def kernel_count(self) -> int:
        return sum(len(partition.kernels()) for partition in self.bound.executable.partitions)

    def run_poisoned(self) -> None:
        """Run once, so that an element that is never stored cannot look right."""
        self.bound.poison()
        self.bound()

    def transfer_ms(self) -> float | None:
        """What a run's transfers cost, from a few more runs in which each is awaited."""
        if not self.bound.executable.transfers:
            return None
        totals = []
        for _ in range(_TRANSFER_RUNS):
            heard: list[events.Event] = []
            with events.listening(heard.append):
                self.bound()
            totals.append(sum(event.ms for event in heard if event.transfer))
        return float(np.median(totals))
