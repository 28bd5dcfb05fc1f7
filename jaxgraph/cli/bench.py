"""Check each case, then time it unfused, fused by XLA alone, and fused with generated kernels.

With no case, it takes a few shipped ones.
"""

import argparse
from dataclasses import replace

from jaxgraph.cli.sweep import DEFAULT_CASES, add_sweep_options, sweep_with_tables
from jaxgraph.driver.benchdnn.commandline import CommandLine
from jaxgraph.report.explain.page import bench_page


def configure(parser: argparse.ArgumentParser) -> None:
    add_sweep_options(parser)
    parser.add_argument("--html", metavar="FILE", help="also profile each case, and write a page")


def run(args: argparse.Namespace) -> int:
    given = CommandLine({"mode": "CP"}).read(args.words, otherwise=DEFAULT_CASES).cases
    cases = [
        replace(case, settings=replace(case.settings, baselines=True, explained=bool(args.html)))
        for case in given
    ]
    return sweep_with_tables("bench", args, cases, {args.html: bench_page} if args.html else {})
