"""Input past a limit, damaged input, files from Windows, and output that cannot be written."""

import errno
import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
from command import jaxgraph, small_layer

from jaxgraph import GraphError, load, save
from jaxgraph.driver.benchdnn.commandline import CommandLine
from jaxgraph.driver.benchdnn.conv.descriptor import parse_descriptor
from jaxgraph.driver.run.table import read_rows
from jaxgraph.driver.status import Verdict
from jaxgraph.graph import deserialize, limits, serialize

LIST = ("benchdnn", "--graph", "--mode=L")


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(small_layer(), "layer.json")


def write(files):
    for name, text in files.items():
        Path(name).write_text(text)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (lambda: {f"{n}": f"--batch={n + 1}" for n in range(100)}, "64: more than 64 nested"),
        (lambda: {"0": "--batch=1 " * 101, "1": "--batch=2 " * 101, "2": ""}, "10,000 batch files"),
        (lambda: {"0": "--reset " * (limits.MAX_BATCH_WORDS + 1)}, "0: more than 1,000,000 words"),
        (lambda: {"0": f"--mb={'1,' * 999}" + " layer.json" * 1001}, "0: more than 1,000,000 case"),
        (lambda: {"0": " " * (limits.MAX_BATCH_BYTES + 1)}, "0: it is over the limit of 16 MiB"),
    ],
    ids=["depth", "files", "words", "cases", "bytes"],
)
def test_a_sweep_past_a_limit_is_refused_before_any_case(capsys, files, message):
    write(files())
    outcome = jaxgraph(capsys, "check", "--batch=0")
    assert (outcome.code, outcome.out) == (2, "")
    assert message in outcome.err


def test_a_file_of_countless_values_is_refused_unparsed():
    write({"flood.json": "[" + "0," * limits.MAX_JSON_VALUES})
    with pytest.raises(GraphError, match=r"flood\.json: .* 20,000,000 JSON values"):
        load("flood.json")


def test_a_flood_of_non_finite_values_is_refused(monkeypatch):
    monkeypatch.setattr(deserialize, "MAX_NON_FINITE", 2)
    assert len(deserialize.decode(b"[inf, -inf]")) == 2
    with pytest.raises(GraphError, match="limit of 2 inf and nan"):
        deserialize.decode(b"[inf, -inf, nan]")


def test_a_text_far_longer_than_its_tensor_is_refused_unparsed(capsys):
    write({"long.txt": "1 " * limits.MAX_TITLE_CHARACTERS})
    outcome = jaxgraph(capsys, "run", "layer.json", "--random", "-i", "x=long.txt")
    assert outcome.code == 2 and "long.txt: its 2,097,152 characters" in outcome.err


def test_only_bare_words_are_read_as_non_finite():
    text = r'["inf", "a\" nan", -1, null, inf, -inf, {"-nan": -nan}, nan, 1e-3]'
    respelt = r'["inf", "a\" nan", -1, null, Infinity, -Infinity, {"-nan": NaN}, NaN, 0.001]'
    assert json.dumps(deserialize.decode(text.encode())) == respelt


def test_windows_files_in_an_odd_folder_give_the_same_result(capsys):
    folder = Path("Mes données (1)")
    folder.mkdir()
    batch = "# sizes\n--mb=1,\\\n2 --case=layer.json # two\n"
    write({"list": batch})
    for name in ("list", "layer.json"):
        text = Path(name).read_text()
        (folder / name).write_text(text, encoding="utf-8-sig", newline="\r\n")

    def errors(batch):
        code, out, _ = jaxgraph(capsys, "check", "--jobs=0", "--json=-", f"--batch={batch}")
        assert code == 0
        return [(case["compared"], case["error"]) for case in json.loads(out)["cases"]]

    plain = errors("list")
    Path("layer.json").unlink()
    assert errors(folder / "list") == plain
    assert [compared for compared, _ in plain] == [16, 32]


def damaged(text, seed, count):
    """Copies of `text` with a few stretches dropped, doubled, moved or replaced."""
    rng = random.Random(seed)
    for _ in range(count):
        data = bytearray(text.encode())
        for _ in range(rng.randint(1, 3)):
            at, other = (rng.randrange(len(data) + 1) for _ in range(2))
            size = rng.choice([0, 1, 1, 2, 8])
            junk = [b"", rng.randbytes(1), b"\0", b"0", b"9" * 30, b"-", b'"', "²".encode()]
            data[at : at + size] = rng.choice([*junk, data[other : other + 8]])
        yield bytes(data)


def share_refused(read, text, count):
    refused = 0
    for data in damaged(text, seed=0, count=count):
        Path("damaged").write_bytes(data)
        try:
            read(Path("damaged"))
        except (GraphError, Verdict) as error:
            refused += bool(str(error))
    return refused / count


def build_cases(path):
    for case in CommandLine().read([f"--batch={path}"]).cases:
        case.graph([])


BATCHES = [
    "--graph --mb=2 --dt=bf16 --in-shapes=0:4x8*ba+2:16 --op-kind=1:Multiply --case=layer.json",
    "--op-attrs=0:transpose_a:0 --tensor-property=0:constant --attr-fpmath=bf16:true layer.json",
    "--start=0 --match=l.*r --cut=3 --cold-cache=all+tlb:1M --perf-template=%-time% layer.json",
    "--conv --dir=BWD_W --stag=nhwc --dt=f32 g2mb2ic4ih9oc6kh3sh2ph1dh1",
    "--deconv --dt=u8:s8:u8 --attr-scales=src:common:0.5+wei:per_oc --attr-post-ops=sum:0.5+relu"
    " --attr-zero-points=src:common:1 ic4iw9oc6kw3",
    "--conv --cfg=u8s8u8s32 --attr=oscale=per_oc:2;post_ops='sum;relu' ic4iw9oc6kw3",
]


@pytest.mark.parametrize("batch", BATCHES, ids=range(len(BATCHES)))
def test_a_damaged_batch_file_raises_only_our_error(batch):
    assert 0.3 < share_refused(build_cases, batch, 150) < 1


def test_a_damaged_descriptor_raises_only_our_error():
    def read(path):
        parse_descriptor(path.read_text(encoding="latin-1")).text()

    assert 0.3 < share_refused(read, 'g2mb2ic4ih9iw7oc6kh3kw1sh2ph1dh1n"name"', 400) < 1


def test_a_damaged_graph_file_raises_only_our_error():
    assert 0.3 < share_refused(load, serialize.to_json(small_layer()), 500) < 1


def test_a_damaged_table_raises_only_our_error():
    table = 'case;mb;check\r\nlayer.json;2;TRUE\r\n"layer.json";;no\r\n'
    assert 0.1 < share_refused(lambda path: read_rows(path, ["--check"]), table, 500) < 1


def test_a_damaged_result_file_is_compared_or_refused(capsys):
    jaxgraph(capsys, "bench", "layer.json", "--jobs=0", "--max-ms-per-prb=10", "--json=good.json")
    codes = set()
    for data in damaged(Path("good.json").read_text(), seed=0, count=150):
        Path("damaged").write_bytes(data)
        codes.add(jaxgraph(capsys, "compare", "good.json", "damaged").code)
    assert {0, 2} <= codes <= {0, 1, 2}


def test_a_full_disk_leaves_the_old_file_and_the_other_reports(capsys, monkeypatch):
    write({"old.json": "{}"})
    before, write_bytes = Path("layer.json").read_bytes(), Path.write_bytes

    def write_half(path, data):
        if ".json" not in path.name:
            return write_bytes(path, data)
        write_bytes(path, data[: len(data) // 2])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "write_bytes", write_half)
    with pytest.raises(GraphError, match=r"layer\.json: cannot write it: No space"):
        save(small_layer(), "layer.json")
    outcome = jaxgraph(capsys, *LIST, "--json=old.json", "--csv=new.csv", "layer.json")
    assert outcome.code != 0 and "old.json: cannot write it" in outcome.err
    assert "listed:1" in outcome.out and "LISTED" in Path("new.csv").read_text()
    assert (Path("layer.json").read_bytes(), Path("old.json").read_text()) == (before, "{}")
    assert sorted(os.listdir()) == ["layer.json", "new.csv", "old.json"]  # noqa: PTH208


def run_into(stdout, *words):
    command = [sys.executable, "-m", "jaxgraph", *words, "--json=saved.json", "layer.json"]
    done = subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, text=True)
    assert len(json.loads(Path("saved.json").read_text())["cases"]) == 1
    return done.returncode, done.stderr


def test_a_closed_pipe_ends_the_command_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe:
        assert run_into(pipe, "check", "--mode=L") == (141, "")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_full_standard_output_is_one_line_of_error():
    with Path("/dev/full").open("w") as full:
        assert run_into(full, *LIST) == (1, "error: No space left on device\n")
