"""Time JAX programs under `jaxgraph.jit` beside `jax.jit`, in one process.

    python scripts/compare_jit.py [flax | others | NAME ...]

It needs the `test` extra. Weights are arguments, so nothing is packed ahead of a call.
"""

import statistics
import sys
import time

import jax
import numpy as np
from jax_programs import flax_models, others

import jaxgraph
from jaxgraph.driver.timing import Budget, measure

SUITES = {"flax": flax_models.SUITE, "others": others.SUITE}
PROGRAMS = flax_models.SUITE | others.SUITE


def worst_error(got, wanted) -> float:
    """By leaf. A small one counts against the median, since some gradients are all rounding."""
    got, wanted = ([np.float64(x) for x in jax.tree.leaves(each)] for each in (got, wanted))
    floor = 1e-2 * np.median([np.linalg.norm(x) for x in wanted])
    pairs = zip(got, wanted, strict=True)
    return np.max([np.linalg.norm(x - y) / max(np.linalg.norm(y), floor) for x, y in pairs])


def race(name: str) -> float:
    function, arguments = PROGRAMS[name]()
    runs, firsts, results = {}, [], []
    for side, jit in (("theirs", jax.jit), ("ours", jaxgraph.jit)):
        runs[side] = lambda compiled=jit(function): jax.block_until_ready(compiled(*arguments))  # noqa: B008
        start = time.perf_counter()
        results.append(runs[side]())
        firsts.append(time.perf_counter() - start)
    theirs, ours = (timing.median_ms for timing in measure(runs, Budget(ms=600)).values())
    print(
        f"| {name} | {theirs:.3g} | {ours:.3g} | {theirs / ours:.2f}x "
        f"| {firsts[0]:.2f} | {firsts[1]:.2f} | {worst_error(*results[::-1]):.0e} |",
        flush=True,
    )
    return theirs / ours


def main() -> None:
    names = [name for word in sys.argv[1:] or SUITES for name in SUITES.get(word, [word])]
    print("| Program | `jax.jit`, ms | jaxgraph, ms | Speedup | First call, s | Ours, s | Error |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    ratios = list(map(race, names))
    print(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}x, worst {min(ratios):.2f}x")


if __name__ == "__main__":
    main()
