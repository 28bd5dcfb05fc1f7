"""The `jaxgraph` command. A command's module is imported only when it is asked for."""

from __future__ import annotations

import argparse
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from jaxgraph import __version__

# Each is a module here, with `configure(parser)` and `run(args) -> exit code`.
COMMANDS = {
    "bench": "check graphs, then time them unfused, fused by XLA, and fused with our kernels",
    "check": "compare compiled graphs with the float64 reference",
    "benchdnn": "run benchdnn's command lines and batch files, with its output",
    "explain": "show what fused, what that was worth, and where the time goes",
    "run": "run a graph on your own data",
    "convert": "write an ONNX model as a graph file, with its weights beside it",
    "compare": "set two result files side by side, and fail on a slowdown",
    "serve": "serve graphs over HTTP, in the Open Inference Protocol",
}
_SWEEPS = ("bench", "check", "benchdnn")  # these run their cases in worker processes

FAILED, BAD_INPUT, INTERRUPTED, BROKEN_PIPE = 1, 2, 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    command = _overview().parse_args(words[:1]).command
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")

    from jaxgraph.cli.precheck import refusals
    from jaxgraph.driver.environment import own_process
    from jaxgraph.driver.executors.processes import start_ahead
    from jaxgraph.graph import GraphError

    own_process()
    try:
        # Under benchdnn, such a file has a status line and a place in the summary.
        if command in ("bench", "check") and (errors := refusals(words[1:])):
            for refusal in errors:
                print_error(refusal)
            return BAD_INPUT
        if argv is None and command in _SWEEPS:
            start_ahead(f"jaxgraph.cli.{command}")
        try:
            return _run(command, words[1:])
        finally:
            sys.stdout.flush()  # while its failure can still be reported
    except GraphError as error:
        print_error(error)
        return BAD_INPUT
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return INTERRUPTED
    except BrokenPipeError:
        _discard_output()
        return BROKEN_PIPE
    except OSError as error:
        _discard_output()
        print_error(GraphError(error.strerror or str(error), source=str(error.filename or "")))
        return FAILED
    except MemoryError:
        print_error(GraphError("there is not enough memory"))
        return FAILED


def print_error(error: Exception) -> None:
    from jaxgraph.report.text import printable

    print(printable(f"error: {error}", keep="\n"), file=sys.stderr)


def _discard_output() -> None:
    """Python flushes once more at exit, and would report the same failure again."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _run(command: str, words: Sequence[str]) -> int:
    module = import_module(f"jaxgraph.cli.{command}")
    parser = argparse.ArgumentParser(
        prog=f"jaxgraph {command}",
        description=module.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    module.configure(parser)
    if parser.get_default("words") is None:
        args = parser.parse_args(words)
    else:  # the command takes cases, whose options argparse cannot read: their order matters
        args, rest = parser.parse_known_args(words)
        args.words = rest
    code: int = module.run(args)
    return code


def _overview() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="jaxgraph",
        description="A JIT compiler and benchmark for oneDNN Graph JSON.",
        epilog="Start with `jaxgraph bench`. `jaxgraph COMMAND --help` lists a command's options.",
    )
    parser.add_argument("--version", action="version", version=f"jaxgraph {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    return parser
