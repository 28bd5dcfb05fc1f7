"""These need a GPU, as do the `gpu` halves of test_routes.py and test_traps.py."""

import json
import os
import subprocess
import sys

import pytest
from command import small_layer
from gpu_harness import imported_graphs, require_gpu, shipped_graphs
from op_table import CASES

from jaxgraph import compiler
from jaxgraph.driver.check import check
from jaxgraph.driver.fill import sample_inputs


@pytest.fixture(autouse=True)
def gpu():
    require_gpu()


@pytest.mark.parametrize(
    "build",
    [
        *shipped_graphs(),
        *imported_graphs(),
        *(pytest.param(case.build, id=str(case)) for case in CASES),
    ],
)
def test_it_matches_the_reference(build):
    result = check(build(), engine="gpu")
    assert result.passed, result.message


@pytest.mark.parametrize(("engine", "other"), [("gpu", "cpu"), ("cpu", "gpu")])
def test_cpu_and_gpu_share_a_graph(engine, other):
    graph, options = small_layer(), {"engine": engine, "place": {0: other}}
    assert check(graph, **options).status == "PASSED"
    program = compiler.compile(graph, **options)
    (transfer,) = program.executable().transfers
    assert (transfer.source, transfer.target) == (f"{other}:0", f"{engine}:0")
    (y,) = program(sample_inputs(graph)).values()
    assert y.device.platform == engine


def test_bench_times_on_the_gpu_and_leaves_its_memory():
    script = """
from jaxgraph.cli import main
main(["bench", "--jobs=0", "--json=-", "--engine=gpu", "--max-ms-per-prb=100", "layers/ffn"])
import jax
memory = jax.devices("gpu")[0].memory_stats()
assert memory["pool_bytes"] < memory["bytes_limit"] / 4, memory
"""
    clean = {name: value for name, value in os.environ.items() if "XLA_PYTHON" not in name}
    done = subprocess.run([sys.executable, "-c", script], env=clean, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (case,) = json.loads(done.stdout)["cases"]
    assert case["status"] == "PASSED"
    assert case["fused"]["median_ms"] > 0
    assert case["fused"]["transfers"] == 0
