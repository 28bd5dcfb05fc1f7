"""benchdnn's performance rows, from templates in the current and the old syntax."""

from __future__ import annotations

import re

import psutil

from jaxgraph.driver.benchdnn.template import FIELD, OLD_FIELD, OLD_NAMES, is_old, resolve_template
from jaxgraph.driver.cases import Case
from jaxgraph.driver.results import CaseResult

_UNITS = {"": 1.0, "K": 1e3, "M": 1e6, "G": 1e9}
_STAT_NAMES = {"": "", "-": "min_", "0": "avg_", "+": "max_"}


def perf_header(case: Case) -> list[str]:
    template = _template(case)
    names = _pattern(template).sub(
        lambda m: _STAT_NAMES[m["stat"]] + m["unit"] + _name(m), template
    )
    return [f"Template entries: {template}", names]


def perf_row(case: Case, result: CaseResult) -> str:
    def fill(match: re.Match[str]) -> str:
        measured = _measured(result, match["stat"])
        if (name := _name(match)) in measured:
            return f"{measured[name] / _UNITS[match['unit']]:g}"
        text = _identity(case, result).get(name, "")
        return _csv_cell(text) if case.settings.perf_template == "csv" else text

    template = _template(case)
    return _pattern(template).sub(fill, template)


def _csv_cell(text: str) -> str:
    """Quoted only for a comma, so that other names read as they do in benchdnn's rows."""
    return '"' + text.replace('"', '""') + '"' if "," in text else text


def _template(case: Case) -> str:
    return resolve_template(case.settings.perf_template, case.driver)


def _pattern(template: str) -> re.Pattern[str]:
    return OLD_FIELD if is_old(template) else FIELD


def _name(match: re.Match[str]) -> str:
    return OLD_NAMES.get(match["name"], match["name"])


def _measured(result: CaseResult, stat: str) -> dict[str, float]:
    """Times and rates are 0 for a case that was not timed."""
    timing, compile_ms = result.timing(), result.fused.compile_ms if result.fused else 0.0
    ms = {"0": timing.mean_ms, "+": timing.max_ms}.get(stat, timing.min_ms) if timing else 0.0
    runs_per_second = 1e3 / ms if ms else 0.0
    # Python cannot read the cycle counter, so clocks are time at the reported frequency.
    frequency = psutil.cpu_freq() if hasattr(psutil, "cpu_freq") else None
    hertz = frequency.current * 1e6 if frequency and timing else 0.0
    moved_bytes = result.input_bytes + result.output_bytes
    return {
        "time": ms,
        "clocks": ms / 1e3 * hertz,
        "freq": hertz,
        "ops": result.flops,
        "flops": result.flops * runs_per_second,
        "ibytes": result.input_bytes,
        "obytes": result.output_bytes,
        "iobytes": moved_bytes,
        "bw": moved_bytes * runs_per_second,
        "cpdtime": 0.0,  # there is no descriptor to create
        "cptime": compile_ms,
        "ctime": compile_ms,
    }


def _identity(case: Case, result: CaseResult) -> dict[str, str]:
    return {
        **case.labels,
        "prb": " ".join(case.repro),
        "idx": str(case.index),
        "driver": case.driver,
        "engine": case.settings.options.engine,
        "impl": result.fused.impl if result.fused else "",
    }
