"""What `bench`, `check` and `benchdnn` share: send cases to an executor, and results to views."""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, nullcontext, redirect_stdout
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Protocol, TextIO

from jaxgraph.cli import BAD_INPUT, FAILED
from jaxgraph.cli.devices import cpu_devices_needed, provide_cpu_devices
from jaxgraph.cli.options import add_case_options
from jaxgraph.driver.bench.runner import run_case
from jaxgraph.driver.cases import Case
from jaxgraph.driver.executors.workers import Executor, InProcess, Workers
from jaxgraph.driver.results import CaseResult
from jaxgraph.frontend import cases_folder
from jaxgraph.graph import GraphError
from jaxgraph.report.csv_file import to_csv
from jaxgraph.report.files import require_writable, write_output
from jaxgraph.report.listeners import listen_as_environment_asks
from jaxgraph.report.result_file import ResultFile
from jaxgraph.report.tables import TableView
from jaxgraph.report.text import make_console, printable

DEFAULT_CASES = [f"--batch={cases_folder() / 'bench_default'}"]
MAX_JOBS = 1024

Reports = Mapping[str, Callable[[Sequence[CaseResult]], str]]  # what to write, by file name


class ResultView(Protocol):
    """Shows results as they come."""

    def started(self, case: Case) -> None: ...

    def finished(self, case: Case, result: CaseResult) -> None: ...

    def close(self, results: Sequence[CaseResult], elapsed_s: float) -> None: ...


def add_sweep_options(parser: argparse.ArgumentParser) -> None:
    add_case_options(parser)
    parser.add_argument("--json", metavar="FILE", help="save the results; - is standard output")
    parser.add_argument("--csv", metavar="FILE", help="save them as a row for each variant")
    parser.add_argument(
        "--jobs",
        type=int,
        default=1,
        metavar="N",
        help="worker processes for checks; timings always run alone; 0 runs in this process (1)",
    )
    parser.add_argument(
        "--scheduler",
        metavar="ADDRESS",
        help="send the cases to this Dask cluster instead, such as tcp://HOST:8786",
    )
    parser.add_argument(
        "--timeout",
        type=float,
        default=900,
        metavar="SECONDS",
        help="fail a case that takes longer; 0 is no limit (900)",
    )


def text_stream(args: argparse.Namespace) -> TextIO:
    return sys.stderr if "-" in _outputs(args).values() else sys.stdout


def _outputs(args: argparse.Namespace) -> dict[str, str | None]:
    return {f"--{name}": vars(args).get(name) for name in ("json", "csv", "html")}


def sweep(
    args: argparse.Namespace,
    cases: Sequence[Case],
    display: ResultView,
    reports: Reports | None = None,
) -> list[CaseResult]:
    """`display` gets the results in the order of the cases. `reports` are written at the end."""
    require_writable(_outputs(args))
    reports = {**(reports or {}), **({args.csv: to_csv} if args.csv else {})}
    result_file = ResultFile(args.json) if args.json else None
    executor, start = make_executor(args), time.monotonic()
    task = partial(
        run_listening,
        cpu_devices=cpu_devices_needed(cases),
        stdout_taken=text_stream(args) is sys.stderr,
    )
    done: dict[int, CaseResult] = {}
    shown = 0

    def announced() -> Iterator[Case]:
        for case in cases:
            display.started(case)
            saved = result_file or reports  # they hold compile times
            yield replace(case, settings=case.settings.without_disk_cache()) if saved else case

    try:
        with closing(executor.run(task, announced())) as results:
            for result in results:
                done[result.index] = result
                if result_file:
                    result_file.add(result)
                while shown in done:
                    shown += 1
                    display.finished(cases[shown - 1], done[shown - 1])
    finally:  # after Ctrl-C too
        ordered = [done[index] for index in sorted(done)]
        with ExitStack() as last:  # in reverse, and each even if another cannot be written
            last.callback(display.close, ordered, time.monotonic() - start)
            for result in reversed(ordered[shown:]):
                last.callback(display.finished, cases[result.index], result)
            for name, render in reports.items():
                last.callback(write_output, name, render(ordered))
            if result_file:
                last.callback(result_file.save)
    return ordered


def no_case_left() -> GraphError:
    hint = r"see the batch file, and --match, which reads its pattern as grep does: a\|b"
    return GraphError("there is no case to run", hint=hint)


def sweep_with_tables(
    command: str, args: argparse.Namespace, cases: Sequence[Case], reports: Reports | None = None
) -> int:
    if not cases:
        raise no_case_left()
    display = TableView(make_console(text_stream(args)), command, len(cases))
    failures = [result for result in sweep(args, cases, display, reports) if result.failed]
    if any(result.bad_input for result in failures):
        return BAD_INPUT
    return FAILED if failures else 0


def make_executor(args: argparse.Namespace) -> Executor:
    if not 0 <= args.jobs <= MAX_JOBS:
        raise GraphError(f"{args.jobs} is not between 0 and {MAX_JOBS}", source="--jobs")
    if args.scheduler is not None:
        return _cluster(args)
    return Workers(args.jobs, args.timeout) if args.jobs else InProcess()


def _cluster(args: argparse.Namespace) -> Executor:
    if not args.scheduler.strip():
        raise GraphError("the address is empty", source="--scheduler")
    if args.jobs != 1:
        raise GraphError(
            "it has no effect on a cluster", hint="start more workers", source="--jobs"
        )
    if not find_spec("distributed"):
        hint = "pip install 'jaxgraph[cluster]'"
        raise GraphError("Dask is not installed", hint=hint, source="--scheduler")
    from jaxgraph.driver.executors.cluster import Cluster

    def notify(message: str) -> None:
        print(f"note: {printable(message)}", file=sys.stderr)

    return Cluster(args.scheduler.strip(), args.timeout, notify)


def run_listening(case: Case, cpu_devices: int, stdout_taken: bool = False) -> CaseResult:
    """The task that executors run."""
    provide_cpu_devices(cpu_devices)
    listen_as_environment_asks()
    with redirect_stdout(sys.stderr) if stdout_taken else nullcontext():  # for verbose lines
        return run_case(case)
