"""Checks random JAX programs: `jaxgraph.jit` against `jax.jit`, and both against float64.

    python scripts/differential_jax.py --count 5000
    python scripts/differential_jax.py --first 417 --count 1

Prints a line for each program that fails, then the totals. Exits with 1 if any failed.
"""

import sys
from pathlib import Path

from seeded_runs import run_seeds, seed_parser

import jaxgraph

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from jit_harness import watching_kernels
from random_programs import judge, random_program


def verdict(seed: int) -> tuple[str, str]:
    with watching_kernels() as kernels:
        fault = judge(random_program(seed), jaxgraph.jit).fault
    if fault:
        return "FAILED", fault
    return f"PASSED {'with' if kernels else 'without'} a generated kernel", ""


if __name__ == "__main__":
    args = seed_parser(__doc__, "program").parse_args()
    sys.exit(run_seeds(args, verdict, lambda seed: str(random_program(seed))))
