"""Checks random graphs: the fused, unfused and XLA-only programs against the reference.

    python scripts/differential.py --count 10000
    python scripts/differential.py --first 417 --count 1 --save failures

Prints a line for each graph that fails, then the totals. Exits with 1 if any failed.
"""

import argparse
import sys
from collections import Counter
from pathlib import Path

import jax

from jaxgraph.driver.check import check, expect
from jaxgraph.driver.check.checker import VARIANTS
from jaxgraph.graph import Graph, serialize

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from random_graphs import random_graph


def verdict(graph: Graph, seed: int, engine: str) -> tuple[str, str]:
    expected, statuses = expect(graph, seed=seed), set()
    for name, options in {"fused": {}, **VARIANTS}.items():
        result = check(graph, expected=expected, engine=engine, **options)
        if not result.passed:
            return result.status, f"{name}: {result.message}"
        statuses.add(result.status)
    return "MISTRUSTED" if "MISTRUSTED" in statuses else "PASSED", ""


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--count", type=int, default=300, help="how many graphs (300)")
    parser.add_argument("--first", type=int, default=0, help="the first graph's seed (0)")
    parser.add_argument("--engine", default="cpu")
    parser.add_argument("--save", type=Path, help="a folder for the graphs that fail")
    args = parser.parse_args()
    totals: Counter[str] = Counter()
    for seed in range(args.first, args.first + args.count):
        graph = random_graph(seed)
        try:
            status, message = verdict(graph, seed, args.engine)
        except Exception as error:  # one graph's fault should not end a long run
            status, message = "FAILED", repr(error)
        totals[status] += 1
        if message:
            print(f"seed {seed}: {' '.join(op.kind for op in graph.ops)}\n{message}\n", flush=True)
        if message and args.save:
            args.save.mkdir(parents=True, exist_ok=True)
            serialize.save(graph, args.save / f"{seed}.json")
        if seed % 100 == 0:
            jax.clear_caches()
    print(", ".join(f"{count} {status}" for status, count in totals.most_common()))
    return int("FAILED" in totals)


if __name__ == "__main__":
    sys.exit(main())
