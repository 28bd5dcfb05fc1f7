"""Decoders under `state=`, beside ONNX Runtime with its caches passed by hand."""

import pickle
from unittest import mock

import numpy as np
import pytest
from kernel_harness import needs_kernels
from onnx_models import model, onnx

import jaxgraph
from jaxgraph.graph import GraphError
from jaxgraph.kernels.cpu.attention import match
from jaxgraph.kernels.cpu.attention.live import live_part

ort = pytest.importorskip("onnxruntime")

STATE = {"past_k": "present_k", "past_v": "present_v"}
POSITIONS = 40
_START = """
    past = Shape<start=2, end=3>(past_k)
    new = Shape<start=1>(ids)
    total = Add(past, new)
    first = Squeeze(past)
    last = Squeeze(total)
    own = Range(first, last, one)
    words = Gather(table, ids)
    places = Gather(position_table, own)
    x = Add(words, places)
    q = MatMul(x, wq)
    k = MatMul(x, wk)
    v = MatMul(x, wv)
    """
_MASK = """
    all = Range(zero, last, one)
    column = Unsqueeze(own, axis1)
    causal = LessOrEqual(all, column)
    flags = Cast<to=9>(attention_mask)
    spread = Unsqueeze(flags, axes12)
    visible = And(causal, spread)
    bias = Where(visible, nought, lowest)
    """
_HEADS = "".join(
    f"{x}4 = Reshape({x}, split) {x}h = Transpose<perm=[0, 2, 1, 3]>({x}4)\n" for x in "qkv"
)
_SPELT_OUT = f"""{_MASK} {_HEADS}
    present_k = Concat<axis=2>(past_k, kh)
    present_v = Concat<axis=-2>(past_v, vh)
    size = Shape(present_k)
    batch = Gather(size, axis0)
    flat_shape = Concat<axis=0>(minus_one, total, depth)
    flat = Reshape(present_k, flat_shape)
    turned = Transpose<perm=[0, 2, 1]>(flat)
    full_shape = Concat<axis=0>(batch, minus_one, depth, total)
    keys = Reshape(turned, full_shape)
    products = MatMul(qh, keys)
    scores = Add(products, bias)
    p = Softmax(scores)
    mixed = MatMul(p, present_v)
    """
BODIES = {
    "concat": _SPELT_OUT + "y = Identity(mixed)",
    "attention": f"""{_MASK} y, present_k, present_v =
        Attention<q_num_heads=2, kv_num_heads=2>(q, k, v, bias, past_k, past_v)""",
    "multi_head": f"""{_MASK} y, present_k, present_v =
        com.microsoft.MultiHeadAttention<num_heads=2>(q, k, v, "", "", bias, past_k, past_v)""",
    "grouped": """
        counts = ReduceSum<keepdims=0>(attention_mask, axis1)
        ends = Sub(counts, one)
        ends32 = Cast<to=6>(ends)
        mask_shape = Shape(attention_mask)
        keys = Gather(mask_shape, one)
        keys32 = Cast<to=6>(keys)
        y, present_k, present_v = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=2>(
            q, k, v, past_k, past_v, ends32, keys32)""",
    # A size that stays the same for a short past, and only later grows.
    "uneven": _SPELT_OUT
    + """beyond = Range(six, first, one) count = Size(beyond) factor = Cast<to=1>(count)
        y = Add(mixed, factor)""",
    # A mean over the positions would count those beyond the live length.
    "unknown": _SPELT_OUT + "mean = ReduceMean(present_v, axis2) y = Add(mixed, mean)",
}


def decoder(kind):
    cache, rng = "float[batch, 2, {}, 16]", np.random.default_rng(0)
    result = "batch, 2, new, 16" if kind in ("concat", "unknown", "uneven") else "batch, new, 32"
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": 23, "com.microsoft": 1]>
        decoder (int64[batch, new] ids, int64[batch, total] attention_mask,
            {cache.format("past")} past_k, {cache.format("past")} past_v)
        => (float[{result}] y, {cache.format("total")} present_k, {cache.format("total")} present_v)
        {{ {_START} {BODIES[kind]} }}"""
    )
    shapes = {"table": (50, 32), "position_table": (POSITIONS, 32)}
    shapes |= dict.fromkeys(("wq", "wk", "wv"), (32, 32))
    weights = {name: rng.normal(0, 0.4, shape).astype("f4") for name, shape in shapes.items()}
    weights |= {"nought": np.float32(0), "lowest": np.finfo("f4").min}
    numbers = {
        "zero": 0,
        "one": 1,
        "six": 6,
        "axis0": [0],
        "axis1": [1],
        "axis2": [2],
        "axes12": [1, 2],
    }
    numbers |= {"minus_one": [-1], "depth": [16], "split": [0, 0, 2, 16]}
    for name, x in (weights | numbers).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(x), name))
    return model


class ByHand:
    def __init__(self, model, batch):
        options = ort.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 3, 1
        self.session = ort.InferenceSession(model.SerializeToString(), options)
        self.state = dict.fromkeys(STATE, np.zeros((batch, 2, 0, 16), np.float32))
        self.rng = np.random.default_rng(1)

    def inputs(self, count, hides=False):
        batch, _, past, _ = self.state["past_k"].shape
        mask = np.ones((batch, past + count), np.int64)
        mask[-1, 1:2] = not hides
        return {"ids": self.rng.integers(0, 50, (batch, count)), "attention_mask": mask}

    def compare(self, program, count, hides=False, **others):
        inputs = self.inputs(count, hides) | others
        wanted, *presents = self.session.run(None, inputs | self.state)
        self.state = dict(zip(STATE, presents, strict=True))
        results = program(inputs)
        assert list(results) == ["y"]
        np.testing.assert_allclose(results["y"], wanted, atol=5e-5)


def started(kind="concat", batch=1, **options):
    model = decoder(kind)
    return jaxgraph.compile(jaxgraph.load(model), state=STATE, **options), ByHand(model, batch)


@pytest.mark.parametrize(
    ("kind", "batch"), [("concat", 2), ("attention", 2), ("multi_head", 1), ("grouped", 2)]
)
def test_nothing_compiles_after_the_first_step(kind, batch):
    program, by_hand = started(kind, batch)
    by_hand.compare(program, 5, hides=kind != "grouped")
    compiles = program.cache_info().misses
    for _ in range(12):
        by_hand.compare(program, 1, hides=kind != "grouped")
    assert program.cache_info().misses == compiles
    assert program.length == 17
    for name, cache in program.read_state().items():
        np.testing.assert_allclose(cache, by_hand.state[name], atol=1e-5)


@needs_kernels
@pytest.mark.parametrize("kind", ["concat", "grouped"])
def test_what_was_forgotten_is_neither_read_nor_seen(kind):
    program, by_hand = started(kind)
    with mock.patch.object(match, "is_decoding", wraps=match.is_decoding) as is_decoding:
        by_hand.compare(program, 10)
    assert [bool(live_part(call.args[1])) for call in is_decoding.call_args_list] == [True, True]
    junk = np.full((1, 2, 20, 16), np.nan, np.float32)
    program.reset_state({k: np.concatenate([x, junk], 2) for k, x in by_hand.state.items()})
    program.rewind(10)
    by_hand.compare(program, 1)


def test_a_full_cache_grows_and_a_fork_goes_its_own_way():
    program, by_hand = started(max_length=8)
    by_hand.compare(program, 6)
    twin, sent, kept = program.fork(), pickle.loads(pickle.dumps(program)), by_hand.state
    for _ in range(5):
        by_hand.compare(program, 1)
    for other in (twin, sent):
        by_hand.state = kept
        by_hand.compare(other, 1)
    program.reset_state()
    ByHand(decoder("concat"), 2).compare(program, 1)


def test_a_call_that_fails_leaves_the_past_as_it_was():
    program, by_hand = started()
    by_hand.compare(program, 1)
    for change, message in [
        ({"ids": np.array([[50]])}, "out of range"),
        ({"attention_mask": np.ones((1, 1), np.int64)}, "must span"),
        ({"attention_mask": np.ones((1, 3), np.int64)}, None),
    ]:
        with pytest.raises(GraphError, match=message):
            program(by_hand.inputs(1) | change)
    for _ in range(POSITIONS - 1):
        by_hand.compare(program, 1)
    with pytest.raises(GraphError, match="more than 40 positions"):
        program(by_hand.inputs(1))
    assert program.length == POSITIONS


def test_a_table_that_each_step_reads_must_not_be_rewritten(tmp_path):
    model, path = decoder("concat"), tmp_path / "m.onnx"
    by_hand = ByHand(model, 1)
    onnx.save(model, path, save_as_external_data=True, location="weights")
    program = jaxgraph.compile(jaxgraph.load(path), state=STATE)
    by_hand.compare(program, 1)
    (tmp_path / "weights").write_bytes(b"")
    with pytest.raises(GraphError, match="has changed since"):
        program(by_hand.inputs(1))
    assert program.length == 1


def test_a_model_that_needs_the_true_length_still_runs():
    program, by_hand = started("unknown")
    with pytest.warns(UserWarning, match="ReduceMean"):
        by_hand.compare(program, 3)
    by_hand.compare(program, 1)
    assert program.length == 4


def test_state_that_grows_in_another_way_has_no_length():
    text = "g (float[1] x, float[n] past) => (float[m] y, float[m] present)"
    made = model(text + "{ present = Concat<axis=0>(x, past)\n y = Neg(present) }")
    program = jaxgraph.compile(jaxgraph.load(made), state={"past": "present"})
    with pytest.warns(UserWarning, match="changes its shape"):
        program({"x": np.float32([1]), "past": np.float32([0])})
    assert program({"x": np.float32([2])})["y"].tolist() == [-2, -1, 0]
    with pytest.raises(GraphError, match="length is not known"):
        _ = program.length


def test_sizes_that_the_trace_took_for_granted_are_checked():
    program, by_hand = started("uneven")
    for count in (6, 1):
        by_hand.compare(program, count)
    with pytest.warns(UserWarning, match="Size"):
        by_hand.compare(program, 1)


def test_lengths_of_grouped_attention_as_inputs():
    model = decoder("grouped")
    for name, shape in (("ends32", ["batch"]), ("keys32", [])):
        model.graph.node.remove(next(x for x in model.graph.node if x.output[0] == name))
        model.graph.input.append(
            onnx.helper.make_tensor_value_info(name, onnx.TensorProto.INT32, shape)
        )
    program, by_hand = jaxgraph.compile(jaxgraph.load(model), state=STATE), ByHand(model, 2)
    for count in (4, 1, 1, 1):
        total = program.length + count
        lengths = {"ends32": np.full(2, total - 1, "i4"), "keys32": np.array(total, "i4")}
        by_hand.compare(program, count, **lengths)
    assert program.cache_info().misses == 2


def test_a_cache_cannot_grow_along_a_fixed_axis():
    graph = jaxgraph.load(decoder("concat"), dims={"batch": 1, "new": 1, "past": 4, "total": 5})
    with pytest.raises(GraphError, match="dynamic axes"):
        jaxgraph.compile(graph, state=STATE)
