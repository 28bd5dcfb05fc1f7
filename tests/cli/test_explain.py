import csv
import json
import shutil

import pytest
from command import jaxgraph
from explained import NASTY, renamed, two_layers

from jaxgraph import save
from jaxgraph.kernels.cpu.target.host import host
from jaxgraph.report.text import printable

BRIEFLY = "--max-ms-per-prb=10"


@pytest.fixture
def case(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(renamed(two_layers(), NASTY), tmp_path / "=net.json")
    return "=net.json"


def test_the_tree_follows_the_knobs(capsys, case):
    outcome = jaxgraph(capsys, "explain", case, "--cut=5+7", "--in-shapes=0:16x64")
    assert outcome.code == 0
    assert "(5 ops, 3 partitions, " in outcome.lines[0]
    assert f"op 2 ReLU  {printable(NASTY)}  -> 6: f32[16, 128]" in outcome.out
    assert "tensor 5  f32[16, 128]  8.00 KiB, from kernel" in outcome.out


def test_profile_and_ablation_as_json(capsys, case):
    outcome = jaxgraph(capsys, "explain", case, "--profile", "--edges=5", BRIEFLY, "--json", "-")
    record = json.loads(outcome.out)
    assert record["profile"]["launches"] == len(record["kernels"])
    assert record["profile"]["rooflines"]["cpu:0"]["gflops"]["f32"] > 0
    (cut,) = record["ablations"]
    assert (cut["tensor_id"], cut["kernels"] >= len(record["kernels"])) == (5, True)
    assert cut["interval"][0] <= cut["gain"] <= cut["interval"][1]
    assert "where the time goes" in outcome.err


def test_ablate_takes_every_fused_edge(capsys):
    words = ("explain", "layers/add_layer_norm", "--ablate", "--fix-times-per-prb=5", "--json=-")
    record = json.loads(jaxgraph(capsys, *words).out)
    fused = any(kernel["op_ids"] == [0, 1] for kernel in record["kernels"])
    assert [each["tensor_id"] for each in record["ablations"]] == [2] * fused


@pytest.mark.parametrize(
    ("stage", "kernels", "expected"),
    [
        ("jaxpr", "xla", "ops_3.xla"),
        ("stablehlo", "xla", "stablehlo.dot_general"),
        ("hlo", "xla", "is_scheduled=true"),
        ("llvm", "xla", "define "),
        ("asm", "xla", "Disassembly of section" if shutil.which("objdump") else "install objdump"),
        ("llvm", "auto", "@llvm.fm"),
        ("asm", "auto", "vfmadd"),
    ],
)
def test_emit_prints_that_stage_alone(capsys, case, stage, kernels, expected):
    if kernels == "auto" and host() is None:
        pytest.skip("no kernels are generated for this CPU")
    outcome = jaxgraph(capsys, "explain", "--emit", stage, case, f"--kernels={kernels}")
    assert expected in outcome.out
    assert "through memory" not in outcome.out + outcome.err


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        (["--edges=6", "--cut=6"], 2, "cannot ablate tensor 6"),
        (["--edges=x"], 2, "--edges: 'x' is not a whole number"),
        (["--cut=0"], 2, "cannot cut at tensor 0"),
        (["--dt=f32,bf16"], 2, "takes one case"),
        (["--html", "=net.json"], 2, "this is a graph"),
        (["--dot", "missing/graph.dot"], 2, "its folder does not exist"),
        (["--dot=out", "--html=./out"], 2, "would both write to"),
        (["--emit=hlo", "--json=-"], 2, "standard output"),
        (["--expected-n-kernels=99"], 1, "expected 99 kernels"),
    ],
)
def test_refusals(capsys, case, words, code, message):
    outcome = jaxgraph(capsys, "explain", case, *words)
    assert (outcome.code, outcome.out) == (code, "")
    assert message in outcome.err


def test_bench_writes_a_page_and_csv_and_keeps_a_failed_case(capsys, case, tmp_path):
    (tmp_path / "bad.json").write_text("{}")
    words = ("bench", case, "bad.json", BRIEFLY, "--jobs=0", "--html=b.html", "--csv=b.csv")
    assert jaxgraph(capsys, *words).code == 2
    page = (tmp_path / "b.html").read_text(encoding="utf-8")
    assert page.count("<h2>Roofline of cpu:0</h2>") == page.count("not a oneDNN graph") == 1
    assert page.count('class="bar ') == 3
    assert "<script" not in page

    rows = list(csv.DictReader((tmp_path / "b.csv").read_text().splitlines()))
    assert [(row["case"], row["variant"]) for row in rows] == [
        *(("'=net.json", variant) for variant in ("fused", "unfused", "xla")),
        ("bad.json", ""),
    ]
    speedup = float(rows[1]["median_ms"]) / float(rows[0]["median_ms"])
    assert float(rows[0]["speedup"]) == pytest.approx(speedup)
