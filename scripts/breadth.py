"""Time many graphs beside oneDNN, briefly, and list those on which jaxgraph is slowest.

    python scripts/breadth.py                     # the single ops of single_ops.py
    python scripts/breadth.py --match=Pool
    python scripts/breadth.py dumps/*.json        # or any cases, in benchdnn's words
    python scripts/breadth.py --conv --mb=2 --dir=FWD_B,BWD_D,BWD_W --batch=shapes_resnet_50

compare_peers.py says how to install oneDNN. Each contender has a process of its own, which serves
all cases, and they take turns. Values are not checked here: `jaxgraph check` does that.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import re
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

SHORTEST_MS = 0.1  # in oneDNN; below this, a call's overhead is most of the time
TURNS, TURN_MS = 2, 30
SLOW_MS = 100  # one run of this length is evidence enough

Document = dict[str, Any]
_run: Callable[[], object]  # in each contender's process


def prepare(contender: str, document: Document) -> bool:
    """False if oneDNN does not take the graph."""
    global _run
    if contender == "onednn":
        import onednn  # before NumPy
    from jaxgraph.compiler import Options
    from jaxgraph.driver.fill import sample_inputs
    from jaxgraph.driver.timing.contender import Contender
    from jaxgraph.frontend import load

    inputs = sample_inputs(graph := load(document))
    if contender == "jaxgraph":
        _run = Contender.of(graph, inputs, Options()).bound
    else:
        try:
            _run = onednn.Program(document, inputs)
        except onednn.Unsupported:
            return False
    _run()
    return True


def median_ms() -> float:
    from jaxgraph.driver.timing import Budget, measure  # not before `prepare` has loaded oneDNN

    timing = measure({"run": _run}, Budget(runs=1, warm_up=False))["run"]
    if timing.median_ms < SLOW_MS:
        timing = measure({"run": _run}, Budget(TURN_MS, warm_up=False))["run"]
    time.sleep(0.01)  # until its threads have stopped spinning
    return timing.median_ms


class Worker:
    """A contender's process, started again after oneDNN has aborted it."""

    def __init__(self, contender: str) -> None:
        self.contender, self.pool = contender, self._start()

    def takes(self, document: Document) -> bool:
        with suppress(BrokenProcessPool):
            return self.pool.submit(prepare, self.contender, document).result()
        if self.contender == "jaxgraph":
            raise SystemExit("jaxgraph crashed")
        self.pool = self._start()
        return False

    def time(self) -> float:
        return self.pool.submit(median_ms).result()

    def _start(self) -> ProcessPoolExecutor:
        return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def race(theirs: Worker, ours: Worker, document: Document) -> tuple[float, float] | None:
    """Each one's best median, if oneDNN runs the graph and takes long enough."""
    if not theirs.takes(document) or (first := theirs.time()) < SHORTEST_MS:
        return None
    ours.takes(document)
    if first > SLOW_MS:
        return first, ours.time()
    turns = [(first, ours.time()), *((theirs.time(), ours.time()) for _ in range(TURNS - 1))]
    return min(x for x, _ in turns), min(y for _, y in turns)


def documents(words: Sequence[str], match: re.Pattern[str]) -> Iterator[tuple[str, Document]]:
    import single_ops

    from jaxgraph.cli.benchdnn import DEFAULTS
    from jaxgraph.driver.benchdnn.commandline import CommandLine
    from jaxgraph.graph import GraphError, serialize

    cases = CommandLine(DEFAULTS).read(words).cases
    named = ((" ".join(case.repro), partial(case.graph, [])) for case in cases)
    for name, build in named if words else single_ops.recipes().items():
        if match.search(name):
            try:
                yield name, serialize.to_dict(build())
            except GraphError as error:
                print(f"{name} is left out: {error}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--match", type=re.compile, default="", help="keep cases by name")
    parser.add_argument("--json", type=Path, help="save the times here after each case")
    args, words = parser.parse_known_args()
    workers, times = (Worker("onednn"), Worker("jaxgraph")), dict[str, tuple[float, float]]()
    for name, document in documents(words, args.match):
        if result := race(*workers, document):
            times[name] = result
            if args.json:
                args.json.write_text(json.dumps(times, indent=1))
    if not times:
        raise SystemExit(f"oneDNN ran no case that takes it {SHORTEST_MS} ms")
    ratios = {name: theirs / ours for name, (theirs, ours) in times.items()}
    print("| Slowest | oneDNN, ms | jaxgraph, ms | Ratio |\n|---|--:|--:|--:|")
    for name in sorted(ratios, key=ratios.__getitem__)[:10]:
        print(f"| {name} | {times[name][0]:.3f} | {times[name][1]:.3f} | {ratios[name]:.2f}x |")
    mean, median = statistics.geometric_mean(ratios.values()), statistics.median(ratios.values())
    print(f"\n{len(ratios)} cases: geometric mean {mean:.2f}x, median {median:.2f}x")


if __name__ == "__main__":
    main()
