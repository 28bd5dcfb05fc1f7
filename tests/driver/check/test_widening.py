"""A widened tolerance is reported, is capped, and is each program's own."""

import csv
import io

import numpy as np
from kernel_harness import needs_kernels

from jaxgraph.driver.bench.runner import bench
from jaxgraph.driver.check import check, expect
from jaxgraph.frontend import Builder
from jaxgraph.report.csv_file import to_csv
from jaxgraph.report.result_file import case_record
from jaxgraph.report.tables import remarks


def cancelling(large, shape=(40, 40)):
    """(x + large) - large in bf16. Fused, it is x; unfused, it is x rounded coarsely."""
    b = Builder("bf16")
    x, offset = b.input("x", shape), b.input("large", shape)
    y = (x + offset) - offset
    return b.build(), x, y, {offset.id: np.broadcast_to(large, shape)}


def test_a_result_says_whether_it_was_widened():
    graph, x, y, inputs = cancelling(20.0)
    fused = check(graph, inputs=inputs, program=lambda given: {y.id: given[x.id]})
    assert (fused.status, fused.widened) == ("PASSED", True)
    assert "agrees within a widened tolerance" in fused.message
    unfused = check(graph, inputs=inputs, policy="debug")
    assert (unfused.status, unfused.widened) == ("PASSED", False)


@needs_kernels
def test_every_report_says_so():
    graph, _, _, inputs = cancelling(20.0, (512, 512))
    result = bench(graph, inputs=inputs, runs=1)
    (line,) = (line for line in remarks(result) if "tolerance was widened for: fused" in line)
    assert line in repr(result)
    record = case_record(result)
    assert (record["widened"], record["unfused"]["widened"]) == (True, False)
    rows = {row["variant"]: row["widened"] for row in csv.DictReader(io.StringIO(to_csv([result])))}
    assert (rows["fused"], rows["unfused"]) == ("True", "False")


def test_a_verdict_does_not_depend_on_earlier_programs():
    graph, x, y, inputs = cancelling(300.0)
    shared = expect(graph, inputs=inputs)
    programs = [
        lambda _: {y.id: np.full(y.shape, 99, y.dtype.numpy)},
        lambda given: {y.id: given[x.id]},
        lambda _: shared.outputs,
    ]
    together = [check(graph, expected=shared, program=program) for program in programs]
    assert [result.status for result in together] == ["FAILED", "MISTRUSTED", "PASSED"]
    assert together == [check(graph, inputs=inputs, program=program) for program in programs]


def test_nothing_passes_by_widening_past_the_cap():
    graph, x, y, inputs = cancelling(np.where(np.arange(40) < 8, 300.0, 1.0)[:, None])
    result = check(graph, inputs=inputs, program=lambda given: {y.id: given[x.id]})
    assert result.status == "MISTRUSTED"
    assert "are off by over 25%" in result.message
