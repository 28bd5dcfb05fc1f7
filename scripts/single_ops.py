"""Single ops at sizes that models use, in both layouts: the corners that the speed suite misses."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence

from jaxgraph.frontend import Builder
from jaxgraph.graph import Graph

Recipes = Iterator[tuple[str, Callable[[], Graph]]]

# Batch, channels and sizes; then kernel, stride and pad.
POOLS = {
    "stem": (4, 64, (112, 112), 3, 2, 1),
    "halving": (8, 128, (56, 56), 2, 2, 0),
    "inception": (8, 288, (35, 35), 3, 1, 1),
    "global": (32, 2048, (7, 7), 7, 1, 0),
    "pyramid": (4, 256, (20, 20), 13, 1, 6),
    "coarse": (1, 512, (60, 60), 20, 20, 0),
    "volume": (1, 32, (32, 48, 48), 2, 2, 0),
    "rgb": (4, 3, (300, 300), 3, 2, 1),
    "line": (16, 256, (1000,), 4, 4, 0),
}
# Batch, channels and sizes; then the new sizes.
RESIZES = {
    "double": (2, 128, (48, 48), (96, 96)),
    "odd": (2, 21, (65, 65), (257, 257)),
    "down": (4, 3, (480, 640), (224, 224)),
    "volume": (1, 32, (16, 24, 24), (32, 48, 48)),
}
IMAGES = {"wide": (16, 64, (56, 56)), "deep": (32, 512, (7, 7)), "ragged": (8, 24, (75, 75))}
# Batch, channels and sizes; then filters, groups, kernel, stride, pad and dilation.
CONVOLUTIONS = {
    "depthwise3": (4, 144, (56, 56), 144, 144, 3, 1, 1, 1),
    "depthwise4": (2, 64, (96, 96), 64, 64, 4, 2, 1, 1),
    "depthwise7": (4, 96, (56, 56), 96, 96, 7, 1, 3, 1),
    "depthwise31": (4, 512, (500,), 512, 512, 31, 1, 15, 1),
    "multiplier": (2, 32, (112, 112), 64, 32, 3, 1, 1, 1),
    "groups-of-4": (4, 128, (56, 56), 128, 32, 3, 1, 1, 1),
    "groups-of-8": (4, 256, (28, 28), 256, 32, 3, 2, 1, 1),
    "to-rgb": (1, 64, (256, 256), 3, 1, 3, 1, 1, 1),
    "to-mask": (2, 32, (256, 256), 1, 1, 1, 1, 0, 1),
    "from-grey": (2, 1, (256, 256), 16, 1, 5, 1, 2, 1),
    "from-rgb": (4, 3, (128, 128), 64, 1, 4, 2, 1, 1),
    "halving": (16, 32, (64, 64), 64, 1, 4, 2, 1, 1),
    "patches": (2, 3, (224, 224), 384, 1, 16, 16, 0, 1),
    "stride8": (1, 21, (256, 256), 21, 1, 16, 8, 4, 1),
    "atrous": (1, 512, (33, 33), 256, 1, 3, 1, 18, 18),
}
REDUCTIONS = {
    "rows": ([4096, 1000], [1]),
    "columns": ([4096, 1000], [0]),
    "all": ([4096, 1000], [0, 1]),
    "planes": ([32, 512, 14, 14], [2, 3]),
    "channels": ([8, 64, 56, 56], [1]),
    "all-but-channels": ([32, 128, 28, 28], [0, 2, 3]),
    "short": ([500_000, 5], [1]),
    "thin": ([500_000, 5], [0]),
}
SOFTMAXES = {
    "vocabulary": [8, 50_257],
    "classes": [4, 21, 128, 128],
    "ten": [100_000, 10],
    "middle": [64, 1000, 49],
}
ROWS = {"bert": (3072, 1024), "swin": (25_088, 96), "short": (100_000, 12), "long": (16, 65_536)}
PRODUCTS = {
    "few-rows": ([10, 4096], [4096, 4096]),
    "one-column": ([4096, 4096], [4096, 1]),
    "shallow": ([2048, 8], [8, 2048]),
    "deep": ([16, 200_000], [200_000, 16]),
    "tiny": ([8192, 8, 8], [8192, 8, 8]),
    "dots": ([4096, 1, 256], [4096, 256, 1]),
    "square": ([1000, 1000], [1000, 1000]),
}


def recipes() -> dict[str, Callable[[], Graph]]:
    """Each builds its graph when it is called."""
    found = {}
    for dtype in ("f32", "bf16"):
        found |= {f"{name}-{dtype}": build for name, build in _matrices(dtype)}
        for layout in ("NXC", "NCX"):
            families = (
                _resamplings(dtype, layout),
                _norms(dtype, layout),
                _convolutions(dtype, layout),
            )
            found |= {f"{name}-{layout}-{dtype}": x for name, x in itertools.chain(*families)}
    return found


def _one(
    kind: str, label: str, dtype: str, *shapes: Sequence[int], **attrs: object
) -> tuple[str, Callable[[], Graph]]:
    """Convolution weights are constant, and a norm's vectors are f32."""

    def build() -> Graph:
        b = Builder(dtype)
        has_weights, inputs = kind in ("Convolution", "ConvolutionBackwardData"), []
        for shape in shapes:
            declare = b.constant if has_weights and inputs else b.input
            inputs.append(
                declare("x", shape, "f32" if "Norm" in kind and len(shape) == 1 else None)
            )
        return b.build(*b.multi_op(kind, *inputs, **attrs))

    return f"{kind}-{label}", build


def _image(layout: str, batch: int, channels: int, sizes: Sequence[int]) -> list[int]:
    return [batch, channels, *sizes] if layout == "NCX" else [batch, *sizes, channels]


def _window(layout: str, rank: int, stride: int, pad: int) -> dict[str, object]:
    pads = dict.fromkeys(("pads_begin", "pads_end"), [pad] * rank)
    return {"data_format": layout, "strides": [stride] * rank, **pads}


def _slid(sizes: Sequence[int], span: int, stride: int, pad: int) -> list[int]:
    return [(size + 2 * pad - span) // stride + 1 for size in sizes]


def _resamplings(dtype: str, layout: str) -> Recipes:
    for name, (batch, channels, sizes, kernel, stride, pad) in POOLS.items():
        x, y = (
            _image(layout, batch, channels, s) for s in (sizes, _slid(sizes, kernel, stride, pad))
        )
        attrs = _window(layout, len(sizes), stride, pad) | {"kernel": [kernel] * len(sizes)}
        yield _one("MaxPool", name, dtype, x, **attrs)
        yield _one("MaxPoolBackward", name, dtype, x, y, **attrs)
        yield _one("AvgPool", name, dtype, x, exclude_pad=True, **attrs)
        yield _one("AvgPoolBackward", name, dtype, y, exclude_pad=False, src_shape=x, **attrs)
    for (name, (batch, channels, *sizes)), mode in itertools.product(
        RESIZES.items(), ("nearest", "linear")
    ):
        x, y = (_image(layout, batch, channels, each) for each in sizes)
        attrs = {"mode": mode, "sizes": sizes[1], "data_format": layout}
        yield _one("Interpolate", f"{mode}-{name}", dtype, x, **attrs)
        yield _one("InterpolateBackward", f"{mode}-{name}", dtype, x, y, **attrs)


def _norms(dtype: str, layout: str) -> Recipes:
    for name, (batch, channels, sizes) in IMAGES.items():
        x, each = _image(layout, batch, channels, sizes), [channels]
        norm = {"epsilon": 1e-3, "data_format": layout}
        yield _one("BatchNormInference", name, dtype, x, *[each] * 4, **norm)
        yield _one("BatchNormForwardTraining", name, dtype, x, *[each] * 4, **norm)
        yield _one("BatchNormTrainingBackward", name, dtype, x, x, *[each] * 3, **norm)
        yield _one("GroupNorm", name, dtype, x, each, each, groups=8, keep_stats=False, **norm)
        yield _one("PReLUBackward", name, dtype, x, each, x, data_format=layout)
        few, axis = _image(layout, batch, 3, sizes), 1 if layout == "NCX" else 3
        yield _one("Concat", name, dtype, x, x, few, axis=axis)


def _convolutions(dtype: str, layout: str) -> Recipes:
    for name, (batch, channels, sizes, filters, groups, *window) in CONVOLUTIONS.items():
        (kernel, stride, pad, gap), rank = window, len(sizes)
        x, w = (
            _image(layout, batch, channels, sizes),
            [filters, channels // groups, *[kernel] * rank],
        )
        y = _image(layout, batch, filters, _slid(sizes, (kernel - 1) * gap + 1, stride, pad))
        attrs = _window(layout, rank, stride, pad)
        attrs |= {"dilations": [gap] * rank, "groups": groups, "weights_format": "OIX"}
        yield _one("Convolution", name, dtype, x, w, **attrs)
        yield _one("ConvolutionBackwardData", name, dtype, y, w, dst_shape=x, **attrs)
        yield _one("ConvolutionBackwardWeights", name, dtype, x, y, weights_shape=w, **attrs)


def _matrices(dtype: str) -> Recipes:
    for (name, (x, axes)), kind in itertools.product(REDUCTIONS.items(), ("Sum", "Max", "Prod")):
        yield _one(f"Reduce{kind}", name, dtype, x, axes=axes, keep_dims=True)
    for (name, x), kind in itertools.product(SOFTMAXES.items(), ("SoftMax", "LogSoftmax")):
        yield _one(kind, name, dtype, x, axis=1)
        yield _one(f"{kind}Backward", name, dtype, x, x, axis=1)
    for name, x in ROWS.items():
        yield _one("LayerNorm", name, dtype, x, x[1:], x[1:])
        yield _one("LayerNormBackward", name, dtype, x, x, x[:1], x[:1], x[1:], x[1:])
    for name, shapes in PRODUCTS.items():
        yield _one("MatMul", name, dtype, *shapes)
