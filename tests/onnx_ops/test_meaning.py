"""Where ONNX's meaning needs care: ties, int64, indices, control flow, and the resulting kinds."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxgraph
from jaxgraph import GraphError
from jaxgraph.frontend.for_onednn import for_onednn

onnx = pytest.importorskip("onnx")
from onnx.reference import ReferenceEvaluator  # noqa: E402
from onnx_nodes import kinds, model_of, normal, results  # noqa: E402

TABLE = normal(11, 4)
WIDE = np.array([2**62 + 1, -(2**40) - 3, 2**32, 7, -1, 2**31])


def assert_as_reference(model, feed, tolerance=1e-5):
    for got, wanted in zip(
        results(model, feed), ReferenceEvaluator(model).run(None, feed), strict=True
    ):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        if got.dtype.kind == "f":
            assert_allclose(got, wanted, tolerance, tolerance)
        else:
            assert_array_equal(got, wanted)


def test_quantize_rounds_before_it_adds_the_zero_point():
    feed = {"x": np.array([0.25, 0.75, 1.25, -0.25, 0.25000003, 999, -999], np.float32)}
    text = "y = QuantizeLinear(x, s, odd) z = QuantizeLinear(x, s, even)"
    weights = {"s": np.float32(0.5), "odd": np.uint8(3), "even": np.uint8(128)}
    assert_as_reference(model_of(text, feed, weights, "y z"), feed)


def test_int64_is_exact_and_needs_no_opaque_op(tmp_path):
    feed = {"a": WIDE, "b": WIDE[::-1] + 2}
    text = """
        sum = Add(a, b) product = Mul(a, b) quotient = Div(a, b) rest = Mod(a, b)
        less = Less(a, b) chosen = Where(less, a, b) running = CumSum(a, zero) total = ReduceSum(a)
        least = ReduceMin(a) first = ArgMax(a) real = Cast<to = 1>(a) low = Cast<to = 6>(a)
        picked = Gather(a, index) size = Abs(a)"""
    names = "sum product quotient rest less chosen running total least first real low picked size"
    model = model_of(text, feed, {"zero": np.int64(0), "index": np.array([2, 0, -1])}, names)
    assert_as_reference(model, feed, 0)
    assert not jax.config.jax_enable_x64
    jaxgraph.save(graph := jaxgraph.load(model), tmp_path / "wide.json")
    assert jaxgraph.check(graph, inputs=feed).status == "PASSED"


def test_a_short_softmax_in_float16_rounds_each_step():
    feed = {"x": normal(40, 6).astype(np.float16)}
    assert_as_reference(model_of("y = Softmax(x)", feed), feed, 0)
    assert kinds(model_of("y = Softmax(x)", {"x": feed["x"].T})) == {"SoftMax"}


def test_float64_keeps_its_precision():
    feed = {"x": np.array([1 + 2**-40, 3.0])}
    model = model_of("z = Mul(x, w) y = Sqrt(z)", feed, {"w": np.array([1 + 2**-41, 2.0])})
    assert_as_reference(model, feed, 1e-15)
    bound = jaxgraph.compile(jaxgraph.load(model)).bind(feed)
    assert_array_equal(np.asarray(bound.outputs()["y"]), results(model, feed)[0])


def test_a_sum_of_bytes_is_exact_beyond_what_f32_holds():
    feed = {"a": np.full((2, 1025), 255, np.uint8)}
    assert_as_reference(model_of("y = MatMulInteger(a, b)", feed, {"b": feed["a"].T}), feed)


LOOPED = """y = Loop(n, , row) <body = g (int64 k, bool c, float[4] s) => (bool d, float[4] t) {
    d = Identity(c) j = Gather(i, k) r = Gather(table, j) t = Add(s, r) }>"""


@pytest.mark.parametrize(
    "text",
    [
        "y = Gather(table, i)",
        "j = Unsqueeze(i, one) y = GatherND(table, j)",
        "j = Unsqueeze(i, one) y = GatherElements(table, j)",
        "j = Unsqueeze(i, one) y = ScatterND(table, j, updates)",
        LOOPED,
    ],
)
def test_an_index_out_of_range_is_an_error(text):
    good = np.arange(-5, 4)
    weights = {"table": TABLE, "one": [1], "updates": normal(9, 4), "n": 9, "row": normal(4)}
    program = jaxgraph.compile(jaxgraph.load(model_of(text, {"i": good}, weights)))
    before = program({"i": good})
    for stray in (11, -12, 2**32, -(2**63)):
        with pytest.raises(GraphError, match="out of range"):
            program({"i": np.append(good[1:], stray)})
    assert list(before) == ["y"]
    assert_array_equal(program({"i": good})["y"], before["y"])


def test_a_stray_index_is_an_error_when_bound_and_when_constant():
    feed = {"i": np.array([3, 11], np.int32)}
    model = model_of("[lookup] y = Gather(table, i)", feed, {"table": TABLE})
    with pytest.raises(GraphError, match="lookup: index 11 is out of range"):
        jaxgraph.compile(jaxgraph.load(model)).bind(feed).outputs()
    with pytest.raises(GraphError, match=r"\(Gather\): index 11 is out of range"):
        jaxgraph.load(model_of("y = Gather(table, i)", {"table": TABLE}, feed))


def test_a_network_of_onednns_kinds_comes_out_as_those():
    feed = {"x": normal(2, 3, 9, 9)}
    weights = {"w": normal(4, 3, 3, 3), "b": normal(4), "v": abs(normal(4)), "m": normal(5, 4)}
    text = """
        [stem] a = Conv<pads = [1, 1, 1, 1]>(x, w, b) c = BatchNormalization(a, b, b, b, v)
        d = Relu(c) e = MaxPool<kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1>(d)
        s = Shape<end = 2>(e) f = GlobalAveragePool(e) g = Reshape(f, s)
        h = LayerNormalization(g, v, b) i = Gelu(h) j = Gemm<transB = 1>(i, m) y = Softmax(j)"""
    graph = jaxgraph.load(model := model_of(text, feed, weights))
    assert [op.kind for op in graph.ops] == [
        *("Convolution", "BatchNormInference", "ReLU", "MaxPool", "ReduceMean", "StaticReshape"),
        *("LayerNorm", "GELU", "MatMul", "SoftMax"),
    ]
    assert graph.ops[0].name == "stem"
    assert "keep_minus_inf" not in for_onednn(graph).ops[3].attrs
    assert_as_reference(model, feed, 1e-4)


def test_a_function_takes_its_callers_attributes_or_its_defaults():
    functions = """<domain: "local", opset_import: ["": 23]>
        leak <slope: float = 0.5> (u) => (v) { v = LeakyRelu<alpha: float = @slope>(u) }"""
    feed = {"x": np.array([-8, 8], np.float32)}
    model = model_of("z = local.leak(x) y = local.leak<slope = 0.25>(z)", feed, functions=functions)
    assert results(model, feed)[0].tolist() == [-1, 8]


def test_a_function_that_calls_itself_is_refused():
    functions = '<domain: "local", opset_import: ["local": 1]> f (u) => (v) { v = local.f(u) }'
    with pytest.raises(GraphError):
        jaxgraph.load(model_of("y = local.f(x)", {"x": TABLE}, functions=functions))


@pytest.mark.parametrize(
    "text",
    [
        # Branches of one shape, and of two.
        """y = If(c) <then_branch = a () => (u) { u = Neg(x) },
            else_branch = b () => (v) { v = Exp(x) }>""",
        """y = If(c) <then_branch = a () => (u) { u = Concat<axis = 0>(x, x) },
            else_branch = b () => (v) { v = Exp(x) }>""",
        # A loop that its data ends, with a scan output; and one whose state grows.
        """z, y = Loop(many, c, x) <body = g (k, d, s) => (e, t, float[3] o) {
            t = Add(s, s) m = ReduceMax<keepdims = 0>(t) e = Less(m, limit) o = Neg(t) }>
            """,
        """y = Loop(many, , x) <body = g (k, d, s) => (e, t) {
            e = Identity(d) t = Concat<axis = 0>(s, x) }>""",
    ],
)
def test_control_flow_follows_the_data(text):
    text = f"top = ReduceMax<keepdims = 0>(x) c = Less(top, limit) {text}"
    weights = {"limit": np.float32(9), "many": np.int64(10)}
    model = model_of(text, {"x": normal(3)}, weights)
    program = jaxgraph.compile(jaxgraph.load(model))
    for top in (1, 3) if "Loop" in text else (1, 20):
        x = np.array([0.5, top, -2], np.float32)
        if "z, y" in text:
            wanted = np.stack([-x * 2**n for n in range(1, 5 if top == 1 else 3)])
        elif "Loop" in text:
            wanted = np.tile(x, 11)
        else:
            wanted = np.exp(x) if top > 9 else np.tile(x, 2) if "Concat" in text else -x
        assert_allclose(program({"x": x})["y"], wanted, 1e-6)


def test_only_the_number_of_nonzero_elements_joins_the_signature():
    program = jaxgraph.compile(jaxgraph.load(model_of("y = NonZero(x)", {"x": normal(2, 3)})))
    for rows in ([[1, 0, 0], [0, 2, 3]], [[0, 4, 5], [6, 0, 0]]):
        x = np.array(rows, np.float32)
        assert_array_equal(program({"x": x})["y"], np.nonzero(x))
    assert program.cache_info().misses == 2  # the count, and the model


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[sum] y = Add(x, i)", r"node 'sum' \(Add\): its inputs must have one type"),
        ("y = Relu<alpha = 1.0>(x)", "the attribute alpha is not supported"),
        ("y = Reshape(x, i)", r"cannot reshape \[11, 4\] to \[3, 5\]"),
        ("y = MatMul(x, x)", "inner dimensions differ"),
        ("y = Transpose<perm = [0, 0]>(x)", "Transpose"),
        ("y = Conv(x)", "Conv"),
        ("y = ConstantOfShape(huge)", "limit"),
        ("y = Cast<to = 8>(x)", "the type STRING is not supported"),
    ],
)
def test_a_bad_node_is_named(text, message):
    with pytest.raises(GraphError, match=message):
        jaxgraph.load(model_of(text, {"x": TABLE}, {"i": [3, 5], "huge": [2**30, 2**30]}))


def test_a_model_without_inputs_gives_its_outputs_by_name():
    model = model_of("y = Constant<value = float[2] {1, 2}>()", {})
    assert results(model, {})[0].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("kind", "spread"),
    [("NormalLike<mean = 2.0, scale = 3.0", 3), ("UniformLike<low = -1.0, high = 5.0", 3**0.5)],
)
def test_noise_is_new_in_each_call_unless_a_seed_is_given(kind, spread):
    feed = {"x": np.zeros(8000, np.float32)}
    model = model_of(f"y = Random{kind}>(x) z = Random{kind}>(x)", feed, outputs="y z")
    graph, seed = jaxgraph.load(model), {"jaxgraph.seed": [0, 7]}
    program = jaxgraph.compile(graph)
    draws = [y for _ in range(3) for y in program(feed).values()]
    assert np.abs(np.corrcoef(draws) - np.eye(6)).max() < 0.2
    y = np.asarray(program(feed | seed)["y"])
    assert_allclose([y.mean(), y.std()], [2, spread], atol=0.15)
    assert_array_equal(y, program(feed | seed)["y"])
    assert_allclose(y, jaxgraph.compile(graph, seed)(feed)["y"], atol=1e-5)
    assert program.cache_info().misses == 1
    assert jaxgraph.check(graph).status == "PASSED"

    model = model_of(f"y = Random{kind}, seed = 1.0>(x)", feed)
    (y,), (again,) = results(model, feed), results(model, feed)
    assert_array_equal(y, again)
    assert_allclose([y.mean(), y.std()], [2, spread], atol=0.15)


def test_a_shape_that_follows_from_noise_sees_the_same_noise_as_the_rest():
    feed = {"x": np.zeros(3, np.float32)}
    text = "n = RandomNormalLike(x) r = Relu(n) y = NonZero(r)"
    program = jaxgraph.compile(jaxgraph.load(model_of(text, feed, outputs="y n")))
    for _ in range(6):
        y, noise = map(np.asarray, program(feed).values())
        assert_array_equal(y, np.nonzero(noise > 0))


def test_each_iteration_of_a_loop_draws_its_own_noise():
    text = """y = Loop(n, "") <body = step (int64 i, bool go) => (bool again, float[2] row) {
        again = Identity(go)  row = RandomNormal<shape = [2]>() }>"""
    (y,) = results(model_of(text, {}, {"n": np.int64(9)}), {})
    assert len(np.unique(y)) > 16


@pytest.mark.parametrize("step", [1, 2])
def test_a_slice_that_moves_is_compiled_once_for_each_length(step):
    feed = {"x": normal(4, 9), "starts": np.array([0, 0]), "ends": np.array([0, 0])}
    weights = {"axes": np.array([1, 0]), "steps": np.array([step, 1])}
    model = model_of("y = Slice(x, starts, ends, axes, steps)", feed, weights)
    program = jaxgraph.compile(jaxgraph.load(model))
    windows = [(0, 3), (4, 7), (-3, 2**63 - 1), (-(2**63), -6), (-5, -2), (5, 2), (9, 12)]
    for n, (start, end) in enumerate(windows):
        row = n % 3
        y = program(feed | {"starts": [start, row], "ends": [end, row + 2]})["y"]
        assert_array_equal(y, feed["x"][row : row + 2, start:end:step], strict=True)
    assert program.cache_info().misses == 3  # the probe, three columns, and none
