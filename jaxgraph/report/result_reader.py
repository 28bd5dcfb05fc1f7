"""Read a result file back."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

from jaxgraph.driver.status import Status
from jaxgraph.driver.timing.regression import Entry, SavedResults
from jaxgraph.graph import GraphError, deserialize
from jaxgraph.graph.errors import blame

SCHEMA = 1
MAX_SAVED_ROUNDS = 1000
_LARGEST = 1e15
_HINT = "write one with `jaxgraph bench --json FILE`"


def read_results(name: str, variant: str = "fused") -> SavedResults:
    with blame(source=name):
        document = deserialize.read(Path(name))
        if not isinstance(document, dict) or not isinstance(document.get("cases"), list):
            raise GraphError("not a result file: it has no list of cases", hint=_HINT)
        if document.get("schema") != SCHEMA:
            cause = f"its schema is {document.get('schema')!r:.40}, and this version reads {SCHEMA}"
            raise GraphError(cause, hint=_HINT)
        cases = document["cases"]
        entries = tuple(_entry(record, variant, n) for n, record in enumerate(cases))
        environment = _field(document, "environment", dict, "the file") or {}
        facts = {key: str(value) for key, value in environment.items()}
        # Cases may run on another device or machine than the command that wrote the file.
        for key in ("device", "host"):
            if used := sorted({str(record[key]) for record in cases if record.get(key)}):
                facts[f"{key} of the cases"] = ", ".join(used)
        threads = sorted({str(record["threads"]) for record in cases if record.get("threads")})
        if threads and threads != [facts.get("cores")]:
            facts["threads of the cases"] = ", ".join(threads)
        if facts.get("host of the cases") == facts.get("host"):
            facts.pop("host of the cases", None)
        return SavedResults(facts, entries)


def _entry(record: object, variant: str, index: int) -> Entry:
    place = f"case {index}"
    if not isinstance(record, dict) or not isinstance(record.get("case"), str):
        raise GraphError(f"{place} has no name", hint=_HINT)
    own = _field(record, variant, dict, place) or {}
    rounds = _field(own, "rounds_ms", list, place) or []
    if len(rounds) > MAX_SAVED_ROUNDS:
        raise GraphError(f"{place} has more than the limit of {MAX_SAVED_ROUNDS:,} rounds")
    median_ms = own.get("median_ms")
    for ms in rounds if median_ms is None else (median_ms, *rounds):
        if not _is_number(ms) or not 1 / _LARGEST < ms < _LARGEST:
            raise GraphError(f"{place} has a time that is no positive number: {ms!r:.40}")
    status = _field(record, "status", str, place) or Status.PASSED
    if status not in list(Status):  # it would count as a failure, which hides any new one
        hint = f"write one of {', '.join(Status)}"
        raise GraphError(f"{place} has an unknown status: {status!r:.40}", hint=hint)
    return Entry(
        case=record["case"],
        status=status,
        median_ms=median_ms,
        rounds_ms=tuple(rounds),
        kernels=_amount(own, "kernels", place),
        temp_bytes=_amount(own, "temp_bytes", place),
        error=_amount(record, "error", place),
        impl=_field(own, "impl", str, place) or "",
    )


def _field(record: dict[str, Any], key: str, kind: type, place: str) -> Any:
    value = record.get(key)
    if value is not None and not isinstance(value, kind):
        raise GraphError(f"{place} has a bad {key}: {value!r:.40}", hint=_HINT)
    return value


def _amount(record: dict[str, Any], key: str, place: str) -> Any:
    value = record.get(key)
    if value is not None and not (_is_number(value) and 0 <= value <= sys.float_info.max):
        raise GraphError(f"{place} has a bad {key}: {value!r:.40}", hint=_HINT)
    return value


def _is_number(value: object) -> bool:
    return type(value) in (int, float)
