import csv
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from command import jaxgraph, small_layer

from jaxgraph import save
from jaxgraph.cli import COMMANDS, sweep
from jaxgraph.cli.benchdnn import DEFAULTS
from jaxgraph.compiler import Bound
from jaxgraph.driver.benchdnn.commandline import CommandLine

CASE = "--case=layer.json"
HERE = ("--jobs=0", "--kernels=xla")


@pytest.fixture(autouse=True)
def layer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(small_layer(), "layer.json")


def test_help_imports_no_jax():
    command = [sys.executable, "-X", "importtime", "-m", "jaxgraph", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(name in done.stdout for name in COMMANDS)
    assert "argparse" in done.stderr and not re.search(r"\| +jax$", done.stderr, re.MULTILINE)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(capsys, command):
    with pytest.raises(SystemExit) as stop:
        jaxgraph(capsys, command, "--help")
    assert stop.value.code == 0 and f"usage: jaxgraph {command}" in capsys.readouterr().out


def test_bench_through_a_worker_with_json_on_standard_output(capsys):
    code, out, err = jaxgraph(capsys, "bench", "layer.json", "--fix-times-per-prb=6", "--json", "-")
    document = json.loads(out)
    (case,) = document["cases"]
    assert (code, document["schema"], case["case"], case["status"]) == (
        0,
        1,
        "layer.json",
        "PASSED",
    )
    assert "jaxlib" in document["environment"] and "1 passed, 0 failed" in err
    low, high = case["speedup_interval"]
    assert (
        low <= case["speedup"] == case["unfused"]["median_ms"] / case["fused"]["median_ms"] <= high
    )
    for name in ("fused", "unfused", "xla"):
        assert all(case[name][key] > 0 for key in ("compile_ms", "partitions", "kernels"))
        assert len(case[name]["rounds_ms"]) == 6


def test_verbose_prints_inputs_and_one_line_for_each_event(capsys):
    lines = jaxgraph(capsys, "check", *HERE, "-v", "--cut", "3", "layer.json").lines
    assert "  input 1: f32[8, 16]" in lines and "  partitions: 2" in lines
    events = [line.split(",") for line in lines if line.startswith("jaxgraph_verbose,v1,graph,")]
    assert [(fields[3], fields[6]) for fields in events] == [
        (event, f"{kind}_post_ops")
        for event in ("compile:cache_miss", "exec")
        for kind in ("matmul", "binary")
    ]


def test_a_failure_prints_a_command_that_repeats_it(capsys, monkeypatch):
    outputs = Bound.outputs
    monkeypatch.setattr(Bound, "outputs", lambda self: {i: y + 1 for i, y in outputs(self).items()})
    outcome = jaxgraph(capsys, "check", *HERE, "--in-shapes=0:2x8*ba", "--seed=4", "layer.json")
    (repeat,) = [line.split("repeat: ")[1] for line in outcome.lines if "repeat" in line]
    assert outcome.code == 1 and "first op to diverge" in outcome.out
    again = jaxgraph(capsys, *shlex.split(repeat)[1:], "--jobs=0")
    assert again.lines[:-1] == outcome.lines[:-1]
    line = jaxgraph(capsys, "benchdnn", *HERE, CASE).lines[0]
    assert line.startswith("0:FAILED (errors:64 total:64) (")


@pytest.mark.parametrize(
    ("words", "code", "benchdnn_code", "cause"),
    [
        (["--frobnicate", CASE], 2, 2, "unknown option"),
        (["--batch=absent"], 2, 1, "no such batch file"),
        (["--case=absent.json"], 2, 1, "no such file"),
        (["--case=broken.json"], 2, 1, "broken.json: not valid JSON"),
        (["--in-shapes=0:4x9", CASE], 2, 1, "op 0 (MatMul)"),
        (["--cut=0", CASE], 2, 1, "cannot cut"),
        (["--expected-n-partitions=2", CASE], 1, 1, "expected 2 partitions, got 1"),
        (["--json", "layer.json", CASE], 2, 2, "this is a graph"),
        (["--json", "absent/out.json", CASE], 2, 2, "folder does not exist"),
    ],
)
def test_exit_codes_and_causes(capsys, words, code, benchdnn_code, cause):
    Path("broken.json").write_text("{")
    graph_text = Path("layer.json").read_text()
    for command, expected in (("check", code), ("benchdnn", benchdnn_code)):
        outcome = jaxgraph(capsys, command, *HERE, *words)
        assert outcome.code == expected
        assert cause in outcome.out + outcome.err and "Traceback" not in outcome.out + outcome.err
    assert Path("layer.json").read_text() == graph_text


def test_benchdnn_lines_and_summary(capsys):
    words = ["--graph", "-v1", "--start=1", "--mb=1,2", CASE, "--reset", "--in-shapes=9:1", CASE]
    outcome = jaxgraph(capsys, "benchdnn", *HERE, "--summary=no-failures", *words)
    lines = [re.sub(r"\(\d+ ms\)", "(T)", line) for line in outcome.lines if "[INFO]" not in line]
    graph = "--kernels=xla --graph"
    assert outcome.code == 1 and lines[-1].startswith("total: ")
    assert lines[:-1] == [
        f"run: {graph} --mb=1 {CASE}",
        f"0:SKIPPED (Skip-start option hit) (T) __REPRO: {graph} --mb=1 {CASE}",
        f"run: {graph} --mb=2 {CASE}",
        f"1:PASSED (T) __REPRO: {graph} --mb=2 {CASE}",
        f"run: {graph} --in-shapes=9:1 {CASE}",
        f"2:UNTESTED_FAILED (Rewriter failed) (T) __REPRO: {graph} --in-shapes=9:1 {CASE}",
        "tests:3 passed:1 skipped:1 mistrusted:0 unimplemented:0 invalid_arguments:0 failed:1 "
        "listed:0",
    ]


def test_benchdnn_timing_prints_perf_rows_only(capsys):
    outcome = jaxgraph(capsys, "benchdnn", *HERE, "--mode=F", "--graph", "--mb=1,2", CASE)
    starts = ["Template entries: perf,", "perf,engine,", "perf,cpu,--mode=F", "perf,cpu,--mode=F"]
    starts += ["tests:2 passed:2 ", "total perf: min(ms):", "total: "]
    assert [line[: len(start)] for line, start in zip(outcome.lines, starts, strict=True)] == starts


@pytest.mark.parametrize(("command", "code"), [("benchdnn", 1), ("check", 2), ("bench", 2)])
@pytest.mark.parametrize(
    "words",
    ["--batch=empty", "--batch=options", f"--match=nothing {CASE}", f"{CASE} --batch=empty"],
)
def test_a_run_of_no_case_or_of_an_empty_batch_file_fails(capsys, command, code, words):
    Path("empty").touch()
    Path("options").write_text("--mb=2")
    outcome = jaxgraph(capsys, command, *words.split())
    assert (outcome.code, outcome.out) == (code, "") and re.search("empty|no case", outcome.err)


def test_benchdnn_refuses_an_empty_line(capsys):
    assert jaxgraph(capsys, "benchdnn", "--graph").code == 2


def test_unreadable_files_are_refused_without_importing_jax():
    Path("empty.json").touch()
    Path("other.json").write_text("{}")
    words = [
        "empty.json",
        "--jobs",
        "1",
        "--case",
        "other.json",
        "absent",
        ".",
        "--batch=empty.json",
    ]
    command = [sys.executable, "-X", "importtime", "-m", "jaxgraph", "bench", *words]
    done = subprocess.run(command, capture_output=True, text=True)
    blamed = re.findall(r"^error: ([^:]*):", done.stderr, re.MULTILINE)
    assert blamed == ["empty.json", "other.json", "absent", ".", "empty.json"]
    assert done.returncode == 2 and not re.search(r"\| +jax$", done.stderr, re.MULTILINE)


@pytest.mark.parametrize(
    "good", ["layer.json", "--no-winograd layer.json", "--batch list", "op/f32/add", "ic1iw3oc1kw1"]
)
def test_an_unreadable_file_does_not_stop_the_others(capsys, good):
    Path("empty.json").touch()
    Path("list").write_text(CASE)
    outcome = jaxgraph(capsys, "check", *HERE, "--mode=I", "empty.json", *good.split())
    assert outcome.code == 2 and "1 passed, 1 failed" in outcome.out


def test_benchdnn_has_a_csv_row_as_wide_as_its_header_for_each_case(capsys):
    words = ["--mode=F", "--perf-template=csv", "--conv", "--start=1", "--dt=f16,f32,f64"]
    lines = jaxgraph(capsys, "benchdnn", *HERE, *words, "ic1iw3oc1kw1na,b").lines
    rows = list(csv.DictReader((line for line in lines if line.startswith("perf,")), restkey="+"))
    assert [float(row["min_time"]) > 0 for row in rows] == [False, True, False]
    assert all("+" not in row and row["desc"] == "ic1iw3oc1ow3kw1pw0na,b" for row in rows)
    assert [row["sdt"][:3] for row in rows] == ["f16", "f32", "f64"]


def test_benchdnn_sums_up_implementations_and_failures(capsys):
    words = ["benchdnn", *HERE, "--conv", "ic1iw3oc1kw1", *["ic1"] * 12]
    lines = jaxgraph(capsys, *words).lines
    assert lines[13:-2] == [
        "=" * 60,
        "= Implementation statistics (--summary=no-impl to disable) =",
        "=" * 60,
        "| xla : 1 (100%)                                           |",
        "=" * 60,
        "=" * 59,
        "= Failed cases summary (--summary=no-failures to disable) =",
        "=" * 59,
        *lines[1:11],
        "(... 2 more cases ...)",
        "=" * 28,
    ]
    outcome = jaxgraph(capsys, *words, "--summary=no-impl+no-failures+impl-csv")
    assert outcome.lines[13:-2] == ["benchdnn_summary,impl_names,xla:1"]
    assert "no effect" not in outcome.err


@pytest.mark.parametrize(
    ("mode", "timers", "second_step"),
    [
        ("C", "create_pd create_prim fill execute compute_ref compare", "run"),
        ("F", "create_pd create_prim fill execute", "run"),
        ("I", "create_pd create_prim", "run (just report, no exec)"),
        ("L", "", "run (just report, no exec)"),
    ],
)
def test_benchdnn_names_the_steps_of_a_convolution(capsys, mode, timers, second_step):
    lines = jaxgraph(capsys, "benchdnn", *HERE, f"--mode={mode}", "-v1", "ic1iw3oc1kw1").lines
    assert [line.partition(":")[0] for line in lines[:2]] == ["create", second_step]
    assert re.findall(r"(\w+): [\d.]+s \(\d+%\);", lines[-1]) == timers.split()


def test_ctrl_c_keeps_the_results_so_far(capsys, monkeypatch):
    run_case, on_disk = sweep.run_case, []

    def interrupted(case):
        if case.index == 1:
            on_disk.append(json.loads(Path("out.json").read_text()))
            raise KeyboardInterrupt
        return run_case(case)

    monkeypatch.setattr(sweep, "run_case", interrupted)
    outcome = jaxgraph(capsys, "benchdnn", *HERE, "--json=out.json", "--mb=1,2,3", CASE)
    assert outcome.code == 130 and "tests:1 passed:1" in outcome.out
    assert on_disk == [json.loads(Path("out.json").read_text())]
    assert [case["status"] for case in on_disk[0]["cases"]] == ["PASSED"]


@pytest.mark.parametrize("batch", ["test_graph_ci", "bench_default"])
def test_every_line_of_the_shipped_batches_makes_a_graph(batch):
    cases = CommandLine(DEFAULTS).read([f"--batch={batch}"]).cases
    assert len(cases) >= 5 and all(case.graph([]).ops for case in cases)
