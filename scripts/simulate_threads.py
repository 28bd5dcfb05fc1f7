"""Simulate how the kernels would share more threads than this machine has.

    python scripts/simulate_threads.py                       # the speed suite
    python scripts/simulate_threads.py --threads=32 model.onnx

A graph is planned for each count. Every task is then timed alone, in the order in which its thread
would take it, so that each thread packs its own operands. The scheduler is replayed on those times,
with what a launch on two threads costs here. The caller hands each further thread its job in turn,
which two cores cannot measure apart, so that cost is assumed. Efficiency is the time of the tasks
for one thread, over the simulated time times the count.

Memory's bandwidth, shared caches and the distance between cores are not simulated, and ops that are
left to XLA are not counted. So a real machine does worse.
"""

from __future__ import annotations

import argparse
import ctypes
import heapq
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import jax
import layers
import numpy as np

import jaxgraph
from jaxgraph.compiler.buffers import aligned_empty
from jaxgraph.compiler.planning.tracing import trace
from jaxgraph.driver.timing import Budget, measure
from jaxgraph.graph import Graph
from jaxgraph.kernels.orders import to_logical
from jaxgraph.kernels.step import Step
from jaxgraph.ops import storage

REPEATS = 3
PROBE_LAYERS = 64


@dataclass(frozen=True)
class Launch:
    """Times in seconds."""

    name: str
    shares: Sequence[Sequence[float]]  # each thread's own tasks
    scratch_bytes: int  # of all threads
    tensor_bytes: int

    def seconds(self, start: float, hand_over: float) -> float:
        """A thread that is out of tasks takes the next one of another share."""
        shares = [list(reversed(share)) for share in self.shares]
        free = [(start + n * hand_over, n) for n in range(len(shares))]
        end = start
        while any(shares):
            now, thread = heapq.heappop(free)
            share = next(each for each in (*shares[thread:], *shares[:thread]) if each)
            heapq.heappush(free, (done := now + share.pop(), thread))
            end = max(end, done)
        return end


def launches(graph: Graph, threads: int) -> tuple[list[Launch], Callable[[], None]]:
    """And the real run."""
    inputs = jaxgraph.sample_inputs(graph)
    program = jaxgraph.compile(graph, graph.constants_among(inputs), threads=threads, tune=False)
    bound = program.bind({t.id: inputs[t.id] for t in program.inputs})
    plan = bound.executable.plan
    values = {t.id: storage.to_storage(inputs[t.id], t.dtype) for t in program.inputs}
    values |= {i: to_logical(x, plan.orders[i]) for i, x in bound.executable.constants.items()}
    found: list[Launch] = []
    timed: dict[str, Launch] = {}
    for step in plan.steps:
        if step.code and step.key not in timed:
            timed[step.key] = time_tasks(step, [np.asarray(values[t.id]) for t in step.inputs])
        found += [timed[step.key]] if step.code else []
        trace([step], values)
    jax.block_until_ready(values)  # before the kernels are unloaded
    return found, bound


def time_tasks(step: Step, operands: Sequence[np.ndarray]) -> Launch:
    code = step.code
    tasks, scratch_bytes, threads, *_ = code.entry
    arrays = [aligned_empty((t.nbytes,), np.uint8) for t in step.outputs]
    arrays += map(aligned_copy, step.lower.as_read(operands))
    scratch = aligned_empty((scratch_bytes,), np.uint8)
    task = code.task_function()
    pointers = (ctypes.c_void_p * len(arrays))(*(array.ctypes.data for array in arrays))
    address = scratch.ctypes.data

    def seconds(number: int) -> float:
        start = time.perf_counter()
        task(pointers, address, number)
        return time.perf_counter() - start

    def share(thread: int) -> list[float]:
        scratch[:8] = 0xFF  # it holds nothing from an earlier task
        return [
            seconds(n) for n in range(tasks * thread // threads, tasks * (thread + 1) // threads)
        ]

    call = min(seconds(tasks) for _ in range(20))  # there is no such task, so it returns at once
    runs = [[share(thread) for thread in range(threads)] for _ in range(REPEATS)]
    shares = [(np.min(each, axis=0) - call).clip(0).tolist() for each in zip(*runs, strict=True)]
    return Launch(step.impl, shares, scratch_bytes * threads, sum(x.nbytes for x in arrays))


def aligned_copy(array: np.ndarray) -> np.ndarray:
    copy = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    return copy


def launch_seconds() -> float:
    """What each of a chain of small products takes beyond its tasks, on two threads."""
    b = jaxgraph.Builder()
    x = b.input("x", [48, 128])
    for _ in range(PROBE_LAYERS):
        x = b.op("Tanh", layers.linear(x, 128))
    kernels, run = launches(b.build(x), 2)
    whole = measure({"chain": run}, Budget(ms=300))["chain"].min_ms / 1e3
    return max(whole - sum(each.seconds(0, 0) for each in kernels), 0) / len(kernels)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "files", nargs="*", type=Path, help="graphs or models, instead of the suite"
    )
    parser.add_argument("--threads", default="8,32,128")
    parser.add_argument("--match", type=re.compile, default="", help="keep cases by name")
    parser.add_argument("--hand-over", type=float, default=0.15, help="microseconds for a thread")
    parser.add_argument("-v", action="store_true", help="list each count's slowest kernels")
    args = parser.parse_args()
    counts = [int(count) for count in args.threads.split(",")]
    costs = launch_seconds(), args.hand_over / 1e6
    print(f"Simulated. A launch costs {costs[0] * 1e6:.2f} us, a thread {costs[1] * 1e6:.2f} us.\n")
    titles = [f"{count} threads" for count in counts]
    print("| Case |", " | ".join(titles), f"| Scratch at {counts[-1]}, share of its bound |")
    print("|---|" + "--:|" * (len(counts) + 1))
    graphs = {path.stem: jaxgraph.load(path) for path in args.files} or layers.suite()
    for name in filter(args.match.search, graphs):
        alone = sum(each.seconds(0, 0) for each in launches(graphs[name], 1)[0])
        cells = []
        for count in counts:
            kernels, _ = launches(graphs[name], count)
            cells.append(alone / count / sum(each.seconds(*costs) for each in kernels))
            if args.v:
                list_slowest(kernels, costs)
        # The bound is four times a kernel's tensors, and 2 MB for each thread.
        cells.append(max(x.scratch_bytes / (4 * x.tensor_bytes + count * 2**21) for x in kernels))
        print(f"| {name} |", " | ".join(f"{cell:.0%}" for cell in cells), "|", flush=True)


def list_slowest(kernels: Sequence[Launch], costs: Sequence[float]) -> None:
    repeats = {id(each): (sum(x is each for x in kernels), each) for each in kernels}
    for times, each in sorted(repeats.values(), key=lambda x: -x[0] * x[1].seconds(*costs))[:12]:
        tasks = [seconds * 1e6 for share in each.shares for seconds in share]
        print(
            f"    {times} x {each.name}: {each.seconds(*costs) * 1e6:.0f} us; {len(tasks)} tasks "
            f"on {len(each.shares)} threads, {sum(tasks):.0f} us in all, {max(tasks):.0f} at most"
        )


if __name__ == "__main__":
    main()
