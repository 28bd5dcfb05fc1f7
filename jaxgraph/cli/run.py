"""Run a graph on your own data, and summarise or save its outputs.

A KEY is a tensor's id or name. Tensor files are .npy, .npz, .safetensors, or plain text numbers.
"""

from __future__ import annotations

import argparse
import math
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn, TextIO

from jaxgraph.cli import BAD_INPUT, FAILED, print_error
from jaxgraph.cli.options import add_case_options, one_case
from jaxgraph.driver.benchdnn.batch import python_file
from jaxgraph.driver.explain.explanation import explain_bound
from jaxgraph.driver.run.given import graph_for
from jaxgraph.driver.run.inputs import Sources
from jaxgraph.driver.run.session import RunOutcome, RunRequest, Session
from jaxgraph.driver.run.table import read_rows
from jaxgraph.graph import GraphError
from jaxgraph.report import outputs
from jaxgraph.report.explain.dot import check_dot_target, to_dot, write_dot
from jaxgraph.report.explain.tree import profile_block
from jaxgraph.report.files import require_writable
from jaxgraph.report.listeners import listen_as_environment_asks
from jaxgraph.report.text import counted, make_console, printable

MAX_THREADS = 32

_FLAGS = {
    "--random": "fill the inputs that have no file, from --seed",
    "--convert": "let floats be rounded to an input's narrower type",
    "--quantize-input": "quantize float data with the scales of the op that dequantizes it",
    "--fp16-turbo": "run f32 layers in f16",
    "--print-intermediate": "summarise the result of every op",
    "--profile": "time each kernel, as explain does",
}


def configure(parser: argparse.ArgumentParser) -> None:
    add_case_options(parser)
    _add_run_options(parser)
    parser.add_argument("--test-cases", metavar="FILE.csv", help="one run for each row")
    parser.add_argument("--concurrent", action="store_true", help="run those rows in threads")


def run(args: argparse.Namespace) -> int:
    listen_as_environment_asks()
    if args.concurrent and not args.test_cases:
        raise GraphError("--concurrent needs --test-cases")
    jobs = list(_rows(args)) if args.test_cases else [_Job.of(args, "")]
    require_writable({option: name for job in jobs for option, name in job.files.items()})
    stdout, is_taken = sys.stdout, any(job.args.dot == "-" for job in jobs)
    with redirect_stdout(sys.stderr if is_taken else stdout):  # all text, verbose lines included
        return _run_all(jobs, args, stdout)


def _run_all(jobs: Sequence[_Job], args: argparse.Namespace, stdout: TextIO) -> int:
    session, code, finished = Session(), 0, 0
    for job, result in zip(jobs, _results(jobs, session, args.concurrent), strict=True):
        code, finished = max(code, job.report(result, stdout)), finished + 1
        if code and not args.concurrent:
            break
    if args.test_cases:
        runs = f"{finished} of {counted(len(jobs), 'run')}"
        print(f"{runs}, {counted(session.compiles, 'compile')}: {'FAILED' if code else 'passed'}")
    return code


def _add_run_options(parser: argparse.ArgumentParser) -> None:
    def repeated(*names: str, metavar: str, help: str) -> None:
        parser.add_argument(*names, action="append", default=[], metavar=metavar, help=help)

    add = parser.add_argument
    repeated("-i", "--input", metavar="[KEY=]FILE", help="an input, or an archive of several")
    repeated("-o", "--output", metavar="[KEY=]FILE", help="save an output, or all in an archive")
    repeated("--mean", metavar="[KEY=]FILE|V,V,V", help="subtract an image, or a value per channel")
    for name, text in _FLAGS.items():
        add(name, action="store_true", help=text)
    add("--values", type=int, default=8, metavar="N", help="elements to print; 0 is all (8)")
    add("--threshold-time", type=milliseconds, default=0, metavar="MS", help="fail if slower")
    add("--dot", metavar="FILE", help="write Graphviz records; FILE.svg or FILE.png draws them")


def milliseconds(text: str) -> float:
    if not 0 <= (value := float(text)) < math.inf:
        raise ValueError(text)
    return value


@dataclass(frozen=True)
class _Job:
    """One run, with all that can be checked before any of them starts."""

    row: str
    args: argparse.Namespace
    request: RunRequest
    targets: Sequence[outputs.OutputFile]

    @classmethod
    def of(cls, args: argparse.Namespace, row: str) -> _Job:
        if args.dot:
            check_dot_target(Path(args.dot))
        case, notes = one_case(args), list[str]()
        graph = graph_for(case, args.input, notes)
        targets = outputs.targets(graph, args.output)
        saved = (tensor for target in targets for tensor in target.tensors)
        request = RunRequest(
            case,
            replace(graph, outputs=tuple(dict.fromkeys([*graph.outputs, *saved]))),
            Sources(args.input, args.mean, args.random, args.convert, args.quantize_input),
            fp16=args.fp16_turbo,
            intermediates=args.print_intermediate,
            threshold_ms=args.threshold_time,
            notes=notes,
        )
        return cls(row, args, request, targets)

    @property
    def files(self) -> dict[str, str | None]:
        """What it will write, by a description of the option."""
        place = f" of {self.row}" if self.row else ""
        saved = {f"--output {n}{place}": str(t.path) for n, t in enumerate(self.targets, 1)}
        return {**saved, f"--dot{place}": self.args.dot}

    def execute(self, session: Session) -> RunOutcome | GraphError:
        try:
            outcome = session.run(self.request)
            for target in self.targets:
                target.write(outcome.outputs)
        except GraphError as error:
            return _in_row(error, self.row)
        return outcome

    def report(self, result: RunOutcome | GraphError, stdout: TextIO) -> int:
        if isinstance(result, GraphError):
            print_error(result)
            return BAD_INPUT
        case, args = self.request.case, self.args
        heading = [f"{self.row}: {case.name}"] if self.row else []
        written = (f"wrote {target.path}" for target in self.targets)
        for line in (*heading, *outputs.describe(result, max(args.values, 0)), *written):
            print(printable(line))
        if args.profile or args.dot:
            budget = case.settings.budget if args.profile else None
            explanation = explain_bound(result.bound, case.name, budget)
            if args.profile:
                make_console(sys.stdout).print(profile_block(explanation))
            if args.dot == "-":
                stdout.write(to_dot(explanation))
            elif args.dot:
                write_dot(explanation, Path(args.dot))
        return FAILED if result.too_slow else 0


def _results(
    jobs: Sequence[_Job], session: Session, concurrent: bool
) -> Iterator[RunOutcome | GraphError]:
    """Concurrent rows are reported once all have run, so that none disturbs a profile."""
    if not concurrent:
        return (job.execute(session) for job in jobs)
    with ThreadPoolExecutor(min(len(jobs), MAX_THREADS)) as pool:
        return iter(list(pool.map(lambda job: job.execute(session), jobs)))


class _RowParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise GraphError(message)


def _rows(common: argparse.Namespace) -> Iterator[_Job]:
    """Options on the command line hold for every row."""
    parser = _RowParser(add_help=False, allow_abbrev=False)
    _add_run_options(parser)
    for line, words in read_rows(Path(common.test_cases), [*_FLAGS, "--no-winograd"]):
        row = f"{common.test_cases}:{line}"
        try:
            if any(word.partition("=")[0] == "--plugin" for word in words):
                raise GraphError("a table cannot run code", hint="put --plugin on the command line")
            args, rest = parser.parse_known_args(words, argparse.Namespace(**vars(common)))
            if any(python_file(word) for word in rest):
                hint = "put FILE.py:NAME on the command line"
                raise GraphError("a table cannot run code", hint=hint)
            args.words = [*common.words, *rest]
            yield _Job.of(args, row)
        except GraphError as error:
            raise _in_row(error, row) from None


def _in_row(error: GraphError, row: str) -> GraphError:
    error.source = ": ".join(filter(None, [row, error.source]))
    return error
