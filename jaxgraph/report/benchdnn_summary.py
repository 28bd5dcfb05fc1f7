"""The blocks and the line of times that end benchdnn's output."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from jaxgraph.driver.results import CaseResult

_MAX_FAILURES = 10
_IMPLEMENTATIONS_TITLE = "Implementation statistics (--summary=no-impl to disable)"
_FAILURES_TITLE = "Failed cases summary (--summary=no-failures to disable)"
_FAILURES_END = "=" * 28
# Our name for a timer, where it differs. There is no descriptor, so `create_pd` stays at 0.
_PHASES = {"create_prim": "create"}


def summary_blocks(
    wanted: Collection[str], implementations: Counter[str], failures: Sequence[str]
) -> Iterator[str]:
    ranked = sorted(implementations.items(), key=lambda entry: (-entry[1], entry[0]))
    if ranked and "impl" in wanted:
        yield from _implementation_table(ranked)
    if ranked and "impl-csv" in wanted:
        yield ",".join(["benchdnn_summary,impl_names", *(f"{name}:{n}" for name, n in ranked)])
    if failures and "failures" in wanted:
        yield from _heading(_FAILURES_TITLE, len(_FAILURES_TITLE))
        yield from failures[:_MAX_FAILURES]
        if len(failures) > _MAX_FAILURES:
            yield f"(... {len(failures) - _MAX_FAILURES} more cases ...)"
        yield _FAILURES_END


def total_line(results: Sequence[CaseResult], modes: set[str], elapsed_s: float) -> str:
    """Each timer appears in the modes that have such a step."""
    timers = []
    if modes - {"L"}:
        timers += ["create_pd", "create_prim"]
    if modes - {"L", "I"}:
        timers += ["fill", "execute"]
    if modes & {"C", "CP"}:
        timers += ["compute_ref", "compare"]
    line = f"total: {elapsed_s:.2f}s;"
    for timer in timers:
        phase = _PHASES.get(timer, timer)
        seconds = sum(result.phases_ms.get(phase, 0) for result in results) / 1e3
        line += f" {timer}: {seconds:.2f}s ({seconds / elapsed_s:.0%});"
    return line


def _implementation_table(ranked: Sequence[tuple[str, int]]) -> list[str]:
    total, name_width = sum(n for _, n in ranked), max(len(name) for name, _ in ranked)
    width = max(len(_IMPLEMENTATIONS_TITLE), name_width + len(f" : {ranked[0][1]} (100%)"))
    rows = [f"{name:>{name_width}} : {n} ({n / total:.0%})" for name, n in ranked]
    heading = _heading(_IMPLEMENTATIONS_TITLE, width)
    return [*heading, *(f"| {row:{width}} |" for row in rows), heading[0]]


def _heading(title: str, width: int) -> list[str]:
    rule = "=" * (width + 4)
    return [rule, f"= {title:{width}} =", rule]
