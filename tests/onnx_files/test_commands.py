"""Every command on MODEL.onnx."""

import base64
import json
import sys
import types

import numpy as np
import pytest
from command import jaxgraph
from onnx_models import convnet, encoder, model, pooled, reshaper, saved, tokens
from op_table import CASES, OUR_OWN_KINDS

from jaxgraph import compile, load
from jaxgraph.frontend.for_onednn import ONEDNN_KINDS

QUICK = ("--jobs=0", "--max-ms-per-prb=10")


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved(encoder(), "encoder.onnx", external=True)
    np.savez("tokens.npz", **tokens(2, 5))


def test_dim_adds_up_and_lists_sizes(capsys):
    words = ["encoder.onnx", "--dim", "batch=1,2", "--dim=length=4", "--json=-"]
    outcome = jaxgraph(capsys, "check", *QUICK, *words)
    cases = json.loads(outcome.out)["cases"]
    assert [(case["status"], case["case"]) for case in cases] == [
        ("PASSED", f"--dim=batch={batch}+length=4 encoder.onnx") for batch in (1, 2)
    ]
    assert [case["compared"] for case in cases] == [5 * 64 + 2, 10 * 64 + 2]


@pytest.mark.parametrize(
    "words", [["-i", "tokens.npz"], ["--mb=2", "--dim=length=5"], ["--in-shapes=0:2x5"]]
)
def test_inputs_and_knobs_give_sizes_too(capsys, words):
    outcome = jaxgraph(capsys, "explain", "encoder.onnx", *words)
    assert outcome.code == 0 and "[2, 5, 64]" in outcome.out


def test_bench_runs_on_the_given_values(capsys):
    assert jaxgraph(capsys, "bench", *QUICK, "encoder.onnx", "-i", "tokens.npz").code == 0
    np.save("stray.npy", np.full((2, 5), 50))
    words = ["-i", "tokens.npz", "-i", "ids=stray.npy"]
    outcome = jaxgraph(capsys, "bench", *QUICK, "encoder.onnx", *words)
    assert outcome.code == 2 and "out of range" in outcome.out + outcome.err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["encoder.onnx"], "--dim batch=N --dim length=N"),
        (["encoder.onnx", "--dim=size=2"], "its open axes are: batch, length"),
        (["encoder.onnx", "--dim=batch"], "not of the form NAME=N"),
        (["layers/ffn", "--dim=batch=2"], "open axes of an ONNX model"),
        (["absent.onnx"], "absent.onnx: cannot read it"),
    ],
)
def test_mistakes_are_explained(capsys, words, message):
    outcome = jaxgraph(capsys, "check", *QUICK, *words)
    assert outcome.code == 2 and message in outcome.out + outcome.err


def test_run_saves_outputs_by_name(capsys):
    assert jaxgraph(capsys, "run", "encoder.onnx", "-i", "tokens.npz", "-o", "out.npz").code == 0
    outputs = np.load("out.npz")
    assert outputs["size"].dtype == np.int64
    np.testing.assert_allclose(outputs["pooled"], pooled(tokens(2, 5)), atol=1e-4)


def test_a_converted_model_gives_the_same_values(capsys):
    outcome = jaxgraph(capsys, "convert", "encoder.onnx", "out.json", "--dim", "batch=2,length=5")
    assert outcome.code == 0 and "oneDNN cannot run it" in outcome.out
    outputs = compile(load("out.json"))(feed := tokens(2, 5))
    assert list(outputs) == ["states", "size", "pooled"]
    np.testing.assert_allclose(outputs["pooled"], pooled(feed), atol=1e-4)


def test_a_model_of_onednns_kinds_is_converted_to_those_alone(capsys):
    path, feed = saved(convnet(), "net.onnx"), {"image": np.ones((2, 3, 8, 8), "f4")}
    for batch in (1, 2):  # the second replaces the first
        assert jaxgraph(capsys, "convert", f"--dim=batch={batch}", path, "net.json").code == 0
    converted = load("net.json")
    assert [op.kind for op in converted.ops] == ["Convolution", "ReLU", "Multiply", "Add"]
    got, wanted = (compile(graph)(feed)["features"] for graph in (converted, load(path)))
    np.testing.assert_allclose(got, wanted, atol=1e-5)
    assert {case.kind for case in CASES} - OUR_OWN_KINDS == ONEDNN_KINDS


def test_convert_never_fixes_a_shape_that_a_value_decides(capsys):
    np.savez("in.npz", x=np.ones(6, "f4"), shape=np.array([2, 3]))
    outcome = jaxgraph(capsys, "convert", saved(reshaper(), "r.onnx"), "r.json", "-i", "in.npz")
    assert outcome.code == 2 and "depends on the value of input 1 'shape'" in outcome.err


def test_a_name_on_the_hub_is_downloaded_with_its_data(capsys, monkeypatch, tmp_path):
    fetched, listed = [], ["onnx/model_q4.onnx", "onnx/model.onnx", "onnx/model.onnx_data", "a.py"]

    def download(repository, file):
        fetched.append(f"{repository}/{file}")
        return tmp_path / "encoder.onnx"

    hub = types.ModuleType("huggingface_hub")
    hub.__spec__, hub.list_repo_files, hub.hf_hub_download = object(), lambda _: listed, download
    monkeypatch.setitem(sys.modules, "huggingface_hub", hub)
    assert jaxgraph(capsys, "check", *QUICK, "hf:me/net", "-i", "tokens.npz").code == 0
    assert fetched == ["me/net/onnx/model.onnx_data", "me/net/onnx/model.onnx"]
    outcome = jaxgraph(capsys, "check", *QUICK, "hf:me/net/other.onnx")
    assert outcome.code == 2 and "onnx/model_q4.onnx" in outcome.out + outcome.err


def test_serve_takes_a_model_and_uploads(tmp_path):
    pytest.importorskip("uvicorn")
    from serving import serving

    def request(arrays):
        types = {"int64": "INT64", "float32": "FP32", "float64": "FP64"}
        inputs = [
            {"name": name, "shape": x.shape, "datatype": types[x.dtype.name], "data": x.tolist()}
            for name, x in arrays.items()
        ]
        return {"inputs": inputs}

    def upload(content):
        return {"parameters": {"file:1/model.onnx": base64.b64encode(content).decode()}}

    with serving(tmp_path, "--workers=1", served="encoder.onnx") as server:
        ports = server.get("/v2/models/encoder").json["inputs"]
        assert ports[0] == {"name": "ids", "datatype": "INT64", "shape": [-1, -1]}
        for feed in (tokens(1, 3), tokens(2, 4)):
            *_, last = server.post("/v2/models/encoder/infer", request(feed)).json["outputs"]
            np.testing.assert_allclose(last["data"], pooled(feed).ravel(), atol=1e-4)
        shapes = {"inputs": [{"name": name, "shape": [1, 3]} for name in feed]}
        assert server.post("/v2/models/encoder/explain", shapes).status == 200

        url = "/v2/repository/models/new/load"
        assert server.post(url, upload(reshaper().SerializeToString())).status == 200
        for shape in ((2, 3), (3, 2)):
            feed = {"x": np.ones(6, "f4"), "shape": np.array(shape)}
            assert server.post("/v2/models/new/infer", request(feed)).array.shape == shape
        doubler = model("g (double[n] x) => (double[n] y) { y = Add(x, x) }")
        assert server.post(url, upload(doubler.SerializeToString())).status == 200
        assert server.post("/v2/models/new/infer", request({"x": np.array([0.1])})).array == [0.2]
        with_external_data = (tmp_path / "encoder.onnx").read_bytes()
        assert "no folder to look in" in server.post(url, upload(with_external_data)).error
