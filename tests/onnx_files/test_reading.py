"""Files that are cut, corrupt or too large, and external data."""

import random
import subprocess
import sys

import numpy as np
import psutil
import pytest
from onnx_models import DENSE, encoder, model, onnx, pooled, saved, tokens

import jaxgraph
from jaxgraph import GraphError


def assert_encodes(graph):
    feed = tokens(2, 3)
    np.testing.assert_allclose(jaxgraph.compile(graph)(feed)["pooled"], pooled(feed), atol=1e-4)


def with_external_entry(folder, **entries):
    path = saved(encoder(), folder / "model.onnx", external=True)
    made = onnx.load(path, load_external_data=False)
    for entry in made.graph.initializer[0].external_data:
        entry.value = entries.get(entry.key, entry.value)
    path.write_bytes(made.SerializeToString())
    return path


def test_no_part_of_a_file_loads(tmp_path):
    whole, path = encoder().SerializeToString(), tmp_path / "cut.onnx"
    for end in (*range(12), *range(12, len(whole), 499), *range(len(whole) - 12, len(whole))):
        path.write_bytes(whole[:end])
        with pytest.raises(GraphError, match=r"cut\.onnx: .*(cut short|empty|damaged)"):
            jaxgraph.load(path)


def test_changed_bytes_give_a_graph_or_a_refusal(tmp_path):
    rng, path, refused = random.Random(0), tmp_path / "model.onnx", 0
    whole = model(
        "g (float[2, 3] x) => (float[3, 2] y) { s = Add(x, w)  y = Transpose<perm=[1, 0]>(s) }",
        w=np.ones(3, "f4"),
    ).SerializeToString()
    for _ in range(300):
        changed = bytearray(whole)
        changed[rng.randrange(len(whole))] = rng.choice([0, 1, 2, 7, 127, 255, rng.randrange(256)])
        path.write_bytes(changed)
        try:
            jaxgraph.load(path)
        except GraphError:
            refused += 1
    assert refused > 150


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html>", "web page"),
        (b"PK\3\4rest", "zip archive"),
        (bytes(100), "no ONNX model"),
    ],
)
def test_other_files_are_named_for_what_they_are(tmp_path, content, words):
    (path := tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(GraphError, match=words):
        jaxgraph.load(path)


def test_an_oversized_file_is_refused_unread_and_without_jax(tmp_path):
    with (path := tmp_path / "huge.onnx").open("wb") as file:
        file.truncate(1 << 36)
    code = (
        "import sys; from jaxgraph.cli import main; code = main(sys.argv[1:]);"
        "sys.exit(code + len({'jax', 'onnx'} & set(sys.modules)))"
    )
    done = subprocess.run([sys.executable, "-c", code, "check", path], capture_output=True)
    assert done.returncode == 2 and b"at most 2 GiB" in done.stderr


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda graph: graph.initializer[0].ClearField("raw_data"), "holds 0 bytes"),
        (lambda graph: graph.initializer[0].dims.append(2), "needs 12,800"),
        (lambda graph: graph.initializer[0].dims.append(1 << 40), "limit of 1 TiB"),
        (lambda graph: graph.initializer[0].dims.append(-1), "negative"),
        (lambda graph: graph.initializer.pop(), "'dense', which nothing defines"),
        (lambda graph: graph.node.pop(), "nothing defines its output 'pooled'"),
        (lambda graph: graph.node[0].input.__setitem__(0, "states"), "cycle"),
    ],
)
def test_an_unsound_model_is_refused(change, words):
    change((made := encoder()).graph)
    with pytest.raises(GraphError, match=words):
        jaxgraph.load(made)


def test_all_missing_ops_are_listed_at_once():
    made = model("g (float[n] x) => (float[n] y) { a = Frob(x)  b = Relu(a)  y = Twiddle(b) }")
    with pytest.raises(GraphError, match=r"Frob.*Twiddle"):
        jaxgraph.load(made)


def test_nodes_may_come_in_any_order_and_the_proto_is_left_alone():
    made = encoder()
    made.graph.node.reverse()
    before = made.SerializeToString()
    graph = jaxgraph.load(made)
    assert made.SerializeToString() == before
    made.Clear()
    assert_encodes(graph)


def test_external_data_is_mapped(tmp_path):
    graph = jaxgraph.load(saved(encoder(), tmp_path / "model.onnx", external=True))
    assert_encodes(graph)
    with (tmp_path / "weights.data").open("r+b") as file:
        file.seek(-4, 2)
        file.write(np.float32(7).tobytes())
    assert graph.values[graph.find("dense").id][-1, -1] == 7 != DENSE[-1, -1]


def test_a_model_of_16_gib_loads_without_reading_its_weights(tmp_path):
    made = model("g (float[1, 65536] x) => (float[1, 65536] y) { y = MatMul(x, w) }")
    weights = made.graph.initializer.add(name="w", dims=[65536] * 2, data_type=1, data_location=1)
    weights.external_data.add(key="location", value="w.data")
    (tmp_path / "model.onnx").write_bytes(made.SerializeToString())
    with (tmp_path / "w.data").open("wb") as file:
        file.truncate(1 << 34)
    before = psutil.Process().memory_info().rss
    program = jaxgraph.compile(jaxgraph.load(tmp_path / "model.onnx"))
    assert program.graph.find("w").nbytes == 1 << 34
    assert psutil.Process().memory_info().rss - before < 1 << 29


def test_external_data_stays_in_the_folder(tmp_path):
    (secret := tmp_path / "secret").write_bytes(bytes(1 << 16))
    for n, location in enumerate(["../secret", str(secret), "link", "up/secret"]):
        (folder := tmp_path / str(n)).mkdir()
        (folder / "link").symlink_to(secret)
        (folder / "up").symlink_to(tmp_path)
        with pytest.raises(GraphError, match="outside the model's folder"):
            jaxgraph.load(with_external_entry(folder, location=location))


def test_a_model_and_its_data_may_be_links_into_one_folder(tmp_path):
    """As in Hugging Face's cache."""
    for folder in ("blobs", "snapshot"):
        (tmp_path / folder).mkdir()
    saved(encoder(), tmp_path / "blobs/model.onnx", external=True)
    for name, blob in (("model.onnx", "1"), ("weights.data", "2")):
        target = (tmp_path / "blobs" / name).rename(tmp_path / "blobs" / blob)
        (tmp_path / "snapshot" / name).symlink_to(target)
    assert_encodes(jaxgraph.load(tmp_path / "snapshot/model.onnx"))


@pytest.mark.parametrize(
    ("entries", "words"),
    [
        ({"location": "gone"}, "cannot read its data file 'gone'"),
        ({"location": "."}, "not a regular file"),
        ({"offset": "99999"}, "is cut short"),
        ({"offset": "-4"}, "damaged"),
        ({"length": "8"}, "wrong offset or length"),
    ],
)
def test_broken_external_data_is_refused(tmp_path, entries, words):
    with pytest.raises(GraphError, match=words):
        jaxgraph.load(with_external_entry(tmp_path, **entries))


def test_a_proto_reads_no_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    made = onnx.load(with_external_entry(tmp_path), load_external_data=False)
    with pytest.raises(GraphError, match="no folder to look in"):
        jaxgraph.load(made)
