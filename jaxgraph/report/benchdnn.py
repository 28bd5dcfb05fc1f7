"""benchdnn's own output, line for line."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Collection, Sequence
from typing import TextIO

from jaxgraph.driver.cases import Case
from jaxgraph.driver.results import CaseResult, tally
from jaxgraph.driver.status import Status
from jaxgraph.report.benchdnn_summary import summary_blocks, total_line
from jaxgraph.report.perf import perf_header, perf_row
from jaxgraph.report.text import printable
from jaxgraph.report.verbose import verbose_line

_NOT_RUN = {
    *(Status.LISTED, Status.INITIALIZED, Status.SKIPPED),
    *(Status.UNIMPLEMENTED, Status.INVALID_ARGUMENTS, Status.UNTESTED_FAILED),
}


class BenchdnnView:
    def __init__(self, out: TextIO, err: TextIO, blocks: Collection[str]) -> None:
        """`blocks` names the parts of the summary, as `--summary` does."""
        self._out, self._err, self._blocks = out, err, blocks
        self._header: list[str] = []
        self._modes: set[str] = set()
        self._timed = False
        self._implementations: Counter[str] = Counter()
        self._failures: list[str] = []

    def started(self, case: Case) -> None:
        if case.settings.verbose >= 1:
            step = "run" if case.driver == "graph" else "create"
            self._print(f"{step}: {' '.join(case.repro)}")

    def finished(self, case: Case, result: CaseResult) -> None:
        if case.settings.verbose >= 1 and case.driver != "graph":
            step = "run (just report, no exec)" if result.status in _NOT_RUN else "run"
            self._print(f"{step}: {' '.join(case.repro)}")
        for line in _details(case, result):
            self._print(line)
        if result.failed or case.settings.verbose >= 2:
            self._explain(result.message)
        if result.environment:
            self._explain(f"note: case {result.index} ran on {result.host}")
        for note in result.notes:
            self._explain(f"note: {note}")
        self._modes.add(case.settings.mode)
        self._timed |= case.settings.timed
        if result.fused and case.driver != "graph":
            self._implementations[result.fused.impl] += 1
        if result.failed and case.settings.checked:
            self._failures.append(status_line(result))
        if not (case.settings.timed and result.status == Status.EXECUTED):
            self._print(status_line(result))
        if case.settings.timed:
            if (header := perf_header(case)) != self._header:
                self._header = header
                for line in header:
                    self._print(line)
            self._print(perf_row(case, result))

    def close(self, results: Sequence[CaseResult], elapsed_s: float) -> None:
        for line in summary_blocks(self._blocks, self._implementations, self._failures):
            self._print(line)
        self._print(" ".join(f"{name}:{count}" for name, count in tally(results).items()))
        if self._timed:
            timings = [timing for result in results if (timing := result.timing())]
            least, mean = sum(t.min_ms for t in timings), sum(t.mean_ms for t in timings)
            self._print(f"total perf: min(ms):{least:g} avg(ms):{mean:g}")
        self._print(total_line(results, self._modes, elapsed_s))

    def _print(self, line: str) -> None:
        print(printable(line, keep="\t"), file=self._out, flush=True)

    def _explain(self, message: str) -> None:
        """On standard error, where it cannot pass for one of benchdnn's lines."""
        if message:
            print(printable(message, keep="\n"), file=self._err, flush=True)


def status_line(result: CaseResult) -> str:
    reason = f" ({result.reason})" if result.reason else ""
    errors = f" (errors:{result.mismatches} total:{result.compared})" if result.mismatches else ""
    outcome = f"{result.index}:{result.status}{reason}{errors}"
    return f"{outcome} ({result.elapsed_ms:.0f} ms) __REPRO: {' '.join(result.repro)}"


def _details(case: Case, result: CaseResult) -> list[str]:
    verbose, lines = case.settings.verbose, []
    if verbose >= 1 and result.inputs:
        shapes = " ".join(f"{tensor_id}:{kind}" for tensor_id, kind in result.inputs.items())
        lines.append(f"[INFO] Graph input tensor ids and shapes: {shapes}")
    if verbose >= 1 and (fused := result.fused):
        counts = f"partitions: {fused.partitions} kernels: {fused.kernels}"
        lines.append(f"[INFO] {counts} implementation: {fused.impl}")
    if verbose >= 1 and result.widened:
        lines.append(f"[INFO] {result.widening}")
    if verbose >= 3:
        lines += [verbose_line(event) for event in result.events]
    if verbose >= 6 and result.compared:
        lines.append(
            f"[COMPARE_STATS]: errors:{result.mismatches} total:{result.compared} "
            f"relative_l2:{result.error}"
        )
    if result.document:
        lines.append(f"[INFO] Rewritten graph: {json.dumps(result.document)}")
    return lines
