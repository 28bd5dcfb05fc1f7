"""One self-contained HTML page: no script, and nothing to fetch."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from importlib.resources import files
from xml.etree.ElementTree import Element, tostring

from jaxgraph.driver.environment import environment
from jaxgraph.driver.explain.explanation import Explanation
from jaxgraph.driver.results import CaseResult
from jaxgraph.graph import Op
from jaxgraph.report.explain import words
from jaxgraph.report.explain.charts import bars, roofline_plot
from jaxgraph.report.explain.markup import Child, el
from jaxgraph.report.explain.picture import picture
from jaxgraph.report.tables import headline, remarks
from jaxgraph.report.text import figure, operations, printable, size

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_OPEN_UP_TO = 8  # a longer list starts folded
_LEGEND = {
    "own": "generated or library kernel",
    "xla": "written by XLA",
    "copy": "copy added by XLA",
}


def to_html(explanation: Explanation) -> str:
    heading = el("h1", printable(explanation.case))
    return _page(explanation.case, [el("article", heading, *_body(explanation, prefix=""))])


def bench_page(results: Sequence[CaseResult]) -> str:
    parts = [_bench_case(result) for result in results]
    if len(results) > 1:
        parts.insert(0, el("article", el("h1", "jaxgraph bench"), _overview(results)))
    return _page("jaxgraph bench", parts)


def _page(title: str, articles: Iterable[Element]) -> str:
    machine = environment()
    versions = ", ".join(f"{name} {machine[name]}" for name in ("jaxgraph", "jaxlib", "python"))
    head = el(
        "head",
        el("meta", charset="utf-8"),
        el("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        el("meta", name="viewport", content="width=device-width, initial-scale=1"),
        el("title", printable(title)),
        el("style", files("jaxgraph.report.explain").joinpath("page.css").read_text()),
    )
    footer = el("footer", f"{machine['cpu']}, {machine['cores']} cores; {versions}")
    page = el("html", head, el("body", *articles, footer), lang="en")
    return f"<!DOCTYPE html>\n{tostring(page, encoding='unicode', method='html')}\n"


def _overview(results: Sequence[CaseResult]) -> Element:
    names = ("unfused", "xla", "fused")
    rows: list[Sequence[Child]] = [
        (
            el("a", printable(result.case), href=f"#case-{result.index}"),
            str(result.status),
            *(figure(t.median_ms) if (t := result.timing(name)) else "" for name in names),
            f"{result.speedup:.2f}x" if result.speedup else "",
        )
        for result in results
    ]
    return _table(("case", "status", *(f"{name} ms" for name in names), "speedup"), rows, 2)


def _bench_case(result: CaseResult) -> Element:
    lines = [*remarks(result), *result.message.splitlines()]
    return el(
        "article",
        el("h1", headline(result).plain, class_="failed" if result.failed else ""),
        *(el("p", printable(line), class_="faint") for line in lines),
        *(_body(result.explanation, f"case-{result.index}-") if result.explanation else ()),
        id=f"case-{result.index}",
    )


def _body(explanation: Explanation, prefix: str) -> Iterator[Element]:
    fusion = explanation.fusion
    yield el("p", f"{words.summary(fusion)}; {words.memory(fusion)}", class_="faint")
    yield from (el("p", f"note: {printable(note)}", class_="faint") for note in explanation.notes)
    legend = (el("span", text, class_=f"key {style}") for style, text in _LEGEND.items())
    graph = _section(
        "Graph", el("p", *legend), el("div", picture(explanation, prefix), class_="pane")
    )
    yield el("div", graph, el("div", *_charts(explanation, prefix)), class_="columns")
    yield _section(
        "Kernels",
        _kernel_table(explanation, prefix),
        *(el("p", line, class_="faint") for line in words.profile_remarks(explanation)),
    )
    if fusion.bodies:
        yield _section("Inside loops and branches", _inner_table(explanation))
    if fusion.lines:
        yield _section("The kernels of each line", _table(*words.line_grid(fusion)))
    if explanation.ablations:
        grid = words.ablation_grid(fusion, explanation.ablations)
        yield _section("What each fusion is worth", _table(*grid))
    yield _section("Findings", *(_finding(*each) for each in words.findings(fusion).items()))


def _charts(explanation: Explanation, prefix: str) -> Iterator[Element]:
    if explanation.timings:
        yield _section("Fused against unfused", bars(explanation.timings))
    for device in explanation.rooflines:
        yield _section(f"Roofline of {device}", roofline_plot(explanation, device, prefix))


def _kernel_table(explanation: Explanation, prefix: str) -> Element:
    fusion, timed = explanation.fusion, explanation.profile is not None
    rows: list[Sequence[Child]] = [
        (
            el("a", str(kernel.number), href=f"#{prefix}kernel-{kernel.number}"),
            el("span", kernel.label, class_=f"key {kernel.category}"),
            _op_list([fusion.ops[i] for i in kernel.op_ids]),
            size(kernel.bytes_read),
            size(kernel.bytes_written),
            operations(kernel.flops),
            *(words.timing_cells(explanation, kernel) if timed else ()),
        )
        for kernel in fusion.kernels
    ]
    headings = ("kernel", "implementation", "ops", "reads", "writes", "operations")
    return _table((*headings, *(words.TIMING_HEADINGS if timed else ())), rows, 3)


def _inner_table(explanation: Explanation) -> Element:
    fusion = explanation.fusion
    rows = [
        (str(kernel.number), inner.impl, _op_list(inner.ops))
        for kernel in fusion.kernels
        for op_id in (() if kernel.is_copy else kernel.op_ids)
        for inner in words.inside(fusion, kernel, op_id)
    ]
    return _table(("in kernel", "implementation", "ops"), rows, 3)


def _op_list(ops: Sequence[Op]) -> str:
    return ", ".join(f"{op.id}\N{NO-BREAK SPACE}{op.kind}" for op in words.shown(ops))


def _finding(heading: str, lines: Sequence[str]) -> Element:
    if not lines:
        return el("p", f"{heading}: none", class_="faint")
    details = el("details", el("summary", heading), el("ul", *(el("li", line) for line in lines)))
    if len(lines) <= _OPEN_UP_TO:
        details.set("open", "")
    return details


def _section(heading: str, *body: Element) -> Element:
    return el("section", el("h2", heading), *body)


def _table(headings: Sequence[str], rows: Iterable[Sequence[Child]], first_number: int) -> Element:
    def line(tag: str, cells: Sequence[Child]) -> Element:
        styles = ("number" if n >= first_number else "" for n in range(len(cells)))
        return el("tr", *(el(tag, c, class_=s) for c, s in zip(cells, styles, strict=True)))

    body = el("tbody", *(line("td", row) for row in rows))
    return el("div", el("table", el("thead", line("th", headings)), body), class_="pane")
