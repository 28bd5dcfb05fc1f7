"""The forms that ONNX's ops take are those that the generated kernels match."""

import numpy as np
import pytest
from kernel_harness import seeded

import jaxgraph

pytest.importorskip("onnx")
from onnx.reference import ReferenceEvaluator
from onnx_nodes import model_of, normal

HEADS = {name: normal(2, heads, 48, 32) for name, heads in (("q", 4), ("k", 2), ("v", 2))}
STEP = {"q": normal(1, 1, 256), "k": normal(1, 1, 128), "past": normal(1, 2, 300, 64)}


def kernels(text, feed, weights):
    graph = jaxgraph.load(model_of(text.replace("ms.", "com.microsoft."), feed, weights))
    assert not any("Opaque" in op.kind for op in graph.ops)
    steps = jaxgraph.compile(graph).prepare({graph.find(n).id: x.shape for n, x in feed.items()})
    return " ".join(step.impl for step in steps.plan.steps)


def test_attention_behind_a_mask_in_int64():
    text = "m = Cast<to = 9>(mask) y = Attention<is_causal = 1>(q, k, v, m)"
    assert "attention" in kernels(text, {**HEADS, "mask": np.ones((2, 1, 1, 48), np.int64)}, {})


def test_group_query_attention_with_lengths_from_a_mask():
    text = """
        count = ReduceSum(mask, one) before = Sub(count, one) last = Cast<to = 6>(before)
        size = Shape<start = 1>(mask) total = Cast<to = 6>(size)
        y, nk, nv = ms.GroupQueryAttention<num_heads = 4, kv_num_heads = 2>
            (q, k, k, past, past, last, total)"""
    assert "attention" in kernels(text, {**STEP, "mask": np.ones((1, 301), np.int64)}, {"one": [1]})


def test_matmul_n_bits_keeps_its_weights_compressed():
    weights = {"b": np.full((256, 8, 16), 0x5A, np.uint8), "s": normal(256, 8)}
    text = "y = ms.MatMulNBits<K = 256, N = 256, block_size = 32>(q, b, s)"
    assert "int4_weights" in kernels(text, {"q": STEP["q"]}, weights)


@seeded(3, "zen3", "zen5", "neon")
def test_dynamic_quantization_runs_inside_its_product(rng):
    codes = np.random.default_rng(rng.getrandbits(32)).integers(-64, 65, (96, 40), np.int8)
    text = """
        q, s, z = DynamicQuantizeLinear(x) sums = MatMulInteger(q, w, z)
        floats = Cast<to = 1>(sums) scales = Mul(s, ws) y = Mul(floats, scales)"""
    feed = {"x": normal(70, 96) + 1}
    model = model_of(text, feed, {"w": codes, "ws": normal(40)})
    program = jaxgraph.compile(jaxgraph.load(model))
    *before, product = program.executable().plan.steps
    assert product.impl.endswith("matmul_int8")
    assert all(t.size < 100 for step in before for t in step.outputs)
    (wanted,) = ReferenceEvaluator(model).run(None, feed)
    np.testing.assert_allclose(program(feed)["y"], wanted, 1e-6)
