"""Match depthwise convolutions, and the chains that those form with pointwise ones."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from jaxgraph.graph import Op, Tensor
from jaxgraph.kernels.candidate import Candidate, Declined, Unrelated
from jaxgraph.kernels.cpu.conv.depthwise import DepthwiseChain, Pointwise, write_depthwise
from jaxgraph.kernels.cpu.conv.layer import Layer
from jaxgraph.kernels.cpu.conv.phases import phases
from jaxgraph.kernels.cpu.elementwise.second_pass import Destination
from jaxgraph.kernels.cpu.expr.affine import Affine
from jaxgraph.kernels.cpu.expr.nodes import Expr, placeholder
from jaxgraph.kernels.cpu.gemm.panels import Panels
from jaxgraph.kernels.cpu.gemm.product import float_microkernel
from jaxgraph.kernels.cpu.image import TRANSPOSED_KINDS, Image, side_by_side
from jaxgraph.kernels.cpu.region import Region, indexed_as_placeholders
from jaxgraph.kernels.cpu.scope import CpuScope
from jaxgraph.kernels.step import Step
from jaxgraph.ops.attributes import channel_axis
from jaxgraph.ops.windows import Window


def expand_depthwise_project(scope: CpuScope, op: Op) -> Iterator[Candidate]:
    return _chain(scope, op, expands=True, projects=True)


def expand_depthwise(scope: CpuScope, op: Op) -> Iterator[Candidate]:
    return _chain(scope, op, expands=True, projects=False)


def depthwise_project(scope: CpuScope, op: Op) -> Iterator[Candidate]:
    return _chain(scope, op, expands=False, projects=True)


def depthwise(scope: CpuScope, op: Op) -> Iterator[Candidate]:
    return _chain(scope, op, expands=False, projects=False)


@dataclass(frozen=True)
class _Link:
    """One convolution of a chain, with all that follows it up to the next."""

    layer: Layer
    result: Expr  # [1, pixels, channels], from its sums


def _chain(scope: CpuScope, op: Op, expands: bool, projects: bool) -> Iterator[Candidate]:
    sliding = _is_depthwise if expands or projects else partial(_has_narrow_groups, scope)
    before, after = ([_is_pointwise] if wanted else [] for wanted in (expands, projects))
    region = Region(scope)
    links = _links(region, op, [*before, sliding, *after])
    middle, source = links[len(before)], region.read(op.inputs[0])

    layer = middle.layer
    image = Image.of(layer.op, scope.load(layer.op.inputs[0]) if expands else source, layer.groups)
    image = replace(image, pixels=side_by_side(image.pixels, layer.channels))
    if image.rows * image.channels * math.prod(image.window.kernel) < scope.costs.least_products:
        raise Declined("it is too small to repay a kernel")
    if 4 * image.channels <= scope.target.lanes and image.pixels.stride(-1) != 1:
        raise Declined("XLA is faster on a few separate planes")
    chain = DepthwiseChain(layer.op, image, layer.weights, middle.result)
    if expands:
        pixels = Image.of(op, source)
        is_deep = max(image.pixels.shape[2], image.window.kernel[0], image.positions[0]) > 1
        if is_deep or min(image.window.pads_begin) < 0 or pixels.pixels.stride(-1) != 1:
            raise Declined("the chain is 3-D, or its channels are not the innermost axis")
        expand = _pointwise(scope, links[0], image.pixels.shape[4])
        chain = replace(chain, source=pixels.as_matrix(), expand=expand)
    result = links[-1].result
    if projects:
        if result.place.stride(-1) != 1:
            raise Declined("the chain's channels are not the innermost axis")
        chain = replace(chain, project=_pointwise(scope, links[-1], image.positions[2]))
    parts, destination = phases(image, layer.op.kind in TRANSPOSED_KINDS), Destination(result)
    if len(parts) > 1 and not projects and result.place.stride(-1) != 1:
        destination = Destination.via_temporary(scope, result, ())
        chain = replace(chain, result=destination.result)
    name = "_".join([*("1x1" for _ in before), "dw", *("1x1" for _ in after)])

    def emit() -> list[Step]:
        k, folding = destination.kernel(scope), [x for link in links for x in link.layer.steps]
        packing = write_depthwise(k, scope, chain, parts)
        return [*folding, *packing, *destination.steps(k, region, layer.op, name)]

    cycles = sum(
        replace(chain, image=x.image).cycles(scope.target) for x in parts if not x.is_empty
    )
    yield region.candidate(name, emit, cycles / len(links))


def _links(region: Region, op: Op, roles: Sequence[Callable[[Op], bool]]) -> list[_Link]:
    """From `op` on, a convolution in each role."""
    links = []
    for n, role in enumerate(roles, 1):
        if not (role(op) and op.outputs[0].size):
            raise Unrelated("it is no part of a depthwise chain")
        layer = Layer.of(region, op)
        if role is _is_pointwise and Affine.of(layer.weights):
            raise Unrelated("int8 convolutions are faster apart")
        if role is not _is_pointwise or float_microkernel(region.scope, op).is_f32:
            layer = layer.with_scaled_weights()
        channels = layer.groups * layer.channels
        sums = placeholder((1, op.outputs[0].size // channels, channels))
        seeds = layer.seeds(sums.reshape(-1, layer.groups, layer.channels).transpose(1, 0, 2))
        if n < len(roles):
            op, result = _next_convolution(region, seeds, sums)
        else:
            _, result = region.result(seeds, sums.shape)
        links.append(_Link(layer, result))
    return links


def _next_convolution(region: Region, seeds: dict[Tensor, Expr], sums: Expr) -> tuple[Op, Expr]:
    (seed,) = seeds.values()

    def finish(tensor: Tensor, value: Expr) -> tuple[Op, Expr]:
        reader = region.scope.only_reader(tensor)
        if not reader or reader.kind != "Convolution" or tensor in reader.inputs[1:]:
            raise Unrelated("no Convolution is the only reader of its result")
        pixels = Image.of(reader, value).pixels
        if tensor.shape != seed.shape or not pixels.reshape(*sums.shape).follows_placeholders:
            raise Declined("the image is transposed between the convolutions")
        return reader, indexed_as_placeholders(value, sums.shape)

    return region.follow(seeds, finish)


def _pointwise(scope: CpuScope, link: _Link, width: int) -> Pointwise:
    layer, target = link.layer, scope.target
    panels = Panels.for_rows(
        [layer.weights], float_microkernel(scope, layer.op), target.lanes, width
    )
    if panels.nbytes > target.budgets.kept_between_lines:
        raise Declined("the chain's weights do not stay in the cache from line to line")
    return Pointwise(layer.op, panels, link.result)


def _has_narrow_groups(scope: CpuScope, op: Op) -> bool:
    """Whether a tile of one group's outputs would leave more lanes idle than it is worth.

    Each weight of a group at one tap has a copy of its input in the ring.
    """
    axis, groups = channel_axis(op.inputs[0].rank, op.attrs["data_format"]), op.attrs["groups"]
    inputs, outputs = (t.shape[axis] // groups for t in (op.inputs[0], op.outputs[0]))
    transposes_copies = min(inputs, outputs) > 1 and scope.order(op.inputs[0])[-1] != axis
    is_narrow = 2 * outputs <= scope.target.lanes and inputs * outputs <= scope.costs.narrow_group
    return groups > 1 and is_narrow and not transposes_copies


def _is_pointwise(op: Op) -> bool:
    window = Window.of(op)
    is_padded = any(window.pads_begin + window.pads_end)
    return max(window.kernel + window.strides) == op.attrs["groups"] == 1 and not is_padded


def _is_depthwise(op: Op) -> bool:
    axis = channel_axis(op.inputs[0].rank, op.attrs["data_format"])
    return op.inputs[0].shape[axis] == op.outputs[0].shape[axis] == op.attrs["groups"] > 1
