import numpy as np
import pytest
from command import small_layer

import jaxgraph
from jaxgraph.compiler import Bound, Options
from jaxgraph.driver.bench import runner
from jaxgraph.driver.bench.runner import run_case
from jaxgraph.driver.benchdnn.commandline import CommandLine
from jaxgraph.driver.timing import cold
from jaxgraph.driver.timing.contender import Contender


@pytest.fixture
def run(tmp_path):
    jaxgraph.save(small_layer(), tmp_path / "layer.json")

    def run(options):
        words = [*options.split(), str(tmp_path / "layer.json")]
        return run_case(CommandLine({"mode": "C"}).read(words).cases[0])

    return run


def test_bench_from_python():
    result = jaxgraph.bench(small_layer(), inputs={0: np.ones((3, 8), np.float32)}, runs=6)
    assert result.status == "PASSED" and result.flops == 2 * 3 * 8 * 16 + 2 * 3 * 16
    assert {name: v.partitions for name, v in result.variants.items()} == {
        "fused": 1,
        "unfused": 3,
        "xla": 1,
    }
    assert result.speedup == result.timing("unfused").median_ms / result.timing().median_ms
    assert result.variants["xla"].impl == "xla" and result.dispatch_ms > 0
    assert repr(result).startswith("PASSED graph\n  fused ")


@pytest.mark.parametrize(
    ("mode", "status", "runs"),
    [("I", "INITIALIZED", 0), ("R", "EXECUTED", 0), ("B", "PASSED", 0), ("S", "EXECUTED", 1)],
)
def test_modes(run, mode, status, runs):
    result = run(f"--mode={mode} --kernels=xla")
    assert (result.status, result.compared) == (status, 0)
    assert (result.timing().runs if result.timing() else 0) == runs


def test_a_wrong_baseline_is_not_timed(monkeypatch):
    outputs = Bound.outputs

    def wrong_when_unfused(bound):
        return {i: y + (len(bound.executable.partitions) > 1) for i, y in outputs(bound).items()}

    monkeypatch.setattr(Bound, "outputs", wrong_when_unfused)
    result = jaxgraph.bench(small_layer(), runs=1, kernels="xla")
    assert (result.status, result.reason, result.mismatches) == ("FAILED", "unfused program", 64)
    assert result.speedup is None


def test_expected_counts(run):
    assert run("--mode=I --cut=3 --expected-n-partitions=2").status == "INITIALIZED"
    wrong = run("--mode=I --kernels=xla --expected-n-kernels=9")
    assert (wrong.status, wrong.reason) == ("UNTESTED_FAILED", "Wrong number of kernels")


def test_skip_impl_passes_over_implementations(run):
    assert run("--mode=I --skip-impl=jit").fused.impl == "xla"
    assert run("--mode=I --skip-impl=jit,xla").reason == "Skip-impl option hit"
    assert run("--mode=I --alg=wino").reason == "Case not supported"


def test_a_case_too_large_is_skipped_before_it_allocates(run, monkeypatch):
    monkeypatch.setattr(runner, "expect", None)
    for options in ("--mb=2000000000", "--max-memory=1K"):
        result = run(options)
        assert (result.status, result.reason) == ("SKIPPED", "Not enough RAM")
    assert run("").reason == "Internal error"


def test_an_absent_device_is_an_error(run):
    result = run("--engine=gpu:99")
    assert result.failed and result.bad_input and "not available" in result.message


@pytest.mark.parametrize(("mode", "moving"), [("wei", [1, 2]), ("all", [0, 1, 2])])
def test_cold_cache_rotates_buffers(monkeypatch, mode, moving):
    graph = small_layer()
    arrays = jaxgraph.sample_inputs(graph)
    contender = Contender.of(graph, arrays, Options(kernels="xla"))
    (partition,) = contender.bound.executable.partitions
    addresses = {t.id: [] for t in partition.inputs}
    call = type(partition.compiled).__call__

    def spy(compiled, *operands):
        for tensor, array in zip(partition.inputs, operands, strict=False):
            addresses[tensor.id].append(array.unsafe_buffer_pointer())
        return call(compiled, *operands)

    monkeypatch.setattr(cold, "cache_bytes", lambda: 2048)
    rotate = cold.rotating(contender.bound, contender.inputs, cold.parse_cold_cache(mode), [])
    monkeypatch.setattr(type(partition.compiled), "__call__", spy)
    for _ in range(4):
        rotate()
    assert {i: len(set(seen)) for i, seen in addresses.items()} == {
        i: 4 if i in moving else 1 for i in range(3)
    }
