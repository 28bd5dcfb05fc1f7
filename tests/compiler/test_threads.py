import json

import layers
import numpy as np
import pytest
from kernel_harness import needs_kernels

import jaxgraph
from jaxgraph.cli import main
from jaxgraph.compiler import Options
from jaxgraph.graph import GraphError
from jaxgraph.kernels import machine
from jaxgraph.kernels.backends import share_cores
from jaxgraph.kernels.cpu.runtime import code
from jaxgraph.kernels.cpu.runtime.scheduler import MOST_THREADS, TASKS, THREADS
from jaxgraph.kernels.step import generated_code


@needs_kernels
def test_the_count_bounds_the_kernels_and_keeps_the_values():
    graph = layers.linear_int8(200, 256, 300)
    inputs, results = jaxgraph.sample_inputs(graph), []
    for threads in (1, 3):
        program = jaxgraph.compile(graph, graph.constants_among(inputs), threads=threads)
        codes = generated_code(program.executable().plan.steps)
        assert max(each.entry[THREADS - TASKS] for each in codes) == threads
        results += program({t.id: inputs[t.id] for t in program.inputs}).values()
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("threads", [0, -1, 2.0, "2", 5000])
def test_a_bad_count_is_refused(threads):
    with pytest.raises(GraphError, match="threads is"):
        Options(threads=threads)


def test_the_default_keeps_within_a_quota(monkeypatch):
    monkeypatch.setattr("loky.backend.context._cpu_count_cgroup", lambda cores: 1)
    assert machine.core_count.__wrapped__() == 1


def test_a_sweep_records_each_count(capsys):
    assert main(["check", "--jobs=0", "--json=-", "--threads=1,0", "op/f32/add.json"]) == 0
    cases = json.loads(capsys.readouterr().out)["cases"]
    assert [case["threads"] for case in cases] == [1, machine.core_count()]
    assert "--threads=1" in cases[0]["repro"]


@needs_kernels
def test_a_process_can_be_held_to_its_share_of_the_cores():
    graph = layers.ffn(256, 256)
    inputs = jaxgraph.sample_inputs(graph)
    program = jaxgraph.compile(graph, graph.constants_among(inputs), threads=2, tune=False)
    run = program.bind({t.id: inputs[t.id] for t in program.inputs})
    (expected,) = run.outputs().values()
    try:
        share_cores(1000)
        assert code._settings[MOST_THREADS] == 1
        run.poison()
        run()
    finally:
        share_cores(1)
    np.testing.assert_array_equal(*run.outputs().values(), expected)
