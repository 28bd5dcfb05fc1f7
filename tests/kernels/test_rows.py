import math

from kernel_harness import assert_kernel, ragged, seeded

from jaxgraph.driver.check import check
from jaxgraph.frontend import Builder

FLOATS = ["f32", "f32", "bf16", "f16"]


@seeded(20)
def test_reductions_with_their_neighbours(rng):
    b, columns = Builder(rng.choice(FLOATS)), ragged(rng, 5, 3000)
    shape = [rng.randint(1, 3), max(ragged(rng, 1, 40), math.ceil(1024 / columns)), columns]
    x = b.input("x", shape)
    if rng.random() < 0.6:
        x = x * b.input("scale", [1]) + b.input("other", rng.choice([shape, [columns]]))
    gamma, beta = (b.constant(name, [columns], "f32") for name in ("gamma", "beta"))
    y, *statistics = rng.choice(
        [
            lambda: b.multi_op("LayerNorm", x, gamma, beta, keep_stats=rng.random() < 0.5),
            lambda: b.multi_op("RMSNorm", x, gamma),
            lambda: b.multi_op("SoftMax", x, axis=-1, dtypes=[x.dtype, "f32"][: rng.randint(1, 2)]),
            lambda: b.multi_op("LogSoftmax", x, axis=-1),
            lambda: b.multi_op("SoftMaxBackward", x, b.input("y", shape), axis=-1),
            lambda: b.multi_op(rng.choice(["ReduceSum", "ReduceL2", "ReduceMax"]), x, axes=[-1]),
        ]
    )()
    assert_kernel(b.build(b.op("GELU", y) if rng.random() < 0.4 else y, *statistics), "rows")


@seeded(16)
def test_large_reductions_over_any_axes(rng):
    b, layout = Builder(rng.choice(FLOATS)), rng.choice(["NXC", "NCX"])
    batch, channels, width = rng.randint(2, 5), ragged(rng, 2, 100), ragged(rng, 9, 60)
    sizes = [math.ceil(rng.uniform(7e4, 2e5) / batch / channels / width), width]
    shape = [batch, channels, *sizes] if layout == "NCX" else [batch, *sizes, channels]
    x, dy = b.input("x", shape), b.input("dy", shape)
    each = [b.input("parameter", [channels], "f32") for _ in range(4)]
    norm = {"epsilon": 1e-3, "data_format": layout}
    axes = rng.choice([[0], [0, 1], [0, 2, 3], [0, 1, 2], [0, 1, 2, 3], [1], [2]])
    results = rng.choice(
        [
            lambda: b.multi_op("BatchNormForwardTraining", x, *each, **norm),
            lambda: b.multi_op("BatchNormTrainingBackward", x, dy, *each[:3], **norm),
            lambda: b.multi_op("PReLUBackward", x, each[0], dy, data_format=layout),
            lambda: b.multi_op(rng.choice(["ReduceMean", "ReduceMin"]), x * dy, axes=axes),
            lambda: b.multi_op("SoftMax", x.reshape(1, -1), axis=1),
        ]
    )()
    assert_kernel(b.build(*results), "rows")


@seeded(4)
def test_products_along_an_axis(rng):
    b, shape = Builder(), [ragged(rng, 33, 60), ragged(rng, 33, 60)]
    x = b.op("Exp", b.op("Tanh", b.input("x", shape)))
    assert_kernel(b.build(b.op("ReduceProd", x, axes=[rng.randrange(2)])), "rows")


@seeded(6)
def test_group_norm(rng):
    b, groups, layout = Builder(rng.choice(FLOATS)), rng.randint(2, 8), rng.choice(["NXC", "NCX"])
    channels, side = groups * rng.randint(5, 12), rng.randint(9, 30)
    size = [side, math.ceil(66_000 / 2 / channels / side)]
    x = b.input("x", [2, *size, channels] if layout == "NXC" else [2, channels, *size])
    affine = [b.constant(name, [channels], "f32") for name in ("gamma", "beta")]
    y, *statistics = b.multi_op("GroupNorm", x, *affine, groups=groups, data_format=layout)
    assert_kernel(b.build(y * b.op("Sigmoid", y), *statistics), "moments", "slabs")


@seeded(10)
def test_elementwise_chains_and_changes_of_layout(rng):
    b, inner = Builder(rng.choice(FLOATS)), [ragged(rng, 16, 200), ragged(rng, 16, 200)]
    shape = [math.ceil(66_000 / math.prod(inner)), *inner]
    order = rng.choice([None, (0, 2, 1), (1, 0, 2)])
    x = b.input("x", shape, order=order)
    other = b.input("other", [size if rng.random() < 0.6 else 1 for size in shape], order=order)
    y = b.op(rng.choice(["Exp", "Mish", "SoftPlus", "Tanh"]), x * other)
    if rng.random() < 0.4:
        y = b.op(
            "Quantize",
            y.astype("f32"),
            dtype=rng.choice(["s8", "f8_e4m3", "f8_e5m2"]),
            scales=[0.11],
        )
    assert_kernel(b.build(b.reorder(y, rng.choice([(0, 1, 2), (0, 2, 1)]))), "eltwise")


@seeded(4)
def test_concatenation(rng):
    b, axis, parts = Builder(), rng.randrange(3), []
    shape = [ragged(rng, 40, 60) for _ in range(3)]
    for _ in range(rng.randint(2, 3)):
        shape[axis] = ragged(rng, 50, 90) if len(parts) < 2 else rng.choice([1, 3, 20])
        parts.append(
            b.op("Dequantize", b.input("x", shape, "s8"), scales=[rng.uniform(0.01, 0.02)])
        )
    assert_kernel(b.build(b.op("Tanh", b.op("Concat", *parts, axis=axis))), "concat")


@seeded(10)
def test_reductions_across_an_outer_axis(rng):
    b, channels = Builder(rng.choice(FLOATS)), ragged(rng, 16, 600)
    shape = [rng.randint(1, 3), max(ragged(rng, 2, 300), math.ceil(1024 / channels)), channels]
    x, dy = b.input("x", shape), b.input("dy", shape)

    def statistics(*shapes):
        return (b.input("statistic", each, "f32") for each in shapes)

    results = rng.choice(
        [
            lambda: b.multi_op(rng.choice(["SoftMax", "LogSoftmax"]), x + dy, axis=1),
            lambda: b.multi_op("ReduceMean", x * dy, axes=rng.choice([[1], [0, 1]])),
            lambda: b.multi_op(
                "LayerNormBackward", x, dy, *statistics(*[shape[:2]] * 2, [channels])
            ),
            lambda: b.multi_op(
                "BatchNormForwardTraining", x, *statistics(*[[channels]] * 4), epsilon=1e-3
            ),
            lambda: b.multi_op(
                "BatchNormTrainingBackward", x, dy, *statistics(*[[channels]] * 3), epsilon=1e-3
            ),
        ]
    )()
    assert_kernel(b.build(*results), "rows")


def test_a_reduction_whose_only_reader_ignores_its_values():
    b = Builder()
    index = b.op("GenIndex", b.op("SoftMax", b.input("x", [40, 50]), axis=1), axis=1)
    assert check(b.build(index)).status == "PASSED"
