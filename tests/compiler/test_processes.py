"""Programs in other processes, and what they leave in JAX's caches."""

import copy
import os
import pickle
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from layer import WEIGHTS, assert_close, assert_dense, dense, noise

import jaxgraph
from jaxgraph import Builder, Pat
from jaxgraph.compiler import private_jax, traces
from jaxgraph.frontend.plugins import Plugin
from jaxgraph.graph.dtypes import FILE_TYPES

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
IN_CHILD = """
import os, signal, warnings
warnings.simplefilter("ignore")

def in_child(action):
    if not (child := os.fork()):
        signal.alarm(30)
        try:
            action()
            print("result", flush=True)
        except Exception as error:
            print("refused" if "forked" in str(error) else repr(error), flush=True)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0, "it hung"
"""


def python(*scripts, given=b"", **variables):
    """What the scripts print, run as one in a new process."""
    environment = dict(os.environ)
    environment["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    words = [sys.executable, "-c", "\n".join(map(textwrap.dedent, scripts))]
    done = subprocess.run(words, input=given, env=environment | variables, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout


@needs_fork
def test_a_child_forked_after_jax_started_is_refused_whatever_locks_were_held():
    script = """
        import gc, pickle, threading, jaxgraph, llvmlite.binding.ffi
        from jaxgraph import bench, check, explain
        from jaxgraph.kernels.cpu.runtime import code
        from layer import WEIGHTS, dense, noise

        graph, x = dense(64), {"x": noise(64, 8)}
        programs = [jaxgraph.compile(graph, WEIGHTS, max_batch=n) for n in (None, 1)]
        programs[0](x)
        bound, held = programs[0].bind(x), threading.Event()
        locks = [programs[0]._lock, bound._lock, code._lock, llvmlite.binding.ffi.lib._lock]

        def hold():
            for lock in locks:
                lock.__enter__()
            held.set()
            threading.Event().wait()

        threading.Thread(target=hold, daemon=True).start()
        held.wait()
        for action in (
            lambda: programs[0](x),
            lambda: programs[0]({"x": noise(3, 8)}),
            lambda: programs[1]({"x": noise(1, 8)}),
            lambda: programs[0].bind(x),
            lambda: pickle.dumps(programs[0]),
            programs[0].cache_info, programs[0].executable, bound, bound.outputs, bound.poison,
            lambda: jaxgraph.to_jax(graph)(x | WEIGHTS),
            lambda: jaxgraph.compile(graph),
            lambda: check(graph), lambda: bench(graph), lambda: explain(graph),
            lambda: (programs.clear(), vars(bound).clear(), gc.collect()),
            lambda: jaxgraph.sample_inputs(jaxgraph.load("layers/group_norm_swish")),
        ):
            in_child(action)
        os._exit(0)
    """
    assert python(IN_CHILD, script).split() == [b"refused"] * 15 + [b"result"] * 2


@needs_fork
def test_a_child_forked_before_jax_started_works():
    script = """
        import jaxgraph
        from jaxgraph import compile
        from layer import WEIGHTS, assert_dense, dense, noise
        graph, x = dense(), noise(4, 8)
        in_child(lambda: assert_dense(compile(graph, WEIGHTS)({0: x})[5], x))
    """
    assert python(IN_CHILD, script).split() == [b"result"]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows such a fork")
def test_a_fork_is_seen_by_a_child_that_imports_jaxgraph_only_afterwards():
    script = """
        import jax

        def run():
            jax.devices()
            import jaxgraph, layer
            jaxgraph.compile(layer.dense(), layer.WEIGHTS)({0: layer.noise(4, 8)})

        in_child(run)
        jax.devices()
        in_child(run)
    """
    assert python(IN_CHILD, script).split() == [b"result", b"refused"]


@pytest.fixture
def own_ops():
    tables = jaxgraph.ops.OPS, jaxgraph.reference.REFERENCES
    before = [dict(table) for table in tables]
    yield
    for table, entries in zip(tables, before, strict=True):
        table.clear()
        table.update(entries)


def test_programs_with_all_their_extensions_run_in_a_new_process(own_ops, tmp_path):
    factor, x = 3.0, noise(4, 8)
    jaxgraph.op("Scaled")(lambda x: x * factor)
    jaxgraph.op("Shifted")(lambda x: x + factor)
    (file := tmp_path / "plugin.py").write_text(
        "import jaxgraph\n@jaxgraph.op('Halved')\ndef halved(x): return x / 2"
    )
    Plugin.read(str(file)).load()
    rules = [
        jaxgraph.rewrite(Pat("Tanh", "x"))(lambda b, x: b.op("Shifted", x)),
        jaxgraph.implementation(Pat("Abs", "x"))(lambda x: jnp.negative(x)),
    ]
    b = Builder()
    b.op("Halved", abs(b.op("Tanh", b.op("Scaled", b.input("x", x.shape))))).named("y")
    programs = [
        jaxgraph.compile(b.build(), extensions=rules),
        jaxgraph.compile(dense(), WEIGHTS),
        jaxgraph.compile(dense(), WEIGHTS, max_batch=5),
    ]
    script = """
        import pickle, sys
        programs, x = pickle.load(sys.stdin.buffer)
        import jaxgraph, layer, numpy as np
        placed = jaxgraph.compile(layer.dense(), layer.WEIGHTS, place={1: "cpu:1"})
        programs.append(pickle.loads(pickle.dumps(placed)))
        assert programs[-1].executable().transfers
        pickle.dump([np.asarray(each({"x": x})["y"]) for each in programs], sys.stdout.buffer)
    """
    output = python(script, given=pickle.dumps((programs, x)), JAX_NUM_CPU_DEVICES="2")
    extended, *layers = pickle.loads(output)
    assert_close(extended, -(x * factor + factor) / 2)
    assert len(layers) == 3
    for y in layers:
        assert_dense(y, x)


@pytest.mark.parametrize("dtype", FILE_TYPES)
def test_a_copy_has_the_constants_of_every_type(dtype):
    b = Builder(dtype)
    y = b.reorder(b.constant("c", [2, 3]), [1, 0])
    values = np.arange(6).reshape(2, 3).astype(dtype.numpy)
    program = jaxgraph.compile(b.build(y), {"c": values})
    for twin in (copy.deepcopy(program), pickle.loads(pickle.dumps(program))):
        assert np.array_equal(twin({})[y.id], values)


def test_a_copy_has_the_options_and_the_batch():
    program = jaxgraph.compile(dense(), WEIGHTS, max_batch=2, batched=["x"], kernels="xla")
    program.padding = 7.0
    twin = copy.deepcopy(program)
    assert (twin.options, twin.sizes, twin.padding) == (program.options, [1, 2], 7.0)


def test_jax_keeps_traces_of_recent_shapes_only_and_all_of_a_users(monkeypatch):
    monkeypatch.setattr(traces, "SIGNATURES_KEPT", 4)
    program, counts, seen = jaxgraph.compile(dense(), WEIGHTS, cache_bytes=0), [], []
    users = jax.jit(lambda x: seen.append(x) or x)
    for rows in range(101, 113):
        users.trace(noise(3))
        program({0: noise(rows, 8)})
        counts.append(private_jax.trace_cache.cache_info().currsize)
    assert max(counts[8:]) <= max(counts[4:8])
    assert len(seen) == 1


WITHOUT_PRIVATE_JAX = """
    import jax, pkgutil
    from unittest import mock

    with mock.patch.object(pkgutil, "resolve_name", side_effect=ImportError):
        import jaxgraph.compiler.private_jax as private_jax
    assert private_jax.xla_bridge is private_jax.batched_device_put is None
"""


@needs_fork
def test_programs_work_without_the_private_parts_of_jax(tmp_path):
    script = """
        import jaxgraph
        from jaxgraph.compiler import buffers, traces
        from layer import WEIGHTS, assert_dense, dense, noise

        buffers.RECYCLED_BYTES = traces.SIGNATURES_KEPT = 1
        program = jaxgraph.compile(dense(64), WEIGHTS, disk_cache=True)
        inputs = [noise(64, 8) + n for n in range(8)]
        held = [(x, program({0: x})[5]) for x in inputs[:3]]
        for x in inputs[3:]:
            assert_dense(program({0: x})[5], x)
        for x, y in held:
            assert_dense(y, x)
        assert program.prepare({0: (64, 8)}).partitions[0].recycled
        in_child(lambda: program({0: x}))
    """
    printed = python(IN_CHILD, WITHOUT_PRIVATE_JAX, script, JAXGRAPH_CACHE_DIR=str(tmp_path))
    assert printed.split() == [b"refused"]


def test_a_private_part_counts_as_gone_if_it_lacks_what_is_used_of_it():
    assert private_jax._find("jax:numpy", "add", "linalg.norm") is jnp
    for name, *attributes in (["jax.gone:x"], ["jax:gone"], ["jax:numpy", "add", "linalg.gone"]):
        assert private_jax._find(name, *attributes) is None


def test_only_one_module_imports_private_parts_of_jax():
    private = re.compile(r"jax\._src|jaxlib(\.| import )_|jax\.experimental\.serialize")
    files = Path(jaxgraph.__file__).parent.rglob("*.py")
    assert [file.name for file in files if private.search(file.read_text())] == ["private_jax.py"]
