"""Guards, bounds, and staying up."""

import asyncio
import gzip
import json
import random
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from urllib.parse import quote

import numpy as np
import psutil
import pytest
import uvicorn
from command import jaxgraph
from documents import single
from serving import (
    ABORTS,
    RAISES,
    STALLS,
    dense,
    dense_result,
    eventually,
    npz,
    request,
    serving,
    upload,
    with_bytes_changed,
)
from starlette.routing import Router

from jaxgraph.graph import GraphError
from jaxgraph.service.access import require_token
from jaxgraph.service.connection import Connection

TOKEN = "0123456789abcdef"
X = np.ones((4, 8), "f4")


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    bounds = "--max-body=1M", "--max-memory=16M", "--max-queue=3", "--workers=1"
    home = tmp_path_factory.mktemp("strict")
    with serving(home, *bounds, "--allow-host=models.test", token=TOKEN) as running:
        yield running


def ones(*shape):
    return request(**{"0": np.ones(shape, "f4")})


def in_progress(server):
    return server.get("/v2/models/dense/stats").json["requests"]


def assert_serves(server):
    assert server.get("/v2/health/live").status == 200
    np.testing.assert_allclose(
        server.infer("dense", request(x=X)).array, dense_result(X), atol=1e-5
    )


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]"}, 200),
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Host": "localhost:1", "Origin": "http://localhost:2"}, 403),
        ({"Host": "rebound.test", "Origin": "http://rebound.test"}, 403),
        ({"Host": "127.0.0.1.rebound.test"}, 403),
        ({"Host": "localhost@rebound.test"}, 403),
        ({"Host": ""}, 403),
        ({"Origin": "https://page.test"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
    ],
)
def test_foreign_hosts_and_origins_are_refused(server, headers, status):
    reply = server.post("/v2/repository/index", None, headers)
    assert reply.status == status and "Access-Control-Allow-Origin" not in reply.headers


def test_the_token(strict):
    for wrong in ("", "Bearer", f"Bearer {TOKEN[:-1]}", f"Basic {TOKEN}", "Bearer é"):
        reply = strict.get("/v2/models/dense", {"Authorization": wrong})
        assert (reply.status, reply.headers["WWW-Authenticate"]) == (401, "Bearer")
    assert strict.get("/v2/health/ready", {"Authorization": ""}).status == 200
    assert strict.get("/v2/models/dense", {"Host": "models.test:443"}).status == 200
    assert strict.get("/v2/models/dense", {"Host": "other.test"}).status == 403
    assert TOKEN not in strict.log


@pytest.mark.parametrize("host", ["0.0.0.0", "::"])
def test_it_will_not_listen_elsewhere_without_a_token(capsys, monkeypatch, host):
    monkeypatch.delenv("JAXGRAPH_TOKEN", raising=False)
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it tried to listen"))
    outcome = jaxgraph(capsys, "serve", "--host", host)
    assert outcome.code == 2 and "needs a token" in outcome.err
    require_token(host, TOKEN)
    with pytest.raises(GraphError, match="16 or more"):
        require_token(host, "short")


def test_start_up_errors(capsys, server, tmp_path):
    (tmp_path / "empty").write_text("\r\n")
    for words, message in [
        ([f"--port={server.port}"], "cannot listen"),
        (["--port=0", tmp_path / "absent"], "cannot serve it"),
        (["--port=0", tmp_path / "empty"], "cannot serve it"),
        (["--port=0", "--token-file", tmp_path / "empty"], "token file is empty"),
    ]:
        outcome = jaxgraph(capsys, "serve", *words)
        assert outcome.code == 2 and message in outcome.err


def test_unknown_endpoints_get_errors_in_the_protocols_form(server):
    assert "no endpoint" in server.get("/v1/models").error
    reply = server.get("/v2/models/dense/infer")
    assert (reply.status, reply.headers["Allow"]) == (405, "POST") and reply.error


def test_a_large_body_is_refused_before_it_is_sent(strict):
    reply = strict.infer("dense", None, {"Content-Length": str(2**40)})
    assert reply.status == 413 and "--max-body" in reply.error


def test_the_body_bound_holds_in_chunks_and_under_compression(strict):
    assert strict.infer("dense", iter([bytes(2**19)] * 3)).status == 413
    reply = strict.infer("dense", gzip.compress(bytes(2**26)), {"Content-Encoding": "gzip"})
    assert reply.status == 413 and "decompressed" in reply.error
    assert strict.infer("dense", b"{}", {"Content-Encoding": "br"}).status == 415
    assert_serves(strict)


def test_endless_headers_are_cut_off(server):
    with (
        socket.create_connection(("127.0.0.1", server.port)) as raw,
        pytest.raises(ConnectionError),
    ):
        raw.sendall(b"GET /v2 HTTP/1.1\r\nHost: localhost\r\nFiller: ")
        for _ in range(1000):
            raw.sendall(b"x" * 2**16)


def test_an_offer_of_http2_is_passed_over(server):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": ""}
    assert server.infer("dense", request(x=X), offer).array.shape == (4, 16)


@pytest.mark.parametrize("sent", [b"", b"GET /v2 HT"])
def test_a_connection_that_never_finishes_a_request_is_closed(sent):
    async def exchange():
        config = uvicorn.Config(Router(), timeout_keep_alive=0.01, ws="none", log_config=None)
        ours, theirs = socket.socketpair()
        ours.sendall(sent)
        await asyncio.get_running_loop().connect_accepted_socket(
            lambda: Connection(config, uvicorn.server.ServerState(), {}), theirs
        )
        reader, writer = await asyncio.open_connection(sock=ours)
        with closing(writer), suppress(ConnectionResetError):
            return await asyncio.wait_for(reader.read(), 120)

    assert not asyncio.run(exchange())


def test_fuzzed_requests_get_only_our_errors(server):
    rng, statuses = random.Random(0), set()
    inference = json.dumps(request(x=X)).encode()
    sound = {
        "/v2/models/dense/infer": inference,
        "/v2/models/dense/explain": b'{"inputs": [{"name": "x", "shape": [4, 7]}], "emit": "hlo"}',
        "/v2/repository/index": b'{"ready": true}',
        "/v2/repository/models/fuzzed/load": json.dumps(single("Abs", [2])).encode(),
    }
    odd_headers = [
        *[{}] * 8,
        *({"Inference-Header-Content-Length": n} for n in ("0", "9", "-1", "x", "9" * 30, "²")),
        *({"Content-Encoding": name} for name in ("gzip", "deflate", "identity", "\xff")),
    ]
    for _ in range(400):
        path, body = rng.choice(list(sound.items()))
        if rng.random() < 0.2:
            path = quote(with_bytes_changed(path.encode(), rng) or b"/")
        reply = server.post(path, with_bytes_changed(body, rng), rng.choice(odd_headers))
        assert reply.status == 200 or (400 <= reply.status < 500 and reply.error), reply
        statuses.add(reply.status)
    assert {200, 400, 404, 415} <= statuses
    assert_serves(server)


def test_the_memory_bound_is_checked_before_compiling(strict):
    strict.load("outer", single("Add", [2, 1], [1, 2]))
    reply = strict.infer("outer", request(**{"0": np.ones((9000, 1)), "1": np.ones((1, 9000))}))
    assert reply.status == 413 and "--max-memory" in reply.error
    huge = {"inputs": [{"name": "0", "shape": [2**24, 1]}]}
    assert strict.post("/v2/models/outer/explain", huge).status == 413
    assert strict.stats("outer")["cache"]["misses"] == 0
    bomb = npz({"w": np.zeros((8, 2**20), "f4")}, np.savez_compressed)
    assert strict.load("bomb", upload(dense(), bomb)).status == 413


def test_a_client_that_leaves_holds_no_memory(strict):
    def used():
        return strict.get("/v2/models/stats").json["memory"]["used_bytes"]

    before = used()
    with closing(strict.connect()) as connection:
        headers = strict.headers | {"Content-Length": "900000"}
        connection.request("POST", "/v2/models/dense/infer", bytes(500_000), headers)
        eventually(lambda: used() >= before + 500_000)
    eventually(lambda: used() <= before)


def test_a_slow_compile_fills_only_its_own_queue_and_happens_once(strict):
    strict.load("moody", single("Moody", [2]))
    with ThreadPoolExecutor(3) as pool:
        with strict.stalling() as stalled:
            waiting = [pool.submit(strict.infer, "moody", ones(STALLS)) for _ in range(3)]
            eventually(lambda: stalled() and in_progress(strict) == 3)
            reply = strict.infer("moody", ones(2))
            assert (reply.status, reply.headers["Retry-After"]) == (503, "1")
            assert strict.get("/v2/models/moody/ready").status == 200
            assert_serves(strict)  # in the same worker, and it has to compile too
            assert strict.infer("dense", request(x=np.ones((5, 8)))).status == 200
        assert [each.result().array.tolist() for each in waiting] == [[2] * STALLS] * 3
    stats = strict.stats("moody")
    assert (stats["cache"]["misses"], stats["cache"]["hits"]) == (1, 2)
    assert stats["inference_stats"]["fail"]["count"] == 1


def test_a_fault_of_ours_is_logged_and_not_sent(server):
    server.load("moody", single("Moody", [2]))
    reply = server.infer("moody", ones(RAISES))
    assert reply.status == 500 and "private" not in reply.error and "private" in server.log


def workers_started(server):
    return server.log.count("started worker")


def test_the_requests_of_a_killed_worker_run_again_together(server):
    server.load("moody", single("Moody", [2]))
    pid, before = server.stats("moody")["worker_pid"], workers_started(server)
    with ThreadPoolExecutor(16) as pool:
        with server.stalling() as stalled:
            pending = [pool.submit(server.infer, "moody", ones(STALLS)) for _ in range(16)]
            eventually(lambda: stalled() and in_progress(server) == 16)
            psutil.Process(pid).kill()
        assert [each.result().array.tolist() for each in pending] == [[2] * STALLS] * 16
    assert workers_started(server) == before + 1
    assert server.stats("moody")["cache"]["hits"] == 15


def test_a_request_that_kills_its_worker_fails_alone(server):
    server.load("moody", single("Moody", [2]))
    before = workers_started(server)
    with ThreadPoolExecutor(9) as pool:
        with server.stalling() as stalled:
            innocent = [pool.submit(server.infer, "moody", ones(2, STALLS)) for _ in range(8)]
            eventually(lambda: stalled() and in_progress(server) == 8)
            guilty = pool.submit(server.infer, "moody", ones(ABORTS))
            eventually(lambda: workers_started(server) == before + 2)  # the quarantine
        assert guilty.result().status == 500 and "died" in guilty.result().error
        assert all((each.result().array == 2).all() for each in innocent)
    assert workers_started(server) <= before + 3
    assert_serves(server)
    assert (server.infer("moody", ones(2)).array == 2).all()  # an upload outlives its worker


def test_a_request_that_takes_too_long_ends_with_its_worker(tmp_path):
    (tmp_path / "models").mkdir()
    (tmp_path / "models/moody.json").write_text(json.dumps(single("Moody", [2])))
    with serving(tmp_path, "--workers=1", "--timeout=0.5") as server, server.stalling():
        eventually(lambda: server.get("/v2/models/moody/stats").status == 200)
        pid = server.stats("moody")["worker_pid"]
        reply = server.infer("moody", ones(STALLS))
        assert reply.status == 503 and "--timeout" in reply.error
        eventually(lambda: not psutil.pid_exists(pid))
        eventually(lambda: server.get("/v2/models/moody/stats").status == 200)


def test_a_worker_that_outgrows_the_cache_is_replaced(tmp_path):
    with serving(tmp_path, "--workers=1", "--max-cache=8M") as server:
        pid = server.stats("dense")["worker_pid"]
        assert_serves(server)
        eventually(lambda: not psutil.pid_exists(pid))
        assert "outgrew --max-cache" in server.log
        assert_serves(server)


def test_sigterm_drains(tmp_path):
    with serving(tmp_path, "--workers=1") as server, ThreadPoolExecutor(1) as pool:
        server.load("moody", single("Moody", [2]))
        front = psutil.Process(server.process.pid)
        worker = psutil.Process(server.stats("moody")["worker_pid"])
        with server.stalling() as stalled:
            pending = pool.submit(server.infer, "moody", ones(STALLS))
            eventually(stalled)
            for process in (front, worker):  # as a service manager would
                process.send_signal(signal.SIGTERM)
            eventually(lambda: all(c.status != "LISTEN" for c in front.net_connections()))
        assert (pending.result().array == 2).all()
        assert server.process.wait(120) == 0
        assert not worker.is_running() and "ERROR" not in server.log
