"""Uploads outlive the server."""

import errno
import gzip
import json
import os
import stat

import numpy as np
import pytest
from documents import single
from serving import WEIGHTS, dense, dense_result, npz, request, serving, upload

from jaxgraph.graph import GraphError
from jaxgraph.service.config import Config
from jaxgraph.service.messages import Body
from jaxgraph.service.refusal import Refusal
from jaxgraph.service.store import Store, read_stored

X = np.arange(-16, 16, dtype="f4").reshape(4, 8)
ONE_INPUT = request(**{"0": X})
DOUBLED = upload(dense(), npz({name: 2 * array for name, array in WEIGHTS.items()}))


def assert_dense_times(server, factor):
    result = server.infer("dense", request(x=X)).array
    np.testing.assert_allclose(result, factor * dense_result(X), atol=1e-3)


def test_what_was_acknowledged_holds_after_a_kill(tmp_path):
    store = Store(Config(tmp_path / "models"))
    with serving(tmp_path, "--workers=1") as server:
        assert server.load("dense", DOUBLED).status == 200
        assert server.load("dense", single("Nonsense", [2])).status == 400
        packed = gzip.compress(json.dumps(single("Abs", [2])).encode())
        path = "/v2/repository/models/packed/load"
        assert server.post(path, packed, {"Content-Encoding": "gzip"}).status == 200
        assert server.load("gone", single("Abs", [2])).status == server.unload("gone").status == 200
    (tmp_path / "log").unlink()
    with serving(tmp_path, "--workers=1") as server:  # which also writes the folder's files anew
        assert_dense_times(server, 2)
        np.testing.assert_array_equal(server.infer("packed", ONE_INPUT).array, abs(X))
        assert server.infer("gone", ONE_INPUT).status == 404
        assert "serving dense from its upload" in server.log and str(store.path) in server.log
        assert server.log.count("an upload hides") == 1

        (server.models / "dense.npz").write_bytes(npz(WEIGHTS, np.savez_compressed))
        assert_dense_times(server, 2)
        assert server.log.count("an upload hides") == 2

        assert server.load("dense").status == 200
        assert_dense_times(server, 1)
        assert store.names() == ["packed"]


def test_servers_of_one_folder_share_their_uploads(server):
    with serving(server.home, "--workers=1") as other:
        for kind, expected in (("Abs", abs(X)), ("Square", X * X)):
            assert server.load("shared", single(kind, [2])).status == 200
            np.testing.assert_array_equal(other.infer("shared", ONE_INPUT).array, expected)
        assert other.unload("shared").status == 200
    assert server.infer("shared", ONE_INPUT).status == 404


def test_an_upload_that_cannot_be_stored_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with serving(tmp_path, "--workers=1", "--uploads", tmp_path / "file/uploads") as server:
        reply = server.load("dense", DOUBLED)
        assert reply.status == 507 and "--uploads" in reply.error
        assert str(tmp_path) not in reply.error and "cannot store" in server.log
        assert_dense_times(server, 1)


@pytest.mark.parametrize("kept_bytes", [0, 10, 32, 100])
def test_a_damaged_upload_is_an_error_and_not_the_file_that_it_hides(server, kept_bytes):
    assert server.load("dense", DOUBLED).status == 200
    os.truncate(Store(Config(server.models)).find("dense").path, kept_bytes)
    reply = server.infer("dense", request(x=X))
    assert reply.status == 400 and "the stored upload of dense" in reply.error
    assert server.load("dense").status == 200


def test_other_folders_and_ports_have_other_stores(tmp_path):
    (tmp_path / "link").symlink_to("a")
    same = [Config(tmp_path / "a"), Config(tmp_path / "link", port=1)]
    others = [Config(tmp_path / "b/a"), Config(), Config(port=1)]
    assert len({Store(config).path for config in same}) == 1
    assert len({Store(config).path for config in same + others}) == 4


def test_a_full_disk_leaves_the_upload_before(tmp_path, monkeypatch):
    def full(handle):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    store = Store(Config(uploads=tmp_path))
    stored = store.save("net", Body(b"old"))
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(Refusal, match="No space left"):
        store.save("net", Body(b"new"))
    assert store.find("net") == stored and read_stored(stored).data == b"old"
    assert list(tmp_path.iterdir()) == [stored.path]


def test_what_a_crash_left_half_written_is_cleared_away(tmp_path):
    for name in ("tmp1234.upload-draft", "notes.txt"):
        (tmp_path / name).touch()
    assert Store(Config(uploads=tmp_path)).names() == []
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_the_store_is_private(tmp_path):
    config = Config(uploads=tmp_path / "new/uploads")
    path = Store(config).save("net", Body(b"{}")).path
    assert [stat.S_IMODE(each.stat().st_mode) for each in (path, path.parent)] == [0o600, 0o700]
    path.parent.chmod(0o777)
    with pytest.raises(GraphError, match="other users can write"):
        Store(config)


def test_nothing_is_stored_inside_the_served_folder(tmp_path):
    with pytest.raises(Refusal, match="inside the served one"):
        Store(Config(tmp_path, uploads=tmp_path / "uploads")).save("net", Body(b"{}"))
    assert not list(tmp_path.iterdir())
