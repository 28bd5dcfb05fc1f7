"""Run benchdnn's graph, conv and deconv command lines, with its defaults, output and exit codes.

Words are read left to right: an option holds for the cases after it.
"""

import argparse
import sys

from jaxgraph.cli import BAD_INPUT, FAILED, print_error
from jaxgraph.cli.sweep import add_sweep_options, no_case_left, sweep, text_stream
from jaxgraph.driver.benchdnn.commandline import CommandLine, UnknownOption
from jaxgraph.driver.benchdnn.knobs import parse_summary
from jaxgraph.graph import GraphError
from jaxgraph.report.benchdnn import BenchdnnView
from jaxgraph.report.text import printable

DEFAULTS = {"mode": "C", "expected-n-partitions": "1", "fit-scales": "true"}


def configure(parser: argparse.ArgumentParser) -> None:
    add_sweep_options(parser)


def run(args: argparse.Namespace) -> int:
    try:
        line = CommandLine(DEFAULTS).read(args.words, strict_order=True)
    except GraphError as error:
        print_error(error)
        return BAD_INPUT if isinstance(error, UnknownOption) else FAILED
    if not line.names_cases:
        raise GraphError("there is no case to run", hint="give --case, --batch or a descriptor")
    if not line.cases:
        print_error(no_case_left())
        return FAILED
    if line.ignored:
        ignored = printable(" ".join(line.ignored))
        print(f"note: no case follows, so this has no effect: {ignored}", file=sys.stderr)
    view = BenchdnnView(text_stream(args), sys.stderr, parse_summary(line.summary))
    results = sweep(args, line.cases, view)
    if line.saw_unknown_option:
        return BAD_INPUT
    return FAILED if any(result.failed for result in results) else 0
