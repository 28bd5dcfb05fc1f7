"""Everything lowers for CUDA. This needs neither a GPU nor JAX's CUDA plugin."""

import layers
import pytest
from gpu_graphs import ROUTED_CASES, SQUARE, attention
from gpu_harness import assume_cudnn, imported_graphs, partition, route_on_cpu, shipped_graphs
from op_table import CASES


@pytest.fixture
def lower(monkeypatch):
    route_on_cpu(monkeypatch)
    assume_cudnn(monkeypatch)
    return lambda graph: partition(graph).traced().lower(lowering_platforms=("cuda",)).as_text()


ALL = [
    *shipped_graphs(),
    *imported_graphs(),
    *(pytest.param(case.build, id=str(case)) for case in CASES),
    *(pytest.param(build, id=name) for name, (_, build) in ROUTED_CASES.items()),
]


@pytest.mark.parametrize("build", ALL)
def test_it_lowers_with_no_cpu_kernel(build, lower):
    text = lower(build())
    assert "func.func public @main" in text
    assert "@jaxgraph" not in text


def test_attention_calls_cudnn(lower):
    assert "__cudnn$fmhaScaleBiasSoftmax" in lower(attention())
    causal = lower(attention(masking="causal", **SQUARE))
    assert "__cudnn$fmhaSoftmax" in causal
    assert "CAUSAL" in causal


@pytest.mark.parametrize(
    "graph", [layers.ffn(4, 8), layers.bottleneck(1, 4, 4)], ids=["ffn", "conv"]
)
def test_strict_products_ask_for_true_f32(graph, lower):
    lines = lower(graph).splitlines()
    products = [line for line in lines if "dot_general" in line or ".convolution" in line]
    assert products
    assert all(line.count("HIGHEST") == 2 for line in products)
