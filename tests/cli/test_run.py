"""`jaxgraph run`, from files to files."""

from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from command import jaxgraph as command
from layer import WEIGHTS, W, assert_close, assert_dense, dense, noise

import jaxgraph
from jaxgraph import Builder
from jaxgraph.report.listeners import listen_as_environment_asks

X = noise(4, 8)
DENSE = ("dense.json", "-i", "weights.safetensors")


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    (folder := tmp_path / "mes données").mkdir()
    monkeypatch.chdir(folder)
    jaxgraph.save(dense(), "dense.json")
    safetensors.numpy.save_file(WEIGHTS, "weights.safetensors")
    np.save("x.npy", X)
    return lambda *words: command(capsys, "run", *words)


def test_inputs_by_name_id_or_position_in_any_format(run):
    np.savetxt("x.csv", X, delimiter=",")
    np.savez("all.npz", **{"0": X.astype(">f4"), "w": np.asfortranarray(W), "2": WEIGHTS["bias"]})
    np.savez("stale.npz", x=-X, **WEIGHTS)
    for words in (
        [*DENSE, "-i", "x=x.npy"],
        [*DENSE, "--input=0=x.csv"],
        ["-i", "x.npy", *DENSE],
        ["dense.json", "-i", "all.npz"],
        ["dense.json", "-i", "x=x.npy", "-i", "stale.npz"],
    ):
        outcome = run(*words, "-o", "y.npy")
        assert outcome.code == 0 and outcome.lines[0].startswith("output 5 'y' f32[4, 16]: min 0,")
        assert_dense(np.load("y.npy"), X)
        Path("y.npy").unlink()


def test_a_new_shape_and_an_inner_tensor(run):
    np.save("x.npy", noise(2, 8))
    assert run(*DENSE, "-i", "x.npy", "-o", "product=p.txt", "-o", "all.npz").code == 0
    assert_close(np.loadtxt("p.txt"), noise(2, 8) @ W)
    assert list(np.load("all.npz")) == ["y"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "no data for 0 'x' (f32[4, 8])"),
        (["-i", "z=x.npy"], "'z' is not an input"),
        (["-i", "x=absent.npy"], "absent.npy: cannot read it"),
        (["-i", "x=double.npy"], "--convert"),
        (["-i", "x=short.npy"], "input 0 'x' has shape [4, 7]"),
        (["-i", "x=shifted.csv"], "shifted.csv: line 4, cell 2 is empty"),
        (["-i", "x.npy", "-i", "x.npy"], "no input is left"),
        (["-i", "weights.safetensors"], "is in both"),
        (["-i", "x=dense.json"], "dense.json: "),
        (["--random", "-o", "dense.json"], "format is unknown"),
        (["--random", "-o", "x=y.npy"], "not the result of an op"),
        (["--random", "-o", "absent/y.npy"], "folder does not exist"),
        (["--random", "-o", "y.npy", "-o", "product=y.npy"], "would both write"),
        (["-i", "x.npy", "--mean", "x=1"], "f32 with four axes"),
        (["--concurrent"], "needs --test-cases"),
    ],
)
def test_a_mistake_is_named_and_costs_no_file(run, words, message):
    np.save("double.npy", X.astype(np.float64) / 3)
    np.save("short.npy", X[:, :7])
    Path("shifted.csv").write_text(
        '"1,234",2,3,4,5,6,7,8\n' + "1,2,3,4,5,6,7,8\n" * 2 + "1,,3,4,5,6,7,8"
    )
    Path("old.npz").write_text("kept")
    outcome = run(*DENSE, *words, "-o", "old.npz")
    assert outcome.code == 2 and message in outcome.err
    assert Path("old.npz").read_text() == "kept"


def test_random_filling_and_rounding_are_asked_for(run):
    np.save("x.npy", X.astype(np.float64) * (1 + 1e-9))
    assert run(*DENSE, "-i", "x.npy", "--convert", "-o", "y.npy").code == 0
    assert_dense(np.load("y.npy"), X)
    first, again, other = (run(*DENSE, "--random", f"--seed={n}").lines for n in (1, 1, 2))
    assert first[0] == "note: filled at random: 0 'x' (f32[4, 8])"
    assert first[1] == again[1] != other[1]


def test_dot_on_standard_output_stands_alone(run, monkeypatch):
    monkeypatch.setenv("JAXGRAPH_VERBOSE", "all")
    outcome = run(*DENSE, "-i", "x.npy", "--dot", "-")
    monkeypatch.delenv("JAXGRAPH_VERBOSE")
    listen_as_environment_asks()
    assert outcome.out.startswith("digraph") and outcome.out.rstrip().endswith("}")
    assert "jaxgraph_verbose" in outcome.err


def test_intermediates_profile_and_dot(run):
    words = ["--print-intermediate", "--values=0", "--profile", "--max-ms-per-prb=20"]
    outcome = run(*DENSE, "-i", "x.npy", *words, "--dot", "g.dot")
    assert outcome.lines[0].startswith("op 0 (MatMul) gives 3 'product' f32[4, 16]")
    assert_close(np.float32(outcome.lines[1].split()), (X @ W).ravel())
    assert "GFLOP/s" in outcome.out and Path("g.dot").read_text().startswith("digraph")


@pytest.mark.parametrize("data_format", ["NCX", "NXC"])
def test_a_mean_for_each_channel_or_a_whole_image(run, data_format):
    b, image = Builder(), noise(2, 3, 3, 3)
    x = b.input("image", image.shape)
    b.save("g.json", b.op("MaxPool", x, kernel=[1, 1], data_format=data_format))
    np.save("x.npy", image), np.save("mean.npy", image[0]), np.savetxt("mean.txt", image[0].ravel())
    channels = np.float32([1, 2.5, -3]).reshape((3, 1, 1) if data_format == "NCX" else 3)
    for text, mean in (
        ("1,2.5,-3", channels),
        ("image=mean.npy", image[0]),
        ("mean.txt", image[0]),
    ):
        assert run("g.json", "-i", "x.npy", "--mean", text, "-o", "y.npy").code == 0
        assert_close(np.load("y.npy"), image - mean)
    for text, message in (("1,2", "2 numbers"), ("y=1,2,3", "not an input"), ("m.npy", "neither")):
        assert message in run("g.json", "-i", "x.npy", "--mean", text).err


def test_floats_are_quantized_as_the_graph_dequantizes_them(run):
    b = Builder()
    real = b.op("Dequantize", b.input("q", [4], "u8"), scales=[0.5], zps=[10])
    b.save("g.json", b.op("Quantize", real, scales=[0.25], zps=[20]))
    Path("x.txt").write_text("-100 0.3 1 7.25")
    assert "--quantize-input" in run("g.json", "-i", "x.txt").err
    outcome = run("g.json", "-i", "x.txt", "--quantize-input", "-o", "y.npy")
    assert outcome.lines[1].split() == ["-5.0", "0.5", "1.0", "7.0"]
    assert np.load("y.npy").tolist() == [0, 22, 24, 48]


def test_turbo_computes_in_f16_and_gives_f32(run):
    outcome = run(*DENSE, "-i", "x.npy", "--fp16-turbo", "--print-intermediate", "-o", "y.npy")
    y, exact = np.load("y.npy"), np.maximum(X @ W + WEIGHTS["bias"], 0)
    assert "f16[4, 16]" in outcome.lines[0] and y.dtype == np.float32
    assert 1e-5 < np.abs(y - exact).max() < 2e-2
    np.save("x.npy", X * 1e5)
    outcome = run(*DENSE, "-i", "x.npy", "--fp16-turbo", "-o", "y.npy")
    assert "so this ran in f32" in outcome.out
    assert_close(np.load("y.npy") / 1e5, np.maximum(X @ W, 0), 1e-3)
    np.save("bias.npy", np.full(16, -1e9, np.float32))
    outcome = run(*DENSE, "--random", "-i", "bias=bias.npy", "--fp16-turbo")
    assert "left in f32: 2 'bias'" in outcome.out and "min 0, max 0" in outcome.out


def test_a_threshold_decides_the_exit_code(run):
    fast, slow = (run(*DENSE, "--random", "--threshold-time", ms) for ms in ("1e6", "1e-6"))
    assert (fast.code, slow.code) == (0, 1)
    assert fast.lines[-1].startswith("within") and slow.lines[-1].startswith("FAILED: over")


@pytest.mark.parametrize("concurrent", [[], ["--concurrent"]])
def test_rows_share_their_compiles(run, concurrent):
    inputs = [noise(4 - n % 2, 8, seed=n) for n in range(6)]
    for n, x in enumerate(inputs):
        np.save(f"x {n}.npy", x)
    rows = ["case;input;output", *(f"dense.json;x {n}.npy;y{n}.npy" for n in range(6))]
    Path("runs.csv").write_text("\n".join(rows), encoding="utf-8-sig", newline="\r\n")
    outcome = run("--test-cases", "runs.csv", "-i", "weights.safetensors", *concurrent)
    assert (outcome.code, outcome.lines[-1]) == (0, "6 of 6 runs, 2 compiles: passed")
    for n, x in enumerate(inputs):
        assert_dense(np.load(f"y{n}.npy"), x)


def test_rows_with_other_constants_get_their_own(run):
    np.save("w.npy", -W)
    Path("runs.csv").write_text("-o y.npy\n-o z.npy,-i w=w.npy")
    assert run(*DENSE, "-i", "x.npy", "--test-cases", "runs.csv").code == 0
    assert_dense(np.load("y.npy"), X)
    assert_dense(np.load("z.npy"), -X)


def test_a_failed_row_stops_the_rest_unless_they_are_concurrent(run):
    Path("runs.csv").write_text("-i absent.npy\n-i x.npy,-o y.npy")
    for words, written in (([], False), (["--concurrent"], True)):
        outcome = run(*DENSE, "--test-cases", "runs.csv", *words)
        assert outcome.code == 2 and "runs.csv:1: absent.npy" in outcome.err
        assert Path("y.npy").exists() == written


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (",,\n", "0 runs"),
        ("-o y.npy\n--nonsense", "runs.csv:2: unknown option"),
        ("-o y.npy\n--threshold-time=soon", "runs.csv:2: argument --threshold-time"),
        ("-o y.npy\n-o y.npy", "would both write"),
        ("--plugin x.py", "cannot run code"),
    ],
)
def test_a_bad_table_is_refused_before_any_row_runs(run, text, message):
    Path("runs.csv").write_text(text)
    outcome = run(*DENSE, "--random", "--test-cases", "runs.csv")
    assert outcome.code == 2 and message in outcome.err and not Path("y.npy").exists()
