"""Weights stay in their file, and an import loads no more than it needs."""

import pickle
import random
import subprocess
import sys

import numpy as np
import psutil
import pytest
from onnx_models import model, onnx, saved

import jaxgraph
from jaxgraph import GraphError
from jaxgraph.frontend.onnx_import import reading
from jaxgraph.frontend.onnx_import.raw_data import split_raw_data

WEIGHTS = np.random.default_rng(0).normal(size=(1024, 1024)).astype("f4")


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "LEAST_MAPPED_BYTES", 1 << 20)
    text = "g (float[n, 1024] x) => (float[n, 1024] y) { y = MatMul(x, w) }"
    return saved(model(text, w=WEIGHTS), tmp_path / "m.onnx")


def assert_product(program, rows):
    y = program({"x": WEIGHTS[:rows]})["y"]
    np.testing.assert_allclose(y, WEIGHTS[:rows].astype("f8") @ WEIGHTS, atol=1e-3)


@pytest.mark.skipif(sys.platform != "linux", reason="needs the resident size of each mapping")
def test_packed_weights_leave_no_page_of_the_file_in_memory(path):
    assert_product(program := jaxgraph.compile(jaxgraph.load(path)), 20)
    (mapping,) = (x for x in psutil.Process().memory_maps() if x.path == str(path))
    assert mapping.rss == 0 and program.cache_info().nbytes > WEIGHTS.nbytes


def test_a_rewritten_file_is_an_error_but_a_replaced_one_is_not(path):
    program = jaxgraph.compile(jaxgraph.load(path))
    content = path.read_bytes()
    path.unlink()
    path.write_bytes(content)
    assert_product(program, 20)

    assert_product(program := jaxgraph.compile(jaxgraph.load(path)), 20)
    path.write_bytes(b"short")
    assert_product(program, 20)
    with pytest.raises(GraphError, match="has changed since"):
        program({"x": WEIGHTS[:3]})


def test_a_rewritten_file_is_neither_saved_nor_pickled_nor_traced(path):
    graph = jaxgraph.load(path, dims={"n": 2})
    path.write_bytes(path.read_bytes() + b" ")
    for use in (
        lambda: pickle.dumps(graph),
        lambda: jaxgraph.save(graph, path.with_suffix(".json")),
        lambda: jaxgraph.to_jax(graph)({"x": WEIGHTS[:2]}),
    ):
        with pytest.raises(GraphError, match="has changed since"):
            use()


@pytest.mark.parametrize("seed", range(3))
def test_taking_the_data_out_changes_nothing_else(seed):
    rng = random.Random(seed)
    sizes = [rng.choice([0, 3, 4096, 5000]) for _ in range(5)] + [4500]
    weights = {f"w{n}": WEIGHTS.ravel()[n : n + size] for n, size in enumerate(sizes)}
    made = model("g (float[1] x) => (float[1] y) { y = Abs(x) }", **weights)
    made.graph.initializer.append(onnx.helper.make_tensor("listed", 1, [5000], [0.5] * 5000))
    content = made.SerializeToString()
    rest, data = split_raw_data(memoryview(content))
    assert set(data) == {n for n, size in enumerate(sizes) if size >= 4096}
    parsed = onnx.load_model_from_string(rest)
    for position, view in data.items():
        parsed.graph.initializer[position].raw_data = bytes(view)
    assert parsed == made
    cut = content[: rng.randrange(100, len(content) - 100)]
    assert split_raw_data(memoryview(cut)) == (cut, {})


def test_a_first_result_imports_no_slow_library_and_spoils_none(path):
    script = f"""if True:
        import sys, jaxgraph, numpy
        jaxgraph.compile(jaxgraph.load({str(path)!r}))({{"x": numpy.ones((1, 1024), "f4")}})
        assert not {{"sympy", "scipy.special", "rich"}} & sys.modules.keys()
        import onnx_ir
        assert onnx_ir.SymbolicDim("max(a, 2)").evaluate({{"a": 7}}) == 7
        assert sys.modules["sympy"].__version__"""
    subprocess.run([sys.executable, "-c", script], check=True)
