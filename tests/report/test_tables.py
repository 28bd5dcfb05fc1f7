import io

import pytest
from rich.console import Console

from jaxgraph.driver.cases import Case, Settings
from jaxgraph.driver.results import CaseResult, Variant
from jaxgraph.driver.status import Status
from jaxgraph.driver.timing import Timing
from jaxgraph.report.perf import perf_header, perf_row
from jaxgraph.report.tables import TableView
from jaxgraph.report.text import make_console


def timed_result(name="g.json"):
    def variant(ms):
        return Variant(90, 1, 2, "xla", 0, Timing(ms, ms / 2, ms, 2 * ms, 6, (ms,) * 6))

    variants = {"fused": variant(2.0), "unfused": variant(5.0), "xla": variant(2.02)}
    sizes = {"flops": 8_000_000, "input_bytes": 3_000_000, "output_bytes": 1_000_000}
    return CaseResult(name, status=Status.PASSED, variants=variants, dispatch_ms=1.0, **sizes)


def shown(console, result):
    view = TableView(console, "bench", 1)
    view.finished(Case(0, "graph", result.case, ()), result)
    view.close([result], 1.0)
    return console.file.getvalue()


def test_a_pipe_gets_plain_text_with_every_figure():
    text = shown(make_console(io.StringIO()), timed_result())
    rows = [" ".join(line.split()) for line in text.splitlines()]
    assert text.isascii() and "\x1b" not in text
    assert "fused 2.00 2.50x (2.50-2.50) 1 2 90 4.00 2.00" in rows
    assert "dispatch alone: 1.00 ms, 20.0% of unfused" in rows
    assert [row for row in rows if "noise" in row] == [
        "the difference between fused and xla is within noise"
    ]


def test_a_terminal_of_80_columns_loses_nothing_and_names_stay_text():
    console = Console(file=io.StringIO(), force_terminal=True, width=80)
    text = shown(console, timed_result("[bold]:smile:\x1b]0;x\x07"))
    assert r"[bold]:smile:\x1b]0;x\x07" in text and "…" not in text


@pytest.mark.parametrize(
    ("template", "header", "row"),
    [
        ("def", "perf,engine,prb,min_time,avg_time", "perf,cpu,--graph --case=g,1,2"),
        (
            "%idx% %impl% %+time% %0Gflops% %Mbw% %ctime% %name%",
            "idx impl max_time avg_Gflops Mbw ctime name",
            "7 xla 4 4 4000 90 stem",
        ),
        ("perf,%n,%MO,%-t,%0Gp", "perf,name,Mops,min_time,avg_Gflops", "perf,stem,8,1,4"),
    ],
)
def test_perf_templates(template, header, row):
    settings = Settings(perf_template=template)
    case = Case(7, "graph", "g", ("--graph", "--case=g"), settings, labels={"name": "stem"})
    assert (perf_header(case)[1], perf_row(case, timed_result())) == (header, row)
