"""The output of `compare`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from jaxgraph.driver.timing import Ratio
from jaxgraph.driver.timing.regression import Change, Entry, Judgement
from jaxgraph.driver.timing.rounds import CONFIDENCE
from jaxgraph.report.text import counted, figure, printable, size

_VERSIONS = ("jaxgraph", "jax", "jaxlib", "llvmlite", "numpy", "python")
_STYLES = {
    Judgement.SLOWER: "bold red",
    Judgement.BROKEN: "bold red",
    Judgement.FASTER: "green",
    Judgement.FIXED: "green",
    Judgement.UNCHANGED: "",
}
_HEADINGS = ("old ms", "new ms", f"change ({CONFIDENCE:.0%} CI)", "kernels", "memory", "error")


def print_changes(
    console: Console,
    changes: Sequence[Change],
    environment: Mapping[str, tuple[str, str]],
    threshold: float,
) -> None:
    for line in _environment_lines(environment):
        console.print(printable(line), style="yellow", soft_wrap=True)
    table = Table(box=None, padding=(0, 0, 0, 2), pad_edge=False, header_style="cyan")
    table.add_column("case", overflow="fold")
    for heading in _HEADINGS:
        table.add_column(heading, justify="right", overflow="fold")
    table.add_column("verdict", no_wrap=True)
    for change in changes:
        table.add_row(*map(Text, _cells(change)), style=_STYLES.get(change.outcome, "yellow"))
    console.print(table)
    for change in changes:
        for remark in _remarks(change):
            console.print(printable(f"{change.case}: {remark}"), soft_wrap=True)
    counts = Counter(change.outcome for change in changes)
    tally = ", ".join(f"{counts[outcome]} {outcome}" for outcome in Judgement if counts[outcome])
    total = f"{counted(len(changes), 'case')} at a threshold of {threshold * 100:g}%"
    console.print(f"{total}: {tally}", style="bold", soft_wrap=True)


def _environment_lines(changes: Mapping[str, tuple[str, str]]) -> Iterator[str]:
    for title, is_version in (("the machines differ", False), ("the versions differ", True)):
        differences = [
            f"{key} {old} -> {new}"
            for key, (old, new) in changes.items()
            if (key in _VERSIONS) == is_version
        ]
        if differences:
            yield f"{title}: {'; '.join(differences)}"


def _cells(change: Change) -> tuple[str, ...]:
    old, new = (entry or Entry(change.case, "") for entry in (change.old, change.new))
    return (
        printable(change.case),
        *(figure(entry.median_ms) if entry.median_ms else "" for entry in (old, new)),
        _percent(change.time) if change.time else "",
        _pair(old.kernels, new.kernels, str),
        _pair(old.temp_bytes, new.temp_bytes, size),
        _pair(old.error, new.error, "{:.1e}".format),
        change.outcome,
    )


def _percent(time: Ratio) -> str:
    text = f"{time.value - 1:+.1%}"
    if time.interval:
        text += f" ({time.interval[0] - 1:+.0%} to {time.interval[1] - 1:+.0%})"
    return text


def _pair(old: float | None, new: float | None, show: Callable[[float], str]) -> str:
    return " -> ".join(dict.fromkeys(show(value) for value in (old, new) if value is not None))


def _remarks(change: Change) -> Iterator[str]:
    old, new = change.old, change.new
    if old is None or new is None:
        return
    if old.status != new.status:
        yield f"{old.status} -> {new.status}"
    if old.impl and new.impl and old.impl != new.impl:
        yield f"{old.impl} -> {new.impl}"
    if change.doubt:
        yield f"{change.doubt}; time it for longer, or on a quieter machine"
    if change.time and change.time.interval is None:
        yield "too few rounds for an interval, so the medians alone decide"
