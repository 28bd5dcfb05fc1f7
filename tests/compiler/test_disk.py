"""The disk cache: its files, and what a later compile takes from them."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from operator import methodcaller

import jax
import numpy as np
import pytest
from layer import WEIGHTS, assert_close, assert_dense, dense, noise, xla_compiles

import jaxgraph
from jaxgraph import Builder, GraphError, Pat
from jaxgraph.compiler.cache.disk import DiskCache, user_cache
from jaxgraph.kernels.cpu.target.host import host

X = noise(4, 8)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXGRAPH_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def fetch(cache, key, content):
    return cache.fetch(lambda: key, lambda: content, bytes, bytes)


def run(**options):
    assert_dense(jaxgraph.compile(dense(), WEIGHTS, disk_cache=True, **options)({0: X})[5], X)


def test_the_library_writes_nothing_unless_asked(folder):
    jaxgraph.compile(dense(), WEIGHTS)({0: X})
    assert not folder.exists()


def test_another_process_compiles_nothing(folder, tmp_path):
    jaxgraph.save(dense(67), tmp_path / "g.json")
    script = (
        "import sys; from jaxgraph import cli; from jaxgraph.compiler.cache.disk import user_cache;"
        "cli.main(['run', 'g.json', '--random', '-o', sys.argv[1]]);"
        "print(user_cache().hits, user_cache().misses)"
    )

    def start(name):
        words = [sys.executable, "-c", script, name]
        done = subprocess.run(words, cwd=tmp_path, check=True, capture_output=True, text=True)
        return [int(count) for count in done.stdout.split()[-2:]]

    (hits, misses), second = start("first.npy"), start("second.npy")
    assert (hits, second) == (0, [misses, 0]) and misses >= (4 if host() else 1)
    assert np.array_equal(np.load(tmp_path / "first.npy"), np.load(tmp_path / "second.npy"))


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-9], lambda b: b[:-1] + b"?"])
def test_a_damaged_entry_is_rebuilt(folder, damage):
    run()
    for path in folder.iterdir():
        path.write_bytes(damage(path.read_bytes()))
    run()
    assert user_cache().hits == 0
    with xla_compiles() as compiles:
        run()
    assert not compiles


def test_an_edited_rule_or_op_never_runs_stale(folder):
    x = noise(64, 1024)
    for factor in (2, 3):
        table = np.full(1024, factor, np.float32)
        jaxgraph.op("Scaled")(lambda x: x * table)  # noqa: B023
        scaled = jaxgraph.implementation(Pat("Abs", "x"))(lambda x: x * table)  # noqa: B023
        for kind, rules in (("Scaled", []), ("Abs", [scaled])):
            b = Builder()
            b.op(kind, b.input("x", x.shape))
            program = jaxgraph.compile(b.build(), extensions=rules, disk_cache=True)
            assert_close(program({0: x})[1], x * factor)
    del jaxgraph.ops.OPS["Scaled"], jaxgraph.reference.REFERENCES["Scaled"]


def test_a_callback_into_python_is_not_saved(folder):
    for factor in (2, 3):

        @jaxgraph.implementation(Pat("Abs", "x"))
        def on_host(x, factor=factor):
            return jax.pure_callback(lambda x: np.asarray(x) * factor, x, x)

        b = Builder()
        abs(b.input("x", X.shape))
        program = jaxgraph.compile(b.build(), extensions=[on_host], disk_cache=True)
        assert_close(program({0: X})[1], X * factor)


def test_a_hit_keeps_this_graphs_op_ids(folder):
    for op_id in (0, 7, 7):
        b = Builder()
        abs(b.input("x", [4]))
        document = jaxgraph.graph.serialize.to_dict(b.build())
        document["graph"][0]["id"] = op_id
        program = jaxgraph.compile(jaxgraph.load(document), disk_cache=True)
        assert [k.op_ids for k in program.executable().partitions[0].kernels()] == [(op_id,)]
    assert user_cache().hits


@pytest.mark.skipif(not host() or host().lanes < 16, reason="needs two instruction sets")
def test_cpu_features_are_part_of_the_key(folder, monkeypatch):
    for limit in ("all", "avx2"):
        monkeypatch.setenv("JAXGRAPH_MAX_CPU_ISA", limit)
        program = jaxgraph.compile(dense(67), WEIGHTS, disk_cache=True)
        assert all(step.code for step in program.executable().plan.steps)
    assert user_cache().hits == 0


def test_bench_neither_reads_nor_writes_it(folder):
    assert jaxgraph.bench(dense(), runs=1, disk_cache=True).status == "PASSED"
    assert not folder.exists()


@pytest.mark.skipif(os.name != "posix", reason="needs file modes")
def test_it_is_private(folder, tmp_path, monkeypatch):
    run(kernels="xla")
    assert {path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir())} == {0}
    (shared := tmp_path / "shared").mkdir()
    shared.chmod(0o777)
    monkeypatch.setenv("JAXGRAPH_CACHE_DIR", str(shared))
    with pytest.warns(UserWarning, match="other users can write"):
        run(kernels="xla")
    assert not list(shared.iterdir())


def test_it_is_bounded_and_drops_only_its_own_oldest_entries(tmp_path):
    (tmp_path / "notes.txt").write_bytes(bytes(50_000))
    cache = DiskCache(tmp_path, 10_000)
    for key in range(40):
        for path in tmp_path.glob("*.jaxgraph"):  # the file system's clock is coarse
            os.utime(path, (0, path.stat().st_mtime - 1))
        fetch(cache, key, bytes(1000)), fetch(cache, 0, b"rebuilt")
        assert sum(path.stat().st_size for path in tmp_path.glob("*.jaxgraph")) <= 10_000
    assert [fetch(cache, key, b"rebuilt")[:1] for key in (0, 39, 1)] == [b"\0", b"\0", b"r"]
    assert (tmp_path / "notes.txt").exists()


def test_racing_writers_and_trimmers_never_give_a_wrong_entry(tmp_path):
    def work(seed):
        cache = DiskCache(tmp_path, 400_000)
        for key in np.random.default_rng(seed).integers(8, size=60).tolist():
            assert fetch(cache, key, bytes([key]) * 100_000) == bytes([key]) * 100_000
        return cache.hits

    with ThreadPoolExecutor(6) as pool:
        assert sum(pool.map(work, range(6))) > 0


def test_a_folder_that_vanishes_costs_only_a_compile(tmp_path):
    assert fetch(DiskCache(tmp_path / "gone", 1000), "key", b"built") == b"built"


def test_a_bad_size_is_named(monkeypatch):
    monkeypatch.setenv("JAXGRAPH_CACHE_MB", "lots")
    with pytest.raises(GraphError, match="JAXGRAPH_CACHE_MB"):
        user_cache()


def hard_link(path):
    os.link(path, path.with_name("other"))


def symbolic_link(path):
    path.symlink_to(path.rename(path.with_name("other")))


def pipe(path):
    path.unlink()
    os.mkfifo(path, 0o600)


def given_away(path):
    if os.getuid():
        pytest.skip("only root can give a file away")
    os.chown(path, 1, 1)


@pytest.mark.skipif(os.name != "posix", reason="needs file modes")
@pytest.mark.parametrize(
    "expose",
    [
        *(methodcaller("chmod", mode) for mode in (0o666, 0o620, 0o602)),
        hard_link,
        symbolic_link,
        pipe,
        given_away,
    ],
)
def test_an_entry_that_others_could_have_written_is_replaced(tmp_path, expose):
    cache = DiskCache(tmp_path, 10_000)
    fetch(cache, "key", b"exposed")
    expose(*tmp_path.iterdir())
    assert fetch(cache, "key", b"rebuilt") == b"rebuilt"
    assert fetch(cache, "key", b"rebuilt again") == b"rebuilt"
