"""`check`, `bench`, `explain` and `save` on the graphs that `from_jax` gives."""

import json
import pickle
import re
from dataclasses import replace
from html import escape

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from explained import NASTY
from jit_harness import W, X, layer, normal
from kernel_harness import needs_kernels

import jaxgraph
from jaxgraph.driver.check import expect
from jaxgraph.frontend.jax_import.rules import RULES
from jaxgraph.kernels.cpu.runtime.code import Code

SOURCE = """\
import jax, jax.numpy as jnp

def model(w, x):
    with jax.named_scope(SCOPE):
        x = jax.nn.gelu(x @ w)  # <b>[bold]
    x = jnp.fft.fft(x).real
    def step(x, _):
        return jnp.tanh(x @ w), None
    return jax.lax.scan(step, x, length=3)[0]
"""


@pytest.fixture
def traced(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (file := tmp_path / "model.py").write_text(SOURCE)

    def under(scope):
        exec(compile(SOURCE, file, "exec"), names := {"SCOPE": scope})
        return jaxgraph.from_jax(names["model"], W, X)

    return under


@needs_kernels
def test_explain_says_which_kernel_holds_each_line(traced):
    found = jaxgraph.explain(traced("first"))
    lines = {line.location[-10:]: line for line in found.fusion.lines}
    (product,), (loop,) = lines["model.py:5"].generated, lines["model.py:8"].generated
    assert not lines["model.py:5"].xla and lines["model.py:6"].xla
    kernels = found.fusion.kernels
    assert kernels[product].impl.endswith("matmul") and kernels[loop].emitter == "while"
    assert kernels[loop].flops >= 3 * 2 * X.size * len(W)
    assert [found.fusion.ops[i].name for i in kernels[loop].op_ids] == ["scan"]

    tree = str(found)
    assert "MatMul  first/dot_general  model.py:5  ->" in tree
    assert re.search(r"GELU  first/mul  model.py:5  .*\(for \d+ ops of first\)", tree)
    assert re.search(r"inside: jit_\w+_matmul\n.* MatMul  dot_general  model.py:8", tree)
    assert re.search(r"model.py:6 +[\d -]+ x = jnp.fft.fft\(x\)", tree)
    assert "Source : model.py:5" in found.to_dot() and "model.py:8" in found.to_html()
    record = json.loads(json.dumps(found.to_dict()))
    (gelu,) = (op for op in record["ops"] if op["kind"] == "GELU")
    assert all(x["location"].endswith("model.py:5") for x in (gelu, *gelu["origins"]))
    assert any(each["impl"].endswith("matmul") for each in record["bodies"])
    assert "define" in found.emit("llvm") and "_matmul" in found.emit("llvm")


def test_scopes_and_source_stay_text(traced):
    found = jaxgraph.explain(traced(NASTY))
    tree, page = str(found), found.to_html()
    assert "# <b>[bold]" in tree and "[bold]red[/bold]" in tree and "\x1b" not in tree
    assert escape("# <b>[bold]") in page and "<script" not in page and "<b>" not in page
    assert "<script" not in found.to_dot().replace("\\<", "")


def test_an_explanation_travels_without_code_or_weights(traced):
    fusion = jaxgraph.explain(traced("first")).fusion
    content = pickle.dumps(fusion)
    assert pickle.loads(content).lines == fusion.lines and W.tobytes() not in content


def test_check_holds_the_graph_to_the_function_itself(monkeypatch):
    assert jaxgraph.check(jaxgraph.from_jax(layer, W, X)).status == "PASSED"
    monkeypatch.setitem(RULES, "tanh", RULES["sin"])
    result = jaxgraph.check(jaxgraph.from_jax(layer, W, X))
    assert result.status == "FAILED" and "the JAX function gives other values" in result.message


def test_an_edited_graph_is_no_longer_held_to_it():
    graph = jaxgraph.from_jax(lambda x: layer(W, x), X)
    (constant,) = graph.carried_constants
    assert jaxgraph.check(graph, inputs={constant: -W}).status == "PASSED"
    edited = replace(graph, ops=(graph.ops[0], replace(graph.ops[1], kind="Sin")))
    assert jaxgraph.check(edited).status == "PASSED"


def with_other_types(x, key, words):
    y = layer(W, x) * jax.random.bernoulli(key, 0.7, x.shape)
    return jnp.fft.fft(y), words * np.uint32(2654435761), jax.random.split(key), y.argmax(0)


OTHER_TYPES = X, jax.random.key(0), np.arange(64, dtype=np.uint32)


@pytest.mark.parametrize("examples", [True, False])
@pytest.mark.filterwarnings("error")
def test_check_takes_types_that_onednn_lacks(examples):
    arguments = OTHER_TYPES if examples else jax.eval_shape(lambda: OTHER_TYPES)
    result = jaxgraph.check(jaxgraph.from_jax(with_other_types, *arguments))
    assert result.status == "PASSED", result


@pytest.mark.parametrize(("position", "spoil"), [(0, np.conj), (1, lambda words: words ^ 1)])
def test_check_sees_a_fault_in_such_a_type(position, spoil):
    graph = jaxgraph.from_jax(with_other_types, *OTHER_TYPES)
    expected = expect(graph)
    outputs = graph.function.run(expected.inputs, in_float64=False)
    assert all(each.passed for each in expected.compare(outputs))
    outputs[graph.outputs[position].id] = spoil(outputs[graph.outputs[position].id])
    assert not expected.compare(outputs)[position].passed


@needs_kernels
def test_check_sees_a_fault_in_a_loop(monkeypatch):
    graph = jaxgraph.from_jax(
        lambda x: jax.lax.fori_loop(0, 20, lambda _, y: layer(W, y) + x, x), X
    )
    result = jaxgraph.bench(graph, runs=1)
    assert result.status == "PASSED" and "matmul" in result.variants["fused"].impl
    call = Code.call
    monkeypatch.setattr(Code, "call", lambda *given: [x * 1.001 for x in call(*given)])
    assert jaxgraph.check(graph, diagnose=False, winograd=False).status == "FAILED"


def test_a_loops_weights_are_filled_to_suit_its_body():
    def recurrence(w, x):
        return jax.lax.fori_loop(0, 50, lambda _, y: layer(w, y) + x, x)

    graph = jaxgraph.from_jax(recurrence, *jax.eval_shape(lambda: (W, X)))
    assert jaxgraph.sample_inputs(graph)[graph.find("w").id].std() < 0.25
    assert jaxgraph.check(graph).status == "PASSED"


def test_a_training_step_is_checked_saved_and_loaded(tmp_path):
    nn, optax = pytest.importorskip("flax.linen"), pytest.importorskip("optax")
    model = nn.Sequential(
        [nn.Embed(20, 32), nn.LayerNorm(), nn.MultiHeadAttention(2), nn.Dense(20)]
    )
    ids = np.abs(normal(2, 40) * 5).astype(np.int32)
    shapes = jax.eval_shape(model.init, jax.random.key(0), ids)
    params = jax.tree.map(lambda x: normal(*x.shape) / 4, shapes)

    def loss(params, ids):
        return optax.softmax_cross_entropy_with_integer_labels(model.apply(params, ids), ids).mean()

    graph = jaxgraph.from_jax(jax.value_and_grad(loss), params, ids)
    result = jaxgraph.check(graph)
    assert result.status == "PASSED" and result.relative_error < 1e-4, result
    assert ["key.bias" in c.tensor.name for c in result.outputs if c.doubt] == [True]
    jaxgraph.save(graph, tmp_path / "step.json")
    loaded = jaxgraph.load(tmp_path / "step.json")
    outputs = jaxgraph.compile(loaded, kernels="xla")(loaded.carried)
    assert np.allclose(next(iter(outputs.values())), jax.jit(loss)(params, ids), rtol=1e-5)
