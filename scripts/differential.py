"""Checks random graphs: the fused, unfused and XLA-only programs against the reference.

    python scripts/differential.py --count 10000
    python scripts/differential.py --first 417 --count 1 --save failures

Prints a line for each graph that fails, then the totals. Exits with 1 if any failed.
"""

import sys
from pathlib import Path

from seeded_runs import run_seeds, seed_parser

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
    parser = seed_parser(__doc__, "graph")
    parser.add_argument("--engine", default="cpu")
    parser.add_argument("--save", type=Path, help="a folder for the graphs that fail")
    args = parser.parse_args()

    def report(seed: int) -> str:
        graph = random_graph(seed)
        if args.save:
            args.save.mkdir(parents=True, exist_ok=True)
            serialize.save(graph, args.save / f"{seed}.json")
        return " ".join(op.kind for op in graph.ops)

    return run_seeds(args, lambda seed: verdict(random_graph(seed), seed, args.engine), report)


if __name__ == "__main__":
    sys.exit(main())
