"""The output of `bench` and `check`: rich on a terminal, plain text in a pipe."""

from __future__ import annotations

import shlex
import statistics
from collections.abc import Sequence

from rich.console import Console
from rich.padding import Padding
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

from jaxgraph.driver.cases import Case
from jaxgraph.driver.results import CaseResult, tally
from jaxgraph.driver.status import Status
from jaxgraph.driver.timing import Ratio, ratio
from jaxgraph.driver.timing.rounds import CONFIDENCE
from jaxgraph.report.text import counted, figure, printable
from jaxgraph.report.verbose import verbose_block, verbose_line

_ROWS = ("unfused", "xla", "fused")
_HEADINGS = (
    *("time ms", f"speedup ({CONFIDENCE:.0%} CI)", "partitions", "kernels", "compile ms"),
    *("GFLOP/s", "GB/s"),
)
_UNSTEADY = 0.2
_CAUTIONS = (Status.SKIPPED, Status.MISTRUSTED, Status.UNIMPLEMENTED)


class TableView:
    def __init__(self, console: Console, command: str, total: int) -> None:
        self._console, self._command = console, command
        name = Column(no_wrap=True, overflow="ellipsis", max_width=max(console.width - 50, 10))
        self._progress = Progress(
            BarColumn(bar_width=20),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.description}", markup=False, table_column=name),
            console=console,
            transient=True,
            refresh_per_second=1,  # drawing competes with the timings for a core
            disable=not console.is_terminal,
        )
        self._task = self._progress.add_task("", total=total)

    def started(self, case: Case) -> None:
        self._progress.update(self._task, description=printable(case.name))
        self._progress.start()

    def finished(self, case: Case, result: CaseResult) -> None:
        self._progress.advance(self._task)
        self._console.print(headline(result), soft_wrap=True)
        if case.settings.verbose:
            self._show_details(result)
        if result.timing():
            self._console.print(Padding.indent(timing_table(result), 2))
        lines = [*remarks(result), *result.message.splitlines()]
        if result.failed and not result.bad_input:
            lines.append(f"repeat: jaxgraph {self._command} {shlex.join(result.repro)}")
        for line in lines:
            self._console.print(f"  {printable(line)}", soft_wrap=True)
        if result.timing():
            self._console.print()

    def close(self, results: Sequence[CaseResult], elapsed_s: float) -> None:
        if self._console.is_terminal:
            self._progress.stop()
        self._console.print(summary(results, elapsed_s), style="bold", soft_wrap=True)

    def _show_details(self, result: CaseResult) -> None:
        for tensor_id, tensor_type in result.inputs.items():
            self._console.print(f"  input {tensor_id}: {tensor_type}")
        if result.fused:
            self._console.print(f"  partitions: {result.fused.partitions}")
        for event in result.events:
            if self._console.is_terminal:
                self._console.print(verbose_block(event))
            else:
                self._console.print(verbose_line(event), soft_wrap=True)


def headline(result: CaseResult) -> Text:
    colour = "red" if result.failed else "yellow" if result.status in _CAUTIONS else "green"
    facts = [result.reason]
    if result.ops:
        facts.append(counted(result.ops, "op"))
    if result.wildcards:
        facts.append(f"{counted(result.wildcards, 'wildcard')} dropped")
    if result.fused:
        facts.append(result.fused.impl)
    if result.error is not None:
        facts.append(f"error {result.error:.1e}" if result.error else "exact")
    if result.environment:
        facts.append(f"on {printable(result.host)}")
    return Text.assemble(
        (result.status, f"bold {colour}"),
        (f" {printable(result.case)}", "bold"),
        (f"  ({', '.join(filter(None, facts))})" if any(facts) else "", "dim"),
    )


def timing_table(result: CaseResult) -> Table:
    """It fits 80 columns. On fewer, a figure is folded and never cut short."""
    table = Table(box=None, padding=(0, 0, 0, 1), pad_edge=False, header_style="cyan")
    table.add_column("", no_wrap=True)
    for heading in _HEADINGS:
        table.add_column(heading, justify="right", overflow="fold")
    baseline = result.timing("unfused")
    for name in dict.fromkeys([*_ROWS, *result.variants]):
        if (timing := result.timing(name)) is None:
            continue
        variant, seconds = result.variants[name], timing.median_ms / 1e3
        compared = baseline is not None and name != "unfused"
        table.add_row(
            printable(name),
            figure(timing.median_ms),
            _gain(ratio(baseline.rounds_ms, timing.rounds_ms)) if baseline and compared else "",
            str(variant.partitions),
            str(variant.kernels),
            f"{variant.compile_ms:,.0f}",
            figure(result.flops / seconds / 1e9),
            figure((result.input_bytes + result.output_bytes) / seconds / 1e9),
            style="bold" if name == "fused" else "",
        )
    return table


def remarks(result: CaseResult) -> list[str]:
    """What a reader needs beside the table to judge it."""
    lines = []
    if result.fused and (count := result.fused.transfers):
        line = (
            f"{counted(count, 'transfer')} between devices: {result.fused.transfer_bytes:,} bytes"
        )
        ms = result.fused.transfer_ms
        lines.append(line if ms is None else f"{line}, {figure(ms)} ms of the fused time")
    if (unfused := result.timing("unfused")) and result.dispatch_ms is not None:
        share = min(1.0, result.dispatch_ms / unfused.median_ms)
        lines.append(f"dispatch alone: {figure(result.dispatch_ms)} ms, {share:.1%} of unfused")
    for name in result.variants:
        if name != "fused" and (gain := result.gain_over(name)) and gain.within_noise:
            verdict = "is within noise" if gain.interval else "needs more runs to judge"
            lines.append(f"the difference between fused and {name} {verdict}")
    if (fused := result.timing()) and fused.spread > _UNSTEADY:
        lines.append(f"the rounds vary by {fused.spread:.0%}: something else may be running")
    if result.widened:
        lines.append(result.widening)
    return lines + [f"note: {note}" for note in result.notes]


def summary(results: Sequence[CaseResult], elapsed_s: float) -> str:
    counts = tally(results)
    counts["invalid_arguments"] = 0  # they are among the failed
    total = counted(counts.pop("tests"), "case")
    shown = [f"{n} {name}" for name, n in counts.items() if n or name in ("passed", "failed")]
    text = f"{total} in {elapsed_s:.1f} s: {', '.join(shown)}"
    means = [
        f"{statistics.geometric_mean(gains):.2f}x over {name}"
        for name in ("unfused", "xla")
        if len(gains := [g.value for result in results if (g := result.gain_over(name))]) > 1
    ]
    return f"{text}\ngeometric mean speedup: {', '.join(means)}" if means else text


def _gain(gain: Ratio) -> str:
    if gain.interval is None:
        return f"{gain.value:.2f}x"
    return f"{gain.value:.2f}x ({gain.interval[0]:.2f}-{gain.interval[1]:.2f})"
