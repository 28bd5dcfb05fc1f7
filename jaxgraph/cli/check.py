"""Compare each compiled case with the float64 NumPy reference.

With no case, it takes a few shipped ones.
"""

import argparse

from jaxgraph.cli.sweep import DEFAULT_CASES, add_sweep_options, sweep_with_tables
from jaxgraph.driver.benchdnn.commandline import CommandLine


def configure(parser: argparse.ArgumentParser) -> None:
    add_sweep_options(parser)


def run(args: argparse.Namespace) -> int:
    cases = CommandLine({"mode": "C"}).read(args.words, otherwise=DEFAULT_CASES).cases
    return sweep_with_tables("check", args, cases)
