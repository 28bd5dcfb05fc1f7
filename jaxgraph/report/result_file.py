"""Result files: JSON with a schema number, the environment, and one record for each case."""

from __future__ import annotations

import json
import math
import shlex
import time
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from jaxgraph.driver.environment import environment
from jaxgraph.driver.results import CaseResult, Variant
from jaxgraph.graph.files import is_stream
from jaxgraph.report.files import write_output
from jaxgraph.report.result_reader import SCHEMA

_SHARE_FOR_SAVING = 0.5  # of the time that a sweep takes
_PLAIN_FIELDS = (
    *("reason", "message", "notes", "host", "device", "elapsed_ms", "ops", "wildcards", "flops"),
    *("input_bytes", "output_bytes", "compared", "mismatches", "widened", "threads"),
)


def case_record(result: CaseResult) -> dict[str, Any]:
    record: dict[str, Any] = {
        "case": result.case,
        "index": result.index,
        "status": result.status,
        "repro": shlex.join(result.repro),
        **{name: getattr(result, name) for name in _PLAIN_FIELDS},
        "error": result.error if result.error is None or math.isfinite(result.error) else None,
    }
    for name, key in (("unfused", "speedup"), ("xla", "speedup_over_xla")):
        if gain := result.gain_over(name):
            record[key] = gain.value
            record[f"{key}_interval"] = gain.interval
            record[f"{key}_within_noise"] = gain.within_noise
    if result.environment:
        record["environment"] = result.environment
    if result.dispatch_ms is not None:
        record["dispatch_ms"] = result.dispatch_ms
    return record | {name: _variant_record(result, v) for name, v in result.variants.items()}


class ResultFile:
    """Saves as the cases come in, so that the file is valid and current however the run ends."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._records: dict[int, str] = {}
        self._started = datetime.now(UTC).isoformat(timespec="seconds")
        self._incremental = name != "-" and not is_stream(Path(name))
        self._next_save = 0.0

    def add(self, result: CaseResult) -> None:
        self._records[result.index] = json.dumps(case_record(result))
        # Each save rewrites all, so a flood of quick cases is saved in batches.
        if self._incremental and (start := time.monotonic()) >= self._next_save:
            self.save()
            self._next_save = start + (time.monotonic() - start) / _SHARE_FOR_SAVING

    def save(self) -> None:
        head = {"schema": SCHEMA, "environment": environment(), "started": self._started}
        cases = ",\n".join(self._records[index] for index in sorted(self._records))
        text = f'{json.dumps(head)[:-1]}, "cases": [\n{cases}\n]}}\n'
        write_output(self._name, text)


def _variant_record(result: CaseResult, variant: Variant) -> dict[str, Any]:
    record = asdict(variant)
    timing = record.pop("timing")
    if timing is None:
        return record
    seconds = timing["median_ms"] / 1e3
    rates = {
        "gflops": result.flops / seconds / 1e9,
        "gbytes_per_s": (result.input_bytes + result.output_bytes) / seconds / 1e9,
    }
    return {**timing, **record, **rates}
