import math

import numpy as np
import pytest
from kernel_harness import assert_kernel, compiled, needs_kernels, ragged, seeded
from kernel_images import geometry, image

from jaxgraph import reference
from jaxgraph.frontend import Builder

FLOATS = ["f32", "f32", "bf16", "f16"]


def pixels(b, rng, sizes, layout):
    """Few channels or many, in an image that is large enough for a kernel."""
    channels = rng.choice([1, 3, 5, ragged(rng, 8, 100), ragged(rng, 8, 100)])
    sizes[0] = max(sizes[0], math.ceil(2100 / channels / math.prod(sizes[1:])))
    return image(b, rng, sizes, channels, layout)


def epilogue(b, rng, y):
    y = b.op("Tanh", y + b.input("other", y.shape)) if rng.random() < 0.3 else y
    return (
        b.reorder(y, (0, *range(2, len(y.shape)), 1))
        if rng.random() < 0.3 and y.shape[1] > 8
        else y
    )


@seeded(24)
def test_pooling(rng):
    b, layout = Builder(rng.choice(FLOATS)), rng.choice(["NXC", "NCX"])
    kind, backward = rng.choice(["MaxPool", "AvgPool"]), rng.random() < 0.5
    kernel, attrs, sizes = geometry(rng, rng.choice([1, 2, 2, 3]), kind == "MaxPool", (2, 3, 4, 10))
    if kind == "AvgPool":
        del attrs["dilations"]
        attrs["exclude_pad"] = rng.random() < 0.5
    x, attrs = pixels(b, rng, sizes, layout), attrs | {"kernel": kernel, "data_format": layout}
    y = b.op(kind, x, rounding_type=rng.choice(["floor", "ceil"]), **attrs)
    if backward:
        order, b = b.build(y).inputs[0].order, Builder(x.dtype)
        operands = [b.input("x", x.shape, order=order)] if kind == "MaxPool" else []
        attrs |= {"src_shape": x.shape} if kind == "AvgPool" else {}
        y = b.op(f"{kind}Backward", *operands, b.input("dy", y.shape, order=order), **attrs)
        y += b.input("residual", y.shape, order=order)  # or it could be nearly all zeros
    assert_kernel(b.build(epilogue(b, rng, y)), "pool")


@seeded(4)
def test_pooling_of_whole_planes(rng):
    b, sizes = Builder(rng.choice(FLOATS)), [rng.randint(5, 9), rng.randint(5, 9)]
    x = b.input("x", [2, ragged(rng, 50, 90), *sizes])
    y = b.op("MaxPool", x, kernel=sizes, data_format="NCX")
    dx = b.op("MaxPoolBackward", x, b.input("dy", y.shape), kernel=sizes, data_format="NCX")
    assert_kernel(b.build(y, dx + x), "pool")


@seeded(16)
def test_interpolation(rng):
    b, layout, rank = Builder(rng.choice(FLOATS)), rng.choice(["NXC", "NCX"]), rng.randint(1, 3)
    sizes = [ragged(rng, 2, {1: 900, 2: 50, 3: 12}[rank]) for _ in range(rank)]
    x = pixels(b, rng, sizes, layout)
    attrs = {
        "sizes": [math.ceil(size * rng.choice([0.3, 0.5, 1, 1.7, 2, 4])) for size in sizes],
        "mode": rng.choice(["nearest", "linear"]),
        "coordinate_transformation_mode": rng.choice(["half_pixel", "align_corners"]),
        "data_format": layout,
    }
    y = b.op("Interpolate", x, **attrs)
    if rng.random() < 0.5:
        order, b = b.build(y).inputs[0].order, Builder(x.dtype)
        operands = b.input("x", x.shape, order=order), b.input("dy", y.shape, order=order)
        y = b.op("InterpolateBackward", *operands, **attrs)
    assert_kernel(b.build(epilogue(b, rng, y)), "interpolate")


@needs_kernels
@pytest.mark.parametrize("layout", ["NXC", "NCX"])
@pytest.mark.parametrize(("size", "rarity"), [(3, 0.01), (7, 0.003)])
def test_ties_and_non_finite_values_go_where_the_reference_sends_them(layout, size, rarity):
    b, rng = Builder(), np.random.default_rng(0)
    attrs = dict.fromkeys(("pads_begin", "pads_end"), [size // 2] * 2)
    attrs |= {"kernel": [size, size], "data_format": layout}
    x, dy = b.input("x", [1, 20, 20, 20]), b.input("dy", [1, 20, 20, 20])
    graph = b.build(
        b.op("MaxPool", x, **attrs),
        b.op("MaxPoolBackward", x, dy, **attrs),
        b.op("AvgPool", x, exclude_pad=True, **attrs),
    )
    values, shares = (
        [-np.inf, -2, 1, np.inf, np.nan],
        np.array([1 / rarity - 20, 10, 8, 1, 1]) * rarity,
    )
    inputs = {
        x.id: rng.choice(values, x.shape, p=shares).astype("f4"),
        dy.id: rng.integers(1, 9, x.shape).astype("f4"),
    }
    program = compiled(graph, inputs)
    assert all(step.code for step in program.executable().plan.steps)
    for tensor_id, expected in reference.run(graph, inputs).items():
        np.testing.assert_allclose(program(inputs)[tensor_id], expected, rtol=1e-6)
