"""benchdnn's own output, line for line."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Sequence
from typing import TextIO

from jaxgraph.driver.cases import Case
from jaxgraph.driver.results import CaseResult, Status, tally
from jaxgraph.report.perf import perf_header, perf_row
from jaxgraph.report.text import printable
from jaxgraph.report.verbose import verbose_line


class BenchdnnView:
    def __init__(self, out: TextIO, err: TextIO) -> None:
        self._out, self._err = out, err
        self._header: list[str] = []
        self._timed = False

    def started(self, case: Case) -> None:
        if case.settings.verbose >= 1:
            self._print(f"run: {' '.join(case.repro)}")

    def finished(self, case: Case, result: CaseResult) -> None:
        for line in _details(case, result):
            self._print(line)
        if result.failed or case.settings.verbose >= 2:
            self._explain(result.message)
        if result.environment:
            self._explain(f"note: case {result.index} ran on {result.host}")
        for note in result.notes:
            self._explain(f"note: {note}")
        timed = result.timing() is not None
        self._timed |= case.settings.timed
        if not (timed and result.status == Status.EXECUTED):
            self._print(status_line(result))
        if timed:
            if (header := perf_header(case)) != self._header:
                self._header = header
                for line in header:
                    self._print(line)
            self._print(perf_row(case, result))

    def close(self, results: Sequence[CaseResult], elapsed_s: float) -> None:
        self._print(" ".join(f"{name}:{count}" for name, count in tally(results).items()))
        if self._timed:
            timings = [timing for result in results if (timing := result.timing())]
            least, mean = sum(t.min_ms for t in timings), sum(t.mean_ms for t in timings)
            self._print(f"total perf: min(ms):{least:g} avg(ms):{mean:g}")
        phases_ms: Counter[str] = Counter()
        for result in results:
            phases_ms.update(result.phases_ms)
        shares = "".join(
            f" {phase}: {ms / 1e3:.2f}s ({ms / 10 / elapsed_s:.0f}%);"
            for phase, ms in phases_ms.items()
        )
        self._print(f"total: {elapsed_s:.2f}s;{shares}")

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
