"""Time jaxgraph beside other runtimes on whole models, and print Markdown tables.

    python scripts/models.py DIR
    python scripts/compare_models.py DIR/*.onnx
    python scripts/compare_models.py --torch DIR/*-f32.onnx   # through torch.compile

Each MODEL.onnx has its inputs in MODEL.npz. Everyone takes arrays and gives arrays, with default
settings but for the thread count and the precision. Each timing is a median from a process of its
own, and the best of the rounds is kept. A result counts only if its first output is close to that
of ONNX Runtime with its optimiser off. If one of jaxgraph's is not, the exit code is 1.

Times are in ms. A second table gives the seconds from before a runtime's import to its first
result, and the peak of resident memory.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

Feed = dict[str, np.ndarray]
Runner = Callable[[], Sequence[Any]]
Figures = dict[str, float]

THREADS = len(os.sched_getaffinity(0))
# Relative L2 error, by the name's suffix. A flipped rounding spreads through a quantised model.
LIMITS = {"f32": 1e-4, "int4": 1e-3, "qdq": 0.05, "dynamic": 0.2}
INVALID = dict.fromkeys(("ms", "ready_s", "peak_mb"), math.inf)
LEAST_RUNS, LEAST_S = 7, 1.5


def with_onnxruntime(path: Path, feed: Feed, optimise: bool = True) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = THREADS, 3
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return partial(onnxruntime.InferenceSession(path, options).run, None, feed)


def with_openvino(path: Path, feed: Feed) -> Runner:
    import openvino

    options = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": THREADS,
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
    }
    request = openvino.Core().compile_model(path, "CPU", options).create_infer_request()
    return lambda: request.infer(feed, share_inputs=True, share_outputs=True).to_tuple()


def with_torch(path: Path, feed: Feed, **compile_options: Any) -> Runner:
    import models
    import torch

    torch.set_grad_enabled(False)
    module, inputs = models.SUITE[path.stem]()
    run = torch.compile(module, dynamic=False, **compile_options) if compile_options else module
    return lambda: torch.utils._pytree.tree_leaves(run(*inputs.values()))


def with_jaxgraph(path: Path, feed: Feed, **options: Any) -> Runner:
    import jaxgraph

    program = jaxgraph.compile(jaxgraph.load(path), **options)
    return lambda: [np.asarray(y) for y in program(feed).values()]


CONTENDERS: dict[str, Callable[[Path, Feed], Runner]] = {
    "ONNX Runtime": with_onnxruntime,
    "OpenVINO": with_openvino,
    "jaxgraph": with_jaxgraph,
    "jaxgraph, cached": partial(with_jaxgraph, disk_cache=True),
    "PyTorch": with_torch,
    "Inductor": partial(with_torch, options={"freezing": True}),
    "jaxgraph's backend": partial(with_torch, backend="jaxgraph"),
}
ON_FILES = ("ONNX Runtime", "OpenVINO", "jaxgraph")
ON_MODULES = ("PyTorch", "Inductor", "jaxgraph's backend")


def measure_here(name: str, path: Path) -> Figures:
    feed, start = dict(np.load(path.with_suffix(".npz"))), time.perf_counter()
    run = CONTENDERS[name](path, feed)
    run()
    ready_s, times = time.perf_counter() - start, []
    while len(times) < LEAST_RUNS or sum(times) < LEAST_S:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    result = np.array(run()[0], np.float64)
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    expected = with_onnxruntime(path, feed, optimise=False)()[0]
    error = float(np.linalg.norm(result - expected) / np.linalg.norm(expected))
    if not error <= LIMITS[path.stem.rpartition("-")[2]]:
        sys.exit(f"its error is {error:.1e}")
    return {"ms": statistics.median(times) * 1e3, "ready_s": ready_s, "peak_mb": peak_mb}


def measure(name: str, path: Path, **variables: str) -> Figures:
    command = [sys.executable, __file__, f"--alone={name}", str(path)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
    if done.returncode:
        print(f"{path.stem}: {name}: {done.stderr.strip()[-200:]}", file=sys.stderr)
        return INVALID
    return json.loads(done.stdout.splitlines()[-1])


def best_of(names: Sequence[str], path: Path, rounds: int) -> list[Figures]:
    """They take turns, as a shared machine drifts."""
    turns = [[measure(name, path) for name in names] for _ in range(rounds)]
    return [{key: min(x[key] for x in own) for key in INVALID} for own in zip(*turns, strict=True)]


def with_filled_cache(path: Path) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        runs = [measure("jaxgraph, cached", path, JAXGRAPH_CACHE_DIR=folder) for _ in range(2)]
    return runs[1]


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def print_titles(*titles: str) -> None:
    print_row("Model", *titles)
    print("|---|" + "--:|" * len(titles))


def print_first_results(results: Mapping[Path, Sequence[Figures]]) -> None:
    print_titles("ONNX Runtime", "jaxgraph", "With the disk cache")
    for path, (onnxruntime, _, ours) in results.items():
        runs = onnxruntime, ours, with_filled_cache(path)
        print_row(path.stem, *(f"{x['ready_s']:.2f} s, {x['peak_mb']:,.0f} MB" for x in runs))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--torch", action="store_true", help="as PyTorch modules")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--alone", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.alone:
        print(json.dumps(measure_here(args.alone, args.models[0])))
        return 0
    names = ON_MODULES if args.torch else ON_FILES
    print_titles(*names, "Speedup")
    results, speedups = {}, []
    for path in args.models:
        results[path] = best_of(names, path, args.rounds)
        *peers, ours = times = [each["ms"] for each in results[path]]
        speedups.append(min(peers) / ours)
        print_row(path.stem, *(f"{ms:.3g}" for ms in times), f"{speedups[-1]:.2f}x")
    if not all(0 < speedup < math.inf for speedup in speedups):
        return 1
    mean = statistics.geometric_mean(speedups)
    print(f"\nGeometric mean {mean:.2f}x, worst {min(speedups):.2f}x\n")
    if not args.torch:
        print_first_results(results)
    return 0


if __name__ == "__main__":
    sys.exit(main())
