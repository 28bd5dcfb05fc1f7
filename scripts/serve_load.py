"""Measure `jaxgraph serve` through tritonclient, on a server that this starts on loopback.

python scripts/serve_load.py latency    time over HTTP beside time in process
python scripts/serve_load.py soak       many clients, mixed shapes, every value checked
"""

import argparse
import multiprocessing
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import tritonclient.http as triton

import jaxgraph
from jaxgraph.driver.timing import Budget, measure

WIDTH = 64
ROWS = (1, 2, 3, 5, 8, 13, 16, 31, 32, 64, 100, 128)
WEIGHTS = {
    name: np.random.default_rng(0).normal(size=shape).astype("f4")
    for name, shape in (("w", (WIDTH, WIDTH)), ("b", WIDTH))
}
REFERENCES = {
    "dense": lambda x: np.maximum(np.einsum("ij,jk", x, WEIGHTS["w"]) + WEIGHTS["b"], 0),
    "softmax": lambda x: np.exp(x) / np.exp(x).sum(-1, keepdims=True),
}


def build(model):
    b = jaxgraph.Builder()
    x = b.input("x", [8, WIDTH])
    if model == "dense":
        y = b.op("ReLU", x @ b.constant("w", [WIDTH, WIDTH]) + b.constant("b", [WIDTH]))
    else:
        y = b.op("SoftMax", x, axis=-1)
    return b.build(y.named("y"))


@contextmanager
def server():
    with tempfile.TemporaryDirectory() as folder:
        for model in REFERENCES:
            jaxgraph.save(build(model), Path(folder, f"{model}.json"))
        np.savez(Path(folder, "dense.npz"), **WEIGHTS)
        command = [sys.executable, "-m", "jaxgraph", "serve", folder, "--port=0"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            try:
                yield process.stdout.readline().split("//")[1].strip(), psutil.Process(process.pid)
            finally:
                process.terminate()


def infer(client, model, x, binary):
    given = triton.InferInput("x", list(x.shape), "FP32")
    given.set_data_from_numpy(x, binary_data=binary)
    wanted = [triton.InferRequestedOutput("y", binary)]
    return client.infer(model, [given], outputs=wanted).as_numpy("y")


def median_ms(call, *arguments):
    return measure({"call": lambda: call(*arguments)}, Budget(ms=1000))["call"].median_ms


def latency(address):
    program = jaxgraph.compile(build("dense"), WEIGHTS)
    client = triton.InferenceServerClient(address)
    client.get_model_repository_index()  # waits until every worker has started
    print("| Tensor, each way | Form | In process, ms | Over HTTP, ms |\n|---|---|---|---|")
    for rows, binary in ((8, True), (8, False), (4096, True), (4096, False), (2**18, True)):
        x = np.random.default_rng(0).normal(size=(rows, WIDTH)).astype("f4")
        local = median_ms(lambda x: np.asarray(program({"x": x})["y"]), x)
        remote = median_ms(infer, client, "dense", x, binary)
        form = "binary" if binary else "JSON"
        print(f"| {x.nbytes >> 10:,} KiB | {form} | {local:.3f} | {remote:.2f} |")
    return 0


def send_many(address, seed, count):
    """How many requests failed, and how many gave a wrong value."""
    rng, errors, wrong = np.random.default_rng(seed), 0, 0
    with triton.InferenceServerClient(address) as client:
        for _ in range(count):
            model = str(rng.choice(list(REFERENCES)))
            x = rng.normal(size=(rng.choice(ROWS), WIDTH)).astype("f4")
            try:
                y = infer(client, model, x, binary=bool(rng.random() < 0.75))
            except (triton.InferenceServerException, OSError) as error:
                print(error, file=sys.stderr)
                errors += 1
                continue
            expected = REFERENCES[model](x.astype("f8"))
            limit = 1e-5 * abs(expected).max()
            wrong += y.shape != expected.shape or not (abs(y - expected) <= limit).all()
    return errors, wrong


def soak(address, process, clients, requests, rounds=10):
    """The first round starts cold, so all clients meet each new signature at once."""
    share, failures = requests // (clients * rounds), np.zeros(2, int)
    with multiprocessing.get_context("spawn").Pool(clients) as pool:
        for number in range(rounds):
            start = time.perf_counter()
            jobs = [(address, (number, n), share) for n in range(clients)]
            failures += np.sum(pool.starmap(send_many, jobs), axis=0)
            rate = share * clients / (time.perf_counter() - start)
            resident = sum(p.memory_info().rss for p in (process, *process.children())) / 2**20
            done = (number + 1) * share * clients
            print(f"{done:7,} requests  {rate:6,.0f} a second  {resident:7.1f} MiB resident")
    with triton.InferenceServerClient(address) as client:
        compiles = sum(
            m["cache"]["misses"] for m in client.get_inference_statistics()["model_stats"]
        )
    print(f"{failures[0]} errors, {failures[1]} wrong values")
    print(f"{compiles} compiles for {len(ROWS) * len(REFERENCES)} signatures")
    return int(failures.any())


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=("latency", "soak"))
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--requests", type=int, default=10_000)
    args = parser.parse_args()
    with server() as (address, process):
        if args.what == "latency":
            return latency(address)
        return soak(address, process, args.clients, args.requests)


if __name__ == "__main__":
    sys.exit(main())
