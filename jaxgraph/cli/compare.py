"""Set two result files side by side. Exit with 1 if a case got slower, stopped passing or is gone.

`jaxgraph bench --json FILE` writes them.
"""

import argparse
import math
import sys

from jaxgraph.cli import FAILED
from jaxgraph.driver.timing.regression import Judgement, compare_results, environment_changes
from jaxgraph.graph import GraphError
from jaxgraph.report.changes import print_changes
from jaxgraph.report.result_reader import read_results
from jaxgraph.report.text import counted, make_console


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", metavar="OLD.json")
    parser.add_argument("new", metavar="NEW.json")
    parser.add_argument(
        "--threshold",
        type=percentage,
        default="10",
        metavar="PERCENT",
        help="how much slower a case may get, such as 5 or 5%% (10)",
    )
    parser.add_argument(
        "--variant",
        choices=("fused", "unfused", "xla"),
        default="fused",
        help="the program to compare (fused)",
    )
    parser.add_argument(
        "--allow-missing",
        action="store_true",
        help="do not fail if NEW.json lacks cases or times that OLD.json has",
    )


def percentage(text: str) -> float:
    value = float(text.strip().removesuffix("%"))
    if not 0 <= value < math.inf:
        raise ValueError(text)
    return value / 100


def run(args: argparse.Namespace) -> int:
    old, new = (read_results(name, args.variant) for name in (args.old, args.new))
    changes = compare_results(old, new, args.threshold)
    if all(change.outcome in (Judgement.ADDED, Judgement.REMOVED) for change in changes):
        raise GraphError(
            f"{args.old} and {args.new} have no case in common",
            hint="cases pair up by name, so run the same command from the same folder",
        )
    print_changes(make_console(sys.stdout), changes, environment_changes(old, new), args.threshold)
    if not args.allow_missing and (missing := sum(change.is_missing for change in changes)):
        print(f"FAILED: {counted(missing, 'case')} gone or no longer timed; see --allow-missing")
        return FAILED
    return FAILED if any(change.is_regression for change in changes) else 0
