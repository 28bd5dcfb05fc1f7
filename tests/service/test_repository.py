"""The folder, uploads, and the endpoints that look into a model."""

import json
import os
from urllib.parse import quote

import numpy as np
import pytest
from documents import single
from serving import WEIGHTS, dense, dense_result, eventually, npz, request, upload

import jaxgraph

X = np.arange(-16, 16, dtype="f4").reshape(4, 8)
ONE_INPUT = request(**{"0": X})


def states(server, body=None):
    return {entry["name"]: entry for entry in server.post("/v2/repository/index", body).json}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_folder_is_served_as_it_is_now(server):
    path = server.models / "live.json"
    assert server.infer("live", ONE_INPUT).status == 404
    path.write_text(json.dumps(single("Abs", [2])))
    np.testing.assert_array_equal(server.infer("live", ONE_INPUT).array, abs(X))
    path.write_text("{")
    assert "not valid JSON" in server.infer("live", ONE_INPUT).error
    assert states(server)["live"]["state"] == "UNAVAILABLE"
    assert "live" not in states(server, {"ready": True})
    path.write_text(json.dumps(single("Square", [2]), indent=1), "utf-8-sig", newline="\r\n")
    np.testing.assert_array_equal(server.infer("live", ONE_INPUT).array, X * X)
    path.unlink()
    assert server.infer("live", ONE_INPUT).status == 404


def test_a_graph_that_was_saved_with_values(server):
    weights, path = np.eye(8, dtype="f4") * 2, server.models / "saved.json"
    jaxgraph.save(jaxgraph.from_jax(lambda x: x @ weights, -X), path)
    np.testing.assert_array_equal(server.infer("saved", request(x=X)).array, 2 * X)
    path.with_suffix(".safetensors").write_bytes(b"")
    assert "not the one that was saved" in server.infer("saved", request(x=X)).error
    path.with_suffix(".safetensors").unlink()
    assert "saved.safetensors is missing" in server.infer("saved", request(x=X)).error
    path.unlink()


def test_an_upload_hides_a_file_and_changes_none(server):
    before = contents(server.models)
    assert server.load("dense", upload(single("Abs", [2]))).status == 200
    np.testing.assert_array_equal(server.infer("dense", ONE_INPUT).array, abs(X))
    assert server.load("dense", upload(single("Nonsense", [2]))).status == 400
    np.testing.assert_array_equal(server.infer("dense", ONE_INPUT).array, abs(X))
    assert server.unload("dense").status == 200
    assert states(server)["dense"]["reason"] == "unloaded"
    assert server.get("/v2/models/dense/ready").status == 400
    assert server.load("dense", {"parameters": {"config": "{}"}}).status == 200
    np.testing.assert_allclose(
        server.infer("dense", request(x=X)).array, dense_result(X), atol=1e-4
    )
    assert contents(server.models) == before


@pytest.mark.parametrize("wrap", [lambda g: g, lambda g: {"parameters": {"config": json.dumps(g)}}])
def test_a_graph_alone_needs_no_base64(server, wrap):
    assert server.load("plain", wrap(single("Abs", [2]))).status == 200
    assert server.load("plain").status == server.load("plain", {}).status == 200
    np.testing.assert_array_equal(server.infer("plain", ONE_INPUT).array, abs(X))
    assert server.unload("plain").status == 200
    assert server.load("plain").status == 404


def test_unloading_gives_the_memory_back(server):
    def used():
        return server.get("/v2/models/stats").json["memory"]["used_bytes"]

    before, weights = used(), {"w": np.zeros((8, 2**16), "f4"), "b": np.zeros(2**16, "f4")}
    for _ in range(2):
        assert server.load("wide", upload(dense(), npz(weights))).status == 200
    assert used() > before + weights["w"].nbytes
    server.unload("wide")
    eventually(lambda: used() <= before)


@pytest.mark.parametrize(
    "name",
    ["..%2Foutside", "..%5Coutside", "%2E%2E", "{home}%2Foutside", "a%00b", "x" * 300, "%1B[2J"],
)
def test_a_name_never_leaves_the_folder(server, name):
    (server.home / "outside.json").write_text(json.dumps(single("Abs", [2])))
    name = name.format(home=quote(str(server.home), safe=""))
    before = contents(server.models)
    for reply in (server.get(f"/v2/models/{name}"), server.load(name), server.load(name, dense())):
        assert reply.status in (400, 404) and reply.error.replace("\n", "").isprintable()
    assert contents(server.models) == before


def test_an_uploaded_file_cannot_name_one_on_the_server(server):
    reply = server.load("sly", upload(str(server.models / "dense.json")))
    assert reply.status == 400 and "expected a JSON object" in reply.error


def test_links_and_special_files(server):
    (server.home / "outside.json").write_text(json.dumps(single("Abs", [2])))
    (server.models / "out.json").symlink_to(server.home / "outside.json")
    (server.models / "alias.json").symlink_to("dense.json")
    (server.models / "loop.json").symlink_to("loop.json")
    os.mkfifo(server.models / "pipe.json")
    assert server.get("/v2/models/alias").status == 200
    assert "leads out of the served folder" in server.get("/v2/models/out").error
    assert "leads to no file" in server.get("/v2/models/loop").error
    assert "not a regular file" in server.get("/v2/models/pipe").error


def test_two_files_of_constants_are_ambiguous(server):
    for suffix in ("json", "npz", "safetensors"):
        (server.models / f"twice.{suffix}").write_text("")
    assert "both twice.npz and twice.safetensors" in server.get("/v2/models/twice").error


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_pickle_is_never_loaded(server, tmp_path):
    reply = server.load("trap", upload(dense(), npz({"w": np.array([Trap(tmp_path / "ran")])})))
    assert reply.status == 400 and not (tmp_path / "ran").exists()
    reply = server.load("trap", {"parameters": {"file:1/model.py": ""}})
    assert "must end in .json" in reply.error


@pytest.mark.parametrize(
    ("constants", "message"),
    [
        (npz({"weights": WEIGHTS["w"]}), "'weights' is not an input"),
        (npz({"w": WEIGHTS["w"][:5]}), "op 0 (MatMul)"),
        (npz(WEIGHTS)[:-40], "the constants of unfit"),
        (b"", "the constants of unfit"),
    ],
    ids=["name", "shape", "cut", "empty"],
)
def test_constants_that_do_not_fit(server, constants, message):
    reply = server.load("unfit", upload(dense(), constants))
    assert reply.status == 400 and message in reply.error and "/tmp" not in reply.error


def test_clients_text_stays_text_in_the_log(server):
    graph = single("Abs", [2], **{"a\x1b[31m\n2030-01-01 ERROR forged": 1})
    assert server.load("noisy", graph).status == 400
    assert "cannot load noisy" in server.log
    assert "\x1b" not in server.log and "\n2030" not in server.log


def test_explain(server):
    at_shape = {"inputs": [{"name": "x", "shape": [33, 8]}], "emit": "stablehlo"}
    record = server.post("/v2/models/dense/explain", at_shape).json
    assert [op["kind"] for op in record["ops"]] == ["MatMul", "Add", "ReLU"]
    assert record["kernels"] and "33x8xf32" in record["text"]
    assert "text" not in server.get("/v2/models/dense/explain").json
    assert "did you mean inputs?" in server.post("/v2/models/dense/explain", {"input": []}).error


def test_bench_and_profile(server):
    (case,) = server.post("/v2/models/dense/bench", {"max_ms": 20}).json["cases"]
    assert case["status"] == "PASSED"
    assert all(case[variant]["median_ms"] > 0 for variant in ("fused", "unfused", "xla"))
    record = server.post("/v2/models/dense/profile", {"max_ms": 20, "emit": "tree"}).json
    assert record["profile"]["whole_ms"] > 0 and "MatMul" in record["text"]
