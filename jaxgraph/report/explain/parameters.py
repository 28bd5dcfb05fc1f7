"""An op's parameters as a drawing names them. Convolutions follow Arm NN's keys."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from jaxgraph.graph import Op
from jaxgraph.ops import traits_of
from jaxgraph.ops.windows import Window

_AXES = {1: "X", 2: "XY", 3: "XYZ"}  # innermost first
_EXTENTS = {"X": "Width", "Y": "Height", "Z": "Depth"}
_PADS = {1: "L,R", 2: "T,L,B,R", 3: "Front,T,L,Back,B,R"}
_MAX_VALUES = 8


def parameters(op: Op) -> list[tuple[str, str]]:
    traits = traits_of(op)
    has_named_axes = op.inputs and op.inputs[0].rank - 2 in _AXES and not traits.gradient_of
    if has_named_axes and traits.convolves:
        return list(_convolution(op))
    if has_named_axes and traits.family == "pooling":
        return list(_pooling(op))
    return [(key, _value(value)) for key, value in op.attrs.items() if value not in (None, ())]


def _convolution(op: Op) -> Iterator[tuple[str, str]]:
    window, groups = Window.of(op), op.attrs["groups"]
    axis = 1 if op.attrs["data_format"] == "NCX" else -1
    inputs, outputs = op.inputs[0].shape[axis], op.outputs[0].shape[axis]
    if 1 < groups == inputs:
        yield from _extents("Filter", window)
        yield "DepthMultiplier", str(outputs // inputs)
        yield "InputChannels", str(inputs)
    else:
        yield "OutputChannels", str(outputs)
        yield from _extents("Filter", window)
        if groups > 1:
            yield "Groups", str(groups)
    yield from _steps(window)
    yield "BiasEnabled", _value(len(op.inputs) > 2)
    yield "DataLayout", _layout(op)


def _pooling(op: Op) -> Iterator[tuple[str, str]]:
    window = Window.of(op)
    yield from _extents("Pool", window)
    yield from _steps(window)
    if "exclude_pad" in op.attrs:
        yield "exclude_pad", _value(op.attrs["exclude_pad"])
    yield "DataLayout", _layout(op)


def _extents(prefix: str, window: Window) -> Iterator[tuple[str, str]]:
    for axis, extent in zip(_AXES[len(window.kernel)], window.kernel[::-1], strict=True):
        yield f"{prefix}{_EXTENTS[axis]}", str(extent)


def _steps(window: Window) -> Iterator[tuple[str, str]]:
    rank = len(window.kernel)
    axes = ",".join(_AXES[rank])
    yield f"Padding({_PADS[rank]})", _value((*window.pads_begin, *window.pads_end))
    yield f"Stride({axes})", _value(window.strides[::-1])
    yield f"Dilation({axes})", _value(window.dilations[::-1])


def _layout(op: Op) -> str:
    layout: str = op.attrs["data_format"]
    return layout.replace("X", "DHW"[2 - op.inputs[0].rank :])


def _value(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value:g}"
    if isinstance(value, Sequence) and not isinstance(value, str):
        more = f",... {len(value)} in all" if len(value) > _MAX_VALUES else ""
        return f"({','.join(map(_value, value[:_MAX_VALUES]))}{more})"
    return str(value)
