import pytest

from jaxgraph import Builder, load
from jaxgraph.driver.explain.info import partition_kind


@pytest.mark.parametrize(
    ("case", "kind"),
    [("attention", "sdp"), ("causal_attention", "sdp"), ("gated_mlp", "matmul_post_ops")],
)
def test_a_partition_has_onednns_kind(case, kind):
    assert partition_kind(load(f"layers/{case}").ops) == kind


def test_attention_needs_a_product_on_each_side_of_its_softmax():
    b = Builder()
    x = b.op("Dequantize", b.input("x", [4, 4], "s8"), scales=[1.0])
    weights = b.op("SoftMax", x @ x)
    x @ x
    assert partition_kind(b.build().ops) == "quantized_matmul_post_ops"
    assert partition_kind(b.build(weights @ x).ops) == "quantized_sdp"
