"""Time one contender on one saved case: `python -m peers.measure NAME ENGINE FILE`.

It prints the median time and the relative error as one line of JSON.
"""

from __future__ import annotations

import json
import pickle
import sys
from functools import partial
from importlib import import_module
from pathlib import Path

if sys.argv[1:] and sys.argv[1].startswith("onednn"):
    import onednn  # before NumPy

import numpy as np

from jaxgraph.compiler import Options
from jaxgraph.driver.timing import Budget, measure
from jaxgraph.driver.timing.contender import Contender
from jaxgraph.graph import Graph, serialize
from peers.common import Arrays, Runner

BUDGET = Budget(ms=500)


def with_jaxgraph(graph: Graph, inputs: Arrays, engine: str) -> Runner:
    bound = Contender.of(graph, inputs, Options(engine=engine)).bound
    return Runner(bound, lambda: list(bound.outputs().values()))


def with_onednn(graph: Graph, inputs: Arrays, engine: str, fused: bool = True) -> Runner:
    program = onednn.Program(serialize.to_dict(graph), dict(inputs), fused)
    return Runner(program, lambda: [program.outputs()[t.id] for t in graph.outputs])


def translated(module: str, graph: Graph, inputs: Arrays, engine: str, **options: bool) -> Runner:
    return import_module(f"peers.with_{module}").runner(graph, inputs, engine, **options)


CONTENDERS = {
    "jaxgraph": with_jaxgraph,
    "onednn": with_onednn,
    "onednn-unfused": partial(with_onednn, fused=False),
    "openvino": partial(translated, "openvino"),
    "torch": partial(translated, "torch"),
    "torch.compile": partial(translated, "torch", compiled=True),
    "jax.jit": partial(translated, "jax"),
}


def relative_error(actual: object, expected: np.ndarray) -> float:
    wanted = expected.astype(np.float64)
    difference = np.asarray(actual).astype(np.float64) - wanted
    return float(np.linalg.norm(difference) / np.linalg.norm(wanted))


def main(name: str, engine: str, path: str) -> None:
    graph, inputs, expected = pickle.loads(Path(path).read_bytes())
    runner = CONTENDERS[name](graph, inputs, engine)
    timing = measure({name: runner.run}, BUDGET)[name]
    errors = [relative_error(*pair) for pair in zip(runner.outputs(), expected, strict=True)]
    print(json.dumps({"ms": timing.median_ms, "error": float(np.max(errors))}))


if __name__ == "__main__":
    main(*sys.argv[1:])
