"""Ports, open axes, and a trace for each signature."""

import pickle

import jax
import numpy as np
import pytest
from onnx_models import DENSE, TABLE, encoder, model, pooled, reshaper, tokens

import jaxgraph
from jaxgraph import GraphError


def assert_pooled(outputs, feed, **weights):
    np.testing.assert_allclose(outputs["pooled"], pooled(feed, **weights), atol=1e-4)


@pytest.mark.parametrize("axes", [(2, 3), ("batch", "length"), ("?", "?")])
def test_ports_keep_their_names_order_and_types(axes):
    outputs = jaxgraph.compile(jaxgraph.load(encoder(*axes)))(feed := tokens(2, 3))
    assert list(outputs) == ["states", "size", "pooled"]
    assert outputs["size"].dtype == np.int64 and np.asarray(outputs["size"]).tolist() == [2, 3]
    assert_pooled(outputs, feed)


@pytest.mark.parametrize("size", [2, "n"])
def test_an_output_may_be_an_input_or_be_listed_twice(size):
    port = f"float[{size}]"
    made = model(f"g ({port} x) => ({port} y, {port} x, {port} y) {{ y = Neg(x) }}")
    outputs = jaxgraph.compile(jaxgraph.load(made))({"x": np.ones(2, "f4")})
    assert {name: y.tolist() for name, y in outputs.items()} == {"y": [-1, -1], "x": [1, 1]}


def test_each_signature_is_traced_once_and_shares_the_weights():
    program = jaxgraph.compile(jaxgraph.load(encoder()))
    for seed, shape in enumerate([(8, 12), (8, 16), (8, 12), (8, 16)]):
        assert_pooled(program(feed := tokens(*shape, seed)), feed)
    assert program.cache_info()[:3] == (2, 2, 2)
    one, other = (program.executable(tokens(8, n)).constants.values() for n in (12, 16))
    large = [{id(x) for x in each if x.nbytes >= TABLE.nbytes} for each in (one, other)]
    assert large[0] == large[1] and len(large[0]) == 2


def test_tables_that_tracing_makes_stay_with_their_signature():
    text = """g (float[4] x, int64 start) => (float[4] y) {
        four = Constant<value_int=4>()  step = Constant<value_int=1>()
        end = Add(start, four)  range = Range(start, end, step)
        real = Cast<to=1>(range)  y = Mul(x, real) }"""
    program = jaxgraph.compile(jaxgraph.load(model(text)))
    for start in (0, 5, 0, 9):
        y = program({"x": np.ones(4, "f4"), "start": np.array(start)})["y"]
        assert y.tolist() == list(range(start, start + 4))


def test_an_input_that_decides_a_shape_is_part_of_the_signature():
    graph, x = jaxgraph.load(reshaper()), np.arange(6, dtype="f4")
    program = jaxgraph.compile(graph)
    for shape in ([2, 3], [3, 2], [2, 3], [3, 2]):
        feed = {"x": x, "shape": np.array(shape)}
        assert program(feed)["y"].tolist() == x.reshape(shape).tolist()
    assert program.cache_info()[:3] == (2, 2, 2)
    assert program.bind(feed).outputs()["y"].shape == (3, 2)
    assert jaxgraph.compile(graph, {"shape": [1, 6]})({"x": x})["y"].shape == (1, 6)
    assert jaxgraph.check(graph, inputs=feed).passed
    with pytest.raises(GraphError, match="depends on the value of input 1 'shape'"):
        jaxgraph.check(graph, inputs={"x": x})


def test_a_computed_length_is_part_of_the_signature():
    """As a speech synthesiser adds up its durations."""
    text = """g (float[3] x) => (float[?] y) {
        whole = Ceil(x)  total = ReduceSum<keepdims=0>(whole)
        zero = Constant<value_float=0.0>()  one = Constant<value_float=1.0>()
        frames = Range(zero, total, one)  top = ReduceMax(x)  y = Mul(frames, top) }"""
    graph = jaxgraph.load(model(text))
    program = jaxgraph.compile(graph)
    for x, length in (([1, 2, 0.5], 4), ([0.5, 0.5, 1.5], 4), ([3, 1, 1], 5), ([1, 1, 2], 4)):
        feed = {"x": np.array(x, "f4")}
        assert program(feed)["y"].tolist() == [n * max(x) for n in range(length)]
    assert program.cache_info().misses == 3  # the probe, and two lengths
    assert jaxgraph.check(graph, inputs=feed).passed


def test_lengths_that_do_not_depend_on_each_other_share_a_probe():
    text = """g (float[4] x) => (int64[1, ?] y) {
        up = Relu(x)  minus = Neg(x)  down = Relu(minus)
        first = NonZero(up)  second = NonZero(down)  both = Concat<axis=1>(first, second)
        flags = Cast<to=9>(both)  pairs = NonZero(flags)  y = Concat<axis=1>(both, row)
        one = Constant<value_ints=[1]>()  row = Gather(pairs, one) }"""
    program = jaxgraph.compile(jaxgraph.load(model(text)))
    y = program({"x": np.array([-1, 2, 0, 3], "f4")})["y"]
    assert np.asarray(y).tolist() == [[1, 3, 0, 0, 1]]
    assert program.cache_info().misses == 3  # two rounds of probes, and the model


def test_what_a_probe_has_computed_is_not_computed_again():
    text = """g (float[4] x) => (float[?] y, float[4] waves, int64[1, ?] places) {
        waves = Sin(x)  same = Identity(waves)  up = Relu(waves)  places = NonZero(up)
        rows = Squeeze(places, zero)  zero = Constant<value_ints=[0]>()  picks = Gather(same, rows)
        half = Constant<value_float=0.5>()  large = Greater(picks, half)
        y = Compress(picks, large) }"""
    program = jaxgraph.compile(jaxgraph.load(model(text)))
    for x in ([1, -1, 0.1, 2], [-2, 2, 1.5, 0.2], [-1, -1, -1, 1]):
        feed, waves = {"x": np.array(x, "f4")}, np.sin(x)
        for outputs in (program(feed), program.bind(feed).outputs()):
            np.testing.assert_allclose(outputs["y"], waves[waves > 0.5], 1e-6)
            np.testing.assert_allclose(outputs["waves"], waves, 1e-6)
            np.testing.assert_array_equal(outputs["places"], np.nonzero(waves > 0))
    assert "Sin" not in {op.kind for op in program.prepare({0: (4,)}, feed).graph.ops}


def test_dims_fix_axes_by_name():
    graph = jaxgraph.load(encoder(), dims={"batch": 2, "length": 3})
    assert graph.find("states").shape == (2, 3, 64)
    assert any(op.name == "/layer/MatMul_1" for op in graph.ops)
    partly = jaxgraph.load(encoder(), dims={"batch": 2})
    assert partly.find("ids").shape == (2, -1)
    with pytest.raises(GraphError, match="--dim length=N"):
        jaxgraph.sample_inputs(partly)
    with pytest.raises(GraphError, match="did you mean batch"):
        jaxgraph.load(encoder(), dims={"bacth": 2})


def test_an_axis_that_is_named_as_a_sum_follows_its_terms():
    made = model("g (float[past] a, float[n] b) => (float[?] y) { y = Concat<axis=0>(a, b) }")
    made.graph.input[1].type.tensor_type.shape.dim[0].dim_param = "past + 1"
    assert jaxgraph.load(made, dims={"past": 4}).outputs[0].shape == (9,)


@pytest.mark.parametrize("axes", [(2, 3), ("batch", 3)])
def test_a_fixed_axis_takes_no_other_size(axes):
    program = jaxgraph.compile(jaxgraph.load(encoder(*axes)))
    with pytest.raises(GraphError, match=r"has shape \[2, 4\], but the model takes"):
        program(tokens(2, 4))


@pytest.mark.parametrize("axes", [(2, 3), ("batch", "length")])
def test_a_callers_weights_win(axes):
    graph, feed, own = jaxgraph.load(encoder(*axes)), tokens(2, 3), {"dense": -DENSE}
    assert_pooled(jaxgraph.compile(graph, own)(feed), feed, **own)
    program = jaxgraph.compile(graph)
    assert_pooled(program(feed | own), feed, **own)
    assert_pooled(program(feed), feed)


def test_a_callers_value_wins_over_a_weight_that_tracing_would_fold():
    made = model("g (float[n] x) => (float[n] y) <float gain = {2}> { y = Mul(x, gain) }")
    graph, feed, own = jaxgraph.load(made), {"x": np.ones(1, "f4")}, {"gain": np.float32(5)}
    assert jaxgraph.compile(graph, own)(feed)["y"] == jaxgraph.compile(graph)(feed | own)["y"] == 5


def test_a_program_travels_with_one_copy_of_its_weights():
    content = pickle.dumps(jaxgraph.compile(jaxgraph.load(encoder())))
    assert content.count(DENSE.tobytes()) == 1
    assert_pooled(pickle.loads(content)(feed := tokens(1, 5)), feed)


def test_an_open_model_becomes_a_jax_function():
    function, feed = jaxgraph.to_jax(jaxgraph.load(encoder())), tokens(2, 3)
    assert_pooled(function(feed), feed)
    slope = jax.grad(lambda w: function(feed | {"dense": w})["pooled"].sum())(DENSE)
    np.testing.assert_allclose(slope[:, 0], pooled(feed, np.eye(32)).sum(0), atol=1e-4)


def test_the_fill_is_what_a_tokenizer_could_give():
    graph = jaxgraph.load(encoder(4, 16))
    fill = {graph.tensors[i].name: x for i, x in jaxgraph.sample_inputs(graph).items()}
    assert set(fill["ids"].ravel()) == set(range(len(TABLE)))
    assert fill["attention_mask"].sum(1).tolist() == [16, 14, 11, 8]
    assert (np.diff(fill["attention_mask"]) <= 0).all()
    assert np.array_equal(fill["dense"], DENSE)
