"""Results as CSV: a row for each variant of each case."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterator, Sequence
from typing import Any

from jaxgraph.driver.environment import environment
from jaxgraph.driver.results import CaseResult
from jaxgraph.driver.timing import ratio
from jaxgraph.report.result_file import case_record
from jaxgraph.report.text import printable

COLUMNS = (
    *("case", "status", "variant", "median_ms", "min_ms", "mean_ms", "max_ms", "runs"),
    *("speedup", "speedup_low", "speedup_high", "gflops", "gbytes_per_s", "compile_ms"),
    *("partitions", "kernels", "temp_bytes", "impl", "error", "reason", "repro"),
    *("host", "device", "cpu", "jaxgraph", "jaxlib", "widened", "threads"),
)
_FORMULA_STARTS = ("=", "+", "-", "@")


def to_csv(results: Sequence[CaseResult]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(COLUMNS)
    for result in results:
        writer.writerows([_cell(row.get(key)) for key in COLUMNS] for row in _rows(result))
    return text.getvalue()


def _rows(result: CaseResult) -> Iterator[dict[str, Any]]:
    record = case_record(result)
    shared = {**environment(), **record, "speedup": None}
    if not result.variants:
        yield shared
    for name in result.variants:
        row = {**shared, **record[name], "variant": name}
        if name != "fused":
            row["error"] = None  # the others are checked too, but this is the fused program's
        if (unfused := result.timing("unfused")) and (timing := result.timing(name)):
            gain = ratio(unfused.rounds_ms, timing.rounds_ms)
            row["speedup"] = gain.value
            row["speedup_low"], row["speedup_high"] = gain.interval or (None, None)
        yield row


def _cell(value: object) -> object:
    """A spreadsheet would run text that starts like a formula. A leading apostrophe stops that."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
