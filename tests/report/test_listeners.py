import json
import re
from dataclasses import replace

import numpy as np
import pytest
from command import small_layer

import jaxgraph
from jaxgraph.cli import main
from jaxgraph.compiler.execution import watching
from jaxgraph.report.listeners import listen_as_environment_asks


@pytest.fixture
def environment(tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        yield patch
    listen_as_environment_asks()
    assert not watching.is_observed()


def run_twice(graph, **options):
    program, inputs = (
        jaxgraph.compile(graph, kernels="xla", **options),
        jaxgraph.sample_inputs(graph),
    )
    program(inputs)
    return inputs, program(inputs)


def event_lines(capsys):
    lines = capsys.readouterr().out.splitlines()
    assert all(line.startswith("jaxgraph_verbose,v1,") for line in lines)
    return [line for line in lines if ",info," not in line]


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("2", ["compile:cache_miss", "exec", "compile:compiled_partition_cache_hit", "exec"]),
        ("warn,profile_exec,filter=graph", ["exec", "exec"]),
        ("all,none", []),
        ("all,filter=conv", []),
    ],
)
def test_verbose_settings(environment, capsys, setting, expected):
    environment.setenv("JAXGRAPH_VERBOSE", setting)
    run_twice(small_layer())
    assert [line.split(",")[3] for line in event_lines(capsys)] == expected


def test_a_line_has_onednns_grammar_whatever_the_names(environment, capsys):
    b = jaxgraph.Builder()
    x, w = b.input("x", [1, 2, 4, 4]), b.constant("w", [3, 2, 3, 3])
    b.op("ReLU", b.op("Convolution", x, w, data_format="NCX", weights_format="OIX"))
    graph = b.build()
    graph = replace(graph, ops=(replace(graph.ops[0], name="a,b;\x1b\n"), graph.ops[1]))
    environment.setenv("JAXGRAPH_VERBOSE", "profile_create")
    environment.setenv("JAXGRAPH_VERBOSE_TIMESTAMP", "1")
    run_twice(graph)
    assert re.fullmatch(
        r"jaxgraph_verbose,v1,[\d.]+,graph,compile:cache_miss,cpu,\d+,convolution_post_ops,"
        r"a_b_\\x1b\\n;relu_1,data:NCX; filter:OIX;;,"
        r"in0_f32:0:strided:variable:1x2x4x4:32s16s4s1 in1_f32:1:strided:constant:3x2x3x3:18s9s3s1 "
        r"out0_f32:3:strided:variable:1x3x2x2:12s4s2s1,fpm:strict,xla,xla_backend,[\d.]+",
        event_lines(capsys)[0],
    )


def test_dumps_load_again_and_compute_the_same(environment, capsys, tmp_path):
    environment.setenv("JAXGRAPH_GRAPH_DUMP", "GRAPH,subgraph,pattern")
    values, outputs = run_twice(small_layer(), cuts=[3])
    assert capsys.readouterr().out.count("pattern,hit,xla") == 3
    environment.delenv("JAXGRAPH_GRAPH_DUMP")

    (annotated,) = tmp_path.glob("graph-*-partitioning.json")
    owners = [
        op["attrs"]["partition_id"]["value"] for op in json.loads(annotated.read_text())["graph"]
    ]
    assert owners[0] != owners[1] == owners[2]
    whole = annotated.with_name(annotated.name.replace("-partitioning", ""))
    assert jaxgraph.load(whole) == jaxgraph.load(annotated) == small_layer()
    for partition_id in owners[:2]:
        (path,) = tmp_path.glob(f"graph-{partition_id}-*.json")
        part = jaxgraph.load(path)
        values |= jaxgraph.compile(part, kernels="xla")({t.id: values[t.id] for t in part.inputs})
    np.testing.assert_array_equal(values[5], outputs[5])


def test_an_unknown_dump_mode_clears_those_before_it(environment, tmp_path):
    environment.setenv("JAXGRAPH_GRAPH_DUMP", "graph,off,subgraph")
    run_twice(small_layer())
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize("command", [["check", "--jobs=0"], ["explain"]], ids=lambda c: c[0])
def test_verbose_lines_stay_out_of_json_on_standard_output(environment, capsys, command):
    environment.setenv("JAXGRAPH_VERBOSE", "profile_create")
    assert main([*command, "--json=-", "op/f32/add"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out) and "compile:cache_miss" in err
