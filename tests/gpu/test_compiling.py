"""What XLA's real GPU compiler makes of our graphs. This needs its CUDA plugin, but no GPU."""

import re

import jax
import layers
import pytest
from gpu_graphs import E4M3, E4M3_IMAGE, ROUTED_CASES, SQUARE, attention, convolution, product
from gpu_harness import (
    described_card,
    imported_graphs,
    optimised_hlo,
    plan_for_described_card,
    shipped_graphs,
)
from jax.sharding import make_single_device_sharding
from op_table import CASES

import jaxgraph
from jaxgraph.compiler.hlo import parse, read_kernels
from jaxgraph.frontend import Builder


@pytest.fixture(autouse=True)
def on_described_card(monkeypatch):
    plan_for_described_card(monkeypatch)


def library_calls(hlo):
    """The target, the operands' types and the other attributes of each custom call."""
    instructions = {each.name: each for body in parse(hlo)[1].values() for each in body}
    return [
        (
            re.search(r'custom_call_target="(.*?)"', each.attributes)[1],
            [instructions[name].shape.partition("[")[0] for name in each.operands],
            each.attributes,
        )
        for each in instructions.values()
        if each.opcode == "custom-call"
    ]


ALL = [
    *shipped_graphs(),
    *imported_graphs(),
    *(pytest.param(case.build, id=str(case)) for case in CASES),
    *(pytest.param(build, id=name) for name, (_, build) in ROUTED_CASES.items()),
]


@pytest.mark.parametrize("build", ALL)
def test_it_compiles(build):
    graph = build()
    assert read_kernels(optimised_hlo(graph)) or not any(t.size for t in graph.outputs)


FUSIONS = {
    "bf16 convolution with its bias": (
        lambda: layers.conv_relu(8, 28, 64, 64, 3, dtype="bf16"),
        ("__cudnn$convBiasActivationForward", ["bf16"] * 3),
    ),
    "f16 convolution with its bias": (
        lambda: layers.conv_relu(8, 28, 64, 64, 3, dtype="f16", nchw=True),
        ("__cudnn$convBiasActivationForward", ["f16"] * 3),
    ),
    "f32 convolution with its bias": (
        lambda: layers.conv_relu(8, 28, 64, 64, 3),
        ("__cudnn$convBiasActivationForward", ["f32"] * 3),
    ),
    "int8 convolution": (lambda: layers.conv_int8(8, 28, 64, 64, 3), ("__cudnn$conv", ["s8"] * 2)),
    "fp8 convolution": (
        lambda: convolution(**E4M3_IMAGE, fpmath="any"),
        ("__cudnn$convForwardGraph", ["f8e4m3fn"] * 2),
    ),
    "int8 product": (lambda: layers.linear_int8(384, 1024, 1024), ("__cublas$", ["s8"] * 2)),
    "fp8 product": (
        lambda: product(**E4M3, fpmath="any"),
        ("__cublas$lt$matmul$f8", ["f8e4m3fn"] * 2),
    ),
    "masked attention": (attention, ("__cudnn$fmhaScaleBiasSoftmax", ["bf16"] * 4)),
    "causal attention": (
        lambda: attention("f16", masking="causal", **SQUARE),
        ("__cudnn$fmhaSoftmax", ["f16"] * 3),
    ),
}


@pytest.mark.parametrize(("build", "wanted"), FUSIONS.values(), ids=FUSIONS)
def test_the_library_takes_it(build, wanted):
    target, types = wanted
    calls = library_calls(optimised_hlo(build(), fold=True, triton=False))
    assert any(name.startswith(target) and given[: len(types)] == types for name, given, _ in calls)


def test_attention_is_reported_under_its_own_name():
    assert read_kernels(optimised_hlo(attention()))[-1].impl == "cudnn_attention"


@pytest.mark.parametrize("dtype", ["f32", "bf16", "f16"])
def test_relu_stays_out_of_cudnn_which_may_drop_nan(dtype):
    ((_, _, attributes),) = library_calls(optimised_hlo(layers.conv_relu(2, 9, 8, 8, 3, 1, dtype)))
    assert '"activation_mode":"kNone"' in attributes


def test_strict_reaches_the_libraries():
    calls = library_calls(optimised_hlo(layers.bottleneck(2, 14, 32), triton=False))
    assert len(calls) == 3
    assert all(attributes.lower().count("highest") >= 2 for _, _, attributes in calls)


def fp8_behind_a_transpose():
    b = Builder()
    x, w = (b.op("Dequantize", b.input("", [64, 64], "f8_e4m3"), scales=[0.3]) for _ in "xw")
    return b.build(x @ b.op("StaticTranspose", w, order=[1, 0]))


@pytest.mark.parametrize("kernels", ["auto", "xla"])
@pytest.mark.parametrize(
    "build", [lambda: product(**E4M3), lambda: convolution(**E4M3_IMAGE), fp8_behind_a_transpose]
)
def test_strict_keeps_fp8_off_the_fp8_cores(build, kernels):
    ((_, types, _),) = library_calls(optimised_hlo(build(), triton=False, kernels=kernels))
    assert set(types) <= {"f32", "bf16"}


def test_a_cast_there_and_back_still_rounds():
    b = Builder()
    rounded = b.op("TypeCast", b.input("x", [64]), dtype="bf16")
    assert "reduce-precision" in optimised_hlo(b.build(b.op("TypeCast", rounded, dtype="f32")))


def test_a_jitted_training_step_compiles():
    def loss(w, x):
        return jax.nn.log_softmax(jax.nn.gelu(x @ w)).mean()

    sharding = make_single_device_sharding(described_card())
    spec = jax.ShapeDtypeStruct((256, 256), "float32", sharding=sharding)
    lowered = jaxgraph.jit(jax.grad(loss)).lower(spec, spec)
    assert "@jaxgraph" not in lowered.as_text()
    assert read_kernels(lowered.compile({"xla_gpu_autotune_level": 0}).as_text())
