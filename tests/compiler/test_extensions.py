"""A user's ops, rewrites and implementations, from Python and from `--plugin`."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from command import jaxgraph as command
from jax.experimental import pallas
from layer import WEIGHTS, assert_close, assert_dense, dense, noise

import jaxgraph
from jaxgraph import Builder, GraphError, Pat, implementation, rewrite
from jaxgraph.kernels.cpu.target.host import host
from jaxgraph.ops import OPS
from jaxgraph.reference import REFERENCES

AFFINE = Pat("Add", "bias", Pat("MatMul", "x", "w", transpose_b=False))


@pytest.fixture(autouse=True)
def forget_new_kinds():
    known = set(OPS)
    yield
    for kind in OPS.keys() - known:
        del OPS[kind], REFERENCES[kind]


def soft_cap(x, *, cap=2.0):
    return cap * jnp.tanh(x / cap)


def capped_product():
    b = Builder()
    b.op("SoftCap", b.input("x", [64, 64]) @ b.constant("w", [64, 64]), cap=0.5)
    return b.build()


def steps(graph, **options):
    (partition,) = jaxgraph.compile(graph, **options).executable().partitions
    return [(step.impl, [op.kind for op in step.ops]) for step in partition.steps]


@pytest.mark.skipif(not host(), reason="no kernels are generated here")
def test_a_new_elementwise_op_fuses_into_a_generated_kernel():
    jaxgraph.op("SoftCap")(soft_cap)
    impl, kinds = steps(capped_product())[-1]
    assert impl.startswith("jit_") and kinds == ["MatMul", "SoftCap"]
    result = jaxgraph.bench(capped_product(), runs=1)
    assert result.status == "PASSED" and "its own function" in repr(result)


def test_a_reference_of_its_own_catches_a_wrong_formula():
    for scale, status in ((1.0, "PASSED"), (1.01, "FAILED")):

        def formula(x, *, cap, scale=scale):
            return scale * cap * np.tanh(x / cap)

        jaxgraph.op("SoftCap", reference=formula)(soft_cap)
        assert jaxgraph.check(capped_product(), diagnose=False).status == status


def test_a_built_in_kind_cannot_be_replaced():
    with pytest.raises(GraphError, match="taken"):
        jaxgraph.op("ReLU")(soft_cap)


@rewrite(AFFINE)
def bias_inside(b, x, w, bias):
    return b.op("MatMul", x, w, bias)


@implementation(AFFINE)
def affine(x, w, bias):
    return x @ w + bias


def test_a_rewrite_replaces_ops_and_keeps_the_ports():
    program = jaxgraph.compile(dense(), WEIGHTS, extensions=[bias_inside])
    assert [op.kind for op in program.executable().graph.ops] == ["MatMul", "ReLU"]
    for rows in (4, 2):
        assert_dense(program({"x": noise(rows, 8)})["y"], noise(rows, 8))


def test_a_rewrite_may_drop_ops_and_inputs_and_makes_one_pass():
    cancel = rewrite(Pat("Subtract", Pat("Add", "x", "y"), "y"))(lambda b, x, y: x)
    twice = rewrite(Pat("Abs", "x"))(lambda b, x: abs(abs(x)))
    b = Builder()
    x, y, z = (b.input(name, [3]) for name in "xyz")
    results = [abs((y + x) - y), (x + x) - z]
    graph, inputs = b.build(), {name: noise(3, seed=n) for n, name in enumerate("xyz")}
    program = jaxgraph.compile(graph, extensions=[cancel, twice])
    kinds = [op.kind for op in program.executable().graph.ops]
    assert kinds == ["Reorder", "Abs", "Abs", "Add", "Subtract"]
    for outputs in (program(inputs), program.bind(inputs).outputs()):
        assert_close(outputs[results[0].id], np.abs(inputs["x"]))
        assert_close(outputs[results[1].id], 2 * inputs["x"] - inputs["z"])


def test_an_implementation_takes_its_ops_from_the_generated_kernels():
    assert steps(dense(), extensions=[affine]) == [("affine", ["MatMul", "Add"]), ("xla", ["ReLU"])]
    assert jaxgraph.check(dense(), extensions=[affine]).status == "PASSED"


def test_a_pallas_kernel_is_an_implementation():
    @implementation(Pat("ReLU", "x"))
    def in_pallas(x):
        def kernel(source, target):
            target[...] = jnp.maximum(source[...], 0)

        return pallas.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(x)

    assert steps(dense(), extensions=[in_pallas])[-1] == ("in_pallas", ["ReLU"])
    assert jaxgraph.check(dense(), extensions=[in_pallas]).status == "PASSED"


def test_rules_decline_and_respect_cuts_and_shared_tensors():
    picky = implementation(Pat("MatMul", "x", "w", name="dot"))(
        lambda x, w, dot: x @ w if len(x) > 4 and not dot.attrs["transpose_a"] else None
    )
    used = [steps(dense(rows), extensions=[picky], kernels="xla")[0][0] for rows in (4, 5)]
    assert used == ["xla", "lambda"]
    cut = jaxgraph.compile(dense(), extensions=[bias_inside, affine], cuts=[3], kernels="xla")
    assert [step.impl for step in cut.executable().plan.steps] == ["xla"] * 3
    b = Builder()
    product = b.input("x", [4, 8]) @ b.input("w", [8, 2])
    shared = b.build(product + b.input("bias", [2]), product)
    assert {impl for impl, _ in steps(shared, extensions=[affine], kernels="xla")} == {"xla"}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Pat("Matmul", "x"), "did you mean MatMul"),
        (lambda: Pat("ReLU", "x", alpha=1), "no attribute alpha"),
        (lambda: implementation(AFFINE)(lambda x: x), r"must take \(bias, w, x\)"),
        (lambda: implementation(AFFINE)(lambda x, w, bias: x), r"op 1 .*shapes \[\[4, 8\]\]"),
        (lambda: implementation(AFFINE)(lambda x, w, bias: 1 / 0), "raised ZeroDivisionError"),
        (lambda: rewrite(Pat("ReLU", "x"))(lambda b, x: x.astype("f16")), "in place of f32"),
    ],
)
def test_a_faulty_rule_is_named(make, message):
    with pytest.raises(GraphError, match=message):
        jaxgraph.compile(dense(), extensions=[make()]).executable()


def test_bench_checks_and_times_each_rule_beside_the_built_in_program():
    idle = rewrite(Pat("Exp", "x"))(lambda b, x: x)
    result = jaxgraph.bench(dense(), runs=2, extensions=[affine, idle])
    assert result.status == "PASSED" and "affine" not in result.fused.impl
    assert list(result.variants) == ["fused", "unfused", "xla", "+affine"]
    assert result.timing("+affine").runs == 2 and "applies nowhere" in result.notes[0]

    wrong = implementation(AFFINE)(lambda x, w, bias: x @ w - bias)
    result = jaxgraph.bench(dense(), runs=2, extensions=[wrong])
    assert (result.status, result.reason) == ("FAILED", "+lambda program")


PLUGIN = """
import jax, jaxgraph
from jaxgraph import Pat

@jaxgraph.op("Ramp")
def ramp(x):
    return jax.nn.relu(x) * {factor}

@jaxgraph.rewrite(Pat("ReLU", "x"))
def as_ramp(b, x):
    return b.op("Ramp", x)
"""


def test_a_plugin_reaches_worker_processes_and_an_edit_shows(capsys, tmp_path):
    case, plugin, other = tmp_path / "g.json", tmp_path / "my rules, é.py", tmp_path / "other.py"
    jaxgraph.save(dense(), case)
    other.write_text("")
    plugin.write_text(PLUGIN.format(factor=1), encoding="utf-8-sig", newline="\r\n")
    words = [case, "--plugin", plugin, "--plugin", other]
    outcome = command(capsys, "bench", *words, "--fix-times-per-prb=2", "--json", "-")
    assert outcome.code == 0 and json.loads(outcome.out)["cases"][0]["+as_ramp"]["median_ms"] > 0
    assert command(capsys, "check", *words, "--jobs=0").code == 0
    plugin.write_text(PLUGIN.format(factor=2))
    assert command(capsys, "check", *words, "--jobs=0").code == 1


def test_a_plugins_op_may_stand_in_a_graph_file(capsys, tmp_path):
    case, plugin = tmp_path / "g.json", tmp_path / "ramp.py"
    jaxgraph.save(dense(), case)
    case.write_text(case.read_text().replace('"ReLU"', '"Ramp"'))
    plugin.write_text(PLUGIN.format(factor=1))
    assert "unknown op kind" in command(capsys, "run", case, "--random").err
    assert command(capsys, "run", case, "--random", "--plugin", plugin).code == 0


def test_a_broken_plugin_is_named_and_a_batch_file_cannot_load_one(capsys, tmp_path):
    plugin, batch = tmp_path / "broken.py", tmp_path / "batch"
    plugin.write_text("x = 1\nprint('ran' + x)")
    outcome = command(capsys, "run", "op/f32/add", "--plugin", plugin)
    assert outcome.code == 2 and "broken.py:2: TypeError" in outcome.err
    batch.write_text(f"--plugin={plugin} --case=op/f32/add")
    assert "cannot run code" in command(capsys, "check", "--jobs=0", f"--batch={batch}").out
