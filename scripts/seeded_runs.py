"""What the differential tests share: a range of seeds, a line for each failure, and the totals."""

import argparse
from collections import Counter
from collections.abc import Callable

import jax


def seed_parser(description: str, noun: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--count", type=int, default=300, help=f"how many {noun}s (300)")
    parser.add_argument("--first", type=int, default=0, help=f"the first {noun}'s seed (0)")
    return parser


def run_seeds(
    args: argparse.Namespace,
    verdict: Callable[[int], tuple[str, str]],
    report: Callable[[int], str],
) -> int:
    """The exit code. `verdict` gives a status and any complaint; `report` names a seed with one."""
    totals: Counter[str] = Counter()
    for seed in range(args.first, args.first + args.count):
        try:
            status, message = verdict(seed)
        except Exception as error:  # one seed's fault should not end a long run
            status, message = "FAILED", repr(error)
        totals[status] += 1
        if message:
            print(f"seed {seed}: {report(seed)}\n{message}\n", flush=True)
        if seed % 100 == 0:
            jax.clear_caches()
    print(", ".join(f"{count} {status}" for status, count in totals.most_common()))
    return int("FAILED" in totals)
