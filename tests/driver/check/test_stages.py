"""A graph whose outputs say nothing is checked stage by stage, and a fault in any stage shows."""

from dataclasses import replace

import numpy as np
import pytest

from jaxgraph.compiler import compile
from jaxgraph.driver.check import check, expect
from jaxgraph.driver.check.checker import by_stages
from jaxgraph.frontend import Builder


@pytest.fixture(scope="module")
def expected():
    """Each layer multiplies an error by about ten, so a flipped code soon changes everything."""
    b, rng = Builder(), np.random.default_rng(0)
    x = b.input("x", [256, 128])
    for layer in range(6):
        codes = b.op("Quantize", x, scales=[1 / 127], dtype="s8")
        x = b.op("Dequantize", codes, scales=[1 / 127])
        x = b.op("Sin", b.op("ReLU", x * 1.1 + 1.5) @ b.input(f"w{layer}", [128, 128]) * 20)
    graph = b.build()
    inputs = {t.id: rng.uniform(-1, 1, t.shape) / (1 if t.name == "x" else 4) for t in graph.inputs}
    return expect(graph, inputs=inputs)


@pytest.mark.parametrize("kernels", ["auto", "xla"])
def test_a_right_program_passes_although_its_outputs_are_far_off(expected, kernels):
    result = check(expected.graph, expected=expected, kernels=kernels)
    assert result.status == "PASSED", result
    assert len(result.stages) >= 6 and result.relative_error > 0.1


@pytest.mark.parametrize(("kind", "layer"), [("Quantize", 3), ("Dequantize", 5)])
def test_a_small_fault_in_one_stage_fails_there(expected, kind, layer):
    graph = expected.graph
    culprit = [op for op in graph.ops if op.kind == kind][layer]
    faulty = replace(culprit, attrs={**culprit.attrs, "scales": (1.01 / 127,)})
    program = compile(
        replace(graph, ops=tuple(faulty if op is culprit else op for op in graph.ops))
    )
    result = check(graph, expected=expected, program=program)
    assert result.status == "FAILED" and result.stages
    assert 0 <= graph.ops.index(result.op) - graph.ops.index(culprit) < 12


def test_stages_vouch_only_for_the_outputs_that_they_give(expected):
    program = compile(expected.graph)
    others = {i: np.nextafter(y, 0) for i, y in program(expected.inputs).items()}
    result = check(expected.graph, expected=expected, program=lambda _: others)
    assert result.status != "PASSED"
    assert by_stages(result, expected, program, others) is result
