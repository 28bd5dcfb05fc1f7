"""Start `jaxgraph serve` on a free loopback port, and talk to it."""

import base64
import http.client
import io
import json
import os
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxgraph import Builder
from jaxgraph.graph.serialize import to_dict

# Lowering this op at one length stalls until a file appears; at another it ends the process.
STALLS, ABORTS, RAISES = 7, 13, 17
PLUGIN = f"""
import os, pathlib, signal, time
import jaxgraph

@jaxgraph.op("Moody")
def moody(x):
    here = pathlib.Path(__file__).parent
    if x.shape[-1] == {STALLS}:
        (here / "stalled").touch()
        while not (here / "release").exists():
            time.sleep(0.01)
    if x.shape[-1] == {ABORTS}:
        os.kill(os.getpid(), signal.SIGKILL)
    if x.shape[-1] == {RAISES}:
        raise RuntimeError("a private detail")
    return x + 1
"""

_rng = np.random.default_rng(0)
WEIGHTS = {"w": _rng.normal(size=(8, 16)).astype("f4"), "b": _rng.normal(size=16).astype("f4")}


def dense():
    """y = relu(x @ w + b)"""
    b = Builder()
    x, w, bias = b.input("x", [4, 8]), b.constant("w", [8, 16]), b.constant("b", [16])
    b.op("ReLU", x @ w + bias).named("y")
    return to_dict(b.build())


def dense_result(x):
    return np.maximum(x.astype("f8") @ WEIGHTS["w"] + WEIGHTS["b"], 0)


def npz(arrays, save=np.savez):
    file = io.BytesIO()
    save(file, **arrays)
    return file.getvalue()


def upload(graph, constants=None, suffix="npz"):
    files = {"file:1/model.json": json.dumps(graph).encode()}
    if constants is not None:
        files[f"file:1/model.{suffix}"] = constants
    return {"parameters": {key: base64.b64encode(data).decode() for key, data in files.items()}}


def request(**arrays):
    inputs = [
        {"name": name, "shape": x.shape, "datatype": "FP32", "data": x.ravel().tolist()}
        for name, x in arrays.items()
    ]
    return {"inputs": inputs}


def with_bytes_changed(data, rng):
    start = rng.randrange(len(data))
    end = start + rng.choice([0, 1, 1, 1, 4, len(data)])
    return data[:start] + rng.randbytes(rng.choice([0, 1, 1, 1, 4])) + data[end:]


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def error(self):
        return self.json["error"]

    @property
    def array(self):
        assert self.status == 200, self.body
        (output,) = self.json["outputs"]
        return np.reshape(output["data"], output["shape"])


@dataclass
class Server:
    process: subprocess.Popen
    port: int
    home: Path
    headers: dict = field(default_factory=dict)

    @property
    def models(self):
        return self.home / "models"

    @property
    def log(self):
        return (self.home / "log").read_text()

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)

    def send(self, method, path, body=None, headers=None):
        with closing(self.connect()) as connection:
            data = json.dumps(body).encode() if isinstance(body, dict) else body
            connection.request(method, path, data, self.headers | (headers or {}))
            response = connection.getresponse()
            return Reply(response.status, response.headers, response.read())

    def get(self, path, headers=None):
        return self.send("GET", path, None, headers)

    def post(self, path, body=None, headers=None):
        return self.send("POST", path, body, headers)

    def infer(self, model, body, headers=None):
        return self.post(f"/v2/models/{model}/infer", body, headers)

    def load(self, model, body=None):
        return self.post(f"/v2/repository/models/{model}/load", body)

    def unload(self, model):
        return self.post(f"/v2/repository/models/{model}/unload")

    def stats(self, model):
        return self.get(f"/v2/models/{model}/stats").json["model_stats"][0]

    @contextmanager
    def stalling(self):
        """Compiles of `moody` at the length `STALLS` go on once this block ends."""
        for name in ("stalled", "release"):
            (self.home / name).unlink(missing_ok=True)
        try:
            yield (self.home / "stalled").exists
        finally:
            (self.home / "release").touch()


@contextmanager
def serving(home, *options, token="", served="models"):
    """A server for `home/models`, which gains the model `dense`."""
    (home / "models").mkdir(exist_ok=True)
    (home / "models/dense.json").write_text(json.dumps(dense()))
    (home / "models/dense.npz").write_bytes(npz(WEIGHTS))
    (home / "plugin.py").write_text(PLUGIN)
    command = [sys.executable, "-m", "jaxgraph", "serve", home / served, "--port=0"]
    with (
        (home / "log").open("a") as log,
        subprocess.Popen(
            [*command, "--disk-cache=false", "--plugin", home / "plugin.py", *options],
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            env=os.environ | {"JAXGRAPH_TOKEN": token},
        ) as process,
    ):
        try:
            line = process.stdout.readline()
            assert " at http://127.0.0.1:" in line, (home / "log").read_text()
            headers = {"Authorization": f"Bearer {token}"} if token else {}
            yield Server(process, int(line.rpartition(":")[2]), home, headers)
        finally:
            process.kill()  # its workers end with it
