"""The values that a graph carries: in programs, in checks, and in the file beside its own."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from command import jaxgraph as command
from layer import assert_close, noise

import jaxgraph
from jaxgraph import Builder, GraphError
from jaxgraph.frontend import infer
from jaxgraph.graph.dtypes import FILE_TYPES

X, W = noise(4, 8), noise(8, 16)


def layer(weights=W):
    b = Builder()
    return b.build((b.input("x", [4, 8]) @ b.constant("w", weights) * 0.5).named("y"))


@pytest.fixture
def saved(tmp_path):
    jaxgraph.save(layer(), tmp_path / "model.json")
    return tmp_path / "model.json", tmp_path / "model.safetensors"


def test_a_constant_need_not_be_given_and_a_callers_value_wins():
    weights = W.copy()
    graph = layer(weights)
    weights[:] = 0
    program = jaxgraph.compile(graph)
    for run in (program, jaxgraph.to_jax(graph), jaxgraph.compile(graph, max_batch=2)):
        assert_close(run({"x": X[:2], "w": -W})["y"], X[:2] @ W / -2)
        assert_close(run({"x": X[:2]})["y"], X[:2] @ W / 2)
    negated = pickle.loads(pickle.dumps(jaxgraph.compile(graph, {"w": -W})))
    assert_close(negated({"x": X})["y"], X @ W / -2)
    assert jaxgraph.check(graph, program=program).status == "PASSED"
    with pytest.raises(GraphError, match="which the reference needs"):
        jaxgraph.check(graph, program=negated)


def test_examples_fill_the_inputs_that_they_still_fit():
    graph = jaxgraph.from_jax(lambda x, w: x @ w, X, W)
    assert all(map(np.array_equal, jaxgraph.sample_inputs(graph).values(), (X, W)))
    x, w = jaxgraph.sample_inputs(infer(graph, {0: [2, 8]})).values()
    assert x.shape == (2, 8) and np.array_equal(w, W)
    with pytest.raises(GraphError, match="is missing"):
        jaxgraph.compile(graph)({"x": X})


@pytest.mark.parametrize("dtype", FILE_TYPES)
@pytest.mark.parametrize("shape", [(), (3, 2)])
def test_every_type_comes_back(tmp_path, dtype, shape):
    b, value = Builder(), np.ones(shape[::-1], dtype.numpy).T
    b.op("Reorder", b.constant("", value, dtype))
    b.save(tmp_path / "model")
    graph = jaxgraph.load(tmp_path / "model")
    assert graph == b.build()
    np.testing.assert_array_equal(graph.values[0], value, strict=True)


def test_a_file_that_does_not_belong_is_refused(saved, tmp_path):
    file, beside = saved
    jaxgraph.save(layer(-W), tmp_path / "other.json")
    for content in (beside.read_bytes()[:-4], (tmp_path / "other.safetensors").read_bytes()):
        beside.write_bytes(content)
        with pytest.raises(GraphError, match="not the one that was saved with it"):
            jaxgraph.load(file)
    beside.unlink()
    with pytest.raises(GraphError, match=r"model\.safetensors is missing"):
        jaxgraph.load(file)


def test_saving_without_values_removes_only_the_old_graphs_own(saved):
    file, beside = saved
    jaxgraph.save(layer([8, 16]), file)
    assert not beside.exists()
    beside.write_bytes(b"a user's own")
    jaxgraph.save(layer([8, 16]), file)
    assert beside.exists() and not jaxgraph.load(file).values


def test_code_is_not_saved(tmp_path):
    with pytest.raises(GraphError, match=r"stands for JAX's .*fft at .*test_values\.py"):
        jaxgraph.save(jaxgraph.from_jax(lambda x: jnp.fft.fft(x), X), tmp_path / "model.json")
    assert not list(tmp_path.iterdir())


def test_a_function_with_an_unused_argument_is_saved(tmp_path):
    graph = jaxgraph.from_jax(lambda unused, x: jax.nn.relu(x @ W)[::-1], W, X)
    jaxgraph.save(graph, tmp_path / "model.json")
    y = jaxgraph.compile(jaxgraph.load(tmp_path / "model.json"))({"x": X})["output"]
    assert_close(y, np.maximum(X @ W, 0)[::-1])


def test_the_commands_find_them(saved, tmp_path, capsys):
    file, beside = saved
    np.save(tmp_path / "x.npy", X)
    assert (
        command(capsys, "run", file, "-i", tmp_path / "x.npy", "-o", tmp_path / "y.npy").code == 0
    )
    assert_close(np.load(tmp_path / "y.npy"), X @ W / 2)
    assert command(capsys, "check", "--dt=bf16", file).code == 0
    beside.unlink()
    outcome = command(capsys, "check", file)
    assert outcome.code and "model.safetensors is missing" in outcome.out + outcome.err


def test_save_replaces_its_own_values_and_nobody_elses(tmp_path):
    b = jaxgraph.Builder()
    graph = b.build(b.input("x", [3]) * np.float32([1, 2, 3]))
    for _ in range(2):
        jaxgraph.save(graph, tmp_path / "ours.json")
    theirs = safetensors.numpy.save({"weight": np.ones(3)})
    (tmp_path / "model.safetensors").write_bytes(theirs)
    with pytest.raises(jaxgraph.GraphError, match=r"would replace model\.safetensors"):
        jaxgraph.save(graph, tmp_path / "model.json")
    assert (tmp_path / "model.safetensors").read_bytes() == theirs
    assert not (tmp_path / "model.json").exists()
