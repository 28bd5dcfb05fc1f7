"""Match depthwise convolutions, and the chains that those form with pointwise ones."""

from dataclasses import replace

from jaxgraph.graph import Op, Tensor
from jaxgraph.kernels.cpu.conv.depthwise import Chain, Pointwise, large_enough, write_phases
from jaxgraph.kernels.cpu.conv.layer import Layer
from jaxgraph.kernels.cpu.conv.phases import phases
from jaxgraph.kernels.cpu.elementwise.second_pass import Destination
from jaxgraph.kernels.cpu.expr.affine import Affine
from jaxgraph.kernels.cpu.expr.nodes import Expr, placeholder
from jaxgraph.kernels.cpu.gemm.panels import Panels
from jaxgraph.kernels.cpu.gemm.product import float_dot
from jaxgraph.kernels.cpu.gemm.rhs import Packed, Runs
from jaxgraph.kernels.cpu.gemm.tile import Dot, choose_tile
from jaxgraph.kernels.cpu.image import TRANSPOSED_KINDS, Image, side_by_side
from jaxgraph.kernels.cpu.region import Region, indexed_as_placeholders
from jaxgraph.kernels.cpu.scope import Scope
from jaxgraph.kernels.declined import Declined
from jaxgraph.kernels.step import Step
from jaxgraph.ops.attributes import channel_axis
from jaxgraph.ops.windows import Window

_NARROW = 16  # weights of a group at one tap; each has a copy of its input in the ring


def expand_depthwise_project(scope: Scope, op: Op) -> list[Step]:
    return _Matcher(scope).match(op, expands=True, projects=True)


def expand_depthwise(scope: Scope, op: Op) -> list[Step]:
    return _Matcher(scope).match(op, expands=True, projects=False)


def depthwise_project(scope: Scope, op: Op) -> list[Step]:
    return _Matcher(scope).match(op, expands=False, projects=True)


def depthwise_alone(scope: Scope, op: Op) -> list[Step]:
    return _Matcher(scope).match(op, expands=False, projects=False)


class _Matcher:
    def __init__(self, scope: Scope) -> None:
        self.scope, self.region = scope, Region(scope)
        self.layers: list[Layer] = []
        self.results: list[Expr] = []
        self.steps: list[Step] = []

    def match(self, op: Op, expands: bool, projects: bool) -> list[Step]:
        scope = self.scope
        sliding = _is_depthwise if expands or projects else self._has_narrow_groups
        roles = [_is_pointwise] * expands + [sliding] + [_is_pointwise] * projects
        first = op
        for n, role in enumerate(roles):
            if not (role(op) and op.outputs[0].size):
                raise Declined("it is no part of a depthwise chain")
            layer = Layer.of(self.region, op)
            if role is sliding or float_dot(scope, op) is Dot.F32:
                layer = layer.with_scaled_weights()
            channels = layer.groups * layer.channels
            sums = placeholder(0, (1, op.outputs[0].size // channels, channels))
            seeds = layer.seeds(sums.reshape(-1, layer.groups, layer.channels).transpose(1, 0, 2))
            if n < len(roles) - 1:
                op, result = self._next_convolution(seeds, sums)
            else:
                _, result = self.region.result(seeds, sums.shape)
            self.layers.append(layer)
            self.results.append(result)
            self.steps += layer.steps

        middle, source = self.layers[expands], self.region.read(first.inputs[0])
        under_window = scope.load(middle.op.inputs[0]) if expands else source
        image = Image.of(middle.op, under_window, middle.groups)
        image = large_enough(replace(image, pixels=side_by_side(image.pixels, middle.channels)))
        if 4 * image.channels <= scope.target.lanes and image.pixels.stride(-1) != 1:
            raise Declined("XLA is faster on a few separate planes")
        chain = Chain(image, self.results[expands])
        if expands:
            pixels = Image.of(first, source)
            is_deep = max(image.pixels.shape[2], image.window.kernel[0], image.positions[0]) > 1
            if is_deep or min(image.window.pads_begin) < 0 or pixels.pixels.stride(-1) != 1:
                raise Declined("the chain is 3-D, or its channels are not the innermost axis")
            chain = replace(
                chain, source=pixels.as_matrix(), expand=self._pointwise(0, image.pixels.shape[4])
            )
        if projects:
            if self.results[-1].args[1].stride(-1) != 1:
                raise Declined("the chain's channels are not the innermost axis")
            chain = replace(chain, project=self._pointwise(-1, image.positions[2]))
        parts, destination = phases(image, middle.op.kind in TRANSPOSED_KINDS), Destination(result)
        if len(parts) > 1 and not projects and result.args[1].stride(-1) != 1:
            destination = Destination.by_way_of(scope, chain.result, ())
            chain = replace(chain, result=destination.result)
        k = destination.kernel(scope)
        self.steps += write_phases(k, scope, middle.op, chain, middle.weights, parts)
        family = "1x1_" * expands + "dw" + "_1x1" * projects
        return self.region.claim(*self.steps, *destination.steps(k, self.region, middle.op, family))

    def _has_narrow_groups(self, op: Op) -> bool:
        """Whether a tile of one group's outputs would leave more lanes idle than it is worth."""
        axis, groups = channel_axis(op.inputs[0].rank, op.attrs["data_format"]), op.attrs["groups"]
        inputs, outputs = (t.shape[axis] // groups for t in (op.inputs[0], op.outputs[0]))
        turns_copies = min(inputs, outputs) > 1 and self.scope.orders[op.inputs[0].id][-1] != axis
        is_narrow = 2 * outputs <= self.scope.target.lanes and inputs * outputs <= _NARROW
        return groups > 1 and is_narrow and not turns_copies

    def _next_convolution(self, seeds: dict[Tensor, Expr], sums: Expr) -> tuple[Op, Expr]:
        (seed,) = seeds.values()

        def finish(tensor: Tensor, value: Expr) -> tuple[Op, Expr]:
            reader = self.scope.only_reader(tensor)
            if not reader or reader.kind != "Convolution" or tensor in reader.inputs[1:]:
                raise Declined("no Convolution is the only reader of its result")
            pixels = Image.of(reader, value).pixels
            if tensor.shape != seed.shape or not pixels.reshape(*sums.shape).follows_placeholders:
                raise Declined("the image is transposed between the convolutions")
            return reader, indexed_as_placeholders(value, sums.shape)

        return self.region.follow(seeds, finish)

    def _pointwise(self, position: int, width: int) -> Pointwise:
        layer, target = self.layers[position], self.scope.target
        tile = choose_tile(target, width, layer.channels)
        panels = Panels([layer.weights], float_dot(self.scope, layer.op), tile, target.lanes)
        if panels.nbytes > target.l2 // 3:
            raise Declined("the chain's weights do not stay in the cache from line to line")
        if target.has_int8_dot and Affine.of(layer.weights):
            raise Declined("int8 convolutions are faster apart")
        packed = Packed(self.scope, layer.op, panels, Runs(panels.steps))
        self.steps += packed.steps
        return Pointwise(packed, self.results[position])


def _is_pointwise(op: Op) -> bool:
    window = Window.of(op)
    is_padded = any(window.pads_begin + window.pads_end)
    return max(window.kernel + window.strides) == op.attrs["groups"] == 1 and not is_padded


def _is_depthwise(op: Op) -> bool:
    axis = channel_axis(op.inputs[0].rank, op.attrs["data_format"])
    return op.inputs[0].shape[axis] == op.outputs[0].shape[axis] == op.attrs["groups"] > 1
