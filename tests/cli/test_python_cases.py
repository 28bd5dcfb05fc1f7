"""`FILE.py:NAME` as a case."""

import json
from pathlib import Path

import numpy as np
import pytest
from command import jaxgraph

from jaxgraph import GraphError, from_jax, load
from jaxgraph import compile as compile_graph
from jaxgraph.report.dumps import Dumper

MODEL = """\
import jax, jax.numpy as jnp, numpy as np
import jaxgraph
from beside import WIDTH

open("ran", "w").close()
rng = np.random.default_rng(0)
W, X = (rng.standard_normal((n, WIDTH), np.float32) / 4 for n in (WIDTH, 96))

def layer(w, x):
    return jnp.tanh(x @ w)

def maker(rows=80, key=jax.random.key(0)):
    return layer, [W, jax.random.normal(key, (rows, WIDTH))]

def with_defaults(w=W, twice=True, *, x=jax.ShapeDtypeStruct(X.shape, X.dtype)):
    return layer(w, x) * (2 if twice else 1)

def built():
    b = jaxgraph.Builder()
    return b.build(b.op("ReLU", b.input("x", [4, 8])))

def broken(x=X):
    return x @ x

pair, graph, SUITE = (layer, (W, X)), built(), {"first-one": maker}
flat, too_few, number, nothing = (layer, W, X), (layer, (W,)), 3, lambda: None
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model.py").write_text(f"{MODEL}# {tmp_path}\n")  # a file of one content runs only once
    Path("beside.py").write_text("WIDTH = 64")


@pytest.mark.parametrize(
    "name", ["pair", "maker", "with_defaults", "built", "graph", "SUITE.first-one"]
)
def test_each_form_of_name_is_checked(name, capsys):
    outcome = jaxgraph(capsys, "check", "--jobs=0", f"model.py:{name}")
    assert outcome.code == 0 and "PASSED" in outcome.out, outcome


@pytest.mark.parametrize(
    ("case", "complaint"),
    [
        ("model.py", "write model.py:NAME"),
        ("absent.py:pair", "absent.py: "),
        ("model.py:pear", "did you mean pair?"),
        ("model.py:zzz", "there is SUITE, broken, built"),
        ("model.py:layer", "model.py:layer: the function has no value for w, x"),
        ("model.py:SUITE", "add a dot and one of first-one"),
        ("model.py:flat", "write (function, (x,))"),
        ("model.py:number", "a value of type int"),
        ("model.py:nothing", "a value of type NoneType"),
        ("model.py:too_few", "missing 1 required positional argument"),
        ("model.py:broken", "model.py:23: TypeError: dot_general"),
    ],
)
@pytest.mark.parametrize("command", [("check", "--jobs=0"), ("explain",)])
def test_a_mistake_gets_its_cause_and_no_traceback(command, case, complaint, capsys):
    code, out, err = jaxgraph(capsys, *command, case)
    assert code == 2 and complaint in out + err and "Traceback" not in out + err


def test_only_the_command_line_runs_code(capsys):
    Path("batch").write_text("--case=model.py:pair\nmodel.py:pair")
    Path("bare.csv").write_text("model.py:pair,--random")
    Path("headed.csv").write_text("case,random\nmodel.py:pair,yes")
    for words in (
        ["check", "--jobs=0", "--batch=batch"],
        ["explain", "--batch=batch", "--match=nothing"],
        ["run", "--test-cases=bare.csv"],
        ["run", "--test-cases=headed.csv"],
    ):
        code, out, err = jaxgraph(capsys, *words)
        assert code == 2 and (words[0] == "explain" or "cannot run code" in out + err)
    with pytest.raises(GraphError):
        load("model.py:pair")
    assert not Path("ran").exists()


def test_run_takes_the_example_arguments_unless_given_others(capsys):
    np.save("zeros.npy", np.zeros((96, 64), np.float32))
    assert jaxgraph(capsys, "run", "model.py:pair", "-o", "y.npy").code == 0
    assert jaxgraph(capsys, "run", "model.py:pair", "-i", "x=zeros.npy", "-o", "z.npy").code == 0
    rng = np.random.default_rng(0)
    w, x = (rng.standard_normal((n, 64), np.float32) / 4 for n in (64, 96))
    assert np.allclose(np.load("y.npy"), np.tanh(x @ w), atol=1e-5) and not np.load("z.npy").any()


def test_what_no_file_can_hold_still_runs_and_prints(capsys):
    with Path("model.py").open("a") as file:
        file.write("turned = lambda x=np.float32([3, -4]): x * 1j\n")
    assert jaxgraph(capsys, "check", "--jobs=0", "-v7", "model.py:turned").code == 0
    outcome = jaxgraph(capsys, "run", "model.py:turned", "-o", "y.txt")
    assert "c64[2]: in magnitude, min 3, max 4" in outcome.out
    assert np.loadtxt("y.txt", complex).tolist() == [3j, -4j]
    graph = from_jax(lambda x: x * 1j, np.float32([3, -4]))
    Dumper("graph,subgraph")(compile_graph(graph).bind(graph.values).executable)
    assert "no dump" in capsys.readouterr().err and not list(Path().glob("graph-*"))


def test_knobs_apply(capsys):
    outcome = jaxgraph(capsys, "explain", "model.py:pair", "--dt=bf16", "--in-shapes=1:32x64")
    assert "bf16[32, 64]" in outcome.out


def test_a_worker_benches_a_loop_and_sends_back_its_page(capsys):
    with Path("model.py").open("a") as file:
        file.write("loop = lambda x=X: jax.lax.fori_loop(0, 3, lambda _, x: layer(W, x), x)\n")
    words = ["model.py:loop", "--max-ms-per-prb=10", "--json=r.json", "--html=r.html"]
    assert jaxgraph(capsys, "bench", *words).code == 0
    (case,) = json.loads(Path("r.json").read_text())["cases"]
    assert case["status"] == "PASSED" and case["repro"].endswith("--case=model.py:loop")
    assert "model.py:10" in Path("r.html").read_text()
