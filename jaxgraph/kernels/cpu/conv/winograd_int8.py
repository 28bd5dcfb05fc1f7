"""Convolution of bytes by Winograd's method, in 16-bit integers. It is exact."""

from dataclasses import replace
from functools import partial

from jaxgraph.graph import DType
from jaxgraph.kernels.cpu.conv.cook_toom import WholeTransform
from jaxgraph.kernels.cpu.conv.layer import Layer
from jaxgraph.kernels.cpu.conv.winograd_plan import WinogradPlan, plan_winograd
from jaxgraph.kernels.cpu.conv.winograd_tiles import TileWriter, by_vectors
from jaxgraph.kernels.cpu.expr.from_jaxpr import converted
from jaxgraph.kernels.cpu.gemm.epilogue import Epilogue
from jaxgraph.kernels.cpu.gemm.method import Method
from jaxgraph.kernels.cpu.gemm.panels import Panels
from jaxgraph.kernels.cpu.image import Image
from jaxgraph.kernels.cpu.kernel import KernelBuilder
from jaxgraph.kernels.cpu.loops import split_range
from jaxgraph.kernels.cpu.scope import CpuScope
from jaxgraph.kernels.cpu.target.microkernel import TileShape
from jaxgraph.kernels.cpu.vector.ir import Index, IrValue, Variable
from jaxgraph.kernels.cpu.vector.pointer import Pointer
from jaxgraph.kernels.step import Step


class _TransformedPanels(Panels):
    """Pixels come less their zero point, so nothing needs the columns' sums."""

    @property
    def tail(self) -> int:
        return 0

    def finish(self, k: KernelBuilder, panel: Pointer) -> None:
        pass


def int8_winograd_method(scope: CpuScope, image: Image, layer: Layer) -> Method | None:
    """For an image of u8 and weights of s8."""
    microkernel = scope.target.int16
    if not (microkernel and image.padding):
        return None
    centred = image.pixels.apply("sub", image.padding.broadcast(image.pixels.shape))
    image = replace(image, pixels=centred, padding=None)
    if not (plan := plan_winograd(scope, image, layer, microkernel, WholeTransform.options)):
        return None
    cycles = plan.cycles / scope.costs.int8_winograd_margin
    return Method("winograd_int8", cycles, partial(_write, scope, plan, layer))


def _write(
    scope: CpuScope, plan: WinogradPlan, layer: Layer, k: KernelBuilder, epilogue: Epilogue
) -> list[Step]:
    """The weights are transformed in f32, which holds them exactly."""
    filters = Panels([converted(layer.weights, DType.f32)], k.target.f32, TileShape(1, 1), k.lanes)
    pack_direct, direct = filters.pack(scope, layer.op)
    transformed = plan.transformed(by_vectors(scope.load(direct), filters))
    # Each phase is padded to whole words, as the pixels are.
    (groups, elements, outputs, _), inputs = transformed.shape, plan.image.channels
    phases = transformed.reshape(groups, elements, outputs, -1, inputs).transpose(0, 1, 3, 2, 4)
    whole = converted(phases.reshape(groups, -1, outputs, inputs), DType.s32)
    panels = _TransformedPanels([whole], plan.microkernel, plan.tile, k.lanes)
    pack, weights = panels.pack(scope, layer.op)
    _IntegerWriter(k, plan, Epilogue(epilogue.result), panels).write(k.buffer(weights))
    return [pack_direct, pack]


class _IntegerWriter(TileWriter):
    def write(self, weights: Pointer) -> None:
        k, panels, count = self.k, self.panels, self.tiles.count
        with k.when(self.is_stale):
            for tile in k.range(count):
                self._transform_input(tile)
        for panel in split_range(k, self.split, self.splits, panels.count):
            self._multiply(count, weights + (self.group * panels.count + panel) * panels.size)
            self._finish(panel, self._sums)

    def _sums(self, tile: Index, lane: Index, *_: object) -> list[IrValue]:
        k, gain = self.k, self.plan.down.gain * self.plan.across.gain
        twos = (gain & -gain).bit_length() - 1
        inverse = pow(gain >> twos, -1, 2**32)
        totals = [Variable(k.lift(0, k.integers)) for _ in self.plan.places]
        for part in k.range(self.plan.parts):
            for total, x in zip(totals, self._transformed_back(tile, lane, part), strict=True):
                total.value += (x * inverse).binary("ashr", twos)
        return [total.value.cast("sitofp", "float") for total in totals]
