"""Time jaxgraph beside other libraries on the same graphs, and print a Markdown table.

    python scripts/compare_peers.py                      # the speed suite
    python scripts/compare_peers.py --suite=second_suite --match=conv
    python scripts/compare_peers.py --peers=onednn model.json
    python scripts/compare_peers.py --engine=gpu         # beside torch.compile

Install the peers into jaxgraph's environment first:

    pip install torch setuptools && pip install --no-deps openvino
    micromamba create -y -p PREFIX -c conda-forge 'onednn=3.13.4=omp*'
    export ONEDNN_PREFIX=PREFIX

torch.compile also needs a C++ compiler. oneDNN takes any graph; the other peers know only the ops
of the speed suite.

Each timing is a median from a process of its own. After the first round only jaxgraph and the two
leaders run again, and everyone keeps their best median, which sheds a shared machine's noise. A
result counts only if it is within the accuracy limit of the float64 reference. If one of
jaxgraph's does not, the exit code is 1.

The roofline is the time that a graph's arithmetic takes at this machine's measured peak, or its
inputs and outputs at the measured bandwidth, whichever is longer. Arithmetic is counted in the
direct form, so Winograd and skipped causal blocks can pass 100%.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import pickle
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from importlib import metadata
from pathlib import Path

import layers

from jaxgraph import reference
from jaxgraph.compiler import Options, Program
from jaxgraph.compiler.devices import find_device
from jaxgraph.driver.environment import environment
from jaxgraph.driver.explain.reading import describe_fusion
from jaxgraph.driver.explain.roofline import measure_rooflines, product_type
from jaxgraph.driver.fill import sample_inputs
from jaxgraph.driver.timing import Budget
from jaxgraph.frontend import infer, load
from jaxgraph.graph import DType, Graph, GraphError
from jaxgraph.ops import total_flops
from jaxgraph.report.text import figure

OURS = "jaxgraph"
CPU_PEERS = ("onednn", "onednn-unfused", "openvino", "torch.compile", "torch", "jax.jit")
GPU_PEERS = ("torch.compile", "torch", "jax.jit")
# Relative L2 error, by the coarsest type in the graph.
LIMITS = {DType.bf16: 1e-2, DType.f16: 2e-3, DType.u8: 2e-3, DType.s8: 2e-3}
F32_LIMIT = 2e-5
TIMEOUT_S = 300

Times = dict[str, float]  # milliseconds by contender; infinite where there is no valid result


def accuracy_limit(graph: Graph) -> float:
    return max(LIMITS.get(t.dtype, F32_LIMIT) for t in graph.tensors.values())


def time_once(name: str, engine: str, saved: Path, limit: float) -> float:
    command = [sys.executable, "-m", "peers.measure", name, engine, str(saved)]
    try:
        done = subprocess.run(
            command, cwd=Path(__file__).parent, capture_output=True, text=True, timeout=TIMEOUT_S
        )
    except subprocess.TimeoutExpired:
        problem = f"no result after {TIMEOUT_S} s"
    else:
        if done.returncode:
            problem = (done.stderr.strip().splitlines() or [f"status {done.returncode}"])[-1]
        elif (row := json.loads(done.stdout.splitlines()[-1]))["error"] <= limit:
            return float(row["ms"])
        else:
            problem = f"its error of {row['error']:.1e} is over the limit of {limit:.0e}"
    print(f"{saved.stem}: {name}: {problem}", file=sys.stderr)
    return math.inf


def race(name: str, graph: Graph, peers: Sequence[str], engine: str, rounds: int) -> Times:
    inputs, limit = sample_inputs(graph), accuracy_limit(graph)
    expected = list(reference.run(graph, inputs).values())
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder, f"{name}.pickle")
        saved.write_bytes(pickle.dumps((graph, inputs, expected)))
        times = {each: time_once(each, engine, saved, limit) for each in (*peers, OURS)}
        for _ in range(rounds - 1):
            for each in (*sorted(peers, key=times.__getitem__)[:2], OURS):
                if times[each] < math.inf:
                    again = time_once(each, engine, saved, limit)
                    times[each] = min(times[each], again) if again < math.inf else again
    return times


def speedup(times: Times, peers: Iterable[str]) -> float | None:
    """How many times faster jaxgraph is than the fastest of `peers`."""
    best = min(times[peer] for peer in peers)
    return best / times[OURS] if max(best, times[OURS]) < math.inf else None


def roofline_ms(graph: Graph, engine: str) -> float:
    fusion = describe_fusion(Program(graph, {}, Options(engine=engine)).executable())
    (roofline,) = measure_rooflines(fusion, Budget()).values()
    heaviest = max(fusion.kernels, key=lambda kernel: kernel.flops)
    arithmetic = total_flops(graph.ops) / roofline.gflops[product_type(fusion, heaviest)]
    memory = sum(t.nbytes for t in (*graph.inputs, *graph.outputs)) / roofline.gbytes_per_s
    return max(arithmetic, memory) / 1e6


def table_row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def case_row(name: str, times: Times, peers: Sequence[str], floor_ms: float) -> str:
    cells = [figure(ms) if ms < math.inf else "none" for ms in times.values()]
    ratio = speedup(times, peers)
    return table_row(
        [name, *cells, f"{ratio:.2f}x" if ratio else "none", f"{floor_ms / times[OURS]:.0%}"]
    )


def summary(results: Mapping[str, Times], peers: Sequence[str]) -> list[str]:
    lines = [
        table_row(["Against", "Median", "Geometric mean", "Worst", "Cases"]),
        "|---|" + "--:|" * 4,
    ]
    for title, group in {**{peer: [peer] for peer in peers}, "the fastest peer": peers}.items():
        if ratios := [ratio for times in results.values() if (ratio := speedup(times, group))]:
            figures = statistics.median(ratios), statistics.geometric_mean(ratios), min(ratios)
            lines.append(table_row([title, *(f"{x:.2f}x" for x in figures), f"{len(ratios)}"]))
    return lines


def machine(engine: str) -> str:
    facts = environment()
    hardware = f"{facts['cpu']} ({facts['cpu_target']}), {facts['cores']} cores"
    if engine.startswith("gpu"):
        hardware = f"{find_device(engine).device_kind}; {hardware}"
    packages = ("jaxgraph", "jaxlib", "llvmlite", "torch", "openvino")
    installed = {each.name.lower(): each.version for each in metadata.distributions()}
    versions = [f"{name} {installed[name]}" for name in packages if name in installed]
    if prefix := os.environ.get("ONEDNN_PREFIX"):
        header = Path(prefix, "include/oneapi/dnnl/dnnl_version.h").read_text()
        versions.append("oneDNN " + ".".join(re.findall(r"#define DNNL_VERSION_\w+ (\d+)", header)))
    return f"{hardware}. Python {facts['python']}, {', '.join(versions)}."


def parse_arguments(words: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    suites = [name for name in vars(layers) if name.endswith("suite")]
    parser.add_argument("files", nargs="*", type=Path, help="graph files, instead of a suite")
    parser.add_argument("--suite", choices=suites, default="suite", help="a function of layers.py")
    parser.add_argument("--match", type=re.compile, default="", help="keep cases by name")
    parser.add_argument("--engine", default="cpu", help="cpu, gpu or gpu:N")
    parser.add_argument("--peers", help=f"some of {','.join(CPU_PEERS)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, help="save the times here after each case")
    args = parser.parse_args(words)
    on_gpu = args.engine.startswith("gpu")
    usual_peers = GPU_PEERS[:1] if on_gpu else CPU_PEERS
    args.peers = args.peers.split(",") if args.peers else usual_peers
    if unknown := set(args.peers) - set(GPU_PEERS if on_gpu else CPU_PEERS):
        parser.error(f"no peer {unknown.pop()} on {args.engine}")
    return args


def main(words: Sequence[str] | None = None) -> int:
    args = parse_arguments(words)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the peers need the card too
    graphs = {path.stem: infer(load(path)) for path in args.files} or getattr(layers, args.suite)()
    print(f"Median times in ms. {machine(args.engine)}\n")
    print(table_row(["Case", *args.peers, OURS, f"Fastest peer / {OURS}", "Share of roofline"]))
    print("|---|" + "--:|" * (len(args.peers) + 3))
    results: dict[str, Times] = {}
    for name in filter(args.match.search, graphs):
        results[name] = race(name, graphs[name], args.peers, args.engine, args.rounds)
        floor_ms = roofline_ms(graphs[name], args.engine)
        print(case_row(name, results[name], args.peers, floor_ms), flush=True)
        if args.json:
            valid = {
                case: {each: ms for each, ms in times.items() if ms < math.inf}
                for case, times in results.items()
            }
            args.json.write_text(json.dumps(valid, indent=1))
    print("", *summary(results, args.peers), sep="\n")
    return int(any(times[OURS] == math.inf for times in results.values()))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except GraphError as error:
        sys.exit(f"error: {error}")
