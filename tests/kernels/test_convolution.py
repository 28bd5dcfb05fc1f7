import math

import layers
import numpy as np
import pytest
from kernel_harness import (
    assert_kernel,
    compiled,
    implementations,
    in_type,
    needs_kernels,
    ragged,
    seeded,
    target,
)
from kernel_images import geometry, image

from jaxgraph.driver.fill import sample_inputs
from jaxgraph.frontend import Builder
from jaxgraph.ops.windows import Window

FLOATS = ["f32", "f32", "bf16", "f16"]


def convolve(b, rng, x, kernel, filters, groups, layout, prepare=None, **attrs):
    inputs, form = x.shape[1 if layout == "NCX" else -1] // groups, rng.choice(["OIX", "XIO"])
    shape = [filters, inputs, *kernel] if form == "OIX" else [*kernel, inputs, filters]
    declare = rng.choice([b.constant, b.constant, b.input])
    w = (
        prepare(declare("w", shape, "s8"), 0 if form == "OIX" else -1)
        if prepare
        else declare("w", shape)
    )
    bias = [b.constant("bias", [filters])] * rng.randrange(2)
    return b.op(
        "Convolution", x, w, *bias, groups=groups, data_format=layout, weights_format=form, **attrs
    )


def finish(b, rng, y, layout):
    if rng.random() < 0.3:
        parameters = (
            b.constant("p", [y.shape[1 if layout == "NCX" else -1]], "f32") for _ in range(4)
        )
        y = b.op("BatchNormInference", y, *parameters, epsilon=1e-3, data_format=layout)
    return b.op("ReLU", y + b.input("residual", y.shape)) if rng.random() < 0.5 else y


def random_convolution(rng, **options):
    b, layout, groups = (
        Builder(rng.choice(FLOATS)),
        rng.choice(["NXC", "NCX"]),
        rng.choice([1, 1, 2]),
    )
    kernel, attrs, sizes = geometry(rng, rng.choice([1, 2, 2, 3]), **options)
    x = image(b, rng, sizes, groups * ragged(rng, 12, 70), layout)
    y = convolve(b, rng, x, kernel, groups * ragged(rng, 24, 100), groups, layout, **attrs)
    return b.build(finish(b, rng, y, layout))


def assert_direct(graph, *families):
    """By default as a product: over a band, or over the image itself where a phase has one tap."""
    names = [in_type(each, graph.inputs[0].dtype) for each in families or ("conv", "1x1")]
    assert_kernel(graph, *names, winograd=False)


def assert_weight_gradient(graph, *families):
    """bf16 takes its instruction only if the images pair up."""
    x = graph.inputs[0]
    assert_kernel(graph, *(each if x.shape[0] % 2 else in_type(each, x.dtype) for each in families))


@seeded(20)
def test_direct(rng):
    assert_direct(random_convolution(rng))


@seeded(14)
def test_winograd(rng):
    graph = random_convolution(rng, dilated=False, kernels=(4, 5) if rng.random() < 0.4 else (3,))
    (op,) = (op for op in graph.ops if op.kind == "Convolution")
    window = Window.of(op)
    overlaps = np.greater(window.kernel, window.strides)[-2:].any()
    family = "winograd" if overlaps else in_type("conv", op.inputs[0].dtype)
    assert_kernel(graph, family, winograd="always")


@seeded(6)
def test_int8(rng):
    b, layout, codes = Builder(), rng.choice(["NXC", "NCX"]), rng.choice(["u8", "s8"])
    (kernel, attrs, sizes), filters = geometry(rng, 2), ragged(rng, 32, 100)
    x = image(b, rng, sizes, ragged(rng, 10, 70), layout, codes)
    x = b.op("Dequantize", x, scales=[0.02], zps=[rng.choice([0, 7, 120])])

    def dequantized(w, axis):
        scales = [rng.uniform(0.001, 0.002) for _ in range(filters)]
        return b.op("Dequantize", w, qtype="per_channel", axis=axis, scales=scales)

    y = finish(
        b, rng, convolve(b, rng, x, kernel, filters, 1, layout, dequantized, **attrs), layout
    )
    families = "conv_int8", "1x1_int8"
    assert_kernel(
        b.build(b.op("Quantize", y, dtype="s8", scales=[0.11])), *families, winograd=False
    )


def gradient(rng, kind, groups, channels, filters, kernel, attrs, sizes):
    """One of a random convolution's transposes. The channels and filters are those of a group."""
    b, layout = Builder(rng.choice(FLOATS)), rng.choice(["NXC", "NCX"])
    x = image(b, rng, sizes, groups * channels, layout)
    y = convolve(b, rng, x, kernel, groups * filters, groups, layout, **attrs)
    (forward,) = b.build(y).ops
    attrs, w, b = dict(forward.attrs), forward.inputs[1], Builder(x.dtype)
    dy = b.input("dy", y.shape, order=forward.inputs[0].order)
    if kind == "ConvolutionBackwardWeights":
        x = b.input("x", x.shape, order=forward.inputs[0].order)
        return b.build(b.op(kind, x, dy, weights_shape=w.shape, **attrs))
    if kind == "ConvTranspose":
        attrs["weights_format"] = {"OIX": "IOX", "XIO": "XOI"}[attrs["weights_format"]]
        return b.build(finish(b, rng, b.op(kind, dy, b.constant("w", w.shape), **attrs), layout))
    return b.build(b.op(kind, dy, b.input("w", w.shape), dst_shape=x.shape, **attrs))


@seeded(20)
def test_gradients_and_transposes(rng):
    kind = rng.choice(["ConvolutionBackwardData", "ConvTranspose", "ConvolutionBackwardWeights"])
    kernel, attrs, sizes = geometry(rng, rng.choice([1, 2, 2, 3]))
    attrs["strides"][0] = min(attrs["strides"][0], 1 if len(kernel) == 3 else 3)
    groups, channels, filters = rng.choice([1, 1, 2]), ragged(rng, 12, 300), ragged(rng, 24, 100)
    if is_narrow := rng.random() < 0.25:
        groups, channels, filters = ragged(rng, 400, 500), rng.randint(1, 3), rng.randint(1, 3)
    graph = gradient(rng, kind, groups, channels, filters, kernel, attrs, sizes)
    if kind == "ConvolutionBackwardWeights":
        fits_lanes = 3 * filters < target().lanes
        assert_weight_gradient(graph, "dw_weights" if is_narrow and fits_lanes else "conv_weights")
    else:
        products = (in_type(each, graph.inputs[0].dtype) for each in ("conv", "1x1"))
        assert_kernel(graph, *products, "winograd", "1x1_paired", *["dw"] * is_narrow)


@seeded(12)
def test_weight_gradients_with_few_filters_or_channels(rng):
    groups, channels, filters, family = rng.choice(
        [
            (ragged(rng, 100, 200), 1, rng.randint(1, 2), "dw_weights"),
            (rng.randint(1, 3), ragged(rng, 128, 200), rng.randint(1, 2), "dw_weights"),
            (rng.randint(1, 2), rng.randint(1, 4), ragged(rng, 100, 200), "conv_weights"),
        ]
    )
    window = geometry(rng, rng.choice([1, 2, 2, 3]), kernels=(3, 5, 7))
    window[2][-1] += 24
    graph = gradient(rng, "ConvolutionBackwardWeights", groups, channels, filters, *window)
    # So few filters can fill a vector of four lanes, and the general kernel may then win.
    families = [family, "conv_weights"] if target().lanes == 4 else [family]
    assert_weight_gradient(graph, *families)


@seeded(12)
def test_transposes_whose_kernel_is_a_multiple_of_the_stride(rng):
    strides, times = (
        [rng.choice([2, 4, 5, 16]) for _ in range(rng.randint(1, 2))],
        rng.randint(1, 2),
    )
    kernel, sizes = [times * n for n in strides], [n * rng.randint(6, 12) for n in strides]
    pads = {
        name: [rng.randrange(n) * rng.randrange(2) for n in kernel]
        for name in ("pads_begin", "pads_end")
    }
    kind, channels = (
        rng.choice(["ConvolutionBackwardData", "ConvTranspose"]),
        rng.choice([3, 4, 21]),
    )
    attrs = pads | {"strides": strides}
    assert_direct(gradient(rng, kind, rng.randint(1, 2), channels, 70, kernel, attrs, sizes))


@seeded(10)
def test_large_dilations_with_matching_pads(rng):
    rank, gap = rng.randint(1, 2), rng.randint(4, 14)
    sizes = [rng.randint(12, 30) for _ in range(rank)]
    attrs = {name: [gap] * rank for name in ("dilations", "pads_begin", "pads_end")}
    attrs["strides"] = [rng.choice([1, 1, 2]) for _ in range(rank)]
    if rng.random() < 0.4:
        graph = gradient(rng, "ConvolutionBackwardData", 1, 20, 30, [3] * rank, attrs, sizes)
    else:
        b, layout = Builder(rng.choice(FLOATS)), rng.choice(["NXC", "NCX"])
        x = image(b, rng, sizes, ragged(rng, 10, 40), layout)
        y = convolve(b, rng, x, [3] * rank, ragged(rng, 16, 70), 1, layout, **attrs)
        graph = b.build(finish(b, rng, y, layout))
    assert_direct(graph)


@seeded(8)
def test_narrow_groups(rng):
    b, layout, groups = Builder(rng.choice(FLOATS)), rng.choice(["NXC", "NCX"]), ragged(rng, 30, 70)
    inputs, outputs = rng.choice([(1, 2), (1, 3), (1, 4), (2, 1), (3, 1), (2, 2), (4, 4), (3, 2)])
    kernel, attrs, sizes = geometry(rng, rng.choice([1, 2, 2, 3]), kernels=(3, 5))
    sizes[-1] += 40
    x = image(b, rng, sizes, groups * inputs, layout, planar=min(inputs, outputs) == 1)
    y = convolve(b, rng, x, kernel, groups * outputs, groups, layout, **attrs)
    families = ["dw", "conv"] if target().lanes == 4 else ["dw"]  # a group can fill so few lanes
    assert_kernel(b.build(finish(b, rng, y, layout)), *families)


@seeded(8)
def test_depthwise(rng):
    b, layout, channels = (
        Builder(rng.choice(FLOATS)),
        rng.choice(["NXC", "NCX"]),
        128 if rng.random() < 0.3 else ragged(rng, 130, 200),
    )
    kernel, attrs, sizes = geometry(rng, rng.choice([1, 2, 2, 3]), kernels=(3, 3, 5, 11))
    y = convolve(
        b, rng, image(b, rng, sizes, channels, layout), kernel, channels, channels, layout, **attrs
    )
    assert_kernel(b.build(finish(b, rng, y, layout)), "dw")


@seeded(8)
def test_depthwise_chains(rng):
    b, wide = Builder(rng.choice(FLOATS)), ragged(rng, 60, 150)
    kernel, attrs, sizes = geometry(rng, 2, kernels=(3, 5))
    expands, projects = rng.choice([(1, 1), (1, 1), (1, 0), (0, 1)])
    y = image(b, rng, sizes, ragged(rng, 3, 40) if expands else wide, "NXC")
    if expands:
        y = finish(b, rng, convolve(b, rng, y, [1, 1], wide, 1, "NXC"), "NXC")
    y = finish(b, rng, convolve(b, rng, y, kernel, wide, wide, "NXC", **attrs), "NXC")
    if projects:
        y = finish(b, rng, convolve(b, rng, y, [1, 1], ragged(rng, 3, 70), 1, "NXC"), "NXC")
    assert_kernel(b.build(y), "1x1_" * expands + "dw" + "_1x1" * projects)


@needs_kernels
@pytest.mark.parametrize("poison", [math.inf, math.nan, 2e37, 1e6])
@pytest.mark.parametrize(("kernel", "stride"), [(3, 1), (7, 2)])
def test_winograd_spreads_nothing_further_than_the_direct_form(poison, kernel, stride):
    b = Builder()
    x = b.input("x", [1, 23, 21, 20])
    graph = b.build(y := layers.conv(x, 24, kernel, stride))
    inputs = sample_inputs(graph)
    inputs[x.id][0, 9, 10, 3] = poison
    direct, fast = (
        np.asarray(compiled(graph, inputs, winograd=choice)({x.id: inputs[x.id]})[y.id])
        for choice in (False, "always")
    )
    np.testing.assert_allclose(
        fast, direct, rtol=1e-4, atol=1e-4 * np.median(np.abs(direct[np.isfinite(direct)]))
    )


@needs_kernels
def test_winograd_is_chosen_where_it_pays_and_can_be_turned_off():
    graph = layers.conv_relu(1, 28, 64, 64, 3)
    assert "winograd" in implementations(graph)[0]
    assert "winograd" not in implementations(graph, winograd=False)[0]


@needs_kernels
def test_identical_layers_share_one_kernel():
    b = Builder()
    y = b.input("x", [1, 12, 12, 32])
    for _ in range(3):
        y = layers.relu(layers.conv(y, 32, 1))
    graph = b.build(y)
    steps = compiled(graph, sample_inputs(graph)).executable().plan.steps
    assert (len(steps), len({step.code for step in steps})) == (3, 1)


def test_an_empty_batch_is_left_to_xla():
    assert set(implementations(layers.inverted_residual(0, 14, 16))) == {"xla"}
