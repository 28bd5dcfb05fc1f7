import os
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from command import jaxgraph, small_layer

from jaxgraph import compiler
from jaxgraph.driver.check import check, expect, expectation
from jaxgraph.frontend import Builder, load
from jaxgraph.graph import GraphError, serialize
from jaxgraph.ops.registry import OPS
from jaxgraph.reference import REFERENCES, Reference


def chain(*kinds):
    b = Builder()
    x = b.input("x", [6, 7])
    for kind in kinds:
        x = b.op(kind, x)
    return b.build()


def break_op(monkeypatch, kind):
    right = OPS[kind]
    monkeypatch.setitem(OPS, kind, replace(right, function=lambda x: right.function(x) + 0.01))


def test_a_failure_names_the_op_the_element_and_a_command(monkeypatch, tmp_path, capsys):
    path = tmp_path / "my graph.json"
    serialize.save(chain("Abs", "Sqrt", "Tanh", "Square", "Sigmoid", "Exp"), path)
    break_op(monkeypatch, "Tanh")
    result = check(load(path), seed=7, kernels="xla", winograd=False, cuts=[2])
    assert (result.status, result.op.kind) == ("FAILED", "Tanh")
    assert result.agrees == {"unfused": False, "xla": False}
    for part in ("op 2 (Tanh)", str(result.outputs[0].worst), result.command):
        assert part in result.message
    program, *words = shlex.split(result.command)
    repeated = jaxgraph(capsys, *words, "--jobs=0")
    assert (program, repeated.code) == ("jaxgraph", 1)
    assert f"{result.outputs[0].worst.got:.9g}" in repeated.out


def test_a_fault_of_fusion_is_told_from_a_fault_of_one_op(monkeypatch):
    right = compiler.compile

    def misfuse(graph, constants, **options):
        kinds = [op.kind for op in graph.ops]
        if options.get("policy") != "debug" and {"Sqrt", "Tanh"} <= set(kinds):
            ops = [replace(op, kind="Abs") if op.kind == "Sqrt" else op for op in graph.ops]
            graph = replace(graph, ops=tuple(ops))
        return right(graph, constants, **options)

    monkeypatch.setattr(compiler, "compile", misfuse)
    result = check(chain("Abs", "Sqrt", "Tanh", "Exp"))
    assert (result.op.kind, result.agrees) == ("Tanh", {"unfused": True, "xla": False})
    assert "the unfused program agrees; the XLA-only program fails too" in result.message


def test_an_output_of_zeros_is_mistrusted():
    b = Builder()
    x = b.input("x", [8, 8])
    x - x
    result = check(b.build())
    assert (result.status, result.passed) == ("MISTRUSTED", True)
    assert "100% zeros or non-finite" in result.message


def test_another_fill_is_tried_first():
    b = Builder()
    b.op("Round", b.op("HardSigmoid", b.op("Tanh", b.input("x", [30, 30])), alpha=1.0, beta=-0.48))
    graph = b.build()
    assert expectation.Expectation(graph, expectation.sample_inputs(graph)).doubt()
    assert check(graph).status == "PASSED"


def test_a_mistrusted_output_can_still_fail():
    b = Builder()
    x = b.input("x", [8, 8])
    y = x - x
    assert check(b.build(), program=lambda _: {y.id: np.ones(y.shape, "f")}).status == "FAILED"


def test_an_output_that_rounding_swamps_is_mistrusted():
    b = Builder("bf16")
    x, large = b.input("x", [40, 40]), b.input("large", [1])
    y = (x + large) - large
    inputs = {large.id: np.array([300.0])}
    result = check(b.build(), inputs=inputs, program=lambda given: {y.id: given[x.id]})
    assert result.status == "MISTRUSTED"
    assert "sensitive to rounding" in result.message


def test_given_inputs_set_the_shapes():
    result = check(small_layer(), inputs={0: np.ones((9, 8))})
    assert (result.status, result.total) == ("PASSED", 9 * 16)
    with pytest.raises(GraphError, match="4 is not an input"):
        check(small_layer(), inputs={4: np.ones(1)})


def test_exact_allows_no_error():
    graph = small_layer()
    rng = np.random.default_rng(0)
    inputs = {t.id: rng.integers(-3, 4, t.shape) for t in graph.inputs}
    assert check(graph, inputs=inputs, exact=True).status == "PASSED"
    y = expect(graph, inputs=inputs).outputs[5].copy()
    y.flat[y.argmax()] = np.nextafter(y.max(), np.inf)
    for exact, verdict in [(False, "PASSED"), (True, "FAILED")]:
        assert check(graph, inputs=inputs, exact=exact, program=lambda _: {5: y}).status == verdict


def test_several_programs_share_one_reference_run(monkeypatch):
    graph = small_layer()
    expected = expect(graph)
    monkeypatch.delattr(expectation, "run_unrounded")
    for policy in ("fusion", "debug"):
        assert check(graph, expected=expected, policy=policy).status == "PASSED"


def test_a_program_needs_the_constants_that_it_was_compiled_with():
    graph, constants = small_layer(), {1: np.ones((8, 16), np.float32)}
    program = compiler.compile(graph, constants)
    with pytest.raises(GraphError, match="compiled with constant 1"):
        check(graph, program=program)
    assert check(graph, program=program, inputs=constants).status == "PASSED"


@pytest.mark.parametrize("outputs", [{}, {5: np.zeros((4, 16))}, {5: np.zeros(64, np.float32)}])
def test_an_output_of_another_type_or_shape_is_refused(outputs):
    with pytest.raises(GraphError, match=r"output 5 should be f32\[4, 16\]"):
        check(small_layer(), program=lambda _: outputs)


def test_checking_leaves_the_inputs_alone():
    graph = chain("Reorder", "SoftMax")
    expected = expect(graph)
    before = expected.inputs[0].copy()
    check(graph, expected=expected, program=lambda inputs: {2: inputs[0]})
    np.testing.assert_array_equal(expected.inputs[0], before)


@pytest.mark.skipif("JAXGRAPH_TEST_DATA" not in os.environ, reason="needs JAXGRAPH_TEST_DATA")
def test_a_whole_model_dump():
    result = check(load(Path(os.environ["JAXGRAPH_TEST_DATA"], "dumps/bert.json")))
    assert result.status == "PASSED", result.message


def test_a_users_op_is_not_taken_for_the_kind_it_is_named_after(monkeypatch):
    for kind in ("FakeQuantize", "RMSNormish", "SoftmaxOne"):
        monkeypatch.setitem(OPS, kind, replace(OPS["Tanh"], kind=kind))
        monkeypatch.setitem(REFERENCES, kind, Reference(lambda x: np.tanh(x)))
    assert check(chain("FakeQuantize", "RMSNormish", "SoftmaxOne")).status == "PASSED"


def test_an_unknown_input_shape_must_be_given():
    document = serialize.to_dict(chain("Tanh"))
    for tensor in (*document["graph"][0]["inputs"], *document["graph"][0]["outputs"]):
        tensor["shape"] = tensor["stride"] = [-(2**63)]
    with pytest.raises(GraphError, match="shape of input tensor 0 is unknown"):
        check(load(document))
    assert check(load(document), inputs={0: np.eye(4)}).status == "PASSED"
