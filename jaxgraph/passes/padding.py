"""Let a convolution add its own zeros, so that it can fuse with the op before a Pad.

Models from TensorFlow spell their padding out, and so do causal convolutions.
"""

from dataclasses import replace

from jaxgraph.graph import Graph, Op
from jaxgraph.graph.editing import passed_on, spliced
from jaxgraph.ops.attributes import spatial_axes
from jaxgraph.passes.context import Context


def absorb_padding(graph: Graph, context: Context) -> Graph:
    ends, replacements = context.partition_ends(graph), {}
    for op in graph.ops:
        if op.kind == "Convolution" and op.inputs[0].id not in ends:
            pad = graph.producers.get(op.inputs[0].id)
            if pad and _adds_zeros(pad) and (padded := _with_padding(op, pad)):
                replacements[op.id] = [padded]
    return spliced(graph, replacements)


def _adds_zeros(op: Op) -> bool:
    if op.kind != "Pad" or len(op.inputs) > 1 or any(op.attrs["pads_between"]):
        return False
    return op.inputs[0].dtype is op.outputs[0].dtype and op.inputs[0].size > 0


def _with_padding(convolution: Op, pad: Op) -> Op | None:
    x, attrs = pad.inputs[0], dict(convolution.attrs)
    axes = spatial_axes(x.rank, attrs["data_format"])
    if attrs["auto_pad"].lower() != "none":
        return None
    for side in ("pads_begin", "pads_end"):
        zeros, own = pad.attrs[side], attrs[side] or (0,) * len(axes)
        if any(count < 0 or (count and axis not in axes) for axis, count in enumerate(zeros)):
            return None
        attrs[side] = tuple(count + zeros[axis] for count, axis in zip(own, axes, strict=True))
    origins = passed_on([convolution, pad], "absorb_padding")
    return replace(convolution, inputs=(x, *convolution.inputs[1:]), attrs=attrs, origins=origins)
