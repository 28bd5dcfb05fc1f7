"""The kinds of norm that can reduce a frame's rows, and the shapes that each then takes."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from jaxgraph.graph import Shape
from jaxgraph.passes.raising.frames import Dims, Frame


@dataclass(frozen=True)
class Form:
    kind: str
    attrs: Mapping[str, Any]
    shape: Shape  # of x
    channels: Dims  # along which gamma and beta vary
    parameter_shape: Shape
    statistic_shape: Shape

    @property
    def backward(self) -> str:
        return self.kind.replace("Forward", "") + "Backward"


def forms(frame: Frame, shape: Shape, *, centred: bool) -> Iterator[Form]:
    """The best first. `shape` is that in which the program reduces x."""
    count, row, kept = len(frame.sizes), frame.row, frame.kept
    if kept == frame.dims[: len(kept)]:
        axis = max(n for n in range(len(shape)) if math.prod(shape[n:]) >= frame.size(row))
        if math.prod(shape[axis:]) > frame.size(row):
            shape, axis = frame.sizes, len(kept)
        kind = "LayerNorm" if centred else "RMSNorm"
        yield Form(kind, {"begin_norm_axis": axis}, shape, row, shape[axis:], shape[:axis])
    if not centred:
        return
    is_batch_norm = bool(kept) and kept[0] > 0 and kept[-1] - kept[0] < len(kept)
    if is_batch_norm and kept[-1] == count - 1:
        yield _batch_norm(frame)
    runs = [frame.dims[start:stop] for start, stop in itertools.combinations(range(count + 1), 2)]
    for channels in sorted(runs, key=lambda run: run[-1] != count - 1):
        if form := _group_norm(frame, channels):
            yield form
    if is_batch_norm and kept[-1] != count - 1:
        yield _batch_norm(frame)


def _batch_norm(frame: Frame) -> Form:
    kept, depth = frame.kept, frame.size(frame.kept)
    before, after = frame.sizes[: kept[0]], frame.sizes[kept[-1] + 1 :]
    shape = (math.prod(before), depth, *after) if after else (*before, depth)
    attrs = {"data_format": "NCX" if after else "NXC"}
    return Form("BatchNormForwardTraining", attrs, shape, kept, (depth,), (depth,))


def _group_norm(frame: Frame, channels: Dims) -> Form | None:
    """If the samples come first, and the channels, group by group, next or last."""
    groups = tuple(dim for dim in channels if dim in frame.kept)
    batch = tuple(dim for dim in frame.kept if dim not in channels)
    if groups != channels[: len(groups)] or batch != frame.dims[: len(batch)]:
        return None
    space = frame.shape(frame.others(batch + channels))
    if not space and not batch:
        return None  # gamma would have the shape of x, as dy has
    samples, depth = frame.size(batch), frame.size(channels)
    if channels[-1] == frame.dims[-1]:
        data_format, shape = "NXC", (samples, *space, depth)
    elif channels[0] == len(batch):
        data_format, shape = "NCX", (samples, depth, *space)
    else:
        return None
    attrs = {"groups": frame.size(groups), "data_format": data_format}
    return Form("GroupNorm", attrs, shape, channels, (depth,), (samples, frame.size(groups)))
